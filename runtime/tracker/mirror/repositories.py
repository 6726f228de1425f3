"""The stored list of a forge's repositories."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from runtime.domain.model.items import normalize_name
from runtime.domain.model.messages import BlockersChanged, RepositoriesChanged
from runtime.domain.model.repositories import Repository, get_repository_id
from runtime.domain.ports.forge import Repositories
from runtime.domain.ports.tracker import Client
from runtime.domain.rules import visibility
from runtime.execution.git.addresses import is_same_origin
from runtime.tracker.dependencies import TrackerDependencies

UNLISTED = "the tracker no longer lists it"
FOREIGN_URL = "its clone address is not on the tracker's site"
MAX_FORMER_NAMES = 10


def restrict_to_site(repository: Repository, site_urls: Sequence[str]) -> Repository:
    """Return `repository` as skipped and with no clone address, if that address is on none of `site_urls`."""
    is_foreign = site_urls and not any(is_same_origin(repository.url, site_url) for site_url in site_urls)
    return replace(repository, url="", skip_reason=FOREIGN_URL) if is_foreign else repository


class RepositoryCatalog:
    """The only writer of the list. A repository that the tracker no longer lists stays, with a `skip_reason`."""

    def __init__(self, tracker: str, dependencies: TrackerDependencies, *, share_private: bool = False) -> None:
        self._tracker, self._bus = tracker, dependencies.bus
        self._share_private = share_private
        self._rows = dependencies.store.open_values(f"repositories/{tracker}")
        self._by_id = msgspec.convert(dict(self._rows), dict[str, Repository])
        self._listed: Sequence[Repository] = ()
        self.version = 0
        """It increases whenever the list changes."""
        self.site_urls: Sequence[str] = ()
        """The tracker's own addresses, if it has any. The credential goes only to a clone address on one of them."""
        self._index_names()

    def __iter__(self) -> Iterator[Repository]:
        return iter(self._by_id.values())

    def __len__(self) -> int:
        return len(self._by_id)

    @property
    def is_organisation(self) -> bool:
        return len(self._by_id) > 1

    def get_repository(self, repository_id: str) -> Repository | None:
        return self._by_id.get(repository_id)

    def get_item_repository(self, item_id: str) -> Repository | None:
        return self._by_id.get(get_repository_id(item_id))

    def find_repository(self, name: str) -> Repository | None:
        """Return the repository whose name or full name is `name`, in any letter case, or else that had that name."""
        return self._by_name.get(normalize_name(name))

    def get_skip_reason(self, repository_id: str) -> str | None:
        """Return why the fleet leaves one repository of an organisation alone, in words that name it."""
        repository = self._by_id.get(repository_id)
        if repository and repository.skip_reason and (self.is_organisation or not repository.url):
            return f"the repository {repository.full_name} is skipped, as {repository.skip_reason}"
        return None

    def list_named(self, name: str) -> Sequence[Repository]:
        """Like `find_repository`, but also return those of any owner whose name without the owner is `name`."""
        exact = self.find_repository(name)
        return (exact,) if exact else self._by_short_name.get(normalize_name(name), ())

    def is_public(self, repository_id: str) -> bool:
        return visibility.is_public(self._get_source(repository_id))

    def may_name(self, source_id: str, target_id: str) -> bool:
        """Return True if the repository `source_id`, or one of its items, may be named in `target_id`."""
        return source_id == target_id or visibility.may_name(self._get_source(source_id), self._by_id.get(target_id))

    def may_share_text(self, source_id: str, target_id: str, *, has_consent: bool = False) -> bool:
        """Return True if text of the repository `source_id` may reach the repository `target_id`, or a run in it.

        Pass `has_consent` for text that a person has approved for the target, such as the steps of a plan.
        """
        source, target = self._get_source(source_id), self._by_id.get(target_id)
        has_consent = has_consent or self._share_private
        return source_id == target_id or visibility.may_share_text(source, target, has_consent=has_consent)

    def _get_source(self, repository_id: str) -> Repository | None:
        """A repository that is no longer listed may have become private, so its visibility is not known."""
        repository = self._by_id.get(repository_id)
        return repository if repository and repository.skip_reason != UNLISTED else None

    def refresh_from_client(self, client: Client) -> None:
        """Store what `client` has listed. It sends no request."""
        if not isinstance(client, Repositories) or (listed := client.get_repositories()) is self._listed:
            return
        self._listed = listed
        current = {key: replace(old, skip_reason=UNLISTED) for key, old in self._by_id.items()}
        current |= {repository.id: self._merge_repository(repository) for repository in listed}
        if changed := {key: new for key, new in current.items() if new != self._by_id.get(key)}:
            self._rows.update(changed)
            self._by_id, self.version = current, self.version + 1
            self._index_names()
            self._bus.publish(RepositoriesChanged(self._tracker))
            if self.is_organisation:  # a `skip_reason` suspends work, and a name decides what a CI-Blocker stops
                self._bus.publish(BlockersChanged())

    def _merge_repository(self, new: Repository) -> Repository:
        """Return `new` with its former names, and without a clone address that is on another site."""
        new = restrict_to_site(new, self.site_urls)
        old = self._by_id.get(new.id, new)
        known = dict.fromkeys((old.full_name, *old.former_names, *new.former_names))
        names = (name for name in known if name != new.full_name)
        return replace(new, former_names=tuple(names)[:MAX_FORMER_NAMES])

    def _index_names(self) -> None:
        self.has_private = any(repository.is_private for repository in self)
        listed_last = sorted(self, key=lambda repository: repository.skip_reason != UNLISTED)
        former = [(name, each) for each in listed_last for name in each.former_names]
        former += [(name.partition("/")[2], each) for name, each in former if "/" not in each.name]
        current = [(name, each) for each in listed_last for name in (each.name, each.full_name)]
        self._by_name = {normalize_name(name): each for name, each in (*former, *current)}
        self._by_short_name: dict[str, list[Repository]] = {}
        for each in self:
            self._by_short_name.setdefault(normalize_name(each.full_name.rpartition("/")[2]), []).append(each)
