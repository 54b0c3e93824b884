// Every link and every click on a step is an entry in the history, so that Back returns to where it came from.
"use strict";

const focusedBefore = [];

function goTo(id) {
  history.replaceState({top: scrollY, focus: focusedBefore.push(document.activeElement) - 1}, "");
  history.pushState(null, "", `#${id}`);
  show(id);
}

// Opens the step, box, table or plot with this id, and returns its section.
function reveal(id) {
  const target = stepView?.open(id) ? stepView.section : document.getElementById(id);
  const section = target?.closest("section");
  if (section && target !== section) flameViews.find(view => view.section === section)?.zoom(target);
  return section;
}

// Opens it with its heading at the top of the screen.
function show(id) {
  const section = reveal(id);
  if (!section) return;
  section.tabIndex = -1;
  section.focus({preventScroll: true});
  section.scrollIntoView();
}

addEventListener("popstate", ({state}) => {
  if (!state) return show(location.hash.slice(1));
  reveal(location.hash.slice(1));
  focusedBefore[state.focus]?.focus({preventScroll: true});
  scrollTo(0, state.top);
});
addEventListener("load", () => show(location.hash.slice(1)));

for (const link of all(".links a")) {
  link.onclick = event => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    goTo(link.hash.slice(1));
    if (link.hash.startsWith("#step-")) stepView.pointAt(link.parentElement.dataset);
  };
}
