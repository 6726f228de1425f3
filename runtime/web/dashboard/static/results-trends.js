// The Results page's charts of the report's trend.

import { renderChart } from "./chart.js";
import { h } from "./dom.js";
import { formatNumber, MEASURES } from "./format.js";
import { renderDot, renderEmpty, renderPanel } from "./parts.js";
import { formatCostPerMerge, formatPercent, formatSpend, OUTCOMES } from "./results-figures.js";

const FINAL_OUTCOMES = ["merged", "completed", "abandoned"];
const createDateFormat = (options) => new Intl.DateTimeFormat("en", { hourCycle: "h23", ...options });
const DATE = { month: "short", day: "numeric" };
const TIME = { hour: "2-digit", minute: "2-digit" };
const LABEL_FORMATS = { hour: createDateFormat(TIME), day: createDateFormat(DATE), week: createDateFormat(DATE) };
const MONTH_FORMAT = createDateFormat({ month: "short", year: "numeric" });
const HEADING_FORMATS = {
  hour: createDateFormat({ ...DATE, ...TIME }),
  day: createDateFormat({ weekday: "short", ...DATE }),
  week: createDateFormat({ ...DATE, year: "numeric" }),
};
const compactFormat = new Intl.NumberFormat("en", { notation: "compact" });
const DOLLAR_AXIS = { formatTick: (usd) => (usd < 1000 ? MEASURES.usd.show(usd) : `$${compactFormat.format(usd)}`), minStep: 0.01 };

const buildOutcomeDetail = (row, outcome) => ({ name: OUTCOMES[outcome][0], text: formatNumber(row[outcome]) });
const listUnpricedDetails = (row) => (row.unpriced_run_count ? [{ name: "Unpriced runs", text: formatNumber(row.unpriced_run_count) }] : []);
const describeMissingCost = ({ usd }, otherwise) => (usd === null ? "The cost of this period's runs is unknown." : otherwise);

/** `buildPoint` takes a row of the trend. `describeEmpty` takes the totals, for a chart that has no value. */
const CHARTS = [
  {
    title: "Outcomes",
    tones: FINAL_OUTCOMES.map((outcome) => OUTCOMES[outcome][1]),
    legend: FINAL_OUTCOMES.map((outcome) => OUTCOMES[outcome]),
    formatTick: formatNumber,
    buildPoint: (row) => ({
      values: FINAL_OUTCOMES.map((outcome) => row[outcome]),
      details: FINAL_OUTCOMES.map((outcome) => ({ ...buildOutcomeDetail(row, outcome), tone: OUTCOMES[outcome][1] })),
    }),
    describeEmpty: () => "No work ended in this period.",
  },
  {
    title: "Spend",
    tones: ["work"],
    ...DOLLAR_AXIS,
    buildPoint: (row) => ({
      values: [row.usd],
      isUnknown: row.usd === null,
      details: [{ name: "Spend", text: formatSpend(row) }, { name: "Runs", text: formatNumber(row.run_count) }, ...listUnpricedDetails(row)],
    }),
    describeEmpty: (totals) => describeMissingCost(totals, "Nothing was spent in this period."),
  },
  {
    title: "Merge rate",
    tones: ["good"],
    isLine: true,
    ticks: [0, 0.25, 0.5, 0.75, 1],
    formatTick: formatPercent,
    buildPoint: (row) => ({
      values: [row.merge_rate],
      details: [{ name: "Merge rate", text: formatPercent(row.merge_rate) }, buildOutcomeDetail(row, "merged"), buildOutcomeDetail(row, "abandoned")],
    }),
    describeEmpty: () => "Nothing was merged or abandoned in this period.",
  },
  {
    title: "Cost per merge",
    tones: ["review"],
    isLine: true,
    ...DOLLAR_AXIS,
    buildPoint: (row) => ({
      values: [row.usd_per_merge],
      isUnknown: row.merged > 0 && row.usd_per_merge === null,
      details: [{ name: "Per merge", text: formatCostPerMerge(row) }, buildOutcomeDetail(row, "merged"), ...listUnpricedDetails(row)],
    }),
    describeEmpty: (totals) => describeMissingCost(totals, "Nothing was merged in this period."),
  },
];

/** The first row's `since` is within its interval, so the start is read from `label`, which is local time. */
function formatInterval({ label }, report) {
  const start = new Date(report.interval === "hour" ? label.replace(" ", "T") : `${label}T00:00`);
  const labelFormat = report.until - report.since > 400 * 86_400 ? MONTH_FORMAT : LABEL_FORMATS[report.interval];
  const heading = HEADING_FORMATS[report.interval].format(start);
  return { label: labelFormat.format(start), heading: report.interval === "week" ? `Week of ${heading}` : heading };
}

export function renderTrends(report) {
  // An hour's label repeats when daylight saving ends.
  const getKey = ({ label }, index) => (label === report.trend[index - 1]?.label ? `${label} again` : label);
  const intervals = report.trend.map((row, index) => ({ key: getKey(row, index), ...formatInterval(row, report) }));
  const renderTrend = ({ buildPoint, describeEmpty, legend = [], ...chart }) => {
    const points = report.trend.map((row, index) => ({ ...intervals[index], ...buildPoint(row) }));
    const hasValues = points.some(({ values }) => values.some((value) => (chart.isLine ? value !== null : value > 0)));
    const keys = legend.map(([text, tone]) => h("span", renderDot(tone), text));
    const unknownKey = points.some(({ isUnknown }) => isUnknown) && h("span", h("span.hatch"), "Unknown");
    const title = `${chart.title} by ${report.interval}`;
    return hasValues
      ? renderPanel(title, h("span.meta.chart-legend", keys, unknownKey), renderChart({ ...chart, title, points }))
      : renderPanel(title, null, renderEmpty(describeEmpty(report.totals)));
  };
  // Work seldom merges in the hour in which it was paid for, so the ratios of an hour would mislead.
  return h("div.trends", CHARTS.filter(({ isLine }) => !isLine || report.interval !== "hour").map(renderTrend));
}
