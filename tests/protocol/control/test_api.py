"""The control API, and how its address and token are kept."""

import httpx
import pytest

from runtime.control import access
from runtime.testing.harness import virtual
from runtime.web.server import create_app


async def start_api_client(harness, token="secret"):
    fleet = (await harness.start()).fleet
    fleet.operator_token, fleet.runs["a-runs-token"] = token, None
    transport = httpx.ASGITransport(create_app(fleet))
    return fleet, httpx.AsyncClient(transport=transport, base_url="http://localhost")


@pytest.mark.parametrize("token", ["secret", ""])
@virtual
async def test_only_the_operators_token_is_accepted(harness, token):
    fleet, client = await start_api_client(harness, token)
    for header in (b"", b"Bearer ", b"Bearer a-runs-token", b"Bearer secre", b"Basic secret", "Bearer é".encode()):
        for method, path in (("GET", "/api/overview?token=secret"), ("POST", "/api/pause")):
            assert (await client.request(method, path, headers={"Authorization": header})).status_code == 401
    assert not fleet.get_halt_reason()
    reply = await client.post("/api/pause", headers={"Authorization": "bearer secret"})
    assert (reply.status_code, bool(fleet.get_halt_reason())) == ((200, True) if token else (401, False))


@virtual
async def test_invalid_requests_get_a_status_and_an_error_message(harness):
    _, client = await start_api_client(harness)
    for method, path, body, status, expected in [
        ("GET", "pause", b"", 405, "takes POST"),
        ("GET", "nothing", b"", 404, "/api/overview"),
        ("GET", "item?item=77", b"", 404, "no item 77"),
        ("GET", "item", b"", 400, "missing required field `item`"),
        ("GET", "items?limit=9999", b"", 400, "The limit is not valid"),
        ("GET", "transcript?run=../instance", b"", 400, "not the id of a run"),
        ("POST", "add", b"{", 400, "not valid"),
        ("POST", "add", b'{"title": "\xff"}', 400, "not valid"),
        ("POST", "add", b'{"title": "a", "lables": []}', 400, "unknown field `lables`"),
        ("POST", "add", b'{"title": "%s"}' % (b"x" * 2001), 400, "longer than 2,000 characters"),
        ("POST", "add", b'{"title": " "}', 409, "The title is empty"),
        ("POST", "add", b" " * (2**20 + 1), 413, "1 MB"),
    ]:
        reply = await client.request(method, f"/api/{path}", content=body, headers={"Authorization": "Bearer secret"})
        assert (path, reply.status_code) == (path, status)
        assert expected in reply.json()["error"]


def test_token_file_is_private_and_reused(tmp_path):
    first = access.load_or_create_token(tmp_path)
    assert (tmp_path / access.TOKEN_FILE).stat().st_mode & 0o777 == 0o600
    assert len(first) > 40 and access.load_or_create_token(tmp_path) == first


def test_unlocked_address_file_is_ignored(tmp_path):
    token = access.load_or_create_token(tmp_path)
    (tmp_path / access.ADDRESS_FILE).write_text("http://127.0.0.1:1\n")
    assert access.find_running_fleet(tmp_path) is None
    with access.advertise_address(tmp_path, "http://127.0.0.1:2"):
        assert access.find_running_fleet(tmp_path) == ("http://127.0.0.1:2", token)
    assert access.find_running_fleet(tmp_path) is None
