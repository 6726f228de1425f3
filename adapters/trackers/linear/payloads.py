"""The GraphQL selections, and the Structs that decode their results.

Linear charges a query for the requested size of every page, however few nodes it returns. So an issue selects only the
ids of its labels, which cost almost nothing, and its first few relations.
"""

from datetime import UTC, datetime
from typing import cast, get_args

from msgspec import Raw, Struct, json

from runtime import api
from runtime.api import Blocker, Item, StateType

PAGING = "pageInfo { hasNextPage endCursor }"
USER = "{ id displayName guest app active }"
RELATION = "{ type issue { id trashed state { type } } }"
ISSUE = f"""{{
  id identifier title description priority labelIds url createdAt updatedAt archivedAt trashed
  state {{ name type }} team {{ id }} assignee {{ displayName }} delegate {{ displayName }}
  creator {USER} externalUserCreator {{ name }} botActor {{ type name }}
  asksRequester {USER} asksExternalUserRequester {{ name }}
  project {{ name slugId labelIds lead {{ displayName }} }}
  inverseRelations(first: 3) {{ nodes {RELATION} {PAGING} }}
}}"""
_THREAD_SESSION = "agentSession { id dismissedAt appUser { id } }"
COMMENT = f"""{{
  id issueId body url createdAt updatedAt user {USER} externalUser {{ name }} botActor {{ type name }}
  {_THREAD_SESSION} parent {{ {_THREAD_SESSION} }}
}}"""
HISTORY = """{
  createdAt addedLabelIds removedLabelIds actor { displayName } botActor { type name }
  toAssignee { displayName } toDelegate { displayName }
}"""
SESSION_PLACEHOLDER = "This thread is for an agent session"
"""Starts the root comment that Linear makes for a session that no comment opened. No public field marks it."""


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Payload(Struct, rename="camel"):
    pass


class PageInfo(Payload):
    has_next_page: bool = False
    end_cursor: str | None = None


class Page[T](Payload):
    nodes: list[T]
    page_info: PageInfo | None = None

    @property
    def next_cursor(self) -> str | None:
        return self.page_info.end_cursor if self.page_info and self.page_info.has_next_page else None


class Reference(Payload):
    id: str


class Named(Payload):
    name: str


class User(Payload):
    display_name: str
    id: str = ""
    guest: bool = False
    app: bool = False
    active: bool = True

    @property
    def is_member(self) -> bool:
        return self.active and not (self.guest or self.app)


class Viewer(User):
    is_assignable: bool = True
    is_mentionable: bool = True
    supports_agent_sessions: bool = False


class Bot(Payload):
    type: str
    name: str | None = None


class Author(Struct, frozen=True):
    name: str
    can_write: bool = False
    is_bot: bool = False


def get_author(user: User | None, external: Named | None, bot: Bot | None) -> Author:
    """Authors without an account choose their own names, so those get a prefix that no member's name can match."""
    if external:
        return Author(f"external:{external.name}")
    if user:
        return Author(user.display_name, user.is_member, user.app)
    return Author(f"integration:{(bot.name or bot.type) if bot else 'unknown'}", is_bot=True)


class State(Payload):
    type: str
    name: str = ""
    id: str = ""
    position: float = 0

    @property
    def kind(self) -> StateType:
        if self.type == "duplicate":
            return "canceled"
        return cast(StateType, self.type) if self.type in get_args(StateType) else "backlog"

    @property
    def is_closed(self) -> bool:
        return self.kind in ("completed", "canceled")


class Label(Payload):
    id: str
    name: str
    is_group: bool
    archived_at: str | None
    parent: Named | None


class Project(Payload):
    name: str
    slug_id: str
    label_ids: list[str]
    lead: User | None


class RelatedIssue(Payload):
    id: str
    trashed: bool | None
    state: State


class Relation(Payload):
    """An inbound relation. `issue` is its source."""

    type: str
    issue: RelatedIssue


def list_blockers(relations: list[Relation]) -> tuple[Blocker, ...]:
    sources = (relation.issue for relation in relations if relation.type == "blocks")
    return tuple(Blocker(source.id, source.state.is_closed or bool(source.trashed)) for source in sources)


class Issue(Payload):
    id: str
    identifier: str
    title: str
    description: str | None
    priority: float
    label_ids: list[str]
    url: str
    created_at: datetime
    updated_at: datetime
    archived_at: datetime | None
    trashed: bool | None
    state: State
    team: Reference
    assignee: User | None
    delegate: User | None
    creator: User | None
    external_user_creator: Named | None
    bot_actor: Bot | None
    asks_requester: User | None
    asks_external_user_requester: Named | None
    project: Project | None
    inverse_relations: Page[Relation]

    def to_item(self, labels: tuple[str, ...]) -> Item:
        # The text of an Ask is its requester's, although a member or an integration may have created the issue.
        external = self.asks_external_user_requester or self.external_user_creator
        author = get_author(self.asks_requester or self.creator, external, self.bot_actor)
        project, relations = self.project, self.inverse_relations
        lead = project.lead.display_name if project and project.lead else ""
        return Item(
            id=self.id,
            identifier=self.identifier,
            uid=self.id,
            title=self.title,
            body=self.description or "",
            state=self.state.name,
            state_type=self.state.kind,
            labels=labels,
            assignees=(self.assignee.display_name,) if self.assignee else (),
            delegate=self.delegate.display_name if self.delegate else "",
            author=author.name,
            author_can_write=author.can_write,
            priority=int(self.priority) or None,
            blocked_by=None if relations.next_cursor else list_blockers(relations.nodes),
            project=api.Project(project.name, lead) if project else None,
            created_at=self.created_at.timestamp(),
            updated_at=self.updated_at.timestamp(),
            url=self.url,
            raw=Raw(json.encode(self)),
        )


class ThreadSession(Payload):
    id: str
    dismissed_at: datetime | None
    app_user: Reference


class ThreadRoot(Payload):
    agent_session: ThreadSession | None


class Comment(Payload):
    id: str
    issue_id: str | None
    body: str
    url: str
    created_at: datetime
    updated_at: datetime
    user: User | None
    external_user: Named | None
    bot_actor: Bot | None
    agent_session: ThreadSession | None
    parent: ThreadRoot | None

    @property
    def thread_session(self) -> ThreadSession | None:
        return self.agent_session or (self.parent.agent_session if self.parent else None)

    @property
    def is_session_placeholder(self) -> bool:
        return self.parent is None and self.body.startswith(SESSION_PLACEHOLDER)

    def to_comment(self, recipient: str = "") -> api.Comment:
        """`recipient` is the app whose session has the comment. A bot does not address it merely by posting there."""
        author = get_author(self.user, self.external_user, self.bot_actor)
        return api.Comment(
            id=self.id,
            item_id=self.issue_id or "",
            author=author.name,
            body=self.body,
            position=self.created_at.timestamp(),  # ids are random
            created_at=self.created_at.timestamp(),
            updated_at=self.updated_at.timestamp(),
            author_can_write=author.can_write,
            author_is_bot=author.is_bot,
            url=self.url,
            recipient="" if author.is_bot else recipient,
        )


class History(Payload):
    created_at: datetime
    added_label_ids: list[str] | None
    removed_label_ids: list[str] | None
    actor: User | None
    bot_actor: Bot | None
    to_assignee: User | None
    to_delegate: User | None
