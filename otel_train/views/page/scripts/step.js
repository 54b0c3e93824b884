// The one step that is open: its timeline, or the reason why it has none.
"use strict";

class StepView {
  #data = dataOf("steps-data");
  #drawable = this.#data.steps.filter(step => step.lanes);
  #placeholder = element("option", {disabled: true});
  #picker;
  #reader;
  #step;

  constructor(section) {
    this.section = section;
    this.#reader = new Reader(section);
    this.#picker = section.querySelector("select");
    for (const step of this.#drawable) this.#picker.append(new Option(this.#nameOf(step), step.id));
    this.#picker.onchange = () => this.#turnTo(this.#picker.value);
    for (const button of all("[data-turn]", section)) {
      button.onclick = () => this.#turnTo(this.#neighbour(Number(button.dataset.turn))?.id);
    }
    this.open(section.dataset.first || this.#data.steps[0]?.id);
  }

  // Shows the step with this id, and returns whether there is one.
  open(id) {
    const step = this.#data.steps.find(step => step.id === id);
    if (!step) return false;
    this.#step = step;
    const part = selector => this.section.querySelector(selector), lanes = step.lanes ?? [];
    part("h2").textContent = `${step.lanes ? "Timeline of step" : "Step"} ${step.number}`;
    part(".legend").replaceChildren(...this.#legend(lanes));
    part(".items").replaceChildren(...lanes.map(lane => this.#lane(lane, step.width)));
    part(".axis").replaceChildren(...(step.lanes ? ["0", inWords(step.width, "seconds")] : []).map(text => element("span", {}, text)));
    part(".remarks").textContent = this.#remarks(step);
    part(".remarks").classList.toggle("faint", Boolean(step.lanes));
    this.#showInPicker(step);
    this.#reader.reset();
    this.pointAt({});
    return true;
  }

  // Chooses the longest bar, of the given rank and phase where it has one of those.
  pointAt({rank, phase}) {
    const fits = bar => (!rank || bar.dataset.rank === rank) && (!phase || bar.dataset.phase === phase);
    const bars = all(".items button", this.section).filter(fits), width = bar => parseFloat(bar.style.width);
    this.#reader.choose(bars.reduce((best, bar) => (width(bar) > width(best) ? bar : best), bars[0]));
  }

  // Opens a step without moving the page, and without making Back go through every step that was seen.
  #turnTo(id) {
    if (this.open(id) && location.hash.startsWith("#step-")) history.replaceState(history.state, "", `#${id}`);
  }

  // Returns the nearest earlier or later step that has a timeline.
  #neighbour(direction) {
    const steps = this.#data.steps, at = steps.indexOf(this.#step);
    return direction < 0 ? steps.slice(0, at).findLast(step => step.lanes) : steps.slice(at + 1).find(step => step.lanes);
  }

  #nameOf(step) {
    return [`step ${step.number}`, inWords(step.seconds, "seconds"), step.remark].filter(Boolean).join(", ");
  }

  #showInPicker(step) {
    this.#placeholder.remove();
    if (!step.lanes) this.#picker.prepend(Object.assign(this.#placeholder, {value: step.id, text: this.#nameOf(step)}));
    this.#picker.value = step.id;
  }

  #legend(lanes) {
    const colours = new Map();
    for (const [index] of lanes.flatMap(lane => lane.bars)) {
      const style = this.#data.styles[index];
      colours.set(style.kind === "gap" ? "no span" : style.phase, style.colour);
    }
    return [...colours].flatMap(([phase, colour]) => [element("span", {}, swatch(colour), phase), " "]);
  }

  #lane(lane, width) {
    const track = element("div");
    track.style.setProperty("--rows", 1 + Math.max(...lane.bars.map(([, , , row]) => row)));
    for (const [index, start, seconds, row] of lane.bars) {
      const style = this.#data.styles[index], bar = element("button", {className: style.kind}, style.label);
      bar.setAttribute("aria-label", `${lane.name}, ${inWords(seconds, "seconds")}: ${style.words}`);
      Object.assign(bar.style, {left: `${(100 * start) / width}%`, width: `${(100 * seconds) / width}%`});
      Object.assign(bar.dataset, {rank: lane.rank, phase: style.phase});
      bar.style.setProperty("--row", row);
      bar.style.setProperty("--colour", style.colour);
      track.append(bar);
    }
    return element("div", {className: "lane"}, element("b", {}, lane.name), track);
  }

  #remarks(step) {
    if (!step.lanes) {
      return `It took ${inWords(step.seconds, "seconds")}. ${this.#data.reasons[step.reason].replace("{step}", step.number)}`;
    }
    const shortSpans = step.lanes.reduce((sum, lane) => sum + lane.more_spans, 0);
    return [
      step.more_ranks && `${step.more_ranks} more ranks are not drawn.`,
      shortSpans && `The ${shortSpans} shortest spans are not drawn.`,
      `Its trace is ${step.trace}.`,
    ].filter(Boolean).join(" ");
  }
}

const stepView = all("#step").map(section => new StepView(section))[0];
