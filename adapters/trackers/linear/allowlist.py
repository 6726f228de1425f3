"""The part of Linear's schema that an agent may use.

Comment text also appears in summaries, notifications, attachments, search excerpts and customer requests, and the
schema keeps growing. So this is an allowlist, not a denylist.
"""


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SCALAR_FIELDS = _split_words("""
    __typename id identifier key name displayName title number slugId url branchName type color position sortOrder
    priority priorityLabel estimate progress health labelIds issueId parentId isGroup isActive isMe active guest app
    trashed createdAt updatedAt editedAt archivedAt resolvedAt startedAt completedAt canceledAt startsAt endsAt
    dueDate startDate targetDate description content hasNextPage hasPreviousPage startCursor endCursor cursor success
""")
"""Fields without a selection, on whichever type has them."""

AUTHORED_FIELDS = {
    ("Comment", "body"): ("user", "externalUser"),
    ("Issue", "description"): ("creator", "externalUserCreator"),
}
"""Text that is shown only if its author is trusted, and the fields that name the author."""

_ISSUES_AND_DOCUMENTS = {"issues": "[Issue", "documents": "[Document"}
OBJECT_FIELDS: dict[str, dict[str, str]] = {
    "query": {
        **_ISSUES_AND_DOCUMENTS,
        "issue": "Issue",
        "searchIssues": "[Issue",
        "comment": "Comment",
        "comments": "[Comment",
        "viewer": "User",
        "user": "User",
        "users": "[User",
        "team": "Team",
        "teams": "[Team",
        "project": "Project",
        "projects": "[Project",
        "projectMilestones": "[ProjectMilestone",
        "cycle": "Cycle",
        "cycles": "[Cycle",
        "document": "Document",
        "issueLabels": "[IssueLabel",
        "workflowStates": "[WorkflowState",
    },
    "mutation": dict.fromkeys(("issueUpdate", "issueAddLabel", "issueRemoveLabel"), "IssuePayload"),
    "IssuePayload": {"issue": "Issue"},
    "Issue": {
        "state": "WorkflowState",
        "assignee": "User",
        "creator": "User",
        "team": "Team",
        "project": "Project",
        "projectMilestone": "ProjectMilestone",
        "cycle": "Cycle",
        "parent": "Issue",
        "children": "[Issue",
        "labels": "[IssueLabel",
        "comments": "[Comment",
        "documents": "[Document",
        "relations": "[IssueRelation",
        "inverseRelations": "[IssueRelation",
    },
    "Comment": {"user": "User", "issue": "Issue", "parent": "Comment", "children": "[Comment"},
    "IssueRelation": {"issue": "Issue", "relatedIssue": "Issue"},
    "IssueLabel": {"parent": "IssueLabel", "children": "[IssueLabel", "team": "Team", "issues": "[Issue"},
    "User": {"assignedIssues": "[Issue", "teams": "[Team"},
    "Team": {
        "issues": "[Issue",
        "members": "[User",
        "states": "[WorkflowState",
        "labels": "[IssueLabel",
        "projects": "[Project",
        "cycles": "[Cycle",
        "activeCycle": "Cycle",
    },
    "Project": {
        **_ISSUES_AND_DOCUMENTS,
        "lead": "User",
        "members": "[User",
        "teams": "[Team",
        "status": "ProjectStatus",
        "labels": "[ProjectLabel",
        "projectMilestones": "[ProjectMilestone",
    },
    "ProjectMilestone": {"project": "Project", "issues": "[Issue"},
    "Cycle": {**_ISSUES_AND_DOCUMENTS, "team": "Team"},
    "Document": {"creator": "User", "project": "Project"},
    "WorkflowState": {"team": "Team", "issues": "[Issue"},
}
"""Fields with a selection, and their types. `[Issue` is a connection of issues, and `(Issue` one of its edges."""

EDITABLE_FIELDS = _split_words(
    "priority estimate dueDate cycleId projectMilestoneId parentId addedLabelIds removedLabelIds"
)
"""What `issueUpdate` may set: no text, no state, no owner, and nothing that replaces all the labels."""


def get_object_fields(type_name: str) -> dict[str, str]:
    if type_name.startswith("["):
        return {"nodes": type_name[1:], "edges": f"({type_name[1:]}", "pageInfo": "PageInfo"}
    return {"node": type_name[1:]} if type_name.startswith("(") else OBJECT_FIELDS.get(type_name, {})
