// What every view's script uses. They all run in one scope, in the order that report.html gives.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const dataOf = id => JSON.parse(document.getElementById(id).textContent);

// Makes an element. Strings among the children stay text.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function swatch(colour) {
  const made = element("i", {className: "swatch"});
  made.style.setProperty("--colour", colour);
  return made;
}

// Returns the index that an arrow key, Home or End leads to, or undefined for any other key.
function indexAfterKey(event, index, length) {
  if (event.altKey || event.ctrlKey || event.metaKey) return undefined;
  const target = {ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: length - 1}[event.key];
  return target === undefined ? undefined : clamp(target, 0, length - 1);
}
