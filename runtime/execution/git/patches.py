"""Reads the patch between two commits for a person. Memory use does not depend on the size of the changes."""

import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

import anyio.to_thread
from msgspec.structs import replace

from runtime.domain.model.patches import FilePatch, Patch
from runtime.domain.text import patch_parsing
from runtime.domain.text.patch_parsing import MAX_BYTES, MAX_FILE_BYTES, MAX_FILE_LINES, MAX_FILES, MAX_LINES
from runtime.execution.git.command import Git
from runtime.execution.git.diffs import DIFF_COMMAND

_COMMAND = (*DIFF_COMMAND, "--ignore-submodules=none")
_SECTION_START = b"\ndiff --git "
_MIN_SECTION_BYTES = 1024
"""Kept of each section even beyond `MAX_BYTES`, for its header."""


class _ChangedFile(NamedTuple):
    status: str
    """Git's letter."""
    paths: list[str]
    """The old and the new path of a renamed file, or else the only one."""
    added_count: int
    deleted_count: int
    is_binary: bool


class _SectionReader:
    """Keeps the start of each file's section. No line of a file's content starts a section, since it has a sign."""

    def __init__(self) -> None:
        self._sections = [bytearray()]
        self._tail = b"\n"
        self._remaining = MAX_BYTES
        self._limits = [0]

    def read_chunk(self, chunk: bytes) -> None:
        *ends, last = (self._tail + chunk).split(_SECTION_START)
        for end in ends:
            self._append_data(end + b"\n")
            self._remaining -= len(self._sections[-1])
            is_listed = len(self._sections) <= 2 * MAX_FILES
            self._limits.append(max(min(self._remaining, MAX_FILE_BYTES), _MIN_SECTION_BYTES) if is_listed else 0)
            self._sections.append(bytearray())
        self._append_data(last[: -len(_SECTION_START)])
        self._tail = last[-len(_SECTION_START) :]

    def _append_data(self, data: bytes) -> None:
        """One byte over the limit shows that the section is truncated."""
        self._sections[-1] += data[: self._limits[-1] + 1 - len(self._sections[-1])]

    def finish_sections(self) -> Iterator[tuple[bytes, int]]:
        """Return each section, with its limit in bytes."""
        self._append_data(self._tail)
        return zip(map(bytes, self._sections[1:]), self._limits[1:], strict=True)


async def read_patch(git: Git, start: str, end: str, secrets: Collection[str]) -> Patch:
    """Return the changes from the commit `start` to the commit `end`, with `secrets` masked."""
    listing, reader = await git.run(*_COMMAND, "--raw", "--numstat", "-z", start, end), _SectionReader()
    git = git.with_options("-c", "diff.suppressBlankEmpty=false")
    await git.run(*_COMMAND, "--patch", "--unified=3", start, end, stdout=reader.read_chunk)
    return await anyio.to_thread.run_sync(_build_patch, listing.data, reader, secrets)


def _build_patch(listing: bytes, reader: _SectionReader, secrets: Collection[str]) -> Patch:
    changed, sections = _parse_listing(listing), reader.finish_sections()
    files, remaining = list[FilePatch](), MAX_LINES
    for change in changed[:MAX_FILES]:
        data, max_bytes = next(sections)
        if change.status == "T":  # git shows a change of type as a deletion and an addition
            addition, addition_limit = next(sections)
            if len(data) <= max_bytes:
                data, max_bytes = data + addition, len(data) + addition_limit
        max_lines = min(remaining, MAX_FILE_LINES)
        file = patch_parsing.parse_file_patch(change.paths[-1], data, secrets, max_bytes=max_bytes, max_lines=max_lines)
        remaining -= sum(len(hunk.lines) for hunk in file.hunks)
        if change.status == "R":
            file = replace(file, status="renamed", old_path=patch_parsing.format_path(change.paths[0], secrets))
        files.append(
            replace(
                file, added_count=change.added_count, deleted_count=change.deleted_count, is_binary=change.is_binary
            )
        )
    return Patch(
        files=tuple(files),
        file_count=len(changed),
        added_count=sum(change.added_count for change in changed),
        deleted_count=sum(change.deleted_count for change in changed),
    )


def _parse_listing(listing: bytes) -> list[_ChangedFile]:
    """Parse the output of `--raw --numstat -z`: an entry for each file, then its counts in the same order."""
    fields, entries = iter(os.fsdecode(listing).split("\0")), list[tuple[str, list[str]]]()
    while (field := next(fields)).startswith(":"):
        status = field.rpartition(" ")[2][0]
        entries.append((status, [next(fields) for _ in range(2 if status == "R" else 1)]))
    changed = []
    for status, paths in entries:
        added, deleted, _ = field.split("\t", 2)
        is_binary = added == "-"
        changed.append(_ChangedFile(status, paths, *((0, 0) if is_binary else (int(added), int(deleted))), is_binary))
        for _ in range(3 if status == "R" else 1):  # a rename's paths follow its counts
            field = next(fields)
    return changed
