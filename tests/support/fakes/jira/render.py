"""Renders a `State` as Jira Cloud's JSON, with the properties and nulls of real replies, used by the adapter or not."""

from datetime import datetime, timedelta, timezone

from tests.support.fakes.jira.state import AUTOMATION, CUSTOMER, PROJECTS, RESOLUTIONS, REVIEWER, STATUSES

_SITE = "https://acme.atlassian.net"
_API = f"{_SITE}/rest/api/3"
_TIME_ZONE = timezone(timedelta(hours=-8))
_ACCOUNT_TYPES = {CUSTOMER: "customer", AUTOMATION: "app"}
_ISSUE_TYPES = ("Task", "Bug", "Epic", "Subtask")
_CATEGORIES = {
    "new": {"id": 2, "colorName": "blue-gray", "name": "To Do"},
    "done": {"id": 3, "colorName": "green", "name": "Done"},
    "indeterminate": {"id": 4, "colorName": "yellow", "name": "In Progress"},
}
LINK_TYPES = {
    "Blocks": {"id": "10000", "inward": "is blocked by", "outward": "blocks"},
    "Duplicate": {"id": "10002", "inward": "is duplicated by", "outward": "duplicates"},
    "Relates": {"id": "10003", "inward": "relates to", "outward": "relates to"},
}


def format_timestamp(seconds):
    """Jira writes the UTC offset without a colon, which RFC 3339 does not allow."""
    moment = datetime.fromtimestamp(seconds, _TIME_ZONE)
    return moment.isoformat(timespec="milliseconds").removesuffix("-08:00") + "-0800"


def _render_avatars(owner):
    return {f"{size}x{size}": f"{_SITE}/avatar/{owner}?size={size}" for size in (48, 24, 16, 32)}


def render_user(account):
    return account and {
        "self": f"{_API}/user?accountId={account}",
        "accountId": account,
        "avatarUrls": _render_avatars(account),
        "displayName": "Some One",
        "active": True,
        "timeZone": "America/Los_Angeles",
        "accountType": _ACCOUNT_TYPES.get(account, "atlassian"),
    }


def render_current_user(account):
    return render_user(account) | {
        "emailAddress": "someone@example.org",
        "locale": "en_US",
        "groups": {"size": 1, "items": []},
        "applicationRoles": {"size": 1, "items": []},
        "expand": "groups,applicationRoles",
    }


def render_permission(key, granted):
    return {
        "id": "12",
        "key": key,
        "name": key.title(),
        "type": "PROJECT",
        "description": "",
        "havePermission": granted,
    }


def _render_constant(resource, constant_id, name):
    """The properties that statuses, priorities, resolutions and issue types share."""
    return {"self": f"{_API}/{resource}/{constant_id}", "id": str(constant_id), "name": name}


def _render_status(name):
    key = STATUSES[name]
    category = {"self": f"{_API}/statuscategory/{_CATEGORIES[key]['id']}", "key": key, **_CATEGORIES[key]}
    details = {"description": "", "iconUrl": f"{_SITE}/", "statusCategory": category}
    return _render_constant("status", 10000 + list(STATUSES).index(name), name) | details


def _render_resolution(name):
    resolution_id = next((key for key, known in RESOLUTIONS.items() if known == name), 10002)
    return name and _render_constant("resolution", resolution_id, name) | {"description": ""}


def _render_priority(name):
    return name and _render_constant("priority", 3, name) | {"iconUrl": f"{_SITE}/images/icons/priorities/3.svg"}


def _render_issue_type(name):
    details = {"description": "", "iconUrl": f"{_SITE}/", "subtask": name == "Subtask", "avatarId": 10318}
    details["hierarchyLevel"] = {"Epic": 1, "Subtask": -1}.get(name, 0)
    return _render_constant("issuetype", 10001 + _ISSUE_TYPES.index(name), name) | details


def _render_project(key):
    details = {"key": key, "projectTypeKey": "software", "simplified": False, "avatarUrls": _render_avatars(key)}
    return _render_constant("project", 10000 + PROJECTS.index(key), key.title()) | details


def render_project_details(key):
    return _render_project(key) | {
        "expand": "description,lead,issueTypes,url,projectKeys,permissions,insight",
        "description": "",
        "lead": render_user(REVIEWER),
        "components": [],
        "issueTypes": list(map(_render_issue_type, _ISSUE_TYPES)),
        "assigneeType": "UNASSIGNED",
        "versions": [],
        "roles": {},
        "style": "classic",
        "isPrivate": False,
        "properties": {},
    }


def render_comment(issue, comment):
    """An anonymous comment has no author."""
    author = render_user(comment["author"])
    return {
        "self": f"{_API}/issue/{issue['id']}/comment/{comment['id']}",
        "id": comment["id"],
        **({"author": author, "updateAuthor": author} if author else {}),
        "body": comment["body"],
        "created": format_timestamp(comment["created"]),
        "updated": format_timestamp(comment["updated"]),
        **({"visibility": comment["visibility"]} if comment["visibility"] else {}),
        "jsdPublic": True,
    }


def _render_attachment(file):
    return {
        "self": f"{_API}/attachment/{file['id']}",
        "id": file["id"],
        "filename": file["name"],
        "author": render_user(file["author"]),
        "created": format_timestamp(file["created"]),
        "size": len(file["content"]),
        "mimeType": "application/octet-stream",
        "content": f"{_API}/attachment/content/{file['id']}",
    }


def render_server_info(deployment_type):
    return {
        "baseUrl": _SITE,
        "version": "10.3.1",
        "versionNumbers": [10, 3, 1],
        "deploymentType": deployment_type,
        "buildNumber": 10030001,
        "buildDate": format_timestamp(1.7e9),
        "serverTime": format_timestamp(1.8e9),
        "scmInfo": "0" * 40,
        "serverTitle": "Jira",
    }


def render_link_type(name):
    return {"name": name, "self": f"{_API}/issueLinkType/{LINK_TYPES[name]['id']}", **LINK_TYPES[name]}


def render_permission_scheme(holder_types):
    grants = [
        {
            "id": number,
            "self": f"{_API}/permissionscheme/0/permission/{number}",
            "permission": "EDIT_ISSUES",
            "holder": {"type": holder_type},
        }
        for number, holder_type in enumerate(holder_types)
    ]
    details = {"name": "Default Permission Scheme", "description": "", "expand": "permissions"}
    return {"id": 0, "self": f"{_API}/permissionscheme/0", "permissions": grants, **details}


def _render_embedded_comments(issue, max_comments):
    """A truncated list holds the newest comments."""
    start = max(len(issue["comments"]) - max_comments, 0)
    comments = [render_comment(issue, comment) for comment in issue["comments"][start:]]
    paging = {"maxResults": len(comments), "total": len(issue["comments"]), "startAt": start}
    return {"comments": comments, "self": f"{_API}/issue/{issue['id']}/comment", **paging}


def render_transitions(state, issue, with_fields=False):
    resolution_field = {
        "required": True,
        "schema": {"type": "resolution", "system": "resolution"},
        "name": "Resolution",
        "key": "resolution",
        "operations": ["set"],
        "allowedValues": list(map(_render_resolution, RESOLUTIONS.values())),
    }
    transitions = []
    for name in state.workflow[issue["status"]]:
        has_screen = state.requires_resolution and STATUSES[name] == "done"
        transition = {"id": str(list(STATUSES).index(name) + 11), "name": name, "to": _render_status(name)}
        transition |= {"hasScreen": has_screen, "isGlobal": True, "isInitial": False, "isAvailable": True}
        transition |= {"isConditional": False, "isLooped": False}
        if with_fields:
            transition["fields"] = {"resolution": resolution_field} if has_screen else {}
        transitions.append(transition)
    return transitions


def _render_change(field, old, new):
    change = {"field": field, "fieldtype": "jira", "fieldId": field, "from": None, "to": None}
    if field == "labels":
        return change | {"fromString": " ".join(old), "toString": " ".join(new)}
    if field == "assignee":
        accounts = {"from": old, "to": new, "tmpFromAccountId": old, "tmpToAccountId": new}
        return change | accounts | {"fromString": old and "Some One", "toString": new and "Some One"}
    return change | {"fromString": old and str(old), "toString": new and str(new)}


def render_histories(issue):
    return [
        {
            "id": str(number),
            **({"author": render_user(entry["author"])} if entry["author"] else {}),
            "created": format_timestamp(entry["created"]),
            "items": [_render_change(field, *values) for field, values in entry["changes"].items()],
        }
        for number, entry in enumerate(issue["history"], 10000)
    ]


def _render_changelog(issue):
    histories = render_histories(issue)[::-1][:100]
    return {"startAt": 0, "maxResults": len(histories), "total": len(issue["history"]), "histories": histories}


def _render_links(state, issue):
    links = []
    for number, (name, source, target) in enumerate(state.links, 10000):
        if issue["id"] in (source, target):
            side, other_id = ("outwardIssue", target) if issue["id"] == source else ("inwardIssue", source)
            other = _render_linked_issue(state, other_id)
            links.append(
                {"id": str(number), "self": f"{_API}/issueLink/{number}", "type": render_link_type(name), side: other}
            )
    return links


def _render_linked_issue(state, issue_id):
    payload = render_issue(state, state.issues[issue_id], ["summary", "status", "priority", "issuetype"])
    del payload["expand"]
    return payload


def render_issue_reference(issue):
    return {"id": issue["id"], "key": issue["key"], "self": f"{_API}/issue/{issue['id']}"}


def render_issue(state, issue, fields, expand="", max_comments=100):
    """With no `fields`, a search returns only the id."""
    if not fields:
        return {"id": issue["id"]}
    fields = [name for name in fields if name != "parent" or issue["parent"]]  # it is absent, not null
    renderers = {
        "status": lambda: _render_status(issue["status"]),
        "resolution": lambda: _render_resolution(issue["resolution"]),
        "assignee": lambda: render_user(issue["assignee"]),
        "creator": lambda: render_user(issue["creator"]),
        "priority": lambda: _render_priority(issue.get("priority", "Medium")),
        "project": lambda: _render_project(issue["key"].rpartition("-")[0]),
        "components": lambda: [_render_constant("component", 10000, name) for name in issue["components"]],
        "issuetype": lambda: _render_issue_type(issue["issuetype"]),
        "parent": lambda: _render_linked_issue(state, issue["parent"]),
        "issuelinks": lambda: _render_links(state, issue),
        "comment": lambda: _render_embedded_comments(issue, min(max_comments, state.max_embedded_comments)),
        "attachment": lambda: list(map(_render_attachment, issue["attachment"])),
        "created": lambda: format_timestamp(issue["created"]),
        "updated": lambda: format_timestamp(issue["updated"]),
    }
    payload = render_issue_reference(issue) | {
        "expand": "renderedFields,names,schema,operations,editmeta,changelog,versionedRepresentations",
        "fields": {name: renderers[name]() if name in renderers else issue[name] for name in fields},
    }
    if "changelog" in expand:
        payload["changelog"] = _render_changelog(issue)
    if "transitions" in expand:
        payload["transitions"] = render_transitions(state, issue)
    return payload
