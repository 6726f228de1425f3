"""Limits how much of the event loop one process's output may take. A process that writes faster blocks on its pipe."""

import anyio
import anyio.lowlevel

READ_RATE = 200
"""Reads per second from one stream, each of up to 64 KB."""
_BURST_DURATION = 5
_MIN_DELAY = 0.02


class Throttle:
    """A token bucket that allows `rate` steps per second, after a burst of five seconds' worth."""

    def __init__(self, rate: float = READ_RATE) -> None:
        self._interval = 1 / rate
        self._due_at = -float("inf")

    async def acquire(self) -> None:
        """Take one token. This always yields to other tasks, which a read from a full buffer does not."""
        now = anyio.current_time()
        self._due_at = max(self._due_at, now - _BURST_DURATION) + self._interval
        if (delay := self._due_at - now) >= _MIN_DELAY:
            await anyio.sleep(delay)
        else:
            await anyio.lowlevel.checkpoint()
