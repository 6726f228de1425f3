"""Maps GitLab's error replies to the `TrackerError` family."""

from typing import Any

import httpx
from msgspec import Struct

from runtime.api import NotFound, RateLimited, Rejected, Reply, TrackerError, Unauthorized, Unavailable

MAX_DETAIL_LENGTH = 250
DEFAULT_RETRY_AFTER = 60.0
"""GitLab's limits have a period of one minute by default."""


class Forbidden(Rejected):
    """HTTP 403: the account's role is too low, the feature is disabled or unlicensed, or the project is archived."""


class ConfidentialIssue(NotFound):
    """The issue exists, and the fleet must act as if it did not."""


class _ErrorBody(Struct):
    message: Any = None
    error: Any = None
    error_description: Any = None
    scope: Any = None


def _decode_error(reply: Reply) -> _ErrorBody:
    try:
        return reply.json(_ErrorBody)
    except Unavailable:
        return _ErrorBody()


def _flatten_message(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key} {_flatten_message(each)}" for key, each in value.items())
    return ", ".join(map(_flatten_message, value)) if isinstance(value, list) else str(value)


def get_error_detail(reply: Reply) -> str:
    """Return the error text of `reply`. GitLab sends a string, a list, or lists by field name, under three keys."""
    body = _decode_error(reply)
    detail = body.message or body.error_description or body.error or httpx.codes.get_reason_phrase(reply.status)
    return " ".join(_flatten_message(detail).split()).rstrip(".")


def classify_reply(reply: Reply) -> TrackerError | None:
    """Return the error for a reply that concerns the credential as a whole, whatever the request."""
    prefix = f"{reply.subject} with {reply.status}"
    if reply.status == 429:
        reset = reply.headers.get("ratelimit-reset", "")
        delay = max(1.0, int(reset) - reply.date) if reset.isdecimal() else DEFAULT_RETRY_AFTER
        return RateLimited(f"{prefix}: a rate limit is exceeded.", reply.retry_after or delay)
    if reply.status not in (401, 403):
        return None
    body = _decode_error(reply)
    if body.error == "insufficient_scope":
        return Unauthorized(f"{prefix}: the token lacks the scope api.")
    if body.error in ("invalid_token", "insufficient_granular_scope", "dpop_error"):
        return Unauthorized(f"{prefix}: {get_error_detail(reply)}.")
    return None


def build_refusal(reply: Reply, token: str) -> TrackerError:
    """Return the error for a reply with a 4xx status, with the server's reason, in which `token` is masked."""
    detail = get_error_detail(reply)
    detail = detail.replace(token, "[secret]") if token else detail
    message = f"{reply.subject} with {reply.status}: {detail[:MAX_DETAIL_LENGTH]}."
    if reply.status == 409 and "Resource lock" in detail:  # another request is writing the same row
        return Unavailable(message)
    return {403: Forbidden, 404: NotFound}.get(reply.status, Rejected)(message)
