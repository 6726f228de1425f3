"""Discord's HTTP API and gateway, for one server."""

import re
from datetime import UTC, datetime
from urllib.parse import quote, unquote

from tests.support.fakes.chat.service import ChatService
from tests.support.fakes.server import Response

TOKENS = {"token-of-the-fleet": "900000000000000001", "token-of-a-peer": "900000000000000002"}
GUILD, ROLE = "800000000000000001", "800000000000000002"
LIMIT = (5, 5)
SHARED_BUCKETS = {"add_my_message_reaction": "reactions", "delete_my_message_reaction": "reactions"}
READ_MESSAGE_HISTORY = 1 << 16
BOT_PERMISSIONS = 1 << 6 | 1 << 10 | 1 << 11 | READ_MESSAGE_HISTORY | 1 << 35 | 1 << 38
LINK_LIFETIME = 86_400
MESSAGE_CONTENT = 1 << 15
EVENTS = {"posted": "MESSAGE_CREATE", "edited": "MESSAGE_UPDATE", "deleted": "MESSAGE_DELETE"}


class ApiError(Exception):
    pass


def _format_timestamp(timestamp):
    return datetime.fromtimestamp(timestamp, UTC).isoformat()


class Service(ChatService):
    WORK, STATUS = "700000000000000001", "700000000000000002"
    BOT, PEER = TOKENS.values()
    REVIEWER, UNTRUSTED = "600000000000000001", "600000000000000002"
    ASKING, DONE = "❓", "✅"

    def __init__(self, schema, completer):
        super().__init__()
        self.schema, self._completer = schema, completer
        self.role_permissions = {GUILD: 0, ROLE: BOT_PERMISSIONS}
        """The bot has every role."""
        self.overwrites = {self.WORK: [], self.STATUS: []}
        """By channel: the id of a role or member, the allowed bits and the denied bits."""
        self.timed_out_until = None
        self.is_rate_limited = False
        self.is_member = self.has_content_intent = True
        self.session_count = self.resume_count = 0
        self.sessions_left = 1000
        self._nonces, self._events = {}, None

    def format_id(self, timestamp):
        return str(round((timestamp - 1_420_070_400) * 1000) << 22)

    def format_file_id(self, number):
        return str(500_000_000_000_000_000 + number)

    def encode_text(self, text):
        return text

    decode_text = encode_text

    def __call__(self, request):
        if not request.path.startswith("/api/"):
            return self._serve_file(request)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        route, headers = self.schema.find_route(request), {}
        name, arguments = route.operation["operationId"], route.arguments | request.query
        if self.is_rate_limited:
            bucket = SHARED_BUCKETS.get(name, name)
            delay = self.count_request(key := (bucket, arguments.get("channel_id", arguments.get("guild_id"))), LIMIT)
            recent = self._request_times[key]
            reset = recent[0] + LIMIT[1] - self.clock()
            headers = {"x-ratelimit-remaining": LIMIT[0] - len(recent), "x-ratelimit-reset-after": f"{reset:.3f}"}
            headers |= {"x-ratelimit-bucket": bucket, "x-ratelimit-limit": LIMIT[0]}
            if delay:
                body = {"message": "You are being rate limited.", "code": 0, "retry_after": delay, "global": False}
                return Response(429, body, headers | {"retry-after": int(delay) + 1, "x-ratelimit-scope": "user"})
        try:
            if scheme != "Bot" or token not in TOKENS:
                raise ApiError(401, 0, "401: Unauthorized")
            data = getattr(self, f"_{name}")(TOKENS[token], arguments | (request.data or {}))
        except ApiError as error:
            return Response(error.args[0], {"code": error.args[1], "message": error.args[2]})
        status = 204 if data is None else 201 if name == "create_thread_from_message" else 200
        # The SDK takes a reply for JSON only if its type is exactly this.
        return Response(status, data, headers | {"content-type": "application/json"})

    def _serve_file(self, request):
        self.downloads.append(request)
        stored, expiry = self.files.get(request.path.split("/")[3]), request.query.get("ex", "0")
        if not stored or request.query.get("hm") != f"{stored.id}{expiry}" or int(expiry, 16) < self.clock():
            return Response(404, b"This content is no longer available.")
        return Response(200, stored.content, {"content-type": "application/octet-stream"})

    def _make_blank(self, name):
        return self.schema.build_minimal_value({"$ref": f"#/components/schemas/{name}"})

    def _render_user(self, account):
        names = {"username": "robin", "global_name": "Robin", "discriminator": "0"}
        return self._make_blank("UserResponse") | names | {"id": account, "bot": account in TOKENS.values()}

    def _get_my_user(self, bot, _):
        return self._make_blank("UserPIIResponse") | self._render_user(bot)

    def _get_user(self, _, arguments):
        if arguments["user_id"] not in (self.BOT, self.REVIEWER, self.UNTRUSTED):
            raise ApiError(404, 10013, "Unknown User")
        return self._render_user(arguments["user_id"])

    def _get_my_application(self, bot, _):
        fields = {
            "id": bot,
            "owner": self._render_user(self.REVIEWER),
            "flags": self.has_content_intent << 19,
            "flags_new": str(self.has_content_intent << 19),
            "install_params": {"scopes": ["bot"], "permissions": str(BOT_PERMISSIONS)},
        }
        settings = {"bot_public": False, "bot_require_code_grant": False, "explicit_content_filter": 0}
        return self._make_blank("PrivateApplicationResponse") | fields | settings

    def _get_bot_gateway(self, *_):
        limit = {"total": 1000, "remaining": self.sessions_left, "reset_after": 3_600_000, "max_concurrency": 1}
        return {"url": self.sockets.url, "shards": 1, "session_start_limit": limit}

    def _list_guild_roles(self, *_):
        return [
            self._make_blank("GuildRoleResponse")
            | {"id": role, "permissions": str(bits)}
            | ({"tags": {"bot_id": self.BOT}} if role == ROLE else {})
            for role, bits in self.role_permissions.items()
        ]

    def _get_guild_member(self, _, arguments):
        return self._make_blank("GuildMemberResponse") | {
            "user": self._render_user(arguments["user_id"]),
            "roles": [role for role in self.role_permissions if role != GUILD],
            "joined_at": _format_timestamp(0),
            "communication_disabled_until": self.timed_out_until and _format_timestamp(self.timed_out_until),
        }

    def _get_channel(self, _, arguments):
        channel, root = self._resolve_channel(arguments)
        fields = {"id": channel, "type": 0, "flags": 0, "guild_id": GUILD, "name": "agents", "position": 0}
        fields["permission_overwrites"] = [
            {"id": target, "type": int(target in TOKENS.values()), "allow": str(allow), "deny": str(deny)}
            for target, allow, deny in self.overwrites[channel]
        ]
        return self._render_thread(root) if root else fields

    def _update_channel(self, _, arguments):
        root = self._resolve_channel(arguments)[1]
        root.is_archived = arguments["archived"]
        return self._render_thread(root)

    def _list_messages(self, _, arguments):
        channel, root = self._resolve_channel(arguments)
        if not any(bits & READ_MESSAGE_HISTORY for bits in self.role_permissions.values()):
            return []
        stored = self.list_visible_replies(root) if root else self.channels[channel]
        older = [each for each in stored if int(each.id) < int(arguments.get("before", 1 << 63))]
        return list(map(self._render_message, older[::-1][: int(arguments.get("limit", 50))]))

    def _get_message(self, _, arguments):
        return self._render_message(self._find_message(arguments))

    def _create_message(self, bot, arguments):
        channel, root = self._resolve_channel(arguments)
        timestamp, stored = self._nonces.get((bot, arguments.get("nonce")), (0, None))
        if not (arguments.get("enforce_nonce") and self.clock() - timestamp < 120):
            stored = self.add_message(bot, self._validate_text(arguments), root, channel)
            self._nonces[bot, arguments.get("nonce")] = (self.clock(), stored)
        return self._render_message(stored)

    def _update_message(self, bot, arguments):
        stored = self._find_own_message(bot, arguments)
        self.edit_message(stored, self._validate_text(arguments))
        return self._render_message(stored)

    def _delete_message(self, bot, arguments):
        self.delete_message(self._find_own_message(bot, arguments))

    def _create_thread_from_message(self, _, arguments):
        root = self._find_message(arguments)
        if root.has_thread:
            raise ApiError(400, 160004, "A thread has already been created for this message")
        root.has_thread = True
        return self._render_thread(root)

    def _add_my_message_reaction(self, _, arguments):
        stored = self._find_message(arguments)
        stored.reactions[:] = dict.fromkeys([*stored.reactions, unquote(arguments["emoji_name"])])

    def _delete_my_message_reaction(self, _, arguments):
        stored = self._find_message(arguments)
        stored.reactions[:] = [name for name in stored.reactions if name != unquote(arguments["emoji_name"])]

    def _resolve_channel(self, arguments):
        """Return the channel, and the root message if `channel_id` is a thread's id."""
        if not self.is_member:
            raise ApiError(403, 50001, "Missing Access")
        if arguments["channel_id"] in self.channels:
            return arguments["channel_id"], None
        root = self.messages.get(arguments["channel_id"])
        if root is None or not root.has_thread:
            raise ApiError(404, 10003, "Unknown Channel")
        return root.channel, root

    def _find_message(self, arguments):
        stored = self.messages.get(arguments["message_id"])
        if self._resolve_channel(arguments) != (stored and (stored.channel, stored.root)):
            raise ApiError(404, 10008, "Unknown Message")
        return stored

    def _find_own_message(self, bot, arguments):
        stored = self._find_message(arguments)
        if stored.author != bot:
            raise ApiError(403, 50005, "Cannot edit a message authored by another user")
        if stored.root and stored.root.is_archived:
            raise ApiError(400, 50083, "Thread is archived")
        return stored

    def _validate_text(self, arguments):
        text = arguments["content"].strip()
        if not 0 < len(text) <= 2000:
            raise ApiError(400, 50035, "Invalid Form Body")
        allowed = arguments.get("allowed_mentions", {"parse": ["users", "roles", "everyone"]})
        for kind, pattern in (("everyone", "@everyone|@here"), ("roles", r"@&\d+"), ("users", r"(?<=<)@\d+")):
            found = re.findall(pattern, text)
            self.notifications += [
                name for name in found if kind in allowed["parse"] or name[1:] in allowed.get(kind, ())
            ]
        return text

    def _render_thread(self, root):
        metadata = {
            "archived": root.is_archived,
            "archive_timestamp": None,
            "auto_archive_duration": 1440,
            "locked": False,
        }
        return self._make_blank("ThreadResponse") | {
            "id": root.id,
            "type": 11,
            "guild_id": GUILD,
            "parent_id": root.channel,
            "owner_id": self.BOT,
            "last_message_id": root.replies[-1].id if root.replies else None,
            "message_count": len(root.replies),
            "thread_metadata": metadata,
        }

    def _render_file(self, channel, stored):
        expiry = f"{int(self.clock()) + LINK_LIFETIME:x}"
        query = f"ex={expiry}&is={int(self.clock()):x}&hm={stored.id}{expiry}&"
        url = stored.url or f"{self.url}/attachments/{channel}/{stored.id}/{quote(stored.name, safe='')}?{query}"
        return {"id": stored.id, "filename": stored.name, "size": len(stored.content), "url": url, "proxy_url": url}

    def _render_content(self, stored, component):
        is_readable = self.has_content_intent or stored.author == self.BOT or f"<@{self.BOT}>" in stored.text
        return self._make_blank(component) | {
            "type": 19 if stored.replies_to else 0,
            "content": stored.text if is_readable else "",
            "attachments": [self._render_file(stored.channel, file) for file in stored.files if is_readable],
            "timestamp": _format_timestamp(stored.at),
            "edited_timestamp": _format_timestamp(stored.edited_at) if stored.edited_at else None,
        }

    def _render_message(self, stored, is_nested=False):
        counts = {"count": 1, "count_details": {"burst": 0, "normal": 1}, "burst_colors": [], "me_burst": False}
        message = self._render_content(stored, "MessageResponse") | {
            "id": stored.id,
            "author": self._render_user(stored.author),
            "channel_id": stored.root.id if stored.root else stored.channel,
            **({"thread": self._render_thread(stored)} if stored.has_thread else {}),
        }
        if source := stored.forwards or stored.replies_to:
            reference = {"type": int(bool(stored.forwards)), "channel_id": source.channel, "message_id": source.id}
            message["message_reference"] = reference
        if stored.forwards:
            message["message_snapshots"] = [{"message": self._render_content(source, "MinimalContentMessageResponse")}]
        if is_nested:
            return message
        if stored.replies_to:
            message["referenced_message"] = self._render_message(source, True) if source.id in self.messages else None
        message["reactions"] = [
            {"emoji": {"id": None, "name": name}, "me": name in stored.reactions, **counts}
            for name in dict.fromkeys((*stored.reactions, *stored.others_reactions))
        ]
        return message

    def publish_event(self, action, stored):
        if self._events is not None:
            component = {"$ref": "#/components/schemas/MessageResponse"}
            data = self._completer.complete_value(component, self._render_message(stored)) | {"guild_id": GUILD}
            if action == "deleted":
                data = {key: data[key] for key in ("id", "channel_id", "guild_id")}
            self._dispatch(EVENTS[action], data)

    def delete_in_bulk(self, messages):
        events, self._events = self._events, None
        for stored in messages:
            self.delete_message(stored)
        self._events, channel = events, messages[0].root.id if messages[0].root else messages[0].channel
        self._dispatch("MESSAGE_DELETE_BULK", {"ids": [each.id for each in messages], "channel_id": channel})

    def _dispatch(self, name, data):
        """The session keeps its events, to replay them to a client that resumes."""
        self._events.append(frame := {"op": 0, "t": name, "s": len(self._events) + 1, "d": data})
        for socket in self.sockets.open:
            self.sockets.send(socket, frame)

    def end_session(self):
        """End the session so that it cannot be resumed and its events are lost."""
        self._events = None
        self.sockets.close_all(4009)

    async def handle_socket(self, socket, request):
        await socket.send_json({"op": 10, "d": {"heartbeat_interval": 41_250}})
        async for frame in socket:
            op, data = frame.json()["op"], frame.json()["d"]
            if op == 1:
                await socket.send_json({"op": 11})
            elif data["token"] not in TOKENS:
                await socket.close(code=4004)
            elif op == 2 and data["intents"] & MESSAGE_CONTENT and not self.has_content_intent:
                await socket.close(code=4014)
            elif op == 2:
                self._events, self.sessions_left = [], self.sessions_left - 1
                self.sockets.open.append(socket)
                session = {"session_id": "one", "resume_gateway_url": self.sockets.url}
                self._dispatch("READY", {"v": 10, "user": self._render_user(self.BOT), "guilds": [], **session})
                self.session_count += 1
            elif self._events is None:
                await socket.send_json({"op": 9, "d": False})
            else:
                for missed in self._events[data["seq"] :]:
                    await socket.send_json(missed)
                self.sockets.open.append(socket)
                self._dispatch("RESUMED", {})
                self.resume_count += 1
