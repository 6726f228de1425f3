"""The host and directory in which a chat service keeps uploaded files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from runtime.api import Connection, Http, Rejected, Reply


@dataclass(frozen=True)
class FileStorage:
    connection: Connection[Any]
    base_url: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """They are sent only to the origin of `base_url`, also after a redirect."""

    def contains(self, url: str) -> bool:
        """Return True if `url` is below `base_url`, with no segment that could leave it."""
        segments = unquote(self._get_relative_path(url)).replace("\\", "/").split("/")
        return url.startswith(f"{self.base_url}/") and url.isprintable() and not {"", ".", ".."} & set(segments)

    async def download(self, url: str, max_bytes: int) -> Reply:
        if not self.contains(url):
            raise Rejected(f"The file is not stored under {self.base_url}.")
        path, query = self._get_relative_path(url), dict(parse_qsl(urlsplit(url).query))
        async with Http(self.connection, self.base_url, self.headers) as http:
            return await http.request("GET", path, params=query, download=True, max_bytes=max_bytes)

    def _get_relative_path(self, url: str) -> str:
        return url.removeprefix(f"{self.base_url}/").partition("#")[0].partition("?")[0]
