"""Edge cases of the protocol: people who act during a run, and agents that repeat an action."""

import anyio
import pytest

from runtime.agent.prompt_builder import PromptBuilder
from runtime.control.handlers import handle_request
from runtime.control.requests import GetRuns
from runtime.domain.errors import AgentRateLimited, Rejected
from runtime.testing import scripted
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    are_done,
    ask_person,
    call_tool,
    create_announcement,
    edit_file,
    fail_with,
    finish_turn,
    has_label,
    has_running_turns,
)
from tests.protocol.test_delivery import start_review


async def start_run_on_review_comment(harness, then):
    _, item, pull = await start_review(harness)

    async def run_turn(turn):
        await turn.work(120)
        await then(turn)

    harness.script.plan("*", run_turn)
    harness.board.say(pull.id, "Does this cover the empty case?")
    await harness.until(has_running_turns(harness, item))
    return item, pull


@virtual
async def test_a_merge_while_the_agent_reads_a_comment_completes_the_item(harness):
    item, pull = await start_run_on_review_comment(harness, finish_turn)
    harness.board.merge(pull.id)
    await harness.until(are_done(harness, item))
    assert len(harness.board.pulls) == 1


@virtual
async def test_work_finished_after_the_merge_gets_a_new_pull_request(harness):
    item, pull = await start_run_on_review_comment(harness, edit_file)
    harness.board.merge(pull.id)
    await harness.until(lambda: len(harness.board.pulls) == 2 and has_label(harness, item, "agent/review")())
    assert len(harness.script.remote[pull.branch]) == 2


@pytest.mark.parametrize("then", [finish_turn, edit_file])
@virtual
async def test_a_pull_request_closed_while_the_agent_works_holds_the_item_and_is_not_opened_again(harness, then):
    item, pull = await start_run_on_review_comment(harness, then)
    harness.board._edit_pull(pull.id, state="closed")
    await harness.until(lambda: harness.said(item, "without being merged"))
    assert harness.board.item(item).labels == ("agent/claimed", "needs feedback") and len(harness.board.pulls) == 1
    assert harness.said(pull.id, "Finished")


@virtual
async def test_a_comment_answers_a_question_that_was_deleted(harness):
    harness.script.plan("*", ask_person, finish_turn)
    member, item = await harness.start(), harness.offer()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    harness.board.delete_comment(item, harness.said(item, "Question")[0].id)
    await anyio.sleep(60)
    await member.fleet.boards["main"].read(item)
    await anyio.sleep(60)
    assert len(harness.script.turns) == 1
    harness.board.say(item, "2")
    await harness.until(are_done(harness, item))
    assert "RabbitMQ" in harness.script.turns[1].text


@virtual
async def test_a_comment_answers_a_question_that_the_tracker_refused(harness):
    async def refuse_once(verb):
        if verb == "comment" and len(harness.script.turns) == 1:
            raise Rejected("It looks like spam.")

    harness.script.plan("*", ask_person, finish_turn)
    member, item = await harness.start(), harness.offer()
    member.request_hook = refuse_once
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(60)
    harness.board.say(item, "Redis")
    await harness.until(are_done(harness, item))


@pytest.fixture
def slow_hooks(monkeypatch):
    async def hook(self, name):
        await anyio.sleep(90)

    monkeypatch.setattr(scripted._Workspace, "run_hook", hook)


@virtual
async def test_concurrent_runs_do_not_exceed_daily_runs(harness, slow_hooks):
    items = [harness.offer() for _ in range(5)]
    await harness.start("[limits]\ndaily_runs = 2\n[agents.IMP]\nconcurrency = 5")
    await anyio.sleep(900)
    assert len(harness.script.turns) == 2
    assert sum(bool(harness.said(item, "Suspended: the budget `daily_runs`")) for item in items) == 3


@virtual
async def test_workspace_preparation_does_not_count_as_a_stall(harness, slow_hooks, monkeypatch):
    async def build_slowly(self, *arguments):
        await anyio.sleep(10)
        return await build_opening(self, *arguments)

    build_opening = PromptBuilder.build_opening
    monkeypatch.setattr(PromptBuilder, "build_opening", build_slowly)
    await harness.start('[limits]\nstall = "1m"')
    await harness.until(are_done(harness, harness.offer()))
    assert len(harness.script.turns) == 1


@virtual
async def test_an_agent_announces_one_blocker_per_item_and_none_from_a_fix_item(harness):
    async def run_turn(turn):
        await turn.call("announce", message=f"CI is broken ({len(harness.script.turns)})", priority="CI-Blocker")
        await turn.work(5)
        await turn.finish()

    harness.script.plan("*", run_turn)
    await harness.start()
    await harness.until(are_done(harness, harness.offer()), within=120)
    assert len(harness.board.find("Announce")) == len(harness.board.find("Fix:")) == 1


@virtual
async def test_three_identical_failures_do_not_pause_a_healthy_executor_permanently(harness):
    failing_items = [harness.offer() for _ in range(3)]
    for item in failing_items:
        harness.script.plan(item, fail_with("The prompt is too long."))
    await harness.start("[agents.IMP]\nconcurrency = 3")
    await harness.until(lambda: harness.board.find("paused"))
    await harness.until(are_done(harness, harness.offer()), within=3 * 3600)
    await harness.until(lambda: all(has_label(harness, item, "needs feedback")() for item in failing_items))
    assert len(harness.board.find("paused")) == 1


@pytest.mark.parametrize("atomic", [False, True])
@virtual
async def test_a_hand_off_leaves_the_item_in_an_active_state(harness, atomic):
    harness.atomic = atomic
    harness.script.plan("A", call_tool("finish", summary="Sorted.", hand_to="build"))
    item = harness.offer("Do it", "triage")
    more = f"""
        trackers.main.active_states = ["{harness.board.item(item).state.upper()}"]
        agents.A = {{ labels = ["triage"], hands_to = ["build"] }}
        agents.B = {{ labels = ["build"] }}
    """
    await harness.start(more, agents=("A", "B"))
    await harness.until(lambda: not harness.board.item(item).open)
    assert not harness.said(item, "Released")


@virtual
async def test_critical_announcements_omitted_from_a_prompt_cause_no_interrupt(harness, monkeypatch):
    stateless = property(lambda session: False, lambda session, value: None)
    monkeypatch.setattr(scripted._Session, "remembers", stateless, raising=False)

    async def run_turn(turn):
        await turn.work(10)
        await turn.finish()

    for index in range(12):
        create_announcement(harness, f"[OPS] Announce: outage {index}", "Critical")
    harness.script.plan("*", run_turn)
    await harness.start()
    await harness.until(are_done(harness, harness.offer()))
    assert len(harness.script.turns) == 1


def plan_rate_limit(harness, seconds):
    reset_at = harness.now() + seconds

    async def run_turn(turn):
        if harness.now() < reset_at:
            raise AgentRateLimited("You have reached your usage limit.")
        await turn.finish("All done.")

    harness.script.plan("*", run_turn)


@virtual
async def test_a_long_rate_limit_neither_claims_every_item_nor_exhausts_daily_runs(harness):
    plan_rate_limit(harness, 2 * 3600)
    items = [harness.offer() for _ in range(12)]
    await harness.start("[limits]\ndaily_runs = 50")
    await anyio.sleep(600)
    assert not harness.board.find("Announce")
    await anyio.sleep(6000)
    assert sum(bool(harness.said(item)) for item in items) <= 6 and harness.board.find("paused", open=True)
    await harness.until(are_done(harness, *items), within=3600)


@virtual
async def test_a_reply_and_a_scheduled_run_are_retried_until_a_rate_limit_ends(harness):
    plan_rate_limit(harness, 3 * 3600)
    await harness.start('[limits]\nitem_runs = 5\n[agents.NIGHT]\nschedule = "5 1 * * *"')
    item = harness.board.create("A question").id
    await anyio.sleep(10)
    harness.board.say(item, "/imp why?")
    await anyio.sleep(3.5 * 3600)
    assert len(harness.said(item)) == 2 and harness.said(item, "All done.")
    assert "All done." in harness.board.find("[NIGHT] Status")[0].body
    assert len(harness.script.turns) < 50


@virtual
async def test_the_daily_budget_announcement_does_not_interrupt_the_last_run(harness):
    async def run_turn(turn):
        await turn.work(120)
        await turn.finish()

    harness.script.plan("*", run_turn)
    await harness.start("[limits]\ndaily_runs = 1")
    await harness.until(are_done(harness, harness.offer()))
    assert len(harness.script.turns) == 1 and harness.board.find("The fleet is waiting")


async def raise_rate_limit(turn):
    raise AgentRateLimited("HTTP 429")


@pytest.mark.parametrize(
    ("run_turn", "expected_label"),
    [
        (finish_turn, "finished"),
        (ask_person, "asked"),
        (call_tool("request_feedback", reason="Review the design."), "holdwanted"),
        (fail_with("It failed."), "failed"),
        (raise_rate_limit, "postponed"),
        (lambda turn: turn.work(500), "stopped"),
    ],
)
@virtual
async def test_the_runs_metric_and_the_run_record_use_the_documented_outcome_labels(harness, run_turn, expected_label):
    harness.script.plan("*", run_turn)
    member, item = await harness.start(), harness.offer()
    await harness.until(lambda: harness.script.turns)
    await anyio.sleep(2)
    harness.board.label(item, "needs feedback")
    await anyio.sleep(60)
    samples = next(iter(member.fleet.metrics.runs.collect())).samples
    labels = {sample.labels["outcome"] for sample in samples if sample.name.endswith("_total") and sample.value}
    assert labels == {run.outcome for run in await handle_request(member.fleet, GetRuns())} == {expected_label}
