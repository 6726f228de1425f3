// The Results page: what the fleet merged within a period, and what that cost.

import { h } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { buildUrl, renderDot, renderMessage, renderPanel } from "./parts.js";
import { describeUnpricedRuns, formatCostPerMerge, formatMean, formatPercent, formatSeconds, formatSpend, OUTCOMES } from "./results-figures.js";
import { describePeriod, renderPeriodPicker } from "./results-period.js";
import { buildResultsUrl, clearReportCache, getRequestKey, loadReport, renderDownloadButton } from "./results-query.js";
import { renderBreakdowns, renderItemsPanel } from "./results-tables.js";
import { renderTrends } from "./results-trends.js";
import { reload } from "./state.js";

/** With `changes`, the figure links to the items of `query` in that filter or order. */
function renderLinkedFigure(query, name, value, note, changes) {
  const content = [h("span.name", name), " ", h("strong", value), " ", note && h("span.meta", note)];
  return h("li", changes ? h("a", { href: buildResultsUrl(query, { outcome: "", sort: "", ...changes, focus: "items" }) }, content) : h("div", content));
}

function renderOutcomeFigure(query, totals, outcome, note) {
  const [text, tone] = OUTCOMES[outcome];
  return renderLinkedFigure(query, [renderDot(tone), text], formatNumber(totals[outcome]), note, { outcome });
}

/** The overview's panel for the report of the default period. */
export function renderResultsSummary({ totals }) {
  const outcomes = ["merged", "completed", "abandoned"].map((outcome) => renderOutcomeFigure({}, totals, outcome));
  const cost = renderLinkedFigure({}, "Cost per merge", formatCostPerMerge(totals), "", { sort: "cost" });
  return renderPanel("Last 24 hours", h("a.small", { href: buildUrl("results") }, "Full report"), h("ul.figures.summary", outcomes, cost));
}

function renderHeadlineFigures(query, totals) {
  const renderFigure = (...figure) => renderLinkedFigure(query, ...figure);
  const renderOutcome = (outcome, note) => renderOutcomeFigure(query, totals, outcome, note);
  const decidedCount = totals.merged + totals.abandoned;
  return h(
    "ul.panel.figures",
    { "aria-label": "Totals" },
    renderOutcome("merged", totals.merged === 1 ? "pull request" : "pull requests"),
    renderOutcome("completed", "with nothing to merge"),
    renderOutcome("abandoned", "ended unfinished"),
    renderOutcome("waiting", `on people${totals.working ? ` · ${formatNumber(totals.working)} working` : ""}`),
    renderFigure("Merge rate", formatPercent(totals.merge_rate), decidedCount ? `${formatNumber(totals.merged)} of ${formatNumber(decidedCount)}` : "none merged or abandoned"),
    renderFigure("Cost per merge", formatCostPerMerge(totals), totals.merged ? "failed work included" : "nothing merged", { sort: "cost" }),
    renderFigure("Spend", formatSpend(totals), describeUnpricedRuns(totals) || `in ${formatCount(totals.run_count, "run")}`, { sort: "cost" }),
    renderFigure("Time to pull request", formatSeconds(totals.mean_seconds_to_pull), "on average", { sort: "time-to-pull" }),
    renderFigure("Waiting on people", formatSeconds(totals.mean_waiting_seconds), "on average", { sort: "waiting" }),
    renderFigure("Review rounds", formatMean(totals.mean_review_rounds), "on average", { sort: "review-rounds" }),
  );
}

function renderEmptyPeriod(query) {
  const isAllTime = query.since === "all" && !query.until;
  const advice = isAllTime
    ? ["They appear once an agent has worked on an item. ", h("a", { href: buildUrl("new") }, "Add an item")]
    : ["No run or ending is recorded. ", h("a", { href: buildUrl("results", { since: "all" }) }, "Show all results")];
  return h("div.panel.no-report", h("h2", isAllTime ? "No results yet" : "No results in this period"), h("p.muted", advice));
}

/** Moves to the items after a link with `focus=items`. The parameter is removed, so that this happens once. */
function focusItems(node, query) {
  const url = location.hash;
  // The router sets a new page's scroll position after this render.
  requestAnimationFrame(() => {
    if (location.hash !== url) return;
    history.replaceState(history.state, "", buildUrl("results", { ...query, focus: "" }));
    node.scrollIntoView();
    node.focus({ preventScroll: true });
  });
}

function renderReport(query, report, isCurrent) {
  const { totals } = report;
  const counts = [report.item_count, totals.run_count, totals.usd, ...Object.keys(OUTCOMES).map((outcome) => totals[outcome])];
  if (!counts.some(Boolean)) return renderEmptyPeriod(query);
  const render = (node) => void (isCurrent && query.focus === "items" && focusItems(node, query));
  return [
    renderHeadlineFigures(query, totals),
    renderTrends(report),
    h("p.line.trend-note", h("span.meta", "Point at a chart for its values."), renderDownloadButton(query, "trend")),
    h("div.result-items", { tabindex: -1, render }, renderItemsPanel(query, report)),
    renderBreakdowns(query, report),
  ];
}

function renderSubtitle(report, loadedAt) {
  const onclick = () => {
    clearReportCache();
    reload();
  };
  const time = new Date(loadedAt).toLocaleTimeString("en", { timeStyle: "short", hourCycle: "h23" });
  return h("p.facts", h("span", describePeriod(report)), h("span", `Updated ${time} · `, h("button.link", { type: "button", onclick }, "Refresh")));
}

function renderIncompleteNotice(before) {
  const time = new Date(before * 1000).toLocaleString("en", { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });
  return h("p.banner.ask", { role: "note" }, `Incomplete: this state directory may lack results before ${time}.`);
}

export const resultsPage = {
  title: () => "Results",
  load: loadReport,
  render({ requestKey, report, loadedAt, errorMessage }, query) {
    const isCurrent = requestKey === getRequestKey(query);
    const content = report
      ? renderReport(query, report, isCurrent)
      : h("div.panel.no-report", { role: "alert" }, h("h2", "This report cannot be shown"), h("p.muted", renderMessage(errorMessage), " ", h("a", { href: buildUrl("results") }, "Show the last 24 hours")));
    return h(
      "div.column.results",
      h("div.heading", h("div.title", h("h1", "Results"), report && renderSubtitle(report, loadedAt)), renderPeriodPicker(query, report)),
      report?.incomplete_before ? renderIncompleteNotice(report.incomplete_before) : null,
      h("div.column", { "aria-busy": !isCurrent && "true" }, content),
    );
  },
};
