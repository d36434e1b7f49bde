// Compares a user's list and neighbours, and their fans' lists, before and after a write.

import { getJson, getUserPath, postJson } from "./api.js";
import { createElement, createTable, createUserLink } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

const MAX_COMPARED_FANS = 300;

/**
 * Fetches the state that a write of `user` can change. Pass the `fans` of an earlier snapshot to
 * get the lists of the same users.
 */
export async function fetchSnapshot(user, fans = null) {
  const inspection = await getJson(getUserPath(user));
  fans ??= inspection.fans;
  const fanIds = fans.slice(0, MAX_COMPARED_FANS).map((fan) => fan.user);
  const answers = await postJson("top5", { users: [user, ...fanIds] });
  const [ownList, ...fanLists] = answers.map(({ items }) => items);
  const neighbours = inspection.groups.flatMap((group) => group.neighbours);
  const neighbourIds = new Set(neighbours.map((neighbour) => neighbour.user));
  return { neighbourIds, ownList, fans, fanLists };
}

/** Creates a summary of the differences between two snapshots, and a table of `item`'s ranks. */
export function createChangeReport(before, after, item) {
  const changes = before.fanLists
    .map((list, index) => ({ fan: before.fans[index], before: list, after: after.fanLists[index] }))
    .filter((change) => JSON.stringify(change.before) !== JSON.stringify(change.after));
  const summary = createElement(
    "p.summary",
    `${describeOwnChanges(before, after)} ${describeFanChanges(before, changes.length)}`,
  );
  return changes.length ? [summary, createChangeTable(changes, item)] : [summary];
}

function describeOwnChanges(before, after) {
  const previousItems = new Set(before.ownList.map(({ item }) => item));
  const newEntries = after.ownList.filter(({ item }) => !previousItems.has(item));
  const newNeighbours = [...after.neighbourIds].filter((id) => !before.neighbourIds.has(id));
  const neighboursText = formatCount(newNeighbours.length, "new neighbour");
  const itemsText = formatCount(newEntries.length, "new item");
  return `This user has ${neighboursText}, and ${itemsText} in their list.`;
}

function describeFanChanges({ fans, fanLists }, changedCount) {
  if (!fans.length) return "They have no fans yet, so no other list changed.";
  const qualifier =
    fanLists.length < fans.length ? ` among the first ${formatNumber(fanLists.length)}` : "";
  const listsText = formatCount(changedCount, "list") + qualifier;
  return `The change reached ${formatCount(fans.length, "fan")} and updated ${listsText}.`;
}

/** Returns the item's rank and score. An unlisted item ranks just after the last entry. */
function getRankAndScore(list, item) {
  const index = list.findIndex((entry) => entry.item === item);
  return { rank: (index < 0 ? list.length : index) + 1, score: list[index]?.score };
}

function createChangeTable(changes, item) {
  const rankChanges = changes.map((change) => {
    const before = getRankAndScore(change.before, item);
    const after = getRankAndScore(change.after, item);
    return { fan: change.fan, before, after, rankGain: before.rank - after.rank };
  });
  rankChanges.sort((a, b) => Math.abs(b.rankGain) - Math.abs(a.rankGain));
  const rows = rankChanges.map((change) => [
    [createUserLink(change.fan.user), createElement("span.hint", ` × ${change.fan.coefficient}`)],
    createRankCell(change.before),
    createRankCell(change.after),
    createChangeCell(change),
  ]);
  const table = createTable(["Fan", "Before", "After", "Change"], rows);
  const properties = { tabIndex: 0, role: "group", ariaLabel: "Changed lists" };
  return createElement("div.scroll", properties, table);
}

function createRankCell({ rank, score }) {
  if (!score) return createElement("span.hint", "not listed");
  return [
    createElement("strong", `#${rank}`),
    createElement("span.hint", ` ${formatNumber(score)}`),
  ];
}

function createChangeCell({ before, after, rankGain }) {
  if (!before.score) return after.score && createElement("span.up", "▲ new");
  if (!after.score) return createElement("span.down", "▼ out");
  if (rankGain > 0) return createElement("span.up", `▲ ${formatCount(rankGain, "rank")}`);
  if (rankGain < 0) return createElement("span.down", `▼ ${formatCount(-rankGain, "rank")}`);
  const scoreGain = after.score - before.score;
  const sign = scoreGain > 0 ? "+" : "";
  return createElement("span.hint", sign + formatCount(scoreGain, "point"));
}
