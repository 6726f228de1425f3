import hashlib
import hmac
from dataclasses import dataclass, field

import anyio
import httpx
import pytest
from trio.testing import MockClock

from runtime.domain.errors import NotFound, RateLimited, Rejected, SettingsError, Unauthorized, Unavailable
from runtime.domain.ports.tracker import Connection, Unobserved
from runtime.tracker.http import Http, Window, build_path, verify_signature

pytestmark = pytest.mark.anyio
TOKEN = "dummy-token-1234"
NOON = "Sat, 02 Jan 2027 12:00:00 GMT"


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": MockClock(autojump_threshold=0)}


@dataclass
class Server(Unobserved):
    """Returns `replies` in order, and then repeats the last one."""

    replies: list
    requests: list = field(default_factory=list)
    times: list = field(default_factory=list)
    observed: list = field(default_factory=list)

    async def handle_request(self, request):
        self.requests.append(request)
        self.times.append(anyio.current_time())
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if reply == "hang":
            await anyio.sleep_forever()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def request(self, method, status):
        self.observed.append((method, status))


def create_client(*replies, base="https://tracker.test/api", token=TOKEN, **options):
    server = Server(list(replies))
    connection = Connection(name="main", options=None, api_key=token, observer=server, now=lambda: 1000.0)
    headers = {"Authorization": f"token {token}", "X-Key": token}
    return Http(connection, base, headers, transport=httpx.MockTransport(server.handle_request), **options), server


def build_success(body=1, **headers):
    return httpx.Response(200, json=body, headers=headers)


def build_error(code, **headers):
    return httpx.Response(code, headers={name.replace("_", "-"): value for name, value in headers.items()})


@pytest.mark.parametrize(
    ("code", "kind"),
    [(401, Unauthorized), (403, Rejected), (404, NotFound), (408, Unavailable), (429, RateLimited), (502, Unavailable)],
)
async def test_a_status_becomes_one_line_without_the_token(code, kind):
    http, _ = create_client(httpx.Response(code, json={"message": f"no\nluck with {TOKEN}"}))
    with pytest.raises(kind) as caught:
        await http.get("user", int)
    assert type(caught.value) is kind
    assert str(caught.value) == f"Tracker main answered GET /api/user with {code}: no luck with [secret]."


async def test_a_read_is_retried_and_every_attempt_is_observed():
    http, server = create_client(httpx.ConnectError("refused"), build_error(500), build_success([1, 2]))
    assert await http.get("x", list[int], {"q": "a+b&c"}) == [1, 2]
    assert server.observed == [("GET", None), ("GET", 500), ("GET", 200)]
    assert server.requests[0].url.params["q"] == "a+b&c"


@pytest.mark.parametrize("fault", [httpx.ReadError(TOKEN), "hang", build_error(500), build_error(429, retry_after="1")])
@pytest.mark.parametrize(("kind", "attempt_count"), [("write", 1), ("idempotent", 3), ("read", 3)])
async def test_only_reads_and_idempotent_writes_are_retried(fault, kind, attempt_count):
    http, server = create_client(fault)
    with pytest.raises(Unavailable) as caught:
        await http.send("POST", "x", int, {}, kind)
    assert len(server.requests) == attempt_count
    assert TOKEN not in str(caught.value)


async def test_a_short_retry_after_is_awaited():
    http, server = create_client(build_error(429, retry_after="2"), build_success())
    assert await http.get("x", int) == 1
    assert server.times[1] - server.times[0] == pytest.approx(2)


@pytest.mark.parametrize("code", [429, 503])
@pytest.mark.parametrize("retry_after", ["60", "Sat, 02 Jan 2027 12:01:00 GMT"])
async def test_no_request_is_sent_during_a_long_pause(code, retry_after):
    http, server = create_client(build_error(code, retry_after=retry_after, date=NOON), build_success())
    for method in ("GET", "POST", "GET"):
        with pytest.raises(RateLimited) as caught:
            await http.request(method, "x")
    assert len(server.requests) == 1
    assert caught.value.retry_after == pytest.approx(60, abs=1)
    await anyio.sleep(60)
    assert await http.get("x", int) == 1


async def test_every_window_limits_writes_but_not_reads():
    http, server = create_client(build_success(), pace=[Window(2, 1), Window(5, 100)])
    async with anyio.create_task_group() as group:
        for _ in range(5):
            group.start_soon(http.request, "POST", "x")
    assert [round(time - server.times[0]) for time in server.times] == [0, 0, 1, 1, 2]
    with pytest.raises(RateLimited) as caught:
        await http.request("POST", "x")
    assert caught.value.retry_after == pytest.approx(98)
    assert await http.get("x", int) == 1


async def test_an_adapter_can_classify_a_reply():
    http, server = create_client(
        build_success("slow down"), classify=lambda reply: RateLimited(f"{TOKEN} {reply.json(str)}", 60)
    )
    with pytest.raises(RateLimited, match=r"^\[secret\] slow down$"):
        await http.get("x", str)
    with pytest.raises(RateLimited):
        await http.get("x", str)
    assert len(server.requests) == 1


async def test_an_unchanged_reply_comes_from_the_cache_with_the_new_time():
    http, server = create_client(build_success(7, etag='"a"'), build_error(304, date=NOON), etags=True)
    await http.get("x", int)
    assert http.now() == 1000
    reply = await http.request("GET", "x")
    assert server.requests[1].headers["if-none-match"] == '"a"'
    assert (reply.json(int), reply.date, http.now()) == (7, 1798891200, 1798891200)


async def test_pagination_stays_on_the_base_url():
    http, server = create_client(
        build_success(1, link='<https://elsewhere.test/y?page=2>; rel="next"'), build_success(2)
    )
    assert [reply.json(int) async for reply in http.pages("x")] == [1, 2]
    assert server.requests[1].url == "https://tracker.test/api/x?page=2"


@pytest.mark.parametrize("other_origin", ["https://elsewhere.test/", "http://tracker.test/", "https://tracker.test:8/"])
async def test_the_credential_is_never_sent_to_another_origin(other_origin):
    http, server = create_client(build_error(302, location=other_origin))
    with pytest.raises(Unavailable, match="redirects to"):
        await http.get("x", int)
    assert {str(request.url) for request in server.requests} == {"https://tracker.test/api/x"}
    http, server = create_client(build_error(302, location=other_origin), build_success())
    assert (await http.request("GET", "x", download=True)).body == b"1"
    assert TOKEN not in str(server.requests[1].headers.raw)


async def test_a_redirect_never_turns_a_write_into_a_read():
    http, server = create_client(
        build_error(307, location="/api/y"), build_error(301, location="/api/z"), build_success()
    )
    with pytest.raises(Unavailable, match="301"):
        await http.send("POST", "x", int, [1])
    assert [(request.method, request.content) for request in server.requests] == [("POST", b"[1]")] * 2


async def test_an_oversized_or_malformed_reply_raises():
    with pytest.raises(Rejected, match="more than 10 bytes"):
        await create_client(build_success("x" * 20), max_bytes=10)[0].get("x", str)
    with pytest.raises(Unavailable, match="expected JSON"):
        await create_client(httpx.Response(200, text="<html>"))[0].get("x", int)


@pytest.mark.parametrize("base", ["tracker.test", "ftp://a.test", "https://me:pw@a.test", "http://a.test:x", ""])
async def test_an_invalid_url_names_its_key(base):
    with pytest.raises(SettingsError, match=r"trackers\.main\.endpoint"):
        create_client(base=base)


async def test_a_token_is_stripped_and_cannot_add_a_header():
    http, server = create_client(build_success(), token=TOKEN + "\r\n")
    await http.get("x", int)
    assert server.requests[0].headers["x-key"] == TOKEN
    with pytest.raises(SettingsError, match=r"trackers\.main\.api_key"):
        create_client(token="a\nb: c")


def test_a_segment_stays_one_segment():
    assert build_path("a/../b?c#d%", 7) == "a%2F..%2Fb%3Fc%23d%25/7"
    with pytest.raises(NotFound):
        build_path("issues", "..")


def test_signatures():
    signature_hex = hmac.new(b"key", b"body", hashlib.sha256).hexdigest()
    assert verify_signature("key", b"body", signature_hex)
    assert verify_signature("key", b"body", f"sha256={signature_hex}", "sha256=")
    assert not any(verify_signature("key", b"other", signature) for signature in (signature_hex, None, "é"))
    assert not verify_signature("", b"body", hmac.new(b"", b"body", hashlib.sha256).hexdigest())


@pytest.mark.parametrize("status", [429, 503])
async def test_a_limit_on_a_route_pauses_only_that_route(status):
    http, server = create_client(build_error(status, retry_after="60"), build_success())
    with pytest.raises(Unavailable):
        await http.request("POST", "posts", route="posts")
    await http.request("GET", "items", route="items")
    await http.request("GET", "user")
    with pytest.raises(RateLimited, match="for posts allows more in 60 s") as caught:
        await http.request("POST", "posts", route="posts")
    assert (caught.value.route, len(server.requests), server.times[-1] - server.times[0]) == ("posts", 3, 0)
    await anyio.sleep(58)
    await http.request("POST", "posts", route="posts")
    assert server.times[-1] - server.times[0] == 60


async def test_a_limit_without_a_route_pauses_every_route():
    http, server = create_client(build_error(429), classify=lambda _: RateLimited("Global.", 60))
    for route in ("posts", "items"):
        with pytest.raises(RateLimited) as caught:
            await http.request("GET", route, route=route)
        assert not caught.value.route
    assert len(server.requests) == 1
