"""An update that takes several requests may fail after any of them."""

import pytest

from runtime.domain.errors import RateLimited, Unavailable
from runtime.domain.model.items import Change
from runtime.testing.harness import virtual


@pytest.mark.parametrize("error", [RateLimited("Slow down.", 30), Unavailable("The reply was lost.")])
@pytest.mark.parametrize(
    ("hand_to", "applied_change", "expected_labels"),
    [
        ("", Change(state_type="completed"), {"stage/one"}),
        (
            "stage/two",
            Change(add_labels=("stage/two", "agent/ready"), remove_labels=("agent/claimed",)),
            {"stage/two", "agent/ready"},
        ),
    ],
)
@virtual
async def test_the_first_part_of_a_hand_off_does_not_block_the_rest(
    harness, error, hand_to, applied_change, expected_labels
):
    async def fail_partway(verb):
        if verb == "update" and harness.said(item, "All done"):
            member.request_hook = None
            harness.board.apply(item, applied_change, by="bot")
            raise error

    harness.script.plan("*", lambda turn: turn.call("finish", summary="All done", hand_to=hand_to))
    member = await harness.start('[agents.IMP]\nlabels = ["stage/one"]\nhands_to = ["stage/two"]')
    item, member.request_hook = harness.offer("Pass it on", "stage/one"), fail_partway
    await harness.until(lambda: harness.script.turns and not list(member.fleet.jobs))
    assert member.request_hook is None
    assert set(harness.board.item(item).labels) == expected_labels
    assert "done" in [decision.what for decision in member.fleet.store.decisions.get_group(f"main/{item}").values()]
