"""Reads one issue's timeline, comments and blockers."""

from collections.abc import Sequence

from msgspec.structs import replace

from adapters.forge.payloads import Issue, Label, decode_rows
from adapters.forge.repository import parse_number
from adapters.trackers.forgejo.api import ForgejoApi
from adapters.trackers.forgejo.payloads import TimelineEntry
from runtime.api import Item, Thread


def matches_timeline(item: Item, timeline: Sequence[TimelineEntry]) -> bool:
    """Return True if replaying `timeline` gives the labels, assignees, state and title of `item`.

    Timestamps cannot show whether `item` is stale: they are whole seconds, and a change is often in the same second.
    """
    labels: dict[int, str] = {}
    assignees: dict[str, bool] = {}
    is_open, title = True, item.title
    for entry in timeline:
        match entry:
            case TimelineEntry(type="label", label=Label() as label, body="1"):
                labels[label.id] = label.name
            case TimelineEntry(type="label", label=Label() as label):
                labels.pop(label.id, None)
            case TimelineEntry(type="assignees") if entry.assignee:
                assignees[entry.assignee.login] = not entry.removed_assignee
            case TimelineEntry(type="close" | "reopen"):
                is_open = entry.type == "reopen"
            case TimelineEntry(type="change_title"):
                title = entry.new_title
    replayed = set(labels.values()), {login for login, assigned in assignees.items() if assigned}, is_open, title
    return replayed == (set(item.labels), set(item.assignees), item.open, item.title)


class Threads(ForgejoApi):
    _has_unpaged_timelines = False

    async def get_timeline(self, item_id: str) -> list[TimelineEntry]:
        target = f"issues/{parse_number(item_id)}"
        # Gitea ignores `limit` without `page`. A reply with more than one entry proves that this server does too.
        entries = decode_rows(await self.request_repo("GET", f"{target}/timeline", params={"limit": 1}), TimelineEntry)
        if len(entries) > 1:
            self._has_unpaged_timelines = True
        elif not self._has_unpaged_timelines:
            # Pages can shift, and claim elections need every comment, so comments come from their unpaginated list.
            entries = await self.list_rows(f"{target}/timeline", TimelineEntry, has_short_pages=True)
            entries = [entry for entry in entries if entry.type != "comment"]
            entries += decode_rows(await self.request_repo("GET", f"{target}/comments"), TimelineEntry)
        return sorted({entry.id: entry for entry in entries}.values(), key=lambda entry: entry.id)

    async def read(self, item: Item) -> Thread:
        timeline = await self.get_timeline(item.id)
        # Editing the body adds no timeline entry. The feed reports the edit, but too late for a heartbeat.
        if item.is_pull or item.has(self.connection.labels.tracking) or not matches_timeline(item, timeline):
            _, item = await self.get_issue(item.id)
        has_dependencies = any(entry.type == "add_dependency" for entry in timeline)
        blockers = tuple(await self.blockers(item.id)) if has_dependencies else ()
        comments = tuple(entry.to_comment(item.id) for entry in timeline if entry.type == "comment")
        events = tuple(filter(None, map(TimelineEntry.to_event, timeline)))
        return Thread(replace(item, blocked_by=blockers, comment_count=len(comments)), comments, events)

    async def list_blocking_issues(self, item_id: str) -> Sequence[Issue]:
        issues = await super().list_blocking_issues(item_id)
        if not all(self.is_own_repo(issue.repo_name) for issue in issues):
            await self.get_repository()  # the other repository may be this one, renamed
        return issues
