"""The Jira adapter, for Cloud, Data Center and MCP servers. It imports `runtime` and no other adapter."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx
from msgspec import structs

from adapters.trackers.jira.attachments import JiraAttachments
from adapters.trackers.jira.deployment import create_site
from adapters.trackers.jira.edits import JiraWriter
from adapters.trackers.jira.feed import ChangeFeed
from adapters.trackers.jira.mcp_holds import HoldKeeper
from adapters.trackers.jira.options import McpOptions, Options, build_authorization, parse_site_url
from adapters.trackers.jira.rest import classify_reply
from runtime.api import Connection, Cost, Http, Labels, Quota, TrackerProvider, Traits, verify_signature
lazy from adapters.trackers.jira.mcp_session import open_session
lazy from adapters.trackers.jira.mcp_site import McpSite

# `max_body` is half of Jira's limit, which leaves room for the document's JSON structure.
TRAITS = Traits(settle=2, lag=30, hides_records=False, max_body=16_000, poll_interval=10, label_setters="anyone")


class JiraClient(ChangeFeed, JiraWriter, JiraAttachments):
    def authentic(self, headers: Mapping[str, str], body: bytes, secret: str) -> bool:
        return verify_signature(secret, body, headers.get("x-hub-signature"), "sha256=")


class RestClient(JiraClient):
    async def can_write(self, account: str) -> bool:
        return await self.site.can_edit(account)


class McpClient(JiraClient, HoldKeeper):
    pass


@asynccontextmanager
async def connect(
    connection: Connection[Options], transport: httpx.AsyncBaseTransport | None = None
) -> AsyncIterator[RestClient]:
    headers = {
        "Authorization": build_authorization(connection.api_key, connection.options.email),
        "Accept": "application/json",
    }
    site_url = parse_site_url(connection.endpoint)
    async with Http(connection, site_url, headers, classify=classify_reply, transport=transport) as http:
        yield RestClient(connection, create_site(connection, http))


@asynccontextmanager
async def connect_mcp(connection: Connection[McpOptions]) -> AsyncIterator[McpClient]:
    async with open_session(connection) as session:
        yield McpClient(connection, McpSite(connection, session))


def _build_project_url(connection: Connection[Options]) -> str:
    return f"{parse_site_url(connection.options.site or connection.endpoint)}/browse/{connection.options.home_project}"


provider = TrackerProvider(
    kind="jira",
    connect=connect,
    options=Options,
    aliases={"project": "projects", "project_keys": "projects", "api_token": "api_key"},
    env={"api_key": "JIRA_API_TOKEN", "email": "JIRA_EMAIL"},
    required=("endpoint", "api_key"),
    labels=Labels(hold="needs-feedback", tracking="Automation-Tracking"),
    traits=TRAITS,
    quota=Quota(
        costs={
            "changes": Cost(reads=2),
            "changes (unchanged)": Cost(reads=1),
            "create": Cost(reads=1, writes=1),
            "update": Cost(reads=1),
            **dict.fromkeys(("add_labels", "set_fields", "start", "remove_label"), Cost(writes=1)),
        },
        note="Jira limits bursts and writes to one issue; an API token has no hourly quota.",
    ),
    tools=("jira",),
    project_url=_build_project_url,
)

mcp_provider = replace(
    provider,
    kind="jira-mcp",
    connect=connect_mcp,
    options=McpOptions,
    required=("endpoint",),
    endpoint="https://mcp.atlassian.com/v2/mcp",
    traits=structs.replace(TRAITS, poll_interval=30),
    quota=Quota(
        costs={
            "changes": Cost(reads=3),
            "changes (unchanged)": Cost(reads=1),
            "read": Cost(reads=4),
            "update": Cost(reads=3),
            **dict.fromkeys(("comment", "edit_comment", "add_labels", "set_fields", "start"), Cost(reads=1, writes=1)),
            **dict.fromkeys(("create", "remove_label"), Cost(reads=2, writes=1)),
        },
        note="Atlassian limits the calls to its MCP server by the site's plan.",
    ),
)
