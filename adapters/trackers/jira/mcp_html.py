"""Converts between Atlassian documents and the HTML in which Rovo's tools take and return them.

The tools' other format, Markdown, has no mentions or attachments.
"""

import re
from html import escape
from html.parser import HTMLParser

from adapters.trackers.jira.to_adf import Node

MAX_DEPTH = 60
"""Elements that are nested deeper lose their tags, and keep their text."""

_NODE_TAGS = {"paragraph": "p", "blockquote": "blockquote", "bulletList": "ul", "orderedList": "ol", "listItem": "li"}
_NODE_TAGS |= {"table": "table", "tableRow": "tr", "tableHeader": "th", "tableCell": "td", "codeBlock": "pre"}
_MARK_TAGS = {"code": "code", "strong": "strong", "em": "em", "strike": "s"}
_NODE_TYPES = {tag: kind for kind, tag in _NODE_TAGS.items()} | {"summary": "paragraph", "figcaption": "paragraph"}
_NODE_TYPES |= {"br": "hardBreak", "hr": "rule"} | dict.fromkeys(("div", "details", "figure", "section"), "panel")
_MARK_TYPES = {tag: kind for kind, tag in _MARK_TAGS.items()} | {"b": "strong", "i": "em", "del": "strike"}
_VOID_TAGS = {"br", "hr", "img", "input", "col"}


def to_html(node: Node) -> str:
    attrs, content = node.get("attrs", {}), "".join(map(to_html, node.get("content", ())))
    match node["type"]:
        case "doc":
            return content
        case "text":
            text = escape(node["text"], quote=False)
            for mark in reversed(node.get("marks", ())):
                tag = _MARK_TAGS.get(mark["type"], "a")
                target = f' href="{escape(mark["attrs"]["href"])}"' if tag == "a" else ""
                text = f"<{tag}{target}>{text}</{tag}>"
            return text
        case "mention":
            return f'<span data-type="mention" data-user-id="{escape(attrs["id"])}">@{escape(attrs["id"])}</span>'
        case "hardBreak" | "rule":
            return "<hr>" if node["type"] == "rule" else "<br>"
        case "heading":
            return f"<h{attrs['level']}>{content}</h{attrs['level']}>"
        case "codeBlock":
            language = f' class="language-{escape(attrs["language"])}"' if attrs.get("language") else ""
            return f"<pre><code{language}>{content}</code></pre>"
        case "orderedList" if attrs.get("order", 1) != 1:
            return f'<ol start="{attrs["order"]}">{content}</ol>'
    return f"<{_NODE_TAGS[node['type']]}>{content}</{_NODE_TAGS[node['type']]}>"


def parse_html(html: str) -> Node:
    parser = _DocumentParser()
    parser.feed(html)
    parser.close()
    return parser.document


class _DocumentParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.document: Node = {"type": "doc", "version": 1, "content": []}
        self._open_elements: list[tuple[str, Node, list[Node]]] = [("", self.document, [])]
        """For each: its tag, the node that receives its content, and the marks of its text."""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        _, parent, marks = self._open_elements[-1]
        attributes = {name: value or "" for name, value in attrs}
        if len(self._open_elements) > MAX_DEPTH:
            return
        if parent["type"] == "codeBlock":
            parent["attrs"]["language"] = attributes.get("class", "").removeprefix("language-")
        elif node := _create_node(tag, attributes):
            parent["content"].append(node)
            parent = node
        elif tag in _MARK_TYPES:
            marks = [*marks, {"type": _MARK_TYPES[tag]}]
        elif tag == "a" and attributes.get("href"):
            marks = [*marks, {"type": "link", "attrs": {"href": attributes["href"]}}]
        if tag not in _VOID_TAGS:
            self._open_elements.append((tag, parent, marks))

    def handle_endtag(self, tag: str) -> None:
        if indexes := [index for index, element in enumerate(self._open_elements) if element[0] == tag]:
            del self._open_elements[indexes[-1] :]

    def handle_data(self, data: str) -> None:
        _, parent, marks = self._open_elements[-1]
        follows_text = bool(parent["content"]) and parent["content"][-1]["type"] in ("text", "mention")
        if data.strip() or follows_text or parent["type"] in ("paragraph", "heading", "codeBlock"):
            parent["content"].append({"type": "text", "text": data, "marks": marks})


def _create_node(tag: str, attributes: dict[str, str]) -> Node | None:
    """Return the node for an element, or None if the element at most formats text."""
    data_type = attributes.get("data-type", "")
    attrs: dict[str, object] = {}
    if data_type == "mention" and attributes.get("data-user-id"):
        kind, attrs = "mention", {"id": attributes["data-user-id"]}
    elif data_type in ("media", "media-inline") or tag == "img":
        kind = "media" if tag == "div" else "mediaInline"
        attrs = {"alt": attributes.get("data-alt") or attributes.get("alt")}
    elif "data-card-appearance" in attributes:
        kind, attrs = "inlineCard", {"url": attributes.get("href")}
    elif re.fullmatch("h[1-6]", tag):
        kind, attrs = "heading", {"level": int(tag[1])}
    elif tag == "ol" and re.fullmatch("[0-9]{1,9}", attributes.get("start", "")):
        kind, attrs = "orderedList", {"order": int(attributes["start"])}
    elif not (kind := _NODE_TYPES.get(tag, "")):
        return None
    return {"type": kind, "attrs": attrs, "content": []}
