"""One run or visit on a runner. It executes the coordinator's requests, and stops if it cannot reconnect."""

import dataclasses
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

import anyio
import msgspec
import structlog

from adapters.executors.temporal import messages, timeouts
from adapters.executors.temporal.agent import HostedAgent
from adapters.executors.temporal.link import LINK_ERRORS, Link, replace_surrogates
from adapters.executors.temporal.messages import Admission, Request
from adapters.executors.temporal.relay import ObjectSender, RelayedRemote
from adapters.executors.temporal.traffic import RelayedTraffic
from adapters.executors.temporal.transport import LinkEndpoint
from adapters.executors.temporal.workflow import RunRequest
from runtime.api import (
    BoardmateError,
    Executor,
    Launcher,
    McpServerSettings,
    NetworkAccess,
    ProcessContext,
    RunSpec,
    Session,
    mask_secrets,
)
from runtime.domain.errors import HostLost
from runtime.domain.model.settings import RepoSettings
from runtime.domain.model.setup_cache import SetupStage
from runtime.domain.ports.workspace import DiffSource, PublishPolicy, Workspace, WorkspaceSpec
from runtime.execution.layers import use_files
from runtime.execution.workspace import Workspaces

RECONNECT_DELAY = 0.5
log = structlog.get_logger()


@dataclass(kw_only=True)
class Host:
    """The state that a runner's sessions share."""

    id: str
    endpoint: LinkEndpoint
    executor: Executor
    launcher: Launcher
    base_directory: Path = Path()
    """The directory of this host's fleet file."""
    workspace_directory: Path
    tools_url: str
    policy: PublishPolicy
    """This host's secrets and logins."""
    agents: dict[str, HostedAgent] = field(default_factory=dict)
    """By their token for the tool server."""
    sessions: dict[str, RunnerSession] = field(default_factory=dict)
    """By workspace."""

    def __post_init__(self) -> None:
        # On a runner, the workspace's session relays to the remote.
        self.workspaces = Workspaces(
            self.workspace_directory, lambda spec, git_dir: self.sessions[spec.name].create_remote(git_dir)
        )


class RunnerSession:
    def __init__(
        self, host: Host, run_request: RunRequest, is_workflow_running: Callable[[], Awaitable[bool | None]]
    ) -> None:
        """`is_workflow_running` queries Temporal, and returns None if the status is unknown."""
        self.ended = anyio.Event()
        self.outcome = "unlinked"
        """A metric label: `unlinked`, `left` (ended by the coordinator), `taken` (by another runner) or `stopped`."""
        self._host, self._run_request, self._is_workflow_running = host, run_request, is_workflow_running
        self._id, self._token, self._workspace_name = secrets.token_hex(8), secrets.token_urlsafe(24), ""
        self._scope = anyio.CancelScope(deadline=inf)
        self._link: Link | None = None
        self._link_changed = anyio.Event()
        self._workspace: Workspace | None = None
        self._remote: RelayedRemote | None = None
        self._sender = ObjectSender()
        self._agent: HostedAgent | None = None
        self._last_error = "no response"

    def stop(self) -> None:
        self._scope.cancel()

    async def run(self) -> None:
        try:
            with self._scope:
                self._scope.deadline = anyio.current_time() + timeouts.ISOLATION_TIMEOUT
                async with anyio.create_task_group() as self._tasks:
                    self._traffic = RelayedTraffic(self._send_request, self._tasks)
                    self._tasks.start_soon(self._watch_workflow)
                    while self.outcome not in ("left", "taken"):
                        await self._connect()
                    self.stop()
        finally:
            if self.outcome in ("unlinked", "stopped"):
                log.warning(f"Stopped without the coordinator at {self._run_request.coordinator}: {self._last_error}")
            self._host.agents.pop(self._token, None)
            if self._host.sessions.get(self._workspace_name) is self:
                del self._host.sessions[self._workspace_name]
            self.ended.set()

    async def _connect(self) -> None:
        try:
            with anyio.fail_after(timeouts.LINK_TIMEOUT):
                link = await self._host.endpoint.connect(self._run_request.coordinator)
            async with link:
                agent_id = self._agent.id if self._agent and self._agent.has_turn else None
                await link.send(messages.Hello(self._run_request.booking, self._host.id, self._id, agent_id))
                admission = await link.receive(Admission)
                if admission == "accepted":
                    self._link, self._scope.deadline, self.outcome = link, inf, "stopped"
                    self._notify_link_changed()
                    return await link.serve(self._handle_request, self._start_isolation_timer)
                if admission != "retry":
                    self.outcome = "taken" if admission == "taken" else "left"
                    return None
        except LINK_ERRORS as error:
            self._last_error = str(error) or "no response"
        await anyio.sleep(RECONNECT_DELAY)

    def _start_isolation_timer(self) -> None:
        self._scope.deadline = self._get_link().last_seen_at + timeouts.ISOLATION_TIMEOUT
        self._notify_link_changed()

    def _get_link(self) -> Link:
        assert self._link is not None
        return self._link

    def _notify_link_changed(self) -> None:
        self._link_changed.set()
        self._link_changed = anyio.Event()

    async def _watch_workflow(self) -> None:
        """Set the deadline while disconnected. A workflow survives a coordinator's restart, but not a reassignment."""
        while True:
            link = self._link
            if link is None or not link.closed_at or self._run_request.visit:
                await self._link_changed.wait()
                continue
            is_running = await self._is_workflow_running()
            if link is self._link and is_running is not None:
                isolation_deadline = anyio.current_time() + timeouts.ISOLATION_TIMEOUT
                deadline = min(isolation_deadline, link.last_seen_at + timeouts.COORDINATOR_TIMEOUT)
                self._scope.deadline = deadline if is_running else -inf
            await anyio.sleep(timeouts.HEARTBEAT_INTERVAL)

    async def _send_request(self, request: Request) -> Any:
        """Return the response to `request`, resending it on each new link."""
        while True:
            while self._link is None or self._link.closed_at:
                await self._link_changed.wait()
            with suppress(HostLost):
                return await self._link.call(request, object)

    async def _sign_commit(self, commit: bytes) -> bytes:
        return await self._get_link().call(messages.SignCommit(commit), bytes)

    async def _report_setup(self, stage: SetupStage) -> None:
        await self._get_link().call(messages.ReportSetup(stage), object)

    def create_remote(self, git_dir: Path) -> RelayedRemote:
        self._remote = RelayedRemote(self._get_link, git_dir)
        return self._remote

    async def _handle_request(self, request: Request) -> object:
        try:
            return await self._dispatch_request(request)
        except BoardmateError as error:
            raise type(error)(mask_secrets(str(error), self._host.policy.secrets)) from None

    async def _dispatch_request(self, request: Request) -> object:
        match request:
            case messages.AttachWorkspace():
                return await self._attach_workspace(request)
            case messages.CallWorkspace("read_diff") if not isinstance(self._workspace, DiffSource):
                return None
            case messages.CallWorkspace(method, arguments) if self._workspace:
                if method not in messages.METHODS_DURING_TURN:
                    await self._stop_agent(report=False)
                # The coordinator decides whether a push is allowed.
                return await getattr(self._workspace, method)(*((lambda: True,) if method == "push" else arguments))
            case messages.StartAgent() if self._workspace:
                await self._stop_agent(report=False)
                host = self._host
                agent = HostedAgent(request, self._send_request, host.policy.secrets, self._traffic)
                self._agent = host.agents[self._token] = agent
                opener = self._open_session(request, self._workspace.process_context, agent)
                self._tasks.start_soon(agent.run_session, opener)
                self._tasks.start_soon(agent.run_report_loop)
                return await agent.run_turn(None)
            case messages.Prompt(text, images) if self._agent:
                return await self._agent.run_turn(text, images)
            case messages.Interrupt():
                if self._agent:
                    await self._agent.interrupt()
            case messages.StopAgent():
                await self._stop_agent(report=True)
            case messages.PreparePack(head, known) if self._remote:
                await self._sender.prepare_pack(self._remote.git_dir, head, known)
            case messages.PrepareLfsObject(oid) if self._remote:
                self._sender.prepare_lfs_object(self._remote.git_dir, oid)
            case messages.ReadChunk():
                return self._sender.read_chunk()
            case messages.EndSession():
                self.outcome = "left"
            case _:
                raise BoardmateError(f"The runner cannot handle {type(request).__name__} in its current state.")
        return None

    @asynccontextmanager
    async def _open_session(
        self, request: messages.StartAgent, context: ProcessContext, agent: HostedAgent
    ) -> AsyncIterator[Session]:
        host = self._host
        servers = msgspec.convert(request.mcp_servers, list[McpServerSettings], dec_hook=lambda cls, value: cls(value))
        async with (
            use_files(context.workspace.parent),  # an executor may read the workspace between its processes
            host.launcher.attach_mcp_servers(servers, context, host.base_directory) as attached,
        ):
            spec = RunSpec(
                place=attached.context,
                tools_url=host.tools_url,
                token=self._token,
                model=request.model,
                resume=request.resume,
                mcp_servers=attached.servers,
            )
            async with host.executor.open(spec, agent) as session:
                yield session

    async def _attach_workspace(self, request: messages.AttachWorkspace) -> messages.WorkspaceInfo | None:
        host, name = self._host, request.name
        while (previous := host.sessions.setdefault(name, self)) is not self:
            previous.stop()
            await previous.ended.wait()
        self._workspace_name = name
        repo = msgspec.convert(request.repo, RepoSettings | None, dec_hook=lambda cls, value: cls(value))
        spec = WorkspaceSpec(
            name=name,
            launcher=host.launcher,
            variables=request.variables,
            repo=repo,
            branch=request.branch,
            pull=request.pull,
            author=request.author,
            sign_commit=self._sign_commit if request.is_signed else None,
            item_identity=request.item_identity,
            network=NetworkAccess(tools_url=host.tools_url, listener=self._traffic),
            limits=request.limits,
            report_setup=self._report_setup,
            policy=dataclasses.replace(
                host.policy,
                references=request.references,
                approved=request.approved,
                is_append_only=request.is_append_only,
            ),
        )
        if request.mode == "recreate":
            await host.workspaces.archive_workspace(spec)
        get_workspace = host.workspaces.find_existing if request.mode == "existing" else host.workspaces.open
        workspace = self._workspace = await get_workspace(spec)
        if workspace is None:
            return None
        context = workspace.process_context
        setup_hosts = context.network.setup_hosts if context.network else ()
        return messages.WorkspaceInfo(replace_surrogates(str(context.workspace)), workspace.base, setup_hosts)

    async def _stop_agent(self, *, report: bool) -> None:
        if self._agent:
            self._host.agents.pop(self._token, None)
            await self._agent.stop(report=report)
            self._agent = None
