"""The board's directory: which files are items, their current content, and which may have changed."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from adapters.trackers.local import document, files
from adapters.trackers.local.file_format import FileFormat
from adapters.trackers.local.files import Signature, Snapshot
from adapters.trackers.local.front_matter import MalformedFile
from runtime.api import Blocker, Draft, Item, Observer, Thread, Unavailable
from runtime.state.file_watcher import Subscription

_MISSED_EVENT_DELAY_NS = 2_000_000_000


def is_content_name(file_name: str) -> bool:
    """Return False for a hidden file, an editor's backup or a README, none of which is meant as an item."""
    stem = file_name.lower().partition(".")[0]
    return stem not in ("", "readme", "lost+found") and not file_name.endswith("~")


class BoardDirectory(ABC):
    """A subclass maps files to items. An item's `name` is its id followed by `.md`, whatever its file is called."""

    format: FileFormat[Any]

    def __init__(self, path: Path, prefix: str, observer: Observer, subscription: Subscription) -> None:
        self.path = os.path.abspath(path)
        self.prefix = prefix
        self.subdirectories: tuple[str, ...] = ()
        """The paths of other directories that have items. They need not exist."""
        self.dirty_names: set[str] = set()
        """Files to read again."""
        self.needs_scan = True
        """True if events may have been missed."""
        self.inode = 0
        self.subscription = subscription
        self._is_watch_enabled = False
        self._observer = observer
        self._problems: dict[str, str] = {}
        self._directory_fd: int | None = None
        self._last_event_ns = 0
        self._listed_signatures: list[Signature] | None = None
        self._build_thread_cached = lru_cache(maxsize=128)(self._build_thread)

    @abstractmethod
    def parse_number(self, name: str) -> int | None:
        """Return the number in `name`, or None if `name` is not the prefix followed by one number."""

    @abstractmethod
    def find_file_name(self, item_id: str) -> str | None:
        """Return the item's name, or None if `item_id` is not a valid id, such as a path."""

    @abstractmethod
    def get_path(self, name: str) -> str: ...

    @abstractmethod
    def count_files(self, name: str) -> int:
        """Return the number of known files that have the id of the item `name`."""

    @abstractmethod
    def check_unique(self, name: str) -> None:
        """Raise `MalformedFile` if several files have the id of the item `name`."""

    @abstractmethod
    def record_change(self, file_name: str) -> None:
        """Record that an entry called `file_name`, which may be no item, was created, deleted or modified."""

    @abstractmethod
    def prepare_creation(self, draft: Draft, now: float) -> tuple[str, Callable[[], tuple[str, Snapshot]]]:
        """Return the text to validate, and a blocking function that creates the file and returns its file name."""

    @abstractmethod
    def _apply_listing(self) -> None:
        """List the files, and record those that were added or removed."""

    @abstractmethod
    def _find_ignored_files(self, *, has_work_item: bool) -> tuple[list[str], str]:
        """Return the file names to report as ignored, and the reason."""

    @abstractmethod
    def _find_blocker_name(self, blocker_id: str) -> tuple[str, bool]:
        """Return the name for a blocker that `_build_thread` returned, and whether it has a file."""

    @abstractmethod
    def _build_thread(self, name: str, path: str, text: str, mtime: float) -> Thread: ...

    def format_name(self, number: int) -> str:
        return f"{self.prefix}{number}.md"

    def get_item_name(self, file_name: str) -> str:
        return file_name

    def describe_file(self, name: str) -> str:
        """Return the path of the item's file, relative to the board."""
        return self.get_path(name).removeprefix(f"{self.path}/")

    def report_ignored_files(self, *, has_work_item: bool) -> None:
        """Report the ignored files as one problem, however many they are."""
        with self._translate_os_error():
            names, reason = self._find_ignored_files(has_work_item=has_work_item)
        message = None
        if names:
            sample = min(names, key=lambda name: (not name.lower().endswith(".md"), name))
            subject = f"{len(names):,} files, such as {sample!r}, are" if len(names) > 1 else f"{sample!r} is"
            message = f"{self.path}{'' if has_work_item else ' has no work item'}: {subject} ignored, as {reason}."
        self.report_problem(self.path, message)

    def report_problem(self, subject: str, message: str | None) -> None:
        if self._problems.get(subject) != message:
            self._observer.problem(subject, message)
            if message is None:
                del self._problems[subject]
            else:
                self._problems[subject] = message

    def get_problem(self, subject: str) -> str | None:
        return self._problems.get(subject)

    def enable_watch(self) -> None:
        """Subscribe to the directory's events. Until then, every poll scans it."""
        self._is_watch_enabled = True
        self.subscription.set_directories(self.path, *self.subdirectories)

    def apply_events(self) -> None:
        """Apply the events that have arrived. Raises `Unavailable` if the directory cannot be read."""
        with self._translate_os_error():
            status = os.stat(self.path)
            if self._directory_fd is None or status.st_ino != self.inode:
                self.close()
                self._directory_fd = os.open(
                    self.path, os.O_RDONLY
                )  # so that a new directory cannot get the same inode
                self.inode, self.needs_scan = status.st_ino, True
                self._apply_listing()
                if self._is_watch_enabled:
                    self.subscription.set_directories(self.path, *self.subdirectories)
        names, now = self.subscription.take_changes(), time.time_ns()
        modified_ns = max(each.st_mtime_ns for each in (status, *self._stat_subdirectories()))
        # Network and container mounts may send no events, but the directory's modification time still changes.
        if names is None or (not names and self._last_event_ns < modified_ns < now - _MISSED_EVENT_DELAY_NS):
            self.needs_scan = True
        for name in names or ():
            self._last_event_ns = now
            self.record_change(name)

    def _stat_subdirectories(self) -> Iterator[os.stat_result]:
        for path in self.subdirectories:
            with suppress(OSError):
                yield os.stat(path)

    def update_names(self) -> None:
        """Update the known files from the events that have arrived, or from a listing if they may be incomplete."""
        self.apply_events()
        if self.needs_scan or not self.subscription.is_active:
            self.refresh_listing(force=False)

    async def flush_events(self) -> None:
        """Wait for the events of all earlier changes, and set `needs_scan` if they cannot be confirmed."""
        if self._is_watch_enabled:
            self.subscription.set_directories(self.path, *self.subdirectories)
        if not await self.subscription.flush_events():
            self.needs_scan = True

    def close(self) -> None:
        if self._directory_fd is not None:
            os.close(self._directory_fd)
        self._directory_fd = None

    def refresh_listing(self, *, force: bool = True) -> None:
        """List the directory. Without `force`, skip that if its signature is the same as at the last listing."""
        self._last_event_ns = time.time_ns()
        with self._translate_os_error():
            signatures = list(map(files.get_signature, (os.stat(self.path), *self._stat_subdirectories())))
            if force or signatures != self._listed_signatures:
                self._apply_listing()
                is_settled = all(files.is_settled(each[0], self._last_event_ns) for each in signatures)
                self._listed_signatures = signatures if is_settled else None

    def read_signatures(self, names: list[str]) -> dict[str, Signature]:
        """Return the signature of each of `names` that exists. It changes no state, so it can run in a thread."""
        signatures = {}
        for name in names:
            with suppress(OSError):
                signatures[name] = files.get_signature(os.stat(self.get_path(name)))
        return signatures

    async def rewrite_file(self, name: str, edit: Callable[[Snapshot], str]) -> Snapshot:
        """Call `files.rewrite_file` on the item's file."""
        return await files.rewrite_file(self.get_path(name), edit)

    def read_file(self, name: str) -> Snapshot:
        """Raise `MalformedFile` or `OSError` if the file `name` is not a readable item."""
        self.check_unique(name)
        return files.read_snapshot(self.get_path(name))

    def parse_thread(self, name: str, snapshot: Snapshot) -> Thread:
        """The blockers depend on other files, so `resolve_blockers` completes them."""
        build = self._build_thread_cached if len(snapshot.text) < document.MAX_CACHED_LENGTH else self._build_thread
        return build(name, self.get_path(name), snapshot.text, snapshot.mtime)

    def resolve_blockers(self, item: Item) -> Item:
        """Return `item` with its blockers' current state. A missing or malformed blocker counts as open."""
        blockers, missing = [], []
        for blocker in item.blocked_by or ():
            name, has_file = self._find_blocker_name(blocker.id)
            is_done = False
            with suppress(MalformedFile, OSError):
                is_done = not self.parse_thread(name, self.read_file(name)).item.open
            blockers.append(Blocker(name[:-3], is_done))
            if item.open and not has_file:
                missing.append(name[:-3])
        message = f"{item.id} waits for {', '.join(missing)}, which has no file." if missing else None
        self.report_problem(f"{item.id} blocked_by", message)
        return replace(item, blocked_by=tuple(blockers)) if blockers else item

    def report_file_error(self, name: str, error: Exception) -> str:
        cause = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
        self.report_problem(name, message := f"{self.describe_file(name)} {cause}.")
        return message

    @contextmanager
    def _translate_os_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(f"The board's directory {self.path} cannot be read: {error.strerror}.") from error
