"""Several repositories on the fake GitHub, on a virtual clock."""

from contextlib import asynccontextmanager

import anyio
import pytest

from adapters.trackers.github import provider
from runtime.domain.errors import RepositoryUnavailable, SettingsError, Unavailable
from runtime.domain.model.items import Blocker, Change, Draft
from runtime.domain.model.pulls import PullChange
from runtime.testing import conformance
from tests.support.conformance import assert_conforms
from tests.support.fakes.github.harness import with_github
from tests.support.feeds import FeedReader, ProblemLog

OPTIONS = {"repo": "acme/*", "coordination_repo": "acme/app"}


class OrganisationReader(FeedReader):
    def __init__(self, github, client, problems):
        super().__init__(client)
        self.github, self.problems = github, problems.messages

    async def poll_after(self, seconds=10):
        """Return the method and status of each of the poll's requests."""
        await anyio.sleep(seconds)
        async with self.github.record_requests() as requests:
            await self.read_round()
        return requests

    def get_skip_reasons(self):
        return {each.name: each.skip_reason for each in self.client.get_repositories()}


@asynccontextmanager
async def open_feed(github, **options):
    problems = ProblemLog()
    async with github.connect(options=OPTIONS | options, observer=problems) as client:
        await client.check()
        feed = OrganisationReader(github, client, problems)
        await feed.read_round()
        yield feed


def add_repository(github, name, **settings):
    """Return a new repository of `acme`, and its first issue."""
    repo = github.service.add_repository(f"acme/{name}", **settings)
    return repo, repo.create_issue("reviewer", f"In {name}")


@with_github
async def test_a_second_repository_conforms(github):
    add_repository(github, "site")
    github.service.write_limits = ()
    async with open_feed(github, writes_per_hour=6000) as feed:
        client = feed.client.select_repository("101")
        await client.prepare_labels((), create=True)
        subject = conformance.Subject(client, provider.traits, provider.labels)
        # Only the coordination repository has tracking issues.
        names = [name for name in conformance.CHECKS if name != "the_feed_starts_with_open_and_tracking_items"]
        results = [await conformance.run(name, subject) for name in names]
    for result in results:
        assert_conforms("github", result)
    assert not github.repo.issues


@with_github
async def test_a_poll_of_100_repositories_reads_only_those_that_changed(github):
    repos = [github.service.add_repository(f"acme/r{number}") for number in range(99)]
    issues = [repo.create_issue("reviewer", "Work") for repo in repos[:5]]
    await anyio.sleep(20)
    async with open_feed(github) as feed:
        assert len(feed.items) == 5 and len(github.server.requests) <= 2 * 100 + 12
        polls = [await feed.poll_after(20) for _ in range(6)]
        assert max(map(len, polls)) == 3
        assert {request for poll in polls for request in poll} == {("POST", 200), ("GET", 304)}

        repos[3].add_comment(issues[3], "reviewer", "Hello")
        repos[70].create_pull("teammate", "fix")
        assert len(await feed.poll_after(1)) <= 3 + 2 * 2
        assert feed.list_bodies("1@104") == ["Hello"] and feed.items["1@171"].is_pull
        async with github.record_requests() as requests:
            assert len(await feed.client.candidates()) == 6
        assert len(requests) <= 3 + 6


@with_github
async def test_a_change_that_a_replica_shows_late_is_not_lost(github):
    site, issue = add_repository(github, "site")
    async with open_feed(github) as feed:
        await feed.poll_after(100)
        github.service.lag = 12
        site.add_comment(issue, "reviewer", "Late")
        await feed.poll_after(5)
        assert not feed.comments
        await feed.poll_after(3600)
        assert feed.list_bodies("1@101") == ["Late"]


@with_github
async def test_an_edit_arrives_for_claimed_items_also_when_polls_are_rare(github):
    claims = []
    for name in "abc":
        repo, issue = add_repository(github, name)
        repo.add_labels(issue, "teammate", ["agent/claimed"])
        claims.append((repo, repo.add_comment(issue, "teammate", "Claimed")))
    await anyio.sleep(3 * 86400)
    async with open_feed(github) as feed:
        for text in ("Renewed", "Renewed after two days"):
            for repo, comment in claims:
                repo.update_fields(comment, body=text)
            for _ in range(6):
                await feed.poll_after(61)
            assert [comment.body for comment in feed.comments.values()] == [text] * 3
            await anyio.sleep(2 * 86400)
            await feed.client.candidates()


@with_github
async def test_a_new_repository_is_backfilled_without_its_old_comments(github):
    async with open_feed(github) as feed:
        site, issue = add_repository(github, "site", private=True, visibility="internal")
        site.add_comment(issue, "reviewer", "Old")
        for number in range(120):
            site.create_issue("reviewer", f"Task {number}")
        await feed.poll_after(61)
        assert len(feed.items) == 121 and not feed.comments
        assert [each.is_private for each in feed.client.get_repositories()] == [False, True]
        site.add_comment(issue, "reviewer", "New")
        await feed.poll_after()
        assert feed.list_bodies("1@101") == ["New"]


@with_github
async def test_a_renamed_repository_keeps_its_ids_when_another_takes_its_name(github):
    site, issue = add_repository(github, "site")
    async with open_feed(github) as feed:
        site.rename("acme/web")
        assert [item.identifier for item in await feed.client.fetch(["1@101"])] == ["web#1"]
        site.rename("acme/www")
        add_repository(github, "web")
        site.add_comment(issue, "reviewer", "Hello")
        await feed.poll_after()
        assert (feed.items["1@101"].title, feed.items["1@101"].identifier) == ("In site", "www#1")
        await feed.client.comment("1@101", "Reply", "key")
        assert [comment.body for comment in issue.comments] == ["Hello", "Reply"]


@with_github
async def test_a_renamed_owner_is_followed(github):
    site, _ = add_repository(github, "site")
    async with open_feed(github) as feed:
        github.service.owner_ids = {"globex": github.repo.render_user("acme")["id"]}
        github.service.owner_types = {"globex": "Organization"}
        github.repo.rename("globex/app")
        site.rename("globex/site")
        await feed.poll_after(61)
        assert [each.full_name for each in feed.client.get_repositories()] == ["globex/app", "globex/site"]


@pytest.mark.parametrize("loss", ["deleted", "hidden", "transferred"])
@with_github
async def test_a_lost_repository_stops_no_other_and_its_items_do_not_look_deleted(github, loss):
    (site, _), (docs, issue) = add_repository(github, "site"), add_repository(github, "docs")
    async with open_feed(github) as feed:
        match loss:
            case "deleted":
                github.service.repos.remove(site)
            case "hidden":
                del site.roles["agent"]
            case "transferred":
                site.rename("globex/site")
        docs.add_comment(issue, "reviewer", "Hello")
        await feed.poll_after()
        assert feed.list_bodies("1@102") == ["Hello"]
        assert feed.get_skip_reasons() == {"app": None, "docs": None} and not feed.problems
        assert [item.id for item in await feed.client.candidates()] == ["1@102"]
        with pytest.raises(RepositoryUnavailable):
            await feed.client.fetch(["1@101"])


@with_github
async def test_an_archived_repository_resumes_from_its_position(github):
    site, issue = add_repository(github, "site")
    async with open_feed(github) as feed:
        site.update_fields(issue, state="closed")
        site.settings["archived"] = True
        await feed.poll_after()
        assert feed.get_skip_reasons()["site"] == "it is archived" and feed.items["1@101"].open
        with pytest.raises(RepositoryUnavailable, match="archived"):
            await feed.client.comment("1@101", "Hello", "key")
        site.settings["archived"] = False
        await feed.poll_after(3600)
        assert not feed.items["1@101"].open


@with_github
async def test_a_repository_that_the_token_cannot_write_is_named_and_skipped(github):
    (site, _), (docs, _) = add_repository(github, "site"), add_repository(github, "docs")
    site.roles["agent"], docs.denied_operations = "read", ("issues/create",)
    async with open_feed(github) as feed:
        assert list(feed.items) == ["1@102"]
        with pytest.raises(RepositoryUnavailable, match="not accessible by personal access token"):
            await feed.client.comment("1@102", "Hello", "key")
        await feed.poll_after(61)
        assert all(f"acme/{name} (the credential cannot" in feed.problems["repositories"] for name in ("site", "docs"))
        await feed.poll_after(1800)
        await feed.poll_after()
        assert feed.get_skip_reasons()["docs"] is None


@with_github
async def test_a_repository_whose_issues_are_denied_does_not_fail_the_first_sync(github):
    (site, _), _ = add_repository(github, "site"), add_repository(github, "docs")
    site.denied_operations = ("issues/",)
    async with open_feed(github) as feed:
        assert list(feed.items) == ["1@102"] and "acme/site" in feed.problems["unreadable repositories"]


@with_github
async def test_a_repository_that_keeps_failing_is_reported_and_read_later(github):
    (site, issue), (docs, other) = add_repository(github, "site"), add_repository(github, "docs")
    async with open_feed(github) as feed:
        github.server.inject_fault("GET", "/site/issues", 502, times=100)
        site.add_comment(issue, "reviewer", "One")
        docs.add_comment(other, "reviewer", "Two")
        for _ in range(2):
            with pytest.raises(Unavailable):
                await feed.poll_after()
        await feed.poll_after()
        assert feed.list_bodies("1@102") == ["Two"] and "acme/site" in feed.problems["unreadable repositories"]
        for _ in range(2):
            assert feed.unread_ids == ["101"]
            await feed.poll_after()
        github.server.clear_faults()
        await feed.poll_after(61)
        assert feed.list_bodies("1@101") == ["One"] and not feed.problems and not feed.unread_ids


@pytest.mark.parametrize("fault", ["quota", "timeout", "permission"])
@with_github
async def test_without_the_query_each_repository_is_read(github, fault):
    site, issue = add_repository(github, "site")
    await anyio.sleep(2 * 86400)
    async with open_feed(github) as feed:
        match fault:
            case "quota":
                github.service.usage["agent", "graphql"] = 5000, int(github.repo.clock()) + 3600
            case "timeout":
                github.server.inject_fault("POST", "graphql", 502, times=100)
            case "permission":
                site.denied_operations = ("pullRequests",)
        site.add_comment(issue, "reviewer", "Hello")
        await feed.poll_after()
        assert feed.list_bodies("1@101") == ["Hello"] and "for changes" in feed.problems["change query"]


@with_github
async def test_frequent_polls_use_at_most_half_of_each_quota(github, monkeypatch):
    monkeypatch.setattr("adapters.trackers.github.activity.BURST_SECONDS", 0)
    add_repository(github, "site")
    async with open_feed(github) as feed:
        start_time = anyio.current_time()
        for _ in range(11):
            await feed.poll_after(0)
        assert anyio.current_time() - start_time >= 10 * 3600 / 2500
        github.service.usage["agent", "graphql"] = 5000, int(github.repo.clock()) + 3600
        await feed.poll_after(0)
        with pytest.raises(Unavailable, match="GraphQL quota"):
            await feed.poll_after(0)


@with_github
async def test_a_cursor_passes_between_one_repository_and_several(github):
    add_repository(github, "site")
    issue = github.repo.create_issue("reviewer", "One")
    await github.poll_feed()
    github.repo.add_comment(issue, "reviewer", "First")
    await anyio.sleep(600)
    async with github.connect(options=OPTIONS) as client:
        feed = FeedReader(client)
        feed.cursor = github.cursor
        await feed.read_round()
    assert feed.list_bodies("1") == ["First"] and feed.get_identifiers() == {"1": "app#1", "1@101": "site#1"}
    github.repo.add_comment(issue, "reviewer", "Second")
    await anyio.sleep(600)
    github.cursor = feed.cursor
    assert [comment.body for comment in (await github.poll_feed())[1]] == ["Second"]


@with_github
async def test_relations_and_pull_requests_work_across_repositories(github):
    (site, issue), parent = add_repository(github, "site"), github.repo.create_issue("reviewer", "Plan")
    async with open_feed(github) as feed:
        client = feed.client
        for _ in range(2):
            await client.link("1@101", "blocked-by", "1")
            await client.add_child("1", "1@101")
        assert (issue.blockers, issue.parent) == ([parent], parent)
        assert await client.blockers("1@101") == (Blocker("1"),)
        pull = await client.select_repository("101").open_draft_pull("fix", "main", "Fix", "")
        await client.edit_pull(pull.id, PullChange(is_draft=False))
        assert pull.id == "2@101" and not site.issues[2].pull.draft


@with_github
async def test_writes_to_all_repositories_share_one_pace(github):
    for name in "abc":
        add_repository(github, name)
    async with open_feed(github) as feed:
        for repository_id in ("101", "102", "103"):
            item = await feed.client.create(Draft(title="New", repository_id=repository_id), "key")
            await feed.client.update(item, Change(title="Edited"))
    times = [request.time for request in github.server.requests if request.is_write]
    assert len(times) == 6 and times[3] - times[0] >= 2.99


@with_github
async def test_a_list_may_name_repositories_and_a_user(github):
    github.service.owner_types["ann"] = "User"
    for name in ("acme/site", "acme/unlisted", "ann/blog"):
        github.service.add_repository(name, private=True).create_issue("reviewer", "Work")
    async with open_feed(github, repo=("ACME/Site", "Ann/*")) as feed:
        assert list(feed.get_identifiers().values()) == ["acme/site#1", "ann/blog#1"]
    with pytest.raises(SettingsError, match=r"names nobody/\*, whose owner does not exist"):
        async with open_feed(github, repo="nobody/*"):
            pass


@with_github
async def test_a_forge_for_another_tracker_serves_repositories_without_issues(github):
    github.repo.settings["has_issues"] = False
    github.service.add_repository("acme/site", has_issues=False).create_pull("teammate", "fix")
    async with github.connect(options=OPTIONS, needs_issues=False) as client:
        await client.check()
        await (feed := FeedReader(client)).read_round()
        assert feed.items["1@101"].is_pull
