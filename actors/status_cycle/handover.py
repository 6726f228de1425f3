"""What an instance records in its status issue for its successor: spend, unprocessed comments and the last digest."""

from functools import partial

from actors.status_cycle.body import may_name_item
from runtime.api import Context, Handover, Rejected, retry_while_unavailable, split_key
from runtime.domain.model.writes import Post, ReplyToThread, SubmitReview
from runtime.domain.rules import budgets, digest
from runtime.domain.rules.comments import PULL_ID_PREFIX
from runtime.state.digest_log import DigestLog
from runtime.tracker.forge.review_feed import read_reviews
from runtime.tracker.forge.review_requests import queue_review_requests

MAX_PENDING_ITEMS = 30


def build_handover(context: Context, previous: Handover | None) -> Handover:
    prefix, board = context.prefix, context.boards[context.agent.tracker]
    until = (board.polled_at or 0) + board.clock.offset - board.traits.lag - board.traits.settle - 1
    comments = [(pending.on, pending.note) for pending in context.comments if pending.prefix == prefix]
    pending_since: dict[str, float] = {}
    for key, note_id in comments + [(entry.key, entry.note) for entry in board.inbox]:
        tracker, item_id = split_key(key)
        if tracker == board.name and (note := board.mirror.get_note(item_id, note_id)):
            pending_since[item_id] = min(note.created_at, pending_since.get(item_id, until))
    operations = (write.operation for write in board.writes if write.prefix == prefix)
    has_queued_post = any(isinstance(operation, Post | SubmitReview | ReplyToThread) for operation in operations)
    # `previous` still applies while a response may be queued, and until this instance has requeued its comments.
    if previous and (has_queued_post or not context.leadership.is_owner(prefix)):
        until = min(until, previous.processed_until)
        for item_id, since in previous.pending_since.items():
            pending_since[item_id] = min(since, pending_since.get(item_id, since))
    for item_id in [item_id for item_id in pending_since if not may_name_item(context, board.mirror.key(item_id))]:
        until = min(until, pending_since.pop(item_id))
    oldest_first = sorted(pending_since.items(), key=lambda pair: pair[1])
    return Handover(
        day=budgets.format_day(context.now()),
        spend=context.budgets.get_daily_spend(prefix),
        share=context.budgets.get_own_daily_spend(prefix),
        processed_until=int(min([until, *(since for _, since in oldest_first[MAX_PENDING_ITEMS:])])),
        pending_since={item_id: int(since) for item_id, since in oldest_first[:MAX_PENDING_ITEMS]},
        digest_at=get_digest_time(context, previous),
    )


def get_digest_time(context: Context, previous: Handover | None) -> float:
    """Return the value for `Handover.digest_at`. It is 0 while the digest is turned off."""
    times = (DigestLog(context.storage.open_values).get_times().reported_until, previous.digest_at if previous else 0)
    return digest.select_last_time(times, context.now()) if context.settings.nudge.digest.strip() else 0


def inherit_spend(context: Context) -> None:
    """Merge other instances' spend for the day. It may be written late, or on a duplicate status issue."""
    board = context.tracking.get_board(context.prefix)
    for entry in board.cycles.list_recent_issues(context.prefix):
        state = entry.record and entry.record.status
        if state and state.handover and not board.is_own_status(state):
            context.budgets.merge_daily_spend(context.prefix, state.instance, state.handover)


async def read_threads(context: Context, handover: Handover) -> list[str]:
    """Read every thread that may have a comment which the last instance did not process. Return the item ids."""
    board = context.boards[context.agent.tracker]

    async def list_item_ids() -> list[str]:
        changed = await board.mirror.query_items("changed_items", since=handover.processed_until)
        return sorted({*handover.pending_since, *(entry.item.id for entry in changed)})

    for item_id in await list_item_ids():
        try:
            if not ((entry := board.mirror.entry(item_id)) and entry.whole):
                entry = await retry_while_unavailable(partial(board.read, item_id))
            if entry and entry.item.is_pull and item_id not in board.review_read_times:
                await retry_while_unavailable(partial(read_reviews, board, item_id))
            await retry_while_unavailable(partial(queue_review_requests, board, item_id))
        except Rejected as error:
            context.log_decision("comments not read", str(error), board.mirror.key(item_id), context.prefix)
    return await list_item_ids()


def requeue_comments(context: Context, handover: Handover, item_ids: list[str]) -> None:
    """Route again the comments on `item_ids` that `handover` does not cover. The router drops the answered ones."""
    board = context.boards[context.agent.tracker]
    remove_pending_replies(context)
    keys_by_pull = {
        part.pull: board.mirror.key(item_id)
        for item_id in item_ids
        for note in board.mirror.get_record_index(item_id).list_notes()
        if note.source == "agent" and note.record
        for part in (note.record.claim, note.record.delivered)
        if part
    }
    for item_id in item_ids:
        since = min(handover.processed_until, handover.pending_since.get(item_id, handover.processed_until))
        key = keys_by_pull.get(item_id)  # a comment on a pull request may be answered on its item
        entry = board.mirror.entry(item_id)
        if entry and entry.item.created_at >= since and not entry.item.has(board.labels.tracking):
            board.inbox.queue_description(entry, context.prefix)
        is_fleet_pull = bool(key or (entry and entry.record))  # its worker requeues the reviews
        for note in board.mirror.notes(item_id):
            if note.created_at < since or (note.review and is_fleet_pull):
                continue
            if key is None or context.boards.list_unanswered(key, [PULL_ID_PREFIX + note.id], context.prefix):
                board.inbox.requeue_comment(item_id, note, context.prefix)


def remove_pending_replies(context: Context) -> None:
    """Remove the agent's pending comments that belong to no job of its own: the owner of the prefix replies to them."""
    for pending in context.comments:
        job = context.jobs.get_job(pending.key)
        if pending.prefix == context.prefix and not (job and job.prefix == pending.prefix):
            context.comments.remove_pending(pending.key, pending.prefix, [pending.id])
