"""The steps of every run in its workspace, and the outcome of an error that is raised outside the agent."""

from contextlib import nullcontext, suppress
from dataclasses import replace

import anyio

from runtime.agent.decision_records import import_decisions
from runtime.agent.job_context import build_workspace_spec
from runtime.agent.run import Run
from runtime.agent.run_driver import RunDriver
from runtime.agent.setup_waits import open_workspace
from runtime.domain.errors import BoardmateError, RemoteUnavailable, Unavailable, WorkspaceError
from runtime.domain.model.outcomes import Failed, Outcome, Postponed
from runtime.domain.ports.workspace import DiffSource, RefreshResult, Workspace
from runtime.domain.text.formatting import mask_secrets
from runtime.execution.layers import use_files

RUN_ERRORS = (WorkspaceError, RemoteUnavailable, Unavailable)
"""What the steps of a run may raise. `classify_error` turns each into an outcome."""
REMOVE_TIMEOUT = 5


async def prepare_run(run: Run, workspace: Workspace) -> None:
    await import_decisions(run.services, run.agent.prefix, run.key or None)
    await workspace.run_hook("before_run")


async def drive_run(
    run: Run, workspace: Workspace, branch: str, refreshed: RefreshResult, *, rejoin: bool = False
) -> Outcome:
    """Run the agent until it has an outcome, then the `after_run` hook."""
    if run.pull and isinstance(workspace, DiffSource):
        run.pull.diff = await workspace.read_diff()
        run.pull.is_head_missing = run.pull.diff is None
    run.prompt_builder.pull = run.pull
    run.prompt_builder.pull_template = refreshed.pull_template
    # An executor may read the workspace between its processes.
    async with nullcontext() if run.executor_binding.pool else use_files(workspace.process_context.workspace.parent):
        outcome = await RunDriver(run, workspace, branch, refreshed, rejoin).run_agent()
    await workspace.run_hook("after_run")
    return outcome


def classify_error(run: Run, error: BoardmateError) -> Failed | Postponed:
    """A `WorkspaceError` is a failed attempt, unless a storage error or a refused model call may have caused it."""
    message = mask_secrets(str(error), run.services.settings.secrets)
    if not isinstance(error, WorkspaceError):
        return Postponed(message)
    reason = run.services.storage.get_storage_error() or run.traffic.budget_refusal
    return Postponed(reason) if reason else Failed("workspace", message)


async def run_in_temporary_workspace(run: Run, name: str) -> Outcome:
    """Execute a reply or a scheduled run in a new workspace `name`, and remove that afterwards."""
    pull = run.pull.source if run.pull else None
    spec = replace(build_workspace_spec(run.services, run.agent, name, run.item, pull=pull), network=run.network)
    source = run.executor_binding.workspaces
    try:
        async with run.executor_binding.reserve_host(spec, name.replace(" ", "/")):
            if stale_workspace := await source.find_existing(spec):
                await stale_workspace.remove(force=True)
            workspace = await open_workspace(run.services, source, spec)
            try:
                notices = (await workspace.refresh()).notices if spec.repo else ()
                await prepare_run(run, workspace)
                return await drive_run(run, workspace, "", RefreshResult(notices=notices))
            finally:
                with anyio.move_on_after(REMOVE_TIMEOUT, shield=True), suppress(BoardmateError):
                    await workspace.remove(force=True)
    except RUN_ERRORS as error:
        return classify_error(run, error)
    finally:
        run.traffic.release_reservations()
