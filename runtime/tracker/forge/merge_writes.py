"""Updates branches, and merges pull requests. A merge cannot be undone, so its conditions are always read again."""

from runtime.domain.model.preconditions import Guard
from runtime.domain.model.writes import (
    CancelMerge,
    MergeOperation,
    MergePull,
    UpdateBranch,
    Urgency,
    Write,
    WriteResult,
)
from runtime.domain.ports.forge import Forge, Merging
from runtime.domain.rules.merging import is_merge_enabled, list_merge_obstacles
from runtime.tracker.board import Board
from runtime.tracker.boards import Boards
from runtime.tracker.forge.clients import get_forge_client
from runtime.tracker.forge.merge_conditions import PullReader, list_item_obstacles

SCHEDULED = WriteResult("sent", answer="scheduled")


async def check_merge_write(boards: Boards, write: Write, operation: MergeOperation) -> WriteResult | None:
    """Read the pull request. Return the result of `write` if it is already applied, or must not be sent."""
    forge = boards[write.tracker]
    pull = await get_forge_client(forge, write.prefix, Forge).pull(write.ordering_key)
    if pull.state != "open":
        is_applied = isinstance(operation, CancelMerge) or (isinstance(operation, MergePull) and pull.state == "merged")
        return WriteResult("sent") if is_applied else WriteResult("dropped", f"the pull request is {pull.state}")
    if isinstance(operation, CancelMerge):
        return None
    if pull.head != operation.expected_head:
        return WriteResult("dropped", "the pull request has another head")
    if isinstance(operation, UpdateBranch):
        return None
    job, repo = forge.jobs.get_job(write.item_key), boards.get_repo(write.prefix, write.item_key)
    if job is None or repo is None or job.delivery.pull_id != pull.id:
        return WriteResult("dropped", "the pull request no longer belongs to a claimed item")
    snapshot = await PullReader(boards, forge).read_snapshot(job, repo, pull)
    if obstacles := list_merge_obstacles(snapshot):
        return WriteResult("dropped", f"the pull request waits for {obstacles[0]}")
    if repo.merge != "approved" and not snapshot.verdicts.is_accepted:
        return WriteResult("dropped", "the operator has not accepted this merge")
    return SCHEDULED if pull.is_merge_scheduled else None


def find_job_refusal(boards: Boards, write: Write) -> str | None:
    """Return why the update or merge `write` must not be sent, according to its job and the mirror."""
    job, repo = boards[write.tracker].jobs.get_job(write.item_key), boards.get_repo(write.prefix, write.item_key)
    if job is None or job.phase != "review":
        return "the item is no longer in review"
    if not isinstance(write.operation, MergePull):
        return None
    if repo is None or not is_merge_enabled(repo, job, write.operation.expected_head):
        return '`merge` is not "approved", and the operator does not accept this commit'
    keys = (job.key, boards.get_pull_key(job))
    if any(entry.key in keys for name in {job.tracker, write.tracker} for entry in boards[name].inbox):
        return "a new comment has yet to be routed"
    return next((f"the pull request waits for {each}" for each in list_item_obstacles(boards, job)), None)


async def perform_merge_write(board: Board, write: Write, operation: MergeOperation) -> WriteResult:
    client, pull_id = get_forge_client(board, write.prefix, Merging), write.ordering_key
    match operation:
        case UpdateBranch(expected_head=head):
            await client.update_branch(pull_id, head)
        case MergePull(expected_head=head):
            if await client.merge_pull(pull_id, head) == "scheduled":
                return SCHEDULED
        case CancelMerge():
            await client.cancel_merge(pull_id)
    return WriteResult("sent")


def queue_merge_cancellation(forge: Board, prefix: str, pull_id: str, guard: Guard | None = None) -> bool:
    """Queue the withdrawal of a scheduled merge. Return False if the client of `prefix` cannot merge."""
    if is_supported := isinstance(forge.get_client(prefix), Merging):
        forge.queue(prefix, pull_id, CancelMerge(), guard=guard, urgency=Urgency.LEASE, merge="cancel merge")
    return is_supported
