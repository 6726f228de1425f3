"""The rules after a failed run: the next model tier, the retry decision, and the pause of an executor."""

import time
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from runtime.domain.model.executors import ExecutorHealth
from runtime.domain.model.jobs import JobAttempt
from runtime.domain.model.outcomes import Failed, Failure, Outcome, Postponed
from runtime.domain.model.records import CheckFailures
from runtime.domain.text.formatting import format_count
from runtime.kernel import RetryPolicy

MAX_REPEATED_FAILURES = 3
PAUSE_ITEM_COUNT = 3
MAX_DELAY = 15 * 60
FRESH_PROBE_INTERVAL = 8
MAX_PROVIDER_FAULTS = 100
"""Consecutive runs on one item that may end in a provider fault. With the default backoff they take a day."""
MAX_QUOTA_DELAY = 3600
"""The maximum number of seconds between two probes of a spent quota that has no reset time."""
MAX_RESET_WAIT = 6 * 3600
"""Seconds after which a quota is tried before its reset time, since that may be wrong and a quota may be raised."""
RATE_LIMIT, QUOTA = "rate limit", "quota"
"""The signatures of a provider fault. The first also stands for an outage."""
EXECUTOR_FAILURES = ("error", "stall", "unfinished")
"""The kinds of failure that an executor can cause."""


class RetryState(NamedTuple):
    """The unsuccessful runs on one item, reply or scheduled time."""

    attempt_count: int = 0
    """The runs that ended in `Failed`."""
    retry_count: int = 0
    """The exponent of the backoff. It also counts postponed runs."""
    provider_fault_count: int = 0
    """The latest consecutive runs that ended in a provider fault."""
    last_reason: str = ""


class RetryDecision(NamedTuple):
    action: Literal["retry", "give up", "wait for budget"]
    reason: str | None = None
    """Why there is no retry."""
    delay: float = 0


def build_retry_policy(initial_delay: float) -> RetryPolicy:
    return RetryPolicy(initial_delay, max(initial_delay, MAX_DELAY))


def decide_retry(
    policy: RetryPolicy,
    state: RetryState,
    outcome: Outcome | None,
    *,
    max_attempts: int,
    exhausted_budget: str | None,
    now: float,
    jitter: float = 0,
) -> RetryDecision:
    """Return what follows the runs in `state`, the last of which ended with `outcome`."""
    if state.attempt_count >= max_attempts:
        return RetryDecision("give up", f"{format_count(state.attempt_count, 'attempt')} failed")
    if state.provider_fault_count >= MAX_PROVIDER_FAULTS:
        faults = f"{state.provider_fault_count} runs in a row met an outage, a rate limit or a spent quota"
        return RetryDecision("give up", f"{faults}. The last: {state.last_reason}")
    if exhausted_budget:
        return RetryDecision("wait for budget", exhausted_budget)
    return RetryDecision("retry", delay=compute_retry_delay(policy, state.retry_count, outcome, now, jitter))


def compute_retry_delay(
    policy: RetryPolicy, retry_count: int, outcome: Outcome | None, now: float, jitter: float
) -> float:
    """Return the delay of `policy`, or the time until the reset time of `outcome` if that is longer.

    A spent quota gets the initial delay: the dispatcher waits for its reset, unless a `fallback` can take the run.
    """
    if isinstance(outcome, Postponed) and outcome.fault == "quota":
        return policy.compute_delay(1, jitter)
    reset_at = outcome.reset_at if isinstance(outcome, Postponed) else None
    return max(policy.compute_delay(retry_count, jitter), (reset_at or now) - now)


def get_model_tier(attempt_count: int, models: Sequence[str]) -> int:
    return min(attempt_count, max(len(models) - 1, 0))


def add_check_failure(
    attempt: JobAttempt, models: Sequence[str], *, message: str, signature: str, digest: str
) -> JobAttempt:
    """Return `attempt` after the checks of its published work have failed. `digest` identifies their results.

    Each summary clears `attempt.failures`, so the earlier failures with the same `signature` are listed again.
    """
    last = attempt.check_failures or CheckFailures("", "", 0)
    is_counted = last.digest == digest and attempt.failed_count > 0  # by a claim whose run was lost in a takeover
    failed_count = attempt.failed_count + (not is_counted)
    tier = get_model_tier(failed_count - 1, models)
    repeat_count = last.repeat_count if last.signature == signature else 0
    if not is_counted and tier >= len(models) - 1:
        repeat_count += 1
    failure = Failure(
        kind="check", message=message, signature=signature, tier=tier, model=models[tier] if models else None
    )
    return replace(
        attempt,
        failed_count=failed_count,
        failures=(failure,) * max(repeat_count, 1),
        check_failures=CheckFailures(digest, signature, repeat_count),
    )


def find_repeated_failure(failures: Sequence[Failure], models: Sequence[str]) -> str | None:
    """Return a reason to give up if the latest `failures` are the same, and all on the last of `models`."""
    latest = failures[-MAX_REPEATED_FAILURES:]
    is_top_tier = all(failure.tier >= len(models) - 1 for failure in latest)
    if len(latest) < MAX_REPEATED_FAILURES or not is_top_tier or len({failure.signature for failure in latest}) > 1:
        return None
    return f"the same problem came up {len(latest)} times in a row" + (f" on {models[-1]}" if models else "")


def is_provider_fault(outcome: Outcome | None) -> bool:
    return isinstance(outcome, Postponed) and outcome.fault is not None


def is_executor_success(outcome: Outcome | None) -> bool:
    """Return True if `outcome` shows that the executor works, as when the agent gives up or `verify` fails."""
    if isinstance(outcome, Failed):
        return outcome.kind not in EXECUTOR_FAILURES
    return outcome is not None and not isinstance(outcome, Postponed)


def is_paused(health: ExecutorHealth, now: float) -> bool:
    """Return True until a run succeeds, or until the reset time that the provider stated."""
    return health.probe_at is not None and (health.reset_at is None or now < health.reset_at)


def get_quota_wait(health: ExecutorHealth | None, now: float) -> float:
    """Return the seconds until an executor whose quota is spent is tried again, or 0."""
    return max(health.probe_at - now, 0) if health and health.signature == QUOTA and health.probe_at else 0


def select_executor(chain: Mapping[str, ExecutorHealth | None], now: float) -> str:
    """Return the first executor of `chain` whose quota is not spent, or else the one with the shortest wait."""
    return min(chain, key=lambda name: get_quota_wait(chain[name], now))


def is_fresh_probe_due(health: ExecutorHealth) -> bool:
    """Return True if the next probe should use another item, in case the failed items are the cause."""
    return health.probe_at is not None and health.probes % FRESH_PROBE_INTERVAL == 0


def should_announce(pause: ExecutorHealth) -> bool:
    """Return True if `pause` needs an announcement. Most rate limits and outages end within minutes."""
    return pause.signature != RATE_LIMIT or pause.probes >= FRESH_PROBE_INTERVAL


def apply_failure(health: ExecutorHealth, item: str, signature: str, message: str, probe_at: float) -> ExecutorHealth:
    """Return `health` after a run on `item` has failed. `probe_at` is used if that leaves the executor paused."""
    if signature != health.signature:
        return ExecutorHealth(signature=signature, message=message, items=(item,))
    items = tuple(dict.fromkeys((*health.items, item)))[:PAUSE_ITEM_COUNT]
    if len(items) < PAUSE_ITEM_COUNT:
        return replace(health, items=items)
    return replace(health, items=items, probes=health.probes + 1, probe_at=probe_at)


def apply_spent_quota(health: ExecutorHealth, message: str, reset_at: float | None, now: float) -> ExecutorHealth:
    """Return `health` paused at once, since a quota applies to every item."""
    if get_quota_wait(health, now) and reset_at is None:  # a concurrent run has reported the same quota
        return health
    probes = health.probes + 1 if health.signature == QUOTA else 1
    delay = min(MAX_DELAY * probes, MAX_QUOTA_DELAY) if reset_at is None else min(reset_at - now, MAX_RESET_WAIT)
    return ExecutorHealth(signature=QUOTA, message=message, probes=probes, probe_at=now + delay, reset_at=reset_at)


def describe_quota(pause: ExecutorHealth) -> str:
    until = time.strftime(" until %Y-%m-%d %H:%M UTC", time.gmtime(pause.reset_at)) if pause.reset_at else ""
    return f"its quota is spent{until}"


def describe_pause(pause: ExecutorHealth, fallback: str | None) -> str:
    """Return the text of the announcement of `pause`."""
    if pause.signature != QUOTA:
        return (
            "Three items failed on it in the same way, and are not charged for that. It is tried again at growing "
            "intervals."
        )
    runs = f"go to {fallback}" if fallback else "wait"
    return (
        f"Runs {runs}, and no item is charged, as {describe_quota(pause)}. After you have raised the quota or "
        "added credit, `boardmate retry` tries it at once."
    )
