"""The prepared results under one directory of workspaces. The fleet and the command line may use it concurrently.

A result is in use while a process holds a shared lock on it, or a workspace reads its files. It is deleted only under
an exclusive lock, and renamed first.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import anyio.to_thread
import msgspec
import structlog
from msgspec.structs import replace

from runtime.domain.model.setup_cache import CacheEntry
from runtime.domain.rules.setup_cache import is_current, select_evictions
from runtime.execution.disk import delete_tree
from runtime.execution.layers import list_required_results
from runtime.execution.workspace.directory import move_to_trash

_DIRECTORY_NAME = ".prepared"
_ENTRY_NAME, _LOCK_NAME, _DISCARDED_NAME = "entry.json", "lock", "discarded"
log = structlog.get_logger()


@contextmanager
def lock_result(path: Path, operation: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Raise `OSError` if the lock is not free, or there is no directory `path`. The lock survives its renaming."""
    with open(path / _LOCK_NAME, "a+b") as file:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
        yield


class ResultStore:
    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.realpath(root))

    def get_path(self, result_id: str) -> Path:
        return self.root / _DIRECTORY_NAME / result_id

    def _list_ids(self) -> list[str]:
        try:
            return sorted(os.listdir(self.root / _DIRECTORY_NAME))
        except OSError:
            return []

    def _read_entry(self, result_id: str) -> CacheEntry | None:
        path = self.get_path(result_id)
        try:
            entry = msgspec.json.decode((path / _ENTRY_NAME).read_bytes(), type=CacheEntry)
        except OSError, msgspec.DecodeError:
            return None
        return replace(entry, id=result_id, is_discarded=(path / _DISCARDED_NAME).exists())

    def list_entries(self, key: str = "") -> list[CacheEntry]:
        """Return the entries for `key`, or all."""
        entries = (self._read_entry(result_id) for result_id in self._list_ids() if result_id.startswith(key))
        return [entry for entry in entries if entry]

    def lock_current(self, key: str, max_age: float, locks: ExitStack) -> CacheEntry | None:
        """Return the result for `key` that new workspaces may use. It is not deleted until `locks` is closed."""
        for entry in self.list_entries(key):
            if is_current(entry, time.time(), max_age):
                with suppress(OSError):
                    locks.enter_context(lock_result(self.get_path(entry.id)))
                    if self.get_path(entry.id).exists():  # it may have been renamed before the lock was granted
                        return entry
        return None

    def add_entry(self, entry: CacheEntry) -> None:
        """Make the sealed result `entry.id` available, in place of the others for its key."""
        for other in self.list_entries(entry.key):
            self.discard_result(other.id)
        self._write_entry(entry)

    def _write_entry(self, entry: CacheEntry) -> None:
        temporary_path = self.get_path(entry.id) / f"{_ENTRY_NAME}.new"
        temporary_path.write_bytes(msgspec.json.encode(entry))
        temporary_path.replace(temporary_path.with_name(_ENTRY_NAME))

    def record_hit(self, result_id: str) -> None:
        if entry := self._read_entry(result_id):
            with suppress(OSError):  # it only orders evictions
                self._write_entry(replace(entry, used_at=time.time(), hit_count=entry.hit_count + 1))

    def discard_result(self, result_id: str) -> None:
        """Start no further workspace from it. `evict_results` deletes it once it is not in use."""
        with suppress(FileNotFoundError):
            (self.get_path(result_id) / _DISCARDED_NAME).touch()

    def list_required_ids(self) -> set[str]:
        try:
            return {path.name for path in list_required_results(self.root)}
        except OSError as error:
            log.warning(f"No prepared result is deleted while a workspace cannot be read: {error}")
            return set(self._list_ids())

    async def evict_results(self, max_size: int) -> None:
        """Delete the unused results that are discarded, expired or incomplete, or that exceed `max_size` bytes."""
        ids, entries, now = self._list_ids(), self.list_entries(), time.time()
        incomplete = set(ids) - {entry.id for entry in entries}
        if not (incomplete or select_evictions(entries, (), now, max_size)):
            return
        trash = []
        with ExitStack() as locks:
            unused = set()
            for result_id in ids:
                with suppress(OSError):
                    locks.enter_context(lock_result(self.get_path(result_id), fcntl.LOCK_EX))
                    unused.add(result_id)
            # Both are read under the locks: until then, a result could be completed, or gain a workspace.
            unused -= self.list_required_ids()
            entries = self.list_entries()
            selected = {entry.id for entry in select_evictions(entries, set(ids) - unused, now, max_size)}
            for result_id in unused & (selected | (incomplete - {entry.id for entry in entries})):
                with suppress(OSError):
                    trash.append(move_to_trash(self.get_path(result_id), self.root))
        with anyio.CancelScope(shield=True):
            for path in trash:
                await anyio.to_thread.run_sync(delete_tree, path)
