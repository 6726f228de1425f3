"""The state that all chat fakes share, their WebSocket server, and the reviewer's actions."""

import asyncio
import threading
import time
import traceback
from dataclasses import dataclass, field

from aiohttp import web


@dataclass(eq=False)
class StoredFile:
    id: str
    name: str
    content: bytes
    url: str = ""
    """Replaces the URL in the service's own storage."""


@dataclass(eq=False)
class StoredMessage:
    id: str
    channel: str
    author: str
    text: str
    at: float
    root: StoredMessage | None = None
    edited_at: float = 0
    replies: list = field(default_factory=list)
    reactions: list = field(default_factory=list)
    others_reactions: list = field(default_factory=list)
    """Those that the bot has not added."""
    files: list = field(default_factory=list)
    forwards: StoredMessage | None = None
    replies_to: StoredMessage | None = None
    """Slack has no replies outside threads, so there it is a link to the message."""
    has_thread: bool = False
    is_archived: bool = False


class ChatService:
    """A subclass has the accounts, the channels, `format_id`, `format_file_id`, `publish_event` and `handle_socket`."""

    def __init__(self):
        self.clock_offset = 0.0
        self.lag = 0.0
        """For how long a new reply is missing from its thread, though its root counts it."""
        self.channels = {self.WORK: [], self.STATUS: []}
        self.messages = {}
        self.notifications = []
        self.files = {}
        self.url = ""
        self.downloads = []
        """The requests for files."""
        self.sockets = WebSocketServer(self.handle_socket)
        self._last_timestamp = 0.0
        self._request_times = {}

    def clock(self):
        return time.time() + self.clock_offset

    def add_message(self, author, text, root=None, channel=None, **fields):
        self._last_timestamp = timestamp = max(self._last_timestamp + 0.002, round(self.clock(), 3))
        stored = StoredMessage(
            self.format_id(timestamp),
            root.channel if root else channel or self.WORK,
            author,
            text,
            timestamp,
            root,
            **fields,
        )
        (root.replies if root else self.channels[stored.channel]).append(stored)
        if root:
            root.has_thread, root.is_archived = True, False
        self.messages[stored.id] = stored
        self.publish_event("posted", stored)
        return stored

    def add_file(self, name, content, url=""):
        stored = StoredFile(self.format_file_id(len(self.files) + 1), name, content, url)
        self.files[stored.id] = stored
        return stored

    def edit_message(self, stored, text):
        stored.text, stored.edited_at = text, self.clock()
        self.publish_event("edited", stored)

    def delete_message(self, stored):
        (stored.root.replies if stored.root else self.channels[stored.channel]).remove(stored)
        del self.messages[stored.id]
        self.publish_event("deleted", stored)

    def list_visible_replies(self, root):
        return [reply for reply in root.replies if not self.lag or reply.at + self.lag <= self.clock()]

    def count_request(self, bucket, limit):
        """Count a request against `limit`, (requests, seconds). Return the seconds to wait, or 0 if it is allowed."""
        now = self.clock()
        recent = self._request_times[bucket] = [
            timestamp for timestamp in self._request_times.get(bucket, ()) if now - timestamp < limit[1]
        ]
        if len(recent) >= limit[0]:
            return recent[0] + limit[1] - now
        recent.append(now)
        return 0


class ApiOnly:
    """Checks the requests under the schema's base path. The others are downloads, which it does not describe."""

    def __init__(self, schema):
        self._schema, self.check_response = schema, schema.check_response

    def check_request(self, request):
        return self._schema.check_request(request) if request.path.startswith("/api/") else []


class WebSocketServer:
    """Serves WebSockets on loopback, in a thread of its own."""

    def __init__(self, handle_socket):
        self.open = []
        """The sockets that are ready for events."""
        self.failures = []
        self.url = ""
        self._handle_socket = handle_socket

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def send(self, socket, data):
        self.run_coroutine(socket.send_json(data))

    def close_all(self, code):
        for socket in list(self.open):
            self.open.remove(socket)
            self.run_coroutine(socket.close(code=code))

    async def _serve(self, request):
        socket = web.WebSocketResponse(timeout=1)
        await socket.prepare(request)
        try:
            await self._handle_socket(socket, request)
        except ConnectionError:
            pass  # a client may be stopped at any moment
        except Exception:
            self.failures.append(traceback.format_exc())
        finally:
            self.open[:] = [other for other in self.open if other is not socket]
        return socket

    async def _start(self):
        app = web.Application()
        app.router.add_get("/{tail:.*}", self._serve)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"ws://127.0.0.1:{self._runner.addresses[0][1]}"

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._render_thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._render_thread.start()
        self.run_coroutine(self._start()).result()
        return self

    def __exit__(self, *_):
        self.run_coroutine(self._runner.cleanup()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._render_thread.join()
        self._loop.close()


class TrackerDriver:
    """The reviewer's actions on the chat. Text is in the service's own markup."""

    def __init__(self, server, tracker):
        self.server, self.fake = server, server.fake
        self.requests, self.violations = server.requests, server.violations
        self.fake.sockets.failures, self.fake.url = self.violations, server.url
        accounts = {"reviewer": self.fake.REVIEWER, "channel": self.fake.WORK, "status_channel": self.fake.STATUS}
        self.tracker = tracker | accounts

    def post_message(self, text, thread=None, *, author=None, channel=None, **fields):
        """`fields` are those of `StoredMessage`."""
        with self.server.lock:
            root = self.fake.messages[thread] if thread else None
            text = self.fake.encode_text(text)
            return self.fake.add_message(author or self.fake.REVIEWER, text, root, channel, **fields).id

    def offer_item(self, title):
        return self.post_message(f"<@{self.fake.BOT}> {title}")

    def add_comment(self, identifier, text):
        return self.post_message(text, identifier)

    def hold_item(self, identifier):
        self.add_comment(identifier, "!hold")

    def release_item(self, identifier):
        self.add_comment(identifier, "!release")

    def post_blocker(self):
        return self.post_message("!blocker CI is down", channel=self.fake.STATUS)

    def close_blocker(self, token):
        self.add_comment(token, "!close")

    def list_reactions(self, identifier):
        with self.server.lock:
            return list(self.fake.messages[identifier].reactions)

    def is_parked(self, identifier):
        return self.fake.ASKING in self.list_reactions(identifier)

    def is_done(self, identifier):
        return self.fake.DONE in self.list_reactions(identifier)

    def list_comments(self, identifier):
        with self.server.lock:
            return [self.fake.decode_text(reply.text) for reply in self.fake.messages[identifier].replies]
