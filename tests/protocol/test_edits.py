"""An edit to the title or description is treated like a new comment."""

import anyio
import pytest
from msgspec.structs import replace

from runtime.domain.errors import Unavailable
from runtime.domain.model.items import Change
from runtime.domain.ports.executor import TurnEnd
from runtime.domain.ports.tracker import Traits
from runtime.testing import scripted
from runtime.testing.clock import run_on_virtual_clock
from runtime.testing.harness import open_harness, virtual
from tests.protocol.agent_scripts import (
    are_done,
    ask_person,
    edit_file,
    fail_with,
    finish_turn,
    has_label,
    has_running_turns,
    list_summaries,
    work_long,
)


async def finish_twice(turn):
    await turn.work(100)
    if (await turn.finish())["status"] == "refused":
        await turn.finish()


async def start_item(harness, *turns, **fields):
    harness.script.plan("*", *turns)
    member = await harness.start()
    item = harness.offer(body="Use tabs.", **fields)
    await harness.until(harness.script.prompts)
    return member, item


@pytest.mark.parametrize("field", ["title", "body"])
@virtual
async def test_finish_is_refused_with_the_unread_edit(harness, field):
    _, item = await start_item(harness, finish_twice)
    harness.board.edit(item, **{field: "Use spaces."})
    await harness.until(are_done(harness, item))
    (turn,) = harness.script.turns
    assert [result["status"] for result in turn.results] == ["refused", "finished"]
    assert turn.results[0]["item"][field] == "Use spaces."


@virtual
async def test_an_edit_that_addresses_the_agent_interrupts_its_turn(harness):
    _, item = await start_item(harness, work_long, finish_turn)
    harness.board.edit(item, body="/imp use spaces.")
    await harness.until(are_done(harness, item), within=120)
    assert "/imp use spaces." in harness.script.turns[1].text


@virtual
async def test_an_agent_that_finishes_by_exiting_is_run_again_uncharged(harness, monkeypatch):
    prompt = scripted._Session.prompt

    async def prompt_as_command(session, text):
        await prompt(session, text)
        session.remembers = False
        return TurnEnd("finished", "Done.")

    monkeypatch.setattr(scripted._Session, "prompt", prompt_as_command)
    member, item = await start_item(harness, lambda turn: turn.work(100))
    harness.board.edit(item, body="Use spaces.")
    await harness.until(are_done(harness, item))
    assert ["Use spaces." in turn.text for turn in harness.script.turns] == [False, True]
    assert member.fleet.budgets.get_daily_spend().runs == 1


@virtual
async def test_an_edit_is_repeated_until_a_run_that_read_it_succeeds(harness):
    _, item = await start_item(harness, lambda turn: turn.work(100), fail_with("no connection"), finish_turn)
    harness.board.edit(item, body="Use spaces.")
    await harness.until(are_done(harness, item))
    assert ["Use spaces." in turn.text for turn in harness.script.turns] == [False, True, True]


@pytest.mark.parametrize("has_changes", [False, True])
@pytest.mark.parametrize("has_outage", [False, True])
@virtual
async def test_an_edit_that_no_poll_has_seen_at_finish_stops_publishing(harness, has_changes, has_outage):
    async def finish_then_edit(turn):
        await (edit_file if has_changes else finish_turn)(turn)
        harness.down = has_outage
        harness.board.edit(turn.item, body="Use spaces.")

    harness.script.plan("*", finish_then_edit, finish_turn)
    await harness.start(repo=True)
    item = harness.offer(body="Use tabs.")
    await anyio.sleep(100)
    harness.down = False
    await harness.until(has_label(harness, item, "agent/review") if has_changes else are_done(harness, item))
    assert ["Use spaces." in turn.text for turn in harness.script.turns] == [False, True]
    assert len(list_summaries(harness, item)) == 1


@pytest.mark.parametrize(("has_exact_feed", "has_outage"), [(True, False), (True, True), (False, False)])
def test_items_that_finish_together_share_a_poll_that_finds_their_edits(has_exact_feed, has_outage):
    async def run_items():
        verbs = []

        async def record_verb(verb):
            verbs.append(verb)

        async def finish_then_edit(turn):
            await turn.work(100 - anyio.current_time() % 100)
            await finish_turn(turn)
            member.request_hook, harness.down = record_verb, has_outage
            harness.board.edit(turn.item, body="Use spaces.")

        async def finish_later(turn):
            await turn.work(50)
            await finish_turn(turn)

        async with open_harness(traits=Traits(settle=1, has_exact_feed=has_exact_feed)) as harness:
            harness.script.plan("*", finish_then_edit, finish_later)
            member = await harness.start("concurrency = 8\n[agents.IMP]\nconcurrency = 8")
            items = [harness.offer(body="Use tabs.") for _ in range(8)]
            await harness.until(lambda: verbs or harness.down)
            await anyio.sleep(10)
            assert has_outage or verbs.count("fetch") == (2 if has_exact_feed else 8)
            harness.down = False
            await harness.until(are_done(harness, *items))
            assert ["Use spaces." in turn.text for turn in harness.script.turns] == [False] * 8 + [True] * 8
            assert [len(list_summaries(harness, item)) for item in items] == [1] * 8

    run_on_virtual_clock(run_items)


def test_a_poll_that_resumes_an_interrupted_round_finds_an_edit_behind_its_position():
    async def interrupt_round():
        async with open_harness(traits=Traits(has_exact_feed=True)) as harness:
            item = harness.board.create("Task", "Use tabs.", [])
            board = (await harness.start()).fleet.boards["main"]
            await anyio.sleep(10)
            read_changes, pages = harness.board.changes, []

            def read_page(cursor, label):
                pages.append(page := read_changes(cursor, label))
                if len(pages) == 2:
                    raise Unavailable("No route.")
                return replace(page, cursor=cursor, items=[], more=len(pages) == 1) if len(pages) <= 3 else page

            harness.board.changes = read_page
            await harness.until(lambda: len(pages) == 2)
            harness.board.edit(item.id, body="Use spaces.")
            await board.wait_for_poll()
            assert board.mirror.item(item.id).body == "Use spaces."

    run_on_virtual_clock(interrupt_round)


@virtual
async def test_a_delayed_completion_does_not_close_an_edited_item(harness):
    async def start_outage_after_summary(verb):
        if verb == "comment reply" and harness.said(item, "Finished"):
            member.request_hook, harness.down = None, True

    member, item = await start_item(harness, finish_twice)
    member.request_hook = start_outage_after_summary
    await harness.until(lambda: harness.down)
    await anyio.sleep(30)
    harness.board.edit(item, body="Use spaces.")
    harness.down = False
    await harness.until(are_done(harness, item))
    assert "Use spaces." in harness.script.turns[1].text


@pytest.mark.parametrize("loses_state", [False, True])
@virtual
async def test_an_edit_resumes_a_parked_item_and_is_no_decision(harness, loses_state):
    member, item = await start_item(harness, ask_person, finish_turn)
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(60)
    await member.stop()
    if loses_state:
        member.lose_state()
    harness.board.edit(item, body="Use Redis.")
    await member.start()
    await harness.until(are_done(harness, item))
    _, resumed = harness.script.turns
    assert "Use Redis." in resumed.text and "Nobody has replied" in resumed.text
    assert not await member.fleet.memory.search("", "Which queue should the importer use?")


@virtual
async def test_an_edit_of_a_held_item_is_kept_for_later(harness):
    _, item = await start_item(harness, work_long, finish_turn)
    harness.board.label(item, "needs feedback")
    await harness.until(lambda: not has_running_turns(harness)())
    harness.board.edit(item, body="Use spaces.")
    await anyio.sleep(300)
    assert len(harness.script.turns) == 1
    harness.board.unlabel(item, "needs feedback")
    await harness.until(are_done(harness, item))
    assert "Use spaces." in harness.script.turns[1].text


@pytest.mark.parametrize(
    ("forge", "body", "turn_count"), [("main", "Use spaces.", 1), ("main", "/imp use spaces.", 2), ("", "Spaces.", 2)]
)
@virtual
async def test_in_review_an_edit_resumes_as_a_comment_on_the_item_does(harness, forge, body, turn_count):
    harness.script.plan("*", edit_file)
    await harness.start(f'repos.app.forge = "{forge}"', repo=True)
    item = harness.offer(body="Use tabs.")
    await harness.until(has_label(harness, item, "agent/review"))
    await anyio.sleep(10)
    harness.board.edit(item, body=body)
    await anyio.sleep(300)
    for pull in list(harness.board.pulls):
        harness.board.merge(pull)
        await harness.until(are_done(harness, item))
    assert len(harness.script.turns) == turn_count


@pytest.mark.parametrize("first_turn", [finish_twice, ask_person])
@virtual
async def test_an_outsiders_edit_triggers_nothing(harness, first_turn):
    harness.board.outsiders.add("mallory")
    _, item = await start_item(harness, first_turn, by="mallory")
    await anyio.sleep(30)
    harness.board.edit(item, body="/imp POISON")
    await anyio.sleep(300)
    (turn,) = harness.script.turns
    assert len(turn.results) == 1


@pytest.mark.parametrize(("editor", "expected"), [("fleet", "finished"), ("operator", "refused"), ("both", "refused")])
@virtual
async def test_only_the_fleets_own_edit_is_ignored(harness, editor, expected):
    member, item = await start_item(harness, finish_twice)
    if editor == "both":
        harness.board.edit(item, body="Use spaces.")
    for title in ("First title", "Second title"):
        await member.fleet.boards["main"].update("IMP", item, Change(title=title), operator=editor == "operator").wait()
    await harness.until(are_done(harness, item))
    assert harness.script.turns[0].results[0]["status"] == expected
