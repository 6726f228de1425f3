"""The stored form of a row: its table's type, its JSON document and its checksum."""

import sqlite3
import zlib
from typing import Any

import msgspec
from msgspec import Struct

from runtime.domain.errors import UnstorableRow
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

TABLE_NAMES: dict[type[Any], str] = {
    Entry: "items",
    Note: "notes",
    ReplyState: "talk",
    RunRecord: "runs",
    Decision: "decisions",
    Cursor: "cursors",
    LastCycle: "cycles",
    InboxEntry: "inbox",
    PendingComment: "pending",
    Write: "outbox",
    FailedWrite: "failed",
    Job: "jobs",
    Spend: "spend",
    ItemAccount: "accounts",
    ItemResult: "results",
    Charge: "charges",
    Ending: "endings",
    ExecutorHealth: "health",
    Nudge: "nudges",
    object: "kv",
}
DECODE_ERRORS = (ValueError, RecursionError)
"""What msgspec raises for a document that is not valid for its type."""
ENCODE_ERRORS = (*DECODE_ERRORS, TypeError, OverflowError)
_SAFE_DEPTH = 900
"""SQLite's JSON functions accept a nesting depth of 1,000."""


class EncodedRow(Struct, array_like=True, gc=False):
    group: str
    id: str
    document: str | None = None
    """None deletes the row."""
    checksum: int | None = None


def compute_checksum(group: str, row_id: str, document: str) -> int:
    return zlib.crc32(f"{group}\0{row_id}\0{document}".encode())


def encode_document(value: object, kind: type[Any]) -> str:
    """Return `value` as JSON. Raise one of `ENCODE_ERRORS` unless that can be decoded as `kind`."""
    data = msgspec.json.encode(value)
    msgspec.json.decode(data, type=kind)  # encoding checks no types, and writes NaN as null
    return data.decode()


def encode_row(connection: sqlite3.Connection, kind: type[Any], group: str, row_id: str, row: object) -> EncodedRow:
    """Raise `UnstorableRow` unless SQLite will accept `row` and it can be decoded as `kind` afterwards."""
    try:
        if "\0" in group + row_id:
            raise ValueError("its key contains a NUL character")
        document = encode_document(row, kind)
        may_be_too_deep = len(document) > 2 * _SAFE_DEPTH and document.count("[") + document.count("{") > _SAFE_DEPTH
        if may_be_too_deep and connection.execute("SELECT json_valid(?)", (document,)).fetchone() != (1,):
            raise ValueError("it is nested too deeply")
        return EncodedRow(group, row_id, document, compute_checksum(group, row_id, document))
    except ENCODE_ERRORS as error:
        key = " ".join(filter(None, (group, row_id)))
        raise UnstorableRow(f"Row {key!r} cannot be stored in the table {TABLE_NAMES[kind]}: {error}") from error
