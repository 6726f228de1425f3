"""Forwards a process's model calls: with the real credential, within the run's budget, and metered."""

import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

import anyio
import h11

from runtime.domain.model.settings import ModelPrice
from runtime.domain.ports.gateway import GatewayListener
from runtime.execution.gateway.client import IDLE_TIMEOUT, ClientConnection
from runtime.execution.gateway.errors import GatewayError
from runtime.execution.gateway.metering import CallMeter, open_meter
from runtime.execution.gateway.provider_call import ProviderCall
from runtime.execution.gateway.providers import Route
from runtime.execution.gateway.upstream import Upstream, run_until_disconnect

MAX_REQUEST_SIZE = 64 * 2**20
MAX_BUFFERED_SIZE = 256 * 2**20
"""Of all requests in progress of one process."""
DRAIN_TIMEOUT = 2
"""Seconds for which a reply is still read after its client has disconnected, since its usage comes last."""
_SETTLE_TIMEOUT = 10


class ModelCallForwarder:
    """The model calls of one process."""

    def __init__(self, prices: Mapping[str, ModelPrice], listener: GatewayListener, *, has_login: bool) -> None:
        self._prices, self._listener = prices, listener
        self._has_login, self._buffered_size = has_login, 0

    async def forward_call(
        self, client: ClientConnection, upstream: Upstream, request: h11.Request, route: Route, target: str
    ) -> None:
        """`target` is the path and query after the route's prefix."""
        headers = dict(request.headers)
        if headers.get(b"upgrade", b"").lower() == b"websocket":
            raise GatewayError(426, "Model calls over a WebSocket cannot be metered; use HTTP.")
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise GatewayError(415, "A compressed request cannot be metered; send it without Content-Encoding.")
        path, _, query = target.partition("?")
        query = "&".join(pair for pair in query.split("&") if pair.partition("=")[0] != "key")
        target = f"{path}?{query}" if query else path
        async with self._buffer_body(client, int(headers.get(b"content-length", 0))) as body:
            meter = open_meter(route.provider, request.method.decode(), target, body, self._prices)
            call = ProviderCall(client, upstream, request, route, target, meter)
            if meter is None:
                await run_until_disconnect(client, partial(call.relay_call, body))
            else:
                await self._run_metered(client, call, meter)
        await client.send_end()  # after the charge, which the next call's check must include

    async def _run_metered(self, client: ClientConnection, call: ProviderCall, meter: CallMeter) -> None:
        call_id, reason = secrets.token_hex(8), None
        try:
            reserve = partial(self._listener.reserve_call, call_id, meter.estimate, self._has_login)
            reason = await run_until_disconnect(client, reserve)
            if reason:
                raise GatewayError(403, f"The call was refused, because {reason}. End your turn.")
            await run_until_disconnect(client, partial(call.relay_call, meter.body), DRAIN_TIMEOUT)
        finally:
            if not reason:
                with anyio.move_on_after(_SETTLE_TIMEOUT, shield=True):
                    await self._listener.settle_call(call_id, call.get_result())

    @asynccontextmanager
    async def _buffer_body(self, client: ClientConnection, declared_size: int) -> AsyncIterator[bytes]:
        too_large = GatewayError(413, f"The request is larger than {MAX_REQUEST_SIZE >> 20} MB.")
        if declared_size > MAX_REQUEST_SIZE:
            raise too_large
        buffer, size = bytearray(), 0
        try:
            with anyio.move_on_after(IDLE_TIMEOUT) as timeout:
                async for chunk in client.receive_body():
                    buffer += chunk
                    size += len(chunk)
                    self._buffered_size += len(chunk)
                    if size > MAX_REQUEST_SIZE:
                        raise too_large
                    if self._buffered_size > MAX_BUFFERED_SIZE:
                        raise GatewayError(429, f"The run's requests in progress pass {MAX_BUFFERED_SIZE >> 20} MB.")
            if timeout.cancelled_caught:
                raise GatewayError(408, f"The request's body did not arrive within {IDLE_TIMEOUT} s.")
            yield buffer.take_bytes()
        finally:
            self._buffered_size -= size
