// The entry point: shows the view that the URL selects, and reloads panels after events.

import { createLoader, getApiKey, getJson, getUserPath, isDotSegment, setApiKey } from "./api.js";
import { monitorConnection } from "./connection.js";
import { clearSelectedTime, loadTimeline, resetDateControls } from "./dates.js";
import {
  createElement,
  createErrorAlert,
  createPlaceholder,
  createUserLink,
  getElement,
} from "./dom.js";
import { loadList, resetList, setPreviousList } from "./list.js";
import {
  loadNeighboursAndFans,
  resetNeighboursAndFans,
  setPreviousNeighbours,
} from "./neighbours.js";
import { loadScale, resetRatingForm } from "./rating.js";
import { formatRoute, getRoute } from "./route.js";
import { loadStatus } from "./status.js";

const VIEW_IDS = ["unlock", "welcome", "unsupported", "user"];

function showView(viewId) {
  for (const id of VIEW_IDS) getElement(id).hidden = id !== viewId;
  getElement("deployment").hidden = viewId === "unlock";
}

function renderRoute() {
  const { user, at } = getRoute();
  document.title = user ? `User ${user} · streamer` : "streamer";
  getElement("user-id").value = user ?? "";
  if (!user) {
    showView("welcome");
  } else if (isDotSegment(user)) {
    showView("unsupported");
    for (const element of document.querySelectorAll(".unsupported-id")) element.textContent = user;
  } else {
    showView("user");
    const name = user === user.trim() ? user : `“${user}”`;
    getElement("user-name").replaceChildren("User ", createElement("bdi", name));
    getElement("user-name").focus();
    resetDateControls(at);
    resetList(user);
    resetNeighboursAndFans(user);
    resetRatingForm(user);
  }
  loadPanels();
}

/** Loads the visible panels. The selected time and the rating form are retained. */
function loadPanels() {
  loadStatus();
  if (!getElement("welcome").hidden) loadExampleUsers();
  if (getElement("user").hidden) return;
  loadTimeline(getRoute().user);
  loadList();
  loadNeighboursAndFans();
  loadScale();
}

const loadExampleUsers = createLoader(
  async (signal) => {
    const { users } = await getJson("users", {}, signal);
    const links = users.map((user) => createUserLink(user));
    const content = users.length
      ? createElement("div.chips", createElement("span.hint", "Try"), links)
      : createPlaceholder("There are no users yet. Enter any id above, and rate an item as them.");
    getElement("examples").replaceChildren(content);
  },
  (error) => getElement("examples").replaceChildren(createErrorAlert(error, loadExampleUsers)),
);

/** Removes the whitespace around `text`, unless a user has exactly that id. */
async function resolveUserId(text) {
  const trimmedText = text.trim();
  if (trimmedText === text || !trimmedText) return text;
  const answer = await getJson(`${getUserPath(text)}/top5`).catch(() => null);
  return answer?.known ? text : trimmedText; // the panels report a failed request
}

getElement("find").onsubmit = async (event) => {
  event.preventDefault();
  const user = await resolveUserId(getElement("user-id").value);
  if (user === getRoute().user) renderRoute();
  else location.hash = formatRoute({ user });
};

getElement("unlock").onsubmit = (event) => {
  event.preventDefault();
  setApiKey(getElement("key").value.trim());
  getElement("unlock").reset();
  renderRoute();
};

addEventListener("unauthorized", () => {
  showView("unlock");
  getElement("key-rejected").hidden = !getApiKey();
  getElement("key").focus();
});
addEventListener("rated", ({ detail: { user, before } }) => {
  if (user === getRoute().user) {
    setPreviousList(before.ownList);
    setPreviousNeighbours(before.neighbourIds);
    clearSelectedTime();
  }
  loadPanels();
});
addEventListener("timeselected", () => loadList());
addEventListener("reconnected", loadPanels);
addEventListener("hashchange", renderRoute);
renderRoute();
monitorConnection();
