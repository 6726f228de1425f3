"""The fleet's own assignment to the reviewer does not keep an item from being offered again. A person's does."""

import anyio
import pytest
from msgspec.structs import replace

from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, ask_person, edit_file, finish_turn, list_claims


async def wait_for_assignment(harness, first_turn):
    harness.script.plan("*", first_turn, finish_turn)
    member = await harness.start(repo=True)
    item = harness.offer()
    await harness.until(lambda: harness.board.item(item).assignees == ("reviewer",))
    return member, item


def disable_history(harness):
    read_thread = harness.board.thread
    harness.board.thread = lambda item_id: replace(read_thread(item_id), events=())


async def reopen_item(harness, member, item, loses_state):
    await harness.until(are_done(harness, item))
    await member.stop()
    if loses_state:
        member.lose_state()
    harness.board.reopen(item)
    harness.board.label(item, "agent/ready")


@pytest.mark.parametrize("first_turn", [edit_file, ask_person])
@pytest.mark.parametrize("has_history", [True, False])
@pytest.mark.parametrize("loses_state", [False, True])
@virtual
async def test_a_reopened_item_is_taken(harness, first_turn, has_history, loses_state):
    if not has_history:
        disable_history(harness)
    member, item = await wait_for_assignment(harness, first_turn)
    if first_turn is edit_file:
        harness.board.merge(*harness.board.pulls)
    else:
        harness.board.close(item)
    await reopen_item(harness, member, item, loses_state)
    assert harness.board.item(item).assignees == ("reviewer",)
    await member.start()
    await harness.until(lambda: len(harness.script.turns) == 2)


@pytest.mark.parametrize("loses_state", [False, True])
@virtual
async def test_a_reopened_item_that_a_person_assigned_to_the_reviewer_is_left(harness, loses_state):
    member, item = await wait_for_assignment(harness, edit_file)
    harness.board.merge(*harness.board.pulls)
    await reopen_item(harness, member, item, loses_state)
    harness.board.assign(item)
    harness.board.assign(item, "reviewer")
    await member.start()
    await anyio.sleep(600)
    assert len(harness.script.turns) == len(list_claims(harness, item)) == 1


@pytest.mark.parametrize("has_history", [True, False])
@virtual
async def test_an_item_that_the_fleet_never_assigned_is_read_once_and_left(harness, has_history):
    if not has_history:
        disable_history(harness)
    item = harness.offer(assignees=["reviewer"])
    harness.board.say(item, "I will do this myself.")
    await harness.start()
    await anyio.sleep(60)
    read_count = harness.board.requests["read"]
    await anyio.sleep(200)
    assert harness.board.requests["read"] == read_count
    assert not harness.script.turns and not list_claims(harness, item)
