"""The tracker operations. Each reads the file's current content, never a cached copy."""

import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import anyio
import anyio.lowlevel
import anyio.to_thread

from adapters.trackers.local import comments, files
from adapters.trackers.local.attachments import AttachmentStore, may_have_link
from adapters.trackers.local.directory import BoardDirectory
from adapters.trackers.local.document import MarkdownFile
from adapters.trackers.local.feed import SAVE_TIMEOUT, ChangeFeed
from adapters.trackers.local.files import Snapshot
from adapters.trackers.local.front_matter import MalformedFile
from runtime.api import (
    Attachment,
    Change,
    Changes,
    Comment,
    Connection,
    Draft,
    Item,
    Missed,
    NotFound,
    Outline,
    Rejected,
    Relation,
    SettingsError,
    Thread,
    Unavailable,
    bounded,
)

_WATCH_DEBOUNCE = 0.02
"""Seconds for which the watch pauses for each write of this client, so that one poll covers many writes."""
_MAX_WATCH_DEBOUNCE = 0.25


class _OutlineChanged(Exception):
    """The item no longer matches the outline that the writer expected."""


@contextmanager
def _reject_invalid_text(subject: str) -> Iterator[None]:
    """Raise `Rejected`, naming `subject`, if the block builds a text that could not be parsed again."""
    try:
        yield
    except (MalformedFile, UnicodeEncodeError) as error:
        cause = error if isinstance(error, MalformedFile) else "is not valid Unicode"
        raise Rejected(f"{subject} was not written, as the result {cause}.") from error


class LocalClient:
    def __init__(self, directory: BoardDirectory, attachments: AttachmentStore, connection: Connection[Any]) -> None:
        self._attachments = attachments
        self._format = directory.format
        self._directory = directory
        self._connection = connection
        self._feed = ChangeFeed(directory, connection.labels.tracking)
        self._wait_scope = anyio.CancelScope()
        self._watch_paused_until = -math.inf

    async def check(self) -> None:
        try:
            self._directory.apply_events()
        except Unavailable as error:
            raise SettingsError(f"trackers.{self._connection.name}.path: {error}") from error

    async def whoami(self) -> str:
        return comments.ACCOUNT

    async def can_write(self, account: str) -> bool:
        """Always True: a name gets into a file only through write access to it."""
        return True

    async def changes(self, cursor: str | None) -> Changes:
        try:
            return await self._feed.read_page(cursor, self._connection.now())
        finally:
            self._wake_watch()

    async def watch(self) -> AsyncIterator[None]:
        self._directory.enable_watch()
        while True:
            yield
            await self._wait_for_change()

    async def _wait_for_change(self) -> None:
        while True:
            if self._watch_paused_until > anyio.current_time():
                await anyio.sleep_until(self._watch_paused_until)
            deadline = min(self._feed.save_deadlines.values(), default=math.inf)
            # An expired deadline has already triggered a poll, so do not busy-loop on it.
            with anyio.CancelScope(deadline=max(deadline, anyio.current_time() + 0.1)) as self._wait_scope:
                try:
                    self._directory.apply_events()
                    if self._feed.take_notification():
                        return
                except Unavailable:
                    await anyio.sleep(SAVE_TIMEOUT)
                else:
                    await self._directory.subscription.wait_for_changes()

    def _extend_watch_pause(self) -> None:
        now = anyio.current_time()
        paused_until = max(self._watch_paused_until, now) + _WATCH_DEBOUNCE
        self._watch_paused_until = min(paused_until, now + _MAX_WATCH_DEBOUNCE)

    def _wake_watch(self) -> None:
        """Wake the watch, as another operation may have consumed its events or added a deadline."""
        if self._feed.save_deadlines or self._feed.needs_poll:
            self._wait_scope.cancel()

    async def candidates(self) -> Sequence[Item]:
        return await self._filter_items(lambda item: item.open)

    async def in_states(self, states: Sequence[str]) -> Sequence[Item]:
        names = set(map(self._format.find_state, states))
        return await self._filter_items(lambda item: item.state in names)

    async def list_closed_items(self, since: float) -> Sequence[Item]:
        return await self._filter_items(lambda item: not item.open)

    async def _filter_items(self, predicate: Callable[[Item], bool]) -> Sequence[Item]:
        items = await self._feed.scan_items()
        self._wake_watch()
        return [self._directory.resolve_blockers(item) for item in items if predicate(item)]

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        items, deadline = [], anyio.current_time() + SAVE_TIMEOUT
        for item_id in ids:
            with suppress(NotFound):
                items.append((await self._read_thread(item_id, deadline)).item)
        return items

    async def read(self, item: Item) -> Thread:
        return await self._read_thread(item.id)

    async def missed(self, item_id: str, after: float | None, max_count: int, max_bytes: int) -> Missed:
        return bounded((await self._read_thread(item_id)).comments, after, max_count, max_bytes)

    async def comment(self, item_id: str, body: str, key: str) -> Comment:
        now = self._connection.now()
        return (await self._edit_file(item_id, lambda old: self._format.add_comment(old, body, now))).comments[-1]

    async def comment_with(
        self, item_id: str, body: str, change: Change, edits: Mapping[str, str], seen: Outline
    ) -> Thread | None:
        now = self._connection.now()

        def edit_document(old: MarkdownFile) -> str:
            for comment_id, text in edits.items():
                old = self._format.parse_document(self._format.replace_comment(old, comment_id, text, now))
            return self._format.apply_change(
                self._format.parse_document(self._format.add_comment(old, body, now)), change, item_id
            )

        with suppress(_OutlineChanged):
            return await self._edit_file(item_id, edit_document, seen)
        return None

    async def edit_comment(self, item_id: str, comment_id: str, body: str) -> Comment:
        now = self._connection.now()
        thread = await self._edit_file(item_id, lambda old: self._format.replace_comment(old, comment_id, body, now))
        for comment in thread.comments:
            if comment.id == comment_id:
                return comment
        raise NotFound(f"{item_id} has no comment {comment_id}.")

    async def delete_comment(self, item_id: str, comment_id: str) -> None:
        with suppress(NotFound):
            await self._edit_file(
                item_id, lambda old: self._format.replace_comment(old, comment_id, None, self._connection.now())
            )

    async def update(self, item: Item, change: Change) -> Item:
        return (await self._edit_file(item.id, lambda old: self._format.apply_change(old, change, item.id))).item

    async def link(self, item_id: str, relation: Relation, other_id: str) -> None:
        if relation == "blocks":
            item_id, other_id = other_id, item_id
        elif relation != "blocked-by":
            raise Rejected(f"A local board has no {relation} links, only blocks and blocked-by.")
        blocker = (await self._read_thread(other_id)).item
        await self._edit_file(item_id, lambda old: self._format.add_blocker(old, blocker))

    async def add_child(self, parent_id: str, child_id: str) -> None:
        parent = (await self._read_thread(parent_id)).item
        await self._edit_file(child_id, lambda old: self._format.set_parent(old, parent))

    async def remove_blocker(self, item_id: str, blocker_id: str) -> None:
        await self._edit_file(item_id, lambda old: self._format.remove_blocker(old, blocker_id))

    def get_read_error(self, item_id: str) -> str | None:
        name = self._directory.find_file_name(item_id)
        return self._directory.get_problem(name) if name else None

    async def create(self, draft: Draft, key: str) -> Item:
        self._refuse_if_read_only()
        directory = self._directory
        await directory.flush_events()
        directory.update_names()
        with _reject_invalid_text("The new item"):
            text, create_file = directory.prepare_creation(draft, self._connection.now())
            self._validate_text(text)
        try:
            file_name, snapshot = await anyio.to_thread.run_sync(create_file)
        except OSError as error:
            raise Unavailable(f"Cannot create a file in {directory.path}: {error.strerror or error}.") from error
        directory.record_change(file_name)
        self._wake_watch()
        return directory.parse_thread(directory.get_item_name(file_name), snapshot).item

    async def list_attachments(self, item: Item, comments: Sequence[Comment]) -> Sequence[Attachment]:
        texts = {None: item.body} | {comment.id: comment.body for comment in comments}
        if not any(map(may_have_link, texts.values())):
            return []
        return await anyio.to_thread.run_sync(self._attachments.list_files, texts)

    async def download_attachment(self, attachment: Attachment, max_bytes: int) -> bytes:
        return await anyio.to_thread.run_sync(self._attachments.read_file, attachment, max_bytes)

    async def _read_thread(self, item_id: str, deadline: float | None = None) -> Thread:
        async def read_file(name: str) -> Thread:
            await anyio.lowlevel.checkpoint()
            return self._directory.parse_thread(name, self._directory.read_file(name))

        return await self._access_file(item_id, read_file, deadline)

    async def _edit_file(self, item_id: str, edit: Callable[[Any], str], expected: Outline | None = None) -> Thread:
        self._refuse_if_read_only()

        async def write_file(name: str) -> Thread:
            def build_text(snapshot: Snapshot) -> str:
                old = self._format.parse_document(snapshot.text)
                self._format.validate_fields(old)
                if expected:
                    thread = self._directory.parse_thread(name, snapshot)
                    if expected != Outline.of(thread.item, (comment.id for comment in thread.comments)):
                        raise _OutlineChanged
                old = self._format.seal_comments(old, snapshot.mtime)
                with _reject_invalid_text(item_id):
                    self._validate_text(text := files.replace_nul(edit(old)))
                return snapshot.text if text == old.text else text

            self._directory.check_unique(name)
            self._extend_watch_pause()
            snapshot = await self._directory.rewrite_file(name, build_text)
            self._directory.record_change(os.path.basename(self._directory.get_path(name)))
            return self._directory.parse_thread(name, snapshot)

        return await self._access_file(item_id, write_file)

    async def _access_file(
        self, item_id: str, operation: Callable[[str], Awaitable[Thread]], deadline: float | None = None
    ) -> Thread:
        """Call `operation` with the file name and translate its errors. Retry until `deadline` during a save."""
        deadline = deadline or anyio.current_time() + SAVE_TIMEOUT
        while True:
            self._directory.update_names()
            self._wake_watch()
            name = self._directory.find_file_name(item_id)
            if name is None:
                raise NotFound(f"{item_id!r} is not an id of this board.")
            try:
                thread = await operation(name)
            except FileNotFoundError as error:
                if name not in self._feed.entries or anyio.current_time() > deadline:
                    raise NotFound(f"{name} does not exist.") from error
            except MalformedFile as error:
                if not isinstance(error, files.UnfinishedSave) or anyio.current_time() > deadline:
                    raise Unavailable(self._directory.report_file_error(name, error)) from error
            except OSError as error:
                raise Unavailable(
                    f"{self._directory.describe_file(name)} cannot be read or written: {error.strerror or error}."
                ) from error
            else:
                self._wake_watch()
                self._directory.report_problem(name, None)
                return Thread(self._directory.resolve_blockers(thread.item), thread.comments)
            await anyio.sleep(0.02)

    def _validate_text(self, text: str) -> None:
        if len(text.encode()) > files.MAX_BYTES:
            raise MalformedFile(f"is larger than {files.MAX_BYTES:,} bytes")
        self._format.validate_fields(self._format.parse_document(text))

    def _refuse_if_read_only(self) -> None:
        if self._connection.read_only:
            raise Rejected("A dry run does not write to the board.")
