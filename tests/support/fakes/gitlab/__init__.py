"""A fake GitLab, with groups and projects. It executes quick actions, and throttles `updated_at`, as GitLab does."""

import time
from contextlib import contextmanager

from runtime.domain.model.labels import Labels
from tests.support.fakes.gitlab.service import Service, describe_request
from tests.support.fakes.gitlab.state import REPO, SITE, Instance
from tests.support.fakes.server import Server

LABELS = Labels()


def create_server(latency=0.0, clock=time.time, site=SITE):
    """Return a server that is not listening yet. Its `fake` is the `Service`, whose `instance` holds the state."""
    return Server(Service(Instance(clock, site)), latency=latency, clock=clock, describe=describe_request)


class TrackerDriver:
    """Acts on the project as the reviewer. The instance has the Free tier."""

    def __init__(self, server):
        self.server, self.requests, self._project = server, server.requests, server.fake.instance.project
        self.tracker = {
            "kind": "gitlab",
            "endpoint": server.url,
            "api_key": "token-of-agent",
            "repo": REPO,
            "reviewer": "reviewer",
        }

    @property
    def violations(self):
        return self.server.violations + self._project.instance.quick_actions

    @contextmanager
    def _lock_issue(self, identifier):
        with self.server.lock:
            yield self._project.issues[int(identifier)]

    def _create_issue(self, title, *labels):
        with self.server.lock:
            return str(self._project.create_issue("reviewer", title, labels=labels).iid)

    def offer_item(self, title):
        return self._create_issue(title, LABELS.ready)

    def add_comment(self, identifier, text):
        with self._lock_issue(identifier) as issue:
            issue.add_note("reviewer", text)

    def hold_item(self, identifier):
        with self._lock_issue(identifier) as issue:
            issue.change_labels("reviewer", add=[LABELS.hold])

    def release_item(self, identifier):
        with self._lock_issue(identifier) as issue:
            issue.change_labels("reviewer", remove=[LABELS.hold])

    def post_blocker(self):
        return self._create_issue("[OPS] Announce: CI is down", LABELS.tracking, LABELS.ci_blocker)

    def close_blocker(self, identifier):
        with self._lock_issue(identifier) as issue:
            issue.set_state("reviewer", "closed")

    def is_parked(self, identifier):
        with self._lock_issue(identifier) as issue:
            return LABELS.needs_input in issue.label_names

    def is_done(self, identifier):
        with self._lock_issue(identifier) as issue:
            return issue.state == "closed"

    def list_comments(self, identifier):
        with self._lock_issue(identifier) as issue:
            return [note.body for note in issue.comments]


@contextmanager
def open_driver(latency=0.0):
    with create_server(latency) as server:
        yield TrackerDriver(server)
