"""A fake Discord, checked against Discord's OpenAPI file. The file does not describe the gateway's frames."""

from contextlib import contextmanager
from functools import cache

from tests.support.fakes import openapi
from tests.support.fakes.chat.service import ApiOnly, TrackerDriver
from tests.support.fakes.decoding import PayloadCompleter
from tests.support.fakes.discord.service import TOKENS, Service
from tests.support.fakes.server import Server

MEANINGFUL_PROPERTIES = (
    *("activity", "application", "application_id", "call", "interaction", "interaction_metadata", "lobby_member"),
    *("message_reference", "message_snapshots", "poll", "purchase_notification", "referenced_message", "resolved"),
    *("role_subscription_data", "shared_client_theme", "thread", "webhook_id", "tags", "member"),
)
"""Discord omits these where they do not apply."""


@cache
def _load_schema(path):
    """The file lacks the path at which a bot reads its own application, and the type of a forward's reference."""
    document = openapi.read_document(path)
    reply = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/PrivateApplicationResponse"}}}}
    operation = {"operationId": "get_my_application", "responses": {"200": reply}}
    document["paths"]["/oauth2/applications/@me"] = {"get": operation}
    document["components"]["schemas"]["MessageReferenceType"]["oneOf"].append({"title": "FORWARD", "const": 1})
    return openapi.Schema(document)


@cache
def _create_completer(schema):
    return PayloadCompleter(schema, MEANINGFUL_PROPERTIES)


@contextmanager
def open_driver(latency=0.0):
    schema = _load_schema(openapi.find_spec_file("discord.json"))
    fake = Service(schema, completer := _create_completer(schema))
    options = {"latency": latency, "clock": fake.clock, "complete": completer.complete_response}
    with fake.sockets, Server(fake, schema=ApiOnly(schema), **options) as server:
        yield TrackerDriver(
            server, {"kind": "discord", "endpoint": f"{server.url}/api/v10", "api_key": next(iter(TOKENS))}
        )
