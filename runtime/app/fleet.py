"""Builds a fleet from its settings, and runs it until it is stopped."""

import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from random import Random

import anyio
import structlog
from msgspec.structs import replace

from runtime import plugins
from runtime.agent.context import build_spec, get_actor_kind
from runtime.agent.prompts import Prompts
from runtime.agent.services import ExecutorBinding, Mode, get_pool_subject
from runtime.agent.startup import check_repos, connect_trackers
from runtime.agent.tools import BUILT_IN_NAMES
from runtime.app.gauges import Gauges
from runtime.app.mcp_servers import check_mcp_servers
from runtime.control import access
from runtime.control.access import format_address
from runtime.control.digest import build_digest
from runtime.control.fleet import Fleet
from runtime.control.result_backfill import backfill_results
from runtime.domain.errors import SettingsError
from runtime.domain.model.messages import BlockersChanged, ExecutorChanged
from runtime.domain.model.settings import ExecutorSettings, ServerSettings, Settings, TrackerSettings
from runtime.domain.ports.executor import Provider, Setup
from runtime.domain.ports.tools import Tool
from runtime.domain.ports.workspace import Coordinator, RemoteExecutor, WorkspaceProvider, WorkspaceSource
from runtime.domain.text.hints import describe_choices
from runtime.execution.launcher import LauncherFactory
from runtime.execution.workspace import Workspaces
from runtime.kernel import Ref, Supervisor, System
from runtime.state.memory import Memory
from runtime.state.store import directory
from runtime.state.store.database import Database, InProcessDatabase, open_on_disk
from runtime.state.store.lineage import Lineage, read_lineage, register_process
from runtime.state.store.store import open_store
from runtime.telemetry import nudges
from runtime.tracker.connect import open_board
lazy from runtime.web.server import serve_fleet

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class RuntimeOverrides:
    """A simulation's replacements for the machine. With them, the fleet opens no file, port or process."""

    database: Database
    instance: str
    now: Callable[[], float]
    random: Random = field(default_factory=Random)
    process_ids: Sequence[str] = ()


@asynccontextmanager
async def open_fleet(
    settings: Settings, mode: Mode | None = None, overrides: RuntimeOverrides | None = None
) -> AsyncIterator[Fleet]:
    """Build a fleet, checking all that `settings` names. Raises `SettingsError`, possibly in an exception group."""
    mode = mode or Mode()
    is_persistent = overrides is None and not mode.dry_run
    runs_agents = is_persistent and not mode.offline
    agents = () if mode.offline else settings.agents.values()
    prompts = Prompts()
    for agent in agents:
        prompts.check(agent)
    nudges.check_targets(settings.nudge.urls)
    packs = {name: load_tool_packs(tracker) for name, tracker in settings.trackers.items()}
    async with AsyncExitStack() as stack:
        if is_persistent:
            instance = stack.enter_context(directory.lock_directory(settings.state_dir))
            database = await stack.enter_async_context(open_on_disk(directory.prepare_database(settings.state_dir)))
            (settings.state_dir / "transcripts").mkdir(exist_ok=True)
        else:
            instance, database = (
                (overrides.instance, overrides.database)
                if overrides
                else (directory.read_instance_id(settings.state_dir), InProcessDatabase())
            )
        if overrides:
            lineage = Lineage(process_ids=tuple(overrides.process_ids), tag=instance)
        else:
            lineage = (register_process if runs_agents else read_lineage)(settings.state_dir, instance)
        listener = (
            None
            if overrides or mode.offline
            else stack.enter_context(_bind_listener(settings.server, allow_any_port=not is_persistent))
        )
        store = await stack.enter_async_context(
            open_store(database, lambda: is_persistent and directory.is_disk_full(settings.state_dir))
        )
        if is_persistent:
            store.open_values("fleet")["instance"] = instance  # the copy that replaces a corrupt `instance` file
        launchers = LauncherFactory(settings.hidden_paths, lineage.tag, settings.state_dir if is_persistent else None)
        if runs_agents:
            await stack.enter_async_context(launchers)
        workspaces = Workspaces(settings.state_dir / "workspaces")

        async def bind_executor(executor: ExecutorSettings) -> ExecutorBinding:
            binding = create_binding(settings, executor, launchers, workspaces)
            if is_persistent:
                if binding.workspaces is workspaces:
                    await binding.launcher.check()
                await binding.executor.check()
            return binding

        used = [] if mode.offline else settings.list_used_executors()
        bindings = {name: await bind_executor(settings.executors[name]) for name in used}
        if is_persistent:
            await check_mcp_servers(settings, bindings)

        fleet = Fleet(
            settings,
            store,
            await stack.enter_async_context(Memory(settings.memory.path, watch=runs_agents)),
            mode,
            instance=instance,
            now=overrides.now if overrides else time.time,
            random=overrides.random if overrides else Random(secrets.randbits(128)),
            transcripts=settings.state_dir / "transcripts" if is_persistent else None,
            build_digest=lambda since, until, time_zone: build_digest(fleet, since, until, time_zone),
            process_ids=lineage.process_ids,
            serve_http=(lambda: serve_fleet(fleet)) if listener else None,
        )
        fleet.executors.update(bindings)
        fleet.packs.update(packs)
        fleet.bind_executor, fleet.listener = bind_executor, listener
        fleet.tools_listener = listener and stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        fleet.operator_token = access.load_or_create_token(settings.state_dir) if is_persistent else ""
        for tracker in settings.trackers.values():
            fleet.boards.by_name[tracker.name] = await open_board(tracker, fleet.boards.get_dependencies(), stack)
        backfill_results(fleet)
        await connect_trackers(fleet)
        fleet.metrics.registry.register(Gauges(fleet))
        workspaces.setup_cache.get_max_size = lambda: fleet.settings.setup_cache_size
        if is_persistent:
            fleet.metrics.registry.register(workspaces.setup_cache)
        if runs_agents and not mode.terminal:
            await stack.enter_async_context(workspaces.setup_cache.spares.enable_copying())
        if runs_agents:
            for name, one in bindings.items():
                if one.pool:
                    await stack.enter_async_context(
                        one.pool.serve(_build_coordinator(fleet, name, workspaces, lineage.tag))
                    )
            await check_repos(fleet)
        if is_persistent and listener:
            stack.enter_context(access.advertise_address(settings.state_dir, format_address(listener)))
        yield fleet


async def run_fleet(fleet: Fleet, on_crash: Callable[[Exception], object] = lambda error: None) -> None:
    """Run the actors. Return once `fleet.stop` is set, the runs are suspended and the outbox is flushed."""

    def report_crash(ref: Ref, error: Exception) -> None:
        fleet.metrics.restarts.labels(get_actor_kind(ref)).inc()
        log.error(f"The actor {ref.path} crashed: {error!r}", exc_info=error)
        on_crash(error)

    async with anyio.create_task_group() as tasks:
        supervisor = Supervisor(tasks, System(fleet.bus, report_crash))
        fleet.root = supervisor.spawn(build_spec(fleet, "fleet-supervisor"))
        await fleet.stop.wait()
        fleet.bus.publish(BlockersChanged())  # every run is suspended at once, not one agent after another
        await supervisor.stop_all()
        tasks.cancel_scope.cancel()


def create_binding(
    settings: Settings, executor: ExecutorSettings, launchers: LauncherFactory, local: WorkspaceSource
) -> ExecutorBinding:
    provider: Provider = plugins.load_kind("executors", executor.kind)
    launcher = launchers.create_launcher(executor)
    instance = provider.create(
        Setup(name=executor.name, options=executor.options, launcher=launcher, folder=settings.file.parent)
    )
    inner = get_inner_executor(settings, executor)
    return ExecutorBinding(
        replace(
            executor,
            models=executor.models or inner.models,
            sandbox=inner.sandbox,
            network=inner.network,
            allow_hosts=inner.allow_hosts,
        ),
        instance,
        launcher,
        instance.get_workspace_source() if isinstance(instance, WorkspaceProvider) else local,
        plugins.load_kind("executors", inner.kind).tool_hint,
        instance if isinstance(instance, RemoteExecutor) else None,
    )


def get_inner_executor(settings: Settings, executor: ExecutorSettings) -> ExecutorSettings:
    """Return the executor that the runners of the pool `executor` start, or `executor` itself if it is no pool."""
    provider: Provider = plugins.load_kind("executors", executor.kind)
    if provider.runs is None:
        return executor
    key, name = f"executors.{executor.name}", provider.runs(executor.options)
    local_names = [
        other.name for other in settings.executors.values() if not plugins.load_kind("executors", other.kind).runs
    ]
    if name not in local_names:
        raise SettingsError(
            f"{key}.runs names {name!r}, which is no executor that starts agents; {describe_choices(name, local_names)}"
        )
    for setting in (
        *("env", "set_env", "sandbox", "readable", "home_files", "login_files"),
        *("network", "allow_hosts", "prices"),
    ):
        if getattr(executor, setting) != getattr(ExecutorSettings(kind=""), setting):
            raise SettingsError(f"{key}.{setting} has no effect on a pool; move it to executors.{name}.")
    return settings.executors[name]


def _build_coordinator(fleet: Fleet, executor: str, workspaces: WorkspaceSource, tag: str) -> Coordinator:
    def report_problem(problem: str) -> None:
        subject = get_pool_subject(executor)
        before = fleet.problems.pop(subject, "")
        if problem:
            fleet.problems[subject] = problem
        if bool(problem) != bool(before):
            (log.warning if problem else log.info)(problem or f"The pool {executor} takes runs again.")
            fleet.bus.publish(ExecutorChanged(executor))

    return Coordinator(
        settings=fleet.settings,
        instance=tag,
        workspaces=workspaces,
        get_values=fleet.store.open_values,
        flush=fleet.store.flush,
        is_stopping=fleet.stop.is_set,
        report_problem=report_problem,
    )


def load_tool_packs(tracker: TrackerSettings) -> Sequence[Tool]:
    """Return the tools of the packs that `tracker` names. Raises `SettingsError` if two have the same name."""
    owners = dict.fromkeys(BUILT_IN_NAMES, "the built-in tools")
    mounted = []
    for name in tracker.tools:
        try:
            pack = plugins.load_kind("tools", name)
        except SettingsError as error:
            raise SettingsError(f"trackers.{tracker.name}.tools: {error}") from None
        for tool in pack(name, tracker):
            if tool.name in owners:
                clash = f"{owners[tool.name]} and the pack {name} both have a tool named {tool.name}"
                raise SettingsError(f"trackers.{tracker.name}.tools: {clash}; leave one pack out.")
            owners[tool.name] = f"the pack {name}"
            mounted.append(tool)
    return mounted


def _bind_listener(server: ServerSettings, *, allow_any_port: bool) -> socket.socket:
    """With `allow_any_port`, fall back to a free port, because a dry run may run beside the real fleet."""
    try:
        family = socket.AF_INET6 if ":" in server.host else socket.AF_INET
        return socket.create_server((server.host, server.port), family=family, backlog=1024)
    except OSError as error:
        if allow_any_port and server.port:
            return _bind_listener(ServerSettings(host=server.host, port=0), allow_any_port=False)
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise SettingsError(
            f"server.port: cannot listen on {server.host}:{server.port} ({cause}); name another."
        ) from None
