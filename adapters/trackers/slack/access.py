"""What a bot token needs in a channel, and where it may be sent to download a file."""

from collections.abc import Collection
from urllib.parse import urlsplit

from adapters.trackers.slack.payloads import Channel

REINSTALL_ADVICE = "Add that under OAuth & Permissions, and reinstall the app."
OPTIONAL_SCOPES = {"files:read": "agents get no files", "users:read": "agents cannot look up accounts"}
"""The scopes that not every run needs, each with the effect of its absence."""
_DOMAINS = ("slack.com", "slack-gov.com")


def list_missing_scopes(scopes: Collection[str], channel: Channel) -> list[str]:
    """Return the scopes that every run in `channel` needs and that `scopes` lacks."""
    history_scope = "groups:history" if channel.is_private else "channels:history"
    return [scope for scope in (history_scope, "chat:write", "reactions:write") if scope not in scopes]


def describe_channel_problem(channel: Channel) -> str | None:
    """Return why the bot cannot work in `channel`, as the rest of a sentence about it."""
    problems = {
        "is archived. Unarchive it": channel.is_archived,
        "is a channel that the bot has not been invited to. Type /invite and the bot's name there": (
            channel.is_member is False
        ),
        "is read-only for the bot. Add the bot under the channel's posting permissions": channel.is_read_only,
        "lets the bot post only in threads. Add the bot under the channel's posting permissions": (
            channel.is_thread_only
        ),
        "allows no threads. Allow them under the channel's posting permissions": channel.is_non_threadable,
    }
    return next((problem for problem, is_present in problems.items() if is_present), None)


def build_storage_url(endpoint: str) -> str:
    """Return the directory of uploaded files. With an `endpoint` that is not Slack's, it is on that host."""
    url = urlsplit(endpoint.strip())
    domain = next((domain for domain in _DOMAINS if f".{url.hostname}".endswith(f".{domain}")), None)
    return f"https://files.{domain}/files-pri" if domain else f"{url.scheme}://{url.netloc}/files-pri"
