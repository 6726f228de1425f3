"""Search, timelines, outcomes, hold reasons, agents' activity and the end of a fix item, below the browser."""

import socket
import sqlite3
import unicodedata

import anyio
import msgspec
import pytest

from runtime.cli import client
from runtime.control import requests
from runtime.control.handlers import handle_request
from runtime.domain.errors import BoardmateError
from runtime.domain.model.items import Item
from runtime.domain.model.mirror import Entry
from runtime.state import transcripts
from runtime.state.store.database import apply_migrations, list_migrations
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, edit_file, has_running_turns, work_long


async def search_titles(fleet, search, **fields):
    return [row.title for row in (await handle_request(fleet, requests.GetItems(search=search, **fields))).items]


async def get_detail(fleet, item):
    await anyio.sleep(30)
    return await handle_request(fleet, requests.GetItem(item))


@virtual
async def test_search_folds_text_and_takes_words_in_any_order(harness):
    fleet = (await harness.start()).fleet
    decomposed = unicodedata.normalize("NFD", "Größe ändern")
    for title in ("Überweisung prüfen", decomposed, "Fix the login page", "100% of a_b", "Привет"):
        harness.board.create(title)
    await anyio.sleep(30)
    expected = {
        "Überweisung prüfen": ["überweisung", unicodedata.normalize("NFD", "ÜBERWEISUNG"), "prufen uber"],
        decomposed: ["GRÖSSE", "größe ÄNDERN"],
        "Fix the login page": [" PAGE  login ", "login fix page"],
        "100% of a_b": ["%", "_"],
        "Привет": ["привет"],
    }
    for title, searches in expected.items():
        for search in searches:
            assert await search_titles(fleet, search) == [title], search
    assert await search_titles(fleet, "login logout") == []


@virtual
async def test_search_includes_closed_items_and_puts_the_named_one_first(harness):
    fleet = (await harness.start()).fleet
    item = harness.board.create("Old").id
    await anyio.sleep(30)
    harness.board.close(item)
    await anyio.sleep(30)
    harness.board.create(f"Follow-up to {item}")
    await anyio.sleep(30)
    assert await search_titles(fleet, f"#{item}") == ["Old", f"Follow-up to {item}"]
    assert await search_titles(fleet, f"main/{item}") == ["Old"]
    assert await search_titles(fleet, item, state="open") == await search_titles(fleet, " ") == [f"Follow-up to {item}"]


def test_migration_folds_stored_titles():
    connection = sqlite3.connect(":memory:", isolation_level=None)
    apply_migrations(connection, list_migrations()[:1])
    for number, title in enumerate(("Straße", "Plain")):
        item = Item(id=str(number), identifier=str(number), title=title, state="Todo", state_type="unstarted")
        document = msgspec.json.encode(Entry(tracker="main", item=item)).decode()
        connection.execute("INSERT INTO items VALUES (?, '', ?)", (f"main/{number}", document))
    apply_migrations(connection, list_migrations())
    documents = connection.execute("SELECT doc FROM items ORDER BY grp").fetchall()
    connection.close()
    assert [msgspec.json.decode(document, type=Entry).search_text for (document,) in documents] == ["0 strasse", ""]


@pytest.mark.parametrize("skew", [-600, 0, 600])
@virtual
async def test_timeline_has_the_true_order_whatever_the_clocks(harness, skew):
    async def finish_slowly(turn):
        await anyio.sleep(20)
        await turn.finish()

    harness.board.now = lambda: float(int(harness.now()))
    member = harness.create_member()
    member.skew = skew
    fleet = (await member.start()).fleet
    harness.script.plan("*", finish_slowly)
    await harness.until(are_done(harness, item := harness.offer()))
    await anyio.sleep(10)
    harness.board.say(item, "Thanks")
    view = await get_detail(fleet, item)
    entries = [(event.at, event.what) for event in view.timeline] + [(row.at, row.text) for row in view.comments]
    order = [text for _, text in sorted(entries, key=lambda entry: entry[0])]
    expected = ["work run began", "run ended: finished", "Done.", "Thanks"]
    assert [text for text in order if text in expected] == expected
    assert (view.item.resolution, view.why.summary) == ("completed", "It is done.")


@virtual
async def test_cancelled_item_is_not_done_and_the_action_precedes_its_effect(harness):
    fleet = (await harness.start()).fleet
    harness.script.plan(item := harness.offer(), work_long)
    await harness.until(has_running_turns(harness))
    await handle_request(fleet, requests.Cancel(item, close=True))
    view = await get_detail(fleet, item)
    assert (view.item.resolution, view.why.summary) == ("canceled", "It was cancelled.")
    times = {event.what: event.at for event in view.timeline}
    assert times["operator"] <= times["released"]


@pytest.mark.parametrize("is_claimed", [False, True])
@virtual
async def test_hold_shows_its_own_reason_only(harness, is_claimed):
    fleet = (await harness.start()).fleet
    harness.script.plan("*", work_long)
    item = harness.offer() if is_claimed else harness.board.create("Later").id
    await anyio.sleep(30)
    await handle_request(fleet, requests.Hold(item, "Ask finance"))
    assert "Ask finance" in (await get_detail(fleet, item)).why.summary
    assert [row.reason for row in (await handle_request(fleet, requests.GetOverview())).needs.holds] == ["Ask finance"]
    await handle_request(fleet, requests.Release(item))
    await handle_request(fleet, requests.Hold(item))
    view = await get_detail(fleet, item)
    assert view.item.state == "held"
    assert "Ask finance" not in view.why.summary + view.item.reason


@virtual
async def test_reply_runs_and_scheduled_runs_are_activity(harness):
    fleet = (await harness.start('[agents.OPS]\nschedule = "* * * * *"', agents=("IMP", "OPS"))).fleet
    harness.script.plan("*", work_long)
    harness.board.say(item := harness.board.create("Later").id, "/imp what do you think?")
    await anyio.sleep(60)
    assert (await get_detail(fleet, item)).why.summary.endswith("IMP is replying to a comment on it.")
    agents = (await handle_request(fleet, requests.GetOverview())).agents
    assert [[(run.kind, run.name) for run in agent.other_runs] for agent in agents] == [
        [("reply", f"#{item}")],
        [("scheduled", "")],
    ]


@pytest.mark.parametrize(
    ("table", "subject", "text"),
    [("agents.IMP.limits", "agent IMP", "IMP's own budget `daily_runs`"), ("limits", "budget", "The whole fleet")],
)
@virtual
async def test_spent_budget_names_its_owner(harness, table, subject, text):
    fleet = (await harness.start(f"[{table}]\ndaily_runs = 1")).fleet
    await harness.until(are_done(harness, harness.offer()))
    (problem,) = (await handle_request(fleet, requests.GetOverview())).needs.problems
    assert (problem.subject, problem.message[: len(text)]) == (subject, text)


@virtual
async def test_blockers_are_listed_but_not_removable_on_another_tracker(harness):
    fleet = (await harness.start()).fleet
    blocker, item = harness.board.create("First").id, harness.board.create("Second").id
    await fleet.boards["main"].client.link(item, "blocked-by", blocker)
    harness.board.label(item, "agent/ready")
    (row,) = (await get_detail(fleet, item)).blocked_by
    assert (row.item.title, row.status, row.is_removable) == ("First", "open", False)
    with pytest.raises(BoardmateError, match="on its own tracker"):
        await handle_request(fleet, requests.Unblock(item, blocker))


async def raise_blocker(harness, fleet):
    """Return the ids of a new CI-Blocker and of its fix."""
    blocker = (await handle_request(fleet, requests.Announce("Red", "CI-Blocker"))).key.removeprefix("main/")
    (fix,) = await harness.until(lambda: harness.board.find("Fix: Red"))
    await anyio.sleep(30)
    return blocker, fix.id


@pytest.mark.parametrize("closer", ["dashboard", "tracker", "while stopped", "with lost state", "another fleet"])
@virtual
async def test_closing_a_blocker_cancels_its_fix_once(harness, closer):
    member = await harness.start()
    harness.script.plan("*", work_long)
    blocker, fix = await raise_blocker(harness, member.fleet)
    if closer == "another fleet":
        other = await harness.start(agents=("OPS",))
        await anyio.sleep(30)
        await handle_request(other.fleet, requests.CloseAnnouncement(blocker))
    elif closer == "dashboard":
        await handle_request(member.fleet, requests.CloseAnnouncement(blocker))
    elif closer == "tracker":
        harness.board.close(blocker)
    else:
        await member.stop()
        harness.board.close(blocker)
        if closer == "with lost state":
            member.lose_state()
        await member.start()
    await harness.until(lambda: harness.board.item(fix).state_type == "canceled", within=3600)
    await anyio.sleep(30)
    assert not has_running_turns(harness)()
    harness.board.edit(fix, state="open", state_type="unstarted")  # a person's reopening stands
    await anyio.sleep(120)
    assert harness.board.item(fix).open
    assert len(harness.said(fix, "no longer needed")) == 1


@virtual
async def test_closing_a_blocker_leaves_a_published_fix(harness):
    fleet = (await harness.start(repo=True)).fleet
    harness.script.plan("*", edit_file)
    blocker, fix = await raise_blocker(harness, fleet)
    await harness.until(lambda: harness.board.item(fix).has("agent/review"))
    harness.board.close(blocker)
    await anyio.sleep(120)
    assert harness.board.item(fix).open
    assert not harness.said(fix, "no longer needed")


@virtual
async def test_deleting_a_blocker_cancels_its_fix(harness):
    fleet = (await harness.start()).fleet
    harness.script.plan("*", work_long)
    blocker, fix = await raise_blocker(harness, fleet)
    harness.board.delete(blocker)
    await fleet.boards["main"].fetch([blocker])
    await harness.until(lambda: harness.board.item(fix).state_type == "canceled", within=30)


@virtual
async def test_agent_that_closes_its_own_blocker_finishes_the_fix(harness):
    async def close_then_finish(turn):
        await turn.call("close_announcement", item=harness.board.find("Announce: Red")[0].id, reason="Fixed.")
        await anyio.sleep(30)
        await turn.finish()

    fleet = (await harness.start()).fleet
    harness.script.plan("*", close_then_finish)
    await handle_request(fleet, requests.Announce("Red", "CI-Blocker", prefix="IMP"))
    (fix,) = await harness.until(lambda: harness.board.find("Fix: Red"))
    await anyio.sleep(20)
    assert not harness.board.find("Announce: Red")[0].open
    await harness.until(lambda: not harness.board.item(fix.id).open)
    assert harness.board.item(fix.id).state_type == "completed"


def test_status_gives_up_on_a_fleet_that_hangs(monkeypatch, tmp_path):
    monkeypatch.setattr(client, "STATUS_TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as server:
        found = f"http://127.0.0.1:{server.getsockname()[1]}", "token"
        monkeypatch.setattr(client.FleetClient, "find_running_fleet", lambda self: found)
        with pytest.raises(BoardmateError, match="it is hung, or still starting"):
            client.FleetClient(tmp_path / "fleet.toml").send_request(requests.GetOverview(), object)


@virtual
async def test_held_fix_is_cancelled_only_after_its_release(harness):
    fleet = (await harness.start()).fleet
    harness.script.plan("*", work_long)
    blocker, fix = await raise_blocker(harness, fleet)
    await handle_request(fleet, requests.Hold(fix))
    harness.board.close(blocker)
    await anyio.sleep(120)
    assert harness.board.item(fix).open
    await handle_request(fleet, requests.Release(fix))
    await harness.until(lambda: harness.board.item(fix).state_type == "canceled", within=30)


@pytest.mark.parametrize(
    ("content", "line_count", "max_bytes", "expected"),
    [(b"", 2, 99, 0), (b"a\nb\nc\n", 2, 99, 2), (b"a\nb\nc", 1, 99, 2), (b"a\nb\n", 5, 99, 0), (b"a\nbbb\n", 5, 2, 2)],
)
def test_tail_offset_starts_a_complete_line(tmp_path, content, line_count, max_bytes, expected):
    (path := tmp_path / "run.jsonl").write_bytes(content)
    assert transcripts.find_tail_offset(path, line_count, max_bytes) == expected
