"""What the client of one repository does differently as a member of an organisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import anyio

from adapters.forge import ForgeClient
from adapters.forge.directory import RepositoryDirectory
from adapters.forge.labels import list_missing_names
from adapters.forge.payloads import Label, Repository
from adapters.forge.repository import RequestOptions
from runtime.api import COORDINATION_ID, Observer, Rejected, Reply, SettingsError, TrackerReadOnly, UnexpectedReply

if TYPE_CHECKING:
    from runtime.api import (
        Attachments,
        BoardIdentity,
        ClosedItems,
        Forge,
        Merging,
        PullEditing,
        RequiredChecks,
        Reviewing,
        Writer,
    )

    class _AdapterVerbs(
        Attachments, BoardIdentity, ClosedItems, Forge, Merging, PullEditing, RequiredChecks, Reviewing, Writer
    ):
        """The verbs that each adapter's client adds to `ForgeClient`."""

else:
    _AdapterVerbs = object


@dataclass
class MemberObserver:
    """Gives each repository its own problems, so that a success in one does not clear a problem of another."""

    observer: Observer
    full_name: str

    def request(self, method: str, status: int | None) -> None:
        self.observer.request(method, status)

    def quota(self, remaining: float) -> None:
        self.observer.quota(remaining)

    def problem(self, subject: str, message: str | None) -> None:
        self.observer.problem(f"{subject} of {self.full_name}", message)


class MemberClient(ForgeClient, _AdapterVerbs):
    """A mixin that precedes the adapter's client in a class's bases. Its ids are still plain numbers."""

    def join_organisation(self, directory: RepositoryDirectory, repository_id: str) -> None:
        self.directory, self.repository_id = directory, repository_id
        self._label_creation_lock = anyio.Lock(fast_acquire=True)

    async def get_repository(self) -> Repository:
        """Fetch the repository by its id, which follows a rename. Raise if its items cannot be read."""
        repository = await self.directory.reload(self.repository_id)
        self.repo_name = repository.full_name
        if self.connection.needs_issues and not repository.has_own_issues:
            raise self.directory.build_error(self.repo_name, "its issues are disabled")
        return repository

    async def request_repo(
        self, method: str, target: str, json: object = None, **options: Unpack[RequestOptions]
    ) -> Reply:
        """Raise `RepositoryUnavailable` for a refusal that is due to the state of this repository alone."""
        try:
            return await super().request_repo(method, target, json, **options)
        except TrackerReadOnly:
            if self.repository_id == COORDINATION_ID:
                raise
            await self.get_repository()
            raise self.directory.build_error(self.repo_name, "it is archived") from None
        except Rejected:
            repository = self.directory.get_repository(self.repository_id)
            if method != "GET" and repository and repository.skip_reason:
                raise self.directory.build_error(self.repo_name, repository.skip_reason) from None
            raise

    def is_repository_error(self, method: str, error: Rejected | UnexpectedReply) -> bool:
        """A write may be rejected by another repository, which has taken the old name."""
        return (method != "GET" and isinstance(error, Rejected)) or super().is_repository_error(method, error)

    def build_settings_error(self, key: str, problem: str) -> SettingsError:
        """Only the coordination repository is checked."""
        problem = problem.replace(f"trackers.{self.connection.name}.repo ", "that key ")
        return super().build_settings_error("coordination_repo" if key == "repo" else key, problem)

    async def resolve_labels(self, names: Sequence[str], refresh: bool = False) -> list[list[Label]]:
        """Create the fleet's labels when the first is needed. People need the others, such as the hold label, then."""
        try:
            return await super().resolve_labels(names, refresh)
        except Rejected:
            creatable = self.connection.list_creatable_labels()
            missing = list_missing_names(names, await self.get_labels())
            if self.repository_id == COORDINATION_ID or list_missing_names(missing, creatable):
                raise
        await self.create_missing_labels(creatable)
        return await super().resolve_labels(names)

    async def create_missing_labels(self, names: Sequence[str]) -> None:
        async with self._label_creation_lock:
            labels = await self.get_labels(refresh=True)
            try:
                self.validate_labels(labels, ())
            except SettingsError as error:
                raise Rejected(f"{self.repo_name}: {error}") from None
            for name in list_missing_names(names, labels):
                if list_missing_names([name], await self.get_labels()):  # `names` may have two spellings of one
                    await self.create_label(name.strip())
