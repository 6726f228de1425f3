"""Locates lines in a file's diff. GitLab's API gives a note's line numbers, but not its hunk."""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

MAX_HUNK_LINES = 40
MAX_HUNK_LINE_LENGTH = 500
_HUNK_HEADER = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)(?:,\d+)? @@")


class DiffLine(NamedTuple):
    text: str
    old_line: int | None = None
    """None for an added line and for a hunk's header."""
    new_line: int | None = None
    """None for a removed line and for a hunk's header."""


class FileDiff(Struct, frozen=True):
    old_path: str | None = None
    new_path: str | None = None
    diff: str | None = None
    """Empty for a binary file and for a diff that is too large."""

    def iterate_lines(self) -> Iterator[DiffLine]:
        old_line = new_line = -1
        for text in (self.diff or "").split("\n"):
            if header := _HUNK_HEADER.match(text):
                old_line, new_line = int(header[1]), int(header[2])
                yield DiffLine(text)
            elif old_line >= 0 and text.startswith((" ", "+", "-")):
                is_old, is_new = text[0] != "+", text[0] != "-"
                yield DiffLine(text, old_line if is_old else None, new_line if is_new else None)
                old_line, new_line = old_line + is_old, new_line + is_new

    def extract_hunk(self, old_line: int | None, new_line: int | None) -> str:
        """Return the end of the hunk, up to `new_line`, or else up to `old_line`. It is empty outside the diff."""
        hunk: deque[str] = deque(maxlen=MAX_HUNK_LINES)
        for line in self.iterate_lines():
            if not (line.old_line or line.new_line):
                hunk.clear()
            hunk.append(line.text[:MAX_HUNK_LINE_LENGTH])
            if (new_line and line.new_line == new_line) or (old_line and not new_line and line.old_line == old_line):
                return "\n".join(hunk)
        return ""


class Comparison(Struct, frozen=True):
    diffs: list[FileDiff] | None = None

    def find_file(self, new_path: str | None) -> FileDiff:
        return next((file for file in self.diffs or () if file.new_path == new_path), FileDiff())
