"""One item's way from its offer to its merge, with a whole fleet on the fake GitHub and a virtual clock."""

from dataclasses import replace

import anyio
import pytest

from adapters.trackers.github import connect, provider
from runtime import plugins
from runtime.control import requests
from runtime.control.handlers import handle_request
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import edit_file
from tests.support.fakes import github
from tests.support.fakes.github.repository import COPILOT_LOGIN, REPO
from tests.support.fakes.github.storage import route_uploads

FLEET = f"""
repos.app.merge = "approved"
[trackers.main]
kind = "github"
api_key = "token-of-agent"
repo = "{REPO}"
trusted = ["Copilot"]
poll_interval = "30s"
"""


@pytest.mark.parametrize("has_merge_queue", [False, True])
@virtual
async def test_feedback_reaches_the_agent_and_only_the_approved_head_is_merged(harness, has_merge_queue):
    server = github.create_server(clock=harness.now, site="https://github.com")
    repo, turns = server.fake.repo, harness.script.turns
    repo.required_contexts, repo.has_merge_queue = ["test"], has_merge_queue
    server.fake.denied_operations = ("checks/",)
    harness.script.on_push = lambda branch: repo.push_file(branch, "feature.txt", "text\n")
    harness.script.get_head = repo.get_tip
    harness.script.plan("*", edit_file)
    transport = route_uploads(repo, [], server.create_transport())
    item = repo.create_issue("reviewer", "Crash", f"![dialog]({repo.add_upload(b'pixels')})", ["agent/ready"])

    async def wait_for_review(turn_count):
        await harness.until(lambda: len(turns) == turn_count and not turns[-1].running, within=900)
        await harness.until(lambda: "agent/review" in item.labels)
        await anyio.sleep(10)
        return next(issue for issue in repo.issues.values() if issue.pull)

    with plugins.registered("trackers", "github", replace(provider, connect=lambda each: connect(each, transport))):
        await harness.start(FLEET, repo=True)
        issue = await wait_for_review(1)
        pull = issue.pull
        assert "-dialog" in turns[0].text and (pull.reviewers, pull.draft) == (["reviewer"], False)

        repo.add_workflow_run(pull.branch, 1, 1, conclusion="failure")
        await wait_for_review(2)
        assert ".github/workflows/1.yml" in turns[1].text

        repo.submit_review(issue, COPILOT_LOGIN, "COMMENTED", "", [("app.py", 11, "Off by one")])
        await wait_for_review(3)
        assert "Off by one" in turns[2].text and "+second" in turns[2].text

        repo.submit_review(issue, "reviewer", "APPROVED")
        await anyio.sleep(2)
        repo.push_same_diff(issue)
        repo.add_workflow_run(pull.branch, 1, 2)
        repo.add_check_run(pull.branch, "test", "success", suite=2)
        await anyio.sleep(400)
        assert issue.state == "open" and not pull.is_queued

        repo.submit_review(issue, "reviewer", "APPROVED")
        await harness.until(lambda: pull.is_queued if has_merge_queue else pull.merged_at)
        if has_merge_queue:
            repo.add_labels(item, "reviewer", ["needs feedback"])
        await harness.until(lambda: not pull.is_queued if has_merge_queue else item.state == "closed")
    assert len(turns) == 3 and not server.violations


@pytest.mark.parametrize("has_merge_queue", [False, True])
@virtual
async def test_only_the_accepted_commit_is_merged(harness, has_merge_queue):
    server = github.create_server(clock=harness.now, site="https://github.com")
    repo, transport = server.fake.repo, server.create_transport()
    repo.required_contexts, repo.has_merge_queue = ["test"], has_merge_queue
    harness.script.on_push = lambda branch: repo.push_file(branch, "feature.txt", "text\n")
    harness.script.get_head = repo.get_tip
    harness.script.plan("*", edit_file)
    item = repo.create_issue("reviewer", "Crash", "", ["agent/ready"])
    with plugins.registered("trackers", "github", replace(provider, connect=lambda each: connect(each, transport))):
        fleet = (await harness.start(FLEET.replace('"approved"', '"manual"'), repo=True)).fleet
        await harness.until(lambda: "agent/review" in item.labels)
        issue, (job,) = next(issue for issue in repo.issues.values() if issue.pull), fleet.jobs
        pull = issue.pull
        await handle_request(fleet, requests.Accept(job.key, repo.get_tip(pull.branch)))
        repo.push_same_diff(issue)
        repo.add_check_run(pull.branch, "test", "success")
        await anyio.sleep(200)
        assert issue.state == "open" and not pull.is_queued

        await handle_request(fleet, requests.Accept(job.key, repo.get_tip(pull.branch)))
        await harness.until(lambda: pull.is_queued if has_merge_queue else pull.merged_at)
        if has_merge_queue:
            await handle_request(fleet, requests.Hold(job.key))
        await harness.until(lambda: not pull.is_queued if has_merge_queue else item.state == "closed")
    assert not server.violations
