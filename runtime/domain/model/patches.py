"""A diff as a person reads it: secrets are masked, and invisible characters are written as `⟨U+202E⟩`."""

from typing import Literal

from msgspec import Struct

FileStatus = Literal["added", "deleted", "modified", "renamed"]


class Hunk(Struct, frozen=True, kw_only=True):
    header: str
    """The `@@` line."""
    old_start: int
    new_start: int
    lines: tuple[str, ...]
    """Each starts with `+`, `-` or a space, or with a backslash for git's remark about a missing newline."""


class FilePatch(Struct, frozen=True, kw_only=True):
    path: str
    old_path: str | None = None
    """Set if the file was renamed."""
    status: FileStatus = "modified"
    old_mode: str = ""
    new_mode: str = ""
    """Both are octal, and are empty unless the patch names them."""
    added_count: int = 0
    deleted_count: int = 0
    is_binary: bool = False
    has_invisible_characters: bool = False
    is_truncated: bool = False
    """`hunks` lacks lines, or parts of lines."""
    hunks: tuple[Hunk, ...] = ()


class Patch(Struct, frozen=True, kw_only=True):
    files: tuple[FilePatch, ...] = ()
    file_count: int = 0
    """Like the two line counts, it includes the files that `files` omits."""
    added_count: int = 0
    deleted_count: int = 0

    @property
    def is_complete(self) -> bool:
        """True if it shows the content of every change."""
        return len(self.files) == self.file_count and not any(
            file.is_truncated or file.is_binary for file in self.files
        )
