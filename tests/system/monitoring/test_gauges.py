"""The values of the gauges as a fleet's state changes, on a virtual clock."""

import sqlite3

import anyio
from prometheus_client import generate_latest

from runtime.domain.errors import Unavailable
from runtime.state.store.table import Table
from runtime.testing.harness import virtual
from runtime.web.report_gauges import PERIODS, ReportGauges
from tests.support.past_results import DAY, add_result


def get_sample(member, name, **labels):
    return member.fleet.metrics.registry.get_sample_value(f"boardmate_{name}", labels)


def count_items_by_state(member):
    (family,) = (family for family in member.fleet.metrics.registry.collect() if family.name == "boardmate_items")
    return {sample.labels["state"]: sample.value for sample in family.samples if sample.value}


@virtual
async def test_items_are_counted_through_changes_deletion_and_a_restart(harness):
    board = harness.board
    harness.script.plan("*", lambda turn: turn.call("ask", question="Which?"))
    plain = [board.create("Plain").id for _ in range(3)]
    asking = harness.offer("Ask")
    harness.offer("Held", "Needs Feedback")
    member = await harness.start()
    await anyio.sleep(600)
    assert count_items_by_state(member) == {"other": 3, "parked": 1, "held": 1}
    assert get_sample(member, "jobs", agent="IMP", phase="parked") == 1
    assert 550 < get_sample(member, "longest_wait_seconds", phase="parked") < 600

    board.close(plain[0])
    board.delete(plain[1])
    board.close(asking)
    await anyio.sleep(1900)  # a sweep
    assert count_items_by_state(member) == {"other": 1, "held": 1}
    assert get_sample(member, "longest_wait_seconds", phase="parked") == 0
    await member.kill()
    board.reopen(plain[0])
    await member.start()
    assert count_items_by_state(member) == {"other": 2, "held": 1}


@virtual
async def test_blockers_spending_and_runs(harness):
    async def report_usage(turn):
        turn.listener.spent(usd=1.5, tokens=700)
        await turn.work(3000)

    harness.script.plan("*", report_usage)
    member = await harness.start()
    assert get_sample(member, "runs_total", agent="IMP", kind="work", outcome="failed") == 0
    harness.offer()
    await anyio.sleep(60)
    assert (get_sample(member, "runs_active"), get_sample(member, "agent_active", agent="IMP")) == (1, 1)
    assert get_sample(member, "spend_usd_total", agent="IMP") == get_sample(member, "daily_spent", budget="usd") == 1.5
    assert get_sample(member, "tokens_total", agent="IMP") == get_sample(member, "daily_spent", budget="tokens") == 700
    harness.board.create("[OPS] Announce: CI is down", labels=("Automation Tracking", "Priority/CI-Blocker"))
    await anyio.sleep(60)
    assert (
        get_sample(member, "announcements", priority="CI-Blocker")
        == get_sample(member, "agent_blocked", agent="IMP")
        == 1
    )
    assert (get_sample(member, "runs_active"), get_sample(member, "jobs", agent="IMP", phase="suspended")) == (0, 1)


@virtual
async def test_an_outage_increases_poll_lag_and_outbox_age(harness):
    async def reject_comments(verb):
        if verb == "comment":
            raise Unavailable("Not now.")

    def get_tracker_samples(*names):
        return [get_sample(member, name, tracker="main") for name in names]

    member = await harness.start()
    await anyio.sleep(60)
    member.request_hook, harness.down = reject_comments, True
    member.fleet.boards["main"].notice("IMP", harness.board.create("Plain").id, "Hello")
    await anyio.sleep(200)
    up, depth, age, lag = get_tracker_samples("tracker_up", "outbox_depth", "outbox_age_seconds", "poll_lag_seconds")
    assert (up, depth, round(age)) == (0, 1, 200) and 200 <= lag <= 206
    member.request_hook, harness.down = None, False
    await anyio.sleep(100)
    up, depth, age, lag = get_tracker_samples("tracker_up", "outbox_depth", "outbox_age_seconds", "poll_lag_seconds")
    assert (up, depth, age) == (1, 0, 0) and lag <= 6


@virtual
async def test_a_scrape_reads_no_item_and_queries_neither_the_database_nor_the_tracker(harness, monkeypatch):
    for _ in range(600):  # more than the store keeps in memory
        harness.board.create("Plain")
    member = await harness.start()
    tables_read, get_group, request_count = [], Table.get_group, harness.board.requests.total()
    with monkeypatch.context() as patch:
        patch.setattr(Table, "get_group", lambda table, name: tables_read.append(table) or get_group(table, name))
        patch.setattr(member.fleet.store, "scan_rows", None)
        assert b'boardmate_items{state="other",tracker="main"} 600' in generate_latest(member.fleet.metrics.registry)
    assert tables_read and all(table._resident for table in tables_read)
    assert harness.board.requests.total() == request_count


async def scrape_report_gauges(gauges):
    await gauges.refresh_reports()
    return {
        (sample.name, *sample.labels.values()): sample.value for each in gauges.collect() for sample in each.samples
    }


@virtual
async def test_report_gauges_survive_a_restart_and_omit_an_unknown_cost(harness):
    member = await harness.start()
    for number, (outcome, age, usd) in enumerate([("merged", 1, None), ("merged", 3, 4), ("abandoned", 20, 2)]):
        add_result(member.fleet.results.ledger, number, "Private", outcome, member.now() - age * DAY + 600, usd=usd)
    await member.fleet.store.flush()
    samples = await scrape_report_gauges(ReportGauges(member.fleet))
    assert [samples["boardmate_report_outcomes", period, "merged"] for period in PERIODS] == [1, 2, 2]
    assert [samples.get(("boardmate_report_cost_per_merge_usd", period)) for period in PERIODS] == [None, 2, 3]
    assert samples["boardmate_report_agent_spend_usd", "30d", "IMP"] == 6
    await member.kill()
    await member.start()
    assert await scrape_report_gauges(ReportGauges(member.fleet)) == samples


@virtual
async def test_report_gauges_are_cached_and_their_labels_are_bounded(harness, monkeypatch):
    member = await harness.start()
    for number in range(100):
        add_result(member.fleet.results.ledger, number, "", "merged", member.now() - 1, usd=number, model=f"m{number}")
    await member.fleet.store.flush()
    gauges = ReportGauges(member.fleet)
    samples = await scrape_report_gauges(gauges)
    assert {key[2] for key in samples if "_model_" in key[0]} == {f"m{number}" for number in range(80, 100)}

    def raise_error(read):
        raise sqlite3.OperationalError("disk I/O error")

    monkeypatch.setattr(member.fleet.store, "run_read", raise_error)
    await anyio.sleep(9)
    assert await scrape_report_gauges(gauges) == samples
    await anyio.sleep(2)
    assert await scrape_report_gauges(gauges) == {}
