"""The queue that every write to a tracker goes through. The outbox actor empties it."""

from collections.abc import Iterator

import anyio
from msgspec.structs import replace

from runtime.domain.model.messages import ItemChanged, WritesQueued
from runtime.domain.model.mirror import build_item_key
from runtime.domain.model.writes import FailedWrite, Write, WriteResult
from runtime.state.store.store import Store
from runtime.tracker.dependencies import TrackerDependencies


class Receipt:
    """The result of a queued write. Waiting for it is optional."""

    def __init__(self) -> None:
        self.outcome: WriteResult | None = None
        self._done = anyio.Event()

    async def wait(self) -> WriteResult:
        await self._done.wait()
        assert self.outcome is not None
        return self.outcome

    def settle(self, outcome: WriteResult) -> None:
        self.outcome = outcome
        self._done.set()


class FailedWrites:
    """The only writer of the failed table, which also has the rows of trackers that have left the fleet file."""

    def __init__(self, store: Store) -> None:
        self._table = store.failed

    def __iter__(self) -> Iterator[FailedWrite]:
        return iter(self._table)

    def get_failure(self, tracker: str, key: str) -> FailedWrite | None:
        return self._table.get(tracker, key)

    def store_failure(self, failed: FailedWrite) -> None:
        self._table.put(failed.write.tracker, failed, failed.write.key)

    def remove_failure(self, tracker: str, key: str) -> None:
        self._table.delete(tracker, key)


class WriteQueue:
    """The only writer of the outbox table."""

    def __init__(self, tracker: str, dependencies: TrackerDependencies) -> None:
        self._tracker, self._table, self._failed = tracker, dependencies.store.outbox, FailedWrites(dependencies.store)
        self._jobs, self._bus, self._now = dependencies.jobs, dependencies.bus, dependencies.now
        self._queues: dict[str, list[Write]] = {}
        self._receipts: dict[str, Receipt] = {}
        self._sequence = 0
        self.attempted_keys: set[str] = set()
        """The keys of the writes that may have reached the tracker, which is searched for them before they are sent."""
        self.in_flight_keys: set[str] = set()
        for write in sorted(self._table.get_group(tracker).values(), key=lambda write: write.sequence):
            self._queues.setdefault(write.ordering_key, []).append(write)
            self._receipts[write.key] = Receipt()
            self.attempted_keys.add(write.key)
            self._sequence = write.sequence

    def __len__(self) -> int:
        return len(self._receipts)

    def __iter__(self) -> Iterator[Write]:
        return (write for writes in self._queues.values() for write in writes)

    def list_ordering_keys(self) -> list[str]:
        return list(self._queues)

    def list_writes(self, ordering_key: str) -> list[Write]:
        return self._queues.get(ordering_key, [])

    def get_receipt(self, key: str) -> Receipt | None:
        return self._receipts.get(key)

    def get_failure(self, key: str) -> FailedWrite | None:
        failed = self._failed.get_failure(self._tracker, key)
        return None if failed is None or failed.is_stale else failed

    def retry_write(self, write: Write) -> Receipt:
        """Queue a failed `write` as attempted, so that it is checked against a fresh read before it is sent."""
        self.attempted_keys.add(write.key)
        return self.enqueue_write(write)

    def enqueue_write(self, write: Write) -> Receipt:
        """Queue `write`, unless a write with its key is already queued."""
        if receipt := self._receipts.get(write.key):
            return receipt
        job = self._jobs.get_job(write.item_key)
        if job and job.prefix == write.prefix and job.stale_reason:
            (receipt := Receipt()).settle(WriteResult("dropped", job.stale_reason))
            return receipt
        mergeable = self.list_writes(write.ordering_key) if write.merge else ()
        replaced = [older for older in mergeable if older.merge == write.merge and older.key not in self.in_flight_keys]
        queued_at = replaced[-1].queued_at if replaced else self._now()  # it is as overdue as the one that it replaces
        write = replace(write, sequence=self._sequence + 1, queued_at=queued_at)
        self._table.put(self._tracker, write, write.key)  # first, so that a refused row leaves the queue intact
        self._sequence += 1
        receipt = Receipt()
        for older in replaced:
            receipt = self._remove_write(older)
        self._queues.setdefault(write.ordering_key, []).append(write)
        self._receipts[write.key] = receipt
        self._failed.remove_failure(self._tracker, write.key)
        self._bus.publish(WritesQueued(self._tracker))
        return receipt

    def is_queued(self, write: Write) -> bool:
        return write in self.list_writes(write.ordering_key)

    def fail_writes(self, ordering_key: str, reason: str, prefix: str | None = None) -> int:
        """Fail the writes with `ordering_key`, and `prefix` if given, for good. Return their count."""
        writes = [write for write in self.list_writes(ordering_key) if prefix in (None, write.prefix)]
        for write in reversed(writes):  # or the first of a batch would remove the others without a failed row
            self.settle_write(write, WriteResult("failed", reason))
        self.mark_failures_stale(ordering_key, prefix)
        return len(writes)

    def mark_failures_stale(self, ordering_key: str | None = None, prefix: str | None = None) -> None:
        """Prevent a retry of the failed writes, or of those with `ordering_key` and `prefix`."""
        for failed in self._failed:
            write = failed.write
            is_match = ordering_key in (None, write.ordering_key) and prefix in (None, write.prefix)
            if is_match and write.tracker == self._tracker:
                self._failed.store_failure(replace(failed, is_stale=True))

    def settle_write(self, write: Write, outcome: WriteResult) -> None:
        """Remove `write` with `outcome`. Do nothing if it left the queue while it was being sent."""
        if not self.is_queued(write):
            return
        if outcome.status == "failed":
            self._failed.store_failure(FailedWrite(write, outcome.reason, self._now(), outcome.is_stale))
        self._remove_write(write).settle(outcome)
        if write.batch and not outcome.sent:
            for later in [other for other in self.list_writes(write.ordering_key) if other.batch == write.batch]:
                self._remove_write(later).settle(outcome)
        self._bus.publish(ItemChanged(build_item_key(self._tracker, write.ordering_key)))

    async def wait_until_empty(self, ordering_key: str | None = None) -> None:
        """Wait until no write with `ordering_key`, or with None no write at all, is queued."""
        while write := next(iter(self if ordering_key is None else self.list_writes(ordering_key)), None):
            await self._receipts[write.key].wait()

    def _remove_write(self, write: Write) -> Receipt:
        self._queues[write.ordering_key].remove(write)
        if not self._queues[write.ordering_key]:
            del self._queues[write.ordering_key]
        self.attempted_keys.discard(write.key)
        self._table.delete(self._tracker, write.key)
        return self._receipts.pop(write.key)
