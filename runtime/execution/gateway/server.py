"""Serves the connections of one process: routes each request to the model, a tunnel or a plain HTTP server."""

import secrets
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
import httpx
from anyio.abc import ByteStream

from runtime.domain.ports.gateway import UNLISTED_REASON, NetworkAccess
from runtime.domain.rules.hosts import classify_host, normalize_host, parse_host_pattern
from runtime.execution.gateway.client import ClientConnection
from runtime.execution.gateway.dialer import Destination, Dialer
from runtime.execution.gateway.errors import GatewayError, HostRefused
from runtime.execution.gateway.metering import encode_error_body
from runtime.execution.gateway.model_calls import ModelCallForwarder
from runtime.execution.gateway.policy import UNLISTED_REMEDY, Endpoint, HostPolicy, get_bind_address
from runtime.execution.gateway.provider_call import get_endpoint
from runtime.execution.gateway.providers import Route
from runtime.execution.gateway.tunnel import read_client_hello, run_tunnel
from runtime.execution.gateway.upstream import Upstream, forward_request

MAX_LOGGED_HOSTS = 200
MAX_CONCURRENT_LOOKUPS = 16


@dataclass(frozen=True, kw_only=True)
class GatewayServer:
    address: Endpoint
    """Where the process finds the gateway."""
    token: str
    """The first path segment of the model routes. On the host's own loopback it keeps other processes out."""
    routes: Sequence[Route]
    model_calls: ModelCallForwarder | None
    policy: HostPolicy | None
    """None if the network is open. The gateway then serves only the model routes."""
    access: NetworkAccess
    dialer: Dialer
    lookup_limiter: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(MAX_CONCURRENT_LOOKUPS))

    @property
    def url(self) -> str:
        return f"http://{self.address}/{self.token}"

    async def serve_forward(self, target: Endpoint, client: ByteStream) -> None:
        """Connect `client` to the loopback `target` on the fleet's host."""
        with suppress(GatewayError):
            server, _ = await self.dialer.connect(Destination(target, [target.host]))
            async with server:
                await run_tunnel(client, server)

    async def serve_http(self, stream: ByteStream) -> None:
        client, origin, route_target = ClientConnection(stream), self.address, None
        try:
            async with aclosing(Upstream(self.dialer)) as upstream:
                while request := await client.receive_request():
                    route_target = None
                    if request.method == b"CONNECT":
                        origin = _parse_authority(request.target.decode())
                        if not await self._serve_connect(client, origin):
                            return
                        continue
                    url = _parse_target(request.target.decode(), origin)
                    if self._is_own_address(endpoint := get_endpoint(url)):
                        route, route_target = self._find_route(url.raw_path.decode())
                        if self.model_calls is None:
                            raise GatewayError(403, "This command belongs to no run, so it cannot call a model.")
                        await self.model_calls.forward_call(client, upstream, request, route, route_target)
                    else:
                        await forward_request(
                            client, upstream, await self._authorize_endpoint(url.scheme, endpoint), request, url
                        )
        except GatewayError as error:
            if isinstance(error, HostRefused):
                await self._record_refusal(error)
            message = f"Boardmate gateway: {error}"
            if route_target is None:
                await client.send_error(error.status, b"text/plain; charset=utf-8", f"{message}\n".encode())
            else:
                body = encode_error_body(route_target, error.status, message)
                await client.send_error(error.status, b"application/json", body)

    def _is_own_address(self, endpoint: Endpoint) -> bool:
        is_loopback = classify_host(endpoint.host) == "loopback"
        return (get_bind_address(endpoint) if is_loopback else endpoint) == self.address

    def _find_route(self, path: str) -> tuple[Route, str]:
        _, token, name, rest = [*path.split("/", 3), "", ""][:4]
        route = next((route for route in self.routes if route.name == name), None)
        if route is None or not secrets.compare_digest(token, self.token):
            raise GatewayError(404, "There is no such model route; use the base URL in the environment.")
        return route, f"/{rest}"

    async def _serve_connect(self, client: ClientConnection, endpoint: Endpoint) -> bool:
        """Return True if the tunnel carries HTTP requests that are still to be served.

        Many hosts share one address at a CDN, so the name inside a tunnel must be the one that was allowed: that is the
        Host header on port 80, and otherwise the server name of a TLS handshake.
        """
        scheme = "http" if endpoint.port == 80 else "https"
        destination = None if self._is_own_address(endpoint) else await self._authorize_endpoint(scheme, endpoint)
        if destination is None or scheme == "http":
            client.reset_parser(await client.accept_tunnel())
            return True
        server, received = await self.dialer.connect(destination)
        async with server:
            sent = await client.accept_tunnel()
            if received:
                await client.stream.send(received)
            await run_tunnel(client.stream, server, partial(self._read_checked_hello, client.stream, endpoint, sent))
        return False

    async def _read_checked_hello(self, client: ByteStream, endpoint: Endpoint, data: bytes) -> bytes | None:
        if classify_host(endpoint.host) is not None:  # an address was allowed, whatever its names
            return data
        data, is_tls, name = await read_client_hello(client, data)
        if not is_tls or (name or "").lower().removesuffix(".") == endpoint.host:
            return data
        await self._record_refusal(HostRefused(str(endpoint), f"the TLS handshake names {name!r:.100}", ""))
        return None

    async def _authorize_endpoint(self, scheme: str, endpoint: Endpoint) -> Destination:
        """Raise `HostRefused` before any name is resolved, since a DNS query can carry data out."""
        if self.policy is None:
            raise GatewayError(403, "The network is open, so the gateway serves only model calls.")
        if target := self.policy.find_forward(endpoint):
            return Destination(target, [target.host])
        listener = self.access.listener
        if self.policy.needs_approval(endpoint) and not (listener and await listener.is_host_approved(*endpoint)):
            raise HostRefused(str(endpoint), UNLISTED_REASON, UNLISTED_REMEDY)
        destination = await self.dialer.resolve_endpoint(scheme, endpoint, self.lookup_limiter)
        if len(self.access.log.used) < MAX_LOGGED_HOSTS:
            self.access.log.used.add(str(endpoint))
        return destination

    async def _record_refusal(self, refusal: HostRefused) -> None:
        if len(self.access.log.refused) < MAX_LOGGED_HOSTS:
            self.access.log.refused.add(refusal.address)
        if self.access.listener:
            await self.access.listener.report_refusal(refusal.address, refusal.reason)


def _parse_authority(text: str) -> Endpoint:
    with suppress(ValueError):
        host, port = parse_host_pattern(text)
        if port and "/" not in text:
            return Endpoint(normalize_host(host), port)
    raise GatewayError(400, f"The target of CONNECT must be HOST:PORT, not {text!r:.100}.")


def _parse_target(target: str, origin: Endpoint) -> httpx.URL:
    """Return the URL of a request. `origin` is the server that a target without a host is for."""
    with suppress(ValueError, httpx.InvalidURL):
        url = httpx.URL(f"http://{origin}{target}" if target.startswith("/") else target)
        if url.scheme in ("http", "https") and (url.port is None or 0 < url.port < 2**16):
            return url.copy_with(host=normalize_host(url.raw_host.decode()))
    raise GatewayError(400, f"The request's target must be an http:// or https:// URL, not {target!r:.100}.")
