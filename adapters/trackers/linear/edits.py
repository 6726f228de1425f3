"""Writing: comments, issues and relations."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any
from uuid import UUID

import anyio

from adapters.trackers.linear import payloads
from adapters.trackers.linear.api import READ_LAG, Conflict, Variables
from adapters.trackers.linear.payloads import COMMENT, ISSUE, Issue, Page, Payload, Reference, State, User
from adapters.trackers.linear.reads import ISSUE_QUERY, LinearReader
from runtime.api import (
    Change,
    Comment,
    Draft,
    Item,
    LabelNotFound,
    NotFound,
    Rejected,
    Relation,
    Unavailable,
    normalize_name,
)

_COMMENT = f"query Comment($id: String!) {{ found: comment(id: $id) {COMMENT} }}"
_USER = """query User($name: String!) {
  found: users(first: 1, filter: {displayName: {eqIgnoreCase: $name}}) { nodes { id displayName guest app active } }
}"""
_CREATE_COMMENT = f"""mutation Post($input: CommentCreateInput!) {{
  found: commentCreate(input: $input) {{ success comment {COMMENT} }}
}}"""
_UPDATE_COMMENT = f"""mutation Revise($id: String!, $body: String!) {{
  found: commentUpdate(id: $id, input: {{body: $body}}) {{ success comment {COMMENT} }}
}}"""
_DELETE_COMMENT = "mutation Withdraw($id: String!) { found: commentDelete(id: $id) { success } }"
_CREATE_ISSUE = (
    f"mutation Create($input: IssueCreateInput!) {{ found: issueCreate(input: $input) {{ success issue {ISSUE} }} }}"
)
_UPDATE_ISSUE = f"""mutation Update($id: String!, $input: IssueUpdateInput!) {{
  found: issueUpdate(id: $id, input: $input) {{ success issue {ISSUE} }}
}}"""
_CREATE_RELATION = (
    "mutation Link($input: IssueRelationCreateInput!) { found: issueRelationCreate(input: $input) { success } }"
)
_HIERARCHY = """query Hierarchy($parentId: String!, $childId: String!) {
  parent: issue(id: $parentId) { team { key autoCloseParentIssues } }
  child: issue(id: $childId) { identifier parent { id } }
}"""
_SET_PARENT = """mutation SetParent($id: String!, $parentId: String!) {
  found: issueUpdate(id: $id, input: {parentId: $parentId}) { success }
}"""
_RELATIONS = {"blocks": "blocks", "blocked-by": "blocks", "relates-to": "related", "duplicates": "duplicate"}


class _Result(Payload):
    success: bool
    issue: Issue | None = None
    comment: payloads.Comment | None = None


class _Team(Payload):
    key: str
    auto_close_parent_issues: bool | None


class _Parent(Payload):
    team: _Team


class _Child(Payload):
    identifier: str
    parent: Reference | None


class _Hierarchy(Payload):
    parent: _Parent
    child: _Child


class LinearWriter(LinearReader):
    async def comment(self, item_id: str, body: str, key: str) -> Comment:
        comment_id = await self._derive_id("comment", item_id, key)
        try:
            result = await self._write(_CREATE_COMMENT, {"input": {"id": comment_id, "issueId": item_id, "body": body}})
            return self._require_result(result.comment).to_comment()
        except Conflict:
            return (await self._fetch_earlier_write(_COMMENT, comment_id, payloads.Comment)).to_comment()

    async def edit_comment(self, item_id: str, comment_id: str, body: str) -> Comment:
        result = await self._write(_UPDATE_COMMENT, {"id": comment_id, "body": body})
        return self._require_result(result.comment).to_comment()

    async def delete_comment(self, item_id: str, comment_id: str) -> None:
        with suppress(NotFound):
            await self._write(_DELETE_COMMENT, {"id": comment_id})

    async def update(self, item: Item, change: Change) -> Item:
        async def write_issue() -> Issue:
            fields = _omit_nulls({"title": change.title, "description": change.body})
            if change != Change(title=change.title, body=change.body) or not fields:
                # Linear rejects the removal of an absent label, and a state that a person chose must be kept.
                issue = await self.fetch_issue(item.id)
                await self.require_item(issue)
                fields |= await self._build_update_input(issue, change)
                if not fields:
                    return issue
            return self._require_result((await self._write(_UPDATE_ISSUE, {"id": item.id, "input": fields})).issue)

        updated = await self._write_with_refresh(write_issue)
        for name in change.add_labels:
            if not updated.has(name) and normalize_name(name) not in _normalize_all(change.remove_labels):
                raise Rejected(f"Linear did not add the label {name!r} to {updated.identifier}.")
        if change.assignees is not None and _normalize_all(change.assignees) != _normalize_all(updated.assignees):
            raise Rejected(f"{updated.identifier} could not be assigned to {', '.join(change.assignees) or 'no one'}.")
        return updated

    async def create(self, draft: Draft, key: str) -> Item:
        issue_id = await self._derive_id("issue", key)
        is_tracking = normalize_name(self.connection.labels.tracking) in _normalize_all(draft.labels)

        async def write_issue() -> Issue:
            fields = {
                "id": issue_id,
                "teamId": (await self.get_scope()).team,
                "title": draft.title,
                "description": draft.body,
                "labelIds": await self._get_label_ids(draft.labels),
                "assigneeId": await self._fetch_assignee_id(draft.assignees),
                "stateId": (await self._find_state(None, "unstarted")).id,  # the default state may be triage
                "projectId": None if is_tracking else await self.fetch_home_project_id(),
                "useDefaultTemplate": False,
            }
            if not is_tracking and not fields["projectId"] and self.connection.options.project_label.strip():
                raise Rejected(f"No project has the label of trackers.{self.connection.name}.project_label.")
            try:
                return self._require_result((await self._write(_CREATE_ISSUE, {"input": _omit_nulls(fields)})).issue)
            except Conflict:
                return await self._fetch_earlier_write(ISSUE_QUERY, issue_id, Issue)

        return await self._write_with_refresh(write_issue)

    async def link(self, item_id: str, relation: Relation, other_id: str) -> None:
        source, target = (other_id, item_id) if relation == "blocked-by" else (item_id, other_id)
        kind = _RELATIONS[relation]
        for start, end in [(source, target), (target, source)] if kind == "related" else [(source, target)]:
            # Every relation implies "related", and must not be replaced by that weaker type.
            relations = await self.fetch_inbound_relations(end)
            if any(existing.issue.id == start and kind in (existing.type, "related") for existing in relations):
                return
        await self._write(_CREATE_RELATION, {"input": {"issueId": source, "relatedIssueId": target, "type": kind}})

    async def add_child(self, parent_id: str, child_id: str) -> None:
        result = await self.send(_HIERARCHY, {"parentId": parent_id, "childId": child_id}, _Hierarchy)
        child, team = result.child, result.parent.team
        if child.parent:
            if child.parent.id != parent_id:
                raise Rejected(f"{child.identifier} is already a sub-issue of another issue.")
            return
        if team.auto_close_parent_issues:
            # Linear would close the parent while a later child is not linked yet, or when the last one is cancelled.
            raise Rejected(f"The team {team.key} closes parents automatically, so {child.identifier} gets no parent.")
        await self._write(_SET_PARENT, {"id": child_id, "parentId": parent_id})

    async def can_write(self, account: str) -> bool:
        user = await self._fetch_user(account)
        return user is not None and user.is_member

    async def is_member(self, account: str) -> bool:
        user = await self._fetch_user(account)
        return user is not None and user.active and not user.app

    async def _derive_id(self, *parts: str) -> str:
        """Return an id that is the same for every retry of a write, so that Linear rejects a duplicate."""
        scope = await self.get_scope()
        digest = sha256("\0".join((scope.team, scope.viewer.id, *parts)).encode()).digest()
        return str(UUID(bytes=digest[:16], version=4))  # Linear accepts only version 4

    async def _fetch_earlier_write[T: (Issue, payloads.Comment)](self, query: str, write_id: str, shape: type[T]) -> T:
        """Return what an earlier attempt created. If it is not visible after `READ_LAG`, someone has deleted it."""
        try:
            entity = await self.request_one(query, {"id": write_id}, shape)
        except NotFound:
            await anyio.sleep(READ_LAG)
            entity = await self.request_one(query, {"id": write_id}, shape)
        creator = entity.creator if isinstance(entity, Issue) else entity.user
        if creator is None or creator.id != (await self.get_scope()).viewer.id:
            raise Rejected(f"Someone else on tracker {self.connection.name} has used the id of this write.")
        return entity

    async def _write(self, document: str, variables: Variables) -> _Result:
        result = await self.request_one(document, variables, _Result, write=True)
        return self._require_result(result if result.success else None)

    def _require_result[T](self, value: T | None) -> T:
        if value is None:
            raise Unavailable(f"Tracker {self.connection.name} did not confirm a write.")
        return value

    async def _write_with_refresh(self, write_issue: Callable[[], Awaitable[Issue]]) -> Item:
        """Retry `write_issue` once after a rejection, which may mean that the cached labels or states are stale."""
        try:
            issue = await write_issue()
        except Rejected:
            await self.get_label_index(refresh=True)
            await self.get_states(refresh=True)
            issue = await write_issue()
        return await self.require_item(issue)

    async def _build_update_input(self, issue: Issue, change: Change) -> dict[str, Any]:
        index = await self.get_label_index()
        skipped = _normalize_all([*change.remove_labels, *index.list_names(issue.label_ids)])
        added = await self._get_label_ids([name for name in change.add_labels if normalize_name(name) not in skipped])
        removable = {label_id for name in change.remove_labels for label_id in index.get_ids(name)}
        removed = [label_id for label_id in issue.label_ids if label_id in removable]
        fields = _omit_nulls({"addedLabelIds": added or None, "removedLabelIds": removed or None})
        assignees = {normalize_name(issue.assignee.display_name)} if issue.assignee else set()
        if change.assignees is not None and _normalize_all(change.assignees) != assignees:
            fields["assigneeId"] = await self._fetch_assignee_id(change.assignees)
        if change.remove_delegate and issue.delegate:
            fields["delegateId"] = None
        if change.state is not None or change.state_type not in (None, issue.state.kind):
            fields["stateId"] = (await self._find_state(change.state, change.state_type)).id
        return fields

    async def _get_label_ids(self, names: Sequence[str]) -> list[str]:
        index, ids = await self.get_label_index(), []
        for name in names:
            if (label_id := index.find_active_id(name)) is None:
                raise LabelNotFound(f"The team {self.connection.options.team} has no label {name!r}.")
            ids.append(label_id)
        return list(dict.fromkeys(ids))

    async def _find_state(self, name: str | None, kind: str | None) -> State:
        states = await self.get_states()
        for state in states:
            if state.type == kind if name is None else normalize_name(state.name) == normalize_name(name):
                return state
        description = f"of the type {kind}" if name is None else f"named {name!r}"
        known = ", ".join(state.name for state in states)
        raise Rejected(f"The team {self.connection.options.team} has no state {description}; it has {known}.")

    async def _fetch_assignee_id(self, names: Sequence[str]) -> str | None:
        if len(set(map(normalize_name, names))) > 1:
            raise Rejected(f"A Linear issue has one assignee, so it cannot go to {' and '.join(names)}.")
        if not names:
            return None
        if (user := await self._fetch_user(names[0])) is None:
            raise Rejected(f"No active account in Linear has the username {names[0]!r}.")
        if user.app:
            raise Rejected(f"{user.display_name} is an app, and Linear assigns issues only to people.")
        return user.id

    async def _fetch_user(self, name: str) -> User | None:
        return next(iter((await self.request_one(_USER, {"name": name.strip()}, Page[User])).nodes), None)


def _normalize_all(names: Iterable[str]) -> set[str]:
    return set(map(normalize_name, names))


def _omit_nulls(fields: Variables) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
