"""Checks that an approval was given to the commit that GitHub reports for it.

After a push that keeps the diff, such as a rebase or a merge of the base, GitHub may move an approval's `commit_id` to
the new head. The approver has not seen a commit that arrived after the approval.
"""

from contextlib import suppress
from datetime import datetime

from msgspec import Struct

from adapters.forge.payloads import decode_rows
from adapters.forge.pulls import Review
from adapters.forge.repository import Query
from adapters.trackers.github.api import PAGE_SIZE, GitHubApi
from adapters.trackers.github.limits import PermissionDenied
from adapters.trackers.github.options import Options
from runtime.api import Connection, Http, Rejected, build_path

MAX_CACHED_PUSH_TIMES = 2000


class _Push(Struct):
    after: str
    timestamp: datetime


class _Committer(Struct):
    date: datetime


class _Commit(Struct):
    committer: _Committer


class Approvals(GitHubApi):
    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self._push_times: dict[tuple[str, str], datetime] = {}
        """By pull request id and commit."""

    async def is_commit_reviewed(self, pull_id: str, review: Review) -> bool:
        """Return True if the pull request had `review.commit_id` when `review` was submitted."""
        if review.commit_id and review.submitted_at:
            with suppress(Rejected):
                push_time = await self._find_push_time(pull_id, review.commit_id)
                return (push_time or await self._get_commit_time(review.commit_id)) <= review.submitted_at
        return False

    async def _find_push_time(self, pull_id: str, commit: str) -> datetime | None:
        """Return when `commit` first became the head, or None for a fork or if the recent pushes do not show it."""
        key = pull_id, commit
        if key not in self._push_times and not (pull := await self.get_pull_request(pull_id)).is_from_fork:
            with suppress(Rejected, PermissionDenied):
                query: Query = {"ref": f"refs/heads/{pull.branch}", "per_page": PAGE_SIZE}
                pushes = decode_rows(await self.request_repo("GET", "activity", params=query), _Push)
                if times := [push.timestamp for push in pushes if push.after == commit]:
                    self._push_times[key] = min(times)
            if len(self._push_times) > MAX_CACHED_PUSH_TIMES:
                del self._push_times[next(iter(self._push_times))]
        return self._push_times.get(key)

    async def _get_commit_time(self, commit: str) -> datetime:
        """A rebase or a merge sets it to the current time."""
        return (await self.request_repo("GET", build_path("git", "commits", commit))).json(_Commit).committer.date
