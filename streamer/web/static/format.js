// Formatting of values as display text.

const DATE_FORMAT = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeZone: "UTC" });
const TRENDING_DIGITS = { minimumSignificantDigits: 4, maximumSignificantDigits: 4 };

export const formatNumber = (value) => value.toLocaleString("en", { maximumFractionDigits: 3 });
export const formatDate = (time) => DATE_FORMAT.format(new Date(time));
export const formatItemName = (entry) => entry.title || entry.item;

/** Formats a score of a list from `source`. Trending scores span many orders of magnitude. */
export function formatScore(score, source) {
  return source === "trending" ? score.toLocaleString("en", TRENDING_DIGITS) : formatNumber(score);
}

/** Parses an ISO 8601 date or UTC time. Returns null for any other text, such as "2025-02-30". */
export function parseUtcTime(text) {
  const date = new Date(text ?? NaN);
  return date.toJSON()?.startsWith(text.replace(/Z$/, "")) ? date : null;
}

/** Formats a value of `at` without loss: only the time of day 00:00:00 is omitted. */
export function formatTime(text) {
  const date = parseUtcTime(text);
  if (!date) return text;
  const timeOfDay = date.toISOString().slice(11, -1).replace(".000", "");
  return timeOfDay === "00:00:00" ? formatDate(date) : `${formatDate(date)}, ${timeOfDay} UTC`;
}

/** Returns "1 fan" or "2 fans" for the singular `noun` "fan". */
export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Capitalizes `text` and ensures that it ends with a period. */
export function formatSentence(text) {
  return text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");
}
