"""Runs a fleet as `nobody` when the tests run as root."""

import os
import pwd
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support import components


def install_for_nobody(directory):
    """Return a Python that `nobody` can read, a script that runs it as that user, and its environment."""
    nobody = pwd.getpwnam("nobody")
    python = (
        os.environ.get(components.get_variable_name("system-python")) or f"/usr/bin/python3.{sys.version_info.minor}"
    )
    # Copies, as the checkout may lie in a directory that only its owner can enter.
    unused = shutil.ignore_patterns("playwright", "temporalio", "discord", "mypy*", "hypothesis", "pip", "*.pth")
    shutil.copytree(sysconfig.get_path("platlib"), directory / "packages", ignore=unused)
    for package in ("runtime", "actors", "adapters"):
        shutil.copytree(Path(__file__).parents[2] / package, directory / "packages" / package, dirs_exist_ok=True)
    subprocess.run(["chown", "-R", "nobody", directory], check=True)
    env = {"PYTHONPATH": str(directory / "packages")}
    command = [
        components.find_program("setpriv"),
        f"--reuid={nobody.pw_uid}",
        f"--regid={nobody.pw_gid}",
        "--clear-groups",
    ]
    (script := directory / "python").write_text(f'#!/bin/sh\nexec {shlex.join([*command, python])} "$@"')
    script.chmod(0o755)
    if subprocess.run([script, "-c", "import runtime, msgspec"], env=env, cwd="/", capture_output=True).returncode:
        components.report_missing(f"a Python of this version that nobody can run ({python})")
    return python, script, env | {"PATH": os.defpath}
