"""Parses Markdown into a tree of safe elements. The dashboard creates them one by one, and never parses HTML."""

from functools import cache

import anyio
lazy from markdown_it import MarkdownIt
lazy from markdown_it.token import Token

from runtime.control.fleet import Fleet
from runtime.control.requests import RenderMarkdown
from runtime.control.views import Element

MAX_TEXT_LENGTH = 65_536
"""A longer text is shown verbatim."""
_SCHEMES = ("https://", "http://", "mailto:")


@cache
def _get_parser() -> MarkdownIt:
    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


async def render_markdown(fleet: Fleet, request: RenderMarkdown) -> list[list[Element | str]]:
    """Parse in a thread, so that a long text does not block the actors."""
    return await anyio.to_thread.run_sync(lambda: list(map(parse_markdown, request.texts)))


def parse_markdown(text: str) -> list[Element | str]:
    if len(text) > MAX_TEXT_LENGTH:
        return [Element("pre", [text])]
    root = Element("", [])
    parents = [root]
    for block in _get_parser().parse(text):
        for token in (block.children or []) if block.type == "inline" else [block]:
            if token.hidden:
                continue
            if token.nesting < 0:
                parents.pop()
                continue
            parents[-1].children.append(node := _convert_token(token))
            if token.nesting > 0 and isinstance(node, Element):
                parents.append(node)
                if len(parents) > 50:  # the parser bounds the nesting of blocks, but not that of emphasis
                    return [Element("pre", [text])]
    return root.children


def _convert_token(token: Token) -> Element | str:
    match token.type:
        case "text":
            return token.content
        case "softbreak":
            return " "
        case "code_inline":
            return Element("code", [token.content])
        case "fence" | "code_block":
            return Element("pre", [token.content])
        case "link_open":
            return _build_link(str(token.attrs["href"]), [])
        case "image":  # loading it would tell its host who reads the item, and when
            return _build_link(str(token.attrs["src"]), [f"[image: {token.content}]" if token.content else "[image]"])
    return Element(token.tag, [], start=int(token.attrs.get("start", 1)))


def _build_link(url: str, children: list[Element | str]) -> Element:
    return Element("a", children, url) if url.lower().startswith(_SCHEMES) else Element("span", children)
