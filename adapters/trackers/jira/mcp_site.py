"""Jira through an MCP server, with the arguments and results of Atlassian's Rovo MCP Server, version 2."""

import re
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import httpx
import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from adapters.trackers.jira.mcp_holds import build_labels
from adapters.trackers.jira.mcp_html import parse_html, to_html
from adapters.trackers.jira.mcp_session import Session
from adapters.trackers.jira.mcp_tools import RovoTools
from adapters.trackers.jira.options import McpOptions
from adapters.trackers.jira.payloads import (
    DELETED_MARKER,
    FIELDS,
    CommentPage,
    History,
    HistoryPage,
    Issue,
    Page,
    Payload,
    RawComment,
    Transition,
    Transitions,
)
from adapters.trackers.jira.site import PAGE_SIZE, IssueEdit, NewIssue, Site, collect_comments, collect_history
from adapters.trackers.jira.to_adf import Node, to_adf
from adapters.trackers.jira.to_markdown import to_markdown
from runtime.api import Connection, Http, NotFound, Rejected, Unauthorized, Unavailable

MAX_UNLINKED_VERSIONS = 1000
_READ_FORMAT = {"responseContentFormat": "html"}
_HTML_DISABLED = re.compile(r"\bhtml\b.{0,80}\b(?:not (?:enabled|available|supported)|disabled|turned off)", re.I)
_MEDIA_HOST = re.compile(r".+\.atlassian\.(?:com|net)")


class _UserInfo(Struct):
    account_id: str = ""
    camel_account_id: str = msgspec.field(name="accountId", default="")

    def __post_init__(self) -> None:
        if not (self.account_id or self.camel_account_id):
            raise ValueError("Expected `account_id`")


class _Issue(Issue, frozen=True):
    applied_content_format: str | None = None


class _Comment(RawComment, frozen=True):
    applied_content_format: str | None = None


class _Comments(Payload, frozen=True):
    comments: list[_Comment]
    total: int | None = None
    applied_content_format: str | None = None


class _Receipt(Payload, frozen=True):
    """The result of a write, which has one of these."""

    comment_id: str | int = ""
    id: str | int = ""
    key: str = ""

    def __post_init__(self) -> None:
        if not self.reference:
            raise ValueError("Expected `commentId`, `id` or `key`")

    @property
    def reference(self) -> str:
        return str(self.comment_id or self.id or self.key)


class _Download(Payload, frozen=True):
    download_url: str


class _PageInfo(Payload, frozen=True):
    has_next_page: bool = False
    end_cursor: str | None = None


class _Nodes(Payload, frozen=True):
    nodes: list[_Issue]
    page_info: _PageInfo | None = None
    remaining_count: int = 0


class _SearchResult(Payload, frozen=True):
    """`issues` is either Jira's own list or a wrapper with `nodes`."""

    issues: list[_Issue] | _Nodes
    next_page_token: str | None = None
    is_last: bool | None = None


def _translate_text(payload: Raw, content_format: str | None) -> Raw:
    """Return the document for `payload` if it is a string of HTML. `to_markdown` takes Markdown as it is."""
    with suppress(msgspec.DecodeError):
        text = msgspec.json.decode(payload, type=str)
        if content_format == "html" or (content_format is None and text.startswith("<")):
            return Raw(msgspec.json.encode(parse_html(text)))
    return payload


def _translate_issue(issue: _Issue) -> Issue:
    """An issue has at most some of its comments, in a format that it does not state, so they are dropped."""
    has_no_comments = issue.fields.comment is not None and issue.fields.comment.total == 0
    description = _translate_text(issue.fields.description, issue.applied_content_format)
    fields = replace(issue.fields, description=description, comment=CommentPage(total=0) if has_no_comments else None)
    return Issue(issue.id, fields, issue.key)


class McpSite(Site):
    def __init__(self, connection: Connection[McpOptions], session: Session) -> None:
        self._connection, self._options, self._session = connection, connection.options, session
        self._tools = RovoTools(connection, session)
        self._page_size = PAGE_SIZE
        self._accepts_html = True
        self._unlinked: deque[tuple[str, str]] = deque(maxlen=MAX_UNLINKED_VERSIONS)
        """The id and update time of recently read issues that had no links."""

    def now(self) -> float:
        return self._session.now()

    async def fetch_account_id(self) -> str:
        await self._tools.check_tools()
        user = await self._tools.request("whoami", _UserInfo)
        return user.account_id or user.camel_account_id

    async def search_issues(self, jql: str, fields: Sequence[str], token: str | None) -> Page:
        size = self._page_size
        query = {"jql": jql, "fields": fields, "maxResults": size} | ({"nextPageToken": token} if token else {})
        result = await self._tools.request("search", _SearchResult, **query, **_READ_FORMAT)
        if isinstance(result.issues, list):
            page = Page(list(map(_translate_issue, result.issues)), result.next_page_token)
            is_truncated = result.is_last is False or (result.is_last is None and len(page.issues) >= size)
        else:
            nodes, info, remaining = result.issues.nodes, result.issues.page_info, result.issues.remaining_count
            if remaining and 0 < len(nodes) < size:
                # The server returned only the start of its page, and its token would skip the rest.
                self._page_size = len(nodes)
                return await self.search_issues(jql, fields, token)
            page = Page(list(map(_translate_issue, nodes)), info.end_cursor if info and info.has_next_page else None)
            is_truncated = bool(remaining) or (info.has_next_page if info else len(nodes) >= size)
        if is_truncated and not page.next_page_token:
            raise Unavailable(f"Tracker {self._connection.name} truncated a search and returned no page token.")
        return page

    async def fetch_issue(self, issue_id: str, expand: str | None = None) -> Issue:
        """The server expands nothing. Other operations return the changelog and the transitions."""
        try:
            issue = await self._tools.request("get_issue", _Issue, issueIdOrKey=issue_id, fields=FIELDS, **_READ_FORMAT)
        except NotFound:
            try:  # with an expired credential, every issue appears to be deleted
                await self._tools.request("whoami", _UserInfo)
            except Rejected as error:
                raise Unauthorized(str(error)) from None
            raise
        return _translate_issue(issue)

    async def add_links(self, issue: Issue) -> Issue:
        """A new link changes the issue's update time. Nothing blocks an issue that is done."""
        fields = issue.fields
        if fields.issuelinks is not None or fields.status.is_done or (issue.id, fields.updated) in self._unlinked:
            return issue
        # Users report that only this view has the links.
        query = {"issueIdOrKey": issue.id, "fields": ("issuelinks", "updated"), "view": "evidence"}
        evidence = (await self._tools.request("get_issue", _Issue, **query)).fields
        if not evidence.issuelinks:
            self._unlinked.append((issue.id, evidence.updated))
        return replace(issue, fields=replace(fields, issuelinks=evidence.issuelinks))

    async def _fetch_comment_page(self, issue_id: str, start: int, order: str = "created") -> CommentPage:
        query = {"issueIdOrKey": issue_id, "startAt": start, "maxResults": PAGE_SIZE, "orderBy": order}
        page = await self._tools.request("comments", _Comments, **query, **_READ_FORMAT)
        comments: list[RawComment] = [
            replace(each, body=_translate_text(each.body, each.applied_content_format or page.applied_content_format))
            for each in page.comments
        ]
        return CommentPage(comments, page.total)

    async def fetch_comments(self, issue: Issue) -> list[RawComment]:
        return await collect_comments(issue.key, lambda start: self._fetch_comment_page(issue.id, start))

    async def fetch_history(self, issue_id: str) -> list[History]:
        query = {"issueIdOrKey": issue_id, "maxResults": PAGE_SIZE}
        return await collect_history(
            lambda start: self._tools.request("changelog", HistoryPage, startAt=start, **query)
        )

    async def download_attachment(self, attachment_id: str, name: str, max_bytes: int) -> bytes:
        """The tool returns a signed URL, which is requested without the credential."""
        download = await self._tools.request("download", _Download, attachmentId=attachment_id)
        try:
            url, endpoint = httpx.URL(download.download_url), httpx.URL(self._connection.endpoint.strip())
        except httpx.InvalidURL:
            raise Rejected("The MCP server returned an invalid download URL.") from None
        is_media_host = url.scheme == "https" and _MEDIA_HOST.fullmatch(url.host)
        if not is_media_host and (url.scheme, url.host) != (endpoint.scheme, endpoint.host):
            raise Rejected(f"The MCP server names the host {url.host!r}, which is neither its own nor Atlassian's.")
        async with Http(self._connection, f"{url.scheme}://{url.netloc.decode()}", {}) as http:
            path = url.raw_path.decode().partition("?")[0]
            return (await http.request("GET", path, params=url.params, download=True, max_bytes=max_bytes)).body

    async def _write_text[T](self, document: Node, send: Callable[[str, str], Awaitable[T]]) -> T:
        """Call `send` with `document` as text, and the name of its format. A site can turn HTML off."""
        if self._accepts_html:
            try:
                return await send(to_html(document), "html")
            except Rejected as error:
                if not _HTML_DISABLED.search(str(error)):
                    raise
                self._accepts_html = False
                message = f"The site refuses HTML, so the fleet writes Markdown and its mentions notify nobody. {error}"
                self._connection.observer.problem("content format", message)
        return await send(to_markdown(msgspec.json.encode(document)), "markdown")

    async def _write_comment(self, role: str, body: Node, issue_id: str, **inputs: Any) -> str:
        """Return the comment's id."""
        if visibility := self._options.comment_visibility:
            inputs["commentVisibility"] = msgspec.structs.asdict(visibility)

        async def send(text: str, content_format: str) -> _Receipt:
            content = {"commentBody": text, "contentFormat": content_format}
            return await self._tools.request(role, _Receipt, issueIdOrKey=issue_id, **content, **inputs)

        return (await self._write_text(body, send)).reference

    async def _fetch_comment(self, issue_id: str, comment_id: str) -> RawComment:
        """Read back a comment, because the result of a write lacks its author and times."""
        start = 0
        while comments := (await self._fetch_comment_page(issue_id, start, "-created")).comments:
            if found := [comment for comment in comments if comment.id == comment_id]:
                return found[0]
            start += len(comments)
        raise Unavailable(f"Tracker {self._connection.name} does not list the comment {comment_id}, which it accepted.")

    async def add_comment(self, issue_id: str, body: Node) -> RawComment:
        return await self._fetch_comment(issue_id, await self._write_comment("comment", body, issue_id))

    async def edit_comment(self, issue_id: str, comment_id: str, body: Node) -> RawComment:
        await self._replace_comment(issue_id, comment_id, body)
        return await self._fetch_comment(issue_id, comment_id)

    async def _replace_comment(self, issue_id: str, comment_id: str, body: Node) -> None:
        if await self._write_comment("edit_comment", body, issue_id, commentId=comment_id) != comment_id:
            key = f"trackers.{self._connection.name}.tool_names.edit_comment"
            raise Rejected(f"{key} names a tool that added a comment when it was asked to edit one.")

    async def delete_comment(self, issue_id: str, comment_id: str) -> None:
        """Replace the comment's body with a marker. The tools that delete are off by default, and delete issues too."""
        await self._replace_comment(issue_id, comment_id, to_adf(DELETED_MARKER))

    async def create_issue(self, issue: NewIssue) -> str:
        inputs = {
            "projectKey": issue.project_key,
            "issueType": issue.issue_type,
            "summary": issue.summary,
            "additional_fields": {"labels": issue.labels},
        }
        inputs |= {"assignee": issue.assignee} if issue.assignee else {}
        inputs |= {"parent": issue.parent_key} if issue.parent_key else {}

        async def send(text: str, content_format: str) -> _Receipt:
            return await self._tools.request(
                "create_issue", _Receipt, description=text, contentFormat=content_format, **inputs
            )

        return (await self._write_text(issue.description, send)).reference

    async def edit_issue(self, issue_id: str, edit: IssueEdit) -> None:
        fields = dict(edit.fields)
        if edit.add_labels or edit.remove_labels:  # the tool can only replace all labels; see `mcp_holds`
            issue = edit.issue or await self.fetch_issue(issue_id)
            if (labels := build_labels(issue, edit, self._connection.labels.hold)) is not None:
                fields["labels"] = labels

        async def send(text: str, content_format: str) -> None:
            content = {"fields": fields | {"description": text}, "contentFormat": content_format}
            await self._tools.call("edit_issue", issueIdOrKey=issue_id, **content)

        if "description" in fields:
            await self._write_text(fields["description"], send)
        elif fields:
            await self._tools.call("edit_issue", issueIdOrKey=issue_id, fields=fields)

    async def assign_issue(self, issue_id: str, account_id: str | None) -> None:
        await self.edit_issue(issue_id, IssueEdit({"assignee": {"accountId": account_id} if account_id else None}))

    async def fetch_transitions(self, issue_id: str) -> list[Transition]:
        query = {"issueIdOrKey": issue_id, "expand": "transitions.fields"}
        return (await self._tools.request("transitions", Transitions, **query)).transitions

    async def apply_transition(self, issue_id: str, transition_id: str, fields: Mapping[str, Any]) -> None:
        screen = {"fields": fields} if fields else {}
        await self._tools.call("transition", issueIdOrKey=issue_id, transitionId=transition_id, **screen)

    async def link_issues(self, link_type: str, source_id: str, target_id: str) -> None:
        source, target = [(await self.fetch_issue(issue_id)).key for issue_id in (source_id, target_id)]
        await self._tools.call("link", linkType=link_type, inwardIssue=source, outwardIssue=target)
