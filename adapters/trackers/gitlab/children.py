"""Child items. The child of an issue must have the type Task, and only GraphQL can set that type or a parent."""

from msgspec import Struct

from adapters.forge.repository import parse_number
from adapters.trackers.gitlab.api import GitLabApi
from adapters.trackers.gitlab.graphql import Nodes, build_global_id, parse_global_id
from adapters.trackers.gitlab.payloads import Issue
from runtime.api import Rejected

_PARENT_QUERY = """query Parent($id: WorkItemID!) { workItem(id: $id) {
  widgets { type ... on WorkItemWidgetHierarchy { parent { id } } }
  project { workItemTypes(name: TASK) { nodes { id } } }
} }"""
_CONVERT_MUTATION = """mutation Convert($id: WorkItemID!, $other: WorkItemsTypeID!) {
  result: workItemConvert(input: {id: $id, workItemTypeId: $other}) { errors }
}"""
_SET_PARENT_MUTATION = """mutation SetParent($id: WorkItemID!, $other: WorkItemID!) {
  result: workItemUpdate(input: {id: $id, hierarchyWidget: {parentId: $other}}) { errors }
}"""


class _Node(Struct):
    id: str


class _Widget(Struct):
    parent: _Node | None = None


class _Project(Struct, rename="camel"):
    work_item_types: Nodes[_Node] | None = None


class _WorkItem(Struct):
    widgets: list[_Widget] | None = None
    project: _Project | None = None


class _ParentData(Struct, rename="camel"):
    work_item: _WorkItem | None = None


class _MutationResult(Struct):
    errors: list[str]


class _MutationData(Struct):
    result: _MutationResult | None = None


class ChildItems(GitLabApi):
    async def add_child(self, parent_id: str, child_id: str) -> None:
        await self.set_parent(await self.get_issue_payload(child_id), await self.get_issue_payload(parent_id))

    async def get_issue_payload(self, item_id: str) -> Issue:
        return (await self.request_repo("GET", f"issues/{parse_number(item_id)}")).json(Issue)

    async def set_parent(self, child: Issue, parent: Issue) -> None:
        """The conditions are checked first, so that no child is converted to a task and then left without a parent."""
        child_id = build_global_id("WorkItem", child.id)
        data, _ = await self.send_graphql(_PARENT_QUERY, {"id": child_id}, _ParentData)
        work_item = data.work_item or _WorkItem()
        if parent_ids := [parse_global_id(widget.parent.id) for widget in work_item.widgets or () if widget.parent]:
            if parent_ids == [parent.id]:
                return
            raise Rejected(f"#{child.iid} already has another parent.")
        if parent.issue_type not in ("issue", "incident") or (parent.confidential and not child.confidential):
            raise Rejected(f"#{parent.iid} is confidential or is not an issue, so #{child.iid} cannot be its child.")
        if child.issue_type != "task":
            task_types = work_item.project and work_item.project.work_item_types
            if not (task_types and task_types.rows):
                raise Rejected(f"The project of #{child.iid} has no work item type Task.")
            await self._send_mutation(_CONVERT_MUTATION, child_id, task_types.rows[0].id)
        await self._send_mutation(_SET_PARENT_MUTATION, child_id, build_global_id("WorkItem", parent.id))

    async def _send_mutation(self, mutation: str, child_id: str, other_id: str) -> None:
        data, reply = await self.send_graphql(mutation, {"id": child_id, "other": other_id}, _MutationData, "write")
        if errors := data.result.errors if data.result else ["no result"]:
            raise Rejected(f"{reply.subject} with an error: {errors[0][:250].rstrip('.')}.")
