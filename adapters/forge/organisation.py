"""The client of a tracker with several repositories. Each verb is passed to the client of one of them.

An adapter subclasses `OrganisationClient`, and implements these:

| Hook | Does |
| --- | --- |
| `create_member` | Makes the client of one repository: a class with the bases `MemberClient` and the adapter's client |
| `list_owner_repositories` | Lists the repositories of `owner/*` |
| `changes`, `candidates` | Read many repositories in few requests |

`changes` calls `directory.refresh_if_due()`, shows only `directory.list_served()`, converts rows with a `Qualifier`,
and catches `RepositoryUnavailable`, so that one repository does not stop the others. A further verb takes a line for
`route_item` or `route_repository`, and a line that calls the member and qualifies its result.
"""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from adapters.forge.issues import order_dependency
from adapters.forge.member import MemberClient
from adapters.forge.router import RepositoryRouter
from runtime.api import (
    Attachment,
    Blocker,
    Change,
    Changes,
    CheckResult,
    Checks,
    Comment,
    CommitIdentity,
    Draft,
    Item,
    Pull,
    PullChange,
    PullReview,
    Relation,
    Thread,
)

_REPOSITORY_NAME = re.compile(r"\A[\w./-]*#?")
"""The start of a qualified identifier. What remains of `site#12` is `12`, and of `site!12` is `!12`."""


class OrganisationClient[Member: MemberClient](RepositoryRouter[Member]):
    @abstractmethod
    async def changes(self, cursor: str | None) -> Changes:
        """See `Feed`. It also accepts the cursor of a client for the coordination repository alone."""

    @abstractmethod
    async def candidates(self) -> Sequence[Item]:
        """Return the open items of every repository that is not skipped."""

    def authentic(self, headers: Mapping[str, str], body: bytes, secret: str) -> bool:
        return self.coordination.authentic(headers, body, secret)

    async def get_board_uid(self) -> str:
        return await self.coordination.get_board_uid()

    async def whoami(self) -> str:
        return await self.coordination.whoami()

    async def get_commit_identity(self) -> CommitIdentity:
        return await self.coordination.get_commit_identity()

    async def can_write(self, account: str) -> bool:
        member, _ = await self.route_repository()
        return await member.can_write(account)

    async def is_member(self, account: str) -> bool:
        member, _ = await self.route_repository()
        return await member.is_member(account)

    async def prepare_labels(self, extra: Sequence[str], create: bool) -> Sequence[str]:
        member, _ = await self.route_repository()
        return await member.prepare_labels(extra, create)

    async def list_label_ids(self) -> Mapping[str, Sequence[str]]:
        member, _ = await self.route_repository()
        return await member.list_label_ids()

    async def list_closed_items(self, since: float) -> Sequence[Item]:
        member, qualifier = await self.route_repository()
        return list(map(qualifier.qualify_item, await member.list_closed_items(since)))

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        """Raise `RepositoryUnavailable` for an item of a lost repository: omitted, it would count as deleted."""
        items: list[Item] = []
        for item_id in ids:
            member, qualifier, number = await self.route_item(item_id)
            items += map(qualifier.qualify_item, await member.fetch([number]))
        return items

    async def read(self, item: Item) -> Thread:
        member, qualifier, number = await self.route_item(item.id)
        return qualifier.qualify_thread(await member.read(_localize_item(item, number)))

    async def create(self, draft: Draft, key: str) -> Item:
        member, qualifier = await self.route_repository(draft.repository_id or None)
        return qualifier.qualify_item(await member.create(draft, key))

    async def update(self, item: Item, change: Change) -> Item:
        member, qualifier, number = await self.route_item(item.id)
        result = await member.update(_localize_item(item, number), change)
        if result.blocked_by is item.blocked_by:  # passed through, so they are already qualified
            return replace(qualifier.qualify_item(result), blocked_by=item.blocked_by)
        return qualifier.qualify_item(result)

    async def comment(self, item_id: str, body: str, key: str) -> Comment:
        member, qualifier, number = await self.route_item(item_id)
        return qualifier.qualify_comment(await member.comment(number, body, key))

    async def edit_comment(self, item_id: str, comment_id: str, body: str) -> Comment:
        member, qualifier, number = await self.route_item(item_id)
        return qualifier.qualify_comment(await member.edit_comment(number, comment_id, body))

    async def delete_comment(self, item_id: str, comment_id: str) -> None:
        member, _, number = await self.route_item(item_id)
        await member.delete_comment(number, comment_id)

    async def blockers(self, item_id: str) -> Sequence[Blocker]:
        member, qualifier, number = await self.route_item(item_id)
        return qualifier.qualify_blockers(await member.blockers(number))

    async def link(self, item_id: str, relation: Relation, other_id: str) -> None:
        blocked_id, blocker_id = order_dependency(item_id, relation, other_id)
        member, _, number = await self.route_item(blocked_id)
        await member.ensure_blocker(number, await self.build_reference(blocker_id, member))

    async def list_attachments(self, item: Item, comments: Sequence[Comment]) -> Sequence[Attachment]:
        """Each `download_url` starts with the repository's id, by which `download_attachment` is routed."""
        member, qualifier, number = await self.route_item(item.id)
        local_comments = [replace(comment, item_id=number) for comment in comments]
        return [
            replace(attachment, download_url=f"{qualifier.repository.id} {attachment.download_url}")
            for attachment in await member.list_attachments(_localize_item(item, number), local_comments)
        ]

    async def download_attachment(self, attachment: Attachment, max_bytes: int) -> bytes:
        repository_id, _, download_url = attachment.download_url.partition(" ")
        member, _ = await self.route_repository(repository_id)
        return await member.download_attachment(replace(attachment, download_url=download_url), max_bytes)

    async def git_authorization(self) -> str:
        return await self.coordination.git_authorization()

    async def check_pull_access(self) -> None:
        member, _ = await self.route_repository()
        await member.check_pull_access()

    async def default_branch(self) -> str:
        member, _ = await self.route_repository()
        return await member.default_branch()

    async def checks(self, ref: str) -> Checks:
        member, _ = await self.route_repository()
        return await member.checks(ref)

    async def log_tail(self, check: CheckResult) -> str:
        member, _ = await self.route_repository()
        return await member.log_tail(check)

    async def list_required_checks(self, branch: str) -> Sequence[str] | None:
        member, _ = await self.route_repository()
        return await member.list_required_checks(branch)

    async def find_pull(self, branch: str) -> Pull | None:
        member, qualifier = await self.route_repository()
        return qualifier.qualify_pull(pull) if (pull := await member.find_pull(branch)) else None

    async def open_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        member, qualifier = await self.route_repository()
        return qualifier.qualify_pull(await member.open_pull(branch, base, title, body))

    async def open_draft_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        member, qualifier = await self.route_repository()
        return qualifier.qualify_pull(await member.open_draft_pull(branch, base, title, body))

    async def pull(self, pull_id: str) -> Pull:
        member, qualifier, number = await self.route_item(pull_id)
        return qualifier.qualify_pull(await member.pull(number))

    async def edit_pull(self, pull_id: str, change: PullChange) -> Pull:
        member, qualifier, number = await self.route_item(pull_id)
        return qualifier.qualify_pull(await member.edit_pull(number, change))

    async def reviews(self, pull_id: str) -> Sequence[Comment]:
        member, qualifier, number = await self.route_item(pull_id)
        return list(map(qualifier.qualify_comment, await member.reviews(number)))

    async def submit_review(self, pull_id: str, review: PullReview) -> None:
        member, _, number = await self.route_item(pull_id)
        await member.submit_review(number, review)

    async def reply_to_thread(self, pull_id: str, thread: str, body: str) -> None:
        member, _, number = await self.route_item(pull_id)
        await member.reply_to_thread(number, thread, body)

    async def resolve_thread(self, pull_id: str, thread: str) -> bool:
        member, _, number = await self.route_item(pull_id)
        return await member.resolve_thread(number, thread)

    async def update_branch(self, pull_id: str, expected_head: str) -> None:
        member, _, number = await self.route_item(pull_id)
        await member.update_branch(number, expected_head)

    async def merge_pull(self, pull_id: str, expected_head: str) -> Literal["merged", "scheduled"]:
        member, _, number = await self.route_item(pull_id)
        return await member.merge_pull(number, expected_head)

    async def cancel_merge(self, pull_id: str) -> None:
        member, _, number = await self.route_item(pull_id)
        await member.cancel_merge(number)


def _localize_item(item: Item, number: str) -> Item:
    return replace(item, id=number, identifier=_REPOSITORY_NAME.sub("", item.identifier) or number)
