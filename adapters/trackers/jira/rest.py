"""The REST operations that Jira Cloud and Data Center share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from msgspec import field

from adapters.trackers.jira.options import Options
from adapters.trackers.jira.payloads import (
    FIELDS,
    CommentPage,
    Issue,
    IssueReference,
    LinkTypes,
    Named,
    Payload,
    RawComment,
    Transition,
    Transitions,
    User,
)
from adapters.trackers.jira.site import PAGE_SIZE, IssueEdit, NewIssue, Site, collect_comments
from adapters.trackers.jira.to_adf import Node
from runtime.api import (
    Connection,
    Http,
    NotFound,
    RateLimited,
    Rejected,
    Reply,
    TrackerError,
    Unauthorized,
    Unavailable,
    build_path,
    normalize_name,
)

ISSUE_PERMISSIONS = ("CREATE_ISSUES", "EDIT_ISSUES", "ASSIGN_ISSUES", "TRANSITION_ISSUES")
COMMENT_PERMISSIONS = ("ADD_COMMENTS", "EDIT_OWN_COMMENTS", "DELETE_OWN_COMMENTS")
LINK_PERMISSION = "LINK_ISSUES"
INTERNAL_PROPERTIES = [{"key": "sd.public.comment", "value": {"internal": True}}]
"""Without these, a service desk emails each comment to the customer. Other projects ignore them."""
ISSUE_DEPENDENT_HOLDERS = ("reporter", "assignee", "userCustomField", "groupCustomField")
"""For a whole project, Jira counts a grant to one of these for every user."""


class _ErrorBody(Payload, frozen=True):
    error_messages: tuple[str, ...] = ()
    errors: dict[str, Any] = field(default_factory=dict)


class _Project(Payload, frozen=True):
    issue_types: tuple[Named, ...] = ()
    archived: bool = False


class _Permission(Payload, frozen=True):
    have_permission: bool = False


class _Permissions(Payload, frozen=True):
    permissions: dict[str, _Permission]


class _Holder(Payload, frozen=True):
    type: str = ""


class _Grant(Payload, frozen=True):
    permission: str = ""
    holder: _Holder = _Holder()


class _PermissionScheme(Payload, frozen=True):
    permissions: tuple[_Grant, ...] = ()


def classify_reply(reply: Reply) -> TrackerError | None:
    # Jira may treat a bad token as an anonymous user, for whom every search is empty and every issue is missing.
    is_anonymous = reply.headers.get("x-ausername") == "anonymous" and reply.status in (200, 400, 403, 404)
    login_result = reply.headers.get("x-seraph-loginreason", "")
    if is_anonymous or login_result.startswith(("AUTHENTICATED_FAILED", "AUTHENTICATION_DENIED")):
        return Unauthorized(f"{reply.subject} without accepting the credential.")
    if reply.status == 409:
        return Unavailable(f"{reply.subject} with 409: someone else was changing the issue.")
    if reply.status == 429 and not reply.retry_after:
        # Data Center rounds the delay down to 0, and refills its token bucket at this interval.
        with suppress(ValueError):
            interval = int(reply.headers.get("x-ratelimit-interval-seconds", ""))
            return RateLimited(f"{reply.subject} with 429: Too Many Requests.", max(interval, 1))
    if isinstance(error := reply.error(), Rejected):
        try:
            body = reply.json(_ErrorBody)
        except Unavailable:
            return error
        if messages := [*body.error_messages, *(f"{name}: {reason}" for name, reason in body.errors.items())]:
            return type(error)(f"{reply.subject} with {reply.status}: {' '.join(messages).rstrip('.')}.")
    return None


class RestSite(Site):
    """`http` has the site's own URL as its base."""

    api_path: ClassVar[str]
    user_property: ClassVar[str]
    """The property that identifies a user in a request."""
    comment_edit_query: ClassVar[tuple[tuple[str, str], ...]] = ()

    def __init__(self, connection: Connection[Options], http: Http) -> None:
        self._connection, self._options, self._http = connection, connection.options, http
        self._projects = self._options.keys or [self._options.home_project]

    @abstractmethod
    async def _search_editors(self, project_key: str, account_id: str) -> list[User]:
        """Return the users like `account_id` that may edit issues in `project_key`."""

    @abstractmethod
    def _build_attachment_path(self, attachment_id: str, name: str) -> str: ...

    def _build_permission_query(self, names: Sequence[str]) -> dict[str, Any]:
        return {}

    def _encode_text(self, document: Node) -> object:
        return document

    def _translate_comment(self, comment: RawComment) -> RawComment:
        return comment

    def _build_path(self, *segments: str) -> str:
        return f"{self.api_path}/{build_path(*segments)}"

    def now(self) -> float:
        return self._http.now()

    async def find_settings_error(self) -> str | None:
        """Report what only limits the fleet as a problem."""
        for key in self._projects:
            try:
                project = await self._http.get(self._build_path("project", key), _Project)
            except NotFound:
                return f"projects names {key}, which does not exist or is hidden from this account"
            if project.archived:
                return f"projects names {key}, which is archived"
            types = [issue_type.name for issue_type in project.issue_types]
            if key == self._options.home_project and self._options.issue_type not in types:
                return f"issue_type must be one that {key} has: {', '.join(types)}"
            if key == self._options.home_project and self._options.subtask_type not in ("", *types):
                return f"subtask_type must be one that {key} has: {', '.join(types)}"
            missing = [] if self._connection.read_only else await self._list_missing_permissions(key)
            if required := [name for name in missing if name != LINK_PERMISSION]:
                return f"api_key belongs to an account that lacks these permissions in {key}: {', '.join(required)}"
            message = f"The fleet's account lacks {LINK_PERMISSION} in {key}, so it cannot link a blocker. Grant it."
            self._connection.observer.problem(f"links in {key}", message if missing else None)
        self._connection.observer.problem("link type", await self._find_link_type_problem())
        return None

    async def _list_missing_permissions(self, key: str) -> list[str]:
        names = [*ISSUE_PERMISSIONS[key != self._options.home_project :], *COMMENT_PERMISSIONS, LINK_PERMISSION]
        query = {"projectKey": key, **self._build_permission_query(names)}
        reply = await self._http.get(self._build_path("mypermissions"), _Permissions, query)
        return [name for name in names if not reply.permissions.get(name, _Permission()).have_permission]

    async def _find_link_type_problem(self) -> str | None:
        try:
            link_types = (await self._http.get(self._build_path("issueLinkType"), LinkTypes)).issue_link_types
        except Rejected as error:
            return f"Blockers need issue linking, which a Jira administrator turns on. {error}"
        names, expected = [link_type.name for link_type in link_types], self._options.blocks_link
        if normalize_name(expected) in map(normalize_name, names):
            return None
        key = f"trackers.{self._connection.name}.blocks_link"
        return f"Jira has no link type {expected!r}, so no issue is blocked. Set {key} to one of: {', '.join(names)}."

    async def can_edit(self, account_id: str) -> bool:
        """Trust applies to the whole tracker, so `account_id` needs the permission in every project."""
        for key in self._projects:
            try:
                users = await self._search_editors(key, account_id)
                names = (user.account_id for user in users if user.active and user.can_write is None)
                is_editor = normalize_name(account_id) in map(normalize_name, names)
                cause = await self._find_issue_dependent_grant(key)
            except Rejected as error:
                is_editor, cause = False, f"Only a project administrator can read who may edit issues. {error}"
            message = f"In {key}, only the accounts in trackers.{self._connection.name}.trusted are trusted. {cause}"
            # A fleet that lists its teammates is set up as the manual says.
            is_problem = cause and len(self._connection.trusted) <= 1
            self._connection.observer.problem(f"trust in {key}", message if is_problem else None)
            if cause or not is_editor:
                return False
        return True

    async def _find_issue_dependent_grant(self, key: str) -> str | None:
        target = self._build_path("project", key, "permissionscheme")
        with suppress(NotFound):  # a team-managed project has only roles
            for grant in (await self._http.get(target, _PermissionScheme, {"expand": "permissions"})).permissions:
                if grant.permission == "EDIT_ISSUES" and grant.holder.type in ISSUE_DEPENDENT_HOLDERS:
                    return f"Its permission scheme grants Edit Issues to {grant.holder.type}, which anyone can be."
        return None

    async def fetch_issue(self, issue_id: str, expand: str | None = None) -> Issue:
        query = {"fields": ",".join(FIELDS)} | ({"expand": expand} if expand else {})
        return await self._http.get(self._build_path("issue", issue_id), Issue, query)

    async def fetch_comments(self, issue: Issue) -> list[RawComment]:
        async def fetch_page(start: int) -> CommentPage:
            query = {"startAt": str(start), "maxResults": str(PAGE_SIZE), "orderBy": "created"}
            return await self._http.get(self._build_path("issue", issue.id, "comment"), CommentPage, query)

        return list(map(self._translate_comment, await collect_comments(issue.key, fetch_page)))

    async def download_attachment(self, attachment_id: str, name: str, max_bytes: int) -> bytes:
        target, headers = self._build_attachment_path(attachment_id, name), {"accept": "*/*"}
        return (await self._http.request("GET", target, headers=headers, download=True, max_bytes=max_bytes)).body

    def _build_comment(self, body: Node) -> dict[str, object]:
        visibility = {"visibility": self._options.comment_visibility} if self._options.comment_visibility else {}
        return {"body": self._encode_text(body), "properties": INTERNAL_PROPERTIES, **visibility}

    async def add_comment(self, issue_id: str, body: Node) -> RawComment:
        target = self._build_path("issue", issue_id, "comment")
        return self._translate_comment(await self._http.send("POST", target, RawComment, self._build_comment(body)))

    async def edit_comment(self, issue_id: str, comment_id: str, body: Node) -> RawComment:
        target, params = self._build_path("issue", issue_id, "comment", comment_id), dict(self.comment_edit_query)
        reply = await self._http.request(
            "PUT", target, params=params, json=self._build_comment(body), kind="idempotent"
        )
        return self._translate_comment(reply.json(RawComment))

    async def delete_comment(self, issue_id: str, comment_id: str) -> None:
        target = self._build_path("issue", issue_id, "comment", comment_id)
        await self._http.request("DELETE", target, kind="idempotent")

    async def create_issue(self, issue: NewIssue) -> str:
        fields = {
            "project": {"key": issue.project_key},
            "issuetype": {"name": issue.issue_type},
            "summary": issue.summary,
            "description": self._encode_text(issue.description),
            "labels": issue.labels,
        }
        fields |= {"assignee": {self.user_property: issue.assignee}} if issue.assignee else {}
        fields |= {"parent": {"key": issue.parent_key}} if issue.parent_key else {}
        return (await self._http.send("POST", self._build_path("issue"), IssueReference, {"fields": fields})).id

    async def edit_issue(self, issue_id: str, edit: IssueEdit) -> None:
        labels = [{"add": label} for label in edit.add_labels] + [{"remove": label} for label in edit.remove_labels]
        fields = dict(edit.fields)
        if "description" in fields:
            fields["description"] = self._encode_text(fields["description"])
        body = {"fields": fields, "update": {"labels": labels} if labels else {}}
        await self._http.request("PUT", self._build_path("issue", issue_id), json=body, kind="idempotent")

    async def assign_issue(self, issue_id: str, account_id: str | None) -> None:
        target = self._build_path("issue", issue_id, "assignee")
        await self._http.request("PUT", target, json={self.user_property: account_id}, kind="idempotent")

    async def fetch_transitions(self, issue_id: str) -> list[Transition]:
        target = self._build_path("issue", issue_id, "transitions")
        return (await self._http.get(target, Transitions, {"expand": "transitions.fields"})).transitions

    async def apply_transition(self, issue_id: str, transition_id: str, fields: Mapping[str, Any]) -> None:
        body = {"transition": {"id": transition_id}, "fields": fields}
        await self._http.request("POST", self._build_path("issue", issue_id, "transitions"), json=body)

    async def link_issues(self, link_type: str, source_id: str, target_id: str) -> None:
        # In this request, "inward" is the issue that does the blocking.
        link = {"type": {"name": link_type}, "inwardIssue": {"id": source_id}, "outwardIssue": {"id": target_id}}
        await self._http.request("POST", self._build_path("issueLink"), json=link, kind="idempotent")
