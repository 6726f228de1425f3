"""The change feed. It reads only the files that changed, and keeps digests to detect what is new in them.

A poll returns every change made before it began. Events arrive late, so it takes up to three pages:

1. The changes that are already known, so that they are not delayed.
2. A wait for the remaining events. If they cannot be confirmed, or `SCAN_INTERVAL` has passed, a scan is due.
3. The changes that step 2 found. They have their own page because the mirror dates a page by its request.
"""

import secrets
import time
from contextlib import suppress
from itertools import chain, takewhile
from typing import Literal

import anyio
import anyio.lowlevel
import anyio.to_thread
import msgspec
from msgspec import Struct

from adapters.trackers.local import files
from adapters.trackers.local.directory import BoardDirectory
from adapters.trackers.local.files import Signature
from adapters.trackers.local.front_matter import MalformedFile
from runtime.api import Changes, Comment, Item, Thread
from runtime.state.file_watcher import SCAN_INTERVAL

SAVE_TIMEOUT = 1.0
"""Seconds that a file may be missing or empty while an editor saves it."""


class Cursor(Struct, frozen=True, array_like=True):
    """`run_id` and `step` are for the process that created it. The other fields let another process resume."""

    run_id: str
    step: int
    inode: int
    scanned_ns: int
    """Every change before this time has been delivered."""
    range_bounds: list[int]
    """The start and stop of each range of item numbers."""
    irregular_names: list[str]
    """The names that differ from `format_name` of their number. They are not in `range_bounds`."""
    unreadable_names: list[str]


class FileState(Struct):
    signature: Signature | None = None
    """None when an equal signature would not prove that the file is unchanged."""
    item: Item | None = None
    """The result of the last read, or None if this process has not read the file."""
    digest: int = 0
    comment_versions: dict[str, tuple[int, int]] = {}
    """For each comment, a digest of it and the step at which it last changed."""


class ChangeFeed:
    def __init__(self, directory: BoardDirectory, tracking_label: str) -> None:
        self.directory = directory
        self.entries: dict[str, FileState] = {}
        self.save_deadlines: dict[str, float] = {}
        """For each missing or empty file, the time after which that no longer counts as a save in progress."""
        self._tracking_label = tracking_label
        self._lock = anyio.Lock(fast_acquire=True)
        self._run_id = secrets.token_hex(8)
        self._step = 0
        self._change_log: dict[str, int] = {}
        """The step of each file's last change, in ascending order."""
        self._scanned_ns = 0
        self._history_cutoff = -SAVE_TIMEOUT
        self._range_bounds: set[int] = set()
        self._irregular_names: set[str] = set()
        self._unreadable_names: set[str] = set()
        self._delivered_step = 0
        self._is_notified = False
        self._phase: Literal["start", "flush", "finish"] = "start"
        self._scan_deadline = 0.0

    @property
    def needs_poll(self) -> bool:
        """True if there are changes that the watch has not notified since the last poll."""
        has_events = self.directory.needs_scan or self.directory.dirty_names or self._list_expired_saves()
        return bool(has_events or self._delivered_step < self._step) and not self._is_notified

    def take_notification(self) -> bool:
        """Return True once for each poll that is needed."""
        needs_poll = self.needs_poll
        self._is_notified |= needs_poll
        return needs_poll

    async def read_page(self, text: str | None, now: float) -> Changes:
        cursor = None
        with suppress(msgspec.DecodeError):
            cursor = msgspec.json.decode(text or "", type=Cursor)
        async with self._lock:
            phase, self._phase = self._phase, "start"
            self.directory.apply_events()
            if cursor and cursor.run_id == self._run_id and phase != "finish" and not self.directory.needs_scan:
                is_watched = self.directory.subscription.is_active
                if is_watched and phase == "start" and self.directory.dirty_names:
                    self._phase = "flush"
                else:
                    await self.directory.flush_events()
                    self.directory.apply_events()
                    self.directory.needs_scan |= anyio.current_time() >= self._scan_deadline
                    if is_watched and (self.directory.dirty_names or self.directory.needs_scan):
                        self._phase = "finish"
                        return Changes(cursor=text or "", more=True)
            self._is_notified = False
            items, comments, removed = await (self._read_changes(cursor) if cursor else self._read_all())
            self._delivered_step = self._step
            unreadable_names = self._unreadable_names | self.save_deadlines.keys()
            file_lists = sorted(self._range_bounds), sorted(self._irregular_names), sorted(unreadable_names)
            cursor = Cursor(self._run_id, self._step, self.directory.inode, self._scanned_ns, *file_lists)
            self.directory.report_ignored_files(has_work_item=self._has_work_item())
        return Changes(
            cursor=msgspec.json.encode(cursor).decode(),
            items=[self.directory.resolve_blockers(item) for item in items],
            comments=comments,
            removed=removed,
            more=self._phase == "flush",
            now=now,
        )

    async def scan_items(self) -> list[Item]:
        """Scan the directory and return every item. For an unreadable file, return its last readable version."""
        async with self._lock:
            self.directory.apply_events()
            await self._scan_directory()
            self.directory.dirty_names.update(name for name, entry in self.entries.items() if entry.item is None)
            await self._read_dirty()
            return [entry.item for entry in self.entries.values() if entry.item]

    def _has_work_item(self) -> bool:
        """Return False if every item is a status issue or announcement, which the fleet creates on any board."""
        return any(not (entry.item and entry.item.has(self._tracking_label)) for entry in self.entries.values())

    async def _read_all(self) -> tuple[list[Item], list[Comment], list[str]]:
        items, comments = [], list[Comment]()
        self.directory.refresh_listing()
        self.directory.needs_scan, self._scanned_ns = False, time.time_ns()
        self._scan_deadline = anyio.current_time() + SCAN_INTERVAL
        self.directory.dirty_names.update(self.entries)
        for thread in (await self._read_dirty()).values():
            item = thread.item
            if item.open or item.has(self._tracking_label):
                items.append(item)
            # Include people's comments on closed items, or a later process would treat them as new.
            comments += (comment for comment in thread.comments if item.open or comment.id.startswith("p"))
        return items, comments, []

    async def _read_changes(self, cursor: Cursor) -> tuple[list[Item], list[Comment], list[str]]:
        if cursor.run_id != self._run_id:
            await self._resume_from_cursor(cursor)
        if self.directory.needs_scan:
            await self._scan_directory()
        step = cursor.step if cursor.run_id == self._run_id else 0
        self.directory.dirty_names.update(self._list_expired_saves(), self._list_changed_names(step))
        threads = await self._read_dirty()
        items, comments, removed = [], list[Comment](), []
        for name in self._list_changed_names(step):
            if name not in self.entries:
                removed.append(name[:-3])
            elif name in threads:
                items.append(threads[name].item)
                versions = self.entries[name].comment_versions
                comments += (comment for comment in threads[name].comments if versions[comment.id][1] > step)
            else:  # unreadable now, so deliver all of it once it is readable
                self.entries[name] = FileState()
        return items, comments, removed

    async def _resume_from_cursor(self, cursor: Cursor) -> None:
        """Restore the state from another process's `cursor`. Files unchanged since then are not read."""
        ranges = map(range, cursor.range_bounds[::2], cursor.range_bounds[1::2], strict=True)
        names = [*map(self.directory.format_name, chain.from_iterable(ranges)), *cursor.irregular_names]
        signatures = await anyio.to_thread.run_sync(self.directory.read_signatures, names)
        unreadable_names, self._history_cutoff = set(cursor.unreadable_names), cursor.scanned_ns / 1e9 - SAVE_TIMEOUT
        for count, name in enumerate(names, 1):
            if count % 2000 == 0:  # the scan that follows finds what changes meanwhile
                await anyio.lowlevel.checkpoint()
            file_count = self.directory.count_files(name)
            if name in self.entries or not (file_count or self.directory.find_file_name(name[:-3])):
                continue
            entry, signature = self._ensure_entry(name), signatures.get(name)
            is_comparable = cursor.inode == self.directory.inode and name not in unreadable_names
            if is_comparable and signature and files.is_settled(signature[0], cursor.scanned_ns):
                entry.signature = signature
            if entry.signature and file_count == 1:
                self.directory.dirty_names.discard(name)
        self.directory.needs_scan = True

    async def _scan_directory(self) -> None:
        started_ns = time.time_ns()
        self.directory.refresh_listing()
        self.directory.needs_scan = False  # before the checkpoint, as events may be lost again during the scan
        try:
            signatures = await anyio.to_thread.run_sync(self.directory.read_signatures, list(self.entries))
        except BaseException:
            self.directory.needs_scan = True
            raise
        for name, entry in self.entries.items():
            if not entry.signature or entry.signature != signatures.get(name):
                self.directory.dirty_names.add(name)
        self._scanned_ns, self._scan_deadline = started_ns, anyio.current_time() + SCAN_INTERVAL

    def _list_changed_names(self, step: int) -> list[str]:
        return list(takewhile(lambda name: self._change_log[name] > step, reversed(self._change_log)))[::-1]

    def _list_expired_saves(self) -> list[str]:
        return [name for name, deadline in self.save_deadlines.items() if deadline <= anyio.current_time()]

    async def _read_dirty(self) -> dict[str, Thread]:
        threads = {}
        for count, name in enumerate(sorted(self.directory.dirty_names, key=lambda name: (len(name), name)), 1):
            self.directory.dirty_names.discard(name)
            if thread := self._read_file(name):
                threads[name] = thread
            if count % 200 == 0:
                await anyio.lowlevel.checkpoint()
        return threads

    def _read_file(self, name: str) -> Thread | None:
        now = time.time_ns()
        try:
            snapshot = self.directory.read_file(name)
            thread = self.directory.parse_thread(name, snapshot)
        except (MalformedFile, OSError) as error:
            self._handle_read_error(name, error)
            return None
        self.save_deadlines.pop(name, None)
        self._unreadable_names.discard(name)
        self.directory.report_problem(name, None)
        entry, signature = self._ensure_entry(name), files.get_signature(snapshot.status)
        is_delivered = entry.item is None and entry.signature == signature  # by the previous process
        entry.signature = signature if files.is_settled(signature[0], now) else None
        item = entry.item = thread.item
        # The text does not determine these fields if they depend on the file's location or the board's configuration.
        digest = hash((snapshot.text, item.url, item.state, item.state_type, item.priority))
        if digest != entry.digest:
            step = 0 if is_delivered else self._log_change(name)
            versions = {}
            for comment in thread.comments:
                # An unmarked comment has the file's mtime as its date, so a new date is not an edit.
                edited_at = None if comment.id.startswith("p") else comment.updated_at
                # A first sync omits the fleet's comments on closed items, so they must not be delivered later.
                is_historical = edited_at is not None and edited_at < self._history_cutoff and not thread.item.open
                version = hash((comment.author, comment.body, edited_at)), 0 if is_historical else step
                previous = entry.comment_versions.get(comment.id)
                versions[comment.id] = previous if previous and previous[0] == version[0] else version
            entry.digest, entry.comment_versions = digest, versions
        return thread

    def _handle_read_error(self, name: str, error: Exception) -> None:
        is_missing = isinstance(error, FileNotFoundError)
        if name in self.entries:
            self.entries[name].signature = None
        is_unfinished, now = isinstance(error, files.UnfinishedSave), anyio.current_time()
        may_be_saving = (is_missing and name in self.entries) or (is_unfinished and name not in self._unreadable_names)
        if may_be_saving and self.save_deadlines.setdefault(name, now + SAVE_TIMEOUT) > now:
            return
        self.save_deadlines.pop(name, None)
        if not is_missing:
            self._ensure_entry(name)
            self._unreadable_names.add(name)
            self.directory.report_file_error(name, error)
            return
        self._unreadable_names.discard(name)
        self.directory.report_problem(name, None)
        if self.entries.pop(name, None):
            self.directory.report_problem(f"{name[:-3]} blocked_by", None)
            self._toggle_in_cursor(name)
            self._log_change(name)

    def _ensure_entry(self, name: str) -> FileState:
        if name not in self.entries:
            self.entries[name] = FileState()
            self._toggle_in_cursor(name)
        return self.entries[name]

    def _toggle_in_cursor(self, name: str) -> None:
        """Add `name` to the files that the cursor lists, or remove it if it is listed."""
        number = self.directory.parse_number(name) or 0
        if name == self.directory.format_name(number):
            self._range_bounds ^= {number, number + 1}
        else:
            self._irregular_names ^= {name}

    def _log_change(self, name: str) -> int:
        self._step += 1
        self._change_log.pop(name, None)
        self._change_log[name] = self._step
        return self._step
