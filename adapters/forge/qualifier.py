"""Converts the numbers that the client of one repository returns to the ids of an organisation."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from adapters.forge.directory import RepositoryDirectory
from runtime.api import Blocker, Comment, Item, Pull, Repository, Thread, build_item_id


@dataclass(frozen=True)
class Qualifier:
    directory: RepositoryDirectory
    repository: Repository

    def qualify_id(self, number: str) -> str:
        return build_item_id(number, self.repository.id)

    def qualify_reference(self, reference: str) -> str:
        """`reference` is a number, or `owner/name#number`. That stays if the feed does not show the repository."""
        full_name, _, number = reference.rpartition("#")
        repository = self.directory.find_repository(full_name) if full_name else self.repository
        is_served = repository and not (full_name and repository.skip_reason)
        return build_item_id(number, repository.id) if repository and is_served else reference

    def qualify_blockers(self, blockers: Iterable[Blocker]) -> tuple[Blocker, ...]:
        return tuple(replace(blocker, id=self.qualify_reference(blocker.id)) for blocker in blockers)

    def qualify_item(self, item: Item) -> Item:
        name = (self.directory.get_repository(self.repository.id) or self.repository).name  # it may just have changed
        blockers = item.blocked_by and self.qualify_blockers(item.blocked_by)
        number = f"#{item.id}" if item.identifier[:1].isalnum() else item.identifier  # see `PullNumbering`
        return replace(item, id=self.qualify_id(item.id), identifier=name + number, blocked_by=blockers)

    def qualify_comment(self, comment: Comment) -> Comment:
        return replace(comment, item_id=self.qualify_id(comment.item_id))

    def qualify_thread(self, thread: Thread) -> Thread:
        comments = tuple(map(self.qualify_comment, thread.comments))
        return replace(thread, item=self.qualify_item(thread.item), comments=comments)

    def qualify_pull(self, pull: Pull) -> Pull:
        return replace(pull, id=self.qualify_id(pull.id))
