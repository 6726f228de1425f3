"""Renders a report for a terminal of 80 columns."""

import shutil
import sys
from collections.abc import Sequence
from datetime import tzinfo

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from runtime.cli.terminal import format_age, render_line, render_table
from runtime.control.report_requests import ReportTable
from runtime.control.report_views import GroupRow, PeriodFigures, Report
from runtime.domain.text.formatting import format_count
from runtime.domain.text.periods import describe_missing_results, format_local_time

WIDTH = 80
MAX_NAME_WIDTH = 16
_OUTCOME_STYLES = {"merged": "green", "completed": "green", "abandoned": "red", "waiting": "yellow"}
_PERIOD_HEADING = ("Merged", "Completed", "Abandoned", "Rate", "Cost", "Per merge")


def render_report(report: Report, table: ReportTable, offset: int, zone: tzinfo | None) -> list[RenderableType]:
    """`offset` is that of `report.items`."""
    since, until = (format_local_time(timestamp, zone) for timestamp in (report.since, report.until))
    parts: list[RenderableType] = [render_line(f"{since} to {until} ({report.time_zone})", "bold"), Text()]
    if report.incomplete_before:
        parts.insert(1, Text(describe_missing_results(report.incomplete_before, zone), "yellow"))
    if not report.agents:
        return [*parts, Text("No work is recorded in this period. --since 7d or --since all looks further back.")]
    parts += [render_table(_list_totals(report)), Text()]
    if table == "items":
        parts += _render_items(report, offset)
    elif table == "trend":
        rows = [(row.label, *_format_period_figures(row)) for row in report.trend]
        parts.append(_render_columns((report.interval.capitalize(), *_PERIOD_HEADING), rows, 0))
    else:
        parts += _render_groups(getattr(report, table), table)
    if report.totals.unpriced_run_count or any(row.unpriced_run_count for row in report.items):
        parts += [Text(), Text("+ marks a lower bound: it includes runs whose cost is unknown.", "dim")]
    return parts


def format_cost(usd: float | None, unpriced_run_count: int) -> str:
    if usd is None:
        return "unknown" if unpriced_run_count else "-"
    return ("<$0.01" if 0 < usd < 0.005 else f"${usd:,.2f}") + ("+" if unpriced_run_count else "")


def _list_totals(report: Report) -> list[tuple[str, str]]:
    totals = report.totals
    cost = f"{format_cost(totals.usd, totals.unpriced_run_count)} in {format_count(totals.run_count, 'run')}"
    if totals.unpriced_run_count:
        cost += f", {totals.unpriced_run_count:,} of unknown cost"
    return [
        ("Ended", f"{totals.merged:,} merged, {totals.completed:,} completed, {totals.abandoned:,} abandoned"),
        ("Open", f"{totals.waiting:,} waiting, {totals.working:,} working"),
        ("Merge rate", _format_rate(totals.merge_rate)),
        ("Cost", cost),
        ("Cost per merge", _format_merge_cost(totals)),
        ("Mean time to pull request", _format_seconds(totals.mean_seconds_to_pull)),
        ("Mean wait for people", _format_seconds(totals.mean_waiting_seconds)),
        ("Mean review rounds", _format_rounds(totals.mean_review_rounds)),
    ]


def _render_items(report: Report, offset: int) -> list[RenderableType]:
    if not report.items:
        return [Text(f"No item to list; {report.item_count:,} match.")]
    rows = [
        (
            _truncate_cell(row.item, MAX_NAME_WIDTH),
            Text("replied" if row.kind == "reply" else row.outcome, _OUTCOME_STYLES.get(row.outcome, "")),
            format_cost(row.usd, row.unpriced_run_count),
            _format_seconds(row.seconds_to_pull),
            _format_seconds(row.waiting_seconds or None),
            row.title,
        )
        for row in report.items
    ]
    parts: list[RenderableType] = [_render_columns(("Item", "Outcome", "Cost", "To PR", "Waited", "Title"), rows, 5)]
    if len(rows) < report.item_count:
        end = offset + len(rows)
        hint = f" --offset {end} lists the next, and --csv all." if end < report.item_count else ""
        parts += [Text(), Text(f"Items {offset + 1:,} to {end:,} of {report.item_count:,}.{hint}", "dim")]
    return parts


def _render_groups(groups: Sequence[GroupRow], table: ReportTable) -> list[RenderableType]:
    """The figures need two tables to fit."""
    title, missing_name = {"agents": ("Agent", "(unknown)"), "models": ("Model", "(unknown)")}.get(
        table, ("Repository", "(none)")
    )
    ended = [(row.name or missing_name, *_format_period_figures(row)) for row in groups]
    timed = [
        (
            row.name or missing_name,
            f"{row.waiting:,}",
            f"{row.working:,}",
            _format_seconds(row.mean_seconds_to_pull),
            _format_seconds(row.mean_waiting_seconds),
            _format_rounds(row.mean_review_rounds),
        )
        for row in groups
    ]
    timed_heading = (title, "Waiting", "Working", "To PR", "Waited", "Rounds")
    return [_render_columns((title, *_PERIOD_HEADING), ended, 0), Text(), _render_columns(timed_heading, timed, 0)]


def _render_columns(heading: Sequence[str], rows: Sequence[Sequence[str | Text]], flexible_index: int) -> Table:
    """Truncate the column `flexible_index` so that the table fits in `WIDTH`, or in a wider terminal."""
    cells = [[render_line(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [max(len(name), *(row[index].cell_len for row in cells), 0) for index, name in enumerate(heading)]
    total_width = max(shutil.get_terminal_size().columns if sys.stdout.isatty() else WIDTH, 60)
    available = total_width - sum(widths) + widths[flexible_index] - 2 * (len(heading) - 1)
    for row in cells:
        row[flexible_index].truncate(max(available, 10), overflow="ellipsis")
    table = render_table(cells, heading)
    for index, column in enumerate(table.columns):
        column.justify = "left" if index in (0, flexible_index) or heading[index] == "Outcome" else "right"
    return table


def _truncate_cell(text: str, width: int) -> Text:
    """Keep the end, which has the item's number."""
    cell = render_line(text)
    return cell if len(cell) <= width else Text(f"…{cell.plain[1 - width :]}")


def _format_period_figures(figures: PeriodFigures) -> tuple[str, ...]:
    return (
        *(f"{count:,}" for count in (figures.merged, figures.completed, figures.abandoned)),
        _format_rate(figures.merge_rate),
        format_cost(figures.usd, figures.unpriced_run_count),
        _format_merge_cost(figures),
    )


def _format_merge_cost(figures: PeriodFigures) -> str:
    return format_cost(figures.usd_per_merge, figures.unpriced_run_count) if figures.merged else "-"


def _format_rate(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.0%}"


def _format_seconds(seconds: float | None) -> str:
    return "-" if seconds is None else format_age(seconds)


def _format_rounds(rounds: float | None) -> str:
    return "-" if rounds is None else f"{rounds:.1f}"
