"""Enforces the limit on disk space. Directory scans take seconds, so they have threads of their own."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from signal import Signals

from runtime.execution.limits import rules
from runtime.execution.limits.command import MonitoredCommand, list_members
from runtime.execution.limits.files import delete_files, measure_files
from runtime.execution.limits.host import Host

FIRST_SCAN_DELAY, PERIODIC_INTERVAL = 1.0, 5.0
"""The minimum seconds before a command's first periodic scan, and between two periodic scans."""
_PERIODIC_CPU_SHARE = 0.01


class DiskSampler:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._gauges: dict[int, list[rules.Gauge]] = {}
        """For blocks and inodes, by device."""
        self._scan_thread: threading.Thread | None = None
        self._shortage_thread: threading.Thread | None = None
        self._shortages: dict[int, rules.Capacity] = {}
        """The shortages that wait for `_shortage_thread`, by device."""
        self._next_periodic_at = 0.0

    def sample(self, commands: Sequence[MonitoredCommand]) -> None:
        running = [command for command in commands if not command.stop_reason]
        for device in {command.device for command in running}:
            self._update_gauges(device, [command for command in running if command.device == device])
        if self._shortages and not _is_alive(self._shortage_thread):
            device, capacity = self._shortages.popitem()
            candidates = [command for command in running if command.device == device]
            self._shortage_thread = _start_thread(
                partial(_stop_largest_writer, candidates, capacity, self._gauges[device][0].capacity)
            )
        if not _is_alive(self._scan_thread) and (command := self._select_next_scan(running)):
            self._scan_thread = _start_thread(partial(self._check_limit, command))

    def _update_gauges(self, device: int, commands: Sequence[MonitoredCommand]) -> None:
        capacities = None
        for command in commands:
            with suppress(OSError):  # its workspace has been removed
                capacities = capacities or self._host.read_disk(command.context.workspace)
        if capacities is None:
            return
        gauges = self._gauges.setdefault(device, [rules.Gauge("disk", capacity) for capacity in capacities])
        for gauge, capacity in zip(gauges, capacities, strict=True):
            gauge.update(capacity)
            if gauge.is_low:
                self._shortages[device] = capacity
        for command in commands:
            command.disk.add_growth(max((gauge.growth for gauge in gauges), key=abs))

    def _select_next_scan(self, commands: Sequence[MonitoredCommand]) -> MonitoredCommand | None:
        now = time.monotonic()
        due = [command for command in commands if command.disk.is_exhausted]
        if not due and now >= self._next_periodic_at:
            due = [command for command in commands if _is_periodic_scan_due(command, now)]
        return min(due, key=lambda command: command.scanned_at or 0, default=None)

    def _check_limit(self, command: MonitoredCommand) -> None:
        command.disk.growth = 0
        usage = measure_files(command.context, list_members([command])[command], command.started_at)
        command.scanned_at = time.monotonic()
        self._next_periodic_at = command.scanned_at + time.thread_time() / _PERIODIC_CPU_SHARE
        _enforce_limit(command, usage)


def is_final_check_due(command: MonitoredCommand, before: rules.Capacity, after: rules.Capacity) -> bool:
    """Return True if `command`, which has exited, may have passed its limit or filled the disk unobserved."""
    return before.free - after.free > command.disk.limit or _is_filled(before, after)


def check_after_exit(command: MonitoredCommand, before: rules.Capacity, after: rules.Capacity) -> None:
    """`before` and `after` are the disk's capacity at the start and at the end of `command`."""
    usage = measure_files(command.context, (), command.started_at)
    if _is_filled(before, after) and usage.written >= (before.free - after.free) // 2:
        _stop_for_shortage(command, usage, after, after)
    _enforce_limit(command, usage)


def _is_filled(before: rules.Capacity, after: rules.Capacity) -> bool:
    is_low = after.free < min(rules.get_reserve("disk", after), before.free * 3 // 4)
    return is_low and before.free - after.free >= rules.get_min_stop_usage("disk", after)


def _enforce_limit(command: MonitoredCommand, usage: rules.DiskUsage) -> None:
    command.disk.headroom = rules.get_disk_headroom(usage, command.disk.limit)
    if command.disk.headroom < 0:
        command.stop(rules.describe_excess("disk", usage.total, command.disk.limit, rules.describe_entries(usage)))


def _stop_largest_writer(
    commands: Sequence[MonitoredCommand], capacity: rules.Capacity, blocks: rules.Capacity
) -> None:
    """Stop the command that wrote the most. `capacity` is the one that is low: `blocks`, or the inodes.

    Each command is suspended until it has been measured, since a writer could fill the disk during the scans.
    """
    min_usage = rules.get_min_stop_usage("disk", capacity)
    trees = list_members(commands)
    usages: dict[MonitoredCommand, rules.DiskUsage] = {}
    try:
        for command, members in trees.items():
            command.send_signal(members, Signals.SIGSTOP)
        for command, members in trees.items():
            usage = usages[command] = measure_files(command.context, members, command.started_at)
            if usage.recent < min_usage:
                command.send_signal(members, Signals.SIGCONT)
        recent = {command: usage.recent for command, usage in usages.items()}
        written = {command: usage.written for command, usage in usages.items()}
        largest = rules.select_largest_consumer(recent, min_usage) or rules.select_largest_consumer(written, min_usage)
        if largest:
            _stop_for_shortage(largest, usages[largest], capacity, blocks)
    finally:
        for command, members in trees.items():
            command.send_signal(members, Signals.SIGCONT)


def _stop_for_shortage(
    command: MonitoredCommand, usage: rules.DiskUsage, capacity: rules.Capacity, blocks: rules.Capacity
) -> None:
    """Delete large files and stop `command`.

    Without the deletion, the fleet might be unable to record the failure, and the next writer would be stopped.
    """
    with command.deletion_lock:
        deleted = delete_files(command.context, rules.select_deletions(usage, blocks))
        command.stop(rules.describe_shortage("disk", usage.total, capacity, rules.describe_entries(usage, deleted)))


def _is_periodic_scan_due(command: MonitoredCommand, now: float) -> bool:
    if command.scanned_at is None:
        return time.time() - command.started_at >= FIRST_SCAN_DELAY
    return now - command.scanned_at >= PERIODIC_INTERVAL


def _is_alive(thread: threading.Thread | None) -> bool:
    return thread is not None and thread.is_alive()


def _start_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, name="disk-scanner", daemon=True)
    thread.start()
    return thread
