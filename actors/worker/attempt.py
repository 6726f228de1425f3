"""One attempt at a claimed item, from opening its workspace to verified work."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from actors.worker import claim_comment, conventions, offered_pull, repo_router
from actors.worker.handle import JobHandle
from actors.worker.pushing import ensure_push_access, save_progress
from runtime.agent.branches import get_unique_branch
from runtime.agent.decision_records import DECISIONS_DIRECTORY, record_answer
from runtime.agent.pull_context import fetch_pull_context
from runtime.agent.run_steps import RUN_ERRORS, classify_error, drive_run, prepare_run
from runtime.agent.setup_waits import open_workspace
from runtime.api import Rejected, Run
from runtime.domain.errors import HostLost
from runtime.domain.model.outcomes import Failed, Finished, Postponed
from runtime.domain.ports.workspace import RefreshResult, Workspace, WorkspaceSpec
from runtime.domain.rules.lifecycle import EventKind, LifecycleEvent

MAX_IMMEDIATE_RESUMES = 3


async def run_attempt(handle: JobHandle, run: Run) -> LifecycleEvent | None:
    """Store the result in the job. An agent that has already called `finish` is not run again."""
    try:
        await _bind_executor(handle, run.agent.executor)
        if event := await repo_router.prepare_attempt(handle) or await offered_pull.prepare_attempt(handle):
            return event
        await ensure_push_access(handle)
        await _select_branch(handle)
        if reason := await conventions.select_base_branch(handle):
            return LifecycleEvent(EventKind.HOLD_REQUIRED, reason)
        await conventions.select_commit_author(handle)
        spec = replace(handle.build_workspace_spec(), network=run.network)
        run_name = f"{handle.key}/epoch-{handle.claim.epoch}/attempt-{handle.attempt.failed_count + 1}"
        async with handle.binding.reserve_host(spec, run_name) as rejoin:
            await _run_in_workspace(handle, run, spec, rejoin)
    except HostLost as error:
        return handle_host_loss(handle, str(error))
    except RUN_ERRORS as error:
        outcome = classify_error(run, error)
        if isinstance(outcome, Postponed) and outcome.reason != run.traffic.budget_refusal:
            return LifecycleEvent(EventKind.POSTPONED, outcome.reason)
        if isinstance(outcome, Failed) and handle.job.phase == "working":
            handle.update_attempt(outcome=outcome)
    finally:
        run.traffic.release_reservations()
    if (reason := run.traffic.budget_refusal) and isinstance(handle.attempt.outcome, Finished):
        handle.update_delivery(is_verified=False, verify_needs_budget=True)
        return LifecycleEvent(EventKind.SUSPEND, reason)
    return None


def handle_host_loss(handle: JobHandle, reason: str) -> LifecycleEvent:
    """Resume at once. After `MAX_IMMEDIATE_RESUMES` the work itself may be the cause, so it gets a backoff."""
    if (count := handle.attempt.postponement_count) >= MAX_IMMEDIATE_RESUMES:
        return LifecycleEvent(EventKind.POSTPONED, reason)
    handle.update_attempt(postponement_count=count + 1)
    return LifecycleEvent(EventKind.SUSPEND, reason)


async def _bind_executor(handle: JobHandle, executor: str) -> None:
    """Record the `executor` of this run. It gets no other executor's session, and another pool's work by a push."""
    previous = handle.attempt.executor or handle.agent.executor
    if executor != previous:
        if handle.binding.pool and handle.attempt.run_serial and previous == handle.agent.executor:
            await save_progress(handle)
        handle.log_decision("executor changed", f"{executor} takes over from {previous}")
    handle.update_attempt(executor=executor, session=handle.attempt.session if executor == previous else None)


async def _select_branch(handle: JobHandle) -> None:
    """If the remote has the item's branch before the item's first run, the branch is another item's."""
    if handle.delivery.is_offered_pull:
        return
    if handle.claim.epoch != 1 or handle.attempt.run_serial or handle.claim.is_inherited or handle.delivery.branch:
        return
    if (repo := handle.services.boards.get_repo(handle.prefix, handle.key)) is None:
        return
    spec = handle.build_workspace_spec()
    workspaces, branch = handle.binding.workspaces, get_unique_branch(handle.board, handle.item)
    # The items of an organisation that is not their forge may share a number and a repository.
    is_taken = handle.board.repositories.is_organisation and repo.forge not in ("", handle.board.name)
    if not is_taken and await workspaces.has_branch(spec):
        # A delivery on the thread shows that there was an earlier claim, whose comment has been deleted.
        is_taken = handle.delivery.last_delivered is None or await workspaces.has_branch(replace(spec, branch=branch))
    if is_taken:
        handle.update_delivery(branch=branch)
        claim_comment.update_comment(handle)


async def _run_in_workspace(handle: JobHandle, run: Run, spec: WorkspaceSpec, rejoin: bool) -> None:
    handle.update_delivery(verify_needs_budget=False)
    if (workspace := await handle.binding.workspaces.find_existing(spec)) is None:
        workspace = await open_workspace(handle.services, handle.binding.workspaces, spec)
        # A session and unpushed work were in the old directory.
        is_work_lost = spec.repo and isinstance(handle.attempt.outcome, Finished)
        handle.update_attempt(outcome=None if is_work_lost else handle.attempt.outcome, session=None)
    if handle.attempt.outcome is None:
        refreshed = RefreshResult()
        if not rejoin:
            refreshed = await workspace.refresh(handle.attempt.needs_base_merge)
            await prepare_run(run, workspace)
            handle.update_attempt(run_serial=handle.attempt.run_serial + 1, needs_base_merge=False)
            handle.update_delivery(is_verified=False, has_changes=False)
        with suppress(Rejected):  # publishing reports a pull request that was deleted
            run.pull = await fetch_pull_context(handle.services, handle.prefix, handle.key)
        await drive_run(run, workspace, spec.branch if spec.repo else "", refreshed, rejoin=rejoin)
    if isinstance(handle.attempt.outcome, Finished):
        run.traffic.budget_refusal = None  # a call that the agent made after `finish` does not affect its work
        await _verify_work(handle, workspace)


async def _verify_work(handle: JobHandle, workspace: Workspace) -> None:
    await record_answer(handle)
    if handle.job.plan:  # only the summary is published, and `save_progress` keeps any changes
        handle.update_delivery(is_verified=True)
        return
    is_resolved = not isinstance(finished := handle.attempt.outcome, Finished) or finished.is_resolved
    commit_work = partial(workspace.commit, handle.build_commit_message(), closes_item=is_resolved)
    commit = await commit_work()
    if commit.changed and (files := handle.attempt.decision_files):
        await workspace.add_files({f"{DECISIONS_DIRECTORY}/{name}": text for name, text in files.items()})
        commit = await commit_work()
    if commit.changed:
        handle.update_attempt(decision_files={})
        await workspace.verify()
        if (repo := handle.services.boards.get_repo(handle.prefix, handle.key)) and repo.verify:
            commit = await commit_work()  # `verify` may have formatted or generated files
    handle.update_delivery(
        is_verified=True,
        has_changes=commit.changed,
        reverts_branch=commit.reverts_branch,
        head=commit.head,
        excluded_paths=commit.artifacts[:20],
        protected_changes=commit.approval.changes if commit.approval else (),
        approval_request=commit.approval.description if commit.approval else "",
        approval_patch=commit.approval.patch if commit.approval else None,
    )
