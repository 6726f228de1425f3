"""Reads pull requests and their reviews."""

from collections.abc import Sequence
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from adapters.forge.pulls import InlineComment, PullRequest, Review
from adapters.forge.repository import parse_number
from adapters.trackers.github.approvals import Approvals
from adapters.trackers.github.graphql import GraphqlApi
from adapters.trackers.github.options import Options
from adapters.trackers.github.payloads import (
    COPILOT_DISPLAY_LOGIN,
    COPILOT_REVIEWER_LOGIN,
    GitHubPull,
    compute_position,
)
from adapters.trackers.github.rules import BranchRules
from runtime.api import Comment, Connection, Http, Pull, Rejected, Reply, TrackerError, normalize_name

QUEUE_SETTING_LIFETIME = 3600
"""Seconds for which a base is assumed to still have no merge queue. GraphQL has no conditional requests."""
_QUEUE_QUERY = """query($owner: String!, $name: String!, $number: Int!) { repository(owner: $owner, name: $name) {
  pullRequest(number: $number) { isMergeQueueEnabled isInMergeQueue }
} }"""


class QueueState(Struct, rename="camel"):
    is_merge_queue_enabled: bool
    is_in_merge_queue: bool


class _InlineComment(InlineComment, frozen=True, kw_only=True):
    pull_request_review_id: int | None = None
    in_reply_to_id: int | None = None
    line: int | None = None
    original_line: int | None = None


class Pulls(Approvals, BranchRules, GraphqlApi):
    pull_type = GitHubPull

    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self._queue_settings: dict[str, tuple[bool, float]] = {}
        """For each base branch, whether it has a merge queue, and when that was read."""

    async def get_pull_request(self, pull_id: str) -> GitHubPull:
        return cast("GitHubPull", await super().get_pull_request(pull_id))

    async def build_pull(self, pull: PullRequest) -> Pull:
        result = pull.to_pull()
        if pull.state != "open":
            return result
        base = await self.get_branch_details(pull.base.ref)  # `pull.base.sha` does not follow pushes to the base
        return replace(
            result,
            base_commit=base.commit.sha if base else result.base_commit,
            is_merge_scheduled=result.is_merge_scheduled or await self._is_queued(pull),
        )

    async def get_queue_state(self, pull: PullRequest) -> QueueState:
        state = await self.query_pull(_QUEUE_QUERY, str(pull.number), QueueState)
        self._queue_settings[pull.base.ref] = state.is_merge_queue_enabled, self.http.now()
        return state

    async def _is_queued(self, pull: PullRequest) -> bool:
        has_queue, read_time = self._queue_settings.get(pull.base.ref, (False, 0))
        if pull.draft or not (has_queue or self.http.now() - read_time >= QUEUE_SETTING_LIFETIME):
            return False
        try:
            return (await self.get_queue_state(pull)).is_in_merge_queue
        except TrackerError:
            if has_queue:
                raise
            return False  # most repositories have no queue, and their pull requests need no GraphQL

    async def list_open_pulls(self, branch: str) -> Sequence[PullRequest]:
        query = {"state": "open", "head": f"{self.repo_name.partition('/')[0]}:{branch}", "direction": "asc"}
        return await self.list_rows("pulls", GitHubPull, query)

    async def post_pull(self, fields: dict[str, Any]) -> Reply | None:
        try:
            return await self.request_repo("POST", "pulls", fields)
        except Rejected as error:
            if "already exists" not in str(error):
                raise
            return None

    async def list_review_comments(self, pull_id: str) -> list[Comment]:
        target = f"pulls/{parse_number(pull_id)}"
        comments: list[Comment] = []
        reviews: dict[int | None, Review] = {}
        for review in await self.list_rows(f"{target}/reviews", Review):
            if review.state not in ("PENDING", "DISMISSED") and review.submitted_at:
                reviews[review.id] = review
                is_moved = review.state == "APPROVED" and not await self.is_commit_reviewed(pull_id, review)
                verified = replace(review, commit_id=None) if is_moved else review
                comments += verified.to_comments(pull_id, compute_position(review.submitted_at, review.id))
        for inline in await self.list_rows(f"{target}/comments", _InlineComment) if reviews else ():
            if (parent := reviews.get(inline.pull_request_review_id)) and parent.submitted_at:
                # An inline comment is drafted earlier, but becomes visible only when its review is submitted.
                created_at, line = (
                    max(inline.created_at, parent.submitted_at),
                    inline.line or inline.original_line or None,
                )
                # Its author is the review's, but Copilot has another login here.
                published = replace(
                    inline, created_at=created_at, updated_at=max(created_at, inline.updated_at), user=parent.user
                )
                thread = str(inline.in_reply_to_id or inline.id)
                comments.append(published.to_comment(pull_id, compute_position(created_at, inline.id), line, thread))
        return list(map(self._rename_copilot, comments))

    def _rename_copilot(self, comment: Comment) -> Comment:
        """Name Copilot's reviewer as GitHub's pages do, if `trusted` does."""
        if comment.author != COPILOT_REVIEWER_LOGIN:
            return comment
        is_listed = normalize_name(COPILOT_DISPLAY_LOGIN) in map(normalize_name, self.connection.trusted)
        return replace(comment, author=COPILOT_DISPLAY_LOGIN) if is_listed else comment
