"""The coordinator's executor. It tracks the host of each workspace, and the runs that outlive their link."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial

import anyio
import structlog

from adapters.executors.temporal import timeouts
from adapters.executors.temporal.link import LINK_ERRORS, Link
from adapters.executors.temporal.messages import EndSession, Hello, WorkspaceInfo
from adapters.executors.temporal.options import Options, load_link_token
from adapters.executors.temporal.proxy import RemoteProcessContext, RemoteWorkspace, RunnerProxy
from adapters.executors.temporal.scheduler import Assignment, WorkflowScheduler
from adapters.executors.temporal.transport import LinkEndpoint
from runtime.api import BoardmateError, Listener, RunSpec, Session, SettingsError
from runtime.domain.errors import HostLost
from runtime.domain.model.patches import Patch
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.workspace import (
    BranchSource,
    BranchState,
    Coordinator,
    PatchRequest,
    PushAccess,
    RemoteBranch,
    Workspace,
    WorkspaceSource,
    WorkspaceSpec,
)
from runtime.execution.workspace import Workspaces

Authorization = Callable[[], Awaitable[str]] | None
log = structlog.get_logger()


class Pool:
    def __init__(self, name: str, options: Options) -> None:
        self._name, self._options = name, options
        self._by_workspace: dict[str, Assignment] = {}
        self._by_id: dict[str, Assignment] = {}

    async def check(self) -> None:
        """Do nothing: each runner checks the agent's program, and runs wait until Temporal is reachable."""

    def get_workspace_source(self) -> WorkspaceSource:
        return _RemoteWorkspaces(self)

    def open(self, run: RunSpec, listener: Listener) -> AbstractAsyncContextManager[Session]:
        assert isinstance(run.place, RemoteProcessContext)
        return run.place.proxy.open_session(run, listener, self._fleet.is_stopping)

    @asynccontextmanager
    async def serve(self, fleet: Coordinator) -> AsyncIterator[None]:
        name, link = self._name, self._options.link
        assert isinstance(fleet.workspaces, Workspaces)
        self._fleet, self.local_workspaces = fleet, fleet.workspaces
        endpoint = LinkEndpoint(name, link, load_link_token(fleet.settings, name), is_server=True)
        self._scheduler = WorkflowScheduler(name, self._options, fleet.instance, fleet.report_problem)
        self.hosts, self._stored_runs = fleet.get_values(f"pool {name} hosts"), fleet.get_values(f"pool {name} runs")
        self._restore_assignments()
        try:
            server = await endpoint.start_server(link.listen, self._handle_link)
        except OSError as error:
            cause = f"cannot listen on {link.listen} ({error.strerror})"
            raise SettingsError(f"executors.{name}.link.listen: {cause}; name another.") from None
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._scheduler.run_workflows, lambda: any(a.proxy for a in self._by_id.values()))
                tasks.start_soon(self._expire_assignments)
                yield
                tasks.cancel_scope.cancel()
        finally:
            server.close()
            with anyio.move_on_after(1, shield=True):  # an unfinished handshake must not delay shutdown
                await server.wait_closed()

    @asynccontextmanager
    async def reserve_host(self, spec: WorkspaceSpec, run: str = "") -> AsyncIterator[bool]:
        workflow_id = f"{self._fleet.instance}/{run or f'{spec.name}/visit'}"
        assignment, is_link_lost = self._by_workspace.get(spec.name), False
        try:
            if assignment and assignment.workflow_id == workflow_id:
                await self._rejoin_run(assignment, spec)
            if assignment and not assignment.proxy:
                await self._abandon_assignment(assignment)
            if not (assignment and assignment.proxy) and (run or spec.name in self.hosts):
                assignment = Assignment(spec.name, secrets.token_hex(8), workflow_id, is_run=bool(run), spec=spec)
                self._add_assignment(assignment)
                if run:
                    self._store_assignment(assignment)
                    await self._fleet.flush()
                await self._scheduler.wait_for_runner(assignment, self.hosts.get(spec.name), may_exist=False)
            if assignment is None or assignment.proxy is None:
                yield False
                return
            with assignment.scope:
                yield assignment.proxy.agent_id is not None
            if is_link_lost := assignment.scope.cancelled_caught:
                raise HostLost(f"the link to the runner {assignment.proxy.host_id} broke")
        finally:
            if assignment and assignment.id in self._by_id:
                await self._release_assignment(assignment, keep_running=is_link_lost or self._fleet.is_stopping())

    def get_proxy(self, spec: WorkspaceSpec) -> RunnerProxy | None:
        assignment = self._by_workspace.get(spec.name)
        return assignment.proxy if assignment else None

    async def _rejoin_run(self, assignment: Assignment, spec: WorkspaceSpec) -> None:
        assignment.spec = spec
        if assignment.session_id is None:
            return await self._scheduler.wait_for_runner(assignment, self.hosts.get(spec.name), may_exist=True)
        with anyio.CancelScope(deadline=min(assignment.expires_at, anyio.current_time() + timeouts.RUNNER_TIMEOUT)):
            await assignment.connected.wait()
            log.info(f"The run {assignment.workflow_id} is attached again.")

    async def _release_assignment(self, assignment: Assignment, *, keep_running: bool) -> None:
        proxy, now = assignment.proxy, anyio.current_time()
        if keep_running and assignment.is_run and assignment.session_id:
            last_seen_at = proxy.link.last_seen_at if proxy else now
            assignment.expires_at = max(last_seen_at + timeouts.RUNNER_TIMEOUT, now + timeouts.LINK_TIMEOUT)
            assignment.spec = assignment.proxy = None
            assignment.connected, assignment.scope = anyio.Event(), anyio.CancelScope()
        elif proxy and not proxy.link.closed_at:
            self._remove_assignment(assignment)
            with anyio.move_on_after(timeouts.HEARTBEAT_INTERVAL, shield=True), suppress(BoardmateError):
                await proxy.link.call(EndSession(), object)
        else:
            await self._abandon_assignment(assignment)
        if proxy:
            proxy.link.close()

    async def _abandon_assignment(self, assignment: Assignment) -> None:
        self._remove_assignment(assignment)
        await self._scheduler.terminate_workflow(assignment)

    async def _expire_assignments(self) -> None:
        """Terminate the runs that no worker has rejoined, because their item was closed or held meanwhile."""
        while True:
            await anyio.sleep(timeouts.LINK_TIMEOUT)
            for assignment in list(self._by_workspace.values()):
                is_expired = assignment.spec is None and assignment.expires_at < anyio.current_time()
                if is_expired and assignment.id in self._by_id:
                    await self._abandon_assignment(assignment)

    def _add_assignment(self, assignment: Assignment) -> None:
        self._by_workspace[assignment.workspace] = self._by_id[assignment.id] = assignment

    def _remove_assignment(self, assignment: Assignment) -> None:
        del self._by_workspace[assignment.workspace], self._by_id[assignment.id]
        self._stored_runs.pop(assignment.workspace, None)

    def _store_assignment(self, assignment: Assignment) -> None:
        row = {"id": assignment.id, "workflow": assignment.workflow_id, "stay": assignment.session_id or ""}
        self._stored_runs[assignment.workspace] = row | {"kept": True}

    def _restore_assignments(self) -> None:
        for workspace, row in list(self._stored_runs.items()):
            if row["workflow"].startswith(f"{self._fleet.instance}/"):
                assignment = Assignment(workspace, row["id"], row["workflow"], session_id=row["stay"] or None)
                assignment.expires_at = anyio.current_time() + timeouts.ORPHAN_TIMEOUT
                self._add_assignment(assignment)
            else:  # This state directory is a copy, and expiry would terminate the original's run.
                del self._stored_runs[workspace]

    async def _handle_link(self, link: Link) -> None:
        try:
            hello: Hello = await link.receive(Hello)
        except LINK_ERRORS:
            return None
        if (assignment := self._by_id.get(hello.assignment_id)) is None:
            return await link.send("unknown")
        if assignment.session_id not in (None, hello.session_id):
            return await link.send("taken")
        if assignment.spec is None or assignment.proxy:
            return await link.send("retry")
        proxy = assignment.proxy = RunnerProxy(link, hello, assignment.spec, self.local_workspaces)
        assignment.session_id = hello.session_id
        if assignment.is_run:
            self._store_assignment(assignment)
        scope, connected = assignment.scope, assignment.connected
        await link.send("accepted")
        connected.set()
        await link.serve(proxy.handle_request, scope.cancel)


class _RemoteWorkspaces:
    """A `WorkspaceSource` whose workspaces are on the assigned runner. The coordinator reads repositories itself."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def find_existing(self, spec: WorkspaceSpec) -> Workspace | None:
        proxy, hosts = self._pool.get_proxy(spec), self._pool.hosts
        if proxy is None or hosts.get(spec.name, proxy.host_id) != proxy.host_id:
            return None
        return self._register_workspace(proxy, await proxy.attach_workspace("existing"))

    async def open(self, spec: WorkspaceSpec) -> Workspace:
        """Recreate the workspace if another host used it last, because the runner's copy is then stale."""
        proxy = self._pool.get_proxy(spec)
        assert proxy is not None
        has_moved = self._pool.hosts.get(spec.name, proxy.host_id) != proxy.host_id
        workspace = self._register_workspace(proxy, await proxy.attach_workspace("recreate" if has_moved else "open"))
        assert workspace is not None
        return workspace

    def _register_workspace(self, proxy: RunnerProxy, info: WorkspaceInfo | None) -> Workspace | None:
        if info is None:
            return None
        hosts, name = self._pool.hosts, proxy.spec.name
        hosts[name] = proxy.host_id
        return RemoteWorkspace(proxy, info, partial(hosts.pop, name, None))

    async def has_branch(self, spec: WorkspaceSpec) -> bool:
        return await self._pool.local_workspaces.has_branch(spec)

    def _get_branch_source(self) -> BranchSource:
        """A runner's commits reach the remote through the coordinator's cache."""
        workspaces = self._pool.local_workspaces
        assert isinstance(workspaces, BranchSource)
        return workspaces

    async def read_branch(self, branch: RemoteBranch, previous: BranchState | None, max_age: float) -> BranchState:
        return await self._get_branch_source().read_branch(branch, previous, max_age)

    async def read_patch(self, branch: RemoteBranch, request: PatchRequest) -> Patch:
        return await self._get_branch_source().read_patch(branch, request)

    async def check(self, repo: RepoSettings, authorization: Authorization) -> None:
        await self._pool.local_workspaces.check(repo, authorization)

    async def check_push_access(self, repo: RepoSettings, authorization: Authorization) -> None:
        if isinstance(workspaces := self._pool.local_workspaces, PushAccess):
            await workspaces.check_push_access(repo, authorization)

    async def read_markdown_files(
        self, repo: RepoSettings, authorization: Authorization, directory: str
    ) -> Mapping[str, bytes]:
        return await self._pool.local_workspaces.read_markdown_files(repo, authorization, directory)
