"""A real MCP server in front of the fake's REST API, with the Jira tools of Atlassian's Rovo MCP Server, version 2.

Run as a program, it serves over stdio: `python -m tests.support.fakes.jira.mcp_server URL`.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import contextmanager
from html import escape

import anyio
import httpx
import mcp_types as types
import uvicorn
from jsonschema import Draft202012Validator
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.responses import Response

from adapters.trackers.jira.mcp_html import parse_html, to_html
from adapters.trackers.jira.to_adf import to_adf
from tests.support.fakes.jira.api import parse_account

SITE = "https://acme.atlassian.net"
_TYPES = {"fields": ["array", "object"], "maxResults": "number", "startAt": "number"}
_TYPES |= dict.fromkeys(("additional_fields", "inputs", "commentVisibility"), "object")
_FORMATS = ["markdown", "html"]
_ENUMS = {"view": ["compact", "evidence", "full"], "contentFormat": _FORMATS, "responseContentFormat": _FORMATS}
PRIMARY_TOOLS = {
    "atlassianUserInfo": "",
    "searchJiraIssuesUsingJql": "cloudId jql maxResults? fields? nextPageToken? responseContentFormat? view?",
    "getJiraIssue": "cloudId issueIdOrKey fields? responseContentFormat? view?",
    "createJiraIssue": "cloudId projectKey issueType summary description? assignee? parent? additional_fields? "
    "contentFormat?",
    "editJiraIssue": "cloudId issueIdOrKey fields contentFormat?",
    "transitionJiraIssue": "cloudId issueIdOrKey transitionId fields?",
    "addOrEditJiraIssueComment": "cloudId issueIdOrKey commentBody commentId? commentVisibility? contentFormat?",
}
RUNNERS = {"executeRead": "cloudId name inputs view?", "executeWrite": "cloudId name inputs"}
OPERATIONS = {
    "listJiraIssueTransitions": "cloudId issueIdOrKey expand?",
    "listJiraIssueComments": "cloudId issueIdOrKey startAt? maxResults? orderBy? responseContentFormat?",
    "listJiraIssueChangelogs": "cloudId issueIdOrKey startAt? maxResults?",
    "downloadJiraIssueAttachment": "cloudId attachmentId",
    "createJiraIssueLink": "cloudId linkType inwardIssue outwardIssue",
}
"""They are tools only with `?tools=all`."""
_COMPACT_FIELDS = ("summary", "description", "status", "assignee", "priority", "updated")


def build_input_schema(tool):
    names = (PRIMARY_TOOLS | RUNNERS | OPERATIONS)[tool].split()
    properties = {
        name: {"enum": _ENUMS[name]} if name in _ENUMS else {"type": _TYPES.get(name, "string")}
        for name in (name.rstrip("?") for name in names)
    }
    required = [name for name in names if not name.endswith("?")]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _remove_empty_properties(node):
    content = {"content": list(map(_remove_empty_properties, node.get("content", ())))}
    content = {"content": []} if node["type"] == "mention" else content
    return {name: value for name, value in (node | content).items() if value}


def build_rest_request(tool, arguments):
    """Return the method, path, query and body that `tool` sends to Jira."""
    issue = f"issue/{arguments.get('issueIdOrKey')}"

    def pick_arguments(*names):
        return {name: arguments[name] for name in names if name in arguments}

    def parse_text(text):
        return _remove_empty_properties(parse_html(text)) if arguments.get("contentFormat") == "html" else to_adf(text)

    match tool:
        case "atlassianUserInfo":
            return "GET", "myself", {}, None
        case "searchJiraIssuesUsingJql":
            return "POST", "search/jql", {}, pick_arguments("jql", "maxResults", "fields", "nextPageToken")
        case "getJiraIssue":
            return "GET", issue, {"fields": ",".join(arguments["fields"])}, None
        case "createJiraIssue":
            fields = {"project": {"key": arguments["projectKey"]}, "issuetype": {"name": arguments["issueType"]}}
            fields |= {"summary": arguments["summary"], "description": parse_text(arguments["description"])}
            fields |= {"assignee": {"accountId": arguments["assignee"]}} if "assignee" in arguments else {}
            fields |= {"parent": {"key": arguments["parent"]}} if "parent" in arguments else {}
            return "POST", "issue", {}, {"fields": fields | arguments["additional_fields"]}
        case "editJiraIssue":
            fields = {name: parse_text(v) if name == "description" else v for name, v in arguments["fields"].items()}
            return "PUT", issue, {}, {"fields": fields}
        case "listJiraIssueTransitions":
            return "GET", f"{issue}/transitions", pick_arguments("expand"), None
        case "transitionJiraIssue":
            body = {"transition": {"id": arguments["transitionId"]}, **pick_arguments("fields")}
            return "POST", f"{issue}/transitions", {}, body
        case "listJiraIssueComments":
            return "GET", f"{issue}/comment", pick_arguments("startAt", "maxResults", "orderBy"), None
        case "listJiraIssueChangelogs":
            return "GET", f"{issue}/changelog", pick_arguments("startAt", "maxResults"), None
        case "addOrEditJiraIssueComment":
            body = {"body": parse_text(arguments["commentBody"])}
            body |= {"visibility": arguments["commentVisibility"]} if "commentVisibility" in arguments else {}
            if "commentId" in arguments:
                return "PUT", f"{issue}/comment/{arguments['commentId']}", {}, body
            return "POST", f"{issue}/comment", {}, body
        case "downloadJiraIssueAttachment":
            return "GET", f"attachment/content/{arguments['attachmentId']}", {}, None
        case "createJiraIssueLink":
            ends = {side: {"key": arguments[side]} for side in ("inwardIssue", "outwardIssue")}
            return "POST", "issueLink", {}, {"type": {"name": arguments["linkType"]}, **ends}


def _render_text(owner, name):
    is_document = isinstance(owner.get(name), dict) and owner[name].get("type") == "doc"
    return owner | {name: "".join(map(_render_block, owner[name].get("content", ())))} if is_document else owner


def _render_block(node):
    if node["type"] != "mediaGroup":
        return to_html(node)
    files = (
        f'<div data-type="media" data-alt="{escape(file["attrs"]["alt"] or "")}"></div>' for file in node["content"]
    )
    return f'<div data-type="media-group">{"".join(files)}</div>'


def _render_issue(issue, view):
    """An issue only counts its comments."""
    fields = _render_text(issue["fields"], "description")
    if fields.get("comment"):
        fields = fields | {"comment": {"total": fields["comment"].get("total", 1)}}
    fields = {name: value for name, value in fields.items() if view != "compact" or name in _COMPACT_FIELDS}
    return {"appliedContentFormat": "html", "id": issue["id"], "key": issue.get("key", ""), "fields": fields}


class McpProxy:
    def __init__(self, jira_url, violations, prefix=""):
        self.violations, self.prefix = violations, prefix
        self.max_nodes = None
        """Wraps a search in nodes and shows only this many of each page, as the real server has been seen to."""
        self.listed_tools = [*PRIMARY_TOOLS, *RUNNERS]
        self.accepts_html = True
        self.called_operations = set()
        self.forced_response = None
        """The status and headers with which to answer every HTTP request."""
        self.url = ""
        self._jira = httpx.Client(base_url=f"{jira_url}/rest/api/3/", verify=False, trust_env=False)
        self.server = Server("jira", version="1", on_list_tools=self._list_tools, on_call_tool=self._call_tool)

    async def _list_tools(self, context, params):
        schemas = {
            name: build_input_schema(name if name in RUNNERS | OPERATIONS | PRIMARY_TOOLS else "atlassianUserInfo")
            for name in self.listed_tools
        }
        tools = [types.Tool(name=self.prefix + name, input_schema=schema) for name, schema in schemas.items()]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(self, context, params):
        tool, arguments = params.name.removeprefix(self.prefix), params.arguments or {}
        errors = _validate_arguments(tool, arguments) + ["it is not listed"] * (tool not in self.listed_tools)
        if tool in RUNNERS and not errors:
            runner, tool = tool, arguments["name"].removeprefix(self.prefix)
            arguments = arguments["inputs"] | {"cloudId": arguments["cloudId"]}
            errors = _validate_arguments(tool, arguments)
            errors += ["it has another runner"] * (tool.startswith("create") != (runner == "executeWrite"))
        self.violations += [f"{tool}: {error}" for error in errors]
        self.called_operations.add(tool)
        if errors or arguments.get("cloudId", SITE) != SITE:
            return _make_error(400, f"Invalid arguments: {errors or 'no such cloudId'}")
        if arguments.get("contentFormat") == "html" and not self.accepts_html:
            return _make_error(400, "The html content format is not enabled for this site.")
        method, path, query, body = build_rest_request(tool, arguments)
        if context.request:
            credentials = {"headers": {"authorization": context.request.headers["authorization"]}}
        else:
            credentials = {"auth": tuple(os.environ["JIRA_API_TOKEN"].split(":"))}
        reply = await anyio.to_thread.run_sync(
            lambda: self._jira.request(method, path, params=query, json=body, **credentials)
        )
        if reply.is_error:
            return _make_error(reply.status_code, reply.text)
        data = (
            {"downloadUrl": reply.headers["location"]} if reply.is_redirect else reply.json() if reply.content else {}
        )
        return _make_result({"data": self._render_result(tool, data, arguments.get("view", "compact"))}, False)

    def _render_result(self, tool, data, view):
        match tool:
            case "atlassianUserInfo":
                return {"account_id": data["accountId"], "name": data.get("displayName"), "account_status": "active"}
            case "getJiraIssue":
                fields = {
                    name: value for name, value in data["fields"].items() if name != "issuelinks" or view == "evidence"
                }
                return _render_issue(data | {"fields": fields}, view)
            case "searchJiraIssuesUsingJql":
                nodes = [_render_issue(issue, view) for issue in data["issues"]]
                if not self.max_nodes:
                    return data | {"issues": nodes}
                info = {"hasNextPage": not data["isLast"], "endCursor": data.get("nextPageToken")}
                remaining_count = len(nodes[self.max_nodes :])
                return {
                    "issues": {"nodes": nodes[: self.max_nodes], "pageInfo": info, "remainingCount": remaining_count}
                }
            case "listJiraIssueComments":
                comments = [_render_text(comment, "body") for comment in data.get("comments", ())]
                return data | {"comments": comments, "appliedContentFormat": "html"}
            case "addOrEditJiraIssueComment":
                return {"message": "Saved", "commentId": data["id"], "appliedContentFormat": "html"}
        return data

    @contextmanager
    def serve_http(self):
        manager = StreamableHTTPSessionManager(self.server, json_response=True)

        async def app(scope, receive, send):
            if not (forced_response := self.forced_response) and not parse_account(
                Headers(scope=scope).get("authorization", "")
            ):
                forced_response = 401, {}
            await (Response(None, *forced_response) if forced_response else manager.handle_request)(
                scope, receive, send
            )

        async def serve():
            async with manager.run():
                await web.serve([listener])

        web = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=1))
        with self._jira, socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v2/mcp"
            thread = threading.Thread(target=anyio.run, args=(serve,), daemon=True)
            thread.start()
            while thread.is_alive() and not web.started:
                time.sleep(0.005)
            try:
                yield self
            finally:
                web.should_exit = web.force_exit = True
                thread.join()


def _validate_arguments(tool, arguments):
    return [error.message for error in Draft202012Validator(build_input_schema(tool)).iter_errors(arguments)]


def _make_result(value, is_error):
    return types.CallToolResult(content=[types.TextContent(text=json.dumps(value))], is_error=is_error)


def _make_error(status, message):
    return _make_result({"error": True, "message": message, "statusCode": status}, True)


async def main():
    server = McpProxy(sys.argv[1], []).server
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main)
