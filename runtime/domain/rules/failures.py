"""The cause of a failed run: by the model calls that the gateway saw, then by the agent's error.

A failed call is the cause unless the agent recovered from it or it was a side call, such as one for a title. Side
calls run in parallel with the conversation and have smaller requests: a retry is as large as the call that failed,
and a conversation only grows. If the conversation's calls succeeded, an error that blames the provider is ignored.
"""

from collections.abc import Sequence

from msgspec import Struct

from runtime.domain.errors import AgentRateLimited, ProviderOutage, QuotaExceeded, SessionUnusable, TemporaryFailure
from runtime.domain.model.outcomes import ProviderFault
from runtime.domain.rules.escalation import MAX_DELAY

MAX_RESET_DELAY = 32 * 86400
"""Seconds. No quota has a longer period than a month."""
SIDE_CALL_RATIO = 0.9
"""A request below this fraction of another's size is neither a retry nor a continuation of it."""
OVERFLOW_LOOP_COUNT, OVERFLOW_LOOP_WINDOW = 10, 30
"""That many overflows among that many consecutive calls show that compacting the session does not help."""


class ObservedCall(Struct, frozen=True, kw_only=True):
    """A finished model call. Its times are Unix times, and `size` is the estimate of its tokens before it was sent."""

    outcome: str
    """A `CallOutcome`."""
    description: str
    retry_after: float | None = None
    size: int
    started_at: float
    ended_at: float


class Diagnosis(Struct, frozen=True, kw_only=True):
    fault: ProviderFault | None = None
    """Set if the run was not an attempt."""
    reset_at: float | None = None
    is_session_unusable: bool = False
    evidence: str | None = None
    """What the gateway saw, if that is the cause."""


def classify_failure(
    error: Exception | None,
    calls: Sequence[ObservedCall],
    now: float,
    *,
    has_open_call: bool = False,
    is_stall: bool = False,
) -> Diagnosis:
    """Return the cause of a run that failed with `error`, or with None if it stalled or never called `finish`.

    `calls` are in the order in which they ended. With `has_open_call`, the agent may know of a later failure,
    and a stall is the provider's.
    """
    successes = [observed for observed in calls if observed.outcome == "ok"]
    failures = [observed for observed in calls if _is_unresolved(observed, successes)]
    largest = max(failures, key=lambda observed: observed.size, default=None)
    reported = _classify_error(error, now)
    if largest and not (successes and _is_smaller(largest, successes[-1])):
        return _classify_call([one for one in failures if not _is_smaller(one, largest)][-1], reported, now)
    if is_stall and has_open_call:
        return Diagnosis(fault="outage", evidence="The provider did not complete a model call.")
    is_provider_working = bool(successes) and not failures and not has_open_call
    if reported.fault and is_provider_working and not isinstance(error, TemporaryFailure):
        return Diagnosis()
    return reported


def is_overflow_loop(calls: Sequence[ObservedCall]) -> bool:
    """Return True if the latest of `calls` keep overflowing. The compactions between them may succeed, at a cost."""
    return sum(observed.outcome == "overflow" for observed in calls[-OVERFLOW_LOOP_WINDOW:]) >= OVERFLOW_LOOP_COUNT


def _is_smaller(observed: ObservedCall, other: ObservedCall) -> bool:
    return observed.size < other.size * SIDE_CALL_RATIO


def _is_unresolved(observed: ObservedCall, successes: Sequence[ObservedCall]) -> bool:
    """Return True if `observed` failed, and neither a retry nor two other calls succeeded afterwards."""
    if observed.outcome in ("ok", "aborted"):
        return False
    later = [success for success in successes if success.started_at >= observed.ended_at]
    return len(later) < 2 and all(_is_smaller(success, observed) for success in later)


def _classify_call(observed: ObservedCall, reported: Diagnosis, now: float) -> Diagnosis:
    evidence = f"A model call failed: {observed.description}"
    match observed.outcome:
        case "outage" | "rate-limit" | "quota" as fault:
            reset_at = reported.reset_at if observed.retry_after is None else observed.ended_at + observed.retry_after
            return _build_diagnosis(fault, reset_at, now, evidence)
        case "overflow" | "rejected":  # a provider also rejects a history that is damaged
            return Diagnosis(is_session_unusable=True, evidence=evidence)
    return Diagnosis(is_session_unusable=reported.is_session_unusable, evidence=evidence)


def _classify_error(error: Exception | None, now: float) -> Diagnosis:
    match error:
        case QuotaExceeded():
            return _build_diagnosis("quota", error.reset_at, now)
        case AgentRateLimited():
            return _build_diagnosis("rate-limit", error.reset_at, now)
        case ProviderOutage() | TemporaryFailure():
            return Diagnosis(fault="outage")
    return Diagnosis(is_session_unusable=isinstance(error, SessionUnusable))


def _build_diagnosis(
    fault: ProviderFault, reset_at: float | None, now: float, evidence: str | None = None
) -> Diagnosis:
    """A limit that resets within `MAX_DELAY` is a rate limit, and any other a quota, whatever the provider calls it."""
    if reset_at is None:
        return Diagnosis(fault=fault, evidence=evidence)
    if fault == "outage":
        return Diagnosis(fault=fault, reset_at=min(reset_at, now + MAX_DELAY), evidence=evidence)
    fault = "quota" if reset_at > now + MAX_DELAY else "rate-limit"
    return Diagnosis(fault=fault, reset_at=min(reset_at, now + MAX_RESET_DELAY), evidence=evidence)
