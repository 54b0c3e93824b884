// One plot of the job's course. A point is a flat line for as long as its steps took, and an outage is a gap.
"use strict";

const LINE_COLOURS = ["#3b82d6", "#e07b1a", "#3c9d5b"];
const PLOT_HEIGHT = 170;
const REACH = 8;  // Pixels to each side, within which the pointer picks the nearest point.

const styled = name => getComputedStyle(document.body).getPropertyValue(`--${name}`);

class Plot {
  #course;
  #chart;
  #plot;
  #output;
  #marker = element("div", {className: "marker"});

  // `onZoom` is called with the times between which the user has dragged.
  constructor(course, chart, onZoom) {
    this.#course = course;
    this.#chart = chart;
    const section = document.getElementById(chart.id);
    this.#output = section.querySelector("output");
    this.element = section.querySelector(".plot");
    const axis = {stroke: () => styled("faint"), grid: {stroke: "#8882"}, ticks: {show: false}};
    const options = {
      width: this.element.clientWidth,
      height: PLOT_HEIGHT,
      legend: {show: false},
      cursor: {x: false, y: false, points: {show: false}, drag: {setScale: false, dist: 5}, bind: {dblclick: () => null}},
      scales: {x: {time: false}, y: {auto: false}},
      axes: [
        {...axis, incrs: TIME_INCREMENTS, space: 90, size: 28, values: (_, ticks) => timeLabels(ticks)},
        {...axis, incrs: INCREMENTS[chart.unit], size: 68, values: (_, ticks) => tickLabels(ticks, chart.unit)},
      ],
      series: [{}, {paths: () => null, points: {show: false}}],
      hooks: {draw: [plot => this.#draw(plot)], setSelect: [plot => this.#zoomToSelection(plot, onZoom)]},
    };
    this.#plot = new uPlot(options, [[0, course.ends.at(-1)], [0, 0]], this.element);
    this.area = this.#plot.over;
    this.area.append(this.#marker);
    new ResizeObserver(() => this.#plot.setSize({width: this.element.clientWidth, height: PLOT_HEIGHT})).observe(this.element);
  }

  // Shows the points between two times, on a scale that fits all but the spikes among them.
  show(from, to) {
    const values = this.#within(from, to).flatMap(index => this.#chart.series.map(([, series]) => series[index]));
    const known = values.filter(value => value !== null), ordinary = known.filter(value => value <= this.#chart.ceiling);
    const fitted = ordinary.length ? ordinary : known;
    const [min, max] = uPlot.rangeNum(Math.min(0, ...fitted), Math.max(0, ...fitted), 0.1, true);
    this.#plot.batch(() => {
      this.#plot.setScale("x", {min: from, max: to});
      this.#plot.setScale("y", {min, max});
    });
  }

  // Marks one point, and gives its figures in words.
  mark(index, name) {
    const {min, max} = this.#plot.scales.x, middle = (this.#course.starts[index] + this.#course.ends[index]) / 2;
    this.#marker.hidden = middle < min || middle > max;
    this.#marker.style.left = `${(100 * (middle - min)) / (max - min)}%`;
    const figures = this.#chart.series.map(([label, values], at) => {
      const figure = values[index] === null ? "not known" : inWords(values[index], this.#chart.unit);
      return element("span", {}, swatch(LINE_COLOURS[at]), `${label} ${figure}`);
    });
    this.#output.replaceChildren(element("span", {}, name), " ", ...figures.flatMap(figure => [figure, " "]));
  }

  // Returns the index of the point at the pointer. Where several share a few pixels, it is the nearest line's.
  pointAt(event) {
    const box = this.area.getBoundingClientRect(), x = event.clientX - box.left, y = event.clientY - box.top;
    const near = this.#within(this.#plot.posToVal(x - REACH, "x"), this.#plot.posToVal(x + REACH, "x"));
    const distance = index => {
      const [left, right] = [this.#course.starts[index], this.#course.ends[index]].map(time => this.#plot.valToPos(time, "x"));
      const across = Math.max(left - x, x - right, 0);
      if (across === 0 && right - left >= REACH) return -1;
      const known = this.#chart.series.map(([, values]) => values[index]).filter(value => value !== null);
      const heights = known.map(value => Math.abs(Math.max(this.#plot.valToPos(value, "y"), 0) - y));
      return across + Math.min(box.height, ...heights) / 4;
    };
    return near.reduce((best, index) => (distance(index) < distance(best) ? index : best), near[0]);
  }

  #within(from, to) {
    const {starts, ends} = this.#course;
    return [...starts.keys()].filter(index => ends[index] >= from && starts[index] <= to);
  }

  #zoomToSelection(plot, onZoom) {
    const {left, width} = plot.select;
    if (width > 0) onZoom(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
    plot.setSelect({width: 0, height: 0}, false);
  }

  #draw(plot) {
    const {ctx, bbox} = plot;
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, 0, bbox.width, bbox.top + bbox.height + devicePixelRatio);
    ctx.clip();
    this.#drawMarks(plot);
    for (const [at, [, values]] of [...this.#chart.series.entries()].reverse()) this.#drawLine(plot, values, LINE_COLOURS[at]);
    ctx.restore();
  }

  #drawLine(plot, values, colour) {
    const {ctx, bbox} = plot, {starts, ends, breaks} = this.#course;
    const line = new Path2D(), spikes = new Path2D(), size = 5 * devicePixelRatio;
    let isJoined = false;
    values.forEach((value, index) => {
      isJoined &&= !breaks.includes(index);
      if (value === null) return;
      const [left, right] = [starts[index], ends[index]].map(time => plot.valToPos(time, "x", true));
      const height = plot.valToPos(value, "y", true), isSpike = height < bbox.top - 1;
      const y = isSpike ? bbox.top + 2 * size : height;
      if (isJoined) line.lineTo(left, y);
      else line.moveTo(left, y);
      line.lineTo(right, y);
      isJoined = true;
      if (isSpike) {
        const middle = (left + right) / 2;
        spikes.moveTo(middle - size, y);
        spikes.lineTo(middle, bbox.top);
        spikes.lineTo(middle + size, y);
      }
    });
    Object.assign(ctx, {strokeStyle: colour, fillStyle: colour, lineWidth: 1.5 * devicePixelRatio, lineJoin: "round"});
    ctx.stroke(line);
    ctx.fill(spikes);
  }

  #drawMarks(plot) {
    const {ctx, bbox} = plot;
    for (const [kind, times] of Object.entries(this.#course.marks)) {
      ctx.fillStyle = styled(kind);
      const height = kind === "restart" ? bbox.height : (kind === "finding" ? 12 : 6) * devicePixelRatio;
      for (const time of times) {
        ctx.fillRect(plot.valToPos(time, "x", true) - 1, bbox.top + bbox.height - height, 2 * devicePixelRatio, height);
      }
    }
  }
}
