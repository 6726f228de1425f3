"""What is stored for an item never reaches another item that gets its number."""

import anyio
import pytest

from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    are_done,
    ask_person,
    finish_turn,
    has_label,
    has_running_turns,
    list_claims,
    record_nudges,
    work_long,
)


def reuse_number(board, item_id, title="Checkout is broken", labels=()):
    """Put another item under `item_id`, with no moment at which the id is unused."""
    board._comments.pop(item_id, None)
    board._events.pop(item_id, None)
    fields = {"state": "Todo", "state_type": "unstarted", "assignees": (), "comment_count": 0, "body": "Steps."}
    fields["created_at"] = board.now()
    return board.edit(item_id, uid=f"reused@{board.now()}", title=title, labels=labels, **fields)


@virtual
async def test_job_keeps_the_identity_across_a_restart_and_a_rebuilt_store(harness):
    harness.script.plan("*", ask_person)
    member = await harness.start()
    item, other = harness.offer(), harness.offer()
    await harness.until(has_label(harness, other, "agent/needs-input"))
    identity = member.fleet.jobs.get_job(f"main/{item}").item_identity
    assert identity not in ("", member.fleet.jobs.get_job(f"main/{other}").item_identity)
    await member.stop()
    member.lose_state()
    await member.start()
    job = await harness.until(lambda: member.fleet.jobs.get_job(f"main/{item}"))
    assert job.item_identity == identity == member.fleet.boards["main"].mirror.get_item_identity(item)


@virtual
async def test_running_agent_is_stopped_and_the_replacement_is_untouched(harness):
    member = await harness.start()
    nudges = record_nudges(member.fleet)
    harness.script.plan("*", work_long)
    item = harness.offer()
    await harness.until(has_running_turns(harness, item))
    replacement = reuse_number(harness.board, item, labels=("agent/review",))
    await harness.until(lambda: not has_running_turns(harness, item)(), within=30)
    await anyio.sleep(4000)
    assert (harness.board.item(item), harness.said(item), list(member.fleet.jobs)) == (replacement, [], [])
    assert nudges == [f"{item} is now another item", "The tracker main was restored"]


@virtual
async def test_offered_replacement_gets_a_job_of_its_own(harness):
    member = await harness.start()
    harness.script.plan("*", ask_person, ask_person)
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(10)
    old = member.fleet.jobs.get_job(f"main/{item}")
    reuse_number(harness.board, item, labels=("agent/ready",))
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(10)
    new, (first, second) = member.fleet.jobs.get_job(f"main/{item}"), harness.script.prompts(item)
    assert new.item_identity not in ("", old.item_identity)
    assert first.session != second.session and "Checkout is broken" in second.text
    assert [(claim.epoch, claim.spend.runs) for claim in list_claims(harness, item)] == [(1, 1)]


@virtual
async def test_number_reused_while_the_fleet_is_stopped(harness):
    member = await harness.start()
    harness.script.plan("*", work_long, finish_turn)
    item = harness.offer()
    await harness.until(has_running_turns(harness, item))
    await member.kill()
    reuse_number(harness.board, item, labels=("agent/ready",))
    await member.start()
    await harness.until(are_done(harness, item))
    first, second = harness.script.prompts(item)
    assert first.session != second.session


@virtual
async def test_reply_in_progress_is_not_posted_on_the_replacement(harness):
    await harness.start()
    harness.script.plan("*", work_long)
    item = harness.board.create("A question").id
    await anyio.sleep(10)
    harness.board.say(item, "/imp what do you think?")
    await harness.until(has_running_turns(harness, item))
    reuse_number(harness.board, item)
    await harness.until(lambda: not has_running_turns(harness, item)(), within=30)
    await anyio.sleep(4000)
    assert harness.said(item) == []


@pytest.mark.parametrize("is_replaced", [False, True])
@virtual
async def test_job_of_schema_1_gets_the_identity_of_its_own_item_only(harness, is_replaced):
    harness.script.plan("*", ask_person, finish_turn)
    member, item = await harness.start(), harness.offer()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(10)
    job = member.fleet.jobs.get_job(f"main/{item}")
    await member.stop()
    member.database.reader.executescript("""
        UPDATE items SET doc = json_remove(doc, '$.uid', '$.item.uid');
        UPDATE jobs SET doc = json_remove(doc, '$.item_identity');
        DELETE FROM kv WHERE grp IN ('boards', 'label_ids');
    """)
    if is_replaced:
        reuse_number(harness.board, item, labels=("agent/claimed", "needs feedback"))
    await member.start()
    await anyio.sleep(60)
    kept = [(kept.id, kept.item_identity) for kept in member.fleet.jobs]
    assert kept == ([] if is_replaced else [(job.id, job.item_identity)])
