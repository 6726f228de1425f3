"""Converts Markdown to the Atlassian Document Format (ADF).

ADF allows far less nesting than Markdown, and existing converters drop the text inside unsupported structures. This
mapping of the parser's tree may simplify the layout, but loses no text and keeps every quote a quote.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode

from adapters.trackers.jira.options import ACCOUNT_ID
from runtime.domain.text.formatting import parse_blocks
from runtime.domain.text.mentions import find_mentions

Node = dict[str, Any]
MAX_DOCUMENT = 32_767
"""Characters, assumed to apply to the document's JSON."""
MAX_NESTING = 20
MAX_BLOCKS = 3000
"""A text with more parser tokens than this cannot fit in a document."""

_parser = MarkdownIt("commonmark", {"html": False, "maxNesting": MAX_NESTING}).enable(["table", "strikethrough"])
_MARKS = {"strong": "strong", "em": "em", "s": "strike"}
_SIGNATURE = re.compile(r"(— 🤖 /\S+ )`(boardmate:[^`\n]+)`")
_MENTION_OR_URL = re.compile(
    rf"(?<![\w/@])@(?P<account>{ACCOUNT_ID})(?![\w-])|(?P<url>\bhttps?://[^\s<>]*[^\s<>.,;:!?)\]'\"])"
)


def to_adf(markdown: str) -> Node:
    # The signature is split off first, so that the preceding text cannot affect how it is parsed.
    text, _, last = markdown.rpartition("\n\n")
    if match := _SIGNATURE.fullmatch(last):
        signature = [_make_paragraph([*_make_text(match[1], []), *_make_text(match[2], [{"type": "code"}])])]
    else:
        text, signature = markdown, []
    if (content := _parse_markdown(text)) is not None:
        document = _make_document(content + signature)
        if len(msgspec.json.encode(document).decode()) <= MAX_DOCUMENT:
            return document
    return _make_document([_make_code_block(text), *signature])


def _parse_markdown(text: str) -> list[Node] | None:
    """Return the ADF blocks of `text`, or None if conversion would be too slow or change its meaning."""
    if len(text) > MAX_DOCUMENT or (outline := parse_blocks(text)) is None or len(outline) > MAX_BLOCKS:
        return None
    if "<" in text and find_mentions(text) != find_mentions(text.replace("<", "&lt; ")):
        return None  # HTML becomes plain text, and would no longer quote a mention
    tokens = _parser.parse(text)
    # The parser drops content that is nested deeper than its limit.
    return None if any(map(_is_too_deep, tokens)) else list(_convert_blocks(SyntaxTreeNode(tokens).children))


def _is_too_deep(token: Token) -> bool:
    return token.level >= MAX_NESTING - 2 or any(map(_is_too_deep, token.children or ()))


def _make_document(content: list[Node]) -> Node:
    return {"type": "doc", "version": 1, "content": content or [_make_paragraph()]}


def _make_node(kind: str, content: list[Node], **attrs: object) -> Node:
    return {"type": kind, "content": content} | ({"attrs": attrs} if attrs else {})


def _make_paragraph(content: Iterable[Node] = ()) -> Node:
    return _make_node("paragraph", list(content))


def _make_code_block(text: str, language: str = "") -> Node:
    return _make_node("codeBlock", list(_make_text(text, [])), **({"language": language} if language else {}))


def _convert_blocks(nodes: Sequence[SyntaxTreeNode], container: str | None = None) -> Iterator[Node]:
    """`container` is `quote` at any depth in a quote, else `list` in a list. Both hold paragraphs, lists and code."""
    for node in nodes:
        match node.type:
            case "paragraph":
                yield _make_paragraph(_convert_line(node))
            case "heading" if container:
                yield _make_paragraph(_convert_line(node, {"type": "strong"}))
            case "heading":
                yield _make_node("heading", _convert_line(node), level=int(node.tag[1]))
            case "fence" | "code_block":
                yield _make_code_block(node.content.removesuffix("\n"), "".join(node.info.split()[:1]))
            case "hr" if not container:
                yield {"type": "rule"}
            case "blockquote" if container == "quote":
                yield from _convert_blocks(node.children, container)
            case "blockquote":
                yield _make_node("blockquote", list(_convert_blocks(node.children, "quote")) or [_make_paragraph()])
            case "bullet_list" | "ordered_list":
                yield from _convert_list(node, container or "list")
            case "table" if container:
                for row in _list_rows(node):
                    cells = ([*_make_text(" | ", []), *_convert_line(cell)] for cell in row.children)
                    yield _make_paragraph([part for cell in cells for part in cell][1:])
            case "table":
                rows = [_make_node("tableRow", list(map(_convert_cell, row.children))) for row in _list_rows(node)]
                yield _make_node("table", rows)


def _convert_list(node: SyntaxTreeNode, container: str) -> Iterator[Node]:
    """An ADF list cannot contain a quote, so the list is split around each one."""
    entries: list[tuple[int, Node]] = []
    for number, item in enumerate(node.children, int(node.attrs.get("start", 1))):
        content = list(_convert_blocks(item.children, container)) or [_make_paragraph()]
        for is_quote, group in groupby(content, lambda block: block["type"] == "blockquote"):
            blocks = list(group)
            padding = [_make_paragraph()] if blocks[0]["type"].endswith("List") else []
            entries += [(number, each) for each in (blocks if is_quote else [_make_node("listItem", padding + blocks)])]
    for kind, entry_group in groupby(entries, lambda entry: entry[1]["type"]):
        numbers, nodes = map(list, zip(*entry_group, strict=True))
        if kind == "blockquote":
            yield from nodes
        elif node.type == "ordered_list":
            yield _make_node("orderedList", nodes, order=numbers[0])
        else:
            yield _make_node("bulletList", nodes)


def _list_rows(table: SyntaxTreeNode) -> list[SyntaxTreeNode]:
    return [row for section in table.children for row in section.children]


def _convert_cell(cell: SyntaxTreeNode) -> Node:
    return _make_node("tableHeader" if cell.type == "th" else "tableCell", [_make_paragraph(_convert_line(cell))])


def _convert_line(block: SyntaxTreeNode, *marks: Node) -> list[Node]:
    return list(_convert_inline(block.children[0].children, list(marks)))


def _convert_inline(nodes: Sequence[SyntaxTreeNode], marks: list[Node]) -> Iterator[Node]:
    links = [mark for mark in marks if mark["type"] == "link"]
    for node in nodes:
        if node.type in ("softbreak", "hardbreak"):
            yield {"type": "hardBreak"}
        elif node.type == "code_inline":
            yield from _make_text(node.content, [*links, {"type": "code"}])  # the code mark combines only with links
        elif node.type in _MARKS:
            mark = {"type": _MARKS[node.type]}
            yield from _convert_inline(node.children, marks if mark in marks else [*marks, mark])
        elif node.type in ("link", "image"):
            target = str(node.attrs.get("href") or node.attrs.get("src") or "")
            linked = marks if links or not target else [*marks, _make_link(target)]
            yield from _convert_inline(node.children, linked) if node.children else _make_text(target, linked)
        else:
            yield from _make_text(node.content, marks) if links else _convert_text(node.content, marks)


def _convert_text(text: str, marks: list[Node]) -> Iterator[Node]:
    """Mark up URLs and mentions in `text`. Jira does not link or notify from plain text."""
    offset = 0
    for match in _MENTION_OR_URL.finditer(text):
        yield from _make_text(text[offset : match.start()], marks)
        if match["account"]:
            yield {"type": "mention", "attrs": {"id": match["account"]}}
        else:
            yield from _make_text(match["url"], [*marks, _make_link(match["url"])])
        offset = match.end()
    yield from _make_text(text[offset:], marks)


def _make_link(target: str) -> Node:
    return {"type": "link", "attrs": {"href": target}}


def _make_text(text: str, marks: list[Node]) -> Iterator[Node]:
    if text:  # an empty text node makes the whole document invalid
        yield {"type": "text", "text": text} | ({"marks": marks} if marks else {})
