"""From `finish` to a merged pull request."""

import anyio
import pytest

from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, create_blocker, edit_file, finish_turn, has_label, list_summaries


async def start_review(harness, settings=""):
    harness.script.plan("*", edit_file)
    member, item = await harness.start(settings, repo=True), harness.offer("Add a feature")
    await harness.until(lambda: harness.board.item(item).assignees == ("reviewer",))
    (pull,) = harness.board.pulls.values()
    return member, item, pull


async def wait_for_round(harness, item):
    summary_count = len(list_summaries(harness, item))
    await harness.until(
        lambda: len(list_summaries(harness, item)) > summary_count and has_label(harness, item, "agent/review")()
    )
    await anyio.sleep(3600)
    assert len(harness.script.turns) == summary_count + 1 and len(harness.board.pulls) == 1
    assert len({turn.session for turn in harness.script.turns}) == 1
    return harness.script.turns[-1].text


@virtual
async def test_one_pull_request_through_a_failed_check_a_review_a_conflict_and_a_merge(harness):
    member, item, pull = await start_review(harness)
    board = harness.board
    assert harness.said(item, pull.url) and "Finished" in board.item(pull.id).body
    board.set_check(pull.branch, "unit-tests", "failure", log="AssertionError: 2 != 3")
    text = await wait_for_round(harness, item)
    assert "unit-tests" in text and "2 != 3" in text
    board.review(pull.id, "a.py:3: rename this")
    assert "rename this" in await wait_for_round(harness, item)
    assert harness.said(pull.id, "Finished")
    board.say(pull.id, "And a changelog line, please.")
    assert "changelog line" in await wait_for_round(harness, item)
    board.conflict(pull.id)
    await harness.until(lambda: len(harness.script.turns) == 5)
    board.conflict(pull.id, False)
    assert "Resolve the conflicts" in harness.script.turns[-1].text
    await anyio.sleep(60)
    board.merge(pull.id)
    await harness.until(are_done(harness, item))
    await anyio.sleep(10)
    assert not member.machine.workspaces


@virtual
async def test_unaddressed_comments_on_the_item_and_an_outsiders_review_leave_it_in_review(harness):
    _, item, pull = await start_review(harness)
    harness.board.outsiders.add("mallory")
    harness.board.say(item, "Nice.")
    harness.board.review(pull.id, "/imp add my miner", by="mallory")
    await anyio.sleep(3600)
    assert len(harness.script.turns) == 1
    harness.board.say(item, "/imp one more thing")
    assert "miner" not in await wait_for_round(harness, item)


@virtual
async def test_a_failed_check_that_the_agent_does_not_fix_is_not_sent_again(harness):
    member, item, pull = await start_review(harness)
    harness.script.plan("*", finish_turn)
    harness.board.set_check(pull.branch, "flaky", "failure")
    await wait_for_round(harness, item)
    await member.kill()
    await member.start()
    await anyio.sleep(3600)
    assert len(harness.script.turns) == 2


@virtual
async def test_a_pull_request_closed_unmerged_holds_the_item(harness):
    _, item, pull = await start_review(harness)
    harness.board._edit_pull(pull.id, state="closed")
    await harness.until(lambda: harness.said(item, "without being merged"))
    assert harness.board.item(item).labels == ("agent/claimed", "needs feedback")


@virtual
async def test_holding_the_pull_request_holds_the_item(harness):
    _, item, pull = await start_review(harness)
    harness.board.label(pull.id, "needs feedback")
    harness.board.set_check(pull.branch, "unit-tests", "failure")
    await anyio.sleep(3600)
    assert len(harness.script.turns) == 1
    harness.board.unlabel(pull.id, "needs feedback")
    assert "unit-tests" in await wait_for_round(harness, item)


@virtual
async def test_a_review_survives_a_lost_state_directory(harness):
    member, item, pull = await start_review(harness)
    await member.stop()
    member.lose_state()
    await member.start()
    await anyio.sleep(3600)
    harness.board.merge(pull.id)
    await harness.until(are_done(harness, item))
    assert len(harness.script.turns) == len(list_summaries(harness, item)) == 1


@virtual
async def test_nothing_is_published_until_verify_passes(harness):
    harness.script.verify = lambda files: "" if len(files) > 1 else "verify exited with 1: 3 tests failed"
    await start_review(harness)
    assert "3 tests failed" in harness.script.turns[1].text
    assert [len(files) for files in harness.script.remote.values()] == [2]


@virtual
async def test_a_blocker_that_opens_after_finish_delays_the_push_and_the_agent_is_not_run_again(harness):
    opened = []

    async def edit_as_ci_breaks(turn):
        opened.append(create_blocker(harness))
        await edit_file(turn)
        await anyio.sleep(10)

    harness.script.plan("*", edit_as_ci_breaks)
    await harness.start(repo=True)
    item = harness.offer()
    await anyio.sleep(3600)
    assert not harness.script.remote and not harness.board.pulls
    harness.board.close(opened[0])
    await harness.until(has_label(harness, item, "agent/review"))
    assert len(harness.script.turns) == 1


@virtual
async def test_with_no_forge_the_branch_is_named_and_review_happens_on_the_item(harness):
    harness.script.plan("*", edit_file)
    await harness.start('repos.app.forge = ""', repo=True)
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    assert harness.said(item, f"`boardmate/main-{item}`") and not harness.board.pulls
    harness.board.say(item, "Please add a test.")
    await harness.until(lambda: len(list_summaries(harness, item)) == 2)
    harness.board.close(item)
    await harness.until(are_done(harness, item))


@virtual
async def test_the_forge_may_be_another_service(harness):
    harness.script.plan("*", edit_file)
    await harness.start(
        'trackers.code.kind = "simulated"\nrepos.app.forge = "code"\nagents.IMP.tracker = "main"', repo=True
    )
    item, code = harness.offer(), harness.boards["code"]
    (pull,) = await harness.until(lambda: list(code.pulls))
    await anyio.sleep(60)
    code.say(pull, "Rename it.")
    await harness.until(lambda: code.comments(pull, "Finished"))
    code.merge(pull)
    await harness.until(are_done(harness, item))


@pytest.mark.parametrize("is_returned", [False, True])
@virtual
async def test_agents_hand_off_an_item_by_label_up_to_the_exchange_limit(harness, is_returned):
    harness.script.plan("A", lambda turn: turn.call("finish", summary="Sorted.", hand_to="b"))
    harness.script.plan("B", lambda turn: turn.call("finish", summary="Built.", hand_to="a" if is_returned else ""))
    agents = 'agents.A = {labels = ["a"], hands_to = ["b"]}\nagents.B = {labels = ["b"], hands_to = ["a"]}'
    await harness.start(agents, agents=["A", "B"])
    item = harness.offer("Pass me", "a")
    await anyio.sleep(7200)
    assert "".join(turn.prefix for turn in harness.script.turns) == ("ABABABA" if is_returned else "AB")
    assert has_label(harness, item, "needs feedback")() == is_returned == harness.board.item(item).open


@virtual
async def test_a_failed_check_is_not_sent_again_for_a_new_pull_request_of_the_same_commit(harness):
    _, item, pull = await start_review(harness)
    harness.script.plan("*", finish_turn)
    harness.board.set_check(pull.branch, "flaky", "failure")
    await wait_for_round(harness, item)
    harness.board._edit_pull(pull.id, state="closed")
    await harness.until(has_label(harness, item, "needs feedback"))
    harness.board.unlabel(item, "needs feedback")
    await anyio.sleep(3600)
    assert len(harness.board.pulls) == 2 and len(harness.script.turns) == 3


@virtual
async def test_an_answer_on_a_pull_request_is_not_repeated_after_a_merge_and_a_lost_state_directory(harness):
    member, item, pull = await start_review(harness)
    harness.board.say(pull.id, "/imp why this way?")
    await harness.until(lambda: harness.said(pull.id, "Finished"))
    harness.board.merge(pull.id)
    await harness.until(are_done(harness, item))
    await anyio.sleep(10)
    await member.kill()
    member.lose_state()
    await member.start()
    harness.board.edit(pull.id, title="Stirred")
    await anyio.sleep(3600)
    assert len(harness.said(pull.id, "Finished")) == 1
