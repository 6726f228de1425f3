"""Parses and formats durations, such as `1h30m`."""

import re
from decimal import Decimal

from runtime.domain.model.settings import Duration

_MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_UNIT_NAMES = {
    "w": ("week", "weeks"),
    "d": ("day", "days"),
    "h": ("hr", "hrs", "hour", "hours"),
    "m": ("min", "mins", "minute", "minutes"),
    "s": ("sec", "secs", "second", "seconds"),
    "ms": ("millisecond", "milliseconds"),
}
_UNITS = {
    word: size for unit, size in {**_MILLISECONDS, "w": 7 * 86_400_000}.items() for word in (unit, *_UNIT_NAMES[unit])
}
_PART = re.compile(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*([a-z]+)\s*")
_DURATION = re.compile(f"(?:{_PART.pattern})+")
MAX_DURATION = 3650 * 86_400


def parse_duration(text: str) -> Duration:
    """Read `500ms`, `30 s`, `1.5h`, `1h30m` or `2d`. A `ValueError`'s message continues from the name of a key."""
    text = text.strip().lower()
    parts = _PART.findall(text) if len(text) <= 100 and _DURATION.fullmatch(text) else []
    sizes = [_UNITS.get(unit, 0) for _, unit in parts]
    if not parts or 0 in sizes or len(set(sizes)) < len(sizes):
        raise ValueError('must be a duration with a unit, such as "500ms", "30s", "15m", "1h30m" or "2d"')
    seconds = sum(Decimal(number) * _UNITS[unit] for number, unit in parts) / 1000
    if seconds > MAX_DURATION:
        raise ValueError(f"must be at most {format_duration(MAX_DURATION)}")
    return Duration(seconds)


def format_duration(seconds: float) -> str:
    """Return `seconds`, to the millisecond, in the form that `parse_duration` reads. A negative value is `0s`."""
    remainder = max(0, round(seconds * 1000))
    text = ""
    for unit, size in _MILLISECONDS.items():
        count, remainder = divmod(remainder, size)
        if count:
            text += f"{count}{unit}"
    return text or "0s"
