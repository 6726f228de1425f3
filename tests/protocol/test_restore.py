"""A tracker that is restored from a backup, or replaced by another, gets no stale write and is still followed."""

import anyio
import pytest

from runtime.domain.errors import SettingsError, Unauthorized, get_innermost_error
from runtime.testing.harness import virtual
from runtime.testing.memory_board import MemoryBoard
from tests.protocol.agent_scripts import (
    are_done,
    ask_person,
    call_tool,
    finish_turn,
    has_label,
    has_running_turns,
    record_nudges,
    work_long,
)
from tests.protocol.backups import create_backup


async def interrupt_fleet(harness, member, interruption):
    """Return the function that ends the interruption."""

    async def end_outage():
        harness.down = False

    if interruption == "restart":
        await member.kill()
        return member.start
    harness.down = True
    await anyio.sleep(20)
    return end_outage


@pytest.mark.parametrize("interruption", ["outage", "restart"])
@virtual
async def test_restore_does_not_write_to_replacements_and_new_work_is_seen(harness, interruption):
    board, restore = harness.board, create_backup(harness.board)
    member = await harness.start()
    harness.script.plan("*", work_long, finish_turn)
    await harness.until(lambda: board.find("Status"))
    lost = harness.offer("Lost in the restore")
    await harness.until(has_running_turns(harness, lost))
    await anyio.sleep(100)
    resume = await interrupt_fleet(harness, member, interruption)
    restore()
    replacements = [board.create("Checkout is broken", "Steps."), board.create("Login is slow", "More steps.")]
    assert replacements[-1].id == lost
    offered = harness.offer()
    harness.script.plan(offered, finish_turn)
    await resume()

    await harness.until(are_done(harness, offered))
    await anyio.sleep(5 * 3600)
    await member.stop()
    assert [(board.item(item.id), board.comments(item.id)) for item in replacements] == [
        (item, []) for item in replacements
    ]
    assert len(harness.script.prompts(lost)) == 1


@virtual
async def test_write_queued_during_the_outage_is_not_sent_to_the_replacement(harness):
    member = await harness.start()
    await harness.until(lambda: harness.board.find("Status"))
    restore, item = create_backup(harness.board), harness.board.create("Lost").id
    await anyio.sleep(20)
    harness.down = True
    member.fleet.boards["main"].notice("IMP", item, "For the lost item.")
    await anyio.sleep(20)
    restore()
    assert harness.board.create("Checkout is broken").id == item
    harness.down = False
    await anyio.sleep(120)
    assert harness.said(item) == []
    assert [failed.is_stale for failed in member.fleet.store.failed] == [True]


@pytest.mark.parametrize("interruption", ["outage", "restart"])
@virtual
async def test_comment_with_the_id_of_a_lost_one_is_answered(harness, interruption):
    member = await harness.start()
    item = harness.board.create("A discussion").id
    await anyio.sleep(20)
    restore = create_backup(harness.board)
    lost = harness.board.say(item, "/imp first question")
    await harness.until(lambda: harness.said(item, "Finished"))
    await anyio.sleep(20)
    resume = await interrupt_fleet(harness, member, interruption)
    restore()
    assert harness.board.say(item, "/imp second question").id == lost.id
    await resume()
    await harness.until(lambda: harness.said(item, "Finished"))
    assert "second question" in harness.script.prompts(item)[-1].text


@virtual
async def test_question_that_the_restore_lost_is_asked_again(harness):
    async def ask_later(turn):
        await turn.work(120)
        await ask_person(turn)

    harness.script.plan("*", ask_later)
    member = await harness.start()
    nudges, item = record_nudges(member.fleet), harness.offer()
    await harness.until(has_running_turns(harness, item))
    restore = create_backup(harness.board)
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(20)
    resume = await interrupt_fleet(harness, member, "outage")
    restore()
    await resume()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    assert len(harness.said(item, "**Question:**")) == 1
    assert "The tracker main was restored" in nudges


@virtual
async def test_plain_outage_reads_no_thread_again(harness):
    member = await harness.start()
    nudges = record_nudges(member.fleet)
    for _ in range(5):
        harness.board.create("Backlog")
    await anyio.sleep(20)
    resume = await interrupt_fleet(harness, member, "outage")
    harness.board.requests.clear()
    await resume()
    await anyio.sleep(60)
    assert (harness.board.requests["fetch"], harness.board.requests["read"], nudges) == (1, 0, [])


@virtual
async def test_deleted_items_and_comments_are_not_a_restore(harness):
    async def remark_and_work(turn):
        await turn.call("local_comment", body="A remark.")
        await turn.work(60)
        await turn.call("local_comment", body="Half way.")
        await work_long(turn)

    harness.script.plan("*", remark_and_work)
    member, board = await harness.start(), harness.board
    nudges, item = record_nudges(member.fleet), harness.offer()
    await harness.until(lambda: harness.said(item, "Half way."))
    await anyio.sleep(5)
    spam = [board.create("Spam").id for _ in range(3)]
    await anyio.sleep(20)
    resume = await interrupt_fleet(harness, member, "outage")
    board.delete_comment(item, harness.said(item, "A remark.")[0].id)
    for item_id in spam:
        board.delete(item_id)
    await resume()
    await harness.until(are_done(harness, item), within=7200)
    assert (len(harness.script.prompts()), nudges) == (1, [])


def switch_board(harness, member):
    harness.boards["main"] = harness.board = MemoryBoard(harness.now)
    member.tables["trackers"]["main"]["endpoint"] = "https://other.example.org"
    return [harness.board.create(f"Another board's item {number}") for number in range(3)]


@virtual
async def test_other_board_is_refused_while_work_is_unfinished_and_nothing_is_lost(harness):
    harness.script.plan("*", ask_person, finish_turn)
    member, original = await harness.start(), harness.board
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await member.stop()
    others = switch_board(harness, member)
    with pytest.raises(ExceptionGroup) as refusal:
        await member.start()
    error = get_innermost_error(refusal.value)
    assert isinstance(error, SettingsError) and "(jobs: 1)" in str(error) and "state_dir" in str(error)
    assert (harness.board.find(), harness.board.known_labels) == (others, set())

    harness.boards["main"] = harness.board = original  # the same board, at its new address
    await member.start()
    original.say(item, "1")
    await harness.until(are_done(harness, item))
    assert len({turn.session for turn in harness.script.prompts(item)}) == 1


@virtual
async def test_other_board_is_read_from_the_start_when_no_work_is_unfinished(harness):
    member = await harness.start()
    await harness.until(are_done(harness, harness.offer()))
    await anyio.sleep(20)
    await member.stop()
    others, offered = switch_board(harness, member), harness.offer()
    await member.start()
    await harness.until(are_done(harness, offered))
    assert harness.board.find("Another") == others
    assert [item.title for item in harness.board.find("Status")] == ["[IMP] Status: Agent (Cycle 1)"]


@pytest.mark.parametrize("poll_interval", ["5s", "2h"])
@pytest.mark.parametrize("title", [None, "Checkout is broken"])
@virtual
async def test_status_issue_without_its_record_is_not_edited_or_closed(harness, title, poll_interval):
    member = await harness.start(f'[trackers.main]\npoll_interval = "{poll_interval}"\nsweep_interval = "9h"')
    (issue,) = await harness.until(lambda: harness.board.find("Status"))
    await anyio.sleep(20)
    edited = harness.board.edit(issue.id, body="Steps.", title=title or issue.title)
    await harness.until(lambda: harness.board.find("(Cycle 2)"), within=3600)
    await member.stop()
    assert (harness.board.item(issue.id), harness.said(issue.id)) == (edited, [])


@virtual
async def test_queued_close_of_an_announcement_needs_its_record(harness):
    harness.script.plan("*", call_tool("announce", message="Slow builds", priority="Low", expires="1h"))
    member = await harness.start()
    harness.offer()
    (issue,) = await harness.until(lambda: harness.board.find("Announce"))
    await anyio.sleep(20)
    harness.down = True
    tracking = member.fleet.tracking
    tracking.close_announcement("IMP", tracking.own_announcements("IMP")[0], "It is over.")
    await anyio.sleep(20)
    edited = harness.board.edit(issue.id, title="Builds are slow", body="Steps.")
    harness.down = False
    await anyio.sleep(120)
    assert (harness.board.item(issue.id), harness.said(issue.id)) == (edited, [])


@virtual
async def test_announcement_that_has_lost_its_record_is_not_closed(harness):
    harness.script.plan("*", call_tool("announce", message="Slow builds", priority="Low", expires="1h"))
    tracking = (await harness.start()).fleet.tracking
    harness.offer()
    (issue,) = await harness.until(lambda: harness.board.find("Announce"))
    await anyio.sleep(1)
    edited = harness.board.edit(issue.id, body="Steps.")
    await anyio.sleep(20)
    tracking.close_announcement("IMP", tracking.own_announcements("IMP")[0], "It is over.")
    await anyio.sleep(7200)
    assert (harness.board.item(issue.id), harness.said(issue.id)) == (edited, [])


@pytest.mark.parametrize("rejected_methods", [("changes",), ("comment",)])
@virtual
async def test_refused_token_nudges_once_and_clears(harness, rejected_methods):
    async def refuse(verb):
        if verb in rejected_methods:
            raise Unauthorized("Tracker main answered with 401.")

    member = await harness.start()
    await anyio.sleep(20)
    nudges, board, member.request_hook = record_nudges(member.fleet), member.fleet.boards["main"], refuse
    item = harness.offer()
    await anyio.sleep(300)
    assert board.credential_errors and nudges == ["The tracker main refuses the fleet's token"]
    member.request_hook = None
    await harness.until(are_done(harness, item))
    assert not board.credential_errors
