"""Reads and converts issues and merge requests, and hides confidential issues."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from adapters.forge.payloads import decode_rows
from adapters.forge.repository import Query
from adapters.trackers.gitlab.editors import Editors, IssueNode
from adapters.trackers.gitlab.errors import ConfidentialIssue
from adapters.trackers.gitlab.graphql import format_time
from adapters.trackers.gitlab.ids import build_item_path, is_pull_id
from adapters.trackers.gitlab.payloads import Issuable, Issue, MergeRequest
from runtime.api import Connection, Http, Item, NotFound, Reply
from runtime.domain.text.titles import StatusTitle, parse_title

TOUCH_INTERVAL = 61
"""A note, a label or an assignee moves `updated_at` only if that is over a minute old. A second is for rounding."""


class Items(Editors):
    def __init__(self, connection: Connection[Any], http: Http) -> None:
        super().__init__(connection, http)
        self._hidden_offer_iids: set[int] = set()

    async def convert_issuable(
        self, issuable: Issuable, raw: Raw, read_at: float, node: IssueNode | None = None
    ) -> Item | None:
        """Return None for an issue that the fleet must not see. `read_at` is the server's time of the reply.

        `node` is the issue's result of `fetch_issue_nodes`, if that was called for a whole page.

        The core reads a merge request's reviews only if `updated_at` is later than its last read. GitLab may leave
        that unchanged by a review, so a merge request gets the latest time at which it may have changed.
        """
        item = issuable.to_item(raw)
        if not isinstance(issuable, Issue):
            return replace(item, updated_at=max(item.updated_at, min(read_at, item.updated_at + TOUCH_INTERVAL)))
        is_hidden = bool(issuable.confidential) and not await self._may_show_confidential(item)
        self._report_hidden_offer(issuable.iid, is_hidden and item.open and item.has(self.connection.labels.ready))
        return None if is_hidden else (await self.attribute_issue(issuable, node)).to_item(raw)

    async def _may_show_confidential(self, item: Item) -> bool:
        """A status issue is always hidden: a fleet that cannot see it would take its owner for dead."""
        if not self.connection.options.confidential_issues or isinstance(parse_title(item.title), StatusTitle):
            return False
        return (await self.get_project()).visibility == "private"

    def _report_hidden_offer(self, iid: int, is_hidden_offer: bool) -> None:
        if is_hidden_offer == (iid in self._hidden_offer_iids):
            return
        self._hidden_offer_iids ^= {iid}
        message = (
            f"{len(self._hidden_offer_iids)} confidential issue(s) of {self.repo_name} are offered, but ignored. "
            f"In a private project, trackers.{self.connection.name}.confidential_issues = true enables them."
        )
        self.connection.observer.problem("confidential issues", message if self._hidden_offer_iids else None)

    async def decode_item(self, reply: Reply, is_pull: bool) -> Item:
        """Raise `ConfidentialIssue` if the fleet must not see the issue."""
        issuable = reply.json(MergeRequest) if is_pull else reply.json(Issue)
        if item := await self.convert_issuable(issuable, Raw(reply.body), reply.date):
            return item
        raise ConfidentialIssue(f"#{issuable.iid} is confidential.")

    async def get_item(self, item_id: str) -> Item:
        return await self.decode_item(await self.request_repo("GET", build_item_path(item_id)), is_pull_id(item_id))

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        items = []
        for item_id in ids:
            with suppress(NotFound):
                items.append(await self.get_item(item_id))
        return items

    async def list_closed_items(self, since: float) -> Sequence[Item]:
        """By the time of creation, an issue that is closed meanwhile can only repeat a row."""
        query = {"state": "closed", "updated_after": format_time(since), "order_by": "created_at", "sort": "asc"}
        return await self._list_issues(query)

    async def fetch_issue_batch(self, ids: Sequence[str]) -> dict[str, Item]:
        """Return the issues among `ids` that one listing shows, by id. A single issue is left to `get_item`."""
        iids = [item_id for item_id in ids if not is_pull_id(item_id)]
        return {item.id: item for item in await self._list_issues({"iids": ",".join(iids)})} if len(iids) > 1 else {}

    async def _list_issues(self, query: Query) -> list[Item]:
        items = []
        async for reply in self.iterate_pages("issues", query):
            issues = decode_rows(reply, Issue)
            nodes = await self.fetch_issue_nodes(list(filter(self.needs_editors, issues)))
            for issue, raw in zip(issues, decode_rows(reply, Raw), strict=True):
                items.append(await self.convert_issuable(issue, raw, reply.date, nodes.get(issue.key)))
        return list(filter(None, items))
