"""Whether the question, hold or text that the operator saw is still the current one."""

from collections.abc import Sequence

from msgspec.structs import replace

from runtime.domain.model.expectations import SameHold
from runtime.domain.model.items import Change, Item
from runtime.domain.model.mirror import Entry, Note
from runtime.domain.model.records import Record
from runtime.domain.rules.comments import list_question_answers
from runtime.domain.rules.label_trust import list_events
from runtime.domain.rules.revisions import compute_revision

REPLACEMENT_WINDOW = 300
"""Seconds after the end of a question or hold in which a request must name the next one."""


def track_hold_lifts(old: Entry | None, new: Entry, hold_label: str, now: float) -> Entry:
    """Return `new` with its record of the hold label's removals, which the labels or the history may show."""
    if old is None:
        return new
    seen_count = old.hold_lift_count + (old.item.has(hold_label) and not new.item.has(hold_label))
    count = max(seen_count, len(list_events(new.events or (), "unlabelled", hold_label)))
    # The first read of a history may show removals of any age.
    is_lifted = (seen_count if old.events is None else count) > old.hold_lift_count
    lifted_at = max(now, old.hold_lifted_at + 0.001) if is_lifted else old.hold_lifted_at
    return replace(new, hold_lift_count=count, hold_lifted_at=lifted_at)


def is_hold_reason(record: Record | None) -> bool:
    """Return True if `record` is on the comment with which the fleet or the operator explains a hold."""
    return bool(record and ((record.usage and record.usage.is_hold) or (record.operator and record.notice)))


def list_hold_reason_keys(notes: Sequence[Note]) -> list[str]:
    trusted = (note.record for note in notes if note.source in ("agent", "person"))
    return [record.key for record in trusted if record and is_hold_reason(record)]


def is_same_hold(expected: SameHold, entry: Entry, hold_key: str, notes: Sequence[Note]) -> bool:
    last_keys = list_hold_reason_keys(notes)[-1:]
    has_new_reason = expected.reason_keys is not None and not set(last_keys) <= set(expected.reason_keys)
    return entry.hold_lifted_at == expected.lifted_at and hold_key in ("", expected.hold_key) and not has_new_reason


def list_question_records(notes: Sequence[Note]) -> list[Record]:
    return [note.record for note in notes if note.source == "agent" and note.record and note.record.question]


def has_later_question(notes: Sequence[Note], question_key: str) -> bool:
    return question_key in [record.key for record in list_question_records(notes)[:-1]]


def is_question_just_replaced(notes: Sequence[Note], question_key: str, asked_at: float, now: float) -> bool:
    """Return True if a question before `question_key` was open within `REPLACEMENT_WINDOW`."""
    earlier = [record.key for record in list_question_records(notes) if record.key != question_key]
    if not earlier:
        return False
    answered_at = min([asked_at, *(note.created_at for note in list_question_answers(notes, earlier[-1]))])
    return now - answered_at < REPLACEMENT_WINDOW


def compute_replaced_revision(item: Item, change: Change) -> str:
    """Return the revision of those of the title and description of `item` that `change` replaces."""
    return compute_revision("" if change.title is None else item.title, "" if change.body is None else item.body)
