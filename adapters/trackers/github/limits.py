"""GitHub's rate limits, and the classification of its error replies."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import ceil, inf

from msgspec import Struct

from adapters.trackers.github.options import Options
from runtime.api import (
    NotFound,
    Observer,
    RateLimited,
    Rejected,
    Reply,
    RetryPolicy,
    TrackerError,
    TrackerReadOnly,
    Unauthorized,
    Unavailable,
    Window,
)

BACKOFF = RetryPolicy(initial_delay=60.0, max_delay=960.0)
THROTTLED = re.compile(r"rate limit|abuse detection|submitted too quickly", re.I)
_UNAUTHORIZED = re.compile(r"SAML|IP allow list|suspended|forbids access|login attempts", re.I)


class PermissionDenied(Unauthorized):
    """The credential is valid, but lacks the permission for this request."""


class ValidationFailed(Rejected):
    """HTTP 422: the request is permitted, but its content is invalid."""


@contextmanager
def reject_if_denied() -> Iterator[None]:
    """Make `PermissionDenied` final, for an optional write. Its retries would delay the item's later writes."""
    try:
        yield
    except PermissionDenied as error:
        raise Rejected(str(error)) from None


class _Detail(Struct):
    field: str = ""
    code: str = ""
    message: str = ""


class _ErrorBody(Struct):
    errors: list[_Detail | str] = []


def build_write_windows(options: Options) -> tuple[Window, ...]:
    """Spread the hourly quota over twelve windows. One burst would otherwise leave no write for renewing a lease."""
    burst = ceil(options.writes_per_minute / 20)
    return (
        Window(burst, 60 * burst / options.writes_per_minute),
        Window(options.writes_per_minute, 60),
        Window(options.writes_per_hour // 12, 300),
    )


def describe_error(reply: Reply) -> str:
    """Return the message of `reply` with its details. The message alone is often just "Validation Failed"."""
    parts = [reply.message]
    with suppress(Unavailable):
        for detail in reply.json(_ErrorBody).errors:
            parts.append(detail if isinstance(detail, str) else detail.message or f"{detail.field} {detail.code}")
    return "; ".join(filter(None, parts)).rstrip(".")


def get_reset_delay(reply: Reply) -> float:
    """Return the seconds until the quota that `reply` reports is reset, or 0 if it is not exhausted."""
    reset = reply.headers.get("x-ratelimit-reset", "")
    is_exhausted = reply.headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal()
    return max(int(reset) - reply.date, 0) + 1 if is_exhausted else 0


class ReplyClassifier:
    """Maps each reply for one credential to an error, and tracks that credential's quota."""

    def __init__(self, observer: Observer, pause: Callable[[float], None]) -> None:
        self._observer = observer
        self._pause = pause
        self._throttle_count = 0
        self._paused_until = -inf

    def __call__(self, reply: Reply) -> TrackerError | None:
        reset_delay = self._track_quota(reply)
        if reply.status == 301:  # `Http` follows the redirect of a read
            return NotFound(f"{reply.subject} with 301: it has moved.")
        if reply.status not in (403, 422, 429):
            return None
        message = describe_error(reply)
        text = f"{reply.subject} with {reply.status}: {message or 'no reason given'}"
        delay = max(reply.retry_after or 0, reset_delay)
        if reply.status == 429 or THROTTLED.search(message) or (reply.status == 403 and delay):
            return RateLimited(f"{text}.", delay or self._compute_backoff(reply.date))
        if reply.status == 403 and "archived" in message:
            return TrackerReadOnly(f"{text}.")
        if reply.status == 403 and "not accessible by" in message:
            permissions = reply.headers.get("x-accepted-github-permissions")
            return PermissionDenied(f"{text} (it needs {permissions})." if permissions else f"{text}.")
        if reply.status == 403 and _UNAUTHORIZED.search(message):
            return Unauthorized(f"{text}.")
        return (ValidationFailed if reply.status == 422 else Rejected)(f"{text}.")

    def _track_quota(self, reply: Reply) -> float:
        """Report the REST quota. If it is exhausted, pause until its reset. Return the pause in seconds, or 0."""
        remaining = reply.headers.get("x-ratelimit-remaining", "")
        if not remaining.isdecimal() or reply.headers.get("x-ratelimit-resource") == "graphql":
            return 0
        self._observer.quota(int(remaining))
        if seconds := get_reset_delay(reply):
            self._pause(seconds)
        return seconds

    def _compute_backoff(self, now: float) -> float:
        """Return the seconds to pause. They double while each pause is soon followed by more throttling."""
        if now >= self._paused_until:
            self._throttle_count = self._throttle_count + 1 if now < self._paused_until + BACKOFF.max_delay else 1
            self._paused_until = now + BACKOFF.compute_delay(self._throttle_count)
        return self._paused_until - now
