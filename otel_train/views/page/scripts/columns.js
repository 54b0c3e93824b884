// The chart of step time by phase. A column opens the slowest of its steps.
"use strict";

for (const section of all("#columns")) {
  new Reader(section);
  for (const column of all("[data-step]", section)) column.onclick = () => goTo(column.dataset.step);
}
