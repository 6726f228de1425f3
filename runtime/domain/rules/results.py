"""Derives an item's result from its claim, its pull request and its state on the board.

The same `ResultFacts` always give the same result, and an ending has a fixed id. An item may therefore be observed any
number of times, by the instance that works on it and by a standby, and each merge is still counted once.
"""

from math import inf
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from runtime.domain.model.accounts import ItemAccount
from runtime.domain.model.items import Item
from runtime.domain.model.jobs import Job
from runtime.domain.model.records import Claim, Delivered, Record, Spend
from runtime.domain.model.results import ItemOutcome, ItemResult
from runtime.domain.rules import accounts, lifecycle

Stage = Literal["working", "review", "person", "children", "released"]
"""What a claim waits for. `person` is an answer, or the end of a hold."""
PullState = Literal["open", "closed", "merged"]
MIN_USD = 1e-6
"""A smaller difference between two totals is a rounding error."""


class ClaimFacts(Struct, frozen=True, kw_only=True):
    """The item's latest claim: a job of this instance, or else a claim comment."""

    key: str
    epoch: int
    prefix: str
    stage: Stage
    since: float
    posted_at: float = inf
    """When its comment was posted. A job does not have it."""
    pull_id: str = ""
    pull_url: str = ""
    """Only a job has it."""
    delivered: Delivered | None = None
    """What it has published."""
    pull_state: PullState | None = None
    """Set if the job has read it from the forge, which the mirror may not show yet."""
    is_new_round: bool = False
    """The work has just returned from review to the agent."""


class ResultFacts(Struct, frozen=True, kw_only=True):
    claim: ClaimFacts
    item: Item | None
    """None if it was deleted."""
    pull_key: str
    pull_state: PullState | None
    """None if there is no pull request, or if the mirror lacks it."""
    pull_opened_at: float | None
    """None unless the fleet opened it at a known time."""
    at: float
    """When these facts became true."""


def describe_job(job: Job, delivered: Delivered | None, event: lifecycle.EventKind | None) -> ClaimFacts:
    """`delivered` is what the thread records under the job's claim, and `event` caused its phase, if it just did."""
    stages: dict[str, Stage] = {"review": "review", "parked": "person", "held": "person", "planned": "children"}
    own = job.delivery.delivered
    is_merged = bool(own and own.pull and not own.review) or event is lifecycle.EventKind.OFFERED_PULL_MERGED
    return ClaimFacts(
        key=job.claim.comment_key,
        epoch=job.claim.epoch,
        prefix=job.prefix,
        stage="released" if job.phase in lifecycle.FINAL_PHASES else stages.get(job.phase, "working"),
        since=job.since,
        pull_id=job.delivery.pull_id,
        pull_url=job.delivery.pull_url if job.delivery.pull_id else "",
        delivered=own or (Delivered() if job.phase == "done" else delivered),
        pull_state="merged" if is_merged else "closed" if event is lifecycle.EventKind.ABANDONED else None,
        is_new_round=event is lifecycle.EventKind.FEEDBACK,
    )


def get_claim_stage(claim: Claim, *, is_held: bool) -> Stage:
    if claim.state != "waiting":
        return "working" if claim.state == "active" else "released"
    return "person" if claim.question or is_held else "children" if claim.plan else "review"


def is_same_claim(result: ItemResult, claim: ClaimFacts) -> bool:
    """A job has no comment while it replaces one whose lease has lapsed."""
    return result.kind == "work" and claim.key in ("", result.claim_key)


def is_ending_premature(result: ItemResult, claim: ClaimFacts) -> bool:
    """Return True if the mirror showed the item closed before it showed `claim`, which had taken the item over."""
    is_new_claim = result.kind == "work" and not is_same_claim(result, claim)
    return is_new_claim and result.has_ended and not result.pull_key and claim.posted_at < result.changed_at


def get_ending_id(result: ItemResult) -> str:
    """Return the id under which the outcome of `result` is counted."""
    return result.pull_key or f"claim {result.claim_key}"


def apply_facts(result: ItemResult, facts: ResultFacts) -> ItemResult:
    claim, outcome = facts.claim, decide_outcome(result, facts)
    at = max(facts.at, result.changed_at)
    is_unresolved = bool(claim.delivered and claim.delivered.unresolved and not claim.delivered.hand_to)
    awaits_person = outcome == "waiting" and (
        is_unresolved if claim.stage == "released" else claim.stage in ("review", "person")
    )
    if result.waiting_since is not None and not awaits_person:
        waited_seconds = result.waited_seconds + max(at - result.waiting_since, 0)
        result = replace(result, waited_seconds=waited_seconds, waiting_since=None)
    elif result.waiting_since is None and awaits_person:
        result = replace(result, waiting_since=at)
    if facts.pull_key or claim.stage == "review":
        result = replace(result, review_rounds=(result.review_rounds or 0) + claim.is_new_round)
    if result.seconds_to_pull is None and facts.pull_opened_at is not None:
        result = replace(result, seconds_to_pull=max(facts.pull_opened_at - result.claimed_at, 0))
    is_changed = outcome != result.outcome or not (result.kind == "work" and facts.pull_key == result.pull_key)
    return replace(
        result,
        kind="work",
        outcome=outcome,
        changed_at=at if is_changed else result.changed_at,
        epoch=claim.epoch,
        claim_key=claim.key or result.claim_key,
        is_released=claim.stage == "released",
        pull_key=facts.pull_key,
    )


def decide_outcome(result: ItemResult, facts: ResultFacts) -> ItemOutcome:
    claim, item = facts.claim, facts.item
    previous = result.outcome if is_same_claim(result, claim) else None
    if facts.pull_key and (
        facts.pull_state == "merged" or (result.outcome, result.pull_key) == ("merged", facts.pull_key)
    ):
        return "merged"
    if claim.stage == "working":
        return "working"
    if facts.pull_state == "closed":
        return "abandoned"
    if claim.stage != "released":
        return "abandoned" if previous == "abandoned" and claim.stage == "person" else "waiting"
    if previous == "completed":
        return "completed"
    if item is None or claim.delivered is None:
        return "abandoned"
    if not item.open:
        # Without the pull request in the mirror, nothing shows whether it was merged.
        is_accepted = facts.pull_state is None and (previous != "abandoned" or not facts.pull_key)
        return "completed" if item.state_type == "completed" and is_accepted else "abandoned"
    is_passed_on = bool(claim.delivered.hand_to) or not claim.delivered.review
    return "waiting" if is_passed_on and previous != "abandoned" else "abandoned"


def get_counted_account(result: ItemResult | None, period: int) -> ItemAccount:
    return (result.counted.get(period) if result else None) or ItemAccount(period=period)


def import_record(result: ItemResult | None, record: Record, *, is_shared: bool) -> tuple[ItemAccount, Spend] | None:
    """Return the counted account with `record` merged into it, and the spend that this adds. None if it adds nothing.

    `is_shared`: another fleet has spent on the item too, so only the share of the record's instance counts.
    """
    if is_shared and (usage := record.usage) and usage.share:
        record = replace(record, usage=replace(usage, total=usage.share))
    old = get_counted_account(result, record.usage.period if record.usage else 0)
    new = accounts.merge_record(old, record, is_hold_lifted=False)
    usd = new.total.usd - old.total.usd
    spend = Spend(
        usd=usd if usd >= MIN_USD else 0,
        tokens=new.total.tokens - old.total.tokens,
        runs=new.total.runs - old.total.runs,
    )
    is_running = bool(record.claim and record.claim.state == "active")
    if not spend.usd and (is_running or spend == Spend()):  # a run in progress may still report its cost
        return None
    return new, spend
