"""Detects that a tracker was restored from a backup, and resynchronizes the mirror with it.

A feed shows only what changes from now on. After a restore, the mirror is ahead of the tracker: it has items, comments
and labels that no longer exist, and the tracker assigns their ids again.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import structlog
from msgspec.structs import replace

from runtime.domain.errors import Rejected, RepositoryUnavailable
from runtime.domain.model.items import Item
from runtime.domain.model.nudges import Nudge
from runtime.domain.model.repositories import COORDINATION_ID, get_repository_id
from runtime.tracker.board import Board

MAX_SAMPLES = 3
log = structlog.get_logger()


async def detect_restore(board: Board) -> None:
    """Check the whole tracker. One repository can be restored alone, so each that has a job is checked too."""
    latest = [entry.item for entry in await board.mirror.list_latest(MAX_SAMPLES)]
    samples = [item for item in latest if not board.is_skipped(item.id)]
    if not board.repositories.is_organisation:
        return await _check_samples(board, samples)
    by_repository: dict[str, list[Item]] = {}
    item_ids = (job.item_id for job in board.jobs if job.tracker == board.name and not board.is_skipped(job.item_id))
    for item in {item.id: item for item in (*samples, *filter(None, map(board.mirror.item, item_ids)))}.values():
        by_repository.setdefault(get_repository_id(item.id), []).append(item)
    if not samples:
        by_repository.setdefault(COORDINATION_ID, []).extend(
            filter(None, map(board.mirror.item, board.cycles.list_last_item_ids()))
        )
    for items in by_repository.values():
        with suppress(RepositoryUnavailable):
            await _check_samples(board, sorted(items, key=lambda item: -item.updated_at)[:MAX_SAMPLES])


async def _check_samples(board: Board, samples: Sequence[Item]) -> None:
    """Fetch the most recently updated item: a restore that lost anything the mirror has seen lost that update too.

    If the item has been updated again, its time proves nothing, so its comments and the next item are checked.
    """
    mirror = board.mirror
    for old in samples:
        if old.fingerprints is not None or board.metadata.needs_resync():  # a file feed compares every file
            return
        note_ids, fetched = [note.id for note in mirror.notes(old.id)], await board.fetch([old.id])
        if not fetched or fetched[0].updated_at < old.updated_at:
            return board.metadata.request_resync(is_restored=bool(fetched))
        if fetched[0].updated_at == old.updated_at:
            return
        if note_ids and await board.read(old.id) and not all(mirror.get_note(old.id, note_id) for note_id in note_ids):
            return board.metadata.request_resync()


async def resync_board(board: Board, read_feed: Callable[[], Awaitable[dict[str, float]]]) -> None:
    """Read the whole board again. `read_feed` reads the feed to its end, and returns each item's update time."""
    mirror = board.mirror
    before: dict[str, float] = {}
    open_ids, tracking = set[str](), set[str]()
    async for entries in mirror.scan_items():
        before |= {entry.item.id: entry.item.updated_at for entry in entries}
        open_ids |= {entry.item.id for entry in entries if entry.item.open}
        tracking |= {entry.item.id for entry in entries if entry.item.has(board.labels.tracking)}
    # The new cursor skips the comments that the old one has not shown. This time outlasts a failed attempt.
    since = board.metadata.get_value("resync_since") or board.clock.now() - board.traits.lag - board.traits.settle - 1
    board.metadata.set_value("resync_since", since)
    after = await read_feed()  # only the old cursor shows what has changed on closed items
    if cursor := board.metadata.get_cursor():
        board.metadata.store_cursor(replace(cursor, position=None))
    after |= await read_feed()
    claimed = {job.item_id for job in board.jobs if job.tracker == board.name}
    changed = {item_id for item_id in open_ids | tracking | after.keys() if after.get(item_id) != before.get(item_id)}
    changed |= {item_id for item_id, updated_at in (before | after).items() if updated_at >= since}
    reverted_count = 0
    missing: set[str] = set()
    for item_id in sorted(changed | claimed):
        try:
            await board.fetch([item_id])
            with board.skip_if_unstorable(item_id, "comments on item"):
                entry = mirror.entry(item_id) and await board.read(item_id, is_resync=True)
                if entry is None:
                    missing.add(item_id)
                reverted_count += entry is not None and entry.item.updated_at < before.get(item_id, 0)
        except Rejected:
            board.deferred_reads.defer_reads(item_id)
        except RepositoryUnavailable as error:
            log.warning(f"The item {item_id} of the tracker {board.name} cannot be read again. {error}")
    # People delete spam in bulk, but rarely an item that the fleet works on or keeps.
    has_lost_items = len(missing) > 1 and not missing.isdisjoint(claimed | tracking)
    is_restored = board.metadata.get_value("resync")
    board.metadata.set_value("resync", None)
    board.metadata.set_value("resync_since", None)
    if is_restored or reverted_count or has_lost_items:
        board.metadata.clear_raised_stamps()  # an announcement that the restore lost is made again
        message = (
            f"The tracker {board.name} has lost changes that the fleet had seen, as after a restore from a backup. "
            "The fleet has read it again and goes on from what it shows now. Check for holds and answers that were "
            "lost; `boardmate workspaces` lists unpublished work."
        )
        log.warning(message)
        title = f"The tracker {board.name} was restored"
        board.nudges.add_nudge(Nudge(key=f"restored {board.name}", title=title, body=message))
