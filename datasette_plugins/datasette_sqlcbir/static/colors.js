// The colour controls. They edit the `color` parameter: colours with optional percentages, as in "#c62828:60,#f7f7f5".

import * as state from "./state.js";
import { addSwatches } from "./swatches.js";

const UNSPECIFIED_PERCENTAGE = 101; // The slider's maximum omits the percentage: more coverage then scores higher.
const panel = document.getElementById("cbir-colors");
const rowList = panel.querySelector("ul");
let renderedSearch; // The `state.parsedSearch` that the rows were created from.

/** Return the `color` parameter that the rows represent. */
function readColorParameter() {
  const entries = [...rowList.children].map(({ dataset: { color, percentage } }) =>
    percentage < UNSPECIFIED_PERCENTAGE ? `${color}:${percentage}` : color,
  );
  return { color: entries.join(",") };
}

/**
 * Create the row of a colour. `value` is the colour as typed, `hex` its "#rrggbb" form, and `requestedPercentage`
 * its percentage or null.
 */
function createRow({ value, hex, requestedPercentage = null }) {
  const row = panel.querySelector("template").content.firstElementChild.cloneNode(true);
  const [picker, slider] = row.querySelectorAll("input");
  const setPercentage = (percentage) => {
    row.dataset.percentage = slider.value = percentage;
    slider.nextElementSibling.value = slider.ariaValueText =
      percentage < UNSPECIFIED_PERCENTAGE ? `${Math.round(percentage)}%` : "lots";
    return readColorParameter();
  };
  [row.dataset.color, picker.value] = [value, hex];
  setPercentage(requestedPercentage ?? UNSPECIFIED_PERCENTAGE);
  state.bindControl(picker, () => {
    row.dataset.color = picker.value;
    return readColorParameter();
  });
  state.bindControl(slider, () => setPercentage(slider.value));
  row.querySelector("button").addEventListener("click", () => {
    row.remove();
    state.commitChanges(readColorParameter(), rowList);
    panel.querySelector("summary").focus();
  });
  return row;
}

export function setUpColors() {
  addSwatches(panel.querySelector(".cbir-swatches"), (hex) => {
    if ([...rowList.children].some((row) => row.dataset.color === hex)) return;
    rowList.append(createRow({ value: hex, hex }));
    state.commitChanges(readColorParameter(), rowList);
  });
  state.subscribe((control) => {
    if (state.getParameter("tool") === "color" && !state.getParameter("color")) panel.open = true;
    if (!rowList.contains(control) && renderedSearch !== state.parsedSearch)
      rowList.replaceChildren(...state.parsedSearch.colors.map(createRow));
    renderedSearch = state.parsedSearch;
  });
}
