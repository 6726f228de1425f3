"""The chat change feed: polling, restarts, faults, and events pushed through the real SDKs."""

import pytest

from runtime.domain.errors import RateLimited, Unauthorized, Unavailable
from runtime.domain.model.items import Change, Draft
from runtime.domain.model.labels import Labels
from tests.support.fakes.chat.harness import FeedPoller, wait_until

pytestmark = pytest.mark.anyio
LABELS = Labels()


def create_finished_threads(chat, count):
    """Create `count` completed items."""
    chat.skip_schema()
    identifiers = [chat.driver.offer_item(f"Old {index}") for index in range(count)]
    for identifier in identifiers:
        chat.driver.add_comment(identifier, "!done")
        chat.fake.messages[identifier].reactions.append(chat.fake.DONE)
    return identifiers


async def poll_until(chat, feed, predicate, max_polls):
    for _ in range(max_polls):
        chat.advance_clock(5)
        await feed.poll()
        if predicate():
            return
    pytest.fail(f"Not seen in {max_polls} polls.")


async def test_old_threads_are_read_by_page_and_an_idle_poll_is_two_requests(chat):
    waiting = chat.driver.offer_item("Still open")
    chat.driver.add_comment(waiting, "Any news?")
    old = create_finished_threads(chat, 450)
    chat.advance_clock(30 * 86_400)
    async with chat.connect() as client:
        with chat.record_requests() as requests:
            feed = await FeedPoller(client).poll()
        assert list(feed.items) == [waiting] and len(requests) == 7
        for _ in range(30):
            chat.advance_clock(5)
            with chat.record_requests() as requests:
                await feed.poll()
                assert [item.identifier for item in await client.candidates()] == [waiting]
            assert len(requests) == 2
        answer = chat.driver.add_comment(waiting, "Use the second.")
        await poll_until(chat, feed, lambda: answer in feed.comments, 9)
        chat.driver.add_comment(old[3], "!reopen")
        await poll_until(chat, feed, lambda: old[3] in feed.items, 60)
        assert feed.items[old[3]].open and not chat.driver.is_done(old[3])


async def test_a_restart_finds_the_changes_during_the_downtime(chat):
    waiting = chat.driver.offer_item("Still open")
    old = create_finished_threads(chat, 350)
    chat.advance_clock(30 * 86_400)
    async with chat.connect() as client:
        cursor = (await FeedPoller(client).poll()).cursor
    chat.driver.hold_item(waiting)
    chat.driver.add_comment(old[0], "!reopen")
    new = chat.driver.offer_item("Missed")
    for index in range(120):
        chat.driver.post_message(f"Chatter {index}")
    chat.advance_clock(3600)
    async with chat.connect() as client:
        with chat.record_requests() as requests:
            feed = await FeedPoller(client, cursor).poll()
        assert set(feed.items) == {waiting, new} and feed.items[waiting].has(LABELS.hold) and len(requests) <= 6
        await poll_until(chat, feed, lambda: old[0] in feed.items, 60)


async def test_a_first_sync_has_closed_status_issues_without_reading_them(chat):
    async with chat.connect() as client:
        for index in range(3):
            item = await client.create(
                Draft(title=f"[IMP] Status: X (Cycle {index})", labels=(LABELS.tracking,)), str(index)
            )
            await client.update(item, Change(state_type="completed"))
    async with chat.connect() as client:
        with chat.record_requests() as requests:
            feed = await FeedPoller(client).poll()
    assert [item.open for item in feed.items.values()] == [False] * 3 and len(requests) == 2


async def test_a_page_that_was_not_stored_is_shown_again(chat):
    async with chat.connect() as client:
        identifier = chat.driver.offer_item("Fix it")
        feed = await FeedPoller(client).poll()
        reply_id = chat.driver.add_comment(identifier, "Also this.")
        assert (await client.changes(feed.cursor)).comments
        assert reply_id in (await feed.poll()).comments


async def test_a_reply_just_before_the_bots_own_is_not_missed(chat):
    async with chat.connect() as client:
        identifier = chat.driver.offer_item("Fix it")
        feed = await FeedPoller(client).poll()
        chat.driver.hold_item(identifier)
        await client.comment(chat.get_item_id(identifier), "Working.", "key")
        assert (await feed.poll()).items[identifier].has(LABELS.hold)


async def test_edits_and_deletions_are_found_by_polling(chat):
    async with chat.connect() as client:
        identifier, deleted = chat.driver.offer_item("Fix it"), chat.driver.offer_item("Never mind")
        reply_id, deleted_reply = (
            chat.driver.add_comment(identifier, "One."),
            chat.driver.add_comment(identifier, "Oops."),
        )
        feed, deleted_id = await FeedPoller(client).poll(), chat.get_item_id(deleted)
        for gone in (deleted, deleted_reply):
            chat.fake.delete_message(chat.fake.messages[gone])
        await feed.poll()
        assert (feed.removed, feed.gaps) == ({deleted_id}, {chat.get_item_id(identifier)})
        chat.fake.edit_message(chat.fake.messages[reply_id], "Two.")
        await poll_until(chat, feed, lambda: feed.comments[reply_id] == "Two.", 9)


async def test_lagging_reads_lose_nothing(chat):
    chat.fake.lag = 8
    async with chat.connect() as client:
        identifier = chat.driver.offer_item("Fix it")
        feed = await FeedPoller(client).poll()
        chat.driver.hold_item(identifier)
        for label in ("one", "two"):
            item = await client.update(feed.items[identifier], Change(add_labels=(label,)))
        assert item.has("one") and item.has("two")
        await poll_until(chat, feed, lambda: feed.items[identifier].has(LABELS.hold), 3)
        assert feed.items[identifier].has("one") and len(chat.driver.list_comments(identifier)) == 2


async def test_a_long_thread_is_read_completely(chat):
    chat.skip_schema()
    identifier = chat.driver.offer_item("Fix it")
    reply_id = [chat.driver.add_comment(identifier, f"Note {index}") for index in range(250)]
    async with chat.connect() as client:
        assert list((await FeedPoller(client).poll()).comments) == reply_id


async def test_an_outage_or_a_lost_channel_removes_nothing(chat):
    async with chat.connect() as client:
        identifier = chat.driver.offer_item("Fix it")
        feed = await FeedPoller(client).poll()
        reply_id = chat.driver.add_comment(identifier, "Also this.")
        chat.server.inject_fault("GET", f"replies|{identifier}/messages", 503, times=3)
        with pytest.raises(Unavailable):
            await feed.poll()
        chat.fake.is_member = False
        with pytest.raises(Unauthorized):
            await client.fetch([chat.get_item_id(identifier)])
        chat.fake.is_member = True
        assert reply_id in (await feed.poll()).comments and not feed.removed


async def test_rate_limited_writes_are_applied_once(chat):
    chat.fake.is_rate_limited = True
    async with chat.connect() as client:
        identifier = chat.driver.offer_item("Fix it")
        for index in range(6):
            try:
                await client.comment(chat.get_item_id(identifier), f"Note {index}", str(index))
            except RateLimited as error:
                assert 0 < error.retry_after <= 5
                break
    assert chat.driver.list_comments(identifier) in ([f"Note {index}" for index in range(count)] for count in (5, 6))


async def test_a_failing_reaction_is_reported_and_fails_no_write(chat):
    async with chat.connect() as client:
        (item,) = await client.fetch([chat.get_item_id(chat.driver.offer_item("Fix it"))])
        chat.server.inject_fault("*", "reactions", 403, {"code": 50013, "message": "Missing Permissions"})
        assert not (await client.update(item, Change(state_type="completed"))).open
        assert "403" in chat.problems["reactions"]


async def test_a_dry_run_writes_nothing(chat):
    chat.driver.hold_item(chat.driver.offer_item("Fix it"))
    chat.driver.post_blocker()
    async with chat.connect(read_only=True) as client:
        assert len((await FeedPoller(client).poll()).items) == 2 and not client.transport.is_push_enabled
    assert not any(request.is_write for request in chat.server.requests)


async def test_changes_are_pushed_and_a_gap_is_recovered(chat):
    fake, driver = chat.fake, chat.driver
    async with chat.watch_feed() as feed:
        await wait_until(lambda: fake.session_count == 1)
        identifier = driver.offer_item("Fix it")
        await wait_until(lambda: identifier in feed.items)
        reply_id = driver.add_comment(identifier, "One.")
        await wait_until(lambda: reply_id in feed.comments)
        fake.edit_message(fake.messages[reply_id], "Two.")
        await wait_until(lambda: feed.comments[reply_id] == "Two.")
        fake.delete_message(fake.messages[reply_id])
        await wait_until(lambda: feed.gaps)
        with chat.server.lock:
            fake.end_session()
            driver.hold_item(identifier)
            missed = driver.offer_item("In the gap")
        await wait_until(lambda: missed in feed.items and feed.items[identifier].has(LABELS.hold))
        assert fake.session_count == 2 and not chat.problems


def create_backlog(chat, count):
    chat.skip_schema()
    identifiers = [chat.driver.offer_item(f"Some day {index}") for index in range(count)]
    chat.advance_clock(86_400)
    return identifiers


async def test_a_restart_finds_a_backlog_by_the_page(chat):
    first, second, *rest = create_backlog(chat, 350)
    async with chat.connect() as client:
        cursor = (await FeedPoller(client).poll()).cursor
    reply_id = chat.driver.add_comment(first, "Any news?")
    chat.fake.delete_message(chat.fake.messages[second])
    async with chat.connect() as client:
        with chat.record_requests() as requests:
            feed = await FeedPoller(client, cursor).poll()
        assert reply_id in feed.comments and set(feed.items) == {first, *rest}
        assert len(await client.candidates()) == 349
    assert len(requests) <= 12


async def test_a_gap_is_recovered_by_the_page_however_large_the_backlog(chat):
    first, *_ = identifiers = create_backlog(chat, 350)
    async with chat.watch_feed() as feed:
        await wait_until(lambda: chat.fake.session_count == 1 and len(feed.items) == len(identifiers))
        with chat.record_requests() as requests:
            with chat.server.lock:
                chat.fake.end_session()
                chat.driver.hold_item(first)
            await wait_until(lambda: feed.items[first].has(LABELS.hold))
    assert len(requests) <= 30


@pytest.mark.parametrize("index", [0, -1], ids=["old", "new"])
async def test_a_reply_edited_in_a_gap_is_read_immediately_if_the_item_is_claimed(chat, index):
    claimed = create_backlog(chat, 150)[index]
    reply_id = chat.driver.add_comment(claimed, "Use Redis.")
    async with chat.connect() as client:
        feed = await FeedPoller(client).poll()
        await client.update(feed.items[claimed], Change(add_labels=(LABELS.claimed,)))
        await feed.poll()
        chat.advance_clock(600)
        chat.fake.edit_message(chat.fake.messages[reply_id], "!hold")
        client._handle_event(None)
        assert (await feed.poll()).items[claimed].has(LABELS.hold)


async def test_a_thread_that_leaves_the_first_page_in_a_gap_is_read_immediately(chat):
    near_boundary = create_backlog(chat, 350)[255]
    async with chat.connect() as client:
        feed = await FeedPoller(client).poll()
        chat.driver.hold_item(near_boundary)
        for number in range(10):
            chat.driver.post_message(f"Chatter {number}")
        client._handle_event(None)
        assert (await feed.poll()).items[near_boundary].has(LABELS.hold)
