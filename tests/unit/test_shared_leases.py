"""The entries of a heartbeat, and the expiry that readers derive from them."""

import pytest
from msgspec.structs import replace

from runtime.domain.model.items import Item
from runtime.domain.model.mirror import Entry
from runtime.domain.model.records import Claim, Counters, Record, Renewal, SharedLease, Status, Usage
from runtime.domain.rules import shared_leases
from runtime.domain.text import signature

CLAIM = Claim(instance="one", prefix="IMP", epoch=2, state="active", lease=1800, shared=SharedLease("9", 90), at=100)


def build_issue(*renewals, instance="one", state_type="started"):
    """The holder's clock is 5,000 s behind the tracker's. It wrote at 1,000, and the issue was last updated later."""
    status = Status(instance=instance, lease=90, at=1000, started=0, clock_offset=5000, renewals=renewals)
    item = Item(id="9", identifier="9", title="Status", state="", state_type=state_type, updated_at=6200)
    return Entry(tracker="main", item=item, record=Record(key="status", status=status))


@pytest.mark.parametrize(
    ("issue", "expected_start"),
    [
        (build_issue(Renewal("4", 2, 0)), 6200),
        (build_issue(Renewal("4", 2, 0), state_type="completed"), 6030),
        (build_issue(Renewal("4", 2, 60)), 6200),
        (build_issue(Renewal("4", 2, 85)), 5945),
        (build_issue(Renewal("4", 1, 0), Renewal("5", 2, 0)), 5130),
        (build_issue(Renewal("4", 2, -1e9)), 6200),
        (build_issue(Renewal("4", 2, 0), instance="two"), 6200),
        (replace(build_issue(), record=None), 6200),
    ],
    ids=["renewed", "closed", "not renewed", "lapsed", "not listed", "forged time", "another instance", "no record"],
)
@pytest.mark.parametrize("item_id", ["4", "4@101"])
def test_the_start_of_the_lease(issue, expected_start, item_id):
    assert shared_leases.compute_lease_start(CLAIM, item_id, issue) == expected_start


def test_a_full_record_keeps_its_entries_and_fits_in_a_post():
    usage = Usage(instance="one", total=Counters(12.345678, 1_234_567, 2, 3600))
    usages = {(str(number), 1): usage for number in range(1000, 1500)}
    first = shared_leases.build_renewals((), 0, usages)
    second = shared_leases.build_renewals(first, 12345.6789, {("7", 1): usage, ("1000", 1): usage})
    assert 200 <= len(first) < len(usages)
    assert [renewal.age for renewal in second[: len(first)]] == [0] + [12345.679] * (len(first) - 1)
    record = build_issue(*second).record
    assert signature.parse_post(signature.sign_post("", "imp", record, hidden=True, max_length=60_000)).record == record
