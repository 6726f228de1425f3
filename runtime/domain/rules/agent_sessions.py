"""What an agent session shows for the state of its item.

A tracker may turn a question, response or error into a comment. So these activities only link to the comment that
the protocol has posted, and never repeat its text.
"""

from collections.abc import Sequence
from typing import NamedTuple

from runtime.domain.model.agent_sessions import Activity, SessionDetails, SessionStep
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Note
from runtime.domain.model.plans import PlanChild
from runtime.domain.rules.claims import ClaimDecision, PostedClaim
from runtime.domain.rules.lifecycle import WAITING_PHASES
from runtime.domain.text.formatting import truncate_to_line

STABLE_DELAY = 15
"""Seconds after which a state that usually ends at once, such as waiting for a slot, is shown."""
ACKNOWLEDGEMENT = Activity("thought", "Looking at this.", is_transient=True)
HEARTBEAT = Activity("thought", "Still working.", is_transient=True)
SUPERSEDED = Activity("response", "I am continuing in the newer session on this item.")


class SessionStatus(NamedTuple):
    name: str
    """Identifies the state. Its activity is posted when `name` changes."""
    activity: Activity | None
    is_final: bool = False
    """Nothing follows, unless a person writes again or the item is claimed again."""


class SessionFacts(NamedTuple):
    notes: Sequence[Note]
    """The item's comments that carry a record, in no order."""
    top_claim: PostedClaim | None
    since: float
    """When a person last wrote in the session, or else when the work began, by the tracker's clock."""
    requested_at: float
    """When the fleet learned of that, by the local clock."""
    is_stable: bool
    """Neither the job's phase nor `requested_at` has changed for `STABLE_DELAY`."""
    is_held: bool
    hold_label: str
    has_queued_posts: bool
    has_pending_comments: bool
    has_given_up: bool
    """The fleet has stopped trying to reply to the pending comments."""


QUEUED = SessionStatus("queued", Activity("thought", "Queued.", is_transient=True))
ENDED = SessionStatus("ended", None, is_final=True)
COMPLETE_NAMES = ("review", "planned")
"""The statuses that have completed the session, so that the end of the job needs no further response."""


def decide_job_status(job: Job, facts: SessionFacts) -> SessionStatus | None:
    """Return the status of an item that has `job`, or None to leave the session as it is for now."""
    if job.phase == "publishing":  # also after a merge or a plan's last step, which must not reactivate the session
        return None
    if job.phase == "working":
        return SessionStatus("working", Activity("thought", "Working on this."))
    if job.phase not in WAITING_PHASES:
        return _describe_delay(job) if facts.is_stable else None
    if facts.has_queued_posts or (job.since < facts.requested_at and not facts.is_stable):
        return None  # the comment to link to is not posted yet, or a person's prompt is about to resume the job
    if job.phase == "parked" and (question := job.claim.question):
        note = next((each for each in facts.notes if each.record and each.record.key == job.claim.question_key), None)
        link = _format_link("my plan" if question.plan else "my question", note)
        activity = Activity("question", f"I need your answer to {link}.", question.options)
        return SessionStatus(f"question {job.claim.question_key}", activity)
    if job.phase == "held":
        return _describe_hold(facts)
    if job.phase == "planned":
        return SessionStatus("planned", Activity("response", "The plan is approved. Its steps have their own items."))
    link = job.delivery.pull_url or f"see {_format_link('my summary', _find_result(facts))}."
    return SessionStatus("review", Activity("response", f"Ready for review: {link}"))


def decide_idle_status(facts: SessionFacts, decision: ClaimDecision) -> SessionStatus | None:
    """Return the status of an item with no job, or None to wait. `decision` says whether an agent would claim it."""
    if facts.has_queued_posts:
        return None
    if facts.has_pending_comments:
        if facts.has_given_up:
            return SessionStatus("failed", Activity("error", "I could not reply."), is_final=True)
        return _describe_hold(facts) if facts.is_held and facts.is_stable else None
    if note := _find_result(facts):
        is_summary = bool(note.record and note.record.delivered)
        text = f"Finished. See {_format_link('my summary', note)}." if is_summary else None
        return _build_final_status(text or f"See {_format_link('my reply', note)}.")
    top = facts.top_claim
    if top and top.claim.state == "released" and top.note.updated_at >= facts.since:
        return _build_final_status("I have stopped working on this.")
    if not facts.is_stable:
        return None
    if top and top.claim.state != "released":  # the session is now that of the instance which has the claim
        return ENDED
    if decision.is_allowed:
        return QUEUED
    return _build_final_status(f"I am not working on this: {truncate_to_line(decision.reason, 300).rstrip('.')}.")


def describe_stop(hold_label: str | None) -> SessionStatus:
    """Return the response to a stop request on an item with no job. `hold_label` is set if the item is now held."""
    return _build_final_status(f"Stopped. Remove `{hold_label}` to let me start." if hold_label else "Stopped.")


def build_details(job: Job, previous: SessionDetails) -> SessionDetails:
    """Return the pull request and the plan of `job`. What the job lacks is kept from `previous`."""
    steps = previous.steps
    if job.plan and job.plan.approved:
        pairs = zip(job.plan.approved.steps, job.plan.progress.children, strict=False)
        steps = tuple(_describe_step(step.title, child, job.plan.progress.children) for step, child in pairs)
    return SessionDetails(job.delivery.pull_url or previous.pull_url, steps)


def close_steps(details: SessionDetails) -> SessionDetails:
    """Return `details` for a completed item, whose job has ended together with its last step."""
    steps = (step if step.state == "canceled" else SessionStep(step.title, "completed") for step in details.steps)
    return SessionDetails(details.pull_url, tuple(steps))


def _describe_step(title: str, child: PlanChild, children: Sequence[PlanChild]) -> SessionStep:
    if child.state != "open":
        return SessionStep(title, "completed" if child.state == "complete" else "canceled")
    is_blocked = any(children[index].state in ("open", "abandoned") for index in child.blocked_by)
    return SessionStep(title, "started" if child.is_offered and not is_blocked else "pending")


def _describe_delay(job: Job) -> SessionStatus:
    match job.phase:
        case "retrying":
            return SessionStatus("retrying", Activity("thought", "Waiting to try again."))
        case "suspended":
            reason = truncate_to_line(job.reason, 300).rstrip(".")
            return SessionStatus("suspended", Activity("thought", f"Suspended: {reason}."))
    return QUEUED


def _describe_hold(facts: SessionFacts) -> SessionStatus:
    note = next((each for each in _list_recent_posts(facts) if not (each.record and each.record.claim)), None)
    is_reason = note and note.record and note.record.usage and note.record.usage.is_hold
    reason = f" See {_format_link('the reason', note)}." if is_reason else ""
    return SessionStatus("held", Activity("error", f"On hold.{reason} Remove `{facts.hold_label}` to let me go on."))


def _find_result(facts: SessionFacts) -> Note | None:
    """Return the latest summary or reply since `facts.since`."""
    for note in _list_recent_posts(facts):
        record = note.record
        if record and (record.delivered or (record.answers and not (record.notice or record.question))):
            return note
    return None


def _list_recent_posts(facts: SessionFacts) -> list[Note]:
    """Return the agents' comments that were posted or edited since `facts.since`, newest first."""
    posts = (note for note in facts.notes if note.source == "agent" and note.updated_at >= facts.since)
    return sorted(posts, key=lambda note: note.position, reverse=True)


def _build_final_status(text: str) -> SessionStatus:
    return SessionStatus("ended", Activity("response", text), is_final=True)


def _format_link(text: str, note: Note | None) -> str:
    return f"[{text}]({note.url})" if note and note.url else f"{text} in the comments"
