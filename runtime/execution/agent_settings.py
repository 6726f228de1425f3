"""The variables and files, beyond the fleet file's, that a known agent needs to work through the gateway."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePath

from runtime.domain.model.settings import ExecutorSettings
from runtime.domain.rules.hosts import parse_host_pattern
from runtime.execution.gateway import home_settings
from runtime.execution.gateway.offline_defaults import list_default_files, list_default_variables
from runtime.execution.process.files import write_inside


class AgentSettingsOverlay:
    def __init__(self, settings: ExecutorSettings, inherited: Mapping[str, str]) -> None:
        """`inherited` holds the fleet's variables that the executor gets. Raise `SettingsError`."""
        self.variables = dict(settings.set_env)
        """These override `inherited`."""
        self._files: dict[str, str] = {}
        agents = home_settings.detect_agents(getattr(settings.options, "command", ()))
        home, home_paths = Path.home(), list(settings.home_files)
        if settings.sandbox == "none":
            home, home_paths = Path(settings.set_env.get("HOME", home)), home_settings.list_settings_files(agents)
        texts = home_settings.read_home_settings(home, home_paths)
        self.variables |= home_settings.import_home_settings({**inherited, **self.variables}, texts)
        if settings.is_network_restricted:
            environment = {**inherited, **self.variables}
            allowed = [parse_host_pattern(entry) for entry in settings.allow_hosts]
            has_ripgrep = shutil.which("rg", path=environment["PATH"]) is not None
            self.variables |= list_default_variables(agents, environment, allowed, has_ripgrep=has_ripgrep)
            self._files = list_default_files(agents, home_paths)

    def create_files(self, home: Path) -> None:
        """Create the missing default files in the item's `home`. The agent also works without them."""
        for file, text in self._files.items():
            if not os.path.lexists(home / file):
                with suppress(OSError):
                    write_inside(home, PurePath(file), text.encode())
