"""The Web API as a chat transport. Each method has a rate limit of its own, and posting has one per channel."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import anyio.to_thread
import msgspec
from msgspec.structs import replace

from adapters.chat.storage import FileStorage
from adapters.chat.transport import (
    Account,
    ChatOptions,
    File,
    Message,
    Page,
    PushEvent,
    Quote,
    Reaction,
    Transport,
    append_file_names,
)
from adapters.trackers.slack import access, markup, payloads
from adapters.trackers.slack.payloads import EMOJI, ApiResult, RawFile, RawMessage, SharedMessage
from runtime.api import (
    Connection,
    NotFound,
    RateLimited,
    Rejected,
    Reply,
    SettingsError,
    TrackerError,
    Unauthorized,
    Unavailable,
)

_TIMESTAMP = re.compile(r"[0-9]{10}\.[0-9]{6}")
_NO_OP_ERRORS = ("already_reacted", "no_reaction")
_NOT_FOUND_ERRORS = ("thread_not_found", "message_not_found", "user_not_found")
_TRANSIENT_ERRORS = ("internal_error", "fatal_error", "service_unavailable", "request_timeout", "team_added_to_org")
_AUTHORIZATION_ERRORS = (
    *("invalid_auth", "not_authed", "account_inactive", "token_revoked", "token_expired", "missing_scope"),
    *("not_allowed_token_type", "channel_not_found", "not_in_channel", "is_archived", "access_denied"),
    *("accesslimited", "org_login_required", "team_access_not_granted"),
)


class Options(ChatOptions, frozen=True, kw_only=True):
    app_token: str = ""
    """An app-level token, which turns Socket Mode on."""

    def __post_init__(self) -> None:
        for channel, key in self.channel_keys.items():
            if not re.fullmatch(r"[CG][A-Z0-9]{8,}", channel):
                raise ValueError(f"{key} must be a channel's ID, such as C012AB3CD, shown on its About tab")
        if self.app_token and not self.app_token.startswith("xapp-"):
            raise ValueError("app_token must be an app-level token, which starts with xapp-")


def classify_reply(reply: Reply) -> TrackerError | None:
    """Map the error code in `reply` to an exception. Slack reports most errors with HTTP 200."""
    result = reply.json(ApiResult) if reply.status == 200 else ApiResult()
    if result.ok or result.error in _NO_OP_ERRORS:
        return None
    text = f"{reply.subject} with {result.error}{f', and needs {result.needed}' if result.needed else ''}."
    if result.error in ("ratelimited", "rate_limited"):
        return RateLimited(text, reply.retry_after or 30, reply.route)
    error_types = {_NOT_FOUND_ERRORS: NotFound, _TRANSIENT_ERRORS: Unavailable, _AUTHORIZATION_ERRORS: Unauthorized}
    return next((error_type for codes, error_type in error_types.items() if result.error in codes), Rejected)(text)


class SlackTransport(Transport[Options]):
    max_size = 3900
    """In bytes, which is conservative: `chat.update` rejects more than 4,000 characters."""

    api_name = "Slack's Web API"
    user_id_pattern, user_id_hint = markup.USER_ID, "member ID, such as U012AB3CD"
    channel_hint = "Check the ID, invite the bot, and give it channels:read, or groups:read for a private channel."

    def __init__(self, connection: Connection[Options]) -> None:
        headers = {"Authorization": f"Bearer {connection.api_key}"}
        super().__init__(connection, headers, classify_reply)
        self._storage = FileStorage(connection, access.build_storage_url(connection.endpoint), headers)
        if connection.options.app_token:
            self.require_extra("app_token", "slack", "slack_sdk", "aiohttp")
        # Slack sends each event to only one connection, so a dry run would take events from the fleet.
        self.is_push_enabled = bool(connection.options.app_token) and not connection.read_only
        self._workspace_url = ""
        self._scopes: set[str] | None = None
        """None if a proxy has removed the header that lists them."""

    async def fetch_bot_id(self) -> str:
        identity = await self._fetch_identity()
        if not identity.bot_id:
            raise SettingsError(f"{self.settings_path}.api_key must be a bot token, which starts with xoxb-.")
        self._workspace_url = identity.url.rstrip("/")
        if self.connection.read_only:  # for `doctor`; a fleet reports these only when it needs them
            for scope in access.OPTIONAL_SCOPES:
                self._report_scope(scope)
        return identity.user_id

    async def check_channel(self, channel: str, key: str) -> None:
        details = await self._fetch_channel(channel)
        if problem := access.describe_channel_problem(details):
            raise SettingsError(f"{key} {problem}.")
        if self._scopes is not None and (missing := access.list_missing_scopes(self._scopes, details)):
            lack = f"{self.settings_path}.api_key lacks {', '.join(missing)}, which the bot needs in {key}."
            raise SettingsError(f"{lack} {access.REINSTALL_ADVICE}")

    def measure_size(self, text: str) -> int:
        return len(markup.encode_text(text, self.trusted_ids).encode(errors="replace"))

    async def fetch_history(self, channel: str, before_id: str | None = None) -> Page:
        query = {"channel": channel, "limit": "100"} | ({"latest": before_id} if before_id else {})
        page = await self._read("conversations.history", payloads.MessagePage, query)
        return Page([self._convert_message(channel, raw) for raw in page.messages], bool(page.has_more))

    async def fetch_thread(self, channel: str, root_id: str, root: Message | None) -> Sequence[Message]:
        query = {"channel": channel, "ts": root_id, "limit": "200"}
        messages: list[Message] = []
        while _TIMESTAMP.fullmatch(root_id):
            page = await self._read("conversations.replies", payloads.MessagePage, query)
            messages += [self._convert_message(channel, raw) for raw in page.messages]
            if not (page.response_metadata and page.response_metadata.next_cursor):
                break
            query["cursor"] = page.response_metadata.next_cursor
        return messages if any(message.id == root_id and not message.root_id for message in messages) else ()

    async def post_message(self, channel: str, root: Message | None, text: str, key: str | None) -> Message:
        body = self._build_body(channel, text) | {"unfurl_links": False, "unfurl_media": False}
        body |= {"thread_ts": root.id} if root else {}
        reply = await self.http.request("POST", "chat.postMessage", json=body, route=f"chat.postMessage in {channel}")
        message = self._convert_message(channel, reply.json(payloads.PostResult).message)
        if root and not message.root_id:  # with its root deleted, Slack posts a reply in the channel itself
            with suppress(TrackerError):
                await self.delete_message(message)
            raise NotFound("The thread no longer exists.")
        return message

    async def edit_message(self, message: Message, text: str) -> Message:
        body = self._build_body(message.channel, text) | {"ts": message.id}
        updated = await self._write("chat.update", payloads.UpdateResult, body)
        return replace(message, text=markup.decode_text(updated.text), edited_at=self.http.now() // 1)

    async def delete_message(self, message: Message) -> None:
        body = {"channel": message.channel, "ts": message.id}
        await self._write("chat.delete", ApiResult, body)

    async def set_reaction(self, root: Message, reaction: Reaction, is_added: bool) -> None:
        body = {"channel": root.channel, "timestamp": root.id, "name": EMOJI[reaction]}
        await self._write("reactions.add" if is_added else "reactions.remove", ApiResult, body)

    async def download_file(self, file: File, max_bytes: int) -> bytes:
        await self._require_scope("files:read")
        reply = await self._storage.download(file.download_url, max_bytes)
        # Slack refuses a download by redirecting to its sign-in page, which has the status 200.
        if reply.headers.get("content-type", "").startswith("text/html") and len(reply.body) != file.size:
            raise Rejected("Slack sent its sign-in page in place of the file. Check that the bot has files:read.")
        return reply.body

    async def fetch_account(self, account_id: str) -> Account:
        await self._require_scope("users:read")
        return (await self._read("users.info", payloads.UserInfo, {"user": account_id})).user.to_account()

    async def fetch_channel_name(self, channel: str) -> str:
        return (await self._fetch_channel(channel)).name or ""

    async def receive_events(self, on_event: Callable[[PushEvent | None], None]) -> None:
        def handle_message(payload: dict[str, Any]) -> None:
            on_event(self.convert_event(msgspec.convert(payload, payloads.MessageEvent)))

        module = await anyio.to_thread.run_sync(import_module, "adapters.trackers.slack.socket_mode")  # slow to import
        await module.receive_events(self.connection, handle_message, lambda: on_event(None))

    def convert_event(self, event: payloads.MessageEvent) -> PushEvent:
        channel, raw = event.channel or "", event.message or event.previous_message or event
        if event.subtype == "message_deleted":
            return PushEvent(channel, raw.thread_ts or event.deleted_ts or raw.ts)
        return PushEvent(channel, raw.thread_ts or raw.ts, self._convert_message(channel, raw))

    async def _read[T](self, method: str, shape: type[T], query: Mapping[str, str]) -> T:
        return (await self.http.request("GET", method, params=query, route=method)).json(shape)

    async def _write[T](self, method: str, shape: type[T], body: object) -> T:
        return (await self.http.request("POST", method, json=body, kind="idempotent", route=method)).json(shape)

    async def _require_scope(self, scope: str) -> None:
        if self._scopes is not None and scope not in self._scopes:
            await self._fetch_identity()  # a reinstalled app keeps its token, with the new scopes
        if problem := self._report_scope(scope):
            raise Rejected(problem)

    def _report_scope(self, scope: str) -> str | None:
        """Report and return the problem if the token lacks the optional `scope`. Otherwise clear it."""
        lack = f"{self.settings_path}.api_key lacks {scope}, so {access.OPTIONAL_SCOPES[scope]}."
        problem = None if self._scopes is None or scope in self._scopes else f"{lack} {access.REINSTALL_ADVICE}"
        self.connection.observer.problem(scope, problem)
        return problem

    async def _fetch_identity(self) -> payloads.Identity:
        """Also update `_scopes`."""
        reply = await self.http.request("GET", "auth.test", route="auth.test")
        header = reply.headers.get("x-oauth-scopes")
        self._scopes = None if header is None else {scope.strip() for scope in header.split(",")}
        return reply.json(payloads.Identity)

    async def _fetch_channel(self, channel: str) -> payloads.Channel:
        return (await self._read("conversations.info", payloads.ChannelInfo, {"channel": channel})).channel

    def _build_body(self, channel: str, text: str) -> dict[str, object]:
        # Unless `parse` is none, an edit turns a plain @channel into a notification.
        return {"channel": channel, "text": markup.encode_text(text, self.trusted_ids), "parse": "none"}

    def _convert_message(self, channel: str, raw: RawMessage) -> Message:
        root_id = raw.thread_ts if raw.thread_ts not in ("", raw.ts) else None
        is_user_message = raw.subtype in payloads.USER_MESSAGE_TYPES
        own_reactions = {each.name for each in raw.reactions or () if self.bot_id in (each.users or ())}
        link = f"{self._workspace_url}/archives/{channel}/p{raw.ts.replace('.', '')}"
        return Message(
            id=raw.ts,
            channel=channel,
            root_id=root_id,
            author=raw.user or raw.bot_id or "",
            is_from_bot=bool(raw.bot_id),
            text=_format_text(raw.text, raw.files) if is_user_message else "",
            quotes=tuple(map(_convert_quote, raw.list_shared_messages())) if is_user_message else (),
            files=tuple(filter(None, map(self._convert_file, raw.files or ()))),
            created_at=float(raw.ts),
            edited_at=float(raw.edited.ts or 0) if raw.edited else 0,
            url=f"{link}?thread_ts={root_id}" if root_id else link,
            last_reply_id=raw.latest_reply,
            replied_at=float(raw.latest_reply or 0),
            reply_count=raw.reply_count or 0,
            reactions=frozenset(reaction for reaction, name in EMOJI.items() if name in own_reactions),
        )

    def _convert_file(self, raw: RawFile) -> File | None:
        """Return None unless Slack stores the file. The URL of an external one is whatever its author chose."""
        if raw.is_external or not (raw.id and raw.url_private and self._storage.contains(raw.url_private)):
            return None
        return File(raw.id, raw.name or "unnamed", raw.size, raw.url_private)


def _format_text(text: str | None, files: Sequence[RawFile] | None) -> str:
    return append_file_names(markup.decode_text(text or ""), (file.name or "" for file in files or ()))


def _convert_quote(shared: SharedMessage) -> Quote:
    text = _format_text(shared.text or shared.fallback, shared.files)
    return Quote("forward", str(shared.ts), shared.author_id or shared.author_name or "", text)
