// The Results page's tables: the items, and the breakdown by agent, model and repository.

import { h } from "./dom.js";
import { capitalize, formatNumber } from "./format.js";
import { buildUrl, renderAge, renderBadge, renderEmpty, renderExternalLink, renderPanel, renderTable } from "./parts.js";
import { describeUnpricedRuns, formatCostPerMerge, formatMean, formatPercent, formatSeconds, formatSpend, NO_VALUE, OUTCOMES } from "./results-figures.js";
import { buildResultsUrl, PAGE_SIZE, renderDownloadButton } from "./results-query.js";
import { state } from "./state.js";

const SORT_ORDERS = { recent: "Latest", cost: "Costliest", "time-to-pull": "Slowest to pull request", waiting: "Longest waiting", "review-rounds": "Most review rounds" };
const SORT_LABELS = { "time-to-pull": "To pull request: ", waiting: "Waited: ", "review-rounds": "Review rounds: " };
const BREAKDOWNS = { agents: "Agent", models: "Model", repositories: "Repository" };

const renderSpend = (figures) => h("span", { class: figures.usd === null && "muted", title: describeUnpricedRuns(figures) }, formatSpend(figures));

/** The item's page if the fleet still has the item, or else its page on the tracker. */
function renderItemName(row) {
  const name = [h("span.id", row.item), " ", h("bdi", row.title)];
  const { at, keep_seconds } = state.overview;
  if (row.key && (row.ended_at ?? at) > at - keep_seconds) return h("a.item", { href: buildUrl("item", { key: row.key }), title: row.title }, name);
  return renderExternalLink(row.url, name, "a.item") || h("span.item", name);
}

function buildItemRow(row, sort) {
  const cells = {
    "time-to-pull": formatSeconds(row.seconds_to_pull),
    waiting: row.waiting_seconds ? formatSeconds(row.waiting_seconds) : NO_VALUE,
    "review-rounds": row.review_rounds || row.pull_url ? formatNumber(row.review_rounds) : NO_VALUE,
    recent: row.ended_at === null ? NO_VALUE : renderAge(row.ended_at, " ago"),
  };
  const badge = row.kind === "work" ? renderBadge(...OUTCOMES[row.outcome]) : renderBadge(capitalize(row.kind), "idle");
  const pullLink = renderExternalLink(row.pull_url, "Pull request ↗", "a.pull");
  // A narrow screen has no room for these columns, so they are repeated under the title.
  const sortValue = cells[sort] !== NO_VALUE && cells[sort];
  const summary = h("div.facts.compact", badge, h("span", row.agent), sortValue && h("span", SORT_LABELS[sort], sortValue), pullLink);
  const periodSpend = row.usd !== null && row.period_usd !== null && row.usd - row.period_usd >= 0.005 && formatSpend({ usd: row.period_usd });
  return [
    `${row.key} ${row.item} ${row.started_at}`,
    [h("div.line", renderItemName(row), h("span.spacious", pullLink)), summary],
    badge,
    h("span", { title: [row.model, row.repository].filter(Boolean).join(" · ") }, row.agent),
    ...Object.values(cells),
    [renderSpend(row), periodSpend && h("div.meta", `${periodSpend} in period`)],
  ];
}

function renderItemControls(query, sort) {
  const renderFilter = ([outcome, [text]]) =>
    h("a", { href: buildResultsUrl(query, { outcome }), "aria-current": outcome === (query.outcome ?? "") && "true" }, text);
  const onchange = ({ target }) => void (location.hash = buildResultsUrl(query, { sort: target.value }));
  const options = Object.entries(SORT_ORDERS).map(([value, text]) => h("option", { value }, text));
  return h(
    "div.toolbar",
    h("nav.choices", { "aria-label": "Outcome" }, Object.entries({ "": ["All"], ...OUTCOMES }).map(renderFilter)),
    h("label.check", h("span.muted", "Sort"), h("select", { value: sort, onchange }, options)),
  );
}

function renderPager(query, { items, item_count }) {
  const offset = Number(query.offset ?? 0);
  const end = offset + items.length;
  const renderLink = (text, to) => h("a.button", { key: text, href: buildResultsUrl(query, { offset: to, focus: "items" }) }, text);
  const links = [offset > 0 && renderLink("Previous", Math.max(Math.min(offset, item_count) - PAGE_SIZE, 0)), end < item_count && renderLink("Next", end)];
  const range = items.length > 0 && `${formatNumber(offset + 1)} to ${formatNumber(end)} of ${formatNumber(item_count)}`;
  return links.some(Boolean) && h("footer.line", h("span.meta", range), h("span.controls", links));
}

export function renderItemsPanel(query, report) {
  const sort = query.sort || "recent";
  const buildColumn = (text, order, classes = "right spacious") => {
    const props = { href: buildResultsUrl(query, { sort: order }), "aria-current": order === sort && "true", "aria-label": `${text}: sort by this` };
    return [h("a.sort", props, text), classes];
  };
  const columns = [
    ["Item", "grow"],
    ["Outcome", "spacious"],
    ["Agent", "spacious muted"],
    buildColumn("To pull request", "time-to-pull"),
    buildColumn("Waited", "waiting"),
    buildColumn("Review rounds", "review-rounds"),
    buildColumn("Ended", "recent", "right spacious muted"),
    buildColumn("Cost", "cost", "right"),
  ];
  const emptyText = report.item_count ? "This page is past the last item." : `No item${query.outcome ? " has this outcome" : ""} in this period.`;
  return renderPanel(
    "Items",
    renderDownloadButton(query, "items"),
    renderItemControls(query, sort),
    report.items.length ? renderTable(columns, report.items.map((row) => buildItemRow(row, sort))) : renderEmpty(emptyText),
    renderPager(query, report),
  );
}

function renderBreakdown(query, table, groups) {
  const maxSpend = Math.max(...groups.map(({ usd }) => usd));
  const buildRow = (group) => [
    group.name,
    group.name ? h("bdi", group.name) : h("span.muted", table === "models" ? "Unknown" : "None"),
    formatNumber(group.merged),
    formatCostPerMerge(group),
    renderSpend(group),
    h("div.track", { "aria-hidden": "true" }, group.usd > 0 && h("span.work", { size: group.usd / maxSpend })),
    formatPercent(group.merge_rate),
    ...[group.completed, group.abandoned, group.waiting].map(formatNumber),
    formatSeconds(group.mean_seconds_to_pull),
    formatSeconds(group.mean_waiting_seconds),
    formatMean(group.mean_review_rounds),
  ];
  const buildColumn = (text) => [text, "right"];
  const columns = [
    [BREAKDOWNS[table], "name"],
    ...["Merged", "Per merge", "Spend"].map(buildColumn),
    [h("span.visually-hidden", "Share of spend"), "share"],
    ...["Merge rate", "Completed", "Abandoned", "Waiting", "To pull request", "Waited", "Review rounds"].map(buildColumn),
  ];
  const title = `By ${BREAKDOWNS[table].toLowerCase()}`;
  const content = h("div.breakdown", { tabindex: 0, role: "group", "aria-label": `${title}: table` }, renderTable(columns, groups.map(buildRow)));
  return renderPanel(title, renderDownloadButton(query, table), content);
}

/** A breakdown in which no group has a name would only repeat the totals. */
export const renderBreakdowns = (query, report) =>
  Object.keys(BREAKDOWNS).map((table) => report[table].some(({ name }) => name) && renderBreakdown(query, table, report[table]));
