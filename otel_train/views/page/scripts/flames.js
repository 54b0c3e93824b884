// The flame graphs, with their zoom and their search.
"use strict";

class FlameView {
  #boxes;
  #picker;
  #reader;

  constructor(section) {
    this.section = section;
    this.#boxes = all(".items button", section);
    this.#reader = new Reader(section);
    this.#picker = section.querySelector("select");
    this.#picker.onchange = () => this.zoom(document.getElementById(this.#picker.value));
    for (const box of this.#boxes) box.onclick = () => this.zoom(box);
    section.querySelector("input").oninput = event => this.#search(event.target.value.trim().toLowerCase());
  }

  // Gives one box the whole width.
  zoom(target) {
    const [from, size] = this.#placeOf(target);
    for (const box of this.#boxes) {
      const [left, width] = this.#placeOf(box);
      const start = Math.max((left - from) / size, 0), end = Math.min((left + width - from) / size, 1);
      box.hidden = end - start < 1e-3 && !(box.matches(".found") && end > start);
      Object.assign(box.style, {left: `${100 * start}%`, width: `${100 * (end - start)}%`});
    }
    const isPhase = box => [...this.#picker.options].some(option => option.value === box.id);
    this.#picker.value = this.#boxes.slice(0, this.#boxes.indexOf(target) + 1).findLast(isPhase).id;
    this.#reader.reset(target);
  }

  #placeOf(box) {
    return [Number(box.dataset.left), Number(box.dataset.width)];
  }

  // Marks the boxes that match, and zooms out if any of them is out of sight.
  #search(text) {
    for (const box of this.#boxes) box.classList.toggle("found", text !== "" && box.textContent.toLowerCase().includes(text));
    const found = all(".found", this.section);
    if (found.some(box => box.hidden)) this.zoom(this.#boxes[0]);
    this.#reader.choose(found[0]);
    let share = 0, counted = 0;
    for (const [left, width] of found.map(this.#placeOf)) {
      if (left >= counted - 1e-6) [share, counted] = [share + width, left + width];  // One under another counts once.
    }
    const result = found.length ? `${(100 * share).toFixed(1)}% of the step` : "No match";
    this.section.querySelector(".tools output").textContent = text && result;
  }
}

const flameViews = all(".flame").map(section => new FlameView(section));
