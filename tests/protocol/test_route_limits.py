"""A rate limit on one route delays only the reads and writes that need that route."""

import anyio
import pytest

from runtime.domain.errors import RateLimited
from runtime.domain.model.items import Draft
from runtime.domain.model.records import Record
from runtime.testing.harness import virtual


class RouteLimit:
    """A request hook that refuses `verb` for `seconds`. `route` is "" for a limit on the whole credential."""

    def __init__(self, verb, seconds, route):
        self.verb, self.until, self.route = verb, anyio.current_time() + seconds, route
        self.refusal_count = 0

    async def __call__(self, verb):
        if verb == self.verb and (delay := self.until - anyio.current_time()) > 0:
            self.refusal_count += 1
            raise RateLimited("HTTP 429.", delay, self.route)


async def start_idle_member(harness, item_count):
    items = [harness.board.create(f"Item {index}").id for index in range(item_count)]
    member = await harness.start()
    await anyio.sleep(30)
    return member, member.fleet.boards["main"], items


@pytest.mark.parametrize("route", ["create", ""])
@virtual
async def test_other_writes_wait_only_for_a_limit_on_the_whole_credential(harness, route):
    member, board, (item,) = await start_idle_member(harness, 1)
    member.request_hook = limit = RouteLimit("create", 100, route)
    board.create("IMP", Draft(title="Limited"), Record(key="created"))
    await anyio.sleep(5)
    board.say("IMP", item, "Not limited.", Record(key="said"))
    await anyio.sleep(90)
    assert (len(harness.said(item)), len(harness.board.find("Limited"))) == (1 if route else 0, 0)
    await anyio.sleep(20)
    assert (len(harness.said(item)), len(harness.board.find("Limited")), limit.refusal_count) == (1, 1, 1)


@virtual
async def test_writes_that_wait_for_one_route_are_not_all_retried_when_it_is_limited_again(harness):
    member, board, items = await start_idle_member(harness, 20)
    member.request_hook = RouteLimit("comment", 50, "posts")
    for item in items:
        board.say("IMP", item, "Hello.", Record(key=f"said-{item}"))
    await anyio.sleep(40)
    member.request_hook = second_limit = RouteLimit("comment", 60, "posts")
    await anyio.sleep(100)
    assert 0 < second_limit.refusal_count <= board.traits.parallel_writes
    assert [len(harness.said(item)) for item in items] == [1] * 20


@pytest.mark.parametrize("route", ["history", ""])
@virtual
async def test_the_poller_keeps_its_interval_unless_the_whole_credential_is_limited(harness, route):
    member, board, _ = await start_idle_member(harness, 0)
    member.request_hook = limit = RouteLimit("changes", 100, route)
    await anyio.sleep(100)
    expected_count = 100 / board.settings.poll_interval if route else 1
    assert limit.refusal_count == pytest.approx(expected_count, rel=0.1) and not board.problems


@pytest.mark.parametrize("delay", [0, 20], ids=["queued before the limit is known", "queued after"])
@virtual
async def test_a_write_that_needs_a_complete_poll_does_not_occupy_the_outbox(harness, delay):
    member, board, (item,) = await start_idle_member(harness, 1)
    member.request_hook = RouteLimit("changes", 100, "history")
    await anyio.sleep(delay)
    for index in range(board.traits.parallel_writes):
        board.writes.attempted_keys.add(key := f"created-{index}")
        board.create("IMP", Draft(title="Retried"), Record(key=key))
    board.say("IMP", item, "Not limited.", Record(key="said"))
    await anyio.sleep(30)
    assert (len(harness.said(item)), harness.board.find("Retried")) == (1, [])
    await anyio.sleep(100)
    assert len(harness.board.find("Retried")) == board.traits.parallel_writes
