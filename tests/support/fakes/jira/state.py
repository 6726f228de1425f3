"""A Jira site's issues."""

import itertools

from tests.support.fakes.jira import adf

BOT = "712020:0b0b0b0b-1111-4222-8333-444444444444"
REVIEWER = "5b10ac8d82e05b22cc7d4ef5"
TEAMMATE = "557058:7e7e7e7e-1111-4222-8333-444444444444"
READER = "5b10a2844c20165700ede21f"
CUSTOMER = "qm:c0c0c0c0-1111-4222-8333-444444444444:c1c1c1c1-1111-4222-8333-444444444444"
AUTOMATION = "557058:a0a0a0a0-1111-4222-8333-444444444444"
EDITORS = (BOT, REVIEWER, TEAMMATE)
PROJECTS = ("ENG", "OPS", "HR")
STATUSES = {
    "To Do": "new",
    "In Review": "indeterminate",
    "In Progress": "indeterminate",
    "Won't Do": "done",
    "Done": "done",
}
RESOLUTIONS = {"10001": "Duplicate", "10000": "Done"}


class State:
    def __init__(self, clock, encode_text=adf.from_text):
        self.clock, self.encode_text = clock, encode_text
        self.issues = {}
        self.links = []
        """(link type, source issue id, target issue id)."""
        self.lag = 0
        """Seconds until a search shows a write."""
        self.max_embedded_comments = 100
        self.workflow = dict.fromkeys(STATUSES, tuple(STATUSES))
        self.requires_resolution = False
        self._versions = {}
        self._ids = itertools.count(10001)
        self._numbers = {project: itertools.count(1) for project in PROJECTS}
        self._latest = 0

    def find_issue(self, name):
        return self.issues.get(name) or next((i for i in self.issues.values() if i["key"] == name.upper()), None)

    def list_indexed_issues(self):
        """Return each issue's version in the search index. It goes by the clock, because `updated` can be ahead
        of it.
        """
        horizon = self.clock() - self.lag
        latest = (next((v for at, v in versions[::-1] if at <= horizon), None) for versions in self._versions.values())
        return [version for version in latest if version and version["id"] in self.issues]

    def touch(self, issue):
        self._latest = issue["updated"] = round(max(self.clock(), self._latest + 0.002), 3)
        issue["category"] = STATUSES[issue["status"]]
        self._versions.setdefault(issue["id"], []).append((self.clock(), issue | {"comments": [*issue["comments"]]}))
        return issue["updated"]

    def create_issue(self, summary, *labels, project="ENG", by=REVIEWER, **fields):
        issue = {
            "id": str(next(self._ids)),
            "key": f"{project}-{next(self._numbers[project])}",
            "summary": summary,
            "description": None,
            "labels": list(labels),
            "status": "To Do",
            "resolution": None,
            "assignee": None,
            "components": [],
            "issuetype": "Task",
            "parent": None,
            "creator": by,
            "created": self.clock(),
            "comments": [],
            "attachment": [],
            "history": [],
        } | fields
        self.issues[issue["id"]] = issue
        self.touch(issue)
        return issue

    def update_issue(self, issue, by=REVIEWER, **fields):
        changes = {name: (issue.get(name), value) for name, value in fields.items() if value != issue.get(name)}
        issue.update(fields)
        issue["history"].append({"author": by, "created": self.touch(issue), "changes": changes})

    def add_comment(self, issue, body, by=REVIEWER, visibility=None):
        comment = {
            "id": str(next(self._ids)),
            "author": by,
            "body": self.encode_text(body) if isinstance(body, str) else body,
            "visibility": visibility,
        }
        issue["comments"].append(comment)
        comment["created"] = comment["updated"] = self.touch(issue)
        return comment

    def attach_file(self, issue, name, content, by=REVIEWER):
        file = {"id": str(next(self._ids)), "name": name, "content": content, "author": by}
        issue["attachment"] = [*issue["attachment"], file]
        file["created"] = self.touch(issue)
        return file

    def find_file(self, file_id):
        files = (file for issue in self.issues.values() for file in issue["attachment"])
        return next((file for file in files if file["id"] == file_id), None)
