"""The payloads of Discord's HTTP API and gateway."""

from datetime import datetime

from msgspec import Struct, field

from adapters.chat.transport import Reaction

EMOJI: dict[Reaction, str] = {
    "working": "👀",
    "asking": "❓",
    "review": "🔍",
    "held": "✋",
    "blocker": "🚨",
    "done": "✅",
    "canceled": "🚫",
}
REPLY = 19
USER_MESSAGE_TYPES = (0, REPLY)
"""The types of a plain message and of a reply. The others are system messages."""
TEXT_CHANNEL, PUBLIC_THREAD = 0, 11
MESSAGE_CONTENT_FLAGS = 1 << 18 | 1 << 19
SUPPRESS_EMBEDS = 1 << 2
UNKNOWN_CHANNEL, MISSING_ACCESS, THREAD_ARCHIVED, THREAD_EXISTS = 10003, 50001, 50083, 160004


class ErrorBody(Struct):
    code: int = 0
    retry_after: float | None = None
    is_global: bool = field(name="global", default=False)


class User(Struct):
    id: str
    username: str = ""
    global_name: str | None = None
    bot: bool = False


class Application(Struct):
    flags: int = 0


class Overwrite(Struct):
    id: str
    """Of a role or a member."""
    allow: str = "0"
    deny: str = "0"


class Channel(Struct):
    type: int = PUBLIC_THREAD
    name: str | None = None
    guild_id: str = ""
    parent_id: str | None = None
    last_message_id: str | None = None
    message_count: int = 0
    permission_overwrites: list[Overwrite] | None = None


class RoleTags(Struct):
    bot_id: str | None = None


class Role(Struct):
    id: str
    permissions: str = "0"
    tags: RoleTags | None = None


class Member(Struct):
    roles: list[str] = []
    communication_disabled_until: datetime | None = None


class Emoji(Struct):
    name: str | None = None


class RawReaction(Struct):
    emoji: Emoji
    me: bool = False


class Attachment(Struct):
    id: str = ""
    filename: str = ""
    size: int | None = None
    url: str = ""


class EmbedField(Struct):
    name: str = ""
    value: str = ""


class Embed(Struct):
    type: str | None = "rich"
    title: str | None = None
    description: str | None = None
    fields: list[EmbedField] | None = None


class Content(Struct, kw_only=True):
    """The fields that Discord leaves empty for a bot without the Message Content Intent."""

    content: str = ""
    attachments: list[Attachment] = []
    embeds: list[Embed] = []


class Snapshot(Struct):
    message: Content


class MessageReference(Struct):
    message_id: str | None = None


class RawMessage(Content, kw_only=True):
    id: str
    channel_id: str
    author: User | None = None
    """Absent from a deletion event."""
    type: int = 0
    edited_timestamp: datetime | None = None
    webhook_id: str | None = None
    thread: Channel | None = None
    reactions: list[RawReaction] | None = None
    message_reference: MessageReference | None = None
    message_snapshots: list[Snapshot] | None = None
    referenced_message: RawMessage | None = None
    """None if it was deleted, or if Discord did not look it up."""

    @property
    def edited_at(self) -> float:
        return self.edited_timestamp.timestamp() if self.edited_timestamp else 0

    @property
    def is_from_bot(self) -> bool:
        return bool(self.webhook_id or (self.author and self.author.bot))

    @property
    def is_blank(self) -> bool:
        """True for a person's message that is only a sticker or poll, or whose content Discord has withheld."""
        has_content = self.content or self.attachments or self.embeds or self.message_snapshots
        return self.type in USER_MESSAGE_TYPES and not (has_content or self.is_from_bot)


class SessionStartLimit(Struct):
    remaining: int
    reset_after: int
    """Milliseconds."""


class Gateway(Struct):
    session_start_limit: SessionStartLimit
