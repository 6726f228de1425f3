"""Reads reviews, with their verdicts and inline threads."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import anyio
from msgspec import Struct
from msgspec.structs import replace

from adapters.forge.cache import VersionedCache
from adapters.forge.payloads import decode_rows
from adapters.forge.pulls import InlineComment, Review
from adapters.forge.repository import parse_number
from adapters.trackers.forgejo.api import Options
from adapters.trackers.forgejo.payloads import TimelineEntry
from adapters.trackers.forgejo.threads import Threads
from runtime.api import Comment, Connection, Http, NotFound
from runtime.domain.errors import get_innermost_error

MAX_CONCURRENT_READS = 4
"""The server lists inline comments only by review, so a pull request takes one request for each review."""


class ForgejoReview(Review, frozen=True, kw_only=True):
    comments_count: int = 0
    dismissed: bool = False
    """Also set when its author submits another verdict."""

    @property
    def is_submitted(self) -> bool:
        return self.state in ("APPROVED", "REQUEST_CHANGES", "COMMENT")


class LineComment(InlineComment, frozen=True, kw_only=True):
    position: int = 0
    """The line in the new version of the file, or 0."""
    original_position: int = 0
    """The line in the old version of the file, or 0."""
    commit_id: str = ""
    """For a line of the new version, the commit that last changed it."""


class ThreadEntry(Struct, frozen=True):
    comment: LineComment
    review: ForgejoReview
    thread: str
    """The id of the thread's first comment."""


def assign_threads(comments: Iterable[tuple[LineComment, ForgejoReview]]) -> list[ThreadEntry]:
    """The server stores no thread. It shows comments together if they are on one version of one line."""
    threads: dict[tuple[str, int, int, str], str] = {}
    entries = []
    for comment, review in sorted(comments, key=lambda pair: pair[0].id):
        line = comment.path, comment.position, comment.original_position
        # Within one review, a reply's `commit_id` may differ from that of the comment that it answers.
        keys = (*line, f"review {review.id}"), (*line, comment.commit_id if comment.position else "")
        thread = next(filter(None, map(threads.get, keys)), str(comment.id))
        for key in keys:
            threads.setdefault(key, thread)
        entries.append(ThreadEntry(comment, review, thread))
    return entries


def build_review_comments(
    pull_id: str, reviews: Sequence[ForgejoReview], entries: Sequence[ThreadEntry], timeline: Sequence[TimelineEntry]
) -> list[Comment]:
    """Convert the submitted `reviews` and their inline `entries`. Only `timeline` has submission times and edits."""
    submissions = {entry.review_id: entry for entry in timeline if entry.type == "review"}
    positions = {review.id: submissions[review.id].id if review.id in submissions else 0 for review in reviews}
    dismissal_ids = {entry.review_id for entry in timeline if entry.type == "dismiss_review"}
    retarget_position = max((entry.id for entry in timeline if entry.type == "change_target_branch"), default=-1)
    reviews = sorted(reviews, key=lambda review: (positions[review.id], review.id))
    last_verdicts = {review.author: review for review in reviews if review.verdict}
    active_ids = {review.id for review in reviews if not (review.dismissed and review.id in dismissal_ids)}
    comments = []
    for review in (review for review in reviews if review.id in active_ids):
        submission, position = submissions.get(review.id), positions[review.id]
        # Dismissing a verdict does not restore its author's earlier one, and an approval is for one base branch.
        if review.verdict and (
            last_verdicts[review.author].dismissed or (review.state == "APPROVED" and position < retarget_position)
        ):
            review = replace(review, state="COMMENT")
        if submission:
            review = replace(review, body=submission.body, submitted_at=submission.created_at)
        for comment in review.to_comments(pull_id, position):
            comments.append(replace(comment, updated_at=submission.updated_at.timestamp()) if submission else comment)
    for entry in (entry for entry in entries if entry.review.id in active_ids):
        inline = entry.comment
        if submission := submissions.get(entry.review.id):  # it was drafted earlier, unless it is a later reply
            created_at = max(inline.created_at, submission.created_at)
            inline = replace(inline, created_at=created_at, updated_at=max(created_at, inline.updated_at))
        position, line = max(inline.id, positions[entry.review.id]), inline.position or inline.original_position
        comments.append(inline.to_comment(pull_id, position, line or None, entry.thread))
    return comments


class ReviewReader(Threads):
    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self._first_reviews = VersionedCache[ForgejoReview]()
        """By pull request id and thread id, the review that has the thread's first comment."""

    async def list_reviews(self, pull_id: str) -> list[ForgejoReview]:
        # The server removes other users' pending reviews after paginating.
        return await self.list_rows(f"pulls/{parse_number(pull_id)}/reviews", ForgejoReview, has_short_pages=True)

    async def list_line_comments(self, pull_id: str, review: ForgejoReview) -> list[LineComment]:
        if not review.comments_count:
            return []
        reply = await self.request_repo("GET", f"pulls/{parse_number(pull_id)}/reviews/{review.id}/comments")
        return decode_rows(reply, LineComment)

    async def list_thread_entries(self, pull_id: str, reviews: Sequence[ForgejoReview]) -> list[ThreadEntry]:
        comments: list[tuple[LineComment, ForgejoReview]] = []
        unread = iter([review for review in reviews if review.is_submitted])

        async def read_comments() -> None:
            for review in unread:
                comments.extend([(comment, review) for comment in await self.list_line_comments(pull_id, review)])

        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(MAX_CONCURRENT_READS):
                    tasks.start_soon(read_comments)
        except ExceptionGroup as errors:
            raise get_innermost_error(errors) from None
        entries = assign_threads(comments)
        for entry in (entry for entry in entries if entry.thread == str(entry.comment.id)):
            self._first_reviews.put((pull_id, entry.thread), entry.review)
        return entries

    async def find_thread(self, pull_id: str, thread: str) -> ThreadEntry:
        """Return the first comment of `thread`, as it is now. Only its review is read, if that is known."""
        if review := self._first_reviews.get((pull_id, thread)):
            with suppress(NotFound):
                for comment in await self.list_line_comments(pull_id, review):
                    if str(comment.id) == thread:
                        return ThreadEntry(comment, review, thread)
        for entry in await self.list_thread_entries(pull_id, await self.list_reviews(pull_id)):
            if entry.thread == thread:
                return entry
        raise NotFound(f"Pull request #{pull_id} has no thread {thread[:40]!r}.")

    async def list_review_comments(self, pull_id: str) -> list[Comment]:
        reviews = [review for review in await self.list_reviews(pull_id) if review.is_submitted]
        if not reviews:
            return []
        timeline = await self.get_timeline(pull_id)
        return build_review_comments(pull_id, reviews, await self.list_thread_entries(pull_id, reviews), timeline)
