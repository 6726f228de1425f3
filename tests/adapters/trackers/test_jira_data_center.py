"""The `jira` kind against the fake Data Center, on a virtual clock."""

from functools import partial

import anyio
import pytest
import trio.testing

from adapters.trackers import jira
from adapters.trackers.jira.options import is_cloud_url, parse_site_url
from runtime.domain.errors import NotFound, RateLimited, Rejected, SettingsError, Unauthorized, Unavailable
from runtime.domain.model.items import Change
from runtime.testing import conformance
from tests.support.conformance import assert_conforms, create_epic
from tests.support.fakes.jira import DataCenterDriver
from tests.support.fakes.jira.clients import ProblemObserver, connect, poll_round
from tests.support.fakes.jira.state import BOT, CUSTOMER, READER

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}


@pytest.fixture
async def site():
    start = anyio.current_time()
    site = DataCenterDriver(clock=lambda: 1_800_000_000 + anyio.current_time() - start)
    yield site
    assert not site.violations


@pytest.fixture
async def client(site):
    async with connect(site) as client:
        yield client


@pytest.mark.parametrize("name", conformance.CHECKS)
async def test_conforms_with_short_pages_and_a_lagging_search(site, client, name):
    site.state.lag, site.api.page_size = 5, 2
    for title in "abc":
        site.offer_item(title)
    subject = conformance.Subject(client, jira.provider.traits, jira.provider.labels)
    subject.create_parent = partial(create_epic, site)
    assert_conforms("jira", await conformance.run(name, subject))


async def test_detection_is_repeated_after_an_outage_and_then_kept(site, client):
    key = site.offer_item("Work")
    site.server.inject_fault("GET", "/serverInfo$", 503, times=3)
    with pytest.raises(Unavailable):
        await client.check()
    await client.check()
    site.requests.clear()
    assert [item.url for item in await client.candidates()] == [f"http://127.0.0.1/jira/browse/{key}"]
    assert [request.path for request in site.requests] == ["/jira/rest/api/2/search"]


@pytest.mark.parametrize(
    "path", ["/", "/browse/ENG-1?a=b", "/secure/Dashboard.jspa", "/projects/ENG/issues", "/rest/api/2"]
)
def test_the_context_path_is_kept_from_any_page_url(path):
    assert parse_site_url(f"https://example.org/issues{path}") == "https://example.org/issues"


def test_only_atlassians_hosts_need_no_detection():
    urls = ("https://acme.atlassian.net", "https://api.atlassian.com/ex/jira/1", "https://a.atlassian.net.example.org")
    assert list(map(is_cloud_url, urls)) == [True, True, False]


@pytest.mark.parametrize("closed_count", [1, 3, 8])
async def test_issues_that_leave_a_search_between_pages_hide_no_other(site, client, closed_count):
    issues, site.api.page_size = [site.state.create_issue(str(number)) for number in range(14)], 4
    pages = [await client.changes(None)]
    pages.append(await client.changes(pages[-1].cursor))
    for issue in issues[:closed_count]:
        site.state.update_issue(issue, status="Done")
    pages += (await poll_round(client, pages[-1].cursor))[1]
    assert {item.id for page in pages for item in page.items} >= {issue["id"] for issue in issues[closed_count:]}


async def test_two_changes_within_one_second_are_both_shown(site, client):
    issue = site.state.create_issue("Work")
    cursor, _ = await poll_round(client)
    await anyio.sleep(10)
    for text, delay in (("first", 0.3), ("second", 10)):
        site.state.add_comment(issue, text)
        await anyio.sleep(delay)
        cursor, (page,) = await poll_round(client, cursor)
        assert page.comments[-1].body == text
    site.requests.clear()
    _, (page,) = await poll_round(client, cursor)
    assert not page.items and len(site.requests) == 1


async def test_many_issues_are_fetched_by_one_search_and_an_unindexed_one_is_not_lost(site, client):
    ids, site.state.lag = [site.state.create_issue(str(number))["id"] for number in range(30)], 10
    await anyio.sleep(20)
    ids.append(site.state.create_issue("Not indexed yet")["id"])
    await client.whoami()
    site.requests.clear()
    assert [item.id for item in await client.fetch([*ids, "999999"])] == ids
    assert len(site.requests) == 3


async def test_accounts_are_user_names_in_items_events_and_mentions(site, client):
    issue = site.state.create_issue("Work", by=CUSTOMER)
    site.state.update_issue(issue, assignee=BOT)
    site.state.add_comment(issue, "[~board.mate] please", by=READER)
    thread = await client.read((await client.fetch([issue["key"]]))[0])
    assert (thread.item.author, thread.item.assignees, await client.whoami()) == (
        "guest",
        ("Board.Mate",),
        "Board.Mate",
    )
    assert [(event.kind, event.value, event.actor) for event in thread.events] == [("assigned", "Board.Mate", "rita")]
    assert [(comment.author, comment.body) for comment in thread.comments] == [("tom", "@board.mate please")]
    await client.comment(issue["id"], "@tom and @rita: add @Override?", "k")
    assert issue["comments"][-1]["body"] == "[~tom] and [~rita]: add @Override?"
    await client.update(thread.item, Change(assignees=()))
    assert issue["assignee"] is None


async def test_an_editor_with_a_longer_name_does_not_make_an_account_trusted(client):
    assert [await client.can_write(name) for name in ("Tom.Lee@example.org", "tom")] == [True, False]


async def test_a_closing_transition_gets_its_resolution(site, client):
    issue, site.state.requires_resolution = site.state.create_issue("Work"), True
    await client.update((await client.fetch([issue["id"]]))[0], Change(state_type="completed"))
    assert (issue["status"], issue["resolution"]) == ("Done", "Done")


async def test_a_parent_that_is_no_epic_is_rejected_and_not_taken_for_deleted(site, client):
    parent, child = site.state.create_issue("Task"), site.state.create_issue("Step")
    with pytest.raises(Rejected, match="ENG-2 below ENG-1, which must be an epic") as raised:
        await client.add_child(parent["id"], child["id"])
    assert not isinstance(raised.value, NotFound)


async def test_an_expired_token_is_not_an_empty_board(site):
    site.offer_item("Work")
    async with connect(site, api_key="token-that-expired") as client:
        with pytest.raises(Unauthorized):
            await client.candidates()


async def test_a_rate_limit_without_a_delay_pauses_until_the_next_refill(site, client):
    issue = site.state.create_issue("Work")
    headers = {"Retry-After": 0, "X-RateLimit-Interval-Seconds": 60, "X-RateLimit-Remaining": 0}
    site.server.inject_fault("POST", "/comment$", 429, headers=headers)
    with pytest.raises(RateLimited) as raised:
        await client.comment(issue["id"], "Hello", "k")
    assert raised.value.retry_after == 60


async def test_startup_needs_no_permission_to_browse_users(site):
    observer = ProblemObserver()
    site.server.inject_fault("GET", "/user$", 403, {"errorMessages": ["You do not have the permission."]})
    async with connect(site, observer=observer) as client:
        await client.check()
    assert 403 in site.server.statuses and not observer.problems


async def test_startup_reports_an_unknown_user_and_names_a_missing_permission(site):
    observer, site.api.denied_permissions = ProblemObserver(), {"TRANSITION_ISSUES"}
    async with connect(site, reviewer="rita@example.org", observer=observer) as client:
        with pytest.raises(SettingsError, match="lacks these permissions in ENG: TRANSITION_ISSUES"):
            await client.check()
    assert "Jira has no user rita@example.org" in observer.problems["user names"]
