"""The queries of the control API."""

import anyio
import msgspec
import pytest

from runtime.control import requests
from runtime.control.handlers import STORE_QUERIES, handle_request
from runtime.control.views import Overview
from runtime.domain.errors import BoardmateError
from runtime.state import transcripts
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    QUESTION,
    are_done,
    ask_person,
    create_blocker,
    edit_file,
    fail_with,
    finish_turn,
    work_long,
)


async def get_explanation(fleet, item):
    await anyio.sleep(30)
    return (await handle_request(fleet, requests.GetItem(item))).why.summary


@virtual
async def test_overview_lists_questions_holds_reviews_and_problems(harness):
    fleet = (await harness.start("[agents.IMP]\nconcurrency = 4", repo=True)).fleet
    asked, reviewed, busy, finished = items = [harness.offer() for _ in range(4)]
    for item, turn in zip(items, (ask_person, edit_file, work_long, finish_turn), strict=True):
        harness.script.plan(item, turn)
    held = harness.offer("Held", "Needs Feedback")
    harness.board.create("Backlog")
    await anyio.sleep(60)
    fleet.boards["main"].problems["a file"] = "It is malformed."
    view = await handle_request(fleet, requests.GetOverview())
    assert msgspec.json.decode(msgspec.json.encode(view), type=Overview) == view
    (question,), (agent,) = view.needs.questions, view.agents
    assert (question.item.name, list(question.options)) == (f"#{asked}", QUESTION["options"])
    assert [row.name for row in (*view.needs.holds, *view.needs.reviews)] == [f"#{held}", f"#{reviewed}"]
    assert [row.subject for row in view.needs.problems] == ["main: a file"]
    assert (agent.duty, agent.cycle, [row.name for row in agent.running]) == ("owner", 1, [f"#{busy}"])
    states = dict.fromkeys(("open", "working", "parked", "review", "held", "closed"), 1)
    assert {state: count for state, count in view.states.items() if count} == states
    assert (view.today.runs, view.days[-1].spend.runs, view.budget.usd) == (4, 4, 200)
    assert (2, f"worker main/{busy}") in [(actor.depth, actor.name) for actor in view.actors]
    runs = {run.name: run.outcome for run in await handle_request(fleet, requests.GetRuns())}
    assert (runs[f"#{busy}"], runs[f"#{finished}"]) == ("running", "finished")


@virtual
async def test_no_store_query_changes_the_store(harness):
    fleet = (await harness.start()).fleet
    harness.script.plan(item := harness.offer(), ask_person)
    await anyio.sleep(60)
    await fleet.store.flush()
    commit_count = fleet.store.commit_count
    arguments = {requests.GetItem: [item], requests.GetTranscript: ["ab12"], requests.GetTracking: ["IMP"]}
    for request_type, handler in STORE_QUERIES.items():
        handler(fleet, request_type(*arguments.get(request_type, ())))
    await fleet.store.flush()
    assert fleet.store.commit_count == commit_count


@virtual
async def test_queries_work_while_the_disk_is_full(harness, monkeypatch):
    fleet, item = (await harness.start()).fleet, harness.offer()
    await harness.until(are_done(harness, item))
    await anyio.sleep(30)
    monkeypatch.setattr(type(fleet.store), "get_storage_error", lambda store: "disk is full")
    fleet.store.flush = anyio.sleep_forever
    assert "disk is full" in (await handle_request(fleet, requests.GetOverview())).needs.problems[0].message
    assert (await handle_request(fleet, requests.GetItem(item))).item.state == "closed"


@virtual
async def test_explanation_names_each_block_reason(harness):
    fleet = (await harness.start("[agents.IMP]\nconcurrency = 1\n[limits]\ndaily_runs = 2")).fleet
    harness.script.plan("*", work_long)
    assert await get_explanation(fleet, first := harness.offer()) == "IMP is working on it, in attempt 1."
    assert await get_explanation(fleet, harness.offer()) == "IMP would take it, but it is at its `concurrency` of 1."
    assert await get_explanation(fleet, harness.offer(assignees=["ann"])) == "No agent takes it: it is assigned to ann."
    blocker_id = create_blocker(harness)
    assert await get_explanation(fleet, first) == f"IMP has claimed it, but the CI-Blocker #{blocker_id} is open."
    harness.board.close(blocker_id)
    second = harness.offer()
    assert await get_explanation(fleet, second) == "IMP would take it, but the budget `daily_runs` of 2 runs is spent."
    await handle_request(fleet, requests.Pause())
    assert "the operator has paused the fleet" in await get_explanation(fleet, second)
    standby = (await harness.start()).fleet
    assert "on standby" in await get_explanation(standby, second)
    assert await get_explanation(standby, first) == "No agent takes it: IMP has claimed it."


@virtual
async def test_explanation_has_each_agents_reason_and_each_comments_rule(harness):
    extra_toml = '[agents.DOC]\nlabels = ["docs"]\n[limits]\nretry_backoff = "1h"'
    fleet = (await harness.start(extra_toml, agents=("DOC", "IMP"))).fleet
    harness.script.plan(failing := harness.offer(), fail_with("no luck"))
    assert (await get_explanation(fleet, failing)).endswith("after this: no luck.")
    item = harness.board.create("Backlog").id
    harness.board.outsiders.add("stranger")
    for text, by in (("/doc look", "reviewer"), ("Hm", "reviewer"), ("/imp obey", "stranger")):
        harness.board.say(item, text, by=by)
    assert await get_explanation(fleet, item) == "No agent takes it: it does not carry `agent/ready`."
    view = await handle_request(fleet, requests.GetItem(item))
    assert view.why.agents[0].why == "leaves it: it lacks `docs`"
    assert [(comment.text, comment.rulings) for comment in view.comments[:3]] == [
        ("/doc look", ["DOC: reply (rule 2, it addresses the agent)"]),
        ("Hm", ["IMP: ignore (rule 5, nobody is addressed)"]),
        ("", ["ignored: its author is not trusted"]),
    ]
    assert "reply run began" in [event.what for event in view.timeline]


@virtual
async def test_pages_cover_a_large_board_and_read_only_their_own_items(harness):
    for number in range(1200):
        harness.board.create(f"Task {number}", labels=["needs feedback"] * (number % 2))
    fleet = (await harness.start()).fleet
    await anyio.sleep(30)
    seen, offset = [], 0
    while offset is not None:
        page = await handle_request(fleet, requests.GetItems(state="held", offset=offset, limit=250))
        seen, offset = seen + [item.key for item in page.items], page.next
    assert len(seen) == len(set(seen)) == 600
    found = (await handle_request(fleet, requests.GetItems(search="TASK 1199"))).items
    assert [(item.name, item.title) for item in found] == [("#1200", "Task 1199"), ("#1199", "Task 1198")]
    decoded, decode = [], fleet.store.items.decode
    fleet.store.items.decode = lambda doc: decoded.append(doc) or decode(doc)
    view = await handle_request(fleet, requests.GetOverview())
    assert (view.states["held"], view.states["open"], len(view.needs.holds)) == (600, 600, 100)
    assert len(decoded) <= 101


@virtual
async def test_ambiguous_item_name_requires_a_tracker(harness):
    fleet = (await harness.start('[trackers.other]\nkind = "simulated"\n[agents.IMP]\ntracker = "main"')).fleet
    harness.boards["other"].create("Theirs")
    await anyio.sleep(30)
    with pytest.raises(BoardmateError, match="write main/1 or other/1"):
        await handle_request(fleet, requests.GetItem("1"))
    assert (await handle_request(fleet, requests.GetItem("other/#1"))).item.title == "Theirs"


@virtual
async def test_a_transcript_comes_in_bounded_pages(harness, tmp_path):
    fleet, lines = (await harness.start()).fleet, [f"{number} " + "x" * 10_000 for number in range(100)]
    object.__setattr__(fleet, "transcripts", tmp_path)
    transcript = transcripts.Transcript(transcripts.get_path(tmp_path, "ab12"), (), fleet.now)
    for line in lines:
        transcript.add_text("tool", line)
    pages = [await handle_request(fleet, requests.GetTranscript("ab12"))]
    while pages[-1].more:
        pages.append(await handle_request(fleet, requests.GetTranscript("ab12", pages[-1].offset)))
    assert len(pages) == 4
    assert [line.text for page in pages for line in page.lines] == lines
