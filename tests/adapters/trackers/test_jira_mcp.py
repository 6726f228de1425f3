"""The MCP kind, through the SDK's client and server, against the fake."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import pytest

from adapters.trackers import jira
from adapters.trackers.jira.mcp_holds import REVISION_LABEL, find_dropped_hold
from adapters.trackers.jira.mcp_session import classify_tool_error
from adapters.trackers.jira.options import ToolNames
from runtime.control import requests
from runtime.control.actions import release_item
from runtime.domain.errors import (
    NotFound,
    RateLimited,
    Rejected,
    SettingsError,
    Unauthorized,
    Unavailable,
    UnexpectedReply,
)
from runtime.domain.model.items import Blocker, Change, Event
from runtime.testing import conformance
from runtime.testing.scripted import Script
from tests.adapters.scenarios.runner import start_fleet
from tests.support.conformance import assert_conforms, create_epic
from tests.support.fakes.jira import HOLD, open_driver
from tests.support.fakes.jira.clients import ProblemObserver, build_connection, connect, poll_round
from tests.support.fakes.jira.mcp_server import OPERATIONS, PRIMARY_TOOLS
from tests.support.fakes.jira.state import BOT, REVIEWER

pytestmark = pytest.mark.anyio


@pytest.fixture
def site():
    with open_driver(mcp=True) as site:
        yield site
    assert not site.violations


async def test_conforms(site):
    site.api.page_size = 7
    async with connect(site) as client:
        await client.check()
        subject = conformance.Subject(client, jira.mcp_provider.traits, jira.mcp_provider.labels)
        subject.create_parent = partial(create_epic, site)
        results = [await conformance.run(name, subject) for name in conformance.CHECKS]
    for result in results:
        assert_conforms("jira-mcp", result)


async def test_an_item_lifecycle_and_an_idle_poll(site):
    key = site.offer_item("Work")
    async with connect(site) as client:
        cursor, (page,) = await poll_round(client)
        (item,) = page.items
        assert item.url == "https://acme.atlassian.net/browse/ENG-1"
        await client.comment(item.id, f"Which one, @{REVIEWER}?", "k")
        item = await client.update(item, Change(add_labels=("agent/needs-input",), assignees=(REVIEWER,)))
        assert site.is_parked(key) and site.list_comments(key) == [f"Which one, @{REVIEWER}?"]
        site.add_comment(key, "The first.")
        site.hold_item(key)
        blocker = site.post_blocker()
        cursor, (page,) = await poll_round(client, cursor)
        assert page.items[0].has("needs-feedback") and page.gaps == [item.id]
        assert (await client.read(item)).comments[-1].body == "The first."
        site.release_item(key)
        site.close_blocker(blocker)
        await client.update(item, Change(assignees=(), state_type="completed"))
        assert site.is_done(key) and site.is_done(blocker)
        cursor, _ = await poll_round(client, cursor)
        site.requests.clear()
        await poll_round(client, cursor)
        assert len(site.requests) == 1


async def test_links_are_read_only_where_they_may_have_changed(site):
    async def count_calls(request):
        site.requests.clear()
        return await request, len(site.requests)

    site.offer_item("Blocked"), site.offer_item("Blocker")
    async with connect(site) as client:
        ids = [item.id for item in await client.candidates()]
        (item, blocker), first_count = await count_calls(client.fetch(ids))
        assert (first_count, (await count_calls(client.fetch(ids)))[1]) == (4, 2)
        await client.link(item.id, "blocked-by", blocker.id)
        item = (await client.read(item)).item
        assert item.blocked_by == (Blocker(blocker.id, done=False),)
        assert (await client.update(item, Change(title="Renamed"))).blocked_by == item.blocked_by
        await client.update(blocker, Change(state_type="completed"))
        (item, _), call_count = await count_calls(client.fetch(ids))
        assert (item.blocked_by, call_count) == ((Blocker(blocker.id, done=True),), 3)


async def test_a_stdio_server_is_restarted_after_it_exits(site, tmp_path):
    key, pid = site.offer_item("Work"), tmp_path / "pid"
    command = [
        "sh",
        "-c",
        'echo $$ > "$0"; exec "$@"',
        str(pid),
        sys.executable,
        "-m",
        "tests.support.fakes.jira.mcp_server",
    ]
    jira_connection = build_connection(
        site, command=[*command, site.server.url], api_key="bot@example.org:token-of-the-bot"
    )
    async with jira.connect_mcp(replace(jira_connection, folder=Path(__file__).parents[3])) as client:
        assert await client.whoami() == BOT
        await anyio.run_process(["sh", "-c", 'kill -9 "$0"', pid.read_text().strip()])
        with pytest.raises(Unavailable):
            await client.candidates()
        assert [item.identifier for item in await client.candidates()] == [key]


async def test_tool_names_are_checked_and_can_be_changed(site):
    site.mcp_proxy.prefix = "jira__"
    with pytest.raises(SettingsError, match=r"main\.tool_names\.whoami is atlassianUserInfo.*jira__getJiraIssue"):
        async with connect(site) as client:
            await client.check()
    names = {role: f"jira__{getattr(ToolNames(), role)}" for role in ToolNames.__struct_fields__}
    async with connect(site, tool_names=names) as client:
        await client.check()


@pytest.mark.parametrize(
    ("table", "kind", "message"),
    [
        ({"api_key": "token-that-is-wrong"}, SettingsError, "api_key, with email, is not accepted"),
        ({"command": ["/no/such/server"]}, UnexpectedReply, "command leads to no MCP server"),
        ({"command": ["true"], "env": ["NO_SUCH_VARIABLE"]}, SettingsError, "env names NO_SUCH_VARIABLE"),
        ({"site": "other.atlassian.net"}, SettingsError, "projects cannot be searched.*cloudId"),
    ],
)
async def test_startup_names_the_key(site, table, kind, message):
    with pytest.raises(kind, match=rf"^trackers\.main\.{message}"):
        async with connect(site, **table) as client:
            await client.check()


async def test_truncated_search_pages_lose_nothing(site):
    created_keys, site.mcp_proxy.max_nodes = [site.offer_item(str(number)) for number in range(12)], 5
    async with connect(site) as client:
        assert [item.identifier for item in await client.candidates()] == created_keys


async def test_a_long_thread_is_read_in_pages_from_a_flat_list_of_tools(site):
    key, site.api.page_size = site.offer_item("Long"), 2
    site.mcp_proxy.listed_tools = [*PRIMARY_TOOLS, *OPERATIONS]
    for text in "abc":
        site.add_comment(key, text)
    async with connect(site) as client:
        await client.check()
        assert [comment.body for comment in (await client.read((await client.fetch([key]))[0])).comments] == [*"abc"]


async def test_a_server_of_version_1_is_refused_with_the_fix(site):
    site.mcp_proxy.listed_tools = ["atlassianUserInfo", "getJiraIssue", "addCommentToJiraIssue"]
    with pytest.raises(SettingsError, match=r"version 1 of Rovo's tools\. Use https://mcp\.atlassian\.com/v2/mcp"):
        async with connect(site) as client:
            await client.check()


async def test_a_site_without_html_gets_markdown(site):
    issue, observer, site.mcp_proxy.accepts_html = site.state.create_issue("Work"), ProblemObserver(), False
    async with connect(site, observer=observer) as client:
        assert (await client.comment(issue["id"], "**Done** with `a`", "k")).body == "**Done** with `a`"
    assert len(issue["comments"]) == 1 and "mentions notify nobody" in observer.problems["content format"]


CLAIM = Change(add_labels=("agent/claimed",), remove_labels=("agent/ready",))


def list_labels(issue):
    return [label for label in issue["labels"] if not REVISION_LABEL.fullmatch(label)]


def hold_before_next_edit(site, by=REVIEWER, others=None):
    """Add the hold label after the adapter has read the labels, and before Jira applies its write."""
    edit_issue = site.api.editIssue

    def hold_and_edit(request, issue):
        site.api.editIssue = edit_issue
        site.state.update_issue(issue, by=by, labels=[*(others or issue["labels"]), HOLD])
        return edit_issue(request, issue)

    site.api.editIssue = hold_and_edit


@pytest.mark.parametrize("person", [REVIEWER, BOT], ids=["own account", "shared account"])
async def test_a_hold_that_a_write_drops_is_restored_and_can_be_lifted(site, person):
    issue = site.state.create_issue("Work", "agent/ready")
    async with connect(site, reviewer=person) as client:
        (item,) = await client.fetch([issue["id"]])
        hold_before_next_edit(site, person)
        assert (await client.update(item, CLAIM)).has(HOLD)
        assert list_labels(issue) == ["agent/claimed", HOLD]
        await client.update(item, Change(add_labels=("agent/ready",), remove_labels=(HOLD,)))
        await client.update(item, CLAIM)
        assert (await client.read(item)).item.labels == ("agent/claimed",)
        site.hold_item(issue["key"])
        revisions = list(filter(REVISION_LABEL.fullmatch, issue["labels"]))
        site.state.update_issue(issue, by=person, labels=[*revisions, "agent/claimed", "bug"])
        assert not (await client.read(item)).item.has(HOLD)
        await client.update(item, Change(state_type="completed", remove_labels=("agent/claimed",)))
        assert issue["labels"] == ["bug"]


@pytest.mark.parametrize(
    ("person", "others"),
    [(REVIEWER, None), (BOT, None), (REVIEWER, ["agent/claimed"])],
    ids=["own account", "shared account", "no other label changes"],
)
async def test_a_dropped_hold_stays_in_force_after_a_stop_before_its_repair(site, person, others):
    issue = site.state.create_issue("Work", "agent/ready")
    async with connect(site, reviewer=person) as client:
        (item,) = await client.fetch([issue["id"]])
        hold_before_next_edit(site, person, others)
        site.server.inject_fault("GET", "/changelog$", 503)
        with pytest.raises(Unavailable):
            await client.update(item, CLAIM)
    assert list_labels(issue) == ["agent/claimed"]
    async with connect(site, reviewer=person) as restarted:
        thread = await restarted.read(item)
        assert thread.item.has(HOLD) and [event.kind for event in thread.events if event.value == HOLD] == ["labelled"]
        await restarted.update(item, CLAIM)
    assert list_labels(issue) == ["agent/claimed", HOLD]


async def test_a_new_fleet_keeps_a_hold_that_another_dropped_until_it_is_released(site, tmp_path):
    issue, script = site.state.create_issue("Work", "agent/ready", HOLD), Script()
    site.state.update_issue(issue, by=BOT, labels=["agent/ready", "boardmate-rev-0a1b2c"])
    async with start_fleet(tmp_path, site.tracker, script) as running:
        await running.wait_until(lambda: running.board.mirror.item(issue["id"]).has(HOLD))
        await running.wait_until_idle()
        assert not script.turns and not issue["comments"]
        await release_item(running.fleet, requests.Release(item=issue["key"]))
        await running.wait_until(lambda: site.is_done(issue["key"]))


@pytest.mark.parametrize(
    ("actor", "kind", "label", "expected"),
    [
        (BOT, "labelled", "boardmate-rev-0a1b2c", True),
        (BOT, "unlabelled", "boardmate-rev-0a1b2c", True),
        ("another-fleet", "labelled", "boardmate-rev-0a1b2c", True),
        (REVIEWER, "unlabelled", "boardmate-rev-0a1b2c", False),
        (BOT, "labelled", "agent/ready", False),
    ],
)
def test_only_a_fleets_replacement_counts_as_a_dropped_hold_at_any_delay(actor, kind, label, expected):
    events = [Event("labelled", HOLD, REVIEWER, 0), Event("unlabelled", HOLD, actor, 9e6)]
    assert bool(find_dropped_hold([*events, Event(kind, label, actor, 9e6)], HOLD, BOT)) is expected


async def test_an_expired_credential_deletes_nothing(site):
    key = site.offer_item("Work")
    async with connect(site) as client:
        (item,) = await client.fetch([key])
        site.server.inject_fault("GET", "/issue/", 404)
        site.server.inject_fault("GET", "/myself", 401)
        with pytest.raises(Unauthorized):
            await client.read(item)


async def test_the_session_recovers_from_errors_and_sends_a_write_once(site):
    key = site.offer_item("Work")
    async with connect(site) as client:
        (item,) = await client.fetch([key])
        site.server.inject_fault("POST", "/comment$", 502, applied=True)
        with pytest.raises(Unavailable):
            await client.comment(item.id, "Once", "k")
        for status, headers, kind in (
            (503, {}, Unavailable),
            (401, {}, Unauthorized),
            (429, {"retry-after": "0"}, RateLimited),
        ):
            site.mcp_proxy.forced_response = status, headers
            with pytest.raises(kind):
                await client.fetch([key])
            site.mcp_proxy.forced_response = None
            assert [comment.body for comment in (await client.read(item)).comments] == ["Once"]


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Request failed with status code 404", NotFound),
        ("Issue does not exist or you do not have permission to see it.", NotFound),
        ("Error in the JQL Query", Rejected),
        ('{"error":true,"message":"Try again shortly.","statusCode":429}', RateLimited),
        ('{"code":403,"message":"The app is not installed on this instance"}', Unauthorized),
        ('Issue "ENG-9" not found', NotFound),
        ("Too Many Requests", RateLimited),
        ("401 Unauthorized", Unauthorized),
        ("Could not load ENG-404, try again", Unavailable),
    ],
)
def test_tool_errors_are_classified_by_text(message, kind):
    assert type(classify_tool_error("", message)) is kind
