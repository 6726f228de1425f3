import os
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from runtime.cli import app


class Machine:
    """An empty directory and home, and a PATH with only git and the stub programs that a test installs."""

    def __init__(self, root):
        self.bin, self.directory, self.home = root / "bin", root / "project", root / "home"
        for directory in (self.bin, self.directory, self.home):
            directory.mkdir()
        (self.bin / "git").symlink_to(shutil.which("git"))
        self.env = {"PATH": str(self.bin), "HOME": str(self.home), "LANG": "C.UTF-8", "GIT_CONFIG_NOSYSTEM": "1"}

    def install_program(self, name, script="exit 1"):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def run_git(self, *arguments):
        subprocess.run(["git", *arguments], cwd=self.directory, env=self.env, check=True, capture_output=True)

    def invoke_cli(self, *arguments):
        """Run a command in this process, which is faster. A `BoardmateError` propagates."""
        environment = dict.fromkeys(os.environ) | self.env
        return CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)

    def run_cli(self, *arguments):
        command = [sys.executable, "-m", "runtime", *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.directory, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    instance = Machine(tmp_path)
    monkeypatch.chdir(instance.directory)
    return instance
