// Lets a mouse, a finger or the keyboard choose among a section's bars or boxes, and says the chosen one's figures.
// They are one stop for Tab together, and the arrow keys move among them.
"use strict";

class Reader {
  #section;
  #chosen;

  constructor(section) {
    this.#section = section;
    const items = section.querySelector(".items");
    for (const type of ["pointerover", "focusin", "click"]) {
      items.addEventListener(type, event => this.choose(event.target.closest(".items button")));
    }
    items.addEventListener("keydown", event => {
      const shown = this.#shown(), index = indexAfterKey(event, shown.indexOf(event.target), shown.length);
      if (index === undefined) return;
      event.preventDefault();
      shown[index].focus();
    });
    for (const button of all(".reader [data-move]", section)) button.onclick = () => this.#move(Number(button.dataset.move));
    for (const button of all(".reader [data-act]", section)) button.onclick = () => this.#chosen?.click();
    this.reset();
  }

  // Takes stock of the items after they have changed, and chooses one.
  reset(first = this.#shown()[0]) {
    for (const item of all(".items button", this.#section)) item.tabIndex = -1;
    this.#section.querySelector(".reader").hidden = !first;
    this.choose(first);
  }

  choose(item) {
    if (!item) return;
    if (this.#chosen) {
      this.#chosen.tabIndex = -1;
      this.#chosen.classList.remove("chosen");
    }
    this.#chosen = item;
    item.tabIndex = 0;
    item.classList.add("chosen");
    this.#section.querySelector(".reader output").textContent = item.getAttribute("aria-label");
  }

  #move(by) {
    const shown = this.#shown();
    this.choose(shown[shown.indexOf(this.#chosen) + by]);
  }

  #shown() {
    return all(".items button:not([hidden])", this.#section);
  }
}
