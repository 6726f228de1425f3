"""Requests to one project: errors, renames, pagination and GraphQL."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any, Unpack

from msgspec import Raw, Struct

from adapters.forge import ForgeClient
from adapters.forge.payloads import Repository, decode_rows
from adapters.forge.repository import Query, RequestOptions
from adapters.trackers.gitlab.errors import Forbidden, build_refusal
from adapters.trackers.gitlab.ids import build_item_path
from adapters.trackers.gitlab.options import get_site_url
from adapters.trackers.gitlab.payloads import DEVELOPER, Project
from runtime.api import (
    MAX_PAGES,
    NotFound,
    Rejected,
    Reply,
    RequestKind,
    TrackerReadOnly,
    Unavailable,
    UnexpectedReply,
    build_path,
)

PAGE_SIZE = 100
_REFUSAL_STATUSES = (400, 403, 404, 405, 406, 409, 412, 422)
_TRANSIENT_ERROR_TEXTS = ("timed out", "timeout", "internal server error", "too many times")


class _GraphqlError(Struct):
    message: str = ""


class _GraphqlReply(Struct):
    data: Raw = Raw(b"null")
    errors: list[_GraphqlError] | None = None


def get_next_query(reply: Reply, query: Query) -> Query | None:
    """Return the next page's query, or None. GitLab filters rows after paging, so a short page may not be the last."""
    if page := reply.headers.get("x-next-page"):
        return {**query, "page": page}
    return None if reply.next_query is None else dict(reply.next_query)


class GitLabApi(ForgeClient):
    """`http` has the base URL `<site>/api`, which REST and GraphQL share."""

    project: Repository | None = None
    """The project as it was last read."""

    @property
    def site_url(self) -> str:
        return get_site_url(self.connection)

    @property
    def repo_path(self) -> str:
        """Once the project's id is known, it is used: a rename or transfer keeps it."""
        return build_path("projects", self.project.id if self.project else self.repo_name)

    def build_item_url(self, item_id: str) -> str:
        return f"{self.site_url}/{self.repo_name}/-/{build_item_path(item_id)}"

    async def send_request(
        self, method: str, path: str, json: object = None, **options: Unpack[RequestOptions]
    ) -> Reply:
        """Send a request to `path` of the REST API. An error quotes the server's reason."""
        allowed = options.get("allow", ())
        options["allow"] = {status for status in range(300, 600) if status in allowed or status in _REFUSAL_STATUSES}
        reply = await super().send_request(method, f"v4/{path.lstrip('/')}", json, **options)
        if reply.status in _REFUSAL_STATUSES and reply.status not in allowed:
            raise build_refusal(reply, await self.get_token())
        return reply

    async def request_repo(
        self, method: str, target: str, json: object = None, **options: Unpack[RequestOptions]
    ) -> Reply:
        await self.get_project()
        try:
            return await super().request_repo(method, target, json, **options)
        except Forbidden, NotFound:
            project = await self.get_project()  # it has just been fetched
            if method != "GET" and project.archived:
                message = f"Tracker {self.connection.name} cannot write to {self.repo_name}, which is archived."
                raise TrackerReadOnly(message) from None
            if target.startswith("issues") and self.connection.needs_issues and not project.has_issues:
                message = f"Tracker {self.connection.name} cannot use {self.repo_name}, whose issues are disabled."
                raise Unavailable(message) from None
            raise

    def is_repository_error(self, method: str, error: Rejected | UnexpectedReply) -> bool:
        return isinstance(error, Forbidden | NotFound)

    async def get_project(self) -> Repository:
        """Return the project as it was last read. It is fetched if it was never read."""
        return self.project or await self.get_repository()

    async def get_repository(self) -> Repository:
        """Fetch the project. After a rename or transfer, `repo_name` is its new path."""
        try:
            project = (await self.send_request("GET", self.repo_path)).json(Project)
        except NotFound, Forbidden:
            raise Unavailable(f"Tracker {self.connection.name} no longer shows the project {self.repo_name}.") from None
        return self.record_repository(project.to_repository(project.access_level >= DEVELOPER))

    def record_repository(self, repository: Repository) -> Repository:
        self.project = repository
        if not self.is_own_repo(repository.full_name):
            self.connection.observer.problem(
                "repository",
                f"The project {self.connection.options.repo} has moved to {repository.full_name}, and the fleet "
                f"follows it. Put the new path in trackers.{self.connection.name}.repo and in the url of its repos "
                "table, and restart.",
            )
        self.repo_name = repository.full_name
        return super().record_repository(repository)

    async def iterate_pages(self, target: str, query: Query | None = None) -> AsyncGenerator[Reply]:
        """Yield each page of `target`, by offset. If a row is removed meanwhile, another may be skipped."""
        next_query: Query | None = {**(query or {}), "per_page": PAGE_SIZE}
        for _ in range(MAX_PAGES):
            assert next_query is not None
            yield (reply := await self.request_repo("GET", target, params=next_query))
            if (next_query := get_next_query(reply, next_query)) is None:
                return
        raise self.build_page_limit_error(target)

    async def list_rows[Row](self, target: str, row_type: type[Row], query: Query | None = None) -> list[Row]:
        return [row async for reply in self.iterate_pages(target, query) for row in decode_rows(reply, row_type)]

    async def send_graphql[Data](
        self, query: str, variables: Mapping[str, Any], data_type: type[Data], kind: RequestKind = "read"
    ) -> tuple[Data, Reply]:
        """Return the `data` of `query`, and the reply. Raise for any error, as the data may then be incomplete."""
        reply = await self.http.request("POST", "graphql", json={"query": query, "variables": variables}, kind=kind)
        body = reply.json(_GraphqlReply)
        if body.errors:
            detail = " ".join(body.errors[0].message.split())[:250].rstrip(".")
            is_transient = any(text in detail.lower() for text in _TRANSIENT_ERROR_TEXTS)
            raise (Unavailable if is_transient else Rejected)(f"{reply.subject} with an error: {detail}.")
        return replace(reply, body=bytes(body.data)).json(data_type), reply
