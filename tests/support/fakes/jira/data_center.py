"""Jira Data Center's REST API over a `State`: Cloud's fake, with the differences that recorded replies show."""

import html
import re
from dataclasses import replace

from tests.support.fakes import openapi
from tests.support.fakes.jira.api import Api, ApiError, describe_request
from tests.support.fakes.jira.render import (
    render_current_user,
    render_histories,
    render_issue,
    render_permission,
    render_server_info,
    render_user,
)
from tests.support.fakes.jira.state import BOT, CUSTOMER, EDITORS, READER, REVIEWER, TEAMMATE
from tests.support.fakes.server import Response

CONTEXT_PATH = "/jira"
TOKEN = "personal-access-token-of-the-bot"
USER_NAMES = {BOT: "Board.Mate", REVIEWER: "rita", TEAMMATE: "tom.lee@example.org", READER: "tom", CUSTOMER: "guest"}
USER_KEYS = {account: f"JIRAUSER{number}" for number, account in enumerate(USER_NAMES, 10100)}
EPIC_LINK = "customfield_10101"

_ISSUE = "api/2/issue/{issueIdOrKey}"
ROUTES = {
    "GET api/2/serverInfo": "getServerInfo",
    "GET api/2/myself": "getCurrentUser",
    "GET api/2/user": "getUser",
    "GET api/2/user/permission/search": "findUsersWithAllPermissions",
    "GET api/2/mypermissions": "getMyPermissions",
    "GET api/2/project/{projectIdOrKey}": "getProject",
    "GET api/2/project/{projectKeyOrId}/permissionscheme": "getAssignedPermissionScheme",
    "GET api/2/field": "getFields",
    "GET api/2/issueLinkType": "getIssueLinkTypes",
    "POST api/2/issueLink": "linkIssues",
    "POST api/2/search": "search",
    "POST api/2/issue": "createIssue",
    f"GET {_ISSUE}": "getIssue",
    f"PUT {_ISSUE}": "editIssue",
    f"PUT {_ISSUE}/assignee": "assignIssue",
    f"GET {_ISSUE}/transitions": "getTransitions",
    f"POST {_ISSUE}/transitions": "doTransition",
    f"GET {_ISSUE}/comment": "getComments",
    f"POST {_ISSUE}/comment": "addComment",
    f"PUT {_ISSUE}/comment/{{id}}": "updateComment",
    f"DELETE {_ISSUE}/comment/{{id}}": "deleteComment",
    "POST agile/1.0/epic/{epicIdOrKey}/issue": "moveIssuesToEpic",
}
_PERMISSIONS = ("BROWSE_PROJECTS", "CREATE_ISSUES", "EDIT_ISSUES", "ASSIGN_ISSUES", "TRANSITION_ISSUES", "LINK_ISSUES")
_PERMISSIONS += ("ADD_COMMENTS", "EDIT_OWN_COMMENTS", "DELETE_OWN_COMMENTS")
_CLOUD_PROPERTIES = {"accountId", "accountType", "hierarchyLevel", "simplified", "style", "isPrivate", "jsdPublic"}
_CLOUD_PROPERTIES |= {"hasScreen", "isGlobal", "isInitial", "isAvailable", "isConditional", "isLooped"}
_CLOUD_PROPERTIES |= {"fieldId", "tmpFromAccountId", "tmpToAccountId"}


def unescape_markup(markup):
    return html.unescape(re.sub(r"\\(\W|_)", r"\1", markup))


def _build_router():
    paths = {"/secure/attachment/{id}/{name}": {"get": {"operationId": "getAttachmentContent"}}}
    for route, operation_id in ROUTES.items():
        method, path = route.split()
        paths.setdefault(f"/rest/{path}", {})[method.lower()] = {"operationId": operation_id}
    return openapi.Schema({"paths": paths}, base=CONTEXT_PATH)


def _translate_payload(value):
    """Return Data Center's form of a part of a Cloud reply."""
    if not isinstance(value, dict):
        return list(map(_translate_payload, value)) if isinstance(value, list) else value
    if account := value.get("accountId"):
        value = value | {"name": USER_NAMES[account], "key": USER_KEYS[account], "emailAddress": "someone@example.org"}
    if value.get("field") == "assignee":
        value = value | {side: USER_KEYS.get(value[side]) for side in ("from", "to")}
    return {name: _translate_payload(child) for name, child in value.items() if name not in _CLOUD_PROPERTIES}


def _find_account(name):
    return next((account for account, known in USER_NAMES.items() if known.lower() == name.lower()), None)


class DataCenterApi(Api):
    def __init__(self, state):
        super().__init__(state, _build_router())
        self.page_size = 1000

    def __call__(self, request):
        response = super().__call__(request)
        headers = {"X-AUSERNAME": USER_NAMES.get(self.account, "anonymous"), **response.headers}
        return replace(response, data=_translate_payload(response.data), headers=headers)

    def _authenticate(self, authorization):
        return BOT if authorization == f"Bearer {TOKEN}" else None

    def _serve_anonymous(self, request):
        """A site with public projects serves a request with an invalid token as an anonymous user's."""
        if request.path.endswith("/search") and not describe_request(request)[1]:
            return Response(200, {"startAt": 0, "maxResults": 50, "total": 0, "issues": []})
        return ApiError(401 if request.path.endswith("/myself") else 404, "You are not authenticated.").response

    def _check_rate_limit(self, issue):
        """Data Center has no limit for one issue."""

    def _is_valid_text(self, text):
        return isinstance(text, str) and len(text) <= 32_767

    def _validate_fields(self, fields):
        assert "parent" not in fields, "Only a new sub-task takes a parent."
        if assignee := fields.get("assignee"):
            name = assignee["name"]
            fields = fields | {"assignee": {"accountId": name and (_find_account(name) or name)}}
        return super()._validate_fields(fields)

    def _render_issue(self, issue, fields, expand=""):
        """An issue has all its comments and its whole changelog, oldest first. An epic is no `parent`."""
        omitted = (EPIC_LINK,) if issue["issuetype"] == "Subtask" else ("parent", EPIC_LINK)
        system_fields = [name for name in fields if name not in omitted] or ["updated"]
        payload = render_issue(self.state, issue, system_fields, expand, max_comments=len(issue["comments"]))
        if EPIC_LINK in fields:
            payload["fields"] = {EPIC_LINK: issue["parent"] and self.state.issues[issue["parent"]]["key"]}
        if "changelog" in payload:
            histories = render_histories(issue)
            payload["changelog"] |= {"histories": histories, "maxResults": len(histories)}
        return payload

    def getServerInfo(self, request):
        return render_server_info("Server")

    def getUser(self, request):
        if (account := _find_account(request.query["username"])) is None:
            raise ApiError(404, f"The user named '{request.query['username']}' does not exist")
        return render_current_user(account)

    def getMyPermissions(self, request):
        granted = {name: name not in self.denied_permissions for name in _PERMISSIONS}
        return {"permissions": {name: render_permission(name, granted[name]) for name in granted}}

    def findUsersWithAllPermissions(self, request):
        if not self.is_admin:
            raise ApiError(403, "You do not have the necessary permission.")
        prefix = request.query["username"].lower()
        return [render_user(account) for account in EDITORS if USER_NAMES[account].lower().startswith(prefix)]

    def getFields(self, request):
        flags = {"orderable": True, "navigable": True, "searchable": True}
        schema = {"type": "any", "custom": "com.pyxis.greenhopper.jira:gh-epic-link", "customId": 10101}
        return [
            {"id": "issuekey", "name": "Key", "custom": False, "clauseNames": ["id", "key"], **flags},
            {
                "id": EPIC_LINK,
                "name": "Epic Link",
                "custom": True,
                "clauseNames": ["cf[10101]"],
                "schema": schema,
                **flags,
            },
        ]

    def search(self, request):
        """The index stores whole seconds."""
        start, size = request.data["startAt"], min(request.data["maxResults"], self.page_size)
        matched = list(filter(self._compile_query(request.data["jql"]), self.state.list_indexed_issues()))
        page = [issue | {"updated": int(issue["updated"])} for issue in matched[start : start + size]]
        issues = [self._render_issue(issue, request.data["fields"]) for issue in page]
        return {"expand": "schema,names", "startAt": start, "maxResults": size, "total": len(matched), "issues": issues}

    def getIssue(self, request, issue):
        return self._render_issue(issue, request.query["fields"].split(","), request.query.get("expand", ""))

    def moveIssuesToEpic(self, request, epicIdOrKey):
        epic = self._find_issue(epicIdOrKey)
        if epic["issuetype"] != "Epic":
            raise ApiError(404, "The requested epic cannot be viewed because it either does not exist or is hidden.")
        for key in request.data["issues"]:
            self.state.update_issue(self._find_issue(key), self.account, parent=epic["id"])

    def getAttachmentContent(self, request, id, name):
        return Response(200, self._find_file(id)["content"])
