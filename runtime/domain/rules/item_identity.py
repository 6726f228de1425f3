"""Decides whether the item that now has an id is the one that had it before.

A server names each item with a `uid`. A file has none, and its inode and times change with every editor and checkout,
so it is recognised by its content: its `fingerprints`, or else its title and description together.
"""

import hashlib
from collections.abc import Iterable

from runtime.domain.model.items import Item
from runtime.domain.model.mirror import Entry, Note

MAX_FINGERPRINTS = 8


def compute_digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:16]


def make_fingerprints(comment_times: Iterable[float]) -> tuple[str, ...]:
    """Return `Item.fingerprints` for an item whose comments were created at `comment_times`: the oldest and newest."""
    times, half = sorted(comment_times), MAX_FINGERPRINTS // 2
    return tuple(dict.fromkeys(f"{time:.3f}" for time in times[:half] + times[-half:]))


def derive_uid(item: Item) -> str:
    """Return the uid of `item` when it is first seen, or "" if its tracker offers nothing to derive one from."""
    return item.uid or ("" if item.fingerprints is None else compute_digest(item.title, item.body))


def is_same_item(stored: Entry, item: Item) -> bool:
    """Return True if there is evidence that `item` is the item in `stored`."""
    old = stored.item
    if item.fingerprints is not None:
        is_shared = not set(item.fingerprints).isdisjoint(old.fingerprints or ())
        return is_shared or derive_uid(item) == stored.uid or (item.title, item.body) == (old.title, old.body)
    if item.uid and stored.uid:
        return item.uid == stored.uid
    if item.created_at and old.created_at:  # stored by schema 1, or by an adapter that sets no uid
        return item.created_at == old.created_at
    return item.title == old.title


def is_replaced(stored: Entry, item: Item) -> bool:
    """Return True if there is evidence that `item` is not the item in `stored`."""
    if item.fingerprints is not None:
        # A file without dated comments was never claimed, and any change to it may be an edit.
        return bool(stored.item.fingerprints) and not is_same_item(stored, item)
    return bool(item.uid) and not is_same_item(stored, item)


def is_comment_replaced(entry: Entry, old: Note, new: Note) -> bool:
    """Return True if `new` is not an edit of `old`, but a later comment with the same id, on the item in `entry`."""
    if not entry.uid or new.created_at <= old.created_at or (new.text, new.record) == (old.text, old.record):
        return False
    # In a file, a person's comment has the file's time until the fleet dates it.
    return entry.item.fingerprints is None or bool(old.record and new.record and old.record.key != new.record.key)
