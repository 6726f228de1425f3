"""The threads that the client has read, kept up to date with its own writes."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio
from msgspec.structs import replace

from adapters.chat.parser import ThreadParser
from adapters.chat.quotes import pin_quotes
from adapters.chat.transport import ChatOptions, Message, Transport
from runtime.api import Comment, NotFound, RateLimited, Thread, TrackerError
from runtime.tracker.http.limits import MAX_RATE_LIMIT_WAIT

READ_LAG = 10
"""For this many seconds, a read may not show a message that was just written."""
_SORT_KEY = attrgetter("created_at", "id")


class ThreadSummary(NamedTuple):
    """What a channel's history shows of a thread. It changes with every new reply."""

    active_at: float
    reply_count: int
    text_hash: int

    @classmethod
    def from_root(cls, root: Message) -> ThreadSummary:
        return cls(max(root.created_at, root.replied_at), root.reply_count, hash((root.text, len(root.quotes))))


@dataclass(eq=False)
class CachedThread:
    messages: list[Message]
    read_at: float
    thread: Thread | None = None
    recent_writes: dict[str, tuple[float, Message | None]] = field(default_factory=dict)
    """The bot's recent writes by message id, with None for a deletion."""
    reported_comments: dict[str, Comment] = field(default_factory=dict)
    """The comments that the feed has returned."""
    valid_until: float = 0
    """Until this time, one update may use this copy. A command that the copy lacks is ordered after that update."""
    releases: frozenset[tuple[float, int]] = frozenset()
    """The result of `ThreadParser.list_releases` when the item was last held."""

    @property
    def root(self) -> Message:
        return self.messages[0]

    @property
    def is_open(self) -> bool:
        return self.thread is not None and self.thread.item.open


class ThreadCache:
    """Callers hold `get_lock(item_id)` while they read or write that item."""

    def __init__(self, transport: Transport[Any], parser: ThreadParser) -> None:
        self.connection, self.transport, self.parser = transport.connection, transport, parser
        self.options: ChatOptions = self.connection.options
        self.threads: dict[str, CachedThread] = {}
        self.summaries: dict[str, ThreadSummary] = {}
        self.changed_ids: dict[str, None] = {}
        """An ordered set of the item ids that the feed has yet to return."""
        self._limited_reaction_ids: set[str] = set()
        """The items whose reaction a rate limit has kept out of date."""
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    def get_lock(self, item_id: str) -> anyio.Lock:
        return self._locks.setdefault(item_id, anyio.Lock())

    def get_thread(self, item_id: str) -> Thread | None:
        return cached.thread if (cached := self.threads.get(item_id)) else None

    def require_thread(self, item_id: str) -> Thread:
        if (thread := self.get_thread(item_id)) is None:
            raise NotFound(f"The item {item_id} no longer exists.")
        return thread

    async def refresh(self, item_id: str, root: Message | None = None) -> CachedThread | None:
        """Read and store the thread of `item_id`. Return None if it does not exist or is in another channel."""
        channel, _, root_id = item_id.partition("-")
        messages: Sequence[Message] = ()
        if channel in self.options.channel_keys:
            with suppress(NotFound):
                messages = await self.transport.fetch_thread(channel, root_id, root)
        return self.store_thread(item_id, messages)

    def store_thread(self, item_id: str, messages: Sequence[Message]) -> CachedThread | None:
        """Store `messages`, overlaid with the bot's writes that the read may not show yet."""
        now = self.connection.now()
        cached = self.threads.get(item_id) or CachedThread([], now)
        by_id = {message.id: message for message in pin_quotes(messages, cached.messages)}
        cached.recent_writes = {key: write for key, write in cached.recent_writes.items() if now - write[0] < READ_LAG}
        for message_id, (_, written) in cached.recent_writes.items():
            if written is None:
                by_id.pop(message_id, None)
            elif by_id.setdefault(message_id, written).edited_at <= written.edited_at:
                by_id[message_id] = replace(by_id[message_id], text=written.text, edited_at=written.edited_at)
        ordered = sorted(by_id.values(), key=_SORT_KEY)
        if not ordered or ordered[0].root_id:
            self.summaries.pop(item_id, None)
            if self.threads.pop(item_id, None):
                self.changed_ids[item_id] = None
            return None
        root = ordered[0]
        self.summaries[item_id] = ThreadSummary.from_root(root)
        is_incomplete = root.last_reply_id not in by_id or root.reply_count >= len(by_id)
        if is_incomplete and self.transport.http.now() - root.replied_at < READ_LAG:
            del self.summaries[item_id]  # the root counts a reply that the read does not show yet
        cached.messages, cached.read_at = ordered, now
        self.threads[item_id] = cached
        self._reparse(cached)
        return cached

    def evict_closed_threads(self) -> None:
        """Keep memory proportional to the open items. An evicted thread is read again when it changes."""
        cutoff = self.connection.now() - 6 * READ_LAG
        for item_id, cached in list(self.threads.items()):
            if cached.read_at < cutoff and not cached.is_open:
                has_recent_write = any(written_at > cutoff for written_at, _ in cached.recent_writes.values())
                is_pending = item_id in self.changed_ids or item_id in self._limited_reaction_ids
                if not (has_recent_write or is_pending or self.get_lock(item_id).locked()):
                    del self.threads[item_id]

    async def post_root(self, channel: str, text: str, key: str) -> Message:
        root = await _retry_while_rate_limited(lambda: self.transport.post_message(channel, None, text, key))
        now = self.connection.now()
        cached = self.threads.setdefault(root.item_id, CachedThread([root], now))
        cached.recent_writes[root.id] = (now, root)
        self.summaries[root.item_id] = ThreadSummary.from_root(root)
        self._reparse(cached)
        return root

    async def post_reply(self, cached: CachedThread, text: str, key: str | None = None) -> Message:
        root = cached.root
        reply = await _retry_while_rate_limited(lambda: self.transport.post_message(root.channel, root, text, key))
        # If someone else replied since the last read, the history will show a higher count than this.
        count = root.reply_count + 1
        cached.messages[0] = replace(root, last_reply_id=reply.id, replied_at=reply.created_at, reply_count=count)
        self._record_write(cached, root, reply.id, reply)
        return reply

    async def edit_message(self, cached: CachedThread, message: Message, text: str) -> Message:
        edited = await _retry_while_rate_limited(lambda: self.transport.edit_message(message, text))
        current = next((each for each in cached.messages if each.id == message.id), message)
        edited = replace(current, text=edited.text, edited_at=max(edited.edited_at, current.edited_at))
        self._record_write(cached, cached.root, message.id, edited)
        return edited

    async def delete_message(self, cached: CachedThread, message: Message) -> None:
        with suppress(NotFound):
            await _retry_while_rate_limited(lambda: self.transport.delete_message(message))
        self._record_write(cached, cached.root, message.id, None)

    async def sync_reaction(self, cached: CachedThread) -> None:
        """Make the root's reaction show the item's state. A failure is reported, and retried at the next read."""
        if cached.thread is None or self.connection.read_only:
            return
        root, expected = cached.root, self.parser.get_reaction(cached.thread.item)
        missing = [expected] if expected and expected not in root.reactions else []
        for reaction in [*missing, *sorted(root.reactions - {expected})]:
            try:
                await self.transport.set_reaction(root, reaction, reaction == expected)
            except RateLimited:
                self._limited_reaction_ids.add(root.item_id)
                return
            except TrackerError as error:
                self.connection.observer.problem("reactions", f"Reactions are out of date: {error}")
                return
            self.connection.observer.problem("reactions", None)
            cached.messages[0] = replace(cached.root, reactions=cached.root.reactions ^ {reaction})

    async def retry_limited_reactions(self) -> None:
        """Stop at the first item that is limited again. One that is being read or written is left for the next call."""
        for item_id in [each for each in self._limited_reaction_ids if not self.get_lock(each).locked()]:
            async with self.get_lock(item_id):
                self._limited_reaction_ids.discard(item_id)
                if cached := self.threads.get(item_id):
                    await self.sync_reaction(cached)
                if item_id in self._limited_reaction_ids:
                    return

    def _record_write(self, cached: CachedThread, old_root: Message, message_id: str, message: Message | None) -> None:
        messages = [each for each in cached.messages if each.id != message_id] + ([message] if message else [])
        cached.messages = sorted(messages, key=_SORT_KEY)
        cached.recent_writes[message_id] = (self.connection.now(), message)
        if self.summaries.get(old_root.item_id) == ThreadSummary.from_root(old_root):
            self.summaries[old_root.item_id] = ThreadSummary.from_root(cached.root)
        self._reparse(cached)

    def _reparse(self, cached: CachedThread) -> None:
        previous, thread = cached.thread, self.parser.parse_thread(cached.messages)
        cached.thread = self._retain_hold(cached, thread) if thread else None
        if cached.thread != previous:
            self.changed_ids[cached.root.item_id] = None

    def _retain_hold(self, cached: CachedThread, thread: Thread) -> Thread:
        """Keep a hold whose message has vanished. No service says who deleted it, and a moderator may be untrusted."""
        hold, item = self.parser.labels.hold, thread.item
        was_held = cached.thread.item.has(hold) if cached.thread else "held" in cached.root.reactions
        if not (was_held or item.has(hold)):
            return thread
        known_releases, cached.releases = cached.releases, self.parser.list_releases(cached.messages)
        if item.has(hold) or cached.releases - known_releases:
            return thread
        return replace(thread, item=replace(item, labels=(*item.labels, hold)))


async def _retry_while_rate_limited[T](write: Callable[[], Awaitable[T]]) -> T:
    """Retry `write` after short rate limits, as between the parts of one text. A rate-limited write has no effect."""
    for _ in range(3):
        try:
            return await write()
        except RateLimited as error:
            if error.retry_after > MAX_RATE_LIMIT_WAIT:
                raise
            await anyio.sleep(error.retry_after)
    return await write()
