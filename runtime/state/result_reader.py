"""The queries on the results ledger. They read one connection, and may run in any thread."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from runtime.domain.model.results import ItemOrder, ItemResult
from runtime.state.store.database import get_sql

type Sums = dict[str, float]
"""Additive figures, by the names below and by final outcome."""
_CHARGE_SUMS = ("usd", "tokens", "run_count", "unpriced_run_count")
_RESULT_SUMS = (
    *("item_count", "waiting", "working", "seconds_to_pull", "pull_count"),
    *("waiting_seconds", "work_count", "review_rounds", "review_count"),
)
_ORDERS: dict[ItemOrder, str] = {
    "recent": "max(changed_at, charged_at)",
    "cost": "usd",
    "waiting": "waited_seconds + coalesce(:now - waiting_since, 0)",
    "time-to-pull": "seconds_to_pull",
    "review-rounds": "review_rounds",
}


def read_first_time(connection: sqlite3.Connection) -> float | None:
    """Return when the oldest result began, or None if there is none."""
    first_time: float | None = connection.execute(get_sql("first_result_time")).fetchone()[0]
    return first_time


@dataclass(frozen=True)
class ResultReader:
    """Reads the period from `since` up to, but not including, `until`."""

    connection: sqlite3.Connection
    since: float
    until: float
    now: float
    outcome: str = ""
    """Selects the items of `iterate_items`, and those that `item_count` counts."""

    def sum_groups(self) -> dict[tuple[str, str, str], Sums]:
        """Return the sums for each combination of agent, model and repository."""
        groups: dict[tuple[str, str, str], Sums] = defaultdict(dict)
        for name, columns in (("charges_by_group", _CHARGE_SUMS), ("results_by_group", _RESULT_SUMS)):
            for row in self._execute(name):
                groups[row[:3]].update(zip(columns, row[3:], strict=True))
        for agent, model, repository, outcome, count in self._execute("endings_by_group"):
            groups[agent, model, repository][outcome] = count
        return groups

    def sum_interval(self, since: float, until: float) -> Sums:
        """Return the charges and endings from `since` to `until`."""
        row = self.connection.execute(get_sql("interval_figures"), {"since": since, "until": until}).fetchone()
        return dict(zip((*_CHARGE_SUMS, "merged", "completed", "abandoned"), row, strict=True))

    def iterate_items(
        self, order: ItemOrder, offset: int, limit: int | None
    ) -> Iterator[tuple[ItemResult, float, int]]:
        """Yield each result of a page, with its dollars and its unpriced runs within the period."""
        decode_result, decode_spend = msgspec.json.Decoder(ItemResult).decode, msgspec.json.decode
        for document, spend in self._execute("result_page", order, offset=offset, limit=limit or -1):
            usd, unpriced_count = decode_spend(spend)
            yield decode_result(document), usd, int(unpriced_count)

    def _execute(self, name: str, order: ItemOrder = "recent", **parameters: int) -> sqlite3.Cursor:
        statement = get_sql(name).format(is_period_item=get_sql("is_period_item"), order=_ORDERS[order])
        period = {"since": self.since, "until": self.until, "now": self.now, "outcome": self.outcome}
        return self.connection.execute(statement, period | parameters)
