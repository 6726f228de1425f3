"""The change feed: issues and comments by the time of their last update, both in one request."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from adapters.trackers.linear.payloads import COMMENT, ISSUE, PAGING, Comment, Issue, Page, Payload, format_time
from adapters.trackers.linear.prompts import Prompt, convert_comments
from adapters.trackers.linear.reads import OPEN, PAGE_SIZE, LinearReader
from adapters.trackers.linear.scope import Filter, build_label_filter
from runtime.api import Changes, Rejected, SessionEvent

OVERLAP = 5
"""Seconds. A write gets its timestamp before every reader can see it, so it can appear behind the cursor."""
FIRST_PAGE_SIZE = 15
"""Small, because Linear charges for the requested page size even if the page is empty."""

# Pages go by creation time, which no edit can reorder.
_CHANGES = f"""query Changes(
  $first: Int!, $issues: IssueFilter!, $comments: CommentFilter!,
  $withIssues: Boolean!, $withComments: Boolean!, $afterIssue: String, $afterComment: String
) {{
  issues(filter: $issues, first: $first, after: $afterIssue, orderBy: createdAt, includeArchived: true)
    @include(if: $withIssues) {{ nodes {ISSUE} {PAGING} }}
  comments(filter: $comments, first: $first, after: $afterComment, orderBy: createdAt)
    @include(if: $withComments) {{ nodes {COMMENT} {PAGING} }}
}}"""


class Cursor(msgspec.Struct, frozen=True, omit_defaults=True):
    """A round pages through two lists. Each list's position is empty at its start, and None after its end."""

    since: int
    first_sync: bool = False
    next_since: int | None = None
    """Fixed when a round begins: whatever changes during the round is shown by the next."""
    issues: str | None = ""
    comments: str | None = ""
    sessions_since: int | None = None
    """Where the events of agent sessions continue, which are read separately."""


class SessionPage(NamedTuple):
    events: Sequence[SessionEvent] = ()
    prompts: Sequence[Prompt] = ()
    next_since: int | None = None


class _Pages(Payload):
    issues: Page[Issue] = msgspec.field(default_factory=lambda: Page([]))
    comments: Page[Comment] = msgspec.field(default_factory=lambda: Page([]))


class ChangeFeed(LinearReader):
    async def fetch_session_page(self, since: int) -> SessionPage:
        """Return what has happened in the credential's agent sessions since the time `since`."""
        return SessionPage()

    async def changes(self, cursor: str | None) -> Changes:
        await self.get_label_index()  # its reply also synchronizes `http.now()`
        started = int(self.http.now())
        # A first sync reads only the comments that the next round repeats, so that they count as old.
        state = Cursor(started - OVERLAP, True) if cursor is None else msgspec.json.decode(cursor, type=Cursor)
        sent_at = self.connection.now()
        try:
            pages = await self._fetch_pages(state)
        except Rejected:
            if not (state.issues or state.comments):
                raise
            # The node that the page cursor refers to may have been deleted.
            state = replace(state, issues=state.issues and "", comments=state.comments and "")
            pages = await self._fetch_pages(state)
        round_start = int(self.http.now() - (self.connection.now() - sent_at)) - OVERLAP
        next_since = state.next_since or (state.since if state.first_sync else round_start)
        next_state = replace(
            state, next_since=next_since, issues=pages.issues.next_cursor, comments=pages.comments.next_cursor
        )
        has_more = bool(next_state.issues or next_state.comments)
        # Read after each page of comments, so that the comment of a stop signal is known as that.
        sessions = await self.fetch_session_page(state.sessions_since or state.since)
        if not has_more:
            next_state = Cursor(next_since, sessions_since=sessions.next_since)
        items = await self.convert_issues(pages.issues.nodes)
        kept_ids = {item.id for item in items}
        return Changes(
            cursor=msgspec.json.encode(next_state).decode(),
            items=items,
            comments=convert_comments(pages.comments.nodes, sessions.prompts, (await self.get_scope()).viewer),
            session_events=sessions.events,
            removed=[issue.id for issue in pages.issues.nodes if issue.id not in kept_ids],
            more=has_more,
            now=self.http.now(),
        )

    async def _fetch_pages(self, state: Cursor) -> _Pages:
        scope, tracking_ids = await self.get_scope(), await self.get_tracking_label_ids()
        in_scope = scope.build_filter(tracking_ids)
        recent = {"gte": format_time(state.since)}
        # Query the whole team, to detect issues that leave the configured projects.
        issues: list[Filter] = [scope.team_filter, {"or": [{"updatedAt": recent}, {"archivedAt": recent}]}]
        if state.first_sync:
            issues = [in_scope, {"or": [OPEN, build_label_filter(tracking_ids)]} if tracking_ids else OPEN]
        variables = {
            "first": PAGE_SIZE if state.first_sync or state.next_since else FIRST_PAGE_SIZE,
            "issues": {"and": issues},
            "comments": {"updatedAt": recent, "issue": in_scope},
            "withIssues": state.issues is not None,
            "withComments": state.comments is not None,
            "afterIssue": state.issues or None,
            "afterComment": state.comments or None,
        }
        return await self.send(_CHANGES, variables, _Pages)
