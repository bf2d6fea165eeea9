// The full view of a job's pictures, one at a time.

import { $, onPress, showDialog } from "./dom.js";
import { reuse, useAsImage } from "./form.js";
import { images } from "./inputs.js";
import { asImage, download, outputOf, showOutput } from "./results.js";

const dialog = $("#viewer");
let job;
let index;
let shown = new AbortController();

export async function view(next, first) {
  job = next;
  turnTo(first);
  $(".prompt", dialog).textContent = job.prompt;
  $(".previous", dialog).hidden = $(".next", dialog).hidden = job.n === 1;
  $(".use", dialog).hidden = !images.most;
  $(".append", dialog).hidden = !images.entries.length || images.entries.length >= images.most;
  await showDialog(dialog);
  shown.abort();
}

function turnTo(place) {
  index = (place + job.n) % job.n;
  shown.abort();
  shown = new AbortController();
  const position = job.n > 1 ? `${index + 1} of ${job.n} · ` : "";
  $("#viewer-title").textContent = `${position}seed ${outputOf(job, index).seed}`;
  $(".error", dialog).textContent = "";
  showOutput($(".stage", dialog), job, index, shown.signal);
}

async function use(replaceFirst) {
  const file = await asImage(job, index);
  dialog.close();
  await useAsImage(file, { replaceFirst });
}

onPress(dialog, ".previous", () => turnTo(index - 1));
onPress(dialog, ".next", () => turnTo(index + 1));
onPress(dialog, ".use", () => use(true));
onPress(dialog, ".append", () => use(false));
onPress(dialog, ".download", () => download(job, index));
onPress(dialog, ".reuse", () => {
  dialog.close();
  reuse(outputOf(job, index));
});
dialog.onkeydown = ({ key }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step && job.n > 1) turnTo(index + step);
};
