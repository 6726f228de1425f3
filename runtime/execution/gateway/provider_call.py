"""Sends one request to a model's provider with the real credential, and relays the reply."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import anyio
import h11
import httpx
from msgspec.structs import replace

from runtime.domain.ports.gateway import ModelCall
from runtime.domain.text.formatting import mask_secrets
from runtime.execution.gateway.base_urls import CREDENTIAL_HEADERS
from runtime.execution.gateway.client import ClientConnection, Headers, select_end_to_end_headers
from runtime.execution.gateway.dialer import Destination, describe_network_error
from runtime.execution.gateway.errors import ClientDisconnected, GatewayError
from runtime.execution.gateway.metering import CallMeter, Termination
from runtime.execution.gateway.policy import Endpoint
from runtime.execution.gateway.providers import Route
from runtime.execution.gateway.upstream import CONNECT_ERRORS, Upstream
from runtime.settings.references import MIN_SECRET_LENGTH

MAX_REPLY_SIZE = 256 * 2**20
MAX_ERROR_SIZE = 2**20
CALL_TIMEOUT = 3600
_CREDENTIAL_HEADERS = tuple(name.encode() for name in CREDENTIAL_HEADERS)
_REPLACED_REQUEST_HEADERS = frozenset(
    (b"content-length", b"accept-encoding", b"x-http-method-override", b"x-goog-fieldmask")
)
_REPLACED_REPLY_HEADERS = frozenset((*_CREDENTIAL_HEADERS, b"content-length", b"content-encoding", b"set-cookie"))


def get_endpoint(url: httpx.URL) -> Endpoint:
    return Endpoint(url.raw_host.decode().removesuffix("."), url.port or (443 if url.scheme == "https" else 80))


class ProviderCall:
    """One request to a provider, and its reply up to the last chunk."""

    def __init__(
        self,
        client: ClientConnection,
        upstream: Upstream,
        request: h11.Request,
        route: Route,
        target: str,
        meter: CallMeter | None,
    ) -> None:
        self._client, self._upstream, self._meter, self._method = client, upstream, meter, request.method
        self._url = httpx.URL(route.base_url + target)
        endpoint = get_endpoint(self._url)
        proxy = upstream.dialer.find_proxy(self._url.scheme, endpoint)
        self._destination = Destination(endpoint, [endpoint.host], proxy)
        credentials = [(name.encode(), value.encode()) for name, value in route.credentials.items()]
        # A route without credentials passes on the process's own, which it may have read from a file.
        excluded = _REPLACED_REQUEST_HEADERS.union(_CREDENTIAL_HEADERS if credentials else ())
        self._headers: Headers = [
            *select_end_to_end_headers(request.headers.raw_items(), excluded),
            *credentials,
            (b"accept-encoding", b"identity"),
        ]
        keys = (value.rpartition(" ")[2] for value in route.credentials.values())
        self._secrets = [key for key in keys if len(key) >= MIN_SECRET_LENGTH]
        self._termination: Termination = "aborted"
        self._detail = ""
        self._start_time: float | None = None

    def get_result(self) -> ModelCall:
        assert self._meter is not None
        if self._start_time is None:  # the request was never sent, so it is free
            return replace(self._meter.finish("unreachable"), outcome="aborted")
        result = self._meter.finish(self._termination, self._detail, anyio.current_time() - self._start_time)
        return replace(result, message=mask_secrets(result.message, self._secrets))

    async def relay_call(self, body: bytes) -> None:
        self._start_time = anyio.current_time()
        try:
            with anyio.fail_after(CALL_TIMEOUT):
                async with self._upstream.send_request(
                    self._destination, self._method, self._url, self._headers, body
                ) as reply:
                    if self._meter:
                        self._meter.start_reply(reply.status_code, reply.headers)
                    await (self._relay_stream if reply.is_success else self._relay_error)(reply)
            self._termination = "complete"
        except (httpx.RequestError, TimeoutError, OverflowError) as error:
            self._termination = "unreachable" if isinstance(error, CONNECT_ERRORS) else "broken"
            cause = mask_secrets(describe_network_error(error), self._secrets)
            self._detail = f"The call to {self._destination.endpoint} failed ({cause:.300})."
            raise GatewayError(502, self._detail) from None

    async def _relay_stream(self, reply: httpx.Response) -> None:
        """If the client disconnects, the rest is still read for its usage."""
        headers = select_end_to_end_headers(reply.headers.raw, _REPLACED_REPLY_HEADERS)
        async with aclosing(self._read_reply(reply, MAX_REPLY_SIZE)) as chunks:
            try:
                await self._client.send_head(reply.status_code, headers)
                async for chunk in chunks:
                    await self._client.send_data(chunk)
            except ClientDisconnected:
                async for _ in chunks:
                    pass
                raise

    async def _relay_error(self, reply: httpx.Response) -> None:
        """An error may quote the key, so it is read whole and masked."""
        body = b"".join([chunk async for chunk in self._read_reply(reply, MAX_ERROR_SIZE)])
        headers = select_end_to_end_headers(reply.headers.raw, _REPLACED_REPLY_HEADERS)
        await self._client.send_head(reply.status_code, [(name, self._mask_secrets(value)) for name, value in headers])
        await self._client.send_data(self._mask_secrets(body))

    def _mask_secrets(self, data: bytes) -> bytes:
        return mask_secrets(data.decode(errors="surrogateescape"), self._secrets).encode(errors="surrogateescape")

    async def _read_reply(self, reply: httpx.Response, max_size: int) -> AsyncGenerator[bytes]:
        size = 0
        async for chunk in reply.aiter_bytes():
            if (size := size + len(chunk)) > max_size:
                raise OverflowError(f"the reply is larger than {max_size >> 20} MB")
            if self._meter:
                self._meter.feed(chunk)
            yield chunk
