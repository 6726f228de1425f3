"""The verbs of the `Forge` protocol, and the payloads of reviews and commit statuses."""

from abc import abstractmethod
from base64 import b64encode
from collections.abc import Sequence
from datetime import datetime
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from adapters.forge.payloads import Authored, User
from adapters.forge.repository import RepositoryApi, parse_number
from runtime.api import Anchor, CheckResult, Comment, Pull, Rejected, Reply, Unavailable, Verdict

CHECK_READ_ATTEMPTS = 3
"""How often the checks of a commit are read, if they change between two pages."""
PROBE_BRANCH = "boardmate-permission-check"
CHANGES_REQUESTED_TEXT = "Changes were requested."


def to_check_state(conclusion: str | None) -> Literal["pending", "success", "failure", "cancelled"]:
    """A run that awaits approval has no result for the code, so it counts as pending."""
    if conclusion == "cancelled":
        return "cancelled"
    if conclusion in ("success", "warning", "neutral", "skipped"):
        return "success"
    return "failure" if conclusion in ("failure", "error", "timed_out", "startup_failure") else "pending"


def check_head(pull: PullRequest, expected_head: str) -> None:
    """Raise `Rejected` unless `expected_head` is the head of `pull`."""
    if not expected_head or pull.head.sha != expected_head:
        raise Rejected(f"The head of pull request #{pull.number} is {pull.head.sha}, not {expected_head or 'empty'}.")


class CommitStatus(Struct):
    id: int
    context: str
    state: str
    description: str | None = None
    target_url: str | None = None

    def to_check(self, id_prefix: str) -> CheckResult:
        state, summary, url = to_check_state(self.state), self.description or "", self.target_url or ""
        return CheckResult(name=self.context, state=state, summary=summary, url=url, id=f"{id_prefix}:{self.id}")


class BranchRepository(Struct):
    id: int
    clone_url: str = ""


class Branch(Struct):
    ref: str
    sha: str
    label: str | None = None
    repo: BranchRepository | None = None
    """None if the fork was deleted."""


class PullRequest(Authored, frozen=True, kw_only=True):
    number: int
    state: str
    head: Branch
    base: Branch
    title: str = ""
    merged: bool = False
    merged_at: str | None = None
    mergeable: bool | None = None
    draft: bool = False
    maintainer_can_modify: bool = False
    requested_reviewers: list[User | None] | None = None

    @property
    def is_from_fork(self) -> bool:
        return not (self.head.repo and self.base.repo and self.head.repo.id == self.base.repo.id)

    @property
    def branch(self) -> str:
        return self.head.ref

    def to_pull(self) -> Pull:
        """Convert the fields that mean the same on every forge."""
        fork = self.head.repo if self.is_from_fork and self.maintainer_can_modify else None
        return Pull(
            id=str(self.number),
            url=self.html_url,
            branch=self.branch,
            head=self.head.sha,
            state="open" if self.state == "open" else "merged" if self.merged or self.merged_at else "closed",
            conflicted=self.state == "open" and self.mergeable is False,  # None while the server is still checking
            base=self.base.ref,
            base_commit=self.base.sha,
            head_ref=f"refs/pull/{self.number}/head",
            title=self.title,
            body=self.body or "",
            author=self.author,
            is_draft=self.draft,
            is_from_fork=self.is_from_fork,
            fork_url=(fork and fork.clone_url) or None,
            requested_reviewers=tuple(user.login for user in self.requested_reviewers or () if user),
        )


class Review(Authored, frozen=True, kw_only=True):
    state: str
    commit_id: str | None = None
    submitted_at: datetime | None = None

    @property
    def verdict(self) -> Verdict | None:
        if self.state == "APPROVED":
            return Verdict("approved", self.commit_id or "")
        requests_changes = self.state in ("REQUEST_CHANGES", "CHANGES_REQUESTED")
        return Verdict("changes_requested", self.commit_id or "") if requests_changes else None

    def to_comments(self, pull_id: str, position: float) -> list[Comment]:
        """Return the review's text and verdict as one comment, or no comment if it has neither."""
        body, verdict = (self.body or "").strip(), self.verdict
        if self.submitted_at is None or not (body or verdict):
            return []
        if not body and verdict and verdict.state == "changes_requested":
            body = CHANGES_REQUESTED_TEXT
        comment = self.build_comment(pull_id, position, self.submitted_at, self.submitted_at, "review-")
        return [replace(comment, body=body, verdict=verdict)]


class InlineComment(Authored, frozen=True, kw_only=True):
    path: str
    diff_hunk: str = ""
    created_at: datetime
    updated_at: datetime

    def to_comment(self, pull_id: str, position: float, line: int | None, thread: str) -> Comment:
        comment = self.build_comment(pull_id, position, self.created_at, self.updated_at, "review-line-")
        return replace(comment, anchor=Anchor(thread=thread, path=self.path, line=line, hunk=self.diff_hunk))


class PullVerbs(RepositoryApi):
    git_username: ClassVar[str]
    """The user name that accompanies a token in HTTP Basic authentication."""

    @abstractmethod
    async def check_pull_permission(self) -> None:
        """Raise as `check_pull_access` does, if the credential may not open pull requests."""

    @abstractmethod
    async def list_review_comments(self, pull_id: str) -> list[Comment]:
        """Return the texts and inline comments of the submitted reviews that are not dismissed, in any order."""

    async def git_authorization(self) -> str:
        return "Basic " + b64encode(f"{self.git_username}:{await self.get_token()}".encode()).decode()

    async def check_pull_access(self) -> None:
        await self.check_pull_permission()
        if not (await self.get_repository()).has_pull_requests:
            raise Rejected(f"Pull requests are disabled in {self.repo_name}; enable them in its settings.")

    async def default_branch(self) -> str:
        return (await self.get_repository()).default_branch

    async def reviews(self, pull_id: str) -> Sequence[Comment]:
        return sorted(await self.list_review_comments(pull_id), key=lambda comment: (comment.position, comment.id))


class GitHubStylePulls(PullVerbs):
    """The further verbs of a forge whose `pulls` routes and payloads follow GitHub's."""

    pull_type: ClassVar[type[PullRequest]] = PullRequest

    @abstractmethod
    async def list_open_pulls(self, branch: str) -> Sequence[PullRequest]:
        """Return at least the open pull requests from `branch`."""

    @abstractmethod
    async def post_pull(self, fields: dict[str, Any]) -> Reply | None:
        """Create a pull request from `fields`, or return None if the branch already has an open one."""

    async def build_pull(self, pull: PullRequest) -> Pull:
        """Convert `pull`, which is a `pull_type`. Override this to add the fields that need more requests."""
        return pull.to_pull()

    async def get_pull_request(self, pull_id: str) -> PullRequest:
        return (await self.request_repo("GET", f"pulls/{parse_number(pull_id)}")).json(self.pull_type)

    async def find_pull(self, branch: str) -> Pull | None:
        for pull in sorted(await self.list_open_pulls(branch), key=lambda pull: pull.number):
            if pull.branch == branch and not pull.is_from_fork:
                return await self.build_pull(pull)
        return None

    async def probe_pull_creation(self) -> Reply:
        """Request a pull request from a branch into itself. The server checks permissions before it refuses that."""
        fields = {"head": PROBE_BRANCH, "base": PROBE_BRANCH, "title": "Permission check", "body": ""}
        return await self.request_repo("POST", "pulls", fields, kind="read", allow=(404, 409, 422))

    async def pull(self, pull_id: str) -> Pull:
        return await self.build_pull(await self.get_pull_request(pull_id))

    async def open_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        return await self.create_or_find_pull({"head": branch, "base": base, "title": title, "body": body})

    async def create_or_find_pull(self, fields: dict[str, Any]) -> Pull:
        branch = fields["head"]
        if reply := await self.post_pull(fields):
            return await self.build_pull(reply.json(self.pull_type))
        if existing := await self.find_pull(branch):
            return existing
        raise Unavailable(f"Tracker {self.connection.name} has a pull request from {branch}, but does not list it yet.")
