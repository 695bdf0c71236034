// Utilities for all pages: URLs, filter parameters and the message bar.

export const root = document.getElementById("cbir");
const notice = document.getElementById("cbir-notice");

/** Return the URL of `path` under the collection, with `parameters` as its query string. */
export function buildUrl(path, parameters = {}) {
  // Commas and equals signs are legal in a query, and keep weights readable.
  const query = String(new URLSearchParams(parameters)).replaceAll("%2C", ",").replaceAll("%3D", "=");
  return `${root.dataset.url}/${path}${query && "?"}${query}`;
}

export const FILTER_NAMES = root.dataset.filters.split(" ");
/** Return the filter parameters of the current URL. */
export const getFilters = () =>
  Object.fromEntries([...new URLSearchParams(location.search)].filter(([name]) => FILTER_NAMES.includes(name)));

/** Show `message` in the message bar. An empty message hides the bar. */
export function showMessage(message, { isError = false } = {}) {
  notice.hidden = !message;
  notice.textContent = message;
  notice.classList.toggle("cbir-error", isError);
}

/** Show the message of `error`, after `prefix`, in the message bar. */
export function showError(error, prefix = "") {
  // fetch throws a TypeError on a network error.
  const message = error instanceof TypeError ? "The server did not answer. Is it still running?" : error.message;
  showMessage(prefix + message, { isError: true });
}
