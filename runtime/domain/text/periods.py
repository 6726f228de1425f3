"""Parses the bounds of a report's period, and divides it into the hours, days or weeks of a time zone.

A `zone` of None is this machine's own. Each error is a `BoardmateError` that names the parameter and its value.
"""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from runtime.domain.errors import BoardmateError
from runtime.domain.text.durations import parse_duration

Interval = Literal["hour", "day", "week"]
MAX_INTERVALS = 1000
MIN_YEAR, MAX_YEAR = 2000, 2199
_INTERVAL_SECONDS: dict[Interval, int] = {"hour": 3600, "day": 86_400}
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d(?P<time>[T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|[+-]\d\d(:?\d\d)?)?)?", re.ASCII)
_OFFSET = re.compile(r"([+-])([01]\d):?([0-5]\d)", re.ASCII)
_EXAMPLES = "a duration such as 24h or 7d, today, yesterday, or a date such as 2027-01-31 or 2027-01-31T18:00"


def parse_time_zone(name: str) -> tzinfo | None:
    """Return the zone with the IANA name or the offset `name`, or None if `name` is empty."""
    if not (name := name.strip()):
        return None
    if match := _OFFSET.fullmatch(name):
        return timezone(int(f"{match[1]}1") * timedelta(hours=int(match[2]), minutes=int(match[3])))
    for spelling in (name, name.replace(" ", "_").title(), name.upper()):
        with suppress(ZoneInfoNotFoundError, ValueError, OSError):
            return ZoneInfo(spelling)
    raise BoardmateError(
        f"The time zone {name!r} is unknown; use a name such as Europe/Berlin, or an offset such as +02:00."
    )


def parse_bound(name: Literal["since", "until"], text: str, now: float, zone: tzinfo | None) -> float:
    """Return the Unix time that `text` means. A day is its start for `since`, and its end for `until`."""
    subject, text = f"{name} {text.strip()!r}", " ".join(text.upper().split())
    if text == "NOW":
        return now
    if text in ("TODAY", "YESTERDAY"):
        day = datetime.fromtimestamp(now, zone).date() - timedelta(days=text == "YESTERDAY")
        return _get_day_start(day + timedelta(days=name == "until"), zone)
    if re.fullmatch(r"@\d{9,10}(\.\d+)?", text, re.ASCII):
        return float(text[1:])
    if match := _ISO_TIME.fullmatch(text):
        try:
            value = datetime.fromisoformat(re.sub(r" (?=[Z+-])", "", text))
        except ValueError as error:
            raise BoardmateError(f"{subject} is not a valid date: {error}.") from None
        if not MIN_YEAR <= value.year <= MAX_YEAR:
            raise BoardmateError(f"{subject} must be in the years {MIN_YEAR} to {MAX_YEAR}.")
        if not match["time"]:
            return _get_day_start(value.date() + timedelta(days=name == "until"), zone)
        return value.timestamp() if value.tzinfo else _resolve_local_time(subject, value, zone)
    if re.fullmatch(r"\d{1,2}[./-]\d{1,2}([./-](\d{2}|\d{4})?)?( .*)?", text) and not re.search("[A-Z]", text):
        raise BoardmateError(f"{subject} is ambiguous, as the day or the month may be first; write it as YYYY-MM-DD.")
    if re.fullmatch(r"[\d.]+ ?(MO|MONTHS?|Y|YEARS?)( AGO)?", text):
        raise BoardmateError(f"{subject} is ambiguous, as months and years differ in length; use days, such as 30d.")
    try:
        return now - parse_duration(text.removesuffix(" AGO"))
    except ValueError as error:
        reason = str(error) if "at most" in str(error) else f"must be {_EXAMPLES}"
        raise BoardmateError(f"{subject} {reason}.") from None


def select_interval(seconds: float) -> Interval:
    return "hour" if seconds <= 3 * 86_400 else "day" if seconds <= 100 * 86_400 else "week"


def list_interval_starts(since: float, until: float, interval: Interval, zone: tzinfo | None) -> list[float]:
    """Return the start of each local hour, day or week in the period. The first may be before `since`."""
    if interval != "week" and (until - since) / _INTERVAL_SECONDS[interval] > MAX_INTERVALS:
        raise BoardmateError(
            f"The period has over {MAX_INTERVALS:,} {interval}s; shorten it, or use a longer interval."
        )
    first, starts = datetime.fromtimestamp(since, zone), []
    day = first.date() - timedelta(days=first.weekday() if interval == "week" else 0)
    start = first.replace(minute=0, second=0, microsecond=0).timestamp() if interval == "hour" else None
    start = _get_day_start(day, zone) if start is None else start
    while start < until:
        starts.append(start)
        day += timedelta(days=7 if interval == "week" else 1)
        start = start + 3600 if interval == "hour" else _get_day_start(day, zone)
    return starts


def format_local_time(timestamp: float, zone: tzinfo | None, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromtimestamp(timestamp, zone).strftime(pattern)


def _get_day_start(day: date, zone: tzinfo | None) -> float:
    return datetime.combine(day, time(), zone).timestamp()


def _resolve_local_time(subject: str, value: datetime, zone: tzinfo | None) -> float:
    first, second = (value.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    if first > second:
        raise BoardmateError(f"{subject} does not exist: the clocks went forward at that time.")
    if first < second:
        raise BoardmateError(
            f"{subject} is ambiguous: the clocks went back at that time. Add an offset, such as +01:00."
        )
    return first


def describe_missing_results(before: float, zone: tzinfo | None) -> str:
    """Return the warning for a report whose `incomplete_before` is `before`."""
    return f"Incomplete: this state directory may lack results before {format_local_time(before, zone)}."
