"""An action happens once, and only to the question, hold or version that it names."""

import anyio
import pytest
from msgspec.structs import replace

from runtime.control import requests
from runtime.control.handlers import handle_request
from runtime.domain.errors import BoardmateError, Unavailable
from runtime.domain.rules.expectations import REPLACEMENT_WINDOW
from runtime.state import action_log
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, call_tool, finish_turn, has_label, has_running_turns, work_long
from tests.protocol.control.test_actions import reject_verb, start_with_item

HOLD = "needs feedback"


def ask_question(text, *options):
    return call_tool("ask", question=text, options=list(options or ("Yes", "No")))


async def get_row(fleet, item):
    return (await handle_request(fleet, requests.GetItem(item))).item


async def wait_for_question(harness, fleet, item, text):
    await harness.until(lambda: harness.said(item, text) and harness.board.item(item).has("agent/needs-input"))
    return (await get_row(fleet, item)).question_version


async def start_with_two_questions(harness):
    fleet, item = await start_with_item(
        harness, ask_question("Rename it?"), ask_question("Delete the backups?"), finish_turn
    )
    return fleet, item, await wait_for_question(harness, fleet, item, "Rename it?")


async def start_with_hold(harness):
    fleet, item = await start_with_item(
        harness, *(call_tool("request_feedback", reason=reason) for reason in ("First", "Second")), finish_turn
    )
    await harness.until(has_label(harness, item, HOLD))
    await anyio.sleep(30)
    return fleet, item, (await get_row(fleet, item)).hold_version


async def send_concurrently(fleet, *actions):
    results = []

    async def send_action(action):
        try:
            results.append((await handle_request(fleet, action)).message)
        except BoardmateError as error:
            results.append(str(error))

    async with anyio.create_task_group() as tasks:
        for action in actions:
            tasks.start_soon(send_action, action)
    return results


@virtual
async def test_answer_or_comment_for_a_replaced_question_is_refused(harness):
    fleet, item, first = await start_with_two_questions(harness)
    harness.board.say(item, "No")
    second = await wait_for_question(harness, fleet, item, "Delete the backups?")
    for action_type in (requests.Answer, requests.Comment):
        for version, expected in ((first, "new question"), ("", "new question"), (None, f"--question {second}")):
            with pytest.raises(BoardmateError, match=expected):
                await handle_request(fleet, action_type(item, "Go ahead", question=version))
    assert not harness.said(item, "Go ahead")
    await anyio.sleep(REPLACEMENT_WINDOW)
    await handle_request(fleet, requests.Answer(item, "Go ahead"))
    await harness.until(are_done(harness, item))


@virtual
async def test_concurrent_answers_give_one_answer(harness):
    fleet, item, version = await start_with_two_questions(harness)
    answers = (requests.Answer(item, f"Choice {name}", question=version, idempotency_key=name) for name in "ab")
    refusal, _ = await send_concurrently(fleet, *answers)
    assert "has an answer already" in refusal
    assert len(harness.said(item, "Choice")) == 1


@pytest.mark.parametrize("is_down", [False, True])
@virtual
async def test_answer_is_not_sent_after_one_that_the_fleet_had_not_read(harness, is_down):
    fleet, item, version = await start_with_two_questions(harness)
    harness.down = is_down
    harness.board.say(item, "No")
    await send_concurrently(fleet, requests.Answer(item, "Go ahead", question=version))
    harness.down = False
    await wait_for_question(harness, fleet, item, "Delete the backups?")
    await handle_request(fleet, requests.Retry())
    await anyio.sleep(600)
    assert not harness.said(item, "Go ahead")
    (failed,) = (await handle_request(fleet, requests.GetOverview())).needs.failed_writes
    assert "“Go ahead” was not posted" in failed.reason and not failed.is_retryable


@virtual
async def test_queued_answer_is_shown_and_survives_a_restart(harness):
    member = await harness.start()
    harness.script.plan(item := harness.offer(), ask_question("Rename it?"), ask_question("Delete the backups?"))
    version = await wait_for_question(harness, member.fleet, item, "Rename it?")
    answer, harness.down = requests.Answer(item, "Go ahead", question=version, idempotency_key="k"), True
    assert (await handle_request(member.fleet, answer)).queued
    assert (await handle_request(member.fleet, answer)).queued
    (row,) = (await handle_request(member.fleet, requests.GetOverview())).needs.questions
    assert (row.answer, row.item.queued_action) == ("Go ahead", "answer")
    await member.kill()
    harness.down = False
    await member.start()
    await wait_for_question(harness, member.fleet, item, "Delete the backups?")
    assert (await handle_request(member.fleet, answer)).message == f"Answered #{item}: Go ahead."
    assert len(harness.said(item, "Go ahead")) == 1


@virtual
async def test_repeated_key_returns_the_first_result_even_after_the_state_is_lost(harness):
    member = await harness.start()
    add = requests.Add("Once", offer=False, idempotency_key="add")
    first, second = await send_concurrently(member.fleet, add, add)
    (item,) = harness.board.find("Once")
    assert first == second == f"Added #{item.id}."
    await handle_request(member.fleet, comment := requests.Comment(item.id, "Hello", idempotency_key="comment"))
    with pytest.raises(BoardmateError, match="used for a different request"):
        await handle_request(member.fleet, requests.Comment(item.id, "Other", idempotency_key="comment"))
    await member.kill()
    member.lose_state()
    await member.start()
    await anyio.sleep(30)
    assert (await handle_request(member.fleet, add)).message == first
    await handle_request(member.fleet, comment)
    assert (len(harness.board.find("Once")), len(harness.said(item.id))) == (1, 1)


@virtual
async def test_repeated_key_reports_an_item_that_was_created_after_an_outage(harness):
    fleet = (await harness.start()).fleet
    add, harness.down = requests.Add("Later", offer=False, idempotency_key="k"), True
    assert (await handle_request(fleet, add)).queued
    harness.down = False
    (item,) = await harness.until(lambda: harness.board.find("Later"))
    await anyio.sleep(5)
    assert (await handle_request(fleet, add)).key == f"main/{item.id}"


@virtual
async def test_repeated_key_repeats_the_trackers_refusal(harness):
    member, item = await harness.start(), harness.board.create("Backlog").id
    await anyio.sleep(30)
    comment, member.request_hook = requests.Comment(item, "Hello", idempotency_key="k"), reject_verb("comment")
    first, second = await send_concurrently(member.fleet, comment, comment)
    assert first == second and "may not do that" in first


@virtual
async def test_action_log_is_bounded(harness, monkeypatch):
    monkeypatch.setattr(action_log, "MAX_ACTIONS", 3)
    fleet = (await harness.start()).fleet
    for key in "abcde":
        await handle_request(fleet, requests.Pause(idempotency_key=key))
        await anyio.sleep(1)
    assert sorted(fleet.store.open_values("actions")) == ["c", "d", "e"]
    monkeypatch.setattr(action_log, "RETENTION", 1)
    await handle_request(fleet, requests.Resume(idempotency_key="f"))
    assert list(fleet.store.open_values("actions")) == ["f"]


@virtual
async def test_release_does_not_lift_the_next_hold(harness):
    fleet, item, first = await start_with_hold(harness)
    await handle_request(fleet, release := requests.Release(item, hold=first, idempotency_key="k"))
    await harness.until(lambda: harness.said(item, "Second"))
    await handle_request(fleet, release)
    second = (await get_row(fleet, item)).hold_version
    for action_type in (requests.Release, requests.Retry):
        for version, expected in ((first, "has changed"), (None, f"--hold {second}")):
            with pytest.raises(BoardmateError, match=expected):
                await handle_request(fleet, action_type(item, hold=version))
    assert harness.board.item(item).has(HOLD)
    await handle_request(fleet, requests.Release(item, hold=second))
    await harness.until(are_done(harness, item))


@pytest.mark.parametrize("is_replaced", [False, True])
@virtual
async def test_queued_release_lifts_only_its_own_hold(harness, is_replaced):
    fleet, item, version = await start_with_hold(harness)
    harness.down = True
    assert (await handle_request(fleet, requests.Release(item, "Go on", hold=version))).queued
    assert (await get_row(fleet, item)).queued_action == "release"
    with pytest.raises(BoardmateError, match="waiting for the tracker already"):
        await handle_request(fleet, requests.Release(item, hold=version))
    if is_replaced:
        harness.board.unlabel(item, HOLD)
        harness.board.label(item, HOLD)
    harness.down = False
    await anyio.sleep(600)
    assert (len(harness.script.turns), len(harness.said(item, "Go on"))) == ((1, 0) if is_replaced else (2, 1))
    assert len(list(fleet.store.failed)) == is_replaced


@virtual
async def test_hold_and_release_that_are_both_queued_are_both_sent(harness):
    fleet, item = (await harness.start()).fleet, harness.board.create("Backlog").id
    await anyio.sleep(30)
    harness.down = True
    await handle_request(fleet, requests.Hold(item, "Wait"))
    await handle_request(fleet, requests.Release(item, hold=(await get_row(fleet, item)).hold_version))
    harness.down = False
    await anyio.sleep(600)
    assert harness.said(item, "Wait") and not harness.board.item(item).has(HOLD) and not list(fleet.store.failed)


@virtual
async def test_new_reason_replaces_the_hold(harness):
    fleet, item, version = await start_with_hold(harness)
    await handle_request(fleet, requests.Hold(item, "Legal must see this"))
    with pytest.raises(BoardmateError, match="has changed"):
        await handle_request(fleet, requests.Release(item, hold=version))


@virtual
async def test_action_on_an_outdated_version_is_refused(harness):
    fleet, item = (await harness.start()).fleet, harness.board.create("Backlog").id
    await anyio.sleep(30)
    unclaimed = (await get_row(fleet, item)).version
    harness.script.plan(item, work_long)
    await handle_request(fleet, requests.Offer(item, version=unclaimed))
    await harness.until(has_running_turns(harness))
    with pytest.raises(BoardmateError, match="has changed since you saw it"):
        await handle_request(fleet, requests.Cancel(item, close=True, version=unclaimed))
    running = (await get_row(fleet, item)).version
    await handle_request(fleet, requests.Pause())
    await anyio.sleep(30)
    await handle_request(fleet, requests.Cancel(item, version=running))


@virtual
async def test_resume_does_not_end_a_later_pause(harness):
    fleet = (await harness.start()).fleet
    await handle_request(fleet, requests.Pause())
    resume = requests.Resume((await handle_request(fleet, requests.GetOverview())).pause_version)
    await handle_request(fleet, resume)
    await handle_request(fleet, requests.Pause())
    with pytest.raises(BoardmateError, match="paused again"):
        await handle_request(fleet, resume)


@virtual
async def test_ambiguous_number_is_refused(harness):
    fleet, item = await start_with_item(harness, ask_question("How often?", "3 times", "5 times", "10 times"))
    await wait_for_question(harness, fleet, item, "How often?")
    with pytest.raises(BoardmateError, match="may mean option 3, “10 times”, or “3 times”"):
        await handle_request(fleet, requests.Answer(item, "3"))
    assert (await handle_request(fleet, requests.Answer(item, "1"))).message == f"Answered #{item}: 3 times."


@virtual
async def test_text_that_would_be_removed_is_refused(harness):
    fleet, item = (await harness.start()).fleet, harness.board.create("Backlog").id
    await anyio.sleep(30)
    text = "Remove <!-- legacy --> here"
    for action in (
        requests.Add(text),
        requests.Add("Title", text),
        requests.Comment(item, text),
        requests.Hold(item, text),
        requests.Announce(text),
    ):
        with pytest.raises(BoardmateError, match="from “<!-- legacy --> here”; put it between backticks"):
            await handle_request(fleet, action)
    await handle_request(fleet, requests.Comment(item, "Remove `<!-- legacy -->`"))
    assert len(harness.said(item, "<!-- legacy -->")) == 1 and not harness.board.item(item).labels


@virtual
async def test_dismissal_keeps_a_write_that_failed_after_the_person_looked(harness):
    member, item = await harness.start(), harness.board.create("Backlog").id
    await anyio.sleep(30)
    fleet, member.request_hook = member.fleet, reject_verb("comment")
    await send_concurrently(fleet, requests.Comment(item, "Seen"))
    (seen,) = (await handle_request(fleet, requests.GetOverview())).needs.failed_writes
    await send_concurrently(fleet, requests.Comment(item, "Unseen"))
    await handle_request(fleet, requests.Dismiss(writes=(seen.write,)))
    assert ["Unseen" in failed.write.operation.body for failed in fleet.store.failed] == [True]


@virtual
async def test_status_action_for_an_earlier_cycle_is_refused(harness):
    fleet = (await harness.start()).fleet
    for cycle in (0, 1):
        await handle_request(fleet, requests.CreateStatus("OPS", cycle=cycle))
    for action in (requests.CreateStatus, requests.UpdateStatus, requests.CloseStatus):
        with pytest.raises(BoardmateError, match="latest cycle of OPS is 2, not 1"):
            await handle_request(fleet, action("OPS", "Text", cycle=1))
    await handle_request(fleet, requests.CloseStatus("OPS", cycle=2))


@virtual
async def test_closing_an_announcement_again_leaves_its_successor_open(harness):
    fleet = (await harness.start()).fleet
    first = await handle_request(fleet, requests.Announce("Disk is full"))
    await handle_request(fleet, requests.CloseAnnouncement(first.key))
    second = await handle_request(fleet, requests.Announce("Disk is full"))
    with pytest.raises(BoardmateError, match="not an open announcement"):
        await handle_request(fleet, requests.CloseAnnouncement(first.key))
    assert [each.key for each in fleet.boards.list_announcements()] == [second.key]


@pytest.mark.parametrize("is_changed", [False, True])
@virtual
async def test_queued_edit_does_not_overwrite_a_later_edit(harness, monkeypatch, is_changed):
    member, item = await harness.start(), harness.board.create("Backlog", "Old").id
    await anyio.sleep(30)
    board = member.fleet.boards["main"]
    monkeypatch.setattr(board, "traits", replace(board.traits, own_board=True))

    async def fail_update(verb):
        if verb == "update":
            raise Unavailable("Not now.")

    member.request_hook = fail_update
    assert (await handle_request(member.fleet, requests.Edit(item, body="Mine", was="Old"))).queued
    if is_changed:
        harness.board.edit(item, body="Theirs")
    member.request_hook = None
    await anyio.sleep(300)
    assert harness.board.item(item).body == ("Theirs" if is_changed else "Mine")
    assert [failed.is_stale for failed in member.fleet.store.failed] == [True] * is_changed
