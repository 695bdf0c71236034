// Image upload by file input, drop or paste. The server returns the image's features and stores nothing.

import { cacheUpload } from "./upload_cache.js";
import { buildUrl, showError, root, showMessage } from "./site.js";

/**
 * Post `image` to `features.json` with `options`. Return its features, its size and a preview that any browser can
 * show.
 */
export async function fetchFeatures(image, options) {
  const response = await fetch(buildUrl("features.json", options), { method: "POST", body: image });
  const body = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  if (!body.ok) throw new Error(body.error);
  return body;
}

/** Call `onUpload` with the search parameters of each image that the user selects, drops or pastes. */
export function addUploadListeners(onUpload) {
  let latestFile;
  async function uploadFile(file) {
    if (!file) return;
    latestFile = file;
    showMessage(`Reading ${file.name}…`);
    try {
      if (!file.size) throw new Error("The file is empty. Choose another.");
      const uploadInfo = await fetchFeatures(file, { verdict: 1 });
      const uploadKey = await cacheUpload(file, uploadInfo);
      if (file !== latestFile) return;
      showMessage("");
      onUpload({ features: uploadInfo.features, upload: uploadKey });
    } catch (error) {
      if (file !== latestFile) return;
      showError(error, `${file.name} was not searched for. `);
      // The previous upload's lookup result would read as this file's.
      document.getElementById("cbir-lookup-result")?.replaceChildren();
    }
  }

  const input = document.getElementById("cbir-file");
  input.addEventListener("change", () => {
    uploadFile(input.files[0]);
    input.value = ""; // Otherwise selecting the same file again fires no event.
  });
  document.addEventListener("paste", (event) => uploadFile(event.clipboardData.files[0]));
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    root.classList.add("cbir-dragging");
  });
  document.addEventListener("dragleave", (event) => {
    if (!event.relatedTarget) root.classList.remove("cbir-dragging");
  });
  document.addEventListener("drop", (event) => {
    root.classList.remove("cbir-dragging");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    uploadFile(event.dataTransfer.files[0]);
  });
}
