// Entry point of every page except the search page.

import "./links.js";
import "./video.js";
import "./zoom.js";
import { buildUrl, showError, getFilters, root, showMessage } from "./site.js";
import { addUploadListeners } from "./upload.js";

// The canonical URL stays valid after later ingests, so show it for bookmarking.
if (root.dataset.canonicalUrl) history.replaceState(null, "", root.dataset.canonicalUrl + location.hash);

addUploadListeners((parameters) => location.assign(buildUrl("search", { ...getFilters(), ...parameters })));

document
  .querySelector("form [name=folder]")
  ?.addEventListener("input", ({ target }) => target.form.elements.in?.remove());

// Words that were typed but not submitted count in a search by colour or by sketch.
document.querySelector(".cbir-text-query")?.addEventListener("input", ({ target }) => {
  for (const link of document.querySelectorAll("[data-tool]"))
    link.href = buildUrl("search", { ...getFilters(), tool: link.dataset.tool, text: target.value });
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  // The clipboard API needs a secure context (localhost or HTTPS). Otherwise the path just stays selected.
  await navigator.clipboard
    ?.writeText(target.previousElementSibling.textContent)
    .then(() => showMessage(target.dataset.copy), showError);
});
