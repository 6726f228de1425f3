"""Requests to one repository: authentication and pagination."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Unpack

from adapters.forge import ForgeClient
from adapters.forge.payloads import Repository, decode_rows
from adapters.forge.pulls import GitHubStylePulls
from adapters.forge.repository import Query, RequestOptions
from adapters.trackers.github.app import create_authenticator
from adapters.trackers.github.options import Options, parse_endpoint
from runtime.api import MAX_PAGES, Connection, Http, Reply, Unauthorized, Unavailable

PAGE_SIZE = 100


def get_next_query(reply: Reply, query: Query, row_count: int) -> dict[str, str | int] | None:
    """Return the next page's query, or None. A full page is never the last: HTTP 304 hides a new `Link` header."""
    if reply.next_query is not None:
        return dict(reply.next_query)
    return {**query, "page": int(query.get("page", 1)) + 1} if row_count == PAGE_SIZE and "after" not in query else None


class GitHubApi(ForgeClient, GitHubStylePulls):
    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self.urls = parse_endpoint(connection.endpoint)
        self.app = create_authenticator(connection, http)

    @property
    def site_url(self) -> str:
        return self.urls.site

    async def get_token(self) -> str:
        return (await self.app.get_grant()).token if self.app else await super().get_token()

    async def send_request(
        self, method: str, path: str, json: object = None, **options: Unpack[RequestOptions]
    ) -> Reply:
        return await self.send_authorized(
            lambda headers: self.http.request(method, path, json=json, headers=headers, **options)
        )

    async def send_authorized(self, send: Callable[[dict[str, str]], Awaitable[Reply]]) -> Reply:
        """Call `send` with the `Authorization` header, and once more if an app's token is refused."""
        token = await self.get_token()
        try:
            return await send({"Authorization": f"Bearer {token}"})
        except Unauthorized:
            if self.app is None:
                raise
            # The request had no effect. The token may be revoked, or older than a permission that the app has gained.
            self.app.discard_token(token)
        return await send({"Authorization": f"Bearer {await self.get_token()}"})

    async def get_repository(self) -> Repository:
        reply = await self.send_request("GET", self.repo_path, allow=(404,))
        if problem := self.find_repository_problem(reply):
            raise Unavailable(f"Tracker {self.connection.name} cannot use {self.repo_name}, {problem}.")
        return reply.json(Repository)

    async def list_rows[Row](self, target: str, row_type: type[Row], query: Query | None = None) -> list[Row]:
        return await self.collect_pages(target, lambda reply: decode_rows(reply, row_type), query)

    async def collect_pages[Row](
        self, target: str, decode_page: Callable[[Reply], Sequence[Row]], query: Query | None = None
    ) -> list[Row]:
        """Return the rows that `decode_page` finds in every page of `target`."""
        rows: list[Row] = []
        query = {**(query or {}), "per_page": PAGE_SIZE}
        for _ in range(MAX_PAGES):
            reply = await self.request_repo("GET", target, params=query)
            rows += (page := decode_page(reply))
            if (query := get_next_query(reply, query, len(page))) is None:
                return rows
        raise self.build_page_limit_error(target)
