// The item page: its state and the reason for it, its timeline, its runs and its actions.

import { renderBlockersPanel } from "./blockers.js";
import { getDraftName, renderComposer, renderOptions } from "./composer.js";
import { h } from "./dom.js";
import { capitalize, formatCost, formatCount, RESOLUTIONS } from "./format.js";
import { renderChips } from "./items.js";
import { renderMarkdown, preloadMarkdown } from "./markdown.js";
import { describeRequest } from "./need-details.js";
import { renderActionButton, buildUrl, renderAge, renderBadge, getBusyProps, renderDot, renderField, renderForm, renderMeters, renderExternalLink, renderPanel, renderMessage, renderQueuedNote, renderItemBadge, renderItemTitle, stripCodeBlock } from "./parts.js";
import { renderReviewPanel } from "./review.js";
import { fetchQuery } from "./session.js";
import { runAction, drafts } from "./state.js";
import { formatOutcome, renderOutcome, formatRunTime, renderRunTable, renderTranscriptPanel } from "./transcript.js";

const MOVE_TARGETS = { backlog: "Backlog", unstarted: "Todo", started: "In Progress", completed: "Done", canceled: "Cancelled" };
const OWN_COMMENT_RULING = ": ignore (rule 1, ";

/** `{ key, isUnderQuestion }`: where the form for answers and comments is on the page of the item `key`. */
let composer = {};

/** The form stands under an open question, and otherwise under the timeline. It does not move while it is in use. */
function positionComposer({ item, question }) {
  const isInUse = drafts.get(getDraftName(item)) || document.activeElement.matches(".reply textarea");
  if (composer.key !== item.key || !isInUse) composer = { key: item.key, isUnderQuestion: Boolean(question) && !question.answer };
}

function renderCancelButton(item) {
  const confirmation = `Take ${item.name} away from the agents? A run in progress is stopped.`;
  return renderActionButton("Cancel work", "cancel", { item: item.key, version: item.version }, { confirmation });
}

function renderActions({ item, editable, needs }) {
  const payload = { item: item.key, version: item.version };
  const hasState = (...states) => states.includes(item.state);
  // Protected changes that are shown in full have their own button, below their diff.
  const isReleasable = hasState("held") && item.queued_action !== "release" && !needs.protected?.is_complete;
  return h(
    "div.controls",
    hasState("open") && !item.queued_action && renderActionButton("Offer to agents", "offer", payload, { selector: "button.primary" }),
    isReleasable && renderActionButton("Release", "release", { item: item.key, hold: item.hold_version }, { selector: "button.primary" }),
    hasState("retrying") && renderActionButton("Retry now", "retry", payload),
    renderExternalLink(item.pull_url, "Pull request ↗", "a.button"),
    editable && h("a.button", { href: buildUrl("edit", { key: item.key }) }, "Edit"),
    renderExternalLink(item.url, "Open in tracker ↗", "a.button"),
    !hasState("open", "closed") && renderCancelButton(item),
  );
}

function renderStatusPanel({ item, editable }) {
  const draft = `hold ${item.key}`;
  const holdItem = () => runAction("hold", { item: item.key, reason: drafts.get(draft) ?? "" }, () => drafts.drop(draft));
  const holdForm = renderForm(
    "form.composer",
    holdItem,
    renderField("input", draft, { placeholder: "Reason for a hold (optional)", "aria-label": "Reason for the hold" }),
    h("button", getBusyProps("hold", { item: item.key }), "Hold"),
  );
  const renderMove = ([to, name]) => {
    const endsWork = ["completed", "canceled"].includes(to) && (item.agent || item.state === "elsewhere");
    const confirmation = `Set ${item.name} to ${name}? ${item.agent || "An agent"} has claimed it, and a run in progress is stopped.`;
    const isConfirmed = () => !endsWork || confirm(confirmation);
    const onclick = () => void (name !== item.tracker_state && isConfirmed() && runAction("move", { item: item.key, version: item.version, to }));
    return h("button", { onclick, "aria-pressed": `${name === item.tracker_state}` }, name);
  };
  const moves = editable && h("div.segments.full", { role: "group", "aria-label": "Move to" }, Object.entries(MOVE_TARGETS).map(renderMove));
  const holdable = item.state !== "held" && item.state !== "closed";
  return (moves || holdable) && renderPanel("Status", h("span.meta", item.tracker_state), h("div.padded.spaced", moves, holdable && holdForm));
}

function renderExplanationPanel({ item, why, question, needs }) {
  const reason = ({ agent, why }) => h("li", { key: agent }, h("strong", agent), h("span.muted", renderMessage(` ${why}`)));
  const others = item.agent ? [] : why.agents.filter((entry) => !why.summary.includes(entry.why.replace("leaves it: ", "")));
  const questionView = question && [describeRequest(needs).content ?? renderMarkdown(question.text), renderOptions(question)];
  const explanation = needs.protected ? stripCodeBlock(why.summary) : why.summary;
  const summary = questionView && item.state === "parked" ? `${item.agent} waits for a person to answer:` : explanation;
  const reasons = others.length > 0 && h("ul.reasons", others.map(reason));
  const form = composer.isUnderQuestion && renderComposer(item, question, 1);
  return renderPanel("Why", null, h("div.padded.spaced", h("p", renderMessage(summary)), renderQueuedNote(item), questionView, form, reasons));
}

function renderRefusedHostsPanel({ refused_hosts }) {
  const renderRow = ({ address, reason, agent, at }) =>
    h("li.line", { key: address }, h("span", h("code", address), h("span.muted", ` · ${reason}`)), h("span.meta", `${agent} · `, renderAge(at, " ago")));
  return refused_hosts.length > 0 && renderPanel("Refused hosts", null, h("ul.reasons.padded", refused_hosts.map(renderRow)));
}

function renderComment({ id, author, source, handle, text, at, rulings }) {
  const head = h("div.line", h("span", h("strong", handle ? `/${handle}` : author), " ", source !== "person" && renderBadge(source, "idle")), h("span.meta", renderAge(at, " ago")));
  const routingLines = rulings.filter((ruling) => !ruling.includes(OWN_COMMENT_RULING)).map((ruling) => h("p.meta", `↳ ${ruling}`));
  return h("li.comment", { key: id }, renderDot(source === "agent" ? "work" : "review"), h("div", head, text && renderMarkdown(text), routingLines));
}

function renderEvent({ at, agent, what, why, run }, key, item) {
  const name = run ? h("a", { href: buildUrl("item", { key: item.key, run }) }, capitalize(formatOutcome(what))) : capitalize(what);
  const text = h("span", name, why && h("span.muted", renderMessage(` · ${stripCodeBlock(why)}`)));
  return h("li", { key }, renderDot("idle"), h("div.line", text, h("span.meta", agent && `${agent} · `, renderAge(at, " ago"))));
}

function renderTimelinePanel({ item, timeline, comments, earlier_comments, question }) {
  // How a comment was handled is shown under the comment, and refused hosts have their own panel.
  const events = timeline.filter(({ what }) => !what.startsWith("comment ") && what !== "host refused");
  const entries = [
    ...events.map((entry, index) => [entry.at, renderEvent(entry, `moment ${index}`, item)]),
    ...comments.map((entry) => [entry.at, renderComment(entry)]),
  ].sort(([a], [b]) => a - b);
  const tone = RESOLUTIONS[item.resolution]?.[1] ?? "idle";
  const outcome = item.state === "closed" && h("li", { key: "outcome" }, renderDot(tone), h("div", "Outcome ", renderItemBadge(item)));
  return renderPanel(
    "Timeline",
    earlier_comments > 0 && h("span.meta", `${formatCount(earlier_comments, "earlier comment")} not shown`),
    (entries.length > 0 || outcome) && h("ol.timeline", entries.map(([, entry]) => entry), outcome),
    !composer.isUnderQuestion && h("div.padded", renderComposer(item, question, 2)),
  );
}

function renderRunsPanel({ item, runs, spend, budget }, selectedRun) {
  const renderRow = (run, index) => {
    const props = { key: run.id, href: buildUrl("item", { key: item.key, run: run.id }), "aria-current": run === selectedRun && "true" };
    const facts = [run.model, formatRunTime(run), formatCost(run.spend)].filter(Boolean).join(" · ");
    return h("a.line", props, h("span", h("span.id", runs.length - index), " ", renderOutcome(run)), h("span.meta", facts));
  };
  return renderPanel("Runs", h("span.meta", formatCost(spend)), budget && h("div.padded", renderMeters(spend, budget)), h("div.runs", runs.map(renderRow)));
}

/** The item's labels, description and state are out of date, so none of them is shown. */
function renderUnreadableItem(detail) {
  const { item, why, runs } = detail;
  const cancel = item.agent && renderCancelButton(item);
  const facts = h("p.facts", renderItemBadge(item), h("span", "Last read as “", h("bdi", item.title), "”"));
  return h(
    "div.column",
    h("div.heading", h("div.title", h("h1", item.name), facts), h("div.controls", cancel)),
    renderPanel("Why", null, h("div.padded.spaced", h("p.error", renderMessage(why.summary)), renderQueuedNote(item))),
    runs.length > 0 && renderPanel("Runs", null, renderRunTable(runs)),
  );
}

export const itemPage = {
  title: ({ item }) => `${item.name} ${item.title}`,
  async load({ key }) {
    const detail = await fetchQuery("item", { item: key ?? "" });
    await preloadMarkdown([detail.body, detail.question?.text, ...detail.comments.map(({ text }) => text)]);
    return detail;
  },
  render(detail, query) {
    if (detail.item.read_error) return renderUnreadableItem(detail);
    positionComposer(detail);
    const { item, body, author, runs } = detail;
    const run = runs.find(({ id }) => id === query.run) ?? runs[0];
    const people = [item.agent && `Claimed by ${item.agent}`, author && `Opened by ${author}`];
    const facts = h("p.facts", renderItemBadge(item), people.map((text) => text && h("span", text)), renderChips(item.labels));
    const heading = h("div.title", h("h1", h("span.id", item.name), " ", renderItemTitle(item)), facts);
    return h(
      "div.column",
      h("div.heading", heading, renderActions(detail)),
      renderReviewPanel(detail),
      h(
        "div.columns.detail",
        h(
          "div.column",
          renderExplanationPanel(detail),
          renderBlockersPanel(detail),
          renderRefusedHostsPanel(detail),
          body.trim() && renderPanel("Description", null, h("div.padded", renderMarkdown(body))),
          renderTimelinePanel(detail),
        ),
        h(
          "div.column",
          renderStatusPanel(detail),
          run && renderTranscriptPanel(run.id, h("a.small", { href: buildUrl("run", { id: run.id }) }, "Full page")),
          run && renderRunsPanel(detail, run),
        ),
      ),
    );
  },
};
