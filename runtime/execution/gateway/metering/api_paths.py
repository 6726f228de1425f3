"""Which requests may be sent with the operator's key.

A path must match a pattern as a whole, before any decoding, so a dot segment or an escape matches nothing.
"""

import re
from typing import Literal

from runtime.execution.gateway.errors import GatewayError

ApiShape = Literal["messages", "chat", "responses", "gemini", "search"]
"""`search` is the endpoint behind the web search tool of Codex."""


_VERSION = r"(?:/v1(?:alpha|beta1?)?|/openai/v1)?"
_MODEL = r"[A-Za-z0-9][A-Za-z0-9._@-]{0,199}"
_GEMINI_MODEL = rf"(?:/publishers/google)?/(?:models|tunedModels)/(?P<model>{_MODEL})"

_METERED_PATHS: dict[ApiShape, re.Pattern[str]] = {
    "messages": re.compile(rf"{_VERSION}/messages"),
    "chat": re.compile(rf"{_VERSION}(?:/openai)?/chat/completions"),
    "responses": re.compile(rf"{_VERSION}/responses(?:/compact)?"),
    "gemini": re.compile(rf"{_VERSION}{_GEMINI_MODEL}:(?:generateContent|streamGenerateContent)"),
    "search": re.compile(rf"{_VERSION}/alpha/search"),
}
_FREE_PATHS = {
    "POST": re.compile(rf"{_VERSION}(?:/messages/count_tokens|/responses/input_tokens|{_GEMINI_MODEL}:countTokens)"),
    "GET": re.compile(rf"{_VERSION}(?:/openai)?/models(?:/{_MODEL})?"),
}
# Other parameters can change the reply: Google's `fields` and `alt=proto` would hide its usage.
_METERED_PARAMETER = re.compile(r"alt=(?:sse|json)|(?:beta|api-version|key)=[\w.-]*", re.ASCII)
_FREE_PARAMETER = re.compile(r"[A-Za-z][\w-]*=[\w.%=+-]*", re.ASCII)


def classify_request(method: str, target: str) -> tuple[ApiShape, str | None] | None:
    """Return the API of `target` and the model that its path names, or None if the request is free.

    Raise `GatewayError` if the request must not be forwarded.
    """
    path, _, query = target.partition("?")
    if method in _FREE_PATHS and _FREE_PATHS[method].fullmatch(path):
        _check_query(query, _FREE_PARAMETER)
        return None
    for shape, pattern in _METERED_PATHS.items():
        if method == "POST" and (match := pattern.fullmatch(path)):
            _check_query(query, _METERED_PARAMETER)
            return shape, match.groupdict().get("model")
    raise GatewayError(
        403,
        f"The gateway does not forward {method[:20]} {path[:200]!r}, because it cannot meter it. Use the Messages, "
        "Chat Completions, Responses or generateContent API.",
    )


def _check_query(query: str, allowed: re.Pattern[str]) -> None:
    for parameter in query.split("&"):
        if parameter and not allowed.fullmatch(parameter):
            name = parameter.partition("=")[0]
            raise GatewayError(403, f"The gateway does not forward the query parameter {name[:50]!r}. Remove it.")
