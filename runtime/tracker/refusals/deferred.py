"""The items whose changes the feed has passed, and whose read was refused."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf

import anyio

from runtime.domain.errors import Rejected
from runtime.tracker.mirror.metadata import BoardMetadata
from runtime.tracker.refusals.history import RETRY_INTERVAL

MAX_ITEMS = 1000
"""Above this number, the oldest are read only when they change again."""
BATCH_SIZE = 20


class DeferredReads:
    """The only writer of the key-value group `deferred_reads`."""

    def __init__(self, metadata: BoardMetadata) -> None:
        self._metadata, self._retry_at = metadata, -inf

    @contextmanager
    def defer_if_refused(self, *item_ids: str) -> Iterator[None]:
        try:
            yield
        except Rejected:
            self.defer_reads(*item_ids)

    def defer_reads(self, *item_ids: str) -> None:
        """Move `item_ids` to the end of the queue, and delay its next batch."""
        self._store_ids([*(other for other in self._load_ids() if other not in item_ids), *item_ids])
        if self._retry_at <= (now := anyio.current_time()):
            self._retry_at = now + RETRY_INTERVAL

    def list_due_ids(self) -> list[str]:
        return self._load_ids()[:BATCH_SIZE] if anyio.current_time() >= self._retry_at else []

    def remove_id(self, item_id: str) -> None:
        self._store_ids([other for other in self._load_ids() if other != item_id])

    def _load_ids(self) -> list[str]:
        return self._metadata.get_value("deferred_reads") or []

    def _store_ids(self, item_ids: Sequence[str]) -> None:
        self._metadata.set_value("deferred_reads", item_ids[-MAX_ITEMS:] or None)
