"""One HTTP/1.1 connection from a sandboxed process to the gateway."""

from collections.abc import AsyncIterator
from contextlib import suppress
from http.client import responses

import anyio
import h11
from anyio.abc import ByteStream

from runtime.execution.gateway.errors import ClientDisconnected, GatewayError
from runtime.execution.process.agents import STREAM_ERRORS

MAX_HEAD_SIZE = 64 * 1024
HEAD_TIMEOUT = 30
"""Seconds from the first byte of a request to the end of its headers."""
IDLE_TIMEOUT = 600
"""Seconds for which either side may send or read nothing."""
CHUNK_SIZE = 256 * 1024
_LINGER_TIMEOUT = 1
_HEAD_TOO_LARGE = f"The request's headers are larger than {MAX_HEAD_SIZE // 1024} kB."
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authenticate proxy-authorization te trailer transfer-encoding "
    b"upgrade expect host".split()
)

type Headers = list[tuple[bytes, bytes]]


def select_end_to_end_headers(headers: Headers, excluded: frozenset[bytes] = frozenset()) -> Headers:
    """Return the `headers` that a proxy forwards, without those whose lower-case name is in `excluded`."""
    excluded |= _HOP_BY_HOP
    if any(name.lower() == b"transfer-encoding" for name, _ in headers):
        excluded |= {b"content-length"}
    return [(name, value) for name, value in headers if name.lower() not in excluded]


class ClientConnection:
    def __init__(self, stream: ByteStream) -> None:
        self.stream = stream
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_SIZE)

    async def receive_request(self) -> h11.Request | None:
        """Return None if the connection can carry no further request."""
        parser = self._parser
        if parser.our_state is h11.DONE and parser.their_state is h11.DONE:
            parser.start_next_cycle()
        if parser.our_state is not h11.IDLE:
            return None
        if not parser.trailing_data[0]:
            with anyio.move_on_after(IDLE_TIMEOUT) as idle_scope:
                await self._receive_data()
            if idle_scope.cancelled_caught:
                return None
        event = await self._receive_event(HEAD_TIMEOUT, "headers")
        if not isinstance(event, h11.Request):
            return None
        if sum(len(name) + len(value) for name, value in event.headers) + len(event.target) > MAX_HEAD_SIZE:
            raise GatewayError(431, _HEAD_TOO_LARGE)
        return event

    async def receive_body(self) -> AsyncIterator[bytes]:
        if self._parser.they_are_waiting_for_100_continue:
            await self._send_event(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self._receive_event(IDLE_TIMEOUT, "body"), h11.Data):
            yield bytes(event.data)

    async def accept_tunnel(self) -> bytes:
        """Answer a CONNECT request with 200. Return the bytes that the client has already sent after it."""
        if not isinstance(await self._receive_event(HEAD_TIMEOUT, "body"), h11.EndOfMessage):
            raise GatewayError(400, "A CONNECT request cannot have a body.")
        await self.send_head(200, [])
        return self._parser.trailing_data[0]

    def reset_parser(self, data: bytes) -> None:
        """Read HTTP requests from inside an accepted tunnel, beginning with `data`."""
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_SIZE)
        if data:
            self._parser.receive_data(data)

    async def wait_for_disconnect(self) -> None:
        """Call this after `receive_body`. If the client sends its next request instead, it never returns."""
        with suppress(ClientDisconnected):
            if await self._receive_data():
                await anyio.sleep_forever()

    async def send_head(self, status: int, headers: Headers) -> None:
        await self._send_event(h11.Response(status_code=status, reason=responses.get(status, ""), headers=headers))

    async def send_data(self, data: bytes) -> None:
        await self._send_event(h11.Data(data=data))

    async def send_end(self) -> None:
        await self._send_event(h11.EndOfMessage())

    async def send_error(self, status: int, content_type: bytes, body: bytes) -> None:
        """Send a last response, unless one has begun: closing the connection then shows that it is incomplete."""
        if self._parser.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), (b"connection", b"close")]
        with suppress(ClientDisconnected, h11.LocalProtocolError, *STREAM_ERRORS):  # HEAD takes no body
            await self.send_head(status, headers)
            await self.send_data(body)
            await self.stream.send_eof()
            with anyio.move_on_after(_LINGER_TIMEOUT):  # closing with unread data would reset the connection
                async for _ in self.stream:
                    pass

    async def _receive_event(self, timeout: float, part: str) -> object:
        try:
            if (event := self._parser.next_event()) is not h11.NEED_DATA:
                return event
            with anyio.move_on_after(timeout):
                while (event := self._parser.next_event()) is h11.NEED_DATA:
                    await self._receive_data()
                return event
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise GatewayError(431, _HEAD_TOO_LARGE) from None
            raise GatewayError(error.error_status_hint, f"The request is not valid HTTP/1.1: {error!s:.200}") from None
        raise GatewayError(408, f"The request's {part} did not arrive within {timeout} s.")

    async def _receive_data(self) -> bytes:
        try:
            data = await self.stream.receive(CHUNK_SIZE)
        except anyio.EndOfStream:
            data = b""
        except STREAM_ERRORS:
            raise ClientDisconnected from None
        self._parser.receive_data(data)
        return data

    async def _send_event(self, event: h11.Event) -> None:
        if data := self._parser.send(event):
            try:
                with anyio.fail_after(IDLE_TIMEOUT):
                    await self.stream.send(data)
            except STREAM_ERRORS:
                raise ClientDisconnected from None
