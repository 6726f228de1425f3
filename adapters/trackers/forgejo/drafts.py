"""The title prefix that makes a pull request a draft."""

import re

from adapters.trackers.forgejo.edits import MAX_TITLE_BYTES, validate_title

DRAFT_PREFIX = "WIP: "
_DEFAULT_PREFIXES = re.compile(r"\A(?:\s*(?:WIP:|\[WIP\]))+\s*", re.IGNORECASE)
_CONFIGURED_PREFIX = re.compile(r"\A(?:\[[^\]]*\]|[^\s:]+:?)\s*")


def strip_draft_prefix(title: str, is_draft: bool = False) -> str:
    """Remove the default prefixes. If the server reports `is_draft` without one, its first word is the prefix."""
    stripped = _DEFAULT_PREFIXES.sub("", title)
    return _CONFIGURED_PREFIX.sub("", title) if is_draft and stripped == title else stripped


def format_title(title: str, prefix: str) -> str:
    """Return `title` with `prefix` as its only draft prefix, shortened if `prefix` makes it too long."""
    validate_title(title)
    title = strip_draft_prefix(title.strip()) or "WIP"
    return (prefix + title).encode()[:MAX_TITLE_BYTES].decode(errors="ignore").rstrip()
