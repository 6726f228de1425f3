"""The GraphQL client: requests, pagination, quota tracking and error mapping."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from adapters.trackers.linear.credentials import AppTokens, is_client_secret, is_pasted_token
from adapters.trackers.linear.options import Options
from adapters.trackers.linear.payloads import Page
from runtime.api import (
    MAX_PAGES,
    Connection,
    Http,
    NotFound,
    RateLimited,
    Rejected,
    Reply,
    TrackerError,
    Unauthorized,
    Unavailable,
    UnexpectedReply,
    mask_secrets,
)

Variables = Mapping[str, Any]

READ_LAG = 2
"""Seconds allowed for a write to become visible to every reader. Linear documents no bound."""
MAX_RETRY_AFTER = 60.0
"""Seconds. The quota refills continuously, so waiting until it is full would let leases expire needlessly."""
RESERVED_QUOTA_SHARE = 0.25
"""The fraction of each quota that agents' GraphQL calls may not use."""
_PERMANENT_ERROR_TYPES = (
    "invalid input",
    "user error",
    "graphql error",
    "forbidden",
    "feature not accessible",
    "usage limit exceeded",
)
_OPTIONAL_FIELDS = frozenset(("lead", "botActor"))
"""An error in one of these makes it null, which grants no trust and changes no claim, so the reply is used."""


class Conflict(Rejected):
    """The id that the client chose is already in use."""


class _PartialReply(Unavailable):
    """A field inside the result failed. That does not show that the issue is gone, or that a write was refused."""


class _InvalidToken(Unauthorized):
    """The credential is unknown, revoked or expired, so the request was not applied."""


class _Details(Struct, rename="camel"):
    code: str | None = None
    type: str | None = None
    user_error: bool | None = None
    user_presentable_message: str | None = None


class _Error(Struct):
    message: str = ""
    path: list[str | int] | None = None
    extensions: _Details | None = None


class _Errors(Struct):
    errors: list[_Error] | None = None
    data: msgspec.Raw = msgspec.Raw(b"null")


class _Response[T](Struct):
    data: T


class _Found[T](Struct):
    found: T


def _parse_quota_header(reply: Reply, name: str) -> int | None:
    value = reply.headers.get(f"x-ratelimit-{name}", "")
    return int(value) if value.isdecimal() else None


def _convert_error(reply: Reply, error: _Error, retry_after: float) -> TrackerError:
    details = error.extensions or _Details()
    detail = " - ".join(dict.fromkeys(filter(None, (error.message, details.user_presentable_message))))
    message, lowercase = f"{reply.subject} with an error: {detail.rstrip('.')}.", detail.lower()
    if details.code == "RATELIMITED" or details.type == "ratelimited" or reply.status == 429:
        return RateLimited(message, retry_after)
    if lowercase.startswith("invalid scope"):
        return Unauthorized(message)
    if details.code == "AUTHENTICATION_ERROR" or details.type == "authentication error" or reply.status == 401:
        return _InvalidToken(message)
    if len(error.path or ()) > 1:
        return _PartialReply(message)
    if lowercase.startswith("entity not found"):
        return NotFound(message)
    if lowercase.startswith("conflict on insert"):
        return Conflict(message)
    return Rejected(message) if details.user_error or details.type in _PERMANENT_ERROR_TYPES else Unavailable(message)


def _select_error(reply: Reply, result: _Errors, retry_after: float) -> TrackerError | None:
    """Return the error of `result` that decides how to go on. A transient one precedes a permanent one."""
    has_data = bytes(result.data) != b"null"
    relevant = (each for each in result.errors or () if not (has_data and _OPTIONAL_FIELDS & {*(each.path or ())}))
    ranks = (RateLimited, Unauthorized, Unavailable, TrackerError)
    errors = (_convert_error(reply, error, retry_after) for error in relevant)
    return min(errors, key=lambda error: [isinstance(error, rank) for rank in ranks].index(True), default=None)


class Api:
    transport: httpx.AsyncBaseTransport | None = None
    """Replaces the network in tests."""

    def __init__(self, connection: Connection[Options]) -> None:
        self.connection, self.is_quota_low = connection, False
        self.http = Http(connection, connection.endpoint, {}, classify=self._classify_reply, transport=self.transport)
        self.app_tokens = AppTokens(connection, self.transport) if is_client_secret(connection) else None

    async def send_authorized[T](self, send: Callable[[dict[str, str]], Awaitable[T]]) -> T:
        """Call `send` with the credential's header. If an app's token is rejected, call it once more with a new one."""
        if tokens := self.app_tokens:
            token = await tokens.get_token()
            try:
                return await send({"Authorization": f"Bearer {token}"})
            except _InvalidToken:
                if not tokens.discard_token(token):
                    raise
            return await send({"Authorization": f"Bearer {await tokens.get_token()}"})
        key, is_token = self.connection.api_key.strip(), is_pasted_token(self.connection)
        try:  # Linear rejects a personal API key that is sent as a bearer token
            return await send({"Authorization": f"Bearer {key}" if is_token else key})
        except _InvalidToken as error:
            advice = "An OAuth access token expires, usually after 24 hours: set client_id and use the client secret."
            raise Unauthorized(f"{error} {advice}" if is_token else str(error)) from None

    async def send[T](self, document: str, variables: Variables, shape: type[T], *, write: bool = False) -> T:
        if write and self.connection.read_only:
            raise Rejected("A dry run writes nothing.")
        request = {"query": document, "variables": variables}
        post = partial(self.http.request, "POST", "", json=request, kind="write" if write else "read")
        reply = await self.send_authorized(lambda headers: post(headers=headers))
        return reply.json(_Response[shape]).data  # type: ignore[valid-type]

    async def call(self, request: str) -> str:
        document, variables = msgspec.json.decode(request, type=tuple[str, dict[str, Any]])
        try:
            return bytes(await self.send(document, variables, msgspec.Raw, write=True)).decode()
        except _PartialReply as error:  # the agent chose the fields, and a retry would delay the item's other writes
            raise Rejected(str(error)) from None

    async def request_one[T](self, document: str, variables: Variables, shape: type[T], *, write: bool = False) -> T:
        """Send a `document` whose only field has the alias `found`, and return that field."""
        return (await self.send(document, variables, _Found[shape], write=write)).found  # type: ignore[valid-type]

    async def request_all[T](
        self, document: str, variables: Variables, shape: type[T], field: str | None = None, page: Page[T] | None = None
    ) -> list[T]:
        """Return all nodes of the connection `found`, or `found.<field>`. `page` is the first page, if already read."""
        nodes = list(page.nodes) if page else []
        page_type: Any = dict[str, Page[shape]] if field else Page[shape]  # type: ignore[valid-type]
        for _ in range(MAX_PAGES + 1):
            if page and not page.next_cursor:
                return nodes
            result = await self.request_one(document, {**variables, "after": page and page.next_cursor}, page_type)
            page = result[field] if field else result
            nodes += page.nodes
        raise Rejected(f"Tracker {self.connection.name} has a list of more than {MAX_PAGES} pages.")

    def _classify_reply(self, reply: Reply) -> TrackerError | None:
        """Track the quota, and map errors. Linear reports most of them in the body, rate limits included."""
        shares = []
        for quota in ("requests", "complexity"):
            remaining, limit = (_parse_quota_header(reply, f"{quota}-{part}") for part in ("remaining", "limit"))
            if remaining is not None and limit:
                shares.append((remaining / limit, quota))
                if quota == "requests":
                    self.connection.observer.quota(remaining)
        share, lowest_quota = min(shares, default=(1, "requests"))
        self.is_quota_low = share < RESERVED_QUOTA_SHARE
        error = self._find_error(reply, lowest_quota)
        if error and self.app_tokens:
            error.args = (mask_secrets(str(error), [self.app_tokens.token]),)
        return error

    def _find_error(self, reply: Reply, lowest_quota: str) -> TrackerError | None:
        with suppress(Unavailable):
            if b'"errors"' in reply.body and (result := reply.json(_Errors)).errors:
                reset = _parse_quota_header(reply, f"{lowest_quota}-reset")
                delay = reply.retry_after or (MAX_RETRY_AFTER if reset is None else reset / 1000 - reply.date)
                return _select_error(reply, result, min(max(delay, 1), MAX_RETRY_AFTER))
        if reply.status == 401:
            return _InvalidToken(f"{reply.subject} with 401.")
        if reply.status in (400, 403, 404, 405, 410):  # not from Linear's API, so it says nothing about the issue
            return UnexpectedReply(f"{reply.subject} with {reply.status}.")
        return None
