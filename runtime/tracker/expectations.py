"""Reads an item's open question and its hold, and checks a write's `Expectation` against them."""

from typing import NamedTuple

from runtime.domain.model.expectations import SameHold, SameQuestion, SameText
from runtime.domain.model.mirror import Entry, Note
from runtime.domain.model.records import Question
from runtime.domain.model.writes import Post, Update, Write, WriteResult
from runtime.domain.rules import comments, expectations
from runtime.domain.rules.changes import is_applied
from runtime.domain.text import signature
from runtime.domain.text.formatting import truncate_to_line
from runtime.tracker.board import Board


class OpenQuestion(NamedTuple):
    key: str
    question: Question | None
    """None if only the label shows that the item waits for an answer."""
    answers: list[Note]

    @property
    def allows_another_answer(self) -> bool:
        """True for the question about the item's repository, which stays open until an answer names one."""
        return bool(self.question and self.question.repository_ids is not None)


def find_open_question(board: Board, item_id: str) -> OpenQuestion | None:
    """Return the question on which the item is parked, by this instance or by another."""
    item, job = board.get_projected_item(item_id), board.jobs.get_job(board.mirror.key(item_id))
    key, question = (job.claim.question_key, job.claim.question) if job else ("", None)
    if not (item and item.open and (key or item.has(board.labels.needs_input))):
        return None
    notes = board.mirror.notes(item_id)
    if not key:
        records = expectations.list_question_records(notes)
        key, question = (records[-1].key, records[-1].question) if records else (board.labels.needs_input, None)
    return OpenQuestion(key, question, comments.list_question_answers(notes, key))


def read_hold(board: Board, entry: Entry) -> SameHold:
    """Return what identifies the hold on `entry`. Sending a queued hold or its reason leaves it valid."""
    item_id = entry.item.id
    posts = (write.operation for write in board.writes.list_writes(item_id) if isinstance(write.operation, Post))
    queued = (signature.parse_post(post.body).record for post in posts)
    keys = expectations.list_hold_reason_keys(board.mirror.notes(item_id))[-1:]
    keys += [record.key for record in queued if record and expectations.is_hold_reason(record)]
    return SameHold(entry.hold_lifted_at, _get_hold_key(board, item_id), tuple(keys) if entry.whole or keys else None)


def _get_hold_key(board: Board, item_id: str) -> str:
    job = board.jobs.get_job(board.mirror.key(item_id))
    return job.claim.hold_key if job else ""


def check_expectation(board: Board, write: Write) -> WriteResult | None:
    """Return the result of `write` if it must not be sent, according to the mirror."""
    operation = write.operation
    if write.expected is None or (entry := board.mirror.entry(write.ordering_key)) is None:
        return None
    if isinstance(operation, Update) and is_applied(entry.item, operation.change):
        return WriteResult("sent")
    if (reason := _describe_change(board, entry, write)) is None:
        return None
    if isinstance(operation, Post):
        reason += f", so “{truncate_to_line(signature.parse_post(operation.body).text, 300)}” was not posted"
    return WriteResult("failed", reason, is_stale=True)


def _describe_change(board: Board, entry: Entry, write: Write) -> str | None:
    item_id, notes = entry.item.id, board.mirror.notes(entry.item.id)
    match write.expected, write.operation:
        case SameQuestion(key=key), _ if expectations.has_later_question(notes, key):
            return "the agent has asked another question"
        case SameQuestion(key=key, answer_ids=answer_ids), _ if answer_ids is not None:
            if (current := find_open_question(board, item_id)) is None or current.key != key:
                return "the question is no longer open"
            if any(note.id not in answer_ids for note in current.answers):
                return "someone else has answered the question"
        case SameHold() as hold, _ if not expectations.is_same_hold(hold, entry, _get_hold_key(board, item_id), notes):
            return "the hold has changed since its release was requested"
        case SameText(revision=revision), Update(change=change):
            if revision != expectations.compute_replaced_revision(entry.item, change):
                return "the text has changed since the edit was requested"
    return None
