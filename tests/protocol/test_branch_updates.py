"""Pull requests that are behind their base or conflict with it."""

import anyio
import pytest

from runtime.domain.errors import Rejected
from runtime.domain.rules.merge_order import MAX_UNAPPROVED_UPDATES, TURN_TIMEOUT
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import edit_file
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

HOURLY = (
    'trackers.main.poll_interval = "20m"\nrepos.app = {ci_interval = "2m", watch_ci = false}\nlimits.lease = "4h"\n'
)


async def open_siblings(harness, count, settings=SLOW_POLLS):
    """Return the member and `count` pull requests. An agent's push resolves the conflict of its pull request."""
    board = harness.board

    def resolve_conflict(branch):
        board.push(branch)
        if pull := board.find_pull(branch):
            board.conflict(pull.id, False)

    harness.script.on_push = resolve_conflict
    harness.script.plan("*", edit_file)
    for _ in range(count):
        harness.offer()
    member = await harness.start(settings, repo=True)
    await harness.until(lambda: sum(item.has("agent/review") for item in board.find()) == count)
    await anyio.sleep(60)
    return member, list(board.pulls)


def merge_and_conflict(board, pull):
    board.merge(pull)
    board.push("main")
    for other in board.pulls.values():
        if other.state == "open":
            board.conflict(other.id)


def list_mergeable(board):
    return [pull.id for pull in board.pulls.values() if pull.state == "open" and not pull.conflicted]


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (4, 3, 2, 1, 0), (2, 4, 0, 3, 1)])
@virtual
async def test_five_conflicting_pull_requests_take_four_runs_in_the_order_of_their_approvals(harness, order):
    board, (_, pulls) = harness.board, await open_siblings(harness, 5)
    ordered = [pulls[index] for index in order]
    for pull, following in zip(ordered, [*ordered[1:], None], strict=True):
        assert pull in await harness.until(lambda: list_mergeable(board))
        await anyio.sleep(120)
        if following:
            board.approve(following)
        merge_and_conflict(board, pull)
    await anyio.sleep(120)
    assert len(harness.script.turns) == 5 + 4


@pytest.mark.parametrize("first", [0, 3])
@virtual
async def test_five_conflicting_pull_requests_take_four_runs_if_people_merge_whichever_is_ready(harness, first):
    board, (_, pulls) = harness.board, await open_siblings(harness, 5)
    merge_and_conflict(board, pulls[first])
    for _ in range(4):
        await harness.until(lambda: list_mergeable(board))
        await anyio.sleep(400)
        (pull,) = list_mergeable(board)
        merge_and_conflict(board, pull)
    await anyio.sleep(120)
    assert len(harness.script.turns) == 5 + 4


@virtual
async def test_a_neglected_pull_request_loses_its_turn(harness):
    board, (member, pulls) = harness.board, await open_siblings(harness, 4, HOURLY)
    merge_and_conflict(board, pulls[0])
    await anyio.sleep(TURN_TIMEOUT - 60)
    assert list_mergeable(board) == pulls[1:2]
    assert f"its turn after {board.pull(pulls[1]).url}" in explain(member, board.pull(pulls[3]).branch.split("-")[-1])
    await harness.until(lambda: list_mergeable(board) == pulls[1:3], within=3600)
    merge_and_conflict(board, pulls[2])
    assert await harness.until(lambda: list_mergeable(board), within=3600) == pulls[3:]


@virtual
async def test_an_approval_or_a_comment_gets_a_conflict_resolved_out_of_turn(harness):
    board, (_, pulls) = harness.board, await open_siblings(harness, 4)
    merge_and_conflict(board, pulls[0])
    await harness.until(lambda: list_mergeable(board) == pulls[1:2])
    board.say(pulls[2], "Rename it.")
    await harness.until(lambda: list_mergeable(board) == pulls[1:3])
    assert "Resolve the conflicts" in harness.script.turns[-1].text
    board.approve(pulls[3])
    await harness.until(lambda: list_mergeable(board) == pulls[1:])
    assert len(harness.script.turns) == 4 + 3


@virtual
async def test_a_branch_that_keeps_falling_behind_is_updated_a_few_times_with_no_run(harness):
    board, (_, (pull,)) = harness.board, await open_siblings(harness, 1, HOURLY)
    for _ in range(30):
        board.set_behind(pull)
        await anyio.sleep(1200)
    assert board.requests["update_branch"] == MAX_UNAPPROVED_UPDATES
    board.approve(pull)
    await harness.until(lambda: not board.pull(pull).is_behind, within=1300)
    assert len(harness.script.turns) == 1 and not harness.said(pull)


@virtual
async def test_an_update_needs_a_new_approval_which_is_requested_once(harness):
    board, (member, item, pull) = harness.board, await start_review(harness, MERGE_APPROVED)
    board.approve(pull)
    board.set_behind(pull)
    (notice,) = await harness.until(lambda: harness.said(pull))
    assert "@reviewer" in notice.body and "Approve it again" in notice.body
    set_check(harness, pull, "success")
    await anyio.sleep(200)
    assert "waits for a new approval" in explain(member, item)
    await restart_without_state(member)
    await anyio.sleep(200)
    assert harness.said(pull) == [notice] and board.pull(pull).state == "open"
    board.approve(pull)
    await harness.until(is_merged(harness, pull))
    assert len(harness.script.turns) == board.requests["update_branch"] == 1


@virtual
async def test_a_merge_that_is_refused_as_behind_leads_to_an_update_and_no_report(harness):
    async def fall_behind(verb):
        if verb == "merge_pull":
            harness.board.set_behind(pull)

    member, _, pull = await start_review(harness, MERGE_APPROVED)
    member.request_hook = fall_behind
    set_check(harness, pull, "success")
    harness.board.approve(pull)
    (notice,) = await harness.until(lambda: harness.said(pull))
    assert "Approve it again" in notice.body and not list(member.fleet.boards.failed_writes)


@virtual
async def test_no_branch_is_updated_while_a_sibling_is_about_to_be_merged(harness):
    board, (_, _, first) = harness.board, await start_review(harness, MERGE_APPROVED)
    _, second = await open_pull(harness)
    set_check(harness, first, "pending")
    board.approve(first)
    await anyio.sleep(60)
    board.set_behind(second)
    await anyio.sleep(400)
    assert not board.requests["update_branch"]
    set_check(harness, first, "success")
    await harness.until(lambda: not board.pull(second).is_behind)
    assert is_merged(harness, first)()


@virtual
async def test_a_refused_update_is_reported_once(harness):
    async def refuse_update(verb):
        if verb == "update_branch":
            raise Rejected("The fork does not allow edits.")

    member, _, pull = await start_review(harness)
    member.request_hook = refuse_update
    harness.board.set_behind(pull)
    await anyio.sleep(1500)
    assert len(harness.said(pull, "does not allow edits")) == harness.board.requests["update_branch"] == 1


@virtual
async def test_a_pull_request_keeps_its_turn_if_the_forge_dismisses_its_stale_approval(harness):
    def dismiss_approval(branch):
        resolve_conflict(branch)
        pull = board.find_pull(branch).id
        board.dismiss_review(pull, board.reviews(pull)[0].id)

    board, (_, pulls) = harness.board, await open_siblings(harness, 4)
    resolve_conflict, harness.script.on_push = harness.script.on_push, dismiss_approval
    for pull in pulls:
        board.approve(pull)
    merge_and_conflict(board, pulls[0])
    await anyio.sleep(900)
    assert list_mergeable(board) == pulls[1:2] and len(harness.script.turns) == 4 + 1


@pytest.mark.parametrize("refused_verb", ["update_branch", "merge_pull"])
@virtual
async def test_a_refusal_is_not_reported_if_the_forge_then_finds_a_conflict(harness, refused_verb):
    async def report_conflict():
        await anyio.sleep(15)
        board.conflict(pull)

    async def refuse_write(verb):
        if verb == refused_verb:
            member.request_hook = None
            harness.tasks.start_soon(report_conflict)
            raise Rejected("The merge failed because of a conflict.")

    board, (member, (pull,)) = harness.board, await open_siblings(harness, 1, SLOW_POLLS + MERGE_APPROVED)
    member.request_hook = refuse_write
    board.set_behind(pull, refused_verb == "update_branch")
    set_check(harness, pull, "success")
    board.approve(pull)
    await harness.until(lambda: len(harness.script.turns) == 2, within=600)
    assert not harness.said(pull, "because of a conflict")
