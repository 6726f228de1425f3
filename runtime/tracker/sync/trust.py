"""The trust checks that end a poll. A failed request leaves its check for the next poll, and does not stop the feed."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from runtime.domain.errors import Rejected, RepositoryUnavailable, TrackerError
from runtime.domain.model.mirror import DESCRIPTION_ID, split_key
from runtime.tracker.board import Board
from runtime.tracker.forge.review_feed import read_reviews
from runtime.tracker.forge.review_requests import queue_review_requests
from runtime.tracker.ignored_members import IgnoredAction

OFFER_DELAY = 3
"""Seconds that the mention in a new item's description waits, because an offer often follows at once."""


async def check_trust(board: Board) -> None:
    with suppress(TrackerError):
        await _verify_descriptions(board)
    with suppress(TrackerError):
        await board.ignored_members.report_queued(board.client, board.inbox.permissions)
        for member in board.ignored_members.list_reported():
            is_trusted = partial(board.inbox.permissions.is_known_trusted, member.account)
            if actions := [action for action in member.actions if is_trusted(item_id=action.item_id)]:
                await _replay_actions(board, member.account, actions)


async def refresh_ignored_members(board: Board) -> None:
    """Look up the reported members again, so that `check_trust` finds those who were given write access."""
    for member in board.ignored_members.list_reported():
        for action in member.actions:
            with suppress(RepositoryUnavailable):
                await board.trusts_account(member.account, item_id=action.item_id)


async def _verify_descriptions(board: Board) -> None:
    """Pass the descriptions that address an agent on to the router, if their authors are trusted."""
    for entry in [entry for entry in board.inbox if entry.is_unverified]:
        item = board.mirror.item(split_key(entry.key)[1])
        if item is None:
            board.inbox.remove_entry(entry)
        elif board.is_skipped(item.id):  # it waits for the repository
            continue
        elif abs(board.clock.now() - item.created_at) >= OFFER_DELAY:
            try:
                is_trusted = await board.inbox.permissions.is_trusted(
                    item.author, item.author_can_write, item.created_at, item_id=item.id
                )
            except RepositoryUnavailable:
                continue
            board.inbox.settle_description(entry, is_trusted=is_trusted)
            if not is_trusted:
                board.untrusted_actions.report_ignored(item.author, item, DESCRIPTION_ID)


async def _replay_actions(board: Board, account: str, actions: Sequence[IgnoredAction]) -> None:
    """Read the items of the ignored `actions` of the now trusted `account` again, and queue those comments."""
    item_ids = dict.fromkeys(action.item_id for action in actions)
    for item_id in item_ids:
        with suppress(Rejected, RepositoryUnavailable):
            if (entry := await board.read(item_id)) and entry.item.is_pull:
                await read_reviews(board, item_id)
                await queue_review_requests(board, item_id)
    for item_id, note_id in actions:
        entry, note = board.mirror.entry(item_id), board.mirror.get_note(item_id, note_id)
        if entry and entry.item.open and note:
            if note_id == DESCRIPTION_ID:
                board.inbox.queue_description(entry)
            else:
                board.inbox.requeue_comment(item_id, note, "")
    board.ignored_members.clear_actions(account, actions)
