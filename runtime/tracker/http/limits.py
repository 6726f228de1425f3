"""Client-side rate limiting for one credential."""

from collections import deque
from collections.abc import Callable, Sequence
from math import ceil, inf
from typing import NamedTuple

import anyio

from runtime.domain.errors import RateLimited

MAX_RATE_LIMIT_WAIT = 3.0
"""The longest time, in seconds, that a request waits. A longer delay raises `RateLimited`."""
MAX_PAUSE = 3600.0


class Window(NamedTuple):
    """A limit of `writes` write requests in any interval of `seconds`."""

    writes: int
    seconds: float


class RateLimiter:
    def __init__(self, tracker_name: str, windows: Sequence[Window]) -> None:
        self._tracker_name = tracker_name
        self._windows = windows
        self._write_times: deque[float] = deque(maxlen=max((window.writes for window in windows), default=0))
        self._paused_until: dict[str, float] = {}
        """By route. The entry "" pauses every route."""

    def pause(self, seconds: float, route: str = "") -> None:
        now = anyio.current_time()
        self._paused_until = {name: until for name, until in self._paused_until.items() if until > now}
        self._paused_until[route] = max(self._paused_until.get(route, -inf), now + min(seconds, MAX_PAUSE))

    async def acquire(self, is_write: bool) -> None:
        """Wait until the credential may send a request, and count it if `is_write`."""
        await self._wait_until(lambda: self._get_next_send_time(is_write), "")
        if is_write:
            self._write_times.append(anyio.current_time())

    async def wait_for_route(self, route: str) -> None:
        await self._wait_until(lambda: self._paused_until.get(route, -inf), route)

    async def _wait_until(self, get_send_time: Callable[[], float], route: str) -> None:
        deadline = anyio.current_time() + MAX_RATE_LIMIT_WAIT
        while (send_time := get_send_time()) > (now := anyio.current_time()):
            if send_time > deadline:
                subject = f"tracker {self._tracker_name}" + (f" for {route}" if route else "")
                delay = send_time - now
                raise RateLimited(f"The rate limit of {subject} allows more in {ceil(delay)} s.", delay, route)
            await anyio.sleep_until(send_time)

    def _get_next_send_time(self, is_write: bool) -> float:
        full_windows = [window for window in self._windows if is_write and len(self._write_times) >= window.writes]
        window_ends = [self._write_times[-window.writes] + window.seconds for window in full_windows]
        return max([self._paused_until.get("", -inf), *window_ends])
