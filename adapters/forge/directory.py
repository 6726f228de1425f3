"""The repositories that a tracker's `repo` selects, as the server last showed them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import anyio
from msgspec.structs import replace

from adapters.forge import payloads
from adapters.forge.options import Selection, get_namespace, get_owner, list_namespaces
from runtime.api import (
    COORDINATION_ID,
    Connection,
    Repository,
    RepositoryUnavailable,
    Unavailable,
    build_path,
    normalize_name,
)

MIN_LISTING_INTERVAL = 60
LISTING_SECONDS_PER_REPOSITORY = 0.3
"""The interval between two listings grows with their size, so that their rate of requests does not."""
MAX_NAMED_READS = 10
"""If `repo` names more repositories of one owner, that owner's repositories are listed."""
MAX_REPORTED_NAMES = 10
_ARCHIVED = "it is archived"
_HIDDEN = "it does not exist or is hidden from the credential"


class RepositorySource(Protocol):
    async def read_repository(self, path: str) -> payloads.Repository | None: ...

    async def list_owner_repositories(self, owner: str) -> Sequence[payloads.Repository] | None: ...


class _Entry(NamedTuple):
    payload: payloads.Repository
    expires_at: float
    """When its name must be verified again, as another repository may have taken it."""


def _compute_listing_interval(repository_count: int) -> float:
    return max(MIN_LISTING_INTERVAL, LISTING_SECONDS_PER_REPOSITORY * repository_count)


class RepositoryDirectory:
    """Every `repository_id` is the core's, which is `COORDINATION_ID` for the coordination repository."""

    def __init__(self, connection: Connection[Any], source: RepositorySource, site_url: str) -> None:
        self._connection, self._source, self._site_url = connection, source, site_url
        self.selection: Selection = connection.options.parse_selection()
        self._has_several_owners = self.selection.has_several_owners
        self._entries: dict[str, _Entry] = {}
        self._wildcard_owners = set(map(normalize_name, self.selection.wildcard_owners))
        self._named_ids = {COORDINATION_ID}
        self._ids_by_former_name: dict[str, str | None] = {}
        """The repository to which the server redirects each `table_repositories` name that no repository has."""
        self._listed_at: float | None = None
        self._lock = anyio.Lock(fast_acquire=True)
        self._by_id: dict[str, Repository] = {}
        self._by_full_name: dict[str, Repository] = {}
        self.repositories: Sequence[Repository] = ()
        """The same object until the list changes."""
        self.missing_entries: Sequence[str] = ()
        """The entries of `repo` that the last listing did not find."""

    def get_repository(self, repository_id: str) -> Repository | None:
        return self._by_id.get(repository_id)

    def find_repository(self, full_name: str) -> Repository | None:
        return self._by_full_name.get(normalize_name(full_name))

    def get_payload(self, repository_id: str) -> payloads.Repository | None:
        return entry.payload if (entry := self._entries.get(repository_id)) else None

    def list_served(self) -> list[Repository]:
        return [repository for repository in self.repositories if repository.skip_reason is None]

    def to_repository_id(self, server_id: int) -> str:
        coordination = self.get_payload(COORDINATION_ID)
        return COORDINATION_ID if coordination and coordination.id == server_id else str(server_id)

    def is_wildcard_owner(self, owner: str) -> bool:
        return normalize_name(owner) in self._wildcard_owners

    async def refresh_if_due(self, interval: float | None = None) -> bool:
        """List the repositories and return True, unless that was done within `interval` seconds or the usual time."""
        async with self._lock:
            interval = _compute_listing_interval(len(self._entries)) if interval is None else interval
            if is_due := self._listed_at is None or not 0 <= self._connection.now() - self._listed_at < interval:
                await self._refresh()
            return is_due

    async def resolve(self, repository_id: str) -> Repository:
        """Return the repository, which is read unless it is known. Raise as `reload` does."""
        entry = self._entries.get(repository_id)
        if entry is None or self._connection.now() > entry.expires_at:
            await self.reload(repository_id)
        return self._by_id[repository_id]

    async def reload(self, repository_id: str) -> payloads.Repository:
        """Read one repository by its id. Raise `RepositoryUnavailable` if it is lost or no longer selected."""
        if repository_id != COORDINATION_ID and COORDINATION_ID not in self._entries:
            await self.reload(COORDINATION_ID)
        old, payload = self.get_payload(repository_id), await self._read_by_id(repository_id)
        if payload and not self._is_selected(payload):  # it may be selected by a name that it no longer has
            await self.refresh_if_due(MIN_LISTING_INTERVAL)
        if payload and self._is_selected(payload) and self.to_repository_id(payload.id) == repository_id:
            self._store(repository_id, payload)
            return payload
        if self._entries.pop(repository_id, None):
            self._publish()
        reason = f"trackers.{self._connection.name}.repo does not select it" if payload else _HIDDEN
        raise self.build_error(old.full_name if old else f"with the id {repository_id[:20]}", reason)

    def build_error(self, name: str, reason: str) -> RepositoryUnavailable:
        return RepositoryUnavailable(f"Tracker {self._connection.name} cannot use the repository {name}: {reason}.")

    def _is_selected(self, payload: payloads.Repository) -> bool:
        is_named = self.to_repository_id(payload.id) in self._named_ids
        return is_named or any(map(self.is_wildcard_owner, list_namespaces(payload.full_name)))

    async def _read_by_id(self, repository_id: str) -> payloads.Repository | None:
        if repository_id != COORDINATION_ID:
            is_valid = repository_id.isascii() and repository_id.isdecimal() and len(repository_id) < 19
            return await self._source.read_repository(f"repositories/{repository_id}") if is_valid else None
        old, name = self.get_payload(COORDINATION_ID), self.selection.coordination
        payload = await (self._source.read_repository(f"repositories/{old.id}") if old else self._read_by_name(name))
        if payload is None:  # without its announcements, no work may go on
            raise Unavailable(f"Tracker {self._connection.name} no longer shows the coordination repository {name}.")
        if old is None:
            self._store(COORDINATION_ID, payload)
        return payload

    async def _read_by_name(self, full_name: str) -> payloads.Repository | None:
        """The server redirects from the old name of a repository."""
        return await self._source.read_repository(build_path("repos", *full_name.split("/")))

    def _store(self, repository_id: str, payload: payloads.Repository) -> None:
        is_changed = payload != self.get_payload(repository_id)
        self._entries[repository_id] = _Entry(payload, self._connection.now() + MIN_LISTING_INTERVAL)
        if is_changed:
            self._publish()

    async def _refresh(self) -> None:
        await self.resolve(COORDINATION_ID)
        listed, missing = dict[int, payloads.Repository](), list[str]()
        for owner in self.selection.wildcard_owners:
            if (rows := await self._source.list_owner_repositories(owner)) is None:
                missing.append(f"{owner}/*")
            listed |= {row.id: row for row in rows or ()}
        self._wildcard_owners |= {normalize_name(get_namespace(row.full_name)) for row in listed.values()}  # renamed
        named = await self._read_named(list(listed.values()))
        missing += [name for name in self.selection.names if name not in named]
        self._named_ids = {COORDINATION_ID, *(self.to_repository_id(row.id) for row in named.values())}
        current = {self.to_repository_id(row.id): row for row in (*listed.values(), *named.values())}
        for repository_id in sorted(self._entries.keys() - current.keys()):  # pages can shift while they are read
            if (payload := await self._read_by_id(repository_id)) and self._is_selected(payload):
                current[repository_id] = payload
        await self._resolve_former_names({normalize_name(row.full_name) for row in current.values()})
        self._listed_at, self.missing_entries = self._connection.now(), missing
        lifetime = 2 * _compute_listing_interval(len(current)) if self._connection.is_polled else MIN_LISTING_INTERVAL
        self._entries = {key: _Entry(payload, self._listed_at + lifetime) for key, payload in current.items()}
        self._publish()

    async def _read_named(self, listed: list[payloads.Repository]) -> dict[str, payloads.Repository]:
        """Return the repositories that `repo` names, by that name. Those in `listed` need no request."""
        owners = [normalize_name(get_owner(name)) for name in self.selection.names]
        for owner in sorted(set(owners) - self._wildcard_owners):
            if owners.count(owner) > MAX_NAMED_READS:
                listed += await self._source.list_owner_repositories(owner) or ()
        by_name = {normalize_name(row.full_name): row for row in listed}
        return {
            name: payload
            for name in self.selection.names
            if (payload := by_name.get(normalize_name(name)) or await self._read_by_name(name))
        }

    async def _resolve_former_names(self, current_names: set[str]) -> None:
        """Each name is read once, so that a table keeps its repository with a new state directory."""
        for name in self._connection.table_repositories:
            if normalize_name(name) not in current_names and name not in self._ids_by_former_name:
                payload = await self._read_by_name(name) if self._connection.options.is_full_name(name) else None
                self._ids_by_former_name[name] = self.to_repository_id(payload.id) if payload else None

    def _publish(self) -> None:
        home = normalize_name(get_owner(self._entries[COORDINATION_ID].payload.full_name))
        by_id = {}
        for key, (payload, _) in sorted(self._entries.items(), key=lambda pair: (len(pair[0]), pair[0])):
            has_owner = self._has_several_owners or normalize_name(get_owner(payload.full_name)) != home
            reason = None if key == COORDINATION_ID else self._find_skip_reason(payload)
            by_id[key] = payload.to_repository(self._site_url, key, has_owner=has_owner, skip_reason=reason)
        for name, repository_id in self._ids_by_former_name.items():
            if repository_id is not None and (repository := by_id.get(repository_id)):
                by_id[repository_id] = replace(repository, former_names=(*repository.former_names, name))
        if by_id != self._by_id:
            self._by_id, self.repositories = by_id, tuple(by_id.values())
            self._by_full_name = {normalize_name(each.full_name): each for each in self.repositories}
        if self._connection.is_polled:
            self._report_problems()

    def _find_skip_reason(self, payload: payloads.Repository) -> str | None:
        if payload.archived:
            return _ARCHIVED
        if self._connection.needs_issues and not payload.has_own_issues:
            return "its issues are disabled"
        if payload.mirror:
            return "it is a mirror"
        return None if payload.can_push or self._connection.read_only else "the credential cannot write to it"

    def _report_problems(self) -> None:
        """An archived repository is reported only if `repo` names it."""
        tracker, observer = self._connection.name, self._connection.observer
        skipped = [f"{entry} ({_HIDDEN})" for entry in self.missing_entries] + [
            f"{each.full_name} ({each.skip_reason})"
            for each in self.repositories
            if each.skip_reason and (each.skip_reason != _ARCHIVED or each.id in self._named_ids)
        ]
        rest = f", and {len(skipped) - MAX_REPORTED_NAMES} more" if len(skipped) > MAX_REPORTED_NAMES else ""
        message = f"Tracker {tracker} skips these repositories: {', '.join(skipped[:MAX_REPORTED_NAMES])}{rest}."
        observer.problem("repositories", message if skipped else None)
        old, new = self.selection.coordination, self._by_id[COORDINATION_ID].full_name
        message = (
            f"The repository {old} has moved to {new}, and the fleet follows it. Put the new name in "
            f"trackers.{tracker}.coordination_repo before the next start."
        )
        observer.problem("repository", None if normalize_name(old) == normalize_name(new) else message)
