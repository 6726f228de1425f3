"""The client under test, and the helpers that every check uses."""

import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio
from msgspec import Struct

from runtime.domain.model.items import Comment, Draft, Item
from runtime.domain.model.labels import Labels
from runtime.domain.ports import tracker as port
from runtime.kernel import RetryPolicy


class NotApplicable(Exception):
    """The client lacks an optional ability that the check is about."""


class Result(Struct, frozen=True):
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str = ""


@dataclass
class Subject:
    client: port.Client
    traits: port.Traits = field(default_factory=port.Traits)
    labels: Labels = field(default_factory=Labels)
    missing_id: str = ""
    """An id that no item has. By default it is derived from a real id."""
    timeout: float = 10
    """Seconds to wait for a change to become visible, in addition to `traits.lag` and `traits.settle`."""
    unknown_account: str = "boardmate-no-such-account"
    """An account that has no access to the project."""
    create_parent: Callable[[], Awaitable[str]] | None = None
    """Creates an item that may have sub-items and returns its id, for a tracker on which an ordinary item may not."""
    created: list[Item] = field(default_factory=list, init=False)

    def require_protocol(self, protocol: Any) -> Any:
        if not isinstance(self.client, protocol):
            raise NotApplicable(f"The client has no {protocol.__name__}.")
        return self.client

    @property
    def writer(self) -> port.Writer:
        writer: port.Writer = self.require_protocol(port.Writer)
        return writer

    def sign_text(self, text: str) -> str:
        record = 'boardmate:1 {"key":"k"}'
        return f"{text}\n\n— 🤖 /imp " + (f"<!-- {record} -->" if self.traits.hides_records else f"`{record}`")

    async def create_item(self, *labels: str, body: str = "Made by a conformance check.") -> Item:
        key = uuid.uuid4().hex
        draft = Draft(title=f"Conformance {key[:8]}", body=body, labels=labels)
        self.created.append(item := await self.writer.create(draft, key))
        expect(item.title == draft.title, f"a new item has the title {draft.title!r}", item)
        return item

    async def post_comment(self, item: Item, body: str) -> Comment:
        return await self.writer.comment(item.id, body, uuid.uuid4().hex)

    async def wait_until[T](
        self, description: str, fetch: Callable[[], Awaitable[T]], predicate: Callable[[T], object]
    ) -> T:
        deadline = anyio.current_time() + self.traits.lag + self.traits.settle + self.timeout
        attempt_count = 0
        while not predicate(result := await fetch()):
            expect(anyio.current_time() < deadline, description, result)
            attempt_count += 1
            await anyio.sleep(RetryPolicy(0.02, 1).compute_delay(attempt_count))
        return result

    async def wait_for_item(self, item: Item, description: str, predicate: Callable[[Item], object]) -> Item:
        found = await self.wait_until(
            description, lambda: self.client.fetch([item.id]), lambda got: got and predicate(got[0])
        )
        return found[0]

    async def wait_for_thread(self, item: Item, description: str, expected: list[tuple[str, str]]) -> list[Comment]:
        """Wait until the ids and bodies of the item's comments equal `expected`."""

        async def read() -> list[Comment]:
            return list((await self.writer.read(item)).comments)

        return await self.wait_until(description, read, lambda got: [(c.id, c.body) for c in got] == expected)


def expect(condition: object, description: str, actual: object) -> None:
    if not condition:
        raise AssertionError(f"Expected that {description}, but got {actual!r:.600}")
