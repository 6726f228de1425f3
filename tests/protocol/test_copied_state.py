"""Of two processes with one instance id, one stands by, and no item is worked twice."""

import anyio
import pytest

from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    are_done,
    ask_person,
    call_tool,
    finish_turn,
    has_label,
    has_running_turns,
    work_long,
)
from tests.protocol.test_refused_pushes import FORBIDDEN, find_announcements, start_paused_fleet


def copy_state(harness, member, *, is_detected=True):
    """Return a member with a copy of the state. A copy of the whole machine is not detected as one."""
    copy = harness.create_member()
    copy.instance, copy.process_ids = member.instance, [] if is_detected else list(member.process_ids)
    member.database.reader.backup(copy.database.reader)
    return copy


@virtual
async def test_copy_stands_by_while_the_original_works(harness):
    harness.script.plan("*", work_long)
    original, first = await harness.start(), harness.offer()
    await harness.until(has_running_turns(harness, first))
    await anyio.sleep(5)
    copy = await copy_state(harness, original).start()
    second = harness.offer()
    await harness.until(are_done(harness, first, second), within=7000)
    assert (original.fleet.leadership.roles, copy.fleet.leadership.roles) == ({"IMP": "owner"}, {"IMP": "standby"})
    await original.stop()
    await harness.until(lambda: copy.fleet.leadership.is_owner("IMP"))
    await anyio.sleep(600)
    assert [len(harness.script.prompts(item)) for item in (first, second)] == [1, 1]
    assert not list(copy.fleet.jobs)


@virtual
async def test_copy_that_takes_over_follows_the_board_and_not_its_old_job(harness):
    async def ask_later(turn):
        await turn.work(120)
        await ask_person(turn)

    harness.script.plan("*", ask_later, finish_turn)
    original, item = await harness.start(), harness.offer()
    await harness.until(has_running_turns(harness, item))
    await anyio.sleep(5)
    copy = await copy_state(harness, original).start()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(20)
    await original.kill()
    await harness.until(lambda: copy.fleet.leadership.is_owner("IMP"), within=2000)
    await anyio.sleep(600)
    assert len(harness.script.prompts(item)) == 1 and harness.board.item(item).has("agent/needs-input")
    harness.board.say(item, "1")
    await harness.until(are_done(harness, item))


@pytest.mark.parametrize("is_detected", [True, False])
@virtual
async def test_one_of_two_that_start_together_stands_by(harness, is_detected):
    original = await harness.start()
    await anyio.sleep(20)
    await original.stop()
    copy = copy_state(harness, original, is_detected=is_detected)
    items = [harness.offer() for _ in range(3)]
    async with anyio.create_task_group() as starts:
        for member in (original, copy):
            starts.start_soon(member.start)
    await harness.until(are_done(harness, *items))
    await anyio.sleep(3600)
    assert sorted(member.fleet.leadership.roles["IMP"] for member in (original, copy)) == ["owner", "standby"]
    assert sorted(turn.item for turn in harness.script.prompts()) == sorted(items)


@virtual
async def test_original_stands_by_when_a_clone_of_its_machine_takes_the_prefix(harness):
    original = await harness.start()
    await anyio.sleep(20)
    clone = await copy_state(harness, original, is_detected=False).start()
    await anyio.sleep(20)
    item = harness.offer()
    await harness.until(are_done(harness, item))
    await anyio.sleep(3600)
    assert (original.fleet.leadership.roles, clone.fleet.leadership.roles) == ({"IMP": "standby"}, {"IMP": "owner"})
    assert len(harness.script.prompts()) == 1


@virtual
async def test_copy_does_not_announce_a_pause_that_the_original_has_ended(harness):
    remote, original, _ = await start_paused_fleet(harness, FORBIDDEN, item_count=1)
    copy = copy_state(harness, original)
    copy.tables, remote.error = original.tables, None
    await harness.until(lambda: not find_announcements(harness, open=True), within=2000)
    for _ in range(2):
        await copy.start()
        await anyio.sleep(600)
        await copy.stop()
    assert [issue.open for issue in find_announcements(harness)] == [False]


@virtual
async def test_copy_creates_no_second_fix_item(harness):
    async def delay_creation(verb):
        if verb == "create":
            await anyio.sleep(30)

    harness.script.plan("*", call_tool("announce", message="CI is down", priority="CI-Blocker"), work_long)
    original = await harness.start()
    await anyio.sleep(20)
    copy = await copy_state(harness, original).start()
    original.request_hook = copy.request_hook = delay_creation
    harness.offer()
    await harness.until(lambda: harness.board.find("Fix:"))
    await anyio.sleep(120)
    assert len(harness.board.find("Fix:")) == 1
