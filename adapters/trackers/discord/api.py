"""Discord's HTTP API as a chat transport. A thread is a channel whose id is that of its root message."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import anyio.to_thread
import msgspec

from adapters.chat.storage import FileStorage
from adapters.chat.transport import (
    Account,
    ChatOptions,
    File,
    Message,
    Page,
    PushEvent,
    Reaction,
    Transport,
    append_file_names,
)
from adapters.trackers.discord import limits, markup, messages, payloads, permissions
from adapters.trackers.discord.payloads import EMOJI, Channel, ErrorBody, RawMessage
from runtime.api import (
    Connection,
    NotFound,
    RateLimited,
    Rejected,
    Reply,
    RequestKind,
    SettingsError,
    TrackerError,
    Unauthorized,
    Unavailable,
    build_path,
    truncate_to_line,
)

API_URL = "https://discord.com/api/v10"
STORAGE_URL = "https://cdn.discordapp.com/attachments"
PAGE_SIZE = 100
MAX_REMEMBERED_IDS = 10_000
IDENTIFY_RESERVE = 100
"""Discord resets the token of a bot that starts more than 1,000 sessions in a day, so the last ones are never used."""


class Options(ChatOptions, frozen=True, kw_only=True):
    gateway: bool = True

    def __post_init__(self) -> None:
        for channel, key in self.channel_keys.items():
            if not markup.SNOWFLAKE.fullmatch(channel):
                raise ValueError(f"{key} must be a channel's ID, the long number that Copy Channel ID gives")


class _ThreadArchived(Rejected):
    pass


class _UnknownChannel(NotFound):
    pass


def classify_reply(reply: Reply) -> TrackerError | None:
    if not 400 <= reply.status < 500:
        return None
    try:
        body = reply.json(ErrorBody)
    except Unavailable:  # a proxy's error page, which does not mean that a message is deleted
        if reply.status not in (401, 429):
            return Unavailable(str(reply.error()))
        body = ErrorBody()
    if reply.status == 429:
        return limits.build_limit_error(reply, body)
    error_types: dict[int, type[TrackerError]] = {
        payloads.MISSING_ACCESS: Unauthorized,
        payloads.THREAD_ARCHIVED: _ThreadArchived,
        payloads.UNKNOWN_CHANNEL: _UnknownChannel,
    }
    return error_types[body.code](str(reply.error())) if body.code in error_types else None


class DiscordTransport(Transport[Options]):
    max_size = 2000

    api_name = "Discord's API"
    user_id_pattern, user_id_hint = markup.SNOWFLAKE, "user ID, the long number that Copy User ID gives"
    channel_errors = (Unauthorized, Rejected)
    channel_hint = "Check the ID, and that the bot is on the server and has View Channel there."

    def __init__(self, connection: Connection[Options]) -> None:
        headers = {"Authorization": f"Bot {connection.api_key.strip()}", "User-Agent": "DiscordBot (boardmate, 1)"}
        super().__init__(connection, headers, self._inspect_reply)
        self._buckets, self._storage = limits.Buckets(), FileStorage(connection, STORAGE_URL)
        # discord.py has no setting for its URLs, so with another `endpoint` it would send the token to `API_URL`.
        uses_gateway = connection.options.gateway and connection.endpoint.strip().rstrip("/") == API_URL
        if uses_gateway:
            self.require_extra("gateway", "discord", "discord")
        self.is_push_enabled = uses_gateway and not connection.read_only
        self._role_id: str | None = None
        self._guild_ids: dict[str, str] = {}
        self._parent_ids: dict[str, str | None] = {}
        self._nonempty_channels: set[str] = set()
        self._blank_ids: set[str] = set()
        """The messages that were blank although the bot had the Message Content Intent."""

    async def fetch_bot_id(self) -> str:
        user = await self._get(payloads.User, "users", "@me")
        await self._check_content_intent(SettingsError)
        return user.id

    async def check_channel(self, channel: str, key: str) -> None:
        details = await self._get(Channel, "channels", channel)
        if details.type != payloads.TEXT_CHANNEL:
            raise SettingsError(f"{key} must be a server's text channel.")
        self._guild_ids[channel] = details.guild_id
        await self._check_permissions(channel, details, SettingsError)

    async def _check_content_intent(self, error_type: type[Exception]) -> None:
        application = await self._get(payloads.Application, "oauth2", "applications", "@me")
        if not application.flags & payloads.MESSAGE_CONTENT_FLAGS:
            advice = "Turn it on in the Developer Portal, on the application's Bot page."
            raise error_type(f"{self.settings_path}.api_key is of a bot without the Message Content Intent. {advice}")

    async def _check_permissions(self, channel: str, details: Channel, error_type: type[Exception]) -> None:
        options = self.connection.options
        roles = await self._get(list[payloads.Role], "guilds", details.guild_id, "roles")
        member = await self._get(payloads.Member, "guilds", details.guild_id, "members", self.bot_id)
        if channel == options.channel:
            self._role_id = next((role.id for role in roles if role.tags and role.tags.bot_id == self.bot_id), None)
        if problem := permissions.describe_permission_problem(details, roles, member, self.bot_id, self.http.now()):
            raise error_type(f"{self.settings_path}.{options.channel_keys[channel]} cannot be used: {problem}")

    async def _verify_messages(self, channel: str, raw_messages: Sequence[RawMessage], *, expects_any: bool) -> None:
        """Raise `Unauthorized` if `raw_messages` are missing or blank because a permission was withdrawn.

        Discord reports neither as an error, and the items would lose their claims and holds.
        """
        if expects_any and not raw_messages:
            await self._check_permissions(channel, (await self._request("GET", channel)).json(Channel), Unauthorized)
        if blank_ids := {raw.id for raw in raw_messages if raw.is_blank} - self._blank_ids:
            await self._check_content_intent(Unauthorized)
            self._blank_ids = blank_ids | (self._blank_ids if len(self._blank_ids) < MAX_REMEMBERED_IDS else set())

    def measure_size(self, text: str) -> int:
        return len(markup.encode_text(text, self.trusted_ids).encode("utf-16-le", errors="replace")) // 2

    async def fetch_history(self, channel: str, before_id: str | None = None) -> Page:
        page = await self._list_messages(channel, before_id)
        await self._verify_messages(channel, page, expects_any=not before_id and channel in self._nonempty_channels)
        if page:
            self._nonempty_channels.add(channel)
        elif not before_id:
            self._nonempty_channels.discard(channel)
        return Page([self._convert_message(channel, raw) for raw in page], len(page) == PAGE_SIZE)

    async def fetch_thread(self, channel: str, root_id: str, root: Message | None) -> Sequence[Message]:
        if not markup.SNOWFLAKE.fullmatch(root_id):
            return ()
        if root is None:
            raw_root = (await self._request("GET", channel, "messages", root_id)).json(RawMessage)
            await self._verify_messages(channel, [raw_root], expects_any=False)
            root = self._convert_message(channel, raw_root)
            if not root.last_reply_id:
                return [root]
        replies: list[RawMessage] = []
        with suppress(NotFound):  # nobody has started the thread
            replies += (page := await self._list_messages(root_id))
            while len(page) == PAGE_SIZE:
                replies += (page := await self._list_messages(root_id, page[-1].id))
        await self._verify_messages(channel, replies, expects_any=root.reply_count > 0)
        return [root, *(self._convert_message(channel, raw) for raw in replies)]

    async def post_message(self, channel: str, root: Message | None, text: str, key: str | None) -> Message:
        body = self._build_body(text) | ({"nonce": key, "enforce_nonce": True} if key else {})
        if root and not root.last_reply_id:
            await self._start_thread(root)
        try:
            reply = await self._request("POST", root.id if root else channel, "messages", json=body, kind="write")
        except _UnknownChannel:
            raise NotFound("The thread has been deleted.") from None
        self._nonempty_channels.add(channel)
        return self._convert_message(channel, reply.json(RawMessage))

    async def edit_message(self, message: Message, text: str) -> Message:
        reply = await self._modify_message("PATCH", message, self._build_body(text))
        return self._convert_message(message.channel, reply.json(RawMessage))

    async def delete_message(self, message: Message) -> None:
        await self._modify_message("DELETE", message)

    async def set_reaction(self, root: Message, reaction: Reaction, is_added: bool) -> None:
        method = "PUT" if is_added else "DELETE"
        await self._request(method, root.channel, "messages", root.id, "reactions", EMOJI[reaction], "@me")

    async def download_file(self, file: File, max_bytes: int) -> bytes:
        return (await self._storage.download(file.download_url, max_bytes)).body

    async def fetch_account(self, account_id: str) -> Account:
        if not markup.SNOWFLAKE.fullmatch(account_id):
            raise NotFound(f"{account_id!r} is not a user ID.")
        user = await self._get(payloads.User, "users", account_id)
        return Account(user.id, user.username, user.global_name or user.username, user.bot)

    async def fetch_channel_name(self, channel: str) -> str:
        return (await self._request("GET", channel)).json(Channel).name or ""

    async def receive_events(self, on_event: Callable[[PushEvent | None], None]) -> None:
        async def handle_message(payload: dict[str, Any]) -> None:
            if event := await self.convert_event(msgspec.convert(payload, RawMessage)):
                on_event(event)

        module = await anyio.to_thread.run_sync(import_module, "adapters.trackers.discord.gateway")  # slow to import
        await module.receive_events(self.connection, self._check_session_limit, handle_message, lambda: on_event(None))

    async def convert_event(self, raw: RawMessage) -> PushEvent | None:
        """Return None for a system message, or one outside the board's channels."""
        is_root = raw.channel_id in self._guild_ids
        channel = raw.channel_id if is_root else await self._fetch_parent_id(raw.channel_id)
        if channel not in self._guild_ids or raw.type not in payloads.USER_MESSAGE_TYPES:
            return None
        message = self._convert_message(channel, raw) if raw.author else None
        return PushEvent(channel, raw.id if is_root else raw.channel_id, message)

    async def _check_session_limit(self) -> None:
        """Raise `RateLimited` if `IDENTIFY_RESERVE` or fewer sessions remain. Discord's count survives restarts."""
        limit = (await self._get(payloads.Gateway, "gateway", "bot")).session_start_limit
        if limit.remaining <= IDENTIFY_RESERVE:
            raise RateLimited(
                f"The bot may start only {limit.remaining} more sessions today.", limit.reset_after / 1000
            )

    async def _fetch_parent_id(self, channel: str) -> str | None:
        if channel not in self._parent_ids:
            if len(self._parent_ids) > MAX_REMEMBERED_IDS:
                self._parent_ids.clear()
            self._parent_ids[channel] = None  # requested only once; polling finds any event that is dropped meanwhile
            with suppress(TrackerError):
                details = await self._get(Channel, "channels", channel)
                self._parent_ids[channel] = details.parent_id if details.type == payloads.PUBLIC_THREAD else None
        return self._parent_ids.get(channel)

    async def _list_messages(self, channel: str, before_id: str | None = None) -> list[RawMessage]:
        query = {"limit": str(PAGE_SIZE)} | ({"before": before_id} if before_id else {})
        return (await self._request("GET", channel, "messages", params=query)).json(list[RawMessage])

    async def _start_thread(self, root: Message) -> None:
        name = truncate_to_line(root.text.replace(f"@{self.bot_id}", "").strip().partition("\n")[0], 100) or "Boardmate"
        body = {"name": name, "auto_archive_duration": 10_080}
        reply = await self._request("POST", root.channel, "messages", root.id, "threads", json=body, allow=(400,))
        if (error := reply.error()) and reply.json(ErrorBody).code != payloads.THREAD_EXISTS:
            raise error
        self._parent_ids[root.id] = root.channel

    async def _modify_message(self, method: str, message: Message, body: object = None) -> Reply:
        channel = message.root_id or message.channel
        try:
            return await self._request(method, channel, "messages", message.id, json=body)
        except _ThreadArchived:  # a post unarchives a thread, but an edit does not
            await self._request("PATCH", channel, json={"archived": False})
            return await self._request(method, channel, "messages", message.id, json=body)

    async def _request(
        self, method: str, channel: str, *segments: str, kind: RequestKind = "idempotent", **options: Any
    ) -> Reply:
        """Send a request under `channel`. `options` go to `Http.request`."""
        try:
            return await self._send(method, ("channels", channel, *segments), kind, **options)
        except _UnknownChannel as error:
            if channel in self._guild_ids:  # its items are inaccessible, which must not be reported as deletions
                raise Unauthorized(str(error)) from None
            raise

    async def _get[T](self, shape: type[T], *segments: str) -> T:
        return (await self._send("GET", segments, "read")).json(shape)

    async def _send(self, method: str, segments: Sequence[str], kind: RequestKind, **options: Any) -> Reply:
        path = build_path(*segments).replace("/%40me", "/@me")
        kind, route = "read" if method == "GET" else kind, limits.build_route(method, path)
        return await self.http.request(method, path, kind=kind, route=route, **options)

    def _inspect_reply(self, reply: Reply) -> TrackerError | None:
        """Pause the routes that `reply` has exhausted, and return its error."""
        for route, delay in self._buckets.record_reply(reply).items():
            self.http.rest(delay, route)
        return classify_reply(reply)

    def _build_body(self, text: str) -> dict[str, object]:
        content = markup.encode_text(text, self.trusted_ids)
        # An empty `parse` keeps @everyone, @here and roles as plain text. Each edit must repeat it.
        mentions = {"parse": [], "users": sorted(user for user in self.trusted_ids if f"<@{user}>" in content)[:100]}
        return {"content": content, "allowed_mentions": mentions, "flags": payloads.SUPPRESS_EMBEDS}

    def _decode_text(self, text: str) -> str:
        return markup.decode_text(text, self.bot_id, self._role_id)

    def _convert_message(self, channel: str, raw: RawMessage) -> Message:
        text = append_file_names(self._decode_text(raw.content), (each.filename for each in raw.attachments))
        is_root, is_user_message = raw.channel_id == channel, raw.type in payloads.USER_MESSAGE_TYPES
        # In a thread, the fleets' messages are comments already, and `1` in reply to a question must stay plain.
        quotes = messages.list_quotes(raw, self._decode_text, () if is_root else {self.bot_id, *self.trusted_ids})
        own_reactions = {each.emoji.name for each in raw.reactions or () if each.me}
        last_reply_id = raw.thread.last_message_id if raw.thread else None
        return Message(
            id=raw.id,
            channel=channel,
            root_id=None if is_root else raw.channel_id,
            author=raw.author.id if raw.author else "",
            is_from_bot=raw.is_from_bot,
            text=text if is_user_message else "",
            quotes=tuple(quotes) if is_user_message else (),
            files=tuple(messages.convert_file(each) for each in raw.attachments if self._storage.contains(each.url)),
            created_at=markup.get_timestamp(raw.id),
            edited_at=raw.edited_at,
            url=f"https://discord.com/channels/{self._guild_ids[channel]}/{raw.channel_id}/{raw.id}",
            last_reply_id=last_reply_id,
            replied_at=markup.get_timestamp(last_reply_id) if last_reply_id else 0,
            reply_count=raw.thread.message_count if raw.thread else 0,
            reactions=frozenset(reaction for reaction, emoji in EMOJI.items() if emoji in own_reactions),
        )
