// The form's typed fields, made from the model's defaults and checked against the server's limits.

import { $, $$, count, make } from "./dom.js";
import { labelOf, settingsOf, typed } from "./words.js";

const MAIN = ["strength", "width", "height", "num_frames", "fps", "num_inference_steps", "guidance_scale", "n", "seed"];
const FOR_IMAGES = ["strength", "reference_area"];
const MAX_SEED = 2n ** 63n - 1n;
// Other ways to say what a field of the form says. The form offers only valid counts of frames.
const SYNONYMS = ["embedded_cfg_scale", "enable_teacache", "adjust_frames", "num_frames_round_down"];
// A job that shows none of these had it off, even if the server has it on by default.
const OFF = { step_cache: "0", sparse_attention: "off", quantization: "off", attention_precision: "off" };
const CHOICES = {
  scheduler: ["euler", "unipc", "lcm"],
  sparse_attention: ["off", "tile", "topk"],
  quantization: ["off", "int8", "fp8"],
  attention_precision: ["off", "int8", "int8-qk"],
  generator_device: ["cpu", "cuda"],
  output_format: ["png", "jpeg", "webp"],
};
const HINTS = {
  strength: "How much of the first image is redrawn, up to 1",
  reference_area: "Pixels in each image",
  sigmas: "As in 1,0.75,0.5",
  dmd_denoising_steps: "As in 1000,757,522",
  shot_prompts: "A line for each shot",
  shot_durations: "In blocks, as in 2,1",
  block_prompts: "A line for each block of frames",
  step_cache: "Approximate; try 0.1",
  sparse_attention: "Approximate",
  sparsity: "From 0 to 1",
  dense_steps: "Before it turns sparse",
  quantization: "Approximate",
  attention_precision: "Approximate",
  output_compression: "From 0 to 100 (best)",
};

let model;
let defaults = {};
const controls = () => $$(".settings [name]");
const controlOf = (name) => controls().find((control) => control.name === name);
// This one is filled in, since an empty negative prompt is not the default one.
const untouched = (name) => (name === "negative_prompt" ? typed(defaults[name]) : "");
const textOf = (control) => (control.matches("textarea") ? control.value : control.value.trim());
const isSet = (control) => !control.closest(".field").hidden && textOf(control) !== untouched(control.name);

/** For a whole number: the first valid value, the step between them, and the last one, if the server says. */
function rangeOf(name) {
  const { limits, size_rules } = model;
  const last = { num_inference_steps: limits.steps, num_frames: limits.frames, n: limits.outputs }[name];
  const rule = size_rules[name] ?? (last && { first: 1, step: 1 });
  if (!rule) return null;
  const { first, step } = rule;
  if (!step) return { first, step: 1, last: first };
  return { first, step, last: last ? last - ((last - first) % step) : Infinity };
}

function rangeInWords({ first, step, last }) {
  if (first === last) return `${first}`;
  if (last === Infinity && first === step) return `a multiple of ${step}`;
  if (step === 1 && last < Infinity) return `from ${first} to ${last}`;
  return `${first}, ${first + step}, ${first + 2 * step} …${last < Infinity ? ` ${last}` : ""}`;
}

function newControl(name) {
  if (name.includes("prompt")) return make("textarea", { rows: 2, dir: "auto", value: untouched(name) });
  const choices = CHOICES[name];
  if (choices) {
    const usual = new Option(defaults[name] === null ? "default" : `default (${defaults[name]})`, "");
    return make("select", {}, usual, ...choices.map((choice) => new Option(choice)));
  }
  const placeholder = { seed: "random", strength: "the model's own" }[name] ?? typed(defaults[name]);
  const inputMode = rangeOf(name) || name === "seed" ? "numeric" : "text";
  return make("input", { placeholder, inputMode, autocomplete: "off", autocapitalize: "off", spellcheck: false });
}

function newField(name) {
  const control = Object.assign(newControl(name), { name, id: `setting-${name}` });
  const range = rangeOf(name);
  const hint = make("p", { className: "hint", id: `${name}-hint` }, range ? rangeInWords(range) : (HINTS[name] ?? ""));
  const field = make(
    "div",
    { className: "field" },
    make("label", { htmlFor: control.id }, labelOf(name)),
    control,
    hint,
  );
  field.dataset.field = name;
  control.setAttribute("aria-describedby", hint.id);
  if (name === "seed") {
    const onclick = () => {
      control.value = "";
      control.dispatchEvent(new Event("input", { bubbles: true }));
    };
    control.after(make("button", { type: "button", title: "Draw a new seed for each request", onclick }, "Random"));
  }
  return field;
}

/** What was typed stays, as long as the model is the same. */
export function showSettings(next) {
  const kept = next.id === model?.id ? controls().map((control) => [control.name, control.value]) : [];
  model = next;
  defaults = { ...model.defaults, output_compression: null };
  if (model.makes === "image") Object.assign(defaults, { n: 1, output_format: "png" });
  const others = Object.keys(defaults).filter((name) => !MAIN.includes(name) && !SYNONYMS.includes(name));
  $("#settings").replaceChildren(...MAIN.filter((name) => name in defaults).map(newField));
  $("#more .settings").replaceChildren(...others.map(newField));
  fill(new Map(kept));
}

export function followImages(any) {
  for (const side of ["width", "height"]) controlOf(side).placeholder = any ? "from the image" : typed(defaults[side]);
  for (const control of FOR_IMAGES.map(controlOf).filter(Boolean)) control.closest(".field").hidden = !any;
}

export function countChanged() {
  const changed = $$("#more [name]").filter(
    (control) => isSet(control) && textOf(control) !== typed(defaults[control.name]),
  );
  $("#changed").textContent = changed.length ? `(${changed.length} changed)` : "";
}

function fill(values) {
  for (const control of controls()) control.value = values.get(control.name) ?? untouched(control.name);
  countChanged();
}

export const resetSettings = () => fill(new Map());

/** Returns the labels of the job's settings that this model does not have. */
export function restoreSettings(job) {
  const own = settingsOf(job).filter(([name]) => name !== "lora" && !SYNONYMS.includes(name));
  const turnedOff = Object.entries(OFF).filter(([name]) => defaults[name]);
  fill(new Map([...turnedOff, ...own.map(([name, value]) => [name, typed(value)])]));
  return own.filter(([name]) => !controlOf(name)).map(([name]) => labelOf(name));
}

function sent(name, text) {
  if (name === "shot_durations") return JSON.stringify(text.split(",").map((part) => part.trim()));
  const isLines = name.endsWith("_prompts") && !text.startsWith('["');
  return isLines ? JSON.stringify(text.split("\n").filter((line) => line.trim())) : text;
}

/** [name, text] for each setting that is not left to the model. */
export function settingFields() {
  return controls()
    .filter(isSet)
    .map((control) => [control.name, sent(control.name, textOf(control))]);
}

function problemWith(name, text) {
  if (name === "seed" && !(/^(-1|\d+)$/.test(text) && BigInt(text) <= MAX_SEED)) {
    return `The seed must be a whole number from 0 to ${MAX_SEED}, or empty for a random one.`;
  }
  const length = [...text].length;
  if (name.endsWith("prompt") && length > model.limits.prompt_chars) {
    return `This has ${count(length, "character")}; the limit is ${model.limits.prompt_chars.toLocaleString("en")}.`;
  }
  const range = rangeOf(name);
  if (!range) return null;
  const { first, step, last } = range;
  const isValid = (number) => number >= first && number <= last && (number - first) % step === 0;
  const value = /^\d+$/.test(text) ? Number(text) : NaN;
  if (isValid(value)) return null;
  const below = value - ((value - first) % step);
  const nearest = [below, below + step].filter(isValid).join(" or ");
  return `${labelOf(name)} must be ${rangeInWords(range)}.${step > 1 && nearest ? ` Try ${nearest}.` : ""}`;
}

/** [name, message] for what is known to be wrong without asking the server, which checks the rest. */
export function settingProblems(fields) {
  const problems = fields.map(([name, text]) => [name, problemWith(name, text)]).filter(([, message]) => message);
  const { width, height } = Object.fromEntries(fields);
  const { pixels } = model.limits;
  if (!problems.length && width * height > pixels) {
    const side = Math.floor(Math.sqrt(pixels));
    problems.push([
      "width",
      `${width} × ${height} is too large: the limit is ${count(pixels, "pixel")} (${side} × ${side}).`,
    ]);
  }
  return problems;
}
