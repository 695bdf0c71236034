// Entry point of the search page: sets up the controls, and handles the buttons on the results.

import "./links.js";
import { setUpColors } from "./colors.js";
import { applyCrop, toggleTouchCrop, setUpCrop } from "./crop.js";
import { setUpOptions } from "./options.js";
import { saveScrollState, restoreScrollState } from "./scroll_state.js";
import { setUpResults } from "./results.js";
import { FILTER_NAMES, root, showMessage } from "./site.js";
import { setUpSketch } from "./sketch.js";
import * as state from "./state.js";
import { addUploadListeners } from "./upload.js";
import { setUpWeights, getWeightsWithoutText } from "./weights.js";

const MAX_VOTES = Number(document.querySelector(".cbir-search").dataset.maxVotes);
const QUERY_PARAMETERS = [
  "id",
  "unlike_id",
  "features",
  "upload",
  "frame",
  "crop",
  "color",
  "sketch",
  "vectors",
  "tool",
  "k",
  "offset",
];
const TEXT_PARAMETERS = ["text", "unlike_text"];
let lastVoteEvent = { timeStamp: -Infinity };

/** Replace the query with `queryParameters`. The weights, the method and the filters are retained. */
function startSearch(queryParameters) {
  const removals = state.buildRemovals([...QUERY_PARAMETERS, ...TEXT_PARAMETERS]);
  state.commitChanges({ ...getWeightsWithoutText(), ...removals, ...queryParameters });
  scrollTo({ top: 0 });
}

/**
 * Start a search with `tool`, "color" or "sketch". The text is retained and counts equally. The weights and the
 * minimum score are reset, because they were chosen for another kind of query.
 */
function startToolSearch(tool) {
  const text = Object.fromEntries(TEXT_PARAMETERS.map((name) => [name, state.getParameter(name)]));
  const retained = state.acceptsOption("color") ? text.text && text : { method: "" };
  startSearch({ tool, weights: "", min_score: "", ...retained });
}

/** Toggle `id` in the parameter `listName`, and remove it from `oppositeListName`. */
function toggleVote(id, listName, oppositeListName, event) {
  const getOtherIds = (parameterName) => state.getList(parameterName).filter((otherId) => otherId !== id);
  const newIds = state.getList(listName).includes(id) ? getOtherIds(listName) : [...getOtherIds(listName), id];
  if (newIds.length > MAX_VOTES)
    return showMessage(`A search takes ${MAX_VOTES} examples of each kind. Take a vote back to give another.`);
  lastVoteEvent = event;
  // While `tool` is set, every id is a vote and none is the query image.
  const tool = state.getParameter("tool") || (state.parsedSearch.hasQueryImage ? "" : "votes");
  state.commitChanges({ [listName]: newIds, [oppositeListName]: getOtherIds(oppositeListName), tool });
}

const actions = {
  choose: (id) => startSearch({ id }),
  start: (_, element) => startToolSearch(element.dataset.tool),
  like: (id, _, event) => toggleVote(id, "id", "unlike_id", event),
  unlike: (id, _, event) => toggleVote(id, "unlike_id", "id", event),
  more: (_, element) => state.commitChanges({ k: element.dataset.k }),
  related: () => state.commitChanges({ method: state.getParameter("method") === "related" ? "" : "related" }),
  unfilter: () => state.commitChanges(state.buildRemovals(FILTER_NAMES)),
  unlimit: () => state.commitChanges({ min_score: "" }),
  arm: () => toggleTouchCrop(),
  uncrop: () => applyCrop(""),
};

/**
 * Return whether `event` is the second click of a double click or tap. A vote reorders the results, so that click would
 * hit a different image.
 */
function isRepeatedClick(event) {
  const isNear =
    event.pointerType &&
    event.timeStamp - lastVoteEvent.timeStamp < 500 &&
    Math.hypot(event.x - lastVoteEvent.x, event.y - lastVoteEvent.y) < 12;
  const getImageId = ({ target }) => target.closest("[data-id]")?.dataset.id;
  const isUndo = isNear && event.target.matches("button") && getImageId(event) === getImageId(lastVoteEvent);
  return event.target.closest("#cbir-matches, .cbir-examples") && (event.detail > 1 || (isNear && !isUndo));
}

root.addEventListener("click", (event) => {
  // Datasette 0.65 closes every open <details> that a click on the body falls outside of.
  if (!document.querySelector(".nav-menu[open]")) event.stopPropagation();
  if (isRepeatedClick(event)) return event.preventDefault();
  const element = event.target.closest("[data-action]");
  const handleAction = actions[element?.dataset.action];
  const opensNewTab = event.ctrlKey || event.metaKey || event.shiftKey;
  if (!handleAction || (element.href && opensNewTab)) return event.target.closest("a") && saveScrollState();
  event.preventDefault();
  handleAction(element.closest("[data-id]")?.dataset.id, element, event);
});

setUpResults();
setUpWeights();
setUpColors();
setUpOptions();
setUpCrop();
setUpSketch();
addUploadListeners(startSearch);
restoreScrollState();
