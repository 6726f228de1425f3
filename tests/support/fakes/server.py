"""Runs a fake service on loopback, in threads of its own, with a request log, latency and injected faults.

A fake is a function from `Request` to `Response`. It is called under `Server.lock`, one request at a time:

    with Server(fake, schema=openapi.Schema(document)) as server:
        server.inject_fault("POST", "/comments$", 502, applied=True)
        ...  # send requests to server.url
    assert not server.violations
"""

import json
import re
import socket
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import anyio
import httpx


@dataclass
class Request:
    method: str
    path: str
    """Still percent-encoded."""
    query: dict[str, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    """Names are in lower case."""
    body: bytes = b""

    @property
    def media_type(self):
        return self.headers.get("content-type", "").partition(";")[0].strip()

    @cached_property
    def data(self):
        """The body as JSON or as a form, or None without one."""
        if self.media_type == "application/x-www-form-urlencoded":
            return dict(parse_qsl(self.body.decode(), keep_blank_values=True))
        return json.loads(self.body) if self.body else None


@dataclass
class Response:
    status: int = 200
    data: Any = None
    """Bytes are sent as they are, None as no body, and anything else as JSON."""
    headers: dict[str, str] = field(default_factory=dict)
    checked: bool = True
    """False for a reply that the vendor documents outside its schema, such as a throttle."""


class LoggedRequest(NamedTuple):
    time: float
    method: str
    path: str
    is_write: bool


@dataclass
class Fault:
    method: str
    pattern: str
    response: Response | None
    times: float
    applied: bool


def describe_by_method(request):
    return request.path, request.method not in ("GET", "HEAD")


class Server:
    def __init__(self, fake, *, schema=None, latency=0.0, clock=time.time, describe=describe_by_method, complete=None):
        """`describe(request)` returns the name to log for a request, and whether it is a write.

        `complete(request, response)` returns the response to send. It runs after the schema check, which is slow.
        """
        self.complete = complete
        self.fake = fake
        self.schema = schema
        self.latency = latency
        self.clock = clock
        self.describe = describe
        self.lock = threading.RLock()
        """Hold it to change the fake's state from a test."""
        self.requests = []
        self.statuses = []
        """One for each of `requests`; None where the connection was dropped."""
        self.violations = []
        self.url = ""
        self._faults = []

    def inject_fault(self, method, pattern, status=None, data=None, headers=None, *, times=1, applied=False):
        """Answer the next `times` requests whose logged name matches `pattern`, or drop them if `status` is None.

        `method` may be `*`. With `applied`, the request takes effect although its reply is replaced.
        """
        response = None if status is None else Response(status, data, headers or {})
        with self.lock:
            self._faults.append(Fault(method, pattern, response, times, applied))

    def clear_faults(self):
        with self.lock:
            self._faults.clear()

    def handle_request(self, method, target, headers, body):
        """Return the status, headers and body of the reply, or None to drop the connection."""
        path, _, query = target.partition("?")
        headers = {name.lower(): value for name, value in headers.items()}
        request = Request(method, path, dict(parse_qsl(query, keep_blank_values=True)), headers, body)
        with self.lock:
            name, is_write = self.describe(request)
            self.requests.append(LoggedRequest(self.clock(), method, name, is_write))
            fault = self._take_fault(method, name)
            response = self._call_fake(request) if fault is None or fault.applied else None
            response = fault.response if fault else response
            self.statuses.append(response and response.status)
            return response and self._encode_response(response)

    def _take_fault(self, method, name):
        for fault in self._faults:
            if fault.times > 0 and fault.method in (method, "*") and re.search(fault.pattern, name):
                fault.times -= 1
                return fault
        return None

    def _call_fake(self, request):
        try:
            self.violations += self.schema.check_request(request) if self.schema else ()
            response = self.fake(request)
            self.violations += self.schema.check_response(request, response) if self.schema and response.checked else ()
            response = self.complete(request, response) if self.complete else response
        except Exception:
            self.violations.append(f"The fake failed on {request.method} {request.path}: {traceback.format_exc()}")
            return Response(500)
        return response

    def _encode_response(self, response):
        headers, body = {"date": formatdate(self.clock(), usegmt=True)}, response.data
        if body is not None and not isinstance(body, bytes):
            headers["content-type"], body = "application/json; charset=utf-8", json.dumps(body).encode()
        headers |= {name.lower(): str(value) for name, value in response.headers.items()}
        return response.status, headers, body or b""

    def create_transport(self):
        """Return an httpx transport that uses no socket or thread, for tests on a virtual clock."""

        async def handle_httpx_request(request):
            await anyio.sleep(self.latency)
            answer = self.handle_request(
                request.method, request.url.raw_path.decode(), request.headers, request.content
            )
            if answer is None:
                raise httpx.RemoteProtocolError("Server disconnected without sending a response.")
            status, headers, body = answer
            return httpx.Response(status, headers=headers, content=body)

        return httpx.MockTransport(handle_httpx_request)

    def __enter__(self):
        self._listener = _Listener(self)
        self.url = f"http://127.0.0.1:{self._listener.server_port}"
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        for connection in list(self._listener.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._listener.server_close()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, service):
        self.service = service
        self.connections = set()
        super().__init__(("127.0.0.1", 0), _Handler)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(ConnectionError):  # a client may be stopped at any moment
            super().handle()
        self.server.connections.discard(self.connection)

    def do_GET(self):
        service, length = self.server.service, int(self.headers.get("content-length", 0))
        request_body = self.rfile.read(length)
        time.sleep(service.latency)
        answer = (
            service.handle_request(self.command, self.path, self.headers, request_body)
            if len(request_body) == length
            else None
        )
        if answer is None:
            self.close_connection = True
            return
        status, headers, body = answer
        self.send_response_only(status)
        for name, value in {**headers, "content-length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET
