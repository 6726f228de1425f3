"""The one sampler thread of a fleet or a runner. It exists only while a command runs.

Each sample reads a few host-wide counters, whatever the number of commands. A command's own processes and files are
measured only if the host's growth could have taken it over a limit, and otherwise within a small share of one CPU.
It is a thread so that a busy event loop does not delay it.
"""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import anyio.to_thread
import structlog

from runtime.domain.errors import AgentError, LimitExceeded
from runtime.domain.ports.executor import ProcessContext
from runtime.execution.limits.command import MonitoredCommand
from runtime.execution.limits.disk_sampler import DiskSampler, check_after_exit, is_final_check_due
from runtime.execution.limits.host import Host
from runtime.execution.limits.process_sampler import ProcessSampler
from runtime.execution.limits.rules import Capacity

SAMPLE_INTERVAL = 0.05
log = structlog.get_logger()


class ResourceMonitor:
    def __init__(self, host: Host | None = None) -> None:
        self._host = host
        self._commands: list[MonitoredCommand] = []
        self._changed = threading.Condition()
        self._is_sampling = False

    @asynccontextmanager
    async def watch(self, context: ProcessContext) -> AsyncIterator[MonitoredCommand]:
        """Supervise the process that the block attaches. If it was stopped, end the block with `LimitExceeded`."""
        host = self._host = self._host or Host()
        try:
            command, disk = MonitoredCommand(context), host.read_disk(context.workspace)[0]
        except OSError as error:
            raise AgentError(f"the workspace {context.workspace} cannot be used: {error.strerror}") from error
        self._register(command, host)
        try:
            try:
                yield command
            finally:
                self._unregister(command)
                await _finish_command(command, host, disk)
        except Exception:
            if command.stop_reason is None:  # otherwise the error is a consequence of the kill
                raise
        if command.stop_reason:
            raise LimitExceeded(command.stop_reason)

    def _register(self, command: MonitoredCommand, host: Host) -> None:
        with self._changed:
            if not self._is_sampling:
                threading.Thread(target=self._run_samplers, args=(host,), name="resource-monitor", daemon=True).start()
                self._is_sampling = True
            self._commands.append(command)

    def _unregister(self, command: MonitoredCommand) -> None:
        with self._changed:
            self._commands.remove(command)
            if not self._commands:
                self._changed.notify()

    def _run_samplers(self, host: Host) -> None:
        samplers: list[ProcessSampler | DiskSampler] = []
        has_failed, timeout = False, 0.0
        while commands := self._wait_for_sample(timeout):
            timeout = SAMPLE_INTERVAL
            try:
                samplers = samplers or [ProcessSampler(host), DiskSampler(host)]
                for sampler in samplers:
                    sampler.sample(commands)
            except Exception:  # such as a lack of descriptors or threads, when the limits are needed most
                if not has_failed:
                    log.exception("Resource usage could not be sampled; trying again.")
                has_failed = True

    def _wait_for_sample(self, timeout: float) -> list[MonitoredCommand]:
        """Return the commands after `timeout` seconds, or at once when there is none, which ends the thread."""
        with self._changed:
            self._changed.wait_for(lambda: not self._commands, timeout)
            self._is_sampling = bool(self._commands)
            return list(self._commands)


async def _finish_command(command: MonitoredCommand, host: Host, before: Capacity) -> None:
    with suppress(OSError), anyio.CancelScope(shield=True):
        after = host.read_disk(command.context.workspace)[0]
        if command.stop_reason is None and is_final_check_due(command, before, after):
            await anyio.to_thread.run_sync(check_after_exit, command, before, after)
        while command.deletion_lock.locked():  # the deletion has hidden the shortage from the check above
            await anyio.sleep(SAMPLE_INTERVAL)
    if command.stop_reason:
        variables = command.context.variables
        log.warning(
            command.stop_reason,
            agent=variables.get("BOARDMATE_AGENT"),
            item=variables.get("BOARDMATE_ITEM"),
            workspace=str(command.context.workspace),
        )
