"""Finds the names that a text addresses."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from runtime.domain.text.formatting import get_markdown_parser, iterate_inline_spans, normalize_newlines, parse_blocks

MAX_SEARCHED = 64_000
"""Of the paragraphs that hold a possible mention, about this many characters at each end of a text are searched."""

_CHUNK_SIZE = 4_000
"""The inline parser is quadratic on some inputs, so a longer paragraph is parsed in chunks."""
_OPAQUE = "\ufffc"
"""The placeholder for code or an image. It is neither a name nor a word boundary."""
_CANDIDATE = re.compile(r"(?<![^\W_])[/@]")
_MARKUP = re.compile(r"[`<>\[\]*_~\\&|\t]| {4}")
_URL = re.compile(r"(?:://|\bwww\.|\bmailto:)\S*", re.I)
_MENTION = re.compile(
    rf"(?<![\w/\\.~@=&?#$%+*)\]}}<{_OPAQUE}-])(@|(?<![:>])/)(\w++(?:(?:[.:]|-++)\w++)*+)(?![/\\@]|[.-][/*])"
)
_QUOTING_TAG = re.compile(r"<(/?)(?:blockquote|q|pre|code|kbd|samp|tt|script|style|textarea)(?=[\s>])", re.I)
_GREETING = r"(?:(?:hi|hey|hello|thanks|thank you|ok|okay|ping)[,!]?\s+)?"
_NAME = r"@\w[\w.:-]*+"
_VOCATIVE = re.compile(
    rf"^ *{_GREETING}((?:{_NAME}(?:,| and)?\s*+)++)(?!['’]s\b|(?:says|said|suggest\w+|asked|wants|thinks|is right)\b)"
    rf"|,\s++({_NAME})\s*(?:[,!?]|$)"
    rf"|\byou\b[^@]*\b(?:this|that|it|think|look|review|check|agree|please)\s++({_NAME})\s*\?",
    re.I,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n")
_MAX_SENTENCE_LENGTH = 400


class Mentions(Struct, frozen=True):
    """Casefolded names, without the `/` or `@`."""

    slash: frozenset[str] = frozenset()
    at: frozenset[str] = frozenset()


def find_mentions(text: str) -> Mentions:
    """Return each `/name` and `@name` that is a whole word outside quotes, code, HTML, link targets and URLs."""
    if not _CANDIDATE.search(text):
        return Mentions()
    text = normalize_newlines(text)
    prose = "".join(_iterate_prose(text)) if _MARKUP.search(text) else text
    found = _MENTION.findall(_URL.sub(_OPAQUE, prose))
    return Mentions(*(frozenset(name.casefold() for sigil, name in found if sigil == expected) for expected in "/@"))


def find_vocatives(text: str) -> frozenset[str]:
    """Return each `@name` that the first unquoted sentence speaks to, and does not only refer to."""
    if "@" not in text:
        return frozenset()
    lines = (line.rstrip() for line in normalize_newlines(text).splitlines())
    first_line = next((line for line in lines if line and not line.lstrip().startswith(">")), "")
    sentence = _SENTENCE_END.split(first_line[:_MAX_SENTENCE_LENGTH], maxsplit=1)[0]
    spans = " ".join(group for match in _VOCATIVE.finditer(sentence) for group in match.groups() if group)
    return find_mentions(spans).at & find_mentions(sentence).at


def _iterate_prose(text: str) -> Iterator[str]:
    """Yield the rendered text that is neither quoted nor code."""
    env: dict[str, Any] = {}
    pieces = list(_iterate_chunks(text, env))
    total, seen, depth = sum(len(piece) for piece, html in pieces if not html), 0, 0
    for piece, html in pieces:
        seen += 0 if html else len(piece)
        if html or MAX_SEARCHED < seen < total - MAX_SEARCHED:
            depth = _update_quote_depth(depth, piece)
            continue
        for token in get_markdown_parser().inline.parse(piece, get_markdown_parser(), env, []):
            if token.type == "html_inline":
                depth = _update_quote_depth(depth, token.content)
                yield " " if token.content.lower().startswith("<br") else ""
            elif token.type in ("softbreak", "hardbreak"):
                yield "\n"
            elif not depth and (token.type == "text" or (token.type == "text_special" and token.content not in "/@")):
                yield token.content
            elif not token.nesting and (token.content or token.type == "image"):
                yield _OPAQUE
        yield "\n"


def _update_quote_depth(depth: int, html: str) -> int:
    for slash in _QUOTING_TAG.findall(html):
        depth = max(depth + (-1 if slash else 1), 0)
    return depth


def _iterate_chunks(text: str, env: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Yield each unquoted chunk that may contain a mention or open a quote, and whether it is an HTML block."""
    quotes = 0
    for token in parse_blocks(text, env) or ():
        if token.tag == "blockquote":
            quotes += token.nesting
        elif token.type == "html_block" and not quotes:
            yield token.content, True
        elif token.type == "inline" and not quotes:
            yield from (
                (piece, False) for piece in _split_paragraph(token.content) if "<" in piece or _CANDIDATE.search(piece)
            )


def _split_paragraph(source: str) -> list[str]:
    if len(source) <= _CHUNK_SIZE:
        return [source]
    parts = iterate_inline_spans(source, 0, len(source))
    source = "".join(source[start:end] if kind == "prose" else _OPAQUE for kind, start, end, _ in parts)
    source = re.sub(rf"(?<!\S)\S{{{_CHUNK_SIZE},}}", _OPAQUE, source)
    return re.findall(rf"(?s).{{1,{_CHUNK_SIZE}}}(?:\s|\Z)", source)
