"""Merges the comments that a tracker returns into the stored threads."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import anyio
from msgspec.structs import replace

from runtime.domain.model.messages import CommentsResolved, ItemChanged
from runtime.domain.model.mirror import Note
from runtime.domain.rules.item_identity import is_comment_replaced
from runtime.domain.rules.timeline import compute_local_time
from runtime.tracker.dependencies import TrackerDependencies
from runtime.tracker.mirror.inbox import Inbox
from runtime.tracker.mirror.metadata import BoardMetadata
from runtime.tracker.mirror.reader import Mirror
from runtime.tracker.mirror.shared_lease import SharedLeaseIndex
from runtime.tracker.mirror.stale import StaleState


@dataclass(eq=False)
class PendingRead:
    """A request in flight. Its response may be older than the items and threads that were stored meanwhile."""

    since: float
    is_lagging: bool = False
    changed_items: set[str] = field(default_factory=set)
    changed_threads: set[str] = field(default_factory=set)


@dataclass(eq=False)
class NoteWriter:
    """The only writer of the notes table."""

    _mirror: Mirror
    _metadata: BoardMetadata
    _inbox: Inbox
    _stale_state: StaleState
    _shared_lease: SharedLeaseIndex
    _dependencies: TrackerDependencies
    _settle_time: float
    _now: Callable[[], float]
    pending_reads: list[PendingRead] = field(default_factory=list)

    def merge_notes(self, item_id: str, notes: Iterable[Note]) -> None:
        """Store the `notes` that are new or edited, and queue them in the inbox."""
        entry, is_changed, has_new_record = self._mirror.entry(item_id), False, False
        for note in notes:
            old = self._mirror.get_stored_notes(item_id).get(note.id)
            if old and entry and is_comment_replaced(entry, old, note):
                self._delete_lost_notes(item_id, old, note)
                old = None
            if old is None or _is_newer(note, old):
                self._put_note(item_id, note)
                had_all_comments = bool(entry and entry.whole and not note.review)
                self._inbox.queue_if_new(item_id, note, old, had_all_comments=had_all_comments)
                is_changed, has_new_record = True, has_new_record or note.record is not None
        if has_new_record:
            self._dependencies.observe_item(self._mirror.key(item_id))
        if is_changed:
            self._report_change(item_id)

    def merge_deletions(self, item_id: str, notes: Sequence[Note], read: PendingRead) -> None:
        """Mark exactly those stored comments as deleted that `notes`, the whole thread, lacks."""
        if item_id in read.changed_threads:
            return
        current_ids = {note.id for note in notes}
        for note in list(self._mirror.get_stored_notes(item_id).values()):
            if note.id in current_ids and note.gone:
                self._put_note(item_id, replace(note, gone=False))
                self._report_change(item_id)
            elif note.id not in current_ids and self._must_be_listed(note, read):
                self.mark_deleted(item_id, note.id)

    def mark_deleted(self, item_id: str, note_id: str) -> None:
        if note := self._mirror.get_note(item_id, note_id):
            self._put_note(item_id, replace(note, gone=True))
            self._report_change(item_id)

    def is_file_reverted(self, item_id: str, notes: Iterable[Note]) -> bool:
        """Return True if the item's file has `notes` that `merge_notes` rejects as deleted or out of date.

        An item with a job is exempt: an editor that saves an older version of the claim must not stop the run.
        """
        if not self._mirror.get_derived_uid(item_id) or self._mirror.has_job(item_id):
            return False
        stored = self._mirror.get_stored_notes(item_id)
        return any((old := stored.get(note.id)) and (old.gone or _is_reverted(old, note)) for note in notes)

    def revert_thread(self, item_id: str, notes: Sequence[Note], read: PendingRead) -> None:
        """Delete the comments and edits that a restored tracker has lost, which a merge would keep."""
        if item_id in read.changed_threads:
            return
        current = {note.id: note for note in notes}
        stored = [note for note in self._mirror.notes(item_id) if self._must_be_listed(note, read)]
        candidates = [*stored, *(note for note in self._mirror.get_stored_notes(item_id).values() if note.gone)]
        reverted = [note for note in candidates if note.id in current and _is_reverted(note, current[note.id])]
        # A restore loses the end of a thread. A comment that is missing before one that remains was deleted.
        lost = takewhile(lambda note: note.id not in current, reversed(stored))
        self._delete_notes(item_id, [*reverted, *lost])
        for note in reverted:
            self._put_note(item_id, current[note.id])
        if reverted:  # not `_report_change`, which would make `merge_deletions` ignore this same `read`
            self._dependencies.bus.publish(ItemChanged(self._mirror.key(item_id)))

    def clear_thread(self, item_id: str) -> None:
        self._mirror.record_indexes.pop(item_id, None)
        self._dependencies.store.notes.clear(key := self._mirror.key(item_id))
        self._dependencies.bus.publish(CommentsResolved(key))

    def _delete_lost_notes(self, item_id: str, old: Note, new: Note) -> None:
        """`new` has the id of `old`, so the tracker has lost that comment and the thread's later ones."""
        notes = self._mirror.get_stored_notes(item_id).values()
        lost = [note for note in notes if note.position >= old.position and note.created_at < new.created_at]
        self._delete_notes(item_id, [old, *lost])
        if not self._mirror.get_derived_uid(item_id):
            self._metadata.request_resync(is_restored=True)

    def _delete_notes(self, item_id: str, notes: Sequence[Note]) -> None:
        key, dependencies = self._mirror.key(item_id), self._dependencies
        for note in notes:
            dependencies.store.notes.delete(key, note.id)
        self._mirror.record_indexes.pop(item_id, None)
        dependencies.bus.publish(CommentsResolved(key))
        if (job := dependencies.jobs.get_job(key)) and any(note.record and note.source == "agent" for note in notes):
            self._stale_state.invalidate_job(job, "the tracker has lost comments that the job had posted")

    def _put_note(self, item_id: str, note: Note) -> None:
        key, dependencies = self._mirror.key(item_id), self._dependencies
        old, now = self._mirror.get_stored_notes(item_id).get(note.id), dependencies.now()
        note = replace(note, local_time=compute_local_time(note, old, self._now() - now, now))
        dependencies.store.notes.put(key, note, note.id)
        if index := self._mirror.record_indexes.get(item_id):
            index.put_note(note)
        if note.gone or (note.record and note.record.answers):
            dependencies.bus.publish(CommentsResolved(key))
        if note.record and note.source == "agent":
            # This covers a hold that is older than the store. `MirrorWriter.store_entry` sees later holds end.
            item, cursor = self._mirror.item(item_id), self._metadata.get_cursor()
            is_held = bool(item and item.has(self._mirror.labels.hold))
            is_lifted = bool(item and cursor and note.created_at < cursor.since and not is_held)
            dependencies.budgets.merge_record(key, note.record, is_hold_lifted=is_lifted, is_held=is_held)
            self._shared_lease.merge_usage(item_id, note)

    def _must_be_listed(self, note: Note, read: PendingRead) -> bool:
        """Return False for a review comment, and for one so new that `read` may have missed it."""
        requested_at = self._now() - (anyio.current_time() - read.since)
        return not (note.review or (self._settle_time and requested_at - note.created_at < 5 * self._settle_time))

    def _report_change(self, item_id: str) -> None:
        for read in self.pending_reads:
            read.changed_threads.add(item_id)
        self._dependencies.bus.publish(ItemChanged(self._mirror.key(item_id)))


def _is_reverted(old: Note, new: Note) -> bool:
    return new.updated_at < old.updated_at and (new.text, new.record) != (old.text, old.record)


def _is_newer(note: Note, old: Note) -> bool:
    """Times may be whole seconds, so `Claim.at` breaks a tie."""
    if replace(note, local_time=old.local_time) == old or note.updated_at < old.updated_at:
        return False
    if old.gone:
        return note.text != old.text or note.updated_at > old.updated_at
    new_claim, old_claim = (each.record and each.record.claim for each in (note, old))
    return not (new_claim and old_claim and new_claim.at < old_claim.at)
