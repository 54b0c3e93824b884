// The chart of step time by phase. A column opens the slowest of its steps.
"use strict";

// Returns the column that a click is meant for. On a phone a column is thinner than a finger, and a spike stands alone.
function columnAt(event, clicked) {
  const isOnBar = event.target !== clicked || event.detail === 0;
  const isNear = spike => Math.abs(spike.getBoundingClientRect().x - event.clientX) < 2 * REACH;
  return (isOnBar || clicked.matches(".spike") ? null : all(".spike", clicked.parentElement).find(isNear)) ?? clicked;
}

for (const section of all("#columns")) {
  new Reader(section);
  for (const column of all("[data-step]", section)) column.onclick = event => goTo(columnAt(event, column).dataset.step);
}
