"""Sends one write, unless an earlier attempt succeeded or it is no longer allowed."""

from contextlib import suppress

import anyio
from msgspec.structs import replace

from runtime.domain.errors import NotFound, Rejected, RepositoryUnavailable, SettingsError, TrackerError, Unavailable
from runtime.domain.model.items import Change, Comment, Draft, Item, normalize_name
from runtime.domain.model.preconditions import Exclusivity, LeaseValid, NotBlocked
from runtime.domain.model.pulls import PullReview
from runtime.domain.model.writes import (
    AddChild,
    AtomicUpdate,
    Call,
    Create,
    DeleteComment,
    EditComment,
    Link,
    MergeOperation,
    MergePull,
    OpenPull,
    Post,
    RemoveBlocker,
    ReplyToThread,
    ReviewOperation,
    SubmitReview,
    Update,
    UpdateBranch,
    Write,
    WriteResult,
    get_related_id,
)
from runtime.domain.ports.forge import Forge
from runtime.domain.ports.tracker import Atomic, BlockerRemoval, Calls, LabelSetup, Links, SubItems
from runtime.domain.rules import comments, plans
from runtime.domain.rules.changes import apply_change, has_only_removals_left, is_applied
from runtime.domain.rules.repo_routing import parse_repo_label
from runtime.domain.text import signature
from runtime.domain.text.titles import StatusTitle, parse_title
from runtime.tracker.board import Board
from runtime.tracker.boards import Boards
from runtime.tracker.expectations import check_expectation
from runtime.tracker.forge.clients import get_forge_client
from runtime.tracker.forge.merge_writes import check_merge_write, find_job_refusal
from runtime.tracker.forge.review_writes import is_review_posted
from runtime.tracker.forge.sender import perform_pull_write

MAX_UNCHECKED_DELAY = 10
"""A write that waited longer than this many seconds is checked against a fresh read."""
SENT = WriteResult("sent")


async def send_write(boards: Boards, write: Write, *, is_retry: bool) -> WriteResult:
    """Raise `Unavailable` if `write` should be retried. `is_retry`: it may have reached the tracker before."""
    board, started_at = boards[write.tracker], anyio.current_time()
    try:
        await _verify_target(board, write, is_retry=is_retry)
        is_delayed = board.clock.local() - write.queued_at > MAX_UNCHECKED_DELAY
        needs_read = write.expected is not None or isinstance(write.operation, MergePull)
        if is_retry or is_delayed or needs_read or _is_takeover_possible(boards, write):
            await _refresh_mirror(boards, write, is_retry)
        if board.write_targets.is_creation_unverifiable(write):
            raise RepositoryUnavailable("it cannot be read, so a new item could be a duplicate")
        if result := await _find_earlier_result(board, write):
            return result
        if isinstance(write.operation, MergeOperation) and (
            result := await check_merge_write(boards, write, write.operation)
        ):
            return result
        if not board.writes.is_queued(write):
            return WriteResult("dropped", "its item was deleted or replaced")
        if reason := board.write_targets.get_skip_reason(write):
            raise RepositoryUnavailable(reason)  # the reads above may have returned the mirror's copy
        write = _resume_update(board, write) if is_retry else write
        if result := check_expectation(board, write):
            return result
        if reason := check_write(boards, write):
            return WriteResult("dropped", reason)
        board.writes.attempted_keys.add(write.key)
        return await _perform_write(board, write)
    except NotFound as error:
        if isinstance(write.operation, Create | OpenPull):
            return WriteResult("failed", str(error))
        is_deleted = await board.read(write.ordering_key) is None or isinstance(write.operation, EditComment)
        return WriteResult("dropped" if is_deleted else "failed", str(error))
    except Rejected as error:
        if await _needs_missing_label(board, write, started_at):
            raise Unavailable(str(error)) from error
        # Many projects allow no sub-item, and a plan needs none, so the operator has nothing to retry.
        return WriteResult("dropped" if isinstance(write.operation, AddChild) else "failed", str(error))


async def _verify_target(board: Board, write: Write, *, is_retry: bool) -> None:
    """Fetch the item if the mirror may be wrong about which one it is. If it is another, the write leaves the queue."""
    is_interrupted = is_retry or write.queued_at <= board.interrupted_at
    is_mirror_old = board.needs_verification or board.clock.local() - (board.polled_at or 0) > MAX_UNCHECKED_DELAY
    if (is_interrupted or (write.record_key and is_mirror_old)) and board.mirror.entry(write.ordering_key):
        related_id = get_related_id(write.operation)
        await board.fetch([write.ordering_key, related_id] if related_id else [write.ordering_key])
        # A restored tracker reuses comment ids.
        if not is_retry and isinstance(write.operation, EditComment | DeleteComment):
            await board.read(write.ordering_key)


async def _needs_missing_label(board: Board, write: Write, started_at: float) -> bool:
    """Return True if `write` was rejected for a protocol label that was deleted, and that the next poll creates."""
    operation = write.operation
    added = operation.change.add_labels if isinstance(operation, Update) else ()
    added = operation.draft.labels if isinstance(operation, Create) else added
    if not set(added) & set(board.labels.by_key().values()):
        return False
    await board.check_labels(repository_id := board.write_targets.get_repository_id(write))
    return any(board.label_guard.is_being_repaired(repository_id, label, started_at) for label in added)


def check_write(boards: Boards, write: Write) -> str | None:
    """Return why `write` must not be sent. Holds and blockers apply to it with or without a guard."""
    if write.operator:
        return None
    board, operation = boards[write.tracker], write.operation
    if write.record_key:
        entry = board.mirror.entry(write.ordering_key)
        if not (entry and entry.record and entry.record.key == write.record_key):
            return "the issue no longer carries the fleet's record"
        if write.merge and boards.has_live_copy(write.prefix):
            return "another process with this instance id keeps the status issue"
    if isinstance(operation, Update):
        change, item = operation.change, board.mirror.item(write.ordering_key)
        if normalize_name(board.labels.hold) in map(normalize_name, change.remove_labels):
            return "only a person lifts a hold"
        is_held = item and item.has(board.labels.hold) and not item.has(board.labels.tracking)
        if is_held and (change.state or change.state_type):
            return "the item is held"
    if isinstance(operation, Call) and boards.is_held(board.mirror.key(write.ordering_key)):
        return "the item is held"
    if isinstance(operation, ReviewOperation) and boards.is_pull_held(board.mirror.key(write.ordering_key)):
        return "the pull request or its item is held"
    if isinstance(operation, MergePull | UpdateBranch) and (reason := find_job_refusal(boards, write)):
        return reason
    if isinstance(operation, Create) and board.labels.tracking in operation.draft.labels:
        title = parse_title(operation.draft.title)
        if isinstance(title, StatusTitle) and title.cycle <= board.cycles.get_last(title.prefix).cycle:
            return "that cycle number has been used"
    if write.guard:
        return boards.check_guard(write.guard)
    if not isinstance(operation, OpenPull):
        return None
    table = boards.get_repo_table(write.prefix)
    return boards.get_repo_blocker_reason(table and boards.resolve_repo(table, operation.repository_id))


def requeue_comments(boards: Boards, write: Write) -> None:
    """Return to the inbox the comments that the dropped `write` would have answered."""
    post = write.operation.review if isinstance(write.operation, SubmitReview) else write.operation
    record = signature.parse_post(post.body).record if isinstance(post, Post | PullReview | ReplyToThread) else None
    board, top = boards[write.tracker], boards[write.tracker].get_top_claim(write.ordering_key)
    for name in record.answers if record and not record.delivered else ():  # a summary's comments stay pending
        on_pull, forge = name.startswith(comments.PULL_ID_PREFIX), boards.get_forge(write.prefix)
        source, item_id = board, write.ordering_key
        if on_pull and forge and top:
            source, item_id = forge, boards.qualify_pull_id(write.prefix, board.mirror.key(item_id), top.claim.pull)
        entry_id, get_note = name.removeprefix(comments.PULL_ID_PREFIX), source.mirror.get_note
        if note := get_note(item_id, entry_id) or get_note(item_id, comments.parse_edit_id(entry_id)):
            source.inbox.requeue_comment(item_id, note, write.prefix, entry_id)


def _is_takeover_possible(boards: Boards, write: Write) -> bool:
    """Return True if another instance may have taken over the prefix of `write`, and its item with it, undetected.

    That is so if the heartbeat is overdue, or another instance has closed or replaced the status issue. A reply has no
    claim to protect it, so it is also checked if the heartbeat is so recent that a concurrent takeover is not visible.
    A feed that lags may also show the item's labels before the comment of the claim that has applied them.
    """
    home, guard = boards.get_coordination_board(write.tracker), write.guard
    if not (guard and (guard.replies_to or LeaseValid() in guard.preconditions)):
        return False
    board, item_id = boards.locate_item(guard.key)
    if board.traits.lag and not guard.replies_to and board.mirror.has_missing_comments(item_id):
        return True
    if (last := home.cycles.get_current(write.prefix)) is None:
        return False
    item = last.entry.item
    is_lost = home.clock.now() >= last.expires_at or not item.open
    if not guard.replies_to:
        is_stopped = bool(last.status and last.status.stopped)
        return bool(home.find_rival(write.prefix)) or (is_lost and not is_stopped)
    return (
        is_lost or (home.polled_at or 0) + home.clock.offset - home.traits.lag < item.updated_at + MAX_UNCHECKED_DELAY
    )


def _resume_update(board: Board, write: Write) -> Write:
    """Relax the guard of a retried update whose first parts, such as closing the item, are already applied.

    An update may take several requests, and the first must not prevent the last.
    """
    item, operation = board.mirror.item(write.ordering_key), write.operation
    if write.guard and item and isinstance(operation, Update) and has_only_removals_left(item, operation.change):
        kept = tuple(each for each in write.guard.preconditions if isinstance(each, Exclusivity))
        if operation.change.state_type == "started" and not item.open:  # it would reopen what a person has closed
            operation = Update(replace(operation.change, state_type=None))
        return replace(write, operation=operation, guard=replace(write.guard, preconditions=kept))
    return write


async def _refresh_mirror(boards: Boards, write: Write, is_retry: bool) -> None:
    board = boards[write.tracker]
    if is_retry and isinstance(write.operation, Post | SubmitReview | ReplyToThread):
        await anyio.sleep(board.traits.settle)  # or the search for its key could miss a very recent attempt
    if write.guard and (NotBlocked() in write.guard.preconditions or write.guard.replies_to):
        # An outage may have hidden a blocker or a takeover.
        await boards.get_coordination_board(write.tracker).wait_for_poll_or_limit()
    keys = {write.guard.key} if write.guard else set()
    if isinstance(write.operation, Create) or (is_retry and isinstance(write.operation, OpenPull)):
        await board.wait_for_poll_or_limit()
    elif is_retry or write.expected or isinstance(write.operation, Update | Call | MergePull | UpdateBranch):
        keys.add(board.mirror.key(write.ordering_key))
    for key in sorted(keys):
        source, item_id = boards.locate_item(key)
        await source.read(item_id)


async def _find_earlier_result(board: Board, write: Write) -> WriteResult | None:
    mirror, item_id = board.mirror, write.ordering_key
    match write.operation:
        case Post() | ReplyToThread() if mirror.find_posted_note(item_id, write.key):
            return SENT
        case Update(is_first_offer=True) if entry := mirror.entry(item_id):
            return SENT if plans.was_offered(entry, mirror.notes(item_id), board.labels) else None
        # A batch has the key of its first post, whose atomic update may have included this change.
        case Update(change=change) if write.batch and mirror.find_posted_note(item_id, write.batch):
            return SENT if isinstance(board.client, Atomic) and is_applied(mirror.item(item_id), change) else None
        case SubmitReview() | ReplyToThread() if await is_review_posted(board, write):
            return SENT
        case Create() if created := await mirror.list_created_items(write.key):
            return WriteResult("sent", item_id=created[0].item.id)
        case OpenPull(branch=branch, repository_id=repository_id) if pull := await get_forge_client(
            board, write.prefix, Forge, repository_id
        ).find_pull(branch):
            return WriteResult("sent", pull=pull)
        case OpenPull() if write.key in board.writes.attempted_keys:
            if created := await mirror.list_created_items(write.key):  # a person has closed or merged it since
                return WriteResult(
                    "sent", pull=await get_forge_client(board, write.prefix, Forge).pull(created[0].item.id)
                )
    return None


async def _perform_write(board: Board, write: Write) -> WriteResult:
    writer, mirror, item_id = board.get_writer(write.prefix), board.mirror, write.ordering_key
    match write.operation:
        case Post(body=body, atomic_update=update):
            if update and await _post_atomically(board, write, body, update):
                return WriteResult("sent", is_atomic=True)
            _store_comment(board, await writer.comment(item_id, body, write.key))
        case EditComment(comment=key, body=body):
            if (note := mirror.find_posted_note(item_id, key)) is None:
                return WriteResult("dropped", "the comment is gone")
            _store_comment(board, await writer.edit_comment(item_id, note.id, body))
        case DeleteComment(comment=key):
            while note := mirror.find_posted_note(item_id, key):
                await writer.delete_comment(item_id, note.id)
                board.mirror_writer.notes.mark_deleted(item_id, note.id)
        case Update(change=change):
            if mirror.item(item_id) is None:
                await board.fetch([item_id])
            if (item := mirror.item(item_id)) is None:
                return WriteResult("dropped", "the item no longer exists")
            await _send_update(board, write, item, change)
        case Create(draft=draft):
            await _create_repo_labels(board, write.prefix, draft)
            with board.mirror_writer.track_read() as read:
                item = await board.get_writer(write.prefix, draft.repository_id).create(draft, write.key)
                board.mirror_writer.store_item(item, read)
            return WriteResult("sent", item_id=item.id)
        case Link(relation=relation, other=other):
            if not isinstance(client := board.get_client(write.prefix), Links):
                raise Rejected(f"The tracker {board.name} cannot link items.")
            await client.link(item_id, relation, other)
        case RemoveBlocker(blocker_id=blocker_id):
            if not isinstance(client := board.get_client(write.prefix), BlockerRemoval):
                raise Rejected(f"The tracker {board.name} cannot remove blockers.")
            await client.remove_blocker(item_id, blocker_id)
            await board.fetch([item_id])
        case AddChild(child=child_id):
            if not isinstance(client := board.get_client(write.prefix), SubItems):
                raise Rejected(f"The tracker {board.name} has no sub-items.")
            await client.add_child(item_id, child_id)
        case Call(request=request):
            if not isinstance(client := board.get_client(write.prefix), Calls):
                raise Rejected(f"The tracker {board.name} takes no requests from tools.")
            return WriteResult("sent", answer=await _send_call(board, client, item_id, request))
        case ReplyToThread(body=body, has_fallback=True) as reply:
            try:
                return await perform_pull_write(board, write, reply)
            except Rejected:
                _store_comment(board, await writer.comment(item_id, body, write.key))
        case operation:
            return await perform_pull_write(board, write, operation)
    return SENT


async def _send_update(board: Board, write: Write, item: Item, change: Change) -> None:
    mirror_writer = board.mirror_writer
    title, body = (None, None) if write.operator else (change.title, change.body)
    mirror_writer.record_own_edit(item, title, body)  # the feed may report the edit before the response arrives
    with mirror_writer.track_read() as read:
        result = await board.get_writer(write.prefix).update(item, change)
        # The tracker may have normalized the text.
        mirror_writer.record_own_edit(item, title and result.title, body and result.body)
        await board.check_lost_labels([apply_change(result, Change(add_labels=change.remove_labels))], read)
        mirror_writer.store_update(result, change, read)


async def _send_call(board: Board, client: Calls, item_id: str, request: str) -> str:
    """`request` is opaque, so a claimed item is fetched before and after it to identify the fleet's own edit."""
    if not ((item := board.mirror.item(item_id)) and item.has(board.labels.claimed)):
        return await client.call(request)
    await board.fetch([item_id])
    before, answer = board.mirror.item(item_id), await client.call(request)
    with suppress(TrackerError):  # the call succeeded, and must not be repeated
        await board.fetch([item_id])
    if before and (after := board.mirror.item(item_id)):
        board.mirror_writer.record_own_edit(before, after.title, after.body)
    return answer


async def _post_atomically(board: Board, write: Write, body: str, update: AtomicUpdate) -> bool:
    client, mirror, item_id = board.get_client(write.prefix), board.mirror, write.ordering_key
    edits = {note.id: edit.body for edit in update.edits if (note := mirror.find_posted_note(item_id, edit.comment))}
    if not isinstance(client, Atomic):
        return False
    with board.mirror_writer.track_read() as read:
        try:
            thread = await client.comment_with(item_id, body, update.change, edits, update.expected)
        except Rejected:  # sent separately, only the invalid part fails
            return False
        if thread is None:
            return False
        written = [comment for comment in thread.comments if comment.id in edits or comment is thread.comments[-1]]
        board.mirror_writer.store_notes(item_id, [board.inbox.build_note(each, is_trusted=True) for each in written])
        board.mirror_writer.store_update(thread.item, update.change, read)
    return True


def _store_comment(board: Board, comment: Comment) -> None:
    board.mirror_writer.store_notes(comment.item_id, [board.inbox.build_note(comment, is_trusted=True)])


async def _create_repo_labels(board: Board, prefix: str, draft: Draft) -> None:
    """Create the `repo:` labels of `draft`. They are not created at start-up, as there may be a thousand."""
    labels, client = list(filter(parse_repo_label, draft.labels)), board.get_client(prefix, draft.repository_id)
    if labels and board.settings.create_labels and isinstance(client, LabelSetup):
        try:
            await client.prepare_labels(labels, create=True)
        except SettingsError as error:
            raise Rejected(str(error)) from None
