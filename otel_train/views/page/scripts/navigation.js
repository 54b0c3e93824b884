// Every link and every click on a step goes through the address, so that Back returns to where it came from.
"use strict";

function goTo(id) {
  if (location.hash === `#${id}`) show(id);
  else location.hash = id;
}

// Opens the step, box, table or plot with this id, with its heading at the top of the screen.
function show(id) {
  const target = stepView?.open(id) ? stepView.section : document.getElementById(id);
  const section = target?.closest("section");
  if (!section) return;
  if (target !== section) flameViews.find(view => view.section === section)?.zoom(target);
  section.tabIndex = -1;
  section.focus({preventScroll: true});
  section.scrollIntoView();
}

addEventListener("hashchange", () => show(location.hash.slice(1)));
addEventListener("load", () => show(location.hash.slice(1)));
for (const link of all(".finding a")) {
  link.onclick = event => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    goTo(link.hash.slice(1));
  };
}
