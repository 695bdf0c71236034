// Keeps the results in sync with the search state. At most one request is in flight, so responses cannot arrive out of
// order, and a moving slider sends requests no faster than the server responds.

import { replacePreservingFocus, restoreScrollState } from "./scroll_state.js";
import { buildUrl, showError, showMessage } from "./site.js";
import * as state from "./state.js";

const matchesPanel = document.getElementById("cbir-matches");
const reducedMotionQuery = matchMedia("(prefers-reduced-motion: reduce)");
const htmlByPartName = new Map();
let renderedQuery;
let isFetching = false;
let shouldRestoreScroll = false;

function applyParsedSearch(requestedQuery) {
  const parsedSearch = JSON.parse(matchesPanel.querySelector("[data-parsed-search]").dataset.parsedSearch);
  renderedQuery = state.setParsedSearch(parsedSearch, requestedQuery) ? state.getQueryString() : requestedQuery;
}

/** Fetch and render results until they match the current query string. */
async function refreshResults() {
  if (isFetching) return;
  isFetching = true;
  try {
    while (renderedQuery !== state.getQueryString()) {
      const requestedQuery = state.getQueryString();
      matchesPanel.ariaBusy = "true";
      renderParts(await fetchParts(requestedQuery));
      applyParsedSearch(requestedQuery);
    }
    if (shouldRestoreScroll) restoreScrollState();
  } catch (error) {
    showError(error);
  } finally {
    matchesPanel.ariaBusy = "false";
    isFetching = shouldRestoreScroll = false;
  }
}

export function setUpResults() {
  applyParsedSearch(state.getQueryString());
  state.subscribe(refreshResults);
  addEventListener("popstate", () => (shouldRestoreScroll = isFetching));
}

/** Fetch the results for the query string `query`, and return the response's `[data-part]` elements. */
async function fetchParts(query) {
  const response = await fetch(buildUrl("results", query));
  const template = document.createElement("template");
  template.innerHTML = await response.text();
  const parts = template.content.querySelectorAll("[data-part]");
  if (!parts.length) throw new Error(`The server answered ${response.status}. Reload the page to see why.`);
  return parts;
}

/** Replace each part of the page whose HTML differs in `parts`, and update the status for screen readers. */
function renderParts(parts) {
  showMessage("");
  for (const part of parts) {
    const name = part.dataset.part;
    const html = part.outerHTML;
    if (htmlByPartName.get(name) !== html) replacePart(document.querySelector(`[data-part="${name}"]`), part);
    htmlByPartName.set(name, html);
  }
  matchesPanel.querySelector("[role=status]").textContent = [
    ...matchesPanel.querySelectorAll("[data-warning], [data-summary]"),
  ]
    .map((element) => element.textContent)
    .join(" ");
}

function replacePart(oldPart, newPart) {
  const oldBounds = new Map(getResults(oldPart).map((result) => [result.dataset.id, result.getBoundingClientRect()]));
  // Reuse loaded images instead of fetching them again: Datasette disables caching for authenticated users.
  const oldImages = new Map([...oldPart.querySelectorAll("img[src]")].map((image) => [image.outerHTML, image]));
  for (const image of newPart.querySelectorAll("img[src]")) {
    const loadedImage = oldImages.get(image.outerHTML);
    if (oldImages.delete(image.outerHTML)) image.replaceWith(loadedImage);
  }
  replacePreservingFocus(oldPart, () => oldPart.replaceWith(newPart));
  if (!reducedMotionQuery.matches) animateResults(getResults(newPart), oldBounds);
}

const getResults = (part) => [...part.querySelectorAll(".cbir-result")];

/**
 * Animate each result from its rectangle in `oldBounds`, a map by image id (the FLIP technique). New results fade in.
 */
function animateResults(results, oldBounds) {
  const newBounds = results.map((result) => result.getBoundingClientRect());
  results.forEach((result, index) => {
    const [start, end] = [oldBounds.get(result.dataset.id), newBounds[index]];
    const startKeyframe = start ? { translate: `${start.x - end.x}px ${start.y - end.y}px` } : { opacity: 0.3 };
    result.animate([{ ...startKeyframe, offset: 0 }], { duration: 180, easing: "ease-out" });
  });
}
