"""The gateway's server, on loopback, between real HTTP clients and mock servers."""

import gzip
import json
import socket
import ssl
import threading
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace

import anyio
import anyio.lowlevel
import httpx
import pytest
from anyio.streams.tls import TLSStream

from runtime.domain.ports.gateway import NetworkAccess
from runtime.domain.rules.hosts import parse_host_pattern
from runtime.execution.gateway import client as client_module
from runtime.execution.gateway import model_calls, provider_call
from runtime.execution.gateway.dialer import Dialer
from runtime.execution.gateway.policy import Endpoint, HostPolicy
from runtime.execution.gateway.providers import Route
from runtime.execution.gateway.server import MAX_CONCURRENT_LOOKUPS, GatewayServer
from runtime.execution.gateway.sockets import MAX_READ_SIZE, accept_connections
from runtime.kernel.tasks import open_background_tasks
from tests.adapters.pool.cluster import create_certificate
from tests.support.executors import wait_until
from tests.support.gateway import MockServer, RecordingListener, build_anthropic_events, send_model_reply

pytestmark = pytest.mark.anyio

KEY = "dummy-0123456789-not-a-real-key"
REQUEST = {"model": "claude-sonnet-4-5", "stream": True, "max_tokens": 2000, "messages": []}
MODEL_PATH = b"/token/anthropic/v1/messages"
DNS = {"docs.example": "192.0.2.1", "other.example": "192.0.2.1", "rebound.example": "127.0.0.1"}


class LoopbackDialer(Dialer):
    """After the real checks, it dials loopback, where the mock servers are."""

    async def resolve_endpoint(self, scheme, endpoint, limiter):
        destination = await super().resolve_endpoint(scheme, endpoint, limiter)
        return destination if destination.proxy else replace(destination, addresses=["127.0.0.1"])


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """The names that were resolved. No query leaves the test."""
    names = []

    def resolve_name(host, port, *_, **__):
        names.append(host)
        if host not in DNS:
            raise socket.gaierror("Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (DNS[host], port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_name)
    return names


@pytest.fixture
def start_server():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(MockServer(*arguments, **options))


@dataclass
class GatewayClient:
    port: int
    http: httpx.AsyncClient
    access: NetworkAccess
    listener: RecordingListener

    def get_url(self, path=MODEL_PATH):
        return f"http://127.0.0.1:{self.port}{path.decode()}"

    async def call_model(self, **options):
        return await self.http.post(self.get_url(), json=REQUEST, **options)

    async def get_proxied(self, url, **options):
        async with httpx.AsyncClient(proxy=self.get_url(b""), trust_env=False, **options) as client:
            return await client.get(url)

    async def send_raw(self, data):
        """Return all that the gateway sends until it closes the connection."""
        async with await anyio.connect_tcp("127.0.0.1", self.port) as stream:
            await stream.send(data)
            return b"".join([chunk async for chunk in stream])


@asynccontextmanager
async def open_gateway(
    model_url="http://127.0.0.1:1", allowed=(), variables=None, phase="agent", key=KEY, **listener_options
):
    listener, dialer = RecordingListener(**listener_options), LoopbackDialer(variables or {})
    access = NetworkAccess(phase=phase, listener=listener)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        server = GatewayServer(
            address=Endpoint(*listening.getsockname()),
            token="token",
            routes=[Route("anthropic", "anthropic", model_url, {"x-api-key": key} if key else {})],
            model_calls=model_calls.ModelCallForwarder({}, listener, has_login=False),
            policy=HostPolicy(phase=phase, allowed=list(map(parse_host_pattern, allowed)), model_hosts=[], forwards={}),
            access=access,
            dialer=dialer,
        )
        async with open_background_tasks() as tasks, httpx.AsyncClient(trust_env=False, timeout=60) as http:
            tasks.start_soon(accept_connections, listening, server.serve_http)
            yield GatewayClient(server.address.port, http, access, listener)


async def test_the_provider_gets_the_real_key_and_the_agent_an_unchanged_reply(start_server):
    model = start_server(send_model_reply)
    async with open_gateway(f"{model.url}/base") as gateway:
        headers = {"Authorization": "Bearer other", "x-api-key": "stand-in", "anthropic-beta": "feature"}
        reply = await gateway.call_model(headers=headers, params={"beta": "true", "key": "other"})
    (request,) = model.requests
    assert request.path == "/base/v1/messages?beta=true" and json.loads(request.body) == REQUEST
    assert request.headers.get_all("x-api-key") == [KEY] and "authorization" not in request.headers
    assert request.headers["anthropic-beta"] == "feature"
    assert reply.content == b"".join(build_anthropic_events())
    assert [(call.outcome, call.spend.usd) for call in gateway.listener.calls] == [("ok", pytest.approx(0.315))]


async def test_a_route_without_a_key_passes_on_the_agents_own(start_server):
    model = start_server(send_model_reply)
    async with open_gateway(model.url, key=None) as gateway:
        await gateway.call_model(headers={"Authorization": "Bearer from-a-file"})
    assert [request.headers["authorization"] for request in model.requests] == ["Bearer from-a-file"]


async def test_a_call_over_budget_is_refused_before_it_is_sent(start_server):
    model = start_server(send_model_reply)
    async with open_gateway(model.url, budget_usd=1) as gateway:
        replies = [await gateway.call_model() for _ in range(5)]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 200, 403]
    assert "the budget is spent" in replies[-1].json()["error"]["message"]
    assert len(model.requests) == len(gateway.listener.calls) == 4
    assert len({request.client_address for request in model.requests}) == 1, "the connection is reused"


async def test_events_are_not_buffered_and_an_abandoned_stream_is_charged(start_server, monkeypatch):
    monkeypatch.setattr(model_calls, "DRAIN_TIMEOUT", 0)
    is_closed = threading.Event()

    def send_first_event(handler):
        handler.start_reply(200, {"Content-Type": "text/event-stream"})
        handler.send_chunk(build_anthropic_events()[0])
        handler.rfile.read(1)
        is_closed.set()

    async with open_gateway(start_server(send_first_event).url) as gateway:
        async with gateway.http.stream("POST", gateway.get_url(), json=REQUEST) as reply:
            assert await anext(reply.aiter_raw()) == build_anthropic_events()[0]
        await wait_until(lambda: gateway.listener.calls and is_closed.is_set())
    (call,) = gateway.listener.calls
    assert (call.outcome, call.is_estimate, gateway.listener.reserved) == ("aborted", True, set())
    assert call.spend.usd >= 0.3


async def test_disconnecting_before_the_usage_does_not_lower_the_charge(start_server, monkeypatch):
    monkeypatch.setattr(model_calls, "DRAIN_TIMEOUT", 60)
    has_disconnected = threading.Event()

    def send_usage_late(handler):
        first, *rest = build_anthropic_events(output_tokens=50_000)
        handler.start_reply(200, {"Content-Type": "text/event-stream"})
        handler.send_chunk(first)
        has_disconnected.wait()
        for chunk in (*[b": ping\n\n" * 10_000] * 10, *rest, b""):
            handler.send_chunk(chunk)

    async with open_gateway(start_server(send_usage_late).url) as gateway:
        async with gateway.http.stream("POST", gateway.get_url(), json=REQUEST) as reply:
            await anext(reply.aiter_raw())
        has_disconnected.set()
        await wait_until(lambda: gateway.listener.calls)
    assert [(call.is_estimate, call.spend.tokens) for call in gateway.listener.calls] == [(False, 150_000)]


async def test_a_call_in_progress_is_charged_when_its_process_ends(start_server):
    model = start_server(lambda handler: handler.rfile.read(1))
    with socket.socket() as connection:
        async with open_gateway(model.url) as gateway:
            connection.connect(("127.0.0.1", gateway.port))
            body = json.dumps(REQUEST).encode()
            connection.sendall(
                b"POST %s HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (MODEL_PATH, len(body), body)
            )
            await wait_until(lambda: model.requests)
    assert [(call.outcome, call.spend.usd > 0) for call in gateway.listener.calls] == [("aborted", True)]


async def test_a_compressed_reply_is_metered(start_server):
    def send_compressed(handler):
        handler.start_reply(200, {"Content-Type": "text/event-stream", "Content-Encoding": "gzip"})
        handler.send_chunk(gzip.compress(b"".join(build_anthropic_events())))
        handler.send_chunk(b"")

    async with open_gateway(start_server(send_compressed).url) as gateway:
        assert (await gateway.call_model()).content == b"".join(build_anthropic_events())
    assert gateway.listener.calls[0].spend.usd == pytest.approx(0.315)


async def test_an_error_that_quotes_the_key_is_masked(start_server):
    def quote_key(handler):
        handler.start_reply(401, {"X-Detail": KEY})
        body = json.dumps({"error": {"message": f"Invalid key {KEY}"}}).encode()
        for chunk in (body[:45], body[45:], b""):
            handler.send_chunk(chunk)

    async with open_gateway(start_server(quote_key).url) as gateway:
        reply = await gateway.call_model()
    (call,) = gateway.listener.calls
    assert (reply.status_code, call.outcome, call.spend.usd) == (401, "unauthorized", 0)
    assert "Invalid key" in reply.text and KEY not in f"{reply.text} {reply.headers.raw} {call.message}"


def send_endless_reply(handler, status=200):
    handler.start_reply(status, {"Content-Type": "text/event-stream"})
    while True:
        handler.send_chunk(b"x" * 65536)


def send_broken_chunk(handler):
    handler.start_reply(200, {"Content-Type": "text/event-stream"})
    handler.wfile.write(b"not a chunk\r\n")


@pytest.mark.parametrize(
    ("respond", "expected_status", "expected_text"),
    [
        (lambda handler: handler.wfile.write(b"not HTTP\r\n\r\n"), 502, "failed"),
        (lambda handler: setattr(handler, "close_connection", True), 502, "failed"),
        (lambda handler: send_endless_reply(handler, 500), 502, "larger than 1 MB"),
        (send_endless_reply, None, "larger than 2 MB"),
        (send_broken_chunk, None, "failed"),
    ],
)
async def test_a_bad_reply_ends_only_its_own_call(start_server, monkeypatch, respond, expected_status, expected_text):
    monkeypatch.setattr(provider_call, "MAX_REPLY_SIZE", 2 * 2**20)
    model, status, text = start_server(respond), None, ""
    async with open_gateway(model.url) as gateway:
        with suppress(httpx.RemoteProtocolError):  # a reply that has begun can only be cut off
            reply = await gateway.call_model()
            status, text = reply.status_code, reply.text
        model.respond = send_model_reply
        assert (await gateway.call_model()).status_code == 200
    failed, _ = gateway.listener.calls
    assert (status, failed.outcome) == (expected_status, "outage") and expected_text in (text or failed.message)


async def test_an_unreachable_provider_is_a_free_outage():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with open_gateway(f"http://127.0.0.1:{unused.getsockname()[1]}") as gateway:
            assert (await gateway.call_model()).status_code == 502
    assert [(call.outcome, call.spend.usd) for call in gateway.listener.calls] == [("outage", 0)]


def build_post(headers, body=b"", path=MODEL_PATH):
    return b"POST %s HTTP/1.1\r\nHost: a\r\n%s\r\n\r\n%s" % (path, headers, body)


BAD_REQUESTS = {
    "not HTTP": (b"\x16\x03\x01 hello\r\n\r\n", 400, "not valid HTTP"),
    "endless headers": (b"GET / HTTP/1.1\r\nX: " + b"x" * 100_000, 431, "larger than 64 kB"),
    "large headers": (build_post(b"X: " + b"x" * 100_000), 431, "larger than 64 kB"),
    "unfinished headers": (b"GET / HTTP/1.1\r\n", 408, "did not arrive"),
    "two lengths": (build_post(b"Content-Length: 1\r\nContent-Length: 2"), 400, "not valid HTTP"),
    "declared too large": (build_post(b"Content-Length: 99999999999"), 413, "larger than 1 MB"),
    "endless body": (build_post(b"Transfer-Encoding: chunked", b"fffffff\r\n" + b"x" * 2**21), 413, "larger than 1 MB"),
    "broken chunk": (build_post(b"Transfer-Encoding: chunked", b"zz\r\n"), 400, "not valid HTTP"),
    "not JSON": (build_post(b"Content-Length: 1", b"{"), 400, "JSON"),
    "compressed": (build_post(b"Content-Encoding: zstd"), 415, "cannot be metered"),
    "WebSocket": (build_post(b"Upgrade: websocket"), 426, "use HTTP"),
    "other token": (build_post(b"X: 1", path=b"/other/anthropic/v1/messages"), 404, "no such model route"),
    "dot segments": (build_post(b"X: 1", path=b"/token/anthropic/../../v1/files"), 404, "no such model route"),
    "not inference": (build_post(b"X: 1", path=b"/token/anthropic/v1/files"), 403, "/v1/files"),
    "no port": (b"CONNECT docs.example HTTP/1.1\r\nHost: a\r\n\r\n", 400, "HOST:PORT"),
    "wildcard": (b"CONNECT *.example:443 HTTP/1.1\r\nHost: a\r\n\r\n", 400, "HOST:PORT"),
    "other scheme": (b"GET ftp://docs.example/ HTTP/1.1\r\nHost: a\r\n\r\n", 400, "http:// or https://"),
    "large port": (b"GET http://docs.example:99999/ HTTP/1.1\r\nHost: a\r\n\r\n", 400, "http:// or https://"),
}


async def test_a_bad_request_gets_an_error_that_names_the_cause(start_server, monkeypatch):
    monkeypatch.setattr(model_calls, "MAX_REQUEST_SIZE", 2**20)
    model, replies = start_server(send_model_reply), {}
    async with open_gateway(model.url) as gateway:
        for name, (request, _, expected_text) in BAD_REQUESTS.items():
            monkeypatch.setattr(client_module, "HEAD_TIMEOUT", 0.01 if name == "unfinished headers" else 60)
            reply = (await gateway.send_raw(request)).decode()
            replies[name] = int(reply.split()[1]), expected_text if expected_text in reply else reply
        assert (await gateway.call_model()).status_code == 200
    assert replies == {name: (status, text) for name, (_, status, text) in BAD_REQUESTS.items()}
    assert len(model.requests) == len(gateway.listener.calls) == 1


async def test_an_unlisted_host_is_refused_without_a_dns_query(start_server, lookups):
    server = start_server()
    async with open_gateway() as gateway:
        reply = await gateway.get_proxied(f"http://docs.example:{server.port}/")
        assert reply.status_code == 403 and "docs.example" in reply.text and "request_host" in reply.text
        assert not lookups and not server.requests
        assert [address for address, _ in gateway.listener.refusals] == [f"docs.example:{server.port}"]

        gateway.listener.approved.add(("docs.example", server.port))
        assert (await gateway.get_proxied(f"http://docs.example:{server.port}/")).text == "hello"
        assert lookups == ["docs.example"]


async def test_slow_lookups_of_one_process_delay_no_other_lookup(start_server, monkeypatch):
    port, resolve_name, blocked_names, release = start_server().port, socket.getaddrinfo, [], threading.Event()

    def resolve_slowly(host, *arguments, **options):
        if "slow" in str(host):
            blocked_names.append(host)
            release.wait()
        return resolve_name(host.decode() if isinstance(host, bytes) else host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_slowly)
    async with (
        open_gateway(phase="setup") as flooding,
        open_gateway(phase="setup") as other,
        open_background_tasks() as tasks,
    ):
        try:
            for index in range(40):
                tasks.start_soon(flooding.send_raw, b"CONNECT slow%d.example:443 HTTP/1.1\r\nHost: a\r\n\r\n" % index)
            await wait_until(lambda: len(blocked_names) >= MAX_CONCURRENT_LOOKUPS)
            assert await anyio.getaddrinfo("docs.example", 443), "as for a tracker or a model's provider"
            assert (await other.get_proxied(f"http://docs.example:{port}/")).text == "hello"
            assert len(blocked_names) == MAX_CONCURRENT_LOOKUPS
        finally:
            release.set()


async def test_reads_per_loop_iteration_are_bounded_across_connections():
    connection_count, size, iteration, sizes_by_iteration = 20, 50_000, 0, Counter()

    async def read_all(stream):
        async for data in stream:
            sizes_by_iteration[iteration] += len(data)

    with socket.create_server(("127.0.0.1", 0)) as listening:
        for _ in range(connection_count):
            with socket.socket() as client:
                client.connect(listening.getsockname())
                client.sendall(bytes(size))
        async with open_background_tasks() as tasks:
            tasks.start_soon(accept_connections, listening, read_all)
            while sizes_by_iteration.total() < connection_count * size:
                iteration += 1
                await anyio.lowlevel.checkpoint()
    assert max(sizes_by_iteration.values()) <= MAX_READ_SIZE


async def test_setup_records_the_hosts_that_it_uses(start_server):
    port = start_server().port
    async with open_gateway(phase="setup") as gateway:
        hosts = ("DOCS.example", "rebound.example", "unknown.example", "127.0.0.1")
        statuses = [(await gateway.get_proxied(f"http://{host}:{port}/")).status_code for host in hosts]
    assert statuses == [200, 403, 502, 403]
    assert gateway.access.log.used == {f"docs.example:{port}"}
    assert gateway.access.log.refused == {f"rebound.example:{port}", f"127.0.0.1:{port}"}


async def test_a_plain_request_is_forwarded_with_the_allowed_host_header(start_server):
    server = start_server()
    async with open_gateway(allowed=[f"docs.example:{server.port}"]) as gateway:
        head = f"POST http://docs.example:{server.port}/a%2Fb?c HTTP/1.0\r\nHost: other.example\r\nContent-Length: 2"
        assert (await gateway.send_raw(f"{head}\r\n\r\nhi".encode())).endswith(b"\r\n\r\nhello")
    (request,) = server.requests
    assert (request.path, request.body) == ("/a%2Fb?c", b"hi")
    assert request.headers.get_all("host") == [f"docs.example:{server.port}"]


async def test_a_tunnel_carries_tls_only_for_the_allowed_name(start_server, tmp_path):
    files = create_certificate(tmp_path, "127.0.0.1", "docs.example", "other.example")
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server_context.load_cert_chain(files["cert_file"], files["key_file"])
    server, context = start_server(tls=server_context), ssl.create_default_context(cafile=files["ca_file"])
    async with open_gateway(allowed=[f"docs.example:{server.port}"]) as gateway:
        assert (await gateway.get_proxied(f"https://docs.example:{server.port}/", verify=context)).text == "hello"
        async with await anyio.connect_tcp("127.0.0.1", gateway.port) as stream:
            await stream.send(b"CONNECT docs.example:%d HTTP/1.1\r\nHost: a\r\n\r\n" % server.port)
            assert (await stream.receive()).startswith(b"HTTP/1.1 200")
            with pytest.raises((anyio.BrokenResourceError, anyio.EndOfStream)):
                await TLSStream.wrap(stream, hostname="other.example", ssl_context=context)
    assert len(server.requests) == 1 and "other.example" in gateway.listener.refusals[0][1]


async def test_the_operator_proxy_is_chained_with_its_login(start_server):
    def act_as_proxy(handler):
        if handler.command != "CONNECT":
            return send_model_reply(handler)
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nbanner ")
        handler.wfile.write(handler.rfile.read().upper())
        handler.close_connection = True

    proxy = start_server(act_as_proxy)
    variables = {"all_proxy": f"http://user:password@127.0.0.1:{proxy.port}"}
    async with open_gateway("http://model.example", ["unknown.example"], variables) as gateway:
        assert (await gateway.call_model()).status_code == 200
        assert (await gateway.get_proxied("http://unknown.example/a")).status_code == 200
        async with await anyio.connect_tcp("127.0.0.1", gateway.port) as stream:
            await stream.send(b"CONNECT unknown.example:443 HTTP/1.1\r\nHost: a\r\n\r\nping")
            await stream.send_eof()
            assert b"".join([chunk async for chunk in stream]).endswith(b"\r\n\r\nbanner PING")
    paths = ["http://model.example/v1/messages", "http://unknown.example/a", "unknown.example:443"]
    assert [request.path for request in proxy.requests] == paths
    assert {request.headers["proxy-authorization"] for request in proxy.requests} == {"Basic dXNlcjpwYXNzd29yZA=="}


async def test_a_client_that_ignores_no_proxy_still_reaches_the_model(start_server):
    body = json.dumps(REQUEST).encode()
    async with open_gateway(start_server(send_model_reply).url) as gateway:
        connect = b"CONNECT 127.0.0.1:%d HTTP/1.1\r\nHost: a\r\n\r\n" % gateway.port
        headers = b"Connection: close\r\nContent-Length: %d" % len(body)
        assert b"message_stop" in await gateway.send_raw(connect + build_post(headers, body))
        assert b"message_stop" in await gateway.send_raw(build_post(headers, body, gateway.get_url().encode()))
