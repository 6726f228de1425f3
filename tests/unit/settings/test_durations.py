import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.domain.text.durations import MAX_DURATION, format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"500ms": 0.5, "30 s": 30, "1h30m": 5400, " 1H 30M ": 5400, "1.5h": 5400, "2d": 172800, "10 minutes": 600}.items(),
)
def test_every_duration_format_is_parsed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "-5s", "1,5h", "1h30", "5x", "1m1m", "1e3s", "1 month", "9" * 50 + "d"])
def test_malformed_duration_is_rejected(text):
    with pytest.raises(ValueError, match="must be"):
        parse_duration(text)


def test_durations_are_formatted():
    assert [format_duration(s) for s in (5400, 0.25, 86401, 0, -3)] == ["1h30m", "250ms", "1d1s", "0s", "0s"]


@given(st.integers(0, MAX_DURATION * 1000))
def test_formatted_duration_round_trips(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == milliseconds / 1000


@given(st.text("0123456789.dhms ,-"))
def test_any_text_is_a_duration_or_a_clear_error(text):
    try:
        assert 0 <= parse_duration(text) <= MAX_DURATION
    except ValueError as error:
        assert str(error).startswith("must be")
