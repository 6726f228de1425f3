"""Writing issues, comments and links."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from adapters.trackers.jira.payloads import Issue, IssueType, Transition, to_comment
from adapters.trackers.jira.reads import JiraReader
from adapters.trackers.jira.site import IssueEdit, NewIssue, Site
from adapters.trackers.jira.to_adf import to_adf
from adapters.trackers.jira.workflow import build_screen_fields, find_transition
from runtime.api import (
    Change,
    Comment,
    Connection,
    Draft,
    Item,
    NotFound,
    Rejected,
    Relation,
    StateType,
    normalize_name,
)

MAX_LENGTH = 255
"""Characters in a summary or a label."""
MAX_TRANSITIONS = 5
"""The most intermediate transitions on the way to a closed status."""


def format_summary(title: str) -> str:
    if not 0 < len(line := " ".join(title.split())) <= MAX_LENGTH:
        raise Rejected(f"A title must have 1 to {MAX_LENGTH} characters.")
    return line


def list_new_labels(labels: Sequence[str], existing: Sequence[str] = ()) -> list[str]:
    """Return the `labels` that are not in `existing`. Jira would keep two labels that differ only in case."""
    for label in labels:
        if len(label.split()) != 1 or len(label) > MAX_LENGTH:
            raise Rejected(f"A Jira label must be one word of at most {MAX_LENGTH} characters, not {label[:60]!r}.")
    by_name, existing_names = {normalize_name(label): label for label in labels}, set(map(normalize_name, existing))
    return [label.strip() for name, label in by_name.items() if name not in existing_names]


def get_assignee(assignees: Sequence[str]) -> str | None:
    if len(set(assignees)) > 1:
        raise Rejected("A Jira issue has only one assignee.")
    return normalize_name(assignees[0]) if assignees else None


def has_standard_type(issue: Issue) -> bool:
    """Return False for an epic. Data Center reports no level, and itself refuses a sub-task of a sub-task."""
    issue_type = issue.fields.issuetype or IssueType()
    level = issue_type.hierarchy_level
    return normalize_name(issue_type.name) != "epic" if level is None else level == 0


def validate_hierarchy(parent: Issue, child: Issue) -> None:
    """Raise `Rejected` if the issue types show that `parent` is not exactly one level above `child`."""
    upper, lower = parent.fields.issuetype or IssueType(), child.fields.issuetype or IssueType()
    if upper.hierarchy_level is None or lower.hierarchy_level is None:
        return
    if upper.hierarchy_level != lower.hierarchy_level + 1:
        raise Rejected(f"Jira does not allow the {lower.name} {child.key} below the {upper.name} {parent.key}.")


class JiraWriter(JiraReader):
    def __init__(self, connection: Connection[Any], site: Site) -> None:
        super().__init__(connection, site)
        self._created_ids: dict[str, str] = {}
        """The id of the issue that each write key created, until that issue has been read back."""

    async def comment(self, item_id: str, body: str, key: str) -> Comment:
        return to_comment(await self.site.add_comment(item_id, to_adf(body)), item_id, "")

    async def edit_comment(self, item_id: str, comment_id: str, body: str) -> Comment:
        return to_comment(await self.site.edit_comment(item_id, comment_id, to_adf(body)), item_id, "")

    async def delete_comment(self, item_id: str, comment_id: str) -> None:
        with suppress(NotFound):
            await self.site.delete_comment(item_id, comment_id)

    async def create(self, draft: Draft, key: str) -> Item:
        if key not in self._created_ids:
            self._created_ids[key] = await self._create_issue(draft)
        item = self.convert_issue(await self.site.fetch_issue(self._created_ids[key]))
        del self._created_ids[key]
        return item

    async def _create_issue(self, draft: Draft) -> str:
        """Return the new issue's id. Jira's API cannot turn an existing issue into a sub-task."""
        options, summary, labels = self.options, format_summary(draft.title), list_new_labels(draft.labels)
        issue = NewIssue(
            options.home_project, options.issue_type, summary, to_adf(draft.body), labels, get_assignee(draft.assignees)
        )
        if draft.parent_id and options.subtask_type:
            with suppress(Rejected):  # a plan needs no sub-items, and the parent's project may lack the type
                if has_standard_type(parent := await self.fetch_issue(draft.parent_id)):
                    project_key = parent.key.rpartition("-")[0]
                    subtask = issue._replace(
                        project_key=project_key, issue_type=options.subtask_type, parent_key=parent.key
                    )
                    return await self.site.create_issue(subtask)
        return await self.site.create_issue(issue)

    async def update(self, item: Item, change: Change) -> Item:
        fields: dict[str, Any] = {} if change.title is None else {"summary": format_summary(change.title)}
        fields |= {} if change.body is None else {"description": to_adf(change.body)}
        assignee = get_assignee(change.assignees or ())
        # Only a fresh read shows the exact spelling of the labels and the current transitions.
        issue = await self.fetch_issue(item.id, "transitions" if change.state or change.state_type else None)
        current, excluded = self.convert_issue(issue), set(map(normalize_name, change.remove_labels))
        item = replace(current, blocked_by=item.blocked_by) if issue.fields.issuelinks is None else current
        added = list_new_labels(change.add_labels, [*item.labels, *change.remove_labels])
        removed = [label for label in item.labels if normalize_name(label) in excluded]
        item = replace(
            item,
            title=fields.get("summary", item.title),
            body=item.body if change.body is None else change.body,
            labels=(*(label for label in item.labels if label not in removed), *added),
        )
        if added or fields:
            # Labels are removed last, so that a failure leaves the issue labelled, unless another label replaces them.
            replaced, removed = (removed, []) if added and change.assignees is None else ([], removed)
            await self.site.edit_issue(item.id, IssueEdit(fields, added, replaced, issue))
        if change.assignees is not None and assignee != get_assignee(item.assignees):
            await self.site.assign_issue(item.id, assignee)
            item = replace(item, assignees=(assignee,) if assignee else ())
        item = await self._move_issue(issue, item, change)
        if removed:
            await self.site.edit_issue(item.id, IssueEdit({}, remove_labels=removed))
        return item

    async def _move_issue(self, issue: Issue, item: Item, change: Change) -> Item:
        target_type, statuses = None if change.state else change.state_type, self.options.statuses
        has_target_name = normalize_name(change.state or item.state) == normalize_name(item.state)
        if has_target_name and target_type in (None, item.state_type):
            return item
        available = issue.transitions if issue.transitions is not None else await self.site.fetch_transitions(item.id)
        visited = {item.state}
        while not (final := find_transition(available, change.state, target_type, statuses)):
            if target_type == "started":  # the claim is still visible through its label
                return item
            # Many workflows close an issue only through intermediate statuses.
            unvisited = [transition for transition in available if transition.to.name not in visited]
            step = find_transition(unvisited, None, "started", statuses)
            if target_type not in ("completed", "canceled") or step is None or len(visited) > MAX_TRANSITIONS:
                reachable = ", ".join(transition.to.name for transition in available) or "nothing"
                target = change.state or f"a status that is {target_type}"
                raise Rejected(f"{item.identifier} cannot move to {target}: {item.state} leads to {reachable}.")
            item = await self._apply_transition(step, item, None)
            visited.add(item.state)
            available = await self.site.fetch_transitions(item.id)
        return item if final.to.name == item.state else await self._apply_transition(final, item, target_type)

    async def _apply_transition(self, transition: Transition, item: Item, target_type: StateType | None) -> Item:
        has_screen = transition.to.is_done if transition.has_screen is None else transition.has_screen
        if has_screen and not transition.fields:
            detailed = await self.site.fetch_transitions(item.id)
            transition = next((each for each in detailed if each.id == transition.id), transition)
        # An MCP server may omit the category.
        reached = transition.to.get_state_type() if transition.to.status_category.key else target_type or "started"
        fields = build_screen_fields(transition, is_canceled="canceled" in (target_type, reached))
        await self.site.apply_transition(item.id, transition.id, fields)
        return replace(item, state=transition.to.name, state_type=target_type if fields and target_type else reached)

    async def link(self, item_id: str, relation: Relation, other_id: str) -> None:
        name = {"relates-to": "Relates", "duplicates": "Duplicate"}.get(relation, self.options.blocks_link)
        source, target = (other_id, item_id) if relation == "blocked-by" else (item_id, other_id)
        await self.site.link_issues(name, source, target)

    async def add_child(self, parent_id: str, child_id: str) -> None:
        child = await self.fetch_issue(child_id)
        current = await self.site.fetch_parent(child)
        if current and current.id == parent_id:
            return
        parent = await self.fetch_issue(parent_id)
        if current is None:
            validate_hierarchy(parent, child)
            await self.site.set_parent(child, parent)
            current = await self.site.fetch_parent(await self.fetch_issue(child_id))
        if current is None:
            raise Rejected(f"Jira accepted a parent for {child.key}, but did not store it.")
        if current.key != parent.key:
            raise Rejected(f"{child.key} already has the parent {current.key}.")
