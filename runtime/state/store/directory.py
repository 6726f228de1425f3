"""The state directory: its lock, its instance id, and the database file."""

import fcntl
import os
import re
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import structlog

from runtime.domain.errors import SettingsError, StateDirectoryLocked
from runtime.state.store.database import get_sql
from runtime.state.store.integrity import find_corruption

DATABASE = "state.db"
RESERVED_BYTES = 64 * 2**20
log = structlog.get_logger()


def is_disk_full(directory: Path) -> bool:
    """Return True if less than 64 MB, or 2% if that is smaller, is free. A failed write often frees a little."""
    try:
        disk = shutil.disk_usage(directory)
    except OSError:
        return False
    return disk.free < min(RESERVED_BYTES, disk.total / 50)


@contextmanager
def lock_directory(directory: Path) -> Iterator[str]:
    """Lock `directory` for this process, and yield its instance id.

    The id is stored outside the database, so that a fleet whose database is lost still recognises its own claims.
    """
    with ExitStack() as stack:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = stack.enter_context((directory / "instance").open("a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_disk_full(directory):
                raise SettingsError(f"state_dir: the disk that holds {directory} is full; free some space.")
            if not (instance := read_instance_id(directory)):
                is_corrupt = bool((directory / "instance").read_bytes().strip())
                instance = (_recover_instance(directory) if is_corrupt else None) or secrets.token_hex(6)
                file.truncate(0)
                (directory / ".gitignore").write_text("*\n")
                file.write(instance.encode())
                os.fsync(file.fileno())
        except BlockingIOError:
            raise StateDirectoryLocked(
                f"state_dir: another fleet is running in {directory}; stop it or name another."
            ) from None
        except OSError as error:
            raise SettingsError(f"state_dir: {directory} cannot be used ({error.strerror}).") from None
        yield instance


def prepare_database(directory: Path) -> Path:
    """Return the database's path. A corrupt file is renamed first, and the state is rebuilt from the board."""
    path = directory / DATABASE
    if defect := find_corruption(path):
        prefix = _make_corrupt_prefix()
        for file in directory.glob(f"{DATABASE}*"):
            file.rename(directory / (prefix + file.name))
        log.error(
            f"{path} is corrupt: {defect}. It is kept as {prefix}{DATABASE}, and the state is rebuilt from the board."
        )
    return path


def read_instance_id(directory: Path) -> str:
    """Return the instance id, without locking. It is empty if the `instance` file is missing or corrupt."""
    try:
        content = (directory / "instance").read_bytes().strip()
    except OSError:
        return ""
    return content.decode() if re.fullmatch(rb"[!-~]+", content) else ""


def _recover_instance(directory: Path) -> str | None:
    """Set the corrupt `instance` file aside, and return the id that the database has, if it is sound."""
    path, database, row = directory / "instance", directory / DATABASE, None
    copy = path.copy(directory / f"{_make_corrupt_prefix()}instance")  # not renamed, because the lock is on the file
    if database.exists() and not find_corruption(database):
        with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection:
            row = connection.execute(get_sql("instance_copy")).fetchone()
    outcome = f"the id is restored from {DATABASE}" if row else "the fleet starts with a new instance id"
    log.error(f"{path} is corrupt. It is kept as {copy.name}, and {outcome}.")
    return str(row[0]) if row else None


def _make_corrupt_prefix() -> str:
    return f"corrupt-{time.strftime('%Y%m%d-%H%M%S')}-"
