"""Compares Boardmate with a baseline and with its peers, and prints a Markdown table. It needs Linux."""

import argparse
from contextlib import ExitStack
from functools import cache

from tests.benchmarks import (
    gateway,
    messaging,
    on_files,
    on_gitea,
    publishing,
    real_agent,
    renewals,
    report,
    warm_start,
    wide,
)
from tests.support.gitea import run_gitea

GITEA_BENCHMARKS = (
    on_gitea.benchmark_polls,
    on_gitea.benchmark_requests,
    on_gitea.benchmark_recovery,
    on_gitea.benchmark_webhook,
)
LOCAL_BENCHMARKS = (
    on_files.benchmark_drain,
    on_files.benchmark_reaction,
    on_files.benchmark_idle,
    on_files.benchmark_memory,
    on_files.benchmark_restart,
)
OTHER_BENCHMARKS = (
    warm_start.benchmark_warm_start,
    messaging.benchmark_messages,
    publishing.benchmark_publishing,
    gateway.benchmark_gateway,
    real_agent.benchmark_real_agent,
    renewals.benchmark_renewals,
)
BENCHMARKS = {
    benchmark.__name__.removeprefix("benchmark_"): benchmark
    for benchmark in (*LOCAL_BENCHMARKS, *GITEA_BENCHMARKS, *OTHER_BENCHMARKS)
}


def generate_rows(names, get_gitea):
    for benchmark in map(BENCHMARKS.get, names):
        rows = benchmark(get_gitea()) if benchmark in GITEA_BENCHMARKS else benchmark()
        yield from map(report.Row.format_cells, rows)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    usage = f"any of {', '.join(BENCHMARKS)} (the default is all); or wide, then any of {', '.join(wide.JOBS)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=usage)
    names = parser.parse_args().names
    available, headings, rows = BENCHMARKS, report.HEADINGS, generate_rows
    if names[:1] == ["wide"]:
        available, headings, rows, names = wide.JOBS, wide.HEADINGS, wide.generate_rows, names[1:]
    if unknown := [name for name in names if name not in available]:
        parser.error(f"there is no benchmark {unknown[0]}; name {usage}")
    with ExitStack() as stack:
        report.print_table(headings, rows(names or available, cache(lambda: stack.enter_context(run_gitea()))))


main()
