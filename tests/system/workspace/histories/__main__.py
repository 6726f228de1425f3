"""Runs a range of random histories, prints the actions of each that fails, and ends with a summary."""

import argparse
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import structlog

from tests.system.workspace.histories.driver import run_seed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.system.workspace.histories", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, nargs="?", help="the seed after the last; without it, only START is run")
    parser.add_argument("--jobs", type=int, help="the number of processes (default: one for each core)")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="keep each seed's repositories under DIRECTORY")
    arguments = parser.parse_args()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    seeds = range(arguments.start, arguments.stop or arguments.start + 1)
    directories = [arguments.keep and arguments.keep / str(seed) for seed in seeds]
    failed_seeds, published_count = defaultdict(list), 0
    with ProcessPoolExecutor(arguments.jobs, get_context("merge_base")) as pool:
        for seed, outcome in zip(seeds, pool.map(run_seed, seeds, directories), strict=True):
            published_count += outcome.has_published
            if outcome.violated_invariant:
                failed_seeds[outcome.violated_invariant].append(seed)
            if outcome.violated_invariant or len(seeds) == 1:
                print(outcome.report, flush=True)
    print(f"{len(seeds)} seeds, {published_count} published, {sum(map(len, failed_seeds.values()))} failed")
    for invariant, failed in sorted(failed_seeds.items()):
        print(f"{len(failed):5} {invariant}: {' '.join(map(str, failed[:20]))}")
    return bool(failed_seeds)


sys.exit(main())
