"""The marker and the record that end everything the fleet posts.

Hidden: `— 🤖 /imp <!-- boardmate:1 {JSON} -->`. Where comments cannot be hidden, a code span holds `boardmate:1 ` and
the same JSON, deflated and in base 32: letters and digits, which no chat service rewrites.
"""

import base64
import json
import re
import zlib
from collections import defaultdict
from functools import lru_cache

import msgspec

from runtime.domain.errors import BoardmateError
from runtime.domain.model.records import ParsedPost, Record
from runtime.domain.text.formatting import (
    TAG,
    clean_text,
    format_code_block,
    iterate_inline_spans,
    iterate_spans,
    normalize_newlines,
    parse_blocks,
    remove_invisible_characters,
    truncate_text,
)

MAX_RECORD_BYTES = 16_384
"""The limit on a record's JSON. `sign_post` refuses a larger record, and `parse_post` ignores it."""

_MAX_CACHED_LENGTH = 2000
_HANDLE = r"\w(?:[\w.:-]*\w)?"
_ROBOT = r"—[^\S\n]*+(?:🤖\ufe0f?|:robot(?:_face)?:)"  # chat services hand emoji back by name
_MARKER = re.compile(rf"{_ROBOT}[^\S\n]*+/({_HANDLE})")
_FORGED = re.compile(rf"({_ROBOT})[^\S\n]*+/(?:/|[^\S\n])*+")
_TRAILER = re.compile(r"<!--(?P<hidden>(?:(?!-->).)*+)(?:-->)?|`*+(?P<shown>boardmate:[^`]*+)`*+|", re.DOTALL)
_UNSAFE_IN_COMMENT = re.compile(r"[<>&`@#—\x7f-\xa0\u2028\u2029]|(?<=-)-")
_OPENING = re.compile(rf"\\[\\<]|{TAG}|<(?=[!?/A-Za-z])")
_RAW_TEXT_TAG = re.compile(
    r"<(?:[!?]|(?:script|style|textarea|title|xmp|plaintext|noembed|noframes|noscript|iframe|template)(?![\w-]))", re.I
)
_CONTAINER = re.compile(
    "a|audio|blockquote|canvas|code|del|details|dialog|div|kbd|math|object|pre|q|rp|s|samp|select|small|span|strike"
    "|sub|summary|sup|svg|table|tt|video"
)
_QUOTING_TAG = re.compile(r"<(/?)(?:blockquote|pre|code)(?=[\s>])", re.I)
_decode_json = msgspec.json.Decoder(Record).decode


def sign_post(text: str, handle: str, record: Record, *, hidden: bool, max_length: int) -> str:
    """Return `text` followed by the marker and `record`, in at most `max_length` characters.

    `text` is sanitized, so that it can neither forge a marker nor hide the real one.
    """
    is_unmarked = not handle and hidden and record.operator
    if not is_unmarked and not re.fullmatch(_HANDLE, handle):
        raise BoardmateError(f"The handle {handle!r} must be letters and digits, with only . _ : or - between them.")
    ending = _encode_record(record, hidden) if is_unmarked else f"— 🤖 /{handle} {_encode_record(record, hidden)}"
    if len(ending) > max_length:
        raise BoardmateError(f"The record needs {len(ending):,} characters, and a post holds only {max_length:,}.")
    available = limit = max(max_length - len(ending) - 2, 0)
    text = remove_invisible_characters(normalize_newlines(text)).rstrip()
    while len(sanitized := sanitize_text(truncate_text(text, limit))) > available:
        limit = min(limit, len(text)) * available // len(sanitized) * 49 // 50
    return f"{sanitized}\n\n{ending}" if sanitized else ending


def parse_post(body: str) -> ParsedPost:
    """Split `body` into its text, handle and record. The caller must check that its author is trusted."""
    # The fleet's own post is parsed in the tracker's response, and again in the feed.
    return _parse_cached(body) if len(body) <= _MAX_CACHED_LENGTH else _parse_uncached(body)


def _parse_uncached(body: str) -> ParsedPost:
    body = normalize_newlines(body).rstrip()
    marker = max(_MARKER.finditer(body), key=re.Match.start, default=None)
    trailer = marker and _TRAILER.fullmatch(body[marker.end() :].lstrip())
    if not marker or not trailer or not _is_top_level(body, marker.start()):
        return ParsedPost(clean_text(body).rstrip(), record=_find_unmarked_record(body))
    return ParsedPost(clean_text(body[: marker.start()]).rstrip(), marker[1], _decode_record(trailer))


_parse_cached = lru_cache(maxsize=256)(_parse_uncached)


def _find_unmarked_record(body: str) -> Record | None:
    """An operator's post may end with a hidden record alone. An agent's cannot: its marker is on that line."""
    last = body.rpartition("\n\n")[2]
    trailer = _TRAILER.fullmatch(last) if last.startswith("<!-- boardmate:") else None
    record = _decode_record(trailer) if trailer else None
    return record if record and record.operator and _is_top_level(body, len(body) - len(last)) else None


def _encode_record(record: Record, hidden: bool) -> str:
    text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False, separators=(",", ":"))
    if hidden:
        text = _UNSAFE_IN_COMMENT.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    data = text.encode(errors="replace")
    if len(data) > MAX_RECORD_BYTES:
        raise BoardmateError(f"The record takes {len(data):,} bytes, and the limit is {MAX_RECORD_BYTES:,}.")
    if hidden:
        return f"<!-- boardmate:1 {data.decode()} -->"
    return f"`boardmate:1 {base64.b32encode(zlib.compress(data, wbits=-15)).decode().rstrip('=').lower()}`"


def _decode_record(trailer: re.Match[str]) -> Record | None:
    words = (trailer["hidden"] or trailer["shown"] or "").split(maxsplit=1)
    if len(words) != 2 or words[0] != "boardmate:1" or len(words[1]) > 2 * MAX_RECORD_BYTES:
        return None
    try:
        data = words[1].strip().encode()
        if trailer["shown"]:
            packed = b"".join(data.split())
            packed = base64.b32decode(packed + b"=" * (-len(packed) % 8), casefold=True)
            data = zlib.decompressobj(wbits=-15).decompress(packed, MAX_RECORD_BYTES + 1)
        return _decode_json(data) if len(data) <= MAX_RECORD_BYTES else None
    except ValueError, msgspec.DecodeError, zlib.error, RecursionError:
        return None


def _is_top_level(body: str, offset: int) -> bool:
    """Return True if a marker at `offset` is outside every quote, code block and HTML element."""
    head = body[:offset]
    if not head or (head.endswith("\n\n") and not any(opener in head for opener in ("```", "~~~", "<"))):
        return True
    tokens = parse_blocks(head + "—")
    line, quotes, is_top_level = head.count("\n"), 0, False
    for token in tokens or ():
        quotes += token.nesting if token.tag == "blockquote" else 0
        if token.type == "inline" and token.map and token.map[0] <= line < token.map[1]:
            is_top_level = not quotes
    if not is_top_level:
        return False
    for kind, start, end, _ in iterate_spans(head + "—", tokens):
        for slash in _QUOTING_TAG.findall(head, start, end) if kind in ("prose", "html") else ():
            quotes = max(quotes + (-1 if slash else 1), 0)
    paragraph = iterate_inline_spans(body, head.rfind("\n\n") + 1, len(body))
    return not quotes and not any(kind != "prose" and start <= offset < end for kind, start, end, _ in paragraph)


def sanitize_text(text: str) -> str:
    """Return `text` as a post shows it: with no hidden part, no marker, and no markup that extends past its end."""
    for _ in range(4):  # each repair can change how the rest is parsed
        before, text = text, _FORGED.sub(r"\1 ", clean_text(_close_open_markup(text))).rstrip()
        if text == before:
            if _is_top_level(f"{text}\n\n—", len(text) + 2):
                return text
            break
    return format_code_block(_FORGED.sub(r"\1 ", text))


def _close_open_markup(text: str) -> str:
    """Close an open code fence, and escape HTML that would extend past the end of `text`."""
    if not any(opener in text for opener in ("```", "~~~", "<")):
        return text
    tokens = parse_blocks(text)
    escapes: list[int] = []
    unclosed: dict[str, list[int]] = defaultdict(list)
    for kind, start, end, _ in iterate_spans(text, tokens):
        if kind == "open":
            escapes += [found.start() for found in re.compile("<!--").finditer(text, start, end)]
        for found in _OPENING.finditer(text, start, end) if kind in ("prose", "html") else ():
            name = (found["tag"] or "").lower()
            if found[0] == "\\<":
                if kind == "html" or _QUOTING_TAG.match(text, found.start() + 1):
                    escapes.append(found.start() + 1)
            elif _RAW_TEXT_TAG.match(text, found.start()):
                escapes.append(found.start())
            elif found[0] == "<":
                if kind == "html" or _QUOTING_TAG.match(text, found.start()):
                    escapes.append(found.start())
            elif found["closing"]:
                del unclosed[name][-1:]
            elif _CONTAINER.fullmatch(name):
                unclosed[name].append(found.start())
    cuts = sorted([*escapes, *(at for stack in unclosed.values() for at in stack)])
    if cuts:
        return "&lt;".join(text[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, len(text)], strict=True))
    if tokens and tokens[-1].type == "fence" and (probe := parse_blocks(text + "\n\n.")) and probe[-1].type == "fence":
        return f"{text}\n{tokens[-1].markup}"
    return text
