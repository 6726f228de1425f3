"""Required checks on pull requests and on the base branch, and failed checks as attempts."""

import anyio
import pytest

from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import edit_file, has_label, work_long
from tests.protocol.pulls import SLOW_POLLS, explain, restart_without_state, set_check, start_review

NO_WATCH = "repos.app.watch_ci = false\n"


async def fail_head(harness, item, pull, log="AssertionError"):
    """Fail the current head, and wait until the item is in review with a new one, or held."""
    head, board = harness.board.pull(pull).head, harness.board
    set_check(harness, pull, "failure", log=log)
    await harness.until(
        lambda: (
            board.item(item).has("needs feedback")
            or (board.pull(pull).head != head and board.item(item).has("agent/review"))
        ),
        within=900,
    )


@virtual
async def test_an_optional_or_cancelled_check_starts_no_run_and_raises_no_blocker(harness):
    board, board.required_checks = harness.board, ("unit-*",)
    member, item, pull = await start_review(harness)
    for ref in ("main", board.pull(pull).head):
        board.set_check(ref, "docs-preview", "failure")
        board.set_check(ref, "unit-tests", "cancelled")
    await anyio.sleep(400)
    assert len(harness.script.turns) == 1 and not board.find("Announce")
    assert "a rerun of the cancelled check unit-tests" in explain(member, item)
    await fail_head(harness, item, pull, "2 != 3")
    assert harness.script.turns[1].text.count("2 != 3") == 1 and "docs-preview" not in harness.script.turns[1].text


@virtual
async def test_the_setting_overrides_branch_protection(harness):
    board, board.required_checks = harness.board, ("docs",)
    harness.script.plan("*", work_long)
    board.set_check("main", "docs", "failure")
    await harness.start(SLOW_POLLS + 'repos.app.required_checks = ["ci / *"]', repo=True)
    await anyio.sleep(60)
    assert not board.find("Announce")
    board.set_check("main", "ci / test", "failure")
    (blocker,) = await harness.until(lambda: board.find("Announce"))
    assert "ci / test" in blocker.body and "docs" not in blocker.body
    assert not board.requests["list_required_checks"]


@virtual
async def test_a_blocker_waits_for_the_failed_check_but_not_forever_for_one_that_the_branch_never_runs(harness):
    board, board.required_checks = harness.board, ("test (pull_request)", "lint", "license-agreement")
    harness.script.plan("*", work_long)
    board.set_check("main", "test (push)", "failure")
    await harness.start(SLOW_POLLS, repo=True)
    await harness.until(lambda: board.find("Announce"))
    board.push("main")
    board.set_check("main", "lint", "success")
    await anyio.sleep(700)
    board.set_check("main", "test (push)", "success")
    await anyio.sleep(500)
    assert board.find("Announce", open=True)
    await harness.until(lambda: not board.find("Announce", open=True), within=200)


@virtual
async def test_an_idle_poll_does_not_read_branch_protection(harness):
    board, board.required_checks = harness.board, ("unit-tests",)
    board.set_check("main", "unit-tests", "success")
    _, _, pull = await start_review(harness)
    set_check(harness, pull, "success")
    await anyio.sleep(120)
    count = board.requests["list_required_checks"]
    await anyio.sleep(900)
    assert board.requests["list_required_checks"] == count > 0


@pytest.mark.parametrize("has_new_commit", [False, True])
@virtual
async def test_a_failure_that_the_base_shares_waits_until_the_base_recovers(harness, has_new_commit):
    board = harness.board
    board.set_check("main", "unit-tests (push)", "failure")
    member, item, pull = await start_review(harness, NO_WATCH)
    set_check(harness, pull, "failure", "unit-tests (pull_request)")
    await harness.until(lambda: "the recovery of main" in explain(member, item))
    if has_new_commit:
        board.push("main")
    board.set_check("main", "unit-tests (push)", "pending")
    await anyio.sleep(400)
    assert len(harness.script.turns) == 1 and not board.requests["update_branch"]
    board.set_check("main", "unit-tests (push)", "success")
    await anyio.sleep(400)
    # A new commit on the base may be all that the pull request needs. A rerun that passed proves nothing about it.
    assert (len(harness.script.turns), board.requests["update_branch"]) == ((1, 1) if has_new_commit else (2, 0))


@virtual
async def test_the_fix_for_the_base_gets_the_failure_that_it_shares_with_the_base(harness):
    harness.script.plan("*", edit_file)
    harness.board.set_check("main", "unit-tests", "failure")
    await harness.start(SLOW_POLLS, repo=True)
    (pull,) = await harness.until(lambda: list(harness.board.pulls))
    set_check(harness, pull, "failure", log="still broken")
    await harness.until(lambda: "still broken" in harness.script.turns[-1].text)


@virtual
async def test_failed_checks_move_up_the_tiers_and_the_same_one_three_times_holds_across_takeovers(harness):
    member, item, pull = await start_review(harness, 'executors.script.models = ["small", "large"]')
    for _ in range(2):
        await fail_head(harness, item, pull)
    await anyio.sleep(10)
    await restart_without_state(member)
    await fail_head(harness, item, pull)
    await member.kill()
    await member.start()
    await fail_head(harness, item, pull)
    (hold,) = await harness.until(lambda: harness.said(item, "I have put this on hold"))
    assert "3 times in a row on large" in hold.body and "Attempt 4" in hold.body and "unit-tests" in hold.body
    assert [turn.model for turn in harness.script.turns] == ["small", "large", "large", "large"]
    harness.board.unlabel(item, "needs feedback")
    await harness.until(has_label(harness, item, "agent/review"))
    await fail_head(harness, item, pull)
    assert len(harness.script.turns) == 6


@virtual
async def test_different_failures_use_up_item_attempts_and_pause_no_executor(harness):
    member, item, pull = await start_review(harness, "limits.item_attempts = 4")
    for log in ("KeyError", "KeyError", "TypeError", "KeyError"):
        await fail_head(harness, item, pull, log)
    (hold,) = await harness.until(lambda: harness.said(item, "I have put this on hold"))
    assert "4 attempts failed" in hold.body and "unit-tests" in hold.body and len(harness.script.turns) == 4
    assert not member.fleet.breaker.get_executor_pause("script")


@virtual
async def test_a_failure_whose_run_is_lost_in_a_takeover_counts_once(harness):
    member, _, pull = await start_review(harness, 'limits = {item_attempts = 2, lease = "2m"}')
    harness.script.plan("*", edit_file, work_long, edit_file)
    set_check(harness, pull, "failure", log="KeyError")
    await harness.until(lambda: len(harness.script.turns) == 2)
    await restart_without_state(member)
    await harness.until(lambda: len(harness.script.turns) == 3)
    assert "KeyError" in harness.script.turns[2].text
