"""The payloads of merge requests and of the project settings that govern them, and the prefix that marks a draft."""

import re

from msgspec import Struct

from adapters.trackers.gitlab.ids import parse_pull_id
from adapters.trackers.gitlab.payloads import MergeRequest, User
from adapters.trackers.gitlab.quick_actions import unescape_quick_actions
from runtime.api import Pull, Rejected

DRAFT_PREFIX = "Draft: "
MAX_TITLE_LENGTH = 255
_DRAFT_PREFIXES = re.compile(r"\A(?:(?:\[draft\]|\(draft\)|draft:)\s*)+", re.IGNORECASE)


def build_pull_path(pull_id: str) -> str:
    """Return the API path of `pull_id`, relative to its project. Raise `NotFound` for an issue's id."""
    return f"merge_requests/{parse_pull_id(pull_id)}"


def strip_draft_prefix(title: str) -> str:
    return _DRAFT_PREFIXES.sub("", title.strip())


def format_title(title: str, *, is_draft: bool) -> str:
    """Return `title` with a draft prefix only if `is_draft`, shortened to the length that GitLab accepts."""
    if not title.strip():
        raise Rejected("A merge request's title must not be empty.")
    return ((DRAFT_PREFIX if is_draft else "") + (strip_draft_prefix(title) or "Draft"))[:MAX_TITLE_LENGTH].rstrip()


class ForgeSettings(Struct, frozen=True):
    """A project's payload. The Free tier omits the fields for merge trains."""

    merge_requests_access_level: str | None = None
    builds_access_level: str | None = None
    only_allow_merge_if_pipeline_succeeds: bool | None = None
    remove_source_branch_after_merge: bool | None = None
    squash_option: str | None = None
    merge_pipelines_enabled: bool | None = None
    merge_trains_enabled: bool | None = None

    @property
    def has_merge_trains(self) -> bool:
        return bool(self.merge_pipelines_enabled and self.merge_trains_enabled)


class Commit(Struct, frozen=True):
    id: str
    parent_ids: list[str] | None = None
    author_email: str | None = None


class Branch(Struct, frozen=True):
    commit: Commit
    can_push: bool | None = None


class Reviewer(Struct, frozen=True):
    user: User
    state: str | None = None

    @property
    def is_pending(self) -> bool:
        """GitLab keeps a reviewer in the list after their review."""
        return self.state in ("unreviewed", "review_started")


class DiffRefs(Struct, frozen=True):
    base_sha: str | None = None


class MergeRequestDetail(MergeRequest, frozen=True, kw_only=True):
    source_branch: str
    target_branch: str
    sha: str | None = None
    """A background job sets it, so it lags behind a push."""
    source_project_id: int | None = None
    """None if the fork was deleted."""
    target_project_id: int | None = None
    allow_collaboration: bool | None = None
    draft: bool | None = None
    reviewers: list[User] | None = None
    has_conflicts: bool | None = None
    detailed_merge_status: str | None = None
    """Names only the first condition that is not met."""
    merge_when_pipeline_succeeds: bool | None = None
    """True for auto-merge and in a merge train. It stays set after the merge."""
    squash_on_merge: bool | None = None
    diff_refs: DiffRefs | None = None
    merge_error: str | None = None
    diverged_commits_count: int | None = None
    rebase_in_progress: bool | None = None

    @property
    def is_open(self) -> bool:
        """The state is `locked` while GitLab merges."""
        return self.state not in ("closed", "merged")

    @property
    def is_from_fork(self) -> bool:
        return self.source_project_id is None or self.source_project_id != self.target_project_id

    @property
    def is_conflicted(self) -> bool:
        """`has_conflicts` is false during a check, and is also true if there is no commit or a branch is missing."""
        is_empty = self.detailed_merge_status == "commits_status" or self.diff_refs == DiffRefs(self.sha)
        return bool(self.is_open and self.has_conflicts and not is_empty)

    @property
    def is_merge_scheduled(self) -> bool:
        return bool(self.is_open and self.merge_when_pipeline_succeeds)

    def to_pull(self) -> Pull:
        """Convert the fields that need no further request."""
        return Pull(
            id=self.item_id,
            url=self.web_url or "",
            branch=self.source_branch,
            head=self.sha or "",
            state="open" if self.is_open else "merged" if self.state == "merged" else "closed",
            conflicted=self.is_conflicted,
            base=self.target_branch,
            head_ref=f"refs/merge-requests/{self.iid}/head",
            title=strip_draft_prefix(self.title),
            body=unescape_quick_actions(self.description or ""),
            author=self.author_name,
            is_draft=bool(self.draft),
            is_behind=self.is_open and self.detailed_merge_status == "need_rebase",
            is_from_fork=self.is_from_fork,
            is_merge_scheduled=self.is_merge_scheduled,
        )
