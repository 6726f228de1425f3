"""The change feed: a search for recent update times, then a read of the issues whose update time changed."""

from contextlib import suppress
from math import ceil
from typing import Any

import msgspec
from msgspec.structs import replace

from adapters.trackers.jira.options import quote_values
from adapters.trackers.jira.payloads import FIELDS, Page, parse_timestamp
from adapters.trackers.jira.reads import JiraReader
from runtime.api import Changes, Rejected

OVERLAP = 300
"""Seconds by which each round overlaps the previous one, because the search index lags."""
ROUNDING = 120
"""Seconds that a query may reach further back, because both ends of its range are whole minutes."""


class Cursor(msgspec.Struct, frozen=True, omit_defaults=True):
    since: float | None = None
    """When the last complete round began. None during the first sync."""
    began: float = 0
    jql: str = ""
    """This round's query. A page token is valid only for the query that produced it."""
    token: str | None = None
    seen: dict[str, tuple[str, str]] = {}
    """For each issue in the overlap: its update time in the last search result, and in the last read."""


class ChangeFeed(JiraReader):
    async def changes(self, cursor: str | None) -> Changes:
        polled_at = self.site.now()
        state, page = await self._fetch_page(msgspec.json.decode(cursor, type=Cursor) if cursor else Cursor())
        if state.since is None:
            return self._build_changes(state, page, items=list(map(self.convert_issue, page.issues)))
        hits = (hit for hit in page.issues if hit.fields.updated not in state.seen.get(hit.id, ()))
        listed_at = {hit.id: hit.fields.updated for hit in hits}
        items, comments, gaps, read_at = [], [], [], {}
        for issue in filter(self.is_in_scope, await self.site.fetch_issues(list(listed_at))):
            items.append(item := self.convert_issue(issue))
            read_at[issue.id] = issue.fields.updated
            if (embedded := issue.fields.comment) and embedded.is_complete:
                comments += self.convert_comments(embedded.comments, item)
            else:
                gaps.append(item.id)
        seen = dict(state.seen)
        for issue_id, listed in listed_at.items():
            if page.precision and polled_at < parse_timestamp(listed) + page.precision:
                continue  # a further change could get the same update time, so the next round reads it again
            # An issue whose read is older than its search result is read again in the next round.
            if parse_timestamp(read := read_at.get(issue_id, listed)) >= parse_timestamp(listed):
                seen[issue_id] = listed, read
        removed = [issue_id for issue_id in listed_at if issue_id not in read_at]
        state = replace(state, seen=seen)
        return self._build_changes(state, page, items=items, comments=comments, gaps=gaps, removed=removed)

    def _build_changes(self, cursor: Cursor, page: Page, **fields: Any) -> Changes:
        token, oldest = page.next_page_token, cursor.began - OVERLAP - ROUNDING
        seen = {key: timestamps for key, timestamps in cursor.seen.items() if parse_timestamp(timestamps[1]) >= oldest}
        cursor = replace(cursor, token=token, seen=seen) if token else Cursor(since=cursor.began, seen=seen)
        return Changes(cursor=msgspec.json.encode(cursor).decode(), more=bool(token), now=self.site.now(), **fields)

    async def _fetch_page(self, cursor: Cursor) -> tuple[Cursor, Page]:
        """Return the updated cursor and the next page of its round, or the first page of a new round."""
        fields = FIELDS if cursor.since is None else ("updated",)
        if cursor.token:
            with suppress(Rejected):  # the token has expired, so the round starts again
                return cursor, await self.site.search_issues(cursor.jql, fields, cursor.token)
        now = self.site.now()
        if cursor.since is None:
            clause = f"(statusCategory != Done OR labels = {quote_values([self.connection.labels.tracking])})"
        else:
            # An absolute date would be interpreted in the account's time zone; a relative one is unambiguous.
            clause = f'updated >= "-{ceil((max(now - cursor.since, 0) + OVERLAP) / 60)}m"'
        cursor = replace(cursor, began=now, jql=f"{self.scope} AND {clause} ORDER BY key")
        return cursor, await self.site.search_issues(cursor.jql, fields, None)
