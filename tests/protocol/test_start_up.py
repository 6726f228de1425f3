"""A tracker or repository that is down at start-up delays only the agents that use it."""

from contextlib import asynccontextmanager

import anyio
import pytest
from msgspec.structs import replace

from runtime import plugins
from runtime.agent import startup
from runtime.agent.services import Mode
from runtime.api import RateLimited, SettingsError, TrackerProvider, Traits, Unauthorized, Unavailable
from runtime.app import reload
from runtime.control import explanations
from runtime.domain.errors import UnexpectedReply, get_innermost_error
from runtime.testing.clock import run_on_virtual_clock
from runtime.testing.harness import open_harness, virtual
from runtime.testing.memory_board import MemoryBoard
from runtime.tracker.offline import OfflineClient

TWO_TRACKERS = """
[trackers.second]
kind = "unreliable"
reviewer = "reviewer"
[agents.IMP]
tracker = "main"
[agents.DOC]
tracker = "second"
"""


class SecondTracker:
    """Registers the kind `unreliable`. While `fault` is set, every request raises it, or hangs if it is "hang"."""

    def __init__(self, harness, fault):
        self.harness, self.fault, self.attempt_times, self.api_keys = harness, fault, [], []
        self.board = harness.boards["second"] = MemoryBoard(harness.now)
        provider = TrackerProvider(kind="unreliable", connect=self.connect, traits=Traits(settle=1))
        self.registration = plugins.registered("trackers", "unreliable", provider)

    def __enter__(self):
        self.registration.__enter__()
        return self

    def __exit__(self, *details):
        self.registration.__exit__(*details)

    def offer(self, *labels):
        return self.board.create("Write the manual", labels=("agent/ready", *labels)).id

    def is_done(self, item_id):
        return bool(self.board.comments(item_id, "Done"))

    @asynccontextmanager
    async def connect(self, connection):
        self.attempt_times.append(self.harness.now())
        self.api_keys.append(connection.api_key)
        if self.fault == "hang":
            await anyio.sleep_forever()
        if self.fault:
            raise self.fault
        async with self.harness.connect(connection) as client:
            yield client


@pytest.mark.parametrize("fault", [Unavailable("No answer."), RateLimited("HTTP 429.", 120), "hang"], ids=str)
@virtual
async def test_the_other_tracker_works_and_the_one_that_was_down_joins(harness, fault):
    with SecondTracker(harness, fault) as second:
        early, late, held = harness.offer(), second.offer(), second.offer("needs feedback")
        member = await harness.create_member(TWO_TRACKERS).start(wait=False)
        if fault == "hang":  # past the start-up timeout, it is the adapter that must end a request
            second.fault = Unavailable("No answer.")
        await harness.until(lambda: harness.said(early, "Done"))
        fleet = member.fleet
        assert not fleet.ready.is_set()
        assert list(explanations.iterate_block_reasons(fleet, fleet.settings.agents["DOC"])) == [
            "it waits for the tracker second"
        ]

        second.fault = None
        await harness.until(lambda: second.is_done(late))
        assert (fleet.ready.is_set(), fleet.boards["second"].problems, second.board.comments(held)) == (True, {}, [])
        if isinstance(fault, RateLimited):
            assert second.attempt_times[1] - second.attempt_times[0] >= 120


@virtual
async def test_the_only_tracker_is_waited_for_and_its_blocker_is_read_first(harness):
    member = await harness.start()
    await member.stop()
    item = harness.offer()
    blocker = harness.board.create("[OPS] Announce: CI is red", labels=("Automation Tracking", "Priority/CI-Blocker"))
    harness.down = True
    await member.start(wait=False)
    await anyio.sleep(3600)
    harness.down = False
    await member.fleet.ready.wait()
    await anyio.sleep(120)
    assert harness.said(item) == []
    harness.board.close(blocker.id)
    await harness.until(lambda: harness.said(item, "Done"))


@virtual
async def test_a_tracker_that_connects_but_cannot_be_polled_delays_only_its_agents(harness):
    with SecondTracker(harness, None) as second:
        early, late = harness.offer(), second.offer()
        member = await harness.create_member(TWO_TRACKERS).start(wait=False)
        board = member.fleet.boards["second"]
        feed, board.feed = board.feed, OfflineClient("second")
        await harness.until(lambda: harness.said(early, "Done"))
        assert (second.board.comments(late), "DOC" in member.fleet.leadership.roles) == ([], False)
        board.feed = feed
        await harness.until(lambda: second.is_done(late))


@pytest.mark.parametrize("once", [False, True])
@virtual
async def test_a_slow_first_poll_delays_only_its_agents_and_holds_back_its_writes(harness, once):
    with SecondTracker(harness, None) as second:
        early, late, gate = harness.offer(), second.offer(), anyio.Event()
        member = await harness.create_member(TWO_TRACKERS).start(Mode(once=once), wait=False)
        board = member.fleet.boards["second"]
        read_changes = board.feed.changes

        async def read_slowly(cursor):
            await gate.wait()
            return await read_changes(cursor)

        board.feed.changes = read_slowly
        board.notice("DOC", late, "Queued before the first poll.")
        await harness.until(lambda: harness.said(early, "Done"), within=startup.STEP_TIMEOUT + 20)
        await anyio.sleep(60)
        assert (member.running, second.board.comments(late)) == (True, [])
        gate.set()
        await harness.until(lambda: second.is_done(late) and second.board.comments(late, "Queued"))


@virtual
async def test_an_agent_waits_for_the_tracker_that_holds_its_announcements(harness):
    with SecondTracker(harness, Unavailable("No answer.")) as second:
        item = harness.offer()
        await harness.create_member(TWO_TRACKERS + '[trackers.main]\ncoordination = "second"').start(wait=False)
        await anyio.sleep(300)
        assert harness.said(item) == []
        second.fault = None
        await harness.until(lambda: harness.said(item, "Done"))


@virtual
async def test_a_wrong_token_that_shows_after_the_outage_is_reported_and_a_reload_replaces_it(harness):
    with SecondTracker(harness, Unavailable("No answer.")) as second:
        item, member = second.offer(), await harness.create_member(TWO_TRACKERS).start(wait=False)
        fleet, second.fault = member.fleet, SettingsError("trackers.second.api_key is not accepted.")
        await harness.until(lambda: "is not accepted" in fleet.boards["second"].problems["connection"])
        trackers = fleet.settings.trackers | {"second": replace(fleet.settings.trackers["second"], api_key="renewed")}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("anyio.to_thread.run_sync", run_without_thread)
            await reload.apply_settings(fleet, replace(fleet.settings, trackers=trackers))
        second.fault = None
        await harness.until(lambda: second.is_done(item))
        assert second.api_keys[-1] == "renewed"


async def run_without_thread(function, *arguments):
    return function(*arguments)


@pytest.mark.parametrize("fault", [Unauthorized("HTTP 401."), UnexpectedReply("A login page.")], ids=str)
def test_a_wrong_setting_still_stops_start_up(fault):
    async def start_fleet():
        async with open_harness() as harness:
            with SecondTracker(harness, fault):
                await harness.start(TWO_TRACKERS)

    with pytest.raises(Exception) as caught:
        run_on_virtual_clock(start_fleet)
    error = get_innermost_error(caught.value)
    assert (type(error), str(error)) == (SettingsError, f"trackers.second: {fault}")


@virtual
async def test_once_does_the_work_that_it_can_and_stops(harness):
    with SecondTracker(harness, Unavailable("No answer.")):
        item, member = harness.offer(), await harness.create_member(TWO_TRACKERS).start(Mode(once=True), wait=False)
        await harness.until(lambda: not member.running)
        assert harness.said(item, "Done")
        assert startup.list_missing_dependencies(member.fleet) == ["the tracker second"]
