// Show an original and its protected copy on both sides of a divider, with shared zoom and pan.

import { findElement, setText, setVisible } from "./dom.js";

const MAX_SCALE = 4; // CSS pixels per image pixel; a small image zooms to 4 times its fitted size
const FACE_FRACTION = 0.6; // of the viewport's short side
const KEY_PAN_PIXELS = 60;
const KEY_ZOOM_FACTOR = 1.5;
const WHEEL_ZOOM_RATE = 0.01;
const PAN_DIRECTIONS = {
  ArrowLeft: [1, 0],
  ArrowRight: [-1, 0],
  ArrowUp: [0, 1],
  ArrowDown: [0, -1],
};

const viewport = findElement("#viewport");
const divider = findElement("#divider");
const zoomSlider = findElement("#zoom");
const pointerPositions = new Map(); // by pointer id, relative to the viewport's center
let viewedImage = null;
let scale = 0; // 0 selects the fitted scale
let center = [0, 0]; // the image pixel at the viewport's center
let faceIndex = -1;

export const getViewedImage = () => viewedImage;

/** Shows `image`, zoomed to its largest face. Without `image`, it releases the current one. */
export async function showImage(image) {
  viewedImage = image;
  const elements = ["#original", "#protected"].map((selector) => findElement(selector));
  if (!image) {
    for (const element of elements) element.removeAttribute("src");
    return;
  }
  const { name, size, key, face_boxes } = image.output;
  setText("#viewed-name", `${name} (${size.join(" × ")})`);
  setText("#viewer-status", "Loading…");
  setText("#zoom-to-face", face_boxes.length > 1 ? "Next face" : "Face");
  setVisible("#zoom-to-face", face_boxes.length);
  viewport.classList.add("loading");
  faceIndex = -1;
  if (face_boxes.length) zoomToNextFace();
  else zoomToFit();
  const query = new URLSearchParams({ key });
  const results = await Promise.all(
    elements.map((element) => loadImage(element, `images/${image.id}/${element.id}?${query}`)),
  );
  if (viewedImage !== image) return;
  const isLoaded = results.every(Boolean);
  viewport.classList.toggle("loading", !isLoaded);
  setText("#viewer-status", isLoaded ? "" : "The browser cannot show this photo.");
}

function loadImage(element, url) {
  return new Promise((resolve) => {
    element.onload = () => resolve(true);
    element.onerror = () => resolve(false);
    element.src = url;
  });
}

const getViewportSize = () => [viewport.clientWidth, viewport.clientHeight];

function getScaleRange() {
  const { size } = viewedImage.output;
  const fittedScale = Math.min(...getViewportSize().map((side, axis) => side / size[axis]));
  return [fittedScale, MAX_SCALE * Math.max(fittedScale, 1)];
}

const clampValue = (value, min, max) => Math.min(Math.max(value, min), max);

/** Clamps `scale` and `center` to the image, and applies them. */
function updateLayout() {
  const viewportSize = getViewportSize();
  if (!viewedImage || !viewportSize[0]) return;
  const [minScale, maxScale] = getScaleRange();
  scale = clampValue(scale, minScale, maxScale);
  [["--left", "--width"], ["--top", "--height"]].forEach(([offsetName, lengthName], axis) => {
    const length = viewedImage.output.size[axis];
    const margin = Math.min(viewportSize[axis] / scale, length) / 2;
    center[axis] = clampValue(center[axis], margin, length - margin);
    viewport.style.setProperty(offsetName, `${viewportSize[axis] / 2 - center[axis] * scale}px`);
    viewport.style.setProperty(lengthName, `${length * scale}px`);
  });
  viewport.style.setProperty("--divider", `${divider.value}%`);
  viewport.classList.toggle("zoomed", scale > minScale);
  viewport.classList.toggle("pixelated", scale >= 2);
  zoomSlider.value = (100 * Math.log(scale / minScale)) / Math.log(maxScale / minScale);
  setText("#scale", `${Math.round(100 * scale)}%`);
}

function zoomToFit() {
  scale = 0;
  updateLayout();
}

function zoomToNextFace() {
  const boxes = viewedImage.output.face_boxes.toSorted((a, b) => b[2] - a[2]);
  faceIndex = (faceIndex + 1) % boxes.length;
  const [x, y, side] = boxes[faceIndex];
  center = [x, y];
  scale = (FACE_FRACTION * Math.min(...getViewportSize())) / side;
  updateLayout();
}

/** Multiplies the scale by `factor`, and moves the image pixel at `source` to `target`. */
function transformView(factor, source = [0, 0], target = source) {
  const newScale = clampValue(scale * factor, ...getScaleRange());
  center = center.map((value, axis) => value + source[axis] / scale - target[axis] / newScale);
  scale = newScale;
  updateLayout();
}

function getPointerPosition({ clientX, clientY }) {
  const { x, y, width, height } = viewport.getBoundingClientRect();
  return [clientX - x - width / 2, clientY - y - height / 2];
}

/** Returns the midpoint of the first two pointers, and their distance, which is 0 for one. */
function measurePointers() {
  const [first, second = first] = pointerPositions.values();
  const midpoint = first.map((value, axis) => (value + second[axis]) / 2);
  return { midpoint, distance: Math.hypot(first[0] - second[0], first[1] - second[1]) };
}

viewport.onpointerdown = (event) => {
  if (event.target === divider || event.button) return;
  viewport.setPointerCapture(event.pointerId);
  pointerPositions.set(event.pointerId, getPointerPosition(event));
};
viewport.onpointermove = (event) => {
  if (!pointerPositions.has(event.pointerId)) return;
  const before = measurePointers();
  pointerPositions.set(event.pointerId, getPointerPosition(event));
  const after = measurePointers();
  const factor = before.distance ? after.distance / before.distance : 1;
  transformView(factor, before.midpoint, after.midpoint);
};
viewport.onpointerup = viewport.onpointercancel = (event) => {
  pointerPositions.delete(event.pointerId);
};
viewport.onwheel = (event) => {
  if (!event.ctrlKey) return; // a pinch on a trackpad is a wheel event with `ctrlKey`
  event.preventDefault();
  transformView(Math.exp(-WHEEL_ZOOM_RATE * event.deltaY), getPointerPosition(event));
};
viewport.onkeydown = (event) => {
  if (event.target === divider || event.ctrlKey || event.metaKey || event.altKey) return;
  const direction = PAN_DIRECTIONS[event.key];
  if (direction) transformView(1, [0, 0], direction.map((sign) => sign * KEY_PAN_PIXELS));
  else if (["+", "="].includes(event.key)) transformView(KEY_ZOOM_FACTOR);
  else if (event.key === "-") transformView(1 / KEY_ZOOM_FACTOR);
  else return;
  event.preventDefault();
};
zoomSlider.oninput = () => {
  const [minScale, maxScale] = getScaleRange();
  scale = minScale * (maxScale / minScale) ** (zoomSlider.value / 100);
  updateLayout();
};
divider.oninput = updateLayout;
findElement("#zoom-to-face").onclick = zoomToNextFace;
findElement("#zoom-to-fit").onclick = zoomToFit;
new ResizeObserver(() => {
  if (viewport.classList.contains("zoomed")) updateLayout();
  else zoomToFit();
}).observe(viewport);
