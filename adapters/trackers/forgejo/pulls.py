"""Finds, opens and reads pull requests."""

from collections.abc import Sequence
from typing import Any, cast

import anyio
from msgspec import Struct
from msgspec.structs import replace

from adapters.forge.cache import VersionedCache
from adapters.forge.payloads import decode_rows
from adapters.forge.pulls import PullRequest
from adapters.trackers.forgejo.api import Options
from adapters.trackers.forgejo.drafts import format_title, strip_draft_prefix
from adapters.trackers.forgejo.feed import OVERLAP_SECONDS
from adapters.trackers.forgejo.mergeability import Mergeability
from adapters.trackers.forgejo.payloads import ForgejoPull, TimelineEntry
from adapters.trackers.forgejo.threads import Threads
from runtime.api import Connection, Http, Pull, Reply


class PullHistory(Struct, frozen=True):
    """The state that only the timeline shows. The payload's `requested_reviewers` includes whoever has reviewed."""

    requested_reviewers: tuple[str, ...] = ()
    is_merge_scheduled: bool = False

    @classmethod
    def replay_timeline(cls, timeline: Sequence[TimelineEntry]) -> PullHistory:
        is_requested: dict[str, bool] = {}
        is_merge_scheduled = False
        for entry in timeline:
            if entry.type == "review_request" and entry.assignee:
                is_requested[entry.assignee.login] = not entry.removed_assignee
            elif entry.type == "review":
                is_requested[entry.author] = False
            elif entry.type in ("pull_scheduled_merge", "pull_cancel_scheduled_merge"):
                is_merge_scheduled = entry.type == "pull_scheduled_merge"
        return cls(tuple(login for login, requested in is_requested.items() if requested), is_merge_scheduled)


class Pulls(Mergeability, Threads):
    pull_type = ForgejoPull

    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self._post_lock = anyio.Lock()
        self._histories = VersionedCache[PullHistory]()

    async def get_pull_request(self, pull_id: str) -> ForgejoPull:
        return cast("ForgejoPull", await super().get_pull_request(pull_id))

    async def list_open_pulls(self, branch: str) -> list[ForgejoPull]:
        # The server's lookup by branch name can return an old, closed pull request.
        pages = self.iterate_pages("pulls", {"state": "open"})
        return [pull async for reply in pages for pull in decode_rows(reply, ForgejoPull)]

    async def open_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        return await super().open_pull(branch, base, format_title(title, ""), body)

    async def post_pull(self, fields: dict[str, Any]) -> Reply | None:
        async with self._post_lock:  # the server accepts all of several concurrent identical requests
            reply = await self.request_repo("POST", "pulls", fields, allow=(409,))
        return None if reply.status == 409 else reply

    async def build_pull(self, pull: PullRequest) -> Pull:
        assert isinstance(pull, ForgejoPull)
        history = await self.get_history(pull) if pull.state == "open" else PullHistory()
        return replace(
            pull.to_pull(),
            title=strip_draft_prefix(pull.title, is_draft=True) if pull.draft else pull.title,
            conflicted=await self.detect_conflict(pull),
            is_behind=await self.is_update_required(pull),
            requested_reviewers=history.requested_reviewers,
            is_merge_scheduled=history.is_merge_scheduled,
        )

    async def get_history(self, pull: ForgejoPull) -> PullHistory:
        """Read the timeline of `pull`, unless it is unchanged since the last call."""
        if history := self._histories.get(pull.number, pull.updated_at):
            return history
        is_settled = self.http.now() > pull.updated_at.timestamp() + OVERLAP_SECONDS  # timestamps are whole seconds
        history = PullHistory.replay_timeline(await self.get_timeline(str(pull.number)))
        if is_settled:
            self._histories.put(pull.number, history, pull.updated_at)
        return history
