"""Acts for an agent in the mode `wait`: calls its tools, and ends its turn."""

import json
import os
import signal
from pathlib import Path

import httpx

HTTP = httpx.Client(timeout=300, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


class Turn:
    """The turn that the agent logged in the `prompt` event `event`."""

    def __init__(self, event):
        self.at, self.item, self._detail = event
        self.workspace, self.image_count = Path(self._detail["cwd"]), self._detail["image_count"]

    def call_tool(self, name, /, **arguments):
        server = self._detail["server"]
        headers = {header["name"]: header["value"] for header in server["headers"]}
        headers["Accept"] = "application/json, text/event-stream"
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        reply = HTTP.post(server["url"], json=body, headers=headers)
        result = reply.json()["result"]
        assert not result.get("isError"), result
        return json.loads(result["content"][0]["text"])

    def end_with_tool(self, name, /, **arguments):
        self.call_tool(name, **arguments)
        os.kill(self._detail["pid"], signal.SIGUSR1)


def wait_for_turn(scratch, number):
    """Return the turn of the fleet's prompt `number`, counted from 1."""
    return Turn(scratch.wait_for_events("prompt", number)[number - 1])
