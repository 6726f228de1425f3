"""A host may fail between any two steps of a run. On a virtual clock."""

import pytest

from runtime.domain.errors import HostLost
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import list_summaries


@pytest.mark.parametrize("lost_before", ["commit", "push"])
@virtual
async def test_finished_work_that_is_lost_unpushed_is_done_again_and_not_charged(harness, monkeypatch, lost_before):
    member = await harness.start("limits.item_attempts = 1", repo=True)
    item, workspaces = harness.offer(), member.machine.workspaces

    def lose_host(*_, **options):
        monkeypatch.undo()
        workspaces.clear()
        if lost_before == "commit":
            raise HostLost("the host died")

    async def run_agent(turn):
        turn.files["a.txt"] = str(len(harness.script.turns))
        await turn.finish()

    if lost_before == "commit":
        monkeypatch.setattr("runtime.testing.scripted._Workspace.commit", lose_host)
    else:
        monkeypatch.setattr(harness.script, "verify", lose_host)
    harness.script.plan("*", run_agent)
    await harness.until(lambda: harness.board.item(item).has("agent/review"))

    first, second = harness.script.turns
    assert first.session != second.session
    assert list(harness.script.remote.values()) == [{"a.txt": "2"}]
    assert len(list_summaries(harness, item)) == 1
