"""The cached labels and workflow states of the team."""

from collections.abc import Iterable, Mapping, Sequence

import anyio

from adapters.trackers.linear.options import Options
from adapters.trackers.linear.payloads import PAGING, Issue, Label, Payload, State
from adapters.trackers.linear.scope import ScopedApi
from runtime.api import Connection, Item, Labels, Rejected, SettingsError, normalize_name

MAX_AGE = 600
"""Seconds until the labels are read again. A label rename changes no issue, so the feed does not show it."""

_LABELS = f"""query Labels($team: ID!, $after: String) {{
  found: issueLabels(
    first: 250, after: $after, includeArchived: true,
    filter: {{or: [{{team: {{null: true}}}}, {{team: {{id: {{eq: $team}}}}}}]}}
  ) {{ nodes {{ id name isGroup archivedAt parent {{ id name }} }} {PAGING} }}
}}"""
_STATES = f"""query States($team: ID!, $after: String) {{
  found: workflowStates(first: 100, after: $after, filter: {{team: {{id: {{eq: $team}}}}}}) {{
    nodes {{ id name type position }} {PAGING}
  }}
}}"""
_CREATE_LABEL = (
    "mutation CreateLabel($input: IssueLabelCreateInput!) { found: issueLabelCreate(input: $input) { success } }"
)


class LabelIndex:
    """Maps label names to ids and back. A group's child has both the names `group/child` and `child`.

    A protocol label has only its configured name, so that no alias can bypass a rule about it.
    """

    def __init__(self, labels: Sequence[Label], protocol_labels: Labels) -> None:
        self.protocol_labels = protocol_labels
        self.labels = {label.id: label for label in labels if not label.is_group}
        self._protocol_names = set(map(normalize_name, protocol_labels.by_key().values()))
        self.names = {label.id: self._get_aliases(label) for label in self.labels.values()}
        self._ids: dict[str, list[str]] = {}
        for label_id, names in self.names.items():
            for name in names:
                self._ids.setdefault(normalize_name(name), []).append(label_id)

    def _get_aliases(self, label: Label) -> list[str]:
        names = [f"{label.parent.name}/{label.name}", label.name] if label.parent else [label.name]
        return [name for name in names if normalize_name(name) in self._protocol_names][:1] or names

    def get_ids(self, name: str) -> list[str]:
        return self._ids.get(normalize_name(name), [])

    def find_active_id(self, name: str) -> str | None:
        return next((each for each in self.get_ids(name) if not self.labels[each].archived_at), None)

    def list_names(self, ids: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for each in ids for name in self.names.get(each, ())))

    def list_groups(self, name: str) -> set[str]:
        labels = (self.labels[each] for each in self.get_ids(name))
        return {label.parent.name for label in labels if label.parent and not label.archived_at}

    def is_assignable(self, label_id: str) -> bool:
        """Return True if `label_id` is known, is not a protocol label, and shares no exclusive group with one."""
        label = self.labels.get(label_id)
        if label is None or normalize_name(self.names[label_id][0]) in self._protocol_names:
            return False
        return not (label.parent and any(label.parent.name in self.list_groups(name) for name in self._protocol_names))

    def find_conflict(self, extra: Sequence[str]) -> tuple[str, str, str] | None:
        """Return a protocol label's key, a label that must coexist with it, and the group that holds both, or None."""
        priorities, names = set(map(normalize_name, self.protocol_labels.priorities)), self.protocol_labels.by_key()
        for key, name in names.items():
            alternatives = priorities if normalize_name(name) in priorities else {normalize_name(name)}
            for other in (*names.values(), *extra):
                shared_groups = self.list_groups(name) & self.list_groups(other)
                if shared_groups and normalize_name(other) not in alternatives:
                    return key, other, min(shared_groups)
        return None


class Catalog(ScopedApi):
    def __init__(self, connection: Connection[Options]) -> None:
        super().__init__(connection)
        self._index: LabelIndex | None = None
        self._read_at = 0.0
        self._unknown_ids: set[str] = set()
        self._states: list[State] = []
        self._index_lock = anyio.Lock()

    async def get_label_index(self, refresh: bool = False) -> LabelIndex:
        if self._index is not None and not refresh:
            return self._index
        # Serialized, so that an older result never replaces a newer one.
        async with self._index_lock:
            if self._index is None or refresh:
                labels = await self.request_all(_LABELS, {"team": (await self.get_scope()).team}, Label)
                self._index, self._read_at = LabelIndex(labels, self.connection.labels), anyio.current_time()
            return self._index

    async def get_states(self, refresh: bool = False) -> list[State]:
        """Return the workflow states in board order."""
        if refresh or not self._states:
            states = await self.request_all(_STATES, {"team": (await self.get_scope()).team}, State)
            self._states = sorted(states, key=lambda state: state.position)
        return self._states

    async def get_tracking_label_ids(self) -> list[str]:
        return (await self.get_label_index()).get_ids(self.connection.labels.tracking)

    async def list_label_ids(self) -> Mapping[str, Sequence[str]]:
        index = await self.get_label_index(refresh=True)
        active_ids = [label.id for label in index.labels.values() if not label.archived_at]
        ids: dict[str, list[str]] = {}
        for label_id in active_ids:
            for name in index.names[label_id]:
                ids.setdefault(normalize_name(name), []).append(label_id)
        return ids

    async def convert_issues(self, issues: Sequence[Issue]) -> list[Item]:
        """Return the items for the `issues` that are in scope."""
        if not issues:
            return []
        scope, index = await self.get_scope(), await self.get_label_index()
        used_ids = {each for issue in issues if issue.team.id == scope.team for each in issue.label_ids}
        unknown = used_ids - index.names.keys() - self._unknown_ids
        if unknown or anyio.current_time() - self._read_at > MAX_AGE:
            index = await self.get_label_index(refresh=True)
            self._unknown_ids |= unknown - index.names.keys()
        tracking_ids = await self.get_tracking_label_ids()
        return [
            issue.to_item(index.list_names(issue.label_ids)) for issue in issues if scope.contains(issue, tracking_ids)
        ]

    async def prepare_labels(self, extra: Sequence[str], create: bool) -> Sequence[str]:
        missing = await self._list_missing_labels(extra)
        if not missing or not create or self.connection.read_only:
            return missing
        team = (await self.get_scope()).team
        last_error = None
        for name in missing:
            try:
                await self.request_one(_CREATE_LABEL, {"input": {"name": name, "teamId": team}}, Payload, write=True)
            except Rejected as error:  # harmless if another fleet created it first
                last_error = error
        if missing := await self._list_missing_labels(extra):
            raise SettingsError(
                f"The label {missing[0]!r} could not be created: add it in Linear, "
                f"or rename it under trackers.{self.connection.name}.labels. {last_error or ''}".rstrip()
            )
        return []

    async def _list_missing_labels(self, extra: Sequence[str]) -> list[str]:
        index, names = await self.get_label_index(refresh=True), self.connection.labels.by_key()
        if conflict := index.find_conflict(extra):
            key, other, group = conflict
            raise self.make_settings_error(
                f"labels.{key}",
                f"names {names[key]!r}, which cannot share an issue with {other!r}, as both are in the label group "
                f"{group!r}: rename it, or take them out of the group.",
            )
        missing = (name for name in (*names.values(), *extra) if not index.find_active_id(name))
        return list({normalize_name(name): name.strip() for name in missing}.values())
