"""Who is trusted, whose labels count, and what the operator is told about the others."""

import anyio
import pytest
from msgspec.structs import replace

from runtime.control.explanations import explain_item
from runtime.control.overview import _iterate_problems
from runtime.domain.errors import Unavailable
from runtime.testing.harness import virtual
from runtime.tracker import ignored_members
from tests.protocol.agent_scripts import (
    are_done,
    ask_person,
    finish_turn,
    has_label,
    has_running_turns,
    record_nudges,
    work_long,
)

HOLD = "needs feedback"
QUICK_SWEEP = 'trackers.main.sweep_interval = "60s"'


def omit_access_from_comments(board):
    """Make every comment need a permission lookup, as on Forgejo and GitHub."""
    build_comment = board._build_comment
    board._build_comment = lambda *arguments: replace(build_comment(*arguments), author_can_write=None)


def add_reader(board, account):
    board.outsiders.add(account)
    board.readers.add(account)


def explain(member, item):
    return explain_item(member.fleet, member.fleet.boards["main"].mirror.entry(item)).summary


async def park_item(harness, settings=""):
    omit_access_from_comments(harness.board)
    harness.script.plan("*", ask_person, finish_turn)
    member, item = await harness.start(settings), harness.offer()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    return member, item


@virtual
async def test_a_change_of_access_applies_to_the_next_comment(harness):
    board = harness.board
    omit_access_from_comments(board)
    await harness.start()
    item = board.create("A question").id
    for has_access, turn_count in [(False, 0), (True, 1), (False, 1)]:
        board.outsiders = set() if has_access else {"carol"}
        board.say(item, "/imp hello", by="carol")
        board.say(item, "And another thing.", by="carol")
        await anyio.sleep(20)
        assert len(harness.script.turns) == turn_count
    assert board.requests["can_write"] == 3


@virtual
async def test_a_failed_lookup_loses_no_answer(harness):
    async def fail_lookup(verb):
        if verb == "can_write":
            raise Unavailable("HTTP 502")

    member, item = await park_item(harness)
    member.request_hook = fail_lookup
    harness.board.say(item, "Redis.", by="carol")
    await anyio.sleep(30)
    assert len(harness.script.turns) == 1
    member.request_hook = None
    await harness.until(are_done(harness, item))
    assert "Redis." in harness.script.turns[1].text


@virtual
async def test_an_ignored_member_is_reported_once_and_their_answer_counts_once_they_can_write(harness):
    board = harness.board
    add_reader(board, "rita")
    board.outsiders.add("mallory")
    member, item = await park_item(harness, QUICK_SWEEP)
    titles = record_nudges(member.fleet)
    board.say(board.create("Unrelated").id, "Nothing for an agent.", by="rita")
    board.say(item, "/imp POISON", by="mallory")
    await anyio.sleep(20)
    assert titles == []
    board.say(item, "Redis.", by="rita")
    await anyio.sleep(20)
    assert titles == ["The fleet ignored rita on the tracker main"]
    await member.kill()
    await member.start()
    titles = record_nudges(member.fleet)
    board.say(item, "Redis, I said.", by="rita")
    await anyio.sleep(20)
    ((subject, message),) = _iterate_problems(member.fleet)
    assert subject == "main: account rita" and 'add "rita" to trackers.main.trusted' in message
    assert titles == [] and len(harness.script.turns) == 1
    board.outsiders.remove("rita")
    await harness.until(are_done(harness, item), within=800)
    await anyio.sleep(20)
    _, resumed = harness.script.turns
    assert "Redis, I said." in resumed.text and "POISON" not in resumed.text
    assert not list(_iterate_problems(member.fleet))


@virtual
async def test_reports_are_bounded_and_a_listed_member_gets_their_reply(harness, monkeypatch):
    monkeypatch.setattr(ignored_members, "MAX_REPORTED", 3)
    member, item = await harness.start(), harness.board.create("A question").id
    titles = record_nudges(member.fleet)
    for index in range(5):
        add_reader(harness.board, f"reader{index}")
        harness.board.say(item, f"/imp question {index}", by=f"reader{index}")
    await anyio.sleep(20)
    assert len(titles) == len(list(_iterate_problems(member.fleet))) == 3
    await member.stop()
    member.tables["trackers"]["main"]["trusted"] = ["reader1"]
    await member.start()
    await anyio.sleep(30)
    (turn,) = harness.script.turns
    assert "question 1" in turn.text and "question 0" not in turn.text


@pytest.mark.parametrize(
    ("offer", "reason", "nudge_count"),
    [
        (lambda board: board.create("Form", labels=["agent/ready"], by="mallory"), "`agent/ready` was applied", 0),
        (lambda board: board.create("Form", labels=["agent/claimed"], by="mallory"), "`agent/claimed` was applied", 0),
        (lambda board: board.label(board.create("Bug").id, "agent/ready", by="mallory"), "was applied", 1),
        (lambda board: board.assign(board.create("Bug").id, "bot", by="mallory"), "assigned to bot", 1),
    ],
)
@virtual
async def test_an_untrusted_offer_is_ignored_until_a_trusted_account_repeats_it(harness, offer, reason, nudge_count):
    board = harness.board
    board.outsiders.add("mallory")
    member = await harness.start()
    titles, item = record_nudges(member.fleet), offer(board)
    await anyio.sleep(20)
    board.requests.clear()
    await anyio.sleep(60)
    assert set(board.requests) == {"changes"} and len(titles) == nudge_count
    assert not harness.script.turns and not harness.said(item.id)
    assert f"{reason} by mallory, who is not trusted" in explain(member, item.id)
    board.unlabel(item.id, *item.labels)  # the next poll sees no difference in the labels
    board.assign(item.id)
    board.label(item.id, *item.labels)
    board.assign(item.id, *item.assignees)
    await harness.until(are_done(harness, item.id), within=30)


@virtual
async def test_a_hold_that_an_untrusted_account_removes_stays(harness):
    board = harness.board
    board.outsiders.add("triager")
    harness.script.plan("*", work_long, finish_turn)
    member, item = await harness.start(), harness.offer()
    await harness.until(has_running_turns(harness))
    board.label(item, HOLD)
    for is_restored in (True, True, True, False):
        await anyio.sleep(15)
        board.unlabel(item, HOLD, by="triager")
        await anyio.sleep(15)
        assert board.item(item).has(HOLD) == is_restored
        assert "was removed by triager, who is not trusted" in explain(member, item)
    assert len(harness.script.turns) == 1 and member.fleet.budgets.get_period(f"main/{item}") == 0
    board.label(item, HOLD)
    board.unlabel(item, HOLD)
    await harness.until(are_done(harness, item), within=30)


@pytest.mark.parametrize("is_offered_again", [False, True])
@virtual
async def test_the_history_shows_an_untrusted_removal_of_a_hold_to_a_new_fleet(harness, is_offered_again):
    board = harness.board
    board.outsiders.add("triager")
    item = harness.offer("Held", HOLD)
    board.unlabel(item, HOLD, by="triager")
    if is_offered_again:
        board.unlabel(item, "agent/ready")
        board.label(item, "agent/ready")
    await harness.start()
    await anyio.sleep(30)
    assert (len(harness.script.turns), board.item(item).has(HOLD)) == (is_offered_again, not is_offered_again)


@virtual
async def test_an_untrusted_authors_announcement_or_status_issue_reaches_no_prompt_or_tool_result(harness):
    async def read_tracking_issues(turn):
        results.extend([await turn.call("announcements"), await turn.call("read_status", prefix="OPS")])
        await turn.finish()

    results, labels = [], ["Automation Tracking", "Priority/Critical"]
    harness.board.outsiders.add("stranger")
    harness.board.create("[OPS] Announce: nettle", "nettle", labels, by="stranger")
    harness.board.create("[OPS] Status: Agent (Cycle 1)", "nettle", labels[:1], by="stranger")
    harness.board.create("[OPS] Announce: clover", "", labels, by="teammate")
    harness.script.plan("*", read_tracking_issues)
    await harness.start()
    await harness.until(are_done(harness, item := harness.offer()))
    for text in (harness.script.prompts(item)[0].text, str(results)):
        assert ("clover" in text, "nettle" in text) == (True, False)
