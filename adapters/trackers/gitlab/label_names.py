"""Proves which name a label had when it was applied.

A label event shows the label's current name, and Planners and Reporters can rename a label. GitLab records no rename:
it only moves the label's `updatedAt`, as a new colour does. So each read of a label proves its name from `updatedAt`
until that read, and an offer counts only if it lies in such a period.
"""

from collections.abc import Iterable
from datetime import datetime
from math import inf

from msgspec import Struct

from adapters.trackers.gitlab.graphql import parse_global_id
from runtime.api import normalize_name

MAX_PERIODS = 500
REPLICA_LAG = 5


class LabelNode(Struct, frozen=True, rename="camel"):
    title: str
    id: str | None = None
    created_at: datetime | None = None
    updated_at: datetime | None = None


class NamePeriod(Struct, frozen=True, array_like=True):
    """A time span in which the label `label_id` had the normalized `name`."""

    label_id: int
    name: str
    start: float
    end: float

    def covers_event(self, label_id: int, name: str, time: float) -> bool:
        return (self.label_id, self.name) == (label_id, normalize_name(name)) and self.start <= time <= self.end


def list_periods(labels: Iterable[LabelNode], read_at: float = inf) -> list[NamePeriod]:
    """GraphQL truncates times to seconds, so an edited label's period starts a second after its `updatedAt`."""
    return [
        NamePeriod(
            parse_global_id(label.id),
            normalize_name(label.title),
            label.updated_at.timestamp() + (0 if label.updated_at == label.created_at else 1),
            read_at - REPLICA_LAG,
        )
        for label in labels
        if label.id and label.updated_at
    ]


class NameHistory:
    """The periods that were last read. The projects of an organisation share it, and the feed's cursor stores it."""

    def __init__(self) -> None:
        self.periods: list[NamePeriod] = []

    def add_periods(self, periods: Iterable[NamePeriod]) -> None:
        ordered = sorted((*self.periods, *periods), key=lambda period: period.end)
        longest = {(period.label_id, period.name, period.start): period for period in ordered}
        self.periods = sorted(longest.values(), key=lambda period: period.end)[-MAX_PERIODS:]
