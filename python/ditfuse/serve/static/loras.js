// The LoRAs for one request, from those that the server offers.

import { $, $$, fromTemplate } from "./dom.js";
import { clearProblems } from "./problems.js";
import { listed } from "./words.js";

const field = $("[data-field=lora]");
let offered = [];
let serverWide = []; // what a request gets if it names none
let isOwn = false; // whether the rows are the user's choice, and no longer follow the server's

const rows = () => $$("li", field);
const stem = (file) => file.replace(/\.safetensors$/, "");
const nameOf = (row) => $("select", row).value;

function newRow({ name, strength, target = "all" }) {
  const row = fromTemplate("lora");
  const names = new Set([...offered, stem(name)]);
  $("select", row).append(...[...names].map((other) => new Option(other, other, false, other === stem(name))));
  $("input", row).value = strength;
  row.dataset.target = target;
  $("button", row).onclick = () => {
    row.remove();
    own();
    $("#add-lora").focus();
  };
  return row;
}

function own() {
  isOwn = true;
  clearProblems(field);
  $(".hint", field).textContent = "";
}

function show(loras) {
  $("#loras").replaceChildren(...loras.map(newRow));
  field.hidden = !offered.length;
}

function chosen() {
  return rows().map((row) => ({
    name: nameOf(row),
    strength: $("input", row).value.trim() || "1",
    target: row.dataset.target,
  }));
}

export function showLoras({ available, active }) {
  offered = available.map(stem);
  serverWide = active.map((lora) => ({ ...lora, name: lora.lora_path }));
  if (isOwn) show(chosen());
  else resetLoras();
}

export function resetLoras() {
  isOwn = false;
  show(serverWide);
  $(".hint", field).textContent = serverWide.length ? "The server's own; a change here is for your requests only" : "";
}

/** Returns the names of those that the server does not offer. A job with no list has the server's own. */
export function restoreLoras(loras) {
  if (!loras) {
    resetLoras();
    return [];
  }
  own();
  show(loras.filter(({ name }) => offered.includes(stem(name))));
  return loras.map(({ name }) => stem(name)).filter((name) => !offered.includes(name));
}

export function loraFields() {
  const loras = chosen().map((lora) => ({ ...lora, strength: Number(lora.strength) }));
  return isOwn && offered.length ? [["lora", JSON.stringify(loras)]] : [];
}

export function loraProblems() {
  const wrong = chosen().filter(({ strength }) => !Number.isFinite(Number(strength)));
  const names = listed(wrong.map(({ name }) => name));
  return wrong.length ? [["lora", `The strength of ${names} must be a number, such as 0.8.`]] : [];
}

field.oninput = own;
$("#add-lora").onclick = () => {
  const unused = offered.find((name) => !rows().map(nameOf).includes(name));
  const row = newRow({ name: unused ?? offered[0], strength: 1 });
  $("#loras").append(row);
  own();
  $("select", row).focus();
};
