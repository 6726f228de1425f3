"""`merge = "approved"`."""

import anyio
import pytest

from runtime.domain.errors import Rejected, SettingsError, Unavailable
from runtime.domain.model.pulls import PullChange
from runtime.domain.model.records import Record
from runtime.domain.text import signature
from runtime.testing.clock import run_on_virtual_clock
from runtime.testing.harness import _Client, open_harness, virtual
from tests.protocol.agent_scripts import are_done, create_blocker, edit_file, has_label, work_long
from tests.protocol.pulls import (
    MERGE_APPROVED,
    SLOW_POLLS,
    explain,
    is_merged,
    open_pull,
    restart_without_state,
    set_check,
    start_review,
)

# Each ends one condition of the merge. It takes the harness, the item and the pull request.
OBSTACLES = {
    "hold on the item": lambda harness, item, pull: harness.board.label(item, "needs feedback"),
    "hold on the pull request": lambda harness, item, pull: harness.board.label(pull, "needs feedback"),
    "blocker": lambda harness, item, pull: create_blocker(harness),
    "dependency": lambda harness, item, pull: harness.board.block(item, harness.board.create("First").id),
    "unclaimed": lambda harness, item, pull: harness.board.unlabel(item, "agent/claimed"),
    "request for changes": lambda harness, item, pull: harness.board.request_changes(pull, by="teammate"),
    "dismissal": lambda harness, item, pull: harness.board.dismiss_review(pull, harness.board.reviews(pull)[0].id),
    "draft": lambda harness, item, pull: harness.board.edit_pull(pull, PullChange(is_draft=True)),
    "comment": lambda harness, item, pull: harness.board.say(pull, "/imp wait, rename it"),
    "rerun": lambda harness, item, pull: set_check(harness, pull, "pending"),
    "push": lambda harness, item, pull: harness.board.push(harness.board.pull(pull).branch),
}


def make_mergeable(harness, pull):
    harness.script.plan("*", work_long)
    set_check(harness, pull, "success")
    harness.board.approve(pull)


@virtual
async def test_an_approved_pull_request_is_merged_once_its_required_checks_have_passed(harness):
    harness.board.required_checks = ("unit-tests", "lint")
    member, item, pull = await start_review(harness, MERGE_APPROVED)
    set_check(harness, pull, "success")
    set_check(harness, pull, "failure", "docs-preview")
    await harness.until(lambda: "the result of the check lint; a person's approval" in explain(member, item))
    harness.board.approve(pull)
    await anyio.sleep(300)
    assert "waits for the result of the check lint (" in explain(member, item)
    set_check(harness, pull, "success", "lint")
    await harness.until(are_done(harness, item))
    assert is_merged(harness, pull)() and len(harness.script.turns) == harness.board.requests["merge_pull"] == 1


@virtual
async def test_a_persons_offered_pull_request_is_merged_in_the_same_way(harness):
    board = harness.board
    harness.script.plan("*", edit_file)
    harness.script.remote["feature"] = {"a.txt": "text"}
    await harness.start(SLOW_POLLS + MERGE_APPROVED, repo=True)
    pull = board.open_pull("feature", "Add a feature", by="teammate").id
    board.approve(pull)
    board.label(pull, "agent/ready")
    await harness.until(has_label(harness, pull, "agent/review"))
    set_check(harness, pull, "success")
    await anyio.sleep(300)
    assert board.pull(pull).state == "open"  # the approval was for the commit before the agent's
    board.approve(pull, "Looks good.")
    await harness.until(are_done(harness, pull))
    assert is_merged(harness, pull)() and len(harness.script.turns) == 1


@virtual
async def test_nothing_is_merged_by_default(harness):
    member, item, pull = await start_review(harness)
    make_mergeable(harness, pull)
    await anyio.sleep(400)
    assert not harness.board.requests["merge_pull"] and "waits for a person's merge" in explain(member, item)


@virtual
async def test_no_agent_peer_or_outsider_approves_for_a_person(harness):
    board = harness.board
    board.outsiders.add("mallory")
    _, _, pull = await start_review(harness, MERGE_APPROVED + 'trackers.main.peers = ["other-fleet"]')
    set_check(harness, pull, "success")
    for account in ("bot", "other-fleet", "mallory"):
        board.approve(pull, by=account)
    board.approve(pull, signature.sign_post("", "rev", Record(key="review"), hidden=True, max_length=1000))
    board.request_changes(pull, by="mallory")
    await anyio.sleep(400)
    assert not board.requests["merge_pull"]
    board.approve(pull, by="teammate")
    await harness.until(is_merged(harness, pull))


@pytest.mark.parametrize("obstacle", OBSTACLES)
@virtual
async def test_a_retried_merge_is_checked_against_a_fresh_read(harness, obstacle):
    async def fail_first_merge(verb):
        if verb == "merge_pull" and harness.board.requests[verb] == 1:
            OBSTACLES[obstacle](harness, item, pull)
            raise Unavailable("No route.")

    member, item, pull = await start_review(harness, MERGE_APPROVED)
    member.request_hook = fail_first_merge
    make_mergeable(harness, pull)
    await anyio.sleep(200)
    assert harness.board.requests["merge_pull"] == 1 and harness.board.pull(pull).state == "open"


@pytest.mark.parametrize("obstacle", OBSTACLES)
@virtual
async def test_a_scheduled_merge_is_cancelled_when_a_condition_ends(harness, obstacle):
    board, board.has_merge_queue = harness.board, True
    member, item, pull = await start_review(harness, MERGE_APPROVED)
    make_mergeable(harness, pull)
    await harness.until(lambda: "the forge's scheduled merge" in explain(member, item))
    OBSTACLES[obstacle](harness, item, pull)
    await harness.until(lambda: not board.pull(pull).is_merge_scheduled, within=70)
    await anyio.sleep(100)
    assert board.requests["merge_pull"] == board.requests["cancel_merge"] == 1
    assert not harness.said(pull, "not merged")


@virtual
async def test_a_scheduled_merge_is_cancelled_after_a_takeover_and_requested_again_after_the_hold(harness):
    board, board.has_merge_queue = harness.board, True
    member, item, pull = await start_review(harness, MERGE_APPROVED)
    make_mergeable(harness, pull)
    await harness.until(lambda: board.pull(pull).is_merge_scheduled)
    await restart_without_state(member)
    await anyio.sleep(120)
    board.label(pull, "needs feedback")
    await harness.until(lambda: not board.pull(pull).is_merge_scheduled)
    board.unlabel(pull, "needs feedback")
    await harness.until(lambda: board.pull(pull).is_merge_scheduled)
    board.merge(pull)
    await harness.until(are_done(harness, item))
    assert board.requests["merge_pull"] == 2 and not harness.said(pull)


@virtual
async def test_a_merge_that_the_queue_drops_is_reported_and_not_scheduled_again(harness):
    board, board.has_merge_queue = harness.board, True
    _, _, pull = await start_review(harness, MERGE_APPROVED)
    make_mergeable(harness, pull)
    await harness.until(lambda: board.pull(pull).is_merge_scheduled)
    board.unschedule_merge(pull)
    await anyio.sleep(600)
    assert len(harness.said(pull, "removed from the merge queue")) == board.requests["merge_pull"] == 1


@virtual
async def test_a_new_head_is_merged_although_its_push_removed_the_old_one_from_the_queue(harness):
    board, board.has_merge_queue = harness.board, True
    member, _, pull = await start_review(harness, MERGE_APPROVED)
    make_mergeable(harness, pull)
    await harness.until(lambda: board.pull(pull).is_merge_scheduled)
    await anyio.sleep(1)
    await member.kill()
    board.push(board.pull(pull).branch)
    make_mergeable(harness, pull)
    await member.start()
    await harness.until(lambda: board.requests["merge_pull"] == 2)
    assert not harness.said(pull, "removed from the merge queue")


@virtual
async def test_a_hold_cancels_a_merge_that_a_lost_instance_scheduled(harness):
    board, board.has_merge_queue = harness.board, True
    member, item, pull = await start_review(harness, MERGE_APPROVED)
    make_mergeable(harness, pull)
    await harness.until(lambda: board.pull(pull).is_merge_scheduled)
    await member.kill()
    member.lose_state()
    board.label(item, "needs feedback")
    await member.start()
    await harness.until(lambda: not board.pull(pull).is_merge_scheduled)
    board.say(item, "Still held.")
    await anyio.sleep(600)
    assert board.requests["cancel_merge"] == 1


@pytest.mark.parametrize(("is_base_moving", "expected_count"), [(False, 1), (True, 3)])
@virtual
async def test_a_refused_merge_is_reported_once_and_waits_for_another_approval(harness, is_base_moving, expected_count):
    async def refuse_merge(verb):
        if verb == "merge_pull":
            if is_base_moving:
                board.push("main")
            raise Rejected("Two approvals are required.")

    board, (member, item, pull) = harness.board, await start_review(harness, MERGE_APPROVED)
    member.request_hook = refuse_merge
    make_mergeable(harness, pull)
    await anyio.sleep(400)
    await restart_without_state(member)
    await anyio.sleep(400)
    assert len(harness.said(pull, "Two approvals are required.")) == 1 and "refused" in explain(member, item)
    assert board.requests["merge_pull"] == expected_count
    member.request_hook = None
    board.approve(pull, by="teammate")
    await harness.until(is_merged(harness, pull))


@virtual
async def test_a_merge_whose_reply_is_lost_is_neither_repeated_nor_reported_as_refused(harness):
    async def lose_reply(verb):
        if verb == "merge_pull reply":
            raise Unavailable("No reply.")

    member, item, pull = await start_review(harness, MERGE_APPROVED)
    member.request_hook = lose_reply
    make_mergeable(harness, pull)
    await harness.until(are_done(harness, item))
    assert harness.board.requests["merge_pull"] == 1 and not list(member.fleet.boards.failed_writes)


@pytest.mark.parametrize("has_ci", [False, True])
@virtual
async def test_a_head_with_no_check_is_merged_after_a_wait_unless_the_base_has_checks(harness, has_ci):
    if has_ci:
        harness.board.set_check("main", "unit-tests", "success")
    member, item, pull = await start_review(harness, MERGE_APPROVED)
    harness.board.approve(pull)
    await anyio.sleep(100)
    assert "waits for its first check" in explain(member, item)
    await anyio.sleep(400)
    assert is_merged(harness, pull)() != has_ci


@virtual
async def test_a_paused_fleet_merges_nothing(harness):
    member, item, pull = await start_review(harness, MERGE_APPROVED)
    member.fleet.breaker.set_fleet_paused(True)
    make_mergeable(harness, pull)
    await anyio.sleep(200)
    assert "the operator has paused the fleet" in explain(member, item) and not harness.board.requests["merge_pull"]


@pytest.mark.parametrize(
    ("settings", "message"), [('repos.app.forge = ""', "needs repos.app.forge"), ("", "main cannot merge")]
)
def test_start_up_is_refused_without_a_forge_that_can_merge(monkeypatch, settings, message):
    class ClientWithoutMerging(_Client):
        merge_pull = None

    async def start_fleet():
        async with open_harness() as harness:
            await harness.start(MERGE_APPROVED + settings, repo=True)

    monkeypatch.setattr("runtime.testing.harness._Client", ClientWithoutMerging)
    with pytest.raises(ExceptionGroup) as caught:
        run_on_virtual_clock(start_fleet)
    assert caught.group_contains(SettingsError, match=message)


@pytest.mark.parametrize(
    ("settings", "has_changes", "expected"),
    [(MERGE_APPROVED, True, {"teammate"}), (MERGE_APPROVED, False, set()), ("", True, set())],
)
@virtual
async def test_an_approver_is_asked_again_if_a_run_outdates_the_approval(harness, settings, has_changes, expected):
    async def answer_comment(turn):
        if has_changes:
            turn.files["more.txt"] = "text"
        await turn.finish("Answered.")

    board, (_, _, pull) = harness.board, await start_review(harness, settings)
    harness.script.plan("*", answer_comment)
    set_check(harness, pull, "pending")
    board.approve(pull, by="teammate")
    board.say(pull, "/imp one more thing")
    await anyio.sleep(200)
    assert harness.said(pull, "Answered.") and set(board.pull(pull).requested_reviewers) - {"reviewer"} == expected


@virtual
async def test_pull_requests_that_become_mergeable_together_are_merged_one_at_a_time(harness):
    async def refuse_concurrent_merge(verb):
        if verb == "merge_pull":
            base_commit = board.head("main")
            await anyio.sleep(2)
            if board.head("main") != base_commit:
                raise Rejected("cannot lock ref 'refs/heads/main'")
            board.push("main")

    board, (member, _, _) = harness.board, await start_review(harness, MERGE_APPROVED)
    for _ in range(4):
        await open_pull(harness)
    member.request_hook = refuse_concurrent_merge
    member.fleet.breaker.set_fleet_paused(True)
    for pull in board.pulls:
        make_mergeable(harness, pull)
    await anyio.sleep(60)
    member.fleet.breaker.set_fleet_paused(False)
    await anyio.sleep(400)
    assert [pull.state for pull in board.pulls.values()] == ["merged"] * 5 and board.requests["merge_pull"] == 5
