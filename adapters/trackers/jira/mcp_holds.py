"""Keeps a hold in force although Rovo's tools can only replace all of an issue's labels.

A replacement drops a hold that was added since the labels were read. So every replacement, except one that lifts the
hold, also replaces the issue's revision label with a new one. The changelog then identifies a dropped hold to any
instance, at any later time: one change removes the hold and alters the revision label.
"""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from adapters.trackers.jira.edits import JiraWriter
from adapters.trackers.jira.payloads import Issue, list_events
from adapters.trackers.jira.site import IssueEdit
from runtime.api import Change, Event, Item, Thread, TrackerError, normalize_name

REVISION_LABEL = re.compile(r"boardmate-rev-[0-9a-f]{6}")


def build_labels(issue: Issue, edit: IssueEdit, hold: str) -> list[str] | None:
    """Return all labels that `issue` has after `edit`, or None if `edit` changes none."""
    current = list(issue.fields.labels or ())
    labels = list(dict.fromkeys([*(label for label in current if label not in edit.remove_labels), *edit.add_labels]))
    if labels == current:
        return None
    if normalize_name(hold) in map(normalize_name, edit.remove_labels):
        return labels
    others = [label for label in labels if not REVISION_LABEL.fullmatch(label)]
    if issue.fields.status.is_done and others != labels:  # the removal also identifies the write
        return others
    # It is random, so that it also changes if Jira applies a write after the one that repeated it.
    return [*others, f"boardmate-rev-{secrets.token_hex(3)}"]


def find_dropped_hold(events: Sequence[Event], hold: str, account: str) -> Event | None:
    """Return the last event for `hold` if it is a removal by a fleet's replacement. `account` is this fleet's."""
    changes = sorted((e for e in events if e.kind in ("labelled", "unlabelled")), key=lambda event: event.position)
    last = next((event for event in reversed(changes) if normalize_name(event.value) == normalize_name(hold)), None)
    if last is None or last.kind == "labelled":
        return None
    is_own = normalize_name(last.actor) == normalize_name(account)
    revisions = (e for e in changes if (e.position, e.actor) == (last.position, last.actor))
    is_dropped = any(REVISION_LABEL.fullmatch(e.value) and (is_own or e.kind == "labelled") for e in revisions)
    return last if is_dropped else None


class HoldKeeper(JiraWriter):
    def convert_issue(self, issue: Issue) -> Item:
        item = super().convert_issue(issue)
        return replace(item, labels=tuple(label for label in item.labels if not REVISION_LABEL.fullmatch(label)))

    async def read(self, item: Item) -> Thread:
        """Show a dropped hold as present. The fleet may have stopped before it could restore the label."""
        thread, hold = await super().read(item), self.connection.labels.hold
        item = thread.item
        removal = None if item.has(hold) else find_dropped_hold(thread.events, hold, await self.whoami())
        events = tuple(e for e in thread.events if e != removal and not REVISION_LABEL.fullmatch(e.value))
        return replace(thread, item=replace(item, labels=(*item.labels, hold)) if removal else item, events=events)

    async def update(self, item: Item, change: Change) -> Item:
        if not (change.add_labels or change.remove_labels):
            return await super().update(item, change)
        hold = self.connection.labels.hold
        others = tuple(label for label in change.remove_labels if normalize_name(label) != normalize_name(hold))
        try:
            item = await super().update(item, replace(change, remove_labels=others))
        except TrackerError:
            with suppress(TrackerError):  # the labels may have been replaced before the failure
                await self._restore_hold(item)
            raise
        item = await self._restore_hold(item)
        return item if others == change.remove_labels else await super().update(item, Change(remove_labels=(hold,)))

    async def _restore_hold(self, item: Item) -> Item:
        """Add the hold label again if a write dropped it."""
        hold, events = self.connection.labels.hold, list(list_events(await self.site.fetch_history(item.id)))
        if not find_dropped_hold(events, hold, await self.whoami()):
            return item
        await self.site.edit_issue(item.id, IssueEdit({}, add_labels=(hold,)))
        return item if item.has(hold) else replace(item, labels=(*item.labels, hold))
