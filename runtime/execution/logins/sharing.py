"""Copies an executor's logins to the homes of its commands, and propagates each renewal.

Each home gets copies, because agents replace a login by renaming, which a file that is bind-mounted does not allow.
"""

import hashlib
import os
import threading
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import BinaryIO, NamedTuple

import anyio
import anyio.to_thread
import structlog
from msgspec.structs import replace

from runtime.domain.errors import AgentError
from runtime.execution.layers import get_changed_files
from runtime.execution.logins import rules
from runtime.execution.logins.store import Login, LoginStore
from runtime.execution.process.files import delete_inside, get_file_version, open_inside, write_inside

MAX_LOGIN_SIZE = 2**18
POLL_INTERVAL = 0.1
log = structlog.get_logger()


class _Snapshot(NamedTuple):
    content: bytes
    status: os.stat_result


@dataclass
class _Lease:
    """The copies in one home."""

    names: set[PurePath] = field(default_factory=set)
    command_count: int = 0
    contents: dict[PurePath, bytes] = field(default_factory=dict)
    """The last current version that each copy had."""


class SharedLogins:
    """The only writer of one executor's `LoginStore` in this process."""

    def __init__(self, directory: Path) -> None:
        self._store = LoginStore(directory)
        self._leases: dict[Path, _Lease] = {}
        self._changed = threading.Condition()
        self._is_polling = False

    @asynccontextmanager
    async def lease_files(self, home: Path, names: Sequence[PurePath]) -> AsyncIterator[None]:
        """Keep the files `names` in `home` up to date during the block. They are removed when no block needs them."""
        try:
            try:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(self._acquire_lease, home, names)
            except OSError as error:
                raise AgentError(
                    f"the login files could not be copied to the item's home directory: {error}"
                ) from error
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._release_lease, home)

    def _acquire_lease(self, home: Path, names: Sequence[PurePath]) -> None:
        with self._changed:
            lease = self._leases.setdefault(home, _Lease())
            lease.names.update(names)
            lease.command_count += 1
            with self._store.lock():
                logins = self._collect_logins(home)
                self._store.add_lease(home)
                self._update_copies(home, logins)
            if not self._is_polling:
                threading.Thread(target=self._poll_files, name="login-poller", daemon=True).start()
                self._is_polling = True

    def _release_lease(self, home: Path) -> None:
        with self._changed:
            lease = self._leases[home]
            lease.command_count -= 1
            try:
                with self._store.lock():
                    self._sync_logins()
                    if not lease.command_count:
                        for name in lease.contents:
                            with suppress(OSError):  # the agent has put a link in place of its directory
                                delete_inside(home, name)
                        self._store.remove_lease(home)
            except OSError as error:  # the copies and the lease remain, so a renewal is collected later
                log.warning(f"The logins in {self._store.directory} could not be updated: {error}")
            if not lease.command_count:
                del self._leases[home]
                self._changed.notify()

    def _poll_files(self) -> None:
        shared_state = None
        with self._changed:
            while not self._changed.wait_for(lambda: not self._leases, POLL_INTERVAL):
                if (state := list(map(get_file_version, self._list_watched_paths()))) != shared_state:
                    with (
                        suppress(OSError),
                        self._store.lock(),
                    ):  # the next poll tries again, and `_release_lease` logs it
                        self._sync_logins()
                        shared_state = state
            self._is_polling = False

    def _list_names(self) -> list[PurePath]:
        return sorted({name for lease in self._leases.values() for name in lease.names})

    def _list_watched_paths(self) -> Iterable[str]:
        yield str(self._store.path)
        yield from (f"{root}/{name}" for root in (self._store.fleet_home, Path.home()) for name in self._list_names())
        yield from (f"{home}/{name}" for home, lease in self._leases.items() for name in lease.names)

    def _sync_logins(self) -> None:
        logins = self._collect_logins()
        for home in self._leases:
            with suppress(OSError):  # one agent's damaged home must not keep the login from the others
                self._update_copies(home, logins)

    def _collect_logins(self, *new_homes: Path) -> dict[str, Login]:
        """Store what agents have renewed and what the operator has changed, and return the result.

        A home without a lease is read only when a login is first stored: release 0.1.0 left renewals in items' homes.
        """
        stored, homes = self._store.read(), self._store.list_leases()
        logins = dict(stored)
        for name in self._list_names():
            source = _read_source(self._store.fleet_home / name) or _read_source(Path.home() / name)
            if login := stored.get(str(name)):
                logins[str(name)] = _apply_source(self._apply_renewals(login, name, homes), source)
            elif source:
                logins[str(name)] = self._apply_renewals(_create_login(source), name, new_homes)
        if logins != stored:
            self._store.write(logins)
        for home in homes:
            if not os.path.lexists(home):
                self._store.remove_lease(home)
        return logins

    def _apply_renewals(self, login: Login, name: PurePath, homes: Sequence[Path]) -> Login:
        copies = {home: copy for home in homes if (copy := _read_copy(home, name))}
        for home, (content, status) in sorted(copies.items(), key=lambda entry: entry[1].status.st_ctime_ns):
            # File times decide only for a copy whose origin is unknown or outdated, since a clock can be set back.
            was_current = home in self._leases and self._leases[home].contents.get(name) == login.versions[-1]
            if (was_current or status.st_ctime_ns > login.written_at) and rules.is_renewal(content, login.versions):
                login = login.add_version(content, status.st_ctime_ns)
        return login

    def _update_copies(self, home: Path, logins: dict[str, Login]) -> None:
        lease = self._leases[home]
        for name in lease.names:
            if login := logins.get(str(name)):
                current, copy = login.versions[-1], _read_copy(home, name)
                # A rename over a file that the agent is writing in place would lose that renewal.
                may_be_in_progress = lease.contents.get(name) == current and not (copy and rules.is_json(copy.content))
                if not (may_be_in_progress or (copy and copy.content == current)):
                    write_inside(home, name, current, mode=0o600)
                lease.contents[name] = current


def _create_login(source: _Snapshot) -> Login:
    source_digest = hashlib.sha256(source.content).hexdigest()
    return Login(versions=(source.content,), written_at=source.status.st_mtime_ns, source_digest=source_digest)


def _apply_source(login: Login, source: _Snapshot | None) -> Login:
    """Return `login` with the operator's file as its current version, if the content of that file has changed."""
    if source is None or not rules.is_complete(source.content, login.versions[0]):
        return login
    if (source_digest := hashlib.sha256(source.content).hexdigest()) == login.source_digest:
        return login
    return replace(login.add_version(source.content, source.status.st_ctime_ns), source_digest=source_digest)


def _read_source(path: Path) -> _Snapshot | None:
    """The operator's file may be a link, as a mounted secret is."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _read_snapshot(file)
    return None


def _read_copy(home: Path, name: PurePath) -> _Snapshot | None:
    """Return None for a link, a special file, or one of more than `MAX_LOGIN_SIZE` bytes."""
    directory = home if home.exists() else get_changed_files(home)  # an overlay is not mounted after a crash
    with suppress(OSError), open_inside(directory, name) as file:
        return _read_snapshot(file)
    return None


def _read_snapshot(file: BinaryIO) -> _Snapshot | None:
    content = file.read(MAX_LOGIN_SIZE + 1)
    return _Snapshot(content, os.fstat(file.fileno())) if len(content) <= MAX_LOGIN_SIZE else None
