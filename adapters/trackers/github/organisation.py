"""The client of several repositories. They share one credential's rate limits, write pacing and app token."""

from collections.abc import Sequence

import httpx
from msgspec.structs import replace

from adapters.forge.organisation import OrganisationClient
from adapters.forge.payloads import Permissions, Repository
from adapters.trackers.github.app import create_authenticator
from adapters.trackers.github.graphql import GraphqlQuota
from adapters.trackers.github.listing import RepositoryLister
from adapters.trackers.github.member import GitHubMember
from adapters.trackers.github.options import Options, parse_endpoint
from adapters.trackers.github.organisation_feed import OrganisationFeed
from runtime.api import Changes, Connection, Http, Item, SettingsError


class GitHubOrganisation(OrganisationClient[GitHubMember]):
    def __init__(self, connection: Connection[Options], http: Http, transport: httpx.AsyncBaseTransport | None) -> None:
        super().__init__(connection, http, parse_endpoint(connection.endpoint).site)
        self._app = create_authenticator(connection, http)
        self._transport, self._graphql_quota = transport, GraphqlQuota()
        self._lister = RepositoryLister(self.coordination)
        self._feed = OrganisationFeed(self)

    def create_member(self, connection: Connection[Options]) -> GitHubMember:
        member = GitHubMember(connection, self.http)
        member.app, member.graphql_quota, member.transport = self._app, self._graphql_quota, self._transport
        return member

    async def check(self) -> None:
        if self._app and self.directory.selection.has_several_owners:
            raise SettingsError(
                f"trackers.{self.connection.name}.repo names several owners, but an app's token covers only one. "
                "Use one tracker for each owner, or a user's token."
            )
        await super().check()

    async def list_owner_repositories(self, owner: str) -> Sequence[Repository] | None:
        rows = (await self._lister.list_installed()).values() if self._app else await self._lister.list_owned(owner)
        return None if rows is None else [await self._correct_permissions(row) for row in rows]

    async def read_repository(self, path: str) -> Repository | None:
        repository = await super().read_repository(path)
        return repository and await self._correct_permissions(repository)

    async def _correct_permissions(self, repository: Repository) -> Repository:
        """Return `repository` with the credential's write access, which the payload shows only for a classic token."""
        can_write = repository.can_push
        if self._app:  # it can also read a public repository on which it is not installed
            is_installed = repository.private or repository.id in await self._lister.list_installed()
            can_write = is_installed and (await self._app.get_grant()).permissions.get("issues") == "write"
        member = self._members.get(str(repository.id))
        return replace(repository, permissions=Permissions(push=can_write and not (member and member.is_write_denied)))

    async def changes(self, cursor: str | None) -> Changes:
        return await self._feed.read_changes(cursor)

    async def candidates(self) -> Sequence[Item]:
        return await self._feed.list_open_items()

    async def add_child(self, parent_id: str, child_id: str) -> None:
        parent_client, _, parent_number = await self.route_item(parent_id)
        child_client, _, child_number = await self.route_item(child_id)
        await parent_client.add_sub_issue(parent_number, child_client, child_number)
