"""Cost does not grow with the board. It is measured in function calls, which do not depend on the machine's load."""

import cProfile
import pstats
import subprocess
import sys

import anyio

from runtime.domain.model.items import Blocker
from runtime.testing.harness import virtual
from tests.benchmarks import on_files
from tests.benchmarks.runtimes import Lorenz


async def count_calls_for_comments(harness, item, count, interval):
    with cProfile.Profile() as profile:
        for number in range(count):
            harness.board.say(item, f"Remark {number}.")
            await anyio.sleep(interval)
        await anyio.sleep(10)
    return pstats.Stats(profile).total_calls


@virtual
async def test_the_cost_of_a_comment_is_independent_of_thread_length(harness):
    await harness.start()
    harness.script.plan("*", lambda turn: turn.work(86400))
    item = harness.offer()
    await harness.until(harness.script.prompts)
    baseline_calls = await count_calls_for_comments(harness, item, 10, 5)
    for number in range(1000):
        harness.board.say(item, f"Chatter {number}.")
    await anyio.sleep(30)
    assert await count_calls_for_comments(harness, item, 10, 5) < 1.5 * baseline_calls
    harness.board.say(item, "/imp Stop and read.")
    await harness.until(lambda: len(harness.script.prompts()) > 1)


@virtual
async def test_a_restart_counts_the_backlog_without_loading_it(harness):
    board = harness.board
    backlog = [board.create("Some day", labels=["area/web"]).id for _ in range(600)]
    assigned = board.create("Mine", assignees=["ann"]).id
    blocked = board.create("Later", blocked_by=(Blocker(backlog[0]),)).id
    offered = board.create("Not for IMP", labels=["Agent/Ready"]).id
    member = await harness.start('[agents.IMP]\nlabels = ["area/api"]')
    await harness.until(lambda: member.fleet.leadership.is_owner("IMP"))
    await member.kill()
    mirror = (await member.start()).fleet.boards["main"].mirror
    (status,) = board.find("Status", open=True)[:1]
    assert {entry.item.id for entry in await mirror.list_tracked_items()} == {assigned, blocked, offered, status.id}
    assert (mirror.count_by_state["other"], mirror.count_by_state["ready"]) == (602, 1)
    scanned = [entry.item.id async for entries in mirror.scan_items(only_open=True) for entry in entries]
    assert len(scanned) == len(set(scanned)) >= 604


def test_the_drain_benchmark_runs(monkeypatch):
    monkeypatch.setattr(Lorenz, "find_program", lambda: None)
    drain, beside_lorenz, cpu, operations = on_files.benchmark_drain(count=3)
    assert "x the floor" in drain.boardmate
    assert beside_lorenz.met is None
    assert cpu.boardmate.endswith("s")
    assert float(operations.boardmate.partition(" commits, ")[0]) > 0


def test_the_benchmarks_can_be_imported():
    assert "gateway" in subprocess.check_output([sys.executable, "-m", "tests.benchmarks", "--help"], text=True)
