"""GitHub and GitHub Enterprise, as a tracker and as a forge.

It owns the format of its feed cursors, and imports only `runtime.api` and `adapters.forge`.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx

from adapters.forge import RELATIONS, UPDATE_COSTS
from adapters.forge.options import narrow_connection
from adapters.trackers.github.client import GitHubClient
from adapters.trackers.github.limits import ReplyClassifier, build_write_windows
from adapters.trackers.github.options import Options, parse_endpoint
from adapters.trackers.github.organisation import GitHubOrganisation
from runtime.api import Connection, Cost, Hosted, Http, Quota, Recognised, TrackerProvider, Traits

HEADERS = {"Accept": "application/vnd.github+json", "User-Agent": "boardmate"}
API_VERSION = "2026-03-10"
ENTERPRISE_SERVER_API_VERSION = "2022-11-28"
"""Enterprise Server before 3.21 rejects a newer version. The two versions differ in no field that is read here."""


@asynccontextmanager
async def connect(
    connection: Connection[Options], transport: httpx.AsyncBaseTransport | None = None
) -> AsyncIterator[GitHubClient | GitHubOrganisation]:
    classifier = ReplyClassifier(connection.observer, pause=lambda seconds: http.rest(seconds))
    urls, windows = parse_endpoint(connection.endpoint), build_write_windows(connection.options)
    version = ENTERPRISE_SERVER_API_VERSION if urls.is_enterprise_server else API_VERSION
    headers = HEADERS | {"X-GitHub-Api-Version": version}
    http: Http = Http(connection, urls.api, headers, classify=classifier, pace=windows, etags=True, transport=transport)
    async with http:
        selection = connection.options.parse_selection()
        if selection.is_organisation:
            yield GitHubOrganisation(connection, http, transport)
        else:
            client = GitHubClient(narrow_connection(connection, selection.coordination), http)
            client.transport = transport
            yield client


def recognise_host(hosted: Hosted) -> Recognised:
    if hosted.host in ("github.com", "www.github.com"):
        return Recognised("sure", {"repo": hosted.repo})
    has_github_name = "github" in hosted.host or hosted.host.endswith(".ghe.com")
    return Recognised("sure" if has_github_name else "possible", {"endpoint": hosted.site, "repo": hosted.repo})


def build_quiet_url(url: str) -> str | None:
    """A link through `redirect.github.com` creates no backlink. No such host is documented for other servers."""
    path = url.removeprefix("https://github.com/")
    return f"https://redirect.github.com/{path}" if path != url else None


def _build_project_url(connection: Connection[Options]) -> str:
    return f"{parse_endpoint(connection.endpoint).site}/{connection.options.parse_selection().coordination}"


provider = TrackerProvider(
    kind="github",
    connect=connect,
    recognise=recognise_host,
    options=Options,
    aliases={"token": "api_key", "private_key": "api_key"},
    env={"api_key": "GITHUB_TOKEN"},
    required=("endpoint", "api_key"),
    endpoint="https://api.github.com",
    # Reads may come from a replica, and GitHub asks for writes to be sent one at a time.
    traits=Traits(
        settle=2,
        lag=10,
        parallel_writes=1,
        poll_interval=10,
        reference="#{}",
        build_quiet_url=build_quiet_url,
        relations=RELATIONS,
        label_setters="anyone",
        shares_leases=True,
    ),
    quota=Quota(
        requests_per_hour=5000,
        writes_per_hour=500,
        costs=dict.fromkeys(("changes", "read", "pull"), Cost(reads=2))
        | {"checks": Cost(reads=3), "link": Cost(reads=2, writes=1), "add_child": Cost(reads=3, writes=1)}
        | UPDATE_COSTS,
        unchanged_is_free=True,
        note="Reads that GitHub answers with 304 cost no quota, and are left out. With several repositories, "
        "a poll also costs one point of the separate GraphQL quota for every 50.",
    ),
    project_url=_build_project_url,
)
