"""A fake GitHub with one repository or several, checked against GitHub's OpenAPI file."""

import os
import time
from contextlib import contextmanager
from functools import cache

from runtime.domain.model.labels import Labels
from tests.support import components
from tests.support.fakes import openapi
from tests.support.fakes.decoding import PayloadCompleter
from tests.support.fakes.github.repository import BASE, REPO, SITE, Repository
from tests.support.fakes.github.service import Service, describe_request, is_graphql
from tests.support.fakes.server import Response, Server

LABELS = Labels()
MEANINGFUL_PROPERTIES = (
    *("issue.pull_request", "issue.issue_dependencies_summary", "issue.repository", "stack", "patch", "submitted_at"),
    *("in_reply_to_id", "requested_reviewer", "requested_team", "parameters", "allowed_merge_methods", "body_html"),
    *("full-repository.parent", "full-repository.source"),
)
"""GitHub omits these where they do not apply. The fake sends every other property of the schema."""


class _RestSchema(openapi.Schema):
    def check_request(self, request):
        return [] if is_graphql(request) else super().check_request(request)


@cache
def _read_document(path):
    document = openapi.read_document(path)
    # The file leaves out the cursor that this list's `Link` header carries.
    document["paths"]["/repos/{owner}/{repo}/issues"]["get"]["parameters"].append({"name": "after", "in": "query"})
    # It also leaves out the route to which GitHub redirects from a repository's old name.
    parameter = {"name": "repository_id", "in": "path", "required": True, "schema": {"type": "integer"}}
    operation = document["paths"]["/repos/{owner}/{repo}"]["get"] | {"parameters": [parameter]}
    document["paths"]["/repositories/{repository_id}"] = {"get": operation}
    document["components"]["schemas"]["installation-token"]["properties"]["expires_at"]["format"] = "date-time"
    return document


@cache
def _load_schema(path, base):
    return _RestSchema(_read_document(path), base=base)


@cache
def _create_completer(schema):
    return PayloadCompleter(schema, omit=MEANINGFUL_PROPERTIES)


def create_server(latency=0.0, clock=time.time, site=SITE):
    """Return a server that is not listening yet. Its `fake` is the `Service`, whose `repo` holds the state."""
    path = os.environ.get("BOARDMATE_TEST_GITHUB_SPEC") or components.report_missing("BOARDMATE_TEST_GITHUB_SPEC")
    schema = _load_schema(path, "" if site == "https://github.com" else BASE)
    service = Service(Repository(schema, clock, site))
    return Server(
        service,
        schema=schema,
        latency=latency,
        clock=clock,
        describe=describe_request,
        complete=_create_completer(schema).complete_response,
    )


@contextmanager
def serve_log_store(repo):
    """Serve the second host, to which GitHub redirects a request for a job's log."""

    def serve_log(request):
        assert "authorization" not in request.headers, "the credential was sent to the log store"
        return Response(200, repo.logs[int(request.path.lstrip("/"))])

    with Server(serve_log) as store:
        repo.log_store = store.url
        yield store


class TrackerDriver:
    """Acts on the repository as the reviewer."""

    def __init__(self, server):
        self.server, self._lock, self._repo = server, server.lock, server.fake.repo
        self.requests, self.violations = server.requests, server.violations
        # Like an Enterprise Server by default, it has no write limits, so a scenario need not wait for them.
        server.fake.write_limits = ()
        self.tracker = {
            "kind": "github",
            "endpoint": server.url,
            "api_key": "token-of-agent",
            "repo": REPO,
            "reviewer": "reviewer",
            "writes_per_minute": 60_000,
            "writes_per_hour": 600_000,
        }

    def _get_issue(self, identifier):
        return self._repo.issues[int(identifier)]

    def offer_item(self, title):
        with self._lock:
            return str(self._repo.create_issue("reviewer", title, labels=[LABELS.ready]).number)

    def add_comment(self, identifier, text):
        with self._lock:
            self._repo.add_comment(self._get_issue(identifier), "reviewer", text)

    def hold_item(self, identifier):
        with self._lock:
            self._repo.add_labels(self._get_issue(identifier), "reviewer", [LABELS.hold])

    def release_item(self, identifier):
        with self._lock:
            self._repo.remove_label(self._get_issue(identifier), "reviewer", LABELS.hold)

    def post_blocker(self):
        with self._lock:
            labels = [LABELS.tracking, LABELS.ci_blocker]
            return str(self._repo.create_issue("reviewer", "[OPS] Announce: CI is down", labels=labels).number)

    def close_blocker(self, identifier):
        with self._lock:
            self._repo.update_fields(self._get_issue(identifier), state="closed", state_reason="completed")

    def is_parked(self, identifier):
        with self._lock:
            return LABELS.needs_input in self._get_issue(identifier).labels

    def is_done(self, identifier):
        with self._lock:
            return self._get_issue(identifier).state == "closed"

    def list_comments(self, identifier):
        with self._lock:
            return [comment.body for comment in self._get_issue(identifier).comments]


@contextmanager
def open_driver(latency=0.0):
    with create_server(latency) as server:
        yield TrackerDriver(server)
