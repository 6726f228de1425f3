"""Which processes have run in a state directory.

A copy of the directory has the same instance id, so the id alone does not show that a status issue is this
directory's own. Each process therefore has an id too, and a copy does not inherit the ids of the original's.
"""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from runtime.domain.errors import SettingsError
from runtime.state.store.directory import read_instance_id

FILE_NAME = "lineage.json"
MAX_PROCESSES = 256


class Lineage(Struct, frozen=True, kw_only=True):
    process_ids: tuple[str, ...] = ()
    """Oldest first. The last is the running process's."""
    tag: str = ""
    """The instance id, with a suffix in a copy. It names what a copy must not share: process tags and pool runs."""
    inode: int = 0
    """Of the `instance` file. It, `ctime_ns`, `host` and `path` tell where the directory was at the last start."""
    ctime_ns: int = 0
    """No copy preserves it, and a file system that numbers its inodes at each mount does."""
    host: str = ""
    path: str = ""


def read_lineage(directory: Path, instance: str) -> Lineage:
    """Return the lineage of `directory`, which has no processes if the directory is new or a copy."""
    with suppress(OSError, ValueError):
        stored = msgspec.json.decode((directory / FILE_NAME).read_bytes(), type=Lineage)
        if not stored.tag.startswith(instance):  # the `instance` file was deleted, perhaps in a copy
            return Lineage(tag=instance)
        if _is_copy(stored, directory, instance):
            return Lineage(tag=f"{instance}-{secrets.token_hex(4)}")
        return stored
    return Lineage(tag=instance)


def register_process(directory: Path, instance: str) -> Lineage:
    """Add a new process id to the lineage of `directory`, which the caller has locked, and return the result."""
    previous, temporary_path = read_lineage(directory, instance), directory / f"{FILE_NAME}.tmp"
    try:
        status = (directory / "instance").stat()
        lineage = Lineage(
            process_ids=(*previous.process_ids, secrets.token_hex(4))[-MAX_PROCESSES:],
            tag=previous.tag,
            inode=status.st_ino,
            ctime_ns=status.st_ctime_ns,
            host=socket.gethostname(),
            path=directory.absolute().as_uri(),
        )
        with temporary_path.open("wb") as file:
            file.write(msgspec.json.encode(lineage))
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(directory / FILE_NAME)
    except OSError as error:
        raise SettingsError(f"state_dir: {directory} cannot be used ({error.strerror}).") from None
    return lineage


def _is_copy(stored: Lineage, directory: Path, instance: str) -> bool:
    """Return True if the original may still exist. A move to another file system changes the inode too."""
    original = Path.from_uri(stored.path)
    if stored.host == socket.gethostname() and read_instance_id(original) == instance:
        return not (original / "instance").samefile(directory / "instance")
    status = (directory / "instance").stat()
    is_same_file = stored.inode == status.st_ino or stored.ctime_ns == status.st_ctime_ns
    return stored.host != socket.gethostname() and not is_same_file
