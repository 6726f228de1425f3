"""Discord-specific behaviour, against the fake."""

from contextlib import nullcontext

import msgspec
import pytest

from adapters.trackers.discord.messages import list_quotes
from adapters.trackers.discord.payloads import RawMessage
from runtime.domain.errors import RateLimited, SettingsError, Unauthorized, Unavailable
from runtime.domain.model.items import Change
from tests.support.fakes.chat.harness import FeedPoller, open_chat_harness, wait_until
from tests.support.fakes.discord.service import GUILD, READ_MESSAGE_HISTORY, ROLE

pytestmark = pytest.mark.anyio


@pytest.fixture
def chat(monkeypatch):
    with open_chat_harness("discord", monkeypatch) as chat:
        yield chat


async def test_the_bots_own_role_addresses_it(chat):
    own, nickname = (
        chat.driver.post_message(f"<@&{ROLE}> fix it"),
        chat.driver.post_message(f"<@!{chat.fake.BOT}> fix it"),
    )
    chat.driver.post_message("<@&800000000000000009> fix it")
    async with chat.connect() as client:
        assert set((await FeedPoller(client).poll()).items) == {own, nickname}


async def test_an_archived_thread_is_unarchived_for_an_edit(chat):
    async with chat.connect() as client:
        (item,) = await client.fetch([chat.get_item_id(chat.driver.offer_item("Fix it"))])
        await client.update(item, Change(state_type="started"))
        chat.fake.messages[item.identifier].is_archived = True
        await client.update(item, Change(state_type="completed"))
    assert chat.driver.list_comments(item.identifier)[0].startswith("Done")


async def test_a_post_whose_response_was_lost_is_not_duplicated(chat):
    async with chat.connect() as client:
        identifier = chat.driver.offer_item("Fix it")
        chat.server.inject_fault("POST", "/messages$", applied=True)
        with pytest.raises(Unavailable):
            await client.comment(chat.get_item_id(identifier), "Done.", "key")
        await client.comment(chat.get_item_id(identifier), "Done.", "key")
    assert chat.driver.list_comments(identifier) == ["Done."]


async def test_the_message_content_intent_is_checked(chat):
    chat.fake.has_content_intent = False
    with pytest.raises(SettingsError, match="Message Content Intent"):
        async with chat.connect():
            pass


async def test_with_another_endpoint_the_gateway_is_not_used(chat, monkeypatch):
    async with chat.connect() as client:
        assert client.transport.is_push_enabled
    monkeypatch.setattr("adapters.trackers.discord.api.API_URL", chat.provider.endpoint)
    async with chat.connect() as client:
        assert not client.transport.is_push_enabled
        assert chat.driver.offer_item("Polled for") in (await FeedPoller(client).poll()).items


async def test_a_dropped_session_is_resumed_without_identifying(chat):
    async with chat.watch_feed() as feed:
        first = await wait_for_session(chat, feed)
        chat.fake.sockets.close_all(4000)
        reply_id = chat.driver.add_comment(first, "In the gap.")
        await wait_until(lambda: reply_id in feed.comments and chat.fake.resume_count)
    assert (chat.fake.session_count, chat.fake.resume_count) == (1, 1)


async def test_the_identify_reserve_is_not_used(chat):
    chat.fake.sessions_left = 101
    async with chat.watch_feed() as feed:
        await wait_for_session(chat, feed)
        chat.fake.end_session()
        await wait_until(lambda: chat.problems)
    async with chat.watch_feed() as feed:
        chat.problems.clear()
        await wait_until(lambda: chat.problems)
        assert "only 100 more sessions" in chat.problems["push"]
        assert chat.driver.offer_item("Polled for") in (await feed.poll()).items
    assert chat.fake.session_count == 1


async def test_repeated_disconnects_cause_a_backoff(chat):
    async with chat.watch_feed() as feed:
        await wait_for_session(chat, feed)
        await wait_until(lambda: chat.fake.sockets.close_all(4000) or chat.problems)
    assert "connection was lost" in chat.problems["push"] and chat.fake.resume_count <= 6


async def wait_for_session(chat, feed):
    await wait_until(lambda: chat.fake.session_count)
    identifier = chat.driver.offer_item("Fix it")
    await wait_until(lambda: identifier in feed.items)
    return identifier


@pytest.mark.parametrize(
    ("name", "bit"),
    [
        ("Add Reactions", 6),
        ("View Channel", 10),
        ("Send Messages", 11),
        ("Read Message History", 16),
        ("Create Public Threads", 35),
        ("Send Messages in Threads", 38),
    ],
)
async def test_start_up_names_a_missing_permission(chat, name, bit):
    chat.fake.role_permissions[ROLE] &= ~(1 << bit)
    with pytest.raises(SettingsError, match=f"lacks {name} there. Allow that in the bot's role"):
        async with chat.connect():
            pass


async def test_start_up_applies_the_channels_overwrites_in_order(chat):
    fake, bit, other_role = chat.fake, READ_MESSAGE_HISTORY, "800000000000000003"
    fake.role_permissions[other_role] = 0
    for overwrites, is_allowed in (
        ([(GUILD, 0, bit)], False),
        ([(GUILD, 0, bit), (ROLE, bit, 0)], True),
        ([(ROLE, bit, 0), (other_role, 0, bit)], True),
        ([(fake.BOT, 0, bit), (ROLE, bit, 0)], False),
        ([(fake.BOT, bit, 0), (ROLE, 0, bit)], True),
        ([("800000000000000009", 0, bit), (fake.PEER, 0, bit)], True),
    ):
        fake.overwrites[fake.WORK] = overwrites
        message = r"chat\.channel cannot be used: the bot lacks Read Message History there. .* channel's permissions"
        with nullcontext() if is_allowed else pytest.raises(SettingsError, match=message):
            async with chat.connect():
                pass


async def test_a_timeout_stops_start_up_unless_the_bot_is_an_administrator(chat):
    chat.fake.timed_out_until = chat.fake.clock() + 600
    with pytest.raises(SettingsError, match="timed out"):
        async with chat.connect():
            pass
    chat.fake.role_permissions[ROLE] = 1 << 3
    async with chat.connect() as client:
        assert await client.whoami() == chat.fake.BOT


@pytest.mark.parametrize("name", ["Read Message History", "Message Content Intent"])
async def test_a_permission_that_is_withdrawn_later_is_named_and_lifts_no_hold(chat, name):
    chat.driver.hold_item(identifier := chat.driver.offer_item("Fix it"))
    async with chat.connect() as client:
        feed = await FeedPoller(client).poll()
        chat.driver.add_comment(identifier, "More.")
        chat.fake.has_content_intent = name != "Message Content Intent"
        chat.fake.role_permissions[ROLE] &= ~READ_MESSAGE_HISTORY if chat.fake.has_content_intent else -1
        for read in (feed.poll, lambda: client.read(feed.items[identifier])):
            with pytest.raises(Unauthorized, match=name):
                await read()
    assert feed.items[identifier].has("needs feedback") and not feed.removed


async def test_a_blank_message_costs_one_check_of_the_intent(chat):
    chat.driver.post_message("")
    async with chat.connect() as client:
        feed = await FeedPoller(client).poll()
        with chat.record_requests() as requests:
            await feed.poll()
    assert len(requests) == 2


async def test_a_reply_to_the_bots_question_is_only_its_own_text(chat):
    identifier = chat.driver.offer_item("Fix it")
    async with chat.connect() as client:
        question = await client.comment(chat.get_item_id(identifier), "Which one?", "key")
        answer_id = chat.driver.post_message("1", identifier, replies_to=chat.fake.messages[question.id])
        assert (await FeedPoller(client).poll()).comments[answer_id] == "1"


def test_a_reply_to_a_forwarded_alert_quotes_its_embed_and_no_link_preview():
    embeds = [{"type": "rich", "title": "Disk full", "fields": [{"name": "host", "value": "web-1"}]}]
    embeds += [{"type": "link", "title": "A web page"}]
    source = {
        "id": "1",
        "channel_id": "2",
        "author": {"id": "3"},
        "message_snapshots": [{"message": {"embeds": embeds}}],
    }
    raw = msgspec.convert({"id": "4", "channel_id": "2", "type": 19, "referenced_message": source}, RawMessage)
    assert [(quote.author, quote.text) for quote in list_quotes(raw, str, ())] == [("", "Disk full\nhost: web-1")]


@pytest.mark.parametrize(
    "body",
    [{"message": "Slow down.", "retry_after": 60, "global": True}, b"<html>Banned</html>", {"code": 0}],
    ids=repr,
)
async def test_a_global_limit_or_a_ban_stops_every_route(chat, body):
    async with chat.connect() as client:
        chat.server.inject_fault("GET", "/users/", 429, body, {"retry-after": 60})
        with chat.record_requests() as requests:
            for call in (lambda: client.transport.fetch_account(chat.fake.REVIEWER), FeedPoller(client).poll):
                with pytest.raises(RateLimited) as caught:
                    await call()
                assert not caught.value.route
    assert len(requests) == 1


async def test_an_exhausted_bucket_stops_its_routes_in_that_channel_before_any_429(chat, monkeypatch):
    monkeypatch.setattr("tests.support.fakes.discord.service.LIMIT", (2, 60))
    for title in ("First", "Second"):
        chat.driver.offer_item(title)
    chat.driver.post_blocker()
    async with chat.connect() as client:
        transport, chat.fake.is_rate_limited = client.transport, True
        first, second = (await transport.fetch_history(chat.fake.WORK)).messages
        await transport.set_reaction(first, "working", True)
        await transport.set_reaction(first, "working", False)
        with pytest.raises(RateLimited):
            await transport.set_reaction(second, "done", True)
        await transport.set_reaction((await transport.fetch_history(chat.fake.STATUS)).messages[0], "blocker", True)
    assert 429 not in chat.server.statuses


async def test_a_bulk_deletion_is_pushed(chat):
    async with chat.watch_feed() as feed:
        item_id = chat.get_item_id(identifier := await wait_for_session(chat, feed))
        chat.fake.delete_in_bulk([chat.fake.messages[identifier]])
        await wait_until(lambda: item_id in feed.removed)
