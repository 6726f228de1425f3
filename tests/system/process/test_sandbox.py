import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest

from runtime.domain.errors import AgentError, SettingsError
from runtime.domain.ports.executor import ProcessContext
from tests.support import components
from tests.support.sandbox import open_launcher, require_bubblewrap

pytestmark = pytest.mark.anyio


@pytest.fixture
def home(tmp_path, monkeypatch):
    require_bubblewrap()
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    write_executable(tmp_path / "me/.ssh/key", "home-secret")
    return tmp_path / "me"


@pytest.fixture
def fleet(home):
    return home / "fleet"


@pytest.fixture
def context(fleet):
    (fleet / "state/item/work").mkdir(parents=True)
    write_executable(fleet / "state/state.db", "state-secret")
    return ProcessContext(workspace=fleet / "state/item/work", home=fleet / "state/item/home")


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def prepend_to_path(monkeypatch, *directories):
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, directories), os.environ["PATH"]]))


async def run_in_sandbox(fleet, context, *command, **settings):
    async with open_launcher(fleet, **settings) as launcher:
        return (await launcher.run(list(map(str, command)), context, 60)).output


def build_secret_search(home):
    """Return a shell command that prints each secret that is visible under `home`."""
    return f"grep -rhs '[a-z]-secret$\\|tracker-secre[t]' {home}"


@pytest.mark.parametrize("user", ["root", "nobody"])
def test_an_agent_is_contained_and_its_work_is_pushed(user):
    if os.geteuid() != 0 and user == "root":
        components.report_missing("root")
    uid = pwd.getpwnam(user).pw_uid if os.geteuid() == 0 else os.geteuid()
    require_bubblewrap(uid)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chown(directory, uid, -1)
        environment = {"PATH": os.defpath, "HOME": f"{directory}/me", "TRACKER_TOKEN": "tracker-secret"}
        command = [sys.executable, "-m", "tests.system.process.contained", str(uid), directory]
        root = Path(__file__).parents[3]
        result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report.pop("allowed") == ["write the workspace", "write its home", "write /tmp", "resolve names", "use git"]
    # Root may read any process's environment, which is why agents get a sandbox.
    assert report.pop("environment without a sandbox") is False or uid == 0
    assert report == {"uid": uid, "tmp was private": True, "on the remote": "work", "removed": True}


async def test_a_script_beside_the_fleet_file_runs_without_exposing_its_siblings(home, fleet, context):
    write_executable(fleet / ".env", "env-secret")
    script = write_executable(fleet / "agent.sh", f"#!/bin/sh\necho up; {build_secret_search(home)}")
    assert await run_in_sandbox(fleet, context, script) == "up"
    assert await run_in_sandbox(fleet, context, "sh", script) == "up"


async def test_a_node_style_install_starts(home, fleet, context, monkeypatch):
    prefix = home / ".nvm/versions/node/v22"
    write_executable(prefix / "bin/fakenode", '#!/bin/sh\n. "$1"')
    write_executable(prefix / "lib/node_modules/dep/text", "up\n")
    write_executable(
        prefix / "lib/node_modules/agent/cli",
        f"#!/usr/bin/env fakenode\ncat {prefix}/lib/*/dep/text; {build_secret_search(home)}",
    )
    (prefix / "bin/agent").symlink_to("../lib/node_modules/agent/cli")
    (home / ".nvm/current").symlink_to(prefix)
    prepend_to_path(monkeypatch, home / ".nvm/current/bin")
    assert await run_in_sandbox(fleet, context, "agent") == "up"


async def test_a_link_in_local_bin_starts_and_follows_an_update(home, fleet, context, monkeypatch):
    write_executable(home / ".local/share/keyrings/login", "keyring-secret")
    write_executable(home / ".cargo/credentials.toml", "cargo-secret")
    write_executable(home / ".cargo/bin/cargo", "")
    link = home / ".local/bin/agent"
    link.parent.mkdir()
    prepend_to_path(monkeypatch, link.parent, home / ".cargo/bin")
    async with open_launcher(fleet) as launcher:
        for version in "12":
            link.unlink(missing_ok=True)
            link.symlink_to(
                write_executable(
                    home / ".local/share/agent" / version, f"#!/bin/sh\necho {version}; {build_secret_search(home)}"
                )
            )
            assert (await launcher.run(["sh", "-c", "agent"], context, 60)).output == version


async def test_a_virtual_environment_with_an_editable_package_starts(home, fleet, context, monkeypatch):
    venv.create(fleet / ".venv", symlinks=True)
    write_executable(next(fleet.glob(".venv/lib/*/site-packages")) / "agent.pth", str(fleet))
    write_executable(
        fleet / "agent/__init__.py", f"import os; print('up', flush=True); os.system({build_secret_search(home)!r})"
    )
    script = write_executable(fleet / ".venv/bin/agent", f"#!{fleet}/.venv/bin/python\nimport agent")
    assert await run_in_sandbox(fleet, context, script) == "up"
    prepend_to_path(monkeypatch, write_executable(home / "bin/agent", script.read_text()).parent)
    assert await run_in_sandbox(fleet, context, "sh", "-c", "agent") == "up"


async def test_neither_path_nor_arguments_expose_hidden_files(home, fleet, context, monkeypatch):
    prepend_to_path(monkeypatch, home, fleet, fleet / "state", "/")
    arguments = (fleet / "fleet.toml", fleet / "state/state.db", fleet, home)
    assert await run_in_sandbox(fleet, context, "sh", "-c", build_secret_search(home), *arguments) == ""


async def test_a_link_in_the_workspace_reveals_nothing(home, fleet, context, monkeypatch):
    (context.workspace / "tool").symlink_to(home / ".ssh/key")
    (context.workspace / "bin").symlink_to(home / ".ssh")
    prepend_to_path(monkeypatch, context.workspace / "bin")
    assert await run_in_sandbox(fleet, context, "sh", "-c", build_secret_search(home), context.workspace / "tool") == ""


async def test_readable_exposes_a_directory_but_not_the_fleet_file_or_state(home, fleet, context):
    write_executable(fleet / "notes", "shown\n")
    script = f"cat {fleet}/notes; {build_secret_search(home)}; touch {fleet}/notes 2>/dev/null && echo written"
    assert await run_in_sandbox(fleet, context, "sh", "-c", script, readable=(fleet,)) == "shown"


async def test_home_files_are_copied_and_the_newer_version_is_kept(home, fleet, context):
    login = write_executable(home / ".agent/auth/login", "first")
    os.utime(login, (1, 1))
    command = ("sh", "-c", "cat ~/.agent/auth/login; printf renewed > ~/.agent/auth/login")
    files = ("~/.agent", "absent")
    assert await run_in_sandbox(fleet, context, *command, home_files=files) == "first"
    assert await run_in_sandbox(fleet, context, *command, home_files=files) == "renewed"
    assert login.read_text() == "first"
    os.utime(context.home / ".agent/auth/login", (2, 2))
    login.write_text("second")
    assert await run_in_sandbox(fleet, context, *command, home_files=files) == "second"


async def test_home_files_are_not_written_through_a_link(home, fleet, context):
    write_executable(home / ".agent/key", "login")
    (context.home / ".agent").mkdir(parents=True)
    (context.home / ".agent/key").symlink_to(home / ".ssh/key")
    assert await run_in_sandbox(fleet, context, "sh", "-c", "cat ~/.agent/key", home_files=(".agent",)) == "login"
    shutil.rmtree(context.home / ".agent")
    (context.home / ".agent").symlink_to(home / ".ssh")
    with pytest.raises(AgentError, match="home directory"):
        await run_in_sandbox(fleet, context, "true", home_files=(".agent",))
    assert (home / ".ssh/key").read_text() == "home-secret"


@pytest.mark.parametrize("name", ["..", "/etc/passwd", "~", "fleet"])
async def test_home_files_rejects_paths_outside_the_home_or_with_fleet_files(fleet, name):
    async with open_launcher(fleet, home_files=(name,)) as launcher:
        with pytest.raises(SettingsError, match=r"executors\.main\.home_files"):
            await launcher.check()
