"""A fake Slack, checked against Slack's OpenAPI file. The file does not describe Socket Mode's frames."""

from contextlib import contextmanager
from functools import cache

from tests.support.fakes import openapi
from tests.support.fakes.chat.service import ApiOnly, TrackerDriver
from tests.support.fakes.decoding import PayloadCompleter
from tests.support.fakes.server import Server
from tests.support.fakes.slack.service import APP_TOKEN, TOKENS, Service

STRING, BOOLEAN = {"type": "string"}, {"type": "boolean"}
FILES = {"type": "array", "items": {"$ref": "#/definitions/objs_file"}}
ATTACHMENT_PROPERTIES = {
    **dict.fromkeys(("author_icon", "author_id", "author_link", "author_name", "author_subname", "color"), STRING),
    **dict.fromkeys(("channel_id", "channel_name", "channel_team", "footer", "from_url", "original_url"), STRING),
    **dict.fromkeys(("pretext", "service_name", "text", "title", "title_link"), STRING),
    **dict.fromkeys(("is_app_unfurl", "is_msg_unfurl", "is_reply_unfurl", "is_share"), BOOLEAN),
    "ts": {"type": ["string", "number"]},
    "files": FILES,
    "message_blocks": {"type": "array", "items": {"type": "object"}},
    "mrkdwn_in": {"type": "array", "items": STRING},
}
"""Those that the SDKs' response types have gained since the file was published."""
MEANINGFUL_PROPERTIES = (
    *("attachments", "bot_id", "bot_profile", "comment", "edited", "file", "files", "latest_reply", "subtype"),
    *("thread_ts", "response_metadata"),
)
"""Slack omits these where they do not apply."""


def _fix_any_of(node):
    """The file spells `anyOf` as a list of `items`, which would check nothing."""
    if isinstance(node, list):
        return list(map(_fix_any_of, node))
    if not isinstance(node, dict):
        return node
    node = {key: _fix_any_of(value) for key, value in node.items()}
    return {"anyOf": node["items"]} if isinstance(node.get("items"), list) and "type" not in node else node


@cache
def _load_schema(path):
    """The file dates from 2021. It is amended to what Slack's reference says now."""
    document = _fix_any_of(openapi.read_document(path))
    paths, message = document["paths"], {"$ref": "#/definitions/objs_message"}
    properties = document["definitions"]["objs_message"]["properties"]
    edited = {"user": STRING, "ts": {"$ref": "#/definitions/defs_ts"}}
    properties["edited"] = {"type": "object", "required": ["user", "ts"], "properties": edited}
    properties |= {"app_id": STRING, "hidden": BOOLEAN, "is_locked": BOOLEAN}
    properties["attachments"]["items"]["properties"] |= ATTACHMENT_PROPERTIES
    properties["attachments"]["items"]["required"] = []
    document["definitions"]["objs_file"]["properties"] |= {"file_access": STRING, "media_display_type": STRING}
    metadata = {"type": "object", "properties": {"next_cursor": STRING}}
    for method in ("history", "replies"):
        reply = paths[f"/conversations.{method}"]["get"]["responses"]["200"]["schema"]["properties"]
        reply |= {"messages": {"type": "array", "items": message}, "response_metadata": metadata}
    # A timestamp is a string, and a float would lose its last digits.
    for parameter in paths["/chat.delete"]["post"]["parameters"]:
        parameter["type"] = "string" if parameter["name"] == "ts" else parameter["type"]
    user = paths["/users.info"]["get"]
    user["parameters"] = [parameter for parameter in user["parameters"] if parameter["name"] != "token"]
    opened = {"type": "object", "required": ["ok", "url"]}
    token = {"name": "token", "in": "formData", "type": "string"}
    paths["/apps.connections.open"] = {"post": {"parameters": [token], "responses": {"200": {"schema": opened}}}}
    return openapi.Schema(document)


@cache
def _create_completer(schema):
    return PayloadCompleter(schema, MEANINGFUL_PROPERTIES)


def _describe_request(request):
    return request.path, request.method == "POST" and not request.path.endswith("apps.connections.open")


@contextmanager
def open_driver(latency=0.0):
    schema = _load_schema(openapi.find_spec_file("slack-web.json"))
    fake = Service(schema, completer := _create_completer(schema))
    options = {"clock": fake.clock, "describe": _describe_request, "complete": completer.complete_response}
    with fake.sockets, Server(fake, schema=ApiOnly(schema), latency=latency, **options) as server:
        keys = {"kind": "slack", "endpoint": f"{server.url}/api", "api_key": next(iter(TOKENS)), "app_token": APP_TOKEN}
        yield TrackerDriver(server, keys)
