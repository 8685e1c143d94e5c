// Where the reader is, which no address holds: what is unfolded, scrolled and in focus. Each entry in the history keeps
// its own, through a reload too.

/** In the order that they are restored in: what has a state, how it is read, and how it is put back. */
const STATES = [
  [".more", (button) => button.shown, (button, shown) => button.showAtLeast(shown)],
  ["details", (details) => details.open, (details, open) => (details.open = open)],
  [".verdict", (button) => button.ariaPressed, (button, was) => was && !button.ariaPressed && button.click()],
  [
    ".scroll, .list, .answers, .text, pre",
    (box) => [box.scrollLeft, box.scrollTop],
    (box, offsets) => box.scrollTo(...offsets),
  ],
  ["input, select, .entry", (control) => control === document.activeElement, (control, had) => had && focus(control)],
];

const focus = (control) => control.focus({ preventScroll: true });

/** Elements are counted within their sections, so that one section's growing doesn't renumber another's. */
const bySection = (selector) =>
  groupBy(document.querySelectorAll(selector), (element) => element.closest("section")?.id);

function rememberPlace() {
  const top = (element) => element.getBoundingClientRect().top;
  const section = [...document.querySelectorAll("section")].findLast((section) => top(section) < innerHeight / 2);
  const states = STATES.map(([selector, read]) => [...bySection(selector)].map(([id, all]) => [id, all.map(read)]));
  const place = { id: scrollY ? section?.id : undefined, top: section && top(section), scrollY, states };
  history.replaceState({ ...history.state, place }, "");
}

/** An address that is new to this tab leads to its section. */
function returnToPlace() {
  const place = history.state?.place;
  if (!place) return document.getElementById(address.section)?.scrollIntoView();
  STATES.forEach(([selector, , restore], n) => {
    const now = bySection(selector);
    for (const [id, states] of place.states[n] ?? [])
      now.get(id)?.forEach((element, m) => m < states.length && restore(element, states[m]));
  });
  // By its section, since a warning or a table may have appeared above it.
  const section = place.id && document.getElementById(place.id);
  scrollTo(scrollX, section ? scrollY + section.getBoundingClientRect().top - place.top : place.scrollY);
}

history.scrollRestoration = "manual";
let remembering;
for (const event of ["scroll", "toggle", "click"]) {
  const soon = () => {
    clearTimeout(remembering);
    remembering = setTimeout(rememberPlace, 150);
  };
  addEventListener(event, soon, { capture: true, passive: true });
}
