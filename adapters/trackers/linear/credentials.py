"""The `Authorization` header: a fixed key, or an app's access token from the client credentials grant.

Refresh tokens are not supported. Each use replaces one, so a second process or a lost state directory would end it.
"""

import re
from math import inf

import anyio
import httpx
from msgspec import Struct

from adapters.trackers.linear.options import Options
from runtime.api import Connection, Http, Reply, TrackerError, Unauthorized, UnexpectedReply

SCOPES = ("read", "write", "app:assignable", "app:mentionable")
"""Never change them lightly: a request with other scopes revokes all of the app's tokens."""
RENEWAL_POINT = 0.9
"""The fraction of its lifetime after which a token is renewed."""
RENEWAL_BACKOFF = 30
"""The minimum number of seconds between two renewals that a failure has caused."""
MAX_DISCARD_BACKOFF = 3600
"""Seconds between new tokens if Linear rejects each. An app may have only 1,000, and each lasts 30 days."""
API_KEY_PREFIX, OAUTH_TOKEN_PREFIX = "lin_api_", "lin_oauth_"


class _Grant(Struct):
    access_token: str
    expires_in: float | None = None
    scope: str | list[str] | None = None


class _Refusal(Struct):
    error: str = ""
    error_description: str | None = None


def is_client_secret(connection: Connection[Options]) -> bool:
    """Return True if `api_key` is the secret for `client_id`. An agent's own key is a token, also with that option."""
    is_token = connection.api_key.strip().startswith((API_KEY_PREFIX, OAUTH_TOKEN_PREFIX))
    return bool(connection.options.client_id.strip()) and not is_token


def is_pasted_token(connection: Connection[Options]) -> bool:
    return connection.api_key.strip().startswith(OAUTH_TOKEN_PREFIX)


class AppTokens:
    """Use `http` as an async context manager."""

    def __init__(self, connection: Connection[Options], transport: httpx.AsyncBaseTransport | None) -> None:
        self._connection = connection
        site = connection.endpoint.strip().rstrip("/").removesuffix("/graphql")
        self.http = Http(connection, site, {}, classify=self._classify_reply, transport=transport)
        self.token = ""
        self._renew_at = self._expires_at = self._discarded_at = self._failed_at = -inf
        self._discard_backoff = RENEWAL_BACKOFF
        self._failure: TrackerError | None = None
        self._lock = anyio.Lock(fast_acquire=True)

    async def get_token(self) -> str:
        """Concurrent callers share one renewal, and its failure. A token is used until it expires, if that fails."""
        requested_at = anyio.current_time()
        async with self._lock:
            if self._connection.now() >= self._renew_at and not self._is_backing_off(requested_at):
                try:
                    await self._renew_token()
                    self._failure = None
                except TrackerError as error:
                    self._failure, self._failed_at = error, anyio.current_time()
            if self._failure and self._connection.now() >= self._expires_at:
                raise self._failure.with_traceback(None)
            return self.token

    def _is_backing_off(self, requested_at: float) -> bool:
        """Without a valid token, a new caller retries at once after an outage: its own loop has the backoff."""
        is_urgent = self._connection.now() >= self._expires_at and not isinstance(self._failure, Unauthorized)
        return bool(self._failure) and requested_at < self._failed_at + (0 if is_urgent else RENEWAL_BACKOFF)

    def discard_token(self, token: str) -> bool:
        """Record that Linear has rejected `token`. Return True if `get_token` will return another."""
        if token != self.token or self._expires_at == -inf:
            return True
        elapsed = anyio.current_time() - self._discarded_at
        if elapsed < self._discard_backoff:
            return False
        is_repeated = elapsed < 2 * MAX_DISCARD_BACKOFF
        self._discard_backoff = min(2 * self._discard_backoff, MAX_DISCARD_BACKOFF) if is_repeated else RENEWAL_BACKOFF
        self._renew_at = self._expires_at = -inf
        self._discarded_at = anyio.current_time()
        return True

    async def _renew_token(self) -> None:
        connection, requested_at = self._connection, self._connection.now()
        form = {
            "grant_type": "client_credentials",
            "client_id": connection.options.client_id.strip(),
            "client_secret": connection.api_key.strip(),
            "scope": ",".join(SCOPES),
        }
        reply = await self.http.request("POST", "oauth/token", form=form, kind="read")
        grant = reply.json(_Grant)
        granted = re.split(r"[\s,]+", grant.scope) if isinstance(grant.scope, str) else grant.scope
        if granted and "write" not in granted:
            raise Unauthorized(f"Linear did not grant the scope `write` to the app of tracker {connection.name}.")
        lifetime = grant.expires_in or inf
        self.token = grant.access_token
        self._renew_at, self._expires_at = requested_at + lifetime * RENEWAL_POINT, requested_at + lifetime

    def _classify_reply(self, reply: Reply) -> TrackerError | None:
        """A refusal is never `Rejected`, which would drop the write that needs the token."""
        if not 400 <= reply.status < 500 or reply.status in (408, 425, 429):
            return None
        try:
            refusal = reply.json(_Refusal)
        except UnexpectedReply:
            return UnexpectedReply(f"{reply.subject} with {reply.status}.")
        detail = (refusal.error_description or refusal.error or str(reply.status)).rstrip(".")
        return Unauthorized(
            f"Linear gives the app of tracker {self._connection.name} no token: {detail}. "
            "Check client_id and the secret, and enable client credentials tokens in the app's settings."
        )
