// A job's files: showing them, saving them, and handing them to the form.

import { call, jobPath, storedKey } from "./api.js";
import { make } from "./dom.js";
import { lastFrame } from "./pixels.js";

const FIRST_RETRY_MS = 1000;
const LAST_RETRY_MS = 15000;

const pathOf = (job, index) => `${jobPath(job)}/content?index=${index}`;
const fetched = async (job, index) => (await call(pathOf(job, index))).blob();

/** One of a job's outputs, as a job of its own. */
export const outputOf = (job, index) => ({ ...job, n: 1, seed: job.seed + BigInt(index) });

/** Resolves to an image or a video that has begun to load. */
async function load(job, index) {
  // A media element cannot send the key, so with one the file is fetched first.
  const src = storedKey() ? URL.createObjectURL(await fetched(job, index)) : pathOf(job, index);
  const element =
    job.object === "video"
      ? make("video", { controls: true, loop: true, playsInline: true, preload: "metadata", ariaLabel: job.prompt })
      : make("img", { alt: job.prompt });
  return new Promise((resolve, reject) => {
    element.onload = element.onloadedmetadata = () => resolve(element);
    element.onerror = () => {
      URL.revokeObjectURL(src);
      reject(new Error("It could not be shown."));
    };
    element.src = src;
  });
}

/** Fills `holder` with an output, trying again until `signal` says that it is no longer wanted. */
export async function showOutput(holder, job, index, signal, delay = FIRST_RETRY_MS) {
  if (signal.aborted) return;
  const say = (text) => holder.replaceChildren(make("span", { className: "state" }, text));
  if (delay === FIRST_RETRY_MS) say("Loading…");
  const element = await load(job, index).catch(() => null);
  const free = () => URL.revokeObjectURL(element?.src);
  if (signal.aborted) return free();
  if (element) {
    signal.addEventListener("abort", free);
    return holder.replaceChildren(element);
  }
  say("Could not be loaded. Trying again…");
  setTimeout(() => showOutput(holder, job, index, signal, Math.min(2 * delay, LAST_RETRY_MS)), delay);
}

const stemOf = (job, index) => `${job.id.slice(0, 14)}_seed${outputOf(job, index).seed}`;

export async function download(job, index) {
  const file = await fetched(job, index);
  const href = URL.createObjectURL(file);
  make("a", { href, download: `${stemOf(job, index)}.${file.type.split("/")[1]}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000); // A browser may first ask where to save it.
}

/** A picture, or a video's last frame, as a file to upload. */
export async function asImage(job, index) {
  const file = await fetched(job, index);
  const isVideo = job.object === "video";
  const image = isVideo ? await lastFrame(file) : file;
  const name = `${isVideo ? "Last frame" : "Result"} of seed ${outputOf(job, index).seed}`;
  return new File([image], name, { type: image.type });
}
