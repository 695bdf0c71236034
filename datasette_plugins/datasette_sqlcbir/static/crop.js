// The query image, the lookup result of an upload, and the crop rectangle. Crops are in pixels of the original image.
// The server crops a stored image by the `crop` parameter. An upload is posted again to get new `features`, and the
// `frame` parameter only positions the rectangle.

import { getCachedFile, getCachedUpload } from "./upload_cache.js";
import { showError } from "./site.js";
import * as state from "./state.js";
import { fetchFeatures } from "./upload.js";

const MIN_DRAG_FRACTION = 0.04; // Of the image's width and height. A shorter drag counts as a click.
const cropField = document.getElementById("cbir-crop");
const findStage = () => document.querySelector(".cbir-stage");
const getImageSize = (stage) => [Number(stage.dataset.width), Number(stage.dataset.height)];
const lookupResult = document.getElementById("cbir-lookup-result");
let latestCrop;
let renderedUpload = null;
let renderedCrop;

/** Render the parts of the query that depend on client state: the upload's preview and lookup result, and the crop. */
function renderQuery() {
  const [stage, upload] = [findStage(), getCachedUpload(state.getParameter("upload"))];
  // Safe for innerHTML: the server rendered this HTML, and it has been cached since the upload.
  if (upload !== renderedUpload) lookupResult.innerHTML = (renderedUpload = upload)?.verdict ?? "";
  for (const image of upload ? document.querySelectorAll("[data-upload]") : []) {
    if (image.src !== upload.preview) image.src = upload.preview;
  }
  if (stage?.querySelector("[data-upload]")) {
    // A shared URL contains the features but not the image.
    const [missingUploadNotice, caption] = stage.parentElement.querySelectorAll("p");
    stage.hidden = caption.hidden = !upload;
    missingUploadNotice.hidden = Boolean(upload) || !state.getParameter("features");
    if (upload) Object.assign(stage.dataset, { width: upload.width, height: upload.height });
    if (upload) stage.style.setProperty("--aspect", upload.width / upload.height);
  }
  const crop = state.getParameter("frame") || state.getParameter("crop");
  if (crop !== renderedCrop) cropField.value = renderedCrop = crop;
  cropField.parentElement.hidden = !stage?.dataset.width;
  if (stage && !stage.onpointermove)
    drawCropBox(
      stage,
      state.parsedSearch.crop?.map((pixels, index) => pixels / getImageSize(stage)[index % 2]),
    );
}

/** Draw the crop rectangle on `stage`. `box` is [x, y, width, height] in [0, 1], or undefined to hide it. */
function drawCropBox(stage, box) {
  const outline = stage.querySelector(".cbir-frame");
  outline.hidden = !box;
  if (box) ["left", "top", "width", "height"].forEach((side, index) => (outline.style[side] = `${100 * box[index]}%`));
}

/** Crop the query image. `crop` is "X,Y,W,H" in pixels, or "" for the full image. */
export async function applyCrop(crop) {
  if (!state.getParameter("features")) return state.commitChanges({ crop });
  const uploadKey = state.getParameter("upload");
  latestCrop = crop;
  try {
    const file = crop && (await getCachedFile(uploadKey));
    if (crop && !file) throw new Error("This browser no longer has the photo. Choose it again to search by a part.");
    const { features } = crop ? await fetchFeatures(file, { crop }) : getCachedUpload(uploadKey);
    if (crop === latestCrop && uploadKey === state.getParameter("upload"))
      state.commitChanges({ features, frame: crop });
  } catch (error) {
    showError(error);
  }
}

/** Toggle cropping by touch, which enlarges the image on a phone. While it is off, a touch drag scrolls the page. */
export function toggleTouchCrop(isEnabled = !findStage().matches(".cbir-crop-enabled")) {
  const button = document.querySelector("[data-action=arm]");
  findStage().classList.toggle("cbir-crop-enabled", isEnabled);
  button.ariaPressed = isEnabled;
  button.textContent = isEnabled ? "Now drag on the image" : "Choose a part";
  if (isEnabled) findStage().parentElement.scrollIntoView({ block: "nearest" });
}

/** Track the pointer from `startEvent`, and apply the dragged rectangle as the crop on release. */
function startDrag(stage, startEvent) {
  const bounds = stage.getBoundingClientRect();
  const clampToUnit = (fraction) => Math.min(1, Math.max(0, fraction));
  const getNormalizedPoint = (event) => [
    clampToUnit((event.x - bounds.x) / bounds.width),
    clampToUnit((event.y - bounds.y) / bounds.height),
  ];
  const getDragBox = (event) => {
    const [[x1, y1], [x2, y2]] = [getNormalizedPoint(startEvent), getNormalizedPoint(event)];
    return [Math.min(x1, x2), Math.min(y1, y2), Math.abs(x1 - x2), Math.abs(y1 - y2)];
  };
  stage.setPointerCapture(startEvent.pointerId);
  stage.onpointermove = (event) => drawCropBox(stage, getDragBox(event));
  stage.onpointerup = stage.onpointercancel = (event) => {
    stage.onpointermove = stage.onpointerup = stage.onpointercancel = null;
    const [box, size] = [getDragBox(event), getImageSize(stage)];
    if (event.type === "pointercancel" || Math.min(box[2], box[3]) < MIN_DRAG_FRACTION) return renderQuery();
    if (stage.isConnected && stage.matches(".cbir-crop-enabled")) toggleTouchCrop(false);
    applyCrop(box.map((fraction, index) => Math.floor(fraction * size[index % 2])).join(","));
  };
}

export function setUpCrop() {
  document.addEventListener("pointerdown", (event) => {
    const stage = event.target.closest(".cbir-stage");
    const mayCrop = event.pointerType !== "touch" || stage?.matches(".cbir-crop-enabled");
    if (stage?.dataset.width && event.button === 0 && mayCrop) startDrag(stage, event);
  });
  cropField.addEventListener("change", () => applyCrop(cropField.value.trim()));
  state.subscribe(renderQuery);
}
