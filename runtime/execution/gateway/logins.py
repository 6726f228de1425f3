"""Subscription logins and cloud providers' credentials, whose requests the gateway tunnels without reading them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from runtime.domain.rules.hosts import parse_host_pattern
from runtime.execution.gateway.vendors import OPENAI, VENDORS, Vendor

_MODEL_LOGIN_VARIABLES = (
    *("CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_OAUTH_REFRESH_TOKEN", "CODEX_ACCESS_TOKEN", "COPILOT_GITHUB_TOKEN"),
    *("OPENCODE_AUTH_CONTENT", "OPENCODE_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_AWS_API_KEY"),
    *("ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_AUTH_TOKEN", "AZURE_API_KEY"),
)

_CLAUDE_HOSTS = ("api.anthropic.com", "platform.claude.com")
_CHATGPT_HOSTS = ("chatgpt.com", "auth.openai.com")
_GOOGLE_TOKEN_HOST = "oauth2.googleapis.com"
_GEMINI_HOSTS = ("cloudcode-pa.googleapis.com", _GOOGLE_TOKEN_HOST)
_COPILOT_HOSTS = ("*.githubcopilot.com",)
_OPENCODE_LOGIN_FILE = ".local/share/opencode/auth.json"
_HOSTS_BY_VARIABLE = {
    "CLAUDE_CODE_OAUTH_TOKEN": _CLAUDE_HOSTS,
    "CLAUDE_CODE_OAUTH_REFRESH_TOKEN": _CLAUDE_HOSTS,
    "CODEX_ACCESS_TOKEN": _CHATGPT_HOSTS,
    "COPILOT_GITHUB_TOKEN": _COPILOT_HOSTS,
    "OPENCODE_API_KEY": ("opencode.ai",),  # Each of its models has a base URL of its own, so one route cannot serve.
}
_HOSTS_BY_FILE = {
    ".claude/.credentials.json": _CLAUDE_HOSTS,
    ".codex/auth.json": _CHATGPT_HOSTS,
    ".gemini/oauth_creds.json": _GEMINI_HOSTS,
    ".gemini/gemini-credentials.json": _GEMINI_HOSTS,
}


def is_enabled(environment: Mapping[str, str], name: str) -> bool:
    return environment.get(name, "").strip().lower() in ("1", "true", "yes", "on")


def is_listed(file: str, home_paths: Sequence[str]) -> bool:
    """Return True if `file` is one of `home_paths` or lies under one. All are relative to the home directory."""
    return any(PurePosixPath(file).is_relative_to(path) for path in home_paths)


def list_login_variables(environment: Mapping[str, str]) -> list[str]:
    """Return the variables that may hold a model's login.

    A cloud's general credentials count only if the model runs in that cloud: set-up may need them for a registry.
    """
    names = list(_MODEL_LOGIN_VARIABLES)
    if any(_list_aws_hosts(environment)):
        names += ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
    if any(_list_google_hosts(environment)):
        names += ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_ACCESS_TOKEN"]
    if any(_list_azure_hosts(environment)):
        names.append("AZURE_CLIENT_SECRET")
    return names


def list_login_hosts(environment: Mapping[str, str], home_paths: Sequence[str]) -> tuple[str, ...]:
    """Return the host patterns that the logins in `environment` and `home_paths` need, token refresh included."""
    hosts = [host for name, hosts in _HOSTS_BY_VARIABLE.items() if environment.get(name) for host in hosts]
    hosts += [host for file, hosts in _HOSTS_BY_FILE.items() if is_listed(file, home_paths) for host in hosts]
    # These two files hold either a subscription login or an API key.
    if is_listed(".codex/auth.json", home_paths):
        hosts += _list_keyless_hosts(environment, [OPENAI])
    if is_listed(_OPENCODE_LOGIN_FILE, home_paths) or environment.get("OPENCODE_AUTH_CONTENT"):
        hosts += [*_CHATGPT_HOSTS, *_COPILOT_HOSTS, "opencode.ai", *_list_keyless_hosts(environment, VENDORS)]
    if environment.get("CLAUDE_CODE_OAUTH_TOKEN"):
        hosts += _list_url_hosts(environment, "ANTHROPIC_BASE_URL")
    hosts += [*_list_aws_hosts(environment), *_list_google_hosts(environment), *_list_azure_hosts(environment)]
    return tuple(dict.fromkeys(hosts))


def _list_keyless_hosts(environment: Mapping[str, str], vendors: Sequence[Vendor]) -> list[str]:
    """Return the hosts of the `vendors` that have no key in `environment`, and so no route."""
    keyless = (vendor for vendor in vendors if not any(map(environment.get, vendor.key_variables)))
    return [urlsplit(vendor.base_url).netloc for vendor in keyless]


def _is_selected_in_opencode(environment: Mapping[str, str], provider: str) -> bool:
    return f'"{provider}' in environment.get("OPENCODE_CONFIG_CONTENT", "")


def _list_aws_hosts(environment: Mapping[str, str]) -> Iterator[str]:
    templates = []
    if (
        is_enabled(environment, "CLAUDE_CODE_USE_BEDROCK")
        or environment.get("AWS_BEARER_TOKEN_BEDROCK")
        or _is_selected_in_opencode(environment, "amazon-bedrock")
    ):
        templates += ["bedrock-runtime.{}.amazonaws.com", "bedrock.{}.amazonaws.com"]
    if is_enabled(environment, "CLAUDE_CODE_USE_MANTLE"):
        templates.append("bedrock-mantle.{}.api.aws")
    if templates:
        for region in _list_labels(environment, "AWS_REGION", "AWS_DEFAULT_REGION") or ["us-east-1"]:
            yield from (template.format(region) for template in (*templates, "sts.{}.amazonaws.com"))
        yield from _list_url_hosts(environment, "ANTHROPIC_BEDROCK_BASE_URL", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL")


def _list_google_hosts(environment: Mapping[str, str]) -> Iterator[str]:
    if not (
        is_enabled(environment, "CLAUDE_CODE_USE_VERTEX")
        or (is_enabled(environment, "GOOGLE_GENAI_USE_VERTEXAI") and not environment.get("GOOGLE_API_KEY"))
        or _is_selected_in_opencode(environment, "google-vertex")
    ):
        return
    regions = _list_labels(environment, "CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION", "VERTEX_LOCATION") or ["us-east5"]
    regions += _list_labels(environment, *(name for name in environment if name.startswith("VERTEX_REGION_")))
    for region in regions:
        if region in ("us", "eu"):
            yield f"aiplatform.{region}.rep.googleapis.com"
        else:
            yield "aiplatform.googleapis.com" if region == "global" else f"{region}-aiplatform.googleapis.com"
    yield _GOOGLE_TOKEN_HOST
    if environment.get("GOOGLE_APPLICATION_CREDENTIALS"):
        yield "www.googleapis.com"  # Gemini CLI gets a service account's token there.
    yield from _list_url_hosts(environment, "ANTHROPIC_VERTEX_BASE_URL", "GOOGLE_VERTEX_BASE_URL")


def _list_azure_hosts(environment: Mapping[str, str]) -> Iterator[str]:
    yield from (f"{name}.openai.azure.com" for name in _list_labels(environment, "AZURE_RESOURCE_NAME"))
    if is_enabled(environment, "CLAUDE_CODE_USE_FOUNDRY"):
        yield from (f"{name}.services.ai.azure.com" for name in _list_labels(environment, "ANTHROPIC_FOUNDRY_RESOURCE"))
        yield from _list_url_hosts(environment, "ANTHROPIC_FOUNDRY_BASE_URL")
        if not environment.get("ANTHROPIC_FOUNDRY_API_KEY"):
            yield "login.microsoftonline.com"


def _list_labels(environment: Mapping[str, str], *names: str) -> list[str]:
    """Return the values of the variables `names` that can be part of a host name."""
    values = (environment.get(name, "").strip().lower() for name in names)
    return [value for value in values if re.fullmatch(r"[a-z0-9-]{1,50}", value)]


def _list_url_hosts(environment: Mapping[str, str], *names: str) -> Iterator[str]:
    for name in names:
        if origin := re.match(r"https?://[^/?#*]+", environment.get(name, "").strip()):
            with suppress(ValueError):
                yield str(parse_host_pattern(origin[0]))
