// The items by state, a page at a time.

import { h } from "./dom.js";
import { formatNumber, STATES } from "./format.js";
import { replaceUrl } from "./navigation.js";
import { buildUrl, renderAge, renderDot, renderEmpty, renderItemBadge, renderItemLink, renderTable } from "./parts.js";
import { unpinRows } from "./pointer.js";
import { fetchQuery } from "./session.js";
import { redraw, reload } from "./state.js";

const PAGE_SIZE = 50;
let searchTimer;

export const renderChips = (labels) => labels.map((label) => h("span.chip", label));

export function renderItemTable(items) {
  const columns = [["Item", "grow"], ["State"], ["Agent", "wide muted"], ["Since", "right wide muted"]];
  const renderRow = (item) => {
    const labels = h("span.labels.wide", renderChips(item.labels.filter((label) => !label.startsWith("agent/")).slice(0, 3)));
    return [item.key, h("div.line", renderItemLink(item), labels), renderItemBadge(item), item.agent, renderAge(item.since)];
  };
  return renderTable(columns, items.map(renderRow));
}

function renderFilters(query, { states, trackers }) {
  const renderLink = (change, current, ...text) =>
    h("a.line", { key: Object.values(change)[0], href: buildUrl("items", { ...query, offset: 0, ...change }), "aria-current": current && "true" }, text);
  const open = Object.values(states).reduce((sum, value) => sum + value) - states.closed;
  const isSearch = Boolean(query.search?.trim());
  const byState = Object.entries(STATES)
    .filter(([name]) => states[name] || name === query.state)
    .map(([name, [text, tone]]) =>
      renderLink({ state: name }, name === query.state, h("span", renderDot(tone), text), h("span.meta", formatNumber(states[name]))),
    );
  const byTracker = ["", ...trackers.map(({ name }) => name)].map((tracker) =>
    renderLink({ tracker }, tracker === (query.tracker ?? ""), tracker || "All trackers"),
  );
  return h(
    "nav.filters",
    { "aria-label": "Filters" },
    renderLink({ state: "" }, !query.state, h("span", isSearch ? "Open and closed" : "All open"), h("span.meta", formatNumber(open + (isSearch ? states.closed : 0)))),
    byState,
    trackers.length > 1 && [h("hr"), byTracker],
  );
}

function renderSearch(query) {
  const oninput = ({ target }) => {
    replaceUrl(buildUrl("items", { ...query, offset: 0, search: target.value }));
    unpinRows();
    redraw();
    clearTimeout(searchTimer);
    searchTimer = setTimeout(reload, 200);
  };
  const label = "Search titles and ids";
  const value = query.search ?? "";
  return h("input", { id: "search", type: "search", maxlength: 300, placeholder: label, "aria-label": label, value, oninput });
}

function renderPager(query, { items, next }) {
  const offset = Number(query.offset ?? 0);
  const renderLink = (text, to) => h("a.button", { href: buildUrl("items", { ...query, offset: to }) }, text);
  const range = h("span.meta", items.length > 0 && `${formatNumber(offset + 1)} to ${formatNumber(offset + items.length)}`);
  const links = h("span.controls", offset > 0 && renderLink("Newer", Math.max(offset - PAGE_SIZE, 0)), next && renderLink("Older", next));
  return (offset > 0 || next) && h("footer.line", range, links);
}

function renderNoMatch({ search, state, tracker }) {
  const link = search?.trim() && (state || tracker) && h("a", { href: buildUrl("items", { search }) }, "Search all items");
  return renderEmpty("No item matches. ", link);
}

export const itemsPage = {
  title: () => "Items",
  load: (query) => fetchQuery("items", { ...query, limit: PAGE_SIZE }),
  render: (page, query, overview) =>
    h(
      "div.browse",
      h("h1.visually-hidden", "Items"),
      renderFilters(query, overview),
      h(
        "section.panel",
        { "aria-label": "Items" },
        h("header", renderSearch(query)),
        page.items.length ? renderItemTable(page.items) : renderNoMatch(query),
        renderPager(query, page),
      ),
    ),
};
