"""The commands' client, against a server that loses its responses."""

import json
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from runtime.cli import client
from runtime.control import requests
from runtime.control.views import ActionResult
from runtime.domain.errors import BoardmateError


@pytest.mark.parametrize("lost_count", [1, client.MAX_ACTION_ATTEMPTS])
def test_an_action_is_repeated_with_its_key_after_a_lost_response(tmp_path, monkeypatch, lost_count):
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if len(bodies) > lost_count:
                self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"message": "Added."}')

    is_lost = lost_count == client.MAX_ACTION_ATTEMPTS
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(client.FleetClient, "find_running_fleet", lambda _: (address, "token"))
        monkeypatch.setattr(client, "RETRY_DELAY", 0)
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(BoardmateError, match="did not answer") if is_lost else nullcontext():
                result = client.FleetClient(tmp_path / "fleet.toml").send_request(requests.Add("Title"), ActionResult)
                assert result.message == "Added."
        finally:
            server.shutdown()
    assert bodies[0]["idempotency_key"] and bodies == [bodies[0]] * min(lost_count + 1, client.MAX_ACTION_ATTEMPTS)
