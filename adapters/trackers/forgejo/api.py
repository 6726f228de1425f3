"""Requests to one repository: error mapping, renames and pagination."""

import re
from collections.abc import AsyncIterator
from typing import Unpack

from msgspec import Struct

from adapters.forge import ForgeClient
from adapters.forge.options import RepoOptions
from adapters.forge.payloads import Repository, decode_rows
from adapters.forge.pulls import GitHubStylePulls
from adapters.forge.repository import Query, RequestOptions
from adapters.trackers.forgejo.paging import PAGE_SIZE, ListPosition, Page, advance_position, select_page
from adapters.trackers.forgejo.payloads import IssueKey, SearchKey, TimelineEntry
from runtime.api import (
    MAX_PAGES,
    Connection,
    NotFound,
    Rejected,
    Reply,
    TrackerError,
    TrackerReadOnly,
    Unauthorized,
    Unavailable,
    UnexpectedReply,
)


class Options(RepoOptions, frozen=True):
    pass


class InternalServerError(Unavailable):
    """HTTP 500, which the server also returns for some invalid requests."""


class MissingScope(Unauthorized):
    """The token is valid, but lacks a scope that the route needs."""


class _ApiSettings(Struct):
    max_response_items: int


def get_site_url(connection: Connection[Options]) -> str:
    return connection.endpoint.strip().rstrip("/").removesuffix("/api/v1")


def classify_reply(reply: Reply) -> TrackerError | None:
    if reply.status == 403 and (scope := re.search(r"scope.*?\[([\w: ]+)\]", reply.message)):
        return MissingScope(f"{reply.subject} with 403: the token lacks the scope {scope[1]}.")
    if reply.status == 423 and "archived" in reply.message:
        return TrackerReadOnly(str(reply.error()))
    if reply.status in (400, 409) and "already changed" in reply.message:
        return Unavailable(f"{reply.subject} with {reply.status}: the text was edited concurrently.")
    return InternalServerError(str(reply.error())) if reply.status == 500 else None


class ForgejoApi(ForgeClient, GitHubStylePulls):
    _page_size: int | None = None

    @property
    def site_url(self) -> str:
        return get_site_url(self.connection)

    async def request_repo(
        self, method: str, target: str, json: object = None, **options: Unpack[RequestOptions]
    ) -> Reply:
        try:
            return await super().request_repo(method, target, json, **options)
        except InternalServerError:
            # Some routes under a deleted issue return HTTP 500, which would be retried forever.
            if issue_path := re.match(r"issues/[0-9]+(?=/)", target):
                await self.request_repo("GET", issue_path[0])
            raise

    def is_repository_error(self, method: str, error: Rejected | UnexpectedReply) -> bool:
        """After a rename, the server answers a write with HTTP 301."""
        return (method != "GET" and isinstance(error, UnexpectedReply)) or super().is_repository_error(method, error)

    async def get_repository(self) -> Repository:
        """Fetch the repository. If it was renamed or transferred, later requests use its new name."""
        tracker_name = self.connection.name
        try:
            repository = await self.http.get(self.repo_path, Repository)
        except NotFound:
            raise Unavailable(f"Tracker {tracker_name} no longer shows the repository {self.repo_name}.") from None
        if not self.is_own_repo(repository.full_name):
            self.repo_name = repository.full_name
            self.connection.observer.problem(
                "repository",
                f"The repository {self.connection.options.repo} has moved to {self.repo_name}, and the fleet follows "
                f"it. Put the new name in trackers.{tracker_name}.repo and in the url of its repos table, and restart.",
            )
        return self.record_repository(repository)

    async def get_page_size(self) -> int:
        """Return the page size in effect. The server silently truncates pages to its own limit."""
        if self._page_size is None:
            settings = await self.http.get("settings/api", _ApiSettings)
            self._page_size = max(1, min(PAGE_SIZE, settings.max_response_items))
        return self._page_size

    async def list_rows[Row](self, target: str, row_type: type[Row], has_short_pages: bool = False) -> list[Row]:
        """For lists that rarely lose a row. Set `has_short_pages` if the server filters rows after paginating."""
        rows: list[Row] = []
        for page_number in range(1, MAX_PAGES):
            reply = await self.request_repo("GET", target, params={"page": page_number, "limit": PAGE_SIZE})
            rows += (page := decode_rows(reply, row_type))
            if not page or (not has_short_pages and len(page) < await self.get_page_size()):
                return rows
        raise self.build_page_limit_error(target)

    async def fetch_page(
        self,
        target: str,
        query: Query,
        row_type: type[IssueKey | SearchKey | TimelineEntry],
        position: ListPosition,
        unpaged: bool = False,
    ) -> tuple[Reply, ListPosition | None]:
        """Return the page at `position` of a list that may lose rows, and the next position or None at the end.

        `unpaged` asks for the whole list in the first reply, which a server may ignore.
        """
        is_first = position.rank is None
        page = Page(0, self._page_size or PAGE_SIZE) if is_first else select_page(position, await self.get_page_size())
        page_query = {"limit": page.limit} if unpaged and is_first else page.query
        reply = await self.request_repo("GET", target, params={**query, **page_query})
        ranks = [row.rank for row in decode_rows(reply, row_type)]
        total_count = reply.headers.get("x-total-count", "")
        has_more = len(ranks) == page.limit or (total_count.isdecimal() and page.start + len(ranks) < int(total_count))
        return reply, advance_position(position, page, ranks, has_more)

    async def iterate_pages(self, target: str, query: Query) -> AsyncIterator[Reply]:
        """Yield each page of the `issues` or `pulls` that match `query`."""
        position = ListPosition()
        for _ in range(MAX_PAGES):
            reply, next_position = await self.fetch_page(target, query, IssueKey, position)
            yield reply
            if next_position is None:
                return
            position = next_position
        raise self.build_page_limit_error(target)
