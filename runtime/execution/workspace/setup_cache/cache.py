"""Lets one workspace at a time prepare a missing result, while the others that need it wait."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from runtime.domain.errors import SharedSetupFailed, WorkspaceError
from runtime.domain.model.settings import Settings
from runtime.domain.ports.executor import Launcher
from runtime.domain.rules.setup_cache import SetupFailures, is_usable
from runtime.execution.layers import PreparedResult
from runtime.execution.workspace.setup_cache.inputs import InputReader
from runtime.execution.workspace.setup_cache.spares import SpareCopies
from runtime.execution.workspace.setup_cache.store import ResultStore
from runtime.telemetry.metrics import build_gauge

_MAX_FAILED_KEYS = 256


class SetupCache(Collector):
    """One per fleet or runner."""

    def __init__(self, root: Path) -> None:
        self.store, self.inputs = ResultStore(root), InputReader()
        self.spares = SpareCopies(self.store.root)
        self.get_max_size: Callable[[], int] = lambda: Settings().setup_cache_size
        """Returns the limit in bytes, which a reload may change."""
        self.outcome_counts = Counter(hit=0, miss=0, failed=0)
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._failures: WeakValueDictionary[str, SetupFailures] = WeakValueDictionary()
        self._failed: dict[str, SetupFailures] = {}
        """Keeps the latest of `_failures` alive until their set-up succeeds."""

    @asynccontextmanager
    async def lock_key(self, key: str, name: str, report_wait: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """Let only the workspace `name` prepare `key` during the block. If it is cancelled, the next one does.

        If the block fails, or another workspace's has since `name` last asked, raise `WorkspaceError` if `name` is
        charged for that, and otherwise `SharedSetupFailed`.
        """
        lock, failures = self._locks.setdefault(key, anyio.Lock()), self._failures.setdefault(key, SetupFailures())
        failures.register_workspace(name)
        if lock.locked():
            await report_wait()
        async with lock:
            if message := failures.take_unseen_failure(name):
                raise WorkspaceError(message) if failures.is_charged(name) else _build_shared_failure(message)
            try:
                yield
            except WorkspaceError as error:
                failures.record_failure(name, str(error))
                self.outcome_counts["failed"] += 1
                self._failed[key] = failures
                if len(self._failed) > _MAX_FAILED_KEYS:
                    del self._failed[next(iter(self._failed))]
                if failures.is_charged(name):
                    raise
                raise _build_shared_failure(str(error)) from error
            failures.record_success()
            self._failed.pop(key, None)

    async def evict_results(self) -> None:
        await self.store.evict_results(max_size := self.get_max_size())
        if self.spares.size:
            usable_ids = [entry.id for entry in self.store.list_entries() if is_usable(entry, time.time())]
            await self.spares.delete_copies(kept_ids=usable_ids if self._read_size() <= max_size else ())

    def start_spare_copy(self, result: PreparedResult, launcher: Launcher) -> None:
        """Copy `result` for the next workspace, if the copy fits within the limit."""
        if self._read_size() + result.size <= self.get_max_size():
            self.spares.start_copy(result, launcher)

    def _read_size(self) -> int:
        return sum(entry.size for entry in self.store.list_entries()) + self.spares.size

    def collect(self) -> Iterator[Metric]:
        size = self._read_size()
        yield build_gauge("setup_cache_bytes", "The prepared results and their spare copies.", "", {(): size})
        yield build_gauge("setup_cache_limit_bytes", "`setup_cache_size`.", "", {(): self.get_max_size()})
        requests = CounterMetricFamily(
            "boardmate_setup_cache_requests", "New workspaces that needed the result of `setup`.", labels=["outcome"]
        )
        for outcome, count in self.outcome_counts.items():
            requests.add_metric([outcome], count)
        yield requests


def _build_shared_failure(message: str) -> SharedSetupFailed:
    return SharedSetupFailed(f"The set-up that it shares with other runs failed: {message}")
