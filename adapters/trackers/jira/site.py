"""The Jira operations that the adapter needs. Cloud, Data Center and MCP each implement them.

Arguments and results have Cloud's form: text is an Atlassian document, and a user has an `account_id`.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from adapters.trackers.jira.options import ACCOUNT_ID
from adapters.trackers.jira.payloads import (
    CommentPage,
    History,
    HistoryPage,
    Issue,
    Named,
    Page,
    RawComment,
    Transition,
)
from adapters.trackers.jira.to_adf import Node
from runtime.api import NotFound, Unavailable, normalize_name

PAGE_SIZE = 100


class IssueEdit(NamedTuple):
    """Labels are matched by their exact spelling. `issue` is the issue as it was just read, if available."""

    fields: Mapping[str, Any]
    add_labels: Sequence[str] = ()
    remove_labels: Sequence[str] = ()
    issue: Issue | None = None


class NewIssue(NamedTuple):
    project_key: str
    issue_type: str
    summary: str
    description: Node
    labels: Sequence[str]
    assignee: str | None
    parent_key: str | None = None
    """Set only for a sub-task."""


class Site(Protocol):
    def now(self) -> float: ...

    async def fetch_account_id(self) -> str: ...

    async def find_account_error(self, names: Sequence[str]) -> str | None:
        """Return why one of `names`, the reviewer and the trusted accounts, cannot be an account, or None."""
        for name in names:
            if not re.fullmatch(ACCOUNT_ID, normalize_name(name)):
                return f"reviewer and trusted take account ids, the last segment of a profile URL, not {name!r}"
        return None

    async def can_edit(self, account_id: str) -> bool:
        """Return True if `account_id` may edit every issue of the tracker's projects."""
        return False

    async def find_settings_error(self) -> str | None:
        """Return why the fleet cannot work on this site, starting with the settings key, or None if unknown."""
        return None

    async def search_issues(self, jql: str, fields: Sequence[str], token: str | None) -> Page:
        """Return one page of results. This is the only read that lags behind writes."""

    async def fetch_issue(self, issue_id: str, expand: str | None = None) -> Issue: ...

    async def add_links(self, issue: Issue) -> Issue:
        """Return `issue`, which was just read, with its `issuelinks` if they take another request."""
        return issue

    async def fetch_issues(self, ids: Sequence[str]) -> list[Issue]:
        """Return the issues that exist, in any order."""
        issues = []
        for issue_id in ids:
            with suppress(NotFound):
                issues.append(await self.add_links(await self.fetch_issue(issue_id)))
        return issues

    async def fetch_comments(self, issue: Issue) -> list[RawComment]:
        """Return all comments of an `issue` whose embedded list is truncated."""

    async def fetch_history(self, issue_id: str) -> list[History]:
        """Return the whole changelog of `issue_id`."""

    async def download_attachment(self, attachment_id: str, name: str, max_bytes: int) -> bytes: ...

    async def add_comment(self, issue_id: str, body: Node) -> RawComment: ...

    async def edit_comment(self, issue_id: str, comment_id: str, body: Node) -> RawComment: ...

    async def delete_comment(self, issue_id: str, comment_id: str) -> None: ...

    async def create_issue(self, issue: NewIssue) -> str:
        """Return the new issue's id."""

    async def edit_issue(self, issue_id: str, edit: IssueEdit) -> None: ...

    async def assign_issue(self, issue_id: str, account_id: str | None) -> None: ...

    async def fetch_parent(self, issue: Issue) -> Named | None:
        """Return the parent or epic of `issue`, which was just read."""
        return issue.fields.parent

    async def set_parent(self, child: Issue, parent: Issue) -> None:
        await self.edit_issue(child.id, IssueEdit({"parent": {"id": parent.id}}))

    async def fetch_transitions(self, issue_id: str) -> list[Transition]:
        """Return the transitions of `issue_id`, with the fields of their screens."""

    async def apply_transition(self, issue_id: str, transition_id: str, fields: Mapping[str, Any]) -> None: ...

    async def link_issues(self, link_type: str, source_id: str, target_id: str) -> None:
        """Record that the source blocks, duplicates or relates to the target. Idempotent."""


async def collect_comments(issue_key: str, fetch_page: Callable[[int], Awaitable[CommentPage]]) -> list[RawComment]:
    """Return the comments of all pages. `fetch_page` takes the index of a page's first comment."""
    comments: list[RawComment] = []
    while True:
        # Each page repeats the last comment, to prove that no deletion shifted a comment onto the previous page.
        page = await fetch_page(max(len(comments) - 1, 0))
        if comments and [comment.id for comment in page.comments[:1]] != [comments[-1].id]:
            raise Unavailable(f"The comments of {issue_key} changed while they were being read.")
        comments += (new_comments := page.comments[1:] if comments else page.comments)
        if not new_comments or (page.total is not None and len(comments) >= page.total):
            return comments


async def collect_history(fetch_page: Callable[[int], Awaitable[HistoryPage]]) -> list[History]:
    """Return the entries of all pages. `fetch_page` takes the index of a page's first entry."""
    histories: list[History] = []
    while True:
        page = await fetch_page(len(histories))
        histories += page.values
        if not page.values or 0 < page.total <= len(histories):
            return histories
