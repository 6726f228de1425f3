"""Jira's payloads, and their conversion to items and comments.

Jira's schema marks almost no property as required, and an issue field that is unset or hidden is null or absent. So a
Struct requires only what the adapter cannot work without: ids, the timestamps that order things, and a reply's list.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from adapters.trackers.jira.to_markdown import to_markdown
from runtime.api import Blocker, Comment, Event, Item, Project, StateType, normalize_name

FIELDS = (
    *("summary", "description", "status", "resolution", "labels", "assignee", "creator", "priority"),
    *("project", "components", "issuetype", "parent", "issuelinks", "comment", "attachment", "created", "updated"),
)
DELETED_MARKER = "`boardmate:withdrawn`"
"""Replaces the body of a comment that cannot be deleted. Such comments are filtered out on read."""
UNKNOWN_ACCOUNT = "unknown"
"""Jira's account id for a user whose record is corrupted."""

_NULL = Raw(b"null")
_CANCELLATION = re.compile(r"cancel|won.?t|reject|declin|duplicate|abandon|obsolete|invalid|cannot reproduce", re.I)
_PRIORITIES = {"blocker": 1, "highest": 1, "critical": 1, "high": 2, "major": 3, "medium": 3}
_PRIORITIES |= {"low": 4, "minor": 4, "lowest": 5, "trivial": 5}


class Payload(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    pass


class Named(Payload, frozen=True):
    id: str = ""
    key: str = ""
    name: str = ""


class IssueType(Named, frozen=True):
    hierarchy_level: int | None = None
    """-1 for a subtask, 0 for a standard type, 1 for an epic."""


class User(Payload, frozen=True):
    account_id: str = ""
    account_type: str = ""
    display_name: str | None = None
    active: bool = True
    name: str | None = None
    """On Data Center, which has no account ids. Its site copies the name to `account_id`."""
    key: str | None = None
    """On Data Center: the id that the changelog uses, which a rename keeps."""

    @property
    def can_write(self) -> bool | None:
        """False for service desk customers and unknown users. None for others, where the payload does not say."""
        return False if self.account_type == "customer" or self.account_id in ("", UNKNOWN_ACCOUNT) else None


class StatusCategory(Payload, frozen=True):
    id: int = 0
    key: str = ""
    name: str = ""


class Status(Payload, frozen=True):
    name: str = ""
    status_category: StatusCategory = StatusCategory()

    def get_state_type(self, resolution: Named | None = None) -> StateType:
        if self.is_done:
            is_canceled = is_cancellation(self.name) or (resolution and is_cancellation(resolution.name))
            return "canceled" if is_canceled else "completed"
        if self.status_category.key == "indeterminate":
            return "started"
        name = normalize_name(self.name)
        return "backlog" if name == "backlog" else "triage" if "triage" in name else "unstarted"

    @property
    def is_done(self) -> bool:
        return self.status_category.key == "done"


class ScreenField(Payload, frozen=True):
    required: bool = False
    allowed_values: list[Any] = []


class Transition(Payload, frozen=True):
    id: str
    to: Status
    has_screen: bool | None = None
    """Data Center does not report it."""
    is_available: bool = True
    fields: dict[str, ScreenField] = {}


class Transitions(Payload, frozen=True):
    transitions: list[Transition]


class Restriction(Payload, frozen=True):
    type: str = ""
    value: str | None = None


class RawComment(Payload, frozen=True):
    id: str
    created: str
    updated: str | None = None
    author: User | None = None
    body: Raw = _NULL
    visibility: Restriction | None = None

    def __post_init__(self) -> None:
        _validate_timestamps(created=self.created, updated=self.updated)


class CommentPage(Payload, frozen=True):
    comments: list[RawComment] = []
    total: int | None = None

    @property
    def is_complete(self) -> bool:
        return self.total is not None and len(self.comments) >= self.total


class RawAttachment(Payload, frozen=True):
    id: str
    created: str
    filename: str = ""
    size: int | None = None
    author: User | None = None

    def __post_init__(self) -> None:
        _validate_timestamps(created=self.created)


class LinkedFields(Payload, frozen=True):
    status: Status | None = None


class LinkedIssue(Payload, frozen=True):
    id: str
    fields: LinkedFields = LinkedFields()


class Link(Payload, frozen=True):
    type: Named
    inward_issue: LinkedIssue | None = None
    """On a blocked issue, the issue that blocks it."""


class HistoryItem(Payload, frozen=True):
    field: str = ""
    to: str | None = None
    from_string: str | None = None
    to_string: str | None = None


class History(Payload, frozen=True):
    created: str
    author: User | None = None
    items: list[HistoryItem] = []

    def __post_init__(self) -> None:
        _validate_timestamps(created=self.created)


class Changelog(Payload, frozen=True):
    histories: list[History] = []
    total: int = 0


class HistoryPage(Payload, frozen=True):
    values: list[History]
    total: int = 0


class Fields(Payload, frozen=True):
    updated: str
    created: str | None = None
    summary: str | None = None
    description: Raw = _NULL
    status: Status = Status()
    resolution: Named | None = None
    labels: list[str] | None = None
    assignee: User | None = None
    creator: User | None = None
    priority: Named | None = None
    project: Named = Named()
    components: list[Named] | None = None
    issuetype: IssueType | None = None
    parent: Named | None = None
    issuelinks: list[Link] | None = None
    comment: CommentPage | None = None
    attachment: list[RawAttachment] | None = None

    def __post_init__(self) -> None:
        _validate_timestamps(created=self.created, updated=self.updated)


class Issue(Payload, frozen=True):
    id: str
    fields: Fields
    key: str = ""
    changelog: Changelog | None = None
    transitions: list[Transition] | None = None


class IssueReference(Payload, frozen=True):
    id: str


class CurrentUser(Payload, frozen=True):
    account_id: str


class LinkTypes(Payload, frozen=True):
    issue_link_types: list[Named] = []


class Page(Payload, frozen=True):
    issues: list[Issue]
    next_page_token: str | None = None
    precision: float = 0
    """Seconds by which `updated` may be rounded down. The site sets it."""


def is_cancellation(name: str) -> bool:
    return bool(_CANCELLATION.search(name))


def parse_timestamp(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _validate_timestamps(**timestamps: str | None) -> None:
    """Raise ValueError, which msgspec reports with the path of the object, for a timestamp that is not ISO 8601."""
    for name, timestamp in timestamps.items():
        try:
            if timestamp is not None:
                parse_timestamp(timestamp)
        except ValueError:
            raise ValueError(f"Expected an ISO 8601 timestamp in `{name}`") from None


def to_item(issue: Issue, site_url: str, blocks_link: str) -> Item:
    fields, creator = issue.fields, issue.fields.creator or User()
    blockers = [
        link.inward_issue
        for link in fields.issuelinks or ()
        if normalize_name(link.type.name) == normalize_name(blocks_link)
    ]
    # Agents can read the raw payload, so it must hold no text that bypasses the trust check and sanitizing.
    files = fields.attachment and [replace(file, filename="", author=None) for file in fields.attachment]
    raw = Issue(issue.id, replace(fields, summary=None, description=_NULL, comment=None, attachment=files), issue.key)
    return Item(
        id=issue.id,
        identifier=issue.key,
        uid=f"{issue.id}@{parse_timestamp(fields.created):.0f}" if fields.created else "",
        title=fields.summary or "",
        body=to_markdown(bytes(fields.description)),
        state=fields.status.name,
        state_type=fields.status.get_state_type(fields.resolution),
        labels=tuple(fields.labels or ()),
        assignees=(fields.assignee.account_id or UNKNOWN_ACCOUNT,) if fields.assignee else (),
        author=creator.account_id,  # anyone may name another person as the reporter
        author_can_write=creator.can_write,
        priority=_PRIORITIES.get(normalize_name(fields.priority.name)) if fields.priority else None,
        blocked_by=tuple(
            Blocker(other.id, bool(other.fields.status and other.fields.status.is_done)) for other in blockers if other
        ),
        project=Project(fields.project.name or fields.project.key),
        components=tuple(component.name for component in fields.components or ()),
        comment_count=_count_comments(fields.comment),
        created_at=parse_timestamp(fields.created or fields.updated),
        updated_at=parse_timestamp(fields.updated),
        url=f"{site_url}/browse/{issue.key}",
        raw=Raw(msgspec.json.encode(raw)),
    )


def _count_comments(comments: CommentPage | None) -> int | None:
    """Return the number of comments that are not marked deleted, or None if the payload does not determine it."""
    if comments is None or (comments.total is None and comments.comments):
        return None
    return (comments.total or 0) - sum(map(is_marked_deleted, comments.comments))


def is_marked_deleted(comment: RawComment) -> bool:
    body = bytes(comment.body)
    return b"boardmate:withdrawn" in body and to_markdown(body) == DELETED_MARKER


def to_comment(comment: RawComment, item_id: str, item_url: str) -> Comment:
    author = comment.author or User()  # an anonymous comment has none
    return Comment(
        id=comment.id,
        item_id=item_id,
        author=author.account_id,
        body=to_markdown(bytes(comment.body)),
        position=parse_timestamp(comment.created),  # history ids are a separate sequence, so order by time
        created_at=parse_timestamp(comment.created),
        updated_at=parse_timestamp(comment.updated or comment.created),
        author_can_write=author.can_write,
        author_is_bot=author.account_type == "app",
        url=f"{item_url}?focusedCommentId={comment.id}" if item_url else "",
    )


def list_events(histories: Iterable[History]) -> Iterator[Event]:
    for history in histories:
        actor, position = (history.author or User()).account_id, parse_timestamp(history.created)
        for edit in history.items:
            if edit.field == "assignee" and edit.to:
                yield Event("assigned", edit.to, actor, position)
            elif edit.field == "labels":
                before, after = set((edit.from_string or "").split()), set((edit.to_string or "").split())
                yield from (Event("unlabelled", label, actor, position) for label in sorted(before - after))
                yield from (Event("labelled", label, actor, position) for label in sorted(after - before))
