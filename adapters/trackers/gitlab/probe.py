"""Finds the items that changed, in many projects, with one GraphQL query.

No REST route lists notes across items, and the events API omits edits. `updated_at` is not enough either: a note, an
edit of one, a label or an assignee moves it only if it is over a minute old. So an item that changed at some time has
an `updated_at` of at most a minute earlier. The probe reads each item of that window with its latest notes, and its
digests show which of them really changed.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import batched
from typing import NamedTuple

from msgspec import Struct

from adapters.trackers.gitlab.api import GitLabApi
from adapters.trackers.gitlab.graphql import Nodes, build_global_id, compute_digest, format_time, parse_global_id
from adapters.trackers.gitlab.ids import build_pull_id
from adapters.trackers.gitlab.items import TOUCH_INTERVAL
from adapters.trackers.gitlab.label_names import LabelNode
from runtime.api import MAX_PAGES

# GitLab refuses a query whose complexity exceeds 250. A group costs at most 110, and n projects 112 + 1.12 n.
MAX_GROUPS = 2
MAX_PROJECTS = 100
MAX_PROJECTS_WITH_GROUP = 20
_ITEM_FIELDS = (
    "nodes { iid projectId updatedAt title state description labels { nodes { %s } } "
    "assignees { nodes { username } } notes(filter: %s, last: 30) { nodes { id updatedAt body } "
    "pageInfo { hasPreviousPage } } } pageInfo { hasNextPage endCursor }"
)
_LABEL_FIELDS = "id title createdAt updatedAt"
# An approval shows only as a system note.
_CONTAINER_FIELDS = (
    f"issues(%(filter)s, first: 50, after: $issuesAfter) "
    f"{{ {_ITEM_FIELDS % (_LABEL_FIELDS, 'ONLY_COMMENTS')} }} "
    f"mergeRequests(%(filter)s, first: 50, after: $mergeRequestsAfter) {{ {_ITEM_FIELDS % ('title', 'ALL_NOTES')} }}"
)


class Scope(NamedTuple):
    """What one query covers."""

    groups: Sequence[str] = ()
    project_ids: Sequence[int] = ()


def pack_scopes(groups: Sequence[str], project_ids: Sequence[int]) -> list[Scope]:
    """Return the fewest scopes that cover `groups` and `project_ids`."""
    scopes = [Scope(groups=batch) for batch in batched(groups, MAX_GROUPS, strict=False)]
    if scopes and len(scopes[-1].groups) < MAX_GROUPS:
        scopes[-1] = Scope(scopes[-1].groups, project_ids[:MAX_PROJECTS_WITH_GROUP])
        project_ids = project_ids[MAX_PROJECTS_WITH_GROUP:]
    return scopes + [Scope(project_ids=batch) for batch in batched(project_ids, MAX_PROJECTS, strict=False)]


def build_query(scope: Scope) -> str:
    parameters, fields = ["$since: Time", "$issuesAfter: String", "$mergeRequestsAfter: String"], []
    for index in range(len(scope.groups)):
        parameters.append(f"$group{index}: ID!")
        selection = _CONTAINER_FIELDS % {"filter": "includeSubgroups: true, updatedAfter: $since"}
        fields.append(f"group{index}: group(fullPath: $group{index}) {{ {selection} }}")
    if scope.project_ids:
        parameters.append("$ids: [ID!]")
        selection = _CONTAINER_FIELDS % {"filter": "updatedAfter: $since"}
        fields.append(f"projects(ids: $ids, first: {len(scope.project_ids)}) {{ nodes {{ id {selection} }} }}")
    return f"query Changes({', '.join(parameters)}) {{ {' '.join(fields)} }}"


class _Assignee(Struct, frozen=True):
    username: str


class _Note(Struct, frozen=True, rename="camel"):
    id: str
    updated_at: datetime
    body: str


class Sighting(Struct, frozen=True, array_like=True):
    """An item as the probe saw it."""

    project_id: int
    item_id: str
    updated_at: float
    fields_digest: str
    metadata_digest: str
    """Of the labels and assignees, which a REST reply can be compared with."""
    notes_digest: str
    latest_note_at: float
    has_unseen_notes: bool

    @property
    def digests(self) -> tuple[str, str]:
        return self.fields_digest, self.notes_digest


class _ItemNode(Struct, frozen=True, rename="camel"):
    iid: str
    updated_at: datetime
    title: str
    state: str
    notes: Nodes[_Note]
    project_id: int | None = None
    description: str | None = None
    labels: Nodes[LabelNode] | None = None
    assignees: Nodes[_Assignee] | None = None

    def to_sighting(self, project_id: int, is_pull: bool, now: float) -> Sighting:
        """An edit of an unseen note may show in no field. So their digest also changes once the minute is over."""
        updated_at, notes, has_unseen = (
            self.updated_at.timestamp(),
            self.notes.rows,
            self.notes.page_info.has_previous_page,
        )
        labels = sorted({label.title for label in (self.labels or Nodes()).rows})
        assignees = sorted(user.username for user in (self.assignees or Nodes()).rows)
        return Sighting(
            project_id=project_id,
            item_id=build_pull_id(self.iid) if is_pull else self.iid,
            updated_at=updated_at,
            fields_digest=compute_digest(updated_at, self.title, self.state, self.description, labels, assignees),
            metadata_digest=compute_digest(labels, assignees),
            notes_digest=compute_digest(notes, has_unseen and (updated_at, now > updated_at + TOUCH_INTERVAL)),
            latest_note_at=max((note.updated_at.timestamp() for note in notes), default=0),
            has_unseen_notes=has_unseen,
        )


class _Container(Struct, frozen=True, rename="camel"):
    id: str = ""
    issues: Nodes[_ItemNode] | None = None
    merge_requests: Nodes[_ItemNode] | None = None


class _Data(Struct, frozen=True):
    group0: _Container | None = None
    group1: _Container | None = None
    projects: Nodes[_Container] | None = None

    def list_containers(self, scope: Scope) -> list[tuple[Scope, _Container]]:
        """Return each group or project that the credential can read, with the scope that has it alone."""
        groups = zip(scope.groups, (self.group0, self.group1), strict=False)
        return [(Scope(groups=[path]), group) for path, group in groups if group] + [
            (Scope(project_ids=[parse_global_id(each.id)]), each) for each in (self.projects or Nodes()).rows
        ]


class Probe:
    """One reading of the items that were updated at `since` or later."""

    def __init__(self, api: GitLabApi, since: float) -> None:
        self._api, self._since = api, since
        self.sightings: list[Sighting] = []
        self.labels: set[LabelNode] = set()
        self.read_groups: set[str] = set()
        self.read_project_ids: set[int] = set()
        self.started_at: float | None = None
        """A time, by the server's clock, that is not later than the first query."""

    async def read_scope(self, scope: Scope) -> None:
        for single_scope, container in await self._send_query(scope, {}):
            await self._read_pages(single_scope, container)

    async def _read_pages(self, scope: Scope, container: _Container) -> None:
        """Pages are by key, in the order of creation, so an update moves no row."""
        cursors: dict[str, str] = {}
        for _ in range(MAX_PAGES):
            has_next_page = False
            for name, page in (("issuesAfter", container.issues), ("mergeRequestsAfter", container.merge_requests)):
                if page:
                    self._record_page(page, is_pull=page is container.merge_requests)
                    cursors |= {name: page.page_info.end_cursor} if page.page_info.end_cursor else {}
                    has_next_page |= page.next_cursor is not None
            if not has_next_page:
                self.read_groups.update(scope.groups)
                self.read_project_ids.update(scope.project_ids)
                return
            if not (containers := await self._send_query(scope, cursors)):
                return
            container = containers[0][1]
        raise self._api.build_page_limit_error("changed items")

    def _record_page(self, page: Nodes[_ItemNode], is_pull: bool) -> None:
        now = self.started_at or 0
        self.labels.update(label for node in page.rows if node.labels for label in node.labels.rows)
        self.sightings += [node.to_sighting(node.project_id, is_pull, now) for node in page.rows if node.project_id]

    async def _send_query(self, scope: Scope, cursors: dict[str, str]) -> list[tuple[Scope, _Container]]:
        variables: dict[str, object] = {"since": format_time(self._since), **cursors}
        variables |= {f"group{index}": path for index, path in enumerate(scope.groups)}
        variables |= (
            {"ids": [build_global_id("Project", key) for key in scope.project_ids]} if scope.project_ids else {}
        )
        data, reply = await self._api.send_graphql(build_query(scope), variables, _Data)
        self.started_at = self.started_at or reply.date - reply.took
        return data.list_containers(scope)
