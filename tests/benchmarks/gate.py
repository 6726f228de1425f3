"""From `finish` to the pushed branch, for work with many commits or large files. The floor is `git push`."""

import random
import subprocess
import time

from tests.benchmarks.fixtures import Scratch, generate_source, measure_seconds
from tests.benchmarks.meter import MeteredFleet
from tests.benchmarks.turns import wait_for_turn

CREDENTIALS = {f"SERVICE_{index}_TOKEN": f"dummy-credential-{index}-7c1e9b4f" for index in range(5)}


def _run_git(directory, *arguments):
    identity = ("-c", "user.name=Ann", "-c", "user.email=ann@example.org")
    return subprocess.check_output(["git", *identity, *arguments], cwd=directory, text=True).strip()


def _commit_files(directory, files, message):
    for name, content in files.items():
        (directory / name).write_bytes(content)
    _run_git(directory, "add", ".")
    _run_git(directory, "commit", "-qm", message)


def _add_commits(workspace, rng, count):
    for index in range(count):
        files = {f"module_{rng.randrange(50)}.py": generate_source(rng, 200).encode() for _ in range(3)}
        _commit_files(workspace, files, f"Rework part {index}")


def _add_binary_file(workspace, rng, megabytes):
    _commit_files(workspace, {"video.mp4": rng.randbytes(megabytes * 10**6)}, "Add the video")


def _add_text_file(workspace, rng, megabytes):
    block = generate_source(rng, 5000).encode()
    _commit_files(workspace, {"data.sql": block * (megabytes * 10**6 // len(block))}, "Add the test data")


def benchmark_gate(scale):
    rng = random.Random(scale)
    changes = (
        ("commits of three files", _add_commits, 20 * scale),
        ("MB in one binary file", _add_binary_file, 5 * scale),
        ("MB in one text file", _add_text_file, 5 * scale),
    )
    with Scratch("wait") as scratch:
        source, remote, baseline = (scratch.directory / name for name in ("source", "remote.git", "baseline.git"))
        _run_git(scratch.directory, "init", "-qb", "main", source)
        _add_commits(source, rng, 5)
        for path in (remote, baseline):
            _run_git(source, "clone", "-q", "--bare", ".", path)
        fleet = MeteredFleet(scratch, repos={"app": {"url": str(remote)}}, env=CREDENTIALS)
        fleet.tables["executors"]["agent"]["env"] = list(CREDENTIALS)
        fleet.write_fleet_file()
        fleet.launch_process().wait_until_ready()
        for number, (kind, add_work, size) in enumerate(changes, 1):
            scratch.write_item(10 + number)
            turn = wait_for_turn(scratch, number)
            turn.call_tool("announcements")  # the first call of any tool builds the SDK's validators
            add_work(turn.workspace, rng, size)
            branch = _run_git(turn.workspace, "branch", "--show-current")
            floor, _ = measure_seconds(_run_git, turn.workspace, "push", "-q", baseline, branch)
            fleet.reset_cost()
            start_time, ref_path = time.time(), remote / "refs/heads" / branch
            turn.end_with_tool("finish", summary="Done.")
            scratch.wait_until(ref_path.exists)
            seconds = ref_path.stat().st_mtime - start_time
            yield fleet.measure_cost(f"`finish` to pushed, {kind}", size, seconds=seconds, floor=floor)
            scratch.wait_for_text([10 + number], "agent/review")
