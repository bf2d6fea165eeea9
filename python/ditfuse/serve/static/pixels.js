// Images and masks on a canvas. The browser has turned them upright, so sizes here are those that the user sees.

import { make } from "./dom.js";

export const TINT = [255, 0, 220];

// Frees a file once the element that shows it is gone.
const forget = new FinalizationRegistry((url) => URL.revokeObjectURL(url));

/** Rejects if the browser cannot read the file. */
export async function decoded(file) {
  const image = make("img", { src: URL.createObjectURL(file) });
  forget.register(image, image.src);
  await new Promise((onload, onerror) => Object.assign(image, { onload, onerror }));
  return image;
}

export function drawn(source, width, height) {
  const canvas = make("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  if (source) context.drawImage(source, 0, 0, width, height);
  return canvas;
}

export const encoded = (canvas, type = "image/png") => new Promise((resolve) => canvas.toBlob(resolve, type, 0.95));

const pixelsOf = (canvas) => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);

/** A mask file as the server reads it, tinted where it redraws: what is transparent, or with none, what is white. */
export function tinted(image, width, height) {
  const canvas = drawn(image, width, height);
  const pixels = pixelsOf(canvas);
  const { data } = pixels;
  const hasAlpha = data.some((value, place) => place % 4 === 3 && value < 128);
  for (let place = 0; place < data.length; place += 4) {
    const grey = 0.299 * data[place] + 0.587 * data[place + 1] + 0.114 * data[place + 2];
    const redrawn = (hasAlpha ? 255 - data[place + 3] : grey) >= 128;
    data.set(TINT, place);
    data[place + 3] = redrawn ? 255 : 0;
  }
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

export const isBlank = (canvas) => !pixelsOf(canvas).data.some((value, place) => place % 4 === 3 && value >= 128);

/** The reverse of `tinted`: a PNG that is white where the tint is, and black elsewhere. */
export function maskFile(tint, width, height) {
  const canvas = drawn(tint, width, height);
  const context = canvas.getContext("2d");
  for (const [globalCompositeOperation, fillStyle] of [
    ["source-in", "white"],
    ["destination-over", "black"],
  ]) {
    Object.assign(context, { globalCompositeOperation, fillStyle }).fillRect(0, 0, width, height);
  }
  return encoded(canvas);
}

/** Whether the file says which way is up in a form that the server reads and browsers may not. */
export async function mayBeTurned(file) {
  const bytes = new TextDecoder("latin1").decode(await file.arrayBuffer());
  const isJpeg = bytes.startsWith("\xff\xd8");
  if (isJpeg && bytes.includes("Exif\0\0")) return false;
  return /tiff:Orientation(="|>)[2-8]/.test(bytes) || (!isJpeg && /eXIf|EXIF/.test(bytes));
}

export async function lastFrame(file) {
  const video = make("video", { src: URL.createObjectURL(file), muted: true, playsInline: true, preload: "auto" });
  forget.register(video, video.src);
  await new Promise((resolve, reject) => {
    video.onloadedmetadata = () => (video.currentTime = video.duration);
    video.onseeked = resolve;
    video.onerror = () => reject(new Error("This browser cannot read the video."));
  });
  return encoded(drawn(video, video.videoWidth, video.videoHeight));
}
