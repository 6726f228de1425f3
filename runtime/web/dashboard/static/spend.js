// Two weeks of spend against the daily budget.

import { h } from "./dom.js";
import { MEASURES } from "./format.js";
import { buildUrl, renderMeters, renderPanel } from "./parts.js";
import { redraw } from "./state.js";

let selectedMeasure = "";
const formatDay = (day) => new Date(day).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });

export function renderSpendPanel({ days, today, budget }) {
  const measure = selectedMeasure || ["usd", "tokens"].find((key) => days.some(({ spend }) => spend[key])) || "runs";
  const { name, show } = MEASURES[measure];
  const values = days.map(({ spend }) => spend[measure] ?? 0);
  const limit = budget[measure];
  const maxValue = Math.max(limit, ...values);
  const renderBar = (value, index) => {
    const title = `${formatDay(days[index].day)}: ${show(value)}`;
    const tone = value >= limit ? "bad" : "work";
    return h("span.day", { title, role: "img", "aria-label": title }, h("span", { size: value / maxValue, class: tone }));
  };
  const renderMeasureButton = ([key, { name }]) => {
    const onclick = () => {
      selectedMeasure = key;
      redraw();
    };
    return h("button", { onclick, "aria-pressed": `${key === measure}` }, name);
  };
  const total = values.reduce((sum, value) => sum + value);
  return renderPanel(
    "Spend",
    h("div.segments", { role: "group", "aria-label": "Measure" }, Object.entries(MEASURES).map(renderMeasureButton)),
    h(
      "div.padded",
      h("p.headline", h("strong", show(today[measure])), h("span.muted", ` today · ${show(total)} in ${days.length} days`)),
      h(
        "div.chart",
        { role: "group", "aria-label": `${name} by day` },
        values.map(renderBar),
        h("span.limit", { size: limit / maxValue }, h("span", `Daily budget ${show(limit)}`)),
      ),
      h("div.axis", h("span", formatDay(days[0].day)), h("span", "Today (UTC)")),
      renderMeters(today, budget),
    ),
    h("footer", h("a", { href: buildUrl("results", { since: `${days.length}d`, sort: "cost", focus: "items" }) }, "Costliest items")),
  );
}
