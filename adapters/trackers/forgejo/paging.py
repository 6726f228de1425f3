"""Offset pagination that skips no row of a list that changes while it is read.

When a row leaves the list, the next one moves onto a page that was already read. So each page is chosen to overlap the
previous one. If the overlap is gone, the position moves back.
"""

from collections.abc import Sequence

from msgspec import Struct

PAGE_SIZE = 50
Rank = tuple[float, int]
"""A row's sort key. It increases along the list, and never changes."""


class ListPosition(Struct, frozen=True, omit_defaults=True):
    """Every row up to `rank` has been read, and that row was last at `index`. It is stored in the feed cursor."""

    index: int = 0
    rank: Rank | None = None


class Page(Struct, frozen=True):
    start: int
    limit: int

    @property
    def query(self) -> dict[str, str | int]:
        return {"page": self.start // self.limit + 1, "limit": self.limit}


def select_page(position: ListPosition, max_size: int) -> Page:
    """Return the page of at most `max_size` rows that contains `position.index` and extends furthest past it."""
    limit = max(range(max_size, 0, -1), key=lambda limit: limit - position.index % limit)
    start = position.index - position.index % limit
    if position.rank and start + limit == position.index + 1:  # pages this small cannot both overlap and advance
        return Page(position.index + 1, limit)
    return Page(start, limit)


def advance_position(position: ListPosition, page: Page, ranks: Sequence[Rank], has_more: bool) -> ListPosition | None:
    """Return the position after reading `page`, whose rows have `ranks`, or None at the end of the list."""
    if position.rank and 0 < page.start <= position.index and not (ranks and ranks[0] <= position.rank):
        return ListPosition(max(0, page.start - page.limit // 2 - 1), position.rank)
    return ListPosition(page.start + len(ranks) - 1, ranks[-1]) if has_more and ranks else None
