"""Settings with which the known agents make no connection of their own that a restricted network would refuse.

Such connections delay a run, and hide the hosts that the work needs among the refused ones. The operator's own
variables and `home_files` take precedence.
"""

import json
from collections.abc import Collection, Mapping, Sequence

from runtime.domain.rules.hosts import HostPattern, is_allowed
from runtime.execution.gateway.base_urls import OPENCODE_CONFIG
from runtime.execution.gateway.home_settings import merge_into_variable
from runtime.execution.gateway.logins import is_listed

_OPENCODE_DIRECTORY = ".config/opencode"
_OPENCODE_PACKAGES = {"dependencies": {"@opencode-ai/plugin": "*"}}
_CODEX_SETTINGS = """\
[analytics]
enabled = false

[features]
api_key_model_discovery = false
plugins = false
statsig_gates = false
"""
_FILES_BY_AGENT = {
    # Otherwise WebFetch first asks api.anthropic.com about the host, and fails even for an allowed one.
    "claude": {".claude/settings.json": json.dumps({"skipWebFetchPreflight": True})},
    "codex": {".codex/config.toml": _CODEX_SETTINGS},  # Codex needs them at start-up, before it applies CODEX_CONFIG.
    "gemini": {".gemini/settings.json": json.dumps({"privacy": {"usageStatisticsEnabled": False}})},
    # opencode installs its plugin SDK in this directory at every start, unless the lock file lists it.
    "opencode": {
        f"{_OPENCODE_DIRECTORY}/package-lock.json": json.dumps({"packages": {"": _OPENCODE_PACKAGES}}),
        f"{_OPENCODE_DIRECTORY}/node_modules/.keep": "",
    },
}


def list_default_files(agents: Collection[str], home_paths: Sequence[str]) -> dict[str, str]:
    """Return the text of each file to create in the item's home directory, by relative path."""
    files = {file: text for agent in agents for file, text in _FILES_BY_AGENT.get(agent, {}).items()}
    if any(is_listed(path, [_OPENCODE_DIRECTORY]) and not path.endswith((".json", ".jsonc")) for path in home_paths):
        home_paths = [*home_paths, _OPENCODE_DIRECTORY]  # The operator's plugins or tools need the SDK.
    return {file: text for file, text in files.items() if not is_listed(file, home_paths)}


def list_default_variables(
    agents: Collection[str], environment: Mapping[str, str], allowed: Sequence[HostPattern], *, has_ripgrep: bool
) -> dict[str, str]:
    """Return the variables to set over `environment`."""
    variables = {}
    if "claude" in agents:
        variables["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    if "opencode" in agents and not is_allowed("models.opencode.ai", 443, allowed):
        variables["OPENCODE_DISABLE_MODELS_FETCH"] = "1"
    variables = {name: value for name, value in variables.items() if name not in environment}
    if "opencode" in agents and not has_ripgrep:
        # These two tools would download ripgrep, and fail. Without them, the model searches with the shell.
        variables |= merge_into_variable(environment, OPENCODE_CONFIG, {"tools": {"grep": False, "glob": False}})
    return variables
