"""Derives the gateway's routes from an executor's environment, and the environment that its processes get instead."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from urllib.parse import urlsplit

from runtime.execution.gateway.base_urls import (
    CODEX_CONFIG,
    OPENCODE_CONFIG,
    BaseUrlSetting,
    ClientConfiguration,
    SettingPath,
    list_base_url_settings,
)
from runtime.execution.gateway.logins import list_login_variables
from runtime.execution.gateway.vendors import VENDORS

PLACEHOLDER_KEY = "boardmate-stand-in"
"""What a process gets in place of a key. It is not a secret: the gateway identifies a run by its URL."""
_MIN_SEARCHED_LENGTH = 12
"""A shorter key, such as "ollama", is replaced only where it is configured: elsewhere it is probably other text."""
_PROVIDERS_BY_HOST = {urlsplit(vendor.base_url).hostname: vendor.provider for vendor in VENDORS}
"""The host sets the prices, whichever variable points at it."""


@dataclass(frozen=True)
class Route:
    """The gateway forwards `{gateway_url}/{name}{path}` to `{base_url}{path}`."""

    name: str
    provider: str
    """A provider id of genai-prices, or the name of a custom provider."""
    base_url: str
    credentials: Mapping[str, str] = field(repr=False)
    """Header values by lower-case name. They replace the agent's own credential headers, unless there are none."""


def find_routes(environment: Mapping[str, str]) -> tuple[Route, ...]:
    """Return a route for other model key and base URL in `environment`. Raise `SettingsError` for an unusable one."""
    routes = _assign_routes(list_base_url_settings(ClientConfiguration(environment)))
    return tuple({route.name: route for route in routes}.values())


def redirect_environment(environment: Mapping[str, str], gateway_url: str | None) -> dict[str, str]:
    """Return `environment` with a placeholder for other routed key, and its base URLs pointing at `gateway_url`.

    If `gateway_url` is None, return it without any model credential, logins and cloud credentials included.
    """
    configuration = ClientConfiguration(environment)
    settings = list_base_url_settings(configuration)
    credentials = [credential for setting in settings for credential in setting.credentials]
    key_variables = [name for vendor in VENDORS for name in vendor.key_variables]
    if gateway_url is None:
        key_variables += list_login_variables(environment)
    secrets: dict[SettingPath, str] = {
        (name,): secret for name in key_variables if (secret := environment.get(name, "").strip())
    }
    secrets |= {path: credential.secret for credential in credentials for path in credential.sources}
    updates = {path: _replace_secret(configuration, path, secret) for path, secret in secrets.items()}
    if gateway_url is not None:
        for setting, route in zip(settings, _assign_routes(settings), strict=True):
            updates[setting.path] = f"{gateway_url}/{route.name}{setting.version_path}"

    redirected = _apply_updates(configuration, updates)
    searched = {secret for secret in secrets.values() if len(secret) >= _MIN_SEARCHED_LENGTH}
    for secret in sorted(searched | {json.dumps(secret)[1:-1] for secret in searched}, key=len, reverse=True):
        redirected = {name: value.replace(secret, PLACEHOLDER_KEY) for name, value in redirected.items()}
    if gateway_url is None:
        return {name: value for name, value in redirected.items() if value.strip() != PLACEHOLDER_KEY}
    return redirected


def _assign_routes(settings: Iterable[BaseUrlSetting]) -> list[Route]:
    """Return the route of other setting. Endpoints with the same base URL and credentials share one."""
    routes: list[Route] = []
    for setting in settings:
        assert setting.base_url is not None
        headers = {other.header: other.scheme + other.secret for other in setting.credentials}
        route = next(
            (other for other in routes if (other.base_url, other.credentials) == (setting.base_url, headers)), None
        )
        if route is None:
            provider = _PROVIDERS_BY_HOST.get(urlsplit(setting.base_url).hostname, setting.provider)
            stem = re.sub(r"[^a-z0-9]+", "-", provider.lower()).strip("-") or "custom"
            names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
            name = next(name for name in names if all(name != other.name for other in routes))
            route = Route(name, provider, setting.base_url, headers)
        routes.append(route)
    return routes


def _replace_secret(configuration: ClientConfiguration, path: SettingPath, secret: str) -> str:
    """Return the value at `path` with the placeholder for `secret`, or only the placeholder if `secret` spans more."""
    value: str = configuration.get_table(path[:-1]).get(path[-1], "")
    return value.replace(secret, PLACEHOLDER_KEY) if secret in value else PLACEHOLDER_KEY


def _apply_updates(configuration: ClientConfiguration, updates: Mapping[SettingPath, str]) -> dict[str, str]:
    environment = dict(configuration.environment)
    for path, value in updates.items():
        table = configuration.values
        for key in path[:-1]:
            table = table.setdefault(key, {})
        table[path[-1]] = value
    for name, *_ in updates:
        value = configuration.values[name]
        environment[name] = json.dumps(value) if name in (CODEX_CONFIG, OPENCODE_CONFIG) else value
    return environment
