"""The shapes that every GraphQL reply of GitLab shares, and the formats of ids, times and digests."""

from datetime import UTC, datetime
from hashlib import blake2b

import msgspec
from msgspec import Struct

from runtime.api import UnexpectedReply


class PageInfo(Struct, frozen=True, rename="camel"):
    has_next_page: bool = False
    has_previous_page: bool = False
    end_cursor: str | None = None


class Nodes[Node](Struct, frozen=True, rename="camel"):
    """One page of a connection. A node that the credential may not read is null or missing."""

    nodes: list[Node | None] | None = None
    page_info: PageInfo = PageInfo()

    @property
    def rows(self) -> list[Node]:
        return [node for node in self.nodes or () if node is not None]

    @property
    def next_cursor(self) -> str | None:
        return self.page_info.end_cursor if self.page_info.has_next_page else None


class ProjectNodes[Node](Struct, frozen=True):
    """The data of a query for `projects`."""

    projects: Nodes[Node] | None = None

    @property
    def rows(self) -> list[Node]:
        return self.projects.rows if self.projects else []


def format_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def compute_digest(*values: object) -> str:
    return blake2b(msgspec.json.encode(values), digest_size=8).hexdigest()


def build_global_id(type_name: str, database_id: int) -> str:
    return f"gid://gitlab/{type_name}/{database_id}"


def parse_global_id(global_id: str) -> int:
    """Return the id that the REST API uses."""
    number = global_id.rpartition("/")[2]
    if not number.isdecimal():
        raise UnexpectedReply(f"GitLab returned {global_id[:80]!r}, which is not a global id.")
    return int(number)
