"""Connects a chat client to a fake, and polls its feed as the runtime's poller does."""

import socket
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from importlib import import_module

import anyio
import msgspec
import yarl

from runtime.domain.ports.tracker import Connection, Unobserved


class ProblemRecorder(Unobserved, dict):
    def problem(self, subject, message):
        self.update({subject: message}) if message else self.pop(subject, None)


class ChatHarness:
    def __init__(self, kind, driver):
        self.provider = import_module(f"adapters.trackers.{kind}").provider
        self.driver, self.fake, self.server, self.problems = driver, driver.fake, driver.server, ProblemRecorder()

    def connect(self, options=(), **changes):
        table = self.driver.tracker | dict(options)
        connection = Connection(
            name="chat",
            options=msgspec.convert(table, self.provider.options),
            endpoint=table["endpoint"],
            api_key=table["api_key"],
            trusted=[table["reviewer"]],
            now=self.fake.clock,
            observer=self.problems,
        )
        return self.provider.connect(replace(connection, **changes))

    def get_item_id(self, identifier):
        return f"{self.fake.messages[identifier].channel}-{identifier}"

    def skip_schema(self):
        """Neither validate nor complete payloads, which would take minutes with hundreds of messages."""
        self.server.schema = self.server.complete = None

    def advance_clock(self, seconds):
        self.fake.clock_offset += seconds

    @contextmanager
    def record_requests(self):
        before, requests = len(self.server.requests), []
        yield requests
        requests += self.server.requests[before:]

    @asynccontextmanager
    async def watch_feed(self, **changes):
        """Yield a poller that polls once, and then only after push events."""
        async with self.connect(**changes) as client, anyio.create_task_group() as tasks:
            poller = FeedPoller(client)
            await poller.poll()

            async def poll_on_events():
                async for _ in client.watch():
                    await poller.poll()

            tasks.start_soon(poll_on_events)
            yield poller
            tasks.cancel_scope.cancel()


class FeedPoller:
    def __init__(self, client, cursor=None):
        self.client, self.cursor = client, cursor
        self.items, self.comments, self.removed, self.gaps = {}, {}, set(), set()

    async def poll(self):
        more = True
        while more:
            page = await self.client.changes(self.cursor)
            self.cursor, more = page.cursor, page.more
            self.items |= {item.identifier: item for item in page.items}
            self.comments |= {comment.id: comment.body for comment in page.comments}
            self.removed.update(page.removed)
            self.gaps.update(page.gaps)
        return self


async def wait_until(predicate):
    with anyio.fail_after(90):
        while not predicate():
            await anyio.sleep(0.02)


def redirect_discord(driver, monkeypatch):
    """Substitute the fake for Discord's own addresses, for which discord.py has no setting."""
    monkeypatch.setattr("adapters.trackers.discord.api.API_URL", driver.tracker["endpoint"])
    monkeypatch.setattr("adapters.trackers.discord.api.STORAGE_URL", f"{driver.server.url}/attachments")
    monkeypatch.setattr("discord.http.Route.BASE", driver.tracker["endpoint"])
    monkeypatch.setattr("discord.gateway.DiscordWebSocket.DEFAULT_GATEWAY", yarl.URL(driver.fake.sockets.url))


@contextmanager
def open_chat_harness(kind, monkeypatch):
    """Yield a harness for `kind`. Name resolution and proxies are limited to loopback, and any other attempt fails the
    test.
    """
    resolve, external_hosts = socket.getaddrinfo, []

    def resolve_loopback(host, *arguments, **keywords):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            external_hosts.append(host)
            raise socket.gaierror(f"{host} is not loopback")
        return resolve(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with import_module(f"tests.support.fakes.{kind}").open_driver() as driver:
        if kind == "discord":
            redirect_discord(driver, monkeypatch)
        yield ChatHarness(kind, driver)
    assert not driver.violations, driver.violations[:3]
    assert not external_hosts
