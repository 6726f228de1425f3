"""When an item is held, and when the fleet places a hold. Only a person removes one.

`runtime.agent.holds.apply_hold` places it. The worker also holds an item when its agent asks for that, when its pull
request is closed unmerged, and when the tracker refuses the finished work: see the `HOLD` rows in `lifecycle`.
"""

from collections.abc import Sequence

from runtime.domain.model.items import Item
from runtime.domain.model.jobs import Job, JobDelivery
from runtime.domain.model.labels import Labels
from runtime.domain.model.outcomes import Finished
from runtime.domain.model.records import Spend
from runtime.domain.model.settings import Limits
from runtime.domain.rules import budgets, escalation


def is_holding(item: Item | None, labels: Labels, *, is_linked_pull: bool) -> bool:
    """Return True if `item` has the hold label. A job's pull request holds the job's item too, while it is open."""
    return bool(item and item.has(labels.hold) and (item.open or not is_linked_pull))


def is_held_without_label(job: Job, spend: Spend, limits: Limits | None, *, is_label_refused: bool) -> bool:
    """Return True if the fleet's hold on `job` remains although the label is absent.

    The tracker refused the label, or ignored it: a person's removal of the label would have renewed the budget.
    """
    is_own_hold = job.phase == "held" and bool(job.claim.hold_key)
    return is_own_hold and (is_label_refused or bool(limits and find_budget_hold(spend, limits)))


def find_budget_hold(spend: Spend, limits: Limits) -> str | None:
    """Return why an item that has used `spend` is held instead of getting another run of any kind."""
    return budgets.find_exhausted_item_budget(spend, limits, starting=True)


def find_attempt_hold(job: Job, spend: Spend, limits: Limits, models: Sequence[str]) -> str | None:
    """Return why `job` is held instead of getting another attempt."""
    attempt = job.attempt
    decision = escalation.decide_retry(
        escalation.build_retry_policy(limits.retry_backoff),
        escalation.RetryState(attempt.failed_count, 0, attempt.provider_fault_count, job.reason),
        None,
        max_attempts=limits.item_attempts,
        exhausted_budget=find_budget_hold(spend, limits),
        now=0,
    )
    return escalation.find_repeated_failure(attempt.failures, models) or decision.reason


def needs_approval(delivery: JobDelivery) -> bool:
    """Return True if the item is held before its push, until a person approves the protected changes."""
    return not set(delivery.protected_changes) <= set(delivery.approved_changes)


def find_exchange_hold(finished: Finished, exchange_count: int, limits: Limits) -> str | None:
    """Return why the item is held instead of handed off. Two agents could otherwise exchange it forever."""
    if finished.hand_to and exchange_count >= limits.agent_exchanges:
        return f"agents have passed this item between them {exchange_count} times with no word from a person"
    return None


def has_new_stop(old: Item | None, new: Item, labels: Labels) -> bool:
    """Return True if the item has become held, or an open CI-Blocker, between the versions `old` and `new`."""
    stops = [stop for stop in ((labels.hold,), (labels.tracking, labels.ci_blocker)) if all(map(new.has, stop))]
    return new.open and any(not (old and old.open and all(map(old.has, stop))) for stop in stops)
