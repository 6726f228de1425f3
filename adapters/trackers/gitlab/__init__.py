"""GitLab.com and self-managed GitLab, as a tracker and as a forge.

It owns the format of its feed cursors, and imports only `runtime.api` and `adapters.forge`.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx

from adapters.forge import RELATIONS
from adapters.forge.options import narrow_connection
from adapters.trackers.gitlab.client import GitLabClient
from adapters.trackers.gitlab.errors import classify_reply
from adapters.trackers.gitlab.ids import PULL_NUMBERING
from adapters.trackers.gitlab.options import Options, get_site_url
from adapters.trackers.gitlab.organisation import GitLabOrganisation
from adapters.trackers.gitlab.remotes import PUBLIC_SITE, recognise_host
from runtime.api import Connection, Cost, Http, Quota, Reply, TrackerError, TrackerProvider, Traits


@asynccontextmanager
async def connect(
    connection: Connection[Options], transport: httpx.AsyncBaseTransport | None = None
) -> AsyncIterator[GitLabClient | GitLabOrganisation]:
    def observe_reply(reply: Reply) -> TrackerError | None:
        if (remaining := reply.headers.get("ratelimit-remaining", "")).isdecimal():
            connection.observer.quota(int(remaining))
        return classify_reply(reply)

    headers, selection = {"Authorization": f"Bearer {connection.api_key.strip()}"}, connection.options.parse_selection()
    base_url = f"{get_site_url(connection)}/api"
    async with Http(connection, base_url, headers, classify=observe_reply, transport=transport) as http:
        if selection.is_organisation:
            yield GitLabOrganisation(connection, http)
        else:
            yield GitLabClient(narrow_connection(connection, selection.coordination), http)


provider = TrackerProvider(
    kind="gitlab",
    connect=connect,
    recognise=recognise_host,
    has_nested_owners=True,
    options=Options,
    aliases={"token": "api_key"},
    env={"api_key": "GITLAB_TOKEN"},
    required=("endpoint", "api_key"),
    endpoint=PUBLIC_SITE,
    # Reads may come from a replica, and a note's time is from the clock of the server that took the request.
    traits=Traits(
        settle=2,
        lag=5,
        poll_interval=10,
        reference="#{}",
        pull_numbering=PULL_NUMBERING,
        relations=(*RELATIONS, "relates-to"),
        has_canceled_state=False,
        label_setters="anyone",
        shares_leases=True,
    ),
    quota=Quota(
        requests_per_hour=120_000,
        writes_per_hour=3600,
        costs={
            "changes": Cost(reads=4),
            "changes (unchanged)": Cost(reads=1),
            "candidates": Cost(reads=2),
            "read": Cost(reads=5),
            "link": Cost(reads=1, writes=1),
            "add_child": Cost(reads=3, writes=2),
        },
        note="These are the limits of GitLab.com: 2,000 requests and 60 new notes a minute. "
        "A self-managed server has those that its administrator sets.",
    ),
    project_url=lambda connection: f"{get_site_url(connection)}/{connection.options.parse_selection().coordination}",
)
