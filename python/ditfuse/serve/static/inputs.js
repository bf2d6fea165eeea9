// What a request starts from: its images, a mask over the first, and a last frame.

import { $, count } from "./dom.js";
import { canvasSize, paint } from "./painter.js";
import { decoded, drawn, encoded, isBlank, maskFile, mayBeTurned, tinted } from "./pixels.js";
import { clearProblems, showProblems } from "./problems.js";
import { followImages } from "./settings.js";
import { Uploads } from "./uploads.js";

const maskField = $("[data-field=mask]");
const maskChooser = $("[type=file]", maskField);
export const images = new Uploads("image", followFirstImage);
const lastFrame = new Uploads("last_frame", () => {});
let model;
let saving; // a mask that is still being painted or encoded

const sizeOf = (image) => [image.naturalWidth, image.naturalHeight];
// It belongs to the image that it was made for, and counts while that one is first.
const currentMask = () => (model.takes_mask ? images.chosen[0]?.mask : null);

export function showInputs(next) {
  model = next;
  const most = model.max_images;
  const maxPixels = model.limits.image_pixels;
  const noun = model.makes === "video" ? "First frame" : most > 1 ? "Images" : "Image";
  const hint = most > 1 ? `Up to ${most}; the prompt can refer to them in order` : "";
  images.configure({ most, maxPixels, hint, title: model.needs_image ? noun : `${noun} (optional)` });
  lastFrame.configure({ most: model.takes_last_frame ? 1 : 0, maxPixels, hint: "", title: "Last frame" });
}

function followFirstImage() {
  const any = images.chosen.length > 0;
  const mask = currentMask();
  followImages(any);
  clearProblems(maskField);
  maskField.hidden = !(any && model.takes_mask);
  $("#paint").textContent = mask ? "Edit the mask" : "Paint a mask";
  $("#remove-mask").hidden = !mask;
  $(".hint", maskField).textContent = mask
    ? "Only the tinted part of the first image is redrawn"
    : "In a file, white or transparent marks what to redraw";
}

function setMask(entry, changes) {
  images.set(images.entries.map((other) => (other === entry ? { ...entry, ...changes } : other)));
}

/** A mask fits its image as this browser shows the two, so the server must see them the same way up. */
async function asShown({ file, image }) {
  if (await mayBeTurned(file)) return encoded(drawn(image, ...sizeOf(image)));
  return new Blob([await file.arrayBuffer()]);
}

async function savePainting(entry, tint) {
  if (isBlank(tint)) return setMask(entry, { mask: null });
  const mask = { tint, file: await maskFile(tint, ...sizeOf(entry.image)) };
  setMask(entry, { file: await asShown(entry), mask });
}

async function uploadMask(file) {
  const [entry] = images.entries;
  const refuse = (message) => showProblems([["mask", message]]);
  const image = await decoded(file).catch(() => null);
  if (!image) return refuse(`“${file.name}” is not an image that this browser can read.`);
  const [own, needed] = [image, entry.image].map(sizeOf);
  // As on the server, a scaled copy fits if each side is right to within a pixel.
  if (Math.abs(own[0] * needed[1] - own[1] * needed[0]) >= Math.max(...own, ...needed)) {
    const found = `“${file.name}” is ${own.join(" × ")}.`;
    return refuse(`${found} It must have the shape of the first image, ${needed.join(" × ")}.`);
  }
  const tint = tinted(image, ...canvasSize(entry.image));
  if (isBlank(tint)) return refuse(`Nothing in “${file.name}” is white or transparent, so nothing would be redrawn.`);
  setMask(entry, { file: await asShown(entry), mask: { tint, file: await asShown({ file, image }) } });
}

/** The uploads as they are now, for `restoreInputs`. */
export const currentInputs = () => ({ images: images.chosen, lastFrame: lastFrame.chosen });

export function restoreInputs(inputs) {
  images.set(inputs.images);
  lastFrame.set(inputs.lastFrame);
}

/** [name, file] for each upload. */
export async function inputFields() {
  await saving;
  const name = model.makes === "video" ? "input_reference" : "image[]";
  const mask = currentMask();
  return [
    ...images.chosen.map(({ file }) => [name, file]),
    ...lastFrame.chosen.map(({ file }) => ["last_frame", file]),
    ...(mask ? [["mask", mask.file]] : []),
  ];
}

/** [name, message] for what is missing or too much. */
export function inputProblems(fields) {
  const mebibytes = (bytes) => `${Number((bytes / 2 ** 20).toFixed(1))} MiB`;
  const bytes = fields.reduce((sum, [, file]) => sum + file.size, 0);
  const limit = model.limits.body_bytes;
  const given = images.chosen.length;
  const problems = [];
  if (!given && (model.needs_image || lastFrame.chosen.length)) {
    problems.push([
      "image",
      model.makes === "video" ? "Choose the image that the video starts from." : "Add an image to edit.",
    ]);
  } else if (given > model.max_images) {
    problems.push([
      "image",
      `This model takes ${count(model.max_images, "image")}. Remove ${given - model.max_images}.`,
    ]);
  } else if (bytes > limit) {
    problems.push(["image", `The uploads come to ${mebibytes(bytes)}; this server's limit is ${mebibytes(limit)}.`]);
  }
  return problems;
}

/** Takes files that are dropped or pasted anywhere on the page. */
function receive(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  if (!model || $("dialog[open]")) return;
  if (!images.most) return showProblems([[null, `${model.id} takes no images.`]]);
  (lastFrame.field.contains(event.target) ? lastFrame : images).add([...files]);
}

$("#paint").onclick = async () => {
  await saving;
  const [entry] = images.entries;
  // From the start, since a dialog tells of its closing a frame late, and a request could be sent by then.
  saving = paint(entry.image, entry.mask?.tint).then((tint) => tint && savePainting(entry, tint));
};
$("#upload-mask").onclick = () => maskChooser.click();
maskChooser.onchange = () => {
  saving = uploadMask(maskChooser.files[0]);
  maskChooser.value = "";
};
$("#remove-mask").onclick = () => {
  setMask(images.entries[0], { mask: null });
  $("#paint").focus();
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.addEventListener("drop", (event) => receive(event, event.dataTransfer));
document.addEventListener("paste", (event) => {
  // Office programs copy a picture of the text along with it.
  if (!event.clipboardData.types.includes("text/plain")) receive(event, event.clipboardData);
});
