"""Proxy variables: the operator's, which the gateway obeys, and those that point a process at the gateway."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_network

from runtime.domain.rules.hosts import classify_host, parse_ip_address
from runtime.execution.gateway.policy import Endpoint

_PROXY_NAMES = ("http_proxy", "https_proxy", "all_proxy")
_LOOPBACK = "localhost,127.0.0.1,::1,0.0.0.0,127.0.0.0/8"
"""Few clients understand the range, so 127.0.0.1 is also listed by itself."""


def find_proxy(variables: Mapping[str, str], scheme: str, endpoint: Endpoint) -> str | None:
    """Return the URL of the operator's proxy for `endpoint`, or None for a direct connection."""
    url = _get_variable(variables, f"{scheme}_proxy") or _get_variable(variables, "all_proxy")
    entries = (_get_variable(variables, "no_proxy") or "").lower().replace(",", " ").split()
    is_exempt = any(_matches_no_proxy(entry, endpoint) for entry in entries)
    if not url or is_exempt or classify_host(endpoint.host) == "loopback":
        return None
    return url if "://" in url else f"http://{url}"


def _get_variable(variables: Mapping[str, str], name: str) -> str | None:
    return variables.get(name) or variables.get(name.upper())


def _matches_no_proxy(entry: str, endpoint: Endpoint) -> bool:
    """Return True if the NO_PROXY `entry`, which is a domain, a network or `*`, includes `endpoint`."""
    if (address := parse_ip_address(endpoint.host)) is not None:
        with suppress(ValueError):
            return address in ip_network(entry, strict=False)
    suffix = f".{entry.lstrip('*.')}"
    return entry == "*" or f".{endpoint.host}".endswith(suffix) or f".{endpoint}".endswith(suffix)


def set_proxy_variables(variables: Mapping[str, str], gateway: Endpoint) -> dict[str, str]:
    """Return `variables` with `gateway` as the proxy for everything but the sandbox's own loopback."""
    url = f"http://{gateway}"
    proxies = dict.fromkeys(_PROXY_NAMES, url) | {"no_proxy": _LOOPBACK}
    java_options = [
        f"-D{scheme}.proxyHost={gateway.host} -D{scheme}.proxyPort={gateway.port}" for scheme in ("http", "https")
    ]
    return {
        **variables,
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        # These programs do not read the usual variables by default.
        "NODE_USE_ENV_PROXY": "1",
        "YARN_HTTP_PROXY": url,
        "YARN_HTTPS_PROXY": url,
        "JAVA_TOOL_OPTIONS": " ".join([variables.get("JAVA_TOOL_OPTIONS", ""), *java_options]).strip(),
    }


def bypass_proxy(variables: Mapping[str, str], host: str) -> dict[str, str]:
    """Return `variables` with `host` exempt from the operator's proxy, if there is one."""
    exceptions = _get_variable(variables, "no_proxy")
    if exceptions == "*" or not any(_get_variable(variables, name) for name in _PROXY_NAMES):
        return dict(variables)
    return {**variables, **dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exceptions},{host}" if exceptions else host)}
