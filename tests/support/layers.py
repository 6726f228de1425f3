"""Prepares results and starts workspaces from them, without a repository."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from runtime.domain.ports.executor import Launcher, ProcessContext
from runtime.execution import layers

LARGE_FILE = "head -c 4100000 /dev/zero > large"
"""Makes a result large enough for an overlay."""


@dataclass
class LayerHost:
    root: Path
    launcher: Launcher

    async def run_script(self, directory, script):
        context = ProcessContext(workspace=directory / "work", home=directory / "home")
        result = await self.launcher.run(["sh", "-ec", script], context, 120)
        assert result.code == 0, result.output
        return result.output.strip()

    async def prepare_result(self, script):
        directory = layers.get_setup_directory(self.root)
        (directory / "work").mkdir(parents=True)
        await self.run_script(directory, script)
        return await layers.seal_directory(directory, self.root / ".results" / directory.name[1:])

    async def start_workspace(self, result, name, **options):
        (directory := self.root / name).mkdir()
        await layers.start_from_result(result, directory, self.launcher, **options)
        return directory


def read_trees(directory):
    """Return the mode and the content of everything in `work` and `home`, by path."""
    found = {}
    for tree in ("work", "home"):
        for parent, directories, files in os.walk(directory / tree):
            for path in (Path(parent, name) for name in (*directories, *files)):
                mode = path.lstat().st_mode
                content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
                found[str(path.relative_to(directory))] = mode, content
    return found
