"""The tracker client and provider for a chat service's transport."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio

from adapters.chat import attachments, closed_items
from adapters.chat.cache import ThreadCache
from adapters.chat.feed import ChatFeed, scan_open_ids
from adapters.chat.parser import MAX_TITLE_BYTES, ThreadParser
from adapters.chat.transport import PushEvent, Transport
from adapters.chat.writes import ChatWriter
from runtime.api import (
    Attachment,
    Changes,
    Comment,
    Connection,
    Cost,
    Item,
    Missed,
    RateLimited,
    RetryPolicy,
    SettingsError,
    Thread,
    TrackerProvider,
    Traits,
    bounded,
    normalize_name,
)

RECONNECT_POLICY = RetryPolicy(initial_delay=5, max_delay=900)
READ_VALIDITY = 2.0
"""Seconds after `read` in which `update` needs no read of its own. A claim's label update follows within them."""
COSTS = {
    **dict.fromkeys(("changes", "read"), Cost(reads=2)),
    **dict.fromkeys(("update", "create"), Cost(reads=2, writes=2)),  # a message, and the reactions for the state
}

_bot_ids: dict[tuple[str, str, str], str] = {}
"""The bot of each open tracker, by its name, endpoint and channel."""


class ChatClient(ChatWriter):
    def __init__(self, cache: ThreadCache) -> None:
        super().__init__(cache)
        self._feed = ChatFeed(cache)
        self._watch_started, self._event_received = anyio.Event(), anyio.Event()
        self._report_push_problem = partial(cache.connection.observer.problem, "push")

    async def whoami(self) -> str:
        return self.parser.bot_id

    async def changes(self, cursor: str | None) -> Changes:
        return await self._feed.changes(cursor)

    async def candidates(self) -> Sequence[Item]:
        """Return the open items. This costs no request while the feed runs, because its scan is already a sweep."""
        ids = self._feed.list_open_ids() if self._feed.is_started else await scan_open_ids(self.cache)
        await self.fetch([item_id for item_id in ids if item_id not in self.cache.threads])
        return [thread.item for thread in map(self.cache.get_thread, ids) if thread and thread.item.open]

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        return [thread.item for item_id in ids if (thread := await self._fetch_thread(item_id))]

    async def read(self, item: Item) -> Thread:
        await self._fetch_thread(item.id)
        thread, cached = self.cache.require_thread(item.id), self.cache.threads[item.id]
        cached.valid_until = cached.read_at + READ_VALIDITY
        return thread

    async def missed(self, item_id: str, after: float | None, max_count: int, max_bytes: int) -> Missed:
        await self._fetch_thread(item_id)
        return bounded(self.cache.require_thread(item_id).comments, after, max_count, max_bytes)

    async def list_closed_items(self, since: float) -> Sequence[Item]:
        return await closed_items.list_closed_items(self.cache, since)

    async def list_attachments(self, item: Item, comments: Sequence[Comment]) -> Sequence[Attachment]:
        return await attachments.list_attachments(self.cache, item, comments)

    async def download_attachment(self, attachment: Attachment, max_bytes: int) -> bytes:
        return await attachments.download_attachment(self.cache, attachment, max_bytes)

    async def _fetch_thread(self, item_id: str) -> Thread | None:
        async with self.cache.get_lock(item_id):
            await self.cache.refresh(item_id)
            return self.cache.get_thread(item_id)

    async def watch(self) -> AsyncIterator[None]:
        self._watch_started.set()
        while True:
            await self._event_received.wait()
            self._event_received = anyio.Event()
            yield

    async def receive_events(self) -> None:
        """Keep the push connection open, independently of any `watch` call. Polling continues whenever it fails."""
        await self._watch_started.wait()
        failure_count = 0
        while True:
            started_at, retry_after = anyio.current_time(), 0.0
            try:
                await self.transport.receive_events(self._handle_event)
            except Exception as error:  # the SDKs raise many exception types
                cause = str(error).rstrip(".") or type(error).__name__
                self._report_push_problem(f"Changes are not being pushed, so they are polled for: {cause}.")
                if isinstance(error, SettingsError):
                    return
                retry_after = error.retry_after if isinstance(error, RateLimited) else 0
            failure_count = 1 if anyio.current_time() - started_at > RECONNECT_POLICY.max_delay else failure_count + 1
            await anyio.sleep(max(RECONNECT_POLICY.compute_delay(failure_count), retry_after))

    def _handle_event(self, event: PushEvent | None) -> None:
        if event is None:
            self._report_push_problem(None)
        if self._feed.handle_event(event):
            self._event_received.set()


type TransportFactory = Callable[[Connection[Any]], Transport[Any]]


@asynccontextmanager
async def open_client(create_transport: TransportFactory, connection: Connection[Any]) -> AsyncIterator[ChatClient]:
    transport = create_transport(connection)
    async with transport.http:
        await transport.log_in()
        tracker_key = connection.name, connection.endpoint, connection.options.channel
        is_first = tracker_key not in _bot_ids
        if _bot_ids.setdefault(tracker_key, transport.bot_id) != transport.bot_id:
            raise SettingsError(f"The agents of {transport.settings_path} share its bot, so omit their own api_key.")
        parser = ThreadParser(transport.bot_id, frozenset(map(normalize_name, connection.trusted)), connection.labels)
        client = ChatClient(ThreadCache(transport, parser))
        try:
            async with anyio.create_task_group() as tasks:
                if transport.is_push_enabled:
                    tasks.start_soon(client.receive_events)
                yield client
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:  # `receive_events` raises nothing, so this wraps the caller's error
            raise group.exceptions[0] from group.exceptions[0].__cause__
        finally:
            if is_first:
                del _bot_ids[tracker_key]


def create_provider(kind: str, create_transport: TransportFactory, **fields: Any) -> TrackerProvider:
    """Return the provider of a chat service. `fields` are the provider's fields that differ between services."""
    return TrackerProvider(
        kind=kind,
        connect=partial(open_client, create_transport),
        aliases={"token": "api_key", "bot_token": "api_key"},
        required=("endpoint", "api_key"),
        traits=Traits(
            settle=1, hides_records=False, max_body=12_000, max_title_bytes=MAX_TITLE_BYTES, parallel_writes=1
        ),
        **fields,
    )
