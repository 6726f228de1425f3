"""Agent sessions as they are read: their payloads, and the comments that stand for people's prompts."""

from collections.abc import Sequence
from datetime import datetime

from adapters.trackers.linear import payloads
from adapters.trackers.linear.payloads import PAGING, USER, Payload, Reference, User, get_author
from runtime.api import Comment, SessionEvent

SESSION = f"{{ id createdAt appUser {{ id }} creator {USER} issue {{ id }} }}"
PROMPT = f"""{{
  id createdAt signal user {USER} sourceComment {{ id }} agentSession {{ id appUser {{ id }} issue {{ id url }} }}
  content {{ ... on AgentActivityPromptContent {{ body }} }}
}}"""
PROMPTS_QUERY = f"""query Prompts($filter: AgentActivityFilter!, $after: String) {{
  found: agentActivities(filter: $filter, first: 50, after: $after) {{ nodes {PROMPT} {PAGING} }}
}}"""
IS_PROMPT = {"type": {"eq": "prompt"}}


class Session(Payload):
    id: str
    created_at: datetime
    app_user: Reference
    creator: User | None
    issue: Reference | None

    def to_event(self) -> SessionEvent | None:
        """Return None if no person has opened the session on an issue."""
        if self.issue is None or self.creator is None or self.creator.id == self.app_user.id:
            return None
        author = get_author(self.creator, None, None)
        return SessionEvent(
            id=self.id,
            kind="opened",
            session_id=self.id,
            item_id=self.issue.id,
            author=author.name,
            author_can_write=author.can_write,
            created_at=self.created_at.timestamp(),
        )


class _Issue(Payload):
    id: str
    url: str


class _PromptSession(Payload):
    id: str
    app_user: Reference
    issue: _Issue | None


class _Content(Payload):
    body: str = ""


class Prompt(Payload):
    id: str
    created_at: datetime
    signal: str | None
    user: User
    source_comment: Reference | None
    agent_session: _PromptSession
    content: _Content

    @property
    def is_stop(self) -> bool:
        return self.signal == "stop"

    def to_event(self) -> SessionEvent | None:
        if (issue := self.agent_session.issue) is None:
            return None
        author = get_author(self.user, None, None)
        return SessionEvent(
            id=self.id,
            kind="stopped" if self.is_stop else "prompted",
            session_id=self.agent_session.id,
            item_id=issue.id,
            author=author.name,
            author_can_write=author.can_write,
            created_at=self.created_at.timestamp(),
        )

    def to_comment(self, recipient: str) -> Comment | None:
        """Return None unless it is a message that Linear has not also stored as a comment."""
        if (issue := self.agent_session.issue) is None or self.is_stop or self.source_comment:
            return None
        author, created_at = get_author(self.user, None, None), self.created_at.timestamp()
        return Comment(
            id=self.id,
            item_id=issue.id,
            author=author.name,
            body=self.content.body,
            position=created_at,
            created_at=created_at,
            updated_at=created_at,
            author_can_write=author.can_write,
            author_is_bot=author.is_bot,
            url=issue.url,
            recipient=recipient,
        )


def convert_comments(nodes: Sequence[payloads.Comment], prompts: Sequence[Prompt], viewer: User) -> list[Comment]:
    """Return the comments of `nodes` and `prompts`, as the account `viewer` gets them.

    Omitted are a stop signal's comment, and those that Linear makes for the viewer's sessions and activities.
    """
    own_prompts = [prompt for prompt in prompts if prompt.agent_session.app_user.id == viewer.id]
    stop_ids = {prompt.source_comment.id for prompt in own_prompts if prompt.is_stop and prompt.source_comment}
    comments = [prompt.to_comment(viewer.display_name) for prompt in own_prompts]
    for node in nodes:
        session = node.thread_session
        # The fleet posts no replies. Its own comment can be a session's root, if a reply to it mentions the app.
        is_activity = node.parent is not None and node.user is not None and node.user.id == viewer.id
        if session is None or session.app_user.id != viewer.id:
            comments.append(node.to_comment())
        elif not (node.id in stop_ids or node.is_session_placeholder or is_activity):
            comments.append(node.to_comment(viewer.display_name))
    return [comment for comment in comments if comment and comment.item_id]
