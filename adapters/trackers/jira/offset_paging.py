"""Pages through a search by offset without skipping a result.

An issue that leaves the results moves the later ones onto pages that were already read. So each page starts with some
results of the previous one. If it has none of them, the search goes back until it finds one.
"""

from collections.abc import Awaitable, Callable

import msgspec

from adapters.trackers.jira.payloads import Issue, Page, Payload
from runtime.api import Rejected

MAX_OVERLAP = 10


class OffsetPage(Payload, frozen=True):
    issues: list[Issue]
    total: int | None = None


class _Token(msgspec.Struct, array_like=True):
    start: int = 0
    last_ids: tuple[str, ...] = ()
    """The last results of the previous page. The first of them was at the index `start`."""
    page_size: int = 1


async def fetch_offset_page(token: str | None, fetch_page: Callable[[int], Awaitable[OffsetPage]]) -> Page:
    """Return the results after `token`. `fetch_page` takes the index of a page's first result."""
    try:
        start, last_ids, page_size = msgspec.structs.astuple(msgspec.json.decode(token or "[]", type=_Token))
    except msgspec.DecodeError:
        raise Rejected("The page token is from another Jira site.") from None
    page = await fetch_page(start)
    while start and last_ids and not any(issue.id in last_ids for issue in page.issues):
        page = await fetch_page(start := max(start - page_size, 0))
    new_issues, end = [issue for issue in page.issues if issue.id not in last_ids], start + len(page.issues)
    if not page.issues or (not new_issues if page.total is None else end >= page.total):
        return Page(new_issues)
    overlap = min(len(page.issues) // 2, MAX_OVERLAP)
    last_ids = tuple(issue.id for issue in page.issues[len(page.issues) - overlap :])
    return Page(new_issues, msgspec.json.encode(_Token(end - overlap, last_ids, len(page.issues))).decode())
