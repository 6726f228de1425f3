"""The report's figures as gauges. They come from the results ledger, so a restart does not reset them."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import anyio
import structlog
from msgspec.structs import replace
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from runtime.control.fleet import Fleet
from runtime.control.report import divide_total, fetch_report, get_known_cost
from runtime.control.report_requests import GetReport
from runtime.control.report_views import Figures, GroupRow, Report
from runtime.control.repository_labels import get_repository_label
from runtime.domain.model.results import ItemOutcome
from runtime.telemetry.metrics import build_gauge

PERIODS = ("24h", "7d", "30d")
MAX_GROUPS = 20
"""The costliest agents, models and repositories that get samples in each period."""
CACHE_SECONDS_PER_ITEM = 0.1
"""A report is cached in proportion to its size, so frequent scrapes take a bounded share of the CPU."""
MIN_CACHE_SECONDS, MAX_CACHE_SECONDS = 1, 300
_TOTAL_GAUGES = {
    "merge_ratio": ("merge_rate", "Merged divided by merged and abandoned."),
    "spend_usd": ("usd", "Dollars spent, whatever became of the work."),
    "unpriced_runs": ("unpriced_run_count", "Runs of unknown cost. Unless it is 0, the costs are lower bounds."),
    "cost_per_merge_usd": ("usd_per_merge", "All spend divided by the merged pull requests."),
    "time_to_pull_request_seconds": ("mean_seconds_to_pull", "The mean time from a claim to its pull request."),
    "waiting_on_people_seconds": ("mean_waiting_seconds", "The mean time that an item waited on people."),
    "review_rounds": ("mean_review_rounds", "The mean number of review rounds."),
}
"""By metric name, the field of `Figures` and the description."""
_GROUP_GAUGES = ("spend_usd", "cost_per_merge_usd")
log = structlog.get_logger()


class ReportGauges(Collector):
    """Await `refresh_reports` before each `collect`."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._lock = fleet, anyio.Lock()
        self._reports: dict[str, Report] = {}
        self._expiry_times = dict.fromkeys(PERIODS, float("-inf"))

    async def refresh_reports(self) -> None:
        """Query each expired period. If the query fails, that period has no samples, and the scrape still succeeds."""
        async with self._lock:
            for period in [period for period in PERIODS if self._expiry_times[period] <= anyio.current_time()]:
                try:
                    report = await fetch_report(self._fleet, GetReport(since=period, interval="week", limit=1))
                except sqlite3.Error as error:
                    log.warning(f"The metrics of the last {period} cannot be read from the results ledger: {error}")
                    self._reports.pop(period, None)
                    seconds: float = MAX_CACHE_SECONDS
                else:
                    self._reports[period] = report
                    seconds = min(max(report.item_count * CACHE_SECONDS_PER_ITEM, MIN_CACHE_SECONDS), MAX_CACHE_SECONDS)
                self._expiry_times[period] = anyio.current_time() + seconds

    def collect(self) -> Iterator[GaugeMetricFamily]:
        totals: dict[tuple[str, ...], Figures] = {(period,): report.totals for period, report in self._reports.items()}
        yield from _build_gauges("report", "period", totals, tuple(_TOTAL_GAUGES))
        incomplete = {(period,): bool(report.incomplete_before) for period, report in self._reports.items()}
        yield build_gauge("report_incomplete", "1 if the state directory may lack results.", "period", incomplete)
        tables = {
            period: {"agent": report.agents, "model": report.models, "repository": self._label_repositories(report)}
            for period, report in self._reports.items()
        }
        for label in ("agent", "model", "repository"):
            groups: dict[tuple[str, ...], Figures] = {
                (period, row.name or "none"): row
                for period, table in tables.items()
                for row in table[label][:MAX_GROUPS]
            }
            yield from _build_gauges(f"report_{label}", f"period {label}", groups, _GROUP_GAUGES)

    def _label_repositories(self, report: Report) -> list[GroupRow]:
        """Return one row for each label, the costliest first."""
        rows_by_label = defaultdict[str, list[GroupRow]](list)
        for row in report.repositories:
            rows_by_label[get_repository_label(self._fleet, row.name)].append(row)
        return sorted((_add_rows(*each) for each in rows_by_label.items()), key=lambda row: -(row.usd or 0))


def _add_rows(name: str, rows: Sequence[GroupRow]) -> GroupRow:
    """Only the outcomes and the figures of `_GROUP_GAUGES` are added."""
    counts = {outcome: sum(getattr(row, outcome) for row in rows) for outcome in get_args(ItemOutcome)}
    usd = get_known_cost(sum(row.usd or 0 for row in rows), sum(row.unpriced_run_count for row in rows))
    usd_per_merge = None if usd is None else divide_total(usd, counts["merged"])
    return replace(rows[0], name=name, usd=usd, usd_per_merge=usd_per_merge, **counts)


def _build_gauges(
    prefix: str, labels: str, rows: Mapping[tuple[str, ...], Figures], names: tuple[str, ...]
) -> Iterator[GaugeMetricFamily]:
    """`rows` is keyed by the values of `labels`. A figure that is None gets no sample."""
    counts = {(*key, outcome): getattr(row, outcome) for key, row in rows.items() for outcome in get_args(ItemOutcome)}
    yield build_gauge(f"{prefix}_outcomes", "Work that ended in the period, or is open.", f"{labels} outcome", counts)
    for name in names:
        field, description = _TOTAL_GAUGES[name]
        values = {key: value for key, row in rows.items() if (value := getattr(row, field)) is not None}
        yield build_gauge(f"{prefix}_{name}", description, labels, values)
