"""Detects whether a site is Jira Cloud or Data Center."""

from collections.abc import Awaitable, Callable
from typing import Any, cast

import anyio

from adapters.trackers.jira.cloud import CloudSite
from adapters.trackers.jira.data_center import DataCenterSite
from adapters.trackers.jira.options import Options, is_cloud_url, parse_site_url
from adapters.trackers.jira.payloads import Payload
from adapters.trackers.jira.site import Site
from runtime.api import Connection, Http, NotFound


class _ServerInfo(Payload, frozen=True):
    deployment_type: str = ""


def create_site(connection: Connection[Options], http: Http) -> Site:
    if is_cloud_url(parse_site_url(connection.endpoint)):
        return CloudSite(connection, http)
    return cast(Site, _DetectedSite(connection, http))


class _DetectedSite:
    """Forwards each operation to the detected site. The first one detects it, so connecting works during an outage."""

    def __init__(self, connection: Connection[Options], http: Http) -> None:
        self._connection, self._http, self.now = connection, http, http.now
        self._site: Site | None = None
        self._lock = anyio.Lock()

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        async def forward_call(*arguments: Any) -> Any:
            if self._site is None:
                async with self._lock:
                    self._site = self._site or await self._detect_site()
            return await getattr(self._site, name)(*arguments)

        return forward_call

    async def _detect_site(self) -> Site:
        try:
            info = await self._http.get("rest/api/2/serverInfo", _ServerInfo)  # both serve version 2
        except NotFound:  # a proxy may forward only version 3
            return CloudSite(self._connection, self._http)
        return (CloudSite if info.deployment_type == "Cloud" else DataCenterSite)(self._connection, self._http)
