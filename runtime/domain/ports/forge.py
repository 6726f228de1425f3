"""What a tracker's client adds to be a forge: a repository's pull requests and checks.

A forge shows its pull requests in the feed as items with `is_pull`, and their conversation as comments. `fetch`,
`read`, `comment` and `update` take a pull request's id too.
"""

from collections.abc import Sequence
from typing import Literal, Protocol, Self, runtime_checkable

from runtime.domain.model.items import Comment
from runtime.domain.model.pulls import CheckResult, Checks, CommitIdentity, Pull, PullChange, PullReview
from runtime.domain.model.repositories import Repository


@runtime_checkable
class Repositories(Protocol):
    def get_repositories(self) -> Sequence[Repository]:
        """Return the tracker's repositories as last read by `check` or the feed, with no request.

        The result is the same object until the list changes. It includes the repository of every item in the feed.
        """


@runtime_checkable
class Organisation(Protocol):
    """A tracker with several repositories. Every item id and pull request id is built by `build_item_id`."""

    def select_repository(self, repository_id: str) -> Self:
        """Return a client whose verbs that take no id, such as `create`, `can_write` and `checks`, use that repository.

        They otherwise use the coordination repository. A verb that takes an id is the same on every such client.
        """


@runtime_checkable
class Forge(Protocol):
    async def git_authorization(self) -> str:
        """Return the `Authorization` header for git over HTTP. It is called before each use, as it may expire."""

    async def default_branch(self) -> str: ...

    async def find_pull(self, branch: str) -> Pull | None:
        """Return the open pull request from `branch` of the repository itself, never from a fork."""

    async def open_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        """Open a pull request, or return the existing one if the forge reports that there is one."""

    async def pull(self, pull_id: str) -> Pull: ...

    async def checks(self, ref: str) -> Checks:
        """Return the check results of `ref`, a branch or a commit."""

    async def log_tail(self, check: CheckResult) -> str:
        """Return the end of the failed `check`'s log, or "" if the forge provides none."""

    async def reviews(self, pull_id: str) -> Sequence[Comment]:
        """Return the submitted reviews' comments, oldest first, with ids that differ from the conversation's.

        A dismissed review is left out. An inline comment has an `anchor`. A review that approves or requests changes
        is a comment with a `verdict`, also if it has no text.
        """


@runtime_checkable
class PullAccess(Protocol):
    async def check_pull_access(self) -> None:
        """Verify, with no change to the forge, that `open_pull` is permitted. The core tests pushing itself.

        Raise `Unauthorized` if the credential lacks a permission, and `Rejected` if the repository takes no pull
        requests from it. Name the fix.
        """


@runtime_checkable
class MergeAccess(Protocol):
    async def check_merge_access(self, branch: str) -> None:
        """Raise `Rejected`, naming the fix, if the credential certainly may not merge into `branch`."""


@runtime_checkable
class PullEditing(Protocol):
    async def open_draft_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        """Like `open_pull`. Where the repository cannot have drafts, open an ordinary pull request."""

    async def edit_pull(self, pull_id: str, change: PullChange) -> Pull:
        """Apply `change`. A reviewer who cannot be requested, such as the author, is skipped."""

    async def get_commit_identity(self) -> CommitIdentity:
        """Return a name and an email address that the forge maps to the credential's account."""


@runtime_checkable
class RequiredChecks(Protocol):
    async def list_required_checks(self, branch: str) -> Sequence[str] | None:
        """Return `fnmatch` patterns for the checks that the protection of `branch` requires, or None if it has none."""


@runtime_checkable
class Reviewing(Protocol):
    async def submit_review(self, pull_id: str, review: PullReview) -> None:
        """Submit `review` whole. A verdict that the forge refuses from the author is submitted as `comment`."""

    async def reply_to_thread(self, pull_id: str, thread: str, body: str) -> None:
        """Post `body` in the inline thread whose `Anchor.thread` is `thread`."""

    async def resolve_thread(self, pull_id: str, thread: str) -> bool:
        """Mark `thread` as resolved. Return False if the forge's API cannot."""


@runtime_checkable
class Merging(Protocol):
    async def update_branch(self, pull_id: str, expected_head: str) -> None:
        """Have the forge merge the base into the branch. Raise `Rejected` on a conflict, or if the head differs."""

    async def merge_pull(self, pull_id: str, expected_head: str) -> Literal["merged", "scheduled"]:
        """Merge `expected_head` by the repository's method, or add it to the forge's queue where one is required.

        Raise `Rejected` if the head differs or the forge's rules refuse the merge. No other commit may be merged.
        """

    async def cancel_merge(self, pull_id: str) -> None:
        """Withdraw a scheduled merge. It succeeds if there is none."""


def select_repository[T](client: T, repository_id: str) -> T:
    """Return the client for the repository `repository_id`, which is `client` unless that is an `Organisation`."""
    return client.select_repository(repository_id) if repository_id and isinstance(client, Organisation) else client
