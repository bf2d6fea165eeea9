// The request form: sending it, and putting a job or its result back into it.

import { post } from "./api.js";
import { $ } from "./dom.js";
import { currentInputs, images, inputFields, inputProblems, restoreInputs, showInputs } from "./inputs.js";
import { loraFields, loraProblems, resetLoras, restoreLoras } from "./loras.js";
import { clearProblems, showProblems } from "./problems.js";
import {
  countChanged,
  resetSettings,
  restoreSettings,
  settingFields,
  settingProblems,
  showSettings,
} from "./settings.js";
import { listed, reworded, uploadsOf } from "./words.js";

const REMEMBERED_JOBS = 24;
const NO_INPUTS = { images: [], lastFrame: [] };

const form = $("#order");
const promptBox = $("#prompt");
const uploaded = new Map(); // by job, since the server keeps no uploads
let model;
let isSending = false;

const notify = (text) => ($("#notice").textContent = text);

export function showForm(next) {
  if (model && model.id !== next.id) {
    resetLoras();
    notify(`The server now runs ${next.id}, so the settings are its own. Your prompt is kept.`);
  }
  model = next;
  document.title = `ditfuse: ${model.id}`;
  $("#model").textContent = model.id;
  showSettings(model);
  showInputs(model);
  clearProblems();
}

async function send() {
  const files = await inputFields();
  const texts = [["prompt", promptBox.value], ...settingFields()];
  const problems = [...inputProblems(files), ...settingProblems(texts), ...loraProblems()];
  if (!promptBox.value.trim()) problems.push(["prompt", "Describe what to make."]);
  if (problems.length) return showProblems(problems);
  if (!texts.some(([name]) => name === "seed")) texts.push(["seed", "-1"]);
  const route = model.makes === "video" ? "videos" : files.length ? "images/edits" : "images/generations";
  const inputs = currentInputs();
  // With the model's name, a server that has just changed refuses a form that was made for another.
  const job = await post(`v1/${route}`, [["model", model.id], ...texts, ...loraFields(), ...files]);
  uploaded.set(job.id, inputs);
  if (uploaded.size > REMEMBERED_JOBS) uploaded.delete(uploaded.keys().next().value);
  form.dispatchEvent(new Event("queued"));
}

function bringIntoView() {
  $("#fields").scrollTop = 0;
  $("aside").scrollIntoView();
  // On a phone, a focused text box would cover the form with the keyboard.
  (matchMedia("(pointer: coarse)").matches ? $("#generate") : promptBox).focus({ preventScroll: true });
}

export function reuse(job) {
  const inputs = uploaded.get(job.id);
  const uploads = uploadsOf(job);
  promptBox.value = job.prompt;
  // What is in the form may be the very files, added again.
  if (inputs || !uploads.length) restoreInputs(inputs ?? NO_INPUTS);
  const lacking = [...restoreSettings(job), ...restoreLoras(job.lora).map((name) => `LoRA “${name}”`)];
  clearProblems();
  const remarks = [
    "The job's settings are in the form.",
    job.model !== model.id && `It was made by ${job.model}, so this model's result will differ.`,
    lacking.length && `Left out, since this server lacks them: ${listed(lacking)}.`,
    uploads.length && !inputs && `It also had ${listed(uploads)}, which the server does not keep: add the same again.`,
  ];
  notify(remarks.filter(Boolean).join(" "));
  bringIntoView();
}

export async function useAsImage(file, options) {
  await images.add([file], options);
  notify(options.replaceFirst ? "The next request starts from that result." : "That result is added to the images.");
  bringIntoView();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (isSending) return;
  const button = $("#generate");
  // Not `disabled`, which would take the keyboard's focus away.
  button.ariaDisabled = isSending = true;
  button.textContent = "Sending…";
  notify("");
  clearProblems();
  await send().catch((error) => showProblems([[error.param, reworded(error)]]));
  button.ariaDisabled = isSending = false;
  button.textContent = "Generate";
};
form.onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  form.requestSubmit();
};
form.oninput = (event) => {
  clearProblems(event.target.closest("[data-field]"));
  countChanged();
};
$("#defaults").onclick = () => {
  resetSettings();
  resetLoras();
  clearProblems();
  notify("");
};
