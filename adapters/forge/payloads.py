"""The JSON that Forgejo and GitHub have in common, and its conversion. An empty list may arrive as null."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, cast

from msgspec import Raw, Struct

from runtime import api
from runtime.api import Comment, Item, Reply, StateType

FORGEJO_ACTIONS_USER_ID = -2
DELETED_USER_LOGIN = "ghost"


class User(Struct, frozen=True):
    login: str
    id: int = 0
    type: str = "User"


class Label(Struct, frozen=True):
    name: str
    id: int = 0
    exclusive: bool = False


class Permissions(Struct, frozen=True):
    push: bool = False


class _Owner(Struct, frozen=True):
    visibility: str = "public"


class _ExternalTracker(Struct, frozen=True):
    pass


class Repository(Struct, frozen=True):
    full_name: str
    id: int = 0
    node_id: str = ""
    created_at: str | None = None
    default_branch: str = ""
    archived: bool = False
    private: bool = False
    has_issues: bool = True
    has_pull_requests: bool = True
    external_tracker: _ExternalTracker | None = None
    permissions: Permissions | None = None
    mirror: bool = False
    empty: bool = False
    internal: bool = False
    visibility: str = "public"
    owner: _Owner | str | None = None
    """Forgejo gives only the name in the payload of an issue."""

    @property
    def can_push(self) -> bool:
        """Whether the account can. Its token may have fewer permissions."""
        return self.permissions is not None and self.permissions.push

    @property
    def has_own_issues(self) -> bool:
        """Forgejo also sets `has_issues` if the Issues tab only links to another tracker."""
        return self.has_issues and self.external_tracker is None

    @property
    def is_private(self) -> bool:
        """On Forgejo, a repository is no more visible than its owner, which may be `limited` or `private`."""
        is_owner_hidden = isinstance(self.owner, _Owner) and self.owner.visibility != "public"
        return self.private or self.internal or self.visibility != "public" or is_owner_hidden

    def to_repository(
        self, site_url: str, repository_id: str, *, has_owner: bool = False, skip_reason: str | None = None
    ) -> api.Repository:
        """The clone URL is built from `site_url`, as the credential must go to no address that a reply names."""
        return api.Repository(
            id=repository_id,
            name=self.full_name if has_owner else self.full_name.partition("/")[2],
            full_name=self.full_name,
            url=f"{site_url}/{self.full_name}.git",
            is_private=self.is_private,
            skip_reason=skip_reason,
        )


class Authored(Struct, frozen=True, kw_only=True):
    """An issue, a comment or a review."""

    id: int
    body: str | None = None
    html_url: str = ""
    user: User | None = None
    original_author: str = ""
    """Forgejo's name for the author of imported text. GitHub uses a `user` of the type `Mannequin`."""
    author_association: str = ""

    @property
    def author(self) -> str:
        """An imported name is from another site, so it is marked and cannot match a trusted account."""
        login = self.original_author or (self.user.login if self.user else DELETED_USER_LOGIN)
        is_imported = self.original_author or (self.user and self.user.type == "Mannequin")
        return f"{login} (imported)" if is_imported else login

    @property
    def author_can_write(self) -> bool | None:
        """None if unknown: a member or collaborator may be read-only, and a private membership is not shown."""
        if self.user is None or self.user.type == "Mannequin":
            return False
        return True if self.author_association == "OWNER" else None

    def build_comment(
        self, item_id: str, position: float, created_at: datetime, updated_at: datetime, id_prefix: str = ""
    ) -> Comment:
        return Comment(
            id=f"{id_prefix}{self.id}",
            item_id=item_id,
            author=self.author,
            body=self.body or "",
            position=position,
            created_at=created_at.timestamp(),
            updated_at=updated_at.timestamp(),
            author_can_write=self.author_can_write,
            author_is_bot=self.user is not None
            and (self.user.type == "Bot" or self.user.id == FORGEJO_ACTIONS_USER_ID),
            url=self.html_url,
        )


class IssueComment(Authored, frozen=True, kw_only=True):
    created_at: datetime
    updated_at: datetime
    issue_url: str = ""
    pull_request_url: str = ""

    def get_position(self) -> float:
        return self.id

    def to_comment(self, item_id: str | None = None) -> Comment:
        item_id = item_id or (self.issue_url or self.pull_request_url).rpartition("/")[2]
        return self.build_comment(item_id, self.get_position(), self.created_at, self.updated_at)


class _PullSummary(Struct, frozen=True):
    merged_at: str | None = None


class Issue(Authored, frozen=True, kw_only=True):
    number: int
    title: str
    state: str
    created_at: datetime
    updated_at: datetime
    state_reason: str | None = None
    labels: list[Label] | None = None
    assignees: list[User] | None = None
    comments: int = 0
    pull_request: _PullSummary | None = None
    repository: Repository | None = None
    ref: str | None = None

    @property
    def repo_name(self) -> str:
        return self.repository.full_name if self.repository else ""

    @property
    def label_names(self) -> tuple[str, ...]:
        return get_label_names(self.labels or ())

    @property
    def may_have_blockers(self) -> bool:
        return True

    @property
    def state_type(self) -> StateType:
        if self.state == "open":
            return "unstarted"
        return "canceled" if self.state_reason in ("not_planned", "duplicate") else "completed"

    def to_item(self, raw: Raw) -> Item:
        return Item(
            id=str(self.number),
            identifier=str(self.number),
            uid=f"{self.id}@{self.created_at.timestamp():.0f}",  # a server that is restored from a backup reuses ids
            title=self.title,
            body=self.body or "",
            state=self.state,
            state_type=self.state_type,
            labels=self.label_names,
            assignees=tuple(user.login for user in self.assignees or ()),
            author=self.author,
            author_can_write=self.author_can_write,
            blocked_by=None if self.may_have_blockers else (),
            comment_count=self.comments,
            is_pull=self.pull_request is not None,
            is_merged=bool(self.pull_request and self.pull_request.merged_at),
            base_branch=self.ref or None,
            created_at=self.created_at.timestamp(),
            updated_at=self.updated_at.timestamp(),
            url=self.html_url,
            raw=raw.copy(),  # a view would keep the whole page in memory
        )


def decode_rows[Row](reply: Reply, row_type: type[Row]) -> list[Row]:
    nullable_list: Any = list[row_type] | None  # type: ignore[valid-type]
    return cast(list[Row], reply.json(nullable_list) or [])


def get_label_names(labels: Iterable[Label]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(label.name for label in labels))


def format_timestamp(unix_time: int) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%dT%H:%M:%SZ}"
