// The dialog in which a mask is painted over an image, with a mouse, a finger or the keyboard.

import { $, showDialog } from "./dom.js";
import { TINT, drawn } from "./pixels.js";

const SIDE = 1536; // of the canvas: a phone could not repaint a whole photo at each touch
const KEY_STEP = SIDE / 50;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const dialog = $("#painter");
const canvas = $("canvas", dialog);
const context = canvas.getContext("2d");
let start; // the mask that the dialog opened with
let actions = []; // each draws itself, so that undoing is drawing all but the last
let stroke; // the points of the one being made
let brush;

const brushWidth = () => ($("#brush-size").value / 100) * Math.min(canvas.width, canvas.height);

export function canvasSize({ naturalWidth, naturalHeight }) {
  const scale = SIDE / Math.max(naturalWidth, naturalHeight);
  return [naturalWidth, naturalHeight].map((side) => Math.ceil(side * scale));
}

/** Resolves to a canvas, tinted where the image is to be redrawn, or to null if nothing is to change. */
export async function paint(image, tint) {
  [canvas.width, canvas.height] = canvasSize(image);
  context.fillStyle = context.strokeStyle = `rgb(${TINT})`;
  context.lineCap = context.lineJoin = "round";
  $("img", dialog).src = image.src;
  $("#easel").style.setProperty("--shape", canvas.width / canvas.height);
  $("#brush-tool").checked = true;
  start = tint;
  actions = [];
  redraw();
  moveBrush([canvas.width / 2, canvas.height / 2]);
  const isDone = (await showDialog(dialog)) === "done";
  return isDone && actions.length ? drawn(canvas, canvas.width, canvas.height) : null;
}

function redraw() {
  stroke = null;
  wipe();
  context.globalCompositeOperation = "source-over";
  if (start) context.drawImage(start, 0, 0, canvas.width, canvas.height);
  for (const action of actions) action();
  $("#undo").ariaDisabled = !actions.length;
}

function perform(action) {
  actions.push(action);
  action();
  $("#undo").ariaDisabled = false;
}

function wipe() {
  context.clearRect(0, 0, canvas.width, canvas.height);
}

function invert() {
  context.globalCompositeOperation = "xor";
  context.fillRect(0, 0, canvas.width, canvas.height);
}

function undo() {
  actions.pop();
  redraw();
}

function trace(points) {
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  context.stroke();
}

function startStroke() {
  // Browsers leave out a line of no length, and a tap must make a dot.
  const points = [[brush[0] - 0.01, brush[1]], brush];
  const style = {
    lineWidth: brushWidth(),
    globalCompositeOperation: $("#eraser").checked ? "destination-out" : "source-over",
  };
  perform(() => {
    Object.assign(context, style);
    trace(points);
  });
  stroke = points;
}

function moveBrush(point) {
  brush = point;
  if (stroke) {
    stroke.push(point);
    trace(stroke.slice(-2));
  }
  Object.assign($("#brush").style, {
    left: `${(100 * point[0]) / canvas.width}%`,
    top: `${(100 * point[1]) / canvas.height}%`,
    width: `${(100 * brushWidth()) / canvas.width}%`,
  });
}

function followPointer(event) {
  if (!event.isPrimary) return;
  const box = canvas.getBoundingClientRect();
  moveBrush([((event.x - box.x) / box.width) * canvas.width, ((event.y - box.y) / box.height) * canvas.height]);
}

canvas.onpointerdown = (event) => {
  if (!event.isPrimary || event.button) return;
  canvas.setPointerCapture(event.pointerId);
  followPointer(event);
  startStroke();
};
canvas.onpointermove = followPointer;
canvas.onlostpointercapture = canvas.onblur = () => (stroke = null);
canvas.onkeyup = (event) => {
  if (event.key === "Shift") stroke = null;
};
canvas.onkeydown = (event) => {
  if (!(event.key in ARROWS)) return;
  event.preventDefault();
  if (event.shiftKey && !stroke) startStroke();
  const ends = [canvas.width, canvas.height];
  moveBrush(ARROWS[event.key].map((way, axis) => Math.min(Math.max(brush[axis] + way * KEY_STEP, 0), ends[axis])));
};
dialog.onkeydown = (event) => {
  if (event.key === "z" && (event.ctrlKey || event.metaKey)) undo();
};
// Escape and a phone's back gesture are too easily made to cost a painting.
dialog.oncancel = (event) => {
  event.preventDefault();
  dialog.close("done");
};
$("#brush-size").oninput = () => moveBrush(brush);
$("#undo").onclick = undo;
$("#invert").onclick = () => perform(invert);
$("#wipe").onclick = () => perform(wipe);
