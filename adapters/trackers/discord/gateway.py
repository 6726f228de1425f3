"""The gateway, through discord.py. Only this module needs the `discord` extra."""

import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import anyio
import discord

from runtime.api import Connection, SettingsError, Unavailable, get_tls_context

MAX_DISCONNECTS_PER_MINUTE = 5
"""The SDK reconnects without a delay, so above this rate the caller's backoff takes over."""


def _is_relevant(record: logging.LogRecord) -> bool:
    """Return False for the SDK's warnings about missing voice libraries, which the adapter does not use."""
    return "voice will NOT be supported" not in record.getMessage()


async def receive_events(
    connection: Connection[Any],
    check_session_limit: Callable[[], Awaitable[None]],
    on_message: Callable[[Any], Awaitable[None]],
    on_connect: Callable[[], None],
) -> None:
    """Pass message events to `on_message` until the connection fails.

    `check_session_limit` runs before each new session. The SDK resumes a dropped session, and Discord replays its
    events.
    """
    await check_session_limit()
    logging.getLogger("discord.client").addFilter(_is_relevant)
    disconnect_times: list[float] = []

    class Listener(discord.Client):
        async def before_identify_hook(self, shard_id: int | None, *, initial: bool = False) -> None:
            if not initial:
                await super().before_identify_hook(shard_id, initial=initial)
                await check_session_limit()

        async def on_socket_raw_receive(self, text: str) -> None:
            frame = json.loads(text)
            if frame.get("t") in ("MESSAGE_CREATE", "MESSAGE_UPDATE", "MESSAGE_DELETE"):
                await on_message(frame["d"])
            elif frame.get("t") == "MESSAGE_DELETE_BULK":
                for message_id in frame["d"]["ids"]:
                    await on_message({"id": message_id, "channel_id": frame["d"]["channel_id"]})
            elif frame.get("t") == "READY":
                on_connect()

        async def on_disconnect(self) -> None:
            now = anyio.current_time()
            disconnect_times[:] = [*(moment for moment in disconnect_times if now - moment < 60), now]
            if len(disconnect_times) > MAX_DISCONNECTS_PER_MINUTE:
                cancel_scope.cancel()

    intents = discord.Intents(guild_messages=True, message_content=True)
    connector = aiohttp.TCPConnector(limit=0, ssl=get_tls_context())
    client = Listener(intents=intents, connector=connector, enable_debug_events=True, max_messages=None)
    try:
        with anyio.CancelScope() as cancel_scope:
            await client.login(connection.api_key)
            await client.connect(reconnect=False)
        raise Unavailable("The connection was lost.")
    except discord.ConnectionClosed as error:
        if error.code in (4004, 4013, 4014):
            raise SettingsError(
                f"trackers.{connection.name}.api_key or its intents are refused ({error.code})."
            ) from None
        raise
    finally:
        with anyio.move_on_after(2, shield=True):
            await client.close()
