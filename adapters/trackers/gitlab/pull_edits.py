"""Edits merge requests, requests reviews, and gives the identity for commits."""

from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec import Raw

from adapters.trackers.gitlab.graphql import build_global_id
from adapters.trackers.gitlab.pull_payloads import MergeRequestDetail, build_pull_path, format_title, strip_draft_prefix
from adapters.trackers.gitlab.quick_actions import escape_quick_actions
from adapters.trackers.gitlab.reviews import ReviewReader
from runtime.api import CommitIdentity, Pull, PullChange, Rejected

_REREVIEW_MUTATION = """mutation Rereview($path: ID!, $iid: String!, $user: UserID!) {
  mergeRequestReviewerRereview(input: {projectPath: $path, iid: $iid, userId: $user}) { errors }
}"""


class PullEdits(ReviewReader):
    async def get_commit_identity(self) -> CommitIdentity:
        """GitLab uses `commit_email` for the commits that it makes for the account, so it is not private."""
        user = await self.get_current_user()
        email = user.commit_email or f"{user.id}-{user.username}@users.noreply.{urlsplit(self.site_url).hostname}"
        return CommitIdentity(user.name or user.username, email)

    async def edit_pull(self, pull_id: str, change: PullChange) -> Pull:
        merge_request = await self.get_merge_request(pull_id)
        if fields := _list_changed_fields(merge_request, change):
            merge_request = await self._update_merge_request(pull_id, fields)
        if change.add_reviewers and merge_request.is_open:
            merge_request = await self._request_reviews(merge_request, change.add_reviewers)
        return await self.convert_merge_request(merge_request)

    async def _update_merge_request(self, pull_id: str, fields: object) -> MergeRequestDetail:
        reply = await self.request_repo("PUT", build_pull_path(pull_id), fields, kind="idempotent")
        return reply.json(MergeRequestDetail)

    async def _request_reviews(self, merge_request: MergeRequestDetail, usernames: Sequence[str]) -> MergeRequestDetail:
        """Add one reviewer at a time: GitLab ignores the list if it refuses one. The Free tier keeps the first."""
        pull_id, author = merge_request.item_id, merge_request.author
        is_pending = {reviewer.user.id: reviewer.is_pending for reviewer in await self.list_reviewers(pull_id)}
        approved_commits = await self.get_approved_commits(pull_id)
        for user_id in dict.fromkeys([await self.find_user_id(username) for username in usernames]):
            is_approver = user_id in approved_commits
            if user_id is None or (author and author.id == user_id):
                continue
            if is_approver and approved_commits[user_id] == merge_request.sha:  # a request would revoke the approval
                continue
            with suppress(Rejected):
                if user_id not in is_pending:
                    reviewer_ids = [*(user.id for user in merge_request.reviewers or ()), user_id]
                    merge_request = await self._update_merge_request(pull_id, {"reviewer_ids": reviewer_ids})
                # An outdated approval must be revoked, or GitLab would not let its author approve the head.
                if is_approver or is_pending.get(user_id) is False:
                    user = build_global_id("User", user_id)
                    variables = {"path": self.repo_name, "iid": str(merge_request.iid), "user": user}
                    await self.send_graphql(_REREVIEW_MUTATION, variables, Raw, kind="write")
        return merge_request


def _list_changed_fields(merge_request: MergeRequestDetail, change: PullChange) -> dict[str, str]:
    fields = {}
    is_draft = bool(merge_request.draft) if change.is_draft is None else change.is_draft
    title = merge_request.title if change.title is None else change.title
    if (strip_draft_prefix(title), is_draft) != (strip_draft_prefix(merge_request.title), bool(merge_request.draft)):
        fields["title"] = format_title(title, is_draft=is_draft)
    if change.body is not None and change.body != merge_request.to_pull().body:
        fields["description"] = escape_quick_actions(change.body)
    return fields
