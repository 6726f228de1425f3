"""The stored times of the daily digest. The digest's actor writes them, and the status issues pass them on."""

from collections.abc import Callable, MutableMapping
from typing import Any

import msgspec


class DigestTimes(msgspec.Struct, frozen=True, kw_only=True):
    """A time is 0 until it is known."""

    cursor: float = 0
    """Up to this time, the schedule is handled."""
    reported_until: float = 0
    """The next digest's period begins at this time."""
    sent_at: float = 0


class DigestLog:
    def __init__(self, open_values: Callable[[str], MutableMapping[str, Any]]) -> None:
        self._values = open_values("digest")

    def get_times(self) -> DigestTimes:
        return msgspec.convert(self._values.get("times", {}), DigestTimes)

    def store_times(self, times: DigestTimes) -> None:
        if times != self.get_times():
            self._values["times"] = times
