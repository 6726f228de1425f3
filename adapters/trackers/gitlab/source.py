"""What the feed needs to know about a tracker's projects, and how one project provides it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from adapters.forge.qualifier import Qualifier
from adapters.trackers.gitlab.threads import Threads
from runtime.api import COORDINATION_ID, Connection

PROJECT_READ_INTERVAL = 60


class ServedProject(NamedTuple):
    repository_id: str
    server_id: int
    namespace: str
    group: str
    """The outermost group of it that `repo` selects whole, or "" if there is none."""


class ProjectSource(Protocol):
    connection: Connection[Any]

    @property
    def coordination(self) -> Threads: ...

    async def refresh_projects(self) -> None:
        """Keep `list_projects` current. After the first call, it sends at most one request if nothing changed."""

    async def discover_projects(self, server_ids: Collection[int]) -> None:
        """Serve those of `server_ids` that are new. They have changed items, and lie in selected groups."""

    async def list_projects(self) -> Sequence[ServedProject]: ...

    async def route_project(self, repository_id: str) -> tuple[Threads, Qualifier | None]: ...


class SingleProject:
    def __init__(self, client: Threads) -> None:
        self.coordination, self.connection = client, client.connection
        self._read_at = client.connection.now()

    async def refresh_projects(self) -> None:
        """Its path and its visibility may have changed."""
        now = self.connection.now()
        if not 0 <= now - self._read_at < PROJECT_READ_INTERVAL:
            await self.coordination.get_repository()
            self._read_at = now

    async def discover_projects(self, server_ids: Collection[int]) -> None:
        """No other project is served."""

    async def list_projects(self) -> Sequence[ServedProject]:
        return [ServedProject(COORDINATION_ID, (await self.coordination.get_project()).id, "", "")]

    async def route_project(self, repository_id: str) -> tuple[Threads, Qualifier | None]:
        return self.coordination, None
