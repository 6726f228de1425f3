"""A Linear workspace on loopback, and a trusted person who uses it."""

import time
from contextlib import contextmanager
from functools import wraps

from runtime.domain.model.labels import Labels
from tests.support.fakes.linear.agents import CLIENT_ID, CLIENT_SECRET, OAuthApp, Sessions
from tests.support.fakes.linear.service import Service, describe_request
from tests.support.fakes.linear.workspace import Workspace
from tests.support.fakes.server import Server

LABELS = Labels()


def _with_lock(method):
    @wraps(method)
    def call(self, *arguments, **keywords):
        with self.server.lock:
            return method(self, *arguments, **keywords)

    return call


class TrackerDriver:
    def __init__(self, latency=0.0, now=time.time):
        self._now = now
        self.clock_offset = 0
        """Seconds by which the tracker's clock is ahead."""
        self.workspace = workspace = Workspace(self.clock)
        self.service = Service(workspace)
        self.server = Server(self.service, latency=latency, clock=self.clock, describe=describe_request)
        self.requests = self.server.requests
        self.violations = self.service.violations = self.server.violations
        self.team = workspace.add_team("ENG", "Engineering")
        self.bot, self.person = workspace.add_user("robot"), workspace.add_user("rita")
        self.key = self.service.create_key(self.bot)
        self.sessions, self.app, self.options = Sessions(workspace), None, {}

    def install_app(self):
        """Make `tracker` and `key` those of an app."""
        self.app = self.service.app = OAuthApp(self.service, self.workspace.add_user("mate", app=True))
        self.bot, self.key, self.options = self.app.user, CLIENT_SECRET, {"client_id": CLIENT_ID}

    @_with_lock
    def delegate_issue(self, identifier, by=None):
        """Return the session that Linear opens. As in its interface, the person is assigned if nobody is."""
        issue, person = self.get_issue(identifier), by or self.person
        assignee = {} if issue["assignee"] else {"assigneeId": person["id"]}
        self.workspace.update_issue(person, issue, delegateId=self.bot["id"], **assignee)
        return self.sessions.open_session(self.bot, issue, person)

    @_with_lock
    def mention_app(self, identifier, text, by=None):
        issue, person = self.get_issue(identifier), by or self.person
        root = self.workspace.add_comment(person, issueId=issue["id"], body=f"@{self.bot['displayName']} {text}")
        return self.sessions.open_session(self.bot, issue, person, root)

    @_with_lock
    def send_prompt(self, session, text, by=None, **fields):
        content = {"type": "prompt", "body": text}
        return self.sessions.add_activity(by or self.person, agentSessionId=session["id"], content=content, **fields)

    @_with_lock
    def list_activities(self, session):
        """Return the type and the text of each of the app's activities."""
        rows = self.workspace.find_rows("AgentActivity", agentSessionId=session["id"])
        contents = (row["content"] for row in rows if row["type"] != "prompt")
        return [(content["type"], content.get("body") or content["parameter"]) for content in contents]

    def clock(self):
        return self._now() + self.clock_offset

    @property
    def tracker(self):
        address = {"kind": "linear", "endpoint": f"{self.server.url}/graphql", "api_key": self.key}
        return {**address, "team": "ENG", "reviewer": "rita", **self.options}

    @_with_lock
    def ensure_label(self, name):
        return (self.workspace.find_rows("IssueLabel", name=name) or [self.workspace.add_label(name, self.team)])[0][
            "id"
        ]

    @_with_lock
    def get_issue(self, identifier):
        return self.workspace.get("Issue", identifier)

    @_with_lock
    def create_issue(self, title, *labels, author=None, **fields):
        fields = {"stateId": self._get_state_id("Todo"), "labelIds": [*map(self.ensure_label, labels)], **fields}
        return self.workspace.create_issue(author or self.person, teamId=self.team["id"], title=title, **fields)

    @_with_lock
    def edit_issue(self, identifier, **fields):
        return self.workspace.update_issue(self.person, self.get_issue(identifier), **fields)

    def set_state(self, identifier, state):
        self.edit_issue(identifier, stateId=self._get_state_id(state))

    @_with_lock
    def _get_state_id(self, name):
        return self.workspace.get_state(self.team, name)["id"]

    def offer_item(self, title):
        return self.create_issue(title, LABELS.ready)["identifier"]

    @_with_lock
    def add_comment(self, identifier, text):
        return self.workspace.add_comment(self.person, issueId=identifier, body=text)

    def hold_item(self, identifier):
        self.edit_issue(identifier, addedLabelIds=[self.ensure_label(LABELS.hold)])

    def release_item(self, identifier):
        self.edit_issue(identifier, removedLabelIds=[self.ensure_label(LABELS.hold)])

    def post_blocker(self):
        return self.create_issue("[OPS] Announce: CI is down", LABELS.tracking, LABELS.ci_blocker)["identifier"]

    def close_blocker(self, token):
        self.set_state(token, "Done")

    @_with_lock
    def is_parked(self, identifier):
        return any(label["name"] == LABELS.needs_input for label in self.get_issue(identifier)["labels"].source())

    def is_done(self, identifier):
        return self.get_issue(identifier)["state"]["type"] == "completed"

    @_with_lock
    def list_comments(self, identifier):
        return [comment["body"] for comment in self.get_issue(identifier)["comments"].source()]


@contextmanager
def open_driver(latency=0.0):
    linear = TrackerDriver(latency)
    with linear.server:
        yield linear
