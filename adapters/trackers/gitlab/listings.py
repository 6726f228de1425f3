"""Lists of items, paged by their time of creation. By offset, an item that closes meanwhile would hide another."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Raw, Struct
from msgspec.structs import replace

from adapters.forge.payloads import decode_rows
from adapters.trackers.gitlab.api import PAGE_SIZE, GitLabApi, get_next_query
from adapters.trackers.gitlab.errors import Forbidden
from adapters.trackers.gitlab.graphql import format_time
from adapters.trackers.gitlab.payloads import Issuable, Issue, MergeRequest
from runtime.api import build_path


class Listing(Struct, frozen=True, omit_defaults=True):
    """A position in the open items of a group or project, or in its closed issues that have `closed_label`."""

    collection: Literal["issues", "merge_requests"]
    group: str = ""
    repository_id: str = ""
    """The project, unless `group` is set."""
    closed_label: str = ""
    created_after: str = ""
    page: int = 1
    """Above 1 only while whole pages have one time of creation, as after an import."""


class ListingPage(NamedTuple):
    rows: Sequence[tuple[Issuable, Raw]] = ()
    read_at: float = 0
    next_listing: Listing | None = None


def plan_listings(group: str, repository_id: str, closed_labels: Sequence[str]) -> list[Listing]:
    issues = Listing("issues", group, repository_id)
    closed = [replace(issues, closed_label=label) for label in closed_labels]
    return [issues, replace(issues, collection="merge_requests"), *closed]


async def read_listing_page(api: GitLabApi, listing: Listing) -> ListingPage:
    """`api` is the client of the listing's project, or any client for a group's listing."""
    query: dict[str, str | int] = {"order_by": "created_at", "sort": "asc", "per_page": PAGE_SIZE, "page": listing.page}
    query |= {"state": "closed", "labels": listing.closed_label} if listing.closed_label else {"state": "opened"}
    query |= {"created_after": listing.created_after} if listing.created_after else {}
    if listing.group:
        reply = await api.send_request("GET", build_path("groups", listing.group, listing.collection), params=query)
    else:
        try:
            reply = await api.request_repo("GET", listing.collection, params=query)
        except Forbidden:  # the feature is disabled; `request_repo` raises another error if it is needed
            return ListingPage()
    issuables = decode_rows(reply, Issue) if listing.collection == "issues" else decode_rows(reply, MergeRequest)
    rows = list(zip(issuables, decode_rows(reply, Raw), strict=True))
    if get_next_query(reply, query) is None:
        return ListingPage(rows, reply.date)
    key = format_time(issuables[-1].created_at.timestamp()) if issuables else listing.created_after
    page = listing.page + 1 if key == listing.created_after else 1
    return ListingPage(rows, reply.date, replace(listing, created_after=key, page=page))
