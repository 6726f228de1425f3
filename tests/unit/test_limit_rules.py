import pytest

from runtime.execution.limits.rules import (
    Capacity,
    DiskUsage,
    Gauge,
    get_disk_headroom,
    select_deletions,
    select_largest_consumer,
)


def list_shortages(*free_amounts):
    """The total is 1000, so the reserve is 100."""
    gauge, shortages = Gauge("disk", Capacity(1000, free_amounts[0])), []
    for free in free_amounts[1:]:
        gauge.update(Capacity(1000, free))
        shortages += [free] * gauge.is_low
    return shortages


def test_a_slow_decline_is_reported_at_the_reserve_and_after_each_further_quarter():
    assert list_shortages(*range(500, 40, -1)) == [101, 76, 58, 44]


def test_a_fast_decline_is_reported_before_it_reaches_the_reserve():
    assert list_shortages(900, 660, 420, 180) == [180]


def test_one_large_allocation_that_leaves_enough_is_no_shortage():
    assert list_shortages(900, 300, 300) == []


def test_a_host_that_stays_below_its_reserve_is_not_reported_for_small_changes():
    assert list_shortages(80, 78, 79, 77, 80, 78) == []


def test_a_shortage_is_reported_again_after_a_recovery():
    assert list_shortages(900, 50, 900, 90) == [50, 90]


def test_no_command_is_stopped_for_a_shortage_that_it_did_not_cause():
    assert select_largest_consumer({"a": 5, "b": 9}, 10) is None
    assert select_largest_consumer({"a": 15, "b": 30}, 10) == "b"


@pytest.mark.parametrize(
    ("total", "written", "expected"), [(900, 900, 100), (1001, 500, -1), (1001, 2, 98), (5000, 40, 60), (5000, 101, -1)]
)
def test_disk_headroom(total, written, expected):
    assert get_disk_headroom(DiskUsage(total=total, written=written), 1000) == expected


def test_only_as_many_large_files_are_deleted_as_restore_the_reserve():
    usage = DiskUsage(large_files={"small": 5, "second": 100, "first": 120, "third": 50})
    assert select_deletions(usage, Capacity(1000, 10)) == ["first", "second"]
    assert select_deletions(DiskUsage(large_files={"small": 5}), Capacity(1000, 10)) == []
