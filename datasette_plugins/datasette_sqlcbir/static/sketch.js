// The sketch canvas. It is small and not antialiased, so that its PNG fits in the URL as the `sketch` parameter.

import * as state from "./state.js";
import { addSwatches } from "./swatches.js";

const BRUSH_UNITS = 384; // The canvas width in units of the brush size slider.
const KEY_STEP_PX = 6;
const KEY_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const panel = document.getElementById("cbir-sketch");
const canvas = panel.querySelector("canvas");
const colorInput = panel.querySelector("[type=color]");
const brushSizeInput = panel.querySelector("[type=range]");
const context = canvas.getContext("2d");
let renderedSketch = ""; // The value of `sketch` that the canvas shows.
let cursor = [canvas.width / 2, canvas.height / 2];

/** Commit the canvas to the search as a base64url PNG. */
function commitSketch() {
  renderedSketch = canvas.toDataURL().split(",")[1].replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  state.commitChanges({ sketch: renderedSketch, tool: "sketch" });
}

/** Paint a disc at [x, y] without antialiasing, which would add colours that the user did not select. */
function paintDisc([x, y]) {
  const radius = Math.max(1, (brushSizeInput.value / 2) * (canvas.width / BRUSH_UNITS));
  context.fillStyle = colorInput.value;
  for (let row = Math.floor(y - radius); row <= y + radius; row++) {
    const halfWidth = Math.sqrt(Math.max(0, radius ** 2 - (row + 0.5 - y) ** 2));
    context.fillRect(Math.round(x - halfWidth), row, Math.round(2 * halfWidth), 1);
  }
}

function startStroke(startEvent) {
  const getCanvasPoint = (event) =>
    [event.offsetX, event.offsetY].map((offset) => (offset * canvas.width) / canvas.clientWidth);
  let lastPoint = getCanvasPoint(startEvent);
  paintDisc(lastPoint);
  canvas.setPointerCapture(startEvent.pointerId);
  canvas.onpointermove = (event) => {
    const [[x1, y1], [x2, y2]] = [lastPoint, (lastPoint = getCanvasPoint(event))];
    const stepCount = Math.ceil(Math.hypot(x2 - x1, y2 - y1));
    for (let step = 1; step <= stepCount; step++)
      paintDisc([x1 + ((x2 - x1) * step) / stepCount, y1 + ((y2 - y1) * step) / stepCount]);
  };
  canvas.onpointerup = canvas.onpointercancel = () => {
    canvas.onpointermove = canvas.onpointerup = canvas.onpointercancel = null;
    commitSketch();
  };
}

/** Move the cursor with the arrow keys, and paint with the space bar. */
function handleKeyDown(event) {
  if (!(event.key in KEY_DIRECTIONS || event.key === " ") || event.altKey) return;
  event.preventDefault();
  const [size, direction] = [[canvas.width, canvas.height], KEY_DIRECTIONS[event.key] ?? [0, 0]];
  cursor = cursor.map((coordinate, axis) =>
    Math.min(size[axis], Math.max(0, coordinate + KEY_STEP_PX * direction[axis])),
  );
  ["left", "top"].forEach(
    (side, axis) => (canvas.nextElementSibling.style[side] = `${(100 * cursor[axis]) / size[axis]}%`),
  );
  if (event.key !== " ") return;
  paintDisc(cursor);
  commitSketch();
}

/** Redraw the canvas if the `sketch` parameter differs from it, so that Back undoes a stroke. */
function renderSketch() {
  const sketch = state.getParameter("sketch");
  panel.hidden = !((sketch || state.getParameter("tool") === "sketch") && state.acceptsOption("sketch"));
  if (sketch === renderedSketch) return;
  renderedSketch = sketch;
  context.clearRect(0, 0, canvas.width, canvas.height);
  const image = new Image();
  image.onload = () => sketch === renderedSketch && context.drawImage(image, 0, 0, canvas.width, canvas.height);
  if (sketch) image.src = `data:image/png;base64,${sketch.replaceAll("-", "+").replaceAll("_", "/")}`;
}

export function setUpSketch() {
  addSwatches(panel.querySelector(".cbir-swatches"), (color) => (colorInput.value = color));
  canvas.addEventListener("pointerdown", startStroke);
  canvas.addEventListener("keydown", handleKeyDown);
  panel.querySelector("[data-sketch=fill]").addEventListener("click", () => {
    context.fillStyle = colorInput.value;
    context.fillRect(0, 0, canvas.width, canvas.height);
    commitSketch();
  });
  panel.querySelector("[data-sketch=clear]").addEventListener("click", () => state.commitChanges({ sketch: "" }));
  state.subscribe(renderSketch);
}
