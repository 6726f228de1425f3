"""Runs many seeds, and formats their results."""

import math
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from msgspec import Struct

from runtime import plugins
from runtime.settings.load import load_settings
from runtime.testing.simulation.engine import INVARIANTS, Result, run_scenario
from runtime.testing.simulation.forecast import Forecast, Load, compute_forecast
from runtime.testing.simulation.scenario import Scenario, build_fleet_scenario, build_random_scenario


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Without a fleet file, each seed draws fleets of its own."""

    file: Path | None = None
    days: float = 7
    items_per_day: float = 20
    faults: bool = True

    def build_scenario(self, seed: int) -> Scenario:
        if self.file is None:
            return build_random_scenario(seed)
        return build_fleet_scenario(
            load_settings(self.file, secrets=False), seed, self.days, self.items_per_day, self.faults
        )

    def run_seed(self, seed: int, trace: Callable[[str], object] | None = None) -> tuple[Result, float]:
        """Return the result of `seed`, and the CPU seconds that it took."""
        started_at = time.process_time()
        return run_scenario(self.build_scenario(seed), trace), time.process_time() - started_at

    def build_replay_command(self, seed: int) -> list[str]:
        """Return the command that traces `seed`."""
        words = ["--random-fleets"]
        if self.file:
            words = ["--fleet", str(self.file), "--days", f"{self.days}", "--items-per-day", f"{self.items_per_day}"]
            words += [] if self.faults else ["--no-faults"]
        return ["boardmate", "simulate", *words, "--seed", str(seed), "--trace"]


class Failure(Struct, frozen=True):
    seed: int
    violations: Sequence[str]
    replay: str


class Report(Struct, frozen=True):
    seeds: int
    cpu_seconds: float
    counts: dict[str, int]
    failures: list[Failure]
    forecasts: dict[str, Forecast]
    """By tracker."""

    @property
    def passed(self) -> bool:
        return not self.failures and all(f.requests.fits and f.writes.fits for f in self.forecasts.values())


def run_seeds(plan: Plan, seeds: range, jobs: int) -> Iterator[tuple[Result, float]]:
    if jobs == 1 or len(seeds) == 1:
        yield from map(plan.run_seed, seeds)
        return
    pool = ProcessPoolExecutor(min(jobs, len(seeds)), mp_context=get_context("spawn"))
    try:
        yield from pool.map(plan.run_seed, seeds)
    finally:
        pool.shutdown(cancel_futures=True)


def build_report(plan: Plan, timed_results: Sequence[tuple[Result, float]]) -> Report:
    results = [result for result, _ in timed_results]
    forecasts = {}
    for name, tracker in load_settings(plan.file, secrets=False).trackers.items() if plan.file else ():
        hours = range(math.ceil(plan.days * 24))
        verbs = (result.requests.get((name, hour), Counter()) for result in results for hour in hours)
        forecasts[name] = compute_forecast(verbs, plugins.load_kind("trackers", tracker.kind).quota)
    return Report(
        seeds=len(results),
        cpu_seconds=round(sum(cpu for _, cpu in timed_results), 1),
        counts=dict(sorted(sum((Counter(result.counts) for result in results), Counter[str]()).items())),
        failures=[
            Failure(r.seed, r.violations, shlex.join(plan.build_replay_command(r.seed)))
            for r in results
            if r.violations
        ],
        forecasts=forecasts,
    )


def format_report(report: Report) -> str:
    happened = ", ".join(f"{name}: {count:,}" for name, count in report.counts.items()) or "no work"
    lines = [f"Seeds: {report.seeds:,}, {happened}. CPU: {report.cpu_seconds:,} s.", ""]
    for failure in report.failures:
        lines += [f"Seed {failure.seed} FAILED", *(f"  {line}" for line in failure.violations)]
        lines += [f"  Replay: {failure.replay}", ""]
    if not report.failures:
        lines += ["All invariants held:", *(f"  {kind.number}. {kind.statement}" for kind in INVARIANTS), ""]
    for name, one in report.forecasts.items():
        lines += [f"{f'{name}, per hour':<24}{'mean':>8}{'peak':>8}{'limit':>8}"]
        lines += [
            _format_load("requests", one.requests),
            _format_load("writes", one.writes),
            *([f"  {one.note}"] * bool(one.note)),
        ]
        if not one.requests.fits:
            lines.append(f"  Raise trackers.{name}.poll_interval, or the fleet will wait for its quota.")
        if not one.writes.fits:
            lines.append("  Raise limits.lease or lower concurrency, or writes will queue.")
        lines.append("")
    return "\n".join(lines).rstrip()


def _format_load(what: str, load: Load) -> str:
    limit = f"{load.limit:>8,}  {'fits' if load.fits else 'OVER'}" if load.limit else f"{'-':>8}"
    return f"  {what:<22}{load.mean:>8,}{load.peak:>8,}{limit}"
