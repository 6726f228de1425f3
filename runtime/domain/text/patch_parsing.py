"""Parses git's patch for one file, within the limits on what is shown."""

import re
from collections.abc import Collection

from runtime.domain.model.patches import FilePatch, FileStatus, Hunk
from runtime.domain.text.formatting import mask_secrets, reveal_invisible_characters

MAX_FILES = 300
MAX_LINES = 20_000
MAX_BYTES = 4 << 20
MAX_FILE_LINES = 2000
MAX_FILE_BYTES = 256 << 10
MAX_LINE_LENGTH = 2000
LIMITS = (
    f"A diff shows at most {MAX_FILES} files, {MAX_LINES:,} lines and {MAX_BYTES >> 20} MB; of one file, "
    f"{MAX_FILE_LINES:,} lines and {MAX_FILE_BYTES >> 10} KB; of one line, {MAX_LINE_LENGTH:,} characters."
)
MAX_PROTECTED_FILES = 20
MAX_PROTECTED_BYTES = 100_000
"""These two are lower, since the patch of unpushed protected changes is stored in the job."""
PROTECTED_LIMITS = (
    f"The diff of protected changes shows at most {MAX_PROTECTED_FILES} files and {MAX_PROTECTED_BYTES // 1000} KB, "
    "and no content that a person removed from the remote."
)
_MIN_SECRET_LINE_LENGTH = 16
_HUNK_HEADER = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)(?:,\d+)? @@")
_MODE_HEADER = re.compile(r"^(old|new|deleted file|new file) mode (\d+)$", re.MULTILINE)
_BINARY_HEADER = re.compile(r"^Binary files ", re.MULTILINE)


def format_path(path: str, secrets: Collection[str]) -> str:
    return reveal_invisible_characters(mask_secrets(path, secrets)).replace("\n", "⟨U+000A⟩")


def parse_file_patch(
    path: str, data: bytes, secrets: Collection[str], *, max_bytes: int, max_lines: int = MAX_FILE_LINES
) -> FilePatch:
    """Return the first `max_lines` lines and `max_bytes` bytes of the patch `data`, with the counts of those lines."""
    is_truncated = len(data) > max_bytes
    if is_truncated:  # a partial line could end inside a secret
        data = data[: data.rfind(b"\n", 0, max_bytes) + 1]
    text = mask_secrets(data.decode(errors="surrogateescape"), _list_secret_lines(secrets))
    raw_hunks = _split_hunks(text)
    hunks, remaining, has_invisible = [], max_lines, False
    for header, raw_lines in raw_hunks:
        kept = raw_lines[:remaining]
        remaining -= len(kept)
        is_truncated |= len(kept) < len(raw_lines) or any(len(line) > MAX_LINE_LENGTH + 1 for line in kept)
        lines = tuple(map(_format_line, kept))
        has_invisible |= any("⟨U+" in line for line in lines)
        if lines:
            old_start, new_start = int(header[1]), int(header[2])
            hunks.append(
                Hunk(header=_format_line(header.string), old_start=old_start, new_start=new_start, lines=lines)
            )
    modes = dict(_MODE_HEADER.findall(text))
    old_mode, new_mode = (
        modes.get("old") or modes.get("deleted file", ""),
        modes.get("new") or modes.get("new file", ""),
    )
    status: FileStatus = "modified" if bool(old_mode) == bool(new_mode) else "added" if new_mode else "deleted"
    shown_path = format_path(path, secrets)
    return FilePatch(
        path=shown_path,
        status=status,
        old_mode=old_mode,
        new_mode=new_mode,
        added_count=sum(line[0] == "+" for _, lines in raw_hunks for line in lines),
        deleted_count=sum(line[0] == "-" for _, lines in raw_hunks for line in lines),
        is_binary=bool(_BINARY_HEADER.search(text)),
        has_invisible_characters=has_invisible or "⟨U+" in shown_path,
        is_truncated=is_truncated,
        hunks=tuple(hunks),
    )


def _list_secret_lines(secrets: Collection[str]) -> list[str]:
    """Return `secrets`, and the lines of those that have several, since a patch puts a sign before each line."""
    lines = (line for secret in secrets for line in secret.splitlines() if len(line) >= _MIN_SECRET_LINE_LENGTH)
    return list(dict.fromkeys((*secrets, *lines)))


def _split_hunks(text: str) -> list[tuple[re.Match[str], list[str]]]:
    """Return each hunk's header and lines. A file whose type changed has a second file header among them."""
    hunks: list[tuple[re.Match[str], list[str]]] = []
    is_in_hunk = False
    for line in text.split("\n"):
        if is_in_hunk and line.startswith(("+", "-", " ", "\\")):
            hunks[-1][1].append(line)
        elif header := _HUNK_HEADER.match(line):
            hunks.append((header, []))
            is_in_hunk = True
        else:
            is_in_hunk = False
    return hunks


def _format_line(line: str) -> str:
    """A carriage return at the end is a usual line end, so it is shown without counting as an invisible character."""
    if len(line) > MAX_LINE_LENGTH + 1:
        return reveal_invisible_characters(line[: MAX_LINE_LENGTH + 1]) + "…"
    return reveal_invisible_characters(line.removesuffix("\r")) + "⟨CR⟩" * line.endswith("\r")
