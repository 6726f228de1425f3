"""Reads pull requests' reviews, which the change feed omits, into the mirror and the inbox."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import inf

import structlog

from runtime.domain.errors import Rejected, RepositoryUnavailable, TrackerError
from runtime.domain.model.items import Item
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Note
from runtime.domain.ports.forge import Forge
from runtime.domain.rules.claims import get_claimed_since
from runtime.domain.rules.comments import PULL_ID_PREFIX, build_edit_id
from runtime.tracker.board import FLEET, Board
from runtime.tracker.boards import Boards
from runtime.tracker.forge.review_requests import list_reviewer_accounts, queue_review_requests

MAX_READS_PER_POLL = 20
TIME_MARGIN = 2
"""Seconds by which a read must follow a change to include it, as times are rounded and the clock is an estimate."""
MAX_READ_TIMES = 1000
log = structlog.get_logger()


async def read_reviews(forge: Board, pull_id: str, prefix: str = FLEET, queue_since: float = inf) -> list[Note]:
    """Store the reviews of a pull request, and return all that stand, oldest first.

    New and edited ones are queued as any comment is. So is an unseen one from `queue_since` or later.
    """
    if not isinstance(client := forge.get_client(prefix), Forge):
        return []
    started_at, comments = forge.clock.now(), await client.reviews(pull_id)
    notes = await forge.inbox.build_notes(comments, review=True)
    if notes and forge.mirror.item(pull_id) is None:  # the feed lags, and a comment on an unknown item is dropped
        await forge.fetch([pull_id])
    stored = forge.mirror.get_stored_notes(pull_id)
    for note in notes:
        if note.created_at >= queue_since and note.id not in stored:
            forge.inbox.requeue_comment(pull_id, note, "")
    forge.untrusted_actions.report_ignored_comments(comments, notes)
    forge.mirror_writer.store_notes(pull_id, notes)
    _record_read(forge.review_read_times, pull_id, started_at)
    return notes


def _record_read(read_times: dict[str, float], pull_id: str, started_at: float) -> None:
    read_times.pop(pull_id, None)
    read_times[pull_id] = started_at
    if len(read_times) > MAX_READ_TIMES:
        del read_times[next(iter(read_times))]


async def refresh_reviews(forge: Board, pull_id: str, prefix: str = FLEET) -> list[Note]:
    """Like `read_reviews`. If a job has the pull request, the reviews that no earlier claim handled are queued."""
    job = forge.find_pull_job(pull_id)
    return await read_reviews(forge, pull_id, prefix, job.delivery.reviews_after if job else inf)


async def read_job_reviews(boards: Boards, forge: Board, job: Job) -> list[Note]:
    """Like `read_reviews`, for the pull request of `job`. A refused read returns none, so nothing is approved.

    For an inherited claim, the unanswered comments are queued too. The caller then clears `claim.is_inherited`.
    """
    notes = []
    with suppress(Rejected):
        notes = await read_reviews(forge, job.delivery.pull_id, job.prefix, job.delivery.reviews_after)
    if job.claim.is_inherited:
        await forge.read(job.delivery.pull_id)
        _requeue_unanswered(boards, forge, job)
    return notes


def _requeue_unanswered(boards: Boards, forge: Board, job: Job) -> None:
    pull_id = job.delivery.pull_id
    pending_ids = {pending.note for pending in boards.list_pending_comments(forge.mirror.key(pull_id), job.prefix)}
    notes = forge.mirror.notes(pull_id)
    since = get_claimed_since(notes) if job.delivery.is_offered_pull else -inf
    for note in (note for note in notes if note.created_at >= since):
        ids_on_pull = [note.id, build_edit_id(note)]
        threads = (forge.mirror.key(pull_id), ids_on_pull), (job.key, [PULL_ID_PREFIX + each for each in ids_on_pull])
        # The earlier claim may have been another agent's, so any agent's response counts.
        if note.id not in pending_ids and all(boards.list_unanswered(key, ids, None) == ids for key, ids in threads):
            forge.inbox.requeue_comment(pull_id, note, job.prefix)


def mark_changed_pulls(board: Board, items: Iterable[Item], since: float) -> None:
    """Record the pull requests among the feed's `items` that may have a review from `since` or later that is unread."""
    changed_ids = [
        item.id
        for item in items
        if item.is_pull and item.updated_at >= max(int(since), _get_read_time(board, item) - TIME_MARGIN)
    ]
    queue_review_reads(board, changed_ids)


def queue_review_reads(board: Board, pull_ids: Sequence[str]) -> None:
    if pull_ids and isinstance(board.client, Forge):
        board.metadata.set_value("changed_pulls", list(dict.fromkeys([*_list_changed_pulls(board), *pull_ids])))


def _get_read_time(board: Board, item: Item) -> float:
    """Return when both the reviews of `item` and the review requests to the fleet were last read."""
    request_time = board.request_read_times.get(item.id, 0) if list_reviewer_accounts(board, item) else inf
    return min(board.review_read_times.get(item.id, 0), request_time)


async def read_changed_reviews(board: Board) -> None:
    """Read the reviews and review requests of what `mark_changed_pulls` recorded. A failure leaves the rest."""
    for pull_id in [each for each in _list_changed_pulls(board) if not board.is_skipped(each)][:MAX_READS_PER_POLL]:
        item, job = board.mirror.item(pull_id), board.find_pull_job(pull_id)
        try:
            if item and not (item.open and job and job.phase == "review"):  # or else the job's worker reads them
                with board.deferred_reads.defer_if_refused(pull_id):
                    await refresh_reviews(board, pull_id)
            with board.deferred_reads.defer_if_refused(pull_id):
                started_at = board.clock.now()
                await queue_review_requests(board, pull_id)
                _record_read(board.request_read_times, pull_id, started_at)
        except RepositoryUnavailable as error:
            log.warning(f"The reviews of pull request {pull_id} on the tracker {board.name} cannot be read. {error}")
        except TrackerError:
            return
        board.metadata.set_value(
            "changed_pulls", [other for other in _list_changed_pulls(board) if other != pull_id] or None
        )


def _list_changed_pulls(board: Board) -> list[str]:
    return board.metadata.get_value("changed_pulls") or []
