"""The client of one repository of an organisation."""

from collections.abc import Sequence
from typing import Unpack

from adapters.forge.member import MemberClient
from adapters.forge.options import get_owner
from adapters.forge.payloads import Label
from adapters.forge.repository import Query, RequestOptions
from adapters.trackers.forgejo.account import SharedCache
from adapters.trackers.forgejo.api import Options
from adapters.trackers.forgejo.client import ForgejoClient
from adapters.trackers.forgejo.feed import OVERLAP_SECONDS
from adapters.trackers.forgejo.paging import ListPosition
from runtime.api import MAX_PAGES, Comment, Connection, Http, NotFound, Reply, normalize_name


class ForgejoMember(MemberClient, ForgejoClient):
    def __init__(self, connection: Connection[Options], http: Http, cache: SharedCache) -> None:
        super().__init__(connection, http)
        self.cache, self._page_size = cache, cache.page_size

    async def get_page_size(self) -> int:
        self.cache.page_size = await super().get_page_size()
        return self.cache.page_size

    async def request_repo(
        self, method: str, target: str, json: object = None, **options: Unpack[RequestOptions]
    ) -> Reply:
        """A team may grant the code without the issues. The repository's payload does not show that."""
        if not target.startswith("issues"):
            return await super().request_repo(method, target, json, **options)
        try:
            reply = await super().request_repo(method, target, json, **options)
        except NotFound:
            query: Query = {"type": "issues" if self.connection.needs_issues else "pulls", "limit": 1}
            if (await super().request_repo("GET", "issues", params=query, allow=(403, 404))).status < 400:
                raise
            error = self.directory.build_error(self.repo_name, "the credential cannot read its issues")
            self.connection.observer.problem("issues", str(error))
            raise error from None
        self.connection.observer.problem("issues", None)
        return reply

    async def resolve_labels(self, names: Sequence[str], refresh: bool = False) -> list[list[Label]]:
        await self.get_labels()  # so that a missing label causes a reload, which reads the organisation's too
        return await super().resolve_labels(names, refresh)

    async def ensure_label(self, name: str) -> None:
        if normalize_name(name) not in await self.get_labels():
            await self.create_missing_labels([name])

    async def list_organisation_labels(self) -> list[Label]:
        """The first load of a repository's labels uses those that were read for another."""
        owner, cached = get_owner(self.repo_name), self.cache.labels_by_owner
        if self._labels is not None or owner not in cached:
            cached[owner] = await super().list_organisation_labels()
        return cached[owner]

    async def list_comments_since(self, since: int) -> tuple[list[Comment], int]:
        """Return the comments that were posted or edited from `since` on, and the `since` of the next call."""
        comments: list[Comment] = []
        position, next_since = ListPosition(), None
        for _ in range(MAX_PAGES):
            reply, next_position = await self.fetch_comment_page(since, position)
            comments += self.decode_comments(reply)
            next_since = next_since or round(reply.date - reply.took) - OVERLAP_SECONDS
            if next_position is None:
                return comments, next_since
            position = next_position
        raise self.build_page_limit_error("comments")
