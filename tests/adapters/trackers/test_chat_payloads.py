"""Every reply and pushed event that Slack's and Discord's schemas allow is decoded and translated."""

from copy import deepcopy
from functools import partial

import msgspec
import pytest

from adapters.chat.parser import ThreadParser
from adapters.trackers.discord import payloads as discord
from adapters.trackers.discord.permissions import describe_permission_problem
from adapters.trackers.slack import access
from adapters.trackers.slack import payloads as slack
from runtime.domain.model.items import Change, Draft, normalize_name
from runtime.domain.model.labels import Labels
from tests.support.fakes import openapi
from tests.support.fakes.chat.harness import FeedPoller, open_chat_harness
from tests.support.fakes.decoding import list_profiles, record_decoding
from tests.support.fakes.generator import PayloadGenerator

pytestmark = pytest.mark.anyio
SNOWFLAKE = "200000000000000001"
SLACK_REQUIRED = {
    "objs_message": ["ts"],
    "objs_user": ["id"],
    "GET /auth.test": ["url", "user_id"],
}
"""A reply without one of these is unusable."""
SLACK_MESSAGE = {"$ref": "#/definitions/objs_message"}
SLACK_EVENT_FIELDS = {
    "type": "object",
    "properties": {
        "channel": {"type": "string"},
        "subtype": {"enum": ["message_changed", "message_deleted", "message_replied", "file_share", "tombstone"]},
        "deleted_ts": {"$ref": "#/definitions/defs_ts"},
        "message": SLACK_MESSAGE,
        "previous_message": SLACK_MESSAGE,
    },
}
"""The file has no events. These are the fields that Slack's reference adds to a message."""


async def call_every_verb(chat, client):
    (item,) = await client.fetch([chat.get_item_id(chat.driver.offer_item("Fix it"))])
    comment = await client.comment(item.id, "One.", "one")
    await client.update(item, Change(add_labels=(Labels().claimed,)))
    chat.fake.messages[item.identifier].is_archived = True
    await client.edit_comment(item.id, comment.id, "Two.")
    await client.delete_comment(item.id, comment.id)
    await client.update(item, Change(state_type="completed"))
    await client.create(Draft(title="New"), "new")
    await FeedPoller(client).poll()
    await client.transport.fetch_account(chat.fake.REVIEWER)
    await client.transport.fetch_channel_name(chat.fake.WORK)


def parse_message(chat, client, raw):
    """Parse `raw` as a trusted person's reply, so that its commands and quotes are read too."""
    message = client.transport._convert_message(chat.fake.WORK, raw)
    root = msgspec.structs.replace(message, id="0", root_id=None, text="@BOT go", author="a", is_from_bot=False)
    parser = ThreadParser("BOT", frozenset({"a", normalize_name(message.author)}), Labels())
    assert parser.parse_thread([root, message]).item.title == "go"


def generate_values(schema, node, **options):
    for _, seed, profile in list_profiles(5, 3):
        yield PayloadGenerator(schema, seed, **profile, **options).generate_value(node)


def list_handlers(fake, operation_ids):
    """Return those of `operation_ids` that `fake` serves. The adapter uses each, so the scenario must reach them."""
    return [name for name in operation_ids if hasattr(fake, f"_{name.lower()}")]


def list_operation_ids(schema):
    operations = (operation for path in schema.document["paths"].values() for operation in path.values())
    return [operation["operationId"] for operation in operations if "operationId" in operation]


async def test_slack(monkeypatch):
    with open_chat_harness("slack", monkeypatch) as chat, record_decoding(chat.fake.schema) as recording:
        async with chat.connect() as client:
            await call_every_verb(chat, client)
    recording.assert_reached(list_handlers(chat.fake, list_operation_ids(chat.fake.schema)))
    document = deepcopy(chat.fake.schema.document)
    document["definitions"]["defs_ts"] = {"enum": ["1700000000.000100", "1700000099.999999"]}
    recording.schema = schema = openapi.Schema(document)
    translators = {
        **dict.fromkeys((slack.ApiResult, slack.Identity, slack.MessagePage, slack.PostResult, slack.UpdateResult)),
        **dict.fromkeys((slack.ChannelInfo, slack.UserInfo)),
        slack.RawMessage: partial(parse_message, chat, client),
        slack.User: slack.User.to_account,
        slack.Channel: lambda raw: (access.describe_channel_problem(raw), access.list_missing_scopes((), raw)),
    }
    options = {"required": SLACK_REQUIRED, "is_nullable": lambda _: True}  # the file marks almost no null
    recording.check_generated_replies(translators, max_depth=3, **options)
    for payload in generate_values(schema, {"allOf": [SLACK_MESSAGE, SLACK_EVENT_FIELDS]}, **options):
        event = client.transport.convert_event(msgspec.convert(payload, slack.MessageEvent))
        assert event.root_id and (event.message is None) == (payload.get("subtype") == "message_deleted")


async def test_discord(monkeypatch):
    with open_chat_harness("discord", monkeypatch) as chat, record_decoding(chat.fake.schema) as recording:
        async with chat.connect() as client:
            await call_every_verb(chat, client)
            await client.transport._check_session_limit()
    recording.assert_reached(list_handlers(chat.fake, list_operation_ids(chat.fake.schema)))
    document = deepcopy(chat.fake.schema.document)
    components, bit_field = document["components"]["schemas"], {"enum": ["0", "8", "2248473465835073"]}
    components["SnowflakeType"] = {"enum": ["1457469483726668048", SNOWFLAKE]}
    components["GuildRoleResponse"]["properties"]["permissions"] = bit_field
    components["ChannelPermissionOverwriteResponse"]["properties"] |= {"allow": bit_field, "deny": bit_field}
    components["MessageType"] = {"enum": [0, 0, 19, 19, 21]}  # most of the others are ignored alike
    recording.schema = schema = openapi.Schema(document)
    check_permissions = partial(
        describe_permission_problem, channel=discord.Channel(), roles=[], member=discord.Member(), bot_id="1", now=0
    )
    translators = {
        **dict.fromkeys((discord.User, discord.Application, discord.Gateway)),
        discord.RawMessage: partial(parse_message, chat, client),
        discord.Channel: lambda raw: check_permissions(channel=msgspec.structs.replace(raw, guild_id=SNOWFLAKE)),
        discord.Role: lambda raw: check_permissions(channel=discord.Channel(guild_id=raw.id), roles=[raw]),
        discord.Member: lambda raw: check_permissions(member=raw),
    }
    recording.check_generated_replies(translators, max_depth=3)
    for payload in generate_values(schema, {"$ref": "#/components/schemas/MessageResponse"}):
        for fields in (payload, {"id": payload["id"]}):  # a deletion event has only the ids
            raw = msgspec.convert(fields | {"channel_id": chat.fake.WORK}, discord.RawMessage)
            event = await client.transport.convert_event(raw)
            assert (
                event is None if raw.type == 21 else (event.root_id, bool(event.message)) == (raw.id, bool(raw.author))
            )
