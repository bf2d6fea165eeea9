// Small helpers. Text from users and from the server goes into the page as text, never as markup.

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PIXELS = 16;

export const $ = (selector, within = document) => within.querySelector(selector);
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
export const fromTemplate = (id) => $(`template#${id}`).content.firstElementChild.cloneNode(true);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Leaves the same text alone, or a screen reader would say it again at each poll. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Gives a button of `owner` an action, whose failure is shown in the owner's own place for errors. */
export function onPress(owner, selector, action) {
  $(selector, owner).onclick = async () => {
    $(".error", owner).textContent = "";
    try {
      await action();
    } catch (error) {
      $(".error", owner).textContent = error.message;
    }
  };
}

/** Keeps a child for each job, in order. One that stays is not moved, which would stop its video and take its focus. */
export function showJobs(parent, jobs, create) {
  const ids = new Set(jobs.map((job) => job.id));
  for (const gone of [...parent.children].filter((child) => !ids.has(child.id))) {
    if (gone.contains(document.activeElement)) $("#results").focus({ preventScroll: true });
    gone.remove();
    gone.dispatchEvent(new Event("removed"));
  }
  jobs.forEach((job, place) => {
    const child = parent.children.namedItem(job.id) ?? Object.assign(create(job), { id: job.id });
    if (parent.children[place] !== child) parent.insertBefore(child, parent.children[place] ?? null);
  });
}

/** Resolves to the value of the button that closed the dialog, or to "" for Escape. */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      // The event comes a frame late, so it may be that of an earlier showing.
      if (!dialog.open) resolve(dialog.returnValue);
    };
  });
}

export async function confirmed({ question, subject, consequence, action }) {
  const dialog = $("#confirm");
  $("#question").textContent = question;
  $("#subject").textContent = subject;
  $(".faint", dialog).textContent = consequence;
  $(".danger", dialog).textContent = action;
  dialog.onmousedown = (event) => event.preventDefault(); // A stray click leaves the focus on the safe answer.
  return (await showDialog(dialog)) === "yes";
}

/** The second half of a double click, or a held Enter, would press whatever the first half brought there. */
export function ignoreRepeatedPresses() {
  let last = { timeStamp: -Infinity };
  const onClick = (event) => {
    if (!event.detail || !event.target.closest("button:not([data-repeats])")) return;
    // Some phones do not count taps in `detail`.
    const near = Math.hypot(event.x - last.x, event.y - last.y) < DOUBLE_CLICK_PIXELS;
    const repeated = event.detail > 1 || (near && event.timeStamp - last.timeStamp < DOUBLE_CLICK_MS);
    last = event;
    if (repeated) swallow(event);
  };
  const onKey = (event) => {
    const breaksLine = event.target.matches("textarea") && !event.ctrlKey && !event.metaKey;
    if (event.key === "Enter" && event.repeat && !breaksLine) swallow(event);
  };
  document.addEventListener("click", onClick, { capture: true });
  document.addEventListener("keydown", onKey, { capture: true });
}

function swallow(event) {
  event.preventDefault();
  event.stopPropagation();
}
