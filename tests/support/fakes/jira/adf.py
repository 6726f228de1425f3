"""Builds Atlassian documents, and validates them as Jira does."""

import json

_INLINE = {"text", "hardBreak", "mention", "emoji", "inlineCard"}
_NESTED = {"paragraph", "bulletList", "orderedList", "codeBlock"}
_BLOCKS = _NESTED | {"blockquote", "heading", "rule"}
_CHILDREN = {
    "doc": _BLOCKS | {"table"},
    "paragraph": _INLINE,
    "heading": _INLINE,
    "codeBlock": {"text"},
    "blockquote": _NESTED,
    "listItem": _NESTED,
    "bulletList": {"listItem"},
    "orderedList": {"listItem"},
    "table": {"tableRow"},
    "tableRow": {"tableHeader", "tableCell"},
    "tableHeader": _BLOCKS,
    "tableCell": _BLOCKS,
}


def make_node(kind, *content, **attrs):
    children = [{"type": "text", "text": child} if isinstance(child, str) else child for child in content]
    return {"type": kind} | ({"content": children} if children else {}) | ({"attrs": attrs} if attrs else {})


def make_document(*content):
    return {"type": "doc", "version": 1, "content": list(content)}


def from_text(text):
    return make_document(*(make_node("paragraph", paragraph) for paragraph in text.split("\n\n") if paragraph))


def to_text(tree):
    """Return the visible text of `tree`."""
    if tree["type"] in _INLINE:
        return tree.get("text") or ("@" + tree["attrs"]["id"] if tree["type"] == "mention" else "\n")
    separator = "" if tree["type"] in ("paragraph", "heading", "codeBlock") else "\n\n"
    return separator.join(map(to_text, tree.get("content", ())))


def is_valid(document):
    is_document = isinstance(document, dict) and (document.get("type"), document.get("version")) == ("doc", 1)
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    return is_document and len(text) <= 32_767 and _is_valid_node(document)


def _is_valid_node(tree):
    kind, content = tree["type"], tree.get("content", [])
    marks = [mark["type"] for mark in tree.get("marks", ())]
    if kind == "text":
        return tree["text"] and len(set(marks)) == len(marks) and ("code" not in marks or {*marks} <= {"code", "link"})
    if marks or (not content and kind in _CHILDREN and kind not in ("doc", "paragraph", "heading", "codeBlock")):
        return False
    if kind == "listItem" and content[0]["type"].endswith("List"):
        return False
    return all(child["type"] in _CHILDREN[kind] and _is_valid_node(child) for child in content)
