"""Atlassian's OpenAPI file, amended where real replies differ from it or where it leaves them untyped."""

import os
from functools import cache

from tests.support.fakes import openapi

_STRING = {"type": "string"}
_TIMESTAMP = {"type": "string", "format": "date-time"}


def load_schema(*, typed_fields=False):
    """With `typed_fields`, an issue's `fields` have types too, which makes validation several times slower."""
    return _load_schema(openapi.find_spec_file("jira-cloud-v3.json"), typed_fields)


def _make_reference(component):
    return {"$ref": f"#/components/schemas/{component}"}


def _make_nullable(schema):
    return schema | {"nullable": True}


@cache
def _load_schema(path, typed_fields):
    document = openapi.read_document(path)
    components = document["components"]["schemas"]
    nullable_properties = {
        "ChangeDetails": ("from", "fromString", "to", "toString"),
        "Changelog": ("author",),
        "Comment": ("author", "updateAuthor"),
        "Fields": ("assignee", "priority"),
        "SearchAndReconcileResults": ("nextPageToken",),
        "User": ("displayName", "emailAddress", "locale", "timeZone"),
        "UserDetails": ("displayName", "emailAddress", "timeZone"),
    }
    for component, names in nullable_properties.items():
        for name in names:
            components[component]["properties"][name]["nullable"] = True
    # In a request, null unassigns. The operation's description says so, and its schema does not.
    components["Assignee"] = components["User"] | {"properties": {"accountId": _make_nullable(_STRING)}}
    assignment = document["paths"]["/rest/api/3/issue/{issueIdOrKey}/assignee"]["put"]["requestBody"]
    assignment["content"]["application/json"]["schema"] = _make_reference("Assignee")

    components["ChangeDetails"]["properties"] |= dict.fromkeys(
        ("tmpFromAccountId", "tmpToAccountId"), _make_nullable(_STRING)
    )
    components["IssueTransition"]["properties"]["isLooped"] = {"type": "boolean"}
    components["PageOfComments"]["properties"]["self"] = _STRING
    components["IssueLink"]["required"] = ["type"]  # in an issue's own list, a link names only the other issue
    components["Attachment"]["properties"]["author"] = _make_nullable(_make_reference("UserDetails"))
    paths = document["paths"]
    paths["/rest/api/2/serverInfo"] = paths["/rest/api/3/serverInfo"]
    # A file's content is not JSON, and the second path is on the media host.
    paths["/rest/api/3/attachment/content/{id}"] = _describe_download("getAttachmentContent", "303", "id")
    paths["/file/{id}/binary"] = _describe_download("getMediaFile", "200", "id")
    paths["/file/{id}/binary"]["get"]["parameters"].append({"name": "token", "in": "query"})
    if typed_fields:
        components["IssueFields"] = {"type": "object", "properties": _describe_issue_fields()}
        components["IssueBean"]["properties"]["fields"] = _make_reference("IssueFields")
    return openapi.Schema(document)


def _describe_download(operation_id, status, *names):
    parameters = [{"name": name, "in": "path"} for name in names]
    return {
        "get": {
            "operationId": operation_id,
            "parameters": parameters,
            "responses": {status: {"description": "The file."}},
        }
    }


def _describe_issue_fields():
    nullable_fields = {
        "summary": _STRING,
        "description": {},
        "resolution": _make_reference("Resolution"),
        "labels": {"type": "array", "items": _STRING},
        "assignee": _make_reference("UserDetails"),
        "creator": _make_reference("UserDetails"),
        "priority": _make_reference("Priority"),
        "components": {"type": "array", "items": _make_reference("ProjectComponent")},
        "issuetype": _make_reference("IssueTypeDetails"),
        "issuelinks": {"type": "array", "items": _make_reference("IssueLink")},
        "parent": _make_reference("LinkedIssue"),
        "comment": _make_reference("PageOfComments"),
        "attachment": {"type": "array", "items": _make_reference("Attachment")},
        "created": _TIMESTAMP,
    }
    return {name: _make_nullable(schema) for name, schema in nullable_fields.items()} | {
        "status": _make_reference("StatusDetails"),
        "project": _make_reference("ProjectDetails"),
        "updated": _TIMESTAMP,
    }


@cache
def load_data_center_schema(context_path):
    """Return the schema in $BOARDMATE_TEST_JIRA_DATA_CENTER_SPEC, amended to what recorded replies show."""
    document = openapi.read_document(os.environ["BOARDMATE_TEST_JIRA_DATA_CENTER_SPEC"])
    components = document["components"]["schemas"]
    paths = document["paths"] = {f"/rest{path}": item for path, item in document["paths"].items()}
    paths["/secure/attachment/{id}/{name}"] = _describe_download("getAttachmentContent", "200", "id", "name")

    def make_array(component):
        return {"type": "array", "items": _make_reference(component)}

    def add_properties(component, **properties):
        components.setdefault(component, {"type": "object"}).setdefault("properties", {}).update(properties)

    for path, component in {"field": "FieldBean", "user/permission/search": "UserBean"}.items():
        paths[f"/rest/api/2/{path}"]["get"]["responses"]["200"]["content"]["application/json"]["schema"] = make_array(
            component
        )
    paths["/rest/api/2/issue/{issueIdOrKey}/transitions"]["get"]["parameters"].append({"name": "expand", "in": "query"})
    text, user = _make_nullable(_STRING), _make_nullable(_make_reference("UserJsonBean"))
    add_properties("ServerInfoBean", deploymentType=_STRING)
    add_properties("ProjectBean", issueTypes=make_array("IssueTypeJsonBean"))
    add_properties("PermissionJsonBean", havePermission={"type": "boolean"})
    add_properties("EntityPropertyBean", value={})
    add_properties("ChangeItemBean", **dict.fromkeys(("from", "fromString", "to", "toString"), text))
    add_properties("CommentJsonBean", author=user, created=_TIMESTAMP, updated=_TIMESTAMP)
    add_properties(
        "AttachmentBean", id=_STRING, filename=_STRING, author=user, created=_TIMESTAMP, size={"type": "integer"}
    )
    add_properties("UserBean", name=text)  # null unassigns
    add_properties("IssueUpdateBean", fields={"type": "object"})
    add_properties("IssueBean", fields=_make_reference("IssueFields"))
    fields = {
        "description": _STRING,
        "resolution": _make_reference("ResolutionJsonBean"),
        "assignee": user,
        "creator": user,
        "priority": _make_reference("PriorityJsonBean"),
        "components": make_array("ComponentBean"),
        "issuetype": _make_reference("IssueTypeJsonBean"),
        "issuelinks": make_array("issueLinks"),
        "parent": _make_reference("IssueRefJsonBean"),
        "comment": _make_reference("CommentsWithPaginationJsonBean"),
        "attachment": make_array("AttachmentBean"),
    }
    fields = _describe_issue_fields() | {name: _make_nullable(schema) for name, schema in fields.items()}
    add_properties(
        "IssueFields",
        **fields | {"status": _make_reference("StatusJsonBean"), "project": _make_reference("ProjectBean")},
    )
    return openapi.Schema(document, base=context_path)
