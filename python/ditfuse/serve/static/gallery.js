// A card for each job that has ended.

import { call, jobPath } from "./api.js";
import { $, $$, confirmed, fromTemplate, make, onPress, showJobs } from "./dom.js";
import { reuse, useAsImage } from "./form.js";
import { images } from "./inputs.js";
import { asImage, download, showOutput } from "./results.js";
import { view } from "./viewer.js";
import { factsOf, recordOf, reworded } from "./words.js";

const MOST_TILES = 9;

const nounOf = (job) =>
  job.object === "video" ? "this video" : job.n > 1 ? `these ${job.n} pictures` : "this picture";

async function remove(job) {
  const wording = { question: `Delete ${nounOf(job)}?`, consequence: "This cannot be undone.", action: "Delete" };
  if (job.status === "completed" && !(await confirmed({ ...wording, subject: job.prompt }))) return;
  await call(jobPath(job), { method: "DELETE" }).catch((error) => {
    if (error.status !== 404) throw error;
  });
  document.dispatchEvent(new Event("jobschanged"));
}

function showTiles(stage, job, signal) {
  const tiles = Math.min(job.n, MOST_TILES);
  const columns = Math.ceil(Math.sqrt(tiles));
  stage.style.setProperty("--columns", columns);
  stage.style.setProperty("--rows", Math.ceil(tiles / columns));
  for (let index = 0; index < tiles; index++) {
    const ariaLabel = job.n > 1 ? `View picture ${index + 1} of ${job.n}` : "View the picture";
    const tile = make("button", { className: "tile", ariaLabel, onclick: () => view(job, index) });
    stage.append(tile);
    showOutput(tile, job, index, signal);
  }
  if (job.n > tiles) stage.lastChild.dataset.more = `+${job.n - tiles}`;
}

function newCard(job) {
  const card = fromTemplate("card");
  const stage = $(".stage", card);
  const wanted = new AbortController();
  card.addEventListener("removed", () => wanted.abort());
  if (job.status === "failed")
    stage.append(make("p", { className: "failure" }, make("b", {}, "Failed"), reworded(job.error)));
  else if (job.object === "video") showOutput(stage, job, 0, wanted.signal);
  else showTiles(stage, job, wanted.signal);

  $(".prompt", card).textContent = job.prompt;
  $(".facts", card).textContent = factsOf(job);
  $(".notes", card).textContent = job.notes.map((message) => reworded({ message })).join(" ");
  $("dl", card).append(
    ...recordOf(job).flatMap(([label, text]) => [make("dt", {}, label), make("dd", { dir: "auto" }, text)]),
  );

  $(".use", card).textContent = job.object === "video" ? "Use last frame" : "Use as image";
  onPress(card, ".reuse", () => reuse(job));
  onPress(card, ".use", async () => useAsImage(await asImage(job, 0), { replaceFirst: true }));
  onPress(card, ".view", () => view(job, 0));
  onPress(card, ".download", () => download(job, 0));
  onPress(card, ".remove", () => remove(job));
  // One of several is chosen in the full view.
  const unfit = job.status === "failed" ? ".use, .download, .view" : job.n > 1 ? ".use, .download" : ".view";
  for (const button of $$(unfit, card)) button.remove();
  return card;
}

export function showGallery(jobs) {
  showJobs($("#gallery"), jobs, newCard);
  for (const button of $$("#gallery .use")) button.hidden = !images.most;
}
