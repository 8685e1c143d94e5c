// Builds elements. Strings only ever become text nodes, so nothing that a model wrote is read as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((rule) => element.style.setProperty(...rule));
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return put(element, children);
}

/** Replaces an element's children. Lists are flattened, and anything absent or false is left out. */
function put(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

/** `spec` is a tag with its classes, as in "td.number". The attributes may be left out. */
function builder(create) {
  return (spec, ...children) => {
    const [tag, ...classes] = spec.split(".");
    const attributes = children[0]?.constructor === Object ? children.shift() : {};
    const element = fill(create(tag), attributes, children);
    if (classes.length) element.classList.add(...classes);
    return element;
  };
}

const h = builder((tag) => document.createElement(tag));
const svg = builder((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));

/** A heading that starts with "#" is over numbers. */
function table(headings, rows) {
  const heading = (text) => (text.startsWith("#") ? h("th.number", text.slice(1)) : h("th", text));
  return h("div.scroll", h("table", h("thead", h("tr", headings.map(heading))), h("tbody", rows)));
}

/** Draws the first items into `parent`, and returns a button for more. */
function paged(parent, items, draw, page) {
  const button = h("button.more", { onclick: () => showAtLeast(button.shown + 1) });
  function showAtLeast(wanted) {
    const end = Math.max(button.shown, page * Math.ceil(wanted / page));
    items.slice(button.shown, end).forEach((item) => parent.append(draw(item)));
    button.shown = end;
    button.hidden = end >= items.length;
    button.textContent = `Show more (${count(items.length - end)} left)`;
  }
  parent.replaceChildren();
  Object.assign(button, { shown: 0, showAtLeast }).showAtLeast(1);
  return button;
}

/** Names come from users, so they are looked up in maps, where "constructor" is nothing special. */
const mapOf = (object) => new Map(Object.entries(object ?? {}));
const distinct = (items) => [...new Set(items)];
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const mean = (numbers) => sum(numbers) / numbers.length;
const greatest = (items, by) => items.reduce((best, item) => (best && by(best) >= by(item) ? best : item), undefined);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return groups;
}
