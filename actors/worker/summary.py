"""Posts a summary in one place, and records the delivery on the item, from which a takeover continues.

The record is on the item's comment if there is one. Otherwise it is in the claim comment, whose edit notifies nobody.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from actors.worker import claim_comment
from actors.worker.hand_off import build_hand_off
from actors.worker.handle import JobHandle
from runtime.api import Board, Delivered, Guard, Receipt, Record, WriteResult
from runtime.domain.model.outcomes import Finished
from runtime.domain.model.records import MAX_ANSWERS
from runtime.domain.rules.pull_conventions import list_pull_answers
from runtime.domain.text import wording


async def find_item_summary(handle: JobHandle) -> Delivered | None:
    """If a crash followed the comment on the item, the work is published, even if a guard would refuse the push now."""
    key = handle.get_write_key("summary")
    if receipt := handle.board.writes.get_receipt(key):
        await receipt.wait()
    note = handle.board.mirror.find_posted_note(handle.item_id, key)
    return note.record.delivered if note and note.record else None


def queue_item_summary(
    handle: JobHandle, finished: Finished, text: str, delivered: Delivered, guard: Guard, *, has_hand_off: bool
) -> Receipt:
    board = handle.board
    record = Record(key=handle.get_write_key("summary"), delivered=delivered, answers=finished.answers[-MAX_ANSWERS:])
    edits = () if delivered.review or delivered.hand_to else (claim_comment.build_final_edit(handle, delivered),)
    change = build_hand_off(handle, delivered)
    atomic = board.build_atomic_update(handle.prefix, handle.item_id, change, *edits) if has_hand_off else None
    return board.say(handle.prefix, handle.item_id, text, record, atomic, guard=guard, batch=record.key)


async def post_pull_summary(
    handle: JobHandle, forge: Board, finished: Finished, text: str, delivered: Delivered, guard: Guard
) -> tuple[WriteResult, str]:
    """Return the result of the comment on the pull request, and its URL."""
    key, pull_id = handle.get_write_key("reply"), delivered.pull
    record = Record(key=key, delivered=delivered, answers=tuple(list_pull_answers(finished)[-MAX_ANSWERS:]))
    result = await forge.say(handle.prefix, pull_id, text, record, guard=guard).wait()
    note = forge.mirror.find_posted_note(pull_id, key)
    return result, note.url if note else ""


def is_posted_on_pull(handle: JobHandle) -> bool:
    """Return True if the last run's summary is a comment on the pull request, whether or not its delivery ended."""
    forge, pull_id = handle.services.boards.get_forge(handle.prefix), handle.delivery.pull_id
    return bool(forge and pull_id and forge.mirror.find_posted_note(pull_id, handle.get_write_key("reply")))


def link_item_summary(handle: JobHandle) -> None:
    """Mark the pull request's comments as answered on its own thread: a later instance may never read a closed item."""
    forge, pull_id = handle.services.boards.get_forge(handle.prefix), handle.delivery.pull_id
    finished = handle.attempt.outcome
    assert isinstance(finished, Finished)
    if forge and pull_id and (answers := list_pull_answers(finished)):
        note = handle.board.mirror.find_posted_note(handle.item_id, handle.get_write_key("summary"))
        text = wording.format_answer_link((note and note.url) or handle.item.url or handle.item.identifier)
        record = Record(key=handle.get_write_key("reply"), notice=True, answers=tuple(answers[-MAX_ANSWERS:]))
        forge.say(handle.prefix, pull_id, text, record, guard=handle.build_guard())


def record_in_claim(handle: JobHandle, delivered: Delivered, text: str = "") -> None:
    """Queue the edit that adds `delivered` and `text` to the claim comment. Every later version has them too."""
    board = handle.board
    position = max((note.position for note in board.mirror.notes(handle.item_id)), default=0)
    located = replace(delivered, at=int(board.clock.now()), position=position)
    handle.update_delivery(claim_delivered=located, claim_summary=text)
    claim_comment.update_comment(handle)


async def post_claim_summary(handle: JobHandle, delivered: Delivered, text: str, answers: Sequence[str]) -> bool:
    """Return True once the claim comment shows `text` and `answers`. A person may have deleted that comment."""
    before, writes = handle.delivery, handle.board.writes
    handle.update_delivery(claim_answers=tuple(dict.fromkeys((*before.claim_answers, *answers)))[-MAX_ANSWERS:])
    record_in_claim(handle, delivered, text)
    while edits := [write for write in writes.list_writes(handle.item_id) if write.merge == handle.claim.comment_key]:
        receipt = writes.get_receipt(edits[-1].key)
        assert receipt is not None
        await receipt.wait()
    note = handle.board.mirror.find_posted_note(handle.item_id, handle.claim.comment_key)
    if note and note.record and note.record.delivered == handle.delivery.claim_delivered:
        return True
    handle.update_delivery(claim_delivered=before.claim_delivered, claim_summary="", claim_answers=before.claim_answers)
    return False


def record_summary(handle: JobHandle, delivered: Delivered) -> None:
    """The summary is posted, so the comments that it answers are no longer pending."""
    services, finished = handle.services, handle.attempt.outcome
    assert isinstance(finished, Finished)
    if delivered.hand_to:
        services.comments.count_exchange(handle.key)
    services.comments.remove_pending(handle.key, handle.prefix, finished.answers)
    handle.update_delivery(delivered=delivered, last_delivered=delivered, is_verified=False)
    handle.update_attempt(outcome=None, failures=(), postponement_count=0, feedback="")
