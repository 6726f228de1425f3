"""Measures the files of a workspace and its home, following no link."""

import heapq
import os
import stat
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from runtime.domain.ports.executor import ProcessContext
from runtime.execution.limits.host import ENTRY_SIZE
from runtime.execution.limits.memory import FileId, list_deleted_files
from runtime.execution.limits.rules import DiskUsage
from runtime.execution.process.files import delete_inside
from runtime.execution.process.table import ProcessEntry

_HOME_PREFIX = "~/"
_RECENT_PERIOD = 60
_LARGE_FILE_SIZE = 4_000_000
"""A smaller file is never deleted, since it may be source code that exists nowhere else."""
_LARGE_FILE_COUNT = 64


def measure_files(context: ProcessContext, members: Sequence[ProcessEntry], started_at: float) -> DiskUsage:
    """Count allocated blocks, and a file with several names once. `started_at` is the command's wall-clock start."""
    recent_since = max(started_at, time.time() - _RECENT_PERIOD)
    written = recent = 0
    entries: Counter[str] = Counter()
    large_files: list[tuple[int, str]] = []
    seen: set[FileId] = set()
    for entry, path, status in _list_files(context, members):
        if status.st_nlink != 1:
            if (file_id := (status.st_dev, status.st_ino)) in seen:
                continue
            seen.add(file_id)
        size = max(status.st_blocks * 512, ENTRY_SIZE)
        entries[entry] += size
        if status.st_ctime < started_at:
            continue
        written += size
        recent += size if status.st_ctime >= recent_since else 0
        if size >= _LARGE_FILE_SIZE and path and _is_deletable(path, status, started_at):
            heapq.heappush(large_files, (size, path))
            if len(large_files) > _LARGE_FILE_COUNT:
                heapq.heappop(large_files)
    return DiskUsage(
        total=entries.total(),
        written=written,
        recent=recent,
        entries=dict(entries.most_common(10)),
        large_files={path: size for size, path in large_files},
    )


def delete_files(context: ProcessContext, names: Sequence[str]) -> list[str]:
    """Delete `names`, which are keys of `DiskUsage.large_files`, and return those that were deleted."""
    deleted = []
    for name in names:
        root = context.home if name.startswith(_HOME_PREFIX) else context.workspace
        with suppress(OSError):
            delete_inside(root, PurePath(name.removeprefix(_HOME_PREFIX)))
            deleted.append(name)
    return deleted


def _is_deletable(path: str, status: os.stat_result, started_at: float) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_mtime >= started_at and ".git" not in path.split("/")


def _list_files(
    context: ProcessContext, members: Sequence[ProcessEntry]
) -> Iterator[tuple[str, str | None, os.stat_result]]:
    """Yield each file's top-level name, its path if it has one, and its status."""
    yield from _walk_tree(context.workspace, "./")
    if context.home != context.workspace:
        yield from _walk_tree(context.home, _HOME_PREFIX)
    with suppress(OSError):
        device = os.stat(context.workspace).st_dev
        for _, status in list_deleted_files(members):
            if status.st_dev == device:
                yield "deleted files that were still open", None, status


def _walk_tree(root: Path, prefix: str) -> Iterator[tuple[str, str, os.stat_result]]:
    try:
        root_status = os.stat(root)
    except OSError:
        return
    pending: list[tuple[str | None, str, int]] = [(None, "", root_status.st_ino)]
    while pending:
        entry, directory, inode = pending.pop()
        for name, status in _read_directory(f"{root}/{directory}", (root_status.st_dev, inode)):
            top_level_name = entry or prefix + name
            if stat.S_ISDIR(status.st_mode):
                pending.append((top_level_name, f"{directory}{name}/", status.st_ino))
            yield top_level_name, f"{prefix}{directory}{name}", status


def _read_directory(path: str, expected: FileId) -> Iterator[tuple[str, os.stat_result]]:
    """Yield nothing if `path` is a mount point, or has been replaced with a link since it was listed."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_DIRECTORY)
        try:
            if ((status := os.fstat(descriptor)).st_dev, status.st_ino) == expected:
                with os.scandir(descriptor) as children:
                    for child in children:
                        try:
                            yield child.name, child.stat(follow_symlinks=False)
                        except FileNotFoundError:
                            continue
        finally:
            os.close(descriptor)
