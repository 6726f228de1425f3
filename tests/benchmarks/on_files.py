"""The rows that are measured on a local board, where Lorenz can run too."""

import random
import statistics
import time

from tests.benchmarks.fixtures import Scratch, measure_baseline, measure_single_run_baseline
from tests.benchmarks.report import Row, format_duration
from tests.benchmarks.runtimes import Boardmate, Lorenz

BOARD_SIZE = 10_000
FIRST_NEW_NUMBER = 2 * BOARD_SIZE
"""The number of the first new item, above those that status issues get."""


def benchmark_drain(count=1000):
    def measure_runtime(runtime):
        with Scratch() as scratch:
            scratch.write_items(count)
            process = runtime(scratch, 16).launch_process()
            scratch.wait_for_events("prompt", count)
            scratch.wait_for_text(range(1, count + 1), "status: Done")
            elapsed, cpu = time.time() - process.start_time, process.read_cpu_seconds() / count
            operations = f"{process.read_context_switch_count() / count:.0f} context switches"
            if runtime is Boardmate:
                assert len(scratch.list_events("prompt")) == count, "an item was prompted twice"
                operations = f"{process.fetch_commit_count() / count:.1f} commits, {operations}"
            return elapsed, cpu, operations

    before = measure_baseline(count)
    elapsed, cpu, operations = measure_runtime(Boardmate)
    baseline = min(before, measure_baseline(count))
    lorenz = Lorenz.find_program() and measure_runtime(Lorenz)
    yield Row(
        f"Drain {count:,} local items, 16 at once, start-up included",
        _format_ratio(elapsed, baseline),
        format_duration(baseline),
        _format_ratio(lorenz[0], baseline) if lorenz else "",
        "2x the floor or less; aim for 1.5x",
        elapsed <= 2 * baseline,
    )
    yield Row(
        "That drain, beside Lorenz",
        f"{lorenz[0] / elapsed:.1f}x as fast" if lorenz else "not measured: no `lorenz` is on PATH",
        "",
        format_duration(lorenz[0]) if lorenz else "",
        "4x as fast",
        lorenz[0] >= 4 * elapsed if lorenz else None,
    )
    yield Row(
        "Runtime CPU per item in that drain",
        format_duration(cpu),
        "",
        format_duration(lorenz[1]) if lorenz else "",
        "",
        None,
    )
    yield Row("Operations per item in that drain", operations, "", lorenz[2] if lorenz else "", "", None)


def benchmark_reaction():
    def measure_delays(scratch, count):
        rng = random.Random(1)
        for number in range(FIRST_NEW_NUMBER, FIRST_NEW_NUMBER + count):
            time.sleep(rng.uniform(0.2, 0.5))
            prompt_count, creation_time = len(scratch.list_events("prompt")), time.time()
            scratch.write_item(number)
            while (
                prompt := scratch.wait_for_events("prompt", prompt_count + 1)[prompt_count]
            ).item != f"BOARD-{number}":
                prompt_count += 1
            yield prompt.at - creation_time

    baseline, lorenz = measure_single_run_baseline(), ""
    with _create_finished_board() as scratch:
        Boardmate(scratch).launch_process().wait_until_ready()
        delay = statistics.median(measure_delays(scratch, 21))
    if Lorenz.find_program():
        with _create_finished_board() as scratch:
            Lorenz(scratch, poll_ms=100).launch_process().wait_until_ready()
            lorenz = f"{_format_ratio(statistics.median(measure_delays(scratch, 5)), baseline)} at a 100 ms poll"
    label = f"New item to prompt, {BOARD_SIZE:,} finished items on the board, median"
    yield Row(
        label,
        _format_ratio(delay, baseline),
        format_duration(baseline),
        lorenz,
        "4x or less, with defaults",
        delay <= 4 * baseline,
    )


def benchmark_idle(window=30):
    """`window` is a multiple of both runtimes' default poll intervals. They idle concurrently, on separate boards."""
    with _create_finished_board() as scratch, _create_finished_board() as other:
        processes = [Boardmate(scratch).launch_process()]
        if Lorenz.find_program():
            other.write_item(FIRST_NEW_NUMBER)
            processes.append(Lorenz(other).launch_process())
            other.wait_for_text([FIRST_NEW_NUMBER], "status: Done")
            processes[1].wait_until_idle()
        processes[0].wait_until_ready()
        before = [process.read_cpu_seconds() for process in processes]
        time.sleep(window)
        boardmate, *lorenz = [
            (process.read_cpu_seconds() - cpu_seconds) * 60 / window
            for process, cpu_seconds in zip(processes, before, strict=True)
        ]
    lorenz = "".join(f"{cpu_seconds:.2f} s a minute" for cpu_seconds in lorenz)
    yield Row(
        "Idle CPU on that board, with defaults",
        f"{boardmate:.2f} s a minute",
        "",
        lorenz,
        "0.3 s or less",
        boardmate <= 0.3,
    )


def benchmark_memory(agents=200):
    """Most of the items are an open backlog, and each agent gets one to work."""

    def measure_peak_mb(runtime, items, offered, **options):
        with Scratch() as scratch:
            scratch.write_items(offered)
            scratch.write_items(items - offered, first=offered + 1, status="Backlog", labels=())
            process = runtime(scratch, **options).launch_process()
            scratch.wait_for_text(range(1, offered + 1), "status: Done")
            process.wait_until_idle()
            return process.read_peak_mb()

    boardmate = measure_peak_mb(Boardmate, BOARD_SIZE, agents, agents={f"A{number}": {} for number in range(agents)})
    yield Row(
        f"Peak memory, {agents} agents and {BOARD_SIZE:,} open items",
        f"{boardmate:.0f} MB",
        f"{measure_peak_mb(Boardmate, 1, 1):.0f} MB for one of each",
        f"{measure_peak_mb(Lorenz, BOARD_SIZE, 8):.0f} MB for one identity" if Lorenz.find_program() else "",
        "150 MB or less",
        boardmate <= 150,
    )


def benchmark_restart(run_count=8):
    def measure_runtime(runtime):
        with _create_finished_board("hang") as scratch:
            scratch.write_items(run_count, first=FIRST_NEW_NUMBER)
            return measure_restart(scratch, runtime(scratch), run_count)

    boardmate, met = measure_runtime(Boardmate)
    yield Row(
        f"Restart after kill -9 to {run_count} runs resumed, {BOARD_SIZE:,} local items",
        boardmate,
        format_duration(measure_baseline(run_count)),
        measure_runtime(Lorenz)[0] if Lorenz.find_program() else "",
        "under 3 s, no duplicate",
        met,
    )


def measure_restart(scratch, runtime, run_count):
    """Kill and restart `runtime`, and return the result's text and whether it meets the goal.

    A duplicate is an agent that is prompted while another agent on the same item is alive.
    """
    runtime.launch_process()
    scratch.wait_for_events("hanging", run_count)
    runtime.wait_until_idle()
    runtime.kill_process()
    runtime.launch_process()
    elapsed = scratch.wait_for_events("hanging", 2 * run_count)[-1].at - runtime.start_time
    cpu = runtime.read_cpu_seconds()
    runtime.wait_until_idle()
    duplicate_count = len(scratch.list_events("duplicate"))
    return (
        f"{format_duration(elapsed)} ({format_duration(cpu)} of CPU), {duplicate_count or 'no'} duplicates",
        elapsed < 3 and not duplicate_count,
    )


def _create_finished_board(mode="finish"):
    scratch = Scratch(mode)
    scratch.write_items(BOARD_SIZE, status="Done", labels=())
    return scratch


def _format_ratio(seconds, baseline):
    return f"{seconds / baseline:.1f}x the floor ({format_duration(seconds)})"
