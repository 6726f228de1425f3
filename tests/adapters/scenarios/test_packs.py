"""Mounting tool packs, and how the outbox retries and guards a pack's own writes."""

import anyio
import pytest

from runtime import plugins
from runtime.api import Arguments, SettingsError, tool, tracker_pack
from runtime.testing.scripted import Script
from tests.adapters.scenarios.runner import start_fleet
from tests.support.fakes import linear

pytestmark = pytest.mark.anyio
PRIORITY_MUTATION = 'mutation Raise { issueUpdate(id: "%s", input: {priority: 2}) { issue { priority } } }'


async def do_nothing(run, arguments: Arguments):
    """Does nothing."""
    return {}


@pytest.mark.parametrize(
    ("conflicting", "message"),
    [
        (
            lambda name, settings: tracker_pack("local", settings, only=["query"]),
            "the pack local and the pack conflicting both have a tool named local_query",
        ),
        (
            lambda name, settings: [tool(do_nothing, name="finish")],
            "the built-in tools and the pack conflicting both have a tool named finish",
        ),
    ],
)
async def test_a_name_collision_stops_start_up(conflicting, message, tmp_path):
    with (
        plugins.registered("tools", "conflicting", conflicting),
        pytest.raises(SettingsError, match=f"trackers.main.tools: {message}"),
    ):
        async with start_fleet(tmp_path, {"kind": "local", "tools": ["local", "conflicting"]}, Script()):
            pytest.fail("it started")
    assert not (tmp_path / "board").exists()


@pytest.fixture
async def linear_run(tmp_path):
    """The driver, the fleet, and a running agent's turn."""
    script = Script()
    script.plan("*", lambda turn: anyio.sleep_forever())
    with linear.open_driver() as driver:
        async with start_fleet(tmp_path, driver.tracker | {"graphql": "mutations"}, script) as fleet:
            driver.offer_item("Work")
            await fleet.wait_until(lambda: script.turns)
            await fleet.wait_until_idle()
            yield driver, fleet, script.turns[0]
    assert not driver.violations


async def test_the_outbox_sends_a_linear_mutation_again_when_it_was_not_applied(linear_run):
    driver, _, turn = linear_run
    driver.server.inject_fault("POST", "Raise", 502)
    result = await turn.call("linear_graphql", query=PRIORITY_MUTATION % turn.item)
    assert result == {"data": {"issueUpdate": {"issue": {"priority": 2}}}}
    assert 502 in driver.server.statuses


async def test_a_hold_stops_a_linear_mutation_that_waits_in_the_outbox(linear_run):
    driver, fleet, turn = linear_run
    other = driver.create_issue("Another")["identifier"]
    driver.server.inject_fault("POST", "Raise", 502, times=1000)
    async with anyio.create_task_group() as calls:
        calls.start_soon(lambda: turn.call("linear_graphql", query=PRIORITY_MUTATION % other))
        await fleet.wait_until(lambda: 502 in driver.server.statuses)
        driver.hold_item(other)
        driver.server.clear_faults()
    assert turn.results == [{"error": "It was not written: the item is held."}]
    assert driver.get_issue(other)["priority"] == 0
