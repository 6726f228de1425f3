"""The base class of chat adapters. Text passes through it without the service's escapes, and with `@id` mentions."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from re import Pattern
from typing import ClassVar, Literal

from msgspec import Struct

from runtime.api import (
    Classifier,
    Connection,
    Http,
    NotFound,
    SettingsError,
    TrackerError,
    Unauthorized,
    truncate_to_line,
)

Reaction = Literal["working", "asking", "review", "held", "blocker", "done", "canceled"]
FILE_LINE_PREFIX = "[file: "


class File(Struct, frozen=True):
    """An upload in the service's own storage."""

    id: str
    name: str
    size: int | None
    download_url: str
    expires_at: float = inf
    """When `download_url` stops working. A new read of the message gives a new one."""


class Quote(Struct, frozen=True):
    """A message that another one forwards or replies to."""

    kind: Literal["forward", "reply"]
    message_id: str
    author: str
    text: str
    """Empty if the message is unavailable."""


def append_file_names(text: str, names: Iterable[str]) -> str:
    lines = (f"{FILE_LINE_PREFIX}{truncate_to_line(name, 255) or 'unnamed'}]" for name in names)
    return "\n".join(filter(None, [text, *lines]))


class Message(Struct, frozen=True, kw_only=True):
    id: str
    channel: str
    root_id: str | None = None
    """For a reply, the id of the first message of its thread."""
    author: str
    is_from_bot: bool = False
    text: str
    """Empty for a system message, such as a notice that someone joined."""
    quotes: tuple[Quote, ...] = ()
    files: tuple[File, ...] = ()
    created_at: float
    edited_at: float = 0
    url: str = ""
    last_reply_id: str | None = None
    replied_at: float = 0
    reply_count: int = 0
    reactions: frozenset[Reaction] = frozenset()
    """Only those that the bot added."""

    @property
    def item_id(self) -> str:
        return f"{self.channel}-{self.root_id or self.id}"

    @property
    def updated_at(self) -> float:
        return max(self.created_at, self.edited_at)


class Page(Struct, frozen=True):
    """Top-level messages, newest first. `boundary` is the oldest of them, or None if no page follows."""

    messages: Sequence[Message]
    has_more: bool

    @property
    def boundary(self) -> Message | None:
        return self.messages[-1] if self.has_more and self.messages else None


class PushEvent(Struct, frozen=True):
    """Names a thread to read again. Its `message`, None after a deletion, is never stored as the thread's state."""

    channel: str
    root_id: str
    message: Message | None = None


class Account(Struct, frozen=True):
    id: str
    name: str
    display_name: str
    is_bot: bool


class ChatOptions(Struct, frozen=True, kw_only=True):
    channel: str
    status_channel: str = ""

    @property
    def tracking_channel(self) -> str:
        return self.status_channel or self.channel

    @property
    def channel_keys(self) -> dict[str, str]:
        """The settings key of each channel id."""
        return {self.tracking_channel: "status_channel", self.channel: "channel"}


class Transport[Options: ChatOptions](ABC):
    """`NotFound` means that one message is deleted. An inaccessible channel raises `Unauthorized`."""

    max_size: ClassVar[int]
    api_name: ClassVar[str]
    user_id_pattern: ClassVar[Pattern[str]]
    user_id_hint: ClassVar[str]
    channel_errors: ClassVar[tuple[type[TrackerError], ...]] = (Unauthorized,)
    """The errors of `check_channel` that mean that the channel setting is wrong."""
    channel_hint: ClassVar[str]
    """The fix for one of `channel_errors`."""
    is_push_enabled: bool

    def __init__(self, connection: Connection[Options], headers: Mapping[str, str], classify: Classifier) -> None:
        self.connection, self.settings_path, self.bot_id = connection, f"trackers.{connection.name}", ""
        key = f"{self.settings_path}.trusted"
        if not connection.trusted:
            raise SettingsError(f"{key} must list the people who may command the bot, by {self.user_id_hint}.")
        for name in connection.trusted:
            if not self.user_id_pattern.fullmatch(name.strip()):  # anyone can take a display name
                raise SettingsError(f"{key} and reviewer must name people by {self.user_id_hint}, not by {name!r}.")
        self.trusted_ids = {name.strip() for name in connection.trusted}
        self.http = Http(connection, connection.endpoint, headers, classify=classify)

    def require_extra(self, key: str, extra: str, *modules: str) -> None:
        if not all(map(importlib.util.find_spec, modules)):
            advice = f"run `pip install 'boardmate[{extra}]'`, or turn it off to poll"
            raise SettingsError(f"{self.settings_path}.{key} needs an extra: {advice}.")

    async def log_in(self) -> None:
        """Set `bot_id` and check the channels. Raise `SettingsError`, naming the key, if a setting is wrong."""
        try:
            self.bot_id = await self.fetch_bot_id()
        except Unauthorized as error:
            raise SettingsError(f"{self.settings_path}.api_key is not accepted: {error}") from None
        except NotFound:
            raise SettingsError(f"{self.settings_path}.endpoint is not the address of {self.api_name}.") from None
        for channel, key in self.connection.options.channel_keys.items():
            try:
                await self.check_channel(channel, f"{self.settings_path}.{key}")
            except self.channel_errors as error:
                raise SettingsError(f"{self.settings_path}.{key} cannot be read: {error} {self.channel_hint}") from None

    @abstractmethod
    async def fetch_bot_id(self) -> str: ...

    @abstractmethod
    async def check_channel(self, channel: str, key: str) -> None:
        """Raise `SettingsError`, naming `key` and the fix, if the bot lacks a permission that a run needs there."""

    @abstractmethod
    def measure_size(self, text: str) -> int: ...

    @abstractmethod
    async def fetch_history(self, channel: str, before_id: str | None = None) -> Page:
        """Return one page of the top-level messages of `channel`."""

    @abstractmethod
    async def fetch_thread(self, channel: str, root_id: str, root: Message | None) -> Sequence[Message]:
        """Return the root and every reply. `root` is a recent copy, which may be used to save a request."""

    @abstractmethod
    async def post_message(self, channel: str, root: Message | None, text: str, key: str | None) -> Message:
        """Post `text`, notifying only the trusted accounts that it mentions."""

    @abstractmethod
    async def edit_message(self, message: Message, text: str) -> Message: ...

    @abstractmethod
    async def delete_message(self, message: Message) -> None: ...

    @abstractmethod
    async def set_reaction(self, root: Message, reaction: Reaction, is_added: bool) -> None:
        """Add or remove `reaction`. Must be idempotent."""

    @abstractmethod
    async def download_file(self, file: File, max_bytes: int) -> bytes:
        """Return the content of `file`. Raise `Rejected` if it exceeds `max_bytes`."""

    @abstractmethod
    async def fetch_account(self, account_id: str) -> Account: ...

    @abstractmethod
    async def fetch_channel_name(self, channel: str) -> str: ...

    @abstractmethod
    async def receive_events(self, on_event: Callable[[PushEvent | None], None]) -> None:
        """Call `on_event` with None on each connect, and with each event, until the connection is lost.

        It is not called again after a `SettingsError`, nor before the `retry_after` of a `RateLimited`.
        """
