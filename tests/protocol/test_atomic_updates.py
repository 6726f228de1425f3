"""On a tracker with atomic writes, a claim and a completion are one write each, unless the item changes meanwhile."""

import anyio
import pytest

from runtime.domain.errors import Rejected, Unavailable
from runtime.domain.text import signature
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, edit_file, has_label, list_claims


def count_writes(harness):
    return {verb: harness.board.requests[verb] for verb in ("comment_with", "comment", "edit_comment", "update")}


def list_texts(harness, item):
    return [signature.parse_post(comment.body).text for comment in harness.said(item)]


def call_at_request(member, verb, ordinal, callback):
    requests = []

    async def request_hook(request):
        requests.append(request)
        if request == verb and requests.count(verb) == ordinal:
            callback()

    member.request_hook = request_hook


async def start_atomic_fleet(harness, **more):
    harness.atomic = True
    return await harness.start(**more)


@virtual
async def test_an_item_costs_two_writes_and_ends_as_on_any_tracker(harness):
    await start_atomic_fleet(harness)
    item = harness.offer()
    await anyio.sleep(60)
    assert are_done(harness, item)()
    assert list_texts(harness, item) == ["Done.", f"Finished {item}."]
    assert [claim.state for claim in list_claims(harness, item)] == ["released"]
    assert count_writes(harness) == {"comment_with": 2, "comment": 0, "edit_comment": 0, "update": 0}


@virtual
async def test_concurrent_items_cost_at_most_three_commits_each(harness):
    store = (await start_atomic_fleet(harness)).fleet.store
    await anyio.sleep(10)
    commit_count, items = store.commit_count, [harness.offer() for _ in range(8)]
    await harness.until(are_done(harness, *items))
    assert store.commit_count - commit_count <= 3 * len(items)


@virtual
async def test_work_for_review_keeps_its_claim(harness):
    await start_atomic_fleet(harness, repo=True)
    harness.script.plan("*", edit_file)
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    await anyio.sleep(30)
    assert [claim.state for claim in list_claims(harness, item)] == ["waiting"]
    assert harness.board.item(item).open


@pytest.mark.parametrize("change", ["withdrawn", "held", "given away"])
@virtual
async def test_an_item_that_changes_just_before_its_claim_is_left_as_the_person_left_it(harness, change):
    member, board = await start_atomic_fleet(harness), harness.board
    item = harness.offer()
    acts = {
        "withdrawn": lambda: board.unlabel(item, "agent/ready"),
        "held": lambda: board.label(item, "needs feedback"),
        "given away": lambda: board.assign(item, "teammate"),
    }
    left = []
    call_at_request(member, "comment_with", 1, lambda: left.append(acts[change]()))
    await anyio.sleep(120)
    assert (board.item(item).labels, board.item(item).state) == (left[0].labels, left[0].state)
    assert not harness.script.prompts()
    assert not harness.said(item)


@virtual
async def test_of_two_fleets_that_claim_at_once_one_works(harness):
    await start_atomic_fleet(harness)
    await start_atomic_fleet(harness, agents=["OPS"])
    items = [harness.offer() for _ in range(5)]
    await harness.until(are_done(harness, *items))
    await anyio.sleep(60)
    assert sorted(turn.item for turn in harness.script.prompts()) == sorted(items)
    assert [len(harness.said(item)) for item in items] == [2] * 5


@virtual
async def test_a_comment_just_before_the_summary_only_costs_separate_writes(harness):
    member = await start_atomic_fleet(harness)
    item = harness.offer()
    call_at_request(member, "comment_with", 2, lambda: harness.board.say(item, "Nice.", by="teammate"))
    await anyio.sleep(60)
    assert are_done(harness, item)()
    assert list_texts(harness, item) == ["Done.", "Nice.", f"Finished {item}."]


@pytest.mark.parametrize("ordinal", [1, 2])
@pytest.mark.parametrize("fault", ["lost reply", "crash"])
@virtual
async def test_a_write_that_is_applied_but_unconfirmed_is_not_made_again(harness, ordinal, fault):
    member, landed = await start_atomic_fleet(harness), anyio.Event()

    def drop_response():
        landed.set()
        raise Unavailable("lost")

    call_at_request(member, "comment_with reply", ordinal, drop_response)
    item = harness.offer()
    await landed.wait()
    if fault == "crash":
        await member.kill()
        await member.start()
    await anyio.sleep(120)
    assert are_done(harness, item)()
    assert list_texts(harness, item) == ["Done.", f"Finished {item}."]
    assert len(harness.script.prompts()) == 1
    assert not list(member.fleet.jobs)


@pytest.mark.parametrize("verb", ["comment_with", "comment_with reply"])
@virtual
async def test_a_renewal_queued_after_the_summary_does_not_undo_the_release(harness, verb):
    member, item, cut_off = await start_atomic_fleet(harness), harness.offer(), anyio.Event()

    def drop_response():
        cut_off.set()
        raise Unavailable("lost")

    call_at_request(member, verb, 2, drop_response)
    await cut_off.wait()
    await member.kill()
    await anyio.sleep(450)  # half a lease
    await member.start()
    await anyio.sleep(3600)
    assert list_texts(harness, item) == ["Done.", f"Finished {item}."]
    assert [claim.state for claim in list_claims(harness, item)] == ["released"]


@virtual
async def test_the_summary_is_posted_if_its_atomic_update_is_refused(harness):
    def reject_update():
        raise Rejected("There is no such state.")

    call_at_request(await start_atomic_fleet(harness), "comment_with", 2, reject_update)
    item = harness.offer()
    await anyio.sleep(60)
    assert list_texts(harness, item) == ["Done.", f"Finished {item}."]
