"""The titles of status issues and announcements, and the estimate in a status body. Other tools write them too."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from msgspec import Struct

from runtime.domain.errors import BoardmateError
from runtime.domain.text.formatting import remove_invisible_characters, truncate_to_line

_TITLE = re.compile(r"\[([^\[\]]+)\] ?(status|announce) ?: ?(.*)", re.I)
_CYCLE = re.compile(r"\( ?cycle ?#?([0-9]{1,15}) ?\)\Z", re.I)
_ESTIMATE = re.compile(
    r"estimated\s++cycle\s++interval[\s*_`:=|~≈]*+([0-9]{1,3}(?:,[0-9]{3}){1,3}|[0-9]{1,12})(\.[0-9]{1,9})?"
    r"(?![0-9]|[.,][0-9])[ \t*_`]*+([a-z]*+)",
    re.I,
)
_UNITS = {
    name: seconds
    for names, seconds in (
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hr", "hrs", "hour", "hours"), 3600),
    )
    for name in names
}


class StatusTitle(Struct, frozen=True):
    prefix: str
    role: str
    cycle: int


class AnnouncementTitle(Struct, frozen=True):
    prefix: str
    message: str


def format_status_title(prefix: str, role: str, cycle: int) -> str:
    return f"[{prefix}] Status: {' '.join(role.split())} (Cycle {cycle})"


def format_announcement_title(prefix: str, message: str, max_bytes: int) -> str:
    head = f"[{prefix}] Announce: "
    available = max_bytes - len(head.encode())
    if available < 0:
        raise BoardmateError(f"The prefix {prefix} leaves no room for a message in a title of {max_bytes} bytes.")
    return (head + truncate_to_line(message, available)).rstrip()


@lru_cache(maxsize=512)
def parse_title(title: str) -> StatusTitle | AnnouncementTitle | None:
    """The prefix is returned as written, so compare it with `normalize_name`."""
    found = _TITLE.fullmatch(" ".join(remove_invisible_characters(title).split())) if "[" in title else None
    if not found or not (prefix := found[1].strip()):
        return None
    if found[2].casefold() == "announce":
        return AnnouncementTitle(prefix, found[3])
    cycle = _CYCLE.search(found[3])
    return StatusTitle(prefix, found[3][: cycle.start()].strip(), int(cycle[1])) if cycle else None


def format_estimate(seconds: float) -> str:
    return f"Estimated Cycle Interval: {_round_seconds(Fraction(seconds))}s"


def read_estimate(body: str) -> int | None:
    """Return the first estimate in `body`, in seconds."""
    for number, decimals, unit in map(re.Match.groups, _ESTIMATE.finditer(body)):
        if unit.lower() in _UNITS:
            return _round_seconds(Fraction(number.replace(",", "") + (decimals or "")) * _UNITS[unit.lower()])
    return None


def compute_next_estimate(previous: float, actual: float) -> int:
    """A negative `actual`, from a clock that went backwards, counts as 0."""
    return _round_seconds((9 * Fraction(str(previous)) + Fraction(str(max(actual, 0)))) / 10)


def _round_seconds(seconds: Fraction) -> int:
    return max(math.floor(seconds + Fraction(1, 2)), 1)
