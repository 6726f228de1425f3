"""A clone that may be an overlay on a prepared result, and so has its files only while it is mounted."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Literal

from runtime.domain.ports.workspace import CommitResult, RefreshResult
from runtime.execution.layers import can_rename_directories, use_files
from runtime.execution.workspace.clone import GitWorkspace

_RENAME_NOTICE = (
    "In this workspace, `git mv` of a directory may fail with 'Invalid cross-device link'. Use `mv` for a directory."
)


class LayeredWorkspace(GitWorkspace):
    """Holds the mount during each method that reads or writes the clone from outside the sandbox."""

    def _use_files(self, *, is_checked: bool = False) -> AbstractAsyncContextManager[None]:
        return use_files(self._directory.path, is_checked=is_checked)

    async def create(self, *, replaces_another: bool) -> None:
        async with self._use_files():
            await super().create(replaces_another=replaces_another)
        if not can_rename_directories(self._directory.path):
            self._notices.append(_RENAME_NOTICE)

    async def add_files(self, files: Mapping[str, str]) -> None:
        async with self._use_files():
            await super().add_files(files)

    async def run_hook(self, name: Literal["before_run", "after_run", "before_remove"]) -> None:
        async with self._use_files():
            await super().run_hook(name)

    async def refresh(self, merge_base: bool = False) -> RefreshResult:
        async with self._use_files():
            return await super().refresh(merge_base)

    async def check(self) -> None:
        async with self._use_files():
            await super().check()

    async def verify(self) -> None:
        async with self._use_files():
            await super().verify()

    async def commit(self, message: str, is_finished: bool = True, closes_item: bool = True) -> CommitResult:
        async with self._use_files(is_checked=True):  # files that the result has lost would be committed as deletions
            return await super().commit(message, is_finished, closes_item)

    async def push(self, allowed: Callable[[], bool]) -> bool:
        async with self._use_files(is_checked=True):
            return await super().push(allowed)

    async def list_unpublished(self) -> list[str]:
        async with self._use_files():
            return await super().list_unpublished()

    async def remove(self, force: bool = False) -> bool:
        async with self._use_files():
            is_removed = await super().remove(force)
        if not is_removed:
            await self._directory.flatten()
        return is_removed
