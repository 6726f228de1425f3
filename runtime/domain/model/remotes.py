"""The health of a git remote."""

from msgspec import Struct


class RemoteHealth(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The pushes that a remote has refused since the last one that it accepted."""

    signature: str = ""
    message: str = ""
    items: tuple[str, ...] = ()
    """The keys of the different items that were refused with `signature`."""
    is_forbidden: bool = False
    """The remote said that no push can succeed."""
    refused_at: float = 0
    probe_at: float | None = None
    """Set while the repository is paused: the earliest time at which one item may run in order to test it."""
    probe_key: str = ""
    """The item that may run although the repository is paused."""
