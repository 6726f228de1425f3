"""The state of an executor's circuit breaker."""

from msgspec import Struct


class ExecutorHealth(Struct, frozen=True, kw_only=True, omit_defaults=True):
    signature: str = ""
    message: str = ""
    items: tuple[str, ...] = ()
    """The distinct items whose consecutive runs failed with `signature`."""
    probes: int = 0
    probe_at: float | None = None
    """Set while the executor is paused."""
    reset_at: float | None = None
    """When the provider said that the spent quota resets."""
