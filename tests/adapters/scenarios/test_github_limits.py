"""A busy fleet on the fake GitHub, with the default write limits and on a virtual clock."""

from bisect import bisect_left
from dataclasses import replace

import anyio

from adapters.trackers.github import connect, provider
from runtime import plugins
from runtime.testing.harness import virtual
from tests.support.fakes import github
from tests.support.fakes.github.repository import REPO, SITE

AGENT_COUNT, ITEM_COUNT, WORK_SECONDS, LEASE_SECONDS = 20, 40, 40 * 60, 15 * 60
FLEET = f"""
concurrency = {AGENT_COUNT}
[trackers.main]
kind = "github"
endpoint = "{SITE}"
api_key = "token-of-agent"
repo = "{REPO}"
poll_interval = "60s"
"""


def count_peak_requests(times, seconds):
    return max(bisect_left(times, start + seconds) - index for index, start in enumerate(times))


@virtual
async def test_twenty_busy_agents_stay_inside_the_write_limits_and_keep_their_leases(harness):
    server = github.create_server(latency=0.2, clock=harness.now)
    repo, concurrency_samples = server.fake.repo, []

    async def work_and_finish(turn):
        concurrency_samples.append(sum(other.running for other in harness.script.turns))
        await turn.work(WORK_SECONDS)
        await turn.finish()

    harness.script.plan("*", work_and_finish)
    issues = [repo.create_issue("reviewer", f"Task {number}", labels=["agent/ready"]) for number in range(ITEM_COUNT)]
    fake_provider = replace(provider, connect=lambda connection: connect(connection, server.create_transport()))
    with plugins.registered("trackers", "github", fake_provider):
        member = await harness.start(FLEET, agents=[f"A{number}" for number in range(AGENT_COUNT)])
        board, max_lease_age = member.fleet.boards["main"], 0
        with anyio.fail_after(5 * 3600):
            while any(issue.state == "open" for issue in issues):
                await anyio.sleep(10)
                for turn in harness.script.turns:
                    if turn.running:
                        top = board.get_top_claim(turn.item)
                        max_lease_age = max(max_lease_age, harness.now() - max(top.note.updated_at, top.renewed_at))

    writes = [request.time for request in server.requests if request.is_write]
    assert count_peak_requests(writes, 60) <= 80 and count_peak_requests(writes, 3600) <= 500
    assert not {403, 429} & set(server.statuses)
    assert max(concurrency_samples) == AGENT_COUNT
    assert max_lease_age < LEASE_SECONDS
    assert len(harness.script.turns) == ITEM_COUNT, "a run was stopped, and had to start again"
    assert not [request for request in server.requests if request.method == "DELETE" and "comments" in request.path]
    logs = [member.fleet.store.decisions.get_group(f"main/{issue.number}").values() for issue in issues]
    assert not {"offered", "retrying", "suspended"} & {decision.what for log in logs for decision in log}
    assert member.fleet.metrics.registry.get_sample_value("boardmate_tracker_quota_remaining", {"tracker": "main"}) > 0
    assert not server.violations
