"""Submits reviews, and answers and resolves inline threads.

The server adds a review's comments to the account's pending review one by one, then submits all that it holds. So an
interrupted request leaves comments that the next one would publish, and they are deleted first.
"""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from adapters.forge.pulls import CHANGES_REQUESTED_TEXT
from adapters.forge.repository import parse_number
from adapters.trackers.forgejo.api import InternalServerError
from adapters.trackers.forgejo.reviews import ReviewReader
from runtime.api import NotFound, PullReview, Rejected, TrackerError, build_path, normalize_name

AGENT_MARKER = "— 🤖 /"
_EVENTS = {"approve": "APPROVED", "request_changes": "REQUEST_CHANGES", "comment": "COMMENT"}
_NO_SUCH_ROUTE = (404, 405)


class _NewComment(Struct, frozen=True):
    path: str
    body: str
    new_position: int
    old_position: int = 0


class ReviewWriter(ReviewReader):
    async def submit_review(self, pull_id: str, review: PullReview) -> None:
        for comment in review.comments:
            if comment.line < 1 or {"", ".", ".."} & set(comment.path.split("/")):  # the server returns HTTP 500
                location = f"{comment.path[:200]}:{comment.line}"
                raise Rejected(f"An inline comment needs a path in the repository and a line from 1, not {location}.")
        comments = [_NewComment(comment.path, comment.body, comment.line) for comment in review.comments]
        pull = await self.get_pull_request(pull_id)
        # The server refuses a verdict from the author, and on a closed pull request.
        is_author = normalize_name(pull.author) == normalize_name(await self.whoami())
        event = "COMMENT" if is_author or pull.state != "open" else _EVENTS[review.verdict]
        default_body = {"request_changes": CHANGES_REQUESTED_TEXT, "approve": "Approved."}.get(review.verdict, "")
        body = review.body if review.body.strip() or event == "APPROVED" else default_body
        await self._post_review(pull_id, event, review.commit, body, comments)
        if comments and event == "COMMENT" and not is_author:
            with suppress(TrackerError):
                await self._remove_answered_request(pull_id)

    async def _remove_answered_request(self, pull_id: str) -> None:
        """A review with only inline comments leaves the request for it stored, which makes a new request a no-op."""
        login = await self.whoami()
        reviews = [review for review in await self.list_reviews(pull_id) if review.author == login]
        latest = max(reviews, key=lambda review: (review.state != "COMMENT", review.id), default=None)
        if latest and latest.state == "REQUEST_REVIEW":
            target = f"pulls/{parse_number(pull_id)}/requested_reviewers"
            await self.request_repo("DELETE", target, {"reviewers": [login]})

    async def reply_to_thread(self, pull_id: str, thread: str, body: str) -> None:
        first = await self.find_thread(pull_id, thread)
        comment = _NewComment(first.comment.path, body, first.comment.position, first.comment.original_position)
        target = f"pulls/{parse_number(pull_id)}"
        gitea_route = f"{target}/comments/{first.comment.id}/replies", {"body": body}  # since Gitea 1.27
        forgejo_route = f"{target}/reviews/{first.review.id}/comments", comment
        for route, fields in (gitea_route, forgejo_route):
            if (await self.request_repo("POST", route, fields, allow=_NO_SUCH_ROUTE)).status < 300:
                return
        await self._post_review(pull_id, "COMMENT", first.review.commit_id or "", "", [comment])

    async def resolve_thread(self, pull_id: str, thread: str) -> bool:
        first = await self.find_thread(pull_id, thread)
        target = f"pulls/comments/{first.comment.id}/resolve"  # since Gitea 1.26
        return (await self.request_repo("POST", target, kind="idempotent", allow=_NO_SUCH_ROUTE)).status < 300

    async def _post_review(
        self, pull_id: str, event: str, commit: str, body: str, comments: Sequence[_NewComment]
    ) -> None:
        await self._delete_pending_review(pull_id, comments)
        fields = {"event": event, "commit_id": commit, "body": body, "comments": comments}
        try:
            await self.request_repo("POST", f"pulls/{parse_number(pull_id)}/reviews", fields)
        except (Rejected, InternalServerError) as error:
            with suppress(TrackerError):
                await self._delete_pending_review(pull_id, comments)
            if commit and isinstance(error, InternalServerError):  # also the reply for an unknown commit
                await self.request_repo("GET", build_path("git", "commits", commit))
            raise

    async def _delete_pending_review(self, pull_id: str, comments: Sequence[_NewComment]) -> None:
        """Delete the account's pending review. Raise `Rejected` if a person who shares the account wrote in it."""
        login, bodies = await self.whoami(), {comment.body for comment in comments}
        for review in await self.list_reviews(pull_id):
            if review.state == "PENDING" and normalize_name(review.author) == normalize_name(login):
                texts = [review.body, *(comment.body for comment in await self.list_line_comments(pull_id, review))]
                if any(text and text not in bodies and AGENT_MARKER not in text for text in texts):
                    raise Rejected(f"{login} has a pending review of #{pull_id}. Submit or delete it first.")
                with suppress(NotFound):
                    await self.request_repo("DELETE", f"pulls/{parse_number(pull_id)}/reviews/{review.id}")
