"""The write verbs. Each can be interrupted after any request and repeated, and readers never see a partial write."""

import hashlib
from collections.abc import Sequence

from msgspec.structs import replace

from adapters.chat import frames
from adapters.chat.cache import CachedThread, ThreadCache
from adapters.chat.frames import Chunk, FieldUpdate, HeadFrame, PartFrame, StateCard
from adapters.chat.parser import compute_updates
from adapters.chat.transport import Message
from runtime.api import Change, Comment, Draft, Item, NotFound, Rejected, normalize_name


class ChatWriter:
    def __init__(self, cache: ThreadCache) -> None:
        self.cache, self.transport, self.parser = cache, cache.transport, cache.parser

    async def comment(self, item_id: str, body: str, key: str) -> Comment:
        async with self.cache.get_lock(item_id):
            is_unframed = self._is_frame_optional(body)
            cached = await self._load_item(item_id, refresh=not is_unframed)
            if is_unframed:
                return self._require_comment(await self.cache.post_reply(cached, body, _compute_digest(key)))
            frame, chunks = self._split_text(body, HeadFrame(_compute_digest(key), _compute_digest(body)))
            head = self._find_head(cached.messages, frame.key)
            head = head or await self.cache.post_reply(cached, frames.render_chunk(chunks[0], frame), frame.key)
            return self._require_comment(await self._write_text(cached, head, body, frame))

    async def edit_comment(self, item_id: str, comment_id: str, body: str) -> Comment:
        async with self.cache.get_lock(item_id):
            cached, head = await self._find_reply(item_id, comment_id, refresh=not self._is_frame_optional(body))
            if head is None:
                raise NotFound(f"The comment {comment_id} no longer exists.")
            return self._require_comment(await self._write_text(cached, head, body, HeadFrame()))

    async def delete_comment(self, item_id: str, comment_id: str) -> None:
        async with self.cache.get_lock(item_id):
            cached, head = await self._find_reply(item_id, comment_id, refresh=False)
            if head:  # deleted last, so that a retry can still find its parts
                for message in [*(part for _, part in frames.list_parts(head, cached.messages)), head]:
                    await self.cache.delete_message(cached, message)

    async def create(self, draft: Draft, key: str) -> Item:
        text = _join_title_and_body(draft.title, draft.body)
        is_tracking = normalize_name(self.parser.labels.tracking) in map(normalize_name, draft.labels)
        channel = self.cache.options.tracking_channel if is_tracking else self.cache.options.channel
        updates = [FieldUpdate("label", label) for label in draft.labels]
        updates += [FieldUpdate("assignees", " ".join(draft.assignees))] if draft.assignees else []
        frame = HeadFrame(_compute_digest(key), _compute_digest(text), initial_updates=tuple(updates))
        frame, chunks = self._split_text(text, frame)
        existing_root = self._find_head((await self.transport.fetch_history(channel)).messages, frame.key)
        root = existing_root or await self.cache.post_root(channel, frames.render_chunk(chunks[0], frame), frame.key)
        async with self.cache.get_lock(root.item_id):
            cached = await self._load_thread(root.item_id, refresh=existing_root is not None)
            await self._write_text(cached, cached.root, text, frame)
            await self.cache.sync_reaction(cached)
            return self.cache.require_thread(root.item_id).item

    async def update(self, item: Item, change: Change) -> Item:
        async with self.cache.get_lock(item.id):
            cached = self.cache.threads.get(item.id)
            is_stale = cached is None or cached.valid_until <= self.cache.connection.now()
            cached = await self._load_item(item.id, refresh=is_stale)
            cached.valid_until = 0
            item = self.cache.require_thread(item.id).item
            updates = compute_updates(item, change)
            title = item.title if change.title is None else change.title
            body = item.body if change.body is None else change.body
            if (title, body) != (item.title, item.body):
                if item.author != self.parser.bot_id:
                    raise Rejected("The title and description are somebody else's message, which the bot cannot edit.")
                await self._write_text(cached, cached.root, _join_title_and_body(title, body), HeadFrame())
            if updates:
                await self._write_card(cached, item, updates)
            await self.cache.sync_reaction(cached)
            return self.cache.require_thread(item.id).item

    async def _write_card(self, cached: CachedThread, item: Item, updates: Sequence[FieldUpdate]) -> None:
        text = self.parser.render_card(cached.messages, item, updates)
        if self.transport.measure_size(text) > self.transport.max_size:
            raise Rejected("The item has more labels than one message can hold.")
        cards = [message for frame, message in self._list_own_frames(cached.messages) if isinstance(frame, StateCard)]
        # An edit notifies nobody, so the card is posted again when it must notify an assignee.
        assignees = {name for update in updates if update.kind == "assignees" for name in update.value.split()}
        if cards and assignees <= {self.parser.bot_id}:
            await self.cache.edit_message(cached, cards.pop(), text)
        else:
            await self.cache.post_reply(cached, text)
        for stale_card in cards:
            await self.cache.delete_message(cached, stale_card)

    async def _write_text(self, cached: CachedThread, head: Message, text: str, default_frame: HeadFrame) -> Message:
        """Make `head` and its parts hold `text`. The request that makes the new text visible is sent last."""
        old_frame = frames.parse_frame(head.text)[1]
        frame = old_frame if isinstance(old_frame, HeadFrame) else default_frame
        if frame.initial_updates is None and self._is_frame_optional(text):
            head, version = await self.cache.edit_message(cached, head, text), None
        else:
            head, version = await self._write_framed(cached, head, text, frame)
        for part, message in frames.list_parts(head, cached.messages):
            if part.version != version:
                await self.cache.delete_message(cached, message)
        return head

    async def _write_framed(
        self, cached: CachedThread, head: Message, text: str, old: HeadFrame
    ) -> tuple[Message, str]:
        frame, chunks = self._split_text(text, replace(old, version=old.version or _compute_digest(text)))
        texts = _render_chunks(head, frame, chunks)
        parts = frames.collect_parts(head, cached.messages) or []
        edits = [(part, new_text) for part, new_text in zip(parts, texts, strict=False) if part.text != new_text]
        if len(parts) == len(texts) and len(edits) <= 1:  # such as a lease renewal, which changes only the record
            for part, new_text in edits:
                await self.cache.edit_message(cached, part, new_text)
            return head, frame.version
        is_resumed = not parts and frame.version == _compute_digest(text)
        if not is_resumed:
            frame = replace(frame, version=_compute_digest(frame.version + text))
            texts = _render_chunks(head, frame, chunks)
        posted = {part.index for part, _ in frames.list_parts(head, cached.messages) if part.version == frame.version}
        for index in range(1, len(texts)):
            if index not in posted:
                await self.cache.post_reply(cached, texts[index])
        return head if is_resumed else await self.cache.edit_message(cached, head, texts[0]), frame.version

    def _is_frame_optional(self, text: str) -> bool:
        return frames.is_frame_optional(text, self.transport.measure_size, self.transport.max_size)

    def _split_text(self, text: str, frame: HeadFrame) -> tuple[HeadFrame, list[Chunk]]:
        # The sizing frame does not depend on the version, so that a retry produces the same chunks.
        sizing_frame = HeadFrame("0123456789ab", "fedcba987654", initial_updates=frame.initial_updates)
        chunks = frames.split_text(text, sizing_frame, self.transport.measure_size, self.transport.max_size)
        return replace(frame, part_count=len(chunks)), chunks

    def _list_own_frames(self, messages: Sequence[Message]) -> list[tuple[frames.Frame | None, Message]]:
        return [
            (self.parser.get_frame(message), message) for message in messages if message.author == self.parser.bot_id
        ]

    def _find_head(self, messages: Sequence[Message], key: str) -> Message | None:
        candidates = self._list_own_frames(messages)
        return next((head for frame, head in candidates if isinstance(frame, HeadFrame) and frame.key == key), None)

    async def _load_thread(self, item_id: str, *, refresh: bool) -> CachedThread:
        cached = self.cache.threads.get(item_id)
        if refresh or cached is None:
            cached = await self.cache.refresh(item_id, cached.root if cached else None)
        if cached is None:
            raise NotFound(f"The item {item_id} no longer exists.")
        return cached

    async def _load_item(self, item_id: str, *, refresh: bool) -> CachedThread:
        cached = await self._load_thread(item_id, refresh=refresh)
        self.cache.require_thread(item_id)
        return cached

    async def _find_reply(self, item_id: str, reply_id: str, *, refresh: bool) -> tuple[CachedThread, Message | None]:
        cached = await self._load_item(item_id, refresh=refresh)
        reply = next((message for message in cached.messages[1:] if message.id == reply_id), None)
        return (cached, reply) if reply or refresh else await self._find_reply(item_id, reply_id, refresh=True)

    def _require_comment(self, head: Message) -> Comment:
        for comment in self.cache.require_thread(head.item_id).comments:
            if comment.id == head.id:
                return comment
        raise NotFound(f"The comment {head.id} no longer exists.")


def _render_chunks(head: Message, frame: HeadFrame, chunks: Sequence[Chunk]) -> list[str]:
    chunk_frames = (PartFrame(head.id, frame.version, index) if index else frame for index in range(len(chunks)))
    return list(map(frames.render_chunk, chunks, chunk_frames, strict=True))


def _join_title_and_body(title: str, body: str) -> str:
    return " ".join(title.split()) + (f"\n\n{body}" if body else "")


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
