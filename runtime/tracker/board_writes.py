"""The methods of `Board` that sign a write and queue it in the outbox."""

from typing import TypedDict, Unpack

from msgspec.structs import replace

from runtime.domain.model.expectations import Expectation
from runtime.domain.model.items import Change, Draft, Outline
from runtime.domain.model.preconditions import Guard, ItemOpen
from runtime.domain.model.records import Record
from runtime.domain.model.writes import (
    AtomicUpdate,
    Create,
    EditComment,
    Operation,
    Post,
    Update,
    Urgency,
    Write,
)
from runtime.domain.ports.tracker import Atomic
from runtime.domain.text import signature
from runtime.domain.text.formatting import mask_secrets, truncate_to_line
from runtime.tracker.board_state import FLEET, BoardState
from runtime.tracker.creation import CREATION_COUNTER
from runtime.tracker.write_queue import Receipt

_LOST_RECORD = "lost"
"""A `Write.record_key` that no record has."""


class WriteOptions(TypedDict, total=False):
    """How a write is queued; see `Write`."""

    urgency: Urgency
    guard: Guard | None
    batch: str
    merge: str
    operator: bool
    expected: Expectation | None


class BoardWrites(BoardState):
    def sign_text(self, prefix: str, text: str, record: Record) -> str:
        """Return `text` with its secrets masked, followed by the marker of the agent `prefix` and `record`."""
        traits = self.traits
        handle = "" if record.operator and traits.own_board else self.get_identity(prefix).handle
        return signature.sign_post(
            mask_secrets(text, self.secrets), handle, record, hidden=traits.hides_records, max_length=traits.max_body
        )

    def format_title(self, text: str) -> str:
        return truncate_to_line(mask_secrets(text, self.secrets), self.traits.max_title_bytes)

    def queue(
        self, prefix: str, ordering_key: str, operation: Operation, key: str = "", **options: Unpack[WriteOptions]
    ) -> Receipt:
        key = key or self.generate_key()
        write = Write(
            key=key, tracker=self.name, ordering_key=ordering_key, operation=operation, prefix=prefix, **options
        )
        return self.writes.enqueue_write(replace(write, record_key=self._get_own_record_key(write)))

    def _get_own_record_key(self, write: Write) -> str:
        """Return the key of the record on the issue that `write` edits or closes, if that is the fleet's own."""
        entry, operation = self.mirror.entry(write.ordering_key), write.operation
        if write.operator or entry is None or not (entry.record or entry.has_lost_record):
            return ""
        is_tracking = entry.item.has(self.labels.tracking)
        match operation:
            case Post():
                is_own_edit = is_tracking and not (write.guard and write.guard.replies_to)
            case Update(change=change):
                is_edit = change != Change(add_labels=change.add_labels)  # labels are repaired on anyone's issue
                is_own_edit = is_edit and (is_tracking or write.prefix == FLEET)  # the latter closes a fix item
            case _:
                is_own_edit = False
        return "" if not is_own_edit else entry.record.key if entry.record else _LOST_RECORD

    def say(
        self,
        prefix: str,
        item_id: str,
        text: str,
        record: Record | None = None,
        atomic_update: AtomicUpdate | None = None,
        *,
        key: str = "",
        **options: Unpack[WriteOptions],
    ) -> Receipt:
        """Post `text` as a comment, once for each `key`. `key` replaces the key of `record`, if both are given."""
        record = self._build_record(record, key)
        receipt = self.queue(
            prefix, item_id, Post(self.sign_text(prefix, text, record), atomic_update), record.key, **options
        )
        entry = self.mirror.entry(item_id)
        if key and not (entry and entry.whole) and not self.mirror.find_posted_note(item_id, key):
            # The key may be on a comment that the mirror lacks, so the outbox must read the item before it posts.
            self.writes.attempted_keys.add(key)
        return receipt

    def _build_record(self, record: Record | None, key: str) -> Record:
        record = record or Record(key="")
        return replace(record, key=key or record.key or self.generate_key())

    def build_atomic_update(
        self, prefix: str, item_id: str, change: Change, *edits: EditComment
    ) -> AtomicUpdate | None:
        """Return None if the tracker's client is not `Atomic`."""
        item = self.mirror.item(item_id)
        if item is None or not isinstance(self.get_client(prefix), Atomic):
            return None
        return AtomicUpdate(Outline.of(item, (note.id for note in self.mirror.notes(item_id))), change, edits)

    def notice(self, prefix: str, item_id: str, text: str, key: str = "", **options: Unpack[WriteOptions]) -> Receipt:
        """Post `text` as a comment that wakes no agent, whatever it quotes, once for each `key`."""
        return self.say(prefix, item_id, text, Record(key="", notice=True), key=key, **options)

    def update(
        self, prefix: str, item_id: str, change: Change, key: str = "", **options: Unpack[WriteOptions]
    ) -> Receipt:
        """Apply `change` to the item. It is not queued while another write with the same `key` is in the outbox."""
        return self.queue(prefix, item_id, Update(change), key, **options)

    def create(
        self,
        prefix: str,
        draft: Draft,
        record: Record | None = None,
        ordering_key: str = "",
        *,
        key: str = "",
        **options: Unpack[WriteOptions],
    ) -> Receipt:
        """Create an item, once for each `key`. `key` replaces the key of `record`, if both are given.

        During a tool call, it raises `BoardmateError` if the run has reached `item_created_items`.
        """
        record = self._build_record(record, key)
        if count_creation := CREATION_COUNTER.get():
            record = replace(record, origin=count_creation(record.key))
        draft = replace(draft, title=self.format_title(draft.title), body=self.sign_text(prefix, draft.body, record))
        return self.queue(prefix, ordering_key or f"new {record.key}", Create(draft), record.key, **options)

    def _queue_hold(self, item_id: str, key: str) -> None:
        guard = Guard(self.mirror.key(item_id), FLEET, (ItemOpen(),))
        self.update(FLEET, item_id, Change(add_labels=(self.labels.hold,)), key, guard=guard)
