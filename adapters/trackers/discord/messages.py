"""Extracts the quotes and files of a Discord message."""

import re
from collections.abc import Callable, Container
from math import inf

from adapters.chat.transport import File, Quote, append_file_names
from adapters.trackers.discord import markup, payloads
from adapters.trackers.discord.payloads import Attachment, Content, RawMessage

_EXPIRY = re.compile(r"[?&]ex=([0-9a-f]{1,12})(?:&|$)")


def convert_file(attachment: Attachment) -> File:
    expires_at = int(match[1], 16) if (match := _EXPIRY.search(attachment.url)) else inf
    return File(attachment.id, attachment.filename, attachment.size, attachment.url, expires_at)


def list_quotes(raw: RawMessage, decode_text: Callable[[str], str], omitted_bot_ids: Container[str]) -> list[Quote]:
    """Return what `raw` forwards or replies to, except a message of one of `omitted_bot_ids`."""
    source_id = (raw.message_reference.message_id if raw.message_reference else None) or ""
    if raw.message_snapshots:  # Discord does not name a snapshot's author
        return [Quote("forward", source_id, "", _join_snapshots(raw, decode_text))]
    if raw.type != payloads.REPLY:
        return []
    source = raw.referenced_message
    # Discord sends the source as it is now, and the reply's author has not seen a later edit.
    if source is None or source.edited_at > markup.get_timestamp(raw.id):
        return [Quote("reply", source_id, "", "")]
    author = source.author or payloads.User("")
    if source.type not in payloads.USER_MESSAGE_TYPES or (author.bot and author.id in omitted_bot_ids):
        return []
    text = _join_snapshots(source, decode_text) or _format_content(source, decode_text)
    return [Quote("reply", source_id, "" if source.message_snapshots else author.id, text)]


def _join_snapshots(raw: RawMessage, decode_text: Callable[[str], str]) -> str:
    return "\n".join(_format_content(snapshot.message, decode_text) for snapshot in raw.message_snapshots or ())


def _format_content(content: Content, decode_text: Callable[[str], str]) -> str:
    """Include the embeds that a bot wrote, such as an alert, and not the previews of links."""
    lines = [content.content]
    for embed in (embed for embed in content.embeds if embed.type == "rich"):
        lines += [embed.title or "", embed.description or "", *(f"{f.name}: {f.value}" for f in embed.fields or ())]
    text = decode_text("\n".join(filter(None, lines)))
    return append_file_names(text, (attachment.filename for attachment in content.attachments))
