// The date controls of the top 5 panel. A selection dispatches "timeselected" on the window.

import { createLoader, getJson, getUserPath } from "./api.js";
import { debounceCalls, getElement } from "./dom.js";
import { formatDate, formatTime, parseUtcTime } from "./format.js";
import { saveRouteTime } from "./route.js";

const VALIDATION_DELAY_MS = 1000;

const slider = getElement("slider");
const dateField = getElement("day");

let selectedTime = null; // null selects the current list
let sliderTimes = []; // the position after the last time selects the current list

export const getSelectedTime = () => selectedTime;

/** Sets the controls to `time`, without slider positions until `loadTimeline` is called. */
export function resetDateControls(time) {
  sliderTimes = [];
  getElement("first-day").textContent = "";
  setSelectedTime(time);
}

/** Sets the controls and the URL to now, without dispatching an event. */
export function clearSelectedTime() {
  saveRouteTime(null);
  setSelectedTime(null);
}

/** Loads the slider's positions for a user. */
export const loadTimeline = createLoader(
  async (signal, user) => {
    sliderTimes = (await getJson(`${getUserPath(user)}/timeline`, {}, signal)).times;
    getElement("first-day").textContent = sliderTimes.length
      ? formatDate(sliderTimes[0])
      : "No dated ratings";
    renderSlider();
  },
  renderSlider, // the list reports an outage, and the date field works without a timeline
);

function requestTime(time) {
  setSelectedTime(time);
  dispatchEvent(new Event("timeselected"));
}

function setSelectedTime(time) {
  selectedTime = time;
  const label = time ? formatTime(time) : "now";
  slider.ariaValueText = label;
  getElement("moment").textContent = label;
  getElement("now").disabled = !time;
  getElement("date-error").hidden = true;
  // A date means 00:00, so the field is empty for any other time of day.
  const [date = "", timeOfDay] = parseUtcTime(time)?.toISOString().split("T") ?? [];
  const fieldValue = timeOfDay === "00:00:00.000Z" ? date : "";
  // An assignment interrupts typing.
  if (dateField.value !== fieldValue || dateField.validity.badInput) dateField.value = fieldValue;
  renderSlider();
}

function renderSlider() {
  const earlierTimes = selectedTime
    ? sliderTimes.filter((time) => new Date(time) < new Date(selectedTime))
    : sliderTimes;
  slider.max = sliderTimes.length;
  slider.value = earlierTimes.length;
  slider.disabled = !sliderTimes.length;
}

function validateDateField() {
  getElement("date-error").hidden = !dateField.validity.badInput;
}

slider.oninput = () => requestTime(sliderTimes[slider.valueAsNumber] ?? null);
// Browsers limit the rate of history updates, so a drag stores only its last position.
slider.onchange = () => saveRouteTime(selectedTime);
getElement("now").onclick = () => {
  saveRouteTime(null);
  requestTime(null);
};
// An invalid date has the same value as an empty field, and may cause no "change" event.
dateField.onkeyup = debounceCalls(validateDateField, VALIDATION_DELAY_MS);
dateField.onchange = () => {
  if (dateField.validity.badInput) return;
  saveRouteTime(dateField.value);
  requestTime(dateField.value || null);
};
