// The item page's panels for a change in review, and for protected changes.

import { loadDiff, renderDiff } from "./diff.js";
import { h } from "./dom.js";
import { capitalize } from "./format.js";
import { getBusyProps, renderBadge, renderDot, renderExternalLink, renderField, renderForm, renderMessage, renderPanel } from "./parts.js";
import { drafts, redraw, runAction } from "./state.js";

const CI_STATES = { passed: ["Checks passed", "good"], failed: ["Checks failed", "bad"], pending: ["Checks pending", "ask"], none: ["No checks", "idle"] };
const MERGEABILITIES = {
  clean: ["No conflicts", "good"],
  conflicted: ["Has conflicts", "bad"],
  behind: ["Behind its base", "ask"],
  draft: ["Draft", "idle"],
  merged: ["Already merged", "good"],
  deleted: ["Branch deleted", "ask"],
};
const CHECK_STATES = { success: ["Passed", "good"], failure: ["Failed", "bad"], pending: ["Running", "ask"], cancelled: ["Cancelled", "idle"], missing: ["Not reported", "ask"] };

/** The commit whose diff the page shows. A newer one replaces it only on request, so the diff never changes unnoticed. */
let shown = {};
addEventListener("hashchange", () => (shown = {}));

export function renderReviewBadges({ ci, mergeability, is_accepted, refusal }) {
  const states = [is_accepted && ["Accepted", "work"], refusal && ["Merge refused", "bad"], CI_STATES[ci], MERGEABILITIES[mergeability]];
  return h("span.controls", states.map((entry) => entry && renderBadge(...entry)));
}

export const renderRefusal = ({ refusal }) => refusal && h("p.error", "The forge refused to merge it: ", h("bdi", refusal));

function renderCheck({ name, state, summary, url, is_required }) {
  const [text, tone] = CHECK_STATES[state];
  const label = h("span", renderDot(tone), h("bdi", renderExternalLink(url, name) || name), summary && h("span.muted", " · ", h("bdi", summary)));
  return h("li.line", label, h("span.meta", is_required ? text : `${text} · not required`));
}

function renderAcceptance(item, { summary, accept_effect, accept_error }, isDiffLoading) {
  if (summary.is_accepted) return h("p", h("strong", "You accepted this commit. "), renderMessage(accept_effect));
  if (accept_error) return h("p.muted", `It cannot be accepted, as ${accept_error}.`);
  const body = { item: item.key, head: summary.head };
  const onclick = () => void (!isDiffLoading && runAction("accept", body));
  const props = { type: "button", onclick, "data-version": summary.head, "aria-describedby": "accept-effect" };
  const button = h("button.primary", { ...props, ...(isDiffLoading ? { "aria-disabled": "true" } : getBusyProps("accept", body)) }, summary.has_pull ? "Accept and merge" : "Accept");
  return h("div.acceptance", h("p", { id: "accept-effect" }, h("strong", "If you accept: "), renderMessage(accept_effect)), button);
}

function renderChangeRequest(item, head) {
  const draft = `changes ${item.key}`;
  const onSubmit = () => {
    const text = drafts.get(draft);
    runAction("request-changes", { item: item.key, head, text }, () => drafts.get(draft) === text && drafts.drop(draft));
  };
  return renderForm(
    "form.composer",
    onSubmit,
    renderField("textarea", draft, { rows: 2, required: true, placeholder: `What should ${item.agent} change?`, "aria-label": "Changes to request" }),
    h("button", { "data-version": head, ...getBusyProps("request-changes", { item: item.key }) }, "Request changes"),
  );
}

function renderNewCommit(item, head) {
  const onclick = () => {
    shown = { key: item.key, head };
    redraw();
  };
  const text = h("p", "The branch has a new commit, ", h("code", head.slice(0, 12)), ". The diff here is of the earlier one.");
  return h("div.conflict", { role: "alert" }, text, h("button", { type: "button", onclick }, "Show the new commit"));
}

function renderChangePanel(item, review) {
  const { summary, branch, checks } = review;
  if (shown.key !== item.key || !shown.head) shown = { key: item.key, head: summary.head };
  const isCurrent = shown.head === summary.head;
  if (isCurrent) shown.base = summary.base;
  const load = shown.head && loadDiff(item, shown.head, shown.base);
  const commit = shown.head ? ["Commit ", h("code", shown.head.slice(0, 12)), " on "] : "Reading the commit of ";
  const origin = h("p", commit, h("code", branch), summary.base && [", compared with ", h("code", summary.base)]);
  const checkList = checks.length > 0 && h("ul.checks", { "aria-label": "Checks" }, checks.map(renderCheck));
  const actions = isCurrent
    ? [renderRefusal(summary), renderAcceptance(item, review, load && !load.diff && !load.errorMessage), renderChangeRequest(item, shown.head)]
    : renderNewCommit(item, summary.head);
  return renderPanel(
    "Review",
    isCurrent && renderReviewBadges(summary),
    h("div.padded.spaced", origin, isCurrent && checkList),
    load && renderDiff(load),
    load && h("div.padded.spaced.review-actions", actions),
  );
}

/** Renders why the item is held, the diff, and the button that releases exactly that hold once all of it is shown. */
export function renderProtectedChanges(item, { head, description, is_complete }) {
  const load = loadDiff(item, head);
  const body = { item: item.key, hold: item.hold_version };
  const props = { type: "button", onclick: () => void runAction("release", body), "data-version": item.hold_version, ...getBusyProps("release", body) };
  const approval = is_complete
    ? h("div.acceptance", h("p.muted", "Approving pushes exactly this content. A later change to it needs a new approval."), h("button.primary", props, "Approve changes"))
    : h("p.muted", renderMessage("Part of the content cannot be shown here. Read it in the directory that `boardmate workspaces` gives, and then release the item."));
  return [h("p", capitalize(description)), h("div.diff-frame", renderDiff(load)), load.diff && item.queued_action !== "release" && approval];
}

export function renderReviewPanel({ item, review, needs }) {
  if (review) return renderChangePanel(item, review);
  shown = {};
  return needs.protected && renderPanel("Protected changes", null, h("div.padded.spaced", renderProtectedChanges(item, needs.protected)));
}
