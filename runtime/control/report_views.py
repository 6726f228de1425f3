"""The response to `GetReport`. Field names are public, and docs/report.md defines each figure.

Times are Unix times. None is a figure that is unknown, or that has nothing to be computed from.
"""

from typing import Literal

from runtime.control.views import View
from runtime.domain.model.results import ItemOutcome
from runtime.domain.model.runs import RunKind


class PeriodFigures(View, frozen=True, kw_only=True):
    """What ended, and what was spent, within a period."""

    merged: int
    completed: int
    abandoned: int
    merge_rate: float | None
    """`merged` divided by `merged + abandoned`."""
    usd: float | None
    """All spend, whatever became of the work. It is a lower bound if `unpriced_run_count` is not 0."""
    usd_per_merge: float | None
    tokens: int
    run_count: int
    unpriced_run_count: int
    """The runs whose cost is unknown."""


class Figures(PeriodFigures, frozen=True, kw_only=True):
    """Adds the figures that are computed from the period's items, as they are now."""

    waiting: int
    working: int
    mean_seconds_to_pull: float | None
    mean_waiting_seconds: float | None
    mean_review_rounds: float | None


class GroupRow(Figures, frozen=True, kw_only=True):
    name: str
    """Of the agent, model or repository. Empty if there is none, or if it is unknown."""


class TrendRow(PeriodFigures, frozen=True, kw_only=True):
    since: float
    until: float
    label: str
    """The start of the interval in the report's time zone: `2027-01-09`, or `2027-01-09 14:00` for an hour."""


class ResultRow(View, frozen=True, kw_only=True):
    item: str
    """The display name, such as `#12` or `BOARD-7`."""
    title: str
    outcome: ItemOutcome
    usd: float | None
    """The item's cost over all time. It is a lower bound if `unpriced_run_count` is not 0."""
    period_usd: float | None
    """The part of `usd` that was spent within the period."""
    unpriced_run_count: int
    run_count: int
    tokens: int
    kind: RunKind
    agent: str
    model: str
    repository: str
    started_at: float
    ended_at: float | None
    merged_count: int
    seconds_to_pull: float | None
    waiting_seconds: float
    review_rounds: int
    key: str
    """Identifies the item in other requests, until `keep` has passed. Empty for scheduled runs."""
    url: str
    pull_url: str


class Report(View, frozen=True, kw_only=True):
    since: float
    until: float
    time_zone: str
    interval: Literal["hour", "day", "week"]
    incomplete_before: float | None = None
    """Set if the period may lack results from before this time, as after the state directory was lost."""
    totals: Figures
    agents: list[GroupRow]
    """The costliest first, like `models` and `repositories`."""
    models: list[GroupRow]
    repositories: list[GroupRow]
    trend: list[TrendRow]
    """Every interval of the period, oldest first."""
    item_count: int
    """The number of items that match the request, of which `items` is one page."""
    items: list[ResultRow]


class CsvFile(View, frozen=True, kw_only=True):
    """The response to `ExportReport`, which HTTP carries as `text/csv`."""

    content: bytes
