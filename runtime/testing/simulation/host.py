"""One machine: a fleet that restarts after a crash, its state directory, and its faulty tracker clients."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from runtime.app.fleet import RuntimeOverrides, open_fleet, run_fleet
from runtime.control.fleet import Fleet
from runtime.domain.errors import RateLimited, SettingsError, Unavailable
from runtime.domain.model.items import Change, Comment, Item, Thread
from runtime.domain.model.settings import MemorySettings, Settings
from runtime.domain.ports.tracker import Changes, Connection
from runtime.state.store.database import InProcessDatabase, Parameters
from runtime.testing.memory import AtomicClient, ForgeClient
from runtime.testing.memory_organisation import OrganisationClient
from runtime.testing.scripted import Machine, Script
from runtime.testing.simulation.board import ObservedBoard
from runtime.testing.simulation.environment import Environment
from runtime.testing.simulation.events import Crashed, Fetched, ReviewsRead
from runtime.testing.simulation.forecast import UNCHANGED, list_update_steps
from runtime.testing.simulation.scenario import isolate_settings

SLOWEST_REQUEST, SLOWEST_REPLY = 3, 20
"""Seconds on the way to the tracker, and on the way back."""
_FAULTS = ("429", "500", "slow request", "late reply", "lost reply")
HOST: ContextVar[Host] = ContextVar("host")
"""The host whose fleet the current task belongs to."""


class Host:
    def __init__(self, environment: Environment, number: int, settings: Settings, directory: Path) -> None:
        self.environment, self.number, self.instance = environment, number, f"fleet{number}"
        self.settings = replace(
            isolate_settings(settings),
            file=directory / "fleet.toml",
            state_dir=directory / "state",
            memory=MemorySettings(path=directory / "decisions"),
        )
        self.random, self._keys = (
            environment.create_random(f"host {number}"),
            environment.create_random(f"fleet {number}"),
        )
        self.skew = self.random.uniform(-1, 1) * environment.scenario.faults.skew
        self.fleet: Fleet | None = None
        self.steps = 0
        self.cut_off_until = 0.0
        self.status_fails_until = self.edits_fail_until = 0.0
        """Until these times, its updates of status issues and its edits of comments fail."""
        self.retired = False
        self._crash_at = environment.scenario.faults.crash_at if number == 1 else 0
        self._scope, self._downtime_scope = anyio.CancelScope(), anyio.CancelScope()
        self._downtime_seconds, self._is_state_lost = 0.0, False
        self._script = Script(on_push=self._handle_push)
        self._script.remote = environment.remote
        self._script.get_head = self._get_head
        self.database, self.machine = _CrashingDatabase(self), Machine(self._script)

    async def keep_running(self, after: float) -> None:
        HOST.set(self)
        self._downtime_seconds = after
        while True:
            with anyio.CancelScope() as self._downtime_scope:
                await anyio.sleep(self._downtime_seconds)
            if self.retired:
                return
            self._downtime_seconds = 2
            with anyio.CancelScope() as self._scope:
                await self._run_fleet()
            self.fleet = None
            if self._is_state_lost:
                self.database.reader.close()
                self.database, self.machine, self._is_state_lost = _CrashingDatabase(self), Machine(self._script), False
                self.instance = f"fleet{self.number}.{self.environment.create_tag('')}"

    async def _run_fleet(self) -> None:
        overrides = RuntimeOverrides(
            database=self.database, instance=self.instance, now=self._get_time, random=self._keys
        )
        self.environment.trace_event(self.instance, "starts")
        try:
            async with open_fleet(self.settings, overrides=overrides) as self.fleet:
                await run_fleet(
                    self.fleet, lambda error: self.environment.report_violation(f"An actor crashed: {error!r}")
                )
        except* SettingsError as refused:
            self.environment.trace_event(
                self.instance, f"exits: {refused.exceptions[0]}"
            )  # the tracker failed at start-up

    def _get_time(self) -> float:
        return self.environment.now() + self.skew

    def count_step(self) -> None:
        """Called before and after each durable effect: a commit, a request, a push, or an agent's action."""
        self.steps += 1
        if self.steps == self._crash_at and self.environment.are_faults_active:
            self.kill()

    def schedule_crash(self) -> None:
        """The delay is counted in steps, not seconds, so that crashes fall where there is activity."""
        if self._crash_at <= self.steps:
            self._crash_at = self.steps + self.random.randint(1, 60)

    def kill(self) -> None:
        self._is_state_lost = self.random.random() < self.environment.scenario.faults.lost_state
        self._downtime_seconds = self._draw_downtime()
        self.environment.counts["lost state folders" if self._is_state_lost else "crashes"] += 1
        self.environment.trace_event(
            self.instance, "is killed" + (", and its state directory is lost" if self._is_state_lost else "")
        )
        self.environment.publish_event(Crashed(self.instance))
        self._scope.cancel()

    def stop(self, downtime: float | None = None) -> None:
        """Stop gracefully, as on SIGTERM, and restart after `downtime` seconds."""
        if self.fleet and not self._scope.cancel_called:
            self.environment.trace_event(self.instance, "is told to stop")
            self._downtime_seconds = self._draw_downtime() if downtime is None else downtime
            self.fleet.stop.set()

    def end_downtime(self) -> None:
        self._downtime_seconds = min(self._downtime_seconds, 2)
        self._downtime_scope.cancel()

    def _draw_downtime(self) -> float:
        lease = self.settings.limits.lease
        return self.random.choice([0.3, 0.3, 5, self.random.uniform(0, 3 * lease)])

    def _get_head(self, branch: str) -> str:
        pulls = (board.find_pull(branch) for board in self.environment.boards.values())
        return next((pull.head for pull in pulls if pull), branch)

    def _handle_push(self, branch: str) -> None:
        self.environment.trace_event(self.instance, f"pushes {branch}")
        for board in self.environment.boards.values():
            board.push(branch)
            if pull := board.find_pull(branch):
                board.conflict(pull.id, conflicted=False)
        self.count_step()


class _CrashingDatabase(InProcessDatabase):
    def __init__(self, host: Host) -> None:
        super().__init__()
        self._host = host

    async def execute(self, statement: str, parameters: Parameters = ()) -> Iterable[Sequence[Any]]:
        self._host.count_step()
        rows = await super().execute(statement, parameters)
        self._host.count_step()
        await anyio.lowlevel.checkpoint_if_cancelled()
        return rows


class FaultyClient(ForgeClient):
    """A host's client for one tracker."""

    board: ObservedBoard

    def __init__(self, host: Host, connection: Connection[Any]) -> None:
        super().__init__(
            host.environment.boards[connection.name], connection.api_key, connection.labels, connection.observer
        )
        self._host, self._environment, self._random = host, host.environment, host.random
        self._replies: deque[object] = deque(maxlen=200)

    async def changes(self, cursor: str | None) -> Changes:
        page = await super().changes(cursor)
        if cursor is None:
            self._environment.first_read |= {
                agent.handle: self._environment.now() for agent in self._host.settings.agents.values()
            }
        return page

    async def reviews(self, pull_id: str) -> Sequence[Comment]:
        def read_reviews() -> list[Comment]:
            self._environment.publish_event(ReviewsRead(self._host.instance, self.board.pull(pull_id)))
            return self.board.reviews(pull_id)

        return await self._send_request("reviews", read_reviews)

    async def update(self, item: Item, change: Change) -> Item:
        """Most trackers need several requests for one change, and may fail between them."""
        self._count_requests(*list_update_steps(change))
        if change.body is not None and item.has(self.board.labels.tracking):
            await self._fail_until(self._host.status_fails_until, "update")
        first = Change(add_labels=change.add_labels)
        if change.add_labels and change != first and self._should_fail():
            await super().update(item, first)
            raise self._build_failure("500", "update")
        return await super().update(item, change)

    async def edit_comment(self, item_id: str, comment_id: str, body: str) -> Comment:
        await self._fail_until(self._host.edits_fail_until, "edit_comment")
        return await super().edit_comment(item_id, comment_id, body)

    async def _fail_until(self, end_time: float, verb: str) -> None:
        if self._environment.are_faults_active and self._environment.now() < end_time:
            await anyio.sleep(0.1)
            raise self._build_failure("500", verb)

    async def perform_request[T](self, verb: str, act: Callable[[], T]) -> T:
        host, environment, random = self._host, self._environment, self._random
        fault = random.choice(_FAULTS) if self._should_fail() else ""
        host.count_step()
        await anyio.sleep(random.uniform(0.01, SLOWEST_REQUEST if fault == "slow request" else 0.2))
        if environment.are_faults_active and environment.now() < host.cut_off_until:
            raise Unavailable("The tracker does not answer.")
        if fault in ("429", "500"):
            self._count_requests(verb)
            raise self._build_failure(fault, verb)
        environment.trace_event(host.instance, verb, routine=True)
        self.board.writer, self.board.writer_skew, read_at = host.instance, host.skew, environment.now()
        try:
            result = act()
        finally:
            self.board.writer = ""
        self._count_requests(verb + UNCHANGED * self._is_unchanged(verb, result))
        host.count_step()
        if fault in ("late reply", "lost reply"):
            await anyio.sleep(random.choice([0.01, random.uniform(0, SLOWEST_REPLY)]))
            error = self._build_failure(fault, verb)
            if fault == "lost reply":
                raise error
        elif verb != "changes" or _list_reply_items(result):  # an empty page cannot race with anything
            await anyio.sleep(random.uniform(0.01, 0.2))
        await anyio.lowlevel.checkpoint_if_cancelled()
        if items := _list_reply_items(result):
            environment.publish_event(Fetched(host.instance, items, read_at))
        return result

    def _count_requests(self, *verbs: str) -> None:
        if self._host.number == 1:
            self._environment.requests[self.board.name, int(self._environment.get_elapsed_time() // 3600)].update(verbs)

    def _is_unchanged(self, verb: str, reply: object) -> bool:
        if verb not in ("checks", "pull", "reviews", "list_required_checks"):
            return isinstance(reply, Changes) and not reply.items
        if not (known := reply in self._replies):
            self._replies.append(reply)
        return known

    def _should_fail(self) -> bool:
        return (
            self._environment.are_faults_active and self._random.random() < self._environment.scenario.faults.requests
        )

    def _build_failure(self, fault: str, verb: str) -> Unavailable:
        self._environment.counts["failed or late requests"] += 1
        self._environment.trace_event(self._host.instance, f"{verb}: {fault}")
        return RateLimited("429", self._random.uniform(0, 15)) if fault == "429" else Unavailable(fault)


class AtomicFaultyClient(FaultyClient, AtomicClient):
    pass


class FaultyOrganisationClient(FaultyClient, OrganisationClient):
    pass


def _list_reply_items(reply: object) -> Sequence[Item]:
    match reply:
        case Changes(items=items):
            return items
        case Thread(item=item):
            return [item]
        case list():
            return [item for item in reply if isinstance(item, Item)]
    return ()
