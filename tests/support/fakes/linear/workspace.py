"""The state of one Linear workspace, and the rules by which it changes."""

import re
import time
import uuid
from collections import defaultdict
from datetime import datetime

from tests.support.fakes.linear.queries import PagedQuery, format_timestamp, make_error, make_not_found_error

STATES = {
    "Triage": "triage",
    "Backlog": "backlog",
    "Todo": "unstarted",
    "In Progress": "started",
    "In Review": "started",
    "Done": "completed",
    "Canceled": "canceled",
    "Duplicate": "duplicate",
}
CREATION_WINDOW = 180
"""Seconds in which changes to a new issue leave no history."""


def normalize_markdown(markdown):
    """Return `markdown` as it is after a round trip through Linear's rich-text tree."""
    text = re.sub(r"<!--.*?-->", "", markdown, flags=re.DOTALL)
    return re.sub(r"\]\((https?://[^)\s]+)\)", r"](<\1>)", text).strip()


class Workspace:
    def __init__(self, clock=time.time):
        self.clock = clock
        self.lag = 0
        self.creation_window = CREATION_WINDOW
        self.tables = defaultdict(dict)
        self._last = 0

    def now(self):
        self._last = max(self.clock(), self._last + 0.0011)
        return format_timestamp(self._last)

    def add_row(self, kind, id=None, **fields):
        if id is not None and uuid.UUID(id).version != 4:
            raise make_error("Argument Validation Error", "id must be a UUID v4.")
        if id in self.tables[kind]:
            raise make_error(f"conflict on insert of {kind}", f"Entity {kind} with id {id} already exists.")
        now = self.now()
        row = {"id": id or str(uuid.uuid4()), "createdAt": now, "updatedAt": now, "archivedAt": None, **fields}
        self.tables[kind][row["id"]] = row
        return row

    def get(self, kind, id):
        row = self.tables[kind].get(id) or next(iter(self.find_rows(kind, identifier=id)), None)
        if row is None:
            raise make_not_found_error(kind)
        return row

    def find_rows(self, kind, **fields):
        return [row for row in self.tables[kind].values() if all(row.get(k) == v for k, v in fields.items())]

    def make_connection(self, kind, **fields):
        return PagedQuery(self, lambda: self.find_rows(kind, **fields))

    def _make_connection_from_ids(self, kind, ids):
        return PagedQuery(self, lambda: [self.tables[kind][each] for each in ids()])

    def add_user(self, name, guest=False, app=False):
        details = {"name": f"{name.title()} Example", "email": f"{name}@example.org"}
        details |= {"isAssignable": True, "isMentionable": True, "supportsAgentSessions": app}
        return self.add_row("User", displayName=name, guest=guest, app=app, active=True, **details)

    def add_team(self, key, name):
        team = self.add_row("Team", key=key, name=name)
        # Created in reverse, so that only `position` gives the board's order.
        for position, (state, kind) in reversed(list(enumerate(STATES.items()))):
            self.add_row("WorkflowState", name=state, type=kind, position=position, team=team, teamId=team["id"])
        return team

    def get_state(self, team, name):
        return self.find_rows("WorkflowState", teamId=team["id"], name=name)[0]

    def add_project(self, name, team, lead=None, labels=()):
        ids = [
            (self.find_rows("ProjectLabel", name=n) or [self.add_row("ProjectLabel", name=n)])[0]["id"] for n in labels
        ]
        teams = self._make_connection_from_ids("Team", lambda: [team["id"]])
        fields = {
            "labels": self._make_connection_from_ids("ProjectLabel", lambda: ids),
            "teams": teams,
            "accessibleTeams": teams,
        }
        return self.add_row("Project", name=name, slugId=uuid.uuid4().hex[:12], lead=lead, labelIds=ids, **fields)

    def add_label(self, name, team=None, parent=None, group=False):
        for other in self.tables["IssueLabel"].values():
            if other["name"].lower() == name.lower() and (not team or other["team"] in (None, team)):
                raise make_error("duplicate label name", f'Label "{name}" already exists.')
        return self.add_row("IssueLabel", name=name, team=team, parent=parent, isGroup=group)

    def create_issue(self, author, id=None, *, teamId, title, useDefaultTemplate=None, **fields):
        team = self.get("Team", teamId)
        identifier = f"{team['key']}-{len(self.find_rows('Issue', teamId=teamId)) + 1}"
        blank = dict.fromkeys(("description", "assignee", "project", "trashed", "botActor", "externalUserCreator"))
        draft = {**blank, "team": team, "priority": 0, "labelIds": [], "state": self.get_state(team, "Triage")}
        draft |= self._validate_fields(draft, {"title": title, **fields})
        url = f"https://linear.app/acme/issue/{identifier}"
        issue = self.add_row("Issue", id, identifier=identifier, teamId=teamId, creator=author, url=url, **draft)
        issue |= {
            "labels": self._make_connection_from_ids("IssueLabel", lambda: issue["labelIds"]),
            "comments": self.make_connection("Comment", issueId=issue["id"]),
            "history": self.make_connection("IssueHistory", issueId=issue["id"]),
            "relations": self.make_connection("IssueRelation", issueId=issue["id"]),
            "inverseRelations": self.make_connection("IssueRelation", relatedIssueId=issue["id"]),
        }
        return issue

    def update_issue(self, author, issue, bot=None, **fields):
        changes = self._validate_fields(issue, fields)
        if (
            max(self.clock(), self._last) - datetime.fromisoformat(issue["createdAt"]).timestamp()
            >= self.creation_window
        ):
            added = [each for each in changes.get("labelIds", ()) if each not in issue["labelIds"]]
            removed = [each for each in issue["labelIds"] if each not in changes["labelIds"]]
            history = {"addedLabelIds": added or None, "removedLabelIds": removed or None, "botActor": bot}
            history |= {"toAssignee": changes.get("assignee"), "toDelegate": changes.get("delegate")}
            self.add_row("IssueHistory", issueId=issue["id"], actor=author, **history)
        issue |= {**changes, "updatedAt": self.now()}
        return issue

    def _validate_fields(self, issue, fields):
        changes = {key: fields.pop(key) for key in ("title", "priority", "estimate", "trashed") if key in fields}
        if "description" in fields:
            changes["description"] = normalize_markdown(fields.pop("description")) or None
        if changes.get("trashed"):
            changes["archivedAt"] = self.now()
        kinds = {"assignee": "User", "state": "WorkflowState", "project": "Project", "team": "Team", "parent": "Issue"}
        for key, kind in (kinds | {"delegate": "User"}).items():
            if f"{key}Id" in fields:
                changes[key] = (id := fields.pop(f"{key}Id")) and self.get(kind, id)
        ids = list(dict.fromkeys([*fields.pop("labelIds", issue["labelIds"]), *fields.pop("addedLabelIds", ())]))
        for each in fields.pop("removedLabelIds", ()):
            if each not in ids:
                raise make_error("Label not on issue")
            ids.remove(each)
        labels = [self.get("IssueLabel", each) for each in ids]
        groups = [label["parent"]["id"] for label in labels if label["parent"]]
        if len(groups) > len(set(groups)):
            raise make_error("labelIds not exclusive child labels")
        if any(label["isGroup"] or label["team"] not in (None, issue["team"]) for label in labels):
            raise make_error("LabelIds for incorrect team, or of a group")
        assert not fields, f"the fake does not know {fields}"
        return {**changes, "labelIds": ids}

    def add_comment(self, author, id=None, *, issueId, body, **origin):
        issue = self.get("Issue", issueId)
        if not normalize_markdown(body):
            raise make_error("Argument Validation Error", "body must not be empty.")
        fields = {"externalUser": None, "botActor": None, "parent": None, "url": f"{issue['url']}#comment", **origin}
        return self.add_row(
            "Comment", id, issue=issue, issueId=issue["id"], user=author, body=normalize_markdown(body), **fields
        )

    def get_own_comment(self, author, id):
        comment = self.get("Comment", id)
        if comment["user"] is not author:
            raise make_error("Forbidden", "Only its author may change a comment.", "FORBIDDEN", "forbidden")
        return comment

    def add_relation(self, *, issueId, relatedIssueId, type):
        ends = {"issue": self.get("Issue", issueId), "relatedIssue": self.get("Issue", relatedIssueId)}
        return self.add_row("IssueRelation", issueId=issueId, relatedIssueId=relatedIssueId, type=type, **ends)
