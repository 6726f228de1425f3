"""The doctor's checks of the executors. An agent is started and opens a session, but is never prompted."""

import os
import secrets
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from runtime.agent.mcp_server import open_tool_server
from runtime.agent.services import ExecutorBinding
from runtime.app.fleet import create_binding, get_inner_executor
from runtime.cli.setup.findings import Report, enforce_timeout
from runtime.cli.setup.layer_checks import check_workspace_mode
from runtime.cli.setup.network_checks import RefusalCollector, check_metering, check_network, describe_refusals
from runtime.cli.setup.repo_checks import RepoCommandsCheck
from runtime.control.access import format_address
from runtime.domain.model.settings import AgentSettings, ExecutorSettings, RepoSettings, Settings
from runtime.domain.ports.executor import ResourceLimits, RunSpec, SavedSession
from runtime.domain.ports.gateway import NetworkAccess
from runtime.domain.ports.tools import Result, Tool
from runtime.domain.ports.workspace import WorkspaceSpec
from runtime.execution.git.remote import Authorization
from runtime.execution.launcher import LauncherFactory
from runtime.execution.process import environment
from runtime.execution.workspace import Workspaces
from runtime.kernel.tasks import open_background_tasks
from runtime.web.hosting import serve_app

START_TIMEOUT = 200


class ReadableRepo(NamedTuple):
    repo: RepoSettings
    """Its `url` is set, also if its table has none."""
    authorization: Authorization


class _NullRun:
    """The tool host and listener of a session that is never prompted. It has no tools and records nothing."""

    @property
    def tools(self) -> Mapping[str, Tool]:
        return {}

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Result:
        return {"error": "This is only a check of the agent's start-up."}

    def said(self, kind: str, text: str) -> None:
        """The executor's errors already quote the agent's last output."""

    def spent(self, usd: float = 0, tokens: int = 0) -> None:
        """Nothing is spent without a prompt."""

    def busy(self, tool_calls: int) -> None:
        """No tool is called without a prompt."""

    def remember(self, session: SavedSession) -> None:
        """The session is never resumed."""


async def check_executors(
    settings: Settings, workspaces: Workspaces, readable: Mapping[str, ReadableRepo], report: Report
) -> None:
    """Check each executor, and then run the commands of its agents' repositories that are in `readable`."""
    token = secrets.token_urlsafe(24)
    # A new instance id: with the fleet's, the factory would kill the fleet's agents as orphans.
    async with (
        LauncherFactory(settings.hidden_paths, secrets.token_hex(6), settings.state_dir) as launchers,
        _serve_tools(token) as url,
    ):
        usable: dict[str, ExecutorBinding] = {}
        for name in settings.list_used_executors():
            executor = settings.executors[name]
            with report.catch_failure(f"agent {name}", f"Install the program, or correct executors.{name}."):
                binding = create_binding(settings, executor, launchers, workspaces)
                if binding.workspaces is not workspaces:
                    check_network(get_inner_executor(settings, executor), report)
                    report.add_skipped(f"metering {name}", "It depends on the keys that the runners have.")
                    with enforce_timeout(START_TIMEOUT):
                        await binding.executor.check()
                    report.add_skipped(f"agent {name}", "It runs on another machine, so it was not started.")
                elif await _check_sandbox(binding, report):
                    usable[name] = binding
                    await check_workspace_mode(settings, binding, report)
                    check_network(executor, report)
                    _check_keys(executor, report)
                    check_metering(executor, environment.get_inherited_variables(executor) | executor.set_env, report)
                    await binding.executor.check()
                    await _check_session(binding, url, token, report)
                else:
                    report.add_skipped(f"agent {name}", "It needs its sandbox.")
        # Of the agents that share a repository and an executor, the first one's limits apply.
        agents = reversed(settings.agents.values())
        limits = {(table, agent.executor): agent.limits for agent in agents for table in _list_tables(settings, agent)}
        for repo_name, name in sorted(limits):
            is_shared = sum(other == repo_name for other, _ in limits) > 1
            repo, label = settings.repos[repo_name], f"{repo_name}/{name}" if is_shared else repo_name
            if name in usable and (checked := readable.get(repo_name)):
                check = RepoCommandsCheck(checked.repo, usable[name], workspaces, report, label)
                await check.run(checked.authorization, ResourceLimits.from_settings(limits[repo_name, name]))
            elif repo.setup or repo.verify:
                detail = f"It needs the repository, and the sandbox of executors.{name} on this machine."
                report.add_skipped(f"setup {label}", detail)


def _list_tables(settings: Settings, agent: AgentSettings) -> list[str]:
    """Return the agent's `repos` table, and the tables that replace it in single repositories."""
    if (own := settings.repos.get(agent.repo)) is None:
        return []
    others = (table for table in settings.repos.values() if table.url and table.forge == own.forge and not own.url)
    return [own.name, *(table.name for table in others)]


async def _check_sandbox(binding: ExecutorBinding, report: Report) -> bool:
    name, sandbox = binding.settings.name, binding.settings.sandbox
    subject = f"sandbox {name}"
    with report.catch_failure(subject, f"Edit executors.{name}; see docs/sandbox.md."):
        await binding.launcher.check()
        if sandbox == "none":
            fix = f"For a real agent, remove executors.{name}.sandbox and install bubblewrap."
            report.add_warning(subject, "There is none, so the agent can read and do all that you can.", fix)
        else:
            report.add_ok(subject, f"{sandbox if isinstance(sandbox, str) else sandbox[0]} works.")
        return True
    return False


def _check_keys(executor: ExecutorSettings, report: Report) -> None:
    """Most agents open a session with no key, and fail only at the first prompt."""
    unset = [name for name in executor.env if not os.environ.get(name)]
    if unset and not (executor.home_files or executor.login_files):
        detail = f"The agent needs {' and '.join(unset)}, which you have not set."
        report.add_warning(f"keys {executor.name}", detail, f"export {unset[0]}=...")


async def _check_session(binding: ExecutorBinding, url: str, token: str, report: Report) -> None:
    name, models = binding.settings.name, binding.settings.models
    variables = {"BOARDMATE_AGENT": "doctor", "BOARDMATE_ITEM": ""}
    refusals = RefusalCollector()
    network = NetworkAccess(tools_url=url, listener=refusals)
    spec = WorkspaceSpec(name=name, launcher=binding.launcher, variables=variables, network=network)
    workspace = await binding.workspaces.open(spec)
    fix = f"Check the agent's key or login, and the `command`, `mode` and `models` of executors.{name}."
    with report.catch_failure(f"agent {name}", fix):
        for model in models or (None,):
            run = RunSpec(place=workspace.process_context, tools_url=url, token=token, model=model)
            with enforce_timeout(START_TIMEOUT):
                async with binding.executor.open(run, _NullRun()):
                    pass
        model_list = f" with {', '.join(models)}" if models else ""
        detail = f"A session opens{model_list}. No prompt was sent, so its key is untried."
        report.add_ok(f"agent {name}", detail + describe_refusals(refusals.take_refused_hosts()))
    if refused := describe_refusals(refusals.take_refused_hosts()):
        fix = f"If the agent needs one to start, add it to executors.{name}.allow_hosts."
        report.add_warning(f"hosts {name}", f"The agent did not start.{refused}", fix)


@asynccontextmanager
async def _serve_tools(token: str) -> AsyncIterator[str]:
    """Yield the URL of an empty tool server, since some agents connect to it while they open a session."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with open_tool_server({token: _NullRun()}.get) as app, open_background_tasks() as tasks:
            tasks.start_soon(serve_app, app, listener)
            yield f"{format_address(listener)}/mcp"
