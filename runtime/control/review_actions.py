"""The actions on a change in review. Each names the commit that the person saw, and is refused for any other."""

from contextlib import suppress

import anyio

from runtime.control import item_needs, requests, review_detail, versions
from runtime.control.actions import TargetItem
from runtime.control.fleet import Fleet
from runtime.control.operator_writes import WriteNotSent, check_text, post_comment, require_text
from runtime.control.views import ActionResult
from runtime.domain.errors import BoardmateError, RemoteUnavailable, TrackerError, Unavailable, WorkspaceError
from runtime.domain.model.jobs import Job
from runtime.domain.model.messages import PullPollRequested
from runtime.domain.model.repositories import get_repository_id
from runtime.domain.model.review_state import Acceptance
from runtime.domain.model.writes import Post
from runtime.domain.ports.forge import Forge
from runtime.domain.rules.approvals import is_review_approval
from runtime.domain.text import acceptance_wording, signature
from runtime.tracker.board import Board
from runtime.tracker.forge.clients import get_forge_client

READ_TIMEOUT = 10
"""Seconds for reading the current commit from the forge or the remote, or the item from its tracker."""


async def accept_change(fleet: Fleet, request: requests.Accept) -> ActionResult:
    """Store the acceptance. The item's worker then merges the pull request, or with none completes the item."""
    target, job, head = await _find_reviewed_commit(fleet, request)
    if item_needs.build_review_summary(job).is_accepted and head == job.review_head:
        raise BoardmateError(f"Commit {head[:12]} of {target.name} is accepted already.")
    if reason := review_detail.find_accept_error(fleet, job):
        raise BoardmateError(f"{target.name} cannot be accepted, as {reason}.")
    if _has_queued_comment(fleet, job) or _has_unread_comment(fleet, job):
        raise BoardmateError(f"{target.name} cannot be accepted, as {job.prefix} has yet to read a comment on it.")
    location = review_detail.locate_job_branch(fleet, target.item, job)
    text = acceptance_wording.format_acceptance(job, head, location.branch if location else "")
    target.receipts.append(post_comment(*_list_threads(fleet, job)[-1], text, notice=True))
    fleet.jobs.set_acceptance(job.key, Acceptance(head, job.current_review.base, fleet.generate_key()))
    fleet.bus.publish(PullPollRequested(job.key))
    effect = review_detail.describe_acceptance(fleet, target.item, job, head).replace("`", "")
    message = f"Accepted {target.name}. {effect}"
    try:
        return await target.confirm_writes(message)
    except WriteNotSent as error:  # the acceptance does not depend on its comment
        fleet.log_decision("operator", message, job.key)
        return ActionResult(message=f"{message} The comment that says so is missing. {error}", key=job.key)


async def request_changes(fleet: Fleet, request: requests.RequestChanges) -> ActionResult:
    """Post the request as a comment for the job's agent, which is routed as any other."""
    text = require_text(request.text, "request")
    target, job, head = await _find_reviewed_commit(fleet, request)
    if _has_queued_comment(fleet, job):
        raise BoardmateError(f"An earlier comment on {target.name} is waiting for the tracker, so this was not sent.")
    board, item_id = _list_threads(fleet, job)[-1]
    text = acceptance_wording.format_change_request(fleet.settings.agents[job.prefix].handle, head, text)
    target.receipts.append(post_comment(board, item_id, check_text(board, text)))
    fleet.jobs.set_acceptance(job.key, None)
    fleet.bus.publish(PullPollRequested(job.key))  # the worker withdraws a scheduled merge
    return await target.confirm_writes(f"Requested changes to {target.name}; {job.prefix} resumes with your text.")


async def _find_reviewed_commit(
    fleet: Fleet, request: requests.Accept | requests.RequestChanges
) -> tuple[TargetItem, Job, str]:
    """Return the item, its job and its full commit id. Raise `BoardmateError` unless that is `request.head`."""
    target, before = _find_reviewed_item(fleet, request)
    head = await _fetch_head(target, before)
    # Before a merge, the outbox reads the commit and the holds again. Nothing would check a completion.
    is_completion = isinstance(request, requests.Accept) and not before.delivery.pull_id
    if is_completion:
        await _refresh_item(target)
    target, job = _find_reviewed_item(fleet, request)
    if (job.id, job.attempt.run_serial) != (before.id, before.attempt.run_serial):
        raise BoardmateError(f"{target.name} has changed since you saw it, so nothing was done.")
    if head is None and is_completion:
        raise Unavailable(f"The branch of {target.name} cannot be read from the remote, so nothing was done.")
    if head and head != job.review_head:
        fleet.bus.publish(PullPollRequested(job.key))
    review_detail.check_head(target.name, request.head, head := head or job.review_head)
    return target, job, head


def _find_reviewed_item(fleet: Fleet, request: requests.ItemAction) -> tuple[TargetItem, Job]:
    target = TargetItem.find(fleet, request.item)
    versions.check_versions(fleet, target.entry, request)
    target.require_open()
    if target.is_held:
        raise BoardmateError(f"{target.name} is on hold; release it first.")
    if target.job is None or target.job.phase != "review":
        raise BoardmateError(f"{target.name} is not in review.")
    return target, target.job


async def _refresh_item(target: TargetItem) -> None:
    """Read the item, whose hold may be newer than the last poll. Raise `Unavailable` if the tracker does not answer."""
    with anyio.move_on_after(READ_TIMEOUT), suppress(TrackerError):
        await target.board.fetch([target.item.id])
        return
    raise Unavailable(f"{target.name} cannot be read from the tracker, so nothing was done.")


async def _fetch_head(target: TargetItem, job: Job) -> str | None:
    """Return the commit that the forge or the remote has now, or None if it does not answer."""
    fleet, pull_id = target.fleet, job.delivery.pull_id
    forge, source = fleet.boards.get_forge(job.prefix), review_detail.get_branch_source(fleet, job)
    with anyio.move_on_after(READ_TIMEOUT), suppress(TrackerError, RemoteUnavailable, WorkspaceError):
        if forge and pull_id:
            pull = await get_forge_client(forge, job.prefix, Forge, get_repository_id(pull_id)).pull(pull_id)
            if pull.state != "open":
                fleet.bus.publish(PullPollRequested(job.key))
                raise BoardmateError(f"The pull request of {target.name} is {pull.state}.")
            return pull.head
        if source and (branch := review_detail.locate_job_branch(fleet, target.item, job)):
            return (await source.read_branch(branch, None, max_age=0)).head or job.review_head
        return job.review_head
    return None


def _list_threads(fleet: Fleet, job: Job) -> list[tuple[Board, str]]:
    """Return the board and id of the item, and then of its pull request. The review takes place on the last."""
    return [fleet.boards.locate_item(key) for key in (job.key, fleet.boards.get_pull_key(job)) if key]


def _has_queued_comment(fleet: Fleet, job: Job) -> bool:
    """Return True if the outbox has a comment of the operator's that may resume the agent."""
    writes = (write for board, item_id in _list_threads(fleet, job) for write in board.writes.list_writes(item_id))
    bodies = (write.operation.body for write in writes if write.operator and isinstance(write.operation, Post))
    return any(not (record and record.notice) for record in (signature.parse_post(body).record for body in bodies))


def _has_unread_comment(fleet: Fleet, job: Job) -> bool:
    """A stopped fleet routes no comment, so those in the inbox count too, unless they only approve."""
    for board, item_id in _list_threads(fleet, job):
        notes = (
            board.mirror.get_note(item_id, each.note) for each in board.inbox if each.key == board.mirror.key(item_id)
        )
        if any(note and note.source == "person" and note.text and not is_review_approval(note.text) for note in notes):
            return True
    return bool(fleet.boards.list_pending_comments(job.key, job.prefix))
