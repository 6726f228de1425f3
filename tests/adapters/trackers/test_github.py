"""The GitHub tracker, against the fake."""

import hmac
from pathlib import Path

import anyio
import pytest

from adapters.trackers.github import provider
from adapters.trackers.github.feed import OVERLAP_SECONDS
from adapters.trackers.github.options import Options, parse_endpoint
from runtime.domain.errors import NotFound, Rejected, SettingsError, TrackerReadOnly, Unauthorized, Unavailable
from runtime.domain.model.items import Blocker, Change, Draft
from runtime.domain.model.labels import Labels
from runtime.domain.ports.tracker import Connection
from runtime.settings.load import load_settings
from runtime.testing import conformance
from tests.support.conformance import assert_conforms
from tests.support.fakes.github import open_driver
from tests.support.fakes.github.harness import with_github

LABELS = Labels()


@pytest.mark.parametrize("lag", [0, 5])
@pytest.mark.parametrize("name", conformance.CHECKS)
@with_github
async def test_conforms(github, name, lag):
    github.service.lag = lag
    result = await conformance.run(name, conformance.Subject(github.client, provider.traits, provider.labels))
    assert_conforms("github", result)


@with_github
async def test_a_sub_issue_is_added_once_after_a_lost_reply(github):
    parent, child, _ = (github.repo.create_issue("reviewer", title) for title in ("Plan", "First", "Second"))
    github.server.inject_fault("POST", "/sub_issues$", applied=True)
    with pytest.raises(Unavailable):
        await github.client.add_child("1", "2")
    await github.client.add_child("1", "2")
    assert child.parent is parent
    assert sum(request.is_write for request in github.server.requests) == 1
    github.server.inject_fault("POST", "/sub_issues$", 404)
    with pytest.raises(Rejected, match="has no sub-issues"):
        await github.client.add_child("1", "3")


@pytest.mark.anyio
async def test_the_driver_serves_a_client_over_loopback():
    with open_driver() as driver:
        table = driver.tracker
        options = Options(**{key: table[key] for key in ("repo", "writes_per_minute", "writes_per_hour")})
        connection = Connection(name="main", options=options, endpoint=table["endpoint"], api_key=table["api_key"])
        number, blocker = driver.offer_item("Fix it"), driver.post_blocker()
        driver.add_comment(number, "Please")
        driver.hold_item(number)
        async with provider.connect(connection) as client:
            await client.check()
            await client.prepare_labels((), create=True)
            item, announcement = await client.fetch([number, blocker])
            assert item.has(LABELS.ready) and item.has(LABELS.hold) and announcement.has(LABELS.ci_blocker)
            driver.release_item(number)
            driver.close_blocker(blocker)
            assert [(i.id, i.labels) for i in await client.candidates()] == [(number, (LABELS.ready,))]
            await client.comment(number, "Which?", "key")
            assert not driver.is_parked(number) and not driver.is_done(number)
            await client.update(item, Change(add_labels=(LABELS.needs_input,), state_type="completed"))
        assert driver.is_parked(number) and driver.is_done(number)
        assert driver.list_comments(number) == ["Please", "Which?"]
        assert not driver.violations


def test_the_sample_fleet_loads():
    sample = Path(__file__).parents[3] / "config/trackers/github.toml"
    tracker = load_settings(sample, {"GITHUB_TOKEN": "a-dummy-token", "ANTHROPIC_API_KEY": "a-dummy-key"}).trackers[
        "main"
    ]
    assert (tracker.options.repo, tracker.endpoint) == ("acme/app", provider.endpoint)


@pytest.mark.parametrize(
    ("endpoint", "site", "api"),
    [
        ("https://api.github.com", "https://github.com", "https://api.github.com"),
        ("https://GitHub.com/", "https://github.com", "https://api.github.com"),
        ("https://acme.ghe.com", "https://acme.ghe.com", "https://api.acme.ghe.com"),
        ("https://git.example.org", "https://git.example.org", "https://git.example.org/api/v3"),
        ("https://git.example.org/api/v3/", "https://git.example.org", "https://git.example.org/api/v3"),
    ],
)
def test_the_endpoint_may_be_the_site_or_api_url(endpoint, site, api):
    assert parse_endpoint(endpoint) == (site, api)


@with_github
async def test_an_idle_poll_is_two_free_requests(github):
    github.repo.add_comment(github.repo.create_issue("reviewer", "One"), "reviewer", "Hello")
    for _ in range(5):
        await github.poll_feed()
        await anyio.sleep(10)
    usage = github.service.usage["agent"]
    async with github.record_requests() as requests:
        for _ in range(100):
            assert await github.poll_feed() == ([], [])
            await anyio.sleep(10)
    assert requests == [("GET", 304)] * 200
    assert github.service.usage["agent"] == usage


@with_github
async def test_the_feed_shows_a_change_that_appears_behind_a_newer_one(github):
    await github.poll_feed()
    await anyio.sleep(100)
    issue = github.repo.create_issue("reviewer", "One")
    github.repo.add_comment(issue, "reviewer", "newer")
    await github.poll_feed()
    github.repo.add_comment(issue, "reviewer", "slow").updated -= OVERLAP_SECONDS - 1
    assert "slow" in [comment.body for comment in (await github.poll_feed())[1]]


@with_github
async def test_a_first_sync_misses_nothing_while_issues_close(github):
    for _ in range(330):
        github.repo.create_issue("reviewer", "Old")
        await anyio.sleep(1)
    closing = iter(github.repo.issues.values())
    items, _ = await github.poll_feed(after_page=lambda: github.repo.update_fields(next(closing), state="closed"))
    assert {int(item.id) for item in items} == set(github.repo.issues)
    assert "1" in [item.id for item in (await github.poll_feed())[0] if not item.open]


@with_github
async def test_a_bulk_edit_within_one_second_is_reported_and_then_not_repeated(github):
    await github.poll_feed()
    for _ in range(1110):
        github.repo.create_issue("reviewer", "Imported")
    await anyio.sleep(OVERLAP_SECONDS + 5)
    assert len({item.id for item in (await github.poll_feed())[0]}) == 1110
    async with github.record_requests() as requests:
        assert await github.poll_feed() == ([], [])
    assert len(requests) == 2


@with_github
async def test_a_full_page_that_is_unchanged_does_not_hide_the_next(github):
    issue = github.repo.create_issue("reviewer", "Busy")
    for index in range(100):
        github.repo.add_comment(issue, "reviewer", str(index))
    item = await github.fetch_item(issue)
    github.service.lag = 100  # the timeline lags too
    await github.client.read(item)
    github.repo.add_comment(issue, "reviewer", "100")
    assert [comment.body for comment in (await github.client.read(item)).comments] == list(map(str, range(101)))


@with_github
async def test_events_are_ordered_among_the_comments(github):
    issue = github.repo.create_issue("reviewer", "One", labels=[LABELS.ready], assignees=["agent"])
    github.repo.add_comment(issue, "agent", "Claimed")
    await anyio.sleep(5)
    github.repo.assign_issue(issue, "teammate", ["reviewer"])
    github.repo.remove_label(issue, "reader", LABELS.ready)
    thread = await github.client.read(await github.fetch_item(issue))
    (claim,) = thread.comments
    assert [(e.kind, e.value, e.actor, e.position > claim.position) for e in thread.events] == [
        ("labelled", LABELS.ready, "reviewer", False),
        ("assigned", "agent", "reviewer", False),
        ("assigned", "reviewer", "teammate", True),
        ("unlabelled", LABELS.ready, "reader", True),
    ]


@with_github
async def test_only_the_role_determines_write_access(github):
    issue = github.repo.create_issue("reviewer", "One")
    for login in ("reader", "renovate[bot]", None):
        github.repo.add_comment(issue, login, "Do it")
    assert [(c.author, c.author_can_write, c.author_is_bot) for c in (await github.poll_feed())[1]] == [
        ("reader", None, False),
        ("renovate[bot]", None, True),
        ("ghost", False, False),
    ]
    logins = ("Reviewer", "teammate", "reader", "stranger", "renovate[bot]", "..")
    assert [await github.client.can_write(login) for login in logins] == [True, True, False, False, False, False]
    assert [await github.client.is_member(login) for login in logins] == [True, True, True, False, False, False]


@with_github
async def test_a_label_is_never_created_by_being_used(github):
    item = await github.fetch_item(github.repo.create_issue("reviewer", "One"))
    assert LABELS.ready in await github.client.prepare_labels((), create=False)
    with pytest.raises(Rejected, match="no label 'agent/ready'"):
        await github.client.update(item, Change(add_labels=(LABELS.ready,)))
    with pytest.raises(Rejected, match="no label 'agent/ready'"):
        await github.client.create(Draft(title="Two", labels=(LABELS.ready,)), "key")
    assert not github.repo.labels


@with_github
async def test_a_label_that_is_known_to_be_deleted_is_not_created_by_being_used(github):
    item = await github.fetch_item(github.repo.create_issue("reviewer", "One"))
    github.repo.labels["bug"] = "bug"
    await github.client.prepare_labels((), create=False)
    del github.repo.labels["bug"]
    assert await github.client.list_label_ids() == {}
    with pytest.raises(Rejected, match="no label 'bug'"):
        await github.client.update(item, Change(add_labels=("bug",)))
    assert not github.repo.labels


@with_github
async def test_creating_a_label_succeeds_if_the_reply_is_lost(github):
    github.server.inject_fault("POST", "/labels$", 502, applied=True)
    assert await github.client.prepare_labels(["area/ui"], create=True) == []
    assert len(github.repo.labels) == len(LABELS.by_key()) + 1


@with_github
async def test_silently_dropped_changes_are_rejected(github):
    item = await github.fetch_item(github.repo.create_issue("agent", "One", labels=["bug"]))
    github.repo.labels["new"], github.repo.roles["agent"] = "new", "read"
    for change in (Change(add_labels=("new",)), Change(assignees=("reviewer",)), Change(remove_labels=("bug",))):
        with pytest.raises(Rejected, match="GitHub did not"):
            await github.client.update(item, change)
    with pytest.raises(Rejected, match="GitHub did not"):
        await github.client.create(Draft(title="Two", labels=("new",)), "key")


@with_github
async def test_removing_absent_labels_sends_no_write(github):
    issue = github.repo.create_issue("reviewer", "One", labels=[LABELS.claimed])
    stale = await github.fetch_item(issue)
    github.repo.add_labels(issue, "reviewer", [LABELS.review, "a?b/#c"])
    async with github.record_requests() as requests:
        item = await github.client.update(stale, Change(remove_labels=(*LABELS.owned, "a?b/#c")))
    assert (item.labels, issue.labels) == ((), [])
    assert requests == [("GET", 200), *[("DELETE", 200)] * 3]


@with_github
async def test_cancelled_is_closed_as_not_planned(github):
    issue = github.repo.create_issue("reviewer", "One")
    item = await github.client.update(await github.fetch_item(issue), Change(state_type="canceled"))
    assert (item.state_type, issue.state_reason) == ("canceled", "not_planned")
    with pytest.raises(Rejected, match="only open and closed"):
        await github.client.update(item, Change(state="Doing"))


@with_github
async def test_an_error_includes_the_replys_details(github):
    item = await github.fetch_item(github.repo.create_issue("reviewer", "One"))
    with pytest.raises(Rejected, match="body is too long"):
        await github.client.comment(item.id, "x" * 70_000, "key")
    with pytest.raises(Rejected, match="assignees invalid"):
        await github.client.update(item, Change(assignees=("nobody",)))
    headers = {"x-accepted-github-permissions": "issues=write"}
    github.server.inject_fault(
        "POST", "", 403, {"message": "Resource not accessible by personal access token"}, headers
    )
    with pytest.raises(Unauthorized, match="needs issues=write"):
        await github.client.comment(item.id, "Hello", "key")
    github.server.inject_fault("POST", "", 403, {"message": "Repository was archived so is read-only."})
    with pytest.raises(TrackerReadOnly):
        await github.client.comment(item.id, "Hello", "key")


@pytest.mark.parametrize("status", [None, 502])
@with_github
async def test_a_comment_that_may_have_been_posted_is_not_sent_again(github, status):
    issue = github.repo.create_issue("reviewer", "One")
    github.server.inject_fault("POST", "/comments$", status, applied=True)
    with pytest.raises(Unavailable):
        await github.client.comment("1", "Hello", "key")
    assert len(issue.comments) == 1


@with_github
async def test_a_transferred_issue_is_not_found(github):
    item = await github.fetch_item(issue := github.repo.create_issue("reviewer", "One"))
    issue.repo = "acme/other"
    assert await github.client.fetch(["1", "comments", "01", "../1", ""]) == []
    with pytest.raises(NotFound):
        await github.client.update(item, Change(title="Two"))


@with_github
async def test_a_lost_or_renamed_repository_is_not_reported_as_deleted_issues(github):
    github.repo.create_issue("reviewer", "One").repo = github.repo.settings["full_name"] = "acme/renamed"
    with pytest.raises(Unavailable, match="moved to acme/renamed"):
        await github.client.fetch(["1"])
    del github.repo.roles["agent"]
    with pytest.raises(Unavailable, match="hidden"):
        await github.client.fetch(["1"])


@with_github
async def test_blockers_are_requested_only_for_issues_that_have_some(github):
    issue, local, foreign = (github.repo.create_issue("reviewer", title) for title in "ABC")
    item = await github.fetch_item(issue)
    assert item.blocked_by == ()
    await github.client.link("2", "blocks", "1")
    local.state, foreign.repo = "closed", "acme/other"
    issue.blockers.append(foreign)
    assert (await github.fetch_item(issue)).blocked_by is None
    assert (await github.client.read(item)).item.blocked_by == (Blocker("2", True), Blocker("acme/other#3", False))
    with pytest.raises(Rejected, match="no relates-to link"):
        await github.client.link("1", "relates-to", "2")


@pytest.mark.parametrize(
    ("api_key", "break_setup", "message"),
    [
        ("wrong", lambda github: None, "api_key is not accepted.*Bad credentials"),
        ("token-of-reader", lambda github: None, "api_key belongs to reader, who has no write access"),
        ("token-of-stranger", lambda github: None, "repo names acme/app, which does not exist"),
        (
            "token-of-agent",
            lambda github: setattr(github.service, "scopes", "gist, user"),
            "api_key lacks the scope repo",
        ),
        ("token-of-agent", lambda github: github.repo.settings.update(archived=True), "repo .* archived"),
        ("token-of-agent", lambda github: github.repo.settings.update(has_issues=False), "repo .* issues are disabled"),
        (
            "token-of-agent",
            lambda github: github.server.inject_fault("GET", "", 200, b"<html>"),
            "endpoint does not answer as GitHub",
        ),
        (
            "token-of-agent",
            lambda github: github.server.inject_fault("GET", "", 404),
            "endpoint does not answer as GitHub",
        ),
    ],
)
@with_github
async def test_start_up_names_the_wrong_key(github, api_key, break_setup, message):
    break_setup(github)
    async with github.connect(api_key) as client:
        with pytest.raises(SettingsError, match=f"^trackers.main.{message}"):
            await client.check()


@with_github
async def test_an_outage_at_start_up_is_not_a_settings_error(github):
    github.server.inject_fault("GET", "", 503, times=3)
    with pytest.raises(Unavailable):
        await github.client.check()


@with_github
async def test_a_dry_run_needs_only_to_read(github):
    async with github.connect("token-of-reader", read_only=True) as client:
        await client.check()
        assert await client.prepare_labels((), create=True)
    assert not any(request.is_write for request in github.server.requests)


@with_github
async def test_a_webhook_must_be_signed(github):
    body = b'{"action": "opened"}'
    signature = {"x-hub-signature-256": "sha256=" + hmac.new(b"secret", body, "sha256").hexdigest()}
    assert github.client.authentic(signature, body, "secret")
    assert not github.client.authentic(signature, body + b" ", "secret")
    assert not github.client.authentic(signature, body, "other")
    assert not github.client.authentic({}, body, "secret")
