"""When a git remote that refuses pushes pauses its repository, and how the pause is tested and described.

Finished work tests a paused remote at no cost, because its push is retried. If there is none, one item at a time is
admitted as a probe, at most once in `PROBE_INTERVAL`. Its work then waits as finished work does.
"""

from collections.abc import Collection

from msgspec.structs import replace

from runtime.domain.model.jobs import Job
from runtime.domain.model.remotes import RemoteHealth
from runtime.domain.rules.escalation import MAX_DELAY, PAUSE_ITEM_COUNT
from runtime.domain.rules.lifecycle import FINAL_PHASES, WAITING_PHASES
from runtime.domain.text.formatting import compute_problem_signature, truncate_text

PROBE_INTERVAL = MAX_DELAY
PAUSE_EXPIRY = 24 * 3600
"""Seconds after the last refusal at which a pause ends, if no item is left that could test it."""
MAX_MESSAGE = 2000


def apply_refusal(health: RemoteHealth, key: str, message: str, now: float, *, is_forbidden: bool) -> RemoteHealth:
    """Return `health` after the remote has refused the push of the item `key` with `message`."""
    signature, is_paused = compute_problem_signature("workspace", message), health.probe_at is not None
    if signature != health.signature and is_paused and not is_forbidden:
        return health  # the refusal is that item's own, and does not show that the cause of the pause has gone
    items = tuple(dict.fromkeys((*(health.items if signature == health.signature else ()), key)))[:PAUSE_ITEM_COUNT]
    is_paused = is_paused or is_forbidden or len(items) == PAUSE_ITEM_COUNT
    return RemoteHealth(
        signature=signature,
        message=truncate_text(message, MAX_MESSAGE),
        items=items,
        is_forbidden=is_forbidden,
        refused_at=now,
        probe_at=now + PROBE_INTERVAL if is_paused else None,
        probe_key="" if key == health.probe_key else health.probe_key,
    )


def apply_probe(health: RemoteHealth, key: str, now: float) -> RemoteHealth:
    return replace(health, probe_key=key, probe_at=now + PROBE_INTERVAL)


def needs_probe(health: RemoteHealth, jobs: Collection[Job]) -> bool:
    """Return True if none of the repository's `jobs` will reach a push without help."""
    return all(
        job.phase in (*WAITING_PHASES, *FINAL_PHASES) or (job.phase == "suspended" and job.key != health.probe_key)
        for job in jobs
    )


def describe_pause(name: str, health: RemoteHealth) -> str:
    cause = "refuses every push" if health.is_forbidden else f"has rejected {PAUSE_ITEM_COUNT} items' pushes alike"
    return f"the repository {name} is paused, as its remote {cause}"


def describe_remedy(health: RemoteHealth) -> str:
    if health.is_forbidden:
        return (
            "Unarchive the repository, or allow the fleet's account to push to the branches `boardmate/*` and to "
            "open pull requests. Then run `boardmate retry`, or wait for the next try."
        )
    return (
        "Change the remote's rule or hook, then run `boardmate retry` or wait for the next try. If the work itself is "
        "at fault, say what to change in a comment on one of the items, and run `boardmate retry ITEM`."
    )
