"""Status cycles, announcements, the CI watch, the watchdog and scheduled runs."""

import anyio
import pytest

from runtime.domain.text.titles import read_estimate
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    are_done,
    call_tool,
    create_announcement,
    create_blocker,
    edit_file,
    fail_with,
    finish_turn,
    has_label,
    has_running_turns,
    list_claims,
    work_long,
)

TRACKING = ["Automation Tracking"]


def list_status_issues(harness, open=None):
    return harness.board.find("] Status:", open=open)


@virtual
async def test_cycles_advance_with_a_heartbeat_between_and_a_clean_stop_closes_the_last(harness):
    member = await harness.start('agents.IMP = {role = "Implementation", cycle_interval = "1h"}')
    await anyio.sleep(3500)
    (first,) = list_status_issues(harness)
    assert first.title == "[IMP] Status: Implementation (Cycle 1)" and read_estimate(first.body) == 3600
    assert harness.now() - first.updated_at < 900 and not harness.said(first.id)
    await anyio.sleep(4000)
    assert [item.open for item in list_status_issues(harness)] == [False, False, True]
    assert len(harness.said(first.id, "Superseded by next cycle")) == 1
    await member.stop()
    assert not list_status_issues(harness, open=True) and "Stopped." in list_status_issues(harness)[-1].body


@virtual
async def test_other_tools_issues_count_but_outsiders_and_other_prefixes_do_not(harness):
    board = harness.board
    board.close(board.create("[IMP] Status: Old (Cycle 41)", "**Estimated Cycle Interval**: 1000s", TRACKING).id)
    stray = board.create("[IMP] Status: Old (Cycle 7)", "", TRACKING).id
    other = board.create("[IMP-2] Status: Old (Cycle 90)", "", TRACKING).id
    board.create("[IMP] Status: Forged (Cycle 9000)", by="mallory")
    await anyio.sleep(100)
    await harness.start()
    await anyio.sleep(30)
    new = list_status_issues(harness)[-1]
    assert new.title == "[IMP] Status: Agent (Cycle 42)" and read_estimate(new.body) == 910
    assert not board.item(stray).open and board.item(other).open


@virtual
async def test_a_number_is_not_reused_when_its_issue_is_deleted(harness):
    await harness.start()
    (first,) = await harness.until(lambda: list_status_issues(harness))
    await anyio.sleep(10)
    harness.board.delete(first.id)
    (second,) = await harness.until(lambda: list_status_issues(harness))
    assert "Cycle 2" in second.title


@pytest.mark.parametrize("together", [False, True])
@virtual
async def test_a_second_instance_stands_by_until_the_first_is_gone(harness, together):
    members = [harness.create_member(), harness.create_member()]
    for member in members:
        await member.start(wait=False)
        await anyio.sleep(0 if together else 30)
    await anyio.sleep(3600)
    assert len(list_status_issues(harness)) == 1
    standby, owner = sorted(members, key=lambda member: member.fleet.leadership.is_owner("IMP"))
    assert not standby.fleet.leadership.is_owner("IMP")
    await owner.kill()
    item = harness.offer()
    await anyio.sleep(400)
    assert not harness.said(item)
    await harness.until(are_done(harness, item), within=1400)
    assert [(issue.title[-2], issue.open) for issue in list_status_issues(harness)] == [("1", False), ("2", True)]


@virtual
async def test_coordination_sends_status_and_announcements_elsewhere(harness):
    harness.script.plan("*", call_tool("announce", message="Heads up", expires="1h"))
    await harness.start(
        'trackers.ops.kind = "simulated"\ntrackers.main.coordination = "ops"\nagents.IMP.tracker = "main"'
    )
    ops = harness.boards["ops"]
    await harness.until(are_done(harness, harness.offer()))
    assert [item.title for item in ops.find()] == ["[IMP] Status: Agent (Cycle 1)", "[IMP] Announce: Heads up"]
    ops.create("[OPS] Announce: CI is down", labels=[*TRACKING, "Priority/CI-Blocker"])
    await anyio.sleep(10)
    item = harness.offer()
    await anyio.sleep(600)
    assert not harness.said(item) and len(harness.board.items) == 2


@virtual
async def test_a_blocker_suspends_work_uncharged_but_not_replies_or_the_fix(harness):
    harness.script.plan("*", finish_turn)
    await harness.start(
        'agents.IMP.labels = ["backend"]\nagents.IMP.listens = {}\nexecutors.script.models = ["a", "b"]'
    )
    item = harness.offer("Long", "backend")
    harness.script.plan(item, work_long, finish_turn)
    await harness.until(has_running_turns(harness))
    announcement, waiting = create_blocker(harness), harness.offer("Waits", "backend")
    await harness.until(lambda: not has_running_turns(harness)(), within=6)
    fix = harness.offer("Mend it", "Priority/CI-Blocker")
    harness.board.say(waiting, "/imp are you there?")
    await anyio.sleep(7200)
    assert not harness.board.item(fix).open and len(harness.said(waiting)) == 2 and not list_claims(harness, waiting)
    assert "CI is down" in harness.script.prompts(fix)[0].text
    harness.board.close(announcement)
    await harness.until(lambda: not harness.board.item(item).open and not harness.board.item(waiting).open)
    assert [turn.model for turn in harness.script.prompts(item)] == ["a", "a"] and len(list_claims(harness, item)) == 1


@virtual
async def test_a_blocker_for_another_repo_only_informs(harness):
    create_blocker(harness, "Repo: acme/website")
    await harness.start(repo=True)
    await harness.until(are_done(harness, harness.offer()))
    assert "CI is down" in harness.script.turns[0].text
    create_blocker(harness, "**Repo:** `app`")
    await anyio.sleep(10)
    item = harness.offer()
    await anyio.sleep(600)
    assert not harness.said(item)


@pytest.mark.parametrize(
    ("title", "priority", "expected_delivery"),
    [
        ("[ANY] Announce: NEWS", "Critical", "at once"),
        ("[ARCH] Announce: NEWS", "High", "next turn"),
        ("[ANY] Announce: NEWS", "High", "never"),
        ("[ARCH] Announce: NEWS", "Low", "never"),
        ("[IMP] Announce: NEWS", "Critical", "never"),
    ],
)
@virtual
async def test_announcements_are_consumed_by_priority_and_prefix(harness, title, priority, expected_delivery):
    harness.script.plan("*", lambda turn: turn.work(300), finish_turn)
    await harness.start('agents.IMP.listens = {ARCH = "Medium", "*" = "Critical"}')
    item = harness.offer()
    await harness.until(has_running_turns(harness))
    create_announcement(harness, title, priority)
    await anyio.sleep(20)
    assert are_done(harness, item)() == (expected_delivery == "at once")
    await harness.until(are_done(harness, item))
    assert ("NEWS" in harness.script.turns[1].text) == (expected_delivery != "never")


@virtual
async def test_an_agents_announcement_is_made_once_and_ends_with_its_item_or_expiry(harness):
    async def tell(turn):
        for _ in range(2):
            await turn.call("announce", message="Schema in flux", priority="Low")
        await turn.call("announce", message="Slow mirror", expires="2h")
        await turn.call("announce", message="Mistake", expires="2h")
        await turn.call("close_announcement", item=turn.results[-1]["item"])
        await turn.call("announcements", own=True)
        await turn.call("status_note", note="Migrating.")
        await turn.call("read_status")
        await turn.finish()

    harness.script.plan("*", tell)
    await harness.start()
    await harness.until(are_done(harness, harness.offer()))
    await anyio.sleep(30)
    *_, listed, _, status, _ = harness.script.turns[0].results
    assert [each["message"] for each in listed["announcements"]] == ["Slow mirror", "Schema in flux"]
    assert (status["cycle"], status["next_cycle"], status["notes"]) == (1, 2, ["Migrating."])
    assert [item.open for item in harness.board.find("Announce")] == [False, True, False]
    await anyio.sleep(7200)
    assert not harness.board.find("Announce", open=True)


@virtual
async def test_the_third_cycle_closes_what_a_lost_instance_left_stale(harness):
    harness.script.plan("*", call_tool("announce", message="Brief", expires="10m"))
    member = await harness.start('agents.IMP.cycle_interval = "1h"')
    await harness.until(are_done(harness, harness.offer()))
    await member.stop()
    member.lose_state()
    await member.start()
    await anyio.sleep(3000)
    assert harness.board.find("Brief", open=True)
    await anyio.sleep(700)
    assert not harness.board.find("Brief", open=True)


@virtual
async def test_an_agents_blocker_comes_with_a_fix_and_ends_with_it(harness):
    async def raise_blocker(turn):
        await turn.call("announce", message="The linter is broken", priority="CI-Blocker")
        await work_long(turn)

    await harness.start()
    item = harness.offer()
    harness.script.plan(item, raise_blocker, finish_turn)
    await harness.until(are_done(harness, item))
    assert [found.open for found in harness.board.find("The linter is broken")] == [False, False]


@virtual
async def test_failing_main_gives_one_announcement_and_one_fix_across_fleets_and_passing_checks_clear_both(harness):
    harness.script.plan("*", work_long)
    board, item = harness.board, harness.offer()
    harness.script.plan(item, finish_turn)
    board.set_check("main", "unit-tests", "failure", log="ImportError: nope")
    for prefix in ("EAST", "WEST"):
        await harness.create_member(agents=[prefix], repo=True).start(wait=False)
    await anyio.sleep(600)
    (announcement,), (fix,) = board.find("Announce", open=True), board.find("Fix:")
    (turn,) = harness.script.turns
    assert turn.item == fix.id and "unit-tests" in turn.text and "ImportError" in turn.text
    board.push("main")
    board.set_check("main", "unit-tests", "pending")
    await anyio.sleep(600)
    assert board.item(announcement.id).open and not harness.said(item)
    board.set_check("main", "unit-tests", "success")
    await harness.until(are_done(harness, item))
    await harness.until(lambda: not has_running_turns(harness)(), within=10)
    assert not board.item(announcement.id).open and not board.item(fix.id).open


@virtual
async def test_passing_checks_leave_a_published_fix_open_and_a_dismissed_blocker_stays_closed(harness):
    harness.script.plan("*", edit_file)
    board = harness.board
    await harness.start(repo=True)
    board.set_check("main", "lint", "failure")
    (fix,) = await harness.until(lambda: [item for item in board.find("Fix:") if item.has("agent/review")])
    board.set_check("main", "lint", "success")
    await harness.until(lambda: not board.find("Announce", open=True))
    assert board.item(fix.id).open
    board.set_check("main", "lint", "failure")
    (second,) = await harness.until(lambda: board.find("Announce", open=True))
    board.close(second.id)
    await anyio.sleep(3600)
    assert len(board.find("Announce")) == 2


@virtual
async def test_a_blocker_with_no_live_fix_nudges_repeatedly(harness):
    member, nudges = await harness.start(), []
    member.fleet.nudges.add_nudge = nudges.append
    create_blocker(harness)
    await anyio.sleep(3 * 3600)
    assert len(nudges) == 3 and "nothing is being done" in nudges[0].body


@virtual
async def test_the_watchdog_announces_one_silent_agent_as_high_and_several_as_critical(harness):
    await harness.start()
    east, west = await harness.start(agents=["EAST"]), await harness.start(agents=["WEST"])
    await anyio.sleep(60)

    async def announced():
        await anyio.sleep(1800)
        return [(item.title, item.labels[1]) for item in harness.board.find("Announce", open=True)]

    await east.kill()
    assert await announced() == [("[Boardmate] Announce: EAST has stopped reporting", "Priority/High")]
    await west.kill()
    assert await announced() == [("[Boardmate] Announce: Several agents are down", "Priority/Critical")]
    await east.start()
    await west.start()
    assert await announced() == []


@virtual
async def test_the_watchdog_announces_an_agent_that_keeps_failing(harness):
    await harness.start()
    for word in ("alpha", "bravo"):
        harness.script.plan(harness.offer(), fail_with(word), fail_with(f"{word} again"), finish_turn)
    (announcement,) = await harness.until(lambda: harness.board.find("IMP keeps failing"))
    await harness.until(lambda: not harness.board.item(announcement.id).open)


@virtual
async def test_a_scheduled_agent_runs_on_schedule_with_its_last_status_and_obeys_blockers(harness):
    async def triage(turn):
        await turn.call("local_create_issue", title=f"Finding {len(harness.script.turns)}", labels=["bug"])
        await turn.finish(f"Looked {len(harness.script.turns)} times.")

    harness.script.plan("*", triage)
    create_announcement(harness, "[OPS] Announce: Freeze on Friday", "Critical")
    member, offered = (
        await harness.start('agents.IMP.schedule = "0 3 * * *"\ntrackers.main.poll_interval = "5m"'),
        harness.offer(),
    )
    await anyio.sleep(7100)
    assert not harness.script.turns
    await anyio.sleep(86400 + 200)
    first, second = harness.script.turns
    assert "Freeze on Friday" in first.text and "Looked 1 times." in second.text and not harness.said(offered)
    assert len(harness.board.find("Finding")) == 2
    await member.stop()
    await anyio.sleep(3 * 86400)
    announcement = create_blocker(harness)
    await member.start()
    await anyio.sleep(3600)
    assert len(harness.script.turns) == 2
    harness.board.close(announcement)
    await anyio.sleep(3600)
    assert len(harness.script.turns) == 3


@virtual
async def test_tools_cannot_change_our_labels_or_move_what_is_not_theirs(harness):
    held, theirs = harness.board.create("Held", labels=["needs feedback"]).id, harness.offer(assignees=["teammate"])
    plain = harness.board.create("Plain").id

    async def meddle(turn):
        await turn.call("local_create_issue", title="More work", labels=["Agent/Ready"])
        for item in (held, theirs, list_status_issues(harness)[0].id, ""):
            await turn.call("local_update_status", status="done", item=item)
        await turn.call("local_update_comment", id=harness.said(turn.item)[0].id, body="released")
        await turn.call("finish", summary="x", hand_to="agent/ready")
        await turn.call("finish", sumary="typo")
        await turn.call("local_update_status", status="done", item=f"#{plain}")
        await turn.call("local_comment", body="First words")
        await turn.call("local_update_comment", id=turn.results[-1]["id"], body="Better words")
        await turn.call("link", relation="blocks", other=held)
        await turn.call("local_query", where={"labels": "needs feedback"})
        await turn.finish()

    harness.script.plan("*", meddle)
    await harness.start()
    item = harness.offer()
    await harness.until(are_done(harness, item))
    results = harness.script.turns[0].results
    assert ["error" in result for result in results] == [True] * 8 + [False] * 6
    assert has_label(harness, held, "needs feedback")() and harness.board.item(held).open
    assert not harness.board.item(plain).open and harness.said(item, "Better words")
    assert [row["id"] for row in results[-2]["items"]] == [held] and harness.board.blockers(held)[0].id == item


@virtual
async def test_a_gap_in_another_tools_numbers_is_a_crash_until_its_next_cycle(harness):
    await harness.start()
    for number, announced in [(4, False), (5, False), (8, True), (9, False)]:
        for old in harness.board.find("[OLD]", open=True):
            harness.board.close(old.id)
        harness.board.create(f"[OLD] Status: Legacy (Cycle {number})", labels=TRACKING)
        await anyio.sleep(200)
        assert bool(harness.board.find("OLD has crashed", open=True)) == announced
