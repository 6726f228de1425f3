"""The GraphQL fields for the type and the parent of a work item."""

from tests.support.fakes.gitlab.graphql import ROOT_FIELDS, SCHEMA_PARTS

TASK_TYPE_ID = "gid://gitlab/WorkItems::Type/5"
SCHEMA_PARTS.append("""
    scalar WorkItemID
    scalar WorkItemsTypeID
    enum IssueType { ISSUE TASK }
    interface WorkItemWidget { type: String }
    type WorkItemWidgetLabels implements WorkItemWidget { type: String }
    type WorkItemWidgetHierarchy implements WorkItemWidget { type: String parent: WorkItem }
    type WorkItemType { id: WorkItemsTypeID! }
    type WorkItemTypeConnection { nodes: [WorkItemType] }
    type WorkItem { id: WorkItemID! widgets: [WorkItemWidget!] project: Project }
    extend type Project { workItemTypes(name: IssueType): WorkItemTypeConnection }
    extend type Query { workItem(id: WorkItemID!): WorkItem }
    input WorkItemConvertInput { id: WorkItemID! workItemTypeId: WorkItemsTypeID! }
    input WorkItemWidgetHierarchyUpdateInput { parentId: WorkItemID }
    input WorkItemUpdateInput { id: WorkItemID! hierarchyWidget: WorkItemWidgetHierarchyUpdateInput }
    type WorkItemPayload { errors: [String!]! }
    type Mutation {
      workItemConvert(input: WorkItemConvertInput!): WorkItemPayload
      workItemUpdate(input: WorkItemUpdateInput!): WorkItemPayload
    }
""")


def _find_issue(call, global_id):
    issues = (issue for project in call.instance.projects for issue in project.issues.values())
    return next(issue for issue in issues if global_id == f"gid://gitlab/WorkItem/{issue.id}")


def _get_work_item(call, id):
    parent = _find_issue(call, id).parent
    hierarchy = {"type": "HIERARCHY", "parent": parent and {"id": f"gid://gitlab/WorkItem/{parent.id}"}}
    return {
        "id": id,
        "widgets": [
            {"__typename": "WorkItemWidgetLabels", "type": "LABELS"},
            {"__typename": "WorkItemWidgetHierarchy", **hierarchy},
        ],
        "project": {"workItemTypes": {"nodes": [{"id": TASK_TYPE_ID}]}},
    }


def _convert_work_item(call, input):
    assert input["workItemTypeId"] == TASK_TYPE_ID
    _find_issue(call, input["id"]).update_fields(call.username, issue_type="task")
    return {"errors": []}


def _update_work_item(call, input):
    """GitLab moves a child that has another parent."""
    child, parent = _find_issue(call, input["id"]), _find_issue(call, input["hierarchyWidget"]["parentId"])
    if (child.issue_type, parent.issue_type) != ("task", "issue"):
        return {"errors": ["it's not allowed to add this type of parent item"]}
    child.parent = parent
    return {"errors": []}


ROOT_FIELDS.update(workItem=_get_work_item, workItemConvert=_convert_work_item, workItemUpdate=_update_work_item)
