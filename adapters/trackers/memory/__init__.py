"""The `memory` tracker: a board that lasts as long as the process. `api_key` is the account's name.

It owns only the provider; the board is in `runtime.testing.memory`. It may import `runtime`, and no other adapter.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import Struct

from runtime.api import Client, Connection, TrackerProvider
from runtime.testing.memory import BOARDS, ForgeClient, MemoryClient, TrackerClient, WatchClient


class Options(Struct, frozen=True, kw_only=True):
    board: str = "default"
    """Its name in `runtime.testing.memory.BOARDS`."""
    watch: bool = True
    forge: bool = True


@asynccontextmanager
async def connect(connection: Connection[Options]) -> AsyncIterator[Client]:
    options = connection.options
    with_forge, without_forge = (MemoryClient, WatchClient) if options.watch else (ForgeClient, TrackerClient)
    client_class: type[TrackerClient] = with_forge if options.forge else without_forge
    yield client_class(BOARDS[options.board], connection.api_key or "bot", connection.labels, connection.observer)


provider = TrackerProvider(kind="memory", connect=connect, options=Options, tools=())
