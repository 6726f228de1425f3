"""The queries of the results ledger. See `requests` for the conventions."""

from typing import Literal

from runtime.control.requests import Limit, Name, Offset, Query
from runtime.domain.model.results import ItemOrder, ItemOutcome

ReportTable = Literal["items", "agents", "models", "repositories", "trend"]


class ReportQuery(Query, frozen=True):
    since: Name = "24h"
    """A duration before now, `today`, `yesterday`, `all`, an ISO 8601 date or time, or a Unix time after `@`."""
    until: Name = ""
    """Like `since`. A day is included, and empty means now."""
    time_zone: Name = ""
    """An IANA name such as `Europe/Berlin`, or an offset such as `+02:00`. Empty means the fleet's own."""
    interval: Literal["", "hour", "day", "week"] = ""
    """Of the trend. Empty selects one that suits the period."""
    outcome: ItemOutcome | Literal[""] = ""
    """Selects items. It changes no other figure."""
    sort: ItemOrder = "recent"
    """The highest value is first."""

    @property
    def is_all_time(self) -> bool:
        return self.since.strip().lower() == "all"


class GetReport(ReportQuery, frozen=True, tag="report"):
    offset: Offset = 0
    limit: Limit = 50


class ExportReport(ReportQuery, frozen=True, tag="report.csv"):
    """One whole table of the report. The response is a CSV file, not JSON."""

    table: ReportTable = "items"
