"""Two fleets and a shared lease on the fake GitLab, on a virtual clock."""

import anyio

from runtime.testing.harness import virtual
from tests.adapters.scenarios.test_gitlab_organisation_fleet import register_fake
from tests.protocol.agent_scripts import has_running_turns, work_long
from tests.support.fakes import gitlab
from tests.support.fakes.gitlab.state import REPO, SITE

LEASE = 120
FLEET = f"""
limits.lease = "{LEASE}s"
[trackers.main]
kind = "gitlab"
endpoint = "{SITE}"
api_key = "token-of-agent"
repo = "{REPO}"
poll_interval = "1m"
"""


@virtual
async def test_a_claim_lasts_while_its_instance_lives_even_if_the_status_issue_becomes_confidential(harness):
    server = gitlab.create_server(clock=harness.now)
    project = server.fake.instance.project
    item = project.create_issue("reviewer", "Task", labels=["agent/ready"])
    harness.script.plan("*", work_long)
    with register_fake(server):
        holder = await harness.start(FLEET + "confidential_issues = true")
        await harness.until(has_running_turns(harness))
        await harness.start(FLEET, agents=["RIVAL"])
        board = holder.fleet.boards["main"]
        claim = board.get_top_claim(str(item.iid)).claim
        await anyio.sleep(2 * LEASE)
        assert board.get_top_claim(str(item.iid)).claim == claim, "the claim comment was edited"

        project.issues[int(claim.shared.issue_id)].update_fields("reviewer", confidential=True)
        await anyio.sleep(3 * LEASE)
        assert [turn.running for turn in harness.script.turns] == [True]

        await holder.kill()
        await harness.until(lambda: len(harness.script.turns) == 2, within=LEASE + 20)
    assert not server.violations
