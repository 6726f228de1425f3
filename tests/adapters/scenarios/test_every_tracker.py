"""One scenario that a whole fleet runs on every kind of tracker: claim, ask, answer, blocker, hold, finish."""

import re
from pathlib import Path

import anyio
import pytest

from runtime import plugins
from runtime.testing.scripted import Script, Turn
from runtime.tracker.sync import poller
from tests.adapters.scenarios.drivers import CHATS, ISSUE_TRACKERS, JIRA_DATA_CENTER, open_tracker_driver
from tests.adapters.scenarios.packs import TOOL_COMMENT, exercise_pack
from tests.adapters.scenarios.runner import start_fleet
from tests.protocol.plans import API, SCHEMA, propose

pytestmark = pytest.mark.anyio
TITLE, QUESTION = "Pick a database", "Which database shall it be?"


@pytest.fixture(params=(*ISSUE_TRACKERS, JIRA_DATA_CENTER, *CHATS, "backlog-md"))
def driver(request):
    with open_tracker_driver(request.param, request) as driver:
        yield driver
    assert not driver.violations


@pytest.fixture
def poll_request_counts(driver, monkeypatch):
    """For each poll that has ended, the tracker's request count at that time."""
    request_counts, poll = [], poller.poll_board

    async def poll_and_count(*arguments):
        await poll(*arguments)
        request_counts.append(len(driver.requests))

    monkeypatch.setattr(poller, "poll_board", poll_and_count)
    return request_counts


def test_the_scenario_covers_every_built_in_kind():
    kinds = {
        plugin.kind
        for plugin in plugins.list_plugins()
        if (plugin.group, plugin.distribution) == ("trackers", "boardmate")
    }
    assert kinds == {*ISSUE_TRACKERS, *CHATS}


@pytest.mark.parametrize("kind", [*ISSUE_TRACKERS, *CHATS])
def test_every_kind_runs_the_conformance_suite(kind):
    pattern = f"test_{'chat' if kind in CHATS else kind.replace('-', '_')}*.py"
    sources = [path.read_text() for path in (Path(__file__).parents[1] / "trackers").glob(pattern)]
    assertion = "assert_conforms(chat.provider.kind" if kind in CHATS else f'assert_conforms("{kind}"'
    assert any(assertion in source and re.search(r"\bconformance\.CHECKS[])]", source) for source in sources)


async def test_the_whole_protocol(driver, poll_request_counts, tmp_path):
    kind, script, pack_results = driver.tracker["kind"], Script(), []

    async def ask_question(turn):
        try:
            pack_results.append(await exercise_pack(turn, kind, TITLE))
        except Exception as error:  # the fleet would count it as a failed attempt
            pack_results.append(error)
        await turn.call("ask", question=QUESTION, options=["SQLite", "PostgreSQL"])

    async def work_forever(turn):
        await anyio.sleep_forever()

    def count_comments(text):
        return sum(text in comment for comment in driver.list_comments(item))

    async with start_fleet(tmp_path, driver.tracker, script) as fleet:

        async def wait_for_turn(number):
            await fleet.wait_until(lambda: len(script.prompts(item)) >= number)
            await fleet.wait_until_idle()
            assert len(script.prompts(item)) == number
            return script.prompts(item)[-1]

        async def assert_stays_stopped(turn):
            await fleet.wait_until(lambda: not turn.running)
            await fleet.wait_until_idle()
            assert script.turns[-1] is turn

        await fleet.wait_until(lambda: fleet.fleet.leadership.is_owner("IMP"))
        item = driver.offer_item(TITLE)
        script.plan(item, ask_question, work_forever, work_forever, Turn.finish)
        await fleet.wait_until(lambda: driver.is_parked(item))
        if isinstance(pack_results[0], Exception):
            raise pack_results[0]
        assert pack_results == [{tool.name for tool in fleet.fleet.packs["main"]}]
        await assert_stays_stopped(script.turns[0])
        assert TITLE in script.turns[0].text
        assert (count_comments(TOOL_COMMENT), count_comments(QUESTION)) == (len(pack_results[0]) > 0, 1)

        driver.add_comment(item, "2")
        answered = await wait_for_turn(2)
        assert "PostgreSQL" in answered.text
        assert not driver.is_parked(item)

        blocker = driver.post_blocker()
        await assert_stays_stopped(answered)
        other = driver.offer_item("Wait for green")
        await fleet.wait_until_idle()
        assert not driver.list_comments(other)
        driver.close_blocker(blocker)
        await fleet.wait_until(lambda: driver.is_done(other))
        resumed = await wait_for_turn(3)

        driver.hold_item(item)
        await fleet.wait_until(lambda: not resumed.running)
        await fleet.wait_until_idle()
        assert len(script.prompts(item)) == 3 and not driver.is_done(item)
        driver.release_item(item)
        await fleet.wait_until(lambda: driver.is_done(item) and not list(fleet.fleet.jobs))

        await fleet.wait_until_idle()
        assert (count_comments(f"Finished {item}."), count_comments(QUESTION)) == (1, 1)
        assert (len(script.prompts(item)), len(script.prompts(other))) == (4, 1)
        (cycle,) = fleet.board.cycles.list_cycles("IMP")
        assert cycle.entry.item.title == "[IMP] Status: Agent (Cycle 1)"
        assert not fleet.board.problems

        if kind in ISSUE_TRACKERS:
            # Where update times are whole seconds, an item is read again until its second has passed.
            await anyio.sleep(2 * getattr(driver, "timestamp_precision", 0))
            first = len(poll_request_counts)
            await fleet.wait_until(lambda: len(poll_request_counts) > first + 5)
            assert poll_request_counts[first + 5] - poll_request_counts[first] <= 2 * 5


async def test_a_plan_is_approved_and_runs_in_order(driver, tmp_path):
    script = Script()
    async with start_fleet(tmp_path, driver.tracker, script) as fleet:
        await fleet.wait_until(lambda: fleet.fleet.leadership.is_owner("IMP"))
        parent = driver.offer_item("Add accounts")
        script.plan(parent, propose([API | {"body": "Serve *it* at `/users`:\n\n1. <id> & more"}, SCHEMA]))
        await fleet.wait_until(lambda: driver.is_parked(parent))
        driver.add_comment(parent, "1")
        await fleet.wait_until(lambda: driver.is_done(parent) or len(script.prompts(parent)) > 1)
        assert [("Store it." in turn.text, "/users" in turn.text) for turn in script.turns[1:]] == [
            (True, False),
            (False, True),
        ]
        assert sum("2 of 2 steps complete" in comment for comment in driver.list_comments(parent)) == 1
