"""Cleans, truncates and masks text, and finds the code and the hidden parts of Markdown."""

import hashlib
import json
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

lazy from markdown_it import MarkdownIt
lazy from markdown_it.common.utils import normalizeReference
lazy from markdown_it.rules_block import StateBlock
lazy from markdown_it.token import Token

MAX_PARSE_STEPS = 100_000
"""About 30,000 lines outside code. The parser is quadratic on some inputs, so longer text is not parsed."""
MASK = "***"

_PASSES = 4
_UNICODE_SPACE = re.compile("[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]")
_INVISIBLE = re.compile(
    "\x1b\\[[0-9;?]*+[A-Za-z]|(?:(?!\x1b\\[[0-9;?]*+[A-Za-z])"
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u2028-\u202e"
    "\u2060-\u206f\u3164\ud800-\udfff\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3"
    "\U0001d173-\U0001d17a\U000e0000-\U000e0fff])++"
)
_JOINING_SCRIPT = re.compile("[\u0600-\u109f\u1780-\u18af\u1b00-\u1bff\ua840-\ua9ff\ufb50-\ufdff\ufe70-\ufefc]")
_EMOJI = re.compile("[©®‼⁉™ℹ\u2190-\u2bff〰〽㊗㊙\U0001f000-\U0001faff]")
_SELECTOR = re.compile("[\u180b-\u180f\ufe00-\ufe02\U000e0100-\U000e01ef]")
_FLAGS = {"".join(chr(0xE0000 + ord(c)) for c in f"gb{part}\x7f") for part in ("eng", "sct", "wls")}
TAG = (
    r"<(?P<closing>/?)(?P<tag>[A-Za-z][A-Za-z0-9-]*+)"
    r"""(?:\s++[A-Za-z_:][\w.:-]*+(?:\s*+=\s*+(?:[^\s"'=<>`]++|'[^'<]*+'|"[^"<]*+"))?)*+\s*+/?>"""
)
_INLINE = re.compile(rf"\\[\\`<]|`+|<!--|{TAG}|<[A-Za-z][\w+.-]++:[^\s<>]*+>")
_LABEL = re.compile(r"(?<!\\)\[((?:[^\[\]\\]|\\.){1,999}+)\](?!\()")
_CELL = re.compile(r"(?:\\\||[^|])++")
_VARIABLE = re.compile(
    r"""(?x)
    (?<![^\s"'`(\[{<=,])[^\s"'`()\[\]{}<>=,/\\]*+[/\\][^\s"'`()\[\]{}<>,]*+  # paths and addresses
    | \b(?:mon|tue|wed|thu|fri|sat|sun)\b,?(?=\ (?:\d|[a-z]{3}\ \d))
    | \b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\b(?=\ \d)
    | (?<![\w-])(?=[\w-]*?\d)[\w-]++(?:\ [ap]m\b)?  # any word with a digit
    | \b[a-f]{7,}+\b | \b(?:req|msg|toolu|call|tmp)_\w++
    """
)


class Span(NamedTuple):
    """`open` is a comment that never ends, `html` the rest of an HTML block, `prose` the rest of a paragraph."""

    kind: Literal["prose", "html", "code", "comment", "open", "definition"]
    start: int
    end: int
    label: str = ""


class UnreadableText(ValueError):
    """Why a file's content is refused, and the fix. The message follows the file's name and a colon."""


class _TooComplex(Exception):
    pass


def _count_parse_step(state: StateBlock, _start: int, _end: int, _silent: bool) -> bool:
    state.env["steps"] += 1
    if max(state.env["steps"], len(state.tokens) // 2) > MAX_PARSE_STEPS:
        raise _TooComplex
    return False


@cache
def get_markdown_parser() -> MarkdownIt:
    markdown = MarkdownIt("commonmark", {"inline_definitions": True}).enable("table")
    markdown.block.ruler.before(
        "table", "meter", _count_parse_step, {"alt": ["paragraph", "reference", "blockquote", "list"]}
    )
    return markdown


def parse_blocks(text: str, env: dict[str, Any] | None = None) -> list[Token] | None:
    """Return the block tokens of `text`, or None past `MAX_PARSE_STEPS`. Link references are added to `env`."""
    env = {} if env is None else env
    env["steps"] = 0
    tokens: list[Token] = []
    try:
        get_markdown_parser().block.parse(text, get_markdown_parser(), env, tokens)
    except _TooComplex:
        return None
    return tokens


def iterate_spans(text: str, tokens: list[Token] | None) -> Iterator[Span]:
    """Yield the offsets of code, comments and prose in `text`. The parser's `tokens` give only line numbers."""
    starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    offset, in_table = 0, False
    for token in tokens or ():
        in_table = token.nesting > 0 if token.tag == "table" else in_table
        if token.map is None or token.type not in ("fence", "code_block", "html_block", "definition", "inline"):
            continue
        start, end = starts[token.map[0]], min(starts[token.map[1]], len(text))
        if start < offset:  # a further cell of the same table row
            continue
        yield from iterate_inline_spans(text, offset, start, html=True)  # nested too deeply for the parser
        offset = end
        if token.type == "definition":
            yield Span("definition", text.index("[", start), end, token.meta["id"])
        elif token.type in ("fence", "code_block"):
            yield Span("code", start, end)
        elif in_table:
            for cell in _CELL.finditer(text, start, end):
                yield from iterate_inline_spans(text, *cell.span())
        else:
            yield from iterate_inline_spans(text, start, end, html=token.type == "html_block")
    yield from iterate_inline_spans(text, offset, len(text), html=True)


def iterate_inline_spans(text: str, start: int, end: int, *, html: bool = False) -> Iterator[Span]:
    """Split one block into spans, in linear time. With `html`, backticks and backslashes are plain characters."""
    default_kind: Literal["html", "prose"] = "html" if html else "prose"
    closers: dict[int, deque[int]] = defaultdict(deque)
    for run in () if html else re.compile("`+").finditer(text, start, end):
        closers[len(run[0])].append(run.end())
    last_close = text.rfind("-->", start, end)
    pattern, offset = re.compile("<!--") if html else _INLINE, start
    while found := pattern.search(text, offset, end):
        offset = found.end()
        if found[0] == "<!--" and last_close >= offset - 2:
            span = Span("comment", found.start(), text.index("-->", offset - 2) + 3)
        elif html:
            span = Span("open", found.start(), end)
        else:
            queue = closers[len(found[0]) if found[0][0] == "`" else 0]
            while queue and queue[0] <= offset:
                queue.popleft()
            if not queue:
                continue
            span = Span("code", found.start(), queue[0])
        yield Span(default_kind, start, span.start)
        yield span
        start = offset = span.end
    if start < end:
        yield Span(default_kind, start, end)


def normalize_newlines(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def decode_text(data: bytes) -> str:
    """Return the text of a file that a person saved, with `\\n` line ends and no BOM.

    Raises `UnreadableText` unless `data` is UTF-8 with no NUL. UTF-16 without a BOM is often valid UTF-8 with NULs.
    """
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnreadableText(f"line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UnreadableText(f"line {line} has a NUL character; save the file as UTF-8")
    return normalize_newlines(text)


def normalize_spaces(text: str) -> str:
    """Replace each Unicode space, such as a no-break space, with U+0020. Offsets into `text` stay valid."""
    return text if text.isascii() else _UNICODE_SPACE.sub(" ", text)


def _filter_invisible_run(found: re.Match[str]) -> str:
    """Return the part of a run of invisible characters that the adjacent characters need in order to render."""
    run, text = found[0], found.string
    before, after = text[max(found.start() - 1, 0) : found.start()], text[found.end() : found.end() + 1]
    if before == "🏴" and run[:6] in _FLAGS:
        return run[:6]
    if _EMOJI.match(before):
        if run in ("\u200d", "\ufe0f\u200d") and _EMOJI.match(after):
            return run
        if run[0] in "\ufe0e\ufe0f":
            return run[0]
    if run[0] == "\ufe0f" and after == "\u20e3":
        return run[0]
    if run[0] in "\u200c\u200d" and _JOINING_SCRIPT.match(before):
        return run[0]
    if before and _SELECTOR.match(run) and unicodedata.category(before) == "Lo":
        return run[0]
    return " " if any(gap in run for gap in "\x0b\x0c\x85\u2028\u2029") else ""


def remove_invisible_characters(text: str) -> str:
    """Remove invisible characters, control characters and terminal colour codes."""
    return (
        text if text.replace("\n", "").isprintable() and text.isascii() else _INVISIBLE.sub(_filter_invisible_run, text)
    )


def reveal_invisible_characters(text: str) -> str:
    """Replace each invisible or control character, unusual space and undecodable byte with a marker: `⟨U+202E⟩`."""

    def format_marker(character: str) -> str:
        if " " < character <= "~":  # part of a terminal colour code
            return character
        return f"⟨0x{code - 0xDC00:02X}⟩" if 0xDC80 <= (code := ord(character)) <= 0xDCFF else f"⟨U+{code:04X}⟩"

    if text.isascii() and text.replace("\t", "").isprintable():
        return text
    for pattern in (_INVISIBLE, _UNICODE_SPACE):
        text = pattern.sub(lambda found: "".join(map(format_marker, found[0])), text)
    return text


def _remove_hidden_markup(text: str) -> str:
    if "<!--" not in text and "]:" not in text:
        return text
    parts = list(iterate_spans(text, parse_blocks(text)))
    prose = " ".join(text[part.start : part.end] for part in parts if part.kind == "prose")
    used = {normalizeReference(label) for label in _LABEL.findall(prose)}
    kept, offset = [], 0
    for kind, start, end, label in parts:
        if kind == "definition" and label in used:
            used.remove(label)  # only the first definition of a label counts
        elif kind in ("definition", "comment", "open"):
            kept.append(text[offset:start])
            keeps_line = start > 0 and text[start - 1] != "\n" and text[end - 1] == "\n"
            offset = end - keeps_line
    return "".join([*kept, text[offset:]])


def find_hidden_markup(text: str) -> str | None:
    """Return the rest of the line from the first HTML comment or link definition that `clean_text` removes."""
    text = normalize_newlines(text)
    if (kept := _remove_hidden_markup(text)) == text:
        return None
    offset = next((index for index, character in enumerate(kept) if character != text[index]), len(kept))
    return text[offset:].strip().partition("\n")[0]


def clean_text(text: str) -> str:
    """Remove what the rendered `text` does not show, and normalize line ends."""
    text = normalize_newlines(text)
    for _ in range(_PASSES):  # a removal can join the halves of another comment
        before, text = text, remove_invisible_characters(_remove_hidden_markup(text))
        if text == before:
            return text
    return text.replace("<!--", "&lt;!--").replace("]:", "]\\:")


def truncate_text(text: str, limit: int, pointer: str = "") -> str:
    """Return at most `limit` characters: the start, a note with the omitted count and `pointer`, and the end."""
    if len(text) <= limit:
        return text
    for where in (f"; the whole text: {pointer} " if pointer else "", ""):
        available = limit - len(f"\n\n[… {len(text):,} characters left out{where}]\n\n")
        if available >= 0:
            tail = available // 3
            note = f"\n\n[… {len(text) - available:,} characters left out{where}]\n\n"
            return text[: available - tail] + note + text[len(text) - tail :]
    return text[: limit - 1] + "…" if limit > 0 else ""


def truncate_to_line(text: str, max_bytes: int) -> str:
    """Return one line of at most `max_bytes` in UTF-8, ending in `…` if it was truncated."""
    line = " ".join(remove_invisible_characters(normalize_newlines(text)).split())
    data = line.encode()
    if len(data) <= max_bytes:
        return line
    return data[: max_bytes - 3].decode(errors="ignore").rstrip() + "…" if max_bytes >= 3 else ""


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_code_block(text: str) -> str:
    """Return `text` in a code fence that is longer than any run of backticks in it."""
    # Cleaning it later could join two runs of backticks.
    text = remove_invisible_characters(normalize_newlines(text)).removesuffix("\n")
    fence = "`" * (max(map(len, re.findall("``+", text)), default=2) + 1)
    return f"{fence}\n{text}\n{fence}"


@lru_cache(maxsize=256)
def _list_secret_forms(secret: str) -> frozenset[str]:
    return frozenset({secret, quote(secret, safe="", errors="replace"), json.dumps(secret)[1:-1]})


def mask_secrets(text: str, secrets: Iterable[str]) -> str:
    """Mask each of `secrets`, also URL- and JSON-encoded. Call it before truncating, which can split a secret."""
    found = []
    for secret in filter(None, map(str.strip, secrets)):
        for form in _list_secret_forms(secret):
            if form in text:
                found += [match.span() for match in re.finditer(re.escape(form), text)]
    kept, offset = [], 0
    for start, end in sorted(found):
        if start >= offset:
            kept += [text[offset:start], MASK]
        offset = max(offset, end)
    return "".join([*kept, text[offset:]])


def compute_problem_signature(kind: str, message: str) -> str:
    """Return a digest that is equal for failures that differ only in numbers, ids, hashes, times and paths."""
    words = re.findall(
        r"[^\W\d_]+", _VARIABLE.sub(" ", " ".join(remove_invisible_characters(message).casefold().split()))
    )
    return f"{kind}:{hashlib.sha256(' '.join(words).encode()).hexdigest()[:16]}"
