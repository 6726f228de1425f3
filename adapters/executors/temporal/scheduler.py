"""The coordinator's Temporal client: it starts and terminates workflows, and reports outages."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

import anyio
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from adapters.executors.temporal import timeouts
from adapters.executors.temporal.options import Options
from adapters.executors.temporal.proxy import RunnerProxy
from adapters.executors.temporal.workflow import (
    MAX_RUN_DURATION,
    RPC_TIMEOUT,
    TEMPORAL_ERRORS,
    RunRequest,
    RunWorkflow,
    TemporalConnector,
    run_worker,
)
from runtime.domain.ports.workspace import WorkspaceSpec

NO_RUNNER_TIMEOUT = 60
"""Seconds for which runs may wait, with none active, before that is reported."""
OUTAGE_DEBOUNCE = 5
"""Seconds for which Temporal must fail, or work again, before that is reported."""
OUTAGE_GRACE_PERIOD = 60
"""Seconds after an outage in which `HOST_TIMEOUT_AFTER_OUTAGE` applies."""


@dataclass(eq=False)
class Assignment:
    """One workflow, from before it starts until its run has ended."""

    workspace: str
    id: str
    workflow_id: str
    is_run: bool = True
    """False for a visit, which is not stored and does not outlive its link."""
    workflow_run_id: str | None = None
    session_id: str | None = None
    """The first `RunnerSession` that connected. Any other is refused."""
    expires_at: float = 0
    """When it is abandoned, if it has no link."""
    spec: WorkspaceSpec | None = None
    """Set while a worker is using it."""
    proxy: RunnerProxy | None = None
    connected: anyio.Event = field(default_factory=anyio.Event)
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    """Encloses the worker's use of the runner. It is cancelled when the link closes."""


class WorkflowScheduler:
    def __init__(self, name: str, options: Options, instance: str, report: Callable[[str], None]) -> None:
        self._connector, self._options, self._report = TemporalConnector(name, options), options, report
        self._queue = f"{options.task_queue}:{instance}:{name}"
        self._client: Client | None = None
        self._connected = anyio.Event()
        self._failed_at = -float(OUTAGE_GRACE_PERIOD)
        self._failing_since = inf
        self._waiting_since: dict[Assignment, float] = {}
        self._unstarted: set[Assignment] = set()
        """Assignments whose workflow failed to start. The server may pass its health check meanwhile."""

    async def run_workflows(self, has_active_run: Callable[[], bool]) -> None:
        """Execute the workflow tasks. On a runner, they would stall when it died."""
        while True:
            try:
                client = self._client or await self._connector.connect(self._queue)
                worker = Worker(
                    client,
                    task_queue=self._queue,
                    workflows=[RunWorkflow],
                    workflow_runner=UnsandboxedWorkflowRunner(),
                    max_cached_workflows=0,
                )
                async with run_worker(worker) as task:
                    self._client = client
                    self._connected.set()
                    while not (await asyncio.wait([task], timeout=timeouts.HEARTBEAT_INTERVAL))[0]:
                        await self._check_health(client, has_active_run)
                    task.result()
            except TEMPORAL_ERRORS as error:
                self._record_failure(error)
            await anyio.sleep(timeouts.HEARTBEAT_INTERVAL)

    async def _check_health(self, client: Client, has_active_run: Callable[[], bool]) -> None:
        try:
            await client.service_client.check_health(timeout=RPC_TIMEOUT)
        except TEMPORAL_ERRORS as error:
            return self._record_failure(error)
        now = anyio.current_time()
        if self._unstarted or now - self._failed_at < OUTAGE_DEBOUNCE:
            return None
        self._failing_since = inf
        if now - min(self._waiting_since.values(), default=now) > NO_RUNNER_TIMEOUT and not has_active_run():
            queue = self._options.task_queue
            self._report(f"No runner takes work from the task queue {queue}. Start one, or see the runners' logs.")
        else:
            self._report("")

    def _record_failure(self, error: Exception) -> None:
        self._failed_at = anyio.current_time()
        self._failing_since = min(self._failing_since, self._failed_at)
        if self._failed_at - self._failing_since > OUTAGE_DEBOUNCE:
            self._report(self._connector.describe_outage(error))

    async def wait_for_runner(self, assignment: Assignment, host_id: str | None, *, may_exist: bool) -> None:
        """Wait until a runner connects, or a visit's host times out. If `may_exist`, reuse a running workflow."""
        self._waiting_since[assignment] = anyio.current_time()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_workflow_running, assignment, host_id or "", may_exist, tasks.cancel_scope)
                await assignment.connected.wait()
                tasks.cancel_scope.cancel()
        finally:
            del self._waiting_since[assignment]
            self._unstarted.discard(assignment)

    async def _keep_workflow_running(
        self, assignment: Assignment, host_id: str, may_exist: bool, wait_scope: anyio.CancelScope
    ) -> None:
        await self._connected.wait()
        assert self._client is not None
        link, queue, policy = self._options.link, self._options.task_queue, WorkflowIDConflictPolicy
        address, is_visit = link.address or link.listen, not assignment.is_run
        while True:
            started_at = anyio.current_time()
            is_recovering = started_at - self._failed_at < OUTAGE_GRACE_PERIOD
            timeout = timeouts.HOST_TIMEOUT_AFTER_OUTAGE if is_recovering else timeouts.HOST_TIMEOUT
            try:
                handle = await self._client.start_workflow(
                    RunWorkflow.run,
                    RunRequest(assignment.id, address, queue, host_id, timeout, is_visit),
                    id=assignment.workflow_id,
                    task_queue=self._queue,
                    id_conflict_policy=policy.USE_EXISTING if may_exist else policy.TERMINATE_EXISTING,
                    execution_timeout=MAX_RUN_DURATION,
                    request_eager_start=True,
                    rpc_timeout=RPC_TIMEOUT,
                )
                assignment.workflow_run_id, may_exist = handle.result_run_id, True
                self._unstarted.discard(assignment)
                await anyio.sleep(1)  # most runners have connected by then, which saves a request
                with suppress(WorkflowFailureError):
                    await handle.result()
                if is_visit and self._failed_at < started_at:
                    return wait_scope.cancel()
            except TEMPORAL_ERRORS as error:
                self._unstarted.add(assignment)
                self._record_failure(error)
                await anyio.sleep(timeouts.HEARTBEAT_INTERVAL)

    async def terminate_workflow(self, assignment: Assignment) -> None:
        """Ignore failures: the coordinator refuses a runner with this assignment, which also ends the workflow."""
        if self._client:
            with anyio.move_on_after(timeouts.HEARTBEAT_INTERVAL, shield=True), suppress(*TEMPORAL_ERRORS):
                handle = self._client.get_workflow_handle(assignment.workflow_id, run_id=assignment.workflow_run_id)
                await handle.terminate(reason="The coordinator abandoned the run.")
