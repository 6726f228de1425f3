"""The `Attachments` port: the files that were uploaded with an item's own messages.

A link in a message's text is never followed, and the files of a forwarded message are only named.
"""

from collections.abc import Sequence

from adapters.chat.cache import ThreadCache
from adapters.chat.transport import FILE_LINE_PREFIX, File, Message
from runtime.api import Attachment, Comment, Item, NotFound

MIN_LINK_LIFETIME = 120
"""A signed link that expires within this many seconds is renewed before the download."""


async def list_attachments(cache: ThreadCache, item: Item, comments: Sequence[Comment]) -> list[Attachment]:
    if not any(FILE_LINE_PREFIX in body for body in (item.body, *(comment.body for comment in comments))):
        return []
    messages = await _load_messages(cache, item.id, refresh=False)
    by_id = {message.id: message for message in messages}
    sources: list[tuple[Message | None, str | None]] = [(by_id.get(each.id), each.id) for each in comments]
    if item.body:
        sources.insert(0, (cache.parser.find_opener(messages), None))
    return [
        Attachment(
            url=f"{message.url}#{file.id}",
            name=file.name,
            size=file.size,
            comment_id=comment_id,
            download_url=f"{item.id} {message.id} {file.id}",  # a signed link may expire before the download
        )
        for message, comment_id in sources
        if message
        for file in message.files
    ]


async def download_attachment(cache: ThreadCache, attachment: Attachment, max_bytes: int) -> bytes:
    file = await _find_file(cache, attachment, refresh=False)
    if file is None or file.expires_at < cache.transport.http.now() + MIN_LINK_LIFETIME:
        file = await _find_file(cache, attachment, refresh=True)
    if file is None:
        raise NotFound("The file, or the message that it was uploaded with, has been deleted.")
    return await cache.transport.download_file(file, max_bytes)


async def _find_file(cache: ThreadCache, attachment: Attachment, *, refresh: bool) -> File | None:
    item_id, _, ids = attachment.download_url.partition(" ")
    messages = await _load_messages(cache, item_id, refresh=refresh)
    return next((file for message in messages for file in message.files if f"{message.id} {file.id}" == ids), None)


async def _load_messages(cache: ThreadCache, item_id: str, *, refresh: bool) -> Sequence[Message]:
    async with cache.get_lock(item_id):
        cached = cache.threads.get(item_id)
        if refresh or cached is None:
            cached = await cache.refresh(item_id)
        return cached.messages if cached else ()
