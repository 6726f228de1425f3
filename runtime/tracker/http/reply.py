"""A fully read HTTP response, and the mapping from status codes to errors."""

from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from math import isfinite

import httpx
import msgspec

from runtime.domain.errors import (
    NotFound,
    RateLimited,
    Rejected,
    TrackerError,
    Unauthorized,
    Unavailable,
    UnexpectedReply,
)

DEFAULT_RETRY_AFTER = 30.0
"""The delay, in seconds, after an HTTP 429 that has no `Retry-After` header."""


class _ErrorBody(msgspec.Struct):
    message: str = ""


@dataclass(frozen=True, kw_only=True)
class Reply:
    subject: str
    """The prefix for error messages, such as `Tracker main answered GET /user`."""
    status: int
    headers: httpx.Headers
    body: bytes
    date: float
    """The Unix time in the `Date` header. Without that header, an estimate of the server's clock."""
    took: float = 0
    """The request's duration in seconds. The body reflects the server's state at some time after `date - took`."""
    next_query: httpx.QueryParams | None = None
    """The next page's query, from the `Link` header. A server behind a proxy often gives a wrong host there."""
    route: str = ""
    """The `route` that was passed to `Http.request`. HTTP 429 then limits only that route."""

    def json[T](self, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self.body, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            # This is often a proxy's login or maintenance page, so a retry may succeed.
            detail = describe_decode_error(error)
            raise UnexpectedReply(f"{self.subject} with something other than the expected JSON, at {detail}.") from None

    @property
    def message(self) -> str:
        """The `message` field of a JSON error body. Empty if there is none."""
        try:
            return " ".join(self.json(_ErrorBody).message.split()).rstrip(".")
        except Unavailable:
            return ""

    @property
    def retry_after(self) -> float | None:
        value = self.headers.get("retry-after", "")
        with suppress(ValueError):
            return max(0.0, float(value)) if isfinite(float(value)) else None
        retry_time = parse_http_date(value)
        return None if retry_time is None else max(0.0, retry_time - self.date)

    def error(self) -> TrackerError | None:
        """Return the error that the status code maps to, or None for success."""
        if self.status < 300:
            return None
        text = f"{self.subject} with {self.status}: {self.message or httpx.codes.get_reason_phrase(self.status)}."
        if self.status == 429:
            return RateLimited(text, DEFAULT_RETRY_AFTER if self.retry_after is None else self.retry_after, self.route)
        if self.status in (401, 407):
            return Unauthorized(text)
        if self.status in (404, 410):
            return NotFound(text)
        if self.status < 400:
            return UnexpectedReply(text)
        return Rejected(text) if self.status < 500 and self.status not in (408, 425) else Unavailable(text)


def describe_decode_error(error: Exception) -> str:
    """Return the JSON path of `error` and the type mismatch there. It quotes no value, which could be a secret."""
    cause, _, json_path = str(error).rpartition(" - at ") if " - at " in str(error) else (str(error), "", "its start")
    names_only_types = cause.startswith(("Expected ", "Object missing required field ", "Invalid RFC3339 "))
    return f"{json_path} ({cause})" if names_only_types else json_path


def parse_http_date(value: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(value):
            return float(mktime_tz(parts))
    return None
