"""The time and the disk space of a workspace that starts from a prepared result, beside a plain clone and set-up."""

import os
import shutil
import statistics
import subprocess
import time

import anyio

from runtime.execution.layers import detect_support, get_changed_files
from tests.benchmarks.fixtures import Scratch
from tests.benchmarks.report import Row, format_duration
from tests.benchmarks.runtimes import Boardmate
from tests.support.sandbox import open_launcher

FILE_COUNT = 20_000
DOWNLOAD_SECONDS = 8
"""Set-up sleeps this long, in place of downloads."""
ITEM_COUNT = 3
ITEM_INTERVAL = 3
"""Seconds between one item's start and the next item. A spare copy is made meanwhile."""


def create_remote(path, file_count):
    contents = {f"d{index % 200}/f{index}.py": f"value = {index}" for index in range(file_count)}
    files = "".join(
        f"M 644 inline {name}\ndata <<END\n{text}\nEND\n" for name, text in {**contents, ".gitignore": "deps"}.items()
    )
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", path], check=True)
    stream = f"commit refs/heads/main\ncommitter A <a@example.org> 0 +0000\ndata 0\n{files}"
    subprocess.run(["git", "-C", path, "fast-import", "--quiet"], input=stream, text=True, check=True)


def measure_size(directory):
    """Return the allocated bytes. `du` counts the blocks that reflinks share in full."""
    return int(subprocess.check_output(["du", "-sk", directory]).split()[0]) * 1024


def read_used_bytes(directory):
    os.sync()
    return shutil.disk_usage(directory).used


async def list_modes(directory):
    async with open_launcher(directory / "probe") as launcher:
        support = await detect_support(directory / "probe/state", launcher)
    return dict.fromkeys((support.mode, "reflink" if support.has_reflinks else "copy"))


def measure_items(remote, setup, mode, file_count):
    """Return the median seconds from a new item to its agent's start, and the bytes of each further workspace."""
    with Scratch() as scratch:
        repo = {"url": str(remote), "setup": setup, "setup_overlay": mode == "overlay"}
        fleet = Boardmate(scratch, repos={"app": repo})
        # The agent does not finish, so that its workspace stays.
        script = "date +%s.%N > ~/started; ls deps | wc -l >> ~/started; exec sleep 900"
        fleet.tables["executors"]["agent"] = {"kind": "command", "command": ["sh", "-c", script]}
        fleet.write_fleet_file()
        fleet.launch_process().wait_until_ready()
        root, delays, sizes = fleet.directory / ".boardmate/workspaces", [], []
        for number in range(101, 102 + ITEM_COUNT):
            used_bytes, created_at = read_used_bytes(root.parent), time.time()
            scratch.write_item(number)

            def read_report(pattern=f"*BOARD-{number}-*"):
                homes = (get_changed_files(directory / "home") for directory in root.glob(pattern))
                return "".join(path.read_text() for home in homes for path in home.glob("started"))

            scratch.wait_until(lambda: len(read_report().split()) == 2)
            started_at, count = read_report().split()
            assert int(count) == file_count, "the workspace lacks files of the set-up"
            delays.append(float(started_at) - created_at)
            time.sleep(ITEM_INTERVAL)
            (directory,) = root.glob(f"*BOARD-{number}-*")
            sizes.append(read_used_bytes(root) - used_bytes if mode == "reflink" else measure_size(directory))
        fleet.stop()
        return statistics.median(delays[1:]), statistics.median(sizes[1:])


def benchmark_warm_start(file_count=FILE_COUNT, download_seconds=DOWNLOAD_SECONDS):
    setup = f"mkdir deps && seq {file_count} | split -l 1 -a 5 - deps/ && sleep {download_seconds}"
    with Scratch() as scratch:
        create_remote(remote := scratch.directory / "remote.git", file_count)
        started_at = time.time()
        subprocess.run(
            ["sh", "-c", f"git clone -q remote.git cold && cd cold && {setup}"], cwd=remote.parent, check=True
        )
        cold_seconds, cold_size = time.time() - started_at, measure_size(scratch.directory / "cold")
        for mode in anyio.run(list_modes, scratch.directory):
            seconds, size = measure_items(remote, setup, mode, file_count)
            yield Row(
                f"New item to agent start by {mode}; {file_count:,} files and a set-up that writes as many",
                f"{format_duration(seconds)} ({cold_seconds / seconds:.1f}x as fast)",
                f"{format_duration(cold_seconds)} for a plain clone and set-up",
                "",
                "10x as fast",
                cold_seconds >= 10 * seconds,
            )
            yield Row(
                f"Disk for each further workspace of that repository, by {mode}",
                f"{size / 1e6:.1f} MB ({size / cold_size:.1%})",
                f"{cold_size / 1e6:.0f} MB for a plain clone and set-up",
                "",
                "" if mode == "copy" else "a tenth",
                None if mode == "copy" else size <= cold_size / 10,
            )
