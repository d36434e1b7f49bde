// The top 5 panel: the list, and the explanation of each score.

import { createLoader, getJson, getUserPath } from "./api.js";
import { getSelectedTime } from "./dates.js";
import {
  collapseNodes,
  createButton,
  createElement,
  createErrorAlert,
  createPlaceholder,
  createUserLink,
  getElement,
} from "./dom.js";
import { formatCount, formatItemName, formatNumber, formatScore, formatTime } from "./format.js";
import { selectItem } from "./item-field.js";

const VISIBLE_NEIGHBOURS_PER_TERM = 5;
const REORDER_ANIMATION_MS = 200;
const FALLBACK_NAMES = { popular: "most rated", trending: "trending" }; // by source

let currentUser = null;
let previousEntries = null; // the current list before the last write
const expandedItems = new Set();

/** Empties the panel, and switches it to `user`. */
export function resetList(user) {
  currentUser = user;
  previousEntries = null;
  expandedItems.clear();
  getElement("list").replaceChildren();
}

/** Makes later loads of the current list mark its differences from `entries`. */
export function setPreviousList(entries) {
  previousEntries = entries;
}

/** Loads the list as of the selected time. */
export const loadList = createLoader(
  async (signal) => {
    getElement("list").ariaBusy = "true";
    const parameters = { at: getSelectedTime() };
    renderList(await getJson(`${getUserPath(currentUser)}/top5`, parameters, signal));
  },
  (error) => showContent(createErrorAlert(error, loadList)),
);

function showContent(...nodes) {
  getElement("list").ariaBusy = "false";
  getElement("list").replaceChildren(...nodes.filter(Boolean));
}

function renderList(answer) {
  const previousRows = [...getElement("list").querySelectorAll("li")];
  const previousOffsets = new Map(previousRows.map((row) => [row.item, row.offsetTop]));
  const rows = answer.items.map((entry, index) => createRow(answer, entry, index + 1));
  showContent(
    answer.source in FALLBACK_NAMES && createFallbackNotice(answer),
    rows.length ? createElement("ol.ranking", rows) : createPlaceholder(describeEmptyList(answer)),
  );
  animateRows(rows, previousOffsets);
}

/** Creates the mark of an item that the last write added or moved, or returns null. */
function createChangeMark(item, rank) {
  const previousRank = previousEntries.findIndex((entry) => entry.item === item) + 1;
  if (!previousRank) return createElement("small.up.new", "new");
  if (previousRank === rank) return null;
  const properties = { title: `Previous rank: ${previousRank}` };
  return previousRank > rank
    ? createElement("small.up", properties, `▲ ${previousRank - rank}`)
    : createElement("small.down", properties, `▼ ${rank - previousRank}`);
}

/** Slides each row that was already listed from its previous vertical offset to its new one. */
function animateRows(rows, previousOffsets) {
  if (matchMedia("(prefers-reduced-motion)").matches) return;
  for (const row of rows) {
    if (!previousOffsets.has(row.item)) continue;
    const translate = [`0 ${previousOffsets.get(row.item) - row.offsetTop}px`, "0 0"];
    row.animate({ translate }, { duration: REORDER_ANIMATION_MS, easing: "ease-out" });
  }
}

function describeEmptyList({ known, at }) {
  if (!known) return "This user is unknown, and there is nothing to list.";
  return at ? `There was nothing to list on ${formatTime(at)}.` : "There is nothing left to list.";
}

function createFallbackNotice({ known, source }) {
  const cause = known ? "No neighbour has anything new for this user" : "This user is unknown";
  return createElement("p.notice", `${cause}, so these are the ${FALLBACK_NAMES[source]} items.`);
}

function createRow(answer, entry, rank) {
  const scoreBar = createElement("span.bar");
  scoreBar.style.width = `${(100 * entry.score) / answer.items[0].score}%`;
  const idLabel = entry.title && createElement("small", `id ${entry.item}`);
  const changeMark = previousEntries && !answer.at && createChangeMark(entry.item, rank);
  const summary = createElement(
    "summary",
    createElement("span.rank", `${rank}`),
    createElement("span.title", createElement("bdi", formatItemName(entry)), idLabel, changeMark),
    createElement("span.score", formatScore(entry.score, answer.source)),
    createElement("span.track", scoreBar),
  );
  const explanation = createElement("div.reasons");
  const rateButton = createButton("Rate this item", () => selectItem(entry));
  const details = createElement(
    "details",
    { open: expandedItems.has(entry.item) },
    summary,
    createElement("div.why", explanation, rateButton),
  );
  details.ontoggle = () => {
    if (details.open) {
      loadExplanation(answer, entry, explanation);
      expandedItems.add(entry.item);
    } else {
      expandedItems.delete(entry.item);
    }
  };
  return createElement("li", { item: entry.item }, details);
}

async function loadExplanation(answer, entry, container) {
  if (answer.source in FALLBACK_NAMES) {
    const text =
      answer.source === "popular"
        ? `Rated by ${formatCount(entry.score, "user")}.`
        : "The score counts recent likes, and the latest ones most.";
    container.replaceChildren(createElement("p.hint", text));
    return;
  }
  try {
    const parameters = { at: answer.at, explain: true };
    const { items } = await getJson(`${getUserPath(answer.user)}/top5`, parameters);
    const currentEntry = items.find(({ item }) => item === entry.item);
    if (currentEntry?.score !== entry.score) {
      loadList(); // a new rating has changed the list since it was rendered
      return;
    }
    container.replaceChildren(...createScoreTerms(currentEntry));
  } catch (error) {
    const retry = () => loadExplanation(answer, entry, container);
    container.replaceChildren(createErrorAlert(error, retry));
  }
}

/** Creates one line for each distinct pair of rating and coefficient, and one for the total. */
function createScoreTerms({ because, score }) {
  const sortedReasons = because.toSorted(
    (a, b) => b.coefficient - a.coefficient || b.rating - a.rating,
  );
  const reasonsByProduct = Map.groupBy(
    sortedReasons,
    ({ coefficient, rating }) => `${rating} × ${coefficient}`,
  );
  const termLines = [...reasonsByProduct].map(([product, reasons]) => {
    const links = reasons.map(({ neighbour }) => createUserLink(neighbour));
    return createElement(
      "div.term",
      createElement("span", `Rated ${product}`),
      createElement("span.chips", collapseNodes(links, VISIBLE_NEIGHBOURS_PER_TERM)),
      createElement("span.points", formatNumber(reasons.length * reasons[0].points)),
    );
  });
  const totalLine = createElement(
    "div.total",
    createElement("span", `Rating × coefficient, over ${formatCount(because.length, "neighbour")}`),
    createElement("strong", formatNumber(score)),
  );
  return [...termLines, totalLine];
}
