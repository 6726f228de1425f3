"""Converts an Atlassian document from `to_adf` to the wiki markup of Jira Data Center.

Existing converters do not escape text, so a brace or a bracket in it would run a macro or notify someone.
"""

import re
from collections.abc import Container, Iterator, Sequence
from urllib.parse import quote

from adapters.trackers.jira.to_adf import Node

MAX_MARKUP = 32_767
"""Characters in a comment or description, by Jira's default setting."""

_LANGUAGES = {"bash", "c", "c#", "c++", "cpp", "css", "go", "groovy", "html", "java", "javascript", "js", "json"}
_LANGUAGES |= {"lua", "perl", "php", "python", "r", "ruby", "scala", "sh", "sql", "swift", "xml", "yaml"}
_DELIMITERS = {"strong": "*", "em": "_", "strike": "-"}
_BOUNDARIES = {"", " ", "\n", *".,:;()"}
_BACKSLASH_ESCAPED = re.compile(
    r"[{}\[\]|]|!(?! )|\?(?=\?)|^#"
    r"|[*_+^~-](?!(?<=[^\W_].)[^\W_]|(?<= .) )"  # inactive between two letters or two spaces
    r"|\((?=(?:[yniox/!?*+-]|on|off|\*[rgby]|flag|flagoff)\))|(?<=[:;])[()]"  # emoticons
)
_ENTITY_ESCAPED = re.compile(r"[\\\r\n]|&(?=#?\w+;)|(?:(?<=^h[1-6])|(?<=^bq))\.|:(?=[DPp]\b)")
_MENTION = re.compile(r"(?<![\w/@])@(\w(?:[\w.@+-]{0,253}\w)?)")
_LINK_SCHEME = re.compile(r"(?:https?://|mailto:)", re.I)


def to_wiki(document: Node, user_names: Container[str]) -> str:
    """Return `document` as markup. `@name` becomes a mention if the casefolded name is in `user_names`."""
    renderer, blocks = _Renderer(user_names), document["content"]
    if len(markup := renderer.render_blocks(blocks)) <= MAX_MARKUP:
        return markup
    # A code block needs no escapes. A signature must stay outside it.
    is_signed = len(blocks) > 1 and _extract_text(blocks[-1]).startswith("— 🤖 /")
    text = "\n\n".join(map(_extract_text, blocks[:-1] if is_signed else blocks))
    return "\n\n".join([_render_code(text, ""), *([renderer.render_blocks(blocks[-1:])] if is_signed else [])])


def _extract_text(node: Node) -> str:
    separator = "" if node["type"] in ("paragraph", "heading", "codeBlock") else "\n"
    if node["type"] == "mention":
        return f"@{node['attrs']['id']}"
    text: str = node.get("text", "\n" if node["type"] == "hardBreak" else "")
    return text + separator.join(map(_extract_text, node.get("content", ())))


def _escape_text(text: str) -> str:
    parts = _ENTITY_ESCAPED.split(text)
    entities = [f"&#{ord(character)};" for character in _ENTITY_ESCAPED.findall(text)]
    escaped = (_BACKSLASH_ESCAPED.sub(r"\\\g<0>", part) for part in parts)
    return "".join(part + entity for part, entity in zip(escaped, [*entities, ""], strict=True))


def _render_monospace(text: str) -> str:
    """Jira interprets markup inside `{{…}}` too, and ignores the braces if a space is next to them."""
    return "{{" + re.sub(r"^\s|\s$", lambda space: f"&#{ord(space[0])};", _escape_text(text)) + "}}"


def _render_code(code: str, language: str) -> str:
    """No escape works inside a macro, so `code` gets one whose closing tag it does not contain."""
    tags = set(re.findall(r"\{(code|noformat|quote)", code.lower()))
    if "quote" in tags or tags == {"code", "noformat"}:
        return "\n".join(_render_monospace(line or " ") for line in code.split("\n"))
    if "code" not in tags and (language in _LANGUAGES or "noformat" in tags):
        return f"{{code:{language if language in _LANGUAGES else 'none'}}}\n{code}\n{{code}}"
    # For a language that it does not know, the code macro shows an error.
    title = f":title={language}" if re.fullmatch(r"[\w+#.-]+", language) else ""
    return f"{{noformat{title}}}\n{code}\n{{noformat}}"


class _Renderer:
    def __init__(self, user_names: Container[str]) -> None:
        self._user_names = user_names

    def render_blocks(self, nodes: Sequence[Node]) -> str:
        return "\n\n".join(self._render_block(node, "") for node in nodes)

    def _render_block(self, node: Node, bullets: str) -> str:
        """`bullets` has one character for each list that encloses `node`."""
        content, attrs = node.get("content", ()), node.get("attrs", {})
        match node["type"]:
            case "heading":
                return f"h{attrs['level']}. {self._render_line(content).replace('\n', ' ')}"
            case "codeBlock":
                return _render_code(_extract_text(node), attrs.get("language", ""))
            case "rule":
                return "----"
            case "blockquote":
                return f"{{quote}}\n{self.render_blocks(content)}\n{{quote}}"
            case "bulletList" | "orderedList":
                return "\n".join(self._render_items(node, bullets))
            case "table":
                return "\n".join(self._render_row(row["content"]) for row in content)
        return self._render_line(content)

    def _render_items(self, node: Node, bullets: str) -> Iterator[str]:
        start = node.get("attrs", {}).get("order", 1)
        bullets += "#" if node["type"] == "orderedList" and start == 1 else "*"  # Jira always counts from 1
        for number, item in enumerate(node["content"], start):
            text = "\n".join(self._render_block(block, bullets) for block in item["content"])
            yield f"{bullets} {text}" if start == 1 else f"{bullets} {number}. {text}"

    def _render_row(self, cells: Sequence[Node]) -> str:
        separator = "||" if cells[0]["type"] == "tableHeader" else "|"
        return separator + "".join((self.render_blocks(cell["content"]) or " ") + separator for cell in cells)

    def _render_line(self, nodes: Sequence[Node]) -> str:
        texts = ["", *map(_extract_text, nodes), ""]
        parts = []
        for index, node in enumerate(nodes, 1):
            marks, text = {mark["type"]: mark for mark in node.get("marks", ())}, texts[index]
            if node["type"] == "hardBreak" or not (marks and text.strip()):
                parts.append(text if node["type"] == "hardBreak" else self._render_text(text))
                continue
            start, end = len(text) - len(text.lstrip()), len(text.rstrip())
            before, core, after = ("", text, "") if "code" in marks else (text[:start], text[start:end], text[end:])
            markup = self._render_marked_text(core, marks)
            is_separate = {(texts[index - 1] + before)[-1:], (after + texts[index + 1])[:1]} <= _BOUNDARIES
            for delimiter in (_DELIMITERS[name] for name in marks if name in _DELIMITERS):
                delimiter = delimiter if is_separate else f"{{{delimiter}}}"
                markup = delimiter + markup + delimiter
            parts.append(_escape_text(before) + markup + _escape_text(after))
        return "".join(parts)

    def _render_marked_text(self, text: str, marks: Node) -> str:
        if "link" not in marks:
            return _render_monospace(text) if "code" in marks else self._render_text(text)
        label, target = (_render_monospace if "code" in marks else _escape_text)(text), marks["link"]["attrs"]["href"]
        if not _LINK_SCHEME.match(target):  # Jira would read it as a user, an attachment or an issue
            return label if text == target else f"{label} {_escape_text(f'({target})')}"
        url = quote(target, safe="%/:?#@!$&'()*+,;=")
        return f"[{url}]" if text == url and "code" not in marks else f"[{label}|{url}]"

    def _render_text(self, text: str) -> str:
        parts, offset = [], 0
        for match in _MENTION.finditer(text):
            if match[1].casefold() in self._user_names:
                parts += [_escape_text(text[offset : match.start()]), f"[~{match[1]}]"]
                offset = match.end()
        return "".join([*parts, _escape_text(text[offset:])])
