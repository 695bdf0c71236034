// Behaviour common to all pages: autocompletion of the `folder` field, and Previous and Next on image pages.

import { buildUrl } from "./site.js";

const MAX_NEIGHBORS = 250; // On each side. Servers reject URLs longer than about 8 KB.

async function suggestDirectories(field) {
  const searchText = field.value;
  const response = await fetch(buildUrl("folders.json", { q: searchText })).catch(() => null);
  if (!response?.ok) return; // The field works without suggestions.
  const { folders } = await response.json();
  if (searchText === field.value)
    field.list.replaceChildren(...folders.map((directory) => new Option(directory, directory)));
}

/** Add the neighbouring ids to an image link as `among`, so that Previous and Next on that page follow this list. */
function addSequence({ target }) {
  const link = target.closest?.("[data-sequence] a[href]");
  if (!link?.getAttribute("href").startsWith(buildUrl("image/"))) return;
  const ids = [...link.closest("[data-sequence]").children].map((item) => item.dataset.id);
  const index = ids.indexOf(link.closest("[data-id]").dataset.id);
  const otherParameters = new URLSearchParams(link.search);
  otherParameters.delete("among");
  const among = ids.slice(Math.max(0, index - MAX_NEIGHBORS), index + MAX_NEIGHBORS);
  link.search = [String(otherParameters), `among=${among}`].filter(Boolean).join("&");
}

for (const eventType of ["input", "focusin"]) {
  document.addEventListener(eventType, ({ target }) => target.name === "folder" && suggestDirectories(target));
}
for (const eventType of ["pointerdown", "click"]) document.addEventListener(eventType, addSequence, { capture: true });
