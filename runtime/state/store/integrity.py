"""Checks a database file at start-up, so that no corrupt row fails later in whichever actor reads it."""

import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from runtime.domain.errors import SettingsError
from runtime.state.store.database import apply_migrations, get_sql, list_migrations, read_schema_version
from runtime.state.store.rows import DECODE_ERRORS, TABLE_NAMES, compute_checksum

_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def find_corruption(path: Path) -> str | None:
    """Describe the first defect in the database at `path`. Raises `SettingsError` if it cannot be opened at all."""
    try:
        with closing(sqlite3.connect(path)) as connection:
            (result,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
            if result != "ok":
                return str(result)
            version = read_schema_version(connection, list_migrations())
            found, expected = _read_schema_objects(connection), _read_expected_schema_objects(version)
            # Objects that another program has added, such as a backup tool's table, are no defect.
            if any(found.get(name) != expected.get(name) for name in (*expected, *TABLE_NAMES.values())):
                return f"its tables are not those of schema {version}"
            if version == len(list_migrations()):
                return _find_corrupt_row(connection)
            with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:  # rows have the latest shape only
                connection.backup(copy)
                apply_migrations(copy, list_migrations())
                return _find_corrupt_row(copy)
    except sqlite3.DatabaseError as error:
        # The sqlite3 module's own error for text that is not UTF-8 has no code.
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _CORRUPTION_CODES:
            raise SettingsError(f"state_dir: {path} cannot be opened ({error}).") from None
        return str(error).partition(" with text")[0]
    except UnicodeDecodeError:  # SQLite's message quotes the damaged part of the schema
        return "its schema is not valid UTF-8"


def _read_schema_objects(connection: sqlite3.Connection) -> dict[str, list[str]]:
    """Return the words of each table's and index's definition, by name."""
    return {name: definition.split() for name, definition in connection.execute(get_sql("schema_objects"))}


def _read_expected_schema_objects(version: int) -> dict[str, list[str]]:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as empty:
        apply_migrations(empty, list_migrations()[:version])
        return _read_schema_objects(empty)


def _find_corrupt_row(connection: sqlite3.Connection) -> str | None:
    for kind, table in TABLE_NAMES.items():
        rows = connection.execute(get_sql("checksums").format(table=table))
        for group, row_id, document, checksum in rows:
            try:
                if checksum is None:
                    msgspec.json.decode(document, type=kind)
                elif checksum != compute_checksum(group, row_id, document):
                    return f"a row of the table {table} does not match its checksum"
            except (*DECODE_ERRORS, TypeError):
                return f"a row of the table {table} cannot be decoded"
    return None
