import json

import httpx
import httpx2
import jsonschema
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import INVALID_REQUEST, PARSE_ERROR

from runtime.agent.mcp_server import MAX_BODY_BYTES
from runtime.domain.ports.tools import Arguments, Tool
from tests.support.executors import EchoToolHost, serve_tools

pytestmark = pytest.mark.anyio


class Tree(Arguments):
    children: list[Tree]


@pytest.fixture
def hosts():
    return {"one": EchoToolHost(), "two": EchoToolHost()}


@pytest.fixture
async def http(hosts):
    headers = {"Authorization": "Bearer one", "Accept": "application/json, text/event-stream"}
    async with serve_tools(hosts) as url, httpx.AsyncClient(base_url=url, headers=headers, trust_env=False) as client:
        yield client


async def post_request(http, method, **params):
    return (await http.post("", json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params})).json()


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
async def test_the_sdk_client_reaches_its_own_run(hosts, mode):
    async with (
        serve_tools(hosts) as url,
        httpx2.AsyncClient(headers={"Authorization": "Bearer two"}, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        assert [tool.name for tool in (await client.list_tools()).tools] == ["finish", "decide"]
        done, failed = await client.call_tool("finish", {"summary": "é"}), await client.call_tool("other")
    assert (json.loads(done.content[0].text), done.is_error) == ({"echo": {"summary": "é"}}, False)
    assert (json.loads(failed.content[0].text), failed.is_error) == ({"error": "There is no tool other"}, True)
    assert (len(hosts["one"].calls), len(hosts["two"].calls)) == (0, 2)


@pytest.mark.parametrize("version", ["2025-03-26", "2025-06-18", "2025-11-25"])
async def test_it_negotiates_the_requested_version(http, version):
    hello = await post_request(
        http, "initialize", protocolVersion=version, capabilities={}, clientInfo={"name": "a", "version": "1"}
    )
    assert hello["result"]["protocolVersion"] == version
    assert (await http.post("", json={"jsonrpc": "2.0", "method": "notifications/initialized"})).status_code == 202


async def test_schemas_are_inlined_and_always_loaded(http, hosts):
    hosts["one"].tools["tree"] = Tool("tree", "Nests.", Tree, None)
    tools = (await post_request(http, "tools/list"))["result"]["tools"]
    assert "$ref" not in json.dumps(tools)
    assert all(tool["_meta"] == {"anthropic/alwaysLoad": True} for tool in tools)
    decide = jsonschema.Draft202012Validator(tools[1]["inputSchema"])
    assert decide.is_valid({"title": "a", "then": {"summary": "b"}})
    assert not decide.is_valid({"title": "a", "then": {"summary": 1}})
    assert "title" in decide.schema["properties"]


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer three", "Basic one", "one"])
async def test_only_a_current_token_is_accepted(http, hosts, header):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "finish"}}
    assert (await http.post("", json=call, headers={"Authorization": header})).status_code == 401
    assert hosts["one"].calls == []


@pytest.mark.parametrize("version", ["2025-06-18", "2026-07-28"])
@pytest.mark.parametrize("chunked", [False, True])
async def test_a_large_body_is_refused(http, version, chunked):
    async def generate_chunks():
        yield b" " * (MAX_BODY_BYTES + 1)

    headers = {"MCP-Protocol-Version": version, "Content-Type": "application/json"}
    body = generate_chunks() if chunked else b" " * (MAX_BODY_BYTES + 1)
    assert (await http.post("", content=body, headers=headers)).status_code == 413


@pytest.mark.parametrize(
    ("body", "code"),
    [
        pytest.param(b"", PARSE_ERROR, id="empty"),
        pytest.param(b"{", PARSE_ERROR, id="truncated"),
        pytest.param(b"[]", INVALID_REQUEST, id="array"),
        pytest.param(b"\xff", PARSE_ERROR, id="not UTF-8"),
        pytest.param(b'{"method": "a", "params": {"a": ' + b"[" * 10**5, PARSE_ERROR, id="deeply nested"),
    ],
)
async def test_a_malformed_body_is_refused(http, body, code):
    response = await http.post("", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, response.json()["error"]["code"]) == (400, code)


async def test_protocol_errors(http):
    assert (await post_request(http, "resources/list"))["error"]["code"] == -32601
    assert (await post_request(http, "tools/call", name=5))["error"]["code"] == -32602
    assert (await http.get("")).status_code == 405
