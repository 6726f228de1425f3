"""Merges the items that a tracker returns into the mirror. Their text is cleaned here, once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from runtime.domain.model.items import Change, Item, Thread, normalize_name
from runtime.domain.model.messages import ItemChanged, ItemHeld, TrackingChanged
from runtime.domain.model.mirror import Entry, Note
from runtime.domain.model.repositories import get_repository_id
from runtime.domain.ports.tracker import Traits
from runtime.domain.rules import announcements, revisions
from runtime.domain.rules.changes import apply_change
from runtime.domain.rules.expectations import track_hold_lifts
from runtime.domain.rules.item_identity import derive_uid, is_replaced, is_same_item, make_fingerprints
from runtime.domain.rules.item_states import classify_item, classify_labels
from runtime.domain.rules.record_trust import accept_record
from runtime.domain.rules.references import qualify_item_key
from runtime.domain.text import signature
from runtime.domain.text.formatting import clean_text, truncate_text
from runtime.domain.text.search import build_search_text
from runtime.tracker.dependencies import TrackerDependencies
from runtime.tracker.mirror.cycles import CycleIndex
from runtime.tracker.mirror.inbox import Inbox
from runtime.tracker.mirror.label_history import LabelHistory
from runtime.tracker.mirror.metadata import BoardMetadata
from runtime.tracker.mirror.note_writer import NoteWriter, PendingRead
from runtime.tracker.mirror.reader import Mirror
from runtime.tracker.mirror.shared_lease import SharedLeaseIndex
from runtime.tracker.mirror.stale import StaleState

MAX_BODY_LENGTH = 200_000


class MirrorWriter:
    """The only writer of the items table. It passes comments on to `notes`."""

    def __init__(
        self,
        mirror: Mirror,
        metadata: BoardMetadata,
        cycles: CycleIndex,
        inbox: Inbox,
        stale_state: StaleState,
        dependencies: TrackerDependencies,
        traits: Traits,
        now: Callable[[], float],
    ) -> None:
        self._mirror, self._metadata, self._cycles, self._inbox = mirror, metadata, cycles, inbox
        self._stale_state, self._dependencies, self._bus = stale_state, dependencies, dependencies.bus
        self._labels, self._lag, self._now = mirror.labels, traits.lag, now
        self.shared_lease = SharedLeaseIndex(mirror, dependencies)
        self.notes = NoteWriter(
            mirror, metadata, inbox, stale_state, self.shared_lease, dependencies, traits.settle, now
        )
        self.label_history = LabelHistory(mirror.labels, traits, inbox)
        self._own_updates: deque[tuple[float, float, str, Change]] = deque()
        """The fleet's recent updates: event-loop time, tracker time, item id and change."""

    async def load_indexes(self) -> None:
        self.index_entries(await self._mirror.list_tracked_items())
        self._mirror.count_by_state.clear()
        for _, names, count in await self._mirror.list_label_sets():
            self._mirror.count_by_state[classify_labels(names, self._labels)] += count

    def index_entries(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._index_entry(None, entry)

    @contextmanager
    def track_read(self, *, is_feed: bool = False) -> Iterator[PendingRead]:
        """Wrap a request and the storing of its response. A feed may lag behind the fleet's own writes."""
        lag = self._lag if is_feed else 0
        self.notes.pending_reads.append(read := PendingRead(anyio.current_time() - lag, is_lagging=lag > 0))
        try:
            yield read
        finally:
            self.notes.pending_reads.remove(read)

    def store_item(self, item: Item, read: PendingRead) -> None:
        old = self._mirror.entry(item.id)
        if old and item.id in read.changed_items and item.updated_at <= old.item.updated_at:
            return
        if old and self._is_replaced(old, item):
            self._stale_state.invalidate_item(old.item, replace(item, title=clean_text(item.title)))
            self._remove_entry(old)
            if item.fingerprints is None:  # a server reuses an id only after a restore
                self._metadata.request_resync(is_restored=True)
            old = None
        if old and read.is_lagging and item.updated_at < old.item.updated_at:
            return
        item = self.apply_own_writes(item, read)
        if old and item.updated_at > old.item.updated_at:  # so the adapter has not just returned the mirror's copy
            old = _drop_retained(old, item.labels)
            if old.record and item.body == old.item.body:
                old = replace(old, record=None, has_lost_record=True)
        self._merge_item(item, old)
        for other in self.notes.pending_reads:
            if other is not read:
                other.changed_items.add(item.id)

    def apply_own_writes(self, item: Item, read: PendingRead) -> Item:
        """Return `item` with the fleet's writes that the response of `read` may be too old to show."""
        for loop_time, tracker_time, item_id, change in self._own_updates:
            if item_id == item.id and loop_time >= read.since and item.updated_at <= tracker_time + 1:
                item = apply_change(item, change, self._mirror.item(item_id))
        return item

    def store_notes(self, item_id: str, notes: Iterable[Note]) -> None:
        self.notes.merge_notes(item_id, notes)
        entry = self._mirror.entry(item_id)
        stored = self._mirror.get_stored_notes(item_id).values()
        if entry and not entry.whole and entry.item.comment_count == sum(not note.review for note in stored):
            self.store_entry(replace(entry, whole=True))

    def store_thread(
        self, thread: Thread, notes: Sequence[Note], read: PendingRead, untrusted: tuple[str, ...]
    ) -> None:
        """`untrusted` is the result of `LabelHistory.list_untrusted_actors`."""
        item_id = thread.item.id
        old = self._mirror.entry(item_id)
        if old and item_id in read.changed_items and self._is_replaced(old, thread.item):
            return  # the item was replaced during the request
        self.notes.merge_deletions(item_id, notes, read)
        self.store_item(thread.item, read)
        if entry := self._mirror.entry(item_id):
            is_outdated = item_id in read.changed_items
            history = self.label_history
            self.store_entry(
                history.apply_thread(entry, thread, notes, untrusted, self._now(), is_outdated=is_outdated)
            )
        self.store_notes(item_id, notes)
        if entry := self._mirror.entry(item_id):
            self.store_entry(replace(entry, whole=True))

    def store_update(self, result: Item, change: Change, read: PendingRead) -> None:
        """Store `result`, the tracker's response to the fleet's own `change`."""
        old = self._mirror.entry(result.id)
        if old and self._is_replaced(old, result):
            return self.store_item(result, read)
        old = old and _drop_retained(old, (*change.add_labels, *change.remove_labels))
        item = apply_change(old.item, change, result) if old and result.id in read.changed_items else result
        removal = Change(remove_labels=change.remove_labels)
        self._merge_item(item, old and replace(old, item=apply_change(old.item, removal)))
        now = anyio.current_time()
        self._own_updates.append((now, self._now(), result.id, change))
        oldest = min([now - self._lag, *(other.since for other in self.notes.pending_reads)])
        while self._own_updates[0][0] < oldest:
            self._own_updates.popleft()

    def record_own_edit(self, before: Item, title: str | None, body: str | None) -> None:
        """Record that the fleet sets `title` and `body` on the claimed item `before`. None leaves a field unchanged."""
        entry = self._mirror.entry(before.id)
        if (title, body) == (None, None) or entry is None or not self._mirror.has_job(before.id):
            return
        old = revisions.compute_revision(before.title, before.body)
        new = revisions.compute_revision(
            before.title if title is None else clean_text(title),
            before.body if body is None else signature.parse_post(body).text,
        )
        self.store_entry(replace(entry, own_revisions=revisions.extend_own_revisions(entry.own_revisions, old, new)))

    def store_entry(self, entry: Entry) -> None:
        old, key = self._mirror.entry(entry.item.id), self._mirror.key(entry.item.id)
        entry = track_hold_lifts(old, entry, self._labels.hold, self._now())
        if entry == old:
            return
        self._dependencies.store.items.put(key, entry)
        self._index_entry(old, entry)
        self.shared_lease.index_issue(entry)
        if entry.record and entry.record.origin:
            self._dependencies.budgets.merge_record(key, entry.record)
        was_held, is_held = bool(old and old.item.has(self._labels.hold)), entry.item.has(self._labels.hold)
        if is_held and not was_held:
            self._bus.publish(ItemHeld(key))
        elif was_held and not is_held:
            self._dependencies.budgets.renew_budget(key)
        if (old is None and not entry.item.open) or (old and _get_result_fields(old) != _get_result_fields(entry)):
            self._dependencies.observe_item(key)
        self._bus.publish(ItemChanged(key))

    async def retain_label(self, label: str, repository_id: str) -> list[str]:
        """Keep `label` on the repository's open items that have it, whatever the tracker shows. Return their ids."""
        item_ids: list[str] = []
        async for entries in self._mirror.scan_items(only_open=True):
            for entry in (self._mirror.entry(stored.item.id) for stored in entries if stored.item.has(label)):
                if entry and entry.item.has(label) and get_repository_id(entry.item.id) == repository_id:
                    item_ids.append(entry.item.id)
                    self.store_entry(replace(entry, retained_labels=tuple(sorted({*entry.retained_labels, label}))))
        return item_ids

    def is_stored(self, item: Item) -> bool:
        """Return True if there is evidence that `item` is the one that the mirror has under its id."""
        old = self._mirror.entry(item.id)
        return old is not None and is_same_item(*self._make_comparable(old, item))

    def remove_item(self, item_id: str) -> None:
        if old := self._mirror.entry(item_id):
            self._stale_state.drop_writes(item_id)
            self._remove_entry(old)

    async def clear_board(self) -> None:
        async for entries in self._mirror.scan_items():
            for entry in entries:
                self._remove_entry(entry)
                self._inbox.clear_entries(entry.item.id)
            await self._dependencies.store.flush()
        self._cycles.clear_cycles()
        self._metadata.reset_sync()

    async def prune_items(self, before: float) -> None:
        """Delete the items that were closed before the time `before`, unless something still refers to them."""
        mirror, referenced_ids = self._mirror, set(self._cycles.list_last_item_ids())
        for entry in await mirror.list_tracked_items():
            referenced_ids.update(blocker.id for blocker in entry.item.blocked_by or ())
        for entry in await mirror.query_items("stale_items", before=before):
            item_id = entry.item.id
            has_work = mirror.has_job(item_id) or self._dependencies.comments.list_pending_prefixes(mirror.key(item_id))
            if not (item_id in referenced_ids or has_work) and mirror.entry(item_id) == entry:
                self._delete_rows(item_id)
            await anyio.lowlevel.checkpoint()

    def _remove_entry(self, old: Entry) -> None:
        item_id = old.item.id
        self._index_entry(old, replace(old, item=replace(old.item, state_type="canceled")))
        self._delete_rows(item_id)
        self._dependencies.observe_item(self._mirror.key(item_id))
        self._own_updates = deque(update for update in self._own_updates if update[2] != item_id)
        self._cycles.forget_item(item_id)
        self._bus.publish(ItemChanged(self._mirror.key(item_id)))

    def _delete_rows(self, item_id: str) -> None:
        key = self._mirror.key(item_id)
        self._dependencies.store.items.clear(key)
        self.notes.clear_thread(item_id)
        self._dependencies.comments.forget_reply_state(key)
        self._dependencies.budgets.forget_item(key)

    def _is_replaced(self, old: Entry, item: Item) -> bool:
        return not (item.uid and item.uid == old.uid) and is_replaced(*self._make_comparable(old, item))

    def _make_comparable(self, old: Entry, item: Item) -> tuple[Entry, Item]:
        if item.fingerprints is not None and old.item.fingerprints is None:  # stored by schema 1
            times = (note.created_at for note in self._mirror.notes(item.id) if note.record)
            old = replace(old, item=replace(old.item, fingerprints=make_fingerprints(times)))
        if item.body != old.item.body:
            item = replace(item, body=truncate_text(signature.parse_post(item.body).text, MAX_BODY_LENGTH, item.url))
        return old, replace(item, title=clean_text(item.title))

    def _merge_item(self, item: Item, old: Entry | None) -> None:
        if old and item.body == old.item.body:
            body, record, is_marked = item.body, old.record, False
        else:
            post = signature.parse_post(item.body)
            is_marked = bool(post.handle) and not (post.record and post.record.operator)
            body = truncate_text(post.text, MAX_BODY_LENGTH, item.url)
            record = accept_record(post.record, self._mirror.tracker, item, self._labels, self._inbox.trust)
        if record and item.is_pull:
            record = qualify_item_key(record, self._mirror.tracker, item.id)
        blocked_by = item.blocked_by
        if blocked_by is None and old and (old.item.updated_at == item.updated_at or self._mirror.has_job(item.id)):
            blocked_by = old.item.blocked_by
        item = replace(item, title=clean_text(item.title), body=body, blocked_by=blocked_by, raw=item.raw.copy())
        retained: tuple[str, ...] = ()
        if old and item.open:
            missing = filter(old.item.has, self._metadata.list_missing_labels(get_repository_id(item.id)))
            retained = tuple(sorted({*old.retained_labels, *missing}))
        has_same_owners = old and (old.item.assignees, old.item.delegate) == (item.assignees, item.delegate)
        entry = Entry(
            tracker=self._mirror.tracker,
            item=apply_change(item, Change(add_labels=retained)) if retained else item,
            uid=item.uid or (old.uid if old else "") or derive_uid(item),
            record=record,
            has_lost_record=record is None and bool(old and (old.record or old.has_lost_record)),
            retained_labels=retained,
            whole=old.whole if old else item.comment_count == 0,
            events=old.events if old and has_same_owners else None,
            own_revisions=old.own_revisions if old else (),
            search_text=build_search_text(item.identifier, item.title),
        )
        self.store_entry(self.label_history.merge_entry(old, entry))
        if not (old or is_marked or item.has(self._labels.tracking)) and self._inbox.is_new(item.id, item.created_at):
            self._inbox.queue_description(entry)
        job = None if old else self._dependencies.jobs.get_job(self._mirror.key(item.id))
        if job and job.item_identity != self._mirror.get_item_identity(item.id) and not job.stale_reason:
            self._stale_state.invalidate_item(None, item)  # the job's item was deleted while it had no worker

    def _index_entry(self, old: Entry | None, entry: Entry) -> None:
        item, labels, mirror = entry.item, self._labels, self._mirror
        mirror.count_by_state[classify_item(item, labels)] += 1
        if old:
            mirror.count_by_state[classify_item(old.item, labels)] -= 1
        if entry.is_history_stale and item.open:
            mirror.incomplete_ids[item.id] = None
        if item.has(labels.tracking) or (old and old.item.has(labels.tracking)):
            announcement = announcements.parse_announcement(entry, labels) if item.open else None
            if mirror.announcements.pop(item.id, None) != announcement:
                self._bus.publish(TrackingChanged(mirror.tracker))
            if announcement:
                mirror.announcements[item.id] = announcement
            self._cycles.index_entry(old, entry)
        elif item.open and not mirror.has_job(item.id):
            owners = (*item.assignees, item.delegate)
            is_assigned = any(normalize_name(name) in self._inbox.trust.machines for name in owners)
            is_offered = not item.is_pull and (item.has(labels.ready) or is_assigned)
            if (item.has(labels.claimed) and not entry.whole) or (is_offered and item.blocked_by is None):
                mirror.incomplete_ids[item.id] = None


def _get_result_fields(entry: Entry) -> tuple[object, ...]:
    return entry.item.open, entry.item.is_merged, entry.item.title


def _drop_retained(entry: Entry, labels: Iterable[str]) -> Entry:
    """Return `entry` with `labels` no longer retained."""
    if not entry.retained_labels:
        return entry
    names = set(map(normalize_name, labels))
    retained = tuple(label for label in entry.retained_labels if normalize_name(label) not in names)
    return replace(entry, retained_labels=retained)
