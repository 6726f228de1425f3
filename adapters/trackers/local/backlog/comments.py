"""The comments of a task. Each is `author:` and `created:` lines, followed by its body between two `---` lines.

Backlog.md rewrites the section when it adds a comment, and keeps only those three parts. So a comment's id is derived
from its `created` value, and the time of the fleet's last edit is in the body.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from adapters.trackers.local.backlog.sections import escape_markers, unescape_markers
from adapters.trackers.local.comments import (
    ACCOUNT,
    OPERATOR,
    PERSON,
    format_timestamp,
    get_shown_author,
    normalize_text,
)
from runtime.api import Comment

_DELIMITER = re.compile(r"^[^\S\n]*---[^\S\n]*$", re.M)
_RULE = re.compile(r"^([^\S\n]*)(?=-{3,}[^\S\n]*$)", re.M)
_ESCAPED_RULE = re.compile(r"^([^\S\n]*)-(?=-{3,}[^\S\n]*$)", re.M)
_METADATA = re.compile(r"^(author|created|index):[ \t]*(.*)\n?", re.I | re.M)
_ENCLOSED = re.compile(r"<!-- COMMENT:BEGIN -->\s*(.*?)<!-- COMMENT:END -->", re.S)
_EDIT_MARK = re.compile(r"\n*^<!-- edited (\S+) -->$", re.M)
_RECORD_LINE = re.compile(r"^(?:— 🤖 /\S+ )?<!-- boardmate:1 .* -->$", re.M)
_PRECISE_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z")


class Block(Struct, frozen=True):
    """A comment as it is in the file."""

    author: str
    created: str
    body: str

    @property
    def is_from_fleet(self) -> bool:
        is_operator = self.author == OPERATOR and '"operator":true' in self.body
        return (is_operator or self.author == ACCOUNT) and bool(_PRECISE_TIME.fullmatch(self.created))


def parse_time(text: str) -> float | None:
    """Return the Unix time for an ISO 8601 date, or None if `text` is not one. Without an offset, it is UTC."""
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(text)
        return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    return None


def parse_blocks(text: str) -> list[Block]:
    """Parse the text between the section's markers. Text that was typed between comments becomes a comment too."""
    text = normalize_text(text)
    if text.startswith("<!-- COMMENT:BEGIN -->"):  # the format of early releases
        pairs = (match[1].partition("\n\n") for match in _ENCLOSED.finditer(text))
        parts = [part for head, _, body in pairs for part in (head, _RULE.sub(r"\1-", body))]
    else:
        parts = _DELIMITER.split(text)
    blocks: list[Block] = []
    for head, body in zip(parts[::2], [*parts[1::2], ""], strict=False):
        metadata = {key.lower(): " ".join(value.split()) for key, value in _METADATA.findall(head)}
        block = Block(metadata.get("author", ""), metadata.get("created", ""), normalize_text(body))
        blocks += (build_typed_block(_METADATA.sub("", head) if body else head), *_extract_reply(block))
    return [block for block in blocks if block.body]


def build_typed_block(text: str) -> Block:
    """Return the comment for `text`, which a person typed without delimiters."""
    return Block("", "", _RULE.sub(r"\1-", escape_markers(text)))


def _extract_reply(block: Block) -> Iterator[Block]:
    """Yield `block`. If a person typed below the signature of the fleet's comment, yield that text separately."""
    records = list(_RECORD_LINE.finditer(block.body)) if block.is_from_fleet else []
    tail = block.body[records[-1].end() :] if records else ""
    if reply := normalize_text(_EDIT_MARK.sub("", tail)):
        mark = _EDIT_MARK.search(tail)
        yield replace(block, body=block.body[: records[-1].end()] + (mark[0] if mark else ""))
        yield Block("", "", reply)
    else:
        yield block


def format_blocks(blocks: Sequence[Block], *, is_spaced: bool) -> str:
    """With `is_spaced`, blank lines surround each `---`, as Backlog.md 2 writes it. Every release reads both forms."""

    def format_block(block: Block) -> str:
        metadata = (f"{key}: {value}" for key, value in (("author", block.author), ("created", block.created)) if value)
        return ("\n\n" if is_spaced else "\n").join(filter(None, ["\n".join(metadata), "---", block.body, "---"]))

    return "\n\n".join(map(format_block, blocks))


def build_new_block(blocks: Sequence[Block], body: str, now: float) -> Block:
    """Return the fleet's next comment. It is dated after its others in `blocks`, since the date is its id."""
    times = ((parse_time(block.created) or 0) + 0.0015 for block in blocks if block.is_from_fleet)
    return Block(get_shown_author(body), format_timestamp(max(now, max(times, default=0))), _escape_body(body))


def build_edited_block(block: Block, body: str, now: float) -> Block:
    if not block.is_from_fleet:
        return replace(block, body=_escape_body(body))
    return Block(
        get_shown_author(body), block.created, f"{_escape_body(body)}\n<!-- edited {format_timestamp(now)} -->"
    )


def _escape_body(body: str) -> str:
    """A rule of three hyphens would end the comment, so every rule gets one more. Backlog.md drops an empty comment."""
    return _RULE.sub(r"\1-", escape_markers(body)) or "(empty)"


def list_comment_ids(blocks: Sequence[Block]) -> list[str]:
    """Return each block's id: its time in milliseconds, after `p` for a person's, and a counter if that repeats."""
    ids, counts = [], Counter[str]()
    for block in blocks:
        stem = f"{'' if block.is_from_fleet else 'p'}{round((parse_time(block.created) or 0) * 1000)}"
        ids.append(f"{stem}-{counts[stem]}" if counts[stem] else stem)
        counts[stem] += 1
    return ids


def build_comments(blocks: Sequence[Block], item_id: str, url: str, mtime: float) -> tuple[Comment, ...]:
    comments, position = [], 0
    for block, comment_id, created_at in zip(
        blocks, list_comment_ids(blocks), _estimate_times(blocks, mtime), strict=True
    ):
        position = max(position + 1, round((parse_time(block.created) or 0) * 1000))
        author, body, updated_at = block.author.removeprefix("@") or PERSON, block.body, created_at
        if block.is_from_fleet:
            if mark := _EDIT_MARK.search(body):
                body, updated_at = _EDIT_MARK.sub("", body), max(parse_time(mark[1]) or 0, created_at)
            author, body = ACCOUNT, unescape_markers(_ESCAPED_RULE.sub(r"\1", body))
        comments.append(
            Comment(
                id=comment_id,
                item_id=item_id,
                author=author,
                body=body,
                position=position,
                created_at=created_at,
                updated_at=updated_at,
                author_can_write=True,
                url=url,
            )
        )
    return tuple(comments)


def _estimate_times(blocks: Sequence[Block], mtime: float) -> list[float]:
    """Return the time of each comment. A person's gets the latest time that its date and the file allow.

    Backlog.md may date a comment to the minute, and an answer must not be dated before its question.
    """
    times, limit = [], mtime
    for block in reversed(blocks):
        time = parse_time(block.created)
        if time is not None and block.is_from_fleet:
            limit = time
        elif time is not None:
            limit = min(limit, time + (0 if "." in block.created else 0.999 if time % 60 else 59.999))
        times.append(limit)
    earliest = 0.0
    return [
        earliest := (time if block.is_from_fleet else max(time, earliest))
        for block, time in zip(blocks, times[::-1], strict=True)
    ]
