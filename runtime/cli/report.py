"""The `report` command."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from runtime.cli.options import AsJson, FleetFile
from runtime.domain.errors import BoardmateError
lazy from runtime.cli.client import FleetClient
lazy from runtime.cli.report_view import render_report
lazy from runtime.cli.terminal import print_json, print_parts
lazy from runtime.control.report_requests import ExportReport, GetReport
lazy from runtime.control.report_views import CsvFile, Report
lazy from runtime.domain.text.periods import describe_missing_results, parse_time_zone

_LOCAL_TIME_FILE = Path("/etc/localtime")
_TABLES: dict[str, Literal["items", "agents", "models", "repositories", "trend"]] = {
    "item": "items",
    "agent": "agents",
    "model": "models",
    "repository": "repositories",
}


def report(
    since: Annotated[str, typer.Option(help="Such as 24h, 7d, yesterday, 2027-01-31 or all.")] = "24h",
    until: Annotated[str, typer.Option(help="Like --since. A day is included.  [default: now]")] = "",
    by: Annotated[
        Literal["item", "agent", "model", "repository", "hour", "day", "week"],
        typer.Option(case_sensitive=False, help="The rows of the table."),
    ] = "item",
    outcome: Annotated[
        Literal["merged", "completed", "abandoned", "waiting", "working"] | None,
        typer.Option(case_sensitive=False, help="List only these items."),
    ] = None,
    sort: Annotated[
        Literal["recent", "cost", "waiting", "time-to-pull", "review-rounds"],
        typer.Option(case_sensitive=False, help="The order of the items, highest first."),
    ] = "recent",
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=500, help="How many items.")] = 50,
    offset: Annotated[int, typer.Option(min=0, help="How many items to skip.")] = 0,
    time_zone: Annotated[str, typer.Option(help="Such as Europe/Berlin.  [default: this terminal's]")] = "",
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the whole table as CSV.")] = False,
    *,
    fleet: FleetFile,
) -> None:
    """Show what merged, what still waits, and what it cost."""
    if as_json and as_csv:
        raise BoardmateError("Use either --json or --csv, not both.")
    client, time_zone = FleetClient(fleet), time_zone.strip() or find_local_time_zone()
    interval: Literal["", "hour", "day", "week"] = by if by in ("hour", "day", "week") else ""
    query = (since, until, time_zone, interval, outcome or "", sort)
    if as_csv:
        request = ExportReport(*query, table=_TABLES.get(by, "trend"))
        sys.stdout.buffer.write(client.send_request(request, CsvFile).content)
        sys.stdout.buffer.flush()
        if before := client.send_request(GetReport(*query, limit=1), Report).incomplete_before:
            print(describe_missing_results(before, parse_time_zone(time_zone)), file=sys.stderr)
        return
    view = client.send_request(GetReport(*query, offset=offset, limit=limit), Report)
    if as_json:
        print_json(view)
    else:
        print_parts(*render_report(view, _TABLES.get(by, "trend"), offset, parse_time_zone(time_zone)))


def find_local_time_zone() -> str:
    """Return the IANA name of this process's time zone, or its current offset if `TZ` has no such name."""
    variable = os.environ.get("TZ")
    source = str(_LOCAL_TIME_FILE) if variable is None else variable.removeprefix(":")
    name = os.path.realpath(source).partition("/zoneinfo/")[2] if source.startswith("/") else source
    try:
        if name and parse_time_zone(name):
            return name
    except BoardmateError:
        pass
    return "" if variable is None else time.strftime("%z")  # with "", the fleet reads the same file
