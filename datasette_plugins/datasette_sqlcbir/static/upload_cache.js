// Client-side cache of uploads, which the server does not store. Storage may be full or disabled, and a search needs
// only the features in its URL, so storage errors are ignored.

const STORAGE_KEY_PREFIX = "cbir-upload-";
const MAX_CACHED_UPLOADS = 12; // Session storage holds about 5 MB, and a preview is up to 200 KB.
const FILE_TTL_MS = 3600_000;
const uploads = new Map();
const files = new Map();

/**
 * Call `createRequest` with the IndexedDB object store, and resolve to the request's result, or undefined on error.
 * Files must survive navigation and are too large for session storage.
 */
function runFileTransaction(createRequest) {
  return new Promise((resolve, reject) => {
    const openRequest = indexedDB.open("sqlcbir");
    openRequest.onupgradeneeded = () => openRequest.result.createObjectStore("files");
    openRequest.onerror = reject;
    openRequest.onsuccess = () => {
      const transaction = openRequest.result.transaction("files", "readwrite");
      const request = createRequest(transaction.objectStore("files"));
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = reject;
    };
  }).catch(() => undefined);
}

/**
 * Cache `file` and its `features.json` response `uploadInfo` for Back, reloads and crops. Return the key for the URL.
 */
export async function cacheUpload(file, uploadInfo) {
  const key = Date.now().toString(36);
  uploads.set(key, uploadInfo);
  files.set(key, file);
  try {
    const storedKeys = Object.keys(sessionStorage)
      .filter((storedKey) => storedKey.startsWith(STORAGE_KEY_PREFIX))
      .sort();
    storedKeys.slice(0, -MAX_CACHED_UPLOADS).forEach((storedKey) => sessionStorage.removeItem(storedKey));
    sessionStorage.setItem(STORAGE_KEY_PREFIX + key, JSON.stringify(uploadInfo));
  } catch {}
  await runFileTransaction((store) => store.put(file, key));
  return key;
}

/** Return the cached `features.json` response for `key`, or null if there is none, as in another tab. */
export function getCachedUpload(key) {
  try {
    if (!uploads.has(key)) uploads.set(key, JSON.parse(sessionStorage.getItem(STORAGE_KEY_PREFIX + key)));
  } catch {}
  return uploads.get(key) ?? null;
}

export const getCachedFile = async (key) => files.get(key) ?? (await runFileTransaction((store) => store.get(key)));

runFileTransaction((store) => store.delete(IDBKeyRange.upperBound((Date.now() - FILE_TTL_MS).toString(36))));
