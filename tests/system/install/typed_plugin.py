"""A fully annotated plugin that imports only `runtime.api`. The tests run it, and check it with strict mypy."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from msgspec import Struct

from runtime.api import (
    FLEET,
    Arguments,
    Call,
    Calls,
    Change,
    Checks,
    Client,
    Condition,
    Connection,
    Cost,
    Draft,
    Http,
    Item,
    Kind,
    Notice,
    Pull,
    Quota,
    RateLimited,
    Reply,
    TrackerError,
    TrackerProvider,
    Window,
    WriteResult,
    build_path,
    named_item,
    outcome,
    tool,
)

if TYPE_CHECKING:
    from runtime.api import Result, Run, Tool, TrackerSettings


class Greeter(Kind):
    scope = "tracker"

    async def start(self) -> None:
        self.context.background(self.write_greeting)

    async def write_greeting(self) -> None:
        board = self.context.board
        created: WriteResult = await board.create(FLEET, Draft(title="Welcome"), key="greeter-item").wait()
        board.say(FLEET, created.item_id, "Hello.", key="greeter-comment")
        board.update(FLEET, created.item_id, Change(add_labels=("greeted",)), key="greeter-label")
        notice = Notice(message="The greeter has started", priority="Low", condition=Condition(key="greeter"))
        self.context.tracking.announce(FLEET, notice)
        self.context.metrics.counter("greetings", "Greetings that were queued.").inc()


class Target(Arguments, frozen=True):
    item: str = ""


async def describe_item(run: Run, target: Target) -> Result:
    """Returns an item's title."""
    return {"title": (await named_item(run, target.item)).item.title}


async def pin_item(run: Run, target: Target) -> Result:
    """Pins an item."""
    entry = await named_item(run, target.item)
    return await outcome(run, run.board.queue(run.agent.prefix, entry.item.id, Call(entry.item.id)))


def build_tool_pack(name: str, settings: TrackerSettings) -> list[Tool]:
    return [tool(describe_item), tool(pin_item, writes=True)]


class CardOptions(Struct, frozen=True):
    project: str = "main"


def classify_reply(reply: Reply) -> TrackerError | None:
    return RateLimited(f"{reply.subject} with HTTP 420.", 60) if reply.status == 420 else None


class CardClient(Client, Calls):
    def __init__(self, http: Http) -> None:
        self._http = http

    async def candidates(self) -> Sequence[Item]:
        return await self._http.get("cards", list[Item])

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        return [await self._http.get(build_path("cards", item_id), Item) for item_id in ids]

    async def call(self, request: str) -> str:
        return await self._http.send("PUT", build_path("cards", request, "pin"), str, {}, "idempotent")

    async def pull(self, pull_id: str) -> Pull:
        return await self._http.get(build_path("pulls", pull_id), Pull)

    async def checks(self, ref: str) -> Checks:
        return await self._http.get(build_path("checks", ref), Checks)


@asynccontextmanager
async def connect(connection: Connection[CardOptions]) -> AsyncIterator[Client]:
    base_url = f"{connection.endpoint}/{connection.options.project}"
    async with Http(connection, base_url, {}, classify=classify_reply, pace=[Window(100, 60)]) as http:
        yield CardClient(http)


provider = TrackerProvider(
    kind="cards", connect=connect, options=CardOptions, quota=Quota(costs={"fetch": Cost(reads=1)})
)
