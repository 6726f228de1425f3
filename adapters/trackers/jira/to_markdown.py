"""Converts an Atlassian document to Markdown: simplifies it to nodes that marklas renders plainly, then calls
marklas.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby

import marklas
import msgspec

from adapters.trackers.jira.to_adf import Node
from runtime.api import format_code_block

_INLINE = {"text", "hardBreak", "mention", "emoji", "inlineCard", "status", "date", "mediaInline", "inlineExtension"}
_TEXT_BLOCKS = {"paragraph", "heading", "taskItem"}
_CONTAINERS = {"blockquote", "bulletList", "orderedList", "listItem", "taskList", "table", "tableRow"}
_CELLS = {"tableHeader", "tableCell"}
_MARKS = {"strong", "em", "strike", "code", "link"}

# Placeholders that protect three characters from the converter's escaping.
_BREAK, _UNDERSCORE, _ANGLE = "\x01", "\x02", "\x03"
_PLACEHOLDERS = re.compile("[\x01-\x03]")
_IN_WORD = re.compile(r"(?<=[^\W_])_++(?=[^\W_])")  # escaped, it would split a handle
_QUOTING_TAG = re.compile(r"<(?=/?(?:blockquote|pre|code))", re.I)  # even escaped, it counts as opening a quote
_LINE_PREFIX = re.compile(r"(?:> | |[-*+] |\d+[.)] )*+")
_TEXT_VALUE = re.compile(rb'"text":\s*("(?:\\.|[^"\\]++)*+")')


@lru_cache(maxsize=256)  # every comment is returned again whenever its issue changes
def to_markdown(payload: bytes) -> str:
    """Convert `payload`, the JSON of a document, of null, or of Markdown that an MCP server already rendered."""
    try:
        document = msgspec.json.decode(payload)
        if not isinstance(document, dict):
            return str(document or "").strip("\n")
        content = list(_simplify_blocks(document.get("content", ()), one_line=False))
        text = marklas.to_md({"type": "doc", "version": 1, "content": content}, plain=True)
    except AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError:
        # One malformed comment must not stop the feed. In a code block, its text is readable and mentions nobody.
        return format_code_block("\n".join(msgspec.json.decode(value) for value in _TEXT_VALUE.findall(payload)))
    text = "\n".join(map(_restore_breaks, text.strip("\n").split("\n")))
    return text.replace(_UNDERSCORE, "_").replace(_ANGLE, "&lt;")


def _restore_breaks(line: str) -> str:
    """Replace the break placeholders in `line`, keeping each continuation inside its quotes and lists."""
    prefix = _LINE_PREFIX.match(line) if _BREAK in line else None
    return line.replace(_BREAK, "\n" + re.sub("[^>]", " ", prefix[0])) if prefix else line


def _simplify_blocks(nodes: Sequence[Node], one_line: bool) -> Iterator[Node]:
    """`one_line` is True inside a table, where Markdown allows no line break."""
    for is_inline, group in groupby(nodes, lambda node: node["type"] in _INLINE):
        if is_inline:
            yield {"type": "paragraph", "content": _simplify_inline(list(group), one_line)}
            continue
        for node in group:
            kind, content, attrs = node["type"], node.get("content") or (), node.get("attrs") or {}
            empty_node = {"type": kind, "attrs": attrs}
            if kind in _TEXT_BLOCKS:
                if content or kind != "paragraph":
                    yield empty_node | {"content": _simplify_inline(content, one_line or kind == "heading")}
            elif kind in _CONTAINERS or kind in _CELLS:
                yield empty_node | {"content": list(_simplify_blocks(content, one_line or kind in _CELLS))}
            elif kind == "codeBlock":
                code = _PLACEHOLDERS.sub("", "".join(part.get("text", "") for part in content))
                language = re.sub(r"[^\w+#.-]", "", attrs.get("language") or "")
                lines = re.sub(r"\r\n?", "\n", code)
                yield {"type": kind, "attrs": {"language": language}, "content": [{"type": "text", "text": lines}]}
            elif kind == "rule":
                yield empty_node
            else:  # panels, cards, attachments and whatever Jira adds next
                if caption := _get_caption(node):
                    yield from _simplify_blocks([{"type": "text", "text": caption}], one_line)
                yield from _simplify_blocks(content, one_line)


def _get_caption(node: Node) -> str:
    attrs = node.get("attrs") or {}
    if node["type"] == "mention":
        return f"@{attrs['id']}"
    if node["type"] == "date":
        return datetime.fromtimestamp(int(attrs["timestamp"]) / 1000, UTC).date().isoformat()
    if node["type"] in ("media", "mediaInline"):
        return f"(attachment: {attrs.get('url') or attrs.get('alt') or 'unnamed'})"
    return str(attrs.get("text") or attrs.get("shortName") or attrs.get("url") or attrs.get("title") or "")


def _simplify_inline(nodes: Sequence[Node], one_line: bool) -> list[Node]:
    texts = [node.get("text") or ("\n" if node["type"] == "hardBreak" else _get_caption(node)) for node in nodes]
    line: list[Node] = []
    for index, (node, text) in enumerate(zip(nodes, texts, strict=True)):
        if node["type"] == "mention":  # separated by spaces, even if it was typed without them
            before, after = texts[index - 1][-1:] if index else "", "".join(texts[index + 1 : index + 2])
            text = " " * bool(before.strip(" \n(")) + text + " " * bool(re.match(r"[\w/@\\-]|[.:]\S", after))
        marks = [mark for mark in node.get("marks") or () if mark["type"] in _MARKS and not _is_bare_link(mark, text)]
        text = _PLACEHOLDERS.sub("", text)
        if {"type": "code"} not in marks:
            text = _QUOTING_TAG.sub(_ANGLE, _IN_WORD.sub(lambda run: _UNDERSCORE * len(run[0]), text))
        text = re.sub(r"\r\n?|\n", " " if one_line or marks else _BREAK, text)
        if line and line[-1]["marks"] == marks:
            line[-1]["text"] += text
        elif text:
            line.append({"type": "text", "text": text, "marks": marks})
    return line


def _is_bare_link(mark: Node, text: str) -> bool:
    return bool(mark["type"] == "link" and mark["attrs"]["href"] == text)
