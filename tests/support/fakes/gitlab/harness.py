"""A client connected to the fake without sockets, on trio's virtual clock."""

from contextlib import contextmanager
from functools import wraps
from inspect import signature

import trio
from trio.testing import MockClock

from adapters.trackers.gitlab import connect
from adapters.trackers.gitlab.options import Options
from runtime.domain.ports.tracker import Connection, Unobserved
from tests.support.fakes import gitlab
from tests.support.fakes.gitlab.state import REPO, SITE


def get_time():
    return 1_800_000_000 + trio.current_time()


class ProblemLog(Unobserved):
    def __init__(self):
        self.problems = {}

    def problem(self, subject, message):
        self.problems = {key: text for key, text in (self.problems | {subject: message}).items() if text}


class GitLabHarness:
    def __init__(self, site=SITE):
        self.server = gitlab.create_server(latency=0.05, clock=get_time, site=site)
        self.service, self.instance = self.server.fake, self.server.fake.instance
        self.project, self.observer = self.instance.project, ProblemLog()
        self.cursor = None

    def connect(self, api_key="token-of-agent", *, options=None, **fields):
        defaults = {"name": "main", "endpoint": self.instance.site, "now": get_time, "observer": self.observer}
        options = Options(**{"repo": REPO, **(options or {})})
        return connect(
            Connection(**defaults | fields, api_key=api_key, options=options), self.server.create_transport()
        )

    async def poll_feed(self, after_page=lambda: None):
        """Return the items and comments of one feed round. `pages` then holds its pages."""
        self.pages = []
        while not self.pages or self.pages[-1].more:
            self.pages.append(page := await self.client.changes(self.cursor))
            self.cursor = page.cursor
            after_page()
        items = [item for page in self.pages for item in page.items]
        return items, [comment for page in self.pages for comment in page.comments]

    @contextmanager
    def record_requests(self):
        """Yield a list that gets each request that was sent inside the block."""
        start, recorded = len(self.server.requests), []
        yield recorded
        recorded += self.server.requests[start:]


def with_gitlab(test):
    """Run the async `test` on a virtual clock, with a `GitLabHarness` as its first argument.

    If `test` has the parameter `site`, that is the address of the fake. The test fails if the text of the account
    `agent` ran as a quick action.
    """

    @wraps(test)
    def run_test(**fixtures):
        async def main():
            harness = GitLabHarness(fixtures.get("site", SITE))
            async with harness.connect() as harness.client:
                try:
                    await test(harness, **fixtures)
                finally:
                    assert not harness.server.violations, harness.server.violations
            assert not [action for action in harness.instance.quick_actions if action[0] == "agent"]

        trio.run(main, clock=MockClock(autojump_threshold=0))

    run_test.__signature__ = signature(test).replace(parameters=list(signature(test).parameters.values())[1:])
    return run_test
