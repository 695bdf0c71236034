// Entry point of the duplicates, audit and trash pages. Without JavaScript, they poll by reloading.

import "./browse.js";
import { showError } from "./site.js";

/**
 * Poll until the job ends, then replace `progress` with the final page. The server holds each request for up to a
 * second.
 */
async function pollProgress(progress) {
  while (true) {
    const response = await fetch(progress.dataset.pollUrl);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const newProgress = page.getElementById(progress.id);
    if (!newProgress) {
      const parts = page.querySelectorAll(".cbir-page > :not(.cbir-filters)");
      if (!parts.length) throw new Error(`The server answered ${response.status}. Reload the page to see why.`);
      progress.replaceWith(...parts);
      if (document.activeElement === document.body) document.querySelector("[autofocus]")?.focus();
      return;
    }
    progress.dataset.pollUrl = newProgress.dataset.pollUrl;
    progress.replaceChildren(newProgress.querySelector("label"));
  }
}

// Browsers may keep even a no-store page in the back/forward cache, with choices that have since changed.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

const progress = document.getElementById("cbir-progress");
if (progress) pollProgress(progress).catch(showError);
