"""Updates the mirror: a poll reads the feed, and the periodic sweep finds what a feed cannot show."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched, groupby

import anyio
import anyio.lowlevel
import structlog
from msgspec.structs import replace

from runtime.domain.errors import NotFound, RateLimited, Rejected, RepositoryUnavailable, TrackerError
from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.mirror import Cursor
from runtime.domain.ports.tracker import ByState, Dependencies
from runtime.tracker.board import Board
from runtime.tracker.forge.review_feed import mark_changed_pulls, queue_review_reads, read_changed_reviews
from runtime.tracker.mirror.reader import BATCH_SIZE
from runtime.tracker.sync.board_identity import check_board_identity
from runtime.tracker.sync.labels import repair_labels
from runtime.tracker.sync.restore import detect_restore, resync_board
from runtime.tracker.sync.served_times import record_served_times
from runtime.tracker.sync.trust import check_trust, refresh_ignored_members

PARALLEL_READS = 4
PROGRESS_INTERVAL = 1.0
log = structlog.get_logger()


async def poll_board(board: Board, report_progress: Callable[[int], None]) -> None:
    """Read the feed to its end. The cursor advances in the same commit as the entries before it."""
    board.refusals.remove_expired()
    waiters, started_at = list(board.poll_waiters), board.clock.local()
    if board.needs_verification or board.metadata.needs_resync():
        await _verify_board(board)
    if board.metadata.needs_resync():
        await resync_board(board, partial(_read_feed, board, report_progress))
    else:
        # The rest of an interrupted round may omit an edit that `refresh_item` is waiting for.
        if board.has_more_pages and board.traits.has_exact_feed:
            await _read_feed(board, report_progress)
        await _read_feed(board, report_progress)
    await _retry_deferred_reads(board)
    await repair_labels(board)
    await _complete_items(board)
    await _fetch_lease_issues(board)
    await read_changed_reviews(board)
    await check_trust(board)
    board.polled_at = started_at
    for waiter in waiters:
        board.poll_waiters.remove(waiter)
        waiter.set()


async def _verify_board(board: Board) -> None:
    """Check that the tracker is still the one that the mirror was read from."""
    interrupted_at = board.interrupted_at
    if board.is_synced:  # otherwise it has just been connected
        with suppress(Rejected):  # the sweep repeats it, and each item's uid is still checked
            await check_board_identity(board, board.client)
    try:
        await detect_restore(board)
        entries = (board.mirror.entry(job.item_id) for job in board.jobs if job.tracker == board.name)
        if unidentified := [entry.item.id for entry in entries if entry and not entry.uid]:  # stored by schema 1
            await board.fetch(unidentified)
    except Rejected:  # one item that cannot be read must not stop the feed
        pass
    except RepositoryUnavailable as error:
        log.warning(f"The tracker {board.name} could not be checked for a restore. {error}")
    board.needs_verification = board.interrupted_at != interrupted_at


async def _read_feed(board: Board, report_progress: Callable[[int], None]) -> dict[str, float]:
    """Return the update time of each item in the feed, by id."""
    update_times: dict[str, float] = {}
    reported_at, more, uncommitted_count = anyio.current_time(), True, 0
    while more:
        more, items = await _read_page(board)
        update_times |= {item.id: item.updated_at for item in items}
        uncommitted_count += len(items)
        cursor = board.metadata.get_cursor()
        if more and (uncommitted_count >= BATCH_SIZE or not (cursor and cursor.is_synced)):
            await board.flush()  # so that a long feed is not held in memory
            uncommitted_count = 0
        if cursor and not cursor.is_synced and anyio.current_time() > reported_at + PROGRESS_INTERVAL:
            report_progress(len(update_times))
            reported_at = anyio.current_time()
    return update_times


async def _read_page(board: Board) -> tuple[bool, Sequence[Item]]:
    mirror, cursor, requested_at = board.mirror, board.metadata.get_cursor(), board.clock.local()
    with board.mirror_writer.track_read(is_feed=True) as read:
        page = await board.feed.changes(cursor.position if cursor else None)
        board.repositories.refresh_from_client(board.client)
        if page.now is not None:
            board.clock.offset = page.now - board.clock.local()
        record_served_times(board)
        if cursor is None:
            board.metadata.store_cursor(cursor := Cursor(since=requested_at + board.clock.offset))
        if cursor.is_synced:
            board.store_stops(page.items, read)
        notes = await board.inbox.build_notes(page.comments)
        unlisted_ids = {comment.item_id for comment in page.comments} - {item.id for item in page.items}
        if unknown_ids := sorted(item_id for item_id in unlisted_ids if mirror.entry(item_id) is None):
            with board.deferred_reads.defer_if_refused(*unknown_ids):
                await board.fetch(unknown_ids)
        if cursor.is_synced:
            await board.check_lost_labels(page.items, read)
        else:
            board.label_guard.record_used_labels(page.items)
        for count, item in enumerate(page.items, 1):
            with board.skip_if_unstorable(item.id):
                board.mirror_writer.store_item(item, read)
            if count % BATCH_SIZE == 0 and not cursor.is_synced:  # later, an item must not be seen without its comments
                await board.flush()
    if cursor.is_synced:
        mark_changed_pulls(board, page.items, cursor.since)
    board.untrusted_actions.report_ignored_comments(page.comments, notes)
    pairs = sorted(zip(page.comments, notes, strict=True), key=lambda pair: pair[0].item_id)
    reverted = []
    for item_id, group in groupby(pairs, key=lambda pair: pair[0].item_id):
        if mirror.entry(item_id):
            item_notes = [note for _, note in group]
            with board.skip_if_unstorable(item_id, "comments on item"):
                board.mirror_writer.store_notes(item_id, item_notes)
            if board.mirror_writer.notes.is_file_reverted(item_id, item_notes):  # by `git checkout` or an undo
                reverted.append(item_id)
    for item_id in page.removed:
        board.mirror_writer.remove_item(item_id)
    for item_id in (*reverted, *(page.gaps if cursor.is_synced else ())):
        with board.skip_if_unstorable(item_id, "comments on item"), board.deferred_reads.defer_if_refused(item_id):
            await board.read(item_id, is_resync=item_id in reverted)
    board.session_inbox.add_events(page.session_events)
    if not page.more:
        board.write_targets.unread_ids = page.unread_repositories
    board.metadata.store_cursor(replace(cursor, position=page.cursor, is_synced=cursor.is_synced or not page.more))
    board.has_more_pages = page.more
    return page.more, page.items


async def _retry_deferred_reads(board: Board) -> None:
    """A retryable error leaves the rest for the next poll."""
    with suppress(TrackerError):
        for item_id in board.deferred_reads.list_due_ids():
            with suppress(RepositoryUnavailable), board.deferred_reads.defer_if_refused(item_id):
                with board.skip_if_unstorable(item_id, "comments on item"):
                    if (entry := await board.read(item_id)) and entry.item.is_pull:
                        queue_review_reads(board, [item_id])
                board.deferred_reads.remove_id(item_id)


async def _fetch_lease_issues(board: Board) -> None:
    """An issue whose fetch fails is requested again when its claim is next tested for expiry."""
    issue_ids, board.shared_lease.unread_ids = sorted(board.shared_lease.unread_ids), set()
    with suppress(TrackerError):
        for issue_id in issue_ids:
            if not board.is_skipped(issue_id):
                await board.fetch_lease_issue(issue_id)


async def _complete_items(board: Board) -> None:
    """Read what the feed omits and a claim depends on: an offer's blockers, and an item's thread and history."""
    queue, board.mirror.incomplete_ids = list(board.mirror.incomplete_ids), {}

    async def read_queued() -> None:
        while queue:
            item_id = queue.pop()
            try:
                if board.is_skipped(item_id):  # it is read when its repository returns
                    board.mirror.incomplete_ids[item_id] = None
                else:
                    await _complete_item(board, item_id)
            except RepositoryUnavailable:
                board.mirror.incomplete_ids[item_id] = None
            except TrackerError as error:
                if isinstance(error, RateLimited) and error.route:
                    board.mirror.incomplete_ids[item_id] = None
                elif not isinstance(error, Rejected):  # the next poll tries again; one item must not stop the feed
                    board.mirror.incomplete_ids |= dict.fromkeys([item_id, *queue])
                    queue.clear()

    if not queue:
        return
    board.mirror.completing_ids = frozenset(queue)
    try:
        async with anyio.create_task_group() as readers:
            for _ in range(min(PARALLEL_READS, len(queue))):
                readers.start_soon(read_queued)
    finally:
        board.mirror.completing_ids = frozenset()


async def _complete_item(board: Board, item_id: str) -> None:
    mirror = board.mirror
    entry = mirror.entry(item_id)
    if entry and entry.is_history_stale and (entry := await board.read(item_id)) and entry.is_history_stale:
        mirror.incomplete_ids[item_id] = None
    if entry is None or mirror.has_job(item_id):
        return
    if entry.item.has(board.labels.claimed) and not entry.whole:
        entry = await board.read(item_id)
    if entry and entry.item.blocked_by is None:
        try:
            blockers = await board.client.blockers(item_id) if isinstance(board.client, Dependencies) else ()
        except Rejected as error:  # it may be blocked, so it is not claimed; `board.refusals` delays the next request
            mirror.incomplete_ids[item_id] = None
            if isinstance(error, NotFound):
                await board.fetch([item_id])
            return
        if entry := mirror.entry(item_id):
            board.mirror_writer.store_entry(replace(entry, item=replace(entry.item, blocked_by=tuple(blockers))))


async def sweep_board(board: Board) -> None:
    """Find deleted items, changes that the feed missed, and blockers that ended elsewhere."""
    mirror, states = board.mirror, board.settings.active_states
    by_state = board.reader if states and isinstance(board.reader, ByState) else None
    expected, blocked = set[str](), list[str]()
    async for entries in mirror.scan_items(only_open=True):
        mirror.incomplete_ids |= dict.fromkeys(entry.item.id for entry in entries if entry.is_history_stale)
        for item in (entry.item for entry in entries):
            is_active = by_state is None or normalize_name(item.state) in map(normalize_name, states)
            if is_active or item.has(board.labels.tracking):
                expected.add(item.id)
            if item.blocked_by:
                blocked.append(item.id)
    with suppress(Rejected):
        await _reconcile_listing(board, expected, by_state)
    if isinstance(board.client, Dependencies):
        for entry in map(mirror.entry, blocked):
            if entry and entry.item.has(board.labels.ready) and board.build_snapshot(entry).blockers:
                board.mirror_writer.store_entry(replace(entry, item=replace(entry.item, blocked_by=None)))
    board.needs_verification |= board.refusals.is_refused("get_board_uid")
    await refresh_ignored_members(board)


async def _reconcile_listing(board: Board, expected: set[str], by_state: ByState | None) -> None:
    """Store the open items, and fetch those of the ids `expected` that are not among them."""
    states = board.settings.active_states
    with board.mirror_writer.track_read(is_feed=True) as read:
        listed = await (by_state.in_states(states) if by_state else board.reader.candidates())
        for batch in batched(listed, BATCH_SIZE, strict=False):
            await board.check_lost_labels(batch, read)
            for item in batch:
                with board.skip_if_unstorable(item.id):
                    board.mirror_writer.store_item(item, read)
            if len(batch) == BATCH_SIZE:
                await anyio.lowlevel.checkpoint()
    for item_id in sorted(expected - {item.id for item in listed}):
        with suppress(Rejected, RepositoryUnavailable):
            await board.fetch([item_id])
