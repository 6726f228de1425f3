"""Submits reviews, and answers and resolves inline threads. A thread's id is that of its first comment."""

import re
from collections.abc import Sequence

from msgspec import Struct

from adapters.forge.pulls import CHANGES_REQUESTED_TEXT
from adapters.forge.repository import parse_number
from adapters.forge.review_text import prepend_comments
from adapters.trackers.github.limits import PermissionDenied
from adapters.trackers.github.pulls import Pulls
from runtime.api import MAX_PAGES, InlineComment, NotFound, PullReview, Rejected, normalize_name

_EVENTS = {"approve": "APPROVE", "request_changes": "REQUEST_CHANGES", "comment": "COMMENT"}
_HUNK_HEADER = re.compile(r"^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_POSITION_REFUSED = re.compile(
    r"part of the diff|could not be resolved|path is invalid|diff hunk|diff.*too large", re.I
)
_VERDICT_REFUSED = re.compile(r"your own pull request|not permitted to approve", re.I)
_THREADS_QUERY = """query($owner: String!, $name: String!, $number: Int!, $after: String) {
  repository(owner: $owner, name: $name) { pullRequest(number: $number) { reviewThreads(first: 100, after: $after) {
    pageInfo { hasNextPage endCursor }
    nodes { id isResolved comments(first: 1) { nodes { fullDatabaseId } } }
  } } }
}"""


class _ChangedFile(Struct):
    filename: str
    patch: str = ""
    """Missing for a binary file and for a very large diff."""

    def has_line(self, line: int) -> bool:
        hunks = _HUNK_HEADER.findall(self.patch)
        return any(0 <= line - int(start) < int(line_count or 1) for start, line_count in hunks)


class _CommentId(Struct, rename="camel"):
    full_database_id: str | None


class _Comments(Struct):
    nodes: list[_CommentId | None] | None


class _Thread(Struct, rename="camel"):
    id: str
    is_resolved: bool
    comments: _Comments


class _PageInfo(Struct, rename="camel"):
    has_next_page: bool
    end_cursor: str | None


class _Threads(Struct, rename="camel"):
    page_info: _PageInfo
    nodes: list[_Thread | None] | None


class _ThreadsOfPull(Struct, rename="camel"):
    review_threads: _Threads


class ReviewWriter(Pulls):
    async def submit_review(self, pull_id: str, review: PullReview) -> None:
        """GitHub refuses a whole review for one comment outside the diff, so such a comment moves to the body."""
        pull = await self.get_pull_request(pull_id)
        is_author = normalize_name(pull.author) == normalize_name(await self.whoami())
        event = "COMMENT" if is_author else _EVENTS[review.verdict]
        inline = await self._filter_comments_in_diff(pull.number, review.comments)
        while True:
            try:
                return await self._post_review(pull.number, review, event, inline)
            except Rejected as error:
                if inline and _POSITION_REFUSED.search(str(error)):  # the diff has changed since `review.commit`
                    inline = []
                elif event != "COMMENT" and _VERDICT_REFUSED.search(str(error)):
                    event = "COMMENT"
                else:
                    raise

    async def _filter_comments_in_diff(self, number: int, comments: Sequence[InlineComment]) -> list[InlineComment]:
        files = await self.list_rows(f"pulls/{number}/files", _ChangedFile) if comments else ()
        by_path = {file.filename: file for file in files}
        return [comment for comment in comments if (file := by_path.get(comment.path)) and file.has_line(comment.line)]

    async def _post_review(self, number: int, review: PullReview, event: str, inline: Sequence[InlineComment]) -> None:
        body = prepend_comments(review.body, [comment for comment in review.comments if comment not in inline])
        if not body.strip() and event != "APPROVE":  # these need a body
            body = {"approve": "Approved.", "request_changes": CHANGES_REQUESTED_TEXT}.get(review.verdict, "Reviewed.")
        comments = [{"path": each.path, "line": each.line, "side": "RIGHT", "body": each.body} for each in inline]
        fields = {"commit_id": review.commit, "event": event, "body": body, "comments": comments}
        await self.request_repo("POST", f"pulls/{number}/reviews", fields)

    async def reply_to_thread(self, pull_id: str, thread: str, body: str) -> None:
        target = f"pulls/{parse_number(pull_id)}/comments/{parse_number(thread)}/replies"
        await self.request_repo("POST", target, {"body": body})

    async def resolve_thread(self, pull_id: str, thread: str) -> bool:
        try:
            if not (found := await self._find_thread(pull_id, thread)).is_resolved:
                await self.mutate("resolveReviewThread", threadId=found.id)
        except PermissionDenied:
            return False
        return True

    async def _find_thread(self, pull_id: str, thread: str) -> _Thread:
        cursor = None
        for _ in range(MAX_PAGES):
            page = (await self.query_pull(_THREADS_QUERY, pull_id, _ThreadsOfPull, after=cursor)).review_threads
            for candidate in filter(None, page.nodes or ()):
                if any(comment and comment.full_database_id == thread for comment in candidate.comments.nodes or ()):
                    return candidate
            if not page.page_info.has_next_page:
                break
            cursor = page.page_info.end_cursor
        raise NotFound(f"Pull request #{pull_id} has no thread {thread[:40]!r}.")
