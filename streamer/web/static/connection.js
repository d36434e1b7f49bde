// Polls the server, shows a banner during an outage, and dispatches "reconnected" after one.

import { sendRequest } from "./api.js";
import { getElement, runWhenVisible } from "./dom.js";
import { formatSentence } from "./format.js";

const POLL_INTERVAL_MS = 2000;
const POLL_TIMEOUT_MS = 5000;

let needsReload = false;

/** Checks the server's readiness, now and then repeatedly while the tab is visible. */
export async function monitorConnection() {
  const banner = getElement("outage");
  try {
    await sendRequest("readyz", { timeoutMs: POLL_TIMEOUT_MS });
    banner.hidden = true;
    if (needsReload) dispatchEvent(new Event("reconnected"));
    needsReload = false;
  } catch (error) {
    const text = `${formatSentence(error.message)} Reconnecting…`;
    if (banner.textContent !== text) banner.textContent = text; // screen readers announce changes
    banner.hidden = false;
    needsReload = true;
  }
  runWhenVisible(monitorConnection, POLL_INTERVAL_MS);
}

addEventListener("disconnected", () => {
  needsReload = true; // an outage may begin and end between two polls
});
