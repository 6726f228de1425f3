"""One executor's logins in the state directory.

`logins.json` has the recent versions of each file. `leases/` names each home that has copies, so that a renewal is
still found after a crash. `home/` is for a login of the fleet's own, which only the operator writes.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from runtime.execution.names import compute_digest

_VERSION_COUNT = 16


class Login(Struct, frozen=True, kw_only=True):
    versions: tuple[bytes, ...]
    """The current one is last. The others identify stale copies, and the publish gate looks for their tokens."""
    written_at: int
    """The file time of the current version, in nanoseconds."""
    source_digest: str
    """The digest of the operator's file when it was last read. A different value means a new login."""

    def add_version(self, content: bytes, written_at: int) -> Login:
        versions = (*(version for version in self.versions if version != content), content)
        return msgspec.structs.replace(self, versions=versions[-_VERSION_COUNT:], written_at=written_at)


def get_login_directory(state_dir: Path, executor: str) -> Path:
    return state_dir / "logins" / executor


class LoginStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / "logins.json"
        self.fleet_home = directory / "home"
        self._leases = directory / "leases"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other threads and processes: `boardmate doctor` may run beside the fleet."""
        if not self._leases.exists():
            self._create_directories()
        with open(self.directory / "lock", "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _create_directories(self) -> None:
        """The state directory, which is often inside a checkout, may not exist yet."""
        for directory in (self.directory.parent.parent, self.directory.parent, self.directory):
            directory.mkdir(0o700, parents=True, exist_ok=True)
        (self.directory / ".gitignore").write_text("*\n")
        self._leases.mkdir(0o700, exist_ok=True)

    def read(self) -> dict[str, Login]:
        """Return the logins by path. A damaged file counts as empty, so the operator's logins are used again."""
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=dict[str, Login])
        except FileNotFoundError, msgspec.DecodeError:
            return {}

    def write(self, logins: dict[str, Login]) -> None:
        temporary_path = self.path.with_suffix(".new")
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(msgspec.json.encode(logins))
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self.path)

    def add_lease(self, home: Path) -> None:
        with suppress(FileExistsError):
            (self._leases / compute_digest(str(home))).symlink_to(home)

    def remove_lease(self, home: Path) -> None:
        (self._leases / compute_digest(str(home))).unlink(missing_ok=True)

    def list_leases(self) -> list[Path]:
        return [lease.readlink() for lease in self._leases.iterdir() if lease.is_symlink()]
