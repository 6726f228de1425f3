"""A pull request's changes, as a workspace reads them from git."""

from msgspec import Struct

MAX_PATCH_BYTES = 60_000
"""A longer patch is not returned, and a prompt lists only its files."""
MAX_DIFF_FILES = 3000


class FileDiff(Struct, frozen=True, kw_only=True):
    path: str
    old_path: str | None = None
    """Set if the file was renamed."""
    added_count: int | None = None
    deleted_count: int | None = None
    """Both count lines, and are None for a binary file."""
    line_ranges: tuple[tuple[int, int], ...] = ()
    """The first and the last line of each hunk, in the new version of the file."""


class PullDiff(Struct, frozen=True, kw_only=True):
    head: str
    merge_base: str
    files: tuple[FileDiff, ...] = ()
    """The first `MAX_DIFF_FILES` of the `file_count` changed files."""
    file_count: int = 0
    patch: str | None = None
    """None if it exceeds `MAX_PATCH_BYTES`."""
