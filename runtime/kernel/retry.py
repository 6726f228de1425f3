"""The exponential backoff that every retry loop uses."""

from msgspec import Struct

_MAX_EXPONENT = 32


class RetryPolicy(Struct, frozen=True):
    """Delays, in seconds, that start at `initial_delay` and grow by `multiplier` up to `max_delay`."""

    initial_delay: float
    max_delay: float
    multiplier: float = 2

    def compute_delay(self, failure_count: int, jitter: float = 0) -> float:
        """Return the delay after `failure_count` consecutive failures. `jitter`, from 0 to 1, adds up to 25%."""
        delay = self.initial_delay * self.multiplier ** min(failure_count - 1, _MAX_EXPONENT)
        return min(delay, self.max_delay) * (1 + jitter / 4)
