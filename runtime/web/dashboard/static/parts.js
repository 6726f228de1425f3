// Components that several views share.

import { h } from "./dom.js";
import { MEASURES, formatDuration, RESOLUTIONS, STATES } from "./format.js";
import { runAction, drafts, redraw, state, getBusyKey } from "./state.js";

const HOUR = 3600;

export const buildUrl = (page, query = {}) => {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `#/${page}${parameters.size ? `?${parameters}` : ""}`;
};

export const isSafeUrl = (url) => /^(https?:\/\/|mailto:)/i.test(url);

/** Returns false unless `url` has a safe scheme. */
export const renderExternalLink = (url, text, selector = "a") =>
  isSafeUrl(url) && h(selector, { href: url, target: "_blank", rel: "noopener noreferrer", title: url }, text);

export const renderItemTitle = ({ title, resolution }) => h("bdi", { class: resolution === "canceled" && "cancelled" }, title);
export const renderItemLink = (item) =>
  h("a.item", { href: buildUrl("item", { key: item.key }) }, h("span.id", item.name), " ", renderItemTitle(item));

export const renderBadge = (text, tone) => h("span.badge", { class: tone }, text);
export const renderStateBadge = (name) => renderBadge(...STATES[name]);
export const renderItemBadge = ({ state, resolution, read_error }) =>
  read_error ? renderBadge("Unreadable", "bad") : resolution ? renderBadge(...RESOLUTIONS[resolution]) : renderStateBadge(state);
export const renderDot = (tone) => h("span.dot", { class: tone, "aria-hidden": "true" });
export const renderEmpty = (...text) => h("p.empty", text);

/** Turns bare URLs into links, as trackers do. */
export const linkifyText = (text) =>
  text.split(/(https?:\/\/[^\s<>"]*[^\s<>".,;:!?')\]])/).map((part, index) => (index % 2 ? renderExternalLink(part, part) : part));

/** Renders a message of the fleet, in which backticks mark labels and settings. */
export const renderMessage = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : linkifyText(part)));

/** Removes the code block that ends some messages, which a comment on the item also has. */
export const stripCodeBlock = (text) => text.split(/\s```/)[0];

export function renderAge(at, suffix = "") {
  const date = new Date(at * 1000);
  const seconds = state.overview.at - at;
  const text = seconds < 60 ? "just now" : formatDuration(seconds < 10 * HOUR ? seconds : seconds - (seconds % HOUR)) + suffix;
  return at > 0 && h("time", { datetime: date.toISOString(), title: date.toLocaleString() }, text);
}

export const renderPanel = (title, extra, ...content) =>
  h("section.panel", { "aria-label": title }, h("header", h("h2", title), extra), content);

// `disabled` would remove the focus, so a busy button only gets `aria-disabled`.
export const getBusyProps = (name, body) => ({ "aria-disabled": state.busy.has(getBusyKey(name, body)) && "true" });

export function renderActionButton(text, name, body = {}, { selector = "button", confirmation = "" } = {}) {
  const onclick = () => void ((!confirmation || confirm(confirmation)) && runAction(name, body));
  const version = body.question ?? body.hold ?? body.version;
  return h(selector, { type: "button", onclick, "data-version": version, ...getBusyProps(name, body) }, text);
}

/** Returns false unless an action on `item` is in the outbox. */
export const renderQueuedNote = ({ queued_action }) =>
  queued_action && h("p.muted", renderDot("wait"), `The ${queued_action} is waiting for the tracker, and is sent when it answers.`);

/** A form field whose value is the draft `name`. */
export function renderField(selector, name, props = {}, initial = "") {
  const oninput = ({ target }) => {
    drafts.set(name, target.value);
    redraw();
  };
  return h(selector, { value: drafts.get(name) ?? initial, oninput, autocomplete: "off", ...props });
}

export function renderForm(selector, onSubmit, ...content) {
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    event.currentTarget.requestSubmit();
  };
  return h(selector, { onsubmit, onkeydown }, content);
}

export function renderMeters(spend, budget) {
  const renderMeter = ([key, { name, show }]) => {
    const fraction = (spend[key] ?? 0) / budget[key];
    const isUnreported = (key === "usd" || key === "tokens") && !spend[key] && spend.runs > 0;
    return h(
      "div.meter",
      h("span.muted", name),
      h("span.figure", isUnreported ? h("span", { title: "No run has reported any" }, "–") : show(spend[key]), h("span.muted", ` / ${show(budget[key])}`)),
      h("span.track", h("span", { size: Math.min(fraction, 1), class: fraction >= 1 ? "bad" : fraction >= 0.8 ? "ask" : "work" })),
    );
  };
  return h("div.meters", Object.entries(MEASURES).map(renderMeter));
}

/** `columns` are `[heading, class]`, and `rows` are `[key, ...cells]`. */
export function renderTable(columns, rows) {
  const renderCells = (row) => row.map((cell, index) => h("td", { class: columns[index][1] }, cell));
  return h(
    "table.rows",
    h("thead", h("tr", columns.map(([heading, kind]) => h("th", { scope: "col", class: kind }, heading)))),
    h("tbody", rows.map(([key, ...row]) => h("tr", { key }, renderCells(row)))),
  );
}
