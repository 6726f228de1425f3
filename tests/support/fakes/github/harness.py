"""A client connected to the fake without sockets, on trio's virtual clock."""

from contextlib import asynccontextmanager
from functools import wraps
from inspect import signature

import trio
from trio.testing import MockClock

from adapters.trackers.github import connect
from adapters.trackers.github.options import Options
from runtime.domain.ports.tracker import Connection
from tests.support.fakes import github
from tests.support.fakes.github.repository import REPO, SITE
from tests.support.fakes.github.storage import route_uploads


def get_time():
    return 1_800_000_000 + trio.current_time()


class GitHubHarness:
    def __init__(self, site=SITE):
        self.server = github.create_server(latency=0.05, clock=get_time, site=site)
        self.service, self.repo = self.server.fake, self.server.fake.repo
        self.cursor = None
        self.upload_requests = []

    def connect(self, api_key="token-of-agent", *, options=None, **fields):
        options = Options(**{"repo": REPO, **(options or {})})
        connection = Connection(
            **{"name": "main", "endpoint": self.repo.site, "now": get_time, **fields}, api_key=api_key, options=options
        )
        return connect(connection, route_uploads(self.repo, self.upload_requests, self.server.create_transport()))

    async def fetch_item(self, issue):
        (item,) = await self.client.fetch([str(issue.number)])
        return item

    async def poll_feed(self, after_page=lambda: None):
        """Return the items and comments of one feed round."""
        items, comments, more = [], [], True
        while more:
            page = await self.client.changes(self.cursor)
            self.cursor, more = page.cursor, page.more
            items += page.items
            comments += page.comments
            after_page()
        return items, comments

    @asynccontextmanager
    async def record_requests(self):
        """Yield a list that gets the method and status of each request that was sent inside the block."""
        start, recorded = len(self.server.requests), []
        yield recorded
        recorded += zip(
            [request.method for request in self.server.requests[start:]], self.server.statuses[start:], strict=True
        )


def with_github(test):
    """Run the async `test` on a virtual clock, with a `GitHubHarness` as its first argument.

    If `test` has the parameter `site`, that is the address of the fake.
    """

    @wraps(test)
    def run_test(**fixtures):
        harness = GitHubHarness(fixtures.get("site", SITE))

        async def main():
            async with harness.connect() as harness.client:
                await test(harness, **fixtures)

        trio.run(main, clock=MockClock(autojump_threshold=0))
        assert not harness.server.violations, harness.server.violations

    run_test.__signature__ = signature(test).replace(parameters=list(signature(test).parameters.values())[1:])
    return run_test
