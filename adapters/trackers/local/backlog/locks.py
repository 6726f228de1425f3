"""The locks that Backlog.md's program takes to edit a task and to allocate an id. All functions block.

A lock is a directory. Its holder keeps its modification time fresh, and any process may remove a stale one.
"""

import hashlib
import os
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

STALE_AGE = 10.0
TIMEOUT = 12.0
_POLL_INTERVAL = 0.005


def get_task_lock(root: Path, task_id: str) -> Path:
    return root / ".locks" / f"task-{task_id.lower()}"


def list_creation_locks(root: Path) -> list[Path]:
    """Return the locks for the project in `root`. In a git repository, Backlog.md 1 and 2 each use another."""
    locks = [root / ".locks" / "create"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = ["git", "-C", str(root), "rev-parse", "--path-format=absolute", "--git-common-dir", "--show-prefix"]
        output = subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT).stdout
        git_directory, project = output.splitlines()
        shared = Path(os.fsdecode(git_directory), "backlog.md", "locks")
        if os.access(git_directory, os.W_OK):
            locks += [shared / "create", shared / hashlib.sha256(project.rstrip(b"/")).hexdigest() / "create"]
    return locks


@contextmanager
def hold_locks(paths: Iterable[Path]) -> Iterator[None]:
    """Hold the locks at `paths`. Raise `TimeoutError` if one is not free within `TIMEOUT` seconds."""
    with ExitStack() as stack:
        for path in sorted(set(paths)):
            _acquire_lock(path)
            stack.callback(_release_lock, path)
        yield


def _acquire_lock(path: Path) -> None:
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with suppress(FileExistsError):
            return path.mkdir(parents=True)
        with suppress(FileNotFoundError):
            if abs(time.time() - path.stat().st_mtime) > STALE_AGE:
                path.rmdir()
                continue
        time.sleep(_POLL_INTERVAL)
    raise TimeoutError(f"another program holds the lock {path}")


def _release_lock(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.rmdir()
