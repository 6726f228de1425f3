// The period picker of the Results page. The period is in the URL, and dates are in the browser's time zone.

import { h } from "./dom.js";
import { renderField, renderForm } from "./parts.js";
import { buildResultsUrl, DEFAULT_PERIOD } from "./results-query.js";
import { drafts } from "./state.js";

const PRESETS = { "24h": "24 hours", today: "Today", yesterday: "Yesterday", "7d": "7 days", "30d": "30 days", "365d": "Year", all: "All" };
const getPresetEnd = (since) => (since === "yesterday" ? since : "");
const isDate = (text) => /^\d{4}-\d\d-\d\d$/.test(text);

function formatIsoDate(at) {
  const date = new Date(at * 1000);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 10);
}

function renderDateForm(query, dates) {
  const getDraftName = (name) => `results ${name} ${query.since} ${query.until}`;
  const getValue = (name) => drafts.get(getDraftName(name)) ?? dates[name];
  const onSubmit = () => {
    location.hash = buildResultsUrl(query, { since: getValue("since"), until: getValue("until"), interval: "" });
    drafts.drop(getDraftName("since"), getDraftName("until"));
  };
  const renderDateField = (text, name, props) =>
    h("label.check", h("span.muted", text), renderField("input", getDraftName(name), { type: "date", required: true, ...props }, dates[name]));
  return renderForm("form.controls.dates", onSubmit, renderDateField("From", "since"), renderDateField("To", "until", { min: getValue("since") }), h("button", "Show"));
}

/** `report` is undefined if the period in `query` was rejected. */
export function renderPeriodPicker(query, report) {
  const since = query.since || DEFAULT_PERIOD;
  const isPreset = Object.hasOwn(PRESETS, since) && (query.until ?? "") === getPresetEnd(since);
  const now = Date.now() / 1000;
  const dates = {
    since: isDate(since) ? since : formatIsoDate(report?.since ?? now),
    until: isDate(query.until) ? query.until : formatIsoDate(report ? report.until - 1 : now),
  };
  const renderLink = (text, period, isCurrent) => h("a", { href: buildResultsUrl(query, { ...period, interval: "" }), "aria-current": isCurrent && "true" }, text);
  const presets = Object.entries(PRESETS).map(([value, text]) => renderLink(text, { since: value, until: getPresetEnd(value) }, isPreset && value === since));
  return h("div.period", h("nav.choices", { "aria-label": "Period" }, presets, renderLink("Dates", dates, !isPreset)), !isPreset && renderDateForm(query, dates));
}

export function describePeriod({ since, until, time_zone }) {
  const isShort = until - since <= 2 * 86_400;
  const isThisYear = new Date(since * 1000).getFullYear() === new Date().getFullYear();
  const time = isShort && { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  const options = { ...time, year: isShort && isThisYear ? undefined : "numeric" };
  // `until` is exclusive, so a period that ends at midnight does not include the next date.
  const range = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", ...options }).formatRange(since * 1000, (isShort ? until : until - 1) * 1000);
  return `${range} · ${time_zone}`;
}
