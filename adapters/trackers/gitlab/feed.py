"""The change feed of one project or of many. See `probe` for how changes are found.

A call does the first of these that has work: one page of a first listing, a batch of changed items, or a probe.
"""

from collections.abc import Mapping, Sequence
from math import inf

from adapters.forge.failures import ReadFailures
from adapters.trackers.gitlab.cursor import Cursor, PendingRead, decode_cursor
from adapters.trackers.gitlab.errors import ConfidentialIssue
from adapters.trackers.gitlab.graphql import compute_digest
from adapters.trackers.gitlab.items import TOUCH_INTERVAL
from adapters.trackers.gitlab.label_names import list_periods
from adapters.trackers.gitlab.listings import Listing, plan_listings, read_listing_page
from adapters.trackers.gitlab.payloads import Issue
from adapters.trackers.gitlab.probe import Probe, Scope, Sighting, pack_scopes
from adapters.trackers.gitlab.source import ProjectSource, ServedProject
from runtime.api import (
    COORDINATION_ID,
    Changes,
    Comment,
    Item,
    NotFound,
    Rejected,
    Unavailable,
    build_item_id,
    normalize_name,
)

WINDOW = TOUCH_INTERVAL + 59
"""How far a probe reaches behind the last one. The rest allows for a slow transaction or a lagging database replica."""
CATCH_UP_SECONDS = 3600
"""How long a project may have been new, moved or hidden before the list of projects shows it."""
GROUP_RETRY_INTERVAL = 3600
MAX_READS_PER_PAGE = 25


class ChangeFeed:
    def __init__(self, source: ProjectSource) -> None:
        self._source, self._connection = source, source.connection
        self._failures = ReadFailures(self._connection)
        self._unreadable_groups: dict[str, float] = {}
        """When each was refused. It may be a user's namespace, or a group of which only some projects are shared."""

    async def read_changes(self, cursor_text: str | None) -> Changes:
        cursor = decode_cursor(cursor_text)
        if cursor is None or not (cursor.listings or cursor.pending):
            await self._source.refresh_projects()
        projects = await self._source.list_projects()
        cursor = cursor or Cursor(time=self._source.coordination.http.now())
        self._source.coordination.name_history.add_periods(cursor.label_periods)
        await self._track_projects(cursor, projects)
        if cursor.listings:
            return Changes(items=await self._read_next_listing(cursor, projects), cursor=cursor.encode(), more=True)
        if not cursor.pending:
            await self._probe_projects(cursor, projects)
        return await self._read_pending(cursor, {project.repository_id for project in projects})

    async def list_open_items(self) -> Sequence[Item]:
        projects = await self._source.list_projects()
        # The core fetches each item that is missing here, so a project that fails loses nothing.
        cursor = Cursor(time=0, listings=self._plan_listings(projects, ()))
        items: dict[str, Item] = {}
        while cursor.listings:
            items |= {item.id: item for item in await self._read_next_listing(cursor, projects)}
        return list(items.values())

    async def _track_projects(self, cursor: Cursor, projects: Sequence[ServedProject]) -> None:
        """Queue the listings of new projects, and mark those whose changes a probe may have missed."""
        served = {project.repository_id: project.namespace for project in projects}
        self._failures.retain(set(served))
        if is_first := not cursor.projects:
            new = list(projects)
        else:
            for key in cursor.projects.keys() | served.keys():
                if cursor.projects.get(key) != served.get(key):
                    cursor.mark_behind(key, cursor.time - CATCH_UP_SECONDS)
            new = [each._replace(group="") for each in projects if each.repository_id not in cursor.projects]
            new = [each for each in new if not self._failures.is_paused(each.repository_id)]
        if new:
            cursor.listings += self._plan_listings(new, await self._list_tracking_labels())
        listed = served if is_first else cursor.projects.keys() | {each.repository_id for each in new}
        cursor.projects |= {key: namespace for key, namespace in served.items() if key in listed}

    async def _list_tracking_labels(self) -> list[str]:
        """The filter is case-sensitive, so each spelling is listed."""
        name = self._connection.labels.tracking
        labels = (await self._source.coordination.get_labels()).get(normalize_name(name), ())
        return sorted({label.name for label in labels}) or [name]

    def _is_readable_group(self, group: str) -> bool:
        return bool(group) and self._connection.now() - self._unreadable_groups.get(group, -inf) > GROUP_RETRY_INTERVAL

    def _plan_listings(self, projects: Sequence[ServedProject], closed_labels: Sequence[str]) -> list[Listing]:
        keys = [
            (each.group, "") if self._is_readable_group(each.group) else ("", each.repository_id) for each in projects
        ]
        return [listing for key in dict.fromkeys(keys) for listing in plan_listings(*key, closed_labels)]

    async def _read_next_listing(self, cursor: Cursor, projects: Sequence[ServedProject]) -> list[Item]:
        listing = cursor.listings.pop(0)
        if listing.group:
            try:
                return await self._read_listing(cursor, listing, projects)
            except Rejected:
                self._unreadable_groups[listing.group] = self._connection.now()
                members = [each.repository_id for each in projects if each.group == listing.group]
                cursor.listings += [Listing(listing.collection, "", key, listing.closed_label) for key in members]
                return []
        if not self._failures.is_paused(listing.repository_id):
            with self._failures.isolate(listing.repository_id):
                return await self._read_listing(cursor, listing, projects)
        cursor.projects.pop(listing.repository_id, None)  # it is listed again after the pause
        return []

    async def _read_listing(self, cursor: Cursor, listing: Listing, projects: Sequence[ServedProject]) -> list[Item]:
        reader, _ = await self._source.route_project(listing.repository_id)
        page = await read_listing_page(reader, listing)
        repository_ids = {project.server_id: project.repository_id for project in projects}
        rows = [
            (issuable, raw, *await self._source.route_project(repository_id))
            for issuable, raw in page.rows
            if (repository_id := repository_ids.get(issuable.project_id or 0)) is not None
        ]
        issues = [each for each, _, client, _ in rows if isinstance(each, Issue) and client.needs_editors(each)]
        nodes, items = await reader.fetch_issue_nodes(issues, listing.group), []
        for issuable, raw, client, qualifier in rows:
            if item := await client.convert_issuable(issuable, raw, page.read_at, nodes.get(issuable.key)):
                items.append(qualifier.qualify_item(item) if qualifier else item)
        cursor.listings[:0] = filter(None, [page.next_listing])
        return items

    def _plan_scopes(self, projects: Sequence[ServedProject]) -> list[Scope]:
        """Where the selected groups and projects need several queries, their top-level groups may need fewer."""

        def pack_by_group(groups: Sequence[str]) -> list[Scope]:
            pairs = list(zip(projects, groups, strict=True))
            project_ids = [project.server_id for project, group in pairs if not self._is_readable_group(group)]
            return pack_scopes(sorted(filter(self._is_readable_group, set(groups))), project_ids)

        selected = pack_by_group([project.group for project in projects])
        return min(selected, pack_by_group([project.namespace.partition("/")[0] for project in projects]), key=len)

    async def _run_probe(self, projects: Sequence[ServedProject], since: float) -> tuple[Probe, list[ServedProject]]:
        """Return the probe, and those of `projects` that it covers."""
        probe, scopes = Probe(self._source.coordination, since), self._plan_scopes(projects)
        for scope in scopes:
            await probe.read_scope(scope)
        if refused := {group for scope in scopes for group in scope.groups} - probe.read_groups:
            self._unreadable_groups |= dict.fromkeys(refused, self._connection.now())
            return await self._run_probe(projects, since)
        named_ids = {key for scope in scopes for key in scope.project_ids}
        if probe.read_groups <= {project.group for project in projects}:
            await self._source.discover_projects({each.project_id for each in probe.sightings} - named_ids)
        return probe, [each for each in projects if each.server_id not in named_ids - probe.read_project_ids]

    async def _probe_projects(self, cursor: Cursor, projects: Sequence[ServedProject]) -> None:
        """Queue the changed items. A project that is behind has a probe of its own, which reaches further back."""
        active = [each for each in projects if not self._failures.is_paused(each.repository_id)]
        delayed = [each._replace(group="", namespace="") for each in active if each.repository_id in cursor.behind]
        digests, cursor.digests, start_times = cursor.digests, {}, []
        since_by_id = {each.repository_id: cursor.behind.get(each.repository_id, cursor.time) for each in projects}
        for batch in filter(None, ([each for each in active if each.repository_id not in cursor.behind], delayed)):
            since = min(since_by_id[each.repository_id] for each in batch) - WINDOW
            probe, covered = await self._run_probe(batch, since)
            start_times.append(probe.started_at or cursor.time)
            self._record_label_names(cursor, probe)
            repository_ids = {each.server_id: each.repository_id for each in covered}
            for sighting in probe.sightings:
                if (repository_id := repository_ids.get(sighting.project_id)) is not None:
                    item_id = build_item_id(sighting.item_id, repository_id)
                    cursor.digests[item_id] = digests.get(item_id, ("", ""))
                    if cursor.digests[item_id] != sighting.digests:
                        cursor.pending.append(PendingRead(repository_id, since, sighting))
            for repository_id in repository_ids.values():
                del since_by_id[repository_id]
                cursor.behind.pop(repository_id, None)
        cursor.time = min(start_times, default=cursor.time)
        for repository_id, since in since_by_id.items():
            cursor.mark_behind(repository_id, since)
        self._failures.retain(since_by_id.keys() | {pending.repository_id for pending in cursor.pending})
        await self._report_missing_projects(list(since_by_id))

    def _record_label_names(self, cursor: Cursor, probe: Probe) -> None:
        """An offer that a probe has seen still counts after its label gets a new colour."""
        client = self._source.coordination
        names = set(map(normalize_name, client.offer_labels))
        periods = list_periods(probe.labels, probe.started_at or 0)
        client.name_history.add_periods(period for period in periods if period.name in names)
        cursor.label_periods = client.name_history.periods

    async def _report_missing_projects(self, repository_ids: Sequence[str]) -> None:
        for repository_id in repository_ids:
            if not self._failures.is_paused(repository_id):
                with self._failures.isolate(repository_id):
                    client, _ = await self._source.route_project(repository_id)
                    await client.get_repository()  # its error is more precise
                    raise Unavailable(f"GraphQL does not show {client.repo_name} to tracker {self._connection.name}.")

    async def _read_pending(self, cursor: Cursor, served_ids: set[str]) -> Changes:
        items, comments, removed = list[Item](), list[Comment](), list[str]()
        batch, cursor.pending = cursor.pending[:MAX_READS_PER_PAGE], cursor.pending[MAX_READS_PER_PAGE:]
        listed: dict[str, dict[str, Item]] = {}
        for pending in batch:
            repository_id = pending.repository_id
            if repository_id in served_ids and not self._failures.is_paused(repository_id):
                with self._failures.isolate(repository_id):
                    if repository_id not in listed:
                        client, _ = await self._source.route_project(repository_id)
                        ids = [each.sighting.item_id for each in batch if each.repository_id == repository_id]
                        listed[repository_id] = await client.fetch_issue_batch(ids)
                    try:
                        item, item_comments = await self._read_item(cursor, pending, listed[repository_id])
                        items.append(item)
                        comments += item_comments
                    except NotFound as error:
                        removed.append(item_id := build_item_id(pending.sighting.item_id, repository_id))
                        if isinstance(error, ConfidentialIssue):  # any other may be missing only from a replica
                            cursor.digests[item_id] = pending.sighting.digests
                    continue
            cursor.mark_behind(repository_id, pending.since + WINDOW)
        unread_ids = served_ids & (cursor.behind.keys() | (served_ids - cursor.projects.keys())) - {COORDINATION_ID}
        return Changes(
            cursor=cursor.encode(),
            items=items,
            comments=comments,
            removed=removed,
            unread_repositories=sorted(unread_ids),
            more=bool(cursor.pending),
            now=self._source.coordination.http.now(),
        )

    async def _read_item(
        self, cursor: Cursor, pending: PendingRead, listed: Mapping[str, Item]
    ) -> tuple[Item, list[Comment]]:
        """A digest is stored only if the reply is as recent as the probe, which another replica may have answered."""
        sighting, (client, qualifier) = pending.sighting, await self._source.route_project(pending.repository_id)
        item_id = build_item_id(sighting.item_id, pending.repository_id)
        item = listed.get(sighting.item_id) or await client.get_item(sighting.item_id)
        comments, are_notes_current = [], True
        has_recent_notes = sighting.has_unseen_notes or sighting.latest_note_at >= int(pending.since)
        if has_recent_notes and cursor.digests.get(item_id, ("", ""))[1] != sighting.notes_digest:
            notes = await client.list_notes(item.id, int(pending.since))
            comments = await client.convert_notes(item.id, [note for note in notes if note.is_conversation])
            latest_at = max((note.updated_at.timestamp() for note in notes), default=int(pending.since) - 1)
            are_notes_current = latest_at >= sighting.latest_note_at
        cursor.digests[item_id] = (
            sighting.fields_digest if _is_item_current(item, sighting) else "",
            sighting.notes_digest if are_notes_current else "",
        )
        if qualifier:
            return qualifier.qualify_item(item), list(map(qualifier.qualify_comment, comments))
        return item, comments


def _is_item_current(item: Item, sighting: Sighting) -> bool:
    metadata_digest = compute_digest(sorted(item.labels), sorted(item.assignees))
    return item.updated_at >= sighting.updated_at and metadata_digest == sighting.metadata_digest
