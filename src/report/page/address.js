// The address holds all that the reader has chosen, as in #episodes?run=a&step=3, and the page follows it.
// Anyone may have written it, so its values are only compared and shown as text.

function parseAddress() {
  const [section, ...query] = location.hash.slice(1).split("?");
  return { section, values: new URLSearchParams(query.join("?")) };
}

let address = parseAddress();
let followers = [];
const whenDrawn = [];
/** The key that is being typed or dragged, which makes one entry in the history. */
let editing = null;

const asked = (key) => address.values.get(key) ?? "";

/** An empty value is left out. */
function fragment(section, values) {
  const query = String(new URLSearchParams(Object.entries(values).filter(([, value]) => value !== "")));
  return `#${section}${query && "?"}${query}`;
}

const changed = (changes, section) => fragment(section, { ...Object.fromEntries(address.values), ...changes });

/** Calls `update` now, and whenever one of the keys changes while the element is in the page. */
function follow(element, keys, update) {
  const read = () => JSON.stringify(keys.map(asked));
  followers.push({ element, read, update, seen: read() });
  update(element);
  return element;
}

/** A part of the page that is drawn afresh whenever one of the keys changes. */
const view = (spec, keys, draw) => follow(h(spec), keys, (element) => put(element, draw()));

/** For what needs an element to be in the page. */
const afterDrawing = (act) => whenDrawn.push(act);

function obeyAddress() {
  address = parseAddress();
  // Outer parts come first, so what they replace is not drawn again.
  for (const follower of [...followers]) {
    if (!follower.element.isConnected || follower.seen === follower.read()) continue;
    follower.seen = follower.read();
    follower.update(follower.element);
  }
  followers = followers.filter(({ element }) => element.isConnected);
  whenDrawn.splice(0).forEach((act) => act());
}

/** `from` is in the section that the new address leads to. `edited` names a key that changes bit by bit. */
function go(changes, from, edited = null) {
  const next = changed(changes, from.closest("section")?.id ?? address.section);
  if (next === location.hash) return;
  rememberPlace();
  history[edited && edited === editing ? "replaceState" : "pushState"](null, "", next);
  editing = edited;
  obeyAddress();
  rememberPlace();
}

/** Followed here, it keeps the reader's other choices. Copied, it holds only its own. */
function link(spec, section, changes, ...content) {
  function onclick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(changes, document.getElementById(section));
    document.getElementById(section).scrollIntoView();
    rememberPlace();
  }
  return h(spec, { href: fragment(section, changes), onclick }, content);
}

/** Choices are lists of a name for the address, a caption and perhaps a value. The first is the default. */
const chosen = (key, choices) => choices.find(([name]) => name === asked(key)) ?? choices[0];

/** `also` is what else changes with it. With `isOpen`, a name that is not among the choices is shown as it is. */
function picker(label, key, choices, { also, isOpen } = {}) {
  let all;
  const onchange = ({ target }) => go({ ...also, [key]: all[target.selectedIndex][0] }, target);
  return follow(h("select", { "aria-label": label, onchange }), [key], (select) => {
    const isUnknown = isOpen && asked(key) && chosen(key, choices)[0] !== asked(key);
    all = isUnknown ? [...choices, [asked(key), `${clipped(asked(key), 40)} (not here)`]] : choices;
    const option = (choice) => h("option", choice[1]);
    if (isUnknown || select.length !== all.length) put(select, all.map(option));
    select.selectedIndex = all.indexOf(chosen(key, all));
  });
}

/** An input whose value is the key's, or else that in its attributes. */
function field(key, attributes, also) {
  const oninput = ({ target }) => go({ ...also, [key]: target.value }, target, key);
  return follow(h("input", { ...attributes, oninput }), [key], (input) => {
    if (input.value !== asked(key)) input.value = asked(key) || input.defaultValue;
  });
}

const searchBox = (label, key, also) => field(key, { type: "search", placeholder: label, "aria-label": label }, also);

addEventListener("popstate", () => {
  editing = null;
  obeyAddress();
  returnToPlace();
});
