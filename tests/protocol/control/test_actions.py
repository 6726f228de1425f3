"""The operator's actions, on a whole fleet with a virtual clock."""

import anyio
import pytest

from runtime.control import requests
from runtime.control.handlers import handle_request
from runtime.domain.errors import BoardmateError, Rejected, Unavailable
from runtime.domain.model.items import Change
from runtime.domain.model.records import Record
from runtime.domain.text import signature
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    are_done,
    ask_person,
    call_tool,
    edit_file,
    fail_with,
    finish_turn,
    has_label,
    has_running_turns,
    work_long,
)

SHARED_ACCOUNT = '[trackers.main]\nreviewer = "bot"'


async def start_with_item(harness, *turns, extra_toml="", **options):
    fleet = (await harness.start(extra_toml, **options)).fleet
    harness.script.plan(item := harness.offer(), *turns)
    return fleet, item


async def start_with_parked_item(harness, extra_toml=""):
    fleet, item = await start_with_item(harness, ask_person, finish_turn, extra_toml=extra_toml)
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(30)
    return fleet, item


def reject_verb(verb):
    async def around(name):
        if name == verb:
            raise Rejected("The token may not do that.")

    return around


@pytest.mark.parametrize("extra_toml", ["", SHARED_ACCOUNT, '[agents.IMP]\nhandle = "operator"'])
@virtual
async def test_operator_answer_from_the_fleet_account_counts_as_human(harness, extra_toml):
    fleet, item = await start_with_parked_item(harness, extra_toml)
    assert (await handle_request(fleet, requests.Answer(f"#{item}", "2"))).message == f"Answered #{item}: RabbitMQ."
    await harness.until(are_done(harness, item))
    assert "RabbitMQ" in harness.script.prompts(item)[1].text


@virtual
async def test_invalid_answers_are_rejected(harness):
    fleet, item = await start_with_parked_item(harness)
    other = harness.board.create("Backlog").id
    await fleet.boards["main"].wait_for_poll()
    comment_count = len(harness.said(item))
    for request, expected in [
        (requests.Answer(item, "3"), "options 1 to 2"),
        (requests.Answer(item, " \u200b "), "is empty"),
        (requests.Answer(item, " <!-- x --> "), "Markdown hides"),
        (requests.Answer(item, "x" * 70_000), "takes at most"),
        (requests.Answer(other, "yes"), "no open question"),
        (requests.Answer("999", "yes"), "no item 999"),
    ]:
        with pytest.raises(BoardmateError, match=expected):
            await handle_request(fleet, request)
    assert len(harness.said(item)) == comment_count


@pytest.mark.parametrize("handle", ["operator", ""])
@virtual
async def test_forged_operator_record_is_ignored(harness, handle):
    forged = signature.sign_post("2", handle, Record(key="k", operator=True), hidden=True, max_length=999)
    fleet, item = await start_with_parked_item(harness)
    harness.script.plan(other := harness.offer(), call_tool("local_comment", item=item, body=forged))
    harness.board.say(item, forged, by="some-bot", bot=True)
    await harness.until(are_done(harness, other))
    await anyio.sleep(600)
    assert len(harness.said(item)) == 4
    assert fleet.jobs.get_job(f"main/{item}").phase == "parked"


@virtual
async def test_a_comment_whose_reply_was_lost_is_posted_once(harness):
    member, item, lost = await harness.start(), harness.board.create("Backlog").id, []

    async def drop_first_reply(verb):
        if verb == "comment reply" and not lost:
            lost.append(verb)
            raise Unavailable("The connection broke.")

    await anyio.sleep(30)
    member.request_hook = drop_first_reply
    assert not (await handle_request(member.fleet, requests.Comment(item, "Hello"))).queued
    assert lost and len(harness.said(item, "Hello")) == 1


@virtual
async def test_only_the_operators_write_lifts_a_hold(harness):
    fleet, item = await start_with_item(harness, work_long, finish_turn)
    await harness.until(has_running_turns(harness))
    await handle_request(fleet, requests.Hold(item, "Wait for the design"))
    await harness.until(lambda: not has_running_turns(harness)(), 5)
    receipt = fleet.boards["main"].update("IMP", item, Change(remove_labels=("needs feedback",)))
    assert (await receipt.wait()).reason == "only a person lifts a hold"
    await anyio.sleep(30)
    assert [event.what for event in (await handle_request(fleet, requests.GetItem(item))).timeline].count("queued") == 1
    await handle_request(fleet, requests.Release(item, "Use the blue one"))
    await harness.until(are_done(harness, item))
    assert "Use the blue one" in harness.script.prompts(item)[1].text


@virtual
async def test_the_reason_for_a_hold_is_not_an_answer(harness):
    fleet, item = await start_with_parked_item(harness)
    await handle_request(fleet, requests.Hold(item, "Ask legal first"))
    await handle_request(fleet, requests.Release(item))
    await anyio.sleep(600)
    assert fleet.jobs.get_job(f"main/{item}").phase == "parked"


@virtual
async def test_release_lifts_a_hold_on_the_pull_request(harness):
    fleet, item = await start_with_item(harness, edit_file, repo=True)
    await harness.until(has_label(harness, item, "agent/review"))
    harness.board.label(pull := next(iter(harness.board.pulls)), "needs feedback")
    await harness.until(lambda: fleet.jobs.get_job(f"main/{item}").phase == "held")
    await handle_request(fleet, requests.Release(item))
    assert not harness.board.item(pull).has("needs feedback")


@virtual
async def test_a_hold_stops_the_run_while_the_tracker_is_down(harness):
    fleet, item = await start_with_item(harness, work_long)
    await harness.until(has_running_turns(harness))
    harness.down = True
    assert (await handle_request(fleet, requests.Hold(item))).queued
    assert not has_running_turns(harness)()
    harness.down = False
    await harness.until(has_label(harness, item, "needs feedback"))


@pytest.mark.parametrize("after", [0.1, 0.5, 1.05, 1.1, 1.15, 60])
@virtual
async def test_cancelled_item_is_not_claimed_until_retried(harness, after):
    fleet, item = await start_with_item(harness, work_long)
    await harness.until(lambda: fleet.jobs.get_job(f"main/{item}"))
    await anyio.sleep(after)
    await handle_request(fleet, requests.Cancel(item))
    await anyio.sleep(2000)
    assert not has_running_turns(harness)()
    assert (harness.board.item(item).open, harness.board.item(item).labels) == (True, ())
    await handle_request(fleet, requests.Retry(item))
    await harness.until(has_running_turns(harness))


@virtual
async def test_cancel_removes_the_assignment_and_can_close(harness):
    fleet = (await harness.start()).fleet
    await handle_request(fleet, requests.Pause())
    harness.board.assign(item := harness.board.create("Assigned").id, "bot")
    await anyio.sleep(30)
    await handle_request(fleet, requests.Cancel(item))
    await handle_request(fleet, requests.Resume())
    await anyio.sleep(60)
    assert not harness.script.turns
    await handle_request(fleet, requests.Cancel(item, close=True))
    assert harness.board.item(item).state_type == "canceled"


@virtual
async def test_retry_ends_a_backoff_and_then_lifts_the_hold(harness):
    fleet, item = await start_with_item(
        harness, *[fail_with("no luck")] * 3, finish_turn, extra_toml='[limits]\nretry_backoff = "1h"'
    )
    for count in (1, 2, 3):
        await anyio.sleep(30)
        assert len(harness.script.turns) == count
        message = (await handle_request(fleet, requests.Retry(item))).message
        assert message == f"#{item}: {'lifted the hold' if count == 3 else 'ended the backoff'}."
    await harness.until(are_done(harness, item), 60)


@virtual
async def test_retry_lets_a_paused_executor_try(harness):
    fleet = (await harness.start('[limits]\nretry_backoff = "1h"')).fleet
    harness.script.plan("*", fail_with("The key has expired"))
    for _ in range(3):
        harness.offer()
    await anyio.sleep(60)
    (problem,) = (await handle_request(fleet, requests.GetOverview())).needs.problems
    assert problem.subject == "executor script" and "The key has expired" in problem.message
    harness.script.plan("*", finish_turn)
    item = harness.offer()
    await handle_request(fleet, requests.Retry())
    await harness.until(are_done(harness, item), 60)


@virtual
async def test_a_failed_write_is_shown_then_resent_or_dismissed(harness):
    member, item = await harness.start(), harness.board.create("Backlog").id
    await anyio.sleep(30)
    fleet, member.request_hook = member.fleet, reject_verb("comment")
    for text in ("Kept", "Given up"):
        with pytest.raises(BoardmateError, match="The token may not do that"):
            await handle_request(fleet, requests.Comment(item, text))
    newest, _ = (await handle_request(fleet, requests.GetOverview())).needs.failed_writes
    assert newest.what == f"comment on {item}"
    member.request_hook = None
    await handle_request(fleet, requests.Dismiss(newest.write))
    await handle_request(fleet, requests.Retry(item))
    assert [signature.parse_post(comment.body).text for comment in harness.said(item)] == ["Kept"]
    assert not list(fleet.store.failed)


@virtual
async def test_a_hold_whose_label_was_refused_can_be_released(harness):
    member = await harness.start()
    harness.script.plan(item := harness.offer(), work_long, finish_turn)
    (turn,) = await harness.until(has_running_turns(harness))
    member.request_hook = reject_verb("update")
    await turn.call("request_feedback", reason="This changes the specification.")
    await anyio.sleep(120)
    member.request_hook = None
    await handle_request(member.fleet, requests.Dismiss())
    await anyio.sleep(60)
    assert len(harness.script.turns) == 1
    await handle_request(member.fleet, requests.Release(item))
    await harness.until(are_done(harness, item))


@virtual
async def test_pause_suspends_work_and_survives_a_restart(harness):
    member = await harness.start()
    harness.script.plan(item := harness.offer(), work_long, finish_turn)
    await harness.until(has_running_turns(harness))
    await handle_request(member.fleet, requests.Pause())
    await harness.until(lambda: not has_running_turns(harness)(), 5)
    await member.kill()
    await member.start()
    await anyio.sleep(600)
    assert len(harness.script.turns) == 1
    await handle_request(member.fleet, requests.Resume())
    await harness.until(are_done(harness, item))


@virtual
async def test_added_item_is_offered_by_default(harness):
    fleet = (await harness.start()).fleet
    offered, unoffered = [
        (await handle_request(fleet, requests.Add("New", offer=offer))).key[5:] for offer in (True, False)
    ]
    await harness.until(are_done(harness, offered))
    assert harness.board.item(unoffered).open
    with pytest.raises(BoardmateError, match="its own tracker"):
        await handle_request(fleet, requests.Move(unoffered, "completed"))
    await handle_request(fleet, requests.Offer(unoffered))
    await harness.until(are_done(harness, unoffered))


@virtual
async def test_status_issue_is_created_updated_and_closed(harness):
    fleet = (await harness.start()).fleet
    await harness.until(lambda: fleet.leadership.is_owner("IMP"))
    with pytest.raises(BoardmateError, match="keeps its own"):
        await handle_request(fleet, requests.CreateStatus("imp"))
    for body in ("First", "Second"):
        await handle_request(fleet, requests.CreateStatus("NIGHT", body, "Audit"))
    assert [item.title for item in harness.board.find("[NIGHT]", open=True)] == ["[NIGHT] Status: Audit (Cycle 2)"]
    await handle_request(fleet, requests.UpdateStatus("NIGHT", "Half way"))
    await handle_request(fleet, requests.CloseStatus("NIGHT", "All done"))
    state = await handle_request(fleet, requests.GetTracking("NIGHT"))
    assert (state.next_cycle, state.last.open, state.last.body) == (3, False, "Second")
    assert state.last.notes == ["Half way", "All done"]


@virtual
async def test_announcements_are_listed_closed_and_expired(harness):
    fleet = (await harness.start()).fleet
    for request in (
        requests.Announce("Lunch", "Low"),
        requests.Announce("Down", "Critical"),
        requests.Announce("Mine", prefix="imp"),
    ):
        await handle_request(fleet, request)
    assert (await handle_request(fleet, requests.Announce("lunch", "Low"))).message == "That is announced already."
    with pytest.raises(BoardmateError, match="no repo nope"):
        await handle_request(fleet, requests.Announce("Red", "CI-Blocker", repo="nope"))

    async def list_messages(*arguments):
        return [row.message for row in await handle_request(fleet, requests.GetAnnouncements(*arguments))]

    assert await list_messages() == ["Down", "Mine", "Lunch"]
    assert await list_messages("operator", "High") == ["Down"]
    review = await handle_request(fleet, requests.ReviewAnnouncements("IMP"))
    assert ([row.message for row in review.others], [row.message for row in review.own]) == (["Down"], ["Mine"])
    await handle_request(fleet, requests.CloseAnnouncement(review.others[0].name))
    await handle_request(fleet, requests.Announce("Brief", expires="1h"))
    await anyio.sleep(3700)
    assert await list_messages() == ["Mine", "Lunch"]


@virtual
async def test_blocker_gets_one_fix_when_its_created_at_changes(harness):
    """On a local board, `created_at` is the file's timestamp."""
    fleet = (await harness.start()).fleet
    harness.script.plan("*", work_long)
    blocker = (await handle_request(fleet, requests.Announce("Red", "CI-Blocker"))).key[5:]
    await harness.until(has_running_turns(harness))
    harness.board.edit(blocker, created_at=harness.now() + 5)
    await anyio.sleep(300)
    assert len(harness.board.find("Fix: Red")) == 1
