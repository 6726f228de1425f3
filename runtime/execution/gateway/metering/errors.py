"""Classifies the errors of providers, and formats the gateway's own."""

import re
from http import HTTPStatus

import msgspec
from msgspec import Struct

from runtime.domain.ports.gateway import CallOutcome
from runtime.execution.gateway.metering.documents import Document, get_object, get_objects, get_text

MAX_MESSAGE_LENGTH = 500

_CODES: dict[CallOutcome, set[str]] = {
    "quota": {
        "billing_error",
        "billing_disabled",
        "billing_hard_limit_reached",
        "billing_not_active",
        "credit_balance_exhausted",
        "insufficient_quota",
        "organization_usage_limit_exceeded",
        "quota_exhausted",
        "spend_limit_reached",
        "usage_limit_reached",
        "usage_not_included",
    },
    "overflow": {"context_length_exceeded", "exceed_context_size_error", "request_too_large"},
    "unauthorized": {"api_key_invalid", "authentication_error", "invalid_api_key", "permission_error"},
    "rate-limit": {"rate_limit_error", "rate_limit_exceeded", "slow_down"},
    "outage": {
        "api_error",
        "overloaded_error",
        "policy_capacity_unavailable",
        "server_error",
        "server_is_overloaded",
        "timeout_error",
    },
    "rejected": {"model_not_found"},
}
"""The vendors' error codes, types and reasons, in order of precedence."""

# Anchored, because an error may quote the request, and a quota stops every run of the executor. "You exceeded your
# current quota" is absent: Gemini says that of a limit per minute too.
_QUOTA_MESSAGE = re.compile(
    r"Your credit balance is too low|You have reached your specified [\w ]*usage limits"
    r"|Your [\w ]* has exceeded [\w ]*spend(?:ing)? cap|Your prepayment credits are depleted"
)
_OVERFLOW_MESSAGE = re.compile(
    r"(?:prompt|input) is too long|exceeds? (?:the )?(?:available )?context (?:window|limit|size)"
    r"|maximum (?:context|prompt) length|input token count.{0,40} exceeds|reduce the length of the messages",
    re.IGNORECASE,
)
_ZERO_LIMIT = re.compile(r"\blimit: 0(?![\d.]\d|\d)")
_DAILY_QUOTA_ID = re.compile("PerDay|Daily")
_CREDENTIAL = re.compile(r"\b(?:sk-|AIza|AQ\.|gsk_|xai-)[\w*.-]*[\w*]|(?<=Bearer )\S+|[\w*-]{32,}", re.ASCII)


class ProviderError(Struct, frozen=True, kw_only=True):
    """An error reply, or an error inside a stream, in terms that are the same for every API."""

    status: int | None
    """The HTTP status. An error inside a stream has one only if it states it."""
    codes: tuple[str, ...]
    message: str
    details: list[Document]
    """Google's `google.rpc` details."""


def parse_error(status: int, document: Document | None, text: str) -> ProviderError:
    """Return the error of a reply with the HTTP `status`. `text` is the start of its body, for one that is no JSON."""
    document = document or {}
    error = get_object(document, "error") or document
    details = get_objects(error, "details")
    codes = [get_text(error, "code"), get_text(error, "type"), *(get_text(detail, "reason") for detail in details)]
    stated_status = error.get("code")
    if status < 300 and isinstance(stated_status, int) and 400 <= stated_status < 600:
        status = stated_status
    return ProviderError(
        status=status if status >= 300 else None,
        codes=tuple(code.lower() for code in codes if code and code != "error"),
        message=(get_text(error, "message") or get_text(document, "error") or text)[: 4 * MAX_MESSAGE_LENGTH],
        details=details,
    )


def classify_error(error: ProviderError) -> CallOutcome:
    if error.status == 402 or _QUOTA_MESSAGE.match(error.message) or is_google_quota(error):
        return "quota"
    # OpenAI answers 429 to a request that is larger than the limit per minute, which no retry can fix.
    if error.status == 413 or error.message.startswith("Request too large for"):
        return "overflow"
    if error.status != 429 and _OVERFLOW_MESSAGE.search(error.message):
        return "overflow"
    for outcome, codes in _CODES.items():
        if not codes.isdisjoint(error.codes):
            return outcome
    if error.status is None:
        return "rejected" if error.codes else "outage"
    if error.status == 429:
        return "rate-limit"
    if error.status in (401, 403):
        return "unauthorized"
    return "outage" if error.status >= 500 or error.status == 408 else "rejected"


def is_google_quota(error: ProviderError) -> bool:
    """Return True for a daily limit or a limit of zero. Google reports both like a limit per minute."""
    violations = [violation for detail in error.details for violation in get_objects(detail, "violations")]
    is_daily = any(_DAILY_QUOTA_ID.search(get_text(violation, "quotaId") or "") for violation in violations)
    return error.status == 429 and (is_daily or _ZERO_LIMIT.search(error.message) is not None)


def format_error_summary(error: ProviderError) -> str:
    """Return one printable line for `error`, without anything that looks like a credential."""
    line = "".join(filter(str.isprintable, " ".join(error.message.split())))
    message = _CREDENTIAL.sub("[redacted]", line)[:MAX_MESSAGE_LENGTH]
    prefix = f"HTTP {error.status}" if error.status else "HTTP 200, then an error"
    return f"{prefix}: {message}" if message else prefix


_ERROR_TYPES = {
    400: ("invalid_request_error", "INVALID_ARGUMENT"),
    401: ("authentication_error", "UNAUTHENTICATED"),
    403: ("permission_error", "PERMISSION_DENIED"),
    404: ("not_found_error", "NOT_FOUND"),
    413: ("request_too_large", "INVALID_ARGUMENT"),
    429: ("rate_limit_error", "RESOURCE_EXHAUSTED"),
    500: ("api_error", "UNAVAILABLE"),
}
"""By HTTP status: the error type of Anthropic, which OpenAI's clients accept too, and the status of Google."""
_GEMINI_PATH = re.compile(r"/v1(?:alpha|beta1?)/(?!openai/)|.*/models/[^/]*:")


def encode_error_body(target: str, status: int, message: str) -> bytes:
    """Return a JSON error body whose `message` the SDK that requested `target` shows to its user."""
    default_status = HTTPStatus.BAD_REQUEST if status < 500 else HTTPStatus.INTERNAL_SERVER_ERROR
    error_type, google_status = _ERROR_TYPES.get(status, _ERROR_TYPES[default_status])
    message = message.encode(errors="replace").decode()
    if _GEMINI_PATH.match(target.partition("?")[0]):
        return msgspec.json.encode({"error": {"code": status, "message": message, "status": google_status}})
    error = {"type": error_type, "message": message, "param": None, "code": None}
    return msgspec.json.encode({"type": "error", "error": error})
