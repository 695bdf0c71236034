// The controls that map to one URL parameter each, and their visibility for each search method.

import * as state from "./state.js";
import { getWeightsWithoutText } from "./weights.js";

const fields = [...document.querySelectorAll(".cbir-controls [name]")];

function getFieldValue(field) {
  if (field.type === "checkbox") return field.checked ? field.value : "";
  if (field.name === "folder") return field.value; // A directory name may end in a space.
  return field.dataset.zero && !Number(field.value) ? "" : field.value.trim();
}

/** Return the parameter changes that the value of `field` implies. */
function getFieldChanges(field) {
  const changes = { [field.name]: getFieldValue(field) };
  if (field.name === "folder") changes.in = "";
  return field.name === "text" && !changes.text ? { ...getWeightsWithoutText(), ...changes } : changes;
}

function renderOptions(control) {
  for (const field of fields) {
    const value = state.getParameter(field.name);
    // Update a field only when its parameter changes, so that a response does not overwrite what is being typed.
    if (field.dataset.renderedValue !== value && !(field === control && field === document.activeElement)) {
      if (field.type === "checkbox") field.checked = ["1", "true"].includes(value.toLowerCase());
      else field.value = field.dataset.zero ? value || 0 : value;
    }
    field.dataset.renderedValue = value;
    if (field.selectedIndex === -1) field.selectedIndex = 0;
    if (field.dataset.zero) field.nextElementSibling.value = value || field.dataset.zero;
  }
  for (const element of document.querySelectorAll("[data-needs]"))
    element.hidden = !state.acceptsOption(element.dataset.needs);
  for (const option of document.querySelectorAll("[data-needs-image]"))
    option.disabled = !state.parsedSearch.hasQueryImage;
}

export function setUpOptions() {
  for (const field of fields) {
    // Most fields commit on `change`: incomplete dates, colours and SQL would flash errors, and text search is too slow
    // per keystroke.
    if (field.type === "range" || field.name === "name") state.bindControl(field, () => getFieldChanges(field));
    else field.addEventListener("change", () => state.commitChanges(getFieldChanges(field), field));
    // Active filters are listed above the results, so their section may stay collapsed.
    if (state.getParameter(field.name)) field.closest("details:not(#cbir-filter)")?.setAttribute("open", "");
  }
  state.subscribe(renderOptions);
}
