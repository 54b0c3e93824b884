// The plots of the job's course, which share one chosen step and one zoom.
"use strict";

class Course {
  #data = dataOf("course-data");
  #slider;
  #plots;
  #chosen = 0;
  #from = 0;
  #to = 0;

  constructor(section) {
    this.#slider = section.querySelector("input");
    this.#plots = this.#data.charts.map(chart => new Plot(this.#data, chart, (from, to) => this.#show(from, to)));
    for (const plot of this.#plots) this.#listenTo(plot);
    this.#slider.oninput = () => this.#goTo(Number(this.#slider.value));
    this.#slider.addEventListener("keydown", event => event.key === "Enter" && this.#open());
    for (const button of all("[data-move]", section)) button.onclick = () => this.#goTo(this.#chosen + Number(button.dataset.move));
    for (const button of all("[data-zoom]", section)) button.onclick = () => this.#zoom(Number(button.dataset.zoom));
    section.querySelector("[data-act]").onclick = () => this.#open();
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.#show(this.#from, this.#to);
    this.#zoom(Infinity);
  }

  #listenTo(plot) {
    let pressedAt;
    plot.area.onpointermove = event => this.#choose(plot.pointAt(event));
    plot.area.onpointerdown = event => (pressedAt = event.clientX);
    plot.area.onpointerup = event => {
      const index = plot.pointAt(event), isDrag = !(Math.abs(event.clientX - pressedAt) < 5);
      pressedAt = undefined;
      if (index === undefined || isDrag || event.button) return;
      this.#choose(index);
      this.#open();
    };
    // The page moves to the step at once, so the click that follows a tap would land on something else.
    plot.area.addEventListener("touchend", event => event.cancelable && event.preventDefault());
    plot.element.onkeydown = event => {
      const index = indexAfterKey(event, this.#chosen, this.#data.starts.length);
      const factor = event.ctrlKey || event.metaKey ? undefined : {"+": 0.5, "=": 0.5, "-": 2}[event.key];
      if (index !== undefined) this.#goTo(index);
      else if (factor) this.#zoom(factor);
      else if (event.key === "Enter") this.#open();
      else return;
      event.preventDefault();
    };
  }

  #choose(index = this.#chosen) {
    this.#chosen = this.#slider.value = index;
    const first = this.#data.firsts[index], last = this.#data.lasts[index];
    const name = first === last ? `Step ${first}` : `Steps ${first} to ${last}`;
    this.#slider.setAttribute("aria-valuetext", name);
    for (const plot of this.#plots) plot.mark(index, name);
  }

  // Chooses a point, and brings it into view.
  #goTo(index) {
    this.#choose(clamp(index, 0, this.#data.starts.length - 1));
    if (this.#middle() < this.#from || this.#middle() > this.#to) this.#zoom(1);
  }

  #open() {
    goTo(this.#data.ids[this.#chosen]);
  }

  #middle() {
    return (this.#data.starts[this.#chosen] + this.#data.ends[this.#chosen]) / 2;
  }

  // Multiplies the time in view by a factor, around the chosen point.
  #zoom(factor) {
    const whole = this.#data.ends.at(-1) || 1, width = Math.min((this.#to - this.#from || whole) * factor, whole);
    const from = clamp(this.#middle() - width / 2, 0, whole - width);
    this.#show(from, from + width);
  }

  #show(from, to) {
    [this.#from, this.#to] = [from, Math.max(to, from + 1e-3)];
    for (const plot of this.#plots) plot.show(this.#from, this.#to);
    this.#choose();
  }
}

for (const section of all("#course")) new Course(section);
