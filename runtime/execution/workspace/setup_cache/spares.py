"""Copies a prepared result ahead of time, where workspaces cannot be overlays. The next workspace renames the copy.

A spare copy is not synced to disk, so only the process that made it uses it.
"""

import shutil
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio
import anyio.to_thread
import structlog
from anyio.abc import TaskGroup

from runtime.domain.errors import WorkspaceError
from runtime.domain.ports.executor import Launcher
from runtime.execution.disk import delete_tree
from runtime.execution.layers import PreparedResult, copy_trees, get_setup_directory
from runtime.execution.workspace.setup_cache.store import lock_result
from runtime.kernel.tasks import open_background_tasks

MIN_SPARE_SIZE = 4_000_000
"""In bytes. A smaller result is copied quickly enough when it is needed."""
_MAX_FREE_SPACE_SHARE = 0.25
log = structlog.get_logger()


@dataclass
class _Spare:
    path: Path
    size: int
    is_complete: bool = False


class SpareCopies:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._tasks: TaskGroup | None = None
        self._spares: dict[str, _Spare] = {}
        """At most one for each result, by its id."""

    @property
    def size(self) -> int:
        return sum(spare.size for spare in self._spares.values())

    @asynccontextmanager
    async def enable_copying(self) -> AsyncIterator[None]:
        """Outside this block, `start_copy` does nothing. Its end deletes the spare copies."""
        try:
            async with open_background_tasks() as self._tasks:
                yield
        finally:
            self._tasks = None
            await self.delete_copies(kept_ids=())

    def start_copy(self, result: PreparedResult, launcher: Launcher) -> None:
        if self._tasks and result.size >= MIN_SPARE_SIZE and result.path.name not in self._spares:
            spare = self._spares[result.path.name] = _Spare(get_setup_directory(self._root), result.size)
            self._tasks.start_soon(self._copy_result, result, launcher, spare)

    async def _copy_result(self, result: PreparedResult, launcher: Launcher, spare: _Spare) -> None:
        try:
            if spare.size <= shutil.disk_usage(self._root).free * _MAX_FREE_SPACE_SHARE:
                with lock_result(result.path):
                    spare.path.mkdir(0o700)
                    await copy_trees(result, spare.path, launcher)
                spare.is_complete = True
        except (OSError, WorkspaceError) as error:
            log.warning(f"A spare copy of {result.path} could not be made: {error}")
        finally:
            if not spare.is_complete:
                del self._spares[result.path.name]
                await _delete_copy(spare)

    @asynccontextmanager
    async def take_copy(self, result_id: str) -> AsyncIterator[Path | None]:
        """Yield the directory of a complete copy, or None. What the block leaves there is deleted."""
        if (spare := self._spares.get(result_id)) is None or not spare.is_complete:
            yield None
            return
        del self._spares[result_id]
        try:
            yield spare.path
        finally:
            await _delete_copy(spare)

    async def delete_copies(self, kept_ids: Collection[str]) -> None:
        """Delete the complete copies of the results other than `kept_ids`."""
        for result_id in self._spares.keys() - set(kept_ids):
            async with self.take_copy(result_id):
                pass


async def _delete_copy(spare: _Spare) -> None:
    with anyio.CancelScope(shield=True):
        await anyio.to_thread.run_sync(delete_tree, spare.path)
