// What the page calls the server's fields, and how it words jobs and errors.

import { $, count } from "./dom.js";

const LABELS = {
  n: "Pictures",
  num_frames: "Frames",
  fps: "Frames a second",
  num_inference_steps: "Steps",
  guidance_scale: "Guidance",
  guidance_scale_2: "Guidance, low noise",
  true_cfg_scale: "True CFG scale",
  embedded_cfg_scale: "Embedded CFG scale",
  cfg_normalization: "CFG normalization",
  dmd_denoising_steps: "DMD timesteps",
  input_reference: "Image",
  lora: "LoRAs",
};
// The fields of a job that are not its settings.
const ENVELOPE = new Set([
  ...["id", "object", "prompt", "status", "progress", "error", "notes", "url", "inputs", "size", "seconds"],
  ...["created_at", "completed_at", "expires_at", "inference_time_s", "model", "server_settings"],
]);
const REFUSALS = {
  queue_full: "The queue is full. Try again when a job has ended.",
  model_not_found: "The server now runs another model. Check the form, and try again.",
};

const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const labelOf = (name) => LABELS[name] ?? capitalized(name.replaceAll("_", " "));
export const listed = (items) => new Intl.ListFormat("en-GB").format(items);

/** A message of the server's as a sentence, with labels for the form's fields. Quotes stay. */
export function reworded({ code, message }) {
  const quotesAndNames = /(?<!\S)(?:'[^']*'|"[^"]*"|([a-z]+_\w+))/g;
  const relabel = (text, name) => (name && (LABELS[name] || $(`[data-field=${name}]`)) ? labelOf(name) : text);
  return REFUSALS[code] ?? capitalized(message.replace(quotesAndNames, relabel)).replace(/\.?$/, ".");
}

/** A setting's value as it is typed. */
export function typed(value) {
  if (!Array.isArray(value)) return String(value ?? "");
  if (value.every((item) => typeof item === "number")) return value.join(",");
  return value.some((text) => text.includes("\n")) ? JSON.stringify(value) : value.join("\n");
}

export function settingsOf(job) {
  const meaningless = job.object === "video" ? ["n"] : ["num_frames", "fps"];
  return Object.entries(job).filter(
    ([name, value]) => value !== null && !ENVELOPE.has(name) && !meaningless.includes(name),
  );
}

export function uploadsOf({ inputs }) {
  return [
    inputs?.images && count(inputs.images, "image"),
    inputs?.mask && "a mask",
    inputs?.last_frame && "a last frame",
  ].filter(Boolean);
}

export const seedsOf = (job) =>
  job.n > 1 ? `seeds ${job.seed} to ${job.seed + BigInt(job.n - 1)}` : `seed ${job.seed}`;

export function factsOf(job) {
  const facts = [
    job.n > 1 && count(job.n, "picture"),
    `${job.width} × ${job.height}`,
    job.seconds && `${Number(Number(job.seconds).toFixed(2))} s`,
    job.num_inference_steps && count(job.num_inference_steps, "step"),
    seedsOf(job),
  ];
  return facts.filter(Boolean).join(" · ");
}

/** [label, text] for everything that is known of how a job was made. */
export function recordOf(job) {
  const shown = (name, value) =>
    name === "lora" ? value.map((lora) => `${lora.name} at ${lora.strength}`).join(", ") : typed(value);
  const settings = [...settingsOf(job), ...Object.entries(job.server_settings)];
  const rows = [
    ["Model", job.model],
    ["Made from", listed(uploadsOf(job))],
    ...settings.map(([name, value]) => [labelOf(name), shown(name, value)]),
    ["Asked for", new Date(job.created_at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })],
    ["Took", job.inference_time_s && `${job.inference_time_s.toFixed(1)} s`],
  ];
  return rows.filter(([, text]) => text);
}
