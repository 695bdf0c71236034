// Saves and restores the scroll position and the focus among the results.

const getResults = () => [...document.querySelectorAll(".cbir-result")];
const findInSearch = (selector) => document.querySelector(`.cbir-search ${selector}`);

/** Return two selectors for `element`: `local` matches it within any result, and `qualified` only within its own. */
function getSelectors(element) {
  const local = element.matches(".cbir-open") ? ".cbir-open" : `[data-action="${element.dataset.action}"]`;
  const item = element.closest("[data-id]");
  return {
    local,
    qualified: item
      ? `${item.matches(".cbir-result") ? ".cbir-result" : ""}[data-id="${item.dataset.id}"] ${local}`
      : local,
  };
}

/**
 * Save the scroll position and focus in the history entry. The browser's own restoration runs before the results load.
 */
export function saveScrollState() {
  const focusSelector =
    document.activeElement.closest(".cbir-result") && getSelectors(document.activeElement).qualified;
  if (focusSelector || scrollY || history.state) history.replaceState({ top: scrollY, focus: focusSelector }, "");
}

export function restoreScrollState() {
  if (!history.state) return;
  scrollTo({ top: history.state.top });
  if (history.state.focus) findInSearch(history.state.focus)?.focus({ preventScroll: true });
}

/** Call `replacePart`, which replaces `oldPart`, and move the focus to the corresponding new element. */
export function replacePreservingFocus(oldPart, replacePart) {
  const element = document.activeElement;
  const [hadFocus, oldResults, scrollTop] = [oldPart.contains(element), getResults(), scrollY];
  const resultIndex = oldResults.indexOf(element.closest(".cbir-result"));
  replacePart();
  if (!hadFocus) return;
  scrollTo({ top: scrollTop });
  const { local, qualified } = getSelectors(element);
  const isInView = (candidate) =>
    candidate && candidate.getBoundingClientRect().bottom > 0 && candidate.getBoundingClientRect().top < innerHeight;
  // A vote may move its image to the top or out of the list. The focus then stays at the same index.
  const resultAtIndex =
    getResults()[
      element.dataset.action === "more" ? oldResults.length : Math.min(resultIndex, getResults().length - 1)
    ];
  const sameElement = element.dataset.action === "more" ? null : findInSearch(qualified);
  const candidates = [
    isInView(sameElement) && sameElement,
    resultAtIndex?.querySelector(local),
    resultAtIndex?.querySelector("a"),
    sameElement,
    findInSearch(".cbir-result a"),
  ];
  candidates.find(Boolean)?.focus({ preventScroll: true });
}
