"""Copies the base URLs in the agents' own settings files into the environment, where the gateway finds its routes.

The variables that point an agent at the gateway override these files. Without this step, a key that a file directs
to a company's proxy would be sent to the vendor.
"""

import json
import re
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from runtime.domain.errors import SettingsError
from runtime.execution.gateway.base_urls import CODEX_CONFIG, OPENCODE_CONFIG, ClientConfiguration, parse_jsonc
from runtime.execution.gateway.logins import is_listed

type _Importer = Callable[[Mapping[str, str], str], dict[str, str]]


def detect_agents(command: Sequence[str]) -> set[str]:
    """Return the known agents that `command` names in a program or a package."""
    return set(re.findall(r"claude|codex|gemini|opencode", " ".join(Path(word).name for word in command)))


def list_settings_files(agents: Collection[str]) -> list[str]:
    """Return the settings files of `agents`. Without a sandbox, they read those in the operator's home."""
    return [file for file in _IMPORTERS if any(agent in file for agent in agents)]


def read_home_settings(home: Path, home_paths: Sequence[str]) -> dict[str, str]:
    """Return the text of each settings file in `home` that `home_paths` covers."""
    texts = {}
    for file in _IMPORTERS:
        if is_listed(file, home_paths):
            try:
                texts[file] = (home / file).read_text(errors="replace")
            except FileNotFoundError, NotADirectoryError:
                continue
            except OSError as error:
                raise SettingsError(f"~/{file} cannot be read ({error.strerror}); correct its permissions") from None
    return texts


def import_home_settings(environment: Mapping[str, str], texts: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to set over `environment`, so that it has the endpoints that the files in `texts` have."""
    variables: dict[str, str] = {}
    for file, import_file in _IMPORTERS.items():
        if texts.get(file, "").strip():
            try:
                variables |= import_file({**environment, **variables}, texts[file])
            except ValueError, TypeError, AttributeError, RecursionError:
                raise SettingsError(f"~/{file} is not a valid settings file; correct it") from None
    return variables


def _import_claude_settings(environment: Mapping[str, str], text: str) -> dict[str, str]:
    variables = {name: str(value) for name, value in json.loads(text).get("env", {}).items()}
    provider_variables = {name: value for name, value in variables.items() if _CLAUDE_VARIABLE.match(name)}
    if provider_variables.keys().isdisjoint(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")):
        return provider_variables
    # Claude Code prefers this file to its environment, unless it is told otherwise.
    return provider_variables | {"CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1"}


def _import_gemini_settings(environment: Mapping[str, str], text: str) -> dict[str, str]:
    variables = dict(_GEMINI_ASSIGNMENT.findall(text))
    return {name: value for name, value in variables.items() if name not in environment}


def _import_codex_settings(environment: Mapping[str, str], text: str) -> dict[str, str]:
    settings = _select_keys(tomllib.loads(text), "openai_base_url", "model_providers")
    return merge_into_variable(environment, CODEX_CONFIG, settings)


def _import_opencode_settings(environment: Mapping[str, str], text: str) -> dict[str, str]:
    providers = {}
    for name, provider in parse_jsonc(text).get("provider", {}).items():
        options = _select_keys(provider.get("options", {}), "baseURL", "apiKey", "headers")
        # A `{file:PATH}` is relative to the file that holds it.
        options = {key: value for key, value in options.items() if "{file:" not in json.dumps(value)}
        providers[name] = _select_keys(provider, "npm", "api", "env") | {"options": options}
    return merge_into_variable(environment, OPENCODE_CONFIG, {"provider": providers} if providers else {})


def _select_keys(table: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in keys}


def merge_into_variable(environment: Mapping[str, str], name: str, defaults: dict[str, Any]) -> dict[str, str]:
    """Return the JSON variable `name`, with `defaults` added where it has no value."""
    if not defaults:
        return {}
    return {name: json.dumps(_merge_tables(defaults, ClientConfiguration(environment).get_table((name,))))}


def _merge_tables(defaults: object, overrides: object) -> object:
    if not (isinstance(defaults, dict) and isinstance(overrides, dict)):
        return overrides
    return defaults | {key: _merge_tables(defaults.get(key), value) for key, value in overrides.items()}


_CLAUDE_VARIABLE = re.compile(r"ANTHROPIC_|CLAUDE_CODE_USE_|VERTEX_REGION_|(AWS|CLOUD_ML)_REGION$")
_GEMINI_ASSIGNMENT = re.compile(
    r"""^\s*(?:export\s+)?(GOOGLE_\w+_BASE_URL|GEMINI_API_KEY|GOOGLE_API_KEY|GOOGLE_GENAI_USE_VERTEXAI"""
    r"""|GOOGLE_CLOUD_LOCATION)[ \t]*=[ \t]*["']?([^\s"'#]+)""",
    re.MULTILINE,
)
_IMPORTERS: dict[str, _Importer] = {
    ".claude/settings.json": _import_claude_settings,
    ".gemini/.env": _import_gemini_settings,
    ".codex/config.toml": _import_codex_settings,
    # In order of precedence.
    ".config/opencode/opencode.jsonc": _import_opencode_settings,
    ".config/opencode/opencode.json": _import_opencode_settings,
    ".config/opencode/config.json": _import_opencode_settings,
}
