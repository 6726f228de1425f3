"""The queries about a change in review: what accepting it would do, and its diff."""

import anyio

from runtime.agent.job_context import locate_branch
from runtime.control import item_needs, items
from runtime.control.fleet import Fleet
from runtime.control.requests import GetDiff
from runtime.control.review_views import Diff, ReviewDetail
from runtime.control.workspaces import get_workspace_root
from runtime.domain.errors import BoardmateError, Unavailable
from runtime.domain.model.items import Item
from runtime.domain.model.jobs import Job
from runtime.domain.ports.forge import Merging
from runtime.domain.ports.workspace import BranchSource, PatchRequest, RemoteBranch
from runtime.domain.rules import acceptance
from runtime.domain.text import acceptance_wording
from runtime.domain.text.patch_parsing import LIMITS, PROTECTED_LIMITS
from runtime.execution.workspace import Workspaces
from runtime.tracker.forge.merge_conditions import list_item_obstacles

DIFF_TIMEOUT = 40
"""Seconds, including a fetch of commits that the fleet lacks."""


def locate_job_branch(fleet: Fleet, item: Item, job: Job) -> RemoteBranch | None:
    return locate_branch(fleet, fleet.settings.agents[job.prefix], item, job)


def get_branch_source(fleet: Fleet, job: Job) -> BranchSource | None:
    """A stopped fleet has no executors, and reads the cache in its state directory."""
    binding = fleet.executors.get(fleet.settings.agents[job.prefix].executor)
    source = binding.workspaces if binding else Workspaces(get_workspace_root(fleet.settings))
    return source if isinstance(source, BranchSource) else None


def build_review_detail(fleet: Fleet, item: Item, job: Job | None) -> ReviewDetail | None:
    if job is None or job.phase != "review":
        return None
    location = locate_job_branch(fleet, item, job)
    return ReviewDetail(
        summary=item_needs.build_review_summary(job),
        branch=(location.pull.branch if location.pull else location.branch) if location else "",
        checks=job.current_review.checks,
        accept_effect=describe_acceptance(fleet, item, job, job.review_head),
        accept_error=find_accept_error(fleet, job),
    )


def describe_acceptance(fleet: Fleet, item: Item, job: Job, head: str) -> str:
    """Return what follows from accepting the commit `head`."""
    stop_reason = fleet.get_halt_reason() or fleet.boards.get_blocker_reason(
        job.prefix, item, fleet.boards[job.tracker]
    )
    if fleet.root is None:
        stop_reason = "the fleet is not running"
    if job.delivery.pull_id:
        return acceptance_wording.describe_merge(job, head, list_item_obstacles(fleet.boards, job), stop_reason)
    location = locate_job_branch(fleet, item, job)
    return acceptance_wording.describe_completion(job, location.branch if location else "", stop_reason)


def find_accept_error(fleet: Fleet, job: Job) -> str | None:
    """Return why the change of `job`, as last read, cannot be accepted."""
    if not job.review_head:
        return "the fleet has not read its commit yet"
    if not job.delivery.pull_id:
        return None
    forge = fleet.boards.get_forge(job.prefix)
    is_connected = bool(fleet.root or fleet.mode.offline)  # a snapshot of a stopped fleet has no client
    if forge is None or (is_connected and not isinstance(forge.get_client(job.prefix), Merging)):
        return "the fleet cannot merge on this forge; merge the pull request there"
    return acceptance.find_merge_refusal(job.current_review)


def check_head(name: str, expected: str, current: str) -> None:
    """Raise `BoardmateError` unless `expected` is the start of `current`, the commit of the item `name`."""
    if len(expected := expected.strip().lower()) < acceptance.MIN_COMMIT_LENGTH:
        raise BoardmateError(f"The commit needs at least {acceptance.MIN_COMMIT_LENGTH} characters of its id.")
    if not current.lower().startswith(expected):
        raise BoardmateError(
            f"{name} is now at commit {current[:12] or '(unknown)'}, not {expected[:12]}; review that commit first."
        )


async def fetch_diff(fleet: Fleet, request: GetDiff) -> Diff:
    """A stopped fleet has no credentials, so it shows only the commits that it has fetched."""
    board, entry = items.find_item(fleet, request.item)
    job, name = items.get_job(fleet, entry), board.format_reference(entry.item)
    if job and item_needs.find_protected_changes(job) and (patch := job.delivery.approval_patch):
        check_head(name, request.head or job.delivery.head, job.delivery.head)
        return Diff(head=job.delivery.head, patch=patch, limits=PROTECTED_LIMITS)
    if job is None or job.phase != "review":
        raise BoardmateError(f"{name} is not in review, and has no protected changes to approve.")
    if not (head := job.review_head):
        raise BoardmateError(f"The fleet has not read the commit of {name} yet.")
    check_head(name, request.head or head, head)
    source, branch, state = get_branch_source(fleet, job), locate_job_branch(fleet, entry.item, job), job.current_review
    if source is None or branch is None:
        raise BoardmateError(f"The executor of {job.prefix} gives no access to the commits of {name}.")
    may_fetch = fleet.root is not None
    patch_request = PatchRequest(
        head=head, base=state.base, base_commit=state.base_commit, secrets=fleet.settings.secrets, may_fetch=may_fetch
    )
    with anyio.move_on_after(DIFF_TIMEOUT):
        return Diff(head=head, patch=await source.read_patch(branch, patch_request), limits=LIMITS)
    raise Unavailable(f"The diff of {name} could not be read within {DIFF_TIMEOUT} s.")
