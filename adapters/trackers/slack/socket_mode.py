"""Socket Mode, through Slack's SDK. Only this module needs the `slack` extra."""

from collections.abc import Callable
from typing import Any

import anyio
from slack_sdk.errors import SlackApiError
from slack_sdk.socket_mode.aiohttp import SocketModeClient
from slack_sdk.socket_mode.async_client import AsyncBaseSocketModeClient
from slack_sdk.socket_mode.response import SocketModeResponse
from slack_sdk.web.async_client import AsyncWebClient

from runtime.api import Connection, SettingsError, Unavailable, get_tls_context

CONNECT_TIMEOUT = 60
"""Seconds. The SDK would retry one URL indefinitely, although each URL expires quickly."""
_TOKEN_ERRORS = ("invalid_auth", "not_allowed_token_type", "missing_scope", "token_revoked", "account_inactive")


async def receive_events(
    connection: Connection[Any], on_message: Callable[[Any], None], on_connect: Callable[[], None]
) -> None:
    """Pass message events to `on_message` until the connection is lost. The SDK handles Slack's reconnect requests."""
    web_client = AsyncWebClient(base_url=connection.endpoint.strip().rstrip("/") + "/", ssl=get_tls_context())
    client = SocketModeClient(connection.options.app_token, web_client=web_client, auto_reconnect_enabled=False)

    async def handle_envelope(_: AsyncBaseSocketModeClient, envelope: dict[str, Any], __: str | None) -> None:
        if "envelope_id" in envelope:
            await client.send_socket_mode_response(SocketModeResponse(envelope["envelope_id"]))
        if envelope.get("type") == "hello":
            on_connect()
        elif envelope.get("type") == "events_api" and envelope["payload"]["event"]["type"] == "message":
            on_message(envelope["payload"]["event"])

    client.message_listeners.append(handle_envelope)
    try:
        with anyio.fail_after(CONNECT_TIMEOUT):
            client.wss_uri = await client.issue_new_wss_url()
            await client.connect()  # type: ignore[no-untyped-call]
        failed_check_count = 0
        while failed_check_count < 3:
            await anyio.sleep(1)
            failed_check_count = 0 if await client.is_connected() else failed_check_count + 1
        raise Unavailable("The connection was lost.")
    except SlackApiError as error:
        code = error.response.get("error")
        if code in _TOKEN_ERRORS:
            raise SettingsError(f"trackers.{connection.name}.app_token is not accepted ({code}).") from None
        raise Unavailable(f"Slack refused to open a Socket Mode connection ({code}).") from None
    finally:
        with anyio.move_on_after(2, shield=True):
            await client.close()  # type: ignore[no-untyped-call]
