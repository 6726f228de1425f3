// The "Needs you" panel: questions, holds, reviews, blockers, failed writes and problems.

import { discardDraft, getDraftName, renderComposer, renderOptions } from "./composer.js";
import { h } from "./dom.js";
import { capitalize, formatNumber } from "./format.js";
import { renderMarkdown } from "./markdown.js";
import { describeRequest, findIgnoredAccount, getDetails, renderIgnoredAccount, renderReviewLinks, renderReviewState } from "./need-details.js";
import { renderActionButton, buildUrl, renderAge, renderBadge, renderDot, renderEmpty, renderItemLink, renderPanel, renderMessage, renderQueuedNote } from "./parts.js";
import { unpinRows } from "./pointer.js";
import { renderProtectedChanges } from "./review.js";
import { drafts, redraw, state } from "./state.js";

const COLLAPSED_ROW_COUNT = 5;
const WAITING = ["Waiting", "wait"];
const expandedGroups = new Set();
let previousQuestions = [];

export function countPending({ needs, states }) {
  const items = Math.max(needs.questions.length, states.parked) + states.held + states.review;
  return items + needs.blockers.length + needs.failed_writes.length + needs.problems.length;
}

function renderEntry(key, [kind, tone], heading, meta, controls, ...body) {
  return h(
    "li.need",
    { key },
    renderBadge(kind, tone),
    h("div.content", h("div.line", h("h3", heading), h("span.meta", meta)), body),
    controls && h("div.controls", controls),
  );
}

const renderByline = (item) => [item.agent && `${item.agent} · `, renderAge(item.since)];
const renderNote = (text) => text && h("p.muted", renderMessage(capitalize(text)));

function renderQuestion(question) {
  const { item, text, answer, isSettled } = question;
  const discard = h("button.link", { onclick: () => discardDraft(item) }, "discard it");
  const settledNote = h("p.muted", "This no longer waits for an answer. Send your text as a comment, or ", discard, ".");
  const request = isSettled ? {} : describeRequest(getDetails(item));
  const kind = isSettled ? ["Settled", "idle"] : answer ? WAITING : (request.kind ?? ["Question", "ask"]);
  const composer = (!answer || drafts.get(getDraftName(item))) && renderComposer(item, isSettled ? null : question, 1);
  const body = [request.content ?? renderMarkdown(text), isSettled ? settledNote : renderOptions(question), renderQueuedNote(item), composer];
  return renderEntry(item.key, kind, renderItemLink(item), renderByline(item), null, body);
}

/** Keeps a question that someone else has answered while it has an unsent draft. */
function keepDraftedQuestions(questions) {
  const all = [...questions];
  previousQuestions.forEach((entry, index) => {
    const isAnswered = !questions.some(({ item }) => item.key === entry.item.key);
    const item = { ...entry.item, question_version: "", queued_action: "" };
    if (isAnswered && drafts.get(getDraftName(item))) all.splice(index, 0, { ...entry, item, isSettled: true });
  });
  return (previousQuestions = all);
}

function renderHold(item) {
  const isWaiting = item.queued_action === "release";
  const changes = !isWaiting && getDetails(item).protected;
  if (changes) return renderEntry(item.key, ["Protected", "bad"], renderItemLink(item), renderByline(item), null, renderProtectedChanges(item, changes));
  const release = isWaiting ? h("span.muted", "Release queued") : renderActionButton("Release", "release", { item: item.key, hold: item.hold_version });
  const body = [renderNote(item.reason), !isWaiting && renderQueuedNote(item)];
  return renderEntry(item.key, isWaiting ? WAITING : ["Hold", "bad"], renderItemLink(item), renderByline(item), release, body);
}

function renderReview(item) {
  return renderEntry(item.key, ["Review", "review"], renderItemLink(item), renderByline(item), renderReviewLinks(item), renderReviewState(item));
}

function renderBlocker(entry) {
  const confirmation = `Close ${entry.name}? The agents that it stops will go on, and its fix item is cancelled unless it has published.`;
  const close = renderActionButton("Close", "close-announcement", { item: entry.key }, { confirmation });
  const scopeNote = renderNote(`All work${entry.repo && ` on ${entry.repo}`} but its fix waits while this is open.`);
  const meta = renderByline({ agent: entry.prefix, since: entry.at });
  return renderEntry(entry.key, ["Blocker", "bad"], renderItemLink({ ...entry, title: entry.message }), meta, close, scopeNote);
}

function renderFailedWrite({ write, what, tracker, reason, at, is_retryable }) {
  const confirmation = "Give this write up? It will never reach the tracker.";
  const writes = state.overview.needs.failed_writes.filter((row) => row.is_retryable).map((row) => row.write);
  const controls = [is_retryable && renderActionButton("Retry all", "retry", { writes }), renderActionButton("Dismiss", "dismiss", { write }, { confirmation })];
  return renderEntry(write, ["Not sent", "bad"], capitalize(what), renderByline({ agent: tracker, since: at }), controls, renderNote(reason));
}

function renderProblem({ subject, message }) {
  const ignored = findIgnoredAccount(subject);
  if (ignored) return renderEntry(subject, ["Ignored", "ask"], h("bdi", ignored.account), renderAge(ignored.at), null, renderIgnoredAccount(ignored));
  const retry = subject.startsWith("executor ") && renderActionButton("Try now", "retry", { writes: [] });
  const tracker = state.overview.trackers.find(({ name }) => subject.startsWith(`${name}: `));
  return renderEntry(subject + message, ["Problem", "bad"], tracker ? `Tracker ${subject}` : capitalize(subject), null, retry, renderNote(message));
}

/** Collapses a long list, so that one group cannot push the others off the screen. */
function renderGroup(name, rows, renderRow, itemState) {
  const visible = rows.filter((row, index) => index < COLLAPSED_ROW_COUNT || expandedGroups.has(name) || (row.item && drafts.get(getDraftName(row.item))));
  const total = state.overview.states[itemState] ?? 0;
  const expandGroup = () => {
    expandedGroups.add(name);
    unpinRows();
    redraw();
  };
  const more =
    visible.length < rows.length
      ? h("button.link", { onclick: expandGroup }, `Show ${formatNumber(rows.length - visible.length)} more ${name}`)
      : total > rows.length && h("a", { href: buildUrl("items", { state: itemState }) }, `See all ${formatNumber(total)} ${name}`);
  return [visible.map(renderRow), more && h("li.more", more)];
}

export function renderAttentionPanel(overview) {
  const { needs } = overview;
  const total = countPending(overview);
  const questions = keepDraftedQuestions(needs.questions);
  const list = h(
    "ul",
    renderGroup("questions", questions, renderQuestion, "parked"),
    renderGroup("blockers", needs.blockers, renderBlocker),
    renderGroup("problems", needs.problems, renderProblem),
    renderGroup("holds", needs.holds, renderHold, "held"),
    renderGroup("reviews", needs.reviews, renderReview, "review"),
    renderGroup("failed writes", needs.failed_writes, renderFailedWrite),
  );
  const emptyNote = !total && !questions.length && renderEmpty(renderDot("good"), "Nothing needs you.");
  return renderPanel("Needs you", total > 0 && h("span.count", formatNumber(total)), list, emptyNote);
}
