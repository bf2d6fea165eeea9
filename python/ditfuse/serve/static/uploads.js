// A field's list of images: adding, ordering and removing them.
// An entry is { file, image, name, note, mask }. It is replaced and never changed, so past requests can keep theirs.

import { $, count, fromTemplate } from "./dom.js";
import { decoded, drawn, encoded } from "./pixels.js";
import { clearProblems, showProblems } from "./problems.js";

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp"];

/** Converts a file of a format that the server does not take, and shrinks one that is over its limit. */
async function newEntry(source, maxPixels) {
  const { name } = source;
  let image = await decoded(source);
  const scale = Math.sqrt(maxPixels / (image.naturalWidth * image.naturalHeight));
  if (scale >= 1 && SENT_AS_THEY_ARE.includes(source.type)) {
    // A copy, since the browser refuses to send a file that has changed on disk.
    return { file: new Blob([await source.arrayBuffer()], { type: source.type }), image, name };
  }
  const size = [image.naturalWidth, image.naturalHeight].map((side) => Math.floor(side * Math.min(scale, 1)));
  const file = await encoded(drawn(image, ...size), /jpeg|hei[cf]/.test(source.type) ? "image/jpeg" : "image/png");
  image = await decoded(file);
  return { file, image, name, note: scale < 1 && "shrunk to this server's limit" };
}

export class Uploads {
  entries = [];
  most = 0;

  constructor(name, onChange) {
    this.name = name;
    this.field = $(`[data-field=${name}]`);
    this.onChange = onChange;
    const chooser = $("[type=file]", this.field);
    $(".add", this.field).onclick = () => chooser.click();
    chooser.onchange = () => {
      this.add([...chooser.files]);
      chooser.value = "";
    };
  }

  configure({ most, title, hint, maxPixels }) {
    Object.assign(this, { most, maxPixels });
    this.field.hidden = !most;
    $("legend", this.field).textContent = title;
    $(".hint", this.field).textContent = hint;
    $("[type=file]", this.field).multiple = most > 1;
    this.set(this.entries);
  }

  /** Those that a request would send. Others wait for a model that takes them. */
  get chosen() {
    return this.most ? this.entries : [];
  }

  /** Where only one is taken, a new image always replaces it. */
  async add(files, { replaceFirst = this.most === 1 } = {}) {
    const problems = [];
    const leftOut = [];
    for (const [place, file] of files.entries()) {
      const entry = await newEntry(file, this.maxPixels).catch(() => null);
      if (!entry) problems.push(`“${file.name}” is not an image that this browser can read.`);
      else if (replaceFirst && !place) this.set([entry, ...this.entries.slice(1)]);
      else if (this.entries.length < this.most) this.set([...this.entries, entry]);
      else leftOut.push(`“${file.name}”`);
    }
    if (leftOut.length)
      problems.push(`This model takes ${count(this.most, "image")}. Left out: ${leftOut.join(", ")}.`);
    if (problems.length) showProblems([[this.name, problems.join(" ")]]);
  }

  set(entries) {
    this.entries = entries;
    clearProblems(this.field);
    $(".uploads", this.field).replaceChildren(...entries.map((entry, place) => this.#row(entry, place)));
    const add = $(".add", this.field);
    add.textContent = this.most > 1 ? "Add images" : entries.length ? "Choose another" : "Choose an image";
    add.hidden = this.most > 1 && entries.length >= this.most;
    this.onChange();
  }

  #row({ image, name, note, mask }, place) {
    const row = fromTemplate("upload");
    const several = this.entries.length > 1;
    $("img", row).src = image.src;
    $(".thumbnail", row).style.setProperty("--shape", image.naturalWidth / image.naturalHeight);
    if (mask && !place) $(".thumbnail div", row).append(mask.tint);
    $(".name", row).textContent = several ? `${place + 1}. ${name}` : name;
    $(".faint", row).textContent = [`${image.naturalWidth} × ${image.naturalHeight}`, note].filter(Boolean).join(", ");
    for (const [way, target] of [
      ["up", place - 1],
      ["down", place + 1],
    ]) {
      const button = $(`.${way}`, row);
      button.ariaLabel = button.title = `Move ${name} ${way}`;
      button.hidden = !several;
      button.disabled = !this.entries[target];
      button.onclick = () => this.#move(place, target, way);
    }
    const remove = $(".remove", row);
    remove.ariaLabel = remove.title = `Remove ${name}`;
    remove.onclick = () => {
      this.set(this.entries.toSpliced(place, 1));
      $(".add", this.field).focus();
    };
    return row;
  }

  #move(from, to, way) {
    this.set(this.entries.with(from, this.entries[to]).with(to, this.entries[from]));
    const row = $(".uploads", this.field).children[to];
    ($(`.${way}:enabled`, row) ?? $("button:enabled", row)).focus();
  }
}
