// Zoomable image views. A zoomed view is a scroll container; side-by-side views zoom and scroll in sync.

const DRAG_THRESHOLD_PX = 4;
const getViews = () => [...document.querySelectorAll(".cbir-zoom")];
const isZoomed = () => Boolean(document.querySelector(".cbir-zoomed"));
let activeView; // The view that the user controls. Scroll events of the other views result from `syncScroll`.
let wasDragged = false;

/** Scroll `view` so that the image point [x, y], each in [0, 1], is at its centre. */
function centerView(view, [x, y]) {
  view.scrollTo(x * view.scrollWidth - view.clientWidth / 2, y * view.scrollHeight - view.clientHeight / 2);
}

/**
 * Toggle the zoom around `point`. The zoomed width is the largest image's natural width, and at least twice the fitted
 * width.
 */
function toggleZoom(point = [0.5, 0.5]) {
  const shouldZoomIn = !isZoomed();
  const images = getViews().map((view) => view.firstElementChild);
  const width = Math.max(...images.map((image) => Math.max(image.naturalWidth, 2 * getRenderedBounds(image).width)));
  for (const view of getViews()) {
    view.classList.toggle("cbir-zoomed", shouldZoomIn);
    view.style.setProperty("--zoomed", `${width}px`);
    centerView(view, point);
  }
  document.querySelector("[data-zoom]").ariaPressed = shouldZoomIn;
}

/** Return the viewport rectangle that `image` covers under `object-fit: contain`. */
function getRenderedBounds(image) {
  const box = image.getBoundingClientRect();
  const scale = Math.min(box.width / image.naturalWidth, box.height / image.naturalHeight) || 0;
  const [width, height] = [image.naturalWidth * scale || 0, image.naturalHeight * scale || 0];
  return { x: box.x + (box.width - width) / 2, y: box.y + (box.height - height) / 2, width, height };
}

/**
 * Show the thumbnail if `image` failed to load: its file may have changed, or the server may be unable to convert it.
 */
function fallBackToThumbnail(image) {
  const { thumbnail } = image.dataset;
  if (!thumbnail || image.getAttribute("src") === thumbnail) return;
  const notice = Object.assign(document.createElement("p"), { className: "cbir-notice" });
  notice.textContent =
    "This is only the stored thumbnail: the file has changed since it was ingested, or cannot be shown.";
  image.parentElement.after(notice);
  image.src = thumbnail;
  document.querySelector(".cbir-photo [href*='/original/']")?.remove();
}

document.addEventListener("error", ({ target }) => fallBackToThumbnail(target), { capture: true });
for (const { firstElementChild: image } of getViews())
  if (image.complete && image.currentSrc && !image.naturalWidth) fallBackToThumbnail(image);

document.addEventListener("click", (event) => {
  const view = event.target.closest(".cbir-zoom");
  if (event.target.closest("[data-zoom]")) toggleZoom();
  if (!view || wasDragged) return;
  const box = getRenderedBounds(view.firstElementChild);
  toggleZoom([(event.x - box.x) / box.width, (event.y - box.y) / box.height]);
});

for (const eventType of ["pointerover", "pointerdown", "wheel", "keydown"]) {
  document.addEventListener(eventType, ({ target }) => (activeView = target.closest(".cbir-zoom") ?? activeView));
}

document.addEventListener("pointerdown", (startEvent) => {
  const view = startEvent.target.closest(".cbir-zoomed");
  wasDragged = false;
  if (!view || startEvent.pointerType !== "mouse" || startEvent.target === view) return; // The target is `view` itself on its scroll bars.
  const [left, top] = [view.scrollLeft, view.scrollTop];
  view.setPointerCapture(startEvent.pointerId);
  view.onpointermove = ({ x, y }) => {
    wasDragged ||= Math.hypot(x - startEvent.x, y - startEvent.y) > DRAG_THRESHOLD_PX;
    view.scrollTo(left + startEvent.x - x, top + startEvent.y - y);
  };
  view.onlostpointercapture = () => (view.onpointermove = null);
});

function syncScroll({ target: view }) {
  if (view !== activeView) return;
  const point = [
    (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth,
    (view.scrollTop + view.clientHeight / 2) / view.scrollHeight,
  ];
  for (const otherView of getViews()) if (otherView !== view) centerView(otherView, point);
}
document.addEventListener("scroll", syncScroll, { capture: true });

document.addEventListener("keydown", (event) => {
  const hasModifier = event.altKey || event.ctrlKey || event.metaKey;
  if (!document.querySelector(".cbir-zoom, .cbir-player") || hasModifier || event.target.matches("input, select, video"))
    return;
  if ((event.key === "Enter" && event.target.matches(".cbir-zoom")) || (event.key === "Escape" && isZoomed()))
    toggleZoom();
  const linkRelation = { ArrowLeft: "prev", ArrowRight: "next" }[event.key];
  if (linkRelation && !isZoomed()) document.querySelector(`.cbir-toolbar [rel=${linkRelation}]`)?.click();
});
