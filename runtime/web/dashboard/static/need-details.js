// The content of the "Needs you" entries for reviews, protected changes, plans, hosts and ignored accounts.

import { h } from "./dom.js";
import { formatCount } from "./format.js";
import { buildUrl, renderExternalLink } from "./parts.js";
import { renderRefusal, renderReviewBadges } from "./review.js";
import { state } from "./state.js";

export const getDetails = (item) => state.overview.needs.details[item.key] ?? {};

export function renderReviewState(item) {
  const { review } = getDetails(item);
  return review && [renderReviewBadges(review), renderRefusal(review)];
}

export const renderReviewLinks = (item) => [
  renderExternalLink(item.pull_url, "Pull request ↗", "a.button"),
  h("a.button", { href: buildUrl("item", { key: item.key }), "aria-label": `Review ${item.name}` }, "Review"),
];

function renderPlan({ summary, steps }) {
  const renderStep = ({ title, body, blocked_by = [], labels = [], repository_name }) => {
    const facts = [
      repository_name && `in ${repository_name}`,
      blocked_by.length > 0 && `after ${blocked_by.length > 1 ? "steps" : "step"} ${blocked_by.map((index) => index + 1).join(", ")}`,
      labels.length > 0 && `labelled ${labels.join(", ")}`,
    ].filter(Boolean);
    return h("li", h("strong", h("bdi", title)), facts.length > 0 && h("span.meta", ` · ${facts.join(" · ")}`), body && h("p.muted.verbatim", body));
  };
  return h("div.plan", h("p.verbatim", summary), h("ol", steps.map(renderStep)), h("p.muted", `Approving creates ${formatCount(steps.length, "item")} for the agents.`));
}

const renderHostRequest = ({ host, reason }) =>
  h(
    "div.plan",
    h("p", "Allow connections to ", h("code", host), " for this item? The agent could then send it any data, including the repository's code."),
    h("p", h("span.muted", "Its reason: "), h("bdi", reason)),
  );

/** Returns the badge and the text of a question that proposes a plan or requests a host. */
export function describeRequest({ plan, host }) {
  if (plan) return { kind: ["Plan", "ask"], content: renderPlan(plan) };
  return host ? { kind: ["Host", "ask"], content: renderHostRequest(host) } : {};
}

export const findIgnoredAccount = (subject) => state.overview.needs.ignored.find((account) => account.subject === subject);

export const renderIgnoredAccount = ({ tracker, account, what }) =>
  h(
    "div.plan",
    h("p", `The fleet ignored ${what}, because ${tracker} does not confirm that this account has write access.`),
    h(
      "p.muted",
      ["To trust it, give it write access, or add ", h("code", JSON.stringify(account)), " to ", h("code", "trusted"), " under ", h("code", `[trackers.${tracker}]`)],
      " in the fleet file. The fleet then acts on what it ignored, with no restart.",
    ),
  );
