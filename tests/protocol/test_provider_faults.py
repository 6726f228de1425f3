"""Outages, quotas, `fallback`, replaced sessions, and secrets in error text."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import count, pairwise
from types import SimpleNamespace

import anyio
import msgspec
import pytest

from runtime.agent.run_driver import RunDriver
from runtime.app import reload
from runtime.control import explanations
from runtime.domain.errors import (
    AgentError,
    ProviderOutage,
    QuotaExceeded,
    RemoteUnavailable,
    SessionOverflow,
    WorkspaceError,
)
from runtime.domain.model.records import Spend
from runtime.domain.ports.executor import TurnEnd
from runtime.domain.ports.gateway import ModelCall
from runtime.domain.rules import escalation
from runtime.settings.load import parse_settings
from runtime.testing import scripted
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, ask_person, call_tool, fail_with, finish_turn, has_label, list_claims

TIERS = 'trackers.main.poll_interval = "1m"\nexecutors.script.models = ["small", "large"]\n'
BACKUP = 'agents.IMP.executor = "script"\nexecutors.backup = {kind = "scripted", models = ["mini", "maxi"]}\n'
FALLBACK = f'{TIERS}executors.script.fallback = "backup"\n{BACKUP}'
SECRET = "sk-test-0123456789abcdef"
CALL_IDS = count()


async def call_model(turn, outcome, retry_after=None, size=1000):
    call_id = str(next(CALL_IDS))
    assert await turn.traffic.reserve_call(call_id, Spend(tokens=size)) is None
    await anyio.sleep(0.1)
    model_call = ModelCall(provider="acme", model="m", outcome=outcome, message="HTTP 5xx", retry_after=retry_after)
    await turn.traffic.settle_call(call_id, model_call)


def raise_error(error):
    async def run_turn(turn):
        raise error

    return run_turn


def fail_call(outcome, then=None, retry_after=None):
    async def run_turn(turn):
        await call_model(turn, outcome, retry_after)
        await (then or fail_with("The turn failed."))(turn)

    return run_turn


def spend_quota_until(harness, reset_at, otherwise=finish_turn):
    """The models of the executor `script` refuse until `reset_at`."""

    async def run_turn(turn):
        if turn.model in ("small", "large") and harness.now() < reset_at:
            raise QuotaExceeded("Weekly limit reached", reset_at)
        await otherwise(turn)

    harness.script.plan("*", run_turn)


def list_models(harness, item=""):
    return [turn.model for turn in harness.script.prompts(item)]


@pytest.mark.parametrize(
    "ending", [fail_with("It died."), lambda turn: anyio.sleep_forever(), lambda turn: anyio.sleep(1)]
)
@virtual
async def test_run_whose_model_calls_fail_is_no_attempt(harness, ending):
    harness.script.plan("*", *[fail_call("outage", ending)] * 4, finish_turn)
    await harness.start(TIERS + 'limits = {max_turns = 1, item_attempts = 1, item_runs = 2, stall = "20s"}')
    item = harness.offer()
    await harness.until(are_done(harness, item), within=2000)
    assert list_models(harness) == ["small"] * 5 and list_claims(harness, item)[0].attempts == 0


@virtual
async def test_reported_outage_is_an_attempt_if_the_model_calls_succeeded(harness):
    harness.script.plan("*", fail_call("ok", raise_error(ProviderOutage("test_fetch: HTTP 503"))), finish_turn)
    await harness.start(TIERS)
    await harness.until(are_done(harness, harness.offer()))
    assert list_models(harness) == ["small", "large"]


@pytest.mark.parametrize("kind", ["work", "reply", "scheduled"])
@virtual
async def test_retry_after_is_honoured_and_retries_stop_at_max_provider_faults(harness, monkeypatch, kind):
    monkeypatch.setattr(escalation, "MAX_PROVIDER_FAULTS", 4)
    times = []

    async def run_turn(turn):
        times.append(harness.now())
        await fail_call("rate-limit", retry_after=300)(turn)

    harness.script.plan("*", run_turn)
    schedule = 'agents.IMP.schedule = "5 1 * * *"\n' if kind == "scheduled" else ""
    await harness.start(f"{TIERS}{schedule}limits.item_attempts = 1")
    if kind == "scheduled":
        item, expected = (await harness.until(lambda: harness.board.find("[IMP] Status")))[0].id, "HTTP 5xx"
    else:
        item, expected = harness.offer() if kind == "work" else harness.board.create("Why?").id, "4 runs in a row"
    if kind == "reply":
        harness.board.say(item, "/imp why?")
    await anyio.sleep(3000)
    assert list_models(harness) == ["small"] * 4 and harness.said(item, expected)
    assert all(300 <= later - earlier < 310 for earlier, later in pairwise(times))
    assert has_label(harness, item, "needs feedback")() == (kind == "work")


@virtual
async def test_reset_time_is_waited_for_across_a_restart(harness):
    reset_at = harness.now() + 2 * 3600
    spend_quota_until(harness, reset_at)
    member, first = await harness.start(TIERS), harness.offer()
    (announcement,) = await harness.until(lambda: harness.board.find("script is paused"))
    await member.kill()
    await member.start()
    second = harness.offer()
    await anyio.sleep(600)
    summary = explanations.explain_item(member.fleet, member.fleet.boards["main"].mirror.entry(first)).summary
    assert "quota is spent until 2027-01-15 03:00 UTC" in summary and "Weekly limit" in summary
    await anyio.sleep(reset_at - harness.now() - 1)
    assert list_models(harness) == ["small"] and not harness.said(second)
    await harness.until(are_done(harness, first, second), within=15)
    await harness.until(lambda: not harness.board.item(announcement.id).open)


@virtual
async def test_fallback_uses_its_own_tiers_and_sessions_until_the_quota_resets(harness):
    reset_at, endings = harness.now() + 3600, iter([fail_with("Tests fail."), ask_person, finish_turn])
    spend_quota_until(harness, reset_at, lambda turn: next(endings)(turn))
    member, item = await harness.start(FALLBACK), harness.offer("Import orders")
    await harness.until(has_label(harness, item, "agent/needs-input"), within=200)
    assert "backup takes its runs" in explanations.describe_executor_pause(member.fleet, "script")
    await anyio.sleep(3600)
    harness.board.say(item, "Redis")
    await harness.until(are_done(harness, item))
    spent, failed, asked, finished = harness.script.turns
    assert list_models(harness) == ["small", "mini", "maxi", "large"]
    assert failed.session == asked.session and len({spent.session, asked.session, finished.session}) == 3
    assert all(text in finished.text for text in ("Import orders", "Which queue", "Redis"))


@virtual
async def test_billing_error_sends_replies_to_the_fallback_until_retry(harness):
    harness.script.plan("*", fail_call("quota"), finish_turn)
    member, item = await harness.start(FALLBACK), harness.board.create("A question").id
    harness.board.say(item, "/imp why?")
    await harness.until(lambda: harness.said(item, "Finished"), within=200)
    (announcement,) = harness.board.find("script is paused", open=True)
    assert announcement.has("Priority/High") and "Runs go to backup" in announcement.body
    assert member.fleet.breaker.end_executor_wait("script")
    harness.script.plan("*", finish_turn)
    await harness.until(are_done(harness, harness.offer()))
    assert list_models(harness) == ["small", "mini", "small"] and not member.fleet.breaker.get_executor_pause("script")


@virtual
async def test_run_that_began_before_the_quota_was_spent_does_not_end_the_pause(harness):
    async def finish_late(turn):
        await turn.work(120)
        await turn.finish()

    spend_quota_until(harness, harness.now() + 3600)
    slow, refused = harness.offer(), harness.offer()
    harness.script.plan(slow, finish_late)
    await harness.start(TIERS)
    await harness.until(are_done(harness, slow))
    await anyio.sleep(300)
    assert len(harness.script.prompts(refused)) == 1


@virtual
async def test_work_is_pushed_before_another_pool_takes_over(harness):
    async def draft(turn):
        turn.files["draft.txt"] = "half"
        raise QuotaExceeded("No credit")

    harness.script.plan("*", draft, lambda turn: turn.work(3000))
    bindings = (await harness.start(FALLBACK, repo=True)).fleet.executors
    pool = SimpleNamespace(reserve_host=lambda spec, run: nullcontext(False))
    bindings.update({name: replace(binding, pool=pool) for name, binding in bindings.items()})
    harness.offer()
    await harness.until(lambda: "mini" in list_models(harness))
    assert list(harness.script.remote.values()) == [{"draft.txt": "half"}]


@virtual
async def test_reload_builds_a_new_fallback(harness):
    spend_quota_until(harness, harness.now() + 3600)
    member, item = await harness.start(TIERS), harness.offer()
    await harness.until(lambda: member.fleet.breaker.get_executor_pause("script"))
    text = msgspec.toml.encode(harness.create_member(FALLBACK).tables).decode()
    await reload.apply_settings(member.fleet, parse_settings(text, member.directory / "fleet.toml", {}))
    await harness.until(are_done(harness, item))
    assert list_models(harness)[-1] == "mini"


@pytest.mark.parametrize("overflow", [raise_error(SessionOverflow("Too long")), fail_call("overflow")])
@virtual
async def test_resumed_session_that_overflows_is_replaced_at_no_attempt(harness, overflow):
    harness.script.plan("*", ask_person, overflow, finish_turn)
    await harness.start(TIERS)
    item = harness.offer("Import orders")
    await harness.until(has_label(harness, item, "agent/needs-input"))
    harness.board.say(item, "Redis")
    await harness.until(are_done(harness, item))
    asked, overflowed, finished = harness.script.turns
    assert asked.session == overflowed.session != finished.session and finished.model == "small"
    assert all(text in finished.text for text in ("Import orders", "Which queue", "Redis"))


@virtual
async def test_new_sessions_that_overflow_end_in_a_hold(harness):
    harness.script.plan("*", raise_error(SessionOverflow("Too long")))
    await harness.start(TIERS)
    await harness.until(has_label(harness, harness.offer(), "needs feedback"))
    assert list_models(harness) == ["small", "large", "large", "large"]
    assert len({turn.session for turn in harness.script.turns}) == 4


@virtual
async def test_failed_hook_does_not_end_a_pause(harness, monkeypatch):
    hook_calls = []

    async def fail_hook(workspace, name):
        hook_calls.append(name)
        raise WorkspaceError("before_run exited with 1")

    harness.script.plan("*", fail_with("The key has expired."))
    for _ in range(3):
        harness.offer()
    member = await harness.start(TIERS)
    await harness.until(lambda: member.fleet.breaker.get_executor_pause("script"))
    monkeypatch.setattr(scripted._Workspace, "run_hook", fail_hook)
    await harness.until(lambda: hook_calls)
    await anyio.sleep(1)
    assert "expired" in member.fleet.breaker.get_executor_pause("script").message


@pytest.mark.parametrize(
    "run_turn",
    [
        *(raise_error(kind(f"Bad key {SECRET}")) for kind in (AgentError, QuotaExceeded, RemoteUnavailable)),
        call_tool("finish", summary=f"Bad key {SECRET}"),
        call_tool("request_feedback", reason=f"Bad key {SECRET}"),
        call_tool("ask", question=f"Bad key {SECRET}?"),
        call_tool("decide", choice=f"Bad key {SECRET}", reversible=False, confident=True),
        None,
    ],
)
@virtual
async def test_secret_in_an_agents_text_is_never_stored(harness, monkeypatch, run_turn):
    async def end_turn(session, text):
        return scripted.TurnEnd("ended", f"Bad key {SECRET} " * 100)

    member, stored = harness.create_member(f'{TIERS}trackers.main.webhook_secret = "{SECRET}"'), []
    member.database.reader.set_trace_callback(stored.append)
    harness.script.plan("*", run_turn)
    if run_turn is None:
        monkeypatch.setattr(scripted._Session, "prompt", end_turn)
    harness.offer()
    harness.board.say(harness.board.create("A question").id, "/imp why?")
    await member.start()
    await anyio.sleep(90)
    assert any("Bad key" in statement for statement in stored)
    assert not [statement for statement in stored if SECRET[:5] in statement]


@virtual
async def test_stall_during_a_model_call_is_no_attempt(harness):
    async def hang_in_call(turn):
        assert await turn.traffic.reserve_call(str(next(CALL_IDS)), Spend(tokens=1000)) is None
        await anyio.sleep_forever()

    harness.script.plan("*", *[hang_in_call] * 3, finish_turn)
    await harness.start(TIERS + 'limits = {item_attempts = 1, item_runs = 2, stall = "20s"}')
    await harness.until(are_done(harness, harness.offer()), within=2000)
    assert list_models(harness) == ["small"] * 4


@pytest.mark.parametrize(("outcome", "expected_run_count"), [("ok", 1), ("outage", 2), ("aborted", 2)])
@virtual
async def test_only_a_successful_model_call_resets_the_stall_timeout(harness, outcome, expected_run_count):
    async def call_silently(turn):
        for _ in range(10):
            await call_model(turn, outcome)
            await anyio.sleep(12)
        await finish_turn(turn)

    harness.script.plan("*", call_silently, finish_turn)
    await harness.start(TIERS + 'limits.stall = "20s"')
    await harness.until(are_done(harness, harness.offer()), within=2000)
    assert len(list_models(harness)) == expected_run_count


@pytest.mark.parametrize(("success_count", "expected_run_count"), [(0, 2), (1, 2), (5, 1)])
@virtual
async def test_agent_that_loops_on_an_overflow_is_stopped(harness, success_count, expected_run_count):
    overflow_count = 0

    async def compact_and_retry(turn):
        nonlocal overflow_count
        for _ in range(100):
            overflow_count += 1
            await call_model(turn, "overflow")
            for _ in range(success_count):
                await call_model(turn, "ok")
        await finish_turn(turn)

    harness.script.plan("*", compact_and_retry, finish_turn)
    await harness.start(TIERS)
    await harness.until(are_done(harness, harness.offer()), within=2000)
    assert list_models(harness) == ["small", "large"][:expected_run_count]
    assert overflow_count <= 11 if expected_run_count == 2 else overflow_count == 100


@pytest.mark.parametrize(
    ("hook_calls", "calls", "expected_models"),
    [
        ([], [("ok", 1000), ("outage", 1000)], ["small", "small"]),
        ([], [("unauthorized", 1000)], ["small", "large"]),
        ([], [("outage", 1000), ("ok", 1000)], ["small"]),
        ([], [("overflow", 1000), ("ok", 500)], ["small"]),
        ([], [("ok", 1000), ("outage", 10)], ["small"]),
        ([("outage", 1000)], [], ["small"]),
    ],
)
@virtual
async def test_exit_code_0_does_not_finish_a_run_whose_last_model_call_failed(
    harness, monkeypatch, hook_calls, calls, expected_models
):
    prompt, run_agent = scripted._Session.prompt, RunDriver.run_agent

    async def make_calls(traffic, planned_calls):
        for outcome, size in planned_calls:
            await call_model(SimpleNamespace(traffic=traffic), outcome, size=size)

    async def run_after_hook(driver, **options):
        await make_calls(driver._run.traffic, hook_calls)
        return await run_agent(driver, **options)

    async def prompt_and_exit(session, text):
        await prompt(session, text)
        return TurnEnd("finished", "Its output.")

    monkeypatch.setattr(RunDriver, "run_agent", run_after_hook)
    monkeypatch.setattr(scripted._Session, "prompt", prompt_and_exit)
    harness.script.plan("*", lambda turn: make_calls(turn.traffic, calls), finish_turn)
    await harness.start(TIERS)
    await harness.until(are_done(harness, harness.offer()))
    assert list_models(harness) == expected_models
