"""Finds the client of the repository that a verb of an organisation is for."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from adapters.forge import payloads
from adapters.forge.directory import RepositoryDirectory
from adapters.forge.member import MemberClient, MemberObserver
from adapters.forge.options import narrow_connection
from adapters.forge.qualifier import Qualifier
from runtime.api import COORDINATION_ID, Connection, Http, Repository, SettingsError, split_item_id


class RepositoryRouter[Member: MemberClient](ABC):
    """`select_repository` makes shallow copies, so a subclass keeps its changing state in mutable attributes."""

    def __init__(self, connection: Connection[Any], http: Http, site_url: str) -> None:
        """Clone URLs start with `site_url`."""
        self.connection, self.http = connection, http
        self.directory = RepositoryDirectory(connection, self, site_url)
        self.selected_id = COORDINATION_ID
        self._members: dict[str, Member] = {}

    @abstractmethod
    def create_member(self, connection: Connection[Any]) -> Member:
        """Return a client that uses `self.http`, for the one repository in `connection.options.repo`."""

    @abstractmethod
    async def list_owner_repositories(self, owner: str) -> Sequence[payloads.Repository] | None:
        """Return the repositories of the user or organisation `owner`, or None if it does not exist or is hidden.

        A repository is skipped unless its `can_push` is True.
        """

    async def read_repository(self, path: str) -> payloads.Repository | None:
        """Return the repository at `path`, which has its name or its id, or None if it is missing or hidden."""
        reply = await self.coordination.send_request("GET", path, allow=(403, 404, 451))
        return reply.json(payloads.Repository) if reply.status < 400 else None

    @property
    def coordination(self) -> Member:
        """The client of the coordination repository. It also sends the requests that concern no repository."""
        repository = self.directory.get_repository(COORDINATION_ID)
        full_name = repository.full_name if repository else self.directory.selection.coordination
        return self._get_member(COORDINATION_ID, full_name)

    def _get_member(self, repository_id: str, full_name: str) -> Member:
        if (member := self._members.get(repository_id)) is None:
            observer = MemberObserver(self.connection.observer, full_name)
            member = self.create_member(replace(narrow_connection(self.connection, full_name), observer=observer))
            member.join_organisation(self.directory, repository_id)
            self._members[repository_id] = member
        member.repo_name = full_name
        return member

    async def route_repository(self, repository_id: str | None = None) -> tuple[Member, Qualifier]:
        """Return the client of `repository_id`, by default the selected one. Raise `RepositoryUnavailable` if lost."""
        repository = await self.directory.resolve(self.selected_id if repository_id is None else repository_id)
        return self._get_member(repository.id, repository.full_name), Qualifier(self.directory, repository)

    async def route_item(self, item_id: str) -> tuple[Member, Qualifier, str]:
        """Like `route_repository`, for the repository of `item_id`. The third value is the item's number."""
        number, repository_id = split_item_id(item_id)
        return *await self.route_repository(repository_id), number

    async def build_reference(self, item_id: str, member: Member) -> str:
        """Return `item_id` as `member` writes it: a number, or `owner/name#number` in another repository."""
        other, _, number = await self.route_item(item_id)
        return number if other is member else f"{other.repo_name}#{number}"

    def get_repositories(self) -> Sequence[Repository]:
        return self.directory.repositories

    def select_repository(self, repository_id: str) -> Self:
        view = copy.copy(self)
        view.selected_id = repository_id
        return view

    async def check(self) -> None:
        await self.coordination.check()
        if self.connection.is_polled:
            await self.directory.refresh_if_due()
        self.check_wildcard_owners()

    def check_wildcard_owners(self) -> None:
        for entry in self.directory.missing_entries:
            if entry.endswith("*"):
                problem = f"names {entry}, whose owner does not exist or is hidden from the credential"
                raise SettingsError(f"trackers.{self.connection.name}.repo {problem}.")
