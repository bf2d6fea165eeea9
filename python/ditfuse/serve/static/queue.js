// The jobs that run or wait, in the order in which they will end.

import { call, jobPath } from "./api.js";
import { $, confirmed, fromTemplate, onPress, setText, showJobs } from "./dom.js";
import { reuse } from "./form.js";
import { factsOf } from "./words.js";

const list = $("#queue ol");

async function cancel(job) {
  const wording = { question: "Cancel this job?", consequence: "Its work so far is lost.", action: "Cancel the job" };
  if (!(await confirmed({ ...wording, subject: job.prompt }))) return;
  // It may have finished while the question was open.
  await call(`${jobPath(job)}?keep_completed=true`, { method: "DELETE" }).catch((error) => {
    if (error.status !== 404 && error.status !== 409) throw error;
  });
  document.dispatchEvent(new Event("jobschanged"));
}

function newRow(job) {
  const row = fromTemplate("waiting");
  Object.assign($(".prompt", row), { textContent: job.prompt, title: job.prompt });
  $(".facts", row).textContent = factsOf(job);
  onPress(row, ".reuse", () => reuse(job));
  onPress(row, ".remove", () => cancel(job));
  return row;
}

export function showQueue(jobs, hasMore) {
  showJobs(list, jobs, newRow);
  jobs.forEach((job, place) => {
    const row = list.children[place];
    const isRunning = job.status === "in_progress";
    setText($(".state", row), isRunning ? `${job.progress}%` : "Waiting");
    Object.assign($("progress", row), { value: job.progress, hidden: !isRunning });
  });
  const waiting = jobs.filter((job) => job.status === "queued").length;
  setText($("#queue-title span"), waiting ? `${hasMore ? "over " : ""}${waiting} waiting` : "");
  $("#queue").hidden = !jobs.length;
}
