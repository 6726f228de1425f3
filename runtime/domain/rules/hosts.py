"""Host patterns, and the classification of IP addresses, for the gateway."""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

type IpAddress = IPv4Address | IPv6Address
AddressClass = Literal["loopback", "link-local", "metadata", "multicast", "routable"]

WEB_PORTS = (80, 443)
_HOST_NAME = re.compile(r"(?=.{1,253}$)(?:[a-z0-9_-]{1,63}\.)*(?!(?:\d+|0x[0-9a-f]*)$)[a-z0-9_-]{1,63}")
"""The last label is not a number: resolvers read `2130706433` and `0x7f.1` as IPv4 addresses."""
_METADATA_SERVICES = frozenset(
    map(
        ip_address, ("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254")
    )
)
"""Cloud providers' instance services outside the link-local ranges."""
_THIS_HOST = ip_network("0.0.0.0/8")
_EMBEDDING_PREFIXES = (ip_network("64:ff9b::/96"), ip_network("::ffff:0:0/96"), ip_network("::/96"))


class HostPattern(NamedTuple):
    """An entry of `allow_hosts`."""

    host: str
    """A normalized name or IP address. `*.example.org` matches the subdomains of `example.org`."""
    port: int | None = None
    """None matches `WEB_PORTS`."""

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"

    def matches(self, host: str, port: int) -> bool:
        is_host = host.endswith(self.host[1:]) if self.host.startswith("*.") else host == self.host
        return is_host and (port in WEB_PORTS if self.port is None else port == self.port)


def normalize_host(host: str) -> str:
    """Return the canonical form of a host name or IP address. Raise `ValueError` if `host` is neither."""
    if (address := parse_ip_address(host)) is not None:
        return str(address)
    with suppress(UnicodeError):
        if _HOST_NAME.fullmatch(name := host.removesuffix(".").encode("idna").decode().lower()):
            return name
    raise ValueError(f"{host!r:.80} is not a host name or an IP address")


def parse_ip_address(host: str) -> IpAddress | None:
    with suppress(ValueError):
        return None if "%" in host else ip_address(host)
    return None


def parse_host_pattern(text: str) -> HostPattern:
    """Parse `HOST`, `HOST:PORT`, `*.DOMAIN`, or a URL without a path. Raise `ValueError` with the cause."""
    text = text.strip()
    if parse_ip_address(text) is not None:
        return HostPattern(normalize_host(text))
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        raise ValueError("its port must be a number from 1 to 65535, and an IPv6 address goes in [brackets]") from None
    if port == 0:
        raise ValueError("its port must be a number from 1 to 65535")
    if parts.path not in ("", "/") or parts.query or parts.fragment or "@" in parts.netloc:
        raise ValueError("it must be a host with an optional port, without a path, an address range or a login")
    if host.startswith("*.") and parse_ip_address(host[2:]) is None:
        return HostPattern(f"*.{normalize_host(host[2:])}", port)
    return HostPattern(normalize_host(host), port)


def is_allowed(host: str, port: int, patterns: Iterable[HostPattern]) -> bool:
    return any(pattern.matches(host, port) for pattern in patterns)


def classify_address(address: IpAddress) -> AddressClass:
    """Return the class of `address`. The gateway connects only to `routable` addresses.

    Private ranges are `routable`, so that private mirrors work.
    """
    if address.is_loopback or address.is_unspecified or address in _THIS_HOST:
        return "loopback"
    if isinstance(address, IPv6Address):
        if any(address in prefix for prefix in _EMBEDDING_PREFIXES):
            return classify_address(IPv4Address(address.packed[-4:]))
        if address.sixtofour:
            return classify_address(address.sixtofour)
    if address.is_link_local:
        return "link-local"
    if address in _METADATA_SERVICES:
        return "metadata"
    return "multicast" if address.is_multicast else "routable"


def classify_host(host: str) -> AddressClass | None:
    """Classify a normalized `host` without resolving it. Return None for a name that needs resolving."""
    if (address := parse_ip_address(host)) is not None:
        return classify_address(address)
    return "loopback" if host == "localhost" or host.endswith(".localhost") else None
