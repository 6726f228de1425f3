"""Jira Cloud's REST API over a `State`."""

import base64
from collections import defaultdict

from tests.support.fakes.jira import adf
from tests.support.fakes.jira.jql import JqlError, compile_query
from tests.support.fakes.jira.render import (
    LINK_TYPES,
    render_comment,
    render_current_user,
    render_histories,
    render_issue,
    render_issue_reference,
    render_link_type,
    render_permission,
    render_permission_scheme,
    render_project_details,
    render_server_info,
    render_transitions,
    render_user,
)
from tests.support.fakes.jira.state import BOT, EDITORS, PROJECTS, RESOLUTIONS, REVIEWER, STATUSES
from tests.support.fakes.server import Response

LOGINS = {"bot@example.org:token-of-the-bot": BOT, "rev@example.org:token-of-the-reviewer": REVIEWER}
NOT_FOUND_MESSAGE = "Issue does not exist or you do not have permission to see it."
WRITE_LIMITS = ((20, 2), (100, 30))
"""Per issue: (writes, seconds)."""


class ApiError(Exception):
    def __init__(self, status, *messages, headers=None, **errors):
        self.response = Response(status, {"errorMessages": list(messages), "errors": errors}, headers or {})


def parse_account(authorization):
    scheme, _, value = authorization.partition(" ")
    return LOGINS.get(base64.b64decode(value).decode()) if scheme == "Basic" else None


def describe_request(request):
    return request.path, request.method != "GET" and not request.path.endswith(("/search", "/search/jql", "/bulkfetch"))


class Api:
    """Each operation is the method named by its id in the schema."""

    def __init__(self, state, schema):
        self.state, self.schema = state, schema
        self.page_size = 100
        self.is_admin = True
        self.ignores_parent = False
        """Whether an edit of `parent` succeeds with no effect."""
        self.denied_permissions = set()
        self.edit_holders = ["projectRole"]
        """The types of the holders of Edit Issues in the permission scheme."""
        self.media_url = "http://localhost"
        """Another origin than the endpoint's, at which this fake also answers."""
        self.page_tokens = {}
        self._writes = defaultdict(list)

    def __call__(self, request):
        route = self.schema.find_route(request)
        self.account = self._authenticate(request.headers.get("authorization", ""))
        if route is None:
            return Response(404, b"<html>Oops, you've found a dead link.</html>")
        if self.account is None and route.operation["operationId"] not in ("getServerInfo", "getMediaFile"):
            return self._serve_anonymous(request)
        try:
            arguments = dict(route.arguments)
            if name := arguments.pop("issueIdOrKey", None):
                arguments["issue"] = self._find_issue(name)
                if request.method != "GET":
                    self._check_rate_limit(arguments["issue"])
            result = getattr(self, route.operation["operationId"])(request, **arguments)
        except ApiError as error:
            return error.response
        return result if isinstance(result, Response) else Response(204 if result is None else 200, result)

    def _authenticate(self, authorization):
        return parse_account(authorization)

    def _is_valid_text(self, text):
        return adf.is_valid(text)

    def _serve_anonymous(self, request):
        headers = {"X-Seraph-LoginReason": "AUTHENTICATED_FAILED"}
        if request.path.endswith("/myself"):
            return Response(401, b"Client must be authenticated to access this resource.", headers)
        if request.method == "POST" and not describe_request(request)[1]:
            return Response(200, {"issues": []}, headers)
        return ApiError(404, NOT_FOUND_MESSAGE, headers=headers).response

    def _check_rate_limit(self, issue):
        now, writes = self.state.clock(), self._writes[issue["id"]]
        for count, seconds in WRITE_LIMITS:
            if len(writes) >= count and now - writes[-count] < seconds:
                headers = {"Retry-After": seconds, "RateLimit-Reason": "jira-per-issue-on-write"}
                raise ApiError(429, "Rate limit exceeded.", headers=headers)
        writes.append(now)

    def _find_issue(self, name):
        if (issue := self.state.find_issue(name)) is None:
            raise ApiError(404, NOT_FOUND_MESSAGE)
        return issue

    def _find_comment(self, issue, comment_id):
        if (matched := next((c for c in issue["comments"] if c["id"] == comment_id), None)) is None:
            raise ApiError(404, f"Can not find a comment for the id: {comment_id}.")
        return matched

    def _validate_fields(self, fields):
        fields = dict(fields)
        if "description" in fields and not self._is_valid_text(fields["description"]):
            raise ApiError(400, description="INVALID_INPUT")
        if "\n" in fields.get("summary", "") or not 0 < len(fields.get("summary", "kept")) <= 255:
            raise ApiError(400, summary="Summary must be one line of less than 255 characters.")
        if any(" " in label for label in fields.get("labels", ())):
            raise ApiError(400, labels="The label contains spaces which is invalid.")
        if fields.get("assignee"):
            fields["assignee"] = fields["assignee"]["accountId"]
            if fields["assignee"] not in (*EDITORS, None):
                raise ApiError(400, assignee=f"User '{fields['assignee']}' cannot be assigned issues.")
        if "parent" in fields:
            parent = self._find_issue(fields.pop("parent")["id"])
            if parent["issuetype"] != "Epic":
                raise ApiError(400, parentId="Given parent issue does not belong to appropriate hierarchy.")
            fields |= {} if self.ignores_parent else {"parent": parent["id"]}
        return fields

    def _find_file(self, file_id):
        if (file := self.state.find_file(file_id)) is None:
            raise ApiError(404, f"The attachment with id '{file_id}' does not exist")
        return file

    def _compile_query(self, jql):
        try:
            return compile_query(jql, self.state.clock(), {"project": PROJECTS, "status": STATUSES})
        except JqlError as error:
            raise ApiError(400, str(error)) from None

    def getServerInfo(self, request):
        return render_server_info("Cloud")

    def getIssueLinkTypes(self, request):
        return {"issueLinkTypes": list(map(render_link_type, LINK_TYPES))}

    def getAssignedPermissionScheme(self, request, projectKeyOrId):
        return render_permission_scheme(self.edit_holders)

    def getAttachmentContent(self, request, id):
        return Response(303, b"", {"location": f"{self.media_url}/file/{self._find_file(id)['id']}/binary?token=a%2Bb"})

    def getMediaFile(self, request, id):
        assert "authorization" not in request.headers, "The credential was sent to the media host."
        return Response(200, self._find_file(id)["content"]) if request.query["token"] == "a+b" else Response(401)

    def getChangeLogs(self, request, issue):
        start, size = int(request.query["startAt"]), min(int(request.query["maxResults"]), self.page_size)
        histories = render_histories(issue)
        paging = {
            "startAt": start,
            "maxResults": size,
            "total": len(histories),
            "isLast": start + size >= len(histories),
        }
        return {"values": histories[start : start + size], **paging}

    def getCurrentUser(self, request):
        return render_current_user(self.account)

    def getProject(self, request, projectIdOrKey):
        if projectIdOrKey not in PROJECTS:
            raise ApiError(404, f"No project could be found with key '{projectIdOrKey}'.")
        return render_project_details(projectIdOrKey)

    def getMyPermissions(self, request):
        names = request.query["permissions"].split(",")
        return {"permissions": {name: render_permission(name, name not in self.denied_permissions) for name in names}}

    def findUsersWithAllPermissions(self, request):
        if not self.is_admin:
            raise ApiError(403, "You do not have the necessary permission.")
        return [render_user(account) for account in EDITORS if account == request.query["accountId"]]

    def searchAndReconsileIssuesUsingJqlPost(self, request):
        jql, token = request.data["jql"], request.data.get("nextPageToken")
        if token and self.page_tokens.get(token, ("",))[0] != jql:
            raise ApiError(400, "The provided next page token is invalid or expired.")
        matches = self._compile_query(jql)
        after = self.page_tokens[token][1] if token else ""
        matched = [issue for issue in self.state.list_indexed_issues() if issue["id"] > after and matches(issue)]
        page = matched[: min(request.data.get("maxResults", 50), self.page_size)]
        reply = {
            "issues": [render_issue(self.state, issue, request.data.get("fields"), max_comments=20) for issue in page]
        }
        if len(page) == len(matched):
            return reply | {"isLast": True}
        self.page_tokens[token := f"page-{len(self.page_tokens)}"] = jql, page[-1]["id"]
        return reply | {"isLast": False, "nextPageToken": token}

    def bulkFetchIssues(self, request):
        if not 0 < len(names := request.data["issueIdsOrKeys"]) <= 100:
            raise ApiError(400, "From 1 to 100 issues can be asked for.")
        matched = sorted(filter(None, map(self.state.find_issue, names)), key=lambda issue: issue["id"])
        issues = [render_issue(self.state, issue, request.data["fields"]) for issue in matched]
        return {"issues": issues, "issueErrors": []}

    def getIssue(self, request, issue):
        return render_issue(self.state, issue, request.query["fields"].split(","), request.query.get("expand", ""))

    def createIssue(self, request):
        fields = dict(request.data["fields"])
        parent, issue_type = fields.pop("parent", None), fields.pop("issuetype")["name"]
        if issue_type not in ("Task", "Bug", "Subtask"):
            raise ApiError(400, issuetype="Specify a valid issue type")
        parent = parent and self._find_issue(parent["key"])
        if (issue_type == "Subtask") != bool(parent and parent["issuetype"] in ("Task", "Bug")):
            raise ApiError(400, parent="Given parent issue does not belong to appropriate hierarchy.")
        fields = self._validate_fields(fields) | {"issuetype": issue_type, "parent": parent and parent["id"]}
        issue = self.state.create_issue(project=fields.pop("project")["key"], by=self.account, **fields)
        return Response(201, render_issue_reference(issue))

    def editIssue(self, request, issue):
        fields = dict(request.data.get("fields", {}))
        for operation in request.data.get("update", {}).get("labels", ()):
            labels = {*fields.get("labels", issue["labels"]), operation.get("add")}
            fields["labels"] = sorted(labels - {None, operation.get("remove")})
        self.state.update_issue(issue, self.account, **self._validate_fields(fields))

    def assignIssue(self, request, issue):
        self.state.update_issue(issue, self.account, **self._validate_fields({"assignee": request.data}))

    def getTransitions(self, request, issue):
        with_fields = request.query.get("expand") == "transitions.fields"
        return {"expand": "transitions", "transitions": render_transitions(self.state, issue, with_fields)}

    def doTransition(self, request, issue):
        expected, resolution = request.data["transition"]["id"], request.data.get("fields", {}).get("resolution")
        if (
            transition := next((t for t in render_transitions(self.state, issue) if t["id"] == expected), None)
        ) is None:
            raise ApiError(400, f"Transition id '{expected}' is not valid for this issue.")
        if transition["hasScreen"] != bool(resolution):
            raise ApiError(400, resolution="It is required on a screen, and cannot be set without one.")
        resolution = resolution and RESOLUTIONS[resolution["id"]]
        self.state.update_issue(issue, self.account, status=transition["to"]["name"], resolution=resolution)

    def getComments(self, request, issue):
        start, size = int(request.query["startAt"]), min(int(request.query["maxResults"]), self.page_size)
        comments = issue["comments"][:: -1 if request.query["orderBy"] == "-created" else 1]
        page = [render_comment(issue, comment) for comment in comments[start : start + size]]
        return {"comments": page, "startAt": start, "maxResults": size, "total": len(issue["comments"])}

    def addComment(self, request, issue):
        comment = self.state.add_comment(
            issue, self._validate_body(request), self.account, request.data.get("visibility")
        )
        comment["properties"] = request.data.get("properties", [])
        return Response(201, render_comment(issue, comment))

    def updateComment(self, request, issue, id):
        changes = {"body": self._validate_body(request), "visibility": request.data.get("visibility")}
        self._find_comment(issue, id).update(changes, updated=self.state.touch(issue))
        return render_comment(issue, self._find_comment(issue, id))

    def deleteComment(self, request, issue, id):
        issue["comments"].remove(self._find_comment(issue, id))
        self.state.touch(issue)

    def _validate_body(self, request):
        if not self._is_valid_text(request.data["body"]):
            raise ApiError(400, comment="INVALID_INPUT")
        return request.data["body"]

    def linkIssues(self, request):
        if (name := request.data["type"]["name"]) not in LINK_TYPES:
            raise ApiError(404, f"No issue link type with name '{name}' found.")
        ends = [self._find_issue(*request.data[side].values()) for side in ("inwardIssue", "outwardIssue")]
        if (link := (name, ends[0]["id"], ends[1]["id"])) not in self.state.links:
            self.state.links.append(link)
            for issue in ends:
                self.state.touch(issue)
        return Response(201, b"")
