// Interactive panels: user lookup with explanations, item search and similar items.

import { fetchJson, HttpError } from "./api.js";
import {
  getElement,
  updateChildren,
  createElement,
  createItemButton,
  createNote,
  formatPercent,
  makeScrollable,
  createRelativeTime,
  isolateText,
  formatIdentifier,
} from "./dom.js";

const MAX_DISPLAYED_MEMBERS = 3;
const MAX_SEARCH_RESULTS = 20;

const latestRequestIds = new Map();
let variantSharesByPlacement = new Map();

/** Show `loadingContent` in the panel `id`, then the nodes from `loadContent`, unless a newer load began. */
async function loadPanel(id, loadingContent, loadContent) {
  const requestId = Symbol();
  latestRequestIds.set(id, requestId);
  getElement(id).replaceChildren(createElement("p", "note", ...loadingContent, "…"));
  const nodes = await loadContent().catch(renderError);
  if (latestRequestIds.get(id) === requestId) getElement(id).replaceChildren(...nodes);
}

function renderError(error) {
  return [
    createElement("p", "error", error instanceof HttpError ? error.message : "No response from the ranker."),
  ];
}

/** Show the history and recommendations of the user id `inputText`, for the selected placement and variant. */
export function lookUpUser(inputText) {
  const placementParameters = {
    placement: getElement("placement").value,
    variant: getElement("variant").value,
  };
  const fetchUser = (user) =>
    Promise.all([
      fetchJson("history", { user, titles: true }),
      fetchJson("recommendations", { user, titles: true, explain: true, ...placementParameters }),
    ]);
  return loadPanel("lookup-result", ["Looking up ", isolateText(inputText)], async () => {
    // An id may contain spaces, so trim pasted whitespace only if the exact id is unknown.
    const untrimmedResponses = await fetchUser(inputText);
    const useUntrimmed = untrimmedResponses[1].known || [inputText, ""].includes(inputText.trim());
    return renderUser(...(useUntrimmed ? untrimmedResponses : await fetchUser(inputText.trim())));
  });
}

/** Show the items whose id or title matches the search text `q`. */
export function searchItems(q) {
  return loadPanel("item-results", ["Searching for ", isolateText(q)], async () => {
    const response = await fetchJson("items", { q, n: MAX_SEARCH_RESULTS, titles: true });
    if (!response.items.length)
      return [createElement("p", "warning", "No item has this id, or these words in its title.")];
    const heading =
      response.items.length < MAX_SEARCH_RESULTS ? "Found" : `The first ${MAX_SEARCH_RESULTS} found`;
    return [
      renderListColumn(
        "search-results",
        heading,
        response.items.map(createRowRenderer(createButtonFactory(response))),
      ),
    ];
  });
}

/** Show the items similar to the id `item`, under a heading with its `title`. */
export function showSimilarItems(item, title) {
  getElement("item-results").scrollIntoView({ block: "nearest" });
  getElement("item-results").focus({ preventScroll: true });
  return loadPanel("item-results", ["Ranking for ", isolateText(title)], async () => {
    const list = await fetchJson("similar", { item, titles: true });
    const rows = list.items.map(createRowRenderer(createButtonFactory(list)));
    return [
      createElement("p", "", "Similar to ", createElement("strong", "", isolateText(title))),
      renderListColumn(
        "similar-items",
        ["Ranked ", createRelativeTime(Date.now())],
        rows,
        "No eligible items.",
      ),
    ];
  });
}

/** Fetch the placements, and update the placement and variant menus if they have changed. */
export async function refreshPlacementOptions() {
  const placementEntries = Object.entries((await fetchJson("placements")).placements);
  if (
    getElement("placement").length &&
    JSON.stringify(placementEntries) === JSON.stringify([...variantSharesByPlacement])
  )
    return;
  variantSharesByPlacement = new Map(placementEntries);
  setSelectOptions(
    "placement",
    "No placement",
    [...variantSharesByPlacement.keys()].map((placement) => [placement, placement]),
  );
  refreshVariantOptions();
}

/** Fill the variant menu for the selected placement. */
export function refreshVariantOptions() {
  const variants = Object.entries(variantSharesByPlacement.get(getElement("placement").value) ?? {});
  setSelectOptions(
    "variant",
    "Assigned variant",
    variants.map(([variant, share]) => [variant, `${variant} (${formatPercent(share, 0)})`]),
  );
}

function setSelectOptions(id, defaultLabel, choices) {
  updateChildren(id, ...[["", defaultLabel], ...choices].map(([value, label]) => new Option(label, value)));
  getElement(id).hidden = !choices.length;
}

/** Return a function that creates an item's button, using the titles in `responses`. */
function createButtonFactory(...responses) {
  const titles = new Map(responses.flatMap((response) => Object.entries(response.titles)));
  return (item) => createItemButton(item, titles.get(item));
}

const createRowRenderer = (createButton) => (item) =>
  createElement("li", "heading", createButton(item), createElement("span", "note", isolateText(item)));

function renderListColumn(id, heading, rows, emptyText) {
  const title = createElement("h3", "", ...[heading].flat());
  const body = rows.length
    ? makeScrollable(createElement("ol", "rows", ...rows), title.textContent)
    : createNote(emptyText);
  return Object.assign(createElement("div", "", title, body), { id });
}

function renderUser(history, list) {
  const createButton = createButtonFactory(history, list);
  const user = createElement("strong", "", isolateText(list.user));
  const placementText = list.placement
    ? ` for ${list.placement}${list.variant ? `, variant ${list.variant},` : ""}`
    : "";
  const recommendationRows = list.explanations.map((explanation) =>
    renderRecommendation(explanation, createButton),
  );
  return [
    list.known
      ? createElement("p", "lookup-user", "User ", user)
      : createElement(
          "p",
          "lookup-user warning",
          "No user ",
          user,
          " has a history. This is the list for a new user.",
        ),
    createElement(
      "div",
      "columns",
      renderListColumn(
        "user-history",
        "Latest items, newest first",
        history.items.map((item) => createElement("li", "", createButton(item))),
        "None.",
      ),
      renderListColumn(
        "user-recommendations",
        [`List${placementText} ranked `, createRelativeTime(Date.now())],
        recommendationRows,
        "No eligible items.",
      ),
    ),
  ];
}

function renderRecommendation({ item, members, because }, createButton) {
  const topMembers = Object.entries(members).slice(0, MAX_DISPLAYED_MEMBERS);
  const reasonNodes = because.flatMap((sourceItem, index) => [
    index ? " · " : "Because of ",
    createButton(sourceItem),
  ]);
  return createElement(
    "li",
    "",
    createElement(
      "p",
      "heading",
      createButton(item),
      createElement(
        "span",
        "tags",
        ...topMembers.map(([member, share]) =>
          createElement("span", "", `${formatIdentifier(member)} ${formatPercent(share, 0)}`),
        ),
      ),
    ),
    createElement("p", "note", ...reasonNodes),
  );
}
