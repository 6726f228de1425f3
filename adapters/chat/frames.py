"""Frames: the metadata in the last line of the bot's messages. Also splits long texts into several messages.

A long text is a head message and parts that reference it. It is visible only once all parts of the head's version
exist, so a reader sees the old text or the new one, never a mixture. Frames are encoded as arrays: keep the field
order.
"""

import base64
import re
import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from adapters.chat.transport import Message
from runtime.api import Rejected

_TRAILER = re.compile(r"(?:\A|\n)`boardmate-chat:1 ([a-z2-7]+)`\Z")
_FENCE = "```"
_CHUNK_OVERHEAD = 48
"""Space reserved for what is added after a split: code fences, and the numbers in the frame."""
_MAX_FRAME_BYTES = 32_768


class FieldUpdate(Struct, frozen=True, array_like=True):
    """The latest change that one bot made to a label, the state or the assignees."""

    kind: Literal["label", "state", "assignees"]
    value: str
    is_set: bool = True
    effective_at: float = 0
    """The time of the newest human message that the bot had read. Any later command overrides this update."""
    sequence: int = 0


class StateCard(Struct, frozen=True, array_like=True, tag="c"):
    updates: tuple[FieldUpdate, ...]


class HeadFrame(Struct, frozen=True, array_like=True, tag="h"):
    key: str = ""
    version: str = ""
    part_count: int = 1
    initial_updates: tuple[FieldUpdate, ...] | None = None
    """Set only on the root of an item that the bot created."""
    padding: tuple[int, int] = (0, 0)
    """How many characters at each end are not part of the text."""


class PartFrame(Struct, frozen=True, array_like=True, tag="p"):
    head_id: str
    version: str
    index: int
    padding: tuple[int, int] = (0, 0)


class Chunk(Struct, frozen=True):
    text: str
    padding: tuple[int, int]


Frame = StateCard | HeadFrame | PartFrame
_decode_frame = msgspec.json.Decoder(Frame).decode


def append_frame(text: str, frame: Frame) -> str:
    """Return `text` with `frame` appended as base32 in a code span, which no service rewrites."""
    encoded = base64.b32encode(zlib.compress(msgspec.json.encode(frame), wbits=-15))
    return f"{text}\n`boardmate-chat:1 {encoded.decode().rstrip('=').lower()}`"


@lru_cache(maxsize=512)
def parse_frame(text: str) -> tuple[str, Frame | None]:
    if not (match := _TRAILER.search(text)):
        return text, None
    try:
        encoded = base64.b32decode(match[1] + "=" * (-len(match[1]) % 8), casefold=True)
        frame: Frame = _decode_frame(zlib.decompressobj(wbits=-15).decompress(encoded, _MAX_FRAME_BYTES))
    except ValueError, msgspec.DecodeError, zlib.error:
        return text, None
    text = text[: match.start()]
    return (text if isinstance(frame, StateCard) else text[frame.padding[0] : len(text) - frame.padding[1]]), frame


def is_frame_optional(text: str, measure_size: Callable[[str], int], max_size: int) -> bool:
    """Return True if `text` fits one message, is unchanged by trimming, and does not look like a framed text."""
    return bool(text) and text == text.strip() and measure_size(text) <= max_size and not _TRAILER.search(text)


def split_text(text: str, head: HeadFrame, measure_size: Callable[[str], int], max_size: int) -> list[Chunk]:
    """Split `text`, at line ends where possible. A code block is closed before a split and reopened after it."""
    frame_size = max(
        measure_size(append_frame("", head)),
        measure_size(append_frame("", PartFrame("1234567890" * 2, "abcdef012345", 0))) + 24,
    )
    capacity = max_size - frame_size - _CHUNK_OVERHEAD
    if capacity < max_size // 4:
        raise Rejected("The item has more labels than one message can hold.")
    chunks: list[Chunk] = []
    start, in_code = 0, False
    while start < len(text) or not chunks:
        chunk = text[start : start + capacity]
        while measure_size(chunk) > capacity:
            chunk = chunk[: len(chunk) * capacity // measure_size(chunk)]
        if start + len(chunk) < len(text):
            midpoint = len(chunk) // 2
            chunk = chunk[: chunk.rfind("\n", midpoint) + 1 or chunk.rfind(" ", midpoint) + 1 or len(chunk)]
        start += len(chunk)
        # Services trim messages, so leading whitespace needs a prefix.
        prefix = f"{_FENCE}\n" if in_code else "…\n" if not chunk[:1].strip() else ""
        in_code ^= chunk.count(_FENCE) % 2 == 1
        suffix = f"\n{_FENCE}" if in_code else ""
        chunks.append(Chunk(prefix + chunk + suffix, (len(prefix), len(suffix))))
    return chunks


def render_chunk(chunk: Chunk, frame: HeadFrame | PartFrame) -> str:
    return append_frame(chunk.text, replace(frame, padding=chunk.padding))


def list_parts(head: Message, messages: Iterable[Message]) -> list[tuple[PartFrame, Message]]:
    """Return the parts that reference `head`, of every version."""
    frames = ((parse_frame(message.text)[1], message) for message in messages if message.author == head.author)
    return [(frame, message) for frame, message in frames if isinstance(frame, PartFrame) and frame.head_id == head.id]


def collect_parts(head: Message, messages: Iterable[Message]) -> list[Message] | None:
    """Return the messages that make up the text of `head`, or None if one is missing."""
    frame = parse_frame(head.text)[1]
    if not isinstance(frame, HeadFrame) or frame.part_count == 1:
        return [head]
    parts = {part.index: message for part, message in list_parts(head, messages) if part.version == frame.version}
    if not all(index in parts for index in range(1, frame.part_count)):
        return None
    return [head, *(parts[index] for index in range(1, frame.part_count))]
