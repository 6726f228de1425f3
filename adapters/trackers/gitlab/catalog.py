"""Reads the projects of an organisation, for its `RepositoryDirectory`.

The directory reads all of them at once, which takes more requests than a poll may send. So the requests of its last
refresh are sent again beforehand, one in each poll, and its next refresh is answered from their replies.
"""

from collections.abc import Sequence
from urllib.parse import unquote

from adapters.forge.directory import MIN_LISTING_INTERVAL, RepositoryDirectory
from adapters.forge.payloads import Repository, decode_rows
from adapters.forge.repository import Query
from adapters.trackers.gitlab.accounts import Accounts
from adapters.trackers.gitlab.api import PAGE_SIZE, get_next_query
from adapters.trackers.gitlab.payloads import DEVELOPER, Member, Project
from runtime.api import MAX_PAGES, Reply, build_path

_Request = tuple[str, tuple[tuple[str, str | int], ...]]
"""A path and its query."""


class ProjectCatalog:
    def __init__(self, api: Accounts) -> None:
        self._api = api
        self._refreshed_at: float | None = None
        self._is_refreshing = False
        self._queue: list[_Request] = []
        self._replies: dict[_Request, Reply] = {}

    async def advance_refresh(self, directory: RepositoryDirectory) -> None:
        """Send the next queued request, or else refresh `directory`, unless that was done within the last minute."""
        now = self._api.connection.now()
        if self._refreshed_at is not None and 0 <= now - self._refreshed_at < MIN_LISTING_INTERVAL:
            return
        if self._queue:
            self._replies[self._queue[0]] = await self._send_request(self._queue[0])
            del self._queue[0]
            return
        self._is_refreshing = True
        try:
            await directory.refresh_if_due(0)
            self._refreshed_at = now
        finally:
            self._is_refreshing = False
            self._replies.clear()

    async def _send_request(self, request: _Request) -> Reply:
        return await self._api.send_request("GET", request[0], params=dict(request[1]), allow=(403, 404))

    async def _get_reply(self, path: str, query: Query | None = None) -> Reply:
        request = path, tuple((query or {}).items())
        if not self._is_refreshing:
            return await self._send_request(request)
        reply = self._replies.get(request) or await self._send_request(request)
        self._queue.append(request)
        return reply

    async def read_project(self, directory_path: str) -> Repository | None:
        """`directory_path` is `repositories/<id>` or `repos/<path>`. A former path is redirected."""
        reply = await self._get_reply(build_path("projects", unquote(directory_path.partition("/")[2])))
        if reply.status >= 400:
            return None
        project = reply.json(Project)
        if (access_level := project.access_level) < DEVELOPER:
            user = await self._api.get_current_user()
            reply = await self._get_reply(build_path("projects", project.id, "members", "all", user.id))
            access_level = reply.json(Member).active_access_level if reply.status < 400 else 0
        return project.to_repository(access_level >= DEVELOPER)

    async def list_projects(self, namespace: str) -> Sequence[Repository] | None:
        """Return the projects of a group and its subgroups, or of a user. Rows do not show the account's role."""
        group = build_path("groups", namespace, "projects"), {"include_subgroups": "true", "with_shared": "false"}
        for path, query in (group, (build_path("users", namespace, "projects"), {})):
            if (projects := await self._list_rows(path, query)) is not None:
                writable = await self._list_rows(path, {**query, "min_access_level": DEVELOPER, "simple": "true"})
                writable_ids = {project.id for project in writable or ()}
                return [project.to_repository(project.id in writable_ids) for project in projects]
        return None

    async def _list_rows(self, path: str, query: Query) -> list[Project] | None:
        rows: list[Project] = []
        query = {**query, "order_by": "id", "sort": "asc", "per_page": PAGE_SIZE}
        for _ in range(MAX_PAGES):
            if (reply := await self._get_reply(path, query)).status >= 400:
                return None
            rows += decode_rows(reply, Project)
            if (next_query := get_next_query(reply, query)) is None:
                return rows
            query = next_query
        raise self._api.build_page_limit_error(path)
