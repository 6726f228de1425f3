"""Virtual environments outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


class Environment:
    """With `share_libraries`, it imports from the tests' site-packages, but skips its .pth files, and so the
    checkout.
    """

    def __init__(self, directory, share_libraries=True):
        venv.create(directory, symlinks=True, with_pip=not share_libraries)
        self.directory, self.python, self._share_libraries = directory, str(directory / "bin/python"), share_libraries
        (self.packages,) = directory.glob("lib/*/site-packages")
        if share_libraries:
            (self.packages / "shared.pth").write_text(sysconfig.get_path("purelib"))

    def run_python(self, *arguments, cwd=None):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(
            [self.python, *map(str, arguments)], cwd=cwd or self.directory, env=env, capture_output=True
        )
        assert result.returncode == 0, (result.stdout + result.stderr).decode()
        return result.stdout.decode()

    def install_packages(self, *requirements):
        offline = (
            ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed") if self._share_libraries else ()
        )
        self.run_python(
            "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile", *offline, *requirements
        )
        return self


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", directory, ROOT], check=True)
    return next(directory.glob("*.whl"))


@pytest.fixture
def environment(tmp_path):
    return lambda **options: Environment(tmp_path / "venv", **options)


@pytest.fixture(scope="session")
def plugin_environment(wheel, tmp_path_factory):
    """An environment with the wheel, the example plugin, and a plugin whose entry points all fail to import."""
    broken = tmp_path_factory.mktemp("broken")
    (broken / "broken_plugin.py").write_text("import a_library_that_is_missing\n")
    lines = ["[build-system]", 'requires = ["hatchling"]', 'build-backend = "hatchling.build"']
    lines += ["[project]", 'name = "broken-plugin"', 'version = "1"']
    for group in ("actors", "trackers", "executors", "tools"):
        lines += [f'[project.entry-points."boardmate.{group}"]', 'broken = "broken_plugin:Broken"']
    lines += ["[tool.hatch.build.targets.wheel]", 'only-include = ["broken_plugin.py"]']
    (broken / "pyproject.toml").write_text("\n".join(lines))
    return Environment(tmp_path_factory.mktemp("venv")).install_packages(wheel, ROOT / "examples/stale-sweeper", broken)
