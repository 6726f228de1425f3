"""The REST payloads of accounts, projects, issues, merge requests and notes, and their conversion."""

import re
from datetime import datetime
from typing import Literal

from msgspec import Raw, Struct

from adapters.forge import payloads as forge
from adapters.trackers.gitlab.ids import build_pull_id
from adapters.trackers.gitlab.quick_actions import unescape_quick_actions
from runtime.api import Comment, Item, StateType

DEVELOPER = 30
"""The lowest access level that can push. Guests (10), Planners (15) and Reporters (20) cannot."""
REVIEW_HEADER = re.compile(
    r"\A<!-- boardmate-review (?P<state>approved|changes_requested|commented) (?P<commit>\w+) -->\n\n"
)
"""Starts the summary of a review that the adapter submitted. See `review_verdicts`."""
_TOKEN_ACCOUNT_NAME = re.compile(r"(?:project|group)_[0-9]+_bot(?:_?[0-9a-f]+)?")


class User(Struct, frozen=True):
    id: int
    username: str

    @property
    def is_token_account(self) -> bool:
        """True for the account of a project or group access token. Other bots have ordinary names."""
        return bool(_TOKEN_ACCOUNT_NAME.fullmatch(self.username))


def get_username(user: User | None) -> str:
    return user.username if user else forge.DELETED_USER_LOGIN


class Access(Struct, frozen=True):
    access_level: int | None = None


class Member(Struct, frozen=True):
    access_level: int | None = None
    state: str | None = None
    membership_state: str | None = None

    @property
    def active_access_level(self) -> int:
        """It is 0 for an account that is blocked, or whose membership awaits approval."""
        return (self.access_level or 0) if {self.state, self.membership_state} <= {None, "active"} else 0


class _Permissions(Struct, frozen=True):
    project_access: Access | None = None
    group_access: Access | None = None


class Project(Struct, frozen=True, kw_only=True):
    id: int
    path_with_namespace: str
    created_at: str | None = None
    default_branch: str | None = None
    visibility: str | None = None
    archived: bool | None = None
    issues_enabled: bool | None = None
    merge_requests_enabled: bool | None = None
    empty_repo: bool | None = None
    issues_access_level: str | None = None
    permissions: _Permissions | None = None
    """Absent from a group's list. It omits the access that comes from an invited group."""

    @property
    def access_level(self) -> int:
        grants = (self.permissions.project_access, self.permissions.group_access) if self.permissions else ()
        return max((grant.access_level or 0 for grant in grants if grant), default=0)

    def to_repository(self, can_push: bool) -> forge.Repository:
        return forge.Repository(
            full_name=self.path_with_namespace,
            id=self.id,
            created_at=self.created_at,
            default_branch=self.default_branch or "",
            archived=bool(self.archived),
            has_issues=self.issues_enabled is not False,
            has_pull_requests=self.merge_requests_enabled is not False,
            empty=bool(self.empty_repo),
            permissions=forge.Permissions(push=can_push),
            visibility=self.visibility or "internal",
            # The issues of a public project may be for its members only.
            internal=self.issues_access_level == "private",
        )


class Authored(Struct, frozen=True, kw_only=True):
    id: int
    created_at: datetime
    updated_at: datetime
    author: User | None = None
    imported: bool | None = None

    @property
    def author_name(self) -> str:
        """An import attributes other people's text to the importer, so the name is marked and matches no account."""
        return f"{get_username(self.author)} (imported)" if self.imported else get_username(self.author)

    @property
    def author_can_write(self) -> Literal[False] | None:
        return False if self.imported or self.author is None else None


class Issuable(Authored, frozen=True, kw_only=True):
    """The fields that an issue and a merge request share."""

    iid: int
    title: str
    state: str
    project_id: int | None = None
    description: str | None = None
    labels: list[str] | None = None
    assignees: list[User] | None = None
    web_url: str | None = None
    confidential: bool | None = None
    user_notes_count: int | None = None
    """It includes internal notes and those on a diff, so only 0 gives the number of comments."""

    @property
    def key(self) -> tuple[int, int]:
        return self.project_id or 0, self.iid

    @property
    def item_id(self) -> str:
        return str(self.iid)

    @property
    def identifier(self) -> str:
        return str(self.iid)

    @property
    def state_type(self) -> StateType:
        return "completed" if self.state in ("closed", "merged") else "unstarted"

    def to_item(self, raw: Raw) -> Item:
        is_pull = isinstance(self, MergeRequest)
        return Item(
            id=self.item_id,
            identifier=self.identifier,
            uid=f"{self.id}@{self.created_at.timestamp():.0f}",  # a server that is restored from a backup reuses ids
            title=self.title,
            body=unescape_quick_actions(self.description or ""),
            state="open" if self.state_type == "unstarted" else "closed",
            state_type=self.state_type,
            labels=tuple(dict.fromkeys(self.labels or ())),
            assignees=tuple(user.username for user in self.assignees or ()),
            author=self.author_name,
            author_can_write=self.author_can_write,
            blocked_by=() if is_pull else None,
            comment_count=0 if self.user_notes_count == 0 else None,
            is_pull=is_pull,
            is_merged=self.state == "merged",
            created_at=self.created_at.timestamp(),
            updated_at=self.updated_at.timestamp(),
            url=self.web_url or "",
            raw=raw.copy(),  # a view would keep the whole page in memory
        )


class _IssueLinks(Struct, frozen=True):
    closed_as_duplicate_of: str | None = None


class Issue(Issuable, frozen=True, kw_only=True, rename={"links": "_links"}):
    issue_type: str | None = None
    moved_to_id: int | None = None
    links: _IssueLinks | None = None

    @property
    def state_type(self) -> StateType:
        """GitLab closes an issue that is moved or marked as a duplicate, although its work is not done."""
        if self.state != "closed":
            return "unstarted"
        return "canceled" if self.moved_to_id or (self.links and self.links.closed_as_duplicate_of) else "completed"


class MergeRequest(Issuable, frozen=True, kw_only=True):
    @property
    def item_id(self) -> str:
        return build_pull_id(self.iid)

    @property
    def identifier(self) -> str:
        return f"!{self.iid}"


class Note(Authored, frozen=True, kw_only=True):
    body: str | None = None
    type: str | None = None
    system: bool | None = None
    internal: bool | None = None
    confidential: bool | None = None

    @property
    def is_public_comment(self) -> bool:
        """False for a system note, and for an internal note, which not every reader of the item may see."""
        return not (self.system or self.internal or self.confidential)

    @property
    def is_on_diff(self) -> bool:
        return self.type in ("DiffNote", "LegacyDiffNote")

    @property
    def is_review_summary(self) -> bool:
        return self.is_public_comment and not self.is_on_diff and bool(REVIEW_HEADER.match(self.body or ""))

    @property
    def is_conversation(self) -> bool:
        """True if it is one of the item's comments. Inline notes and review summaries belong to `Forge.reviews`."""
        return self.is_public_comment and not (self.is_on_diff or self.is_review_summary)

    def to_comment(self, item_id: str, item_url: str, is_bot: bool) -> Comment:
        """The position is the time, because label events have another sequence of ids than notes."""
        return Comment(
            id=str(self.id),
            item_id=item_id,
            author=self.author_name,
            body=unescape_quick_actions(self.body or ""),
            position=self.created_at.timestamp(),
            created_at=self.created_at.timestamp(),
            updated_at=self.updated_at.timestamp(),
            author_can_write=self.author_can_write,
            author_is_bot=is_bot,
            url=f"{item_url}#note_{self.id}",
        )
