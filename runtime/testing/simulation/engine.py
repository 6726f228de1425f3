"""Runs a scenario: a phase of work and faults, then a recovery phase in which every invariant must be met."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import anyio
import structlog

from runtime import plugins
from runtime.domain.ports.tracker import Client, Connection, Provider
from runtime.domain.rules import budgets
from runtime.testing.clock import run_on_virtual_clock
from runtime.testing.scripted import Script
from runtime.testing.simulation.accounts import Budgets, Cycles
from runtime.testing.simulation.agents import Agents
from runtime.testing.simulation.environment import Environment
from runtime.testing.simulation.host import HOST, AtomicFaultyClient, FaultyClient, FaultyOrganisationClient, Host
from runtime.testing.simulation.invariants import Comments, Holds, Invariant, Parked, Quiescence, SingleDelivery
from runtime.testing.simulation.merges import Merges
from runtime.testing.simulation.people import People
from runtime.testing.simulation.plans import Plans
from runtime.testing.simulation.scenario import Scenario

INVARIANTS: tuple[type[Invariant], ...] = (
    SingleDelivery,
    Comments,
    Holds,
    Parked,
    Cycles,
    Budgets,
    Quiescence,
    Merges,
    Plans,
)
PROGRESS_TIMEOUT = 3600
"""Seconds, in addition to a few leases and runs, for which outstanding work may make no progress."""
MAX_RECOVERY_TIME = 60 * budgets.DAY
Probe = Callable[[Environment, Sequence[Host]], object]


@dataclass(frozen=True, kw_only=True)
class Result:
    seed: int
    violations: Sequence[str]
    digest: str
    """A digest of all events and their times. A replay has the same one."""
    counts: Mapping[str, int]
    requests: Mapping[tuple[str, int], Counter[str]]
    """The first fleet's request counts, by tracker and hour, if the fault phase lasted at least an hour."""
    steps: int
    """At how many points the first fleet could have crashed."""


def run_scenario(
    scenario: Scenario, trace: Callable[[str], object] | None = None, daily: Probe | None = None
) -> Result:
    """`trace` receives a line for each event. `daily` is called at the end of each day of the fault phase."""

    async def main() -> Result:
        environment = Environment(scenario, trace)
        with TemporaryDirectory() as directory, _redirect_logs(environment), _register_kinds(scenario):
            hosts = [
                Host(environment, number, fleet, Path(directory)) for number, fleet in enumerate(scenario.fleets, 1)
            ]
            for host in hosts:
                host.machine.script.plan("*", Agents(host).run_turn)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_Simulation(environment, hosts, daily).run_phases)
                await environment.finished.wait()
                violations, digest = list(environment.violations), environment.get_digest()
                tasks.cancel_scope.cancel()
            for host in hosts:
                host.database.reader.close()
        return Result(
            seed=scenario.seed,
            violations=violations,
            digest=digest,
            counts=environment.counts,
            requests=dict(environment.requests) if scenario.duration >= 3600 else {},
            steps=hosts[0].steps,
        )

    return run_on_virtual_clock(main, scenario.seed)


class _Simulation:
    def __init__(self, environment: Environment, hosts: Sequence[Host], daily: Probe | None) -> None:
        self._environment, self._hosts, self._daily = environment, hosts, daily
        self._random, self._people = environment.create_random("storm"), People(environment)
        self._invariants = [kind(environment) for kind in INVARIANTS]
        self._lease = max(agent.limits.lease for agent in environment.agents.values())
        environment.observers += [invariant.observe_event for invariant in self._invariants]

    async def run_phases(self) -> None:
        environment, teams = self._environment, dict[frozenset[str], list[Host]]()
        async with anyio.create_task_group() as tasks:
            for host in self._hosts:
                team = teams.setdefault(frozenset(host.settings.agents), [])
                tasks.start_soon(host.keep_running, self._random.choice([0, 0, 30, 300]) if team else 0)
                team.append(host)
            await anyio.sleep(5)  # a new fleet does not answer comments from before its first start
            await self._run_fault_phase()
            for team in teams.values():
                if len(team) > 1 and self._random.random() < 0.5:  # one never comes back, if it is down now
                    self._random.choice(team).retired = True
            for host in self._hosts:
                host.end_downtime()
            self._people.end_blockers()
            if await self._run_recovery_phase() and self._people.unblock_all():
                await self._run_recovery_phase()
            environment.finished.set()

    async def _run_fault_phase(self) -> None:
        environment, faults = self._environment, self._environment.scenario.faults
        environment.are_faults_active = True
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._people.offer_items, tasks)
            tasks.start_soon(self._repeat_randomly, faults.crash_every / len(self._hosts), self._inject_crash)
            tasks.start_soon(self._repeat_randomly, faults.outage_every, self._inject_outage)
            tasks.start_soon(self._repeat_randomly, faults.partial_outage_every, self._inject_partial_outage)
            days, remainder = divmod(environment.scenario.duration, budgets.DAY)
            for _ in range(int(days)):
                await anyio.sleep(budgets.DAY)
                if self._daily:
                    self._daily(environment, self._hosts)
            await anyio.sleep(remainder)
            tasks.cancel_scope.cancel()
        environment.are_faults_active = False
        environment.trace_event("", "the faults stop")

    async def _repeat_randomly(self, mean: float, inject_fault: Callable[[], None]) -> None:
        while mean:
            await anyio.sleep(self._random.expovariate(1 / mean))
            inject_fault()

    def _inject_crash(self) -> None:
        host = self._random.choice(self._hosts)
        if self._random.random() < 0.15:
            host.stop()
        else:
            host.schedule_crash()

    def _inject_outage(self) -> None:
        """Disconnect every host, or one, from the trackers."""
        environment, length = self._environment, self._random.uniform(0, 2 * self._lease)
        environment.counts["outages"] += 1
        for host in self._random.choice([self._hosts, [self._random.choice(self._hosts)]]):
            environment.trace_event(host.instance, f"is cut off for {length:.0f} s")
            host.cut_off_until = environment.now() + length

    def _inject_partial_outage(self) -> None:
        """Make one host's heartbeats fail, or its edits of comments, or both, while its other requests succeed."""
        environment, host = self._environment, self._random.choice(self._hosts)
        writes, length = (
            self._random.choice(["heartbeats", "edits", "renewals"]),
            self._random.uniform(0, 2 * self._lease),
        )
        environment.counts["partial outages"] += 1
        environment.trace_event(host.instance, f"cannot write {writes} for {length:.0f} s")
        if writes != "edits":
            host.status_fails_until = environment.now() + length
        if writes != "heartbeats":
            host.edits_fail_until = environment.now() + length

    async def _run_recovery_phase(self) -> bool:
        """Return True once nothing is outstanding at two consecutive checks, which lets a duplicate write show."""
        environment, scenario = self._environment, self._environment.scenario
        interval = 2 * max(tracker.poll_interval for fleet in scenario.fleets for tracker in fleet.trackers.values())
        interval, timeout = (
            max(interval, scenario.run_time),
            PROGRESS_TIMEOUT + 4 * self._lease + 60 * scenario.run_time,
        )
        started_at = progressed_at = environment.now()
        before: list[tuple[Invariant, str]] | None = None
        while environment.now() - progressed_at < timeout and environment.now() - started_at < MAX_RECOVERY_TIME:
            await anyio.sleep(max(interval, (environment.now() - progressed_at) / 8))
            outstanding = [
                (invariant, what) for invariant in self._invariants for what in invariant.iterate_outstanding()
            ]
            if not outstanding and before == []:
                return True
            if outstanding != before:
                before, progressed_at = outstanding, environment.now()
            if outstanding and environment.now() - progressed_at > self._lease and await self._skip_to_midnight():
                progressed_at = (
                    environment.now() if environment.now() - started_at < 20 * budgets.DAY else progressed_at
                )
        for invariant, what in before or ():
            invariant.report_violation(what)
        return False

    async def _skip_to_midnight(self) -> bool:
        """If a daily budget is spent, stop the fleets until midnight, which costs no CPU, and return True."""
        environment = self._environment
        fleets = [host.fleet for host in self._hosts if host.fleet]
        if not any(
            f.leadership.is_owner(name) and f.find_exhausted_daily_budget(name, starting=True)
            for f in fleets
            for name in f.settings.agents
        ):
            return False
        wait = budgets.get_seconds_to_midnight(environment.now()) + environment.scenario.faults.skew + 1
        for host in self._hosts:
            host.stop(wait)
        await anyio.sleep(wait + self._lease)
        return True


@contextmanager
def _register_kinds(scenario: Scenario) -> Iterator[None]:
    @asynccontextmanager
    async def connect(connection: Connection[Any]) -> AsyncIterator[Client]:
        host = HOST.get()
        kind = AtomicFaultyClient if connection.name in host.environment.scenario.atomic else FaultyClient
        yield (FaultyOrganisationClient if host.environment.boards[connection.name].repositories else kind)(
            host, connection
        )

    with ExitStack() as stack:
        stack.enter_context(
            plugins.registered("executors", "scripted", Script().provider(lambda _: HOST.get().machine))
        )
        for name, traits in scenario.traits.items():
            provider = Provider(kind=f"simulated {name}", connect=connect, traits=traits)
            stack.enter_context(plugins.registered("trackers", provider.kind, provider))
        yield


@contextmanager
def _redirect_logs(environment: Environment) -> Iterator[None]:
    """The fleets' logs go to the trace, if there is one."""

    def trace_log_event(logger: object, level: str, event: MutableMapping[str, Any]) -> NoReturn:
        if environment.trace:
            subject = " ".join(str(event[name]) for name in ("agent", "item") if name in event)
            environment.trace(
                f"{environment.get_elapsed_time():10.3f}  {HOST.get().instance:<9} logs {subject} {event['event']!r}"
            )
        raise structlog.DropEvent

    before = structlog.get_config()
    structlog.configure(processors=[trace_log_event], cache_logger_on_first_use=False)
    try:
        yield
    finally:
        structlog.configure(**before)
