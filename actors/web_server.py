"""Serves metrics, health, webhooks and the agents' tools."""

from runtime.api import Kind


class WebServer(Kind):
    async def start(self) -> None:
        assert self.context.serve_http is not None
        self.context.background(self.context.serve_http)
