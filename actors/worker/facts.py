"""Reads the `Facts` of a claimed item from the mirror and the state owners."""

from math import inf

from actors.worker import claim_comment
from actors.worker.handle import JobHandle
from runtime.agent.holds import is_hold_unlabelled
from runtime.api import Item, Note
from runtime.domain.rules import comments, holds, plan_proposals
from runtime.domain.rules.identity import get_claim_ownership, is_delegated
from runtime.domain.rules.lifecycle import Facts


def read_facts(handle: JobHandle, *, is_running: bool, has_slot: bool) -> Facts:
    services, boards, job = handle.services, handle.services.boards, handle.job
    item, spend = handle.board.get_projected_item(handle.item_id), services.budgets.get_item_spend(job.key)
    question = job.claim.question if job.claim.question_key else None
    is_answered = bool(list_answers(handle) or (question and handle.is_edited_since(question.revision)))
    return Facts(
        now=services.now(),
        release_reason=_find_release_reason(handle, item),
        is_merged=bool(item and item.is_merged),
        is_held=boards.is_held(job.key) or is_hold_unlabelled(services, job),
        suspend_reason=services.get_halt_reason() or boards.get_blocker_reason(job.prefix, item, handle.board),
        daily_budget_reason=services.find_exhausted_daily_budget(job.prefix, starting=job.phase != "working"),
        repo_pause_reason=services.breaker.get_pause_reason(boards.get_repo(job.prefix, job.key), job.key),
        hold_reason=holds.find_attempt_hold(job, spend, handle.agent.limits, handle.binding.settings.models),
        lease=claim_comment.get_lease_status(handle, job.claim.active_since),
        is_running=is_running,
        has_slot=has_slot,
        has_unread_comment=_has_unread_comment(handle),
        # As for a comment on the item: while a pull request is in review, only one that addresses the agent counts.
        has_unread_edit=handle.has_unread_edit(addressed=job.phase == "review" and bool(job.delivery.pull_id)),
        # `AnswerReader` and `PlanRunner` act on these two kinds of answer.
        is_answered=is_answered and not (job.claim.awaits_repository or has_plan_approval(handle)),
    )


def has_plan_approval(handle: JobHandle) -> bool:
    """Return True if the open question is a plan, and people have approved it and neither said nor edited anything."""
    question = handle.claim.question if handle.claim.question_key else None
    if not (question and question.plan) or handle.is_edited_since(question.revision):
        return False
    return plan_proposals.is_approved(list_answers(handle), handle.board.get_identity(handle.prefix))


def list_answers(handle: JobHandle) -> list[Note]:
    """Return people's comments on the item since the open question, even if that was deleted or refused."""
    key, board, item_id = handle.claim.question_key, handle.board, handle.item_id
    if not key:
        return []
    if board.mirror.find_posted_note(item_id, key):
        return comments.list_question_answers(board.mirror.notes(item_id), key)
    own = (note for note in board.mirror.get_stored_notes(item_id).values() if note.source == "agent")
    deleted, refused = (
        next((note for note in own if note.record and note.record.key == key), None),
        board.writes.get_failure(key),
    )
    asked_at = deleted.created_at if deleted else refused.at + board.clock.offset if refused else inf
    pending = handle.services.boards.list_pending_comments(handle.key, handle.prefix)
    note_ids = {comment.note for comment in pending if comment.person and comment.on == handle.key}
    notes = (note for note in board.mirror.notes(item_id) if note.id in note_ids and note.created_at >= asked_at)
    return list(filter(comments.has_own_text, notes))


def _has_unread_comment(handle: JobHandle) -> bool:
    """Return True if an unanswered comment is pending that no run has handled."""
    handled_ids = getattr(handle.attempt.outcome, "answers", ())
    pending = handle.services.comments.list_pending(handle.key, handle.prefix)
    unread = (comment for comment in pending if not (comment.shown or comment.id in handled_ids))
    return any(map(handle.services.boards.is_unresolved, unread))


def _find_release_reason(handle: JobHandle, item: Item | None) -> str | None:
    board = handle.board
    if item is None:
        return "the item no longer exists"
    if not item.open:
        return "the pull request was merged" if item.is_merged else "the item was closed"
    if claim_comment.is_outranked(handle):
        return "another claim has outranked this one"
    if handle.claim.is_delegated and not is_delegated(item, board.get_identity(handle.prefix)):
        return "the item is no longer delegated to the agent"
    if get_claim_ownership(item, board.get_identity(handle.prefix)) == "other":
        return "the item was given to a teammate"
    return None if item.has(board.labels.claimed) else f"`{board.labels.claimed}` was removed"
