"""Offers, elections, leases and releases, on a virtual clock."""

import anyio
import pytest

from runtime.agent.services import Mode
from runtime.domain.errors import RateLimited, Rejected, Unavailable
from runtime.domain.text import signature
from runtime.state.store.database import InProcessDatabase
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, finish_turn, has_label, has_running_turns, list_claims, work_long


@virtual
async def test_an_offered_item_is_claimed_worked_and_completed(harness):
    await harness.start()
    item = harness.offer("Tidy up")
    await harness.until(are_done(harness, item))
    await harness.until(lambda: list_claims(harness, item)[0].state == "released")
    claim, summary = harness.said(item)
    assert signature.parse_post(summary.body).text == f"Finished {item}."
    assert signature.parse_post(claim.body).handle == "imp"
    assert harness.board.acknowledged == [item]
    assert len(harness.script.prompts()) == 1


@virtual
async def test_only_what_is_offered_to_this_agent_is_taken(harness):
    board = harness.board
    taken = [
        harness.offer("Ready", "backend"),
        harness.offer("Ready and mine", " Backend ", assignees=["bot"]),
        board.create("Assigned", labels=["backend"], assignees=["bot"]).id,
    ]
    left = [
        board.create("Backlog", labels=["backend"]).id,
        harness.offer("Other area"),
        harness.offer("A teammate's", "backend", assignees=["teammate"]),
        harness.offer("Shared with a teammate", "backend", assignees=["bot", "teammate"]),
        harness.offer("The reviewer's", "backend", assignees=["reviewer"]),
        harness.offer("Held", "backend", "Needs Feedback"),
        harness.offer("Tracking", "backend", "Automation Tracking"),
        harness.offer("Inactive", "backend", state="Backlog", state_type="backlog"),
    ]
    await harness.start('agents.IMP.labels = ["backend"]\ntrackers.main.active_states = ["todo"]')
    await anyio.sleep(300)
    assert sorted(turn.item for turn in harness.script.turns) == taken
    assert not any(harness.said(item) for item in left)


@virtual
async def test_in_shared_mode_an_assignment_alone_is_not_work(harness):
    assigned, ready = harness.board.create("Mine", assignees=["bot"]).id, harness.offer(assignees=["bot"])
    await harness.start('trackers.main.reviewer = "BOT"')
    await anyio.sleep(120)
    assert [turn.item for turn in harness.script.turns] == [ready]
    assert not harness.said(assigned)


@virtual
async def test_an_assignment_is_worked_once_until_a_person_assigns_again(harness):
    await harness.start()
    item = harness.board.create("Assigned", assignees=["bot"]).id
    await harness.until(are_done(harness, item))
    harness.board.reopen(item)
    await anyio.sleep(120)
    assert len(harness.script.turns) == 1
    harness.board.assign(item)
    await anyio.sleep(10)
    harness.board.assign(item, "bot")
    await harness.until(lambda: len(harness.script.turns) == 2)


@virtual
async def test_order_is_unblocking_then_priority_then_age(harness):
    old, low, high, key = (harness.offer(str(n), *labels) for n, labels in enumerate([[], [], ["Priority/High"], []]))
    waiting = harness.offer("Waits", "Priority/Critical")
    harness.board.block(waiting, key)
    await harness.start("concurrency = 1")
    await harness.until(lambda: len(harness.script.turns) == 5)
    order = [turn.item for turn in harness.script.turns]
    assert [item for item in order if item != waiting] == [key, high, old, low]
    assert order.index(waiting) > order.index(key)


@virtual
async def test_concurrency_limits_apply_to_the_fleet_and_each_agent(harness):
    harness.script.plan("*", work_long)
    items = [harness.offer() for _ in range(9)]
    await harness.start(
        "concurrency = 3\nagents.IMP.concurrency = 1\nagents.DOC.concurrency = 5", agents=["IMP", "DOC"]
    )
    await anyio.sleep(100)
    assert sorted(turn.prefix for turn in has_running_turns(harness)()) == ["DOC", "DOC", "IMP"]
    assert sum(bool(harness.said(item)) for item in items) == 3


@virtual
async def test_rival_fleets_work_each_item_once_and_losers_withdraw(harness):
    for prefix in ("EAST", "WEST", "NORTH"):
        await harness.start(agents=[prefix])
    items = [harness.offer() for _ in range(12)]
    await harness.until(are_done(harness, *items))
    await anyio.sleep(60)
    assert sorted(turn.item for turn in harness.script.turns) == sorted(items)
    assert [len(list_claims(harness, item)) for item in items] == [1] * 12


@virtual
async def test_an_unlisted_fleet_is_yielded_to_once_it_applies_the_label(harness):
    harness.board.outsiders |= {"east", "west"}
    for name in ("east", "west"):
        await harness.start(f'trackers.main.api_key = "{name}"', agents=[name.upper()])
    items = [harness.offer() for _ in range(6)]
    await harness.until(are_done(harness, *items))
    assert sorted(turn.item for turn in harness.script.turns) == sorted(items)


@virtual
async def test_an_outsiders_forged_claim_only_delays(harness):
    await harness.start()
    first = harness.offer()
    await harness.until(are_done(harness, first))
    forged = harness.said(first)[0].body.replace('"released"', '"active"').replace('"epoch":1', '"epoch":99')
    harness.board.outsiders.add("mallory")
    item = harness.offer()
    harness.board.say(item, forged, by="mallory")
    await harness.until(are_done(harness, item), within=60)


@virtual
async def test_the_lease_is_renewed_in_place_and_excludes_rivals(harness):
    harness.script.plan("*", work_long)
    await harness.start()
    item = harness.offer()
    await harness.until(has_running_turns(harness))
    await harness.start(agents=["RIVAL"])
    await harness.until(are_done(harness, item), within=4000)
    assert len(harness.script.turns) == len(list_claims(harness, item)) == 1


@virtual
async def test_a_dead_fleets_item_is_taken_over_when_its_lease_ends(harness):
    harness.script.plan("*", work_long, finish_turn)
    first = await harness.start()
    item = harness.offer()
    await harness.until(has_running_turns(harness))
    await first.kill()
    await harness.start(agents=["RIVAL"])
    await anyio.sleep(850)
    assert len(harness.script.turns) == 1
    await harness.until(are_done(harness, item), within=100)
    await first.start()
    await anyio.sleep(120)
    assert [claim.epoch for claim in list_claims(harness, item)] == [1, 2]
    assert [turn.prefix for turn in harness.script.turns] == ["IMP", "RIVAL"]


@virtual
async def test_a_claimed_label_with_no_claim_is_taken_over(harness):
    item = harness.board.create("Orphan", labels=["agent/claimed"]).id
    await harness.start()
    await harness.until(are_done(harness, item))


@virtual
async def test_a_holder_that_cannot_renew_stops_before_its_lease_ends_and_loses_nothing(harness):
    harness.script.plan("*", work_long, finish_turn)
    await harness.start()
    item = harness.offer()
    await harness.until(has_running_turns(harness))
    harness.down = True
    await harness.until(lambda: not has_running_turns(harness)(), within=890)
    await anyio.sleep(3600)
    harness.down = False
    await harness.until(are_done(harness, item))
    first, second = harness.script.turns
    assert first.session == second.session
    await anyio.sleep(30)
    assert [(claim.epoch, claim.attempts) for claim in list_claims(harness, item)] == [(2, 0)]


@pytest.mark.parametrize("how", ["stop", "kill", "corrupt"])
@virtual
async def test_a_restart_resumes_at_once_under_the_same_claim(harness, how):
    harness.script.plan("*", work_long, finish_turn)
    member = await harness.start()
    item = harness.offer()
    await harness.until(has_running_turns(harness))
    await anyio.sleep(5)
    await (member.stop() if how == "stop" else member.kill())
    assert bool(harness.said(item, "Suspended: the fleet is stopping")) == (how == "stop")
    if how == "corrupt":
        member.database = InProcessDatabase()
    await member.start()
    await harness.until(are_done(harness, item), within=5)
    assert [claim.epoch for claim in list_claims(harness, item)] == [1]


@pytest.mark.parametrize("action", ["close", "reassign", "unlabel", "delete"])
@virtual
async def test_a_person_takes_an_item_back(harness, action):
    harness.script.plan("*", work_long)
    member, board, item = await harness.start(), harness.board, harness.offer()
    await harness.until(has_running_turns(harness))
    {
        "close": lambda: board.close(item),
        "reassign": lambda: board.assign(item, "teammate"),
        "unlabel": lambda: board.unlabel(item, "agent/claimed"),
        "delete": lambda: board.delete(item),
    }[action]()
    await anyio.sleep(10)
    assert not has_running_turns(harness)() and not list(member.fleet.jobs)
    await anyio.sleep(4000)
    assert len(harness.script.turns) == 1
    if action != "delete":
        assert board.item(item).labels == () and list_claims(harness, item)[0].state == "released"


@virtual
async def test_a_completion_queued_in_an_outage_does_not_close_an_item_held_meanwhile(harness):
    async def finish_during_outage(turn):
        harness.down = True
        await turn.finish()

    harness.script.plan("*", finish_during_outage)
    await harness.start()
    item = harness.offer()
    await harness.until(lambda: harness.down)
    await anyio.sleep(60)
    harness.board.label(item, "needs feedback")
    harness.down = False
    await anyio.sleep(300)
    assert harness.board.item(item).open and not harness.said(item, "Finished")
    harness.board.unlabel(item, "needs feedback")
    await harness.until(are_done(harness, item))
    assert len(harness.script.turns) == len(harness.said(item, "Finished")) == 1


@pytest.mark.parametrize("verb", ["comment", "update", "create", "edit_comment"])
@virtual
async def test_a_lost_reply_repeats_no_write(harness, verb):
    member, lost = harness.create_member(), []

    async def drop_alternate_responses(step):
        if step == f"{verb} reply" and len(lost) < 6:
            lost.append(step)
            if len(lost) % 2 or verb in ("comment", "create"):
                raise Unavailable("The connection was reset.")

    member.request_hook = drop_alternate_responses
    await member.start()
    item = harness.offer()
    await harness.until(are_done(harness, item))
    await anyio.sleep(60)
    assert lost and len(harness.said(item)) == 2 and len(harness.board.find("Status")) == 1


@virtual
async def test_a_kill_at_any_request_loses_and_repeats_nothing(harness):
    member = await harness.start()
    for step in range(1, 22):
        seen, reached = [], anyio.Event()

        async def block_request(verb, seen=seen, step=step, reached=reached):
            seen += [verb] if not verb.startswith("changes") else []
            if len(seen) == step:
                reached.set()
                await anyio.sleep_forever()

        member.request_hook, item = block_request, harness.offer()
        with anyio.move_on_after(30):
            await reached.wait()
        await member.kill()
        member.request_hook = None
        await member.start()
        await harness.until(are_done(harness, item), within=30)
        await anyio.sleep(10)
        assert len(harness.script.prompts(item)) == 1, seen
        assert len(harness.said(item)) == 2 and list_claims(harness, item)[0].state == "released", seen


@virtual
async def test_a_write_that_can_never_succeed_is_shown_and_blocks_no_other_item(harness):
    member = await harness.start()
    stuck, apply = harness.offer(), harness.board.apply

    def reject_completion(item, change, **more):
        if item == stuck and change.state_type == "completed":
            raise Rejected("It has open dependencies.")
        return apply(item, change, **more)

    harness.board.apply = reject_completion
    await harness.until(has_label(harness, stuck, "needs feedback"))
    await harness.until(are_done(harness, harness.offer()))
    assert [failed.reason for failed in member.fleet.store.failed] == ["It has open dependencies."]
    assert harness.said(stuck, "open dependencies")


@virtual
async def test_an_idle_poll_is_one_read_of_the_feed_whatever_the_fleet(harness):
    for _ in range(200):
        harness.board.create("Backlog")
    await harness.start(agents=[f"A{n}" for n in range(50)])
    await anyio.sleep(60)
    harness.board.requests.clear()
    await anyio.sleep(500)
    assert set(harness.board.requests) == {"changes"} and harness.board.requests["changes"] <= 100


@virtual
async def test_a_dry_run_writes_nothing_and_says_what_it_would_do(harness):
    item = harness.offer()
    before = dict(harness.board.items)
    member = await harness.create_member().start(Mode(dry_run=True))
    await anyio.sleep(100)
    assert [d.what for d in member.fleet.store.decisions.get_group(f"main/{item}").values()] == ["would claim"]
    assert harness.board.items == before and not harness.script.turns


@virtual
async def test_once_stops_when_the_board_is_drained(harness):
    items = [harness.offer() for _ in range(5)]
    member = await harness.create_member().start(Mode(once=True))
    await harness.until(lambda: not member.running, within=60)
    assert are_done(harness, *items)() and not harness.board.find(open=True)


@virtual
async def test_a_restarted_dispatcher_keeps_the_concurrency_limits(harness):
    harness.script.plan("*", work_long)
    member = await harness.start()
    for _ in range(4):
        harness.offer()
    await anyio.sleep(30)

    async def raise_error():
        raise RuntimeError("a fault")

    member.fleet.root.cell.children.refs["dispatcher"].cell.background(raise_error)
    await anyio.sleep(60)
    assert len(harness.crashes) == 1 and len(has_running_turns(harness)()) == len(harness.script.turns) == 2
    harness.crashes.clear()
    await harness.until(lambda: len(harness.script.turns) == 4, within=4000)


@virtual
async def test_a_rate_limit_is_respected_at_start_up_and_for_writes(harness):
    member, times = harness.create_member(), {"whoami": [], "comment": []}

    async def limit_first_request(verb):
        if verb in times:
            times[verb].append(anyio.current_time())
            if len(times[verb]) == 1:
                raise RateLimited("Too many requests.", 90)

    member.request_hook = limit_first_request
    await member.start()
    await harness.until(are_done(harness, harness.offer()))
    assert all(90 <= seen[1] - seen[0] < 95 for seen in times.values())


@pytest.mark.parametrize("release", ["close", "assign"])
@virtual
async def test_a_claim_that_is_released_before_it_is_won_removes_its_label(harness, release):
    async def hang_after_the_label(verb):
        if verb == "update reply" and harness.board.item(item).has("agent/claimed"):
            await anyio.sleep_forever()

    member, item = await harness.start(), harness.offer()
    member.request_hook = hang_after_the_label
    await harness.until(has_label(harness, item, "agent/claimed"))
    await member.kill()
    member.request_hook = None
    harness.board.close(item) if release == "close" else harness.board.assign(item, "teammate")
    await member.start()
    await harness.until(lambda: not harness.board.item(item).labels and not list_claims(harness, item), within=60)
    assert harness.script.prompts() == []
