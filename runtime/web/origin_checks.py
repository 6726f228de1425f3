"""Rejects requests from other sites, even from a page that has obtained the token."""

from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

from runtime.domain.model.settings import ServerSettings


def get_host_error(headers: Mapping[str, str], server: ServerSettings) -> str | None:
    """Return an error if the `Host` header is neither an IP address nor a known name. This stops DNS rebinding."""
    try:
        name = (urlsplit("//" + headers.get("host", "")).hostname or "").rstrip(".")
    except ValueError:
        name = ""
    if name in {known.lower().rstrip(".") for known in ("localhost", server.host, *server.names) if known}:
        return None
    try:
        ip_address(name)
    except ValueError:
        return f'The fleet does not answer to the name "{name:.100}"; add it to server.names in the fleet file.'
    return None


def get_origin_error(headers: Mapping[str, str]) -> str | None:
    """Return an error if the request is cross-origin, which includes another port of this machine.

    A browser sends `Sec-Fetch-Site` only to secure origins.
    """
    if site := headers.get("sec-fetch-site"):
        is_same_origin = site in ("same-origin", "none")
    else:
        is_same_origin = "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")
    return None if is_same_origin else "Only the dashboard's own pages may call this from a browser."
