"""The nine invariants, over drawn fleets and faults."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest

from runtime.testing.simulation import Faults, build_random_scenario, run_scenario
from runtime.testing.simulation.report import Plan

SEEDS, SOAK_SEEDS, PER_CASE = 20, 400, 10
FIRST_SEEDS = [
    pytest.param(first, marks=[pytest.mark.soak] if first >= SEEDS else []) for first in range(0, SOAK_SEEDS, PER_CASE)
]


@pytest.mark.parametrize("first", FIRST_SEEDS)
def test_the_invariants_hold(first):
    for seed in range(first, first + PER_CASE):
        violations = run_scenario(build_random_scenario(seed)).violations
        assert not violations, f"Replay: {' '.join(Plan().build_replay_command(seed))}"


@pytest.mark.parametrize("seed", [500356, 710028, 2000724, 3000258, 3000403, 4002313, 4002937, 7000244, 7002678])
def test_a_seed_that_once_failed_holds(seed):
    assert not run_scenario(build_random_scenario(seed, may_merge=False, may_plan=False)).violations


@pytest.mark.parametrize("seed", [8003368, 8004019, 9000519, 10002393, 10003741, 10006685])
def test_a_seed_with_merging_that_once_failed_holds(seed):
    assert not run_scenario(build_random_scenario(seed, may_plan=False)).violations


@pytest.mark.parametrize("seed", [11000104, 12000158, 12000409])
def test_a_seed_of_the_full_scenario_that_once_failed_holds(seed):
    assert not run_scenario(build_random_scenario(seed)).violations


def test_a_seed_replays_exactly_in_new_processes_whatever_their_hash_order():
    seeds = [
        seed
        for seed in range(100)
        if len(build_random_scenario(seed).fleets) == 3 and build_random_scenario(seed).faults.crash_every
    ][:2]
    digests = f"(run_scenario(build_random_scenario(seed)).digest for seed in {seeds[::-1]})"
    code = f"from runtime.testing.simulation import *; print(*{digests})"
    local = [run_scenario(build_random_scenario(seed), trace=lambda line: None).digest for seed in seeds]
    assert len(set(local)) == 2
    for hash_seed in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        child = subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, check=True, text=True
        )
        assert child.stdout.split() == local[::-1]


@cache
def find_single_item_scenario():
    """One fleet and one item, with a question, its answer and a merged pull request."""
    scenarios = (build_random_scenario(seed, may_merge=False, may_plan=False) for seed in range(500))
    for plain in filter(lambda scenario: scenario.fleets[0].repos, scenarios):
        short = replace(
            plain, fleets=plain.fleets[:1], faults=Faults(), items=1, duration=100, person_interval=20, run_time=3
        )
        lines = []
        run_scenario(short, lines.append)
        if all(text in "".join(lines) for text in ("a person answered", "was merged")):
            return short
    raise AssertionError("No seed has a question and a merge.")


def crash_at_each_step(lost_state, stride):
    scenario = find_single_item_scenario()
    crashes = 0
    for step in range(1, run_scenario(scenario).steps, stride):
        result = run_scenario(replace(scenario, faults=Faults(crash_at=step, lost_state=lost_state)))
        assert not result.violations, f"Seed {scenario.seed}, with a crash at step {step}"
        crashes += result.counts["lost state folders" if lost_state else "crashes"]
    assert crashes > 100 // stride


@pytest.mark.parametrize("lost_state", [0, 1])
def test_a_crash_at_every_twentieth_step(lost_state):
    crash_at_each_step(lost_state, 20)


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("lost_state", [0, 1])
def test_a_crash_at_every_step(lost_state):
    crash_at_each_step(lost_state, 1)
