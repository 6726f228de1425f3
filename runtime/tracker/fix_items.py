"""Cancels the fix item of a CI-Blocker that has ended."""

from runtime.domain.model.items import Change
from runtime.domain.model.mirror import Entry
from runtime.domain.model.preconditions import Guard, ItemOpen, NotHeld, NotOutranked
from runtime.domain.rules.recovery import ItemThread, recover_job
from runtime.tracker.board import FLEET, Board

FIX_KEY_PREFIX = "fix-"
"""Starts the key of the write that creates a fix item. `open_fix_items` in `queries.sql` selects by it."""


def has_published(board: Board, fix: Entry) -> bool:
    item = fix.item
    job, top = board.jobs.get_job(board.mirror.key(item.id)), board.get_top_claim(item.id)
    recovered = recover_job(item, ItemThread(board.mirror.notes(item.id), board.labels))
    return bool(
        item.has(board.labels.review)
        or recovered.last_delivered
        or (top and top.claim.pull)
        or (job and (job.delivery.pull_id or job.delivery.delivered))
    )


def cancel_fix(board: Board, fix: Entry, reason: str) -> None:
    """Close `fix` with the comment `reason`, once.

    A fix that has published, is held, or was reopened after its cancellation is left for a person.
    """
    item_id, key = fix.item.id, f"unneeded-{fix.item.id}"
    item, close_key = board.get_projected_item(item_id), f"close-{key}"
    is_attempted = board.mirror.find_posted_note(item_id, key) or any(map(board.writes.get_failure, (key, close_key)))
    if not (item and item.open) or item.has(board.labels.hold) or is_attempted or has_published(board, fix):
        return
    top = board.get_top_claim(item_id)  # a later claim may have published by the time that these writes are sent
    preconditions = NotOutranked((top.claim.epoch if top else 0) + 1), ItemOpen(), NotHeld()
    guard = Guard(board.mirror.key(item_id), FLEET, preconditions)
    board.notice(FLEET, item_id, reason, key, guard=guard, batch=key)
    change = Change(state_type="canceled", remove_labels=(board.labels.ready,))
    board.update(FLEET, item_id, change, close_key, guard=guard, batch=key)
