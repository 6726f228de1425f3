"""The part of GitLab's GraphQL API that the adapter uses.

A route module adds to it by appending to `SCHEMA_PARTS` (`extend type Query {...}`) and to `ROOT_FIELDS`. A field's
function takes the `Call` and the field's arguments.
"""

from datetime import datetime
from functools import cache, partial

from graphql import build_schema, execute_sync, parse, validate

from tests.support.fakes.gitlab.render import format_time
from tests.support.fakes.gitlab.routing import can_read_issuable
from tests.support.fakes.gitlab.state import PLANNER

SCHEMA_PARTS = [
    """
    scalar Time
    enum NotesFilterType { ALL_NOTES ONLY_COMMENTS ONLY_ACTIVITY }
    type PageInfo { hasNextPage: Boolean! hasPreviousPage: Boolean! endCursor: String }
    type UserCore { id: ID! bot: Boolean! username: String! }
    type Label { id: ID! title: String! createdAt: Time! updatedAt: Time! }
    type Note { id: ID! body: String! updatedAt: Time! author: UserCore }
    type Issue {
      iid: String! projectId: Int updatedAt: Time! title: String! state: String! description: String
      labels: LabelConnection assignees: UserCoreConnection updatedBy: UserCore
      notes(filter: NotesFilterType, last: Int): NoteConnection!
    }
    type MergeRequest {
      iid: String! projectId: Int! updatedAt: Time! title: String! state: String! description: String
      labels: LabelConnection assignees: UserCoreConnection
      notes(filter: NotesFilterType, last: Int): NoteConnection!
    }
    type Project {
      id: ID!
      labels(searchTerm: String, includeAncestorGroups: Boolean, first: Int): LabelConnection
      issues(iids: [String!], updatedAfter: Time, first: Int, after: String): IssueConnection
      mergeRequests(updatedAfter: Time, first: Int, after: String): MergeRequestConnection
    }
    type Group {
      id: ID!
      issues(
        includeSubgroups: Boolean, iids: [String!], createdAfter: Time, createdBefore: Time, updatedAfter: Time,
        first: Int, after: String
      ): IssueConnection
      mergeRequests(
        includeSubgroups: Boolean, updatedAfter: Time, first: Int, after: String
      ): MergeRequestConnection
    }
    type Query {
      users(ids: [ID!], first: Int): UserCoreConnection
      projects(ids: [ID!], first: Int): ProjectConnection
      group(fullPath: ID!): Group
    }
    """,
    *(
        f"type {name}Connection {{ nodes: [{name}] pageInfo: PageInfo! }}"
        for name in ("UserCore", "Label", "Note", "Issue", "MergeRequest", "Project")
    ),
]


def _build_connection(nodes, **page_info):
    return {"nodes": nodes, "pageInfo": {"hasNextPage": False, "hasPreviousPage": False} | page_info}


def _format_seconds(unix_time):
    """The `Time` scalar has no fraction."""
    return f"{format_time(unix_time)[:19]}Z"


def _list_notes(call, issuable, _info, filter="ALL_NOTES", last=100):
    can_read_internal = issuable.project.get_access_level(call.username) >= PLANNER
    notes = [note for note in issuable.notes if filter != ("ONLY_COMMENTS" if note.system else "ONLY_ACTIVITY")]
    nodes = [
        {
            "id": f"gid://gitlab/Note/{note.id}",
            "body": note.body,
            "updatedAt": _format_seconds(note.updated_at),
            "author": {"username": note.author},
        }
        for note in notes[-last:]
        if can_read_internal or not note.internal
    ]
    return _build_connection(nodes, hasPreviousPage=len(notes) > last)


def _render_label(label):
    times = {"createdAt": _format_seconds(label.created_at), "updatedAt": _format_seconds(label.updated_at)}
    return {"id": f"gid://gitlab/ProjectLabel/{label.id}", "title": label.name} | times


def _list_labels(project, _info, **arguments):
    labels = project.list_labels() if arguments.get("includeAncestorGroups") else project.labels
    term = arguments.get("searchTerm", "").lower()
    return _build_connection([_render_label(label) for label in labels if term in label.name.lower()])


def _matches_filters(row, arguments):
    def parse_time(name, default):
        return datetime.fromisoformat(arguments[name]).timestamp() if name in arguments else default

    is_in_range = parse_time("createdAfter", 0) <= row.created_at <= parse_time("createdBefore", row.created_at)
    return is_in_range and ("iids" not in arguments or str(row.iid) in arguments["iids"])


def _render_issuable(call, issuable):
    return {
        "iid": str(issuable.iid),
        "projectId": issuable.project.id,
        "title": issuable.title,
        "state": issuable.state,
        "description": issuable.description,
        "updatedAt": _format_seconds(issuable.updated_at),
        "labels": _build_connection(list(map(_render_label, issuable.labels))),
        "updatedBy": issuable.updated_by and {"username": issuable.updated_by},
        "assignees": _build_connection([{"username": name} for name in issuable.assignees]),
        "notes": partial(_list_notes, call, issuable),
    }


def _list_issuables(call, list_projects, collection, _info, **arguments):
    """Pages are by key, so none loses a row."""
    since = datetime.fromisoformat(arguments.get("updatedAfter") or "1970-01-01T00:00:00Z").timestamp()
    size = min(arguments.get("first", 100), call.service.max_page_size)
    rows = [
        row
        for project in list_projects(arguments.get("includeSubgroups"))
        if project.is_visible_to(call.username) and project.settings.get(f"{collection}_access_level") != "disabled"
        for row in getattr(project, collection).values()
        if row.updated_at >= since and can_read_issuable(row, call.username) and _matches_filters(row, arguments)
        if not arguments.get("after") or row.id < int(arguments["after"])
    ]
    page = sorted(rows, key=lambda row: -row.id)[:size]
    nodes = [_render_issuable(call, row) for row in page]
    return _build_connection(nodes, hasNextPage=len(rows) > size, endCursor=str(page[-1].id) if page else None)


def _render_container(call, global_id, list_projects):
    fields = {"issues": "issues", "mergeRequests": "merge_requests"}
    return {"id": global_id} | {
        key: partial(_list_issuables, call, list_projects, name) for key, name in fields.items()
    }


def _list_users(call, ids, first=100):
    users = [user for user in call.instance.users.values() if f"gid://gitlab/User/{user.id}" in ids][:first]
    return _build_connection([{"id": f"gid://gitlab/User/{user.id}", "bot": user.is_bot} for user in users])


def _list_projects(call, ids, first=100):
    nodes = [
        _render_container(call, global_id, lambda _, project=project: [project])
        | {"labels": partial(_list_labels, project)}
        for project in call.instance.projects
        if (global_id := f"gid://gitlab/Project/{project.id}") in ids and project.is_visible_to(call.username)
    ]
    return _build_connection(nodes[: min(first, 100)])


def _get_group(call, **arguments):
    def list_projects(includes_subgroups):
        projects = [each for each in call.instance.projects if group in each.groups and not each.settings["archived"]]
        return [each for each in projects if includes_subgroups or each.path.rpartition("/")[0] == group.path]

    group = call.instance.find_group(arguments["fullPath"])
    return group and _render_container(call, f"gid://gitlab/Group/{group.id}", list_projects)


ROOT_FIELDS = {"users": _list_users, "projects": _list_projects, "group": _get_group}


@cache
def get_schema():
    return build_schema("\n".join(SCHEMA_PARTS))


@cache
def _parse_query(query):
    assert len(query) <= 10_000, "GitLab limits the size of a query"
    document = parse(query)
    assert not (errors := validate(get_schema(), document)), errors
    return document


def execute_graphql(call):
    body = call.request.data
    root = {name: lambda _, each=each, **arguments: each(call, **arguments) for name, each in ROOT_FIELDS.items()}
    result = execute_sync(get_schema(), _parse_query(body["query"]), root, variable_values=body.get("variables"))
    for error in result.errors or ():
        raise error.original_error or error
    return result.formatted
