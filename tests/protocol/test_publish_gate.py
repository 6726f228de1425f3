"""What the worker does with the gate's refusals and approvals."""

import anyio

from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    edit_file,
    finish_turn,
    has_label,
    has_running_turns,
    list_claims,
    list_summaries,
)

WORKFLOW = ".gitea/workflows/ci.yml"


def write_file(name, text):
    async def run_turn(turn):
        turn.files[name] = text
        await turn.finish()

    return run_turn


@virtual
async def test_a_refusal_of_finish_costs_no_attempt_once_the_agent_acts_on_it(harness):
    async def leak_then_remove(turn):
        await write_file(".env", "key")(turn)
        del turn.files[".env"]
        await edit_file(turn)

    harness.script.gate = lambda files: "A credential is in .env." if ".env" in files else ""
    harness.script.plan("*", leak_then_remove)
    await harness.start(repo=True)
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    (turn,) = harness.script.turns
    assert [result["status"] for result in turn.results] == ["refused", "finished"]
    assert ".env" in turn.results[0]["error"] and list_claims(harness, item)[-1].attempts == 0


@virtual
async def test_an_agent_that_ignores_refusals_is_held_with_the_finding(harness):
    harness.script.gate = lambda files: "A credential is in .env."
    await harness.start(repo=True)
    item = harness.offer()
    await harness.until(lambda: harness.said(item, "on hold"))
    assert harness.said(item, "A credential is in .env.") and harness.board.item(item).open
    assert len(harness.script.turns) == 12 and not harness.script.remote


@virtual
async def test_removing_the_hold_approves_the_content_that_it_described_and_no_other(harness):
    harness.script.plan("*", write_file(WORKFLOW, "first"), write_file(WORKFLOW, "second"), finish_turn)
    member, item = await harness.start(repo=True), harness.offer()
    await harness.until(lambda: harness.said(item, f"{WORKFLOW}: first"))
    await member.kill()
    await member.start()
    await anyio.sleep(60)  # a label write whose reply the kill lost is sent again
    harness.board.say(item, "Rename the job, please.")
    harness.board.unlabel(item, "needs feedback")
    await harness.until(lambda: harness.said(item, f"{WORKFLOW}: second"))
    await anyio.sleep(600)
    assert not harness.script.remote
    harness.board.unlabel(item, "needs feedback")
    await harness.until(has_label(harness, item, "agent/review"))
    assert list(harness.script.remote.values()) == [{WORKFLOW: "second"}] and len(harness.script.turns) == 2


@virtual
async def test_removing_a_persons_own_hold_approves_nothing(harness):
    async def work_slowly(turn):
        turn.files[WORKFLOW] = "unseen"
        await turn.work(3000)

    harness.script.plan("*", work_slowly, finish_turn)
    await harness.start(repo=True)
    item = harness.offer()
    await harness.until(has_running_turns(harness))
    harness.board.label(item, "needs feedback")
    await anyio.sleep(60)
    harness.board.unlabel(item, "needs feedback")
    await harness.until(lambda: harness.said(item, f"{WORKFLOW}: unseen"))
    assert not harness.script.remote


@virtual
async def test_cancelled_work_is_pushed(harness):
    async def work_slowly(turn):
        turn.files["half.txt"] = "done"
        await turn.work(3000)

    harness.script.plan("*", work_slowly)
    member, item = await harness.start(repo=True), harness.offer()
    await harness.until(has_running_turns(harness))
    harness.board.unlabel(item, "agent/claimed")
    await harness.until(lambda: not member.machine.workspaces)
    assert list(harness.script.remote.values()) == [{"half.txt": "done"}] and not list(member.fleet.jobs)


@virtual
async def test_the_pull_request_closes_no_other_item(harness):
    async def run_turn(turn):
        turn.files["a.txt"] = "text"
        await turn.finish("This does not fix #999.")

    harness.script.plan("*", run_turn)
    await harness.start(repo=True)
    await harness.until(has_label(harness, harness.offer("Close #998 properly"), "agent/review"))
    (pull,) = map(harness.board.item, harness.board.pulls)
    assert pull.title == "Close item #998 properly" and "does not fix item #999" in pull.body


@virtual
async def test_a_branch_of_an_earlier_item_is_left_alone_also_after_the_state_is_lost(harness):
    harness.script.plan("*", edit_file)
    member, item = await harness.start(repo=True), harness.offer()
    usual = f"boardmate/main-{item}"
    harness.script.remote[usual] = {"drop_billing.sql": "DROP"}
    await harness.until(lambda: list_claims(harness, item) and list_claims(harness, item)[-1].state == "waiting")
    await member.stop()
    member.lose_state()
    await member.start()
    harness.board.say(item, "/imp add another file")
    await harness.until(lambda: len(list_summaries(harness, item)) == 2, 7200)
    (pull,) = harness.board.pulls.values()
    expected = {usual: {"drop_billing.sql": "DROP"}, pull.branch: {"file0.txt": "text", "file1.txt": "text"}}
    assert harness.script.remote == expected
