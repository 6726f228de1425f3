"""The order in which a fleet starts work after a restart, on a virtual clock."""

import pytest

from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import has_running_turns, work_long


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
@virtual
async def test_claimed_items_resume_before_a_new_item_is_claimed(harness, stop_method):
    harness.script.plan("*", work_long)
    member, claimed = await harness.start(), [harness.offer(), harness.offer()]
    await harness.until(lambda: len(has_running_turns(harness)()) == 2)
    unclaimed = harness.offer()
    await getattr(member, stop_method)()
    await member.start()
    await harness.until(lambda: all(has_running_turns(harness, item)() for item in claimed), within=60)
    assert harness.said(unclaimed) == []
