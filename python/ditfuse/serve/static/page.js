// Keeps the page in step with the server: its model, its LoRAs, its queue and one page of its results.

import { read, storeKey, storedKey } from "./api.js";
import { $, ignoreRepeatedPresses, setText } from "./dom.js";
import { showForm } from "./form.js";
import { showGallery } from "./gallery.js";
import { showLoras } from "./loras.js";
import { showQueue } from "./queue.js";
import { reworded } from "./words.js";

const PAGE_SIZE = 12;
const BUSY_POLL_MS = 400;
const IDLE_POLL_MS = 2000;
const QUEUE = "v1/jobs?status=in_progress&status=queued&order=asc&limit=100";
const ENDED = `v1/jobs?status=completed&status=failed&limit=${PAGE_SIZE}`;

const cursors = []; // the last id of each newer page
const lastShown = new Map();
let lastId;
let timer;
let turn = 0;
let queuedIds = [];

/** Rebuilding a part of the form takes the focus from it, so that is done only when it must be. */
function whenChanged(show, value) {
  const text = JSON.stringify(value, (name, part) => (typeof part === "bigint" ? String(part) : part));
  if (lastShown.get(show) !== text) show(value);
  lastShown.set(show, text);
}

async function readEnded() {
  if (!cursors.length) return read(ENDED);
  // A server that has restarted no longer knows where a deleted job was.
  return read(`${ENDED}&after=${cursors.at(-1)}`).catch((error) => {
    if (error.status !== 404) throw error;
    return { data: [] };
  });
}

function showJobs(queue, ended) {
  const endedIds = ended.data.map((job) => job.id);
  const queued = queue.data.filter((job) => !endedIds.includes(job.id));
  const news = ended.data.find((job) => queuedIds.includes(job.id));
  if (news) $("#news").textContent = `${news.status === "failed" ? "Failed" : "Finished"}: ${news.prompt}`;
  queuedIds = queued.map((job) => job.id);
  lastId = ended.last_id;
  $("#results").hidden = false;
  showQueue(queued, queue.has_more);
  showGallery(ended.data);
  $("#empty").hidden = ended.data.length > 0;
  $("#newer").hidden = !cursors.length;
  $("#older").hidden = !ended.has_more;
}

function showLock(isLocked) {
  const opening = isLocked ? $("#unlock") : $("#order");
  const wasHidden = opening.hidden;
  $("#unlock").hidden = !isLocked;
  $("#order").hidden = isLocked;
  setText($("#key-error"), isLocked && storedKey() ? "That key is wrong." : "");
  if (wasHidden) $("input, textarea", opening).focus({ preventScroll: true });
}

async function refresh() {
  const ours = ++turn;
  let trouble = "";
  clearTimeout(timer);
  try {
    const [models, loras, queue] = await Promise.all([read("v1/models"), read("v1/list_loras"), read(QUEUE)]);
    const ended = await readEnded(); // Afterwards, so that a job which ends meanwhile is not missing from both.
    if (ours !== turn) return;
    if (!ended.data.length && cursors.pop()) return refresh();
    whenChanged(showForm, models.data[0]);
    whenChanged(showLoras, loras);
    showLock(false);
    showJobs(queue, ended);
  } catch (error) {
    if (ours !== turn) return;
    if (error.status === 401) showLock(true);
    else trouble = `${reworded(error)} Trying again…`;
  }
  setText($("#connection"), trouble);
  timer = setTimeout(refresh, queuedIds.length && !trouble && !document.hidden ? BUSY_POLL_MS : IDLE_POLL_MS);
}

async function turnPage() {
  await refresh();
  $("#results").focus({ preventScroll: true });
  $("#results").scrollIntoView();
}

$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  storeKey($("#key").value.trim());
  refresh();
};
$("#order").addEventListener("queued", async () => {
  cursors.length = 0;
  await refresh();
  // On a phone, the results are below the form.
  if ($("main").getBoundingClientRect().top > 0) $("main").scrollIntoView();
});
$("#older").onclick = () => {
  if (cursors.at(-1) !== lastId) cursors.push(lastId);
  turnPage();
};
$("#newer").onclick = () => {
  cursors.pop();
  turnPage();
};
document.addEventListener("jobschanged", refresh);
document.addEventListener("visibilitychange", refresh);
ignoreRepeatedPresses();
refresh();
