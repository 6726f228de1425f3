"""File system operations on directories that git or an agent has written to."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runtime.domain.errors import WorkspaceError


@contextmanager
def convert_disk_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkspaceError(f"{operation} failed: {error}") from error


def delete_tree(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():  # tools such as Go leave directories that their owner may not write to
        with suppress(OSError):
            for _, names, _, parent in os.fwalk(path):
                for name in names:
                    if stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
                        os.chmod(name, 0o700, dir_fd=parent)
        shutil.rmtree(path, ignore_errors=True)


def delete_locks(git_dir: Path) -> None:
    """Delete the lock files that a killed git process left in `git_dir`, without following links."""
    with suppress(OSError):
        for _, directories, files, parent in os.fwalk(git_dir):
            directories[:] = [name for name in directories if name not in ("objects", "lfs")]
            for name in files:
                if name.endswith(".lock"):
                    os.unlink(name, dir_fd=parent)
