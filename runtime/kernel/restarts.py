"""When a crashed actor is started again, and which of its siblings with it."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from runtime.kernel.retry import RetryPolicy

Strategy = Literal["one-for-one", "rest-for-one", "all"]
_DOUBLINGS = 32


class Escalated(Exception):
    """A child crashed too often, so its supervisor fails in turn."""


class Restart(Struct, frozen=True, kw_only=True):
    backoff: float = 0.5
    """The first delay in seconds. It doubles with each crash in the window."""
    max_backoff: float = 60
    limit: int | None = None
    """Restarts allowed in the window before escalating. None never escalates."""
    window: float = 600

    def list_recent_crashes(self, crashes: Sequence[float], now: float) -> list[float]:
        """Return the times in `crashes` that lie in the window, limited to as many as can affect the delay."""
        return [at for at in crashes[-max(self.limit or 0, _DOUBLINGS) :] if now - at < self.window]

    def compute_delay(self, crash_count: int) -> float | None:
        """Return the delay in seconds after `crash_count` recent crashes, or None to escalate."""
        if self.limit is not None and crash_count > self.limit:
            return None
        return RetryPolicy(self.backoff, self.max_backoff).compute_delay(crash_count)


def list_restart_group[T](strategy: Strategy, children: Sequence[T], crashed: T) -> list[T]:
    """Return the `children` to restart after `crashed` has crashed, in their start order."""
    match strategy:
        case "one-for-one":
            return [crashed]
        case "rest-for-one":
            return list(children[children.index(crashed) :])
        case "all":
            return list(children)
