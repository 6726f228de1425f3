"""All the tables, and the loop that commits them.

All changes between two `await`s are committed together, and batches are committed in order, so a crash leaves a state
that the fleet really was in. Call `flush` before any external side effect.
"""

import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, MutableMapping
from contextlib import asynccontextmanager, closing
from typing import Any

import anyio
import msgspec
import structlog

from runtime.domain.model.accounts import ItemAccount
from runtime.domain.model.comments import PendingComment, ReplyState
from runtime.domain.model.decisions import Decision
from runtime.domain.model.executors import ExecutorHealth
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Cursor, Entry, InboxEntry, LastCycle, Note
from runtime.domain.model.nudges import Nudge
from runtime.domain.model.records import Spend
from runtime.domain.model.results import Charge, Ending, ItemResult
from runtime.domain.model.runs import RunRecord
from runtime.domain.model.writes import FailedWrite, Write
from runtime.state.store.database import Database, get_sql
from runtime.state.store.table import Table

COMMIT_DELAY = 0.25
"""Seconds for which changes accumulate when nobody calls `flush`."""
COMMIT_RETRY_INTERVAL = 2.0
LEDGER_CACHE_SIZE = 32
"""The results ledger is never pruned, so only the items in progress are worth caching."""
log = structlog.get_logger()


class Store:
    def __init__(self, database: Database, disk_is_full: Callable[[], bool] = lambda: False) -> None:
        self._database, self._disk_is_full = database, disk_is_full
        self._commit_error = self._storage_error = ""
        self._tables: list[Table[Any]] = []
        self._dirty, self._flush_requested = anyio.Event(), anyio.Event()
        self._next_commit = anyio.Event()
        self._current_commit: anyio.Event | None = None
        self._is_dirty = False
        self._waiter_count = 0
        self.commit_count = 0
        self.items = self._create_table(Entry, resident=False)
        self.notes = self._create_table(Note, resident=False)
        self.reply_states = self._create_table(ReplyState, resident=False)
        self.accounts = self._create_table(ItemAccount, resident=False)
        self.runs = self._create_table(RunRecord, resident=False)
        self.decisions = self._create_table(Decision, resident=False)
        self.results = self._create_table(ItemResult, resident=False, cache_size=LEDGER_CACHE_SIZE)
        self.charges = self._create_table(Charge, resident=False, cache_size=LEDGER_CACHE_SIZE)
        self.endings = self._create_table(Ending, resident=False, cache_size=LEDGER_CACHE_SIZE)
        self.cursors = self._create_table(Cursor)
        self.cycles = self._create_table(LastCycle)
        self.inbox = self._create_table(InboxEntry)
        self.pending = self._create_table(PendingComment)
        self.outbox = self._create_table(Write)
        self.failed = self._create_table(FailedWrite)
        self.jobs = self._create_table(Job)
        self.spend = self._create_table(Spend)
        self.health = self._create_table(ExecutorHealth)
        self.nudges = self._create_table(Nudge)
        self.kv: Table[Any] = self._create_table(object)

    def get_storage_error(self) -> str | None:
        """Return why the state directory cannot be written, while that is so."""
        self._check_storage()
        return f"the state directory cannot be written ({self._storage_error})" if self._storage_error else None

    async def flush(self) -> None:
        """Wait until all changes so far are on disk. While the disk is full, it keeps waiting."""
        if self._is_dirty:
            self._waiter_count += 1
            self._flush_requested.set()
            await self._next_commit.wait()
        elif self._current_commit is not None:
            await self._current_commit.wait()

    async def wait_for_commit(self, commit_count: int) -> None:
        """Wait until the number of commits differs from `commit_count`. It does not trigger a commit."""
        if commit_count == self.commit_count:
            await (self._current_commit or self._next_commit).wait()

    async def query_rows[Row](self, table: Table[Row], name: str, **parameters: object) -> list[Row]:
        """Flush, run the query `name` of `queries.sql`, and decode the results as rows of `table`."""
        await self.flush()
        return [table.decode(doc) for (doc,) in await self._database.execute(get_sql(name), parameters)]

    def scan_rows[Row](self, table: Table[Row], name: str, **parameters: object) -> Iterator[Row]:
        """Like `query_rows`, but streams the rows as of the last commit."""
        with closing(self._database.reader.execute(get_sql(name), parameters)) as rows:
            yield from (table.decode(doc) for (doc,) in rows)

    def iterate_tuples(self, name: str, **parameters: object) -> Iterator[Any]:
        """Return the raw results of the query `name` as of the last commit. It never waits for the disk."""
        return iter(self._database.reader.execute(get_sql(name), parameters).fetchall())

    async def query_column(self, name: str, **parameters: object) -> list[Any]:
        """Like `query_rows`, for a query that selects one plain value."""
        await self.flush()
        return [value for (value,) in await self._database.execute(get_sql(name), parameters)]

    async def run_read[T](self, read: Callable[[sqlite3.Connection], T]) -> T:
        """Return `read` of the last commit. It runs in a thread, and delays neither the event loop nor a commit."""
        return await self._database.run_read(read)

    def get_reader(self) -> sqlite3.Connection:
        """Return the connection that reads on the caller's thread, for a command that has no event loop."""
        return self._database.reader

    def copy_to_memory(self) -> sqlite3.Connection:
        """Return a copy of the database that includes the changes so far, for a store that never commits."""
        copy = sqlite3.connect(":memory:", isolation_level=None)
        self._database.reader.backup(copy)
        copy.executescript(self._format_triggers())
        copy.execute(self._format_batch_statement(), [table.begin_batch() for table in self._tables])
        return copy

    async def execute_statement(self, name: str, **parameters: object) -> None:
        await self._database.execute(get_sql(name), parameters)

    def open_values(self, namespace: str) -> MutableMapping[str, Any]:
        """Return the durable dictionary of JSON values for `namespace`."""
        return _Values(self.kv, namespace)

    def _create_table[Row](self, kind: type[Row], resident: bool = True, cache_size: int = 512) -> Table[Row]:
        table = Table(kind, self._database.reader, self._mark_dirty, resident, cache_size)
        self._tables.append(table)
        return table

    def _mark_dirty(self) -> None:
        if not self._is_dirty:
            self._is_dirty = True
            self._dirty.set()

    async def _create_triggers(self) -> None:
        await self._database.execute_script(self._format_triggers())

    def _format_triggers(self) -> str:
        names = [table.name for table in self._tables]
        view = get_sql("batch_view").format(columns=", ".join(names), nulls=", ".join("NULL" for _ in names))
        return view + "".join(get_sql("batch_trigger").format(table=name) for name in names)

    def _format_batch_statement(self) -> str:
        return get_sql("apply_batch").format(marks=", ".join("?" for _ in self._tables))

    async def _commit_forever(self) -> None:
        statement = self._format_batch_statement()
        while True:
            if not self._waiter_count:
                await self._dirty.wait()
                with anyio.move_on_after(COMMIT_DELAY):
                    await self._flush_requested.wait()
            is_shared, self._waiter_count = self._waiter_count > 1, 0
            self._current_commit, self._next_commit = self._next_commit, anyio.Event()
            self._is_dirty, self._dirty, self._flush_requested = False, anyio.Event(), anyio.Event()
            while not await self._commit_batch(statement):
                await anyio.sleep(COMMIT_RETRY_INTERVAL)
            self.commit_count += 1
            self._current_commit.set()
            self._current_commit = None
            if is_shared and self._database.group_commit_delay:
                await anyio.sleep(self._database.group_commit_delay)

    async def _commit_batch(self, statement: str) -> bool:
        try:
            await self._database.execute(statement, [table.begin_batch() for table in self._tables])
        except sqlite3.OperationalError as error:
            self._commit_error = str(error)
        else:
            self._commit_error = ""
            for table in self._tables:
                table.end_batch()
        if self._commit_error or self._storage_error:
            self._check_storage()
        return not self._commit_error

    def _check_storage(self) -> None:
        """Also checks free space: SQLite reuses pages, so commits may succeed on a full disk."""
        error = self._commit_error or ("its disk is full" if self._disk_is_full() else "")
        if error and not self._storage_error:
            log.error(
                f"The state directory cannot be written ({error}). No new work starts until it can; free some space."
            )
        elif self._storage_error and not error:
            log.info("The state directory can be written again.")
        self._storage_error = error


class _Values(MutableMapping[str, Any]):
    def __init__(self, table: Table[Any], namespace: str) -> None:
        self._table, self._namespace = table, namespace

    def __getitem__(self, key: str) -> Any:
        return self._table.get_group(self._namespace)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        # The copy is what a restart would read, and later changes to `value` do not reach it.
        self._table.put(self._namespace, msgspec.json.decode(msgspec.json.encode(value)), key)

    def __delitem__(self, key: str) -> None:
        self[key]
        self._table.delete(self._namespace, key)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._table.get_group(self._namespace)))

    def __len__(self) -> int:
        return len(self._table.get_group(self._namespace))


@asynccontextmanager
async def open_store(database: Database, disk_is_full: Callable[[], bool] = lambda: False) -> AsyncIterator[Store]:
    """Leaving the block commits the remaining changes, unless it is cancelled, which simulates a crash."""
    store = Store(database, disk_is_full)
    await store._create_triggers()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(store._commit_forever)
        yield store
        with anyio.move_on_after(5):
            await store.flush()
        tasks.cancel_scope.cancel()
