import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.domain.text.titles import (
    AnnouncementTitle,
    StatusTitle,
    compute_next_estimate,
    format_announcement_title,
    format_estimate,
    format_status_title,
    parse_title,
    read_estimate,
)

prefixes = st.from_regex(r"[A-Z][A-Z0-9-]{0,9}", fullmatch=True)


def test_title_and_estimate_formats():
    assert format_status_title("IMP", "Implementation", 3) == "[IMP] Status: Implementation (Cycle 3)"
    assert format_announcement_title("OPS", "CI is\ndown", 255) == "[OPS] Announce: CI is down"
    assert format_estimate(2.5) == "Estimated Cycle Interval: 3s"


@pytest.mark.parametrize(
    ("title", "parsed"),
    [
        ("[IMP-2] Status: Docs (Cycle 7)", StatusTitle("IMP-2", "Docs", 7)),
        (" [ imp ]status :Docs(cycle  007 ) ", StatusTitle("imp", "Docs", 7)),
        ("[A] Status: B (Cycle 1) (Cycle 2)", StatusTitle("A", "B (Cycle 1)", 2)),
        ("[A] ANNOUNCE: [B] Status: C (Cycle 1)", AnnouncementTitle("A", "[B] Status: C (Cycle 1)")),
        ("Re: [A] Announce: b", None),
        ("[ ] Announce: b", None),
        ("[A] Status: B", None),
        ("[A] Status: B (Cycle -1)", None),
        pytest.param(f"[A] Status: B (Cycle {'9' * 5000})", None, id="absurd number"),
    ],
)
def test_parse_title(title, parsed):
    assert parse_title(title) == parsed


@given(prefixes, st.text(), st.integers(0, 10**12), st.integers(30, 255))
def test_formatted_titles_round_trip(prefix, text, cycle, size):
    status = parse_title(format_status_title(prefix, text, cycle))
    assert (status.prefix, status.cycle) == (prefix, cycle)
    title = format_announcement_title(prefix, text, size)
    assert len(title.encode()) <= size
    assert parse_title(title).prefix == prefix


@pytest.mark.parametrize(
    ("suffix", "seconds"),
    [
        *((": 300s", 300), ("**: 300s", 300), (":** `300` seconds", 300), (" | 300 |", 300), (": 14,400s", 14_400)),
        *((": 1.5h", 5400), (": 5 min", 300), (": 300ms", None), (": soon", None), (": -5s", None)),
        (f": {'9' * 50}s", None),
    ],
)
def test_read_estimate(suffix, seconds):
    assert read_estimate(f"# State\r\n- **estimated cycle Interval{suffix}\r\nNext") == seconds


@pytest.mark.parametrize(
    ("previous", "actual", "estimate"),
    [(100, 200, 110), (100, 105, 101), (5, 0, 5), (15, 0, 14), (0, 0, 1), (10, -99, 9)],
)
def test_next_estimate(previous, actual, estimate):
    assert compute_next_estimate(previous, actual) == estimate


@given(st.integers(1, 10**11), st.integers(1, 10**11))
def test_estimates_are_exact_and_round_trip(previous, actual):
    estimate = compute_next_estimate(previous, actual)
    assert -5 < 10 * estimate - (9 * previous + actual) <= 5
    assert read_estimate(format_estimate(estimate)) == estimate
