"""Reading and editing pull requests on the fake GitHub."""

import anyio
import pytest
from msgspec.structs import replace

from adapters.trackers.github import provider
from runtime.domain.errors import NotFound, RateLimited, Rejected, Unavailable
from runtime.domain.model.pulls import CommitIdentity, Pull, PullChange
from runtime.domain.ports.forge import Forge, Merging, PullEditing, RequiredChecks, Reviewing
from runtime.testing import forge_conformance
from tests.support.fakes.github.harness import get_time, with_github
from tests.support.fakes.github.repository import REPO, SITE, compute_sha


@pytest.mark.parametrize("name", forge_conformance.CHECKS)
@with_github
async def test_conforms(github, name):
    async def push_file(branch, path, text):
        return github.repo.push_file(branch, path, text)

    subject = forge_conformance.Subject(github.client, provider.traits, provider.labels, push_file=push_file)
    result = await forge_conformance.run(name, subject)
    assert result.outcome == "passed", result.detail


@with_github
async def test_a_branch_gets_one_pull_request_and_forks_are_ignored(github):
    assert all(isinstance(github.client, port) for port in (Forge, Merging, PullEditing, RequiredChecks, Reviewing))
    github.repo.create_pull("teammate", "imp/7", repo_id=2)
    assert await github.client.find_pull("imp/7") is None
    pull = await github.client.open_pull("imp/7", await github.client.default_branch(), "Fix", "Closes #7")
    assert (pull.id, pull.branch, pull.head, pull.state) == ("2", "imp/7", compute_sha("imp/7"), "open")
    assert await github.client.open_pull("imp/7", "main", "Fix", "") == await github.client.find_pull("imp/7") == pull
    assert [item.is_pull for item in (await github.poll_feed())[0]] == [True, True]
    with pytest.raises(Rejected, match="No commits between"):
        await github.client.open_pull("main", "main", "Fix", "")


@pytest.mark.parametrize(
    ("state", "fields", "expected"),
    [
        ("open", {"mergeable": None}, ("open", False)),
        ("open", {"mergeable": False}, ("open", True)),
        ("closed", {"mergeable": False}, ("closed", False)),
        ("closed", {"merged_at": "2027-01-01T00:00:00Z"}, ("merged", False)),
    ],
)
@with_github
async def test_the_state_of_a_pull_request(github, state, fields, expected):
    issue = github.repo.create_pull("agent", "imp/7")
    issue.state = state
    vars(issue.pull).update(fields)
    pull = await github.client.pull("1")
    assert (pull.state, pull.conflicted) == expected


@with_github
async def test_a_pull_request_has_its_details_and_the_base_s_current_tip(github):
    fields = {"draft": True, "mergeable_state": "behind", "reviewers": ["reviewer"], "has_auto_merge": True}
    issue = github.repo.create_pull("teammate", "topic", "Add search", "Text", "release/1", repo_id=2, **fields)
    github.repo.tips["release/1"] = "b" * 40
    expected = Pull(
        id="1",
        url=f"{SITE}/{REPO}/pull/1",
        branch="topic",
        head=compute_sha("topic"),
        state="open",
        base="release/1",
        base_commit="b" * 40,
        head_ref="refs/pull/1/head",
        title="Add search",
        body="Text",
        author="teammate",
        is_draft=True,
        is_behind=True,
        is_from_fork=True,
        requested_reviewers=("reviewer",),
        is_merge_scheduled=True,
    )
    assert await github.client.pull("1") == expected
    issue.pull.maintainer_can_modify = True
    assert (await github.client.pull("1")).fork_url == f"{SITE}/repo-2.git"


@with_github
async def test_polling_an_unchanged_pull_request_costs_no_quota(github):
    issue = github.repo.create_pull("agent", "imp/7")
    github.repo.submit_review(issue, "reviewer", "APPROVED", "", [("app.py", 11, "A typo")])
    github.repo.add_workflow_run("imp/7", 1, 1, conclusion="cancelled")
    github.repo.add_check_run("imp/7", "test", "cancelled", annotations=["The run was canceled by @reviewer."])

    async def poll_pull():
        await github.client.checks((await github.client.pull("1")).head)
        await github.client.reviews("1")
        await github.client.list_required_checks("main")

    await poll_pull()
    await anyio.sleep(600)
    async with github.record_requests() as requests:
        await poll_pull()
    assert requests == [("GET", 304)] * 9


@with_github
async def test_a_draft_is_opened_edited_and_marked_ready(github):
    pull = await github.client.open_draft_pull("imp/7", "main", "Fix", "Text")
    assert pull.is_draft and await github.client.open_draft_pull("imp/7", "main", "Fix", "Text") == pull
    reviewers = ("stranger", "Agent", "Reviewer", "acme/core", "copilot")
    change = PullChange(title="fix: totals", body="", is_draft=False, add_reviewers=reviewers)
    edited = await github.client.edit_pull("1", change)
    assert edited == await github.client.pull("1")
    assert edited == replace(
        pull, title="fix: totals", body="", is_draft=False, requested_reviewers=("reviewer", "Copilot")
    )
    assert github.repo.issues[1].pull.teams == ["core"]
    async with github.record_requests() as requests:
        assert await github.client.edit_pull("1", replace(change, add_reviewers=reviewers[1:])) == edited
    assert set(requests) == {("GET", 304)}
    assert (await github.client.edit_pull("1", PullChange(is_draft=True))).is_draft
    assert github.repo.issues[1].pull.draft
    request = (await github.client.read(*await github.client.fetch(["1"]))).events[0]
    assert (request.kind, request.value.lower(), request.actor) == ("review_requested", "reviewer", "agent")


@with_github
async def test_a_repository_without_drafts_gets_an_ordinary_pull_request(github):
    github.repo.has_drafts = False
    assert not (await github.client.open_draft_pull("imp/7", "main", "Fix", "")).is_draft
    pull = await github.client.edit_pull("1", PullChange(title="Other", is_draft=True))
    assert (pull.title, pull.is_draft) == ("Other", False)
    with pytest.raises(Rejected, match="No commits between"):
        await github.client.open_draft_pull("main", "main", "Fix", "")


@pytest.mark.parametrize(
    ("site", "host", "version"),
    [("https://github.com", "github.com", "2026-03-10"), (SITE, "github.invalid", "2022-11-28")],
)
@with_github
async def test_each_site_has_its_own_commit_address_api_version_and_graphql_route(github, site, host, version):
    user_id = github.repo.render_user("agent")["id"]
    assert await github.client.get_commit_identity() == CommitIdentity("agent", f"{user_id}+agent@users.noreply.{host}")
    issue = github.repo.create_pull("agent", "imp/7", draft=True)
    await github.client.edit_pull("1", PullChange(is_draft=False))
    assert not issue.pull.draft and github.service.api_versions == {version}


@with_github
async def test_an_exhausted_graphql_quota_stops_no_other_request(github):
    github.repo.create_pull("agent", "imp/7", draft=True)
    github.service.usage["agent", "graphql"] = (5000, int(get_time()) + 1000)
    for _ in range(2):
        with pytest.raises(Unavailable, match=r"rate limit|quota") as caught:
            await github.client.edit_pull("1", PullChange(is_draft=False))
        assert not isinstance(caught.value, RateLimited)
    assert sum(request.path.endswith("graphql") for request in github.server.requests) == 1
    await github.client.comment("1", "A lease renewal", "key")
    assert (await github.client.open_pull("imp/8", "main", "Fix", "")).state == "open"
    await anyio.sleep(1001)
    assert not (await github.client.edit_pull("1", PullChange(is_draft=False))).is_draft


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ({"message": "You have exceeded a secondary rate limit."}, RateLimited),
        ({"message": "Something went wrong while executing your query."}, Unavailable),
        ({"message": "Could not resolve to a node", "type": "NOT_FOUND"}, NotFound),
        ({"message": "Resource not accessible by integration", "type": "FORBIDDEN"}, Rejected),
    ],
)
@with_github
async def test_a_graphql_error_with_status_200_is_raised(github, error, expected):
    github.repo.create_pull("agent", "imp/7", draft=True)
    github.server.inject_fault("POST", "graphql", 200, {"data": None, "errors": [error]})
    with pytest.raises(expected, match=error["message"]) as caught:
        await github.client.edit_pull("1", PullChange(is_draft=False))
    assert type(caught.value) is expected
