"""Claims an item: post a claim, wait for the tracker's settle time, and read the thread again to find the winner."""

from contextlib import suppress
from functools import partial

import anyio
import structlog
from msgspec.structs import replace

from actors.worker import claim_comment, offered_pull
from actors.worker.conventions import fetch_handed_pull
from actors.worker.handle import JobHandle
from runtime.api import (
    Acknowledge,
    BoardmateError,
    Change,
    Entry,
    Guard,
    Rejected,
    Urgency,
    WriteResult,
    retry_while_unavailable,
)
from runtime.domain.model.preconditions import WORKABLE, BeforeDeadline, Claimable, ItemOpen, LeaseValid
from runtime.domain.model.writes import DeleteComment
from runtime.domain.rules import claims
from runtime.domain.rules.identity import get_claim_ownership
from runtime.domain.rules.lifecycle import EventKind, LifecycleEvent
from runtime.tracker.forge.ci_reads import wait_for_ci_read
from runtime.tracker.plan_gate import get_parent_id

ACKNOWLEDGE_TIMEOUT = 5
log = structlog.get_logger()


async def claim_item(handle: JobHandle) -> LifecycleEvent:
    """Safe to repeat after a crash at any point."""
    board = handle.board
    try:
        if not handle.claim.comment_key and (refusal := await _queue_claim(handle)):
            return LifecycleEvent(EventKind.CLAIM_LOST, refusal)
        receipt = board.writes.get_receipt(handle.claim.comment_key)
        result = await receipt.wait() if receipt else WriteResult("sent")
        # Labels applied atomically with the claim prove that the item did not change between the read and the post.
        if not result.is_atomic and (
            loss := result.reason or await _find_election_loss(handle) or await _add_claimed_label(handle)
        ):
            return LifecycleEvent(EventKind.CLAIM_LOST, loss)
    except Rejected as error:
        return LifecycleEvent(EventKind.CLAIM_LOST, str(error))
    if not handle.claim.is_won:
        await _acknowledge_claim(handle)
    if not handle.attempt.run_serial:
        await fetch_handed_pull(handle)
    for old in _list_claims(handle):
        has_lapsed = old.is_held_by(board.instance, handle.prefix) and old.claim.state == "active"
        if has_lapsed and old.key != handle.claim.comment_key and old.note.source == "agent":
            board.queue(handle.prefix, handle.item_id, DeleteComment(old.key), urgency=Urgency.HOUSEKEEPING)
    return LifecycleEvent(EventKind.CLAIM_WON, f"the claim stands, at epoch {handle.claim.epoch}")


async def _queue_claim(handle: JobHandle) -> str | None:
    """Queue the claim comment, or return why the item must not be claimed."""
    board, item_id, is_new = handle.board, handle.item_id, not handle.claim.is_won
    if is_new and (blocker_reason := await _find_ci_failure(handle)):
        return blocker_reason
    entry = board.mirror.entry(item_id)
    is_known = entry and entry.whole and not board.mirror_writer.label_history.is_offer_unchecked(entry)
    if not (entry and is_known and entry.item.has(board.labels.ready) and board.get_top_claim(item_id) is None):
        entry = await _read_item(handle)
    if is_new and (parent_id := get_parent_id(entry)):  # the mirror may lack its hold, or the parent itself
        with suppress(Rejected):
            await retry_while_unavailable(partial(board.read, parent_id))
        entry = board.mirror.entry(item_id)
    if refusal := _find_claim_refusal(handle, entry, top := board.get_top_claim(item_id)):
        return refusal
    if refusal := await offered_pull.refuse_offer(handle):
        return refusal
    if is_new and top:  # the next takeover reads only this claim
        recovered = handle.read_recovered_job()
        handle.update_attempt(failed_count=recovered.failed_count, check_failures=recovered.check_failures)
    epoch, now = top.claim.epoch + 1 if top else 1, handle.services.now()
    handle.update_claim(epoch=epoch, comment_key=handle.services.generate_key(), active_since=now)
    # Under a rate limit, new work has the lowest urgency, and a claim is not posted once half of its lease has passed.
    preconditions = (BeforeDeadline(now + handle.agent.limits.lease / 2), *WORKABLE) if is_new else (ItemOpen(),)
    guard = Guard(handle.key, handle.prefix, (Claimable(epoch), *preconditions))
    urgency = Urgency.HOUSEKEEPING if is_new else Urgency.LEASE
    # An atomic update can check neither the state of a blocker nor the content of an earlier claim.
    is_atomic = is_new and not handle.item.blocked_by and not _list_claims(handle)
    atomic = board.build_atomic_update(handle.prefix, item_id, _build_label_change(handle)) if is_atomic else None
    board.say(handle.prefix, item_id, *claim_comment.prepare_comment(handle), atomic, guard=guard, urgency=urgency)
    return None


async def _find_ci_failure(handle: JobHandle) -> str | None:
    """Return the CI-Blocker's reason, if the first read of the item's repository raises one."""
    services = handle.services
    if services.mode.terminal or not await wait_for_ci_read(services.boards, services.bus, handle.prefix, handle.key):
        return None
    return services.boards.get_blocker_reason(handle.prefix, handle.item, handle.board)


async def _find_election_loss(handle: JobHandle) -> str | None:
    board = handle.board
    await anyio.sleep(board.traits.settle)
    entry = await _read_item(handle)
    if _has_unlisted_rival(handle):  # its claim counts only once it has applied the label, so wait for that
        await anyio.sleep(2 * board.traits.settle + 2)
        entry = await _read_item(handle)
    top = board.get_top_claim(handle.item_id)
    if entry is None or top is None:
        return "the claim comment is gone"
    if top.key != handle.claim.comment_key:
        unlisted = f", from the unlisted account {top.note.author}" if top.note.source == "outsider" else ""
        return f"the claim of {top.claim.prefix} comes first{unlisted}"
    earlier = [posted.note for posted in _list_claims(handle) if posted.claim.epoch < handle.claim.epoch]
    return _find_claim_refusal(handle, entry, board.shared_lease.find_top_claim(entry, earlier))


async def _add_claimed_label(handle: JobHandle) -> str | None:
    """Return why the write was not sent. It is urgent, because the lease is not renewed until the claim is won."""
    board, item, key = handle.board, handle.item, f"{handle.claim.comment_key}-label"
    if item.has(board.labels.claimed) and not item.has(board.labels.ready):
        return None
    guard = handle.build_guard(ItemOpen()) if handle.claim.is_won else handle.build_guard(*WORKABLE, LeaseValid())
    receipt = board.update(handle.prefix, item.id, _build_label_change(handle), key, guard=guard, urgency=Urgency.LEASE)
    return (await receipt.wait()).reason or None


def _build_label_change(handle: JobHandle) -> Change:
    labels = handle.board.labels
    return Change(add_labels=(labels.claimed,), state_type="started", remove_labels=(labels.ready,))


async def _read_item(handle: JobHandle) -> Entry | None:
    return await retry_while_unavailable(partial(handle.board.read, handle.item_id))


def _list_claims(handle: JobHandle) -> list[claims.PostedClaim]:
    return claims.list_claims(handle.board.mirror.notes(handle.item_id))


def _find_claim_refusal(handle: JobHandle, entry: Entry | None, previous: claims.PostedClaim | None) -> str | None:
    """Return why the item must not be claimed. `previous` is the top claim before this one."""
    board, claim = handle.board, handle.claim
    if entry is None:
        return "the item no longer exists"
    if not claim.is_won:
        snapshot = replace(board.build_snapshot(entry), top_claim=previous)
        decision = handle.services.boards.decide_claim(entry, handle.agent, snapshot)
        return None if decision.is_allowed else decision.reason
    # A job that only replaces its lapsed claim keeps the item despite holds and changes of label.
    if not entry.item.open or not entry.item.has(board.labels.claimed):
        return "the item was closed or taken back"
    if get_claim_ownership(entry.item, board.get_identity(handle.prefix)) == "other":
        return "the item was given to a teammate"
    if not claim.comment_key and claims.is_outranked(previous, board.instance, handle.prefix, claim.epoch):
        return "another claim has outranked this one"
    return None


def _has_unlisted_rival(handle: JobHandle) -> bool:
    top = handle.board.get_top_claim(handle.item_id)
    if top is None or top.key != handle.claim.comment_key:
        return False
    rivals = (posted for posted in _list_claims(handle) if posted.note.source == "outsider")
    return any(rival.claim.epoch >= top.claim.epoch and rival.note.position < top.note.position for rival in rivals)


async def _acknowledge_claim(handle: JobHandle) -> None:
    if isinstance(client := handle.board.get_client(handle.prefix), Acknowledge):
        try:
            with anyio.move_on_after(ACKNOWLEDGE_TIMEOUT), suppress(Rejected):
                await client.acknowledge(handle.item)
        except Exception as error:
            message = str(error) if isinstance(error, BoardmateError) else repr(error)
            log.warning(f"The claim could not be acknowledged: {message}", agent=handle.prefix)
