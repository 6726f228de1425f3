"""The real adapter, connected to a driver."""

from adapters.trackers.linear import provider
from adapters.trackers.linear.api import Api
from runtime.domain.ports.tracker import Connection
from tests.support.fakes.linear import TrackerDriver


def create_driver(monkeypatch, **keywords):
    """Return a driver that the adapter reaches in this process, with no socket. So does its file storage."""
    linear = TrackerDriver(**keywords)
    linear.server.url = "https://linear.invalid"
    monkeypatch.setattr(Api, "transport", linear.server.create_transport())
    return linear


def connect(linear, options=None, **connection):
    arguments = {"endpoint": linear.tracker["endpoint"], "api_key": linear.key, **connection}
    return provider.connect(
        Connection(
            name="main", options=provider.options(**{"team": "ENG", **linear.options, **(options or {})}), **arguments
        )
    )
