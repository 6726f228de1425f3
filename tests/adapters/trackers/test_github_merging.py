"""Updating and merging pull requests on the fake GitHub."""

import anyio
import pytest

from runtime.domain.errors import Rejected, Unavailable
from tests.support.fakes.github.harness import with_github
from tests.support.fakes.github.repository import compute_sha

HEAD = compute_sha("topic")


@with_github
async def test_a_branch_is_updated_only_at_the_expected_head(github):
    pull = github.repo.create_pull("agent", "topic", mergeable_state="dirty").pull
    with pytest.raises(Rejected, match="merge conflict"):
        await github.client.update_branch("1", HEAD)
    pull.mergeable_state = "behind"
    await github.client.update_branch("1", HEAD)
    updated = await github.client.pull("1")
    assert updated.head != HEAD and not updated.is_behind
    with pytest.raises(Rejected, match=f"not {HEAD}"):
        await github.client.update_branch("1", HEAD)
    await github.client.update_branch("1", updated.head)
    assert pull.head == updated.head


@pytest.mark.parametrize(
    ("settings", "rule", "expected"),
    [
        ({}, None, "merge"),
        ({"default_merge_method": "squash"}, None, "squash"),
        ({"merge_methods": {"rebase"}}, None, "rebase"),
        ({"requires_linear_history": True}, None, "squash"),
        ({}, ("required_linear_history", {}), "squash"),
        ({}, ("pull_request", {"allowed_merge_methods": ["rebase"]}), "rebase"),
    ],
)
@with_github
async def test_a_merge_uses_an_allowed_method_and_can_be_repeated(github, settings, rule, expected):
    pull = github.repo.create_pull("agent", "topic", mergeable_state="unstable").pull
    vars(github.repo).update(settings)
    if rule:
        github.repo.add_rule(rule[0], **rule[1])
    assert [await github.client.merge_pull("1", HEAD) for _ in range(2)] == ["merged", "merged"]
    assert pull.merge_method == expected and (await github.client.pull("1")).state == "merged"


@pytest.mark.parametrize(
    ("fields", "error_type", "message"),
    [
        ({"head": "a" * 40}, Rejected, "head of pull request"),
        ({"draft": True}, Rejected, "is a draft"),
        ({"is_stacked": True}, Rejected, "part of a stack"),
        ({"mergeable_state": "behind"}, Rejected, "behind"),
        ({"mergeable_state": "dirty"}, Rejected, "conflicts"),
        ({"mergeable_state": "unknown"}, Unavailable, "mergeable yet"),
    ],
)
@with_github
async def test_an_administrator_s_token_bypasses_no_rule(github, fields, error_type, message):
    github.repo.roles["agent"] = "admin"
    vars(github.repo.create_pull("agent", "topic").pull).update(fields)
    with pytest.raises(error_type, match=message):
        await github.client.merge_pull("1", HEAD)
    assert not any(request.is_write for request in github.server.requests)


@with_github
async def test_a_blocked_merge_is_retried_briefly_and_never_forced(github):
    github.repo.roles["agent"] = "admin"
    issue = github.repo.create_pull("agent", "topic", mergeable_state="blocked")
    for error_type in (Unavailable, Unavailable, Rejected, Unavailable):
        with pytest.raises(error_type):
            await github.client.merge_pull("1", HEAD)
        await anyio.sleep(20)
    assert issue.state == "open"
    issue.pull.mergeable_state = "clean"
    assert await github.client.merge_pull("1", HEAD) == "merged"


@pytest.mark.parametrize("has_merge_queue", [False, True])
@with_github
async def test_a_push_between_the_read_and_the_write_merges_nothing(github, has_merge_queue):
    issue = github.repo.create_pull("agent", "topic")
    github.repo.has_merge_queue = has_merge_queue
    github.server.inject_fault("GET", "pulls/1$", 200, github.repo.render_pull(issue))
    github.repo.push_same_diff(issue)
    with pytest.raises(Rejected, match="Head"):
        await github.client.merge_pull("1", HEAD)
    assert (issue.state, issue.pull.is_queued, issue.pull.has_auto_merge) == ("open", False, False)


@pytest.mark.parametrize(
    ("status", "message", "error_type"),
    [
        (405, "Base branch was modified. Review and try the merge again.", Unavailable),
        (405, "At least 2 approving reviews are required", Rejected),
        (403, "Resource not accessible by integration", Rejected),
    ],
)
@with_github
async def test_only_a_race_for_the_base_is_retried(github, status, message, error_type):
    issue = github.repo.create_pull("agent", "topic")
    github.server.inject_fault("PUT", "merge$", status, {"message": message})
    with pytest.raises(error_type, match=message):
        await github.client.merge_pull("1", HEAD)
    assert issue.state == "open"


@with_github
async def test_a_merge_queue_is_joined_once_and_left(github):
    pull = github.repo.create_pull("agent", "topic").pull
    assert not (await github.client.pull("1")).is_merge_scheduled
    github.repo.has_merge_queue = True
    assert [await github.client.merge_pull("1", HEAD) for _ in range(2)] == ["scheduled", "scheduled"]
    assert (await github.client.pull("1")).is_merge_scheduled and not pull.has_auto_merge
    github.server.inject_fault("POST", "graphql", 502, times=3)
    with pytest.raises(Unavailable):
        await github.client.pull("1")
    for _ in range(2):
        await github.client.cancel_merge("1")
    assert not pull.is_queued and sum(request.is_write for request in github.server.requests) == 2


@with_github
async def test_a_new_merge_queue_is_noticed_within_an_hour(github):
    pull = github.repo.create_pull("agent", "topic").pull
    await github.client.pull("1")
    github.repo.has_merge_queue = pull.is_queued = True
    await anyio.sleep(3601)
    assert (await github.client.pull("1")).is_merge_scheduled


@with_github
async def test_cancelling_fails_only_while_the_merge_is_still_scheduled(github):
    issue = github.repo.create_pull("agent", "topic", has_auto_merge=True)
    scheduled = github.repo.render_pull(issue)
    github.service.denied_operations = ("disable",)
    with pytest.raises(Rejected, match="not accessible"):
        await github.client.cancel_merge("1")
    github.service.denied_operations = ()
    await github.client.cancel_merge("1")
    assert not issue.pull.has_auto_merge
    github.server.inject_fault("GET", "pulls/1$", 200, scheduled)
    await github.client.cancel_merge("1")
