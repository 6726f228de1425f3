"""The `ClosedItems` port. It reads the channels' history, and a thread only if its root does not show the item."""

from msgspec.structs import replace

from adapters.chat.cache import ThreadCache, ThreadSummary
from adapters.chat.parser import STATE_BY_REACTION
from adapters.chat.transport import Message
from runtime.api import Item

MAX_CLOCK_ERROR = 1.0
"""Seconds. A caller's `since` may have been rounded."""


async def list_closed_items(cache: ThreadCache, since: float) -> list[Item]:
    items, start_time = [], since - MAX_CLOCK_ERROR
    for channel in cache.options.channel_keys:
        before_id = None
        while True:
            page = await cache.transport.fetch_history(channel, before_id)
            roots = (each for each in page.messages if not each.root_id and each.created_at >= start_time)
            items += [item for root in roots if (item := await _load_item(cache, root)) and not item.open]
            if page.boundary is None or page.boundary.created_at < start_time:
                break
            before_id = page.boundary.id
    return items


async def _load_item(cache: ThreadCache, root: Message) -> Item | None:
    item_id = root.item_id
    if item_id in cache.threads and cache.summaries.get(item_id) == ThreadSummary.from_root(root):
        thread = cache.get_thread(item_id)
    elif root.reactions & STATE_BY_REACTION.keys() and (thread := cache.parser.parse_thread([root])):
        return replace(thread.item, comment_count=None)
    elif root.last_reply_id and (root.reactions or cache.parser.is_opener(root)):
        async with cache.get_lock(item_id):
            await cache.refresh(item_id, root)
            thread = cache.get_thread(item_id)
    else:
        return None
    return thread.item if thread else None
