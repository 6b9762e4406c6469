// DOM builders and text formatters. Strings become text nodes, so no title or id is parsed as HTML.

/** Return the element with `id`. */
export const getElement = (id) => document.getElementById(id);

/** Create an HTML element `tag` with space-separated `classes` and `children` (nodes or strings). */
export function createElement(tag, classes, ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  element.append(...children);
  return element;
}

/** Create an SVG element `tag` with an object of `attributes` and `children` (nodes or strings). */
export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Set the `children` of the element `id`. Unchanged nodes keep their selection, focus and scroll. */
export function updateChildren(id, ...children) {
  patchChildren(getElement(id), createElement("div", "", ...children));
}

function patchChildren(parent, newParent) {
  const [oldNodes, newNodes] = [[...parent.childNodes], [...newParent.childNodes]];
  newNodes.forEach((node, index) => {
    if (!oldNodes[index]) parent.append(node);
    else if (oldNodes[index].cloneNode().isEqualNode(node.cloneNode())) patchChildren(oldNodes[index], node);
    else oldNodes[index].replaceWith(node);
  });
  for (const node of oldNodes.slice(newNodes.length)) node.remove();
}

/** Make `element` scrollable and focusable, for keyboard scrolling, with the ARIA `label`. Returns it. */
export function makeScrollable(element, label) {
  element.classList.add("scrollable");
  return Object.assign(element, { tabIndex: 0, ariaLabel: label });
}

/** Create a button that shows items similar to `item`. Its text is `title`, or the id if there is none. */
export function createItemButton(item, title) {
  const button = Object.assign(createElement("button", "item", isolateText(title ?? item)), {
    type: "button",
    title: `Item ${item}`,
  });
  button.dataset.item = item;
  return button;
}

const SECONDS_PER_UNIT = { day: 86_400, hour: 3600, minute: 60, second: 1 };

function formatAge(timestampMs) {
  const seconds = (Date.now() - timestampMs) / 1000;
  const [unit, unitSeconds] = Object.entries(SECONDS_PER_UNIT).find(([, size]) => seconds >= 2 * size) ?? [];
  return unit ? `${formatQuantity(Math.floor(seconds / unitSeconds), unit)} ago` : "just now";
}

/** Create a `<time>` element that shows the age of `timestampMs`. `refreshRelativeTimes` updates it. */
export function createRelativeTime(timestampMs) {
  return Object.assign(createElement("time", "", formatAge(timestampMs)), {
    dateTime: new Date(timestampMs).toISOString(),
    title: formatDateTime(timestampMs),
  });
}

/** Update the age shown by every `<time>` element. */
export function refreshRelativeTimes() {
  for (const time of document.querySelectorAll("time"))
    patchChildren(time, createElement("time", "", formatAge(Date.parse(time.dateTime))));
}

/** Format a Unix timestamp in milliseconds as a local date and time. */
export const formatDateTime = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" })
  .format;

/** Create a table from `headings` and `rows`, each an array of nodes or strings. */
export function createTable(headings, rows) {
  const createRow = (tag, cells) =>
    createElement("tr", "", ...cells.map((cell) => createElement(tag, "", cell)));
  const body = createElement("tbody", "", ...rows.map((cells) => createRow("td", cells)));
  return createElement("table", "", createElement("thead", "", createRow("th", headings)), body);
}

/** Create a horizontal bar filled to `fraction` (0 to 1; NaN counts as 0), with `classes` on the fill. */
export function createBar(fraction, classes = "") {
  const fillElement = createElement("span", classes);
  fillElement.style.width = `${(100 * fraction || 0).toFixed(1)}%`;
  return createElement("span", "bar", fillElement);
}

/** Create a paragraph of secondary `text`. */
export const createNote = (text) => createElement("p", "note", text);

/** Wrap untrusted `text` in `<bdi>`, so that right-to-left text cannot reorder adjacent content. */
export const isolateText = (text) => createElement("bdi", "", text);

/** Replace the underscores in `name` with spaces. */
export const formatIdentifier = (name) => name.replaceAll("_", " ");

/** Format `rate` (1 is 100%) as a percentage with `digits` decimals. */
export const formatPercent = (rate, digits = 1) => `${(100 * rate).toFixed(digits)}%`;

/** Format a number as an integer with thousands separators, such as "12,345". */
export const formatCount = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;

/** Format a number in compact notation, such as "12.3K". */
export const formatCompact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 })
  .format;

/** Format `quantity` followed by `noun`, pluralized unless the quantity is 1. */
export const formatQuantity = (quantity, noun) =>
  `${formatCount(quantity)} ${noun}${quantity === 1 ? "" : "s"}`;
