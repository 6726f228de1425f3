"""Decides when the daily digest is due. Each calendar day of its time zone gets at most one."""

import re
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta, tzinfo

from msgspec import Struct

from runtime.domain.errors import BoardmateError, SettingsError
from runtime.domain.text.periods import parse_time_zone

_SCHEDULE = re.compile(r"(\d{1,2})(?::([0-5]\d))? ?(?:([ap])m)?(?: (.+))?", re.ASCII | re.IGNORECASE)
MAX_CLOCK_SKEW = 3600


class DigestSchedule(Struct, frozen=True):
    time_of_day: time
    zone: tzinfo | None
    """None is this machine's own."""
    zone_name: str
    """As `nudge.digest` has it."""

    def get_date(self, at: float) -> date:
        return datetime.fromtimestamp(at, self.zone).date()

    def get_next_time(self, after: float) -> float:
        """A time that daylight saving skips moves forward by the gap. Of a repeated time, the first counts."""
        days = (self.get_date(after) + timedelta(days=offset) for offset in (-1, 0, 1, 2))
        times = (datetime.combine(day, self.time_of_day, self.zone).timestamp() for day in days)
        return next(at for at in times if at > after)

    def is_same_day(self, first: float, second: float) -> bool:
        return self.get_date(first) == self.get_date(second)


def select_last_time(times: Iterable[float], now: float) -> float:
    """Return the latest of the recorded digest `times`, or 0. One from a clock that was far ahead is ignored."""
    return max((at for at in times if at <= now + MAX_CLOCK_SKEW), default=0)


def parse_schedule(text: str) -> DigestSchedule | None:
    """Parse `nudge.digest`, such as `08:30` or `6pm Europe/Berlin`. Return None if empty; raise `SettingsError`."""
    if not (text := " ".join(text.split())):
        return None
    match = _SCHEDULE.fullmatch(text)
    hour, minute, meridiem, zone_name = match.groups("") if match else ("0", "", "", "")
    if not (1 <= int(hour) <= 12 if meridiem else minute and int(hour) < 24):
        raise SettingsError(
            f"nudge.digest cannot be {text!r}; write a time of day and optionally a time zone, "
            'such as "08:30" or "08:30 Europe/Berlin"'
        )
    try:
        zone = parse_time_zone(zone_name)
    except BoardmateError as error:
        raise SettingsError(f"nudge.digest: {error}") from None
    hour_of_day = int(hour) % 12 + 12 * (meridiem.lower() == "p") if meridiem else int(hour)
    return DigestSchedule(time(hour_of_day, int(minute or 0)), zone, zone_name)
