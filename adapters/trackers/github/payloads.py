"""What GitHub adds to the shared payloads."""

from datetime import datetime

from msgspec import Raw, Struct
from msgspec.structs import replace

from adapters.forge.payloads import Issue, IssueComment
from adapters.forge.pulls import PullRequest
from runtime.api import Pull

COPILOT_REVIEWER_LOGIN = "copilot-pull-request-reviewer[bot]"
COPILOT_DISPLAY_LOGIN = "Copilot"
"""The same account's login in inline comments and review requests."""


def compute_position(created_at: datetime, object_id: int) -> float:
    """Order by time, and by id only within a second: comments, reviews and events have separate id sequences."""
    return created_at.timestamp() + (object_id % 2**20 + 1) / 2**21


class GitHubComment(IssueComment, frozen=True, kw_only=True):
    issue_url: str

    def get_position(self) -> float:
        return compute_position(self.created_at, self.id)


class _DependencySummary(Struct, frozen=True):
    total_blocked_by: int


class _IssueLabel(Struct, frozen=True):
    name: str = ""


class GitHubIssue(Issue, frozen=True, kw_only=True):
    repository_url: str
    labels: list[_IssueLabel | str] | None = None  # type: ignore[assignment]
    issue_dependencies_summary: _DependencySummary | None = None

    @property
    def label_names(self) -> tuple[str, ...]:
        names = (label if isinstance(label, str) else label.name for label in self.labels or ())
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def repo_name(self) -> str:
        return "/".join(self.repository_url.split("/")[-2:])

    @property
    def may_have_blockers(self) -> bool:
        summary = self.issue_dependencies_summary
        return self.pull_request is None and (summary is None or summary.total_blocked_by > 0)


class _Team(Struct):
    slug: str


class GitHubPull(PullRequest, frozen=True, kw_only=True):
    node_id: str
    mergeable_state: str = "unknown"
    """Missing in a list. It has one value, so `blocked` may hide `behind`."""
    auto_merge: dict[str, Raw] | None = None
    stack: dict[str, Raw] | None = None
    requested_teams: list[_Team] | None = None

    def to_pull(self) -> Pull:
        is_open = self.state == "open"
        return replace(
            super().to_pull(),
            is_behind=is_open and self.mergeable_state == "behind",
            is_merge_scheduled=is_open and self.auto_merge is not None,
        )
