"""What the pool adds to a run, and how many runs one coordinator sustains: `python -m tests.benchmarks.pool [RUNS]`.

Temporal, the coordinator, the runners and the scripted agents are real processes on this machine, on a local board.
"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import psutil

from tests.adapters.pool.cluster import TOKEN, Runner, Temporal, build_pool_tables
from tests.support.fleets import FleetProcess, wait_until
from tests.support.scripted_agent import ScriptedAgent, call_finish, send_text, sleep_until_cancelled

SEQUENTIAL_RUN_COUNT, RUNNER_COUNT, SAMPLE_SECONDS = 30, 3, 15
ITEM = "---\nstatus: Todo\nlabels: [agent/ready]\n---\n# A task\n"


class Deployment:
    def __init__(self, stack, directory, temporal, concurrency, runners):
        self.agent, self.item_count = ScriptedAgent(directory / "agent"), 0
        executor = "pool" if runners else "agent"
        tables = build_pool_tables(temporal, self.agent.build_executor_table(), directory.name, token=TOKEN)
        agents = {"IMP": {"executor": executor, "concurrency": concurrency}}
        self.fleet = FleetProcess(
            directory / "fleet", {"kind": "local"}, None, agents, concurrency=concurrency, **tables
        )
        self.board = self.fleet.directory / "board"
        self.board.mkdir()
        self.runners = [Runner(self.fleet, n, -(-concurrency // runners)) for n in range(runners)]
        for program in (*self.runners, self.fleet):
            stack.callback(program.kill)
            program.start()
        wait_until(lambda: "on duty" in self.fleet.read_output())

    def add_items(self, count):
        for _ in range(count):
            self.item_count += 1
            (self.board / f"BOARD-{1000 + self.item_count}.md").write_text(ITEM)

    def wait_until_done(self):
        wait_until(lambda: self.fleet.read_output().count('"done: ') >= self.item_count, 900)


def get_cpu_seconds(programs):
    return sum(sum(psutil.Process(program.process.pid).cpu_times()[:2]) for program in programs)


def get_memory_mb(programs):
    return sum(psutil.Process(program.process.pid).memory_info().rss for program in programs) / 2**20


def measure_sequential_runs(directory, temporal, runners):
    """With one run at a time, the time from one agent's start to the next is all that a run costs."""
    with ExitStack() as stack:
        deployment = Deployment(stack, directory, temporal, 1, runners)
        deployment.add_items(3)
        deployment.wait_until_done()
        components = {"coordinator": [deployment.fleet], "runner": deployment.runners, "Temporal": [temporal]}
        before = {name: get_cpu_seconds(programs) for name, programs in components.items()}
        deployment.add_items(SEQUENTIAL_RUN_COUNT)
        deployment.wait_until_done()
        starts = [event["time"] for event in deployment.agent.list_events(event="start")][3:]
        median = statistics.median(b - a for a, b in pairwise(starts)) * 1000
        used = [
            f"{name} {(get_cpu_seconds(components[name]) - before[name]) / SEQUENTIAL_RUN_COUNT * 1000:.0f}"
            for name in components
        ]
        used = ", ".join(used if runners else used[:1])
        print(f"{'pool' if runners else 'local'}: median {median:.0f} ms a run; CPU ms a run: {used}")
        return median


def measure_concurrent_runs(directory, temporal, count):
    with ExitStack() as stack:
        deployment = Deployment(stack, directory, temporal, count, RUNNER_COUNT)
        components = {"coordinator": [deployment.fleet], "runners": deployment.runners, "Temporal": [temporal]}
        idle_memory = {name: get_memory_mb(programs) for name, programs in components.items()}
        # Each prints a line a second, until a comment interrupts it.
        deployment.agent.set_plan("*", [send_text("Working on it.\n"), sleep_until_cancelled(1)] * 900, [call_finish()])
        started_at = time.monotonic()
        deployment.add_items(count)
        wait_until(lambda: len(list(deployment.agent.directory.glob("*.agent-log"))) == count, 600)
        wait_until(lambda: len(deployment.agent.list_prompts()) == count, 600)
        print(f"{count} runs were active after {time.monotonic() - started_at:.1f} s, each printing a line a second")
        before = {name: get_cpu_seconds(programs) for name, programs in components.items()}
        time.sleep(SAMPLE_SECONDS)
        for name, programs in components.items():
            core_share, now = (get_cpu_seconds(programs) - before[name]) / SAMPLE_SECONDS, get_memory_mb(programs)
            each = f"{core_share / count * 1000:.2f} ms of CPU a second and {(now - idle_memory[name]) / count:.2f} MB"
            print(f"  {name}: {core_share:.0%} of a core, {now:.0f} MB; for each run, {each}")
        assert len(deployment.agent.list_events(event="start")) == count and not deployment.agent.list_events(
            event="exit"
        )
        for number in range(count):
            with (deployment.board / f"BOARD-{1001 + number}.md").open("a") as item:
                item.write("\n/imp wrap up\n")
        deployment.wait_until_done()
        assert Counter(event["item"] for event in deployment.agent.list_events(event="start")).most_common(1)[0][1] == 1
        print(f"  each was done once; {deployment.fleet.read_output().count('is attached again')} links reconnected")


def measure_failover(directory, temporal):
    with ExitStack() as stack:
        deployment = Deployment(stack, directory, temporal, 1, 2)
        deployment.agent.set_plan("*", [sleep_until_cancelled()], [call_finish()])
        deployment.add_items(1)
        (prompt,) = wait_until(deployment.agent.list_prompts)
        started_at = time.time()
        next(runner for runner in deployment.runners if runner.has_prompt(prompt)).kill()
        deployment.wait_until_done()
        print(f"a dead runner's work moved in {deployment.agent.list_prompts()[1]['time'] - started_at:.1f} s")


def main(count=200):
    print(f"{psutil.cpu_count()} cores, load {psutil.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory(prefix="pool-") as name, ExitStack() as stack:
        directory = Path(name)
        temporal = Temporal(directory / "temporal")
        stack.callback(temporal.kill)
        temporal.start()
        local, pool = (
            measure_sequential_runs(directory / "local", temporal, 0),
            measure_sequential_runs(directory / "pool", temporal, 1),
        )
        print(f"added: {pool - local:.0f} ms a run")
        measure_concurrent_runs(directory / "concurrent", temporal, count)
        measure_failover(directory / "failover", temporal)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
