"""Submits reviews as draft notes, and answers and resolves inline threads.

The outbox recognises a review by the key in its summary, so the summary is published last. A repeated attempt deletes
the drafts of the earlier one, and skips the inline comments that it has published.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from adapters.forge.review_text import prepend_comments
from adapters.trackers.gitlab.errors import Forbidden
from adapters.trackers.gitlab.payloads import REVIEW_HEADER
from adapters.trackers.gitlab.pull_payloads import build_pull_path
from adapters.trackers.gitlab.quick_actions import escape_quick_actions
from adapters.trackers.gitlab.review_verdicts import format_review_header
from adapters.trackers.gitlab.reviews import Discussion, ReviewReader
from runtime.api import InlineComment, PullReview, Verdict, build_path
from runtime.domain.text.signature import parse_post


class DraftNote(Struct, frozen=True):
    id: int
    note: str | None = None
    line_code: str | None = None
    """None if the position is not in the diff. Publishing then discards the note without an error."""


class ReviewWriter(ReviewReader):
    async def submit_review(self, pull_id: str, review: PullReview) -> None:
        target, user = f"{build_pull_path(pull_id)}/draft_notes", await self.get_current_user()
        merge_request = await self.get_merge_request(pull_id)
        has_other_drafts = await self._delete_own_drafts(target, review)
        drafts, unanchored = await self._draft_inline_comments(pull_id, review)
        is_author = bool(merge_request.author and merge_request.author.id == user.id)
        verdict = await self._apply_verdict(pull_id, review) if merge_request.is_open and not is_author else None
        header = format_review_header(verdict.state if verdict else None, review.commit)
        body = prepend_comments(review.body, unanchored).strip() or "Reviewed."
        drafts.append(await self._create_draft(target, f"{header}\n\n{body}"))
        if has_other_drafts:  # the person who shares the account has a review in progress, which must stay private
            for draft in drafts:
                await self.request_repo("PUT", f"{target}/{draft.id}/publish")
            return
        fields = {}  # GitLab ignores `reviewer_state` before 19.2
        if verdict and verdict.state == "changes_requested":
            fields["reviewer_state"] = "requested_changes"
        elif not verdict and any(
            each.user.id == user.id and each.is_pending for each in await self.list_reviewers(pull_id)
        ):
            fields["reviewer_state"] = "reviewed"
        await self.request_repo("POST", f"{target}/bulk_publish", fields)

    async def _delete_own_drafts(self, target: str, review: PullReview) -> bool:
        """Delete the drafts that an agent left. Return True if the account has others."""
        bodies, has_others = _format_notes(review.comments), False
        for draft in (await self.request_repo("GET", target)).json(list[DraftNote]):
            text = draft.note or ""
            if text in bodies or REVIEW_HEADER.match(text) or parse_post(text).record:
                await self._delete_draft(target, draft)
            else:
                has_others = True
        return has_others

    async def _delete_draft(self, target: str, draft: DraftNote) -> None:
        await self.request_repo("DELETE", f"{target}/{draft.id}", kind="idempotent", allow=(404,))

    async def _create_draft(self, target: str, body: str, **fields: object) -> DraftNote:
        return (await self.request_repo("POST", target, {"note": _format_note(body), **fields})).json(DraftNote)

    async def _draft_inline_comments(
        self, pull_id: str, review: PullReview
    ) -> tuple[list[DraftNote], list[InlineComment]]:
        """Return the drafts that were created, and the comments that have no position in the diff."""
        if not review.comments:
            return [], []
        target, user = f"{build_pull_path(pull_id)}/draft_notes", await self.get_current_user()
        notes = (note for discussion in await self.list_discussions(pull_id) for note in discussion.inline_notes)
        published = {note.body for note in notes if note.author and note.author.id == user.id}
        positions = await self._build_positions(pull_id, review)
        drafts, unanchored = [], []
        for comment in review.comments:
            if _format_note(comment.body) in published:
                continue
            position = positions.get(comment)
            draft = await self._create_draft(target, comment.body, position=position) if position else None
            if draft and draft.line_code:
                drafts.append(draft)
                continue
            if draft:
                await self._delete_draft(target, draft)
            unanchored.append(comment)
        return drafts, unanchored

    async def _build_positions(self, pull_id: str, review: PullReview) -> dict[InlineComment, dict[str, Any]]:
        """Return the position of each comment that is in the diff of `review.commit`."""
        versions = (
            version for version in await self.list_versions(pull_id) if version.head_commit_sha == review.commit
        )
        version = max(versions, key=lambda version: version.id, default=None)
        if version is None or version.base_commit_sha is None:
            return {}
        comparison, positions = await self.compare_commits(version.base_commit_sha, review.commit), {}
        for comment in review.comments:
            file = comparison.find_file(comment.path)
            if line := next((line for line in file.iterate_lines() if line.new_line == comment.line), None):
                positions[comment] = {
                    "position_type": "text",
                    "base_sha": version.base_commit_sha,
                    "start_sha": version.start_commit_sha,
                    "head_sha": review.commit,
                    "old_path": file.old_path,
                    "new_path": comment.path,
                    "old_line": line.old_line,  # an unchanged line needs both numbers
                    "new_line": comment.line,
                }
        return positions

    async def _apply_verdict(self, pull_id: str, review: PullReview) -> Verdict | None:
        """Make the account's approval agree with `review`. Return its verdict, or None if GitLab refuses it."""
        if review.verdict == "comment":
            return None
        path, is_approval = build_pull_path(pull_id), review.verdict == "approve"
        approved_commit = (await self.get_approved_commits(pull_id)).get((await self.get_current_user()).id)
        if is_approval and approved_commit == review.commit:
            return Verdict("approved", review.commit)
        if approved_commit is not None:
            await self.request_repo("POST", f"{path}/unapprove", allow=(403, 404))
        if not is_approval:
            return Verdict("changes_requested", review.commit)
        # HTTP 401 means that the account may not approve, and 409 that the head has changed.
        reply = await self.request_repo("POST", f"{path}/approve", {"sha": review.commit}, allow=(401, 403, 409))
        return Verdict("approved", review.commit) if reply.status < 400 else None

    async def reply_to_thread(self, pull_id: str, thread: str, body: str) -> None:
        await self.request_repo("POST", f"{_build_thread_path(pull_id, thread)}/notes", {"body": _format_note(body)})

    async def resolve_thread(self, pull_id: str, thread: str) -> bool:
        path = _build_thread_path(pull_id, thread)
        discussion = (await self.request_repo("GET", path)).json(Discussion)  # for an unknown id, PUT gives HTTP 500
        if not all(note.resolved for note in discussion.notes or () if not note.system):
            try:
                await self.request_repo("PUT", path, {"resolved": True}, kind="idempotent")
            except Forbidden:
                return False
        return True


def _build_thread_path(pull_id: str, thread: str) -> str:
    return f"{build_pull_path(pull_id)}/{build_path('discussions', thread)}"


def _format_note(body: str) -> str:
    """Return `body` as GitLab stores it."""
    return escape_quick_actions(body).replace("\r", "").rstrip()


def _format_notes(comments: Sequence[InlineComment]) -> set[str]:
    return {_format_note(comment.body) for comment in comments}
