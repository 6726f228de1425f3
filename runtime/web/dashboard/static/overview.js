// The overview page: what needs a person, then the state of the fleet.

import { h } from "./dom.js";
import { capitalize, formatCost, formatNumber, formatCount, MEASURES, STATES } from "./format.js";
import { renderItemTable } from "./items.js";
import { preloadMarkdown } from "./markdown.js";
import { renderAttentionPanel } from "./needs.js";
import { renderActionButton, buildUrl, renderAge, renderBadge, renderDot, renderEmpty, renderItemLink, renderExternalLink, renderPanel, renderMessage, renderTable } from "./parts.js";
import { loadReport } from "./results-query.js";
import { renderResultsSummary } from "./results.js";
import { fetchQuery } from "./session.js";
import { renderSpendPanel } from "./spend.js";
import { renderRunTable } from "./transcript.js";

const countRuns = (agent) => agent.running.length + agent.other_runs.length;

function renderOtherRun({ id, kind, name, at }) {
  const text = kind === "reply" ? ["Replying on ", h("span.id", name)] : "Scheduled run";
  return h("div.line", { key: id }, h("a.item", { href: buildUrl("run", { id }) }, text), h("span.meta", renderAge(at)));
}

function renderAgentSpend({ spend, budget }, fleetBudget) {
  const name = budget && Object.keys(MEASURES).find((measure) => budget[measure] < fleetBudget[measure]);
  if (!name) return formatCost(spend) || formatCount(spend.runs ?? 0, "run");
  const { show } = MEASURES[name];
  const unit = name === "tokens" || name === "runs" ? ` ${name}` : "";
  return [show(spend[name]), h("span.muted", { title: "This agent's own daily budget" }, ` / ${show(budget[name])}${unit}`)];
}

function buildAgentRow(agent, fleetBudget) {
  const tone = countRuns(agent) ? "work" : agent.obstacle ? "ask" : "idle";
  const idle = capitalize(agent.obstacle) || (agent.schedule ? `Runs on the schedule ${agent.schedule}` : "Idle");
  const running = agent.running.map((item) => h("div.line", { key: item.key }, renderItemLink(item), h("span.meta", renderAge(item.since))));
  const title = `/${agent.handle} · executor ${agent.executor} · tracker ${agent.tracker} · cycle ${agent.cycle}`;
  return [
    agent.prefix,
    h("span", { title }, renderDot(tone), h("strong", agent.prefix), h("span.muted.wide", ` ${agent.role}`)),
    countRuns(agent) ? [running, agent.other_runs.map(renderOtherRun)] : h("span.muted", renderMessage(idle)),
    `${countRuns(agent)} / ${agent.concurrency}`,
    formatNumber(agent.claimed),
    renderAgentSpend(agent, fleetBudget),
  ];
}

function renderAgentsPanel({ agents, budget }) {
  const columns = [["Agent"], ["Now", "grow"], ["Running", "right wide"], ["Claimed", "right wide"], ["Today", "right"]];
  const working = agents.filter(countRuns).length;
  return renderPanel("Agents", h("span.meta", `${working} of ${agents.length} working`), renderTable(columns, agents.map((agent) => buildAgentRow(agent, budget))));
}

function renderItemsPanel({ states }, latest) {
  const present = Object.keys(STATES).filter((name) => states[name]);
  const activeStates = present.filter((name) => name !== "open" && name !== "closed");
  const renderSegment = (name) => h("span", { key: name, size: states[name], class: STATES[name][1], title: STATES[name][0] });
  const renderLegendEntry = (name) => {
    const [text, tone] = STATES[name];
    const href = buildUrl("items", { state: name });
    return h("a", { key: name, href }, renderDot(tone), `${text} `, h("strong", formatNumber(states[name])));
  };
  const bar = activeStates.length > 0 && h("div.stack", { "aria-hidden": "true" }, activeStates.map(renderSegment));
  return renderPanel(
    "Items",
    h("a.small", { href: buildUrl("items") }, "All items"),
    present.length ? h("div.padded", bar, h("div.legend", present.map(renderLegendEntry))) : renderEmpty("There are no items yet."),
    latest.length > 0 && renderItemTable(latest),
  );
}

function renderTrackersPanel({ trackers }) {
  const renderRow = ({ name, kind, url, polled_at, waiting_writes }) => {
    const outbox = waiting_writes > 0 && `${formatCount(waiting_writes, "write")} waiting · `;
    const read = polled_at ? ["read ", renderAge(polled_at, " ago")] : "not read yet";
    const title = h("span", h("strong", renderExternalLink(url, name) || name), h("span.muted", ` ${kind}`));
    return h("li.line", { key: name }, title, h("span.meta", outbox, read));
  };
  return renderPanel("Trackers", null, h("ul.list", trackers.map(renderRow)));
}

function renderAnnouncementsPanel({ announcements }) {
  const renderRow = (announcement) =>
    h(
      "li",
      { key: announcement.key },
      h("a.item", { href: buildUrl("item", { key: announcement.key }) }, announcement.message.replaceAll("`", "")),
      h(
        "div.line",
        h("span.meta", renderBadge(announcement.priority, { Critical: "bad", High: "ask" }[announcement.priority] ?? "idle"), ` ${announcement.prefix} · `, renderAge(announcement.at)),
        renderActionButton("Close", "close-announcement", { item: announcement.key }, { selector: "button.link", confirmation: `Close ${announcement.name}?` }),
      ),
    );
  return announcements.length > 0 && renderPanel("Announcements", null, h("ul.list", announcements.map(renderRow)));
}

function renderTreePanel({ actors }) {
  const root = { children: [] };
  const parents = [root];
  for (const actor of actors) parents[actor.depth].children.push((parents[actor.depth + 1] = { ...actor, children: [] }));
  const renderActor = ({ name, alive, restarts, mailbox, children }) => {
    const facts = [!alive && "down", restarts && formatCount(restarts, "restart"), mailbox && `${formatNumber(mailbox)} queued`];
    const label = h("span", renderDot(!alive ? "bad" : restarts ? "ask" : "good"), name);
    const line = h("div.line", label, h("span.meta", facts.filter(Boolean).join(" · ")));
    return h("li", { key: name }, line, children.length > 0 && h("ul", children.map(renderActor)));
  };
  const restarts = actors.reduce((sum, actor) => sum + actor.restarts, 0);
  const summary = h("span.meta", `${formatCount(actors.length, "actor")} · ${formatCount(restarts, "restart")}`);
  const downCount = actors.filter(({ alive }) => !alive).length;
  const health = h("summary", renderDot(downCount ? "bad" : "good"), downCount ? `${formatCount(downCount, "actor")} down` : "Every actor is running");
  const tree = h("ul.tree", { tabindex: 0, "aria-label": "Actors" }, root.children.map(renderActor));
  return renderPanel("Supervision", summary, h("details.actors", health, tree));
}

export const overviewPage = {
  title: () => "Overview",
  async load(query, overview) {
    const texts = overview.needs.questions.map(({ text }) => text);
    const requests = [fetchQuery("items", { limit: 6 }), fetchQuery("runs", { limit: 5 }), loadReport({}), preloadMarkdown(texts)];
    const [{ items }, runs, { report }] = await Promise.all(requests);
    return { items, runs, report };
  },
  render: ({ items, runs, report }, query, overview) =>
    h(
      "div.columns",
      h("h1.visually-hidden", "Overview"),
      h(
        "div.column",
        renderAttentionPanel(overview),
        renderAgentsPanel(overview),
        renderItemsPanel(overview, items),
        runs.length > 0 && renderPanel("Latest runs", null, renderRunTable(runs)),
      ),
      h(
        "div.column",
        report && renderResultsSummary(report),
        renderSpendPanel(overview),
        renderAnnouncementsPanel(overview),
        renderTrackersPanel(overview),
        renderTreePanel(overview),
      ),
    ),
};
