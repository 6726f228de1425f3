"""Decides which destinations a sandboxed process may reach. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime.domain.ports.gateway import Phase
from runtime.domain.rules.hosts import AddressClass, HostPattern, IpAddress, classify_address, classify_host, is_allowed
from runtime.execution.gateway.errors import HostRefused

MIN_FORWARDED_PORT = 1024
"""A sandbox has no capability to listen on a lower port."""
UNLISTED_REMEDY = "If the work needs it, call the tool request_host. The operator can add it to allow_hosts."
_NO_REMEDY = "request_host cannot allow it."
_LOOPBACK_REMEDY = f'{_NO_REMEDY} The operator can add "127.0.0.1:PORT" to allow_hosts; then use that address.'


class Endpoint(NamedTuple):
    host: str
    """Normalized."""
    port: int

    def __str__(self) -> str:
        return str(HostPattern(self.host, self.port))


@dataclass(frozen=True, kw_only=True)
class HostPolicy:
    phase: Phase
    allowed: Sequence[HostPattern]
    model_hosts: Sequence[HostPattern]
    """Reached only through the metered routes."""
    forwards: Mapping[Endpoint, Endpoint]
    """For each loopback address in the sandbox, the one on the fleet's host that it leads to."""

    def find_forward(self, endpoint: Endpoint) -> Endpoint | None:
        return self.forwards.get(get_bind_address(endpoint)) if classify_host(endpoint.host) == "loopback" else None

    def needs_approval(self, endpoint: Endpoint) -> bool:
        """Return True if `endpoint` is allowed only with a person's approval. Raise `HostRefused` if it never is."""
        if self.phase == "agent" and is_allowed(*endpoint, self.model_hosts):
            remedy = f"Use the base URL in the environment; {_NO_REMEDY}"
            raise HostRefused(str(endpoint), "the model's provider is reached only through the gateway", remedy)
        if (address_class := classify_host(endpoint.host)) not in (None, "routable"):
            raise _build_address_refusal(endpoint, "is", address_class)
        return self.phase == "agent" and not is_allowed(*endpoint, self.allowed)


def select_routable(endpoint: Endpoint, addresses: Sequence[IpAddress]) -> list[IpAddress]:
    """Return the resolved `addresses` that may be dialled, IPv4 first. Raise `HostRefused` if there are none."""
    if routable := [address for address in addresses if classify_address(address) == "routable"]:
        return sorted(dict.fromkeys(routable), key=lambda address: address.version)
    raise _build_address_refusal(endpoint, "resolves to", classify_address(addresses[0]))


def _build_address_refusal(endpoint: Endpoint, relation: str, address_class: AddressClass) -> HostRefused:
    remedy = _LOOPBACK_REMEDY if address_class == "loopback" else _NO_REMEDY
    return HostRefused(str(endpoint), f"it {relation} a {address_class} address", remedy)


def get_bind_address(endpoint: Endpoint) -> Endpoint:
    """Return the address that represents the loopback `endpoint` inside the sandbox."""
    is_literal = endpoint.host == "::1" or (endpoint.host.startswith("127.") and not endpoint.host[-1].isalpha())
    return endpoint if is_literal else Endpoint("127.0.0.1", endpoint.port)


def list_forwards(patterns: Iterable[HostPattern], model_hosts: Iterable[HostPattern]) -> dict[Endpoint, Endpoint]:
    """Return `HostPolicy.forwards` for the loopback entries among `patterns`, except the ports of `model_hosts`."""
    model_ports = {port for host, port in model_hosts if classify_host(host) == "loopback"}
    targets = [
        Endpoint(host, port)
        for host, port in patterns
        if port and port >= MIN_FORWARDED_PORT and port not in model_ports and classify_host(host) == "loopback"
    ]
    return {get_bind_address(target): target for target in targets}
