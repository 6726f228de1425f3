"""A change feed for services that have none.

A page of a channel's history shows which of its threads have new replies, and only those are read. Each poll reads the
first (newest) page of both channels. Every third poll spends one of those requests on a background scan instead: the
next older page, or one thread, because history does not show edits of replies. Push events only reduce the latency.

A poll skips the reads whose route is rate-limited, and returns the rest. It then raises `RateLimited`, because it is
incomplete.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from adapters.chat.cache import ThreadCache, ThreadSummary
from adapters.chat.parser import STATE_BY_REACTION
from adapters.chat.transport import Message, Page, PushEvent
from runtime.api import Changes, Comment, Item, RateLimited, Rejected, Unavailable

MAX_READS_PER_PAGE = 10
POLLS_PER_SCAN = 3
MIN_RESCAN_AGE = 20
"""Seconds after a read in which the scan skips a thread."""
PUSH_DEBOUNCE = 3
"""Seconds after a history read in which a poll that a push event caused does not repeat it."""
VERIFY_WINDOW = 7 * 86_400


class Cursor(Struct, frozen=True, omit_defaults=True):
    since: float | None = None
    """Every message posted before this time has been returned, in any thread. None during the first sync."""
    open: tuple[str, ...] = ()
    page: int = 0


class ChatFeed:
    def __init__(self, cache: ThreadCache) -> None:
        self._cache, self._transport, self._now = cache, cache.transport, cache.connection.now
        self._channels = list(cache.options.channel_keys)
        self.is_started = False
        self._last_cursor: str | None = None
        self._reset(Cursor())

    def _reset(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._dirty: dict[str, Message | None] = dict.fromkeys(cursor.open)
        """The threads to read, each with its root if a recent copy is available."""
        self._unwatched = set(cursor.open)
        """The dirty threads that are dirty only because events may have been missed."""
        self._root_searches: dict[str, tuple[Message, int]] = {}
        """Per channel, where the search for unwatched roots continues, and how many pages it has read."""
        self._unverified: dict[str, None] = {}
        self._seen_until = dict.fromkeys(self._channels, -inf if cursor.since is None else cursor.since)
        self._boundaries: dict[str, Message | None] = {}
        """Per channel, the boundary of the first page."""
        self._backfills: deque[tuple[Message, float]] = deque()
        """Unread ranges of history: the boundary to continue from, and the time to stop at."""
        self._scan_queue: deque[Message] = deque()
        self._scan_started_at: float | None = None
        self._poll_count = self._scan_step_count = 0
        self._history_read_at = -inf
        self._has_pushed_event = self._has_more = False
        self._limits: dict[str, RateLimited] = {}
        """The channels and item ids whose read this poll has skipped."""

    def handle_event(self, event: PushEvent | None) -> bool:
        """Return True if `event` needs a poll. Echoes of the bot's writes and unrelated messages do not."""
        cache = self._cache
        if event is None:
            self._recover_missed_events()
            return True
        item_id, message = f"{event.channel}-{event.root_id}", event.message
        cached = cache.threads.get(item_id)
        if event.channel not in self._channels:
            return False
        if message and cached:
            is_own_write = message.author == cache.parser.bot_id and cache.get_lock(item_id).locked()
            if is_own_write or any(_is_same_version(old, message) for old in cached.messages):
                return False
        elif message and not message.root_id and not cache.parser.is_opener(message):
            return False
        self._dirty[item_id] = cached.root if cached and message and message.root_id else None
        self._unwatched.discard(item_id)
        self._has_pushed_event = True
        return True

    def _recover_missed_events(self) -> None:
        self._history_read_at, self._poll_count, self._root_searches = -inf, 0, {}
        for item_id, cached in self._cache.threads.items():
            if not cached.is_open or item_id in self._dirty:
                continue
            if cached.root.reactions:  # an agent is working on it, and history does not show edits of replies
                self._dirty[item_id] = None
            elif self._is_past_first_page(cached.root):
                self._dirty[item_id] = None
                self._unwatched.add(item_id)
        for channel, boundary in self._boundaries.items():  # new messages may have moved threads off the first page
            self._seen_until[channel] = min(self._seen_until[channel], boundary.created_at if boundary else -inf)
            if boundary:
                self._root_searches[channel] = boundary, 0

    async def changes(self, cursor: str | None) -> Changes:
        if not self.is_started or cursor != self._last_cursor:  # a restart, or the last page was not stored
            self._reset(_parse_cursor(cursor))
            self.is_started, self._last_cursor = True, cursor
            self._cache.summaries.clear()
            for item_id, cached in self._cache.threads.items():
                cached.reported_comments = {}
                self._cache.changed_ids[item_id] = None
        had_more, self._has_more = self._has_more, False
        if not had_more:
            self._limits = {}
            await self._poll_channels()
            await self._cache.retry_limited_reactions()
        try:
            await self._read_pending()
        except Unavailable:
            if not self._cache.changed_ids:  # otherwise return what was read; the next call retries
                raise
        if self._limits and not (self._cache.changed_ids or self._find_backfill() or self._find_dirty_id()):
            raise min(self._limits.values(), key=lambda error: error.retry_after)
        self._has_more = bool(self._backfills or self._dirty or self._limits)
        return self._build_page()

    def list_open_ids(self) -> list[str]:
        """Return the ids of the open items, including those from the cursor that have not been read yet."""
        threads = self._cache.threads
        unread_ids = [item_id for item_id in self._cursor.open if item_id in self._dirty and item_id not in threads]
        return [*(item_id for item_id, cached in threads.items() if cached.is_open), *unread_ids]

    async def _poll_channels(self) -> None:
        has_pushed_event, self._has_pushed_event = self._has_pushed_event, False
        if has_pushed_event and self._now() - self._history_read_at < PUSH_DEBOUNCE:
            return
        self._poll_count += 1
        self._cache.evict_closed_threads()
        started_at, channels = self._transport.http.now(), self._channels
        is_scan_due = self._poll_count % POLLS_PER_SCAN == 0 and len(self._boundaries) == len(channels)
        if is_scan_due and await self._advance_scan():
            channels = channels[:1]  # the status channel is never skipped, because a blocker is urgent
        for channel in channels:
            with self._skip_if_limited(channel):
                await self._read_first_page(channel)
        if self._limits:
            self._history_read_at = -inf
            return
        self._history_read_at = self._now()
        if self._scan_started_at is None and channels == self._channels:
            self._scan_started_at = started_at
            self._scan_queue = deque(() if self._cursor.since is None else filter(None, self._boundaries.values()))

    async def _read_first_page(self, channel: str) -> None:
        page = await self._read_history(channel, None)
        boundary = self._boundaries[channel] = page.boundary
        if boundary and self._unwatched:
            self._root_searches.setdefault(channel, (boundary, 0))
        if boundary and boundary.created_at > self._seen_until[channel]:
            self._backfills.append((boundary, self._seen_until[channel]))
        self._seen_until[channel] = page.messages[0].created_at if page.messages else self._seen_until[channel]

    @contextmanager
    def _skip_if_limited(self, channel_or_item_id: str) -> Iterator[None]:
        try:
            yield
        except RateLimited as error:
            if not error.route:
                raise
            self._limits[channel_or_item_id] = error

    async def _advance_scan(self) -> bool:
        """Read one older page or mark one thread dirty. Return False if there is nothing to scan."""
        self._scan_step_count += 1
        now, threads, phase = self._now(), self._cache.threads, self._scan_step_count % 4
        staleness = {
            item_id: (now - cached.read_at) * (4 if self._is_past_first_page(cached.root) else 1)
            for item_id, cached in threads.items()
            if cached.is_open and now - cached.read_at > MIN_RESCAN_AGE
        }
        if self._scan_queue and (phase == 1 or not (staleness or self._unverified)):
            with self._skip_if_limited(channel := self._scan_queue[0].channel):
                page = await self._read_history(channel, self._scan_queue[0])
                self._scan_queue.popleft()
                self._scan_queue.extend([page.boundary] if page.boundary else ())
        elif self._unverified and (phase == 3 or not staleness):
            self._dirty.setdefault(next(iter(self._unverified)), None)
        elif staleness:
            item_id = max(staleness, key=staleness.__getitem__)
            self._dirty.setdefault(item_id, threads[item_id].root)
        else:
            return False
        return True

    async def _read_pending(self) -> None:
        read_count, limit_count = 0, len(self._limits)
        while read_count - (len(self._limits) - limit_count) < MAX_READS_PER_PAGE:  # a skipped read does not count
            read_count += 1
            if backfill := self._find_backfill():
                boundary, stop_at = backfill
                with self._skip_if_limited(boundary.channel):
                    page = await self._read_history(boundary.channel, boundary)
                    self._backfills.remove(backfill)
                    if page.boundary and page.boundary.created_at > stop_at:
                        self._backfills.append((page.boundary, stop_at))
            elif (item_id := self._find_dirty_id()) is None:
                return
            elif not await self._search_roots():
                with self._skip_if_limited(item_id):
                    await self._read_thread(item_id)

    def _find_backfill(self) -> tuple[Message, float] | None:
        return next((each for each in self._backfills if each[0].channel not in self._limits), None)

    def _find_dirty_id(self) -> str | None:
        return next((item_id for item_id in self._dirty if item_id not in self._limits), None)

    async def _search_roots(self) -> bool:
        """Read one more page for the roots of unwatched threads, unless the search has cost more than it can save."""
        for channel, (boundary, page_count) in list(self._root_searches.items()):
            del self._root_searches[channel]
            unwatched_count = sum(item_id.startswith(f"{channel}-") for item_id in self._unwatched)
            if unwatched_count > max(MAX_READS_PER_PAGE, page_count) and channel not in self._limits:
                with self._skip_if_limited(channel):
                    if next_boundary := (await self._read_history(channel, boundary)).boundary:
                        self._root_searches.setdefault(channel, (next_boundary, page_count + 1))
                return True
        return False

    async def _read_thread(self, item_id: str) -> None:
        cache, report_problem = self._cache, self._cache.connection.observer.problem
        async with cache.get_lock(item_id):
            root, cached = self._dirty.pop(item_id), cache.threads.get(item_id)
            self._unverified.pop(item_id, None)
            self._unwatched.discard(item_id)
            if root and cached:  # the bot may have edited it, or reacted, since history showed it
                newer = max(cached.root, root, key=lambda message: message.edited_at)
                reactions = root.reactions | cached.root.reactions
                root = replace(root, text=newer.text, edited_at=newer.edited_at, reactions=reactions)
            try:
                cached = await cache.refresh(item_id, root)
            except Rejected as error:
                report_problem(item_id, f"The thread cannot be read: {error}")
                return
            except BaseException:
                self._dirty.setdefault(item_id, None)  # queued last, so that it does not block the others
                raise
            report_problem(item_id, None)
            if cached:
                await cache.sync_reaction(cached)
            if item_id in self._cursor.open and not (cached and cached.thread):
                cache.changed_ids[item_id] = None

    async def _read_history(self, channel: str, boundary: Message | None) -> Page:
        page = await self._transport.fetch_history(channel, boundary.id if boundary else None)
        roots = {message.item_id: message for message in page.messages if not message.root_id}
        for root in roots.values():
            if root.item_id in self._unwatched:
                self._resolve_unwatched(root)
            self._check_root(root)
        start, end = page.boundary.created_at if page.boundary else -inf, boundary.created_at if boundary else inf
        for item_id, cached in self._cache.threads.items():
            is_in_range = cached.root.channel == channel and start <= cached.root.created_at < end
            if is_in_range and item_id not in roots and cached.is_open:
                self._dirty[item_id] = None  # probably deleted
        return page

    def _resolve_unwatched(self, root: Message) -> None:
        """Cancel the read of an unwatched thread if `root` shows that it is unchanged or has no replies."""
        cache, item_id = self._cache, root.item_id
        self._unwatched.discard(item_id)
        if cache.summaries.get(item_id) == ThreadSummary.from_root(root) and item_id in cache.threads:
            self._dirty.pop(item_id, None)
        elif not (root.last_reply_id or root.reactions or item_id in cache.threads):
            self._dirty.pop(item_id, None)
            self._store_root(root)
            cache.changed_ids[item_id] = None

    def _check_root(self, root: Message) -> None:
        cache, item_id, since, summary = self._cache, root.item_id, self._cursor.since, ThreadSummary.from_root(root)
        if cache.summaries.get(item_id) == summary:
            return
        is_closed = root.reactions & STATE_BY_REACTION.keys()
        if item_id in cache.threads or item_id in cache.summaries or item_id in self._dirty:
            self._dirty[item_id] = root
        elif since is not None and max(summary.active_at, root.edited_at) < since:
            return
        elif not root.last_reply_id:
            cache.summaries[item_id] = summary
            if cache.parser.is_opener(root):
                self._store_root(root)
        elif since is None and (is_closed or not (root.reactions or cache.parser.is_opener(root))):
            self._skip_thread(root)
        else:
            self._dirty[item_id] = root

    def _store_root(self, root: Message) -> None:
        """Store a `root` that has no replies as a complete thread. It is read only if it needs a reaction."""
        self._cache.store_thread(root.item_id, [root])
        thread = self._cache.get_thread(root.item_id)
        if thread and self._cache.parser.get_reaction(thread.item) not in {*root.reactions, None}:
            self._dirty[root.item_id] = root

    def _skip_thread(self, root: Message) -> None:
        """In a first sync, trust the reactions of `root` and skip its thread. The scan verifies recent threads."""
        cache = self._cache
        cache.summaries[root.item_id] = ThreadSummary.from_root(root)
        if root.is_from_bot and cache.parser.is_opener(root):  # closed status issues hold the cycle numbers
            cached = cache.store_thread(root.item_id, [root])
            if cached is None or cached.thread is None:
                self._dirty[root.item_id] = root
            else:
                cached.thread = replace(cached.thread, item=replace(cached.thread.item, comment_count=None))
        if self._transport.http.now() - root.replied_at < VERIFY_WINDOW:
            self._unverified[root.item_id] = None

    def _is_past_first_page(self, root: Message) -> bool:
        boundary = self._boundaries.get(root.channel)
        return boundary is not None and root.created_at < boundary.created_at

    def _build_page(self) -> Changes:
        cache = self._cache
        items: list[Item] = []
        comments: list[Comment] = []
        gaps, removed = [], []
        for item_id in cache.changed_ids:
            cached = cache.threads.get(item_id)
            if cached is None or cached.thread is None:
                removed.append(item_id)
                continue
            current = {comment.id: comment for comment in cached.thread.comments}
            items.append(cached.thread.item)
            comments += [comment for comment in current.values() if cached.reported_comments.get(comment.id) != comment]
            gaps += [item_id] if cached.reported_comments.keys() - current.keys() else []
            cached.reported_comments = current
        since = self._advance_since()
        if cache.changed_ids or since != self._cursor.since or self._last_cursor is None:
            self._cursor = Cursor(since, tuple(self.list_open_ids()), self._cursor.page + 1)
            self._last_cursor = msgspec.json.encode(self._cursor).decode()
        cache.changed_ids.clear()
        now = self._transport.http.now()
        return Changes(
            cursor=self._last_cursor,
            items=items,
            comments=comments,
            gaps=gaps,
            removed=removed,
            more=self._has_more,
            now=now,
        )

    def _advance_since(self) -> float | None:
        """Return the cursor's next `since`: after a complete scan, its start time, rounded down to allow for lag."""
        if self._scan_started_at is None or self._scan_queue or self._has_more:
            return self._cursor.since
        since, self._scan_started_at = self._scan_started_at // 60 * 60 - 60, None
        if since != self._cursor.since:
            for item_id, summary in list(self._cache.summaries.items()):
                if summary.active_at < since and item_id not in self._cache.threads:
                    del self._cache.summaries[item_id]
        return since


def _is_same_version(old: Message, new: Message) -> bool:
    """A link's preview is added to a message after it was posted, with no change to its text."""
    return (old.id, old.text, len(old.quotes)) == (new.id, new.text, len(new.quotes))


def _parse_cursor(cursor: str | None) -> Cursor:
    """Decode `cursor`. A cursor from another kind of tracker starts a first sync."""
    try:
        return msgspec.json.decode(cursor or "{}", type=Cursor)
    except msgspec.DecodeError:
        return Cursor()


async def scan_open_ids(cache: ThreadCache) -> Sequence[str]:
    """Return the ids of the open items, for a client whose feed is not polled."""
    feed = ChatFeed(cache)
    page = await feed.changes(None)
    while page.more:
        page = await feed.changes(page.cursor)
    return feed.list_open_ids()
