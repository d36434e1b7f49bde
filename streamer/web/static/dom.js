// DOM construction helpers. Strings become text nodes, never markup.

import { formatNumber, formatSentence } from "./format.js";
import { formatRoute } from "./route.js";

export const getElement = (id) => document.getElementById(id);

/**
 * Creates an element: `createElement("p.hint", {title: "..."}, "text", child)`.
 * The properties object is optional. Arrays of children are flattened, and falsy ones are skipped.
 */
export function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const createPlaceholder = (text) => createElement("p.empty", text);

export function createButton(label, onclick) {
  return createElement("button", { type: "button", onclick }, label);
}

export function createUserLink(user, title = "") {
  return createElement("a.chip", { href: formatRoute({ user }), title }, user);
}

/** Creates an alert with the error's message and, if `retry` is defined, a button that calls it. */
export function createErrorAlert(error, retry) {
  const message = createElement("span", formatSentence(error.message));
  const retryButton = retry && createButton("Try again", () => retry());
  return createElement("div.error", { role: "alert" }, message, retryButton);
}

/** Creates a table. Each of `rows` is an array with the content of each cell. */
export function createTable(headings, rows) {
  const headerCells = headings.map((heading) => createElement("th", { scope: "col" }, heading));
  const bodyRows = rows.map((row) => {
    const cells = row.map((content) => createElement("td", content));
    return createElement("tr", cells);
  });
  const header = createElement("thead", createElement("tr", headerCells));
  return createElement("table", header, createElement("tbody", bodyRows));
}

/** Returns a function that calls `callback` once its own calls have paused for `delayMs`. */
export function debounceCalls(callback, delayMs) {
  let timer;
  const cancel = () => clearTimeout(timer);
  function schedule() {
    cancel();
    timer = setTimeout(callback, delayMs);
  }
  return Object.assign(schedule, { cancel });
}

/** Calls `callback` after `delayMs`, or once the tab is visible if later. Returns the timer. */
export function runWhenVisible(callback, delayMs) {
  // A hidden tab gets no animation frames.
  return setTimeout(() => requestAnimationFrame(() => callback()), delayMs);
}

/** Returns the first `visibleCount` nodes and a button that reveals the others. */
export function collapseNodes(nodes, visibleCount) {
  if (nodes.length <= visibleCount + 1) return nodes;
  const label = `+${formatNumber(nodes.length - visibleCount)} more`;
  const expandButton = createElement("button.chip.more", { type: "button" }, label);
  expandButton.onclick = () => {
    expandButton.replaceWith(...nodes.slice(visibleCount));
    nodes[visibleCount].focus();
  };
  return [...nodes.slice(0, visibleCount), expandButton];
}
