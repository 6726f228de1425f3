"""Publishing verified work: the push, the pull request, the summary and the hand-off."""

from contextlib import suppress
from functools import partial
from typing import Literal

from actors.worker import offered_pull, summary
from actors.worker.attempt import handle_host_loss
from actors.worker.hand_off import await_hand_off, get_unsent_event, queue_hand_off
from actors.worker.handle import JobHandle
from actors.worker.own_pull import OwnPull, fetch_current_pull, open_pull
from actors.worker.pushing import push_branch
from runtime.api import (
    Delivered,
    Forge,
    Guard,
    NotFound,
    Pull,
    Rejected,
    Unavailable,
    WriteResult,
    mask_secrets,
    retry_while_unavailable,
)
from runtime.domain.errors import HostLost, PushForbidden, PushRejected, RemoteUnavailable, WorkspaceError
from runtime.domain.model.outcomes import Failed, Finished
from runtime.domain.model.preconditions import WORKABLE, HasClaimedLabel, LeaseValid, Unedited
from runtime.domain.ports.workspace import CommitResult
from runtime.domain.rules import holds
from runtime.domain.rules.lifecycle import EDITED, EventKind, LifecycleEvent
from runtime.domain.rules.pull_conventions import select_summary_target
from runtime.domain.text import wording
from runtime.domain.text.formatting import compute_problem_signature

PullEnding = Literal["closed", "merged"] | None
MAX_HANDLED_PROBLEMS = 30
"""The maximum number of failed checks and conflicts in a summary's record."""


async def publish_work(handle: JobHandle) -> LifecycleEvent:
    """Every write has a fixed key and a guard, so this is safe to repeat. A hold, a blocker or an edit stops it."""
    delivered = handle.delivery.delivered
    has_passed_review = bool(delivered and (delivered.pull or handle.delivery.acceptance) and not delivered.review)
    revision = "" if has_passed_review else handle.get_shown_revision()
    guard = handle.build_guard(*WORKABLE, LeaseValid(), HasClaimedLabel(), Unedited(revision))
    if delivered is None and (delivered := await summary.find_item_summary(handle)):
        summary.link_item_summary(handle)
        summary.record_summary(handle, delivered)
    if delivered is None:
        event = await _deliver_work(handle, guard, revision)
    else:
        event = await await_hand_off(handle, delivered, queue_hand_off(handle, delivered, guard))
    return EDITED if event.kind is EventKind.POSTPONED and handle.is_edited_since(revision) else event


async def _deliver_work(handle: JobHandle, guard: Guard, revision: str) -> LifecycleEvent:
    pull, ending = await _fetch_pull(handle)
    if pull and (end_reason := await offered_pull.find_ending(handle, pull)):
        return LifecycleEvent(EventKind.POSTPONED, end_reason)  # the worker then releases the closed item
    if revision:  # finds an edit since the last poll; reading the thread may reuse the mirror's description
        with suppress(Rejected):  # the writes that follow report it
            await retry_while_unavailable(partial(handle.board.refresh_item, handle.item_id))
    services, delivery, finished = handle.services, handle.delivery, handle.attempt.outcome
    assert isinstance(finished, Finished)
    if (delivery.has_changes or delivery.reverts_branch) and not ending:
        if holds.needs_approval(delivery):
            handle.update_delivery(requested_approval=delivery.protected_changes)
            return LifecycleEvent(EventKind.HOLD_REQUIRED, delivery.approval_request)
        try:
            if not (result := await _push_work(handle, finished, guard)).sent:
                return get_unsent_event(result)
            pull = result.pull or pull
        except WorkspaceError as error:
            return _handle_push_failure(handle, finished, error)
        except HostLost as error:
            return handle_host_loss(handle, str(error))
        except (RemoteUnavailable, Unavailable, Rejected) as error:
            if isinstance(error, PushForbidden) and delivery.is_offered_pull:
                return LifecycleEvent(EventKind.HOLD_REQUIRED, f"I may not push to the pull request's branch: {error}")
            return LifecycleEvent(EventKind.POSTPONED, str(error))
    if reason := holds.find_exchange_hold(
        finished, services.comments.get_exchange_count(handle.key), handle.agent.limits
    ):
        services.comments.reset_counters(handle.key)  # only a person removes the hold, and the count restarts then
        return LifecycleEvent(EventKind.HOLD_REQUIRED, reason)
    return await _publish_summary(handle, finished, guard, pull, ending)


async def _publish_summary(
    handle: JobHandle, finished: Finished, guard: Guard, pull: Pull | None, ending: PullEnding
) -> LifecycleEvent:
    """Post the summary and update the pull request. The record on the item is last, since it ends the delivery."""
    delivery, forge = handle.delivery, handle.services.boards.get_forge(handle.prefix)
    delivered = Delivered(
        pull=delivery.pull_id,
        review=ending != "merged" and (delivery.has_changes or bool(delivery.pull_id)),
        hand_to=finished.hand_to,
        handled=delivery.handled_problems[-MAX_HANDLED_PROBLEMS:],
        unresolved=not finished.is_resolved,
    )
    has_own_pull = bool(pull and not delivery.is_offered_pull)
    own_pull = OwnPull(handle, forge, pull, finished) if forge and pull and has_own_pull and not ending else None
    target = select_summary_target(finished, has_pull=has_own_pull, is_pull_open=own_pull is not None)
    if own_pull and await own_pull.takes_summary():
        target = "description"
    has_link = delivery.has_changes and not (ending or delivery.is_offered_pull)
    branch = handle.build_workspace_spec().branch if has_link else None
    unused_description = own_pull.get_unused_description() if own_pull else ""
    text = wording.format_summary(finished, delivery, None if target == "pull" else branch, unused_description)
    summary_url = None if target == "description" else handle.item.url
    if target == "pull" and forge:
        result, summary_url = await summary.post_pull_summary(handle, forge, finished, text, delivered, guard)
        if result.status == "dropped":
            return get_unsent_event(result)
        target = "pull" if result.sent else "item"  # its conversation may be locked
    if own_pull:
        if isinstance(updated := await own_pull.update_pull(delivered, summary_url, guard), WriteResult):
            return get_unsent_event(updated)
        delivered = updated
    if target == "claim":
        if reason := handle.services.boards.check_guard(guard):
            return LifecycleEvent(EventKind.POSTPONED, reason)
        target = "claim" if await summary.post_claim_summary(handle, delivered, text, finished.answers) else "item"
    hand_off = None
    if target == "item" or (target == "description" and finished.answers):
        text = text if target == "item" else wording.format_answer_link(delivery.pull_url)
        receipt = summary.queue_item_summary(handle, finished, text, delivered, guard, has_hand_off=ending != "closed")
        hand_off = None if ending == "closed" else queue_hand_off(handle, delivered, guard)
        if not (result := await receipt.wait()).sent:
            return get_unsent_event(result)
        summary.link_item_summary(handle)
    elif target != "claim":
        summary.record_in_claim(handle, delivered)
    summary.record_summary(handle, delivered)
    if ending == "closed":
        reason = f"its pull request {delivery.pull_url} was closed without being merged"
        return LifecycleEvent(EventKind.ABANDONED, reason)
    return await await_hand_off(handle, delivered, hand_off or queue_hand_off(handle, delivered, guard))


def _handle_push_failure(handle: JobHandle, finished: Finished, error: WorkspaceError) -> LifecycleEvent:
    """Count `error` as a failed attempt, unless the state directory or a paused remote is at fault."""
    services, message = handle.services, mask_secrets(str(error), handle.services.settings.secrets)
    if storage_error := services.storage.get_storage_error():
        return LifecycleEvent(EventKind.POSTPONED, storage_error)
    if isinstance(error, PushRejected):
        pause = services.breaker.get_remote_pause(services.boards.get_repo(handle.prefix, handle.key))
        if pause and pause.signature == compute_problem_signature("workspace", message):
            return LifecycleEvent(EventKind.POSTPONED, message)
        handle.update_attempt(rejected_run=(handle.attempt.run_serial, finished))
    handle.update_attempt(outcome=Failed("workspace", message))
    return LifecycleEvent(EventKind.FAILED, message)


async def _fetch_pull(handle: JobHandle) -> tuple[Pull | None, PullEnding]:
    """A person may have ended the pull request during the run. Work that the merge lacks needs a new one."""
    delivery, forge = handle.delivery, handle.services.boards.get_forge(handle.prefix)
    if not (delivery.pull_id and forge and isinstance(forge.get_client(handle.prefix), Forge)):
        return None, None
    try:
        pull = await retry_while_unavailable(partial(fetch_current_pull, handle, forge))
    except Rejected as error:
        return None, "closed" if isinstance(error, NotFound) else None
    if pull.state == "merged" and (not delivery.has_changes or delivery.head in (pull.head, delivery.pull_head)):
        return pull, "merged"
    return pull, "closed" if pull.state == "closed" else None


async def _push_work(handle: JobHandle, finished: Finished, guard: Guard) -> WriteResult:
    """Push the verified commit, and open a pull request for it if the repository has a forge."""
    boards, spec = handle.services.boards, handle.build_workspace_spec()
    async with handle.binding.reserve_host(spec):
        await retry_while_unavailable(partial(handle.board.read, handle.item_id))  # a push cannot be undone
        if (workspace := await handle.binding.workspaces.find_existing(spec)) is None:
            handle.update_delivery(is_verified=False)  # the next attempt finds the workspace, or repeats the work
            raise HostLost("the workspace was lost before its work was pushed")
        commit = CommitResult(handle.delivery.head, handle.delivery.has_changes)
        if not await push_branch(handle, workspace, commit, lambda: not boards.check_guard(guard)):
            return WriteResult("dropped", boards.check_guard(guard) or "the push was held back")
    if (forge := boards.get_forge(handle.prefix)) is None or not commit.changed or handle.delivery.is_offered_pull:
        return WriteResult("sent")
    return await open_pull(handle, forge, finished, workspace.base, guard)
