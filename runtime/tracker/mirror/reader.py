"""The queries on one tracker's stored items and comments."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Mapping

import anyio.lowlevel

from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.labels import Labels
from runtime.domain.model.mirror import DESCRIPTION_ID, Announcement, Entry, Note, build_item_key
from runtime.domain.rules import comments
from runtime.domain.rules.item_identity import compute_digest
from runtime.state.store.store import Store
from runtime.tracker.mirror.metadata import BoardMetadata

BATCH_SIZE = 250
"""How many items are processed before other tasks may run."""
_MAX_INDEXED_THREADS = 512


class RecordIndex:
    """A thread's comments that have a record, so that finding claims and answers does not scan the thread."""

    def __init__(self, thread: Iterable[Note]) -> None:
        self._notes = {note.id: note for note in thread if note.record}
        self._answered_ids: Mapping[str, Collection[str]] | None = None

    def put_note(self, note: Note) -> None:
        if self._notes.pop(note.id, None) or note.record:
            self._answered_ids = None
        if note.record:
            self._notes[note.id] = note

    def list_notes(self) -> list[Note]:
        """Return those that are not deleted, in no order."""
        return [note for note in self._notes.values() if not note.gone]

    def get_answered_ids(self) -> Mapping[str, Collection[str]]:
        if self._answered_ids is None:
            self._answered_ids = comments.index_answers(self._notes.values())
        return self._answered_ids


class Mirror:
    """The read-only view. `MirrorWriter` and `NoteWriter` update its in-memory indexes."""

    def __init__(self, tracker: str, store: Store, labels: Labels, metadata: BoardMetadata) -> None:
        self.tracker, self.labels, self._store, self._metadata = tracker, labels, store, metadata
        self.announcements: dict[str, Announcement] = {}
        """The open announcements, by item id."""
        self.count_by_state: Counter[str | None] = Counter()
        """The number of items with each result of `classify_item`."""
        self.incomplete_ids: dict[str, None] = {}
        """The ids of the items whose thread or blockers the poller must read."""
        self.completing_ids: frozenset[str] = frozenset()
        """Those that the poller has taken from `incomplete_ids`, and is reading now."""
        self.record_indexes: dict[str, RecordIndex] = {}
        """A cache, by item id."""

    def key(self, item_id: str) -> str:
        return build_item_key(self.tracker, item_id)

    def entry(self, item_id: str) -> Entry | None:
        return self._store.items.get(self.key(item_id))

    def item(self, item_id: str) -> Item | None:
        entry = self.entry(item_id)
        return entry.item if entry else None

    def has_unread_blockers(self, item: Item) -> bool:
        return item.blocked_by is None and (item.id in self.incomplete_ids or item.id in self.completing_ids)

    def has_job(self, item_id: str) -> bool:
        return self._store.jobs.get(self.key(item_id)) is not None

    def get_item_identity(self, item_id: str) -> str:
        """Return 16 hex digits that no other item of any board has, or "" if the item's identity is unknown."""
        entry, board = self.entry(item_id), self._metadata.get_value("boards") or {}
        return compute_digest(board.get("uid", ""), item_id, entry.uid) if entry and entry.uid else ""

    def get_derived_uid(self, item_id: str) -> str:
        """Return the item's uid if no server assigns it, so that its claim must record it."""
        entry = self.entry(item_id)
        return entry.uid if entry and entry.item.fingerprints is not None else ""

    def get_stored_notes(self, item_id: str) -> Mapping[str, Note]:
        """Return the item's comments by id, including the deleted ones."""
        return self._store.notes.get_group(self.key(item_id))

    def notes(self, item_id: str) -> list[Note]:
        """Return the item's comments, oldest first."""
        return sorted((note for note in self.get_stored_notes(item_id).values() if not note.gone), key=_get_order)

    def has_missing_comments(self, item_id: str) -> bool:
        """Return True if the item, as last read, counts more comments than the mirror has."""
        item, notes = self.item(item_id), self.get_stored_notes(item_id).values()
        return bool(item and (item.comment_count or 0) > sum(not (note.review or note.gone) for note in notes))

    def get_note(self, item_id: str, note_id: str) -> Note | None:
        """For `DESCRIPTION_ID`, return the description as a person's comment. The caller must check its author."""
        if note_id == DESCRIPTION_ID:
            return _build_description_note(item) if (item := self.item(item_id)) else None
        note = self.get_stored_notes(item_id).get(note_id)
        return None if note is None or note.gone else note

    def get_record_index(self, item_id: str) -> RecordIndex:
        if item_id not in self.record_indexes:
            if len(self.record_indexes) >= _MAX_INDEXED_THREADS:
                del self.record_indexes[next(iter(self.record_indexes))]
            self.record_indexes[item_id] = RecordIndex(self.get_stored_notes(item_id).values())
        return self.record_indexes[item_id]

    def find_posted_note(self, item_id: str, key: str) -> Note | None:
        """Return the comment that the write `key` posted."""
        posted = (
            note
            for note in self.get_record_index(item_id).list_notes()
            if note.record and note.record.key == key and note.source == ("person" if note.record.operator else "agent")
        )
        return min(posted, key=_get_order, default=None)

    async def query_items(self, query: str, **parameters: object) -> list[Entry]:
        return await self._store.query_rows(self._store.items, query, tracker=self.tracker, **parameters)

    async def open_items(self) -> list[Entry]:
        return await self.query_items("open_items")

    async def list_tracked_items(self) -> list[Entry]:
        """Return the open items that have an assignee, a delegate, a blocker or one of the fleet's labels."""
        tracked = set(map(normalize_name, (self.labels.ready, self.labels.claimed, self.labels.tracking)))
        label_sets = await self.list_label_sets()
        pull_sets = self._store.iterate_tuples("pull_label_sets", tracker=self.tracker)
        label_sets += [(text, json.loads(text), count) for text, count in pull_sets]
        sets = [text for text, names, _ in label_sets if not tracked.isdisjoint(map(normalize_name, names))]
        return await self.query_items("notable_items", sets=json.dumps(sets))

    async def list_label_sets(self) -> list[tuple[str, list[str], int]]:
        """Return each combination of labels on open items, as JSON and as names, with its item count."""
        await self._store.flush()
        rows = self._store.iterate_tuples("label_sets", tracker=self.tracker, claimed="[]")
        return [(text, json.loads(text), count) for text, is_open, count in rows if is_open]

    async def list_latest(self, count: int) -> list[Entry]:
        """Return the `count` most recently updated items."""
        return await self.query_items("latest_items", limit=count)

    async def list_created_items(self, key: str) -> list[Entry]:
        """Return the items that the write `key` created."""
        return await self.query_items("items_by_write", key=key)

    async def find_entry(self, identifier: str) -> Entry | None:
        """Return the item with `identifier`, which may start with `#`, or else with that id."""
        name = identifier.strip().removeprefix("#")
        found = await self.query_items("item_by_identifier", identifier=name)
        return found[0] if found else self.entry(name)

    async def scan_items(self, *, only_open: bool = False) -> AsyncIterator[list[Entry]]:
        """Yield every item in batches, so that a large board neither fills memory nor blocks other tasks."""
        store = self._store
        keys = await store.query_column("item_keys", tracker=self.tracker, open=only_open)
        for start in range(0, len(keys), BATCH_SIZE):
            await anyio.lowlevel.checkpoint()
            yield list(store.scan_rows(store.items, "items_by_keys", keys=json.dumps(keys[start : start + BATCH_SIZE])))


def _build_description_note(item: Item) -> Note:
    return Note(
        id=DESCRIPTION_ID,
        author=item.author,
        source="person",
        text=item.body,
        position=0,
        created_at=item.created_at,
        url=item.url,
    )


def _get_order(note: Note) -> tuple[float, str]:
    return note.position, note.id
