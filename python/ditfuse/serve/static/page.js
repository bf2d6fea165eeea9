// Whatever comes from the server goes into the page as textContent, never as markup.

const PAGE_SIZE = 12;
const LABELS = {
  num_frames: "Frames", fps: "Frames a second", num_inference_steps: "Steps", guidance_scale: "Guidance",
  guidance_scale_2: "Guidance, low noise", true_cfg_scale: "True CFG scale", embedded_cfg_scale: "Embedded CFG scale",
  cfg_normalization: "CFG normalization", dmd_denoising_steps: "DMD timesteps",
};
const $ = (selector, within = document) => within.querySelector(selector);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const order = $("#order");
const cards = new Map();
const cursors = []; // the last id of each newer page
let model, timer, lastId, turn = 0;

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) $("#unlock").hidden = false;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

async function read(path, options) {
  // A seed can be too large for a JavaScript number.
  const exact = (name, value, context) => (name === "seed" ? BigInt(context?.source ?? value) : value);
  return JSON.parse(await (await call(path, options)).text(), exact);
}

async function attempt(action) {
  $("#problem").textContent = "";
  try {
    await action();
  } catch (error) {
    $("#problem").textContent = error.message;
  }
  await refresh();
}

function showForm() {
  document.title = `ditfuse: ${model.id}`;
  $("#model").textContent = model.id;
  $("#upload").hidden = !model.takes_image;
  const { negative_prompt, ...settings } = model.defaults;
  order.negative_prompt.placeholder = negative_prompt ?? "";
  $("#settings").replaceChildren(...Object.entries({ ...settings, seed: "random" }).map(([name, value]) => {
    const label = make("label", { textContent: LABELS[name] ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ") });
    label.append(make("input", { name, placeholder: value ?? "", inputMode: "decimal", autocomplete: "off" }));
    return label;
  }));
  order.hidden = false;
}

async function submit() {
  const body = new FormData();
  for (const [name, value] of new FormData(order)) {
    if (value instanceof File ? value.name : value.trim()) body.set(name, value);
  }
  if (!body.has("seed")) body.set("seed", crypto.getRandomValues(new Uint32Array(1))[0]);
  const path = model.makes === "video" ? "v1/videos" : "v1/images/generations";
  $("#generate").disabled = true;
  try {
    await read(path, { method: "POST", body, headers: { Prefer: "respond-async" } });
    cursors.length = 0;
  } finally {
    $("#generate").disabled = false;
  }
}

function newCard(job) {
  const card = $("#card").content.firstElementChild.cloneNode(true);
  const seeds = job.n > 1 ? `seeds ${job.seed} to ${job.seed + BigInt(job.n - 1)}` : `seed ${job.seed}`;
  const facts = [seeds, job.size, job.seconds && `${+Number(job.seconds).toFixed(2)} s`, `${job.num_inference_steps} steps`];
  card.id = job.id;
  $(".prompt", card).textContent = job.prompt;
  $(".facts", card).textContent = facts.filter(Boolean).join(" · ");
  $(".remove", card).onclick = () => attempt(() => read(`v1/${job.object}s/${job.id}`, { method: "DELETE" }));
  cards.set(job.id, card);
  return card;
}

async function showResult(card, job) {
  const shown = [];
  for (let index = 0; index < job.n; index++) {
    // A media element cannot send the key, so with one the file is fetched first.
    let src = `v1/${job.object}s/${job.id}/content?index=${index}`;
    if (sessionStorage.getItem("key")) src = URL.createObjectURL(await (await call(src)).blob());
    if (!card.isConnected) return URL.revokeObjectURL(src);
    const video = job.object === "video";
    shown.push(video ? make("video", { src, controls: true, loop: true, playsInline: true }) : make("img", { src, alt: job.prompt }));
    $(".stage", card).replaceChildren(...shown);
    $("footer", card).append(make("a", { href: src, download: `${job.id}_${index}`, textContent: "Download" }));
  }
}

function update(card, job) {
  if (card.dataset.status === "completed") return;
  const active = job.status === "queued" || job.status === "in_progress";
  const states = { queued: "Waiting", in_progress: `${job.progress}%`, completed: "Loading", failed: "Failed" };
  card.dataset.status = job.status;
  $(".state", card).textContent = states[job.status];
  Object.assign($("progress", card), { value: job.progress, hidden: !active });
  $(".notes", card).textContent = job.notes.join("; ");
  $(".error", card).textContent = job.error?.message ?? "";
  $(".remove", card).textContent = active ? "Cancel" : "Delete";
  if (job.status === "completed") showResult(card, job).catch((error) => ($(".error", card).textContent = error.message));
}

function showGallery(page) {
  const gallery = $("#gallery");
  for (const [id, card] of cards) {
    if (page.data.some((job) => job.id === id)) continue;
    for (const link of card.querySelectorAll("a")) URL.revokeObjectURL(link.href);
    card.remove();
    cards.delete(id);
  }
  page.data.forEach((job, place) => {
    const card = cards.get(job.id) ?? newCard(job);
    // Moving a card would stop its video.
    if (gallery.children[place] !== card) gallery.insertBefore(card, gallery.children[place] ?? null);
    update(card, job);
  });
  lastId = page.last_id;
  $("#empty").hidden = cards.size > 0;
  $("#newer").hidden = !cursors.length;
  $("#older").hidden = !page.has_more;
}

async function refresh() {
  const ours = ++turn;
  let busy = false, trouble = "";
  try {
    if (!model) {
      model = (await read("v1/models")).data[0];
      showForm();
    }
    const page = await read(`v1/${model.makes}s?limit=${PAGE_SIZE}&after=${cursors.at(-1) ?? ""}`);
    if (ours !== turn) return;
    $("#unlock").hidden = true;
    showGallery(page);
    busy = page.data.some((job) => !job.completed_at);
  } catch (error) {
    if (error.status === 404 && cursors.pop()) return refresh();
    trouble = error.status !== 401 ? error.message : sessionStorage.getItem("key") ? "That key is wrong." : "";
  }
  $("#connection").textContent = trouble;
  clearTimeout(timer);
  timer = setTimeout(refresh, busy ? 250 : 2000);
}

function onSubmit(form, action) {
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(action);
  };
}

onSubmit(order, submit);
onSubmit($("#unlock"), () => sessionStorage.setItem("key", $("#key").value));
$("#clear").onclick = () => (order.input_reference.value = "");
$("#older").onclick = () => attempt(() => cursors.push(lastId));
$("#newer").onclick = () => attempt(() => cursors.pop());
refresh();
