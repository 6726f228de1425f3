"""Whole fleets in one process, on a virtual clock: the real actors, rules and SQL, a memory board and scripted agents.

@virtual
async def test_my_plugin(harness):
    fleet = await harness.start('[[actors]]\\nkind = "my-kind"')
    item = harness.offer("Do it")
    await harness.until(lambda: not harness.board.item(item).open)
"""

import inspect
import tomllib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskGroup, TaskStatus

from runtime import plugins
from runtime.agent.services import Mode
from runtime.app.fleet import RuntimeOverrides, open_fleet, run_fleet
from runtime.control.fleet import Fleet
from runtime.domain.errors import Unavailable
from runtime.domain.model.items import Comment
from runtime.domain.ports.tracker import Client, Connection, Provider, Traits
from runtime.settings.load import parse_settings
from runtime.state.store.database import InProcessDatabase
from runtime.testing.clock import run_on_virtual_clock
from runtime.testing.memory import AtomicClient, ForgeClient, MemoryBoard
from runtime.testing.memory_organisation import OrganisationClient
from runtime.testing.scripted import Machine, Script

EPOCH = 1_800_000_000 - 1_800_000_000 % 86400 + 3600
"""When virtual time begins: one o'clock in the morning, UTC."""


class Member:
    """One fleet instance. Its state directory and its machine persist across its restarts."""

    fleet: Fleet

    def __init__(self, harness: Harness, name: str, tables: dict[str, Any]) -> None:
        self.harness, self.name, self.tables = harness, name, tables
        self.directory = harness.directory / name
        self.database, self.machine = InProcessDatabase(), Machine(harness.script)
        self.instance = name
        self.process_ids: list[str] = []
        self.skew = 0.0
        self.running = False
        self.request_hook: Callable[[str], Awaitable[None]] | None = None
        """Awaited before each request, with the verb; then again with "<verb> reply". Raise in it to inject a fault."""
        self._random = Random(f"{harness.seed} {name}")
        self._scope, self._ended = anyio.CancelScope(), anyio.Event()

    def now(self) -> float:
        return self.harness.now() + self.skew

    async def start(self, mode: Mode | None = None, *, wait: bool = True) -> Member:
        self._scope, self._ended = anyio.CancelScope(), anyio.Event()
        self.fleet = await self.harness.tasks.start(self._run_fleet, mode)
        if wait:
            await self.fleet.ready.wait()
        return self

    async def stop(self) -> None:
        """Stop gracefully, as on SIGTERM."""
        self.fleet.stop.set()
        await self._ended.wait()

    async def kill(self) -> None:
        """Stop as on SIGKILL: uncommitted changes are lost."""
        self._scope.cancel()
        await self._ended.wait()

    def lose_state(self) -> None:
        """Delete the state of the stopped member, which then restarts as another instance."""
        self.database, self.machine = InProcessDatabase(), Machine(self.harness.script)
        self.instance += "+"

    async def _run_fleet(self, mode: Mode | None, task_status: TaskStatus[Fleet]) -> None:
        self.process_ids = [*self.process_ids, f"{self.name}.{len(self.process_ids) + 1}"]
        overrides = RuntimeOverrides(
            database=self.database,
            instance=self.instance,
            now=self.now,
            random=self._random,
            process_ids=self.process_ids,
        )
        self.running = True
        try:
            with self._scope:
                settings = parse_settings(msgspec.toml.encode(self.tables).decode(), self.directory / "fleet.toml", {})
                async with open_fleet(settings, mode, overrides) as fleet:
                    task_status.started(fleet)
                    await run_fleet(fleet, self.harness.crashes.append)
        finally:
            self.running = False
            self._ended.set()


class Harness:
    def __init__(self, tasks: TaskGroup, directory: Path, seed: int) -> None:
        self.tasks, self.directory, self.seed = tasks, directory, seed
        self._started_at = anyio.current_time()
        self.board = MemoryBoard(self.now)
        self.boards = {"main": self.board}
        """By the tracker's name. Another is made when a fleet file names it."""
        self.script = Script(on_push=self.board.push)
        self.script.get_head = self.board.head
        self.down = False
        """While it is set, every tracker request fails."""
        self.atomic = False
        """Whether fleets that start from now on can comment and change an item in one write."""
        self.crashes: list[Exception] = []
        """The exceptions with which actors crashed. `virtual` fails a test that leaves any here."""
        self.members_by_directory: dict[Path, Member] = {}

    def now(self) -> float:
        return EPOCH + anyio.current_time() - self._started_at

    def create_member(self, more: str = "", *, agents: Sequence[str] = ("IMP",), repo: bool = False) -> Member:
        """`more` is TOML, merged over a two-account fleet with the tracker `main` and the executor `script`."""
        tables: dict[str, Any] = {
            "trackers": {"main": {"kind": "simulated", "reviewer": "reviewer"}},
            "executors": {"script": {"kind": "scripted"}},
            "agents": {prefix: {} for prefix in agents},
        }
        if repo:
            tables["repos"] = {"app": {"url": "https://git.example.org/acme/app.git", "forge": "main"}}
        member = Member(self, f"fleet{len(self.members_by_directory) + 1}", _merge_tables(tables, tomllib.loads(more)))
        member.directory.mkdir()
        self.members_by_directory[member.directory] = member
        return member

    async def start(self, more: str = "", *, agents: Sequence[str] = ("IMP",), repo: bool = False) -> Member:
        return await self.create_member(more, agents=agents, repo=repo).start()

    def offer(self, title: str = "Do the work", *labels: str, **fields: Any) -> str:
        """Create a ready item. If its author is an outsider, the reviewer applies the labels."""
        if fields.get("by") in self.board.outsiders:
            return self.board.label(self.board.create(title, **fields).id, "agent/ready", *labels).id
        return self.board.create(title, labels=("agent/ready", *labels), **fields).id

    def said(self, item_id: str, containing: str = "") -> list[Comment]:
        return self.board.comments(item_id, containing)

    async def until[T](self, condition: Callable[[], T], within: float = 600) -> T:
        """Return the first true result of `condition`. Raises `AssertionError` after `within` virtual seconds."""
        started_at = anyio.current_time()
        while not (value := condition()):
            waited = anyio.current_time() - started_at
            if waited > within:
                raise AssertionError(f"Not within {within:g} virtual seconds. Crashes: {self.crashes!r}")
            await anyio.sleep(max(0.05, waited / 50))
        return value

    @asynccontextmanager
    async def connect(self, connection: Connection[Any]) -> AsyncIterator[Client]:
        board = self.boards.setdefault(connection.name, MemoryBoard(self.now))
        kind = _OrganisationClient if board.repositories else _AtomicClient if self.atomic else _Client
        client = kind(board, connection.api_key or "bot", connection.labels, connection.observer)
        client.member = self.members_by_directory[connection.folder]
        yield client


class _Client(ForgeClient):
    member: Member

    async def perform_request[T](self, verb: str, act: Callable[[], T]) -> T:
        await anyio.sleep(0.01)
        if self.member.harness.down:
            raise Unavailable("The tracker does not answer.")
        if self.member.request_hook:
            await self.member.request_hook(verb)
        result = act()
        await anyio.sleep(0.01)
        if self.member.request_hook:
            await self.member.request_hook(f"{verb} reply")
        return result


class _OrganisationClient(_Client, OrganisationClient):
    pass


class _AtomicClient(_Client, AtomicClient):
    pass


@asynccontextmanager
async def open_harness(seed: int = 0, traits: Traits | None = None) -> AsyncIterator[Harness]:
    """Leaving it kills the fleets that still run."""
    with TemporaryDirectory() as directory:
        async with anyio.create_task_group() as tasks:
            harness = Harness(tasks, Path(directory).resolve(), seed)
            traits = traits or Traits(settle=1, reference="#{}", label_setters="anyone", shares_leases=True)
            tracker = Provider(kind="simulated", connect=harness.connect, traits=traits, tools=("local",))
            executor = harness.script.provider(lambda path: harness.members_by_directory[path].machine)
            with (
                plugins.registered("trackers", "simulated", tracker),
                plugins.registered("executors", "scripted", executor),
            ):
                yield harness
                tasks.cancel_scope.cancel()


def virtual(test: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Makes a plain pytest test of an async one whose first argument is a `Harness`."""

    @wraps(test)
    def run(**fixtures: Any) -> None:
        async def main() -> None:
            async with open_harness() as harness:
                await test(harness, **fixtures)
                if harness.crashes:
                    raise harness.crashes[0]

        try:
            run_on_virtual_clock(main)
        except ExceptionGroup as group:
            raise (group.exceptions[0] if len(group.exceptions) == 1 else group) from None

    signature = inspect.signature(test)
    run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
    del run.__wrapped__
    return run


def _merge_tables(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {key: _merge_tables(base[key], over[key]) for key in base if isinstance(base[key], dict) and key in over}
    return {**base, **over, **both}
