"""What release 0.1.0 showed to plugin authors outside `runtime.api` is exported now, or has an upgrade step."""

import re
from pathlib import Path

import pytest

from runtime import api

CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
RELEASED_IMPORTS = {
    "runtime.errors": "AgentError",
    "runtime.model.pulls": "Checks Pull",
    "runtime.ports.executor": "Completed Launcher Place Provider RunnerSetup SavedSession",
    "runtime.ports.tracker": "Cost NoOptions Observer Provider Quota Unobserved",
    "runtime.process.agents": "BROKEN_PIPE LINGER Output background check_program death resolve started",
    "runtime.tool_client": "TOKEN URL",
}
"""By module: names from the files that the release's docs/extending.md linked to."""


@pytest.mark.parametrize("module", RELEASED_IMPORTS)
def test_a_released_import_has_an_upgrade_step(module):
    assert f"`{module}`" in CHANGELOG
    names = RELEASED_IMPORTS[module].split()
    assert [name for name in names if name not in api.__all__ and f"`{name}`" not in CHANGELOG] == []


def test_each_replacement_in_the_upgrade_step_is_exported():
    rows = re.findall(r"^  \| `runtime\.[\w.]+` \|.*\|(.*)\|$", CHANGELOG, re.M)
    replacements = {name for row in rows for name in re.findall(r"`(\w+)`", row)}
    assert replacements and replacements <= set(api.__all__)
