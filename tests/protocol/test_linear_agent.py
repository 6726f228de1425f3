"""A whole fleet as a Linear app, on the virtual clock: delegation, agent sessions and the trust rule."""

import anyio
import msgspec
import pytest

from runtime.control import actions, requests
from runtime.testing.harness import virtual
from runtime.testing.scripted import Turn
from tests.protocol.agent_scripts import edit_file
from tests.protocol.plans import propose
from tests.protocol.test_repo_routing import SITE, create_forge, list_pull_repositories
from tests.support.fakes.linear import LABELS
from tests.support.fakes.linear.agents import CLIENT_SECRET
from tests.support.fakes.linear.clients import create_driver

QUESTION = "Which database shall it be?"
FORGE = {
    "agents": {"IMP": {"tracker": "main"}},
    "trackers": {"code": {"kind": "simulated", "reviewer": "reviewer", "tools": []}},
    "repos": {"app": {"url": "https://git.example.org/acme/app.git", "forge": "code"}},
}


async def start_app(harness, monkeypatch, tables=None):
    linear, tables = create_driver(monkeypatch, now=harness.now), tables or {}
    linear.install_app()
    linear.workspace.creation_window = 0
    tables = tables | {"trackers": {"main": linear.tracker, **tables.get("trackers", {})}}
    member = harness.create_member(msgspec.toml.encode(tables).decode(), agents=tuple(tables.get("agents", ["IMP"])))
    await member.start()
    await harness.until(lambda: member.fleet.leadership.is_owner("IMP"))
    return linear, member


def create_issue(harness, linear, *turns, labels=(), **fields):
    issue = linear.create_issue("Work", *labels, **fields)
    harness.script.plan(issue["identifier"], *(turns or [Turn.finish]))
    return issue


def list_types(linear, session):
    return [kind for kind, _ in linear.list_activities(session) if kind not in ("thought", "action")]


def has_label(issue, name):
    return any(label["name"] == name for label in issue["labels"].source())


def count_text(linear, text):
    contents = [row["content"].get("body", "") for row in linear.workspace.find_rows("AgentActivity")]
    return sum(text in body for body in (*contents, *(row["body"] for row in linear.workspace.find_rows("Comment"))))


async def ask_question(turn):
    await turn.call("ask", question=QUESTION, options=["SQLite", "PostgreSQL"])


async def work_forever(turn):
    await turn.work(10_000)


@virtual
async def test_delegated_work_shows_in_its_session_and_nothing_repeats_after_a_restart(harness, monkeypatch):
    async def think_and_ask(turn):
        for chunk in ("The key is ", CLIENT_SECRET[:9], CLIENT_SECRET[9:]):
            turn.listener.said("thought", chunk)
        turn.listener.said("tool", "Read schema.sql")
        await turn.work(5)
        await ask_question(turn)

    linear, member = await start_app(harness, monkeypatch, FORGE)
    teammate = linear.workspace.add_user("tom")
    issue = create_issue(harness, linear, think_and_ask, edit_file, assigneeId=teammate["id"])
    session = linear.delegate_issue(issue["id"])
    await harness.until(lambda: linear.list_activities(session), within=10.5)
    await harness.until(lambda: session["status"] == "awaitingInput")
    *thoughts, (_, pointer) = linear.list_activities(session)
    assert [text for _, text in thoughts] == [
        "Looking at this.",
        "Working on this.",
        "The key is ***",
        "Read schema.sql",
    ]
    assert f"[my question]({issue['url']}" in pointer

    for loses_state in (False, True):
        await member.stop()
        if loses_state:
            member.lose_state()
        await member.start()
        await anyio.sleep(30)
    assert len(linear.list_activities(session)) == 5

    linear.send_prompt(session, "2", has_comment=False)
    await harness.until(lambda: session["status"] == "complete")
    assert "PostgreSQL" in harness.script.turns[-1].text
    assert session["externalUrls"][0]["url"] in linear.list_activities(session)[-1][1]
    assert list_types(linear, session) == ["elicitation", "response"]
    assert (count_text(linear, QUESTION), len(linear.workspace.find_rows("AgentSession"))) == (1, 1)
    assert not any(row["toAssignee"] for row in linear.workspace.find_rows("IssueHistory"))
    assert issue["assignee"] is teammate and not linear.violations


@pytest.mark.parametrize("moment", ["working", "parked", "stopped"])
@virtual
async def test_removing_the_delegate_releases_the_item(harness, monkeypatch, moment):
    linear, member = await start_app(harness, monkeypatch)
    issue = create_issue(harness, linear, work_forever if moment == "working" else ask_question)
    session = linear.delegate_issue(issue["id"])
    await harness.until(lambda: harness.script.turns)
    await anyio.sleep(3)
    if moment == "stopped":
        await member.stop()
        member.lose_state()
    linear.edit_issue(issue["id"], delegateId=None)
    if moment == "stopped":
        await member.start()
    await harness.until(lambda: not issue["labelIds"], within=60)
    await anyio.sleep(20)
    assert [turn.running for turn in harness.script.turns] == [False] and issue["assignee"] is linear.person
    assert moment == "stopped" or session["status"] == "complete"


@virtual
async def test_guests_integrations_and_asks_offer_nothing(harness, monkeypatch):
    linear, member = await start_app(harness, monkeypatch)
    guest, ready = linear.workspace.add_user("gus", guest=True), [linear.ensure_label(LABELS.ready)]
    delegated, labelled, automated, foreign = (create_issue(harness, linear) for _ in range(4))
    session = linear.delegate_issue(delegated["id"], by=guest)
    linear.workspace.update_issue(guest, labelled, addedLabelIds=ready)
    linear.workspace.update_issue(None, automated, bot={"type": "workflow"}, addedLabelIds=ready)
    linear.edit_issue(foreign["id"], addedLabelIds=ready, delegateId=linear.workspace.add_user("other", app=True)["id"])
    create_issue(harness, linear, labels=[LABELS.ready], author=guest)
    create_issue(harness, linear, labels=[LABELS.ready])["asksExternalUserRequester"] = {"name": "rita"}
    taken = create_issue(harness, linear, labels=[LABELS.ready], assigneeId=linear.workspace.add_user("tom")["id"])
    linear.delegate_issue(taken["id"], by=guest)
    await anyio.sleep(50)
    assert not harness.script.turns and not linear.list_activities(session)
    assert "gus" in [each.account for each in member.fleet.boards["main"].ignored_members.list_reported()]

    linear.edit_issue(delegated["id"], delegateId=None)
    linear.delegate_issue(delegated["id"])
    await harness.until(lambda: linear.is_done(delegated["id"]), within=60)


@virtual
async def test_a_repo_label_counts_only_from_a_member(harness, monkeypatch):
    forge, repos = create_forge(harness), {"all": {"forge": "code", "watch_ci": False}}
    linear, _ = await start_app(harness, monkeypatch, FORGE | {"repos": repos})
    guest, label = linear.workspace.add_user("gus", guest=True), linear.ensure_label("repo:site")
    issues = [linear.create_issue("Work", LABELS.ready) for _ in range(2)]
    for person, issue in zip((guest, linear.person), issues, strict=True):
        linear.workspace.update_issue(person, issue, addedLabelIds=[label])
    await harness.until(lambda: has_label(issues[0], LABELS.needs_input) and has_label(issues[1], LABELS.review))
    assert list_pull_repositories(forge) == [SITE]


@virtual
async def test_the_stop_signal_holds_the_item_until_a_trusted_person_lifts_that(harness, monkeypatch):
    linear, _ = await start_app(harness, monkeypatch)
    issue = create_issue(harness, linear, work_forever, Turn.finish, labels=[LABELS.ready])
    (turn,) = await harness.until(lambda: harness.script.turns)
    (session,) = await harness.until(lambda: linear.workspace.find_rows("AgentSession"))
    linear.send_prompt(session, "Stop", signal="stop")
    await harness.until(lambda: not turn.running, within=11)
    await harness.until(lambda: session["status"] == "error", within=5)
    guest = linear.workspace.add_user("gus", guest=True)
    linear.workspace.update_issue(guest, issue, removedLabelIds=[linear.ensure_label(LABELS.hold)])
    await anyio.sleep(30)
    assert has_label(issue, LABELS.hold) and len(harness.script.turns) == 1
    linear.release_item(issue["id"])
    await harness.until(lambda: session["status"] == "complete")
    assert list_types(linear, session) == ["error", "response"]
    assert count_text(linear, f"Finished {issue['identifier']}.") == 1


@virtual
async def test_a_stop_signal_outlasts_a_takeover_by_the_standby(harness, monkeypatch):
    linear, leader = await start_app(harness, monkeypatch)
    await harness.start(msgspec.toml.encode({"trackers": {"main": linear.tracker}}).decode())
    issue = create_issue(harness, linear, work_forever)
    session = linear.delegate_issue(issue["id"])
    await harness.until(lambda: harness.script.turns)
    await leader.kill()
    linear.send_prompt(session, "Stop", signal="stop")
    await harness.until(lambda: has_label(issue, LABELS.hold), within=15)
    assert [text for _, text in linear.list_activities(session)].count("Looking at this.") == 1


@virtual
async def test_a_mention_and_a_follow_up_get_replies_and_a_stop_cancels_one(harness, monkeypatch):
    linear, _ = await start_app(harness, monkeypatch)
    replies = (lambda turn: turn.finish("Because."), lambda turn: turn.finish("Quite."), work_forever)
    issue = create_issue(harness, linear, *replies)
    session = linear.mention_app(issue["id"], "why?")
    await harness.until(lambda: session["status"] == "complete")
    linear.send_prompt(session, "Are you sure?")
    await harness.until(lambda: session["status"] == "complete")
    assert (count_text(linear, "Because."), count_text(linear, "Quite.")) == (1, 1)
    linear.send_prompt(session, "Think harder.")
    await harness.until(lambda: len(harness.script.turns) == 3)
    linear.send_prompt(session, "Stop", signal="stop")
    await anyio.sleep(40)
    assert [turn.running for turn in harness.script.turns] == [False] * 3 and not issue["labelIds"]
    assert list_types(linear, session) == ["response"] * 3 and linear.list_activities(session)[-1][1] == "Stopped."


@virtual
async def test_a_session_says_why_its_item_is_not_taken_and_cancel_removes_the_delegate(harness, monkeypatch):
    linear, member = await start_app(harness, monkeypatch)
    issue, blocker = create_issue(harness, linear), linear.create_issue("First")
    linear.workspace.add_relation(issueId=blocker["id"], relatedIssueId=issue["id"], type="blocks")
    session = linear.delegate_issue(issue["id"])
    await harness.until(lambda: session["status"] == "complete", within=40)
    assert f"blocked by {blocker['identifier']}" in linear.list_activities(session)[-1][1]
    await actions.cancel_item(member.fleet, requests.Cancel(item=issue["identifier"]))
    assert (issue["delegate"], issue["assignee"]) == (None, linear.person)


@virtual
async def test_the_session_shows_an_approved_plan(harness, monkeypatch):
    linear, _ = await start_app(harness, monkeypatch)
    issue = create_issue(harness, linear, propose())
    session = linear.delegate_issue(issue["id"])
    await harness.until(lambda: session["status"] == "awaitingInput")
    linear.send_prompt(session, "Approve the plan")
    await harness.until(lambda: linear.is_done(issue["id"]))
    await anyio.sleep(5)
    assert session["plan"] == [{"content": title, "status": "completed"} for title in ("Part: schema", "Part: API")]
    assert list_types(linear, session) == ["elicitation", "response"] and not linear.violations


@virtual
async def test_a_hand_off_keeps_the_assignee_and_the_delegate(harness, monkeypatch):
    agents = {"IMP": {"labels": ["build"], "hands_to": ["test"]}, "QA": {"labels": ["test"]}}
    linear, _ = await start_app(harness, monkeypatch, {"agents": agents})
    hand_on = lambda turn: turn.call("finish", summary="Built.", hand_to="test")  # noqa: E731
    issue = create_issue(harness, linear, hand_on, Turn.finish, labels=["build"])
    session = linear.delegate_issue(issue["id"])
    await harness.until(lambda: linear.is_done(issue["id"]) and session["status"] == "complete")
    assert [turn.prefix for turn in harness.script.turns] == ["IMP", "QA"]
    assert (issue["assignee"], issue["delegate"]) == (linear.person, linear.bot)


@pytest.mark.parametrize("error_type", ["internal error", "forbidden"])
@virtual
async def test_failing_activities_do_not_affect_the_work(harness, monkeypatch, error_type):
    linear, member = await start_app(harness, monkeypatch)
    reply = {"errors": [{"message": "No", "extensions": {"type": error_type}}]}
    linear.server.inject_fault("POST", "PostActivity", 200, reply, times=1000)
    issue = create_issue(harness, linear)
    linear.delegate_issue(issue["id"])
    await harness.until(lambda: linear.is_done(issue["id"]), within=20)
    await anyio.sleep(60)
    assert sum(request.path == "PostActivity" for request in linear.requests) <= 6
    assert ("agent sessions" in member.fleet.boards["main"].problems) == (error_type == "forbidden")


@virtual
async def test_progress_is_bounded_in_rate_and_size_however_many_agents_run(harness, monkeypatch):
    async def call_tools(turn):
        while True:
            turn.listener.said("message", "word " * 1000)
            turn.listener.said("tool", "grep " * 1000)
            await anyio.sleep(0.5)

    linear, _ = await start_app(harness, monkeypatch, {"agents": {"IMP": {}, "B": {}, "C": {}}})
    sessions = [linear.delegate_issue(create_issue(harness, linear, call_tools)["id"]) for _ in range(3)]
    await anyio.sleep(70)
    progress = [[text for _, text in linear.list_activities(each) if text[:4] in ("word", "grep")] for each in sessions]
    assert all(progress) and sum(map(len, progress)) <= 70 / 5
    assert max(len(text) for texts in progress for text in texts) <= 1000
