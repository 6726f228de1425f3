"""A person's pull request as an item."""

import anyio
import pytest

from runtime.domain.errors import PushForbidden
from runtime.domain.model.items import Anchor, Change, Verdict
from runtime.testing import scripted
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    ask_person,
    call_tool,
    edit_file,
    finish_turn,
    has_label,
    has_running_turns,
    open_person_pull,
)
from tests.protocol.pulls import SLOW_POLLS

FORK = {"is_from_fork": True, "fork_url": "https://git.example.org/alice/app.git"}
SHORT_LEASE = 'limits.lease = "2m"\n'
TAKEOVER_TIME = 500


async def offer_pull(harness, *turns, more="", **fields):
    harness.script.plan("*", *turns)
    member, pull = await harness.start(SHORT_LEASE + more, repo=True), open_person_pull(harness, **fields)
    harness.board.label(pull, "agent/ready")
    return member, pull


async def edit_slowly(turn):
    turn.files["slow.txt"] = "text"
    await turn.work(200)
    await turn.finish()


@pytest.mark.parametrize("fields", [{"is_draft": True}, FORK])
@virtual
async def test_the_fix_is_pushed_to_its_branch_and_the_pull_request_stays_the_authors(harness, fields):
    async def fix(turn):
        turn.files["fix.txt"] = "text"
        await turn.call("finish", summary="Fixed it.", title="Another title", description="Another body")

    member, pull = await offer_pull(harness, fix, **fields)
    await harness.until(has_label(harness, pull, "agent/review"))
    await anyio.sleep(100)
    assert list(harness.script.remote) == ["topic"] and "fix.txt" in harness.script.remote["topic"]
    (current,), item = harness.board.pulls.values(), harness.board.item(pull)
    assert (item.title, item.body, item.assignees) == ("Add a parser", "It parses.", ())
    assert current.is_draft == ("is_draft" in fields) and len(harness.said(pull, "Fixed it.")) == 1
    harness.board.merge(pull)
    await harness.until(lambda: not harness.board.item(pull).labels and not list(member.fleet.jobs))
    assert len(harness.script.turns) == 1


@virtual
async def test_it_stays_open_without_changes_and_a_review_resumes_the_agent(harness):
    _, pull = await offer_pull(harness, finish_turn, edit_file)
    head = harness.board.pull(pull).head
    await harness.until(has_label(harness, pull, "agent/review"))
    assert harness.board.item(pull).open and harness.board.pull(pull).head == head
    harness.board.review(pull, "Add a test.")
    await harness.until(lambda: len(harness.said(pull, "Finished")) == 2)
    assert len(harness.script.remote["topic"]) == 2 and len(harness.board.pulls) == 1


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"is_from_fork": True}, "does not allow edits by maintainers"),
        ({"branch": "main", "base": "release"}, "default or base branch"),
        ({"branch": "boardmate/main-77"}, "belongs to another item"),
    ],
)
@virtual
async def test_a_branch_that_the_fleet_may_not_write_gets_one_comment_and_no_run(harness, fields, reason):
    _, pull = await offer_pull(harness, edit_file, **fields)
    for _ in range(2):
        await anyio.sleep(100)
        (comment,) = harness.said(pull)
        assert reason in comment.body and not harness.board.item(pull).labels and not harness.script.turns
        harness.board.label(pull, "agent/ready")


@virtual
async def test_neither_an_assignment_nor_an_agent_without_the_repository_takes_a_pull_request(harness):
    await harness.start(repo=True)
    harness.board.apply(pull := open_person_pull(harness), Change(assignees=("bot",)))
    await anyio.sleep(100)
    assert not harness.said(pull)
    await harness.members_by_directory[harness.directory / "fleet1"].stop()
    await harness.start(agents=("DOC",))
    harness.board.label(pull, "agent/ready")
    await anyio.sleep(100)
    assert not harness.said(pull) and not harness.script.turns


@virtual
async def test_offering_the_fleets_own_pull_request_makes_no_second_job(harness):
    harness.script.plan("*", edit_file)
    member, item = await harness.start(SHORT_LEASE, repo=True), harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    harness.board.label(*harness.board.pulls, "agent/ready")
    await anyio.sleep(200)
    assert [job.item_id for job in member.fleet.jobs] == [item] and len(harness.script.turns) == 1


@pytest.mark.parametrize("action", ["close", "merge", "unlabel", "hold"])
@virtual
async def test_unfinished_work_never_reaches_the_persons_branch(harness, action):
    _, pull = await offer_pull(harness, edit_slowly)
    await harness.until(has_running_turns(harness))
    board = harness.board
    actions = {
        "unlabel": lambda _: board.unlabel(pull, "agent/claimed"),
        "hold": lambda _: board.label(pull, "needs feedback"),
    }
    (actions.get(action) or getattr(board, action))(pull)
    await anyio.sleep(300)
    assert list(harness.script.remote["topic"]) == ["parser.py"] and len(harness.board.pulls) == 1
    assert board.item(pull).has("needs feedback") == (action == "hold")


@virtual
async def test_a_question_on_it_is_answered_there(harness):
    _, pull = await offer_pull(harness, ask_person, edit_file)
    await harness.until(has_label(harness, pull, "agent/needs-input"))
    harness.board.say(pull, "1", by="alice")
    await harness.until(has_label(harness, pull, "agent/review"))
    assert not harness.board.item(pull).assignees and "Redis" in harness.script.turns[1].text


@virtual
async def test_a_forbidden_push_holds_it_and_pauses_no_other_item(harness, monkeypatch):
    async def push(workspace, allowed):
        raise PushForbidden("not allowed to push to protected branch topic")

    monkeypatch.setattr(scripted._Workspace, "push", push)
    member, pull = await offer_pull(harness, edit_file)
    await harness.until(lambda: harness.said(pull, "protected branch topic"))
    assert harness.board.item(pull).has("needs feedback") and len(harness.script.turns) == 1
    assert not member.fleet.list_paused_repos()


@pytest.mark.parametrize("is_state_lost", [False, True])
@pytest.mark.parametrize("phase", ["offered", "working", "review"])
@virtual
async def test_it_survives_a_restart_and_a_takeover(harness, phase, is_state_lost):
    harness.script.plan("*", edit_slowly)
    pull = open_person_pull(harness)
    harness.board.say(pull, "An old remark.")
    harness.board.review(pull, "An old review.", anchor=Anchor(thread="t1", path="parser.py", line=1))
    await anyio.sleep(100)
    member = await harness.start(SHORT_LEASE, repo=True)
    if phase != "offered":
        harness.board.label(pull, "agent/ready")
        await harness.until(
            has_running_turns(harness) if phase == "working" else has_label(harness, pull, "agent/review")
        )
    await member.kill()
    if phase == "offered":
        harness.board.label(pull, "agent/ready")
    if is_state_lost:
        member.lose_state()
    await member.start()
    await anyio.sleep(TAKEOVER_TIME)
    assert len(harness.script.turns) == (2 if phase == "working" else 1) and len(harness.said(pull, "Finished")) == 1
    assert "An old review." in harness.script.turns[0].text and list(harness.script.remote) == ["topic"]
    harness.board.say(pull, "One more thing.")
    await harness.until(lambda: len(harness.said(pull, "Finished")) == 2)
    assert len(harness.board.pulls) == 1 and harness.board.item(pull).open


@virtual
async def test_it_is_merged_once_a_person_approves_the_fixed_head(harness):
    member, pull = await offer_pull(harness, edit_file, more='repos.app.merge = "approved"')
    await harness.until(has_label(harness, pull, "agent/review"))
    harness.board.set_check("topic", "unit-tests", "success")
    await anyio.sleep(300)
    assert harness.board.pull(pull).state == "open"
    harness.board.review(pull, "", verdict=Verdict("approved", harness.board.pull(pull).head))
    await harness.until(lambda: not list(member.fleet.jobs) and not harness.board.item(pull).labels)
    assert harness.board.pull(pull).state == "merged" and len(harness.script.turns) == 1


@pytest.mark.parametrize("assignees", [("Alice",), ("alice", "bot"), ("alice", "teammate")])
@virtual
async def test_only_an_assignee_who_is_not_its_author_prevents_the_claim(harness, assignees):
    harness.script.plan("*", ask_person, edit_file)
    await harness.start(repo=True)
    harness.board.apply(pull := open_person_pull(harness), Change(assignees=assignees, add_labels=("agent/ready",)))
    await anyio.sleep(100)
    harness.board.say(pull, "1", by="alice")
    await anyio.sleep(100)
    item = harness.board.item(pull)
    assert item.has("agent/review") == ("teammate" not in assignees) and item.assignees == assignees


@virtual
async def test_its_author_stays_assigned_after_a_self_assignment_during_the_run_and_a_hand_off(harness):
    async def hand_off(turn):
        harness.board.apply(pull, Change(assignees=("alice",)))
        await turn.work(100)
        await turn.call("finish", summary="Over to you.", hand_to="step/review")

    _, pull = await offer_pull(
        harness, hand_off, more='agents.IMP.hands_to = ["step/review"]\nagents.IMP.labels = ["step/fix"]'
    )
    harness.board.label(pull, "step/fix")
    await harness.until(has_label(harness, pull, "step/review"))
    assert harness.board.item(pull).assignees == ("alice",)


@pytest.mark.parametrize(("action", "expected"), [("merge", "Done."), ("close", "Released: ")])
@pytest.mark.parametrize("faster_poll", ["trackers.main.poll_interval", "repos.app.ci_interval"])
@virtual
async def test_the_claim_is_done_only_if_it_was_merged(harness, faster_poll, action, expected):
    more = SLOW_POLLS.replace(f'{faster_poll} = "30s"', f'{faster_poll} = "1s"')
    member, pull = await offer_pull(harness, call_tool("finish", summary="Partly.", resolved=False), more=more)
    await harness.until(has_label(harness, pull, "agent/review"))
    await anyio.sleep(5)
    getattr(harness.board, action)(pull)
    await anyio.sleep(100)
    assert harness.said(pull)[0].body.startswith(expected)
    assert not harness.board.item(pull).labels and not list(member.fleet.jobs)
