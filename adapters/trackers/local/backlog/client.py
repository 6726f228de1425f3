"""The operations that a Backlog.md project adds: update dates, moving files, and its `assets` directory."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio.to_thread

from adapters.trackers.local.attachments import AttachmentStore
from adapters.trackers.local.backlog.directory import BacklogDirectory
from adapters.trackers.local.backlog.project import Project
from adapters.trackers.local.backlog.task import Task, format_file_name
from adapters.trackers.local.backlog.task_format import Location
from adapters.trackers.local.backlog.workflow import ARCHIVED
from adapters.trackers.local.client import LocalClient
from runtime.api import Change, Connection, Item, NotFound, Outline, Thread


class _Assets(AttachmentStore):
    def __init__(self, project: Project, fleet_directory: Path) -> None:
        super().__init__(project.root, [project.root / "assets", project.tasks], fleet_directory)
        self._tasks = os.path.relpath(project.tasks, project.root)
        self._root_prefix = f"{project.root.name}/"

    def resolve_link(self, link: str) -> Sequence[str]:
        """Backlog.md writes `assets/a.png`. People also write `/assets/`, `../assets/` and `backlog/assets/`."""
        from_root = link.removeprefix("./").removeprefix("/")
        relative = [] if link.startswith("/") else [f"{self._tasks}/{link}"]
        return [from_root, from_root.removeprefix(self._root_prefix), *relative]


class BacklogClient(LocalClient):
    _directory: BacklogDirectory

    def __init__(self, directory: BacklogDirectory, connection: Connection[Any]) -> None:
        super().__init__(directory, _Assets(directory.project, connection.folder), connection)

    async def update(self, item: Item, change: Change) -> Item:
        return await self._move_file(await super().update(item, change), change)

    async def comment_with(
        self, item_id: str, body: str, change: Change, edits: Mapping[str, str], seen: Outline
    ) -> Thread | None:
        thread = await super().comment_with(item_id, body, change, edits, seen)
        return thread and Thread(await self._move_file(thread.item, change), thread.comments)

    async def _edit_file(self, item_id: str, edit: Callable[[Any], str], expected: Outline | None = None) -> Thread:
        now = self._connection.now()

        def edit_task(old: Task) -> str:
            text = edit(old)
            return text if text == old.text else self._directory.format.set_updated_date(text, now)

        return await super()._edit_file(item_id, edit_task, expected)

    async def _access_file(
        self, item_id: str, operation: Callable[[str], Awaitable[Thread]], deadline: float | None = None
    ) -> Thread:
        try:
            return await super()._access_file(item_id, operation, deadline)
        except NotFound:
            self._directory.refresh_listing(force=False)  # the file may have been renamed during `operation`
            if not self._directory.count_files(self._directory.find_file_name(item_id) or ""):
                raise
        return await super()._access_file(item_id, operation, deadline)

    async def _move_file(self, item: Item, change: Change) -> Item:
        """Give the file of `item`, to which `change` was just applied, the location and name that `change` implies."""
        directory = self._directory

        def select_target(name: str) -> tuple[Location, str] | None:
            path = directory.get_path(name)
            old = directory.get_location(path), os.path.basename(path)
            file_name = old[1] if change.title is None else format_file_name(item.identifier, item.title)
            target = self._select_location(old[0], item, change), file_name
            return None if target == old else target

        async def move_file(name: str) -> Thread:
            directory.check_unique(name)
            old_name = os.path.basename(directory.get_path(name))
            if target := select_target(name):
                await anyio.to_thread.run_sync(directory.move_file, name, *target)
                directory.record_change(old_name)
                directory.record_change(target[1])
            return directory.parse_thread(name, directory.read_file(name))

        return (await self._access_file(item.id, move_file)).item if select_target(f"{item.id}.md") else item

    def _select_location(self, location: Location, item: Item, change: Change) -> Location:
        task_format = self._directory.format
        target_type = task_format.workflow.get_target_type(change)
        if location == "status" or target_type in (None, item.state_type):
            return location
        is_archived = target_type == "canceled" and task_format.workflow.select_status(item.state, change) == ARCHIVED
        return "archive" if is_archived else "tasks"
