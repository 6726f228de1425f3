"""An app's agent sessions: their events in the feed, and the activities that it posts."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from adapters.trackers.linear.api import Conflict
from adapters.trackers.linear.edits import LinearWriter
from adapters.trackers.linear.feed import OVERLAP, ChangeFeed, SessionPage
from adapters.trackers.linear.payloads import PAGING, Page, Payload, Reference, format_time
from adapters.trackers.linear.prompts import IS_PROMPT, PROMPT, PROMPTS_QUERY, SESSION, Prompt, Session
from runtime.api import (
    Activity,
    SessionDetails,
    TrackerError,
    Unavailable,
    truncate_to_line,
)

PROBLEM_SUBJECT = "agent session events"
MAX_SESSION_PAGES = 10
MAX_OPTIONS = 100
MAX_OPTION_LENGTH = 256

_EVENTS = f"""query SessionEvents($filter: AgentActivityFilter!) {{
  sessions: agentSessions(first: 5, orderBy: createdAt) {{ nodes {SESSION} {PAGING} }}
  prompts: agentActivities(filter: $filter, first: 5) {{ nodes {PROMPT} {PAGING} }}
}}"""
_SESSIONS = f"""query Sessions($after: String) {{
  found: agentSessions(first: 50, orderBy: createdAt, after: $after) {{ nodes {SESSION} {PAGING} }}
}}"""
_CREATE_SESSION = """mutation OpenSession($issueId: String!) {
  found: agentSessionCreateOnIssue(input: {issueId: $issueId}) { success agentSession { id } }
}"""
_UPDATE_SESSION = """mutation UpdateSession($id: String!, $input: AgentSessionUpdateInput!) {
  found: agentSessionUpdate(id: $id, input: $input) { success }
}"""
_CREATE_ACTIVITY = """mutation PostActivity($input: AgentActivityCreateInput!) {
  found: agentActivityCreate(input: $input) { success }
}"""


class _Events(Payload):
    sessions: Page[Session]
    prompts: Page[Prompt]


class _Opened(Payload):
    success: bool
    agent_session: Reference


class SessionClient(ChangeFeed, LinearWriter):
    async def has_sessions(self) -> bool:
        viewer = (await self.get_scope()).viewer
        return viewer.app and viewer.supports_agent_sessions

    async def fetch_session_page(self, since: int) -> SessionPage:
        """After an error, the next poll starts at the same `since`, and the rest of the feed goes on."""
        if not await self.has_sessions():
            return SessionPage()
        viewer, next_since = (await self.get_scope()).viewer, int(self.http.now()) - OVERLAP
        variables = {"filter": IS_PROMPT | {"createdAt": {"gte": format_time(since)}}}
        try:
            result = await self.send(_EVENTS, variables, _Events)
            prompts = await self.request_all(PROMPTS_QUERY, variables, Prompt, page=result.prompts)
            sessions = await self._list_new_sessions(result.sessions, since)
        except TrackerError as error:
            message = f"Prompts and stop signals in agent sessions cannot be read. {error}"
            self.connection.observer.problem(PROBLEM_SUBJECT, message)
            return SessionPage(next_since=since)
        self.connection.observer.problem(PROBLEM_SUBJECT, None)
        prompts = [prompt for prompt in prompts if prompt.agent_session.app_user.id == viewer.id]
        sessions = [session for session in sessions if session.app_user.id == viewer.id]
        events = list(filter(None, [*map(Session.to_event, sessions), *map(Prompt.to_event, prompts)]))
        for event in events:
            self.remember_session(event.item_id, event.session_id)
        return SessionPage(events, prompts, next_since)

    async def _list_new_sessions(self, page: Page[Session], since: int) -> list[Session]:
        """The list has no filter, and starts with the newest."""
        sessions = list(page.nodes)
        for _ in range(MAX_SESSION_PAGES):
            if not page.next_cursor or any(session.created_at.timestamp() < since for session in page.nodes):
                break
            page = await self.request_one(_SESSIONS, {"after": page.next_cursor}, Page[Session])
            sessions += page.nodes
        return [session for session in sessions if session.created_at.timestamp() >= since]

    async def open_session(self, item_id: str) -> str | None:
        if not await self.has_sessions():
            return None
        # A new session takes no id from the client, so one whose reply was lost is found by its root comment.
        viewer, roots = (await self.get_scope()).viewer, await self.fetch_comment_nodes(item_id)
        for root in sorted(roots, key=lambda node: node.created_at, reverse=True):
            if (session := root.agent_session) and session.app_user.id == viewer.id and not session.dismissed_at:
                return session.id
        opened = await self.request_one(_CREATE_SESSION, {"issueId": item_id}, _Opened, write=True)
        if not opened.success:
            raise Unavailable(f"Tracker {self.connection.name} did not confirm a new agent session.")
        return opened.agent_session.id

    async def post_activity(self, session_id: str, activity: Activity, key: str) -> None:
        if activity.is_progress and (self.is_quota_low or self.connection.options.activities != "all"):
            return
        fields = {"id": await self._derive_id("activity", session_id, key), "agentSessionId": session_id}
        with suppress(Conflict):
            await self._write(_CREATE_ACTIVITY, {"input": fields | _build_activity_input(activity)})

    async def update_session(self, session_id: str, details: SessionDetails) -> None:
        fields: dict[str, Any] = {}
        if details.pull_url:
            fields["externalUrls"] = [{"label": "Pull request", "url": details.pull_url}]
        if details.steps:
            fields["plan"] = [
                {"content": step.title, "status": "inProgress" if step.state == "started" else step.state}
                for step in details.steps
            ]
        if fields:
            await self._write(_UPDATE_SESSION, {"id": session_id, "input": fields})


def _build_activity_input(activity: Activity) -> dict[str, Any]:
    if activity.kind == "action":
        return {"content": {"type": "action", "action": "Using a tool", "parameter": activity.text}}
    content = {"type": "elicitation" if activity.kind == "question" else activity.kind, "body": activity.text}
    if activity.kind == "question" and activity.options:
        return {"content": content, "signal": "select", "signalMetadata": {"options": _build_options(activity.options)}}
    return {"content": content, "ephemeral": activity.is_transient and activity.kind == "thought"}


def _build_options(options: Sequence[str]) -> list[dict[str, str]]:
    """Linear sends the chosen value as a prompt. That is the option itself, or its number if it is too long."""
    labels = [truncate_to_line(option, MAX_OPTION_LENGTH) for option in options[:MAX_OPTIONS]]
    return [
        {"label": label or str(number), "value": label if label == options[number - 1] and label else str(number)}
        for number, label in enumerate(labels, 1)
    ]
