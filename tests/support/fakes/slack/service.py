"""Slack's Web API and Socket Mode, for one workspace."""

import html
import re
from itertools import count
from math import ceil
from urllib.parse import quote

from tests.support.fakes.chat.service import ChatService
from tests.support.fakes.server import Response

TOKENS = {"xoxb-of-the-fleet": "UBOT000001", "xoxb-of-a-peer": "UBOT000002"}
APP_TOKEN = "xapp-of-the-fleet"
TEAM = "T000000001"
SCOPES = {
    "chat.postMessage": "chat:write",
    "chat.update": "chat:write",
    "chat.delete": "chat:write",
    "conversations.history": "{}:history",
    "conversations.replies": "{}:history",
    "conversations.info": "{}:read",
    "reactions.add": "reactions:write",
    "reactions.remove": "reactions:write",
    "users.info": "users:read",
}
"""By method. `{}` is `groups` for a private channel, and else `channels`."""
LIMITS = {"chat.postMessage": (3, 3), "reactions.remove": (20, 60), "": (50, 60)}


class ApiError(Exception):
    pass


class Service(ChatService):
    WORK, STATUS = "CWORK00001", "CSTATUS001"
    BOT, PEER = TOKENS.values()
    REVIEWER, UNTRUSTED = "UREVIEWER1", "USTRANGER1"
    ASKING, DONE = "question", "white_check_mark"

    def __init__(self, schema, completer):
        super().__init__()
        self.schema, self._completer = schema, completer
        self.scopes = {"files:read", *(scope.format("channels") for scope in SCOPES.values())}
        self.channel_fields = {}
        self.is_rate_limited = False
        self.max_page_size = 1000
        """Slack may return fewer than were asked for."""
        self.is_member = True
        self.session_count = 0
        self.unacknowledged = set()
        self._tickets, self._sequence = set(), count(1)

    def format_id(self, timestamp):
        return f"{timestamp:.6f}"

    def format_file_id(self, number):
        return f"F{number:09}"

    def encode_text(self, text):
        return re.sub(r"&lt;(@\w+)&gt;", r"<\1>", html.escape(text, quote=False))

    def decode_text(self, text):
        return html.unescape(text).replace(":robot_face:", "🤖")

    def __call__(self, request):
        method, token = request.path.rpartition("/")[2], request.headers.get("authorization", "").partition(" ")[2]
        if not request.path.startswith("/api/"):
            return self._serve_file(request, token)
        bucket = (method, request.data["channel"]) if method == "chat.postMessage" else method
        if self.is_rate_limited and (delay := self.count_request(bucket, LIMITS.get(method, LIMITS[""]))):
            return Response(429, {"ok": False, "error": "ratelimited"}, {"retry-after": ceil(delay)}, checked=False)
        try:
            if token not in ((APP_TOKEN,) if method == "apps.connections.open" else TOKENS):
                raise ApiError("invalid_auth")
            scope = SCOPES.get(method, "").format("groups" if self.channel_fields.get("is_private") else "channels")
            if scope and scope not in self.scopes:
                return Response(200, {"ok": False, "error": "missing_scope", "needed": scope}, checked=False)
            handler = getattr(self, "_" + method.replace(".", "_").lower())
            result = handler(TOKENS.get(token), request.query | (request.data or {}))
            return Response(200, {"ok": True, **result}, {"x-oauth-scopes": ",".join(sorted(self.scopes))})
        except ApiError as error:
            return Response(200, {"ok": False, "error": str(error)}, checked=False)

    def _serve_file(self, request, token):
        self.downloads.append(request)
        if not request.path.startswith("/files-pri/"):
            return Response(200, b"<!DOCTYPE html>Sign in", {"content-type": "text/html; charset=utf-8"})
        if token not in TOKENS or "files:read" not in self.scopes:
            return Response(302, headers={"location": f"{self.url}/?redir={quote(request.path)}"})
        stored = self.files.get(request.path.split("/")[2].partition("-")[2])
        return Response(200, stored.content, {"content-type": "application/octet-stream"}) if stored else Response(404)

    def _auth_test(self, bot, _):
        names = {"url": "https://acme.example/", "team": "Acme", "user": "bot"}
        return names | {"team_id": TEAM, "user_id": bot, "bot_id": "B" + bot[1:]}

    def _conversations_info(self, _, arguments):
        if arguments["channel"] not in self.channels:
            raise ApiError("channel_not_found")
        blank = self.schema.build_minimal_value({"$ref": "#/definitions/objs_conversation"})
        fields = {"id": arguments["channel"], "name": "agents", "creator": self.REVIEWER, "is_member": self.is_member}
        return {"channel": blank | fields | self.channel_fields}

    def _conversations_history(self, _, arguments):
        older = [
            stored
            for stored in self._list_channel_messages(arguments)
            if float(stored.id) < float(arguments.get("latest", "inf"))
        ]
        page = older[::-1][: min(int(arguments["limit"]), self.max_page_size)]
        rest = {"pin_count": 0, "channel_actions_ts": None, "channel_actions_count": 0}
        return {"messages": list(map(self._render_message, page)), "has_more": len(page) < len(older), **rest}

    def _conversations_replies(self, _, arguments):
        root = self._find_message(arguments, "ts", "thread_not_found")
        start, replies = int(arguments.get("cursor", 0)), self.list_visible_replies(root)
        end = start + min(int(arguments["limit"]), self.max_page_size)
        more = {"response_metadata": {"next_cursor": str(end)}} if end < len(replies) else {}
        return {
            "messages": list(map(self._render_message, [root, *replies[start:end]])),
            "has_more": bool(more),
            **more,
        }

    def _chat_postmessage(self, bot, arguments):
        self._list_channel_messages(arguments)
        text = self._validate_text(arguments, arguments.get("parse", "none"), 40_000)
        stored = self.add_message(bot, text, self.messages.get(arguments.get("thread_ts")), arguments["channel"])
        self.notifications += re.findall(r"<([@!][^>]+)>", text)
        return {"channel": stored.channel, "ts": stored.id, "message": self._render_message(stored)}

    def _chat_update(self, bot, arguments):
        stored = self._find_message(arguments, "ts")
        if stored.author != bot:
            raise ApiError("cant_update_message")
        self.edit_message(stored, self._validate_text(arguments, arguments.get("parse", "client"), 4000))
        self.notifications += re.findall(r"<(![^>]+)>", stored.text)
        return {"channel": stored.channel, "ts": stored.id, "text": stored.text, "message": {"text": stored.text}}

    def _chat_delete(self, bot, arguments):
        stored = self._find_message(arguments, "ts")
        if stored.author != bot:
            raise ApiError("cant_delete_message")
        self.delete_message(stored)
        return {"channel": stored.channel, "ts": stored.id}

    def _reactions_add(self, _, arguments):
        stored = self._find_message(arguments, "timestamp")
        if arguments["name"] in stored.reactions:
            raise ApiError("already_reacted")
        stored.reactions.append(arguments["name"])
        return {}

    def _reactions_remove(self, _, arguments):
        stored = self._find_message(arguments, "timestamp")
        if arguments["name"] not in stored.reactions:
            raise ApiError("no_reaction")
        stored.reactions.remove(arguments["name"])
        return {}

    def _users_info(self, _, arguments):
        if arguments["user"] not in (self.BOT, self.REVIEWER, self.UNTRUSTED):
            raise ApiError("user_not_found")
        user = self.schema.build_minimal_value({"$ref": "#/definitions/objs_user"})
        user["profile"]["display_name"] = "Robin"
        return {"user": user | {"id": arguments["user"], "name": "robin", "is_bot": arguments["user"] == self.BOT}}

    def _apps_connections_open(self, *_):
        self._tickets.add(ticket := str(next(self._sequence)))
        return {"url": f"{self.sockets.url}/link/?ticket={ticket}"}

    def _list_channel_messages(self, arguments):
        if arguments["channel"] not in self.channels or not self.is_member:
            raise ApiError("not_in_channel" if arguments["channel"] in self.channels else "channel_not_found")
        return self.channels[arguments["channel"]]

    def _find_message(self, arguments, key, missing="message_not_found"):
        self._list_channel_messages(arguments)
        stored = self.messages.get(arguments[key])
        if stored is None or stored.channel != arguments["channel"]:
            raise ApiError(missing)
        return stored

    def _validate_text(self, arguments, parse, limit):
        text = arguments["text"].strip()
        if not text or len(text.encode()) > limit:
            raise ApiError("msg_too_long" if text else "no_text")
        if parse != "none" or arguments.get("link_names"):
            text = re.sub(r"@(channel|here|everyone)\b", r"<!\1>", text)
        return re.sub(r"https?://[^\s<>()]+", r"<\g<0>>", text).replace("🤖", ":robot_face:")

    def _render_message(self, stored):
        message = {"type": "message", "ts": stored.id, "user": stored.author, "text": stored.text}
        if stored.author in TOKENS.values():
            message["bot_id"] = "B" + stored.author[1:]
        if stored.root:
            message["thread_ts"] = stored.root.id
        if stored.replies:
            message |= {
                "thread_ts": stored.id,
                "reply_count": len(stored.replies),
                "latest_reply": stored.replies[-1].id,
            }
        if stored.edited_at:
            message["edited"] = {"user": stored.author, "ts": f"{int(stored.edited_at)}.000000"}
        reactions = [(name, self.BOT) for name in stored.reactions]
        if reactions := reactions + [(name, self.UNTRUSTED) for name in stored.others_reactions]:
            message["reactions"] = [{"name": name, "users": [user], "count": 1} for name, user in reactions]
        if stored.files:
            message |= {"subtype": "file_share", "files": list(map(self._render_file, stored.files))}
        if source := stored.forwards or stored.replies_to:
            message["attachments"] = [self._render_shared(source) | {"is_share": bool(stored.forwards)}]
        return message

    def _render_file(self, stored):
        url = stored.url or f"{self.url}/files-pri/{TEAM}-{stored.id}/{quote(stored.name, safe='')}"
        fields = {"mode": "hosted", "file_access": "visible", "is_external": False}
        return {"id": stored.id, "name": stored.name, "size": len(stored.content), "url_private": url, **fields}

    def _render_shared(self, source):
        """Render `source` as it is now. Slack does not document whether a share follows later edits."""
        shared = {"ts": source.id, "author_id": source.author, "author_name": "Robin", "channel_id": source.channel}
        shared |= {"text": source.text, "fallback": f"[Today] robin: {source.text}", "is_msg_unfurl": True}
        return shared | ({"files": list(map(self._render_file, source.files))} if source.files else {})

    def publish_event(self, action, stored):
        """Send the event to one connection. With no connection, it is lost."""
        if not self.sockets.open:
            return
        event = self._completer.complete_value({"$ref": "#/definitions/objs_message"}, self._render_message(stored))
        if action != "posted":
            subtype, key = (
                ("message_changed", "message") if action == "edited" else ("message_deleted", "previous_message")
            )
            event = {
                "type": "message",
                "subtype": subtype,
                "hidden": True,
                "ts": self.format_id(self.clock()),
                key: event,
            } | ({"deleted_ts": stored.id} if action == "deleted" else {})
        self.unacknowledged.add(envelope := f"envelope-{next(self._sequence)}")
        payload = {"type": "event_callback", "team_id": TEAM, "event": event | {"channel": stored.channel}}
        self.sockets.send(self.sockets.open[-1], {"type": "events_api", "envelope_id": envelope, "payload": payload})

    def end_session(self):
        """Ask the client to reconnect, as Slack does every few hours."""
        self.sockets.send(self.sockets.open.pop(), {"type": "disconnect", "reason": "refresh_requested"})

    async def handle_socket(self, socket, request):
        self._tickets.remove(request.query["ticket"])
        await socket.send_json({"type": "hello", "num_connections": 1})
        self.sockets.open.append(socket)
        self.session_count += 1
        async for frame in socket:
            self.unacknowledged.remove(frame.json()["envelope_id"])
