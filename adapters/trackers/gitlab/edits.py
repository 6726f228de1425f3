"""Creates and updates items. GitLab drops labels and assignees that it cannot set, so each result is verified."""

from collections.abc import Sequence

from msgspec.structs import replace

from adapters.forge.issues import build_issue_patch, has_assignees
from adapters.forge.labels import list_missing_names
from adapters.trackers.gitlab.ids import build_item_path, format_reference, is_pull_id
from adapters.trackers.gitlab.items import Items
from adapters.trackers.gitlab.payloads import Issue
from adapters.trackers.gitlab.quick_actions import escape_quick_actions
from runtime.api import Change, Draft, Item, Rejected, normalize_name

_NO_ASSIGNEE_ID = 0


def _verify_applied(item: Item, labels: Sequence[str], assignees: Sequence[str] | None) -> Item:
    reference = format_reference(item.id)
    if dropped := list_missing_names(labels, item.labels):
        raise Rejected(
            f"GitLab did not add the label {dropped[0]!r} to {reference}. The account's role is too low, or another "
            "label of its scope replaced it."
        )
    if not has_assignees(item, assignees):
        raise Rejected(
            f"GitLab did not assign {reference} to {', '.join(assignees or ()) or 'no one'}. An assignee needs access "
            "to the project, and the Free tier allows only one."
        )
    return item


def _list_spellings(names: Sequence[str], present: Sequence[str]) -> list[str]:
    """Return those of `present` that equal one of `names` in normalized form. GitLab's names are case-sensitive."""
    normalized = set(map(normalize_name, names))
    return [name for name in present if normalize_name(name) in normalized]


class Edits(Items):
    async def create(self, draft: Draft, key: str) -> Item:
        fields: dict[str, object] = {"title": draft.title, "description": escape_quick_actions(draft.body)}
        if draft.labels:
            fields["labels"] = await self._resolve_label_names(draft.labels)
        if draft.assignees:
            fields["assignee_ids"] = await self._resolve_assignee_ids(draft.assignees)
        reply = await self.request_repo("POST", "issues", fields)
        self.record_own_issue(reply.json(Issue))
        item = await self.decode_item(reply, is_pull=False)
        return _verify_applied(item, draft.labels, draft.assignees or None)

    async def update(self, item: Item, change: Change) -> Item:
        change = replace(change, add_labels=list_missing_names(change.add_labels, change.remove_labels))
        if not (fields := await self._build_fields(item, change)):
            return item
        item = await self._put_fields(item.id, fields)
        if remaining := _list_spellings(change.remove_labels, item.labels):  # the mirror lacked this spelling
            item = await self._put_fields(item.id, {"remove_labels": ",".join(remaining)})
        if remaining := _list_spellings(change.remove_labels, item.labels):
            raise Rejected(f"GitLab did not remove the label {remaining[0]!r} from {format_reference(item.id)}.")
        return _verify_applied(item, change.add_labels, change.assignees)

    async def _put_fields(self, item_id: str, fields: dict[str, object]) -> Item:
        reply = await self.request_repo("PUT", build_item_path(item_id), fields)
        if not is_pull_id(item_id):
            self.record_own_description(reply.json(Issue), fields.get("description"))
        return await self.decode_item(reply, is_pull_id(item_id))

    async def _build_fields(self, item: Item, change: Change) -> dict[str, object]:
        fields: dict[str, object] = {}
        if change.add_labels:
            fields["add_labels"] = await self._resolve_label_names(change.add_labels)
        if change.title is not None:
            fields["title"] = change.title
        if change.body is not None:
            fields["description"] = escape_quick_actions(change.body)
        if change.assignees is not None:
            fields["assignee_ids"] = await self._resolve_assignee_ids(change.assignees) or [_NO_ASSIGNEE_ID]
        if state := build_issue_patch(change).get("state"):
            fields["state_event"] = "close" if state == "closed" else "reopen"
        # No label has a comma, and GitLab would read such a name as several.
        if removed := [name for name in change.remove_labels if "," not in name]:
            fields["remove_labels"] = ",".join(dict.fromkeys([*removed, *_list_spellings(removed, item.labels)]))
        return fields

    async def _resolve_label_names(self, names: Sequence[str]) -> str:
        """Return the project's spellings, joined by commas. GitLab would create a label that does not exist."""
        return ",".join(matches[0].name for matches in await self.resolve_labels(names))

    async def _resolve_assignee_ids(self, usernames: Sequence[str]) -> list[int]:
        user_ids = []
        for username in usernames:
            if (user_id := await self.find_user_id(username)) is None:
                raise Rejected(f"Tracker {self.connection.name} has no account {username[:80]!r}.")
            user_ids.append(user_id)
        return user_ids
