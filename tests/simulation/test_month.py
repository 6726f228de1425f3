"""Memory and state stay flat while work keeps coming, except for a bounded result of each item."""

import gc
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from statistics import fmean
from types import BuiltinFunctionType, FunctionType, ModuleType

import pytest

from runtime.settings.load import parse_settings
from runtime.testing.simulation import build_fleet_scenario, run_scenario
from runtime.testing.simulation.board import ObservedBoard
from runtime.testing.simulation.environment import Environment
from runtime.testing.simulation.host import FaultyClient, Host

FLEET = """
keep = "3d"
[trackers.main]
kind = "memory"
reviewer = "reviewer"
poll_interval = "10m"
sweep_interval = "6h"
[repos.app]
url = "https://git.example.org/acme/app.git"
forge = "main"
[executors.agent]
kind = "command"
command = ["true"]
[agents.IMP]
[limits]
lease = "2h"
"""
LEDGER_TABLES = ("results", "charges", "endings")
MAX_LEDGER_BYTES_PER_ITEM = 2500
SHARED = (type, ModuleType, BuiltinFunctionType, Environment, Host, FaultyClient, ObservedBoard)


def measure_memory(fleet, machine):
    """The bytes that can be reached from the fleet, actors included, without going through the simulated world."""
    seen, stack, size = {id(machine)}, [fleet], 0
    while stack:
        value = stack.pop()
        if id(value) in seen or isinstance(value, SHARED) or type(value).__module__.startswith("trio"):
            continue
        seen.add(id(value))
        size += sys.getsizeof(value)
        stack += (value.__closure__ or ()) if isinstance(value, FunctionType) else gc.get_referents(value)
    return size


def measure_database(connection):
    pages, free, size = (
        connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size


def measure_state(connection):
    """Return the bytes outside the results ledger, and the ledger's bytes for each item in it."""
    with closing(sqlite3.connect(":memory:")) as copy:
        connection.backup(copy)
        total, (item_count,) = measure_database(copy), copy.execute("SELECT count(*) FROM results").fetchone()
        copy.executescript("".join(f"DROP TABLE {name};" for name in LEDGER_TABLES))
        return measure_database(copy), (total - measure_database(copy)) // item_count


@pytest.mark.timeout(900)
@pytest.mark.soak
@pytest.mark.parametrize("standby", [False, True])
def test_a_month_leaves_memory_and_state_flat(standby):
    scenario = build_fleet_scenario(
        parse_settings(FLEET, "fleet.toml", {}), seed=1, days=30, items_per_day=12, faults=False
    )
    scenario = replace(scenario, run_time=10, fleets=scenario.fleets * (1 + standby))
    days = []

    def record_sizes(environment, hosts):
        host = next(host for host in hosts if host.fleet.leadership.is_owner("IMP") != standby)
        days.append((measure_memory(host.fleet, host.machine), *measure_state(host.database.reader)))

    result = run_scenario(scenario, daily=record_sizes)
    assert not result.violations
    assert result.counts["runs"] > 360
    assert days[-1][2] < MAX_LEDGER_BYTES_PER_ITEM
    for name, sizes in zip(("memory", "state", "ledger per item"), zip(*days, strict=True), strict=True):
        print(name, "in kB, by day:", *(size // 1000 for size in sizes))
        assert fmean(sizes[-10:]) < 1.15 * fmean(sizes[5:15]), name
