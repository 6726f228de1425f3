"""The report: the figures of a period, from the results ledger."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from runtime.control import report_csv
from runtime.control.fleet import Fleet
from runtime.control.report_requests import ExportReport, GetReport, ReportQuery
from runtime.control.report_views import CsvFile, Figures, GroupRow, Report, ResultRow, TrendRow
from runtime.control.result_backfill import backfill_results
from runtime.domain.errors import BoardmateError
from runtime.domain.model.results import ItemResult
from runtime.domain.text import periods
from runtime.domain.text.formatting import mask_secrets
from runtime.state.result_reader import ResultReader, Sums, read_first_time

_GROUP_TABLES = ("agents", "models", "repositories")
"""In the order of the keys of `ResultReader.sum_groups`."""


async def fetch_report(fleet: Fleet, request: GetReport) -> Report:
    report = await fleet.store.run_read(partial(_build_report, request, fleet.now(), fleet.settings.secrets))
    return _mark_if_incomplete(fleet, request, report)


async def fetch_csv(fleet: Fleet, request: ExportReport) -> CsvFile:
    return await fleet.store.run_read(partial(_build_csv, request, fleet.now(), fleet.settings.secrets))


def get_report(fleet: Fleet, request: GetReport) -> Report:
    """For a stopped fleet. It blocks, unlike `fetch_report`."""
    report = _read_snapshot(fleet, partial(_build_report, request, fleet.now(), fleet.settings.secrets))
    return _mark_if_incomplete(fleet, request, report)


def get_csv(fleet: Fleet, request: ExportReport) -> CsvFile:
    """For a stopped fleet. It blocks, unlike `fetch_csv`."""
    return _read_snapshot(fleet, partial(_build_csv, request, fleet.now(), fleet.settings.secrets))


def _mark_if_incomplete(fleet: Fleet, request: GetReport, report: Report) -> Report:
    before = fleet.results.ledger.get_incomplete_before()
    is_incomplete = before and (request.is_all_time or report.since < before)
    return replace(report, incomplete_before=before) if is_incomplete else report


def _read_snapshot[T](fleet: Fleet, read: Callable[[sqlite3.Connection], T]) -> T:
    if not fleet.results.ledger.needs_backfill():
        return read(fleet.store.get_reader())
    backfill_results(fleet)
    with closing(fleet.store.copy_to_memory()) as connection:
        return read(connection)


def _build_report(request: GetReport, now: float, secrets: Collection[str], connection: sqlite3.Connection) -> Report:
    builder = _ReportBuilder(request, now, secrets, connection)
    trend, groups = builder.list_trend(), builder.reader.sum_groups()
    total = _add_sums(groups.values())
    agents, models, repositories = (builder.list_groups(groups, table) for table in _GROUP_TABLES)
    return Report(
        since=builder.reader.since,
        until=builder.reader.until,
        time_zone=str(builder.zone or datetime.fromtimestamp(now).astimezone().tzname()),
        interval=builder.interval,
        totals=Figures(**_compute_figures(total)),
        agents=agents,
        models=models,
        repositories=repositories,
        trend=trend,
        item_count=int(total["item_count"]),
        items=list(builder.iterate_items(request.offset, request.limit)),
    )


def _build_csv(request: ExportReport, now: float, secrets: Collection[str], connection: sqlite3.Connection) -> CsvFile:
    builder = _ReportBuilder(request, now, secrets, connection)
    if request.table == "items":
        text = report_csv.format_csv(ResultRow, builder.iterate_items(0, None), builder.zone)
    elif request.table == "trend":
        text = report_csv.format_csv(TrendRow, builder.list_trend(), builder.zone)
    else:
        rows = builder.list_groups(builder.reader.sum_groups(), request.table)
        text = report_csv.format_csv(GroupRow, rows, builder.zone)
    return CsvFile(content=text)


class _ReportBuilder:
    def __init__(
        self, query: ReportQuery, now: float, secrets: Collection[str], connection: sqlite3.Connection
    ) -> None:
        """Raise `BoardmateError` if the period or the time zone of `query` is not valid."""
        self._query, self.zone = query, periods.parse_time_zone(query.time_zone)
        self._mask = partial(mask_secrets, secrets=secrets)
        until = min(periods.parse_bound("until", query.until.strip() or "now", now, self.zone), now)
        if query.is_all_time:
            since = min(read_first_time(connection) or until, until)
        elif (since := periods.parse_bound("since", query.since, now, self.zone)) > until:
            limit = "in the future" if since > now else f"after until {query.until.strip()!r}"
            raise BoardmateError(f"since {query.since.strip()!r} is {limit}.")
        self.interval = query.interval or periods.select_interval(until - since)
        if until == now:  # so that the period includes what was stored at this instant
            until += 0.001
        self.reader = ResultReader(connection, since, until, now, query.outcome)

    def list_groups(self, groups: Mapping[tuple[str, str, str], Sums], table: str) -> list[GroupRow]:
        by_name, index = defaultdict[str, list[Sums]](list), _GROUP_TABLES.index(table)
        for names, sums in groups.items():
            by_name[names[index]].append(sums)
        rows = (GroupRow(name=self._mask(name), **_compute_figures(_add_sums(sums))) for name, sums in by_name.items())
        return sorted(rows, key=lambda row: (-(row.usd or 0), row.name))

    def list_trend(self) -> list[TrendRow]:
        reader, rows = self.reader, []
        starts = periods.list_interval_starts(reader.since, reader.until, self.interval, self.zone)
        pattern = "%Y-%m-%d %H:%M" if self.interval == "hour" else "%Y-%m-%d"
        for start, until in zip(starts, [*starts[1:], reader.until], strict=False):
            since, label = max(start, reader.since), periods.format_local_time(start, self.zone, pattern)
            figures = _compute_period_figures(_add_sums([reader.sum_interval(since, until)]))
            rows.append(TrendRow(since=since, until=until, label=label, **figures))
        return rows

    def iterate_items(self, offset: int, limit: int | None) -> Iterator[ResultRow]:
        for result, usd, unpriced_count in self.reader.iterate_items(self._query.sort, offset, limit):
            yield self._build_row(result, get_known_cost(usd, unpriced_count))

    def _build_row(self, result: ItemResult, period_usd: float | None) -> ResultRow:
        mask, now = self._mask, self.reader.now
        ended_at = result.changed_at if result.kind == "work" else result.charged_at
        return ResultRow(
            item=result.name,
            title=mask(result.title),
            outcome=result.outcome,
            usd=get_known_cost(result.usd, result.unpriced_run_count),
            period_usd=period_usd,
            unpriced_run_count=result.unpriced_run_count,
            run_count=result.run_count,
            tokens=result.tokens,
            kind=result.kind,
            agent=result.agent,
            model=mask(result.model),
            repository=mask(result.repository),
            started_at=result.started_at,
            ended_at=ended_at if result.has_ended else None,
            merged_count=result.merged_count,
            seconds_to_pull=result.seconds_to_pull,
            waiting_seconds=result.waited_seconds + max(now - (result.waiting_since or now), 0),
            review_rounds=result.review_rounds or 0,
            key="" if result.kind == "scheduled" else result.key,
            url=mask(result.url),
            pull_url=mask(result.pull_url),
        )


def _add_sums(parts: Collection[Sums]) -> Sums:
    """In the result, a missing name is 0."""
    total = defaultdict[str, float](float)
    for sums in parts:
        for name, value in sums.items():
            total[name] += value
    return total


def _compute_period_figures(sums: Sums) -> dict[str, Any]:
    """Return the fields of `PeriodFigures`."""
    usd = get_known_cost(sums["usd"], sums["unpriced_run_count"])
    counts = ("merged", "completed", "abandoned", "tokens", "run_count", "unpriced_run_count")
    return {
        "merge_rate": divide_total(sums["merged"], sums["merged"] + sums["abandoned"]),
        "usd": usd,
        "usd_per_merge": None if usd is None else divide_total(usd, sums["merged"]),
        **{name: int(sums[name]) for name in counts},
    }


def _compute_figures(sums: Sums) -> dict[str, Any]:
    """Return the fields of `Figures`."""
    return {
        **_compute_period_figures(sums),
        "waiting": int(sums["waiting"]),
        "working": int(sums["working"]),
        "mean_seconds_to_pull": divide_total(sums["seconds_to_pull"], sums["pull_count"]),
        "mean_waiting_seconds": divide_total(sums["waiting_seconds"], sums["work_count"]),
        "mean_review_rounds": divide_total(sums["review_rounds"], sums["review_count"]),
    }


def get_known_cost(usd: float, unpriced_run_count: float) -> float | None:
    return None if unpriced_run_count and not usd else round(float(usd), 6)


def divide_total(total: float, count: float) -> float | None:
    return round(total / count, 6) if count else None
