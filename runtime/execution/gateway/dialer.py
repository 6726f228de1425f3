"""Opens the gateway's outgoing connections, directly or through the operator's proxy."""

import base64
import socket
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from ipaddress import ip_address

import anyio
import anyio.to_thread
import h11
import httpx
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from runtime.domain.rules.hosts import parse_ip_address
from runtime.execution.gateway.errors import GatewayError
from runtime.execution.gateway.policy import Endpoint, select_routable
from runtime.execution.gateway.proxies import find_proxy
from runtime.tls import add_trust_advice, get_tls_context

CONNECT_TIMEOUT = 15
"""Seconds to resolve a name, and to connect to each of its addresses."""
_MAX_ADDRESSES = 4


@dataclass(frozen=True)
class Destination:
    """An endpoint that has passed the policy."""

    endpoint: Endpoint
    addresses: Sequence[str]
    """The addresses to try, in order. The operator's proxy gets the host name, because its rules match names."""
    proxy: httpx.Proxy | None = None


class Dialer:
    def __init__(self, variables: Mapping[str, str]) -> None:
        """`variables` holds the operator's proxy and certificate settings."""
        self._variables = variables

    @cached_property
    def tls_context(self) -> ssl.SSLContext:
        """The system's certificate authorities, and those that the agent's own variables would add."""
        return get_tls_context(self._variables)

    def find_proxy(self, scheme: str, endpoint: Endpoint) -> httpx.Proxy | None:
        if (url := find_proxy(self._variables, scheme, endpoint)) is None:
            return None
        if url.startswith(("http://", "https://")):
            with suppress(ValueError, httpx.InvalidURL):
                return httpx.Proxy(url, ssl_context=self.tls_context if url.startswith("https") else None)
        raise GatewayError(502, f"The fleet's {scheme.upper()}_PROXY or ALL_PROXY is not an http:// or https:// URL.")

    async def resolve_endpoint(self, scheme: str, endpoint: Endpoint, limiter: anyio.CapacityLimiter) -> Destination:
        """Resolve `endpoint` once. Raise `HostRefused` if none of its addresses may be dialled.

        The lookup takes a thread from `limiter`. The event loop's few resolver threads serve the whole fleet, so one
        process's slow lookups would stall every other run and the trackers.
        """
        proxy = self.find_proxy(scheme, endpoint)
        if parse_ip_address(endpoint.host) is not None:
            return Destination(endpoint, [endpoint.host], proxy)
        get_addresses = partial(socket.getaddrinfo, endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
        try:
            with anyio.fail_after(CONNECT_TIMEOUT):
                results = await anyio.to_thread.run_sync(get_addresses, abandon_on_cancel=True, limiter=limiter)
        except OSError as error:
            if proxy:  # behind a proxy, public names often do not resolve
                return Destination(endpoint, [endpoint.host], proxy)
            raise GatewayError(502, f"{endpoint.host} cannot be resolved ({describe_network_error(error)}).") from None
        routable = select_routable(endpoint, [ip_address(result[4][0]) for result in results])
        return Destination(endpoint, [endpoint.host] if proxy else list(map(str, routable[:_MAX_ADDRESSES])), proxy)

    async def connect(self, destination: Destination) -> tuple[ByteStream, bytes]:
        """Return a TCP connection to `destination`, and the bytes that have already been read from it."""
        for address in destination.addresses:
            try:
                with anyio.fail_after(CONNECT_TIMEOUT):
                    if destination.proxy:
                        return await self._connect_through_proxy(destination.proxy, destination.endpoint)
                    return await anyio.connect_tcp(address, destination.endpoint.port), b""
            except (OSError, anyio.BrokenResourceError, anyio.EndOfStream, h11.ProtocolError) as error:
                cause = describe_network_error(error)
        route = " through the fleet's proxy" if destination.proxy else ""
        raise GatewayError(502, f"{destination.endpoint} cannot be reached{route} ({cause}).")

    async def _connect_through_proxy(self, proxy: httpx.Proxy, endpoint: Endpoint) -> tuple[ByteStream, bytes]:
        is_secure = proxy.url.scheme == "https"
        stream: ByteStream = await anyio.connect_tcp(proxy.url.host, proxy.url.port or (443 if is_secure else 80))
        try:
            if is_secure:
                stream = await TLSStream.wrap(
                    stream, hostname=proxy.url.host, ssl_context=self.tls_context, standard_compatible=False
                )
            headers = [(b"host", str(endpoint).encode())]
            if proxy.raw_auth:
                headers.append((b"proxy-authorization", b"Basic " + base64.b64encode(b":".join(proxy.raw_auth))))
            parser = h11.Connection(h11.CLIENT)
            await stream.send(parser.send(h11.Request(method="CONNECT", target=str(endpoint), headers=headers)))
            while not isinstance(event := parser.next_event(), h11.Response):
                if event is h11.NEED_DATA:
                    parser.receive_data(await stream.receive())
            if event.status_code // 100 != 2:
                raise GatewayError(502, f"The fleet's proxy answered HTTP {event.status_code} for {endpoint}.")
        except BaseException:
            await anyio.aclose_forcefully(stream)
            raise
        return stream, parser.trailing_data[0]


def describe_network_error(error: BaseException) -> str:
    """Return the innermost cause of a network error."""
    while inner := error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__:
        if not isinstance(inner, Exception):
            break
        error = inner
    return "timed out" if isinstance(error, TimeoutError) else add_trust_advice(str(error)) or type(error).__name__
