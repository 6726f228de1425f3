"""A real `python -m runtime` process in its own directory.

def test_it(fleets, repo, tmp_path):
    agent = ScriptedAgent(tmp_path / "agent")
    fleet = fleets(build_tracker_table(repo), agent.build_executor_table()).start()
"""

import os
import re
import subprocess
import sys
import time

import httpx
import msgspec
import pytest


def wait_until(condition, timeout=120):
    """Return the first true value of `condition()`, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        start_time = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        # A condition that queries a server would otherwise take the CPU from the work that it waits for.
        time.sleep(min(max(0.05, 8 * (time.monotonic() - start_time)), 1))


def build_tracker_table(repo, /, by="bot", endpoint=None, **overrides):
    """Return a `[trackers.X]` table for the Gitea repository `repo`, with the token of the account `by`."""
    table = {"kind": "forgejo", "endpoint": endpoint or repo.gitea.url, "api_key": repo.gitea.tokens[by]}
    table |= {"repo": repo.name, "reviewer": "reviewer", "trusted": ["teammate"], "poll_interval": "700ms"}
    return table | overrides


def build_repos_table(repo, **overrides):
    """Return a `repos` table whose only entry, `app`, is the Gitea repository `repo`."""
    return {"app": {"url": f"{repo.gitea.url}/{repo.name}.git", "forge": "main", "ci_interval": "1s", **overrides}}


class FleetProcess:
    def __init__(self, directory, tracker, executor, agents=("IMP",), env=None, python=sys.executable, **tables):
        """`agents` is a list of prefixes, or their tables. Other keywords are top-level keys of the fleet file."""
        self.directory, self.python, self.process, self.url = directory, python, None, None
        self.env = {"PATH": os.environ["PATH"], "HOME": str(directory / "home"), "LANG": "C.UTF-8", **(env or {})}
        self.tables = {
            "server": {"port": 0},
            "trackers": {"main": tracker},
            "executors": {"agent": executor},
            "agents": agents if isinstance(agents, dict) else {prefix: {} for prefix in agents},
            **tables,
        }
        (directory / "home").mkdir(parents=True)
        self.write_fleet_file()

    def write_fleet_file(self):
        (self.directory / "fleet.toml").write_bytes(msgspec.toml.encode(self.tables))

    def start(self, *options, wait=True):
        log = self.directory / "output.log"
        self._offset = log.stat().st_size if log.exists() else 0
        with log.open("ab") as output:
            command = [self.python, "-m", "runtime", "--fleet", "fleet.toml", *options]
            self.process = subprocess.Popen(
                command, cwd=self.directory, env=self.env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        if wait:
            wait_until(self._is_ready)
        return self

    def _is_ready(self):
        assert self.process.poll() is None, self.read_output()
        match = re.search(rb"serving (http://[\d.:]+)", (self.directory / "output.log").read_bytes()[self._offset :])
        self.url = match and match[1].decode()
        return match and self.fetch_path("/readyz").status_code == 200

    def fetch_path(self, path, **options):
        return httpx.get(self.url + path, timeout=60, trust_env=False, **options)

    def run_command(self, *arguments, **options):
        """Run `boardmate` with `arguments` in the fleet's directory, and return the completed process."""
        command = [self.python, "-m", "runtime", *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.directory, env=self.env, capture_output=True, text=True, timeout=120, **options
        )

    def read_output(self):
        log = self.directory / "output.log"
        return log.read_text(errors="replace") if log.exists() else ""

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.read_output()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture
def fleets(tmp_path):
    """A factory of `FleetProcess` objects. Teardown stops them and prints their output."""
    created = []

    def create_fleet(*arguments, **tables):
        created.append(FleetProcess(tmp_path / f"fleet{len(created) + 1}", *arguments, **tables))
        return created[-1]

    yield create_fleet
    for fleet in created:
        if fleet.process and fleet.process.poll() is None:
            fleet.process.terminate()  # so that it terminates its agents
            try:
                fleet.process.wait(30)
            finally:
                fleet.kill()
        print(fleet.read_output()[-6000:])
