"""Discord's rate limits: one per bucket and major parameter (a channel or server), and a global one."""

import re

from adapters.trackers.discord.payloads import ErrorBody
from runtime.api import RateLimited, Reply

DEFAULT_GLOBAL_DELAY = 60.0
_MAJOR_PARAMETER = re.compile(r"(?:(?<=/channels/)|(?<=/guilds/))[0-9]+")
_MINOR_PARAMETER = re.compile(r"(?:(?<=/messages/)|(?<=/reactions/)|(?<=/members/)|(?<=/users/))(?!@me)[^/]+")
_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")


def build_route(method: str, path: str) -> str:
    """Return the name of the request's limit, such as `PATCH /channels/123/messages/*`."""
    return f"{method} {_MINOR_PARAMETER.sub('*', f'/{path}')}"


def build_limit_error(reply: Reply, body: ErrorBody) -> RateLimited:
    """Return the error for HTTP 429. Without `retry_after` it is a ban of the IP address, on every route."""
    message = str(reply.error())
    if body.retry_after is None:
        return RateLimited(message, reply.retry_after or DEFAULT_GLOBAL_DELAY)
    is_global = body.is_global or reply.headers.get("x-ratelimit-scope") == "global"
    return RateLimited(message, body.retry_after, "" if is_global else reply.route)


class Buckets:
    """Learns from the replies' headers which routes share a limit."""

    def __init__(self) -> None:
        self._by_template: dict[str, str] = {}

    def record_reply(self, reply: Reply) -> dict[str, float]:
        """Return the routes whose limit `reply` shows to be exhausted, each with the seconds until it resets."""
        major = match[0] if (match := _MAJOR_PARAMETER.search(reply.route)) else ""
        template = _MAJOR_PARAMETER.sub("{}", reply.route)
        bucket = self._by_template[template] = reply.headers.get("x-ratelimit-bucket", template)
        delay = reply.headers.get("x-ratelimit-reset-after", "")
        if reply.headers.get("x-ratelimit-remaining") != "0" or not _SECONDS.fullmatch(delay):
            return {}
        return {each.format(major): float(delay) for each, name in self._by_template.items() if name == bucket}
