"""A rate limit on one route of a chat service leaves the others usable."""

import pytest

from adapters.chat.transport import PushEvent
from runtime.domain.errors import RateLimited
from runtime.domain.model.items import Change, Draft
from runtime.domain.model.labels import Labels
from tests.support.fakes.chat.harness import FeedPoller

pytestmark = pytest.mark.anyio
LABELS = Labels()


@pytest.fixture
async def client(chat):
    async with chat.connect() as client:
        yield client


def limit_route(chat, method, pattern):
    """Answer one request with HTTP 429. The body has both services' fields."""
    body = {"ok": False, "error": "ratelimited", "message": "Slow down.", "retry_after": 60, "global": False}
    chat.server.inject_fault(method, pattern, 429, body, {"retry-after": 60})


def end_limits(client):
    client.transport.http._rate_limiter._paused_until.clear()


async def test_a_limit_on_posting_in_one_channel_stops_nothing_else(chat, client):
    identifier = chat.driver.offer_item("Fix it")
    item_id, feed = chat.get_item_id(identifier), await FeedPoller(client).poll()
    first = await client.comment(item_id, "One.", "one")
    limit_route(chat, "POST", "postMessage|/messages$")
    for expected_request_count in (1, 0):
        with chat.record_requests() as requests, pytest.raises(RateLimited) as caught:
            await client.comment(item_id, "Two.", "two")
        assert caught.value.route and 55 < caught.value.retry_after <= 60 and len(requests) == expected_request_count
    await client.create(Draft(title="Status", labels=(LABELS.tracking,)), "status")
    await client.edit_comment(item_id, first.id, "Edited.")
    chat.driver.hold_item(identifier)
    assert (await feed.poll()).items[identifier].has(LABELS.hold)


async def test_a_poll_returns_what_it_can_read_and_then_raises(chat, client):
    limited = chat.driver.offer_item("Limited")
    feed = await FeedPoller(client).poll()
    reply_id = chat.driver.add_comment(limited, "Later.")
    limit_route(chat, "GET", f"replies|{limited}/messages")
    for index in range(2):
        offered = chat.driver.offer_item(f"New {index}")
        with pytest.raises(RateLimited) as caught:
            await feed.poll()
        assert caught.value.route and offered in feed.items and reply_id not in feed.comments
    end_limits(client)
    assert reply_id in (await feed.poll()).comments


async def test_a_pushed_hold_is_read_while_the_history_is_limited(chat, client):
    identifier = chat.driver.offer_item("Fix it")
    feed = await FeedPoller(client).poll()
    limit_route(chat, "GET", f"history|{chat.fake.WORK}/messages$")
    with pytest.raises(RateLimited):
        await feed.poll()
    chat.driver.hold_item(identifier)
    missed = chat.driver.offer_item("Not pushed")
    client._handle_event(PushEvent(chat.fake.WORK, identifier))
    with pytest.raises(RateLimited):
        await feed.poll()
    assert feed.items[identifier].has(LABELS.hold) and missed not in feed.items
    end_limits(client)
    assert missed in (await feed.poll()).items


async def test_a_limited_reaction_is_no_problem_and_is_set_by_a_later_poll(chat, client):
    identifier = chat.driver.offer_item("Fix it")
    feed = await FeedPoller(client).poll()
    limit_route(chat, "*", "reactions")
    await client.update(feed.items[identifier], Change(state_type="completed"))
    chat.advance_clock(600)
    assert not (await feed.poll()).items[identifier].open
    assert not chat.problems and not chat.driver.is_done(identifier)
    end_limits(client)
    await feed.poll()
    assert chat.driver.is_done(identifier)
