"""The history of an item's labels. See `label_names` for the offers that do not count."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from adapters.forge.payloads import Label
from adapters.trackers.gitlab.api import GitLabApi
from adapters.trackers.gitlab.graphql import Nodes, ProjectNodes, build_global_id
from adapters.trackers.gitlab.ids import build_item_path
from adapters.trackers.gitlab.label_names import LabelNode, NameHistory, NamePeriod, list_periods
from adapters.trackers.gitlab.payloads import User, get_username
from runtime.api import Connection, Event, Http, Item, normalize_name

UNPROVEN_SUFFIX = " (before the label was edited)"
"""Appended to the actor of an event, which then matches no account."""
_LABELS_QUERY = """query Labels($ids: [ID!], $name: String) { projects(ids: $ids, first: 1) { nodes {
  labels(searchTerm: $name, includeAncestorGroups: true, first: 100) {
    nodes { id title createdAt updatedAt } pageInfo { hasNextPage endCursor }
  }
} } }"""


class LabelEvent(Struct, frozen=True):
    created_at: datetime
    action: str | None = None
    user: User | None = None
    label: Label | None = None
    """None if the label was deleted."""

    def to_event(self) -> Event | None:
        if self.label is None or self.action not in ("add", "remove"):
            return None
        actor, position = get_username(self.user), self.created_at.timestamp()
        return Event("labelled" if self.action == "add" else "unlabelled", self.label.name, actor, position)


class _Project(Struct, frozen=True):
    labels: Nodes[LabelNode] | None = None


def get_application_times(rows: Sequence[LabelEvent], name: str) -> dict[int, float]:
    """Return when each label that is called `name` was applied, by id, unless it was removed since."""
    latest = {
        row.label.id: row
        for row in sorted(rows, key=lambda row: row.created_at)
        if row.label and normalize_name(row.label.name) == normalize_name(name)
    }
    return {label_id: row.created_at.timestamp() for label_id, row in latest.items() if row.action == "add"}


def _covers_all(periods: Sequence[NamePeriod], name: str, times: dict[int, float]) -> bool:
    return all(any(each.covers_event(key, name, time) for each in periods) for key, time in times.items())


class LabelEvents(GitLabApi):
    def __init__(self, connection: Connection[Any], http: Http) -> None:
        super().__init__(connection, http)
        self.name_history = NameHistory()

    @property
    def offer_labels(self) -> tuple[str, str]:
        return self.connection.labels.ready, self.connection.labels.claimed

    async def list_label_events(self, item: Item) -> list[Event]:
        rows = await self.list_rows(f"{build_item_path(item.id)}/resource_label_events", LabelEvent)
        unproven_names = {
            normalize_name(name)
            for name in self.offer_labels
            if item.open and item.has(name) and not await self._is_name_proven(name, get_application_times(rows, name))
        }
        return [
            replace(event, actor=event.actor + UNPROVEN_SUFFIX)
            if event.kind == "labelled" and normalize_name(event.value) in unproven_names
            else event
            for event in filter(None, (row.to_event() for row in rows))
        ]

    async def _is_name_proven(self, name: str, times: dict[int, float]) -> bool:
        """Return True if each label of `times` had `name` at its time."""
        if _covers_all(self.name_history.periods, name, times):
            return True
        variables = {"ids": [build_global_id("Project", (await self.get_project()).id)], "name": name}
        data, reply = await self.send_graphql(_LABELS_QUERY, variables, ProjectNodes[_Project])
        labels = [label for project in data.rows if project.labels for label in project.labels.rows]
        matches = [label for label in labels if normalize_name(label.title) == normalize_name(name)]
        self.name_history.add_periods(list_periods(matches, reply.date - reply.took))
        current = list_periods(matches)
        if all(project.labels and project.labels.next_cursor is None for project in data.rows):
            # A moved issue keeps the events of its former project's labels.
            current_ids = {period.label_id for period in current}
            times = {key: time for key, time in times.items() if key in current_ids} or times
        return _covers_all([*self.name_history.periods, *current], name, times)
