"""A fake Jira site: Cloud, reached over REST or through an MCP server, or Data Center."""

import time
from contextlib import ExitStack, contextmanager

from tests.support.fakes.decoding import PayloadCompleter
from tests.support.fakes.jira import adf, data_center
from tests.support.fakes.jira.api import Api, describe_request
from tests.support.fakes.jira.schema import load_schema
from tests.support.fakes.jira.state import REVIEWER, State
from tests.support.fakes.server import Server

HOLD = "needs-feedback"
_CONDITIONAL_PROPERTIES = ("visibility", "changelog", "transitions", "IssueBean.fields", "author", "updateAuthor")
"""Their presence has a meaning."""


class TrackerDriver:
    """The fake site, and the reviewer's actions on it."""

    def __init__(self, latency=0.0, clock=time.time):
        schema = load_schema()
        self.state = State(clock)
        self.api = Api(self.state, schema)
        complete = PayloadCompleter(schema, _CONDITIONAL_PROPERTIES).complete_response
        self.server = Server(
            self.api, schema=schema, latency=latency, clock=clock, describe=describe_request, complete=complete
        )
        self.requests, self.violations = self.server.requests, self.server.violations
        self.mcp_proxy = None
        self.tracker = {
            "kind": "jira",
            "endpoint": "http://127.0.0.1",
            "email": "bot@example.org",
            "api_key": "token-of-the-bot",
            "projects": ["ENG"],
            "reviewer": REVIEWER,
        }

    @contextmanager
    def _lock_issue(self, identifier):
        with self.server.lock:
            yield self.state.find_issue(identifier)

    def offer_item(self, title):
        with self.server.lock:
            return self.state.create_issue(title, "agent/ready")["key"]

    def add_comment(self, identifier, text):
        with self._lock_issue(identifier) as issue:
            self.state.add_comment(issue, text)

    def hold_item(self, identifier):
        with self._lock_issue(identifier) as issue:
            self.state.update_issue(issue, labels=sorted({*issue["labels"], HOLD}))

    def release_item(self, identifier):
        with self._lock_issue(identifier) as issue:
            self.state.update_issue(issue, labels=sorted({*issue["labels"]} - {HOLD}))

    def post_blocker(self):
        with self.server.lock:
            return self.state.create_issue("[OPS] Announce: CI is down", "Automation-Tracking", "Priority/CI-Blocker")[
                "key"
            ]

    def close_blocker(self, token):
        with self._lock_issue(token) as issue:
            self.state.update_issue(issue, status="Done")

    def is_parked(self, identifier):
        with self._lock_issue(identifier) as issue:
            return "agent/needs-input" in issue["labels"]

    def is_done(self, identifier):
        with self._lock_issue(identifier) as issue:
            return issue["status"] == "Done"

    def list_comments(self, identifier):
        with self._lock_issue(identifier) as issue:
            return [adf.to_text(comment["body"]) for comment in issue["comments"]]


class DataCenterDriver(TrackerDriver):
    """Atlassian's OpenAPI file for Data Center is in no package, so a test that has it sets `server.schema`."""

    timestamp_precision = 1

    def __init__(self, latency=0.0, clock=time.time):
        self.state = State(clock, encode_text=str)
        self.api = data_center.DataCenterApi(self.state)
        self.server = Server(self.api, latency=latency, clock=clock, describe=describe_request)
        self.requests, self.violations = self.server.requests, self.server.violations
        self.mcp_proxy = None
        self.tracker = {
            "kind": "jira",
            "endpoint": f"http://127.0.0.1{data_center.CONTEXT_PATH}",
            "api_key": data_center.TOKEN,
            "projects": ["ENG"],
            "reviewer": data_center.USER_NAMES[REVIEWER],
        }

    def list_comments(self, identifier):
        with self._lock_issue(identifier) as issue:
            return [data_center.unescape_markup(comment["body"]) for comment in issue["comments"]]


@contextmanager
def open_data_center_driver():
    site = DataCenterDriver()
    with site.server:
        site.tracker["endpoint"] = site.server.url + data_center.CONTEXT_PATH
        yield site


@contextmanager
def open_driver(latency=0.0, mcp=False):
    """With `mcp`, each tool call is one entry in `requests`."""
    site = TrackerDriver(latency)
    with ExitStack() as stack:
        site.tracker["endpoint"] = stack.enter_context(site.server).url
        site.api.media_url = site.server.url.replace("127.0.0.1", "localhost")
        if mcp:
            from tests.support.fakes.jira.mcp_server import (
                SITE,
                McpProxy,  # the SDK is slow to import
            )

            site.mcp_proxy = stack.enter_context(McpProxy(site.server.url, site.violations).serve_http())
            site.api.media_url = site.server.url  # the MCP server's host, at another port
            site.tracker |= {"kind": "jira-mcp", "endpoint": site.mcp_proxy.url, "site": SITE}
        yield site
