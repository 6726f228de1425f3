"""Enforces the limits on memory and processes."""

import time
from collections.abc import Mapping, Sequence
from signal import Signals

from runtime.execution.limits import rules
from runtime.execution.limits.command import MonitoredCommand, list_members
from runtime.execution.limits.host import Host
from runtime.execution.limits.memory import list_tmpfs_mounts, measure_memory
from runtime.execution.process.table import ProcessEntry, raise_oom_scores

PERIODIC_INTERVAL = 1.0
"""The minimum seconds between two periodic measurements."""
_PERIODIC_CPU_SHARE, _TRIGGERED_CPU_SHARE = 0.01, 0.2

type Trees = Mapping[MonitoredCommand, Sequence[ProcessEntry]]


class ProcessSampler:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._memory = rules.Gauge("memory", host.read_memory())
        self._processes = rules.Gauge("processes", host.read_processes())
        self._next_periodic_at = time.monotonic() + PERIODIC_INTERVAL / 4
        self._next_triggered_at = 0.0
        """The earliest time for a measurement that the host's growth triggers."""
        self._known_pids: set[int] = set()

    def sample(self, commands: Sequence[MonitoredCommand]) -> None:
        self._memory.update(self._host.read_memory())
        self._processes.update(self._host.read_processes())
        for command in commands:
            command.memory.add_growth(self._memory.growth)
            command.processes.add_growth(self._processes.growth)
        now, cpu_time = time.monotonic(), time.thread_time()
        is_low, is_periodic = self._memory.is_low or self._processes.is_low, now >= self._next_periodic_at
        if is_low or is_periodic:
            due = list(commands)
        else:
            due = [command for command in commands if command.stop_reason or self._is_triggered(command, now)]
        if not due:
            return
        self._check_trees(list_members(due))
        cost = time.thread_time() - cpu_time
        self._next_triggered_at = now + cost / _TRIGGERED_CPU_SHARE
        if is_periodic:
            self._next_periodic_at = now + max(PERIODIC_INTERVAL, cost / _PERIODIC_CPU_SHARE)

    def _is_triggered(self, command: MonitoredCommand, now: float) -> bool:
        return now >= self._next_triggered_at and (command.memory.is_exhausted or command.processes.is_exhausted)

    def _check_trees(self, trees: Trees) -> None:
        for command, members in trees.items():
            if command.stop_reason:  # a process may have left its group while the others were killed
                command.send_signal(members, Signals.SIGKILL)
            else:
                self._check_process_count(command, members)
        host_devices = list_tmpfs_mounts("self").keys()
        if self._processes.is_low:
            counts = {command: sum(member.thread_count for member in members) for command, members in trees.items()}
            self._stop_largest("processes", self._processes.capacity, counts)
        min_usage = rules.get_min_stop_usage("memory", self._memory.capacity)
        sizes = {}
        for command, members in trees.items():
            limit = command.memory.limit
            usage = measure_memory(members, host_devices, min(min_usage, limit) if self._memory.is_low else limit)
            sizes[command] = usage.total
            command.memory.headroom, command.memory.growth = limit - usage.total, 0
            if usage.total > limit:
                command.stop(
                    rules.describe_excess("memory", usage.total, limit, rules.describe_temporary_files(usage.files))
                )
        if self._memory.is_low:
            self._stop_largest("memory", self._memory.capacity, sizes)
        pids = {member.pid for members in trees.values() for member in members}
        raise_oom_scores(pids - self._known_pids)
        self._known_pids = pids

    def _check_process_count(self, command: MonitoredCommand, members: Sequence[ProcessEntry]) -> None:
        limit = command.processes.limit
        command.processes.headroom, command.processes.growth = limit - len(members), 0
        if len(members) > limit:
            command.stop(rules.describe_excess("processes", len(members), limit), members)

    def _stop_largest(
        self, resource: rules.Resource, capacity: rules.Capacity, usages: Mapping[MonitoredCommand, int]
    ) -> None:
        """Stop the largest consumer. If it is already stopped, it is about to free `resource`, so stop no other."""
        if largest := rules.select_largest_consumer(usages, rules.get_min_stop_usage(resource, capacity)):
            largest.stop(rules.describe_shortage(resource, usages[largest], capacity))
