"""The names of one tracker's items. In an organisation they follow a renamed repository, unlike `Item.identifier`."""

from dataclasses import dataclass

from runtime.domain.model.items import Item
from runtime.domain.model.repositories import Repository, build_item_id, split_item_id
from runtime.domain.ports.tracker import Traits
from runtime.domain.rules.references import format_number, parse_number, split_reference
from runtime.tracker.mirror.repositories import RepositoryCatalog


@dataclass(frozen=True)
class ItemNames:
    repositories: RepositoryCatalog
    traits: Traits

    def format_reference(self, item: Item) -> str:
        """Return the item's name for people, such as `#12` or `site#12`."""
        numbering = self.traits.pull_numbering
        if repository := self._get_repository(item):
            return repository.name + format_number(item.id, numbering)
        if numbering and item.is_pull:
            return format_number(item.id, numbering)
        return self.traits.reference.format(item.identifier)

    def format_link(self, item: Item, source_id: str | None) -> str:
        """Return a reference that the tracker links in text of its repository `source_id`, or with None of any."""
        if (repository := self._get_repository(item)) is None:
            return self.format_reference(item)
        name = "" if source_id == repository.id else repository.full_name
        return name + format_number(item.id, self.traits.pull_numbering)

    def split_reference(self, reference: str) -> tuple[str, str]:
        """Return the repository's name in `reference`, which may be empty, and the id within that repository."""
        return split_reference(reference, self.traits.pull_numbering)

    def parse_number(self, text: str) -> str | None:
        """Return `text` as an id has it, or None if it is no item's number."""
        return parse_number(text, self.traits.pull_numbering)

    def parse_reference(self, reference: str) -> str | None:
        """Return the id of the item `site#12` or `acme/site#12`, or None if `reference` names no known repository."""
        name, text = self.split_reference(reference)
        repository, number = self.repositories.find_repository(name), self.parse_number(text)
        return build_item_id(number, repository.id) if name and repository and number else None

    def get_number(self, item: Item) -> str:
        """Return the identifier without its repository's name."""
        return split_item_id(item.id)[0] if self._get_repository(item) else item.identifier

    def _get_repository(self, item: Item) -> Repository | None:
        # `acme/*` may match only one repository so far.
        is_named = self.repositories.is_organisation or self.split_reference(item.identifier)[0]
        return self.repositories.get_item_repository(item.id) if is_named else None
