"""Real commands under small limits. Every load is bounded, and a shortage is a `Host` that reports less than it has."""

import os
import shlex
import sys
import threading
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import anyio
import psutil
import pytest
from msgspec import structs

from runtime.domain.errors import LimitExceeded
from runtime.domain.model.settings import ExecutorSettings
from runtime.domain.ports.executor import DEFAULT_LIMITS, ProcessContext
from runtime.execution.launcher import LauncherFactory
from runtime.execution.limits import disk_sampler, process_sampler
from runtime.execution.limits.files import delete_files, measure_files
from runtime.execution.limits.host import Host
from runtime.execution.limits.memory import list_tmpfs_mounts, measure_memory
from runtime.execution.limits.monitor import ResourceMonitor
from runtime.execution.limits.rules import Capacity
from runtime.execution.process import table
from tests.support.executors import wait_until
from tests.support.sandbox import require_bubblewrap

pytestmark = pytest.mark.anyio
MB = 2**20
PYTHON = os.path.realpath(sys.executable)
"""Not that of the virtual environment, which may be in a directory that the sandbox hides."""
SANDBOXES = ["none", "bubblewrap", ("env",)]


def format_python(code):
    return shlex.join([PYTHON, "-I", "-S", "-c", f"import ctypes, mmap, os, time\n{code}\ntime.sleep(60)"])


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(process_sampler, "PERIODIC_INTERVAL", 0.05)
    monkeypatch.setattr(process_sampler, "_PERIODIC_CPU_SHARE", 0.5)
    monkeypatch.setattr(disk_sampler, "FIRST_SCAN_DELAY", 0)
    monkeypatch.setattr(disk_sampler, "PERIODIC_INTERVAL", 0)
    monkeypatch.setattr(disk_sampler, "_PERIODIC_CPU_SHARE", 0.5)


@pytest.fixture
def create_context(tmp_path):
    def create_one_context(name="item", **limits):
        (workspace := tmp_path / "state" / name / "work").mkdir(parents=True, exist_ok=True)
        return ProcessContext(
            workspace=workspace, home=workspace.with_name("home"), limits=structs.replace(DEFAULT_LIMITS, **limits)
        )

    return create_one_context


@pytest.fixture
def open_monitored_launcher(tmp_path):
    @asynccontextmanager
    async def open_launcher(sandbox="bubblewrap", host=None):
        if sandbox == "bubblewrap":
            require_bubblewrap()
        async with LauncherFactory([tmp_path / "state"], str(tmp_path)) as factory:
            factory.monitor = ResourceMonitor(host)
            readable = (Path(sys.base_prefix),)
            yield factory.create_launcher(
                ExecutorSettings(kind="command", name="main", sandbox=sandbox, readable=readable)
            )

    return open_launcher


async def run_until_stopped(launcher, script, context):
    with pytest.raises(LimitExceeded) as caught:
        await launcher.run(["sh", "-c", script], context, 50)
    return str(caught.value)


@asynccontextmanager
async def run_unrelated_command(launcher, context):
    """Run a command that must still respond at the end of the block."""
    async with launcher.spawn(["cat"], context) as process:
        yield
        await process.stdin.send(b"alive")
        assert await process.stdout.receive() == b"alive"


@pytest.mark.parametrize("sandbox", SANDBOXES)
@pytest.mark.parametrize(
    ("script", "limits", "expected"),
    [
        (format_python("data = b'x' * (64 << 20)"), {"memory": 48 * MB}, "of memory, and limits.run_memory is 48MB"),
        (
            "for n in $(seq 30); do (setsid sleep 60 &); done; sleep 60",
            {"processes": 20},
            "processes, and limits.run_processes is 20",
        ),
        (
            "mkdir out; head -c 3000000 /dev/zero > out/log; sleep 60",
            {"disk": 2 * MB},
            "of disk space, and limits.run_disk is 2MB. Most of it is in ./out",
        ),
    ],
    ids=["memory", "processes", "disk"],
)
async def test_a_command_over_a_limit_is_stopped_and_another_continues(
    open_monitored_launcher, create_context, sandbox, script, limits, expected
):
    async with (
        open_monitored_launcher(sandbox) as launcher,
        run_unrelated_command(launcher, create_context("other", **limits)),
    ):
        assert expected in await run_until_stopped(launcher, script, create_context(**limits))
    await wait_until(lambda: all(thread.name != "resource-monitor" for thread in threading.enumerate()))


async def test_every_tmpfs_of_the_sandbox_counts_as_memory(open_monitored_launcher, create_context, tmp_path):
    script = "for path in /tmp /var/tmp /dev/shm /run; do head -c 10000000 /dev/zero > $path/file; done; sleep 60"
    async with open_monitored_launcher() as launcher:
        assert "is files in /tmp" in await run_until_stopped(launcher, script, create_context(memory=35 * MB))


@pytest.mark.parametrize(
    ("script", "limits"),
    [
        ("head -c 1500000 /dev/zero | tee file > ~/file; sleep 60", {"disk": 2 * MB}),
        ("exec > file; rm file; head -c 3000000 /dev/zero; sleep 60", {"disk": 2 * MB}),
        (
            format_python("fd = ctypes.CDLL(None).memfd_create(b'm', 0)\nos.posix_fallocate(fd, 0, 64 << 20)"),
            {"memory": 48 * MB},
        ),
    ],
    ids=["home", "deleted file", "memfd"],
)
async def test_usage_outside_the_workspace_counts(open_monitored_launcher, create_context, script, limits):
    async with open_monitored_launcher() as launcher:
        assert f"limits.run_{next(iter(limits))}" in await run_until_stopped(launcher, script, create_context(**limits))


async def test_pages_that_are_shared_count_once(open_monitored_launcher, create_context):
    code = """
data = b'x' * (32 << 20)
fd = os.open('/dev/shm/file', os.O_CREAT | os.O_RDWR)
os.ftruncate(fd, len(data))
mapped = mmap.mmap(fd, 0)
mapped.write(data)
if all(os.fork() for _ in range(5)):
    print(flush=True)
"""
    async with (
        open_monitored_launcher() as launcher,
        launcher.spawn(["sh", "-c", format_python(code)], create_context()) as process,
    ):
        await process.stdout.receive()
        members = table.list_trees([process.pid])[process.pid]
        assert sum(member.resident_size for member in members) > 200 * MB
        assert 64 * MB < measure_memory(members, list_tmpfs_mounts("self"), 0).total < 90 * MB


def test_links_and_holes_do_not_count(create_context, tmp_path):
    context = create_context()
    (tmp_path / "outside").write_bytes(bytes(MB))
    (context.workspace / "file").write_bytes(bytes(MB))
    (context.workspace / "second").hardlink_to(context.workspace / "file")
    (context.workspace / "link").symlink_to(tmp_path)
    (context.workspace / "sparse").touch()
    os.truncate(context.workspace / "sparse", 100 * MB)
    assert MB <= measure_files(context, (), 0).total < 1.1 * MB


async def test_a_workspace_that_is_over_its_limit_can_be_cleaned_up_but_not_grow(
    open_monitored_launcher, create_context
):
    context = create_context(disk=2 * MB)
    (context.workspace / "old").write_bytes(bytes(3 * MB))
    await anyio.sleep(0.05)  # longer than a tick of the file system's clock
    async with open_monitored_launcher() as launcher:
        assert (await launcher.run(["sh", "-c", "echo > note; sleep 0.3"], context, 50)).code == 0
        assert "run_disk" in await run_until_stopped(launcher, "head -c 500000 /dev/zero > new; sleep 60", context)
        await anyio.sleep(0.05)  # or `new` would count as written by the next command
        assert (await launcher.run(["rm", "old", "new"], context, 50)).code == 0


class SmallHost(Host):
    """Has a disk of 20 MB for the files under `directory`, and memory and process ids as the test sets them."""

    def __init__(self, directory):
        super().__init__()
        self._directory, self.disk_read_count = directory, 0
        self.memory, self.processes = Capacity(2000 * MB, 2000 * MB), Capacity(1000, 1000)

    def read_memory(self):
        return self.memory

    def read_processes(self):
        return self.processes

    def read_disk(self, path):
        used = 0
        for file in self._directory.rglob("*"):
            with suppress(FileNotFoundError):
                used += file.stat().st_size
        self.disk_read_count += 1
        return Capacity(20 * MB, 20 * MB - used), Capacity(0, 0)


@pytest.mark.parametrize("ending", ["sleep 60", "exit 1"])
async def test_the_command_that_fills_the_disk_is_stopped_and_its_file_deleted(
    open_monitored_launcher, create_context, tmp_path, ending
):
    context, script = create_context(), f"echo work > source.py; head -c 20000000 /dev/zero > dump; {ending}"
    async with (
        open_monitored_launcher(host=SmallHost(tmp_path)) as launcher,
        run_unrelated_command(launcher, create_context("other")),
    ):
        reason = await run_until_stopped(launcher, script, context)
    assert "while the host had only" in reason
    assert "the fleet deleted ./dump" in reason
    assert os.listdir(context.workspace) == ["source.py"]


async def test_a_command_that_exits_while_its_file_is_deleted_gets_the_reason(create_context, tmp_path, monkeypatch):
    def delete_slowly(*arguments):
        deleted = delete_files(*arguments)
        time.sleep(0.3)
        return deleted

    monkeypatch.setattr(disk_sampler, "delete_files", delete_slowly)
    context, host = create_context(), SmallHost(tmp_path)
    with pytest.raises(LimitExceeded, match=r"the fleet deleted \./dump"):
        async with ResourceMonitor(host).watch(context):
            await wait_until(lambda: host.disk_read_count > 1)  # the sampler has its baseline
            (dump := context.workspace / "dump").write_bytes(bytes(20_000_000))
            await wait_until(lambda: not dump.exists())


@pytest.mark.parametrize(
    ("resource", "script"),
    [
        ("memory", format_python("data = b'x' * (64 << 20)\nprint(flush=True)")),
        ("processes", "for n in $(seq 30); do sleep 60 & done; echo; wait"),
    ],
)
async def test_the_largest_command_is_stopped_when_a_host_resource_is_low(
    open_monitored_launcher, create_context, tmp_path, resource, script
):
    host = SmallHost(tmp_path)
    async with open_monitored_launcher(host=host) as launcher, run_unrelated_command(launcher, create_context("other")):
        with pytest.raises(LimitExceeded, match=f"{resource} while the host had only"):
            async with launcher.spawn(["sh", "-c", script], create_context()) as process:
                await process.stdout.receive()
                capacity = getattr(host, resource)
                setattr(host, resource, replace(capacity, free=capacity.total // 20))
                await process.wait()


def test_both_process_tables_agree():
    proc, portable = (
        next(entry for entry in read_table() if entry.pid == os.getpid())
        for read_table in (table.read_proc_table, table.read_portable_table)
    )
    assert proc[:3] == portable[:3] == (os.getpid(), os.getppid(), os.getpgrp())
    assert proc.resident_size == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/system.slice/fleet.service",
            "sys/fs/cgroup/system.slice/fleet.service/memory.max": "max",
            "sys/fs/cgroup/system.slice/memory.max": "1000",
            "sys/fs/cgroup/system.slice/memory.current": "900",
            "sys/fs/cgroup/system.slice/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
            "sys/fs/cgroup/system.slice/fleet.service/pids.max": "50",
            "sys/fs/cgroup/system.slice/fleet.service/pids.current": "20",
        },
        {
            "proc/self/cgroup": "8:pids:/docker/1a\n4:memory:/docker/1a",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
            "sys/fs/cgroup/memory/memory.stat": "total_active_file 100\ntotal_inactive_file 200",
            "sys/fs/cgroup/pids/pids.max": "50",
            "sys/fs/cgroup/pids/pids.current": "20",
        },
    ],
    ids=["version 2", "version 1 in a container"],
)
def test_the_limits_of_the_fleets_own_cgroup_are_the_hosts_capacity(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    host = Host(tmp_path)
    assert (host.read_memory(), host.read_processes()) == (Capacity(1000, 400), Capacity(50, 30))
