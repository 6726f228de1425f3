"""Parses and formats the comments of a board file.

The fleet's comments are enclosed by an opening and an end mark. Any other text is a person's, and gets the next unused
number. Each write first adds an end mark to such text, which makes its id and date permanent.
"""

import re
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec import Struct

from adapters.trackers.local.front_matter import MalformedFile
from runtime.domain.text import signature
from runtime.domain.text.formatting import normalize_spaces

ACCOUNT = "boardmate"
PERSON = "person"
OPERATOR = "operator"
_SPACE = r"[^\S\r\n]"
HEADING = re.compile(rf"^#{{1,2}}{_SPACE}+comments:?{_SPACE}*\r?$", re.I | re.M)

_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"
MARK = re.compile(
    r"^<!-- (?:comment (?P<opens>p?\d{1,9}) \((?P<size>\d{1,9}):(?P<sum>[0-9a-f]{8})\)"
    rf"|end of comment (?P<ends>p?\d{{1,9}}), (?P<created>{_TIME})(?:, edited (?P<edited>{_TIME}))?"
    r"|deleted comment (?P<deleted>p?\d{1,9})) -->",
    re.M,
)
_STRUCTURE = rf"\\*(?:<!-- (?:end of |deleted )?comment |#{{1,2}}{_SPACE}+comments:?{_SPACE}*$)"
_ESCAPE = re.compile(rf"^(?={_STRUCTURE})", re.I | re.M)
_UNESCAPE = re.compile(rf"^\\(?={_STRUCTURE})", re.I | re.M)
_FENCE = re.compile(r"^ {0,3}(`{3,}|~{3,})(.*)", re.M)
_ANY_HEADING = re.compile(rf"^#{{1,6}}{_SPACE}+\S.*", re.M)
_NAME = re.compile(r"#+[ \t]+@?(\w[\w.'-]{0,40}(?: [^\W\d][\w.'-]{0,40}){0,2})(?:[ ,(·—–-]+\d[\d :./TZUC)-]*)?:?")


class CommentSpan(Struct, frozen=True):
    id: str
    author: str
    body: str
    start: int
    end: int
    """`start` and `end` are offsets in the file, and include the marks."""
    created_at: float | None = None
    """None until it has an end mark."""
    updated_at: float | None = None


def get_number(comment_id: str) -> int:
    return int(comment_id.lstrip("p"))


def normalize_text(text: str) -> str:
    """Return `text` with LF line endings, and without leading or trailing blank lines."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip()
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]


def escape_structure(text: str) -> str:
    """Prefix a backslash to each line of `text` that would parse as a mark or as the comments heading."""
    return _ESCAPE.sub(r"\\", normalize_text(text))


def unescape_structure(text: str) -> str:
    return _UNESCAPE.sub("", normalize_text(text))


def find_outside_code(pattern: re.Pattern[str], text: str, start: int, end: int) -> Iterator[re.Match[str]]:
    """Yield the matches of `pattern` outside fenced code blocks. An unclosed fence is ignored."""
    opener = None
    for fence in _FENCE.finditer(text, start, end):
        if opener is None:
            opener = None if fence[1][0] == "`" and "`" in fence[2] else fence
        elif fence[1].startswith(opener[1]) and not fence[2].strip():
            yield from pattern.finditer(text, start, opener.start())
            start, opener = fence.end(), None
    yield from pattern.finditer(text, start, end)


def format_end_mark(comment_id: str, created_at: float, updated_at: float) -> str:
    edited = f", edited {format_timestamp(updated_at)}" if updated_at != created_at else ""
    return f"<!-- end of comment {comment_id}, {format_timestamp(created_at)}{edited} -->"


def format_deleted_mark(comment_id: str) -> str:
    """Return the mark that prevents reuse of `comment_id`."""
    return f"<!-- deleted comment {comment_id} -->"


def get_shown_author(body: str) -> str:
    """Return the author to show in the file for the fleet's comment `body`."""
    record = signature.parse_post(body).record if '"operator":true' in body else None
    return OPERATOR if record and record.operator else ACCOUNT


def format_comment(comment_id: str, body: str, created_at: float, updated_at: float) -> str:
    heading = f"### {get_shown_author(body)}, {datetime.fromtimestamp(created_at, UTC):%Y-%m-%d %H:%M} UTC"
    text = f"{heading}\n\n{escape_structure(body)}".rstrip()
    end_mark = format_end_mark(comment_id, created_at, updated_at)
    return f"<!-- comment {comment_id} ({len(text)}:{_compute_checksum(text)}) -->\n{text}\n\n{end_mark}"


def extract_replies(text: str, eol: str) -> str:
    """Return `text` with each reply that was typed inside a fleet comment moved below its end mark."""
    parts, offset, opener = [], 0, None
    for mark in MARK.finditer(text):
        if opener and mark["ends"] == opener["opens"]:
            inner = normalize_text(text[opener.end() : mark.start()])
            original, reply = _split_reply(inner, int(opener["size"]), opener["sum"])
            if reply:
                parts += [text[offset : opener.end()], f"\n{original}\n\n{mark[0]}\n\n{reply}".replace("\n", eol)]
                offset = mark.end()
        opener = mark if mark["opens"] else None
    return "".join([*parts, text[offset:]])


def _split_reply(inner: str, size: int, checksum: str) -> tuple[str, str]:
    """Split `inner` into the fleet's text and the lines added just below or above its last line, the marker."""
    if (added_length := len(inner) - size) <= 0:
        return inner, ""
    above_marker = inner.rfind("\n") + 1 - added_length
    for offset in (size, above_marker, above_marker - 1, above_marker - 2):
        original, reply = inner[:offset] + inner[offset + added_length :], inner[offset : offset + added_length]
        if offset > 0 and "\n" in inner[offset - 1 : offset + 1] and _compute_checksum(original) == checksum:
            return original, normalize_text(reply)
    return inner, ""


def parse_comments(text: str, start: int) -> tuple[tuple[CommentSpan, ...], int]:
    """Return the comments from the offset `start` on, oldest first, and the highest number used."""
    comments: list[CommentSpan] = []
    unmarked_spans: list[tuple[int, int]] = []
    used_ids: set[str] = set()
    marks = MARK.finditer(text, start)
    for mark in marks:
        comment_id = mark["opens"] or mark["ends"] or mark["deleted"]
        if comment_id in used_ids:
            raise MalformedFile(f"has two comments numbered {comment_id}; remove the marks around one of them")
        used_ids.add(comment_id)
        spans = list(_split_unmarked_text(text, start, mark.start()))
        if mark["opens"]:
            end = next(marks, None)
            if end is None or end["ends"] != comment_id:
                raise MalformedFile(f"has no end mark for comment {comment_id}; remove its opening mark too")
            body = normalize_text(text[mark.end() : end.start()])
            has_heading = body.startswith((f"### {ACCOUNT}", f"### {OPERATOR}"))
            body = unescape_structure(body.partition("\n")[2] if has_heading else body)
            comments.append(CommentSpan(comment_id, ACCOUNT, body, mark.start(), end.end(), *_parse_times(end)))
            mark = end
        elif mark["ends"] and spans:
            first, last = spans.pop()
            author, body = _parse_author_and_body(text[first:last])
            comments.append(CommentSpan(comment_id, author, body, first, mark.end(), *_parse_times(mark)))
        unmarked_spans += spans
        start = mark.end()
    highest_number = max(map(get_number, used_ids), default=0)
    for first, last in [*unmarked_spans, *_split_unmarked_text(text, start, len(text))]:
        highest_number += 1
        comments.append(CommentSpan(f"p{highest_number}", *_parse_author_and_body(text[first:last]), first, last))
    return tuple(sorted(comments, key=lambda comment: (get_number(comment.id), comment.id))), highest_number


def _split_unmarked_text(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the spans of people's comments, split at headings that may be names. Each ends at the end of a line."""
    if not text[start:end].strip():
        return
    headings = find_outside_code(_ANY_HEADING, text, start, end)
    offsets = [heading.start() for heading in headings if _match_author(heading[0])]
    for first, last in zip([start, *offsets], [*offsets, end], strict=True):
        part = text[first:last]
        if stripped := part.rstrip():
            trailing = part[len(stripped) :].partition("\n")[0].rstrip("\r")
            yield first + part.rfind("\n", 0, len(part) - len(part.lstrip())) + 1, first + len(stripped) + len(trailing)


def _match_author(heading: str) -> re.Match[str] | None:
    return _NAME.fullmatch(normalize_spaces(heading).rstrip())


def _parse_author_and_body(text: str) -> tuple[str, str]:
    heading, _, rest = normalize_text(text).partition("\n")
    name = _match_author(heading)
    return (name[1], normalize_text(rest)) if name and rest else (PERSON, normalize_text(text))


def _parse_times(mark: re.Match[str]) -> tuple[float, float]:
    try:
        created, edited = map(datetime.fromisoformat, (mark["created"], mark["edited"] or mark["created"]))
    except ValueError as error:
        raise MalformedFile(f"has an invalid date on comment {mark['ends']}") from error
    return created.timestamp(), edited.timestamp()


def format_timestamp(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _compute_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
