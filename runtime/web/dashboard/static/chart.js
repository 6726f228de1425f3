// A bar or line chart with axes. Each interval is a column that shows its values on hover, focus and touch.

import { h } from "./dom.js";
import { renderDot } from "./parts.js";
import { redraw } from "./state.js";

const MAX_Y_STEP_COUNT = 4;
const MAX_X_LABEL_COUNT = 8;
const MAX_MARKER_COUNT = 45;

/** By chart title, the key of the column that is the chart's one tab stop. */
const tabStops = new Map();

/** Returns the y axis values from 0 to at least `maxValue`, in round steps of at least `minStep`. */
function computeTicks(maxValue, minStep) {
  const roughStep = Math.max(maxValue / MAX_Y_STEP_COUNT, minStep);
  const magnitude = 10 ** Math.floor(Math.log10(roughStep));
  const step = [1, 2, 5, 10].map((factor) => factor * magnitude).find((each) => each >= roughStep);
  return Array.from({ length: Math.max(Math.ceil(maxValue / step), 1) + 1 }, (_, index) => index * step);
}

function moveFocus(event) {
  const columns = [...event.currentTarget.querySelectorAll(".interval")];
  const index = columns.indexOf(event.target);
  const target = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: columns.length - 1 }[event.key];
  if (event.key === "Escape") event.target.blur();
  if (target === undefined || event.altKey || event.metaKey) return;
  event.preventDefault();
  columns[target]?.focus();
}

/** A column can be narrower than a finger, so a horizontal drag moves through the columns. */
function focusTouchedColumn({ currentTarget, clientX, pointerType }) {
  if (pointerType === "mouse") return;
  const columns = currentTarget.querySelectorAll(".interval");
  const { left, width } = currentTarget.getBoundingClientRect();
  columns[Math.floor(((clientX - left) / width) * columns.length)]?.focus({ preventScroll: true });
}

function renderTooltip({ heading, details }) {
  const renderDetail = ({ name, text, tone }) => h("span.line", h("span.muted", tone && renderDot(tone), name), h("strong", text));
  return h("span.tooltip", h("strong", heading), details.map(renderDetail));
}

/** A null in `fractions` breaks the line. */
function renderLine(fractions, tone) {
  const formatPoint = (fraction, index) =>
    fraction === null ? "" : `${(fractions[index - 1] ?? null) === null ? "M" : "L"}${index + 0.5} ${1 - fraction}`;
  const props = { class: tone, viewBox: `0 0 ${fractions.length} 1`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return h("svg", props, h("path", { d: fractions.map(formatPoint).join("") }));
}

function renderXAxis(points) {
  const step = Math.ceil(points.length / MAX_X_LABEL_COUNT);
  const renderLabel = ({ label }, index) => index % step === 0 && h("span", { size: (index + 0.5) / points.length }, label);
  return h("div.x-axis", { "aria-hidden": "true" }, points.map(renderLabel));
}

/**
 * Each of `points` has a `key`, an axis `label`, `values`, and a `heading` and `details` for its tooltip.
 * `values` has a number or null for each of `tones`; bars are stacked. A point with `isUnknown` is hatched.
 * `ticks` fixes the y axis, which otherwise fits the values in steps of at least `minStep`.
 */
export function renderChart({ title, points, tones, formatTick, isLine = false, minStep = 1, ticks = null }) {
  const totals = points.map(({ values }) => values.reduce((sum, value) => sum + value, 0));
  ticks ??= computeTicks(Math.max(...totals), minStep);
  const scale = (value) => (value === null ? null : value / ticks.at(-1));
  const tabStop = (points.find(({ key }) => key === tabStops.get(title)) ?? points.at(-1)).key;
  const fractions = points.map(({ values }) => scale(values[0]));

  const renderMarks = ({ values }, index) => {
    if (!isLine) return values.map((value, series) => value > 0 && h("span.bar", { class: tones[series], size: scale(value) }));
    const isConnected = [fractions[index - 1], fractions[index + 1]].some(Number.isFinite);
    const isMinor = isConnected && points.length > MAX_MARKER_COUNT;
    return values[0] !== null && h("span.marker", { class: `${tones[0]}${isMinor ? " minor" : ""}`, size: fractions[index] });
  };
  const renderColumn = (point, index) => {
    const onfocus = () => {
      tabStops.set(title, point.key);
      redraw();
    };
    const props = {
      key: point.key,
      class: `${index < points.length / 2 ? "first-half" : "second-half"}${point.isUnknown ? " unknown" : ""}`,
      role: "img",
      tabindex: point.key === tabStop ? 0 : -1,
      "aria-label": `${point.heading}: ${point.details.map(({ name, text }) => `${name} ${text}`).join(", ")}`,
      onfocus,
    };
    return h("div.interval", props, renderMarks(point, index), renderTooltip(point));
  };
  const plotProps = {
    role: "group",
    "aria-label": `${title}. The arrow keys move through the values.`,
    onkeydown: moveFocus,
    onpointerdown: focusTouchedColumn,
    onpointermove: focusTouchedColumn,
  };
  return h(
    "div.graph",
    h("div.y-axis", { "aria-hidden": "true" }, ticks.map((tick) => h("span", { size: scale(tick) }, h("span", formatTick(tick))))),
    h("div.plot", plotProps, isLine && renderLine(fractions, tones[0]), points.map(renderColumn)),
    renderXAxis(points),
  );
}
