"""Pushes an item's branch, finished or not, and removes the workspace of a job that has ended."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from actors.worker.handle import JobHandle
from runtime.agent.run_steps import RUN_ERRORS
from runtime.api import mask_secrets
from runtime.domain.errors import PushForbidden, PushRejected, RemoteUnavailable, WorkspaceError
from runtime.domain.model.preconditions import ItemOpen, Precondition
from runtime.domain.ports.workspace import CommitResult, Workspace


async def ensure_push_access(handle: JobHandle) -> None:
    """Pause the repository and raise `PushForbidden` if the result of a run could not be delivered there."""
    services, repo = handle.services, handle.services.boards.get_repo(handle.prefix, handle.key)
    if repo is None or handle.attempt.outcome or handle.delivery.is_offered_pull:
        return
    try:
        await services.ensure_push_access(handle.agent, repo, handle.binding.workspaces)
    except PushForbidden as error:
        message = mask_secrets(str(error), services.settings.secrets)
        services.breaker.record_refusal(repo, handle.key, message, is_forbidden=True)
        raise


async def push_branch(
    handle: JobHandle, workspace: Workspace, commit: CommitResult, is_allowed: Callable[[], bool]
) -> bool:
    """Return `workspace.push(is_allowed)` for `commit`, and report its result or error to the circuit breaker."""
    services, repo = handle.services, handle.services.boards.get_repo(handle.prefix, handle.key)
    try:
        is_pushed = await workspace.push(is_allowed)
    except (PushForbidden, PushRejected) as error:
        if repo and not handle.delivery.is_offered_pull:  # a fork or a protected branch must not pause the repository
            message = mask_secrets(str(error), services.settings.secrets)
            services.breaker.record_refusal(repo, handle.key, message, is_forbidden=isinstance(error, PushForbidden))
        raise
    # A commit that the remote already has is not sent, so its success proves nothing.
    is_new = commit.changed and commit.head not in (handle.delivery.pushed_head, handle.delivery.pull_head)
    if repo and is_pushed and is_new:
        handle.update_delivery(pushed_head=commit.head)
        if services.breaker.get_remote_pause(repo):
            handle.log_decision("repository resumed", f"{repo.display_name} has accepted a push")
            services.retry_pushes(repo)
        services.breaker.reset_remote(repo)
    return is_pushed


async def save_progress(handle: JobHandle) -> None:
    """Push the work of a parked or held item, so that people can see it and another machine can continue it."""
    job, is_allowed = handle.job, _build_push_check(handle, ItemOpen())
    with suppress(*RUN_ERRORS):
        async with handle.binding.reserve_host(spec := handle.build_workspace_spec()):
            workspace = await handle.binding.workspaces.find_existing(spec)
            if workspace and not (job.has_verified_work and job.delivery.protected_changes):
                await _push_unfinished(
                    handle, workspace, lambda commit: push_branch(handle, workspace, commit, is_allowed)
                )


async def close_workspace(handle: JobHandle) -> None:
    """Push the work of a released job, and remove the workspace unless it contains unpublished work."""
    is_allowed = _build_push_check(handle)
    with suppress(*RUN_ERRORS):
        async with handle.binding.reserve_host(spec := handle.build_workspace_spec()):
            if not (handle.attempt.run_serial and (workspace := await handle.binding.workspaces.find_existing(spec))):
                return
            if handle.job.phase == "released" and is_allowed():
                await _push_unfinished(handle, workspace, lambda _: workspace.push(is_allowed))
            if not await workspace.remove():
                path = workspace.process_context.workspace
                handle.log_decision("workspace kept", f"it holds work that is not on a remote: {path}")


async def _push_unfinished(
    handle: JobHandle, workspace: Workspace, push: Callable[[CommitResult], Awaitable[bool]]
) -> None:
    """If the commit or `push` fails, the work stays in `workspace` and the reason is logged."""
    if handle.delivery.is_offered_pull:  # a person's branch gets only finished work
        return
    reason = None
    try:
        if handle.job.has_verified_work:
            commit = CommitResult(handle.delivery.head, handle.delivery.has_changes)
        else:
            commit = await workspace.commit(f"Work in progress: {handle.build_commit_message()}", is_finished=False)
        if commit.approval:
            reason = commit.approval.description.partition("\n")[0]
        elif commit.changed:
            await push(commit)
    except (WorkspaceError, RemoteUnavailable) as error:
        reason = str(error)
    if reason:
        handle.log_decision("work in progress not pushed", reason)


def _build_push_check(handle: JobHandle, *preconditions: Precondition) -> Callable[[], bool]:
    boards, guard = handle.services.boards, handle.build_guard(*preconditions)
    return lambda: (
        not (boards.check_guard(guard) or boards.get_blocker_reason(handle.prefix, handle.item, handle.board))
    )
