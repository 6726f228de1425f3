"""Reads from an environment which base URLs its programs would call for models, and with which credentials.

Three kinds of client have their own settings: SDKs (and so Claude Code and Gemini CLI) read variables, Codex reads
`CODEX_CONFIG`, and opencode reads `OPENCODE_CONFIG_CONTENT`.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from runtime.domain.errors import SettingsError
from runtime.domain.rules.hosts import normalize_host
from runtime.execution.gateway.logins import is_enabled
from runtime.execution.gateway.vendors import ANTHROPIC, GEMINI, OPENAI, VENDORS, VERTEX_EXPRESS, Vendor

CODEX_CONFIG, OPENCODE_CONFIG = "CODEX_CONFIG", "OPENCODE_CONFIG_CONTENT"
CREDENTIAL_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")

type SettingPath = tuple[str, ...]
"""A variable's name, followed by the keys that lead to a value inside its JSON."""

_KEY_HEADER_BY_PACKAGE = {
    "@ai-sdk/anthropic": "x-api-key",
    "@ai-sdk/google": "x-goog-api-key",
    "@ai-sdk/azure": "api-key",
}
_SIGNING_OPENCODE_PROVIDERS = ("amazon-bedrock", "google-vertex", "google-vertex-anthropic", "github-copilot")
_JSON_STRING = r'("(?:[^"\\]|\\.)*")'
_ENV_REFERENCE = re.compile(r"\{env:([^}]+)\}")


@dataclass(frozen=True)
class Credential:
    header: str
    secret: str = field(repr=False)
    scheme: str
    """What precedes `secret` in the header."""
    sources: tuple[SettingPath, ...]


@dataclass(frozen=True)
class BaseUrlSetting:
    """One client's setting for a base URL."""

    provider: str
    path: SettingPath
    base_url: str | None
    """None if `path` is not configured."""
    credentials: tuple[Credential, ...]
    version_path: str = ""
    """What this client needs appended to `base_url`."""
    vendor: Vendor | None = None


def parse_jsonc(text: str) -> Any:
    """Parse JSON that may have comments and trailing commas, as opencode allows."""
    for pattern in (r"//[^\n]*|/\*.*?\*/", r",(?=\s*[}\]])"):
        text = re.sub(f"{_JSON_STRING}|{pattern}", lambda match: match[1] or "", text, flags=re.DOTALL)
    return json.loads(text)


class ClientConfiguration:
    """An environment, with the JSON in `CODEX_CONFIG` and `OPENCODE_CONFIG_CONTENT` parsed."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.values: dict[str, Any] = dict(environment)
        for name in (CODEX_CONFIG, OPENCODE_CONFIG):
            self.values[name] = self._parse_json(name)

    def _parse_json(self, name: str) -> object:
        text = self.environment.get(name, "").strip() or "{}"
        try:
            return parse_jsonc(text)
        except (ValueError, RecursionError) as error:
            raise SettingsError(f"{name} is not valid JSON ({error}); correct it") from None

    def get_table(self, path: SettingPath) -> dict[str, Any]:
        table = self.values
        for index, key in enumerate(path):
            table = table.get(key, {})
            if not isinstance(table, dict):
                raise SettingsError(f"{'.'.join(path[: index + 1])} must be a JSON object; correct it")
        return table

    def get_text(self, path: SettingPath) -> str | None:
        """Return the string at `path`, with opencode's `{env:NAME}` expanded, or None if it is empty."""
        value = self.get_table(path[:-1]).get(path[-1])
        if value is None:
            return None
        if not isinstance(value, str):
            raise SettingsError(f"{'.'.join(path)} must be a string; correct it")
        if path[0] == OPENCODE_CONFIG:
            value = _ENV_REFERENCE.sub(lambda match: self.environment.get(match[1], ""), value)
        return value.strip() or None

    def get_base_url(self, path: SettingPath) -> str | None:
        if (url := self.get_text(path)) is None:
            return None
        try:
            parts = urlsplit(url)
            normalize_host(parts.hostname or "")
            is_valid = parts.scheme in ("http", "https") and parts.port != 0 and "@" not in parts.netloc
        except ValueError:
            is_valid = False
        if not is_valid or re.search(r"[?#\s]", url) or not url.isprintable():
            # The value is not quoted: it may hold a password.
            raise SettingsError(
                f"{'.'.join(path)} must be an http or https URL without a login, query or fragment, "
                'such as "https://llm.example.org/v1"'
            )
        return url.rstrip("/")

    def find_credential(self, header: str, *paths: SettingPath) -> tuple[Credential, ...]:
        """Return the API key at the first of `paths` that has one, for `header`."""
        for path in paths:
            if (secret := self.get_text(path)) is not None:
                return (self._create_credential(header, secret, "Bearer " if header == "authorization" else "", path),)
        return ()

    def find_header_credentials(self, path: SettingPath) -> Iterator[Credential]:
        """Yield the credentials in the table of HTTP headers at `path`."""
        for name in self.get_table(path):
            if name.lower() in CREDENTIAL_HEADERS and (value := self.get_text((*path, name))):
                yield self.parse_header(name, value, (*path, name))

    def parse_header(self, name: str, value: str, path: SettingPath) -> Credential:
        scheme, separator, secret = value.rpartition(" ")
        return self._create_credential(name.lower(), secret, scheme + separator, path)

    def _create_credential(self, header: str, secret: str, scheme: str, path: SettingPath) -> Credential:
        if not ((scheme + secret).isascii() and (scheme + secret).isprintable()):
            raise SettingsError(f"{'.'.join(path)} has a character that an HTTP header cannot hold; correct the key")
        references = _ENV_REFERENCE.findall(self.get_table(path[:-1])[path[-1]])
        return Credential(header, secret, scheme, tuple((name,) for name in references) or (path,))


def list_base_url_settings(configuration: ClientConfiguration) -> list[BaseUrlSetting]:
    """Return every setting that has a key or a base URL. The `base_url` of each is resolved."""
    vendors = _list_vendors(configuration.environment)
    settings = [
        *(setting for vendor in vendors for setting in _list_vendor_settings(configuration, vendor)),
        *_list_codex_providers(configuration),
        *_list_opencode_providers(configuration),
    ]
    resolved = (_resolve_base_url(setting, settings) for setting in settings)
    return [setting for setting in resolved if setting and not _uses_login(setting, configuration.environment)]


def _list_vendors(environment: Mapping[str, str]) -> list[Vendor]:
    if not (is_enabled(environment, "GOOGLE_GENAI_USE_VERTEXAI") and environment.get("GOOGLE_API_KEY")):
        return list(VENDORS)
    key_variables = tuple(name for name in GEMINI.key_variables if name not in VERTEX_EXPRESS.key_variables)
    gemini = replace(GEMINI, key_variables=key_variables)
    return [*(gemini if vendor is GEMINI else vendor for vendor in VENDORS), VERTEX_EXPRESS]


def _list_vendor_settings(configuration: ClientConfiguration, vendor: Vendor) -> Iterator[BaseUrlSetting]:
    def create_setting(path: SettingPath, credentials: tuple[Credential, ...], version_path: str) -> BaseUrlSetting:
        if (base_url := configuration.get_base_url(path)) is not None:
            version_path = vendor.version_path if base_url.endswith(vendor.version_path) else ""
            base_url = base_url.removesuffix(version_path)
        return BaseUrlSetting(vendor.provider, path, base_url, credentials, version_path, vendor)

    key_paths = [(name,) for name in vendor.key_variables]
    if vendor is ANTHROPIC:
        credentials = tuple(_find_anthropic_credentials(configuration))
    else:
        credentials = configuration.find_credential(vendor.key_header, *key_paths)
    for name in vendor.base_url_variables:
        yield create_setting((name,), credentials, "")
    if vendor is OPENAI:
        codex_key = configuration.find_credential(vendor.key_header, *reversed(key_paths))
        yield create_setting((CODEX_CONFIG, "openai_base_url"), codex_key, "")
    if vendor.opencode_id is not None:
        provider = (OPENCODE_CONFIG, "provider", vendor.opencode_id)
        own_credentials = _find_opencode_credentials(configuration, provider, vendor.key_header)
        url_path = _find_opencode_url_path(configuration, provider)
        yield create_setting(url_path, own_credentials or credentials, vendor.version_path)


def _find_anthropic_credentials(configuration: ClientConfiguration) -> Iterator[Credential]:
    yield from configuration.find_credential("x-api-key", ("ANTHROPIC_API_KEY",))
    yield from configuration.find_credential("authorization", ("ANTHROPIC_AUTH_TOKEN",))
    for line in configuration.environment.get("ANTHROPIC_CUSTOM_HEADERS", "").splitlines():
        name, _, value = map(str.strip, line.partition(":"))
        if name.lower() in CREDENTIAL_HEADERS and value:
            yield configuration.parse_header(name, value, ("ANTHROPIC_CUSTOM_HEADERS",))


def _list_codex_providers(configuration: ClientConfiguration) -> Iterator[BaseUrlSetting]:
    for name in configuration.get_table((CODEX_CONFIG, "model_providers")):
        provider = (CODEX_CONFIG, "model_providers", name)
        key_paths: list[SettingPath] = [(*provider, "experimental_bearer_token")]
        if key_variable := configuration.get_text((*provider, "env_key")):
            key_paths.insert(0, (key_variable,))
        if configuration.get_table(provider).get("requires_openai_auth"):
            key_paths += [(variable,) for variable in reversed(OPENAI.key_variables)]
        credentials = [
            *configuration.find_credential("authorization", *key_paths),
            *configuration.find_header_credentials((*provider, "http_headers")),
        ]
        for header in configuration.get_table((*provider, "env_http_headers")):
            variable = configuration.get_text((*provider, "env_http_headers", header))
            if header.lower() in CREDENTIAL_HEADERS and variable and (value := configuration.get_text((variable,))):
                credentials.append(configuration.parse_header(header, value, (variable,)))
        url_path = (*provider, "base_url")
        base_url = configuration.get_base_url(url_path) or OPENAI.base_url
        yield BaseUrlSetting(name, url_path, base_url, tuple(credentials))


def _list_opencode_providers(configuration: ClientConfiguration) -> Iterator[BaseUrlSetting]:
    built_in = {*(vendor.opencode_id for vendor in VENDORS), *_SIGNING_OPENCODE_PROVIDERS}
    for name in configuration.get_table((OPENCODE_CONFIG, "provider")):
        if name in built_in:
            continue
        provider = (OPENCODE_CONFIG, "provider", name)
        package = configuration.get_text((*provider, "npm")) or f"@ai-sdk/{name}"
        header = _KEY_HEADER_BY_PACKAGE.get(package, "authorization")
        url_path = _find_opencode_url_path(configuration, provider)
        base_url = configuration.get_base_url(url_path)
        credentials = _find_opencode_credentials(configuration, provider, header)
        if base_url is not None:
            default_variable = re.sub(r"\W", "_", name.upper()) + "_API_KEY"
            variables = configuration.get_table(provider).get("env", [default_variable])
            if not (isinstance(variables, list) and all(isinstance(variable, str) for variable in variables)):
                raise SettingsError(f"{'.'.join(provider)}.env must be a list of variable names; correct it")
            credentials = credentials or configuration.find_credential(header, *((each,) for each in variables))
            yield BaseUrlSetting(name, url_path, base_url, credentials)


def _find_opencode_url_path(configuration: ClientConfiguration, provider: SettingPath) -> SettingPath:
    paths = ((*provider, "options", "baseURL"), (*provider, "api"))
    return next(filter(configuration.get_text, paths), paths[0])


def _find_opencode_credentials(
    configuration: ClientConfiguration, provider: SettingPath, header: str
) -> tuple[Credential, ...]:
    """Return the credentials in the options of `provider`, except those that opencode reads from a file."""
    credentials = (
        *configuration.find_credential(header, (*provider, "options", "apiKey")),
        *configuration.find_header_credentials((*provider, "options", "headers")),
    )
    return tuple(credential for credential in credentials if "{file:" not in credential.secret)


def _resolve_base_url(setting: BaseUrlSetting, settings: list[BaseUrlSetting]) -> BaseUrlSetting | None:
    """Give `setting` the base URL that another client has for its key, else a variable's, else its vendor's.

    Return None if it has no key, or if the key is configured for another provider.
    """
    if setting.base_url is not None or setting.vendor is None:
        return setting
    secrets = {credential.secret for credential in setting.credentials}
    configured = [other for other in settings if other.base_url is not None]
    same_key = [other for other in configured if secrets & {credential.secret for credential in other.credentials}]
    for other in (*same_key, *(each for each in configured if len(each.path) == 1)):
        if other.vendor == setting.vendor:
            return replace(setting, base_url=other.base_url)
    vendor_host = urlsplit(setting.vendor.base_url).hostname
    if not secrets or any(urlsplit(other.base_url).hostname != vendor_host for other in same_key):
        return None
    return replace(setting, base_url=setting.vendor.base_url)


def _uses_login(setting: BaseUrlSetting, environment: Mapping[str, str]) -> bool:
    """Return True if `setting` has no key because its client has a login, which is tunnelled instead."""
    if setting.credentials:
        return False
    if setting.vendor is ANTHROPIC and environment.get("CLAUDE_CODE_OAUTH_TOKEN"):
        return True
    login_hosts = {"chatgpt.com", *(urlsplit(vendor.base_url).hostname for vendor in VENDORS)}
    return urlsplit(setting.base_url).hostname in login_hosts
