"""Reading issues: by id, by state, and one with its comments, history and blockers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched

from msgspec.structs import replace

from adapters.trackers.linear import payloads
from adapters.trackers.linear.catalog import Catalog, LabelIndex
from adapters.trackers.linear.options import Options
from adapters.trackers.linear.payloads import (
    COMMENT,
    HISTORY,
    ISSUE,
    PAGING,
    RELATION,
    History,
    Issue,
    Page,
    Payload,
    format_time,
    get_author,
)
from adapters.trackers.linear.prompts import IS_PROMPT, PROMPTS_QUERY, Prompt, convert_comments
from adapters.trackers.linear.scope import Filter
from runtime.api import (
    Blocker,
    Comment,
    Connection,
    Event,
    Item,
    Missed,
    NotFound,
    Rejected,
    Thread,
    bounded,
    normalize_name,
)

PAGE_SIZE = 100
MAX_REMEMBERED_SESSIONS = 1000
_CLOSED_TYPES = ["completed", "canceled", "duplicate"]
OPEN: Filter = {"state": {"type": {"nin": _CLOSED_TYPES}}}

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ISSUES = f"""query Issues($filter: IssueFilter!, $first: Int!, $archived: Boolean!, $after: String) {{
  found: issues(filter: $filter, first: $first, after: $after, includeArchived: $archived) {{ nodes {ISSUE} {PAGING} }}
}}"""
ISSUE_QUERY = f"query Issue($id: String!) {{ found: issue(id: $id) {ISSUE} }}"
_THREAD = f"""query Thread($id: String!) {{
  issue(id: $id) {ISSUE}
  lists: issue(id: $id) {{
    comments(first: 50) {{ nodes {COMMENT} {PAGING} }}
    history(first: 25) {{ nodes {HISTORY} {PAGING} }}
  }}
}}"""


class _Lists(Payload):
    comments: Page[payloads.Comment]
    history: Page[History]


class _Thread(Payload):
    issue: Issue
    lists: _Lists


def list_events(history: Sequence[History], index: LabelIndex) -> tuple[Event, ...]:
    """Return the label, assignee and delegate events. Linear records none in an issue's first three minutes."""
    events = []
    for entry in history:
        actor, position = get_author(entry.actor, None, entry.bot_actor).name, entry.created_at.timestamp()
        events += [Event("labelled", name, actor, position) for name in index.list_names(entry.added_label_ids or ())]
        removed = index.list_names(entry.removed_label_ids or ())
        events += [Event("unlabelled", name, actor, position) for name in removed]
        owners = filter(None, (entry.to_assignee, entry.to_delegate))
        events += [Event("assigned", owner.display_name, actor, position) for owner in owners]
    return tuple(sorted(events, key=lambda event: event.position))


class LinearReader(Catalog):
    def __init__(self, connection: Connection[Options]) -> None:
        super().__init__(connection)
        self._session_items: dict[str, str] = {}
        """The issue of each session in the feed, by session id. A session with no root comment is on no thread."""

    async def has_sessions(self) -> bool:
        return False

    def remember_session(self, item_id: str, session_id: str) -> None:
        self._session_items[session_id] = item_id
        if len(self._session_items) > MAX_REMEMBERED_SESSIONS:
            del self._session_items[next(iter(self._session_items))]

    async def candidates(self) -> Sequence[Item]:
        return await self._search_items(OPEN)

    async def in_states(self, states: Sequence[str]) -> Sequence[Item]:
        names = set(map(normalize_name, states))
        ids = [state.id for state in await self.get_states(refresh=True) if normalize_name(state.name) in names]
        return await self._search_items({"state": {"id": {"in": ids}}}) if ids else []

    async def list_closed_items(self, since: float) -> Sequence[Item]:
        condition = {"state": {"type": {"in": _CLOSED_TYPES}}, "createdAt": {"gte": format_time(since)}}
        return await self._search_items(condition, include_archived=True)

    async def _search_items(self, condition: Filter, *, include_archived: bool = False) -> list[Item]:
        await self.get_label_index(refresh=True)
        scope_filter = (await self.get_scope()).build_filter(await self.get_tracking_label_ids())
        return await self._fetch_items({"and": [scope_filter, condition]}, PAGE_SIZE, include_archived=include_archived)

    async def _fetch_items(self, issue_filter: Filter, page_size: int, *, include_archived: bool) -> list[Item]:
        variables = {"filter": issue_filter, "first": page_size, "archived": include_archived}
        return await self.convert_issues(await self.request_all(_ISSUES, variables, Issue))

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        items: list[Item] = []
        for batch in batched(filter(_UUID.fullmatch, ids), PAGE_SIZE, strict=False):  # any other id fails the request
            items += await self._fetch_items({"id": {"in": batch}}, len(batch), include_archived=True)
        items_by_id = {item.id: item for item in items}
        return [items_by_id[item_id] for item_id in ids if item_id in items_by_id]

    async def fetch_issue(self, reference: str) -> Issue:
        """`reference` is an id or an identifier."""
        return await self.request_one(ISSUE_QUERY, {"id": reference}, Issue)

    async def require_item(self, issue: Issue) -> Item:
        if result := await self.convert_issues([issue]):
            return result[0]
        raise NotFound(f"{issue.identifier} is deleted, archived or outside tracker {self.connection.name}.")

    async def read(self, item: Item) -> Thread:
        result = await self.send(_THREAD, {"id": item.id}, _Thread)
        item = await self.require_item(result.issue)
        comments = await self._fetch_comments(item.id, result.lists.comments)
        history = await self._fetch_list(item.id, "history", HISTORY, History, result.lists.history)
        blocked_by = tuple(await self.blockers(item.id)) if item.blocked_by is None else item.blocked_by
        item = replace(item, blocked_by=blocked_by, comment_count=len(comments))
        return Thread(item, tuple(comments), list_events(history, await self.get_label_index()))

    async def missed(self, item_id: str, after: float | None, max_count: int, max_bytes: int) -> Missed:
        return bounded(await self._fetch_comments(item_id), after, max_count, max_bytes)

    async def _fetch_comments(self, item_id: str, first_page: Page[payloads.Comment] | None = None) -> list[Comment]:
        nodes, viewer = await self.fetch_comment_nodes(item_id, first_page), (await self.get_scope()).viewer
        sessions = filter(None, (node.thread_session for node in nodes))
        session_ids = {session.id for session in sessions if session.app_user.id == viewer.id}
        session_ids |= {session_id for session_id, owner in self._session_items.items() if owner == item_id}
        prompts: list[Prompt] = []
        if session_ids and await self.has_sessions():
            with suppress(Rejected):  # the feed reports it
                variables = {"filter": IS_PROMPT | {"agentSessionId": {"in": sorted(session_ids)}}}
                prompts = await self.request_all(PROMPTS_QUERY, variables, Prompt)
        return sorted(convert_comments(nodes, prompts, viewer), key=lambda comment: (comment.position, comment.id))

    async def fetch_comment_nodes(
        self, item_id: str, first_page: Page[payloads.Comment] | None = None
    ) -> list[payloads.Comment]:
        return await self._fetch_list(item_id, "comments", COMMENT, payloads.Comment, first_page)

    async def blockers(self, item_id: str) -> Sequence[Blocker]:
        return payloads.list_blockers(await self.fetch_inbound_relations(item_id))

    async def fetch_inbound_relations(self, item_id: str) -> list[payloads.Relation]:
        return await self._fetch_list(item_id, "inverseRelations", RELATION, payloads.Relation)

    async def _fetch_list[T](
        self, item_id: str, field: str, node: str, shape: type[T], first_page: Page[T] | None = None
    ) -> list[T]:
        document = f"""query List($id: String!, $after: String) {{
          found: issue(id: $id) {{ {field}(first: {PAGE_SIZE}, after: $after) {{ nodes {node} {PAGING} }} }}
        }}"""
        return await self.request_all(document, {"id": item_id}, shape, field, first_page)
