"""The Linear adapter, over Linear's GraphQL API, and its agent tool. It imports `runtime` and no other adapter."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext

import msgspec

from adapters.trackers.linear.api import READ_LAG
from adapters.trackers.linear.attachments import AttachmentReader
from adapters.trackers.linear.credentials import is_client_secret, is_pasted_token
from adapters.trackers.linear.edits import LinearWriter
from adapters.trackers.linear.feed import ChangeFeed
from adapters.trackers.linear.options import Options
from adapters.trackers.linear.scope import ENDPOINT
from adapters.trackers.linear.sessions import SessionClient
from adapters.trackers.linear.startup import StartupCheck
from runtime.api import Connection, Cost, Quota, TrackerProvider, Traits, verify_signature

HISTORY_DELAY = 185
"""Linear records no history in an issue's first three minutes."""
REPLAY_WINDOW = 60
"""The largest accepted difference, in seconds, between a webhook's timestamp and the local clock."""


class _Delivery(msgspec.Struct, rename="camel"):
    webhook_timestamp: float


class LinearClient(ChangeFeed, LinearWriter, AttachmentReader, StartupCheck):
    def authentic(self, headers: Mapping[str, str], body: bytes, secret: str) -> bool:
        if not verify_signature(secret, body, headers.get("linear-signature")):
            return False
        try:
            sent = msgspec.json.decode(body, type=_Delivery).webhook_timestamp / 1000
        except msgspec.DecodeError, UnicodeDecodeError:
            return False
        return abs(self.connection.now() - sent) <= REPLAY_WINDOW


class LinearAppClient(SessionClient, LinearClient):
    """For a credential that may be an app's."""


@asynccontextmanager
async def connect(connection: Connection[Options]) -> AsyncIterator[LinearClient]:
    may_be_app = is_client_secret(connection) or is_pasted_token(connection)
    has_sessions = may_be_app and connection.is_polled and connection.options.activities != "off"
    client = LinearAppClient(connection) if has_sessions else LinearClient(connection)
    async with client.http, client.app_tokens.http if client.app_tokens else nullcontext():
        yield client


provider = TrackerProvider(
    kind="linear",
    connect=connect,
    options=Options,
    aliases={
        "team_key": "team",
        "project": "projects",
        "project_slug": "projects",
        "project_slugs": "projects",
        "client_secret": "api_key",
    },
    env={"api_key": "LINEAR_API_KEY"},
    required=("endpoint", "api_key"),
    endpoint=ENDPOINT,
    # Linear stores text as a rich-text tree, which drops HTML comments.
    traits=Traits(
        settle=READ_LAG,
        lag=READ_LAG,
        hides_records=False,
        poll_interval=10,
        label_setters="anyone",
        history_delay=HISTORY_DELAY,
    ),
    quota=Quota(
        requests_per_hour=2500,
        costs={"remove_label": Cost(reads=1)},
        note="Linear also limits complexity points, which are not forecast.",
    ),
)
