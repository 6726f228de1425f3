"""Finds and kills the processes that a spawn started: by session, ancestry and environment tag, never by name."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from signal import Signals

import anyio
import psutil
import structlog

TAG_VARIABLE = "BOARDMATE_PROCESS"
"""The environment variable that holds `<instance id>/<spawn id>`."""

_KILL_TIMEOUT = 10
_POLL_INTERVAL = 0.005

log = structlog.get_logger()


def list_sessions() -> dict[int, int]:
    """Return the session id of every other process, by pid."""
    sessions = {}
    for pid in psutil.pids():
        with suppress(OSError):
            sessions[pid] = os.getsid(pid)
    sessions.pop(os.getpid(), None)
    return sessions


def list_running(pids: Iterable[int]) -> set[psutil.Process]:
    running = set()
    for pid in pids:
        with suppress(psutil.Error):
            if is_running(process := psutil.Process(pid)):
                running.add(process)
    return running


def is_running(process: psutil.Process) -> bool:
    """Return False once `process` has exited. A zombie whose other threads still run counts as running."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def read_tag(process: psutil.Process) -> str | None:
    try:
        return process.environ().get(TAG_VARIABLE)
    except psutil.Error, OSError:
        return None


def add_descendants(roots: Iterable[psutil.Process], candidates: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Return `roots` and those of `candidates` that descend from one of them."""
    if not (pending := list(roots)):
        return set()
    children: dict[int, list[psutil.Process]] = {}
    for process in candidates:
        with suppress(psutil.Error):
            children.setdefault(process.ppid(), []).append(process)
    found = set()
    while pending:
        found.add(process := pending.pop())
        pending += children.pop(process.pid, ())
    return found


def find_instance_processes(instance: str) -> set[psutil.Process]:
    """Return the processes with a tag of `instance`, the members of the sessions they lead, and their descendants."""
    sessions = list_sessions()
    candidates = list_running(sessions)
    tagged = {process.pid for process in candidates if (read_tag(process) or "").startswith(f"{instance}/")}
    return add_descendants((each for each in candidates if {each.pid, sessions[each.pid]} & tagged), candidates)


def send_signal(processes: Iterable[psutil.Process], signal: Signals) -> None:
    """Send `signal` to `processes`. psutil skips one whose pid has been reused."""
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal)


async def kill_all(find: Callable[[], set[psutil.Process]], known: Collection[psutil.Process] = ()) -> None:
    """Kill `known` and what `find` returns until none is left, since a process may fork before it is killed."""
    remaining = set(known)
    with anyio.move_on_after(_KILL_TIMEOUT, shield=True) as timeout:
        while remaining := set(filter(is_running, remaining)) | find():
            send_signal(remaining, Signals.SIGKILL)
            await anyio.sleep(_POLL_INTERVAL)
    if timeout.cancelled_caught:
        log.warning("Processes are still running after SIGKILL.", pids=sorted(each.pid for each in remaining))
