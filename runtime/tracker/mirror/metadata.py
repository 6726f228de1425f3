"""What is stored about a board besides its items and comments."""

from collections.abc import Mapping
from typing import Any, Literal

from runtime.domain.model.mirror import Cursor
from runtime.domain.model.repositories import COORDINATION_ID, build_item_id, split_item_id
from runtime.state.store.store import Store

type Group = Literal[
    "boards",
    "changed_pulls",
    "deferred_reads",
    "identities",
    "ignored_members",
    "label_ids",
    "missing_labels",
    "refusal_nudges",
    "resync",
    "resync_since",
    "served_since",
]
_SYNC_GROUPS: tuple[Group, ...] = (
    *("resync", "resync_since", "missing_labels", "label_ids"),
    *("changed_pulls", "deferred_reads", "ignored_members"),
)
_RAISED = "raised"


class BoardMetadata:
    """The only writer of the tracker's cursor and key-value groups."""

    def __init__(self, tracker: str, store: Store) -> None:
        self._tracker, self._store = tracker, store
        self.overlays = store.open_values(f"ledger/{tracker}")
        """The data of `WriteOverlay`, by item id."""

    def get_cursor(self) -> Cursor | None:
        return self._store.cursors.get(self._tracker)

    def store_cursor(self, cursor: Cursor) -> None:
        if cursor != self.get_cursor():
            self._store.cursors.put(self._tracker, cursor)

    def get_value(self, group: Group, repository_id: str = COORDINATION_ID) -> Any:
        return self._store.kv.get(group, build_item_id(self._tracker, repository_id))

    def set_value(self, group: Group, value: object, repository_id: str = COORDINATION_ID) -> None:
        """Store `value` as JSON. None deletes it."""
        key = build_item_id(self._tracker, repository_id)
        if value is None:
            self._store.kv.delete(group, key)
        else:
            self._store.open_values(group)[key] = value

    def list_repository_ids(self, group: Group) -> list[str]:
        """Return the repositories that have a value in `group`."""
        keys = self._store.kv.get_group(group)
        others = [repository_id for tracker, repository_id in map(split_item_id, keys) if tracker == self._tracker]
        return [COORDINATION_ID] * (self._tracker in keys) + sorted(filter(None, others))

    def list_missing_labels(self, repository_id: str = COORDINATION_ID) -> list[str]:
        """Return the protocol labels that were renamed or deleted and are not repaired yet."""
        return self.get_value("missing_labels", repository_id) or []

    def request_resync(self, *, is_restored: bool = False) -> None:
        """Make the next poll read the whole board. `is_restored`: there is proof that the tracker has lost changes."""
        self.set_value("resync", is_restored or bool(self.get_value("resync")))

    def needs_resync(self) -> bool:
        return self.get_value("resync") is not None

    def get_raised_stamps(self) -> Mapping[str, str]:
        """Return the stamp of each condition that the fleet has announced, by key. All trackers share them."""
        return self._store.kv.get_group(_RAISED)

    def set_raised_stamp(self, key: str, stamp: str | None) -> None:
        if stamp is None:
            self._store.kv.delete(_RAISED, key)
        else:
            self._store.kv.put(_RAISED, stamp, key)

    def clear_raised_stamps(self) -> None:
        self._store.kv.clear(_RAISED)

    def reset_sync(self) -> None:
        """Make the next poll a first sync."""
        self._store.cursors.clear(self._tracker)
        self.clear_raised_stamps()
        for group in _SYNC_GROUPS:
            for repository_id in self.list_repository_ids(group):
                self.set_value(group, None, repository_id)
