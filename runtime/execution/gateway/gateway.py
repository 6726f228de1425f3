"""One executor's gateway. It attaches to each process: its environment, its listening sockets, and their server."""

import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from pathlib import Path

import anyio
import anyio.to_thread
lazy import httpx

from runtime.domain.errors import SettingsError
from runtime.domain.model.settings import ExecutorSettings, McpServerSettings
from runtime.domain.ports.gateway import NetworkAccess
from runtime.domain.rules.hosts import WEB_PORTS, HostPattern, parse_host_pattern
from runtime.execution.gateway import proxies
from runtime.execution.gateway.logins import list_login_hosts
from runtime.execution.gateway.policy import Endpoint, HostPolicy, list_forwards
from runtime.execution.gateway.providers import find_routes, redirect_environment
from runtime.execution.gateway.sockets import ConnectionHandler, accept_connections
from runtime.execution.process.environment import PROXY_VARIABLES
from runtime.kernel.tasks import open_background_tasks
from runtime.settings.references import MIN_SECRET_LENGTH
from runtime.tls import CERTIFICATE_VARIABLES
lazy from runtime.execution.gateway.dialer import Dialer
lazy from runtime.execution.gateway.mcp_proxy import McpProxy, open_mcp_proxy
lazy from runtime.execution.gateway.metering import load_prices
lazy from runtime.execution.gateway.model_calls import ModelCallForwarder
lazy from runtime.execution.gateway.provider_call import get_endpoint
lazy from runtime.execution.gateway.server import GatewayServer

_BRIDGE_COMMAND = (os.path.realpath(sys.executable), "-I", "-S", str(Path(__file__).with_name("bridge.py")))
_FIRST_PORT = 61080
"""Inside the sandbox. It is above Linux's range of ephemeral ports."""


@dataclass(frozen=True)
class Attachment:
    """How to start a process so that it reaches the gateway."""

    variables: Mapping[str, str]
    command_prefix: Sequence[str] = ()
    """To run inside the sandbox, in front of the program."""
    inherited_fds: Sequence[int] = ()


class Gateway:
    def __init__(self, settings: ExecutorSettings, environment: Mapping[str, str]) -> None:
        """`environment` is what the executor's processes would get without a gateway, model keys included."""
        self._settings, self._environment = settings, environment
        self._routes = find_routes(environment)
        login_hosts = list_login_hosts(environment, (*settings.home_files, *settings.login_files))
        self._allowed = [parse_host_pattern(entry) for entry in settings.allow_hosts]
        self._login_hosts = [parse_host_pattern(entry) for entry in login_hosts]
        endpoints = [get_endpoint(httpx.URL(route.base_url)) for route in self._routes]
        self._model_hosts = [
            HostPattern(host, port)
            for host, route_port in endpoints
            if not any(pattern.matches(host, route_port) for pattern in self._login_hosts)
            for port in (WEB_PORTS if route_port in WEB_PORTS else (route_port,))
        ]
        # The process itself does not get a proxy address that holds a password.
        proxy_overrides = {name.lower(): url for name, url in settings.set_env.items() if name.endswith("_PROXY")}
        self._dialer_variables = {**os.environ, **environment, **proxy_overrides}
        self._is_loaded = False

    @cached_property
    def _dialer(self) -> Dialer:
        return Dialer(self._dialer_variables)

    async def preload(self) -> None:
        """Load the prices and certificates, which would block the event loop during the first call."""
        if self._routes and not self._is_loaded:
            await anyio.to_thread.run_sync(load_prices)
            await anyio.to_thread.run_sync(lambda: self._dialer.tls_context)
            self._is_loaded = True

    @asynccontextmanager
    async def attach(self, access: NetworkAccess | None, variables: Mapping[str, str]) -> AsyncIterator[Attachment]:
        """Serve one process, whose environment would be `variables`, until the block ends."""
        if access is None or access.phase == "setup":
            variables = redirect_environment(variables, None)
        elif access.mcp_address:
            variables = proxies.bypass_proxy(variables, _get_listen_host(access))
        if access and self._settings.is_network_restricted:
            attach = self._attach_namespace
        elif access and access.phase == "agent" and self._routes:
            attach = self._attach_host
        else:
            yield Attachment(variables)
            return
        await self.preload()
        async with attach(access, variables) as attachment:
            yield attachment

    def open_mcp_proxy(
        self, access: NetworkAccess, servers: Sequence[McpServerSettings]
    ) -> AbstractAsyncContextManager[McpProxy]:
        """Serve the HTTP `servers`. A sandbox reaches them once `NetworkAccess.mcp_address` has their address."""
        return open_mcp_proxy(servers, _get_listen_host(access), self._dialer)

    def check_mcp_credentials(self, server: McpServerSettings) -> None:
        """Raise `SettingsError` if an agent could read an HTTP `server`'s credential, or a model key."""
        key, executor = f"mcp_servers.{server.name}", f"executors.{self._settings.name}"
        if server.url:  # a model key may serve for both, since the agent gets a placeholder for it
            for name, value in redirect_environment(self._environment, "http://gateway.invalid").items():
                if _contains_secret(value, server.secrets):
                    raise SettingsError(
                        f"{executor} would hand agents the credential of {key} in the variable {name}; "
                        "remove it from `env` or `set_env`, as the gateway adds the credential"
                    )
        else:
            model_keys = [value.rpartition(" ")[2] for route in self._routes for value in route.credentials.values()]
            if any(_contains_secret(value, model_keys) for value in (*server.command, *server.env.values())):
                raise SettingsError(
                    f"{key} would let agents read the model key of {executor}; give the server a key of its own"
                )

    def list_network_variables(self, access: NetworkAccess) -> dict[str, str]:
        """Return the proxy and certificate variables of a process with `access`. Few agents pass them to children."""
        variables = {
            name: value
            for name, value in self._environment.items()
            if name in CERTIFICATE_VARIABLES or name.lower() in PROXY_VARIABLES
        }
        if self._settings.is_network_restricted:
            return proxies.set_proxy_variables(variables, _select_address(self._build_policy(access)))
        return variables

    @asynccontextmanager
    async def _attach_host(self, access: NetworkAccess, variables: Mapping[str, str]) -> AsyncIterator[Attachment]:
        """With an open network, the model routes listen beside the tools, where even a wrapper reaches them."""
        host = _get_listen_host(access)
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
            server = self._create_server(access, Endpoint(host, listener.getsockname()[1]), None)
            async with open_background_tasks() as tasks:
                tasks.start_soon(accept_connections, listener, server.serve_http)
                yield Attachment(proxies.bypass_proxy(redirect_environment(variables, server.url), host))

    @asynccontextmanager
    async def _attach_namespace(self, access: NetworkAccess, variables: Mapping[str, str]) -> AsyncIterator[Attachment]:
        policy = self._build_policy(access)
        address = _select_address(policy)
        server = self._create_server(access, address, policy)
        handlers: list[ConnectionHandler] = [server.serve_http]
        handlers += [partial(server.serve_forward, target) for target in policy.forwards.values()]
        addresses = ",".join(f"{host}:{port}" for host, port in (address, *policy.forwards))
        if access.phase == "agent":
            variables = redirect_environment(variables, server.url)

        async def serve_listeners() -> None:
            for handle in handlers:
                await anyio.wait_readable(channel)
                for descriptor in socket.recv_fds(channel, 1, 1)[1]:
                    listener = sockets.enter_context(socket.socket(fileno=descriptor))
                    listener.set_inheritable(False)
                    tasks.start_soon(accept_connections, listener, handle)

        channel, bridge_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with channel, bridge_channel, ExitStack() as sockets:
            async with open_background_tasks() as tasks:
                tasks.start_soon(serve_listeners)
                prefix = (*_BRIDGE_COMMAND, str(bridge_channel.fileno()), addresses)
                yield Attachment(proxies.set_proxy_variables(variables, address), prefix, (bridge_channel.fileno(),))

    def _build_policy(self, access: NetworkAccess) -> HostPolicy:
        is_agent = access.phase == "agent"
        tools = [HostPattern(*get_endpoint(httpx.URL(access.tools_url)))] if access.tools_url and is_agent else []
        tools += [parse_host_pattern(access.mcp_address)] if access.mcp_address and is_agent else []
        return HostPolicy(
            phase=access.phase,
            allowed=[*self._allowed, *self._login_hosts, *map(parse_host_pattern, access.setup_hosts)],
            model_hosts=self._model_hosts,
            forwards=list_forwards([*self._allowed, *self._login_hosts, *tools], self._model_hosts if is_agent else ()),
        )

    def _create_server(self, access: NetworkAccess, address: Endpoint, policy: HostPolicy | None) -> GatewayServer:
        listener, prices, has_login = access.listener, self._settings.prices, bool(self._login_hosts)
        return GatewayServer(
            address=address,
            token=secrets.token_hex(16),
            routes=self._routes if access.phase == "agent" else (),
            model_calls=ModelCallForwarder(prices, listener, has_login=has_login) if listener else None,
            policy=policy,
            access=access,
            dialer=self._dialer,
        )


def _get_listen_host(access: NetworkAccess) -> str:
    return httpx.URL(access.tools_url).host if access.tools_url else "127.0.0.1"


def _select_address(policy: HostPolicy) -> Endpoint:
    """Return the gateway's address inside the sandbox."""
    used_ports = {address.port for address in policy.forwards}
    return Endpoint("127.0.0.1", next(port for port in count(_FIRST_PORT) if port not in used_ports))


def _contains_secret(text: str, candidates: Sequence[str]) -> bool:
    return any(len(secret) >= MIN_SECRET_LENGTH and secret in text for secret in candidates)
