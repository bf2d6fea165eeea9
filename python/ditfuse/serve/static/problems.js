// Says what is wrong beside the field that is wrong, and in view.

import { $, $$, make } from "./dom.js";

// The server's other names for the form's fields.
const FIELDS = { size: "width", input_reference: "image", "image[]": "image", seconds: "num_frames" };
const controlOf = (field) => $(".add:not([hidden])", field) ?? $(":enabled:not([hidden])", field);

export function clearProblems(within = $("#order")) {
  $("#problem").textContent = "";
  for (const error of $$(".field-error", within)) error.remove();
  for (const control of $$("[aria-invalid]", within)) {
    control.ariaInvalid = null;
    control.setAttribute("aria-describedby", control.dataset.describedBy);
  }
}

/** Takes [field's name, message] pairs. A message with no field goes above the Generate button. */
export function showProblems(problems) {
  clearProblems();
  for (const [name, message] of problems) {
    const field = $$("[data-field]").find((field) => field.dataset.field === (FIELDS[name] ?? name) && !field.hidden);
    if (field) mark(field, message);
    else $("#problem").textContent = message;
  }
  $("#order [aria-invalid]")?.focus({ preventScroll: true });
  const first = $(".field-error");
  if (first) first.scrollIntoView({ block: "center" });
  else $("#send").scrollIntoView({ block: "nearest" });
}

function mark(field, message) {
  const control = controlOf(field);
  const error = make(
    "p",
    { id: `${field.dataset.field}-error`, className: "error field-error", role: "alert" },
    message,
  );
  field.append(error);
  field.closest("details")?.setAttribute("open", "");
  control.dataset.describedBy ??= control.getAttribute("aria-describedby") ?? "";
  control.setAttribute("aria-describedby", error.id);
  control.ariaInvalid = "true";
}
