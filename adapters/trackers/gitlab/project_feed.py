"""The feed of a tracker that has one project."""

from collections.abc import Sequence
from functools import cached_property

from adapters.trackers.gitlab.feed import ChangeFeed
from adapters.trackers.gitlab.source import SingleProject
from adapters.trackers.gitlab.startup import Startup
from adapters.trackers.gitlab.threads import Threads
from runtime.api import Changes, Item


class ProjectFeed(Startup, Threads):
    @cached_property
    def _feed(self) -> ChangeFeed:
        return ChangeFeed(SingleProject(self))

    async def changes(self, cursor: str | None) -> Changes:
        self.report_token_expiry()
        return await self._feed.read_changes(cursor)

    async def candidates(self) -> Sequence[Item]:
        return await self._feed.list_open_items()
