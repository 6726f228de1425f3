"""Access to JSON from a provider, in which any value may have the wrong type."""

import json
from typing import Any

type Document = dict[str, Any]


def decode_document(source: bytes) -> Document | None:
    """Return the JSON object in `source`, or None if there is none."""
    try:
        # Unlike msgspec, json accepts NaN and unpaired surrogates, which must not hide the usage beside them.
        document = json.loads(source.decode(errors="replace"))
    except ValueError, RecursionError:
        return None
    return document if isinstance(document, dict) else None


def get_object(document: Document, name: str) -> Document:
    value = document.get(name)
    return value if isinstance(value, dict) else {}


def get_objects(document: Document, name: str) -> list[Document]:
    value = document.get(name)
    return [element for element in value if isinstance(element, dict)] if isinstance(value, list) else []


def get_text(document: Document, name: str) -> str | None:
    value = document.get(name)
    return value if isinstance(value, str) and value else None


def measure_text(value: Any) -> int:
    """Return the total length of the strings in the JSON `value`."""
    length = 0
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            length += len(value)
        elif isinstance(value, dict):
            pending.extend(value.values())
        elif isinstance(value, list):
            pending.extend(value)
    return length
