"""Detecting edits to an item's title and description. A revision is a digest of the two."""

import hashlib

from runtime.domain.model.items import normalize_name
from runtime.domain.model.mirror import Entry
from runtime.domain.text.mentions import find_mentions

MAX_OWN_REVISIONS = 32


def compute_revision(title: str, body: str) -> str:
    return hashlib.sha256(f"{title.strip()}\0{body.strip()}".encode(errors="replace")).hexdigest()[:12]


def is_edited_since(entry: Entry | None, revision: str) -> bool:
    """Return True if anyone but the fleet has changed the text since `revision`. An empty `revision` never expires."""
    if entry is None or not revision:
        return False
    current = compute_revision(entry.item.title, entry.item.body)
    return current != revision and not {current, revision} <= set(entry.own_revisions)


def extend_own_revisions(chain: tuple[str, ...], before: str, after: str) -> tuple[str, ...]:
    """Return `Entry.own_revisions` once the fleet has changed revision `before` to `after`."""
    return tuple(dict.fromkeys((*(chain if before in chain else ()), before, after)))[-MAX_OWN_REVISIONS:]


def has_new_mention(before: tuple[str, str], after: tuple[str, str], handle: str, account: str) -> bool:
    """Return True if the title and description `after` address `handle` or `account`, and `before` did not."""

    def is_addressed(texts: tuple[str, str]) -> bool:
        found = find_mentions("\n\n".join(texts))
        return normalize_name(handle) in found.slash | found.at or normalize_name(account) in found.at

    return is_addressed(after) and not is_addressed(before)
