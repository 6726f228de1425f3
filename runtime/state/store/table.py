"""A table of documents. A change is visible at once, and reaches the disk with the store's next batch."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from runtime.state.store.database import get_sql
from runtime.state.store.rows import TABLE_NAMES, EncodedRow, encode_row

type Batch[Row] = dict[str, dict[str, tuple[Row | None, EncodedRow]]]


class Table[Row]:
    """Rows by group and id. A resident table is entirely in memory; any other caches `cache_size` groups."""

    def __init__(
        self,
        kind: type[Row],
        reader: sqlite3.Connection,
        on_change: Callable[[], None],
        resident: bool,
        cache_size: int,
    ) -> None:
        self.name = name = TABLE_NAMES[kind]
        self._kind, self._cache_size = kind, cache_size
        self.decode = msgspec.json.Decoder(kind).decode
        self._reader, self._on_change, self._resident = reader, on_change, resident
        self._select = get_sql("group").format(table=name)
        self._groups: dict[str, dict[str, Row]] = {}
        self._dirty: Batch[Row] = {}
        self._writing: Batch[Row] = {}
        if resident:
            for group, row_id, doc in reader.execute(get_sql("everything").format(table=name)):
                self._groups.setdefault(group, {})[row_id] = self.decode(doc)

    def get_group(self, group: str) -> Mapping[str, Row]:
        rows = self._groups.get(group)
        if rows is not None or self._resident:
            return rows or {}
        rows = {row_id: self.decode(doc) for row_id, doc in self._reader.execute(self._select, (group,))}
        for batch in (self._writing, self._dirty):
            for row_id, (row, _) in batch.get(group, {}).items():
                _apply_row(rows, row_id, row)
        if len(self._groups) >= self._cache_size:
            del self._groups[next(iter(self._groups))]
        self._groups[group] = rows
        return rows

    def get(self, group: str, row_id: str = "") -> Row | None:
        return (self._groups.get(group) or self.get_group(group)).get(row_id)

    def get_uncommitted(self, group: str, row_id: str = "") -> Row | None:
        """Return the row if it was changed since the last commit. Unlike `get`, this never loads its group."""
        change = self._dirty.get(group, {}).get(row_id) or self._writing.get(group, {}).get(row_id)
        return change[0] if change else None

    def put(self, group: str, row: Row, row_id: str = "") -> None:
        """Raises `UnstorableRow` here, in the writer, so that the batch that all writers share cannot fail."""
        encoded = encode_row(self._reader, self._kind, group, row_id, row)
        if self._resident:
            self._groups.setdefault(group, {})
        self._set_row(row, encoded)

    def delete(self, group: str, row_id: str = "") -> None:
        if row_id in self.get_group(group):
            self._set_row(None, EncodedRow(group, row_id))
            if self._resident and not self._groups[group]:
                del self._groups[group]

    def clear(self, group: str) -> None:
        for row_id in list(self.get_group(group)):
            self.delete(group, row_id)
        self._groups.pop(group, None)

    def list_groups(self) -> list[str]:
        """Only for a resident table."""
        return list(self._groups)

    def __iter__(self) -> Iterator[Row]:
        """Iterate over a snapshot of a resident table's rows."""
        return iter([row for rows in self._groups.values() for row in rows.values()])

    def _set_row(self, row: Row | None, encoded: EncodedRow) -> None:
        if (rows := self._groups.get(encoded.group)) is not None:
            _apply_row(rows, encoded.id, row)
        self._dirty.setdefault(encoded.group, {})[encoded.id] = row, encoded
        self._on_change()

    def begin_batch(self) -> str | None:
        """Return the changes to write as JSON, including those of a failed batch, or None if there are none."""
        for group, rows in self._dirty.items():
            self._writing.setdefault(group, {}).update(rows)
        self._dirty = {}
        changes = [encoded for rows in self._writing.values() for _, encoded in rows.values()]
        return msgspec.json.encode(changes).decode() if changes else None

    def end_batch(self) -> None:
        self._writing = {}


def _apply_row(rows: dict[str, Any], row_id: str, row: object) -> None:
    if row is None:
        rows.pop(row_id, None)
    else:
        rows[row_id] = row
