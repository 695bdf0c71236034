// The search state, which is the URL's parameters. Controls change them through this module. The server parses them,
// and the controls render the parsed search.

import { saveScrollState } from "./scroll_state.js";
import { buildUrl } from "./site.js";

const HISTORY_MERGE_WINDOW_MS = 1000;
const listeners = [];
let parameters = new URLSearchParams(location.search);
let lastHistoryEntry = {};
let lastControl = null;
let isCommitted = true;

/** The server's latest parse of the parameters. It lags a change by one request. */
export let parsedSearch = {};

export const getParameter = (name) => parameters.get(name) ?? "";
export const getList = (name) => getParameter(name).split(",").filter(Boolean);
export const hasExample = () => Boolean(getParameter("id") || getParameter("features"));
export const acceptsOption = (option) => parsedSearch.supportedOptions.includes(option);
export const getQueryString = () => String(parameters);
/** Return the changes that remove the parameters in `names`. */
export const buildRemovals = (names) => Object.fromEntries(names.map((name) => [name, ""]));

const notifyListeners = () => listeners.forEach((listener) => listener(lastControl));

/** Call `listener` now and after every state change, with the control that made the last change, or null. */
export function subscribe(listener) {
  listeners.push(listener);
  listener(null);
}

/**
 * Store the server's parse of the query string `requestedQuery`. If that query is still current, switch to its
 * canonical URL. Return whether it is current.
 */
export function setParsedSearch(newParsedSearch, requestedQuery) {
  parsedSearch = { ...parsedSearch, crop: null, ...newParsedSearch };
  const isCurrent = requestedQuery === getQueryString();
  if (isCurrent) parameters = new URL(newParsedSearch.canonicalUrl, location).searchParams;
  if (isCurrent && isCommitted) history.replaceState(history.state, "", buildUrl("search", parameters));
  notifyListeners();
  return isCurrent;
}

/** Apply `changes` without adding a history entry, as during a slider drag. The value "" removes a parameter. */
export function previewChanges(changes, control = null) {
  for (const [name, value] of Object.entries(changes)) {
    if (String(value) === "") parameters.delete(name);
    else parameters.set(name, value);
  }
  [lastControl, isCommitted] = [control, false];
  notifyListeners();
}

/**
 * Apply `changes` and add a history entry. Rapid changes by the same `control`, as by arrow keys, merge into one entry.
 */
export function commitChanges(changes, control = null) {
  saveScrollState();
  previewChanges(changes, control);
  isCommitted = true;
  const url = new URL(buildUrl("search", parameters), location).href;
  if (url === location.href) return;
  const isSameGesture =
    control && control === lastHistoryEntry.control && Date.now() - lastHistoryEntry.time < HISTORY_MERGE_WINDOW_MS;
  history[isSameGesture ? "replaceState" : "pushState"](null, "", url);
  lastHistoryEntry = { control, time: Date.now() };
}

/** Preview the result of `getChanges()` on each `input` event of `control`, and commit it on `change`. */
export function bindControl(control, getChanges) {
  control.addEventListener("input", () => previewChanges(getChanges(), control));
  control.addEventListener("change", () => commitChanges(getChanges(), control));
}

addEventListener("popstate", () => {
  [parameters, lastHistoryEntry, lastControl, isCommitted] = [new URLSearchParams(location.search), {}, null, true];
  notifyListeners();
});
