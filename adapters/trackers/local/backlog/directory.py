"""The files of a Backlog.md project. A task keeps its id when its file is renamed, completed or archived."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

import anyio.to_thread

from adapters.trackers.local import files
from adapters.trackers.local.backlog import locks
from adapters.trackers.local.backlog.project import STATUS_DIRECTORY, Project, describe_config_error, read_config
from adapters.trackers.local.backlog.task import format_file_name
from adapters.trackers.local.backlog.task_format import NUMBER, STATUS_PREFIX, Location, TaskFormat
from adapters.trackers.local.directory import BoardDirectory, is_content_name
from adapters.trackers.local.files import Signature, Snapshot
from adapters.trackers.local.front_matter import MalformedFile
from runtime.api import Draft, Observer, Rejected, Thread, Unavailable, normalize_name
from runtime.domain.text.titles import StatusTitle, parse_title
from runtime.state.file_watcher import Subscription


class BacklogDirectory(BoardDirectory):
    """An item's name is its normalized id, such as `TASK-4.1.md` for the file `task-04.01 - Add-search.md`."""

    format: TaskFormat

    def __init__(self, project: Project, tracking_label: str, observer: Observer, subscription: Subscription) -> None:
        super().__init__(project.root, f"{project.prefix.upper()}-", observer, subscription)
        self.project = project
        self.format = TaskFormat(self.prefix)
        self._directories: dict[Location, str] = {
            "tasks": str(project.tasks),
            "completed": f"{self.path}/completed",
            "archive": f"{self.path}/archive/tasks",
            "status": f"{self.path}/{STATUS_DIRECTORY}",
        }
        self.subdirectories = tuple(self._directories.values())
        self._locations = {path: location for location, path in self._directories.items()}
        self._urls = {path: Path(path).as_uri() for path in self.subdirectories}
        self._tracking_label = normalize_name(tracking_label)
        self._file_pattern = re.compile(
            rf"((?:{re.escape(self.prefix)}|{STATUS_PREFIX}){NUMBER})(?:[\s_-].*)?\.md", re.I | re.S
        )
        self._paths: dict[str, frozenset[str]] = {}
        """The paths of the files for each item's name. Other threads read it, so a value is replaced, not changed."""
        self._ignored_names: set[str] = set()
        self._highest_numbers = {self.prefix: 0, STATUS_PREFIX: 0}
        self._config_signature: Signature | None = None

    def parse_number(self, name: str) -> int | None:
        number = name.removeprefix(self.prefix).removesuffix(".md")
        return int(number) if number.isdecimal() else None

    def find_file_name(self, item_id: str) -> str | None:
        normalized = self.format.normalize_id(item_id)
        return normalized and f"{normalized}.md"

    def get_item_name(self, file_name: str) -> str:
        """Return an empty string if `file_name` is not that of a task."""
        match = self._file_pattern.fullmatch(file_name)
        return f"{self.format.normalize_id(match[1])}.md" if match else ""

    def get_path(self, name: str) -> str:
        paths = self._select_paths(name)
        return paths[0] if paths else f"{self._directories['tasks']}/{name}"

    def get_location(self, path: str) -> Location:
        return self._locations[path.rpartition("/")[0]]

    def count_files(self, name: str) -> int:
        return len(self._paths.get(name, ()))

    def _select_paths(self, name: str) -> list[str]:
        """Return the item's files. Backlog.md 1 reuses archived ids, so an archived file counts only if it is alone."""
        paths = sorted(self._paths.get(name, ()))
        if len(paths) < 2:
            return paths
        return [path for path in paths if self.get_location(path) != "archive"] or paths[:1]

    def check_unique(self, name: str) -> None:
        paths = self._select_paths(name)
        if not (len(paths) == 1 and os.path.lexists(paths[0])):  # the event of a rename may not have arrived
            self.refresh_listing(force=False)
            paths = self._select_paths(name)
        if len(paths) > 1:
            others = ", ".join(path.removeprefix(f"{self.path}/") for path in paths[1:])
            raise files.UnfinishedSave(f"has the same id as {others}; run `backlog doctor`, or remove one of them")

    def apply_events(self) -> None:
        self._reload_config()
        super().apply_events()

    def _reload_config(self) -> None:
        """Raise `Unavailable` while the configuration is unreadable, as during a checkout of a branch without it."""
        if (path := self.project.config_path) is None:
            return
        try:
            if (signature := files.get_signature(os.stat(path))) == self._config_signature:
                return
            config = read_config(path)
        except (MalformedFile, OSError) as error:
            raise Unavailable(describe_config_error(path, error)) from error
        if config.task_prefix.lower() != self.project.prefix:
            raise Unavailable(f"`task_prefix` in {path} has changed; restart the fleet.")
        self._config_signature = signature
        if config != self.format.config:
            self.format.set_config(config)
            self._build_thread_cached.cache_clear()
            self.dirty_names.update(self._paths)

    def record_change(self, file_name: str) -> None:
        for directory in self.subdirectories:
            self._record_path(directory, file_name, exists=os.path.lexists(f"{directory}/{file_name}"))

    def _record_path(self, directory: str, file_name: str, *, exists: bool) -> None:
        if not (name := self.get_item_name(file_name)):
            if directory == self._directories["tasks"] and f"{directory}/{file_name}" not in self._locations:
                (self._ignored_names.add if exists else self._ignored_names.discard)(file_name)
            return
        path, paths = f"{directory}/{file_name}", self._paths.get(name, frozenset())
        self.dirty_names.add(name)
        if exists:
            self._paths[name] = paths | {path}
            prefix = STATUS_PREFIX if name.startswith(STATUS_PREFIX) else self.prefix
            self._highest_numbers[prefix] = max(self._highest_numbers[prefix], _get_top_number(name, prefix))
        elif path in paths:
            self._paths[name] = paths - {path}

    def _iterate_files(self) -> Iterator[tuple[str, str]]:
        for directory in self.subdirectories:
            with suppress(FileNotFoundError, NotADirectoryError):  # git keeps no empty directory
                yield from ((directory, file_name) for file_name in os.listdir(directory))

    def _apply_listing(self) -> None:
        listed = {f"{directory}/{file_name}" for directory, file_name in self._iterate_files()}
        self._ignored_names.clear()
        for path in listed.symmetric_difference(path for paths in self._paths.values() for path in paths):
            directory, _, file_name = path.rpartition("/")
            self._record_path(directory, file_name, exists=path in listed)

    def _find_ignored_files(self, *, has_work_item: bool) -> tuple[list[str], str]:
        names = [name for name in self._ignored_names if is_content_name(name)]
        if has_work_item:
            names = [name for name in names if name.lower().endswith((".md", ".md.txt", ".markdown"))]
        source = ", with the `task_prefix` of its configuration" if self.project.config_path else ""
        return names, f"a Backlog.md task is named like '{self.prefix.lower()}7 - Title.md'{source}"

    def _find_blocker_name(self, blocker_id: str) -> tuple[str, bool]:
        # A draft is no item, but it is not missing either: it blocks until it is promoted.
        return f"{blocker_id}.md", bool(self.count_files(f"{blocker_id}.md")) or blocker_id.startswith("DRAFT-")

    def read_file(self, name: str) -> Snapshot:
        if self.find_file_name(name[:-3]) != name:  # a dependency may be any text, such as a path
            raise FileNotFoundError(errno.ENOENT, "not a task id")
        return super().read_file(name)

    def _build_thread(self, name: str, path: str, text: str, mtime: float) -> Thread:
        directory, _, file_name = path.rpartition("/")
        url = f"{self._urls[directory]}/{quote(os.fsencode(file_name))}"
        return self.format.build_thread(text, name[:-3], self._locations[directory], url, mtime)

    async def rewrite_file(self, name: str, edit: Callable[[Snapshot], str]) -> Snapshot:
        def edit_task(snapshot: Snapshot) -> str:
            self.parse_thread(name, snapshot)  # a file with another task's id must not be changed
            return edit(snapshot)

        with ExitStack() as stack:
            await anyio.to_thread.run_sync(stack.enter_context, self._lock_task(name))
            return await super().rewrite_file(name, edit_task)

    def move_file(self, name: str, location: Location, file_name: str) -> None:
        """Move the item's file, or raise `Rejected` if the target exists. It blocks, and changes no state."""
        source, directory = self.get_path(name), self._directories[location]
        with self._lock_task(name):
            os.makedirs(directory, exist_ok=True)
            if os.path.lexists(target := f"{directory}/{file_name}") and not os.path.samefile(source, target):
                raise Rejected(f"{name[:-3]} cannot be moved, as {target} exists; remove or rename that file.")
            os.rename(source, target)
            files.sync_directory(directory)

    def _lock_task(self, name: str) -> AbstractContextManager[None]:
        """Backlog.md 1 names the lock with the id as it is written, and Backlog.md 2 with the normalized one."""
        match = self._file_pattern.fullmatch(os.path.basename(self.get_path(name)))
        task_ids = [name[:-3], match[1] if match else name[:-3]]
        return locks.hold_locks(locks.get_task_lock(self.project.root, task_id) for task_id in task_ids)

    @cached_property
    def _creation_locks(self) -> list[Path]:
        return locks.list_creation_locks(self.project.root)

    def prepare_creation(self, draft: Draft, now: float) -> tuple[str, Callable[[], tuple[str, Snapshot]]]:
        is_tracking = self._tracking_label in map(normalize_name, draft.labels)
        is_status = is_tracking and isinstance(parse_title(draft.title), StatusTitle)
        prefix, width = (STATUS_PREFIX, 0) if is_status else (self.prefix, self.format.config.zero_padded_ids)
        directory = self._directories["status" if is_status else "tasks"]

        def format_task(number: int) -> tuple[str, str]:
            task_id = f"{prefix}{str(number).zfill(width)}"
            text = files.replace_nul(self.format.format_new_task(draft, task_id, now))
            return format_file_name(task_id, draft.title), text

        def create_file() -> tuple[str, Snapshot]:
            os.makedirs(directory, exist_ok=True)
            if is_status and not os.path.exists(ignore_path := Path(directory, ".gitignore")):
                ignore_path.write_text("*\n")
            # Files with one id may differ in their names, so only the locks and a new listing exclude a duplicate.
            with locks.hold_locks(self._creation_locks):
                pattern = re.compile(rf"{re.escape(prefix)}([0-9]{{1,9}})(?![0-9])", re.I)
                matches = (pattern.match(file_name) for _, file_name in self._iterate_files())
                numbers = [self._highest_numbers[prefix], *(int(match[1]) for match in matches if match)]
                file_name, text = format_task(max(numbers) + 1)
                return files.create_file(directory, iter([file_name]), text)

        return format_task(self._highest_numbers[prefix] + 1)[1], create_file


def _get_top_number(name: str, prefix: str) -> int:
    return int(name.removeprefix(prefix).partition(".")[0])
