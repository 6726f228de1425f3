"""The client of several repositories."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from adapters.forge.options import get_owner
from adapters.forge.organisation import OrganisationClient
from adapters.forge.payloads import Repository, User
from adapters.forge.repository import Query
from adapters.trackers.forgejo.account import SharedCache
from adapters.trackers.forgejo.api import MissingScope, Options, get_site_url
from adapters.trackers.forgejo.member import ForgejoMember
from adapters.trackers.forgejo.organisation_feed import OrganisationFeed
from runtime.api import MAX_PAGES, Changes, Connection, Http, Item, build_path, normalize_name


class _SearchResult(Struct):
    data: list[Repository] | None = None


class _Owned(Struct):
    owner: User


class ForgejoOrganisation(OrganisationClient[ForgejoMember]):
    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http, get_site_url(connection))
        self._cache, self._feed = SharedCache(), OrganisationFeed(self)
        self._owner_ids: dict[str, int] = {}

    def create_member(self, connection: Connection[Any]) -> ForgejoMember:
        return ForgejoMember(connection, self.http, self._cache)

    async def changes(self, cursor: str | None) -> Changes:
        return await self._feed.read_changes(cursor)

    async def candidates(self) -> Sequence[Item]:
        return await self._feed.list_open_items()

    async def list_owner_repositories(self, owner: str) -> Sequence[Repository] | None:
        """Unlike an owner's own lists, the search also serves a collaborator of a private organisation."""
        if (owner_id := await self._find_owner_id(owner)) is None:
            return None
        rows: list[Repository] = []
        limit = await self.coordination.get_page_size()
        query: Query = {"uid": owner_id, "exclusive": "true", "sort": "id", "order": "asc", "limit": limit}
        for page_number in range(1, MAX_PAGES):
            reply = await self.http.request("GET", "repos/search", params={**query, "page": page_number})
            rows += (page := reply.json(_SearchResult).data or [])
            if len(page) < limit or reply.headers.get("x-total-count") == str(len(rows)):
                return rows
        raise self.coordination.build_page_limit_error(f"the repositories of {owner}")

    async def _find_owner_id(self, owner: str) -> int | None:
        """A private organisation is hidden from a collaborator, but the payload of its repository has the id."""
        if owner not in self._owner_ids:
            selection = self.directory.selection
            names = (selection.coordination, *selection.names)
            name = next((name for name in names if normalize_name(get_owner(name)) == normalize_name(owner)), None)
            if account := await self._read_account(owner):
                self._owner_ids[owner] = account.id
            elif name:
                reply = await self.http.request("GET", build_path("repos", *name.split("/")), allow=(403, 404))
                if reply.status < 400 and normalize_name(reply.json(_Owned).owner.login) == normalize_name(owner):
                    self._owner_ids[owner] = reply.json(_Owned).owner.id
        return self._owner_ids.get(owner)

    async def _read_account(self, login: str) -> User | None:
        """A token without the scope `read:user` is refused what an anonymous request may read."""
        path = build_path("users", login)
        try:
            reply = await self.http.request("GET", path, allow=(403, 404))
        except MissingScope:
            reply = await self.http.request("GET", path, headers={"authorization": ""}, allow=(401, 403, 404))
        return reply.json(User) if reply.status < 400 else None
