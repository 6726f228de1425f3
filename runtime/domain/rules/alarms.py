"""What the watchdog announces, given what is failing."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from runtime.domain.model.labels import Priority
from runtime.domain.rules.status import Cycle
from runtime.domain.text.titles import read_estimate

MIN_FAILED_RUNS, MIN_FAILED_ITEMS, MIN_CRASHES = 3, 2, 5
SILENCE_EXPIRY = 7 * 86400
"""Seconds of silence after which an agent counts as removed, and raises no alarm."""


class Alarm(Struct, frozen=True):
    priority: Priority
    message: str
    body: str


def is_failing(streak: Sequence[str]) -> bool:
    """`streak` lists the item of each run since the agent's last success. Failures on one item do not count."""
    return len(streak) >= MIN_FAILED_RUNS and len(set(streak)) >= MIN_FAILED_ITEMS


def is_silent(cycle: Cycle, now: float) -> bool:
    """Return True if an open status issue has missed its heartbeats or, if another tool wrote it, two cycles."""
    item = cycle.entry.item
    if not item.open or now - item.updated_at > SILENCE_EXPIRY:
        return False
    if cycle.status:
        return now >= cycle.expires_at
    estimate = read_estimate(item.body)
    return estimate is not None and now - item.updated_at > 2 * estimate


def has_cycle_gap(cycle: Cycle, now: float) -> bool:
    """Return True if another tool's current cycle follows a gap in its cycle numbers."""
    item = cycle.entry.item
    return cycle.after_gap and cycle.status is None and item.open and now - item.created_at < SILENCE_EXPIRY


def build_agent_alarms(problems: Mapping[str, str]) -> dict[str, Alarm]:
    """Return the alarms by condition key. `problems` describes what is wrong with each prefix."""
    body = "\n".join(f"- {prefix} {why}." for prefix, why in sorted(problems.items())[:50])
    if len(problems) > 1:
        return {"down:several": Alarm("Critical", "Several agents are down", body)}
    return {f"down:{prefix.casefold()}": Alarm("High", f"{prefix} {why}", body) for prefix, why in problems.items()}
