// The status panel: the deployment's counts, and each shard's worker and lag.

import { createLoader, getJson } from "./api.js";
import { createElement, createErrorAlert, createTable, getElement, runWhenVisible } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

const REFRESH_INTERVAL_MS = 3000;

let refreshTimer;

/** Loads the panel and, for a cluster, schedules the next refresh. */
export const loadStatus = createLoader(
  async (signal) => {
    clearTimeout(refreshTimer);
    const status = await getJson("status", {}, signal);
    renderStatus(status);
    // An embedded store has no lag to monitor, and counting its rows would block its writers.
    if (status.mode === "cluster") {
      refreshTimer = runWhenVisible(loadStatus, REFRESH_INTERVAL_MS);
    }
  },
  (error) => getElement("shards").replaceChildren(createErrorAlert(error, loadStatus)),
);

function renderStatus(status) {
  getElement("counts").replaceChildren(
    createCounter(status.users, "user"),
    createCounter(status.items, "item"),
    createCounter(status.ratings, "rating"),
  );
  const { similarity, groups } = status.settings;
  const summaryParts = [status.mode, `${similarity} similarity`, `groups ${groups}`];
  if (status.rejected) summaryParts.push(formatCount(status.rejected, "rejected event"));
  getElement("settings").textContent = summaryParts.join(" · ");
  const rows = status.shards.map(({ shard, worker, lag, users }) => [
    `${shard}`,
    worker ? createElement("span.alive", worker) : createElement("span.dead", "no worker"),
    lag === null ? "unknown" : formatNumber(lag),
    formatNumber(users),
  ]);
  getElement("shards").replaceChildren(createTable(["Shard", "Worker", "Lag", "Users"], rows));
}

function createCounter(count, noun) {
  const label = createElement("dt", count === 1 ? noun : `${noun}s`);
  return createElement("div", label, createElement("dd", formatNumber(count)));
}
