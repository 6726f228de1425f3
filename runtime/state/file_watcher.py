"""File change notifications. All subscriptions of an event loop share one watchfiles watch, and so one thread.

Notifications are hints. They arrive late, and none arrives for a change on a network mount or while the watch is down.
A subscriber therefore reads the file itself before it acts, and scans its directory periodically.
"""

import os
import stat
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import anyio
import structlog
from anyio.lowlevel import RunVar
lazy from watchfiles import awatch

from runtime.kernel.tasks import open_background_tasks

SCAN_INTERVAL = 60.0
"""Seconds after which a subscriber should scan its directory, to find the changes whose events were lost."""
STEP_MS = 25
"""The watch thread wakes at this interval, which sets its idle CPU cost. An event takes one to two steps to arrive."""
MAX_PENDING_NAMES = 4096
"""watchfiles does not report an overflow of the kernel's queue, so this many changed names count as lost events."""
FLUSH_TIMEOUT = 0.5
RETRY_DELAY = 5.0

log = structlog.get_logger()


class _Directory(NamedTuple):
    real_path: str
    device: int
    inode: int


class Subscription:
    """The names of changed entries in some directories. Subdirectories are not watched."""

    def __init__(self, watcher: _Watcher) -> None:
        self._watcher = watcher
        self._directories: frozenset[_Directory] = frozenset()
        self._names: set[str] | None = set()
        self._changed = anyio.Event()

    @property
    def is_active(self) -> bool:
        """Whether a running watch covers the subscribed directories."""
        watch = self._watcher.watch
        return watch is not None and bool(self._directories) and self._directories <= watch.directories

    def set_directories(self, *paths: str | Path) -> None:
        """Subscribe to those of `paths` that exist. Call it again to follow one that was created or replaced since."""
        self._directories = frozenset(filter(None, map(_identify_directory, paths)))
        self._watcher.update_directories(self, self._directories)

    def take_changes(self) -> set[str] | None:
        """Return the names reported since the last call, or None if events may have been lost since then."""
        names, self._names = self._names, set()
        if self._changed.is_set():
            self._changed = anyio.Event()
        return names

    async def wait_for_changes(self) -> None:
        """Wait until `take_changes` has something to return."""
        await self._changed.wait()

    async def flush_events(self) -> bool:
        """Wait for the events of all earlier changes. Return False if their delivery cannot be confirmed."""
        watch = self._watcher.watch
        return watch is not None and self.is_active and await watch.flush_events() and self._watcher.watch is watch

    def report_changes(self, names: Collection[str] | None) -> None:
        """Add `names` to the pending changes. None means that events may have been lost."""
        if names is None or self._names is None or len(self._names) + len(names) >= MAX_PENDING_NAMES:
            self._names = None
        else:
            self._names.update(names)
        self._changed.set()


class _Watch:
    """One call of `awatch`, on a fixed set of directories.

    On Linux it also watches a marker file. inotify delivers the events of one watch in order, so the event of a write
    to the marker follows those of all earlier changes. The marker has no name, so a crash leaves nothing behind.
    """

    def __init__(self, directories: frozenset[_Directory], stack: ExitStack) -> None:
        self.directories = directories
        self.marker_path: str | None = None
        self._marker_received = anyio.Event()
        self._marker_received.set()
        self._is_overdue = False
        if sys.platform == "linux":
            with suppress(OSError):
                self._marker_fd = stack.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
                if os.path.exists(path := f"/proc/self/fd/{self._marker_fd}"):
                    self.marker_path = path
        stack.callback(self._close_marker)

    async def flush_events(self) -> bool:
        if self._is_overdue:
            return False
        with anyio.move_on_after(FLUSH_TIMEOUT) as timeout:
            # An event does not identify its write, so at most one is outstanding. Concurrent callers share it.
            if not self._marker_received.is_set():
                await self._marker_received.wait()
            if self.marker_path is None:
                return False
            if self._marker_received.is_set():
                try:
                    os.pwrite(self._marker_fd, b"\0", 0)
                except OSError:
                    return False
                self._marker_received = anyio.Event()
            await self._marker_received.wait()
        self._is_overdue = not self._marker_received.is_set() and timeout.cancelled_caught
        return not timeout.cancelled_caught

    def acknowledge_marker(self) -> None:
        self._is_overdue = False
        self._marker_received.set()

    def _close_marker(self) -> None:
        self.marker_path = None
        self._marker_received.set()


class _Watcher:
    """Keeps one `_Watch` running for an event loop's subscriptions, and restarts it when their directories change."""

    def __init__(self) -> None:
        self.watch: _Watch | None = None
        self._subscriptions: dict[Subscription, frozenset[_Directory]] = {}
        self._lock = anyio.Lock()
        self._restart_requested = anyio.Event()
        self._last_error: str | None = None

    def update_directories(self, subscription: Subscription, directories: frozenset[_Directory]) -> None:
        previous = self._collect_directories()
        if self._subscriptions.pop(subscription, frozenset()) != directories:
            subscription.report_changes(None)
        if directories:
            self._subscriptions[subscription] = directories
        if self._collect_directories() != previous or (self.watch and not directories <= self.watch.directories):
            self._restart_requested.set()

    async def run_watches(self) -> None:
        """Run until cancelled. Each subscription has a task here, and the next takes over when one is cancelled."""
        async with self._lock:
            while True:
                self._restart_requested = anyio.Event()
                stop_event = threading.Event()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._run_watch, stop_event)
                    try:
                        await self._restart_requested.wait()
                    finally:
                        stop_event.set()  # cancellation alone does not interrupt the thread of `awatch`
                    tasks.cancel_scope.cancel()

    async def _run_watch(self, stop_event: threading.Event) -> None:
        directories = frozenset(d for d in self._collect_directories() if _identify_directory(d.real_path) == d)
        if stop_event.is_set():
            return
        try:
            if directories:
                await self._deliver_events(directories, stop_event)
        except* (OSError, RuntimeError, UnicodeError) as errors:
            if (error := str(errors.exceptions[0])) != self._last_error:
                self._last_error = error
                log.warning(f"Watching files failed, so changes are found by polling until it recovers: {error}")
        if self._subscriptions:
            await anyio.sleep(RETRY_DELAY)
            self._restart_requested.set()

    async def _deliver_events(self, directories: frozenset[_Directory], stop_event: threading.Event) -> None:
        real_paths = {directory.real_path for directory in directories}
        with ExitStack() as stack:
            # `awatch` registers its paths before its first checkpoint, so a scan that this report causes leaves no gap.
            watch = _Watch(directories, stack)
            self._set_watch(watch)
            stack.callback(self._set_watch, None)
            async for changes in awatch(
                *real_paths,
                *filter(None, [watch.marker_path]),
                watch_filter=None,
                debounce=1,  # deliver after the second step, even while events keep arriving
                step=STEP_MS,
                stop_event=stop_event,  # type: ignore[arg-type]
                rust_timeout=0,
                force_polling=False,  # subscribers do their own polling, and polled events would have no order
                recursive=False,
            ):
                paths = {path for _, path in changes}
                self._dispatch_paths(paths)
                if not real_paths.isdisjoint(paths):  # a watched directory may be gone, and its inode number reused
                    self._set_watch(None)
                    self._restart_requested.set()
                elif watch.marker_path in paths:
                    watch.acknowledge_marker()

    def _dispatch_paths(self, paths: Iterable[str]) -> None:
        names_by_directory: dict[str, list[str]] = {}
        for parent, name in map(os.path.split, paths):
            names_by_directory.setdefault(parent, []).append(name)
        for subscription, directories in self._subscriptions.items():
            for directory in directories:
                if names := names_by_directory.get(directory.real_path):
                    subscription.report_changes(names)

    def _set_watch(self, watch: _Watch | None) -> None:
        previous, self.watch = self.watch, watch
        for subscription in self._subscriptions if watch is not previous else ():
            subscription.report_changes(None)

    def _collect_directories(self) -> frozenset[_Directory]:
        return frozenset().union(*self._subscriptions.values())


_watcher = RunVar[_Watcher]("file_watcher")


@asynccontextmanager
async def open_subscription() -> AsyncIterator[Subscription]:
    """Open a subscription. No thread runs until `Subscription.set_directories` is given an existing directory."""
    if (watcher := _watcher.get(None)) is None:
        _watcher.set(watcher := _Watcher())
    subscription = Subscription(watcher)
    async with open_background_tasks() as tasks:
        tasks.start_soon(watcher.run_watches)
        try:
            yield subscription
        finally:
            subscription.set_directories()


def _identify_directory(path: str | Path) -> _Directory | None:
    """Return None unless `path` is a readable directory. Any other path would make the shared watch fail."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISDIR(status.st_mode) or not os.access(path, os.R_OK):
        return None
    return _Directory(os.path.realpath(path), status.st_dev, status.st_ino)
