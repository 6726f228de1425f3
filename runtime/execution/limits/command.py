"""The state of one monitored command, and how the samplers stop it."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from signal import Signals

from anyio.abc import Process

from runtime.domain.ports.executor import ProcessContext
from runtime.execution.process.table import ProcessEntry, list_trees, signal_tree

_CLOCK_TICK = 0.01
"""File times come from a clock that lags by up to this many seconds."""


@dataclass
class UsageEstimate:
    """Estimates whether a command has exceeded a limit, assuming that it caused all growth in the host's usage."""

    limit: int
    headroom: int
    growth: int = 0

    def add_growth(self, amount: int) -> None:
        self.growth = max(self.growth + amount, 0)

    @property
    def is_exhausted(self) -> bool:
        """True if a measurement is due. Small growth does not trigger one for a command just under its limit."""
        return self.growth > max(self.headroom, self.limit // 50)


class MonitoredCommand:
    def __init__(self, context: ProcessContext) -> None:
        self.context = context
        self.started_at = time.time() - _CLOCK_TICK
        self.device = os.lstat(context.workspace).st_dev
        """Of the disk that it fills. For an overlay, which has a device of its own, the workspace is a link."""
        limits = context.limits
        self.memory, self.disk, self.processes = (
            UsageEstimate(limit, limit) for limit in (limits.memory, limits.disk, limits.processes)
        )
        self.scanned_at: float | None = None
        """The monotonic time at which its files were last measured."""
        self.stop_reason: str | None = None
        self._supervisor: Process | None = None
        self._lock = threading.Lock()
        self.deletion_lock = threading.Lock()
        """Held from before its files are deleted in a disk shortage until `stop_reason` is set."""

    def attach(self, supervisor: Process) -> None:
        """`supervisor` is bubblewrap or the reaper, whose descendants are the command's processes."""
        self._supervisor = supervisor

    @property
    def pid(self) -> int | None:
        """The supervisor's pid. None before the command starts and after it exits, when another command may have it."""
        return self._supervisor.pid if self._supervisor and self._supervisor.returncode is None else None

    def send_signal(self, members: Sequence[ProcessEntry], signal: Signals) -> None:
        if pid := self.pid:
            signal_tree(pid, members, signal)

    def stop(self, reason: str, members: Sequence[ProcessEntry] | None = None) -> None:
        """Kill the processes. Only the first `reason` is kept. `members` defaults to a new listing."""
        with self._lock:
            self.stop_reason = self.stop_reason or reason
        self.send_signal(list_members([self])[self] if members is None else members, Signals.SIGKILL)


def list_members(commands: Sequence[MonitoredCommand]) -> dict[MonitoredCommand, list[ProcessEntry]]:
    pids = {command: command.pid for command in commands}
    trees = list_trees({pid for pid in pids.values() if pid})
    # A command that has exited during the listing may have passed its supervisor on to another.
    return {command: trees[pid] if pid and command.pid else [] for command, pid in pids.items()}
