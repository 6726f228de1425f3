"""One board file: the spans of its parts, and edits that replace only those spans. Each edit returns the new text."""

import re
from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct

from adapters.trackers.local import comments, fields
from adapters.trackers.local.comments import CommentSpan
from adapters.trackers.local.front_matter import KEYS, FrontMatter, MalformedFile, normalize_key, parse_front_matter
from runtime.api import Change, Draft, remove_invisible_characters
from runtime.domain.text.formatting import normalize_spaces

_FRONT_MATTER_START = re.compile(r"\ufeff?\s*---[ \t]*\r?\n")
_FRONT_MATTER_END = re.compile(r"^(?:---|\.\.\.)[ \t]*(?:\r?\n|\Z)", re.M)
_TITLE = re.compile(r"\s*(?:#(?:[ \t]+|(?=\r?$))(?P<hashed>[^\r\n]*)|(?P<lined>\S[^\r\n]*)\r?\n=+[ \t]*(?=\r?$))", re.M)
_LONE_CR = re.compile(r"\r(?!\n)")
_KEY_LINE = re.compile(r"([\w -]{1,40}?) *[:：].*")
_DELIMITER_LINE = re.compile(r"[-–—―_*=+. ]*|<!--.*-->|\s*- .*")
_MAX_HEADER_CHARS = 4000
_HEADING = "## Comments"
MAX_CACHED_LENGTH = 32_000
"""Parse results are cached for files with fewer characters than this."""


class MarkdownFile(Struct, frozen=True):
    text: str
    eol: str
    front_matter: FrontMatter
    front_matter_span: tuple[int, int] | None

    def replace_range(self, start: int, end: int, text: str) -> str:
        return self.text[:start] + text.replace("\n", self.eol) + self.text[end:]


class Document(MarkdownFile, frozen=True):
    title_span: tuple[int, int] | None
    body_span: tuple[int, int]
    comment_spans: tuple[CommentSpan, ...]
    highest_comment_number: int

    @property
    def title(self) -> str:
        heading = self.text[slice(*self.title_span)] if self.title_span else ""
        return normalize_spaces(heading).strip() or self.front_matter.get_text("title")

    @property
    def body(self) -> str:
        return comments.unescape_structure(self.text[slice(*self.body_span)])

    @property
    def has_comments(self) -> bool:
        """True if the description is terminated, so that appended text is a comment."""
        return self.body_span[1] < len(self.text)

    def append_block(self, text: str) -> str:
        tail = self.text[-4:].replace(self.eol, "\n")
        separator = "" if tail.endswith("\n\n") else "\n" if tail.endswith("\n") else "\n\n"
        return self.replace_range(len(self.text), len(self.text), f"{separator}{text}\n")


def parse_document(text: str) -> Document:
    # A write is followed by the feed's read and the next write, all of the same text.
    return _parse_cached(text) if len(text) < MAX_CACHED_LENGTH else _parse_uncached(text)


def _parse_uncached(text: str) -> Document:
    eol = detect_eol(text)
    text = comments.extract_replies(text, eol)
    view = replace_lone_cr(text)
    spaced = normalize_spaces(view)
    front_span, offset = locate_front_matter(spaced)
    front_matter = parse_front_matter(view[slice(*front_span)] if front_span else "")
    if "labels" not in front_matter.fields:
        has_keys = not front_matter.fields.keys().isdisjoint(KEYS)
        _reject_stray_keys(spaced[offset : offset + _MAX_HEADER_CHARS], has_front_matter=has_keys)
    if title := _TITLE.match(spaced, offset):
        offset = title.end()
    mark = comments.MARK.search(view, offset)
    limit = mark.start() if mark else len(view)
    heading = next(comments.find_outside_code(comments.HEADING, view, offset, limit), None)
    if mark and not heading:  # hidden by a fence that the description left open
        heading = comments.HEADING.search(view, offset, limit)
    return Document(
        text,
        eol,
        front_matter,
        front_span,
        title.span(title.lastgroup or 0) if title else None,
        (offset, heading.start() if heading else limit),
        *comments.parse_comments(view, heading.end() if heading else limit),
    )


def detect_eol(text: str) -> str:
    first_eol = re.search(r"\r\n?|\n", text)
    return first_eol[0] if first_eol else "\n"


def replace_lone_cr(text: str) -> str:
    """Return `text` with LF for each lone CR. The length is the same, so offsets in the result apply to `text`."""
    return _LONE_CR.sub("\n", text)


def locate_front_matter(text: str) -> tuple[tuple[int, int] | None, int]:
    """Return the span of the front matter's YAML, or None if `text` has none, and the offset of the rest."""
    if not (opening := _FRONT_MATTER_START.match(text)):
        return None, int(text.startswith("\ufeff"))
    if not (closing := _FRONT_MATTER_END.search(text, opening.end())):
        raise MalformedFile("has no `---` line to end its front matter")
    return (opening.end(), closing.start()), closing.end()


def _reject_stray_keys(header: str, *, has_front_matter: bool) -> None:
    """Raise `MalformedFile` if `header`, the text after any front matter, has front matter keys before its first prose.

    Below a title or front matter only `labels` counts, since a description may begin with `Status: …`.
    """
    is_top, has_title = not has_front_matter, False
    for line in map(remove_invisible_characters, header.splitlines()):
        if match := _KEY_LINE.fullmatch(line):
            key = normalize_key(match[1])
            if key == "labels" or (is_top and key in KEYS and key != "title"):
                raise MalformedFile(
                    f"has `{key}:` outside its front matter; put the keys at the top, between two `---` lines"
                )
        elif line.startswith("# ") and not has_title:
            is_top, has_title = False, True
        elif not (_DELIMITER_LINE.fullmatch(line) or (is_top and line.startswith("```"))):
            return


_parse_cached = lru_cache(maxsize=256)(_parse_uncached)


def format_new_item(draft: Draft) -> str:
    source = fields.apply_change(
        "status: Todo\nlabels: []\n", Change(add_labels=draft.labels, assignees=draft.assignees), "\n"
    )
    return f"---\n{source}---\n# {collapse_whitespace(draft.title)}{_format_description(draft.body)}{_HEADING}\n"


def seal_comments(document: Document, time: float) -> Document:
    """Add an end mark, dated `time`, to each comment that has none."""
    parts, offset = [], 0
    for span in document.comment_spans:
        if span.created_at is None:
            parts += [document.text[offset : span.end], 2 * document.eol, comments.format_end_mark(span.id, time, time)]
            offset = span.end
    return parse_document("".join([*parts, document.text[offset:]])) if parts else document


def add_comment(document: Document, body: str, now: float) -> str:
    block = comments.format_comment(str(document.highest_comment_number + 1), body, now, now)
    return document.append_block(block if document.has_comments else f"{_HEADING}\n\n{block}")


def replace_comment(document: Document, comment_id: str, body: str | None, now: float) -> str:
    """Replace the comment `comment_id`, if it exists. If `body` is None, delete it."""
    if (span := next((span for span in document.comment_spans if span.id == comment_id), None)) is None:
        return document.text
    if body is None:
        text = comments.format_deleted_mark(comment_id)
    else:
        text = comments.format_comment(comment_id, body, now if span.created_at is None else span.created_at, now)
    return document.replace_range(
        span.start, span.end, text if document.text[span.start - 1] in "\r\n" else f"\n{text}"
    )


def apply_change(document: Document, change: Change, default_title: str) -> str:
    """`default_title` is used if the item has no title."""
    if change.title is not None and collapse_whitespace(change.title) != document.title:
        document = parse_document(_replace_title(document, change.title))
    if change.body is not None and comments.normalize_text(change.body) != document.body:
        if not document.title_span:  # or the description's first line could be taken for a title or front matter
            document = parse_document(_replace_title(document, document.title or default_title))
        closing = "" if document.has_comments else f"{_HEADING}\n"
        document = parse_document(
            document.replace_range(*document.body_span, _format_description(change.body) + closing)
        )
    return edit_front_matter(document, lambda source, eol: fields.apply_change(source, change, eol))


def edit_front_matter(document: MarkdownFile, edit: Callable[[str, str], str]) -> str:
    """Apply `edit(source, eol)` to the front matter, creating it if necessary. `eol` is never a lone CR."""
    text, span, eol = document.text, document.front_matter_span, "\n" if document.eol == "\r" else document.eol
    source = replace_lone_cr(text[slice(*span)]) if span else ""
    if (edited := edit(source, eol)) == source:
        return text
    edited = edited.replace(eol, document.eol)
    if span:
        return text[: span[0]] + edited + text[span[1] :]
    offset = int(text.startswith("\ufeff"))
    return f"{text[:offset]}---{document.eol}{edited}---{document.eol}{text[offset:]}"


def _replace_title(document: Document, title: str) -> str:
    if document.title_span:
        start, end = document.title_span
        if document.text[start - 1 : start] == "#":
            return document.replace_range(start, end, f" {collapse_whitespace(title)}")
        if end == document.body_span[0]:
            return document.replace_range(start, end, collapse_whitespace(title))
        return document.replace_range(start, document.body_span[0], f"# {collapse_whitespace(title)}")
    offset = document.body_span[0]
    separator = "\n" if document.front_matter_span and document.text[offset - 1] not in "\r\n" else ""
    return document.replace_range(offset, offset, f"{separator}# {collapse_whitespace(title)}\n\n")


def collapse_whitespace(title: str) -> str:
    return " ".join(title.split())


def _format_description(body: str) -> str:
    text = comments.escape_structure(body)
    return f"\n\n{text}\n\n" if text else "\n\n"
