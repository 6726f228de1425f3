"""Writes a table of the report as CSV that a spreadsheet opens without running or converting any text."""

import csv
import io
import re
from collections.abc import Iterable
from datetime import datetime, tzinfo

from msgspec.structs import astuple

from runtime.control.views import View

_TIME_COLUMNS = ("started_at", "ended_at", "since", "until")
_NAME_COLUMNS = ("name", "label")
_NEEDS_APOSTROPHE = re.compile(
    r"""\s*[-=+@'\uff1d\uff0b\uff0d\uff20]  # a formula, also with full-width signs; or the apostrophe itself
    | [\t\r\n]
    | [\s($€£.]*\d[-\d\s.,:/%()+e$€£]*(?:[ap]m)?\Z  # a number, a date or a time
    | (?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-\s/]*\d[-\d\s,/]*\Z
    | (?:true|false|\#n/a|\#[a-z/0]+[!?])\Z""",
    re.VERBOSE | re.IGNORECASE,
)


def escape_text(text: str) -> str:
    """Return `text` after an apostrophe if a spreadsheet would read it as a formula, a number or a date."""
    return f"'{text}" if _NEEDS_APOSTROPHE.match(text) else text


def format_csv[Row: View](row_type: type[Row], rows: Iterable[Row], zone: tzinfo | None) -> bytes:
    """Return UTF-8 with a byte order mark, without which Excel assumes another encoding. None is an empty cell."""
    names = row_type.__struct_fields__
    indexes = sorted(range(len(names)), key=lambda index: names[index] not in _NAME_COLUMNS)
    time_indexes = [index for index, name in enumerate(names) if name in _TIME_COLUMNS]
    file = io.TextIOWrapper(buffer := io.BytesIO(), encoding="utf-8-sig", newline="")
    # Quoting all text keeps it in one cell also where the separator is a semicolon.
    writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
    writer.writerow(names[index] for index in indexes)
    for row in rows:
        cells = [
            escape_text(cell) if type(cell) is str else round(cell, 6) if type(cell) is float else cell
            for cell in astuple(row)
        ]
        for index in time_indexes:
            if isinstance(timestamp := cells[index], int | float):
                cells[index] = datetime.fromtimestamp(timestamp, zone).isoformat(" ", "seconds")[:19]
        writer.writerow([cells[index] for index in indexes])
    file.flush()
    return buffer.getvalue()
