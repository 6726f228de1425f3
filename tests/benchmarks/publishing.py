"""The time from an agent's `finish` call until its commit is on the remote, beside plain git."""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import anyio

from runtime.domain.ports.workspace import WorkspaceSpec
from runtime.execution.workspace import Workspaces
from tests.benchmarks.fixtures import Scratch
from tests.benchmarks.report import Row, format_duration
from tests.benchmarks.runtimes import Boardmate
from tests.support.sandbox import open_launcher

FILE_COUNT = 20_000
ROUND_COUNTS = {1: 7, 1000: 3}
"""By the number of changed files."""
MAX_RATIO = 2
# Git hashes every file that is as new as the index, until a later command rewrites the index. As in a real run, that
# has happened before the measurement starts.
EDIT_SCRIPT = """
sleep 1; git status >/dev/null
for index in $(seq 0 {step} {last_index}); do echo "$BOARDMATE_ITEM $index" >> $((index / 100))/$index.txt; done
"""
PUSH_SCRIPT = "git add -A && git commit -qm Change && git push -q origin HEAD"
IDENTITY = ("-c", "user.name=Robin", "-c", "user.email=robin@example.invalid")


def run_git(directory, *arguments, stdin=""):
    return subprocess.check_output(["git", "-C", directory, *arguments], input=stdin, text=True).strip()


def get_path(index):
    return f"{index // 100}/{index}.txt"


def create_remote(path, file_count):
    files = "".join(f"M 644 inline {get_path(index)}\ndata <<END\n{index}\nEND\n" for index in range(file_count))
    files += "M 644 inline .gitignore\ndata <<END\ndeps\nEND\n"
    run_git(path.parent, "init", "-q", "--bare", "-b", "main", path)
    header = "commit refs/heads/main\ncommitter A <a@example.org> 0 +0000\ndata 0\n"
    run_git(path, "fast-import", "--quiet", stdin=header + files)


class Publishers:
    """A fleet with the default sandbox, and a plain clone. Both have `file_count` tracked and as many ignored files."""

    def __init__(self, scratch, file_count, changed_file_count):
        self.scratch, self.remote, self.clone = scratch, scratch.directory / "remote.git", scratch.directory / "clone"
        self.changed_file_count = changed_file_count
        self.edit_script = EDIT_SCRIPT.format(step=file_count // changed_file_count, last_index=file_count - 1)
        setup = f"mkdir deps && seq {file_count} | split -l 1 -a 5 - deps/"
        create_remote(self.remote, file_count)
        run_git(scratch.directory, "clone", "-q", *IDENTITY, self.remote, self.clone)
        subprocess.run(setup, shell=True, cwd=self.clone, check=True)
        self.fleet = Boardmate(scratch, repos={"app": {"url": str(self.remote), "setup": setup}})
        script = f'{self.edit_script}exec "$@" "$HOME/agent.log" finish'
        self.fleet.tables["executors"]["agent"] = {
            "kind": "acp",
            "command": ["sh", "-c", script, "sh", *scratch.agent[:-2]],
        }
        self.fleet.write_fleet_file()

    def get_push_time(self, branch):
        """Return when the remote created `branch`, which must have the changed files."""
        changed_paths = run_git(self.remote, "diff", "--name-only", f"{branch}^", branch).splitlines()
        assert len(changed_paths) == self.changed_file_count, changed_paths[:10]
        return (self.remote / "refs/heads" / branch).stat().st_mtime

    def measure_fleet(self, number):
        self.scratch.write_item(number)
        self.scratch.wait_for_text([number], "agent/review")
        (log,) = self.fleet.directory.glob(f"*/workspaces/*BOARD-{number}*/home/agent.log")
        _, finish_time, *_ = json.loads(log.read_text())  # the agent logs its prompt, and calls `finish` at once
        return self.get_push_time(f"boardmate/main-BOARD-{number}") - finish_time

    def measure_git(self, number):
        run_git(self.clone, "switch", "-qc", branch := f"plain-{number}", "main")
        subprocess.run(f"BOARDMATE_ITEM={branch}; {self.edit_script}", shell=True, cwd=self.clone, check=True)
        start_time = time.time()
        subprocess.run(PUSH_SCRIPT, shell=True, cwd=self.clone, check=True)
        return self.get_push_time(branch) - start_time


async def measure_spawning(directory, sandbox):
    durations = []
    async with open_launcher(directory / "fleet", sandbox=sandbox) as launcher:
        workspace = await Workspaces(directory / "workspaces").open(WorkspaceSpec(name="1", launcher=launcher))
        for _ in range(100):
            start_time = time.perf_counter()
            await launcher.run(["true"], workspace.process_context, 60)
            durations.append(time.perf_counter() - start_time)
    return format_duration(statistics.median(durations))


def benchmark_publishing(file_count=FILE_COUNT, round_counts=ROUND_COUNTS):
    for changed_file_count, round_count in round_counts.items():
        with Scratch() as scratch:
            publishers = Publishers(scratch, file_count, changed_file_count)
            publishers.fleet.launch_process().wait_until_ready()
            numbers = range(101, 101 + round_count)  # clear of the ids that status issues take
            rounds = [(publishers.measure_fleet(number), publishers.measure_git(number)) for number in numbers]
        seconds, baseline = map(statistics.median, zip(*rounds, strict=True))
        has_goal = changed_file_count == 1
        yield Row(
            f"`finish` to pushed, {changed_file_count:,} of {file_count:,} files changed, median of {round_count}",
            f"{format_duration(seconds)} ({seconds / baseline:.1f}x)",
            f"{format_duration(baseline)} for `git add`, `commit` and `push`",
            "",
            f"{MAX_RATIO}x or less" if has_goal else "",
            seconds <= MAX_RATIO * baseline if has_goal else None,
        )
    with tempfile.TemporaryDirectory() as directory:
        medians = [
            anyio.run(measure_spawning, Path(directory), sandbox, backend_options={"use_uvloop": True})
            for sandbox in ("none", "bubblewrap")
        ]
    yield Row("Starting and ending `true`, without / with bubblewrap", " / ".join(medians), "", "", "", None)
