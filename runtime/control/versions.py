"""The version tokens in the views, and the check of those that a request names. A token is opaque to clients."""

from typing import NamedTuple

from runtime.control.fleet import Fleet
from runtime.control.requests import ItemAction
from runtime.domain.errors import BoardmateError
from runtime.domain.model.expectations import SameHold, SameQuestion
from runtime.domain.model.items import normalize_name
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Entry, build_item_key
from runtime.domain.model.writes import Post, Update, Write
from runtime.domain.rules import expectations
from runtime.domain.rules.write_keys import compute_write_key
from runtime.domain.text import signature
from runtime.domain.text.formatting import truncate_to_line
from runtime.tracker.board import Board
from runtime.tracker.expectations import OpenQuestion, find_open_question, read_hold

_WAITING_PHASES = ("parked", "planned", "review", "held", "done", "released")


class Versions(NamedTuple):
    item: str
    """It changes with the item's claim, question, hold or state, but not as a run progresses."""
    question: str
    hold: str


def _compute_token(*parts: object) -> str:
    return compute_write_key(*map(str, parts))[:10]


def _get_job(fleet: Fleet, entry: Entry) -> Job | None:
    return fleet.jobs.get_job(build_item_key(entry.tracker, entry.item.id))


def _get_question_version(fleet: Fleet, entry: Entry) -> str:
    """Return "" if the item has no open question."""
    if (current := find_open_question(fleet.boards[entry.tracker], entry.item.id)) is None:
        return ""
    answer_ids = [note.id for note in current.answers] if current.allows_another_answer else []
    return _compute_token(entry.tracker, entry.item.id, current.key, *answer_ids)


def list_held_entries(fleet: Fleet, entry: Entry) -> list[tuple[Board, Entry]]:
    """Return those of the item and its pull request that have the hold label, or for which it is queued."""
    keys = (build_item_key(entry.tracker, entry.item.id), fleet.boards.get_pull_key(_get_job(fleet, entry)))
    held = []
    for board, item_id in map(fleet.boards.locate_item, filter(None, keys)):
        item, stored = board.get_projected_item(item_id), board.mirror.entry(item_id)
        if item and stored and item.has(board.labels.hold):
            held.append((board, stored))
    return held


def _get_hold_version(fleet: Fleet, entry: Entry) -> str:
    """Return "" if the item is not held."""
    job, held = _get_job(fleet, entry), list_held_entries(fleet, entry)
    if not held and job and job.phase == "held" and job.claim.hold_key:  # the tracker refused the label
        held = [(fleet.boards[entry.tracker], entry)]
    parts: list[object] = []
    for board, each in held:
        hold = read_hold(board, each)
        parts += [board.name, each.item.id, each.uid, hold.lifted_at, hold.hold_key, (hold.reason_keys or ())[-1:]]
    return _compute_token(fleet.instance, *parts) if parts else ""


def get_versions(fleet: Fleet, entry: Entry) -> Versions:
    board, job = fleet.boards[entry.tracker], _get_job(fleet, entry)
    item = board.get_projected_item(entry.item.id) or entry.item
    state: tuple[object, ...] = (item.state_type, item.has(board.labels.ready), item.has(board.labels.claimed))
    if job:
        state = (job.id, item.open, job.phase in _WAITING_PHASES and (job.phase, job.delivery.head))
    question, hold = _get_question_version(fleet, entry), _get_hold_version(fleet, entry)
    return Versions(_compute_token(entry.uid, *state, question, hold), question, hold)


def check_versions(fleet: Fleet, entry: Entry, request: ItemAction) -> None:
    """Raise `BoardmateError` unless each version that `request` names is current."""
    board, versions = fleet.boards[entry.tracker], get_versions(fleet, entry)
    name = board.format_reference(entry.item)
    if request.question is not None and normalize_name(request.question) != versions.question:
        if (current := find_open_question(board, entry.item.id)) is None:
            raise BoardmateError(f"That question on {name} is no longer open, so nothing was sent.")
        raise BoardmateError(f"{name} has a new question{_quote_question(current)}, so nothing was sent.")
    if request.hold is not None and normalize_name(request.hold) != (hold := versions.hold):
        raise BoardmateError(
            f"The hold on {name} has changed since you saw it, so it stays." if hold else f"{name} is not on hold."
        )
    if request.version is not None and normalize_name(request.version) != versions.item:
        raise BoardmateError(f"{name} has changed since you saw it, so nothing was done.")


def _quote_question(current: OpenQuestion) -> str:
    return f" (“{truncate_to_line(current.question.text, 300)}”)" if current.question else ""


def check_unnamed_question(fleet: Fleet, entry: Entry, current: OpenQuestion) -> None:
    """Raise `BoardmateError` if text that names no question may have been written for the one before `current`."""
    board, item_id = fleet.boards[entry.tracker], entry.item.id
    now, posted = board.clock.now(), board.mirror.find_posted_note(item_id, current.key)
    asked_at = posted.created_at if posted else now
    if expectations.is_question_just_replaced(board.mirror.notes(item_id), current.key, asked_at, now):
        raise BoardmateError(
            f"{board.format_reference(entry.item)} has only just got a new question{_quote_question(current)}, so "
            f"nothing was sent; to answer it, name it with --question {_get_question_version(fleet, entry)}."
        )


def check_unnamed_hold(fleet: Fleet, entry: Entry) -> None:
    """Raise `BoardmateError` if the fleet has placed its hold so soon after another that either may be meant."""
    board, job = fleet.boards[entry.tracker], _get_job(fleet, entry)
    if job and job.claim.hold_key and board.clock.now() - entry.hold_lifted_at < expectations.REPLACEMENT_WINDOW:
        raise BoardmateError(
            f"{board.format_reference(entry.item)} has only just been held again "
            f"({truncate_to_line(job.reason, 300)}), so the hold stays; "
            f"to lift it, name it with --hold {_get_hold_version(fleet, entry)}."
        )


def find_answer(board: Board, item_id: str, current: OpenQuestion) -> str | None:
    """Return the text that has answered `current`, or that is queued to."""
    if current.answers and not current.allows_another_answer:
        return current.answers[0].text
    for write in board.writes.list_writes(item_id):
        expected, operation = write.expected, write.operation
        is_answer = (
            isinstance(expected, SameQuestion) and expected.key == current.key and expected.answer_ids is not None
        )
        if is_answer and isinstance(operation, Post):
            return signature.parse_post(operation.body).text
    return None


def get_queued_action(fleet: Fleet, entry: Entry) -> str:
    """Return the name of the operator's last action on the item that the tracker has not confirmed, or ""."""
    keys = (fleet.boards.get_pull_key(_get_job(fleet, entry)), build_item_key(entry.tracker, entry.item.id))
    located = map(fleet.boards.locate_item, filter(None, keys))
    writes = [(board, write) for board, item_id in located for write in board.writes.list_writes(item_id)]
    return next((_name_action(board, write) for board, write in reversed(writes) if write.operator), "")


def _name_action(board: Board, write: Write) -> str:
    match write.expected, write.operation:
        case SameHold(), _:
            return "release"
        case SameQuestion(answer_ids=tuple()), _:
            return "answer"
        case _, Post(body=body):
            return "hold" if expectations.is_hold_reason(signature.parse_post(body).record) else "comment"
        case _, Update(change=change) if board.labels.hold in change.add_labels:
            return "hold"
    return "change"
