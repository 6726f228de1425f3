"""The MCP server that gives each run its tools."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
lazy import mcp_types as types
lazy from mcp.server import Server, ServerRequestContext
lazy from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from runtime.agent.mcp_import import import_mcp_server
from runtime.domain.model.settings import FLEET_MCP_SERVER
from runtime.domain.ports.tools import ToolHost

MAX_BODY_BYTES = 2**20
HOST_SCOPE_KEY = "boardmate.host"


@asynccontextmanager
async def open_tool_server(lookup: Callable[[str], ToolHost | None]) -> AsyncIterator[ASGIApp]:
    """Yield the app for `/mcp`. `lookup` finds the run that a bearer token belongs to.

    Entering this imports the MCP SDK, which blocks the event loop for about 0.5 s, so do it at start-up.
    """
    import_mcp_server()
    server: Server[Any] = Server(
        FLEET_MCP_SERVER,
        version="1",
        on_list_tools=_list_tools,
        on_call_tool=_call_tool,
        get_tool_input_schema=lambda name: None,
    )
    server.middleware.clear()  # by default it creates an OpenTelemetry span for each message
    manager = StreamableHTTPSessionManager(
        server, json_response=True, stateless=True, max_request_body_size=MAX_BODY_BYTES
    )
    async with manager.run():
        yield _BearerAuthentication(lookup, manager.handle_request)


class _BearerAuthentication:
    """A class, because Starlette's router takes a plain function for a request handler."""

    def __init__(self, lookup: Callable[[str], ToolHost | None], app: ASGIApp) -> None:
        self._lookup, self._app = lookup, app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        host = self._lookup(token.strip()) if scheme.lower() == "bearer" and token.strip() else None
        if host is None:
            refusal = PlainTextResponse("The token belongs to no current run.", 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)
        else:
            await self._app({**scope, HOST_SCOPE_KEY: host}, receive, send)


def _get_host(context: ServerRequestContext[Any]) -> ToolHost:
    assert context.request is not None
    host: ToolHost = context.request.scope[HOST_SCOPE_KEY]
    return host


async def _list_tools(context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
    tools = _get_host(context).tools
    return types.ListToolsResult(tools=[_describe_tool(name, t.description, t.arguments) for name, t in tools.items()])


async def _call_tool(context: ServerRequestContext[Any], params: types.CallToolRequestParams) -> types.CallToolResult:
    result = await _get_host(context).call(params.name, params.arguments or {})
    text = msgspec.json.encode(dict(result)).decode()
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error="error" in result)


@cache
def _describe_tool(name: str, description: str, arguments: type[msgspec.Struct] | bytes) -> types.Tool:
    schema = msgspec.json.decode(arguments) if isinstance(arguments, bytes) else msgspec.json.schema(arguments)
    schema = _inline_references(schema, schema.pop("$defs"))
    # The tool has its own name and description; the class's are for programmers.
    schema = {key: value for key, value in schema.items() if key not in ("title", "description")}
    # Without this flag, Claude Code defers the tools until the model searches for them.
    return types.Tool(name=name, description=description, input_schema=schema, _meta={"anthropic/alwaysLoad": True})


def _inline_references(node: Any, definitions: dict[str, Any]) -> Any:
    """Replace each `$ref` in `node`, as some models reject them. A recursive reference becomes any object."""
    if isinstance(node, list):
        return [_inline_references(each, definitions) for each in node]
    if not isinstance(node, dict):
        return node
    inlined = {key: _inline_references(value, definitions) for key, value in node.items() if key != "$ref"}
    if "$ref" not in node:
        return inlined
    name = node["$ref"].rpartition("/")[2]
    return _inline_references(definitions[name], definitions | {name: {"type": "object"}}) | inlined
