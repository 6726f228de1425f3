import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.executor import Launcher
from runtime.domain.ports.workspace import PublishPolicy, WorkspaceSpec
from runtime.execution.workspace import Workspaces
from tests.support.sandbox import DirectLauncher, open_launcher, require_bubblewrap

SECRET = "dummy-7f3a9c-not-a-real-key"


@dataclass
class GitEnvironment:
    """A remote, a person with a clone of it, and a fleet. The item's branch is `item`."""

    directory: Path
    launcher: Launcher

    def __post_init__(self):
        self.remote = self.directory / "remote.git"
        self.restart_fleet()
        self.run_shell("git init -q --bare -b main remote.git; git clone -q remote.git person", self.directory)
        self.run_as_person(
            "git checkout -qb main; echo one > a; echo one > b; git add .; git commit -m Start; git push origin main"
        )

    def restart_fleet(self):
        self.workspaces = Workspaces(self.directory / "fleet/state/workspaces")

    def run_shell(self, script, directory):
        result = subprocess.run(["sh", "-ec", script], cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def run_as_person(self, script):
        return self.run_shell(script, self.directory / "person")

    def push_as_person(self, branch, script):
        self.run_as_person(f"git fetch -q; git checkout -qB {branch} origin/{branch}; {script}")
        self.run_as_person(f"git add .; git commit -m Theirs; git push origin {branch}")

    def run_remote_git(self, arguments):
        return self.run_shell(f"git {arguments}", self.remote)

    def build_spec(self, name="12", branch="item", authorization=None, policy=None, item_identity="", **repo):
        repo = RepoSettings(**{"url": str(self.remote), "name": "app"} | repo)
        return WorkspaceSpec(
            name=name,
            launcher=self.launcher,
            item_identity=item_identity,
            repo=repo,
            branch=branch,
            authorization=authorization,
            policy=policy or PublishPolicy(secrets=[SECRET], references=["#12"]),
        )

    async def list_unpublished(self):
        """Return the descriptions of each workspace's unpublished work, joined into one text."""
        return [
            "\n".join(summary.unpublished) for summary in await self.workspaces.list_workspaces(lambda _: self.launcher)
        ]

    def read_remote_objects(self):
        """Return every object of the remote, reachable or not."""
        command = ["git", "cat-file", "--batch-all-objects", "--batch"]
        return subprocess.check_output(command, cwd=self.remote).decode(errors="replace")

    async def open_workspace(self, *arguments, **options):
        """As the fleet does, refresh a new workspace once before the agent uses it."""
        spec = self.build_spec(*arguments, **options)
        is_new = await self.workspaces.find_existing(spec) is None
        workspace = await self.workspaces.open(spec)
        self.notices = (await workspace.refresh()).notices if is_new else ()
        return workspace

    async def run_as_agent(self, workspace, script):
        result = await self.launcher.run(["sh", "-ec", script], workspace.process_context, 60)
        assert result.code == 0, result.output
        return result.output

    async def publish_work(self, workspace, script=":"):
        await self.run_as_agent(workspace, script)
        committed = await workspace.commit("Ours")
        assert await workspace.push(lambda: True)
        return committed


@pytest.fixture
def sandbox():
    """None selects `DirectLauncher`, with which each git command takes a fraction of the time."""
    return None


@pytest.fixture
async def git_env(tmp_path, monkeypatch, sandbox):
    if sandbox == "bubblewrap":
        require_bubblewrap()
    (tmp_path / "me").mkdir()
    (tmp_path / "me/.gitconfig").write_text("[user]\nname = Person\nemail = person@example.org\n")
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    async with open_launcher(tmp_path / "fleet", sandbox=sandbox or "none") as launcher:
        yield GitEnvironment(tmp_path, launcher if sandbox else DirectLauncher())
