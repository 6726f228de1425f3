"""A protocol label that is renamed or deleted on the tracker changes no item's state."""

import anyio
import pytest
from msgspec.structs import replace

from runtime.domain.errors import Unavailable
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    are_done,
    ask_person,
    create_blocker,
    finish_turn,
    has_label,
    has_running_turns,
    record_nudges,
    work_long,
)

HOLD = "needs feedback"


def rename_label(board, old, new=None):
    """Rename the label `old`, or delete it if `new` is None. As on a server, no item counts as updated."""
    board.known_labels.discard(old.casefold())
    for item in board.find():
        labels = (new if label == old else label for label in item.labels)
        board.items[item.id] = replace(item, labels=tuple(filter(None, labels)))


async def start_with_held_item(harness, extra_settings=""):
    harness.board.known_labels |= {"agent/ready", "agent/claimed", HOLD, "automation tracking"}
    member, item = await harness.start(extra_settings), harness.offer("Held", HOLD)
    await anyio.sleep(20)
    return member, item


@pytest.mark.parametrize("new_name", [None, "on hold"])
@virtual
async def test_hold_persists_and_a_person_can_still_lift_it(harness, new_name):
    member, item = await start_with_held_item(harness)
    other, nudges = harness.offer("Also held", HOLD), record_nudges(member.fleet)
    await anyio.sleep(20)
    rename_label(harness.board, HOLD, new_name)
    harness.board.say(item, "Any news?")
    await anyio.sleep(3600)
    assert harness.script.prompts() == []
    assert harness.board.item(item).has(HOLD) and harness.board.item(other).has(HOLD)
    assert nudges == [f"Renamed or deleted on the tracker main: `{HOLD}`"]
    harness.board.unlabel(other, HOLD)
    await harness.until(lambda: not harness.board.item(other).open, within=30)


@virtual
async def test_hold_persists_when_its_label_is_deleted_while_the_fleet_is_stopped(harness):
    member, item = await start_with_held_item(harness)
    await member.stop()
    rename_label(harness.board, HOLD)
    await member.start()
    await anyio.sleep(3600)
    assert harness.script.prompts() == [] and harness.board.item(item).has(HOLD)


@virtual
async def test_hold_persists_until_a_person_creates_the_label_where_the_fleet_may_not(harness):
    member, item = await start_with_held_item(harness, "[trackers.main]\ncreate_labels = false")
    nudges, problems = record_nudges(member.fleet), member.fleet.boards["main"].problems
    rename_label(harness.board, HOLD)
    await anyio.sleep(7200)
    assert "trackers.main.labels.hold" in problems[f"label {HOLD}"] and HOLD not in harness.board.known_labels
    harness.board.known_labels.add(HOLD)
    await harness.until(has_label(harness, item, HOLD))
    assert (harness.script.prompts(), problems, len(nudges)) == ([], {}, 1)


@virtual
async def test_running_and_parked_work_keep_their_claims(harness):
    await harness.start()
    working, parked = harness.offer(), harness.offer()
    harness.script.plan(working, work_long)
    harness.script.plan(parked, ask_person, finish_turn)
    await harness.until(
        lambda: has_running_turns(harness, working)() and has_label(harness, parked, "agent/needs-input")()
    )
    await anyio.sleep(20)
    for label in ("agent/claimed", "agent/needs-input", "Automation Tracking"):
        rename_label(harness.board, label)
    await harness.until(are_done(harness, working), within=4000)
    assert set(harness.board.item(parked).labels) == {"agent/claimed", "agent/needs-input"}
    assert [issue.labels for issue in harness.board.find("Status")] == [("Automation Tracking",)]
    harness.board.say(parked, "1")
    await harness.until(are_done(harness, parked))
    assert len(harness.script.prompts(working)) == 1


@virtual
async def test_ci_blocker_stays_active(harness):
    await harness.start()
    create_blocker(harness)
    await anyio.sleep(20)
    harness.offer()
    rename_label(harness.board, "Priority/CI-Blocker")
    await anyio.sleep(3600)
    assert harness.script.prompts() == []


async def start_with_replaced_hold_label(harness):
    member = await harness.start()
    await anyio.sleep(20)
    label_ids = member.fleet.store.open_values("label_ids")
    label_ids["main"] = label_ids["main"] | {HOLD: ["id of the deleted label"]}


@virtual
async def test_hold_can_be_lifted_after_its_unused_label_was_replaced(harness):
    await start_with_replaced_hold_label(harness)
    item = harness.offer("Held", HOLD)
    await anyio.sleep(60)
    harness.board.unlabel(item, HOLD)
    await harness.until(are_done(harness, item), within=60)


@virtual
async def test_the_fleets_own_hold_can_be_lifted_after_its_unused_label_was_replaced(harness):
    async def request_hold(turn):
        await turn.call("request_feedback", reason="The specification is incomplete.")

    await start_with_replaced_hold_label(harness)
    item = harness.offer()
    harness.script.plan(item, request_hold, finish_turn)
    await harness.until(has_label(harness, item, HOLD))
    await anyio.sleep(60)
    harness.board.unlabel(item, HOLD)
    await harness.until(are_done(harness, item), within=60)


@pytest.mark.parametrize("stop", ["hold", "hold with a lost label", "blocker"])
@virtual
async def test_a_stop_takes_effect_although_the_label_check_after_it_fails(harness, stop):
    async def fail_label_checks(verb):
        if verb == "prepare_labels":
            raise Unavailable("500")

    harness.script.plan("*", work_long)
    member, item = await harness.start(), harness.offer()
    await harness.until(has_running_turns(harness))
    member.request_hook = fail_label_checks
    if stop != "hold":
        harness.board.unlabel(item, "agent/claimed")
    create_blocker(harness) if stop == "blocker" else harness.board.label(item, HOLD)
    await harness.until(lambda: not has_running_turns(harness)(), within=30)
    assert member.fleet.jobs.get_job(f"main/{item}").phase == ("suspended" if stop == "blocker" else "held")
