"""A workspace without a repository, which is also the base class of `GitWorkspace`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Literal

from runtime.domain.errors import WorkspaceError
from runtime.domain.ports.executor import ProcessContext
from runtime.domain.ports.workspace import CommitResult, RefreshResult, WorkspaceCommits, WorkspaceSpec
from runtime.execution.disk import convert_disk_errors
from runtime.execution.names import format_names
from runtime.execution.process.files import write_inside
from runtime.execution.workspace import attachments
from runtime.execution.workspace.directory import WorkspaceDirectory


class PlainWorkspace:
    def __init__(self, directory: WorkspaceDirectory, spec: WorkspaceSpec) -> None:
        self._directory = directory
        # The state directory is often inside the operator's own checkout, which an agent's git must not find.
        variables = {"GIT_CEILING_DIRECTORIES": str(directory.path), **spec.variables}
        self._context = ProcessContext(
            workspace=directory.work,
            home=directory.home,
            attachments=directory.attachments,
            variables=variables,
            network=spec.network,
            limits=spec.limits,
        )

    @property
    def process_context(self) -> ProcessContext:
        return self._context

    @property
    def base(self) -> str:
        return ""

    async def create(self, *, replaces_another: bool) -> None:
        self._directory.work.mkdir()

    async def run_hook(self, name: Literal["before_run", "after_run"]) -> None:
        """Hooks belong to a repository."""

    async def refresh(self, merge_base: bool = False) -> RefreshResult:
        return RefreshResult()

    async def read_commits(self) -> WorkspaceCommits | None:
        return None

    async def add_files(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            if "\0" in name or ".git" in PurePath(name.lower()).parts:
                raise WorkspaceError(f"{name!r} is not a file that may be written.")
            with convert_disk_errors(f"writing {name}"):
                write_inside(self._directory.work, PurePath(name), text.encode(errors="replace"))

    async def add_attachment(self, name: str, content: bytes) -> str:
        return attachments.write_attachment(self._directory.attachments, name, content)

    async def prune_attachments(self, prefixes: Sequence[str]) -> dict[str, int]:
        return attachments.prune_attachments(self._directory.attachments, prefixes)

    async def check(self) -> None:
        """Nothing is published from a plain directory."""

    async def commit(self, message: str, is_finished: bool = True, closes_item: bool = True) -> CommitResult:
        return CommitResult()

    async def verify(self) -> None:
        """`verify` belongs to a repository."""

    async def push(self, allowed: Callable[[], bool]) -> bool:
        return allowed()

    async def list_unpublished(self) -> list[str]:
        """Describe the work that the remote lacked when it was last seen."""
        with convert_disk_errors("reading the workspace"):
            names = sorted(os.listdir(self._directory.work)) if self._directory.work.exists() else []
        return [f"Files: {format_names(names)}"] if names else []

    async def remove(self, force: bool = False) -> bool:
        if not force and await self.list_unpublished():
            return False
        with convert_disk_errors("removing the workspace"):
            await self._directory.delete()
        return True
