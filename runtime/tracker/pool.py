"""One tracker's open clients. Each runs in its own task, so that a reload can replace one without the others."""

from collections.abc import AsyncIterator, Callable, Collection, Hashable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup, TaskStatus

from runtime.domain.ports.forge import Forge
from runtime.domain.ports.tracker import Check, Client, Connection, Provider

CLOSE_DELAY = 60
"""Seconds that a replaced client has for its requests in flight."""


class _OpenClient(NamedTuple):
    client: Client
    close_event: anyio.Event


class ClientPool:
    def __init__(self, provider: Provider, tasks: TaskGroup, wrap_client: Callable[[Client], Client]) -> None:
        self._provider, self._tasks, self._wrap_client = provider, tasks, wrap_client
        self._clients: dict[Hashable, _OpenClient] = {}
        self._close_events: list[anyio.Event] = []
        self._timers: list[anyio.CancelScope] = []

    async def get_client(self, connection: Connection[Any]) -> Client:
        """Return a checked client. The cache key has the fields of `connection` that `check` depends on."""
        key = connection.api_key, tuple(connection.trusted), connection.needs_issues
        if key not in self._clients:
            self._close_events.append(close_event := anyio.Event())
            client = await self._tasks.start(self._run_client, connection, close_event)
            try:
                if isinstance(client, Check):
                    await client.check()
            except BaseException:
                close_event.set()
                raise
            self._clients[key] = _OpenClient(self._wrap_client(client), close_event)
        return self._clients[key].client

    def close_unused(self, used: Collection[Client]) -> None:
        """Close the clients that are not in `used`, except a forge's: a run of any length may need git's credential."""
        for key, (client, close_event) in list(self._clients.items()):
            if not any(client is other for other in used) and not isinstance(client, Forge):
                del self._clients[key]
                self._timers.append(timer := anyio.CancelScope())
                self._tasks.start_soon(_close_after_delay, close_event, timer)

    def close(self) -> None:
        for close_event in self._close_events:
            close_event.set()
        for timer in self._timers:
            timer.cancel()

    async def _run_client(
        self, connection: Connection[Any], close_event: anyio.Event, task_status: TaskStatus[Client]
    ) -> None:
        async with self._provider.connect(connection) as client:
            task_status.started(client)
            await close_event.wait()


async def _close_after_delay(close_event: anyio.Event, timer: anyio.CancelScope) -> None:
    with timer:
        await anyio.sleep(CLOSE_DELAY)
    close_event.set()


@asynccontextmanager
async def open_pool(
    provider: Provider, wrap_client: Callable[[Client], Client] = lambda client: client
) -> AsyncIterator[ClientPool]:
    """An exception in the block is raised unwrapped, after the clients have closed."""
    failure = None
    async with anyio.create_task_group() as tasks:
        pool = ClientPool(provider, tasks, wrap_client)
        try:
            yield pool
        except Exception as error:
            failure = error
        pool.close()
    if failure:
        raise failure
