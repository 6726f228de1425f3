"""The client of several projects."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from adapters.forge.member import MemberClient
from adapters.forge.options import get_namespace, list_namespaces
from adapters.forge.organisation import OrganisationClient
from adapters.forge.payloads import Repository
from adapters.forge.qualifier import Qualifier
from adapters.trackers.gitlab.accounts import AccountCache
from adapters.trackers.gitlab.catalog import ProjectCatalog
from adapters.trackers.gitlab.client import GitLabClient
from adapters.trackers.gitlab.feed import ChangeFeed
from adapters.trackers.gitlab.label_names import NameHistory
from adapters.trackers.gitlab.options import get_site_url
from adapters.trackers.gitlab.source import ServedProject
from runtime.api import Changes, Connection, Http, Item, Relation, RepositoryUnavailable


class GitLabMember(MemberClient, GitLabClient):
    async def get_project(self) -> Repository:
        self.project = self.directory.get_payload(self.repository_id) or await self.get_repository()
        return self.project

    def record_repository(self, repository: Repository) -> Repository:
        """The directory stores the projects, and reports a move."""
        return repository


class GitLabOrganisation(OrganisationClient[GitLabMember]):
    def __init__(self, connection: Connection[Any], http: Http) -> None:
        super().__init__(connection, http, get_site_url(connection))
        self._accounts, self._discovered_ids = AccountCache(), set[int]()
        self._name_history = NameHistory()
        self._catalog, self._feed = ProjectCatalog(self.coordination), ChangeFeed(self)

    def create_member(self, connection: Connection[Any]) -> GitLabMember:
        member = GitLabMember(connection, self.http)
        member.accounts, member.name_history = self._accounts, self._name_history
        return member

    async def read_repository(self, path: str) -> Repository | None:
        return await self._catalog.read_project(path)

    async def list_owner_repositories(self, owner: str) -> Sequence[Repository] | None:
        return await self._catalog.list_projects(owner)

    async def check(self) -> None:
        await self.coordination.check()
        if self.connection.is_polled:
            await self.refresh_projects()
        self.check_wildcard_owners()

    async def refresh_projects(self) -> None:
        await self._catalog.advance_refresh(self.directory)

    async def discover_projects(self, server_ids: Collection[int]) -> None:
        for server_id in sorted(set(server_ids) - self._discovered_ids):
            if self.directory.get_repository(repository_id := self.directory.to_repository_id(server_id)) is None:
                with suppress(RepositoryUnavailable):
                    await self.directory.reload(repository_id)
                self._discovered_ids.add(server_id)

    async def list_projects(self) -> Sequence[ServedProject]:
        if not self.directory.repositories:
            await self.refresh_projects()
        return [
            ServedProject(
                repository.id,
                payload.id,
                get_namespace(repository.full_name),
                next(filter(self.directory.is_wildcard_owner, list_namespaces(repository.full_name)), ""),
            )
            for repository in self.directory.list_served()
            if (payload := self.directory.get_payload(repository.id))
        ]

    async def route_project(self, repository_id: str) -> tuple[GitLabMember, Qualifier]:
        return await self.route_repository(repository_id)

    async def changes(self, cursor: str | None) -> Changes:
        self.coordination.report_token_expiry()
        return await self._feed.read_changes(cursor)

    async def candidates(self) -> Sequence[Item]:
        return await self._feed.list_open_items()

    async def link(self, item_id: str, relation: Relation, other_id: str) -> None:
        if relation == "relates-to":
            member, _, number = await self.route_item(item_id)
            await member.relate_issues(number, await self.build_reference(other_id, member))
        else:
            await super().link(item_id, relation, other_id)

    async def check_merge_access(self, branch: str) -> None:
        member, _ = await self.route_repository()
        await member.check_merge_access(branch)

    async def add_child(self, parent_id: str, child_id: str) -> None:
        parent_client, _, parent_number = await self.route_item(parent_id)
        child_client, _, child_number = await self.route_item(child_id)
        child = await child_client.get_issue_payload(child_number)
        await child_client.set_parent(child, await parent_client.get_issue_payload(parent_number))
