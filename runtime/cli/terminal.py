"""Terminal output. All text is printed as plain text, without control codes or markup."""

import json
import sys
import time
from collections.abc import Iterable, Sequence

import msgspec
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from runtime.domain.model.records import Spend
from runtime.domain.text.formatting import normalize_newlines, remove_invisible_characters, truncate_to_line

Row = Sequence[RenderableType]


def create_console() -> Console:
    """Return a console that does not wrap lines when its output is a pipe."""
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 2000)


def print_parts(*parts: RenderableType) -> None:
    console = create_console()
    for line in console.render_lines(Group(*parts), pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in Segment.simplify(line)))
        text.rstrip()
        console.print(text, soft_wrap=True)


def print_json(value: object, indent: int | None = 2) -> None:
    """Print `value` as ASCII, so that it contains no terminal control code."""
    print(json.dumps(msgspec.to_builtins(value), indent=indent).replace("\x7f", "\\u007f"), flush=True)


def render_text(text: str, style: str = "") -> Text:
    return Text(remove_invisible_characters(normalize_newlines(text)).rstrip(), style)


def render_line(text: str, style: str = "", max_bytes: int = 300) -> Text:
    return Text(truncate_to_line(text, max_bytes), style)


def render_section(title: str, rows: Iterable[Row], heading: Sequence[str] = ()) -> list[RenderableType]:
    """Return an indented table of `rows` under `title`, or nothing if there are no rows."""
    table = render_table(rows, heading)
    return [Text(), Text(title, "bold"), Padding(table, (0, 0, 0, 2), expand=False)] if table.row_count else []


def render_table(rows: Iterable[Row], heading: Sequence[str] = ()) -> Table:
    """Return a table in which only the last column wraps."""
    rows = list(rows)
    table = Table(box=None, pad_edge=False, show_header=bool(heading), header_style="dim")
    names = heading or [""] * (len(rows[0]) if rows else 0)
    for number, name in enumerate(names, 1):
        table.add_column(name, no_wrap=number < len(names), overflow="fold")
    for row in rows:
        table.add_row(*(render_line(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def format_age(seconds: float) -> str:
    """Return `seconds` in the largest unit of which there are at least two."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def format_time(timestamp: float) -> str:
    today = time.localtime()[:3] == time.localtime(timestamp)[:3]
    return time.strftime("%H:%M:%S" if today else "%b %d %H:%M", time.localtime(timestamp))


def format_spend(spend: Spend, budget: Spend) -> str:
    return (
        f"${spend.usd:,.2f} of ${budget.usd:,.2f}, {spend.tokens:,} of {budget.tokens:,} tokens, "
        f"{spend.runs:,} of {budget.runs:,} runs, {format_age(spend.seconds)} of {format_age(budget.seconds)}"
    )
