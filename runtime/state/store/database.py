"""The SQLite connections, the named SQL, and the schema's migrations."""

import re
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import anyio
lazy import aiosqlite

from runtime.domain.errors import SettingsError
from runtime.domain.text.search import build_search_text

Parameters = Sequence[Any] | Mapping[str, Any]
MAX_READ_THREADS = 3
GROUP_COMMIT_DELAY = 0.02
_SQL = Path(__file__).with_name("sql")


@cache
def get_sql(name: str) -> str:
    text = "".join(path.read_text() for path in sorted(_SQL.glob("*.sql")))
    parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))[name]


def list_migrations() -> list[str]:
    """Return the migration scripts. The schema version is the number of them that have been applied."""
    return [path.read_text() for path in sorted((_SQL / "migrations").glob("*.sql"))]


def read_schema_version(connection: sqlite3.Connection, steps: Sequence[str]) -> int:
    """Return how many of `steps` have been applied. Raises `SettingsError` if the database is ahead of them."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(steps):
        raise SettingsError(
            f"The state directory was written by a newer Boardmate (schema {version}); upgrade this one."
        )
    return version


def apply_migrations(connection: sqlite3.Connection, steps: Sequence[str]) -> None:
    version = read_schema_version(connection, steps)
    connection.create_function("build_search_text", 2, build_search_text)
    for number, step in enumerate(steps[version:], version + 1):
        try:
            connection.executescript(f"BEGIN; {step}; PRAGMA user_version = {number}; COMMIT;")
        except sqlite3.Error:
            connection.rollback()
            raise


@contextmanager
def open_read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """Never changes the file. One that is missing or has an older schema is replaced by a copy in memory."""
    with closing(sqlite3.connect(":memory:")) as copy:
        if path.exists():
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as file:
                if read_schema_version(file, list_migrations()) == len(list_migrations()):
                    yield file
                    return
                file.backup(copy)
        yield copy


class Database(Protocol):
    group_commit_delay: float
    """Seconds between commits while several tasks wait for each, so that more of them share one sync."""

    @property
    def reader(self) -> sqlite3.Connection:
        """The connection for lookups by key, which take microseconds and never wait for the writer."""

    async def execute(self, statement: str, parameters: Parameters = ()) -> Iterable[Sequence[Any]]: ...

    async def execute_script(self, statements: str) -> None: ...

    async def run_read[T](self, read: Callable[[sqlite3.Connection], T]) -> T:
        """Call `read`, which may be slow, with a connection that shows one commit throughout."""


class InProcessDatabase:
    """One connection and no thread: for dry runs, virtual clocks and reading a state file."""

    group_commit_delay = 0.0

    def __init__(self, connection: sqlite3.Connection | None = None) -> None:
        self.reader = connection or sqlite3.connect(":memory:", isolation_level=None)
        apply_migrations(self.reader, list_migrations())

    async def execute(self, statement: str, parameters: Parameters = ()) -> Iterable[Sequence[Any]]:
        await anyio.lowlevel.checkpoint()
        return self.reader.execute(statement, parameters).fetchall()

    async def execute_script(self, statements: str) -> None:
        self.reader.executescript(statements)

    async def run_read[T](self, read: Callable[[sqlite3.Connection], T]) -> T:
        return read(self.reader)


class _DiskDatabase:
    group_commit_delay = GROUP_COMMIT_DELAY

    def __init__(self, path: Path, reader: sqlite3.Connection, writer: Any) -> None:
        self._path, self.reader, self._writer = path, reader, writer
        self._read_threads = anyio.CapacityLimiter(MAX_READ_THREADS)

    async def execute(self, statement: str, parameters: Parameters = ()) -> Iterable[Sequence[Any]]:
        rows: Iterable[Sequence[Any]] = await self._writer.execute_fetchall(statement, parameters)
        return rows

    async def execute_script(self, statements: str) -> None:
        await self._writer.executescript(statements)

    async def run_read[T](self, read: Callable[[sqlite3.Connection], T]) -> T:
        def read_in_transaction() -> T:
            with closing(sqlite3.connect(f"{self._path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
                connection.execute("BEGIN")
                return read(connection)

        return await anyio.to_thread.run_sync(read_in_transaction, abandon_on_cancel=True, limiter=self._read_threads)


@asynccontextmanager
async def open_on_disk(path: Path) -> AsyncIterator[Database]:
    """Writes and searches go through aiosqlite, and each commit is synced to the disk."""
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("PRAGMA journal_mode = WAL")
        apply_migrations(reader, list_migrations())
        writer = await aiosqlite.connect(path, isolation_level=None)
        try:
            await writer.execute("PRAGMA synchronous = FULL")
            yield _DiskDatabase(path, reader, writer)
        finally:
            with anyio.CancelScope(shield=True):
                await writer.close()
