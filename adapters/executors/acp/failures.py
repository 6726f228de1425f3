"""Translates an agent's error responses: by their data, else by their code, else by their wording."""

import re
from contextlib import suppress
from datetime import datetime

import msgspec
from acp import RequestError

from runtime.api import AgentError, AgentRateLimited, ProviderOutage, QuotaExceeded, SessionOverflow

AUTHENTICATION_REQUIRED = -32000
MAX_DETAIL_LENGTH = 20_000
"""More than the run keeps, so that the run masks a secret before it cuts the text."""

type ErrorClass = type[AgentError]

_BY_KIND: dict[str, ErrorClass] = {
    # `data.errorKind` of claude-agent-acp
    "billing_error": QuotaExceeded,
    "account_on_hold": QuotaExceeded,
    "rate_limit": AgentRateLimited,
    "overloaded": ProviderOutage,
    "server_error": ProviderOutage,
    "max_output_tokens": SessionOverflow,
    # `data.codexErrorInfo` of codex-acp
    "rateLimitExceeded": AgentRateLimited,
    "serverOverloaded": ProviderOutage,
    "internalServerError": ProviderOutage,
    "flexUnavailable": ProviderOutage,
    "contextWindowExceeded": SessionOverflow,
}
_BY_CODE: dict[int, ErrorClass] = {
    -32003: QuotaExceeded,
    -32004: ProviderOutage,
    # Gemini CLI uses the HTTP status as the code. It also uses 500 for its own exceptions, so that needs the wording.
    402: QuotaExceeded,
    429: AgentRateLimited,
    **dict.fromkeys((502, 503, 504, 529), ProviderOutage),
}
_STATUS = r"\b(?:status|error|http|code)\W{0,4}"
_MESSAGE_PATTERNS: dict[ErrorClass, str] = {
    SessionOverflow: r"(?:prompt|input) is too long|context.length.exceeded|maximum context length"
    r"|exceeds? the context (?:window|limit)|input token count.{0,40}exceeds",
    QuotaExceeded: rf"usage.?limit|insufficient.(?:quota|credits|balance)|credit balance is too low|{_STATUS}402\b",
    AgentRateLimited: rf"rate.?limit|too many requests|resource.exhausted|{_STATUS}429\b",
    ProviderOutage: r"overloaded|service unavailable|bad gateway|gateway time.?out|internal server error"
    rf"|internal error encountered|fetch failed|API Error: Connection error|{_STATUS}5(?:0[0234]|29)\b",
}
_SUMMARIES: dict[ErrorClass, str] = {
    SessionOverflow: "The agent's session exceeds its model's context window",
    QuotaExceeded: "The quota of the agent's model is spent",
    AgentRateLimited: "The agent's model is rate limited",
    ProviderOutage: "The agent's model is unavailable",
}


def translate_error(method: str, error: RequestError, last_message: str = "") -> AgentError:
    """Return the error for the response `error` to `method`. `last_message` is the agent's last text in that turn."""
    detail = _describe_error(error, last_message)[:MAX_DETAIL_LENGTH]
    error_class = _find_error_class(error, detail)
    if error_class is None and error.code == AUTHENTICATION_REQUIRED and "auth" in detail.lower():
        return AgentError(f"The agent is not logged in; name its key in `env` or its login in `login_files`: {detail}")
    if error_class is None:
        return AgentError(f"The agent failed at {method}: {detail}")
    message = f"{_SUMMARIES[error_class]}: {detail}"
    if issubclass(error_class, AgentRateLimited):
        return error_class(message, _parse_reset_time(error.data))
    return error_class(message)


def _describe_error(error: RequestError, last_message: str) -> str:
    match error.data:
        case {"message": "Codex turn failed."} if last_message:  # codex-acp sends the reason as a message
            return last_message
        case str(data):
            return f"{error} {data}".strip()
    return f"{error} {msgspec.json.encode(error.data).decode()}" if error.data else str(error)


def _find_error_class(error: RequestError, detail: str) -> ErrorClass | None:
    if _BY_CODE.get(error.code) is QuotaExceeded:  # its `errorKind` is only `rate_limit`
        return QuotaExceeded
    status = error.code
    match error.data:
        case {"errorKind": str(kind)} | {"codexErrorInfo": str(kind)} if kind in _BY_KIND:
            return _BY_KIND[kind]
        case {"codexErrorInfo": dict(info)}:  # a failed connection, as `{kind: {"httpStatusCode": status}}`
            match list(info.values()):
                case [{"httpStatusCode": int(code)}] if code < 500:
                    status = code
                case _:
                    return ProviderOutage
    matches = (
        error_class for error_class, pattern in _MESSAGE_PATTERNS.items() if re.search(pattern, detail, re.IGNORECASE)
    )
    return _BY_CODE.get(status) or next(matches, None)


def _parse_reset_time(data: object) -> float | None:
    """Return `data.resetsAt`, an ISO 8601 time with an offset, as a Unix time."""
    if isinstance(data, dict) and isinstance(text := data.get("resetsAt"), str):
        with suppress(ValueError):
            reset_time = datetime.fromisoformat(text)
            return reset_time.timestamp() if reset_time.tzinfo else None
    return None
