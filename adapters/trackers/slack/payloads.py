"""The payloads of Slack's Web API and Events API."""

from contextlib import suppress
from typing import Any

from msgspec import Struct, ValidationError, convert

from adapters.chat.transport import Account, Reaction

EMOJI: dict[Reaction, str] = {
    "working": "eyes",
    "asking": "question",
    "review": "mag",
    "held": "double_vertical_bar",
    "blocker": "rotating_light",
    "done": "white_check_mark",
    "canceled": "no_entry_sign",
}
USER_MESSAGE_TYPES = (None, "", "bot_message", "file_share", "me_message", "thread_broadcast")
"""The subtypes of messages that an account wrote. The others are system messages."""


class ApiResult(Struct):
    ok: bool = True
    error: str | None = None
    needed: str | None = None


class Identity(Struct):
    url: str
    user_id: str
    bot_id: str | None = None


class Edited(Struct):
    ts: str | None = None


class RawReaction(Struct):
    name: str | None = None
    users: list[str] | None = None


class RawFile(Struct):
    """A file that is deleted, hidden by the plan's limits or not shared with the bot has little more than an `id`."""

    id: str | None = None
    name: str | None = None
    size: int | None = None
    is_external: bool | None = None
    url_private: str | None = None


class SharedMessage(Struct):
    """An element of `attachments`. It is a message only with one of the two flags."""

    is_share: bool | None = None
    is_msg_unfurl: bool | None = None
    ts: str | float | None = None
    author_id: str | None = None
    author_name: str | None = None
    text: str | None = None
    fallback: str | None = None
    files: list[RawFile] | None = None


class RawMessage(Struct):
    ts: str
    text: str | None = None
    user: str | None = None
    bot_id: str | None = None
    subtype: str | None = None
    thread_ts: str | None = None
    latest_reply: str | None = None
    reply_count: int | None = None
    edited: Edited | None = None
    reactions: list[RawReaction] | None = None
    files: list[RawFile] | None = None
    attachments: list[Any] | None = None
    """Any app can post these with any shape, so each is decoded by itself."""

    def list_shared_messages(self) -> list[SharedMessage]:
        """Return the messages that it forwards or links to, and not the previews of other links."""
        shared_messages = []
        for attachment in self.attachments or ():
            with suppress(ValidationError):
                shared_messages.append(convert(attachment, SharedMessage))
        return [shared for shared in shared_messages if shared.is_share or shared.is_msg_unfurl]


class ResponseMetadata(Struct):
    next_cursor: str | None = None


class MessagePage(Struct):
    messages: list[RawMessage]
    has_more: bool | None = None
    response_metadata: ResponseMetadata | None = None


class PostResult(Struct):
    message: RawMessage


class UpdateResult(Struct):
    text: str


class Channel(Struct):
    name: str | None = None
    is_member: bool | None = None
    is_private: bool | None = None
    is_archived: bool | None = None
    is_read_only: bool | None = None
    is_thread_only: bool | None = None
    is_non_threadable: bool | None = None


class ChannelInfo(Struct):
    channel: Channel


class Profile(Struct):
    display_name: str | None = None
    real_name: str | None = None


class User(Struct):
    id: str
    name: str | None = None
    profile: Profile | None = None
    is_bot: bool | None = None

    def to_account(self) -> Account:
        display_name = (self.profile.display_name or self.profile.real_name) if self.profile else None
        return Account(self.id, self.name or "", display_name or self.name or "", bool(self.is_bot))


class UserInfo(Struct):
    user: User


class MessageEvent(RawMessage):
    channel: str | None = None
    deleted_ts: str | None = None
    message: RawMessage | None = None
    previous_message: RawMessage | None = None
