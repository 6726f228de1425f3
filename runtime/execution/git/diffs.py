"""Reads the difference between a branch and its merge base. Memory use does not depend on the size of the patch."""

import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from runtime.domain.model.diffs import MAX_DIFF_FILES, MAX_PATCH_BYTES, FileDiff, PullDiff
from runtime.execution.git.command import Git

DIFF_COMMAND = ("diff-tree", "-r", "--find-renames", "--no-ext-diff", "--no-textconv")
_HUNK_HEADER = re.compile(rb"@@ -[\d,]+ \+(\d+)(?:,(\d+))? @@")
_MAX_HEADER_BYTES = 16_384
_MAX_HUNKS = 200_000


class _PatchReader:
    """Collects the start of a patch, and the line ranges of each of its files."""

    def __init__(self) -> None:
        self.start = bytearray()
        self.ranges_by_file: list[list[tuple[int, int]]] = []
        self._partial_line = self._file_header = b""
        self._hunk_count = 0

    def read_chunk(self, chunk: bytes) -> None:
        if len(self.start) <= MAX_PATCH_BYTES:
            self.start += chunk
        *lines, rest = (self._partial_line + chunk).split(b"\n")
        self._partial_line = rest[:_MAX_HEADER_BYTES]
        for line in lines:
            # A file whose type changed has two sections with the same header.
            if line.startswith(b"diff --git ") and line != self._file_header:
                self._file_header = line
                self.ranges_by_file.append([])
            elif (hunk := _HUNK_HEADER.match(line)) and hunk[2] != b"0" and self._hunk_count < _MAX_HUNKS:
                self._hunk_count += 1
                self.ranges_by_file[-1].append((int(hunk[1]), int(hunk[1]) + int(hunk[2] or 1) - 1))


async def read_diff(git: Git, head: str, base: str) -> PullDiff | None:
    """Return the changes of `head` since its merge base with `base`, or None if they have none."""
    if not (merge_base := await git.find_merge_base(head, base)):
        return None
    files = list(_parse_numstat((await git.run(*DIFF_COMMAND, "--numstat", "-z", merge_base, head)).text))
    reader = _PatchReader()
    # By default, git writes a non-ASCII path in octal escapes, which no review comment's path would match.
    git = git.with_options("-c", "core.quotePath=false")
    await git.run(*DIFF_COMMAND, "--patch", "--unified=3", merge_base, head, stdout=reader.read_chunk)
    pairs = zip(files[:MAX_DIFF_FILES], reader.ranges_by_file, strict=False)
    return PullDiff(
        head=head,
        merge_base=merge_base,
        files=tuple(replace(file, line_ranges=tuple(ranges)) for file, ranges in pairs),
        file_count=len(files),
        patch=reader.start.decode(errors="replace") if len(reader.start) <= MAX_PATCH_BYTES else None,
    )


def _parse_numstat(output: str) -> Iterator[FileDiff]:
    fields = iter(os.fsencode(output).decode(errors="replace").split("\0")[:-1])
    for field in fields:
        added, deleted, path = field.split("\t", 2)
        old_path = None if path else next(fields)
        yield FileDiff(
            path=path or next(fields),
            old_path=old_path,
            added_count=None if added == "-" else int(added),
            deleted_count=None if deleted == "-" else int(deleted),
        )
