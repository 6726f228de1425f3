"""The HTTP client for one credential on one tracker."""

import ssl
from collections.abc import AsyncIterator, Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self
from urllib.parse import urlencode

import anyio
import httpx
import msgspec

from runtime.domain.errors import (
    RateLimited,
    Rejected,
    SettingsError,
    TrackerError,
    Unauthorized,
    Unavailable,
    UnexpectedReply,
)
from runtime.domain.ports.tracker import Connection
from runtime.kernel import RetryPolicy
from runtime.tls import add_trust_advice, get_tls_context
from runtime.tracker.http.limits import MAX_RATE_LIMIT_WAIT, RateLimiter, Window
from runtime.tracker.http.reply import Reply, parse_http_date

Params = Mapping[str, str | int] | httpx.QueryParams
RequestKind = Literal["read", "idempotent", "write"]
"""A `read` is retried. An `idempotent` write is retried and rate-limited. A `write` is rate-limited and sent once."""
Classifier = Callable[[Reply], TrackerError | None]
"""Maps a reply to an error, or to None to use the status code. `RateLimited` pauses its `route`, or else all routes."""

RETRY_POLICY = RetryPolicy(initial_delay=0.2, max_delay=0.8, multiplier=4)
MAX_ATTEMPTS = 3
MAX_REDIRECTS = 3
MAX_PAGES = 2000
MAX_CONNECTIONS = 8
MAX_CACHE_BYTES = 16 << 20


class Http:
    """Use as an async context manager. `headers` hold the credential, and are sent only to the origin of `base_url`."""

    def __init__(
        self,
        connection: Connection[Any],
        base_url: str,
        headers: Mapping[str, str],
        *,
        classify: Classifier = lambda _: None,
        pace: Sequence[Window] = (),
        etags: bool = False,
        max_bytes: int = 64 << 20,
        timeout: float = 30,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._connection = connection
        self._base_url = _parse_base_url(connection.name, base_url)
        self._url_prefix = str(self._base_url).rstrip("/")
        self._headers = self._validate_headers(headers)
        self._classify = classify
        self._rate_limiter = RateLimiter(connection.name, pace)
        self._cache: dict[httpx.URL, Reply] | None = {} if etags else None
        self._max_bytes = max_bytes
        self._timeout = timeout
        self._clock_skew = 0.0
        # Requests queue on this semaphore. If they queued in httpx's pool, they would be sent during a pause.
        self._connection_slots = anyio.Semaphore(MAX_CONNECTIONS, fast_acquire=True)
        self._client = httpx.AsyncClient(transport=transport, verify=get_tls_context(), timeout=None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._client.aclose()

    def now(self) -> float:
        """Return the server's Unix time, estimated from the latest `Date` header."""
        return self._connection.now() + self._clock_skew

    def rest(self, seconds: float, route: str = "") -> None:
        """Pause the requests on `route`, or else all, for `seconds`, as when a reply reports an exhausted quota."""
        self._rate_limiter.pause(seconds, route)

    async def get[T](self, target: str, shape: type[T], params: Params | None = None) -> T:
        return (await self.request("GET", target, params=params)).json(shape)

    async def send[T](self, method: str, target: str, shape: type[T], json: object, kind: RequestKind = "write") -> T:
        return (await self.request(method, target, json=json, kind=kind)).json(shape)

    async def pages(self, target: str, params: Params | None = None) -> AsyncIterator[Reply]:
        """Yield each page of `target`, following the `Link` header."""
        for _ in range(MAX_PAGES):
            reply = await self.request("GET", target, params=params)
            yield reply
            if (params := reply.next_query) is None:
                return
        raise Rejected(f"{reply.subject} with more than {MAX_PAGES} pages.")

    async def request(
        self,
        method: str,
        target: str,
        *,
        params: Params | None = None,
        json: object = None,
        form: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        kind: RequestKind | None = None,
        allow: Container[int] = (),
        download: bool = False,
        max_bytes: int | None = None,
        route: str = "",
    ) -> Reply:
        """Send a request to `target`, a path from `build_path` that is relative to the base URL.

        A status in `allow` is returned, not raised. With `download`, a redirect to another origin is followed, without
        the headers. With `max_bytes`, the cache is not used, and a larger successful reply raises `Rejected`.
        `route` names the rate limit that the request counts against, on a tracker that has several.
        """
        kind = kind or ("read" if method in ("GET", "HEAD") else "write")
        url = httpx.URL(f"{self._url_prefix}/{target.lstrip('/')}" if target else self._url_prefix, params=params)
        request_headers = {**self._headers, **self._validate_headers(headers or {})}
        body = None if json is None else msgspec.json.encode(json)
        if body is not None:
            request_headers["content-type"] = "application/json"
        elif form is not None:
            body, request_headers["content-type"] = urlencode(form).encode(), "application/x-www-form-urlencoded"
        failure_count = 0
        while True:
            try:
                if route:
                    await self._rate_limiter.wait_for_route(route)
                reply = await self._follow_redirects(
                    method, url, request_headers, body, kind != "read", download, max_bytes
                )
                reply = replace(reply, route=route) if route else reply
                self._raise_for_error(reply, allow)
                return reply
            except Unavailable as error:
                failure_count += 1
                is_long_pause = isinstance(error, RateLimited) and error.retry_after > MAX_RATE_LIMIT_WAIT
                if kind == "write" or failure_count == MAX_ATTEMPTS or is_long_pause or isinstance(error, Unauthorized):
                    raise
            await anyio.sleep(RETRY_POLICY.compute_delay(failure_count))

    def _raise_for_error(self, reply: Reply, allow: Container[int]) -> None:
        error = self._classify(reply) or (None if reply.status in allow else reply.error())
        if isinstance(error, RateLimited):
            self.rest(error.retry_after, error.route)
        elif reply.status >= 400 and reply.retry_after:
            self.rest(reply.retry_after, reply.route)
        if error:
            error.args = (self._sanitize_message(str(error)),)
            raise error

    async def _follow_redirects(
        self,
        method: str,
        url: httpx.URL,
        headers: dict[str, str],
        body: bytes | None,
        is_write: bool,
        download: bool,
        max_bytes: int | None,
    ) -> Reply:
        for _ in range(MAX_REDIRECTS + 1):
            is_same_origin = (url.scheme, url.netloc) == (self._base_url.scheme, self._base_url.netloc)
            if not (is_same_origin or (download and method == "GET")):
                message = f"Tracker {self._connection.name} redirects to {url.scheme}://{url.netloc.decode()}"
                raise UnexpectedReply(self._sanitize_message(f"{message}, where the credential is not sent."))
            cached = self._cache.get(url) if self._cache and method == "GET" and max_bytes is None else None
            condition = {"if-none-match": cached.headers["etag"]} if cached else {}
            request = self._client.build_request(
                method, url, headers=headers | condition if is_same_origin else {}, content=body
            )
            reply, redirect_url = await self._send_once(request, is_write, is_same_origin, max_bytes)
            if cached and reply.status == 304:
                merged_headers = cached.headers.copy()
                merged_headers.update(reply.headers)
                return replace(cached, headers=merged_headers, date=reply.date, took=reply.took)
            # The other redirects would turn a write into a read, which looks like success.
            if redirect_url is None or not (method == "GET" or reply.status in (307, 308)):
                if is_same_origin and method == "GET" and max_bytes is None:
                    self._cache_reply(url, reply)
                return reply
            url = redirect_url
        raise UnexpectedReply(f"{reply.subject} with too many redirects.")

    async def _send_once(
        self, request: httpx.Request, is_write: bool, is_same_origin: bool, max_bytes: int | None
    ) -> tuple[Reply, httpx.URL | None]:
        name = self._connection.name
        subject = self._sanitize_message(f"Tracker {name} answered {request.method} {request.url.path}")
        status = None
        async with self._connection_slots:
            await self._rate_limiter.acquire(is_write)
            start_time = anyio.current_time()
            try:
                with anyio.fail_after(self._timeout):
                    response = await self._client.send(request, stream=True)
                    status = response.status_code
                    limit = max_bytes if max_bytes is not None and response.is_success else self._max_bytes
                    body = await self._read_body(response, subject, is_write, limit)
            except TimeoutError:
                raise Unavailable(f"Tracker {name} did not answer within {self._timeout:g} s.") from None
            except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
                cause = add_trust_advice(str(error)).rstrip(".") or type(error).__name__
                host = request.url.netloc.decode()
                error_type = UnexpectedReply if _is_tls_mismatch(error) else Unavailable
                raise error_type(self._sanitize_message(f"Tracker {name} gave no answer at {host}: {cause}.")) from None
            finally:
                self._connection.observer.request(request.method, status)
        date = parse_http_date(response.headers.get("date", "")) if is_same_origin else None
        if date is not None:
            self._clock_skew = date - self._connection.now()
        next_link = response.links.get("next")
        reply = Reply(
            subject=subject,
            status=status,
            headers=response.headers,
            body=body,
            date=self.now() if date is None else date,
            took=anyio.current_time() - start_time,
            next_query=httpx.QueryParams(next_link["url"].partition("?")[2]) if next_link else None,
        )
        return reply, response.next_request.url if response.next_request else None

    async def _read_body(self, response: httpx.Response, subject: str, is_write: bool, max_bytes: int) -> bytes:
        body = bytearray()
        try:
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > max_bytes:
                    error_type = Unavailable if is_write else Rejected  # the write may have been applied
                    raise error_type(f"{subject} with more than {max_bytes:,} bytes.")
        finally:
            await response.aclose()
        return bytes(body)

    def _cache_reply(self, url: httpx.URL, reply: Reply) -> None:
        if self._cache is None:
            return
        self._cache.pop(url, None)
        if reply.status == 200 and "etag" in reply.headers:
            self._cache[url] = reply
            while len(self._cache) > 256 or sum(len(entry.body) for entry in self._cache.values()) > MAX_CACHE_BYTES:
                del self._cache[next(iter(self._cache))]

    def _validate_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Return normalized `headers`. Reject invalid values here, because httpx would quote them in its error."""
        if not all(value.strip().isascii() and value.strip().isprintable() for value in headers.values()):
            raise SettingsError(
                f"trackers.{self._connection.name}.api_key contains a non-printable or non-ASCII character."
            )
        return {name.lower(): value.strip() for name, value in headers.items()}

    def _sanitize_message(self, text: str) -> str:
        """Return `text` as one short line, with the credential masked in case the server echoed it."""
        for secret in (self._connection.api_key.strip(), self._headers.get("authorization", "").rpartition(" ")[2]):
            if len(secret) >= 8:  # a shorter value is a placeholder, and may be part of ordinary words
                text = text.replace(secret, "[secret]")
        text = " ".join(text.split())
        return text if len(text) <= 400 else text[:399] + "…"


def _parse_base_url(tracker_name: str, text: str) -> httpx.URL:
    invalid_url_error = SettingsError(
        f"trackers.{tracker_name}.endpoint must look like https://example.org, with no login or query."
    )
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        raise invalid_url_error from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or url.fragment:
        raise invalid_url_error
    if (url.port or 0) > 65535:
        raise invalid_url_error
    return url


def _is_tls_mismatch(error: BaseException | None) -> bool:
    """Return True if `error` comes from a server with an untrusted certificate, or one that does not speak TLS."""
    while error is not None and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    # The other subclasses report a dropped connection.
    return type(error) in (ssl.SSLError, ssl.SSLCertVerificationError)
