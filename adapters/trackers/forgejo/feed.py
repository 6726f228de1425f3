"""The change feed: issues and comments by the time of their last update."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from adapters.forge.payloads import format_timestamp
from adapters.forge.repository import Query
from adapters.trackers.forgejo.account import Accounts
from adapters.trackers.forgejo.paging import ListPosition
from adapters.trackers.forgejo.payloads import IssueKey, TimelineEntry
from runtime.api import Changes, Comment, Item, Reply, normalize_name

OVERLAP_SECONDS = 4
"""A write gets its timestamp before it is committed, so it can appear behind the cursor."""
MAX_UNPAGED_SECONDS = 120
"""The comments of this interval are few enough to request in one reply."""
Phase = Literal["open", "tracking", "changes"]


class Cursor(msgspec.Struct, frozen=True, omit_defaults=True):
    """The stored feed position. A round reads two lists; a list's position is None once it is read to the end."""

    since: int
    phase: Phase = "changes"
    next_since: int | None = None
    """Set when a round begins, so that the next round reports whatever changes during this one."""
    issues: ListPosition | None = ListPosition()
    comments: ListPosition | None = ListPosition()


class ChangeFeed(Accounts):
    async def candidates(self) -> Sequence[Item]:
        return await self._list_items({"state": "open"})

    async def list_closed_items(self, since: float) -> Sequence[Item]:
        return await self._list_items({"state": "closed", "type": "issues", "since": format_timestamp(int(since) - 1)})

    async def _list_items(self, query: Query) -> list[Item]:
        pages = self.iterate_pages("issues", query)
        return list({item.id: item async for reply in pages for item in self.decode_items(reply)}.values())

    async def changes(self, cursor: str | None) -> Changes:
        state = Cursor(0, "open") if cursor is None else msgspec.json.decode(cursor, type=Cursor)
        items: list[Item] = []
        comments: list[Comment] = []
        if state.issues:
            query = await self.build_filter(state.phase, state.since)
            reply, position = await self.fetch_page("issues", query, IssueKey, state.issues)
            next_since = state.next_since or round(reply.date - reply.took) - OVERLAP_SECONDS
            state, items = replace(state, issues=position, next_since=next_since), self.decode_items(reply)
            if state.phase == "tracking":
                items = [item for item in items if item.has(self.connection.labels.tracking)]
        if cursor is None:
            # Skip the history, except for comments that the next round will repeat. Reported now, they count as old.
            state = replace(state, since=state.next_since)
        if state.comments:
            reply, position = await self.fetch_comment_page(state.since, state.comments)
            state, comments = replace(state, comments=position), self.decode_comments(reply)
        more = bool(state.issues or state.comments)
        if not more and state.phase == "open":
            more = True
            has_tracking_issues = self.has_issues and (await self._list_tracking_labels() or not self._sees_all_labels)
            state = replace(state, phase="tracking", issues=ListPosition() if has_tracking_issues else None)
        elif not more:
            state = Cursor(state.next_since or state.since)
        next_cursor = msgspec.json.encode(state).decode()
        return Changes(cursor=next_cursor, items=items, comments=comments, more=more, now=self.http.now())

    async def fetch_comment_page(self, since: int, position: ListPosition) -> tuple[Reply, ListPosition | None]:
        query, unpaged = {"since": format_timestamp(since)}, self.http.now() - since < MAX_UNPAGED_SECONDS
        return await self.fetch_page("issues/comments", query, TimelineEntry, position, unpaged)

    async def build_filter(self, phase: Phase, since: int) -> Query:
        if phase == "changes":
            return {"state": "all", "since": format_timestamp(since)}
        if phase == "open":
            return {"state": "open"}
        # The server requires an issue to have every label of the name, splits names at commas, and ignores a name that
        # it cannot resolve. So this filter only narrows the list, and each issue is checked again.
        names = await self._list_tracking_labels()
        label_filter = {"labels": names[0]} if len(names) == 1 and "," not in names[0] and self._sees_all_labels else {}
        return {"state": "closed", "type": "issues", **label_filter}

    @property
    def _sees_all_labels(self) -> bool:
        """A token for specific repositories cannot list the organisation's labels."""
        return self.cache.token_owner is None or self.cache.token_owner.has_user_scope

    async def _list_tracking_labels(self) -> list[str]:
        name = normalize_name(self.connection.labels.tracking)
        matches = (await self.get_labels()).get(name) or (await self.get_labels(refresh=True)).get(name, [])
        return [label.name for label in matches]
