import signal
import socket

import anyio
import httpx
import pytest
from starlette.responses import PlainTextResponse

from runtime.control.access import format_address
from runtime.web.hosting import serve_app
from tests.support.executors import TOKEN, EchoToolHost, serve_tools

pytestmark = pytest.mark.anyio


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
async def client():
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        yield client


async def test_the_server_leaves_signal_handlers_unchanged(listener, client):
    def get_handlers():
        return [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)]

    expected = get_handlers()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve_app, PlainTextResponse("ok"), listener)
        await client.get(format_address(listener))
        assert get_handlers() == expected
        tasks.cancel_scope.cancel()


async def test_a_second_server_takes_over_the_listener_and_the_clients(listener, client):
    for text in ("first", "second"):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(serve_app, PlainTextResponse(text), listener)
            assert (await client.get(format_address(listener))).text == text
            tasks.cancel_scope.cancel()


async def test_oversized_headers_close_their_connection(listener, client):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve_app, PlainTextResponse("ok"), listener)
        async with await anyio.connect_tcp(*listener.getsockname()) as stream:
            await stream.send(b"POST /mcp HTTP/1.1\r\n")
            with pytest.raises(anyio.BrokenResourceError):
                for _ in range(64):  # megabytes, which is more than the sockets' buffers hold
                    await stream.send(b"X-Padding: %s\r\n" % (b"a" * 1011) * 1024)
        assert (await client.get(format_address(listener))).text == "ok"
        tasks.cancel_scope.cancel()


async def test_shutdown_cancels_a_tool_call_in_progress_and_logs_nothing(client, caplog):
    call_started, call_ended, status_codes = anyio.Event(), anyio.Event(), []

    class BlockingHost(EchoToolHost):
        async def call(self, name, arguments):
            call_started.set()
            try:
                await anyio.sleep_forever()
            finally:
                call_ended.set()

    async def call_tool(url):
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "finish"}}
        status_codes.append(
            (await client.post(url, json=body, headers={"Authorization": f"Bearer {TOKEN}"})).status_code
        )

    async with anyio.create_task_group() as tasks, serve_tools({TOKEN: BlockingHost()}) as url:
        tasks.start_soon(call_tool, url)
        await call_started.wait()
    assert (status_codes, call_ended.is_set(), caplog.messages) == ([503], True, [])
