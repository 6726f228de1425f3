"""Pull requests and checks as a forge adapter returns them."""

from typing import Literal

from msgspec import Struct


class Pull(Struct, frozen=True, kw_only=True):
    id: str
    """Also its id as an item in the same tracker, which is how its labels and conversation are read."""
    url: str
    branch: str
    head: str
    state: Literal["open", "merged", "closed"]
    conflicted: bool = False
    """True only when the forge has finished checking and found a conflict."""
    base: str = ""
    """The branch that it merges into. Like the fields below, it is empty if the forge does not report it."""
    base_commit: str = ""
    """The current tip of `base`."""
    head_ref: str = ""
    """The ref of `head` in the base repository, such as `refs/pull/12/head`. A fork's commits are fetched from it."""
    title: str = ""
    """Without the prefix that marks a draft on some forges."""
    body: str = ""
    author: str = ""
    is_draft: bool = False
    is_behind: bool = False
    """`base` has commits that `head` lacks, and the forge refuses to merge it until it is updated."""
    is_from_fork: bool = False
    fork_url: str | None = None
    """The clone URL of the fork, if its author lets maintainers push to `branch`.

    Only its last two segments are used. Where owners nest, it is relative to the repository: `../../../dana/app.git`.
    """
    requested_reviewers: tuple[str, ...] = ()
    is_merge_scheduled: bool = False
    """It is in the forge's merge queue, or has auto-merge enabled."""


class PullSource(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a workspace gets the commits of a pull request that no job of the fleet opened."""

    id: str
    branch: str
    base: str = ""
    """Empty selects the repository's base branch."""
    ref: str | None = None
    """If set, the commits are read from this ref of the base repository, and nothing can be pushed."""
    fork_url: str | None = None
    """If set, `branch` is in this fork."""
    is_trusted: bool = False
    """False for a fork, and for an outsider's pull request."""

    @property
    def is_aliased(self) -> bool:
        """True if the commits are not on a branch of the base repository, so the workspace names its own branch."""
        return bool(self.ref or self.fork_url)


class PullChange(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An edit of one pull request. Applying it twice is harmless."""

    title: str | None = None
    body: str | None = None
    is_draft: bool | None = None
    add_reviewers: tuple[str, ...] = ()


class CommitIdentity(Struct, frozen=True):
    name: str
    email: str


class InlineComment(Struct, frozen=True):
    path: str
    line: int
    """In the new version of the file."""
    body: str


class PullReview(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A review to submit."""

    commit: str
    verdict: Literal["approve", "request_changes", "comment"]
    body: str
    comments: tuple[InlineComment, ...] = ()


class CheckResult(Struct, frozen=True, kw_only=True):
    name: str
    state: Literal["pending", "success", "failure", "cancelled"]
    """A run that timed out is a failure."""
    summary: str = ""
    url: str = ""
    id: str = ""
    """Identifies this result. A re-run has another id."""
    is_triggered_by_change: bool = True
    """False if neither a push nor a pull request started it, as for a scheduled run."""
    is_startup_failure: bool = False
    """It stands for a workflow that failed before it created its checks, whose names are therefore unknown."""


class Checks(Struct, frozen=True):
    """The latest result of each check on one commit, from every page."""

    commit: str
    checks: tuple[CheckResult, ...] = ()

    @property
    def failed(self) -> tuple[CheckResult, ...]:
        return tuple(check for check in self.checks if check.state == "failure")

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.state == "success" for check in self.checks)
