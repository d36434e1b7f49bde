// The rating form's item field: an ARIA combobox that searches the catalogue.

import { createLoader, getJson, getUserPath } from "./api.js";
import { createElement, debounceCalls, getElement } from "./dom.js";
import { formatItemName, formatNumber } from "./format.js";

const SEARCH_DELAY_MS = 120;

const field = getElement("item");
const listbox = getElement("item-choices");

let currentUser = null;
let selectedEntry = null;
let activeIndex = -1; // of the highlighted suggestion, or -1

/** Returns the field's text, and the entry that it stands for if one was selected. */
export const getItemInput = () => ({ text: field.value, entry: selectedEntry });

/** Empties the field, whose suggestions then show the ratings of `user`. */
export function resetItemField(user) {
  currentUser = user;
  field.value = "";
  setSelectedEntry(null);
}

/** Fills the field from a list or catalogue entry, and focuses the rating field. */
export function selectItem(entry) {
  field.value = formatItemName(entry);
  setSelectedEntry(entry);
  getElement("rating").focus();
}

/** Hides the suggestions, and cancels a pending search. */
export function closeSuggestions() {
  scheduleSearch.cancel();
  loadSuggestions("");
}

/** Returns a user's current ratings, as a map by item id. */
export async function fetchRatings(user, signal = null) {
  const { ratings } = await getJson(`${getUserPath(user)}/ratings`, {}, signal);
  return new Map(ratings.map(({ item, rating }) => [item, rating]));
}

/** Creates the nodes that show an entry's title, its id, and its rating in `ratings`. */
export function createEntryLabel(entry, ratings) {
  const ratingText = ratings.has(entry.item)
    ? ` · rated ${formatNumber(ratings.get(entry.item))}`
    : "";
  return [
    createElement("bdi", formatItemName(entry)),
    createElement("small", ` id ${entry.item}${ratingText}`),
  ];
}

function setSelectedEntry(entry) {
  selectedEntry = entry;
  getElement("item-id").textContent = entry ? `id ${entry.item}` : "";
  closeSuggestions();
}

const loadSuggestions = createLoader(
  async (signal, text) => {
    if (!text.trim()) {
      renderOptions([]);
      return;
    }
    const [{ items }, ratings] = await Promise.all([
      getJson("items", { q: text }, signal),
      fetchRatings(currentUser, signal),
    ]);
    const options = items.map((entry, index) => {
      const properties = { id: `choice-${index}`, role: "option", onclick: () => selectItem(entry) };
      return createElement("li", properties, createEntryLabel(entry, ratings));
    });
    renderOptions(options);
  },
  () => renderOptions([]), // submitting the form reports the error
);

const scheduleSearch = debounceCalls(() => loadSuggestions(field.value), SEARCH_DELAY_MS);

function renderOptions(options) {
  listbox.replaceChildren(...options);
  listbox.hidden = !options.length;
  field.ariaExpanded = `${options.length > 0}`;
  highlightOption(-1);
}

function highlightOption(index) {
  activeIndex = index;
  const activeOption = listbox.children[index];
  for (const option of listbox.children) option.ariaSelected = `${option === activeOption}`;
  field.setAttribute("aria-activedescendant", activeOption?.id ?? "");
  activeOption?.scrollIntoView({ block: "nearest" });
}

field.oninput = () => {
  selectedEntry = null;
  getElement("item-id").textContent = "";
  highlightOption(-1);
  scheduleSearch();
};
field.onkeydown = (event) => {
  const optionCount = listbox.children.length;
  if (!optionCount || event.isComposing) return;
  const previousIndex = (activeIndex > 0 ? activeIndex : optionCount) - 1;
  if (event.key === "ArrowDown") highlightOption((activeIndex + 1) % optionCount);
  else if (event.key === "ArrowUp") highlightOption(previousIndex);
  else if (event.key === "Enter" && activeIndex >= 0) listbox.children[activeIndex].click();
  else if (event.key === "Escape") closeSuggestions();
  else return;
  event.preventDefault();
};
field.onblur = closeSuggestions;
listbox.onmousedown = (event) => event.preventDefault(); // a blur would remove the clicked option
