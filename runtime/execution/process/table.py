"""Lists and signals the processes of supervised commands."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from signal import Signals
from typing import NamedTuple

import psutil

_PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")
_OOM_SCORE = b"500"


class ProcessEntry(NamedTuple):
    pid: int
    parent: int
    group: int
    thread_count: int
    resident_size: int


def list_trees(leaders: Collection[int], other_sessions: Collection[int] = ()) -> dict[int, list[ProcessEntry]]:
    """Return the descendants of each of `leaders`. A leader is a supervisor, which inherits orphaned processes.

    It leads a session, so no descendant is in the kernel's session 0, in this process's, or in `other_sessions`.
    """
    children: dict[int, list[ProcessEntry]] = {}
    for entry in (
        read_proc_table({0, os.getsid(0), *other_sessions}) if sys.platform == "linux" else read_portable_table()
    ):
        children.setdefault(entry.parent, []).append(entry)
    trees = {leader: children.pop(leader, []) for leader in leaders}
    for members in trees.values():
        for member in members:  # the list grows during the loop
            members.extend(children.pop(member.pid, ()))
    return trees


def read_proc_table(skipped_sessions: Collection[int] = ()) -> Iterator[ProcessEntry]:
    """This reads one file for each process, which takes a tenth of the time that psutil needs."""
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            if os.getsid(int(name)) in skipped_sessions:
                continue
            descriptor = os.open(f"/proc/{name}/stat", os.O_RDONLY)
            try:
                fields = os.read(descriptor, 4096).rpartition(b")")[2].split(maxsplit=22)
            finally:
                os.close(descriptor)
            yield ProcessEntry(int(name), int(fields[1]), int(fields[2]), int(fields[17]), int(fields[21]) * _PAGE_SIZE)
        except OSError, IndexError:  # the process has exited
            continue


def read_portable_table() -> Iterator[ProcessEntry]:
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            yield ProcessEntry(pid, process.ppid(), os.getpgid(pid), process.num_threads(), process.memory_info().rss)


def signal_tree(leader: int, members: Sequence[ProcessEntry], signal: Signals) -> None:
    """Signal `members`, but not `leader`. The signal to a group also reaches what was forked after the listing."""
    for group in {member.group for member in members} - {leader, os.getpgrp(), 0}:
        with suppress(OSError):
            os.killpg(group, signal)
    for member in members:
        with suppress(OSError):
            os.kill(member.pid, signal)


def raise_oom_scores(pids: Iterable[int]) -> None:
    """Make the kernel kill `pids` before the fleet if memory runs out between two samples."""
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "r+b", buffering=0) as file:
            if int(file.read()) < int(_OOM_SCORE):
                file.write(_OOM_SCORE)
