"""A real fleet in this process, on asyncio and real time, with scripted agents and short intervals."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from time import time

import anyio
import msgspec

from runtime import plugins
from runtime.app.fleet import RuntimeOverrides, open_fleet, run_fleet
from runtime.control.fleet import Fleet
from runtime.settings.load import parse_settings
from runtime.state.store.database import InProcessDatabase
from runtime.testing.scripted import Machine


@dataclass
class RunningFleet:
    fleet: Fleet
    crashes: list

    @property
    def board(self):
        return self.fleet.boards["main"]

    async def wait_until(self, condition, timeout=60):
        with anyio.move_on_after(timeout):
            while not (value := condition()):
                assert not self.crashes
                await anyio.sleep(0.03)
            return value
        jobs = [(job.key, job.phase, job.reason) for job in self.fleet.jobs]
        state = f"{jobs}, {list(self.board.writes)} and {self.board.problems}"
        raise AssertionError(f"Timed out after {timeout} s, with {state}")

    async def wait_until_idle(self):
        """Wait until the fleet has processed the board's current state and sent the resulting writes."""
        for _ in range(3):
            await self.board.wait_for_poll()
            await self.board.writes.wait_until_empty()
            await anyio.sleep(0.05)


@asynccontextmanager
async def start_fleet(directory, tracker, script, database=None, start_timeout=60, **tables):
    """Run a fleet with the tracker `main` and the agent IMP. Pass the same `database` again to simulate a restart."""
    tables = {
        "trackers": {"main": {"poll_interval": "100ms", **tracker}},
        "executors": {"script": {"kind": "scripted"}},
        "agents": {"IMP": {}},
        **tables,
    }
    provider, machine, crashes = plugins.load_kind("trackers", tracker["kind"]), Machine(script), []
    traits = provider.traits
    fast_traits = msgspec.structs.replace(traits, settle=min(traits.settle, 0.05), lag=min(traits.lag, 0.05))
    with (
        plugins.registered("trackers", tracker["kind"], replace(provider, traits=fast_traits)),
        plugins.registered("executors", "scripted", script.provider(lambda _: machine)),
    ):
        settings = parse_settings(msgspec.toml.encode(tables).decode(), directory / "fleet.toml", {})
        overrides = RuntimeOverrides(database=database or InProcessDatabase(), instance="one", now=time)
        async with open_fleet(settings, None, overrides) as fleet, anyio.create_task_group() as tasks:
            tasks.start_soon(run_fleet, fleet, crashes.append)
            running_fleet = RunningFleet(fleet, crashes)
            await running_fleet.wait_until(fleet.ready.is_set, start_timeout)
            yield running_fleet
            fleet.stop.set()
    assert not crashes
    assert not list(fleet.store.failed)
