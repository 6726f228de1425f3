"""The lifecycle of a job: a table of transitions, and the function that derives the next event from `Facts`.

Events are derived from the current state, never from a notification. A missed message, a restart and a rebuilt state
directory therefore all lead to the same phase.
"""

from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from runtime.domain.model.jobs import Job, Phase
from runtime.domain.model.outcomes import Asked, Failed, HoldRequested, Postponed
from runtime.domain.model.records import ClaimState
from runtime.domain.rules.claims import LeaseStatus


class EventKind(Enum):
    CLAIM_WON = "claim won"
    CLAIM_LOST = "claim lost"
    LEASE_LAPSED = "lease lapsed"
    SLOT_GRANTED = "slot free"
    FINISHED = "finish"
    ASKED = "ask"
    UNANSWERED = "question still open"
    ANSWERED = "answered"
    APPROVED = "plan approved"
    PLAN_RESUMED = "plan goes on"
    PLAN_COMPLETE = "every child complete"
    COMMENTED = "new comment"
    FAILED = "failed attempt"
    POSTPONED = "outage or rate limit"
    HOLD_REQUIRED = "limit reached, or hold asked for"
    SUSPEND = "blocker, budget or stop"
    RESUME = "wait is over"
    PUBLISHED = "pull request open"
    COMPLETED = "nothing to review"
    FEEDBACK = "failed check, comment or conflict"
    MERGED = "merged"
    ACCEPTED = "accepted with no pull request"
    OFFERED_PULL_MERGED = "offered pull request merged"
    ABANDONED = "closed unmerged"
    HELD = "hold label added"
    HOLD_REMOVED = "hold label removed"
    OWNERSHIP_LOST = "closed, reassigned or unclaimed"
    STALE = "stale job"


class Effect(Enum):
    RECOVER = auto()
    WITHDRAW = auto()
    DISCARD_CLAIM = auto()
    PARK = auto()
    UNPARK = auto()
    REOPEN = auto()
    COUNT_FAILURE = auto()
    BACK_OFF = auto()
    HOLD = auto()
    FORGET_PULL = auto()
    COMPLETE = auto()
    RESET = auto()
    CANCEL_MERGE = auto()
    DISCARD_ACCEPTANCE = auto()
    REMOVE_LABELS = auto()
    REQUEST_RUN = auto()
    STOP_PLAN = auto()


class Transition(NamedTuple):
    next_phase: Phase
    effects: tuple[Effect, ...] = ()


ACTIVE_PHASES: tuple[Phase, ...] = ("queued", "working", "retrying", "suspended")
"""These react to the board at once. In `offered` and `publishing`, the guard on each write does that."""
PERSON_PHASES: tuple[Phase, ...] = ("parked", "review", "held")
"""These wait for a person."""
WAITING_PHASES: tuple[Phase, ...] = (*PERSON_PHASES, "planned")
FINAL_PHASES: tuple[Phase, ...] = ("done", "released")

_ROWS: list[tuple[tuple[Phase, ...], EventKind, Transition]] = [
    (("offered",), EventKind.CLAIM_WON, Transition("queued", (Effect.RECOVER,))),
    (("offered",), EventKind.CLAIM_LOST, Transition("released", (Effect.WITHDRAW,))),
    (("queued",), EventKind.SLOT_GRANTED, Transition("working")),
    (("queued", "working"), EventKind.FINISHED, Transition("publishing")),
    (("queued", "working", "publishing"), EventKind.COMMENTED, Transition("queued", (Effect.REOPEN,))),
    (ACTIVE_PHASES, EventKind.ASKED, Transition("parked", (Effect.PARK,))),
    (("queued",), EventKind.UNANSWERED, Transition("parked")),
    (("parked",), EventKind.ANSWERED, Transition("queued", (Effect.UNPARK, Effect.REQUEST_RUN))),
    (("parked",), EventKind.APPROVED, Transition("planned")),
    (("queued", "publishing"), EventKind.PLAN_RESUMED, Transition("planned")),
    (("planned",), EventKind.COMMENTED, Transition("queued", (Effect.REQUEST_RUN,))),
    (("planned",), EventKind.PLAN_COMPLETE, Transition("publishing")),
    ((*ACTIVE_PHASES, "publishing"), EventKind.FAILED, Transition("retrying", (Effect.COUNT_FAILURE,))),
    ((*ACTIVE_PHASES, "publishing"), EventKind.POSTPONED, Transition("retrying", (Effect.BACK_OFF,))),
    ((*ACTIVE_PHASES, "publishing"), EventKind.HOLD_REQUIRED, Transition("held", (Effect.HOLD,))),
    (("queued", "working", "retrying", "publishing"), EventKind.SUSPEND, Transition("suspended")),
    (("retrying", "suspended"), EventKind.RESUME, Transition("queued")),
    (("publishing",), EventKind.PUBLISHED, Transition("review")),
    (("publishing",), EventKind.COMPLETED, Transition("done")),
    (("review",), EventKind.FEEDBACK, Transition("queued", (Effect.CANCEL_MERGE, Effect.REOPEN))),
    (("review",), EventKind.MERGED, Transition("queued", (Effect.COMPLETE,))),
    (("review",), EventKind.ACCEPTED, Transition("queued", (Effect.COMPLETE,))),
    (("review",), EventKind.OFFERED_PULL_MERGED, Transition("done", (Effect.REMOVE_LABELS,))),
    (("review", "publishing"), EventKind.ABANDONED, Transition("held", (Effect.FORGET_PULL, Effect.HOLD))),
    ((*ACTIVE_PHASES, "parked", "planned"), EventKind.HELD, Transition("held", (Effect.CANCEL_MERGE,))),
    (("review",), EventKind.HELD, Transition("held", (Effect.CANCEL_MERGE, Effect.DISCARD_ACCEPTANCE))),
    (("held",), EventKind.HOLD_REMOVED, Transition("queued", (Effect.RESET,))),
    (ACTIVE_PHASES, EventKind.LEASE_LAPSED, Transition("offered", (Effect.DISCARD_CLAIM,))),
    (
        (*ACTIVE_PHASES, *WAITING_PHASES),
        EventKind.OWNERSHIP_LOST,
        Transition("released", (Effect.CANCEL_MERGE, Effect.STOP_PLAN, Effect.REMOVE_LABELS)),
    ),
    (("offered", *ACTIVE_PHASES, "publishing", *WAITING_PHASES), EventKind.STALE, Transition("released")),
]
TRANSITIONS: dict[tuple[Phase, EventKind], Transition] = {
    (phase, event): transition for phases, event, transition in _ROWS for phase in phases
}


class LifecycleEvent(NamedTuple):
    kind: EventKind
    reason: str


EDITED = LifecycleEvent(EventKind.COMMENTED, "the title or description was edited before the work was published")


class Facts(Struct, frozen=True, kw_only=True):
    """The current state of a job's item. A reason is None if it does not apply."""

    now: float
    release_reason: str | None = None
    is_merged: bool = False
    """The item itself is a pull request, and was merged."""
    is_held: bool = False
    suspend_reason: str | None = None
    daily_budget_reason: str | None = None
    repo_pause_reason: str | None = None
    """It prevents new runs only. One in progress may finish, and finished work is still pushed."""
    hold_reason: str | None = None
    lease: LeaseStatus = "good"
    is_running: bool = False
    has_slot: bool = False
    has_unread_comment: bool = False
    has_unread_edit: bool = False
    """The title or description has an edit that the agent must read."""
    is_answered: bool = False


def get_claim_state(phase: Phase) -> ClaimState:
    return "waiting" if phase in WAITING_PHASES else "released" if phase in FINAL_PHASES else "active"


def find_next_event(job: Job, facts: Facts) -> LifecycleEvent | None:
    if job.phase not in (*ACTIVE_PHASES, *WAITING_PHASES):
        return None
    if facts.is_merged and job.phase == "review":
        return LifecycleEvent(EventKind.OFFERED_PULL_MERGED, "the pull request was merged")
    if facts.release_reason:
        return LifecycleEvent(EventKind.OWNERSHIP_LOST, facts.release_reason)
    if job.phase == "held":
        return None if facts.is_held else LifecycleEvent(EventKind.HOLD_REMOVED, "a person removed the hold")
    if facts.is_held:
        is_plans_hold = job.phase == "planned" and job.claim.hold_key
        return LifecycleEvent(EventKind.HELD, job.reason if is_plans_hold else "the hold label was added")
    if job.phase == "parked" and job.plan and not job.claim.question_key:
        return LifecycleEvent(EventKind.APPROVED, f"{job.plan.progress.approver} approved the plan")
    if job.phase == "parked":
        return LifecycleEvent(EventKind.ANSWERED, "a person answered") if facts.is_answered else None
    if job.phase == "review" and job.attempt.feedback:
        return LifecycleEvent(EventKind.FEEDBACK, job.attempt.feedback.partition("\n")[0])
    if job.phase == "review" and facts.has_unread_edit:
        return LifecycleEvent(EventKind.FEEDBACK, "the title or description was edited")
    if job.phase == "planned":
        return LifecycleEvent(EventKind.COMMENTED, "there is a new comment") if facts.has_unread_comment else None
    if job.phase == "review" and facts.has_unread_comment:
        return LifecycleEvent(EventKind.FEEDBACK, "there is a new comment")
    if job.phase == "review":  # an accepted pull request stays in review until it is merged
        is_accepted = job.delivery.acceptance and not job.delivery.pull_id
        return LifecycleEvent(EventKind.ACCEPTED, "the operator accepted it") if is_accepted else None
    if facts.lease == "lapsed":
        return LifecycleEvent(EventKind.LEASE_LAPSED, "the claim could not be renewed in time")
    return _find_outcome_event(job, facts) or _find_progress_event(job, facts)


def _find_outcome_event(job: Job, facts: Facts) -> LifecycleEvent | None:
    match job.attempt.outcome:
        case Asked(question=question):
            return LifecycleEvent(EventKind.ASKED, question.text)
        case _ if facts.is_running:
            return None
        case HoldRequested(reason=reason):
            return LifecycleEvent(EventKind.HOLD_REQUIRED, reason)
        case Failed(message=message):
            return LifecycleEvent(EventKind.FAILED, message)
        case Postponed(reason=reason):
            return LifecycleEvent(EventKind.POSTPONED, reason)
    return None


def _find_progress_event(job: Job, facts: Facts) -> LifecycleEvent | None:
    has_result = job.attempt.outcome or job.delivery.delivered or job.claim.question_key or job.is_waiting_for_children
    needs_agent = not has_result or job.delivery.verify_needs_budget
    repo_reason = None if job.phase == "working" else facts.repo_pause_reason
    wait_reason = facts.suspend_reason or ((facts.daily_budget_reason or repo_reason) if needs_agent else None)
    if job.phase == "queued" and job.claim.question_key:
        return LifecycleEvent(EventKind.UNANSWERED, "its question is still open")
    if job.phase == "queued" and job.is_waiting_for_children:
        return LifecycleEvent(EventKind.PLAN_RESUMED, "its plan goes on")
    if facts.hold_reason and needs_agent and job.phase != "working":
        return LifecycleEvent(EventKind.HOLD_REQUIRED, facts.hold_reason)
    if job.phase == "suspended":
        return None if wait_reason else LifecycleEvent(EventKind.RESUME, "nothing suspends it any more")
    if wait_reason:
        return LifecycleEvent(EventKind.SUSPEND, wait_reason)
    if job.phase == "retrying":
        return LifecycleEvent(EventKind.RESUME, "the backoff is over") if facts.now >= job.attempt.retry_at else None
    if facts.is_running or facts.lease != "good":
        return None
    if job.delivery.delivered:
        return LifecycleEvent(EventKind.FINISHED, "the work is already delivered")
    if job.has_verified_work:
        if facts.has_unread_edit:
            return EDITED
        if facts.has_unread_comment:
            return LifecycleEvent(EventKind.COMMENTED, "a comment came in before the work was published")
        return LifecycleEvent(EventKind.FINISHED, "the agent called finish")
    return (
        LifecycleEvent(EventKind.SLOT_GRANTED, "a slot is free") if job.phase == "queued" and facts.has_slot else None
    )
