"""Reads how much memory, disk space and process ids the fleet can still get. It only reads cgroups."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from runtime.execution.limits.rules import Capacity

ENTRY_SIZE = 4096
"""The bytes that a file counts for at least, so that a size also bounds the number of inodes."""
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
"""For cgroup versions 2 and 1: the limit, the usage, and the keys of the page cache in `memory.stat`."""
_UNLIMITED = 2**62


class Host:
    def __init__(self, root: Path = Path("/")) -> None:
        """`root` contains `proc` and `sys`."""
        self._root = root
        cgroups = list(_list_cgroups(root))
        self._memory_cgroups = [
            (path, *files) for path in cgroups for files in _MEMORY_FILES if _has_limit(path / files[0])
        ]
        self._pid_cgroups = [path for path in cgroups if _has_limit(path / "pids.max")]

    def read_memory(self) -> Capacity:
        memory = psutil.virtual_memory()
        capacities = [Capacity(memory.total, memory.available)]
        for path, limit_name, usage_name, cache_keys in self._memory_cgroups:
            with suppress(OSError, ValueError):
                statistics = dict(line.split() for line in (path / "memory.stat").read_text().splitlines())
                cache_size = sum(int(statistics.get(key, 0)) for key in cache_keys)
                limit = _read_number(path / limit_name)
                capacities.append(Capacity(limit, limit - _read_number(path / usage_name) + cache_size))
        return min(capacities, key=lambda capacity: capacity.free)

    def read_processes(self) -> Capacity:
        """The kernel counts each thread as a process."""
        capacities = [Capacity(_UNLIMITED, _UNLIMITED)]
        with suppress(OSError, ValueError, IndexError):
            count = int((self._root / "proc/loadavg").read_text().split()[3].partition("/")[2])
            limit = min(_read_number(self._root / "proc/sys/kernel" / name) for name in ("pid_max", "threads-max"))
            capacities.append(Capacity(limit, limit - count))
        for path in self._pid_cgroups:
            with suppress(OSError, ValueError):
                limit = _read_number(path / "pids.max")
                capacities.append(Capacity(limit, limit - _read_number(path / "pids.current")))
        return min(capacities, key=lambda capacity: capacity.free)

    def read_disk(self, path: Path) -> tuple[Capacity, Capacity]:
        """Return the blocks and the inodes of the file system of `path`, both in bytes. Raise `OSError`."""
        status = os.statvfs(path)
        return (
            Capacity(status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize),
            Capacity(status.f_files * ENTRY_SIZE, status.f_favail * ENTRY_SIZE),
        )


def _read_number(path: Path) -> int:
    return int(path.read_bytes())


def _has_limit(path: Path) -> bool:
    try:
        return _read_number(path) < _UNLIMITED
    except OSError, ValueError:
        return False


def _list_cgroups(root: Path) -> Iterator[Path]:
    """Yield the directories of this process's cgroups and their ancestors. A container mounts only one of them."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory", "pids"):
                relative = Path(name.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / path for path in (relative, *relative.parents))
