"""The Temporal workflow and connection. A `RunRequest` is the only payload in a workflow's history."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import anyio
from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError, TLSConfig
from temporalio.worker import Worker

from adapters.executors.temporal.options import Options
from adapters.executors.temporal.timeouts import HEARTBEAT_TIMEOUT
from runtime.api import SettingsError

ACTIVITY_NAME = "boardmate-stay"
TEMPORAL_ERRORS = (RPCError, RuntimeError, TimeoutError)
"""The library reports a failed connection, and a failed worker, as a `RuntimeError`."""
MAX_RUN_DURATION = timedelta(days=30)
RPC_TIMEOUT = timedelta(seconds=10)
_SHARED_QUEUE_RETRY = RetryPolicy(timedelta(seconds=0.5), maximum_interval=timedelta(seconds=2), maximum_attempts=100)


@dataclass(frozen=True)
class RunRequest:
    """Its field names are stored in workflow histories."""

    booking: str
    """The `Assignment.id`. It grants no access without the token."""
    coordinator: str
    queue: str
    host: str
    """The id of the host that has the workspace, or empty."""
    host_wait: float
    visit: bool
    """True for a push or a cleanup: it starts no agent, takes no slot, and can run only on `host`."""


def format_host_queue(queue: str, host: str) -> str:
    return f"{queue}@{host}"


@workflow.defn(name="boardmate-run", sandboxed=False)
class RunWorkflow:
    @workflow.run
    async def run(self, request: RunRequest) -> None:
        if request.host:
            timeout, no_retry = timedelta(seconds=request.host_wait), RetryPolicy(maximum_attempts=1)
            try:
                queue = format_host_queue(request.queue, request.host)
                return await _execute_activity(
                    request, task_queue=queue, schedule_to_start_timeout=timeout, retry_policy=no_retry
                )
            except ActivityError:
                if request.visit:
                    return None
        return await _execute_activity(request, task_queue=request.queue, retry_policy=_SHARED_QUEUE_RETRY)


async def _execute_activity(request: RunRequest, **options: Any) -> None:
    timeout = timedelta(seconds=HEARTBEAT_TIMEOUT)
    await workflow.execute_activity(
        ACTIVITY_NAME, request, start_to_close_timeout=MAX_RUN_DURATION, heartbeat_timeout=timeout, **options
    )


class TemporalConnector:
    """Reads the TLS files on construction, so that an invalid setting fails at start-up."""

    def __init__(self, name: str, options: Options) -> None:
        self._options = options
        try:
            files = (options.ca_file, options.cert_file, options.key_file)
            ca, cert, key = (path.read_bytes() if path else None for path in files)
        except OSError as error:
            raise SettingsError(f"executors.{name}: {error.filename} cannot be read ({error.strerror}).") from None
        if bool(cert) != bool(key):
            raise SettingsError(f"executors.{name}.cert_file and key_file go together; set both or neither.")
        uses_tls = bool(options.api_key or ca or cert) if options.tls is None else options.tls
        self._tls = uses_tls and TLSConfig(server_root_ca_cert=ca, client_cert=cert, client_private_key=key)
        self._runtime: Runtime | None = None

    async def connect(self, identity: str) -> Client:
        options = self._options
        # The library's own logger would print each failed poll, without masking secrets.
        self._runtime = self._runtime or Runtime(telemetry=TelemetryConfig(logging=None))
        with anyio.fail_after(RPC_TIMEOUT.total_seconds()):
            return await Client.connect(
                options.address,
                namespace=options.namespace,
                api_key=options.api_key or None,
                tls=self._tls,
                identity=identity,
                runtime=self._runtime,
            )

    def describe_outage(self, error: Exception) -> str:
        cause = " ".join(str(error).split())[:300] or "no response"
        return f"Temporal at {self._options.address} cannot be used ({cause})."


@asynccontextmanager
async def run_worker(worker: Worker) -> AsyncIterator[asyncio.Task[None]]:
    """Run `worker` in an asyncio task, because its shutdown awaits, which a cancelled scope would prevent."""
    task = asyncio.create_task(worker.run())
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        yield task
    finally:
        task.cancel()
        with anyio.move_on_after(3, shield=True):
            await asyncio.wait([task])
