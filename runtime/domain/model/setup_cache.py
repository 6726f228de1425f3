"""The prepared result of a repository's `setup`, from which workspaces start."""

from typing import Literal

from msgspec import Struct

SetupStage = Literal["running", "waiting"]
"""A new workspace runs `setup`, or waits while another one does."""


class CacheEntry(Struct, frozen=True, kw_only=True):
    """Describes one prepared result. Its times are Unix times."""

    id: str = ""
    key: str
    """See `compute_setup_key`."""
    repo: str
    base: str
    commit: str
    """The commit of `base` that is checked out."""
    setup_at: float
    """When `setup` started. A result that was moved to a later commit keeps this time."""
    expires_at: float
    used_at: float = 0
    size: int = 0
    """In bytes."""
    hit_count: int = 0
    """The workspaces that started from it without running `setup`."""
    is_discarded: bool = False


class SetupWait(Struct, frozen=True, kw_only=True):
    """A run that has no workspace yet, because `setup` has not ended."""

    item_key: str
    """Empty for a scheduled run."""
    agent: str
    repo: str
    stage: SetupStage
    since: float
