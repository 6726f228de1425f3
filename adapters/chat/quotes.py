"""Forwarded and replied-to messages. Their text is an outsider's, whoever wrote or forwarded it.

It is never part of `Message.text`, which alone is parsed for commands, mentions, labels, titles and frames.
"""

from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import replace

from adapters.chat.frames import parse_frame
from adapters.chat.transport import Message, Quote
from runtime.api import format_quotation, truncate_to_line
from runtime.domain.text.signature import parse_post

MAX_QUOTES = 5


def append_quotes(text: str, message: Message) -> str:
    """Return `text` followed by the quotes of `message`. A bot's are omitted, because its marker must come last."""
    quotes = [] if message.is_from_bot else [quote for quote in message.quotes if quote.text]
    return "\n\n".join(filter(None, [text, *map(_format_quote, quotes[:MAX_QUOTES])]))


def pin_quotes(messages: Iterable[Message], previous: Iterable[Message]) -> list[Message]:
    """Return `messages` with each quote as in `previous`, so that its author cannot edit a trusted message."""
    pinned = {(message.id, quote.message_id): quote for message in previous for quote in message.quotes if quote.text}
    return [
        replace(message, quotes=tuple(pinned.get((message.id, quote.message_id), quote) for quote in message.quotes))
        if message.quotes
        else message
        for message in messages
    ]


@lru_cache(maxsize=128)
def _format_quote(quote: Quote) -> str:
    author = truncate_to_line(quote.author, 60).replace("`", "'")
    source = "A forwarded message" if quote.kind == "forward" else "The message that this replies to"
    source += f", written by `{author}`." if author else ", whose author is unknown."
    return format_quotation(source, parse_post(parse_frame(quote.text)[0]).text)
