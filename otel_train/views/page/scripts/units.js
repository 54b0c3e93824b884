// Figures in words, one at a time and as the ticks of an axis.
"use strict";

const UNITS = {
  seconds: [[3600, " h"], [60, " min"], [1, " s"], [1e-3, " ms"]],
  bytes: [[2 ** 30, " GiB"], [2 ** 20, " MiB"], [2 ** 10, " KiB"]],
  number: [[1, ""]],
};
const DECIMAL = [-6, -5, -4, -3, -2, -1, 0].flatMap(power => [1, 2, 5].map(digit => Number(`${digit}e${power}`)));
const TIME_INCREMENTS = [
  ...DECIMAL, 10, 30,
  ...[1, 2, 5, 10, 30].map(minutes => minutes * 60),
  ...[1, 2, 6, 12, 24, 48, 120, 240, 720, 2400].map(hours => hours * 3600),
];
const INCREMENTS = {seconds: TIME_INCREMENTS, bytes: Array.from({length: 40}, (_, power) => 2 ** (10 + power))};

function unitOf(value, unit) {
  if (unit === "seconds" && value >= 1 && value < 600) return [1, " s"];
  return UNITS[unit].find(([size]) => Math.abs(value) >= size) ?? UNITS[unit].at(-1);
}

function inWords(value, unit) {
  const [size, suffix] = unitOf(value, unit);
  return (value / size).toLocaleString("en", {maximumSignificantDigits: Math.abs(value / size) < 1000 ? 3 : 4}) + suffix;
}

// Returns ticks in one unit, with as many digits as tell them apart.
function tickLabels(ticks, unit) {
  const largest = Math.max(...ticks.map(Math.abs));
  const [size, suffix] = unitOf(largest, unit);
  return ticks.map(tick => (tick ? Number((tick / size).toPrecision(tickDigits(ticks))) + suffix : "0"));
}

function tickDigits(ticks) {
  const largest = Math.max(...ticks.map(Math.abs));
  return ticks.length < 2 ? 3 : Math.max(3, Math.ceil(Math.log10(largest / (ticks[1] - ticks[0]))) + 2);
}

// Returns the ticks of the time axis. Past a minute, they read as on a clock.
function timeLabels(ticks) {
  if (ticks.at(-1) < 60) return tickLabels(ticks, "seconds");
  const decimals = ticks.length < 2 ? 0 : Math.max(0, -Math.floor(Math.log10(ticks[1] - ticks[0]) + 1e-3));
  return ticks.map(tick => {
    const minutes = Math.floor(tick / 60 + 1e-9);
    const seconds = Math.abs(tick - 60 * minutes).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0");
    if (ticks.at(-1) < 3600) return `${minutes}:${seconds}`;
    return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${seconds}`;
  });
}
