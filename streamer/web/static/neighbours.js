// The panels of a user's neighbours and fans, each grouped by coefficient.

import { createLoader, getJson, getUserPath } from "./api.js";
import {
  collapseNodes,
  createElement,
  createErrorAlert,
  createPlaceholder,
  createUserLink,
  getElement,
} from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

const PANEL_IDS = ["neighbours", "fans"];
const VISIBLE_LINKS_PER_GROUP = 9;

let currentUser = null;
let previousNeighbourIds = null; // the set before the last write

/** Empties both panels, and switches them to `user`. */
export function resetNeighboursAndFans(user) {
  currentUser = user;
  previousNeighbourIds = null;
  getElement("user-facts").textContent = "";
  for (const id of PANEL_IDS) getElement(id).replaceChildren(createPlaceholder("Loading…"));
}

/** Makes later loads mark the neighbours that are not in the set `neighbourIds`. */
export function setPreviousNeighbours(neighbourIds) {
  previousNeighbourIds = neighbourIds;
}

/** Loads both panels. */
export const loadNeighboursAndFans = createLoader(
  async (signal) => renderInspection(await getJson(getUserPath(currentUser), {}, signal)),
  (error) => {
    for (const id of PANEL_IDS) {
      getElement(id).replaceChildren(createErrorAlert(error, loadNeighboursAndFans));
    }
  },
);

function renderInspection({ known, shard, ratings, groups, fans }) {
  const neighbours = groups.flatMap((group) => group.neighbours);
  const summaryParts = [
    formatCount(ratings, "rating"),
    formatCount(neighbours.length, "neighbour"),
    formatCount(fans.length, "fan"),
    `shard ${shard}`,
  ];
  getElement("user-facts").textContent = known ? summaryParts.join(" · ") : "No ratings yet";

  const neighbourGroups = groups.map((group) =>
    createGroup(group.coefficient, "neighbour", group.neighbours.map(createNeighbourLink)),
  );
  renderPanel("neighbours", neighbourGroups, "No neighbours yet. They are found from ratings.");

  const fansByCoefficient = Map.groupBy(fans, (fan) => fan.coefficient);
  const fanGroups = [...fansByCoefficient].map(([coefficient, groupFans]) => {
    const links = groupFans.map((fan) => createUserLink(fan.user));
    return createGroup(coefficient, "fan", links);
  });
  renderPanel("fans", fanGroups, "Nobody has this user as a neighbour.");
}

function createNeighbourLink({ user, rank, similarity }) {
  const similarityText = similarity === null ? "" : `, similarity ${similarity.toFixed(3)}`;
  const isNew = previousNeighbourIds !== null && !previousNeighbourIds.has(user);
  const link = createUserLink(user, `Rank ${rank}${similarityText}${isNew ? ", new" : ""}`);
  link.classList.toggle("new", isNew);
  return link;
}

function createGroup(coefficient, noun, links) {
  const coefficientLabel = createElement("span.weight", `× ${coefficient}`);
  const newCount = links.filter((link) => link.classList.contains("new")).length;
  const newLabel = newCount && createElement("span.up", ` ${formatNumber(newCount)} new`);
  return createElement(
    "div.group",
    createElement("h3", coefficientLabel, formatCount(links.length, noun), newLabel),
    createElement("div.chips", collapseNodes(links, VISIBLE_LINKS_PER_GROUP)),
  );
}

function renderPanel(panelId, groups, placeholderText) {
  const children = groups.length ? groups : [createPlaceholder(placeholderText)];
  getElement(panelId).replaceChildren(...children);
}
