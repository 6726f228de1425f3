"""The results ledger: each item's outcome and cost, through crashes, takeovers, hand-offs and pruning."""

from itertools import count

import anyio
import pytest

from runtime.control.handlers import handle_request
from runtime.control.report_requests import GetReport
from runtime.domain.errors import AgentError
from runtime.domain.model.items import Change
from runtime.domain.model.records import Spend
from runtime.domain.ports.gateway import ModelCall
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    are_done,
    ask_person,
    edit_file,
    finish_turn,
    has_label,
    open_person_pull,
    work_long,
)
from tests.protocol.plans import find_pull, start_plan
from tests.protocol.pulls import SLOW_POLLS, open_pull, restart_without_state

HOLD = "needs feedback"
SHORT_LEASE = 'limits.lease = "3m"\n'
CALL_IDS = map(str, count())


def spend_then(usd, handler=edit_file, model="large"):
    async def run_turn(turn):
        call = ModelCall(provider="anthropic", model=model, outcome="ok", spend=Spend(usd=usd, tokens=100))
        await turn.traffic.settle_call(next(CALL_IDS), call)
        await handler(turn)

    return run_turn


async def fail_turn(turn):
    raise AgentError("It broke.")


async def fetch_report(member, since="all", **fields):
    await member.fleet.store.flush()
    return await handle_request(member.fleet, GetReport(since=since, time_zone="UTC", **fields))


async def fetch_summary(member, **fields):
    """Return the counts of merged, completed and abandoned work, the cost, and each item's outcome."""
    report = await fetch_report(member, **fields)
    totals = report.totals
    return totals.merged, totals.completed, totals.abandoned, totals.usd, [row.outcome for row in report.items]


async def start_review(harness, settings="", usd=1.5):
    harness.script.plan("*", spend_then(usd))
    member = await harness.start(SLOW_POLLS + settings, repo=True)
    return member, *await open_pull(harness)


async def merge_pull(harness, item, pull):
    harness.board.merge(pull)
    await harness.until(are_done(harness, item), within=2000)
    await anyio.sleep(70)


def close_pull(harness, pull):
    harness.board.apply(pull, Change(state_type="canceled"))


@virtual
async def test_a_merge_has_its_cost_times_and_review_rounds(harness):
    async def work_slowly(turn):
        await turn.work(600)
        await edit_file(turn)

    harness.script.plan("*", spend_then(1, fail_turn, "small"), spend_then(2, work_slowly), spend_then(0.5))
    member = await harness.start(SLOW_POLLS, repo=True)
    item = harness.offer("Add search")
    await anyio.sleep(300)
    assert await fetch_summary(member) == (0, 0, 0, 3, ["working"])
    pull = await harness.until(lambda: find_pull(harness, item), within=2000)
    await anyio.sleep(1000)
    (row,) = (await fetch_report(member)).items
    assert (row.outcome, row.ended_at, row.waiting_seconds) == ("waiting", None, pytest.approx(1000, abs=20))
    harness.board.request_changes(pull, "Rename it.")
    await anyio.sleep(500)
    await merge_pull(harness, item, pull)

    report = await fetch_report(member)
    (row,), totals = report.items, report.totals
    assert (row.item, row.title, row.outcome, row.usd, row.run_count) == (f"#{item}", "Add search", "merged", 3.5, 3)
    assert (row.agent, row.model, row.repository, row.pull_url) == ("IMP", "large", "app", harness.board.pull(pull).url)
    assert (row.review_rounds, row.waiting_seconds) == (1, pytest.approx(1500, abs=40))
    assert 600 < row.seconds_to_pull < 700
    assert (totals.merged, totals.merge_rate, totals.usd_per_merge, totals.unpriced_run_count) == (1, 1, 3.5, 0)
    assert [(row.name, row.usd, row.run_count, row.merged) for row in report.models] == [
        ("large", 2.5, 2, 1),
        ("small", 1, 1, 0),
    ]
    assert totals.usd == member.fleet.budgets.get_daily_spend().usd == sum(row.usd for row in report.trend)


@virtual
async def test_abandoned_work_replies_and_scheduled_runs_count_in_the_cost_per_merge(harness):
    member, merged, pull = await start_review(harness, 'agents.NIGHT.schedule = "30 1 * * *"')
    harness.script.plan("NIGHT", spend_then(0.25, finish_turn))
    await merge_pull(harness, merged, pull)
    abandoned, pull = await open_pull(harness)
    close_pull(harness, pull)
    await harness.until(has_label(harness, abandoned, HOLD))
    harness.script.plan("*", spend_then(0.75, finish_turn))
    harness.board.say(harness.board.create("A question").id, "/imp why?")
    await anyio.sleep(2000)
    harness.board.close(abandoned)
    await anyio.sleep(70)

    report = await fetch_report(member, sort="cost")
    assert [(row.kind, row.outcome, row.usd) for row in report.items] == [
        ("work", "abandoned", 1.5),
        ("work", "merged", 1.5),
        ("reply", "completed", 0.75),
        ("scheduled", "completed", 0.25),
    ]
    totals = report.totals
    assert (totals.merged, totals.completed, totals.abandoned, totals.merge_rate) == (1, 0, 1, 0.5)
    assert totals.usd_per_merge == 4 == member.fleet.budgets.get_daily_spend().usd
    assert [(row.name, row.usd) for row in report.agents] == [("IMP", 3.75), ("NIGHT", 0.25)]
    page = await fetch_report(member, sort="cost", outcome="completed", offset=1, limit=1)
    assert (page.item_count, [row.kind for row in page.items], page.totals) == (2, ["scheduled"], totals)


@virtual
async def test_unknown_cost_is_none_and_a_partial_total_says_so(harness):
    async def report_tokens(turn):
        turn.listener.spent(tokens=500)
        await turn.finish()

    harness.script.plan("*", report_tokens)
    member = await harness.start()
    await harness.until(are_done(harness, harness.offer()))
    report = await fetch_report(member)
    assert (report.totals.usd, report.totals.unpriced_run_count, report.totals.tokens) == (None, 1, 500)
    assert (report.items[0].usd, report.items[0].period_usd, report.agents[0].usd, report.trend[0].usd) == (None,) * 4
    for usd in (0, 2):  # a model whose price is 0 has a known cost
        harness.script.plan("*", spend_then(usd, finish_turn))
        await harness.until(are_done(harness, harness.offer()))
    report = await fetch_report(member)
    assert [row.usd for row in report.items] == [2, 0, None]
    assert (report.totals.usd, report.totals.unpriced_run_count, report.totals.completed) == (2, 1, 3)


@virtual
async def test_a_period_has_its_own_spend_and_endings_and_outlasts_keep(harness):
    member, item, pull = await start_review(harness, 'keep = "10m"\n')
    await anyio.sleep(1200)
    middle = f"@{harness.now()}"
    await merge_pull(harness, item, pull)
    await harness.until(lambda: member.fleet.boards["main"].mirror.item(item) is None, within=2000)
    end = f"@{harness.now()}"

    assert await fetch_summary(member, until=middle) == (0, 0, 0, 1.5, ["merged"])
    assert await fetch_summary(member, since=middle) == (1, 0, 0, 0, ["merged"])
    assert await fetch_summary(member, since=end) == (0, 0, 0, 0, [])
    assert [(row.usd, row.period_usd) for row in (await fetch_report(member, middle)).items] == [(1.5, 0)]
    harness.script.plan("*", spend_then(1, finish_turn))
    harness.board.say(item, "/imp why?")  # the item returns to the mirror, with its records
    await anyio.sleep(100)
    assert await fetch_summary(member) == (1, 0, 0, 2.5, ["merged"])
    assert await fetch_summary(member, since=end) == (0, 0, 0, 1, ["merged"])


@virtual
async def test_each_pull_request_of_an_item_counts_once(harness):
    member, item, pull = await start_review(harness)
    close_pull(harness, pull)
    await harness.until(has_label(harness, item, HOLD))
    assert await fetch_summary(member) == (0, 0, 1, 1.5, ["abandoned"])
    harness.board.unlabel(item, HOLD)  # which renews the budget
    await merge_pull(harness, item, await harness.until(lambda: find_pull(harness, item)))
    assert await fetch_summary(member) == (1, 0, 1, 3, ["merged"])
    harness.board.reopen(item)
    await anyio.sleep(70)
    assert await fetch_summary(member) == (1, 0, 1, 3, ["merged"])
    harness.board.label(item, "agent/ready")
    pull = await harness.until(lambda: find_pull(harness, item))
    assert await fetch_summary(member) == (1, 0, 1, 4.5, ["waiting"])
    await merge_pull(harness, item, pull)
    assert await fetch_summary(member) == (2, 0, 1, 4.5, ["merged"])
    assert (await fetch_report(member)).items[0].merged_count == 2


@pytest.mark.parametrize("action", ["close", "hold", "unclaim"])
@virtual
async def test_a_merge_counts_when_the_job_no_longer_follows_the_pull_request(harness, action):
    member, item, pull = await start_review(harness)
    board = harness.board
    {
        "close": lambda: board.close(item),
        "hold": lambda: board.label(item, HOLD),
        "unclaim": lambda: board.unlabel(item, "agent/claimed"),
    }[action]()
    await anyio.sleep(70)
    assert (await fetch_summary(member))[-1] == ["waiting" if action == "hold" else "abandoned"]
    board.merge(pull)
    await anyio.sleep(70)
    assert await fetch_summary(member) == (1, 0, 0, 1.5, ["merged"])


@pytest.mark.parametrize("request_count", [1, 5, 8])
@virtual
async def test_a_merge_counts_once_through_a_crash(harness, request_count):
    member, item, pull = await start_review(harness)
    requests, is_due = count(1), anyio.Event()

    async def wait_for_kill(verb):
        if next(requests) == request_count:
            is_due.set()
            await anyio.sleep_forever()

    member.request_hook = wait_for_kill
    harness.board.merge(pull)
    await is_due.wait()
    await member.kill()
    await member.start()
    await harness.until(are_done(harness, item), within=2000)
    await anyio.sleep(70)
    assert await fetch_summary(member) == (1, 0, 0, 1.5, ["merged"])


@virtual
async def test_a_standby_and_the_instance_that_it_replaces_report_the_same(harness):
    first, done, pull = await start_review(harness, SHORT_LEASE)
    second = await harness.start(SLOW_POLLS + SHORT_LEASE, repo=True)
    await merge_pull(harness, done, pull)
    assert await fetch_summary(second) == (1, 0, 0, 1.5, ["merged"])
    item, pull = await open_pull(harness)
    await first.kill()
    await harness.until(lambda: second.fleet.jobs.get_job(f"main/{item}"), within=3000)
    harness.board.request_changes(pull, "Rename it.")
    await anyio.sleep(200)
    await merge_pull(harness, item, pull)
    await first.start()
    await anyio.sleep(200)
    for member in (first, second):
        assert await fetch_summary(member) == (2, 0, 0, 4.5, ["merged", "merged"])


@virtual
async def test_the_job_that_a_standby_still_has_does_not_hide_the_outcome(harness):
    harness.script.plan("*", spend_then(1, work_long), spend_then(2, finish_turn))
    first, item = await harness.start(SHORT_LEASE), harness.offer()
    await anyio.sleep(100)
    await first.kill()
    await harness.start(SHORT_LEASE)
    await harness.until(are_done(harness, item), within=3000)
    await first.start()
    await anyio.sleep(100)
    assert await fetch_summary(first) == (0, 1, 0, 3, ["completed"])


@virtual
async def test_an_item_that_reuses_a_number_has_its_own_row(harness):
    harness.script.plan("*", spend_then(1, finish_turn))
    member, item = await harness.start(), harness.offer("First")
    await harness.until(are_done(harness, item))
    await anyio.sleep(30)
    for comment in harness.said(item):
        harness.board.delete_comment(item, comment.id)
    harness.board.reopen(item)
    harness.board.edit(item, uid="another", title="Second", labels=("agent/ready",))
    await anyio.sleep(300)
    assert [(row.title, row.usd) for row in (await fetch_report(member)).items] == [("Second", 1), ("First", 1)]
    assert await fetch_summary(member) == (0, 2, 0, 2, ["completed", "completed"])


@virtual
async def test_a_lost_state_directory_regains_the_open_items(harness):
    member, done, pull = await start_review(harness)
    await merge_pull(harness, done, pull)
    item, pull = await open_pull(harness)
    await anyio.sleep(500)
    await restart_without_state(member)
    await anyio.sleep(1500)
    assert await fetch_summary(member) == (0, 0, 0, 1.5, ["waiting"])
    assert (await fetch_report(member)).items[0].waiting_seconds == pytest.approx(2000, abs=60)
    await merge_pull(harness, item, pull)
    assert await fetch_summary(member) == (1, 0, 0, 1.5, ["merged"])


@virtual
async def test_a_period_before_a_lost_state_directory_is_marked_incomplete(harness):
    member, done, pull = await start_review(harness)
    await merge_pull(harness, done, pull)
    await member.kill()
    await member.start()
    assert (await fetch_report(member)).incomplete_before is None
    await anyio.sleep(500)
    lost_at = member.now()
    await restart_without_state(member)
    await anyio.sleep(200)
    harness.board.say(done, "/imp Why was this done?")
    await anyio.sleep(100)
    for since in ("all", "1h"):
        assert (await fetch_report(member, since)).incomplete_before == pytest.approx(lost_at, abs=30)
    recent = await fetch_report(member, "4m")
    assert (recent.incomplete_before, recent.totals.merged, recent.totals.completed) == (None, 0, 0)


@virtual
async def test_a_hand_off_is_one_item_whose_merge_is_credited_to_the_author(harness):
    async def hand_off(turn):
        turn.files["code.py"] = "text"
        await turn.call("finish", summary="Built.", hand_to="b")

    harness.script.plan("A", spend_then(2, hand_off))
    harness.script.plan("B", spend_then(1, finish_turn, "small"))
    agents = 'agents.A = {labels = ["a"], hands_to = ["b"]}\nagents.B = {labels = ["b"]}'
    member = await harness.start(SLOW_POLLS + agents, agents=["A", "B"], repo=True)
    item = harness.offer("Pass me", "a")
    harness.board.merge(await harness.until(lambda: find_pull(harness, item)))
    await anyio.sleep(200)
    assert await fetch_summary(member) == (1, 0, 0, 3, ["merged"])
    report = await fetch_report(member)
    assert [(row.name, row.usd, row.merged) for row in report.agents] == [("A", 2, 1), ("B", 1, 0)]
    assert report.items[0].model == "large"


@virtual
async def test_another_fleets_spend_on_a_shared_item_is_left_out(harness):
    builder, item, pull = await start_review(harness)
    harness.script.plan("QA", spend_then(0.5, finish_turn))
    tester = await harness.start(SLOW_POLLS + 'agents.QA.labels = ["qa"]', agents=["QA"], repo=True)
    harness.board.say(item, "/qa is this tested?")
    await anyio.sleep(100)
    await merge_pull(harness, item, pull)
    assert await fetch_summary(builder) == (1, 0, 0, 1.5, ["merged"])
    assert await fetch_summary(tester) == (0, 0, 0, 0.5, ["completed"])


@virtual
async def test_a_plans_children_merge_and_its_parent_completes(harness):
    member, parent, schema, api, pull = await start_plan(harness)
    (row,) = (row for row in (await fetch_report(member)).items if row.item == f"#{parent}")
    await merge_pull(harness, schema, pull)
    await merge_pull(harness, api, await harness.until(lambda: find_pull(harness, api)))
    await harness.until(are_done(harness, parent))
    report = await fetch_report(member)
    (ended,) = (row for row in report.items if row.item == f"#{parent}")
    assert (row.outcome, ended.outcome, ended.waiting_seconds) == ("waiting", "completed", row.waiting_seconds)
    assert (report.totals.merged, report.totals.completed, report.totals.abandoned) == (2, 1, 0)


@pytest.mark.parametrize("outcome", ["merged", "abandoned"])
@virtual
async def test_an_offered_pull_request_has_no_time_to_pull_request(harness, outcome):
    harness.script.plan("*", spend_then(1))
    member, pull = await harness.start(SLOW_POLLS, repo=True), open_person_pull(harness)
    harness.board.label(pull, "agent/ready")
    await harness.until(has_label(harness, pull, "agent/review"))
    harness.board.merge(pull) if outcome == "merged" else close_pull(harness, pull)
    await anyio.sleep(100)
    assert await fetch_summary(member) == (outcome == "merged", 0, outcome == "abandoned", 1, [outcome])
    assert (await fetch_report(member)).totals.mean_seconds_to_pull is None


@pytest.mark.parametrize(("state_type", "outcome"), [("completed", "completed"), ("canceled", "abandoned")])
@virtual
async def test_a_branch_with_no_forge_ends_as_a_person_closes_its_item(harness, state_type, outcome):
    harness.script.plan("*", spend_then(1))
    member, item = await harness.start('repos.app.url = "https://git.example.org/acme/app.git"'), harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    harness.board.apply(item, Change(state_type=state_type))
    await anyio.sleep(30)
    assert await fetch_summary(member) == (0, outcome == "completed", outcome == "abandoned", 1, [outcome])


@pytest.mark.parametrize("handler", [work_long, ask_person])
@pytest.mark.parametrize("action", ["close", "delete"])
@virtual
async def test_an_item_that_is_closed_or_deleted_before_any_delivery_is_abandoned(harness, handler, action):
    harness.script.plan("*", spend_then(1, handler))
    member, item = await harness.start('trackers.main.sweep_interval = "2m"'), harness.offer()
    await anyio.sleep(100)
    assert (await fetch_summary(member))[-1] == ["working" if handler is work_long else "waiting"]
    getattr(harness.board, action)(item)
    await anyio.sleep(400)
    assert await fetch_summary(member) == (0, 0, 1, 1, ["abandoned"])
