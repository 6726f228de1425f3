"""Retries, tiers, holds, the executor pause, stalls and budgets."""

from itertools import pairwise

import anyio
import pytest

from runtime.domain.errors import AgentRateLimited
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    are_done,
    call_tool,
    fail_with,
    finish_turn,
    has_label,
    has_running_turns,
    list_claims,
    work_long,
)

MODEL_TIERS = 'executors.script.models = ["small", "medium", "large"]'
WORDS = ["alpha", "bravo", "cocoa", "delta", "ember", "fjord", "gusto", "hotel", "igloo"]


def is_held(harness, item):
    return lambda: harness.board.item(item).has("needs feedback") and harness.said(item, "on hold:")


def spend_repeatedly(**amount):
    async def run_turn(turn):
        for _ in range(10_000):
            await anyio.sleep(1)
            turn.listener.spent(**amount)

    return run_turn


@virtual
async def test_eight_different_failures_back_off_and_end_in_a_hold(harness):
    times = []

    async def fail_differently(turn):
        times.append(anyio.current_time())
        await fail_with(f"the {WORDS[len(times)]} broke")(turn)

    harness.script.plan("*", fail_differently)
    await harness.start()
    item = harness.offer()
    (comment,) = await harness.until(is_held(harness, item), within=5000)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert len(times) == 8 and all(10 * 2**n <= gap <= 12.6 * 2**n for n, gap in enumerate(gaps))
    assert all(word in comment.body for word in [*WORDS[1:], "remove `needs feedback`"])


@virtual
async def test_tiers_rise_and_the_same_problem_three_times_on_the_top_one_holds(harness):
    harness.script.plan("*", *[fail_with(f"/tmp/x{n}/a.py:{n}: test {n * 7} failed") for n in range(5)], finish_turn)
    await harness.start(MODEL_TIERS)
    item = harness.offer()
    await harness.until(is_held(harness, item))
    await anyio.sleep(7200)
    assert [turn.model for turn in harness.script.turns] == ["small", "medium", "large", "large", "large"]
    assert "test 0 failed" in harness.script.turns[1].text
    harness.board.unlabel(item, "needs feedback")
    await harness.until(are_done(harness, item))
    assert harness.script.turns[-1].model == "small"


@virtual
async def test_give_up_and_turns_without_finish_are_failed_attempts(harness):
    harness.script.plan("*", call_tool("give_up", reason="No spec."), *[lambda turn: anyio.sleep(1)] * 3, finish_turn)
    await harness.start("limits.max_turns = 3")
    item = harness.offer()
    await harness.until(are_done(harness, item))
    turns = harness.script.turns
    assert "No spec." in turns[1].text and "3 turns without calling finish" in turns[4].text
    assert "error" in turns[0].results[1]


@virtual
async def test_a_rate_limit_is_not_an_attempt(harness):
    async def raise_rate_limit(turn):
        raise AgentRateLimited("429")

    harness.script.plan("*", *[raise_rate_limit] * 40, finish_turn)
    await harness.start(MODEL_TIERS)
    item = harness.offer()
    await harness.until(are_done(harness, item), within=86400)
    assert {turn.model for turn in harness.script.turns} == {"small"}


@virtual
async def test_no_output_is_a_stall_but_a_long_tool_call_is_not(harness):
    async def make_long_call(turn):
        turn.listener.busy(1)
        await anyio.sleep(3000)
        await turn.finish()

    harness.script.plan("*", lambda turn: anyio.sleep_forever(), make_long_call)
    await harness.start()
    item = harness.offer()
    await harness.until(are_done(harness, item), within=4000)
    assert len(harness.script.turns) == 2 and "no sign of life for 10m" in harness.script.turns[1].text


@virtual
async def test_request_feedback_holds_until_a_person_removes_the_label(harness):
    harness.script.plan("*", call_tool("request_feedback", reason="This changes the public schema."), finish_turn)
    await harness.start()
    item = harness.offer()
    (comment,) = await harness.until(is_held(harness, item))
    await anyio.sleep(7200)
    assert "public schema" in comment.body and len(harness.script.turns) == 1
    harness.board.unlabel(item, "needs feedback")
    await harness.until(are_done(harness, item))


@virtual
async def test_an_executor_that_fails_identically_on_three_items_pauses_and_charges_none(harness):
    is_broken = True

    async def run_turn(turn):
        await (fail_with("401: the key has expired")(turn) if is_broken else turn.finish())

    harness.script.plan("*", run_turn)
    items = [harness.offer() for _ in range(20)]
    await harness.start(MODEL_TIERS)
    await anyio.sleep(6 * 3600)
    (paused,) = harness.board.find("Announce")
    assert paused.open and "key has expired" in paused.body
    assert len(harness.script.turns) < 45 and sum(bool(harness.said(item)) for item in items) <= 8
    assert not any(has_label(harness, item, "needs feedback")() for item in items)
    is_broken = False
    await harness.until(are_done(harness, *items), within=3600)
    await harness.until(lambda: not harness.board.find("Announce", open=True))
    assert {turn.model for turn in harness.script.turns[-20:]} == {"small"}


@pytest.mark.parametrize(
    ("run_turn", "limit", "field", "maximum"),
    [
        (spend_repeatedly(usd=1), "item_usd", "usd", 25),
        (spend_repeatedly(tokens=10**6), "item_tokens", "tokens", 5 * 10**6),
        (lambda turn: turn.work(10**6), "item_time", "seconds", 4 * 3600),
    ],
)
@virtual
async def test_an_item_over_budget_is_stopped_during_the_run_and_held(harness, run_turn, limit, field, maximum):
    harness.script.plan("*", run_turn)
    member, item = await harness.start(), harness.offer()
    await harness.until(has_running_turns(harness))
    await anyio.sleep(2.5)
    await member.kill()
    await member.start()
    (comment,) = await harness.until(is_held(harness, item), within=20_000)
    await anyio.sleep(5)
    assert limit in comment.body and getattr(list_claims(harness, item)[0].spend, field) == maximum
    assert not has_running_turns(harness)()


@virtual
async def test_the_limit_on_runs_holds_an_item(harness):
    harness.script.plan("*", *[fail_with(word) for word in WORDS])
    await harness.start("agents.IMP.limits.item_runs = 2")
    (comment,) = await harness.until(is_held(harness, harness.offer()))
    assert "item_runs" in comment.body and len(harness.script.turns) == 2


@virtual
async def test_a_fleet_over_its_daily_budget_announces_it_and_waits_for_tomorrow(harness):
    harness.script.plan("*", spend_repeatedly(usd=1), finish_turn)
    member = await harness.start('limits.daily_usd = 10\ntrackers.main.poll_interval = "1m"')
    items = [harness.offer() for _ in range(2)]
    (announced,) = await harness.until(lambda: harness.board.find("daily_usd"))
    assert member.fleet.budgets.get_daily_spend().usd <= 11
    late = harness.offer()
    harness.script.plan(late, finish_turn)
    harness.board.say(harness.board.create("Other").id, "/imp hello?")
    await member.kill()
    await member.start()
    await anyio.sleep(20 * 3600)
    assert len(harness.script.turns) == 2 and not harness.said(late) and len(harness.board.find("Announce")) == 1
    harness.script.plan("*", finish_turn)
    await harness.until(are_done(harness, late, *items), within=4 * 3600)
    await harness.until(lambda: not harness.board.item(announced.id).open)


@virtual
async def test_an_agents_own_daily_limit_stops_only_that_agent(harness):
    await harness.start(
        'agents.IMP = {labels = ["a"], daily_runs = 2}\nagents.DOC.labels = ["b"]', agents=["IMP", "DOC"]
    )
    for label in "aaaabbbb":
        harness.offer("Work", label)
    await anyio.sleep(3600)
    assert sorted(turn.prefix for turn in harness.script.turns) == ["DOC"] * 4 + ["IMP"] * 2


@virtual
async def test_a_hold_stops_a_run_and_pushes_its_work(harness):
    async def write_draft(turn):
        turn.files["draft.txt"] = "half"
        await work_long(turn)

    harness.script.plan("*", write_draft)
    await harness.start(repo=True)
    item = harness.offer()
    await harness.until(has_running_turns(harness))
    harness.board.label(item, "needs feedback")
    await anyio.sleep(10)
    assert not has_running_turns(harness)() and harness.script.remote and has_label(harness, item, "agent/claimed")()
