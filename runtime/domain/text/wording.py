"""The fixed texts that the fleet posts."""

from collections.abc import Sequence

from runtime.domain.model.items import Item
from runtime.domain.model.jobs import Job, JobDelivery, Phase
from runtime.domain.model.labels import Labels
from runtime.domain.model.outcomes import Asked, Finished
from runtime.domain.model.records import Spend
from runtime.domain.model.settings import AgentSettings
from runtime.domain.text import plan_wording, reused_answers
from runtime.domain.text.durations import format_duration
from runtime.domain.text.formatting import format_code_block, format_count, truncate_text, truncate_to_line

SUPERSEDED = "Superseded by next cycle"
DONE = "Done."
"""Starts the claim comment of an item that was completed."""
OPERATOR_HOLD = "On hold:"
_FLEET_HOLD = "**I have put this on hold:**"
_HAND_OFF = "Handing this on as"


def format_claim(job: Job) -> str:
    """Return the claim comment. The phases of one attempt have the same text, so their transitions need no edit."""
    reused = reused_answers.format_section(job.claim.reused_answers)
    return "\n\n".join(filter(None, (_format_progress(job), reused, job.delivery.claim_summary)))


def get_claim_summary(text: str) -> str:
    """Return the summary in the claim comment `text`, or "" if it has none."""
    _, start, rest = text.partition(f"\n\n{_HAND_OFF}")
    return start.lstrip() + rest


def _format_progress(job: Job) -> str:
    reason = truncate_to_line(job.reason, 300).rstrip(".")
    match job.phase:
        case "retrying":
            return f"Waiting to try again.\n\n{format_code_block(reason)}"
        case "suspended":
            return f"Suspended: {reason}."
        case "parked":
            return "Waiting for an answer to my question."
        case "planned":
            return "Waiting for the steps of the plan."
        case "review":
            return f"Waiting for review of {job.delivery.pull_url or 'the pushed work'}."
        case "held":
            return "On hold."
        case "done":
            delivered, url = job.delivery.delivered, job.delivery.pull_url
            if job.delivery.is_offered_pull:
                return DONE
            is_left_open = delivered and delivered.unresolved and not delivered.hand_to
            return ("Left open for a person." if is_left_open else DONE) + (f" Pull request: {url}" if url else "")
        case "released":
            return f"Released: {reason}."
        case _:
            return "Working on this." + (
                f" Attempt {job.attempt.failed_count + 1}." if job.attempt.failed_count else ""
            )


def format_status(
    agent: AgentSettings, is_stopped: bool, items: Sequence[tuple[str, Phase]], item_count: int, daily_spend: Spend
) -> str:
    lines = [f"- {name}: {phase}" for name, phase in items]
    if item_count > len(items):
        lines.append(f"- and {item_count - len(items)} more")
    state = "Stopped." if is_stopped else f"Running. Address me with `/{agent.handle}`."
    spent = f"Today: {format_count(daily_spend.runs, 'run')}, {daily_spend.tokens:,} tokens, ${daily_spend.usd:,.2f}."
    return "\n\n".join([f"**State:** {state}", "\n".join(lines) or "No items are claimed.", spent])


def format_question(asked: Asked) -> str:
    if asked.question.plan:
        return plan_wording.format_proposal(asked.question.plan)
    options = asked.question.options
    instruction = f"Reply here{' with a number or in your own words' if options else ''}."
    if asked.question.host:
        instruction = "Reply here with only `1` or `allow` to allow it. After any other reply, I go on without it."
    parts = [
        f"**Question:** {asked.question.text}",
        "\n".join(f"{number}. {option}" for number, option in enumerate(options, 1)),
        f"**Blocked:** {asked.blocked or 'the rest of this item.'}",
        f"**Left to myself, I would choose:** {asked.default}" if asked.default else "",
        f"{instruction} Until then I will wait.",
    ]
    return "\n\n".join(filter(None, parts))


def parse_hold_reason(text: str) -> str:
    """Return the reason in the comment `text`, with which the fleet or the operator explains a hold."""
    if text.startswith(_FLEET_HOLD):
        return text.removeprefix(_FLEET_HOLD).partition("\n\n")[0].strip()
    return text.removeprefix(OPERATOR_HOLD).strip()


def format_hold(job: Job, reason: str, spend: Spend, labels: Labels) -> str:
    """Return the hold comment: the `reason`, the failed attempts, and what a person can do."""
    parts = [f"{_FLEET_HOLD} {reason}"]
    if job.delivery.requested_approval:
        return (
            f"{parts[0]}\n\n**What I need:** remove `{labels.hold}` to approve exactly these changes. Nothing of them "
            "is pushed until then. To reject them, close the item."
        )
    if job.attempt.failures:
        first = job.attempt.failed_count - len(job.attempt.failures) + 1
        tried = [
            f"- Attempt {number}"
            + (f" on {failure.model}" if failure.model else "")
            + f" ({failure.kind}): `{truncate_to_line(failure.message, 160).replace('`', chr(39))}`"
            for number, failure in enumerate(job.attempt.failures, first)
        ]
        last = job.attempt.failures[-1].message
        parts += ["**What I tried:**", "\n".join(tried)]
        if "\n" in last or len(last) > 150:
            parts += ["The last failure in full:", format_code_block(truncate_text(last, 3000))]
    parts += [
        _format_spend(spend),
        f"**What I need:** fix the cause or leave a comment with guidance, then remove `{labels.hold}`. "
        "My work so far is kept, and I will go on from there with fresh limits.",
    ]
    return "\n\n".join(parts)


def format_reply_hold(reason: str, spend: Spend, labels: Labels) -> str:
    return (
        f"**I have put this on hold:** {reason}\n\n{_format_spend(spend)}\n\n"
        f"**What I need:** remove `{labels.hold}` to renew the item's budget. I will reply then."
    )


def _format_spend(spend: Spend) -> str:
    duration = format_duration(round(spend.seconds))
    return f"Used so far: {format_count(spend.runs, 'run')}, {duration}, {spend.tokens:,} tokens, ${spend.usd:,.2f}."


def format_nudge(item: Item, handle: str, event: str, text: str) -> tuple[str, str]:
    """Return the title and the body of a nudge about `item`."""
    return f"{item.identifier} - {item.title}: /{handle} {event}", f"{text}\n\n{item.url}".strip()


def format_held_notice(labels: Labels) -> str:
    return f"This is on hold, so I will not act yet. I will read your comment once a person removes `{labels.hold}`."


def format_muted_notice(exchange_count: int) -> str:
    return (
        f"Agents have prompted each other {exchange_count} times here. "
        "I will not respond again until a person comments."
    )


def format_no_reply_notice(reason: str) -> str:
    detail = format_code_block(truncate_text(reason, 1000))
    return f"I could not answer this. Address me again to have me try once more.\n\n{detail}"


def format_assumption(choice: str) -> str:
    return f"**Assumption:** {choice}\n\nI am going ahead with this. Tell me here if it is wrong."


def format_summary(finished: Finished, delivery: JobDelivery, branch: str | None, description: str = "") -> str:
    """`branch` is set if work was pushed. The agent's text is last, where an unclosed code block hides nothing.

    `description` is one that the agent wrote for the pull request, and that does not replace the current one.
    """
    url = delivery.pull_url
    link = f"Pull request: {url} (branch `{branch}`)" if url else f"Pushed to the branch `{branch}`."
    parts = [
        f"{_HAND_OFF} `{finished.hand_to}`." if finished.hand_to else "",
        link if branch else "",
        format_excluded_paths(delivery),
        "" if finished.is_resolved or finished.hand_to or url else "This is not resolved, so it stays open.",
        finished.summary.strip(),
        f"I have left the description as it is. I would now write:\n\n{description}" if description else "",
    ]
    return "\n\n".join(filter(None, parts)) or "Finished."


def format_excluded_paths(delivery: JobDelivery) -> str:
    names = truncate_to_line(", ".join(delivery.excluded_paths), 500).replace("`", "'")
    return f"Not committed, as dependencies or build output: `{names}`." if names else ""


def format_answer_link(url: str) -> str:
    return f"My summary is in {url}"
