"""Forgejo and Gitea, as a tracker and as a forge.

It owns the format of its feed cursors, and imports only `runtime.api` and `adapters.forge`.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from adapters.forge import RELATIONS, UPDATE_COSTS
from adapters.forge.options import narrow_connection
from adapters.trackers.forgejo.api import Options, classify_reply, get_site_url
from adapters.trackers.forgejo.client import ForgejoClient
from adapters.trackers.forgejo.organisation import ForgejoOrganisation
from runtime.api import Connection, Cost, Hosted, Http, Quota, Recognised, TrackerProvider, Traits


@asynccontextmanager
async def connect(connection: Connection[Options]) -> AsyncIterator[ForgejoClient | ForgejoOrganisation]:
    headers, selection = {"Authorization": f"token {connection.api_key.strip()}"}, connection.options.parse_selection()
    async with Http(connection, f"{get_site_url(connection)}/api/v1", headers, classify=classify_reply) as http:
        if selection.is_organisation:
            yield ForgejoOrganisation(connection, http)
        else:
            yield ForgejoClient(narrow_connection(connection, selection.coordination), http)


def recognise_host(hosted: Hosted) -> Recognised:
    """Assume that a self-hosted site is Forgejo or Gitea, unless its host name indicates another product."""
    keys = {"endpoint": hosted.site, "repo": hosted.repo}
    if re.search(r"codeberg|forgejo|gitea", hosted.host):
        return Recognised("sure", keys)
    return Recognised("possible" if re.search(r"gitlab|bitbucket|azure|sr\.ht", hosted.host) else "likely", keys)


def build_quiet_url(url: str) -> str:
    """The server ignores a final slash when it serves a page, and takes no path with one for a reference."""
    return f"{url}/"


provider = TrackerProvider(
    kind="forgejo",
    connect=connect,
    recognise=recognise_host,
    options=Options,
    env={"api_key": "FORGEJO_TOKEN"},
    required=("endpoint", "api_key"),
    # On PostgreSQL, comment ids become visible out of order.
    traits=Traits(
        settle=1,
        has_exact_feed=True,
        reference="#{}",
        build_quiet_url=build_quiet_url,
        relations=RELATIONS,
        label_setters="authors",
        has_canceled_state=False,
        shares_leases=True,
    ),
    quota=Quota(
        costs=dict.fromkeys(("changes", "read"), Cost(reads=2)) | UPDATE_COSTS,
        note="The server sets no limit.",
    ),
    project_url=lambda connection: f"{get_site_url(connection)}/{connection.options.parse_selection().coordination}",
)
