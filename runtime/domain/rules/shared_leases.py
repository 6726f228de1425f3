"""The shared lease: one heartbeat of a status issue renews all the active claims of an instance.

A claim names that issue, and has a long `Claim.lease`, which applies to every reader that cannot read the issue. The
issue's record lists each claim with the time since its last renewal. These rules keep two runs from overlapping:

- A reader's expiry is never earlier than one lease after a renewal that the tracker has applied.
- A holder counts only renewals that the tracker has confirmed, and sends none for a claim that has lapsed.
- A heartbeat repeats the entries that it does not renew, so that it shortens no lease.
"""

from collections.abc import Iterable, Mapping
from math import ceil

import msgspec
from msgspec.structs import replace

from runtime.domain.model.mirror import Entry
from runtime.domain.model.records import Claim, Renewal, Status, Usage
from runtime.domain.model.repositories import split_item_id
from runtime.domain.rules.claims import LEASE_MARGIN

MAX_LEASE_COUNT = 20
"""`Claim.lease` of a shared claim, in leases. It exceeds a default status cycle, whose end also causes an edit."""
RENEWAL_FRACTION = 1 / 3
"""The fraction of its lease after which a claim is renewed."""
FALLBACK_FRACTION = 1 / 2
"""The fraction after which a shared claim's comment is edited, because no heartbeat has renewed it."""
MAX_RENEWALS_BYTES = 12_000
"""The part of a status record that `Status.renewals` may take: over 200 entries."""
_AGE_BYTES = 8
"""Reserved in each entry for the digits that `Renewal.age` gains in later heartbeats."""


def get_status(claim: Claim, issue: Entry | None) -> Status | None:
    """Return the status in `issue`, which `claim` names, if the holder of `claim` wrote it."""
    status = issue.record.status if issue and issue.record else None
    return status if status and status.instance == claim.instance else None


def find_renewal(claim: Claim, item_id: str, status: Status) -> Renewal | None:
    """A fleet that has the repository as one of several qualifies `item_id`, and the entries do not."""
    name = split_item_id(item_id)[0], claim.epoch
    return next((renewal for renewal in status.renewals if (renewal.item_id, renewal.epoch) == name), None)


def get_renewed_at(claim: Claim, item_id: str, issue: Entry | None) -> float:
    """Return when `claim` was last edited or renewed by `issue`, by the holder's clock."""
    status = get_status(claim, issue)
    renewal = status and find_renewal(claim, item_id, status)
    return max(claim.at, status.at - renewal.age) if status and renewal else claim.at


def compute_lease_start(claim: Claim, item_id: str, issue: Entry) -> float:
    """Return an upper bound on when `issue` last renewed `claim`, by the tracker's clock.

    The issue's update time is such a bound, even if a person has removed the record or saved an outdated one, or it
    omits a renewal whose response was lost. Later heartbeats and a successor also advance that time, so the holder's
    own time counts once the record shows that `claim` has lapsed, or the issue is closed.
    """
    if (status := get_status(claim, issue)) is None:
        return issue.item.updated_at
    renewed_at, lease = get_renewed_at(claim, item_id, issue), claim.renewal_lease
    if issue.item.open and status.at - renewed_at <= lease * LEASE_MARGIN:
        return issue.item.updated_at
    # A slow response makes `clock_offset` too small, hence the allowance.
    return min(issue.item.updated_at, renewed_at + status.clock_offset + lease * RENEWAL_FRACTION)


def build_renewals(
    previous: Iterable[Renewal], elapsed: float, usages: Mapping[tuple[str, int], Usage | None]
) -> tuple[Renewal, ...]:
    """Return the entries of a heartbeat: `previous`, `elapsed` seconds older, with the claims in `usages` renewed.

    `usages` is by item id and epoch. A claim is not renewed if its entry would exceed `MAX_RENEWALS_BYTES`.
    """
    aged = (replace(renewal, age=ceil((renewal.age + elapsed) * 1000) / 1000) for renewal in previous)
    renewals = {(renewal.item_id, renewal.epoch): renewal for renewal in aged}
    byte_count = sum(map(_count_bytes, renewals.values()))
    for name, usage in usages.items():
        renewal = Renewal(*name, 0, usage.period, usage.total, usage.share) if usage else Renewal(*name, 0)
        growth = _count_bytes(renewal) - (_count_bytes(renewals[name]) if name in renewals else 0)
        if byte_count + growth <= MAX_RENEWALS_BYTES:
            renewals[name], byte_count = renewal, byte_count + growth
    return tuple(renewals.values())


def find_usage(claim: Claim, item_id: str, issue: Entry | None) -> Usage | None:
    """Return the item's spend as of the last renewal of `claim` in `issue`."""
    status = get_status(claim, issue)
    if not (renewal := status and find_renewal(claim, item_id, status)):
        return None
    return Usage(instance=claim.instance, period=renewal.period, total=renewal.total, share=renewal.share)


def _count_bytes(renewal: Renewal) -> int:
    return len(msgspec.json.encode(replace(renewal, age=0))) + _AGE_BYTES + 1
