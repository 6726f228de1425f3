"""Parses the wiki markup of Jira Data Center into an Atlassian document, for `to_markdown`.

Quotes and code decide whether a mention counts, so they must keep their extent. Markup without a Markdown form stays
text. The time is linear in the length of the text.
"""

import html
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from adapters.trackers.jira.to_adf import Node

_CODE_BLOCK = re.compile(
    r"(?<![\\{])\{(?P<macro>code|noformat)(?::(?P<options>[^{}\n]*+))?\}(?P<code>.*?)(?:\{(?P=macro)\}|\Z)", re.S | re.I
)
_CODE_PLACEHOLDER = re.compile(r"\0(\d+)\0")
_QUOTE_TAG = re.compile(r"(?<![\\{])\{quote\}", re.I)
_PANEL_TAG = re.compile(r"(?<![\\{])\{panel(?::(?:[^{}\n]*?\btitle=([^{}|\n]*+))?[^{}\n]*+)?\}", re.I)
_LINE_PREFIX = re.compile(r"(?:h(?P<level>[1-6])\.|(?P<quote>bq\.)|(?P<bullets>[*#]{1,20}|-))(?:\s+|$)")
_CELL = re.compile(r"(\|\|?)((?:\\.|\[[^\[\]]*+\]|![^!|\s]++\|[^!|]*+!|[^|])++)")
_ESCAPE = r"\\[-#*_+?|^~@\[\](){}!%]|&#?\w{1,8};"
_INLINE = re.compile(
    rf"(?P<escape>{_ESCAPE})"
    r"|(?P<break>\\\\(?!\S))"
    r"|\{\{(?!\s)(?:\{\})?(?P<code>(?:\\.|(?!\{\{)[^\\])+?)(?:\{\})?\}\}(?!\})"
    r"|\[(?:(?P<label>(?:\\.|[^\[\]|\\])*+)\|)?"
    r"(?P<target>(?:[~^]|https?://|mailto:)[^\[\]|]++)(?:\|[^\[\]]*+)?\]"
    r"|(?<!\w)!(?P<image>https?://[^\s!|]++|[^\s!|\\][^!|\\]*\.\w{1,8})(?:\|[^!]*+)?!"
    r"|(?P<url>\bhttps?://[^\s<>\[\]{}|\\]*[^\s<>\[\]{}|\\.,;:!?*_])"
    r"|(?P<color>\{color(?::[^{}]*+)?\})"
    r"|\{(?P<tag>[*_-])\}"
    r"|(?P<delimiter>\*+|_+|-+)",
    re.I,
)
_MARKS = {"*": "strong", "_": "em", "-": "strike"}


def parse_wiki(markup: str) -> Node:
    code_blocks: list[Node] = []

    def extract_code_block(match: re.Match[str]) -> str:
        code = match["code"].removeprefix("\n").removesuffix("\n")
        option = r"(?:^|\|)(?:language=)?" if match["macro"].lower() == "code" else "^title="
        language = re.search(rf"{option}(?!none\b)([\w+#.-]+)(?:\||$)", match["options"] or "")
        code_blocks.append(_make_node("codeBlock", [_make_text(code)], language=language[1] if language else ""))
        return f"\0{len(code_blocks) - 1}\0"

    text = _CODE_BLOCK.sub(extract_code_block, re.sub(r"\r\n?", "\n", markup.replace("\0", "")))
    parser, content = _BlockParser(code_blocks), []
    for index, section in enumerate(_QUOTE_TAG.split(_PANEL_TAG.sub("\n\n\\1\n\n", text))):
        blocks = parser.parse_section(section)
        content += [_make_node("blockquote", blocks)] if index % 2 and blocks else blocks
    return {"type": "doc", "version": 1, "content": content}


def _make_node(kind: str, content: list[Node], **attrs: object) -> Node:
    return {"type": kind, "content": content, "attrs": attrs}


def _make_text(text: str, *marks: Node) -> Node:
    return {"type": "text", "text": text, "marks": list(marks)}


class _BlockParser:
    def __init__(self, code_blocks: Sequence[Node]) -> None:
        self._code_blocks = code_blocks

    def parse_section(self, text: str) -> list[Node]:
        groups = groupby(map(str.strip, text.split("\n")), bool)
        return [block for has_text, lines in groups if has_text for block in self._parse_lines(list(lines))]

    def _parse_lines(self, lines: Sequence[str]) -> list[Node]:
        """Parse consecutive `lines`, of which none is blank. A plain line continues a paragraph or a list item."""
        blocks: list[Node] = []
        container = blocks
        for line in lines:
            prefix = _LINE_PREFIX.match(line)
            text = line[prefix.end() :] if prefix else line
            if prefix and prefix["bullets"]:
                container = _add_list_item(blocks, prefix["bullets"])
                self._add_text(container, text)
            elif prefix:
                container, content = blocks, self._add_text([], text)
                if prefix["level"] and content and content[0]["type"] == "paragraph":
                    content[0] = _make_node("heading", content[0]["content"], level=int(prefix["level"]))
                blocks += [_make_node("blockquote", content)] if prefix["quote"] and content else content
            elif line in ("----", "-----"):
                container = blocks
                blocks.append({"type": "rule"})
            elif line.startswith("|") and (cells := _CELL.findall(line)):
                container = blocks
                if not blocks or blocks[-1]["type"] != "table":
                    blocks.append(_make_node("table", []))
                blocks[-1]["content"].append(_make_node("tableRow", [self._parse_cell(*cell) for cell in cells]))
            else:
                self._add_text(container, line)
        return blocks

    def _parse_cell(self, separator: str, text: str) -> Node:
        return _make_node("tableHeader" if separator == "||" else "tableCell", self._add_text([], text))

    def _add_text(self, blocks: list[Node], line: str) -> list[Node]:
        """Append the paragraphs and code blocks of `line` to `blocks`, and return `blocks`."""
        for index, part in enumerate(_CODE_PLACEHOLDER.split(line)):
            if index % 2:
                blocks.append(self._code_blocks[int(part)])
            elif content := _parse_inline(part.strip()):
                if blocks and blocks[-1]["type"] == "paragraph":
                    blocks[-1]["content"] += [{"type": "hardBreak"}, *content]
                else:
                    blocks.append(_make_node("paragraph", content))
        return blocks


def _add_list_item(blocks: list[Node], bullets: str) -> list[Node]:
    """Append an item to the list in `blocks` at the depth of `bullets`, and return the item's content."""
    for depth, bullet in enumerate(bullets, 1):
        kind, is_innermost = "orderedList" if bullet == "#" else "bulletList", depth == len(bullets)
        if not blocks or not (blocks[-1]["type"] == kind if is_innermost else blocks[-1]["type"].endswith("List")):
            blocks.append(_make_node(kind, []))
        if is_innermost or not blocks[-1]["content"]:
            blocks[-1]["content"].append(_make_node("listItem", []))
        blocks = blocks[-1]["content"][-1]["content"]
    return blocks


def _unescape_text(text: str) -> str:
    return re.sub(_ESCAPE, lambda match: match[0][1] if match[0][0] == "\\" else html.unescape(match[0]), text)


def _parse_inline(line: str) -> list[Node]:
    tokens = list(_INLINE.finditer(line))
    paired_offsets, offset = _pair_delimiters(line, tokens), 0
    active_marks: set[str] = set()
    nodes: list[Node] = []
    for token in [*tokens, None]:
        text = line[offset : token.start() if token else None]
        is_paired = token is not None and token.start() in paired_offsets
        for node in [
            *([_make_text(text)] if text else []),
            *(_convert_token(token) if token and not is_paired else []),
        ]:
            if node["type"] == "text" and {"type": "code"} not in node["marks"]:
                node["marks"] += [{"type": name} for name in sorted(active_marks)]
            if nodes and node["type"] == nodes[-1]["type"] == "text" and node["marks"] == nodes[-1]["marks"]:
                nodes[-1]["text"] += node["text"]  # `to_markdown` escapes by a character's neighbours
            else:
                nodes.append(node)
        if token:
            active_marks ^= {_MARKS[token["tag"] or token[0]]} if is_paired else set()
            offset = token.end()
    return nodes


def _pair_delimiters(line: str, tokens: Sequence[re.Match[str]]) -> set[int]:
    """Return the offsets of the delimiters in `line` that open or close a text effect."""
    paired_offsets: set[int] = set()
    open_offsets: dict[str, int] = {}
    for token in tokens:
        if (delimiter := token["tag"] or token["delimiter"]) not in _MARKS:
            continue
        before, after = line[token.start() - 1 : token.start()], line[token.end() : token.end() + 1]
        if delimiter in open_offsets and (token["tag"] or (before.strip() and not after.isalnum())):
            paired_offsets |= {open_offsets.pop(delimiter), token.start()}
        elif token["tag"] or (after.strip() and not before.isalnum()):
            open_offsets[delimiter] = token.start()
    return paired_offsets


def _convert_token(token: re.Match[str]) -> Iterator[Node]:
    target = token["target"] or ""
    if token["break"]:
        yield {"type": "hardBreak"}
    elif token["code"]:
        yield _make_text(_unescape_text(token["code"]), {"type": "code"})
    elif target.startswith("~"):
        yield {"type": "mention", "attrs": {"id": target[1:].strip()}}
    elif target.startswith("^") or token["image"]:
        yield {"type": "mediaInline", "attrs": {"alt": token["image"] or target[1:]}}
    elif target:
        link = {"type": "link", "attrs": {"href": target.strip()}}
        for node in _parse_inline(token["label"] or "") or [_make_text(target.strip())]:
            yield node | {"marks": [*node.get("marks", ()), link]}
    elif not token["color"]:
        yield _make_text(_unescape_text(token[0]) if token["escape"] else token[0])
