"""The adapter's clients for a driver."""

import msgspec

from adapters.trackers import jira
from runtime.domain.ports.tracker import Connection, Unobserved


class ProblemObserver(Unobserved):
    def __init__(self):
        self.problems = {}

    def problem(self, subject, message):
        self.problems = {key: text for key, text in (self.problems | {subject: message}).items() if text}


def build_connection(driver, now=None, **changes):
    table = driver.tracker | changes
    provider = jira.mcp_provider if table.pop("kind") == "jira-mcp" else jira.provider
    return Connection(
        name="main",
        endpoint=table.pop("endpoint"),
        api_key=table.pop("api_key"),
        trusted=[table.pop("reviewer")],
        labels=table.pop("labels", provider.labels),
        observer=table.pop("observer", Unobserved()),
        options=msgspec.convert(table, provider.options),
        now=now or driver.server.clock,
    )


def connect(driver, **changes):
    """Connect in process, or over a socket if `driver` has an MCP server."""
    connection = build_connection(driver, **changes)
    return (
        jira.connect_mcp(connection) if driver.mcp_proxy else jira.connect(connection, driver.server.create_transport())
    )


async def poll_round(client, cursor=None):
    """Return the cursor after a complete round, and the round's pages."""
    pages = [await client.changes(cursor)]
    while pages[-1].more:
        pages.append(await client.changes(pages[-1].cursor))
    return pages[-1].cursor, pages
