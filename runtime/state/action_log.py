"""The operator's recent actions by idempotency key, so that a repeated request is answered and not run again."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
import msgspec

from runtime.state.store.store import Store

MAX_ACTIONS = 1000
RETENTION = 7 * 86400


class ActionRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    digest: str
    """Identifies the request's type and fields."""
    at: float
    message: str
    """The result once `writes` are sent."""
    item_key: str = ""
    writes: tuple[tuple[str, str], ...] = ()
    """The tracker and key of each write that is not known to be sent."""
    is_creation: bool = False
    """The last write creates an item, whose display name replaces `{}` in `message`."""
    error: str | None = None


class ActionLog:
    """The only writer of the `actions` values."""

    def __init__(self, store: Store, now: Callable[[], float]) -> None:
        self._values, self._now = store.open_values("actions"), now
        self._running: dict[str, anyio.Event] = {}

    def get_record(self, key: str) -> ActionRecord | None:
        value = self._values.get(key)
        return msgspec.convert(value, ActionRecord) if value and value["at"] > self._now() - RETENTION else None

    def store_record(self, key: str, record: ActionRecord) -> None:
        """Store `record`, and delete those beyond `MAX_ACTIONS` or older than `RETENTION`."""
        self._values[key] = record
        newest_first = sorted(((value["at"], name) for name, value in self._values.items()), reverse=True)
        for index, (at, name) in enumerate(newest_first):
            if name != key and (index >= MAX_ACTIONS or at <= self._now() - RETENTION):
                del self._values[name]

    @asynccontextmanager
    async def lock_key(self, key: str) -> AsyncIterator[None]:
        """Serialize the requests that have `key`."""
        while running := self._running.get(key):
            await running.wait()
        self._running[key] = anyio.Event()
        try:
            yield
        finally:
            self._running.pop(key).set()
