"""Merges an approved pull request, reports a refusal once, and cancels a scheduled merge whose conditions end."""

from msgspec.structs import replace

from actors.worker.handle import JobHandle
from actors.worker.pull_handle import PullHandle, update_review_state
from runtime.api import mask_secrets, truncate_to_line
from runtime.domain.model.writes import MergePull
from runtime.domain.rules import merging
from runtime.domain.text import merge_wording
from runtime.tracker.forge.merge_conditions import list_item_obstacles
from runtime.tracker.forge.merge_writes import SCHEDULED, queue_merge_cancellation

MAX_MERGE_ATTEMPTS = 3
"""How often a merge is tried, if each refusal coincided with a new commit on the base branch."""


def cancel_merge(handle: JobHandle, reason: str) -> None:
    """Withdraw the merge that this job requested, or that an earlier claim may have, in case it is scheduled."""
    boards, state, pull_id = handle.services.boards, handle.delivery.review, handle.delivery.pull_id
    forge, repo = boards.get_forge(handle.prefix), boards.get_repo(handle.prefix, handle.key)
    is_unknown = handle.claim.is_inherited and not state.pull_id and repo and repo.merge == "approved"
    if forge and pull_id and (state.merge_head or is_unknown):
        guard = handle.build_guard() if handle.board.mirror.item(handle.item_id) else None
        if queue_merge_cancellation(forge, handle.prefix, pull_id, guard):
            update_review_state(handle, merge_head="", is_merge_scheduled=False, ready_at=None)


def discard_refusal(handle: JobHandle) -> None:
    """Call it when the head or the approvals change or the pull request ends, so no obsolete refusal is listed."""
    boards, key = handle.services.boards, handle.delivery.review.merge_key
    if key and (forge := boards.get_forge(handle.prefix)):
        boards.failed_writes.remove_failure(forge.name, key)


async def reconcile_merge(review: PullHandle) -> None:
    """Request the merge if nothing stands in its way, and withdraw the request otherwise."""
    handle, pull, snapshot = review.handle, review.pull, review.snapshot
    obstacles = _list_obstacles(review) if merging.is_merge_enabled(review.repo, handle.job, pull.head) else None
    if pull.is_merge_scheduled:  # a queue tests the commit on top of the base, so it needs no update
        snapshot = snapshot._replace(pull=replace(pull, is_behind=False))
    if obstacles is None or obstacles or merging.list_merge_obstacles(snapshot):
        if pull.is_merge_scheduled or review.state.is_merge_scheduled:
            cancel_merge(handle, "a condition of the merge has ended")
        review.waiting_for += obstacles or ()
        _set_ready(review, obstacles == [] and merging.is_nearly_mergeable(snapshot))
        review.update_state(merge_head="")
    elif pull.is_merge_scheduled:
        review.update_state(merge_head=pull.head, is_merge_scheduled=True)
        review.waiting_for.append("the forge's scheduled merge")
        review.is_change_expected = True
    else:
        await _request_merge(review)


def _list_obstacles(review: PullHandle) -> list[str]:
    """Return what the merge waits for outside the pull request."""
    obstacles = list_item_obstacles(review.handle.services.boards, review.handle.job)
    if review.handle.has_unread_edit(addressed=True):
        obstacles.append("the agent's answer to an edit")
    if reason := review.find_write_obstacle():
        obstacles.append(f"permission to merge, as {reason}")
    return obstacles


async def _request_merge(review: PullHandle) -> None:
    pull, state, job = review.pull, review.state, review.handle.job
    acceptance = job.delivery.acceptance if merging.is_accepted(job, pull.head) else None
    approval_ids = sorted(note.id for note in review.snapshot.verdicts.approvals)
    key = review.compute_key("merge", pull.head, *approval_ids, *([acceptance.key] if acceptance else ()))
    if key != state.merge_key:  # the fate of an earlier request says nothing about another head or approval
        discard_refusal(review.handle)
        review.update_state(
            merge_key=key, merge_base=pull.base_commit, refusal="", refusal_count=0, is_merge_scheduled=False
        )
    if reason := _find_refusal(review, key):
        review.report_refusal(merge_wording.format_merge_refusal(reason, is_accepted=bool(acceptance)), key)
        masked = mask_secrets(reason, review.handle.services.settings.secrets)
        review.update_state(refusal=truncate_to_line(masked, merge_wording.MAX_REASON_LENGTH))
    if reason or review.has_notice(f"{key}-refused"):
        review.update_state(merge_head="", is_merge_scheduled=False, ready_at=None)
        review.waiting_for.append("a person, as the forge refused to merge it")
        return
    _set_ready(review, True)
    review.update_state(merge_head=pull.head, merge_base=pull.base_commit)
    result = await review.send_write(MergePull(pull.head), key)
    review.update_state(
        is_merge_scheduled=result == SCHEDULED, refusal_count=review.state.refusal_count + (result.status == "failed")
    )
    review.waiting_for.append("the forge's merge")


def _find_refusal(review: PullHandle, key: str) -> str | None:
    """Return why the forge did not carry out the merge `key`, unless it lost a race with another merge."""
    state = review.state
    if state.is_merge_scheduled:
        return merge_wording.UNSCHEDULED
    failure = review.forge.writes.get_failure(key)
    is_race = review.pull.base_commit != state.merge_base and state.refusal_count < MAX_MERGE_ATTEMPTS
    return failure.reason if failure and not is_race else None


def _set_ready(review: PullHandle, is_ready: bool) -> None:
    review.update_state(ready_at=(review.state.ready_at or review.handle.services.now()) if is_ready else None)
