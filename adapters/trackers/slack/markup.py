"""Slack's escapes. Every mention that notifies is written in angle brackets, so escaped text notifies nobody."""

import re
from collections.abc import Container

USER_ID = re.compile(r"[UW][A-Z0-9]{8,}")
_MENTION = re.compile(rf"(?<![\w/])@({USER_ID.pattern})\b")
_REFERENCE = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")
_ESCAPES = (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"))


def encode_text(text: str, trusted_ids: Container[str]) -> str:
    for plain, escaped in _ESCAPES:
        text = text.replace(plain, escaped)
    return _MENTION.sub(lambda match: f"<{match[0]}>" if match[1] in trusted_ids else match[0], text)


def decode_text(text: str) -> str:
    text = _REFERENCE.sub(_decode_reference, text).replace(":robot_face:", "🤖")
    for plain, escaped in reversed(_ESCAPES):
        text = text.replace(escaped, plain)
    return text


def _decode_reference(match: re.Match[str]) -> str:
    target, label = match[1], match[2]
    if target.startswith("@"):
        return target
    if target.startswith("#"):
        return f"#{label}" if label else target
    if target.startswith("!"):
        return label or f"@{target[1:]}"
    # Slack links any text that looks like a URL, and keeps the typed text as the label.
    if not label or label in (target, target.partition("://")[2], target.removeprefix("mailto:")):
        return label or target
    return f"[{label}]({target})"
