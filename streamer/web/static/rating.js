// The rating form: resolves the item, asks for confirmation where necessary, writes, and undoes.
// Each write dispatches "rated" on the window, with the user and the preceding snapshot.

import { createLoader, getJson, postJson } from "./api.js";
import { createChangeReport, fetchSnapshot } from "./changes.js";
import {
  createButton,
  createElement,
  createErrorAlert,
  createPlaceholder,
  getElement,
} from "./dom.js";
import { formatItemName, formatNumber } from "./format.js";
import {
  closeSuggestions,
  createEntryLabel,
  fetchRatings,
  getItemInput,
  resetItemField,
} from "./item-field.js";

const MAX_CHOICES = 6;

let currentUser = null;
let scale = null; // the lowest and highest rating, once loaded and unless there is no rating
let queue = Promise.resolve(); // steps run in order, so that each compares only its own write
let pendingStepCount = 0;

/** Clears the form, and makes `user` the author of its next rating. */
export function resetRatingForm(user) {
  currentUser = user;
  getElement("rate").reset();
  resetItemField(user);
  getElement("outcome").replaceChildren(
    createPlaceholder("Rate an item to see this user's list and their fans' lists change."),
  );
}

/** Loads and shows the scale, whose maximum is the default rating. */
export const loadScale = createLoader(
  async (signal) => {
    const range = await getJson("scale", {}, signal);
    scale = range.max === null ? null : range;
    getElement("scale").textContent = scale ? `Scale: ${formatScale()}` : "";
    if (scale) getElement("rating").defaultValue = scale.max;
  },
  () => {}, // the other panels report an outage
);

const formatScale = () => `${formatNumber(scale.min)} to ${formatNumber(scale.max)}`;

/**
 * Runs `step()` after all earlier steps. A submission has the author `user`, the item field's
 * `text`, the `rating`, and the `container` of its messages.
 */
function enqueueStep(submission, step) {
  showMessages(submission, createPlaceholder("Saving…"));
  pendingStepCount += 1;
  queue = queue
    .then(step)
    .catch((error) => showMessages(submission, createErrorAlert(error)))
    .finally(() => {
      pendingStepCount -= 1;
    });
}

function showMessages({ container }, ...nodes) {
  container.replaceChildren(...nodes.flat());
}

/** Shows a question, with a button for each choice `{label, step}` and one that cancels. */
function showPrompt(submission, question, choices) {
  const buttons = choices.map(({ label, step }) =>
    createButton(label, () => enqueueStep(submission, step)),
  );
  const cancelButton = createButton("Cancel", () => {
    submission.container.remove();
    getElement("item").focus();
  });
  showMessages(
    submission,
    createElement("p.notice", question),
    createElement("div.choices", buttons, cancelButton),
  );
}

const quoteItemName = (entry) => ["“", createElement("bdi", formatItemName(entry)), "”"];

/** Continues with the item that the text identifies, or asks if it identifies none or several. */
async function resolveItem(submission) {
  const { user, text } = submission;
  const [{ items }, ratings] = await Promise.all([
    getJson("items", { q: text, n: MAX_CHOICES }),
    fetchRatings(user),
  ]);
  const id = ratings.has(text) ? text : text.trim();
  const hasIdMatch = items.some(({ item }) => item === text || item === id);
  // An id is ambiguous if it also occurs in a title.
  const matches = hasIdMatch
    ? items
    : items.filter(({ title }) => title?.toLowerCase() === id.toLowerCase());
  if (matches.length === 1) return confirmRating(submission, matches[0]);
  if (!items.length && ratings.has(id)) return confirmRating(submission, { item: id });

  const createChoice = (label, entry) => ({ label, step: () => confirmRating(submission, entry) });
  const choices = items.map((entry) => createChoice(createEntryLabel(entry, ratings), entry));
  if (!hasIdMatch) choices.push(createChoice(`Use “${id}” as an item id`, { item: id }));
  const question = items.length
    ? `Which item is “${id}”?`
    : `“${id}” is not in the catalogue. Rating an unused id creates an item.`;
  showPrompt(submission, question, choices);
}

/** Writes the rating, after a confirmation if it replaces one or is outside the scale. */
async function confirmRating(submission, entry) {
  const { user, rating } = submission;
  const previousRating = (await fetchRatings(user)).get(entry.item);
  const step = () => saveRating(submission, entry, previousRating);
  const warnings = [];
  if (previousRating !== undefined) {
    const ratingText = ` ${formatNumber(previousRating)}. `;
    warnings.push("This user has already rated ", ...quoteItemName(entry), ratingText);
  }
  if (!scale) await loadScale();
  if (scale && (rating < scale.min || rating > scale.max)) {
    warnings.push(`${formatNumber(rating)} is outside the scale of ${formatScale()}.`);
  }
  if (!warnings.length) return step();
  showPrompt(submission, warnings, [{ label: `Rate ${formatNumber(rating)} anyway`, step }]);
}

function saveRating(submission, entry, previousRating) {
  const { user, text, rating } = submission;
  const undoButton = createButton("Undo", () =>
    enqueueStep(submission, () => undoRating(submission, entry, previousRating)),
  );
  const message = createElement("span", "Rated ", quoteItemName(entry), ` ${formatNumber(rating)}.`);
  return writeEvents(submission, [{ user, item: entry.item, rating }], () => {
    if (user === currentUser && text === getItemInput().text) resetItemField(user);
    return createElement("div.saved", message, undoButton);
  });
}

function undoRating(submission, entry, previousRating) {
  const pair = { user: submission.user, item: entry.item };
  const events = [{ op: "unrate", ...pair }]; // with --aggregate, a rating alone replaces nothing
  let message = ["Removed the rating of ", ...quoteItemName(entry), "."];
  if (previousRating !== undefined) {
    events.push({ ...pair, rating: previousRating });
    message = [`Restored the rating ${formatNumber(previousRating)} of `, ...message.slice(1)];
  }
  return writeEvents(submission, events, () =>
    createElement("div.saved", createElement("span", message)),
  );
}

/**
 * Writes events of one item, and reports what they changed. `onWritten()` is called once they are
 * acknowledged, and returns the confirmation to show.
 */
async function writeEvents(submission, events, onWritten) {
  const [{ user, item }] = events;
  const before = await fetchSnapshot(user);
  let confirmation = null;
  try {
    await postJson("ratings", events);
    confirmation = onWritten();
    showMessages(submission, confirmation, createPlaceholder("Waiting for the lists…"));
    await postJson("wait");
    const after = await fetchSnapshot(user, before.fans);
    // The confirmation stays in place, since a click on its button may be in progress.
    if (confirmation.isConnected) {
      confirmation.nextSibling.replaceWith(...createChangeReport(before, after, item));
    }
  } catch (error) {
    if (confirmation) {
      showMessages(submission, confirmation, createErrorAlert(error));
    } else if (error.status < 500) {
      throw error; // the server rejected the events
    } else {
      const message = `the change may have been saved, but it is unconfirmed: ${error.message}`;
      showMessages(submission, createErrorAlert({ message }));
    }
  }
  dispatchEvent(new CustomEvent("rated", { detail: { user, before } }));
}

getElement("rate").onsubmit = (event) => {
  event.preventDefault();
  closeSuggestions();
  const { text, entry } = getItemInput();
  const submission = {
    user: currentUser,
    text,
    rating: getElement("rating").valueAsNumber,
    container: createElement("div.submission"),
  };
  const outcome = getElement("outcome");
  if (!pendingStepCount) outcome.replaceChildren();
  outcome.prepend(submission.container);
  enqueueStep(submission, () =>
    entry ? confirmRating(submission, entry) : resolveItem(submission),
  );
};
