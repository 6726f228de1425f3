"""`boardmate runner`: polls the pool's task queue, and a host-specific queue for the workspaces that it has."""

import asyncio
import signal
import socket
from contextlib import AsyncExitStack, nullcontext, suppress
from datetime import timedelta
from functools import partial

import anyio
import structlog
from anyio.abc import TaskGroup
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, start_http_server
from starlette.applications import Starlette
from starlette.routing import Route
from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from adapters.executors.temporal import timeouts
from adapters.executors.temporal.options import Options, load_link_token
from adapters.executors.temporal.session import Host, RunnerSession
from adapters.executors.temporal.transport import LinkEndpoint
from adapters.executors.temporal.workflow import (
    ACTIVITY_NAME,
    MAX_RUN_DURATION,
    TEMPORAL_ERRORS,
    RunRequest,
    TemporalConnector,
    format_host_queue,
    run_worker,
)
from runtime.agent.mcp_server import open_tool_server
from runtime.api import RunnerSetup, SettingsError
from runtime.app.fleet import create_binding, get_inner_executor
from runtime.control.access import format_address
from runtime.domain.ports.workspace import PublishPolicy
from runtime.execution.launcher import LauncherFactory
from runtime.execution.logins.store import get_login_directory
from runtime.execution.workspace import Workspaces
from runtime.state.store import directory
from runtime.state.store.lineage import register_process
from runtime.web.hosting import serve_app

DRAIN_DELAY = 10
"""Seconds for which a drained runner keeps running, because the visit that pushes a run's work follows the run."""
MAX_HOST_QUEUE_ACTIVITIES = 1000
log = structlog.get_logger()


async def serve_runner(setup: RunnerSetup) -> None:
    settings, name = setup.settings, setup.name
    options: Options = settings.executors[name].options
    connector = TemporalConnector(name, options)
    endpoint = LinkEndpoint(name, options.link, load_link_token(settings, name), is_server=False)
    async with AsyncExitStack() as stack:
        signals = stack.enter_context(anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT))
        instance = register_process(setup.folder, stack.enter_context(directory.lock_directory(setup.folder))).tag
        keys = filter(None, (options.key_file, options.link.key_file))
        hidden = (*settings.hidden_paths, setup.folder, *keys)
        launchers = await stack.enter_async_context(LauncherFactory(hidden, instance, setup.folder))
        workspaces = setup.folder / "workspaces"
        local = create_binding(
            settings, get_inner_executor(settings, settings.executors[name]), launchers, Workspaces(workspaces)
        )
        await local.launcher.check()
        await local.executor.check()
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        host = Host(
            id=instance,
            endpoint=endpoint,
            executor=local.executor,
            launcher=local.launcher,
            base_directory=settings.file.parent,
            workspace_directory=workspaces,
            tools_url=f"{format_address(listener)}/mcp",
            policy=PublishPolicy(
                secrets=settings.secrets,
                login_files=(*local.settings.home_files, *local.settings.login_files),
                login_directories=(get_login_directory(setup.folder, local.settings.name),),
            ),
        )
        host.workspaces.setup_cache.get_max_size = lambda: settings.setup_cache_size
        await stack.enter_async_context(host.workspaces.setup_cache.spares.enable_copying())
        tools = await stack.enter_async_context(open_tool_server(host.agents.get))
        tasks = await stack.enter_async_context(anyio.create_task_group())
        runner = Runner(host, options.task_queue, setup.slots, tasks)
        try:
            metrics, _ = start_http_server(setup.metrics.port, setup.metrics.host, runner.registry)
        except OSError as error:
            raise SettingsError(f"--port: cannot listen on {setup.metrics.port} ({error.strerror}).") from None
        log.info(
            f"Runner {instance} has {setup.slots} slots for {name}, serving {format_address(metrics.socket)}/metrics"
        )
        tasks.start_soon(serve_app, Starlette(routes=[Route("/mcp", tools)]), listener)
        tasks.start_soon(runner.run_workers, connector)
        await anext(signals)
        log.info("Draining: runs are finished, and no new one is taken. A second signal stops them.")
        tasks.start_soon(runner.drain_sessions)
        await anext(signals)
        tasks.cancel_scope.cancel()
    log.info("Stopped.")


class Runner:
    def __init__(self, host: Host, queue: str, slots: int, tasks: TaskGroup) -> None:
        self._host, self._queue, self._tasks = host, queue, tasks
        self._slots = anyio.CapacityLimiter(slots)
        self._sessions: dict[str, RunnerSession] = {}
        self._draining = anyio.Event()
        self._last_session_ended_at = -float(DRAIN_DELAY)
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(host.workspaces.setup_cache)
        for name, description, get_value in (
            ("slots", "How many runs the runner takes at once.", lambda: slots),
            ("runs", "Runs in progress.", lambda: self._slots.borrowed_tokens),
            ("draining", "1 once the runner has been told to stop.", self._draining.is_set),
        ):
            Gauge(f"boardmate_runner_{name}", description, registry=registry).set_function(get_value)
        self._ended_counter = Counter(
            "boardmate_runner_stays", "Runs and visits that ended.", ["kind", "ending"], registry=registry
        )

    async def run_workers(self, connector: TemporalConnector) -> None:
        client, last_message = None, ""
        while True:
            try:
                client = client or await connector.connect(f"{socket.gethostname()}/{self._host.id}")
                await self._poll_queues(client)
            except TEMPORAL_ERRORS as error:
                if last_message != (last_message := connector.describe_outage(error)):
                    log.warning(f"{last_message} Trying again.")
            await anyio.sleep(timeouts.HEARTBEAT_INTERVAL)

    async def _poll_queues(self, client: Client) -> None:
        shared_worker = self._create_worker(client, self._queue, int(self._slots.total_tokens))
        host_queue = format_host_queue(self._queue, self._host.id)
        host_worker = self._create_worker(client, host_queue, MAX_HOST_QUEUE_ACTIVITIES)
        async with (
            run_worker(shared_worker) as shared_task,
            run_worker(host_worker) as host_task,
            anyio.create_task_group() as tasks,
        ):

            async def shut_down_on_drain() -> None:
                await self._draining.wait()
                await shared_worker.shutdown()

            tasks.start_soon(shut_down_on_drain)
            log.info(f"Taking runs from the task queue {self._queue}.")
            done, _ = await asyncio.wait([shared_task, host_task], return_when=asyncio.FIRST_EXCEPTION)
            tasks.cancel_scope.cancel()
        for task in done:
            task.result()

    def _create_worker(self, client: Client, queue: str, max_activities: int) -> Worker:
        return Worker(
            client,
            task_queue=queue,
            activities=[self._run_activity],
            max_concurrent_activities=max_activities,
            # Temporal keeps assigning tasks to the open polls of a dead host, and each one delays a run.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            max_heartbeat_throttle_interval=timedelta(seconds=timeouts.HEARTBEAT_INTERVAL),
            graceful_shutdown_timeout=MAX_RUN_DURATION,
        )

    async def drain_sessions(self) -> None:
        self._draining.set()
        while self._sessions or anyio.current_time() < self._last_session_ended_at + DRAIN_DELAY:
            await anyio.sleep(0.2)
        log.info("Drained.")
        self._tasks.cancel_scope.cancel()

    @activity.defn(name=ACTIVITY_NAME)
    async def _run_activity(self, request: RunRequest) -> None:
        """Heartbeat for a session that runs in its own task, so that an outage of Temporal does not stop the agent.

        An `ApplicationError` makes Temporal schedule the activity again.
        """
        info = activity.info()
        if (session := self._sessions.get(request.booking)) is None:
            is_full = info.task_queue == self._queue and self._slots.available_tokens < 1
            if not request.visit and (is_full or self._draining.is_set()):
                raise ApplicationError("The runner has no free slot.", category=ApplicationErrorCategory.BENIGN)
            assert info.workflow_id is not None
            is_running = partial(_is_workflow_running, activity.client(), info.workflow_id, info.workflow_run_id)
            session = self._sessions[request.booking] = RunnerSession(self._host, request, is_running)
            self._tasks.start_soon(self._run_session, request, session)
        with suppress(asyncio.CancelledError):  # Temporal cancelled this attempt
            while not session.ended.is_set():
                with anyio.move_on_after(timeouts.HEARTBEAT_INTERVAL / 2):
                    await session.ended.wait()
                if not session.ended.is_set():
                    activity.heartbeat()
        if session.outcome in ("unlinked", "taken") or not session.ended.is_set():
            raise ApplicationError("The run did not end on this runner.", category=ApplicationErrorCategory.BENIGN)

    async def _run_session(self, request: RunRequest, session: RunnerSession) -> None:
        try:
            async with nullcontext() if request.visit else self._slots:
                await session.run()
        except Exception:
            log.exception("A run failed on the runner.")
        finally:
            session.ended.set()
            del self._sessions[request.booking]
            self._last_session_ended_at = anyio.current_time()
            self._ended_counter.labels("visit" if request.visit else "run", session.outcome).inc()


async def _is_workflow_running(client: Client, workflow_id: str, run_id: str | None) -> bool | None:
    with suppress(*TEMPORAL_ERRORS), anyio.fail_after(timeouts.LINK_TIMEOUT):
        status = (await client.get_workflow_handle(workflow_id, run_id=run_id).describe()).status
        if status in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.TERMINATED):
            return status == WorkflowExecutionStatus.RUNNING
    return None
