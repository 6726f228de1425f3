"""`doctor` reads an item and its comments on every kind of tracker."""

import json
import re
from contextlib import asynccontextmanager, contextmanager
from importlib import import_module
from types import SimpleNamespace

import httpx
import pytest

from runtime import plugins
from runtime.api import Changes, Comment, Item, TrackerProvider, bounded
from runtime.cli.setup.read_probe import PAGE_LIMIT
from runtime.testing.memory import BOARDS
from tests.support.doctor import list_findings
from tests.support.fakes import jira
from tests.support.fakes.server import Response, Server
from tests.support.fleets import build_tracker_table

pytestmark = pytest.mark.anyio

HOSTED_KINDS = ("discord", "forgejo", "github", "gitlab", "jira", "jira-mcp", "linear", "slack")
TITLE, COMMENT = "Sample title", "Sample comment"
TOKEN_DETAILS = "/personal_access_tokens/self"
"""GitLab refuses it to a valid OAuth token, and the fleet does not depend on it."""
SCOPE_PROBES = ("/issues/comments/0", "Probe")
"""Sign-in tests a Forgejo or Linear token's write scope with a request on an object that does not exist."""


@pytest.fixture
def run_check(tmp_path):
    async def check(tracker):
        findings = {finding.subject: finding for finding in await list_findings(tracker, tmp_path)}
        assert findings["tracker main"].status != "failed", findings["tracker main"]
        return findings["items main"]

    return check


@contextmanager
def open_gitea_proxy(repo):
    """The real Gitea, behind a `Server` that logs requests and can alter replies."""

    def forward(request):
        headers = {name: request.headers[name] for name in ("authorization", "content-type") if name in request.headers}
        reply = http.request(request.method, request.path, params=request.query, headers=headers, content=request.body)
        paging = {name: reply.headers[name] for name in ("link", "x-total-count") if name in reply.headers}
        return Response(reply.status_code, reply.json() if reply.content else None, paging)

    with httpx.Client(base_url=repo.gitea.url, trust_env=False) as http, Server(forward) as server:
        yield SimpleNamespace(
            tracker=build_tracker_table(repo, endpoint=server.url),
            server=server,
            offer_item=repo.create_ready_issue,
            add_comment=repo.add_comment,
        )


@pytest.fixture(params=HOSTED_KINDS)
def driver(request):
    if request.param == "forgejo":
        context = open_gitea_proxy(request.getfixturevalue("repo"))
    elif request.param == "jira-mcp":
        context = jira.open_driver(mcp=True)
    else:
        context = import_module(f"tests.support.fakes.{request.param}").open_driver()
    with context as driver:
        yield driver


def corrupt_objects(value, marker):
    """Change to integers the strings of every object that contains `marker` and has a timestamp."""
    if isinstance(value, list):
        return [corrupt_objects(element, marker) for element in value]
    if not isinstance(value, dict) or marker not in json.dumps(value):
        return value
    corrupted = {name: corrupt_objects(child, marker) for name, child in value.items()}
    if corrupted == value and value.keys() & {"created", "created_at", "createdAt", "timestamp", "ts"}:
        return {name: 7 if isinstance(child, str) else child for name, child in value.items()}
    return corrupted


def corrupt_replies(server, marker):
    original = server.fake

    def respond(request):
        response = original(request)
        data = response.data if isinstance(response.data, bytes) else corrupt_objects(response.data, marker)
        return Response(response.status, data, response.headers, checked=False)

    server.fake = respond


def test_every_built_in_kind_is_covered():
    built_in = {
        entry.kind for entry in plugins.list_plugins() if (entry.group, entry.distribution) == ("trackers", "boardmate")
    }
    assert built_in == {*HOSTED_KINDS, "local", "memory"}


async def test_an_item_and_its_comments_are_read_without_a_write(driver, run_check):
    driver.add_comment(driver.offer_item(TITLE), COMMENT)
    finding = await run_check(driver.tracker)
    assert (finding.status, "its comments were read (1)" in finding.detail) == ("ok", True), finding
    writes = [request.path for request in driver.server.requests if request.is_write]
    assert [path for path in writes if not path.endswith(SCOPE_PROBES)] == []
    assert not driver.server.violations


async def test_an_empty_board_is_reported_as_unchecked(driver, run_check):
    finding = await run_check(driver.tracker)
    assert finding.status == "skipped"
    assert finding.detail == "The board has no open item, so reading an item could not be checked."


@pytest.mark.parametrize("marker", [TITLE, COMMENT])
async def test_an_undecodable_payload_fails_with_the_cause(driver, run_check, marker):
    driver.add_comment(driver.offer_item(TITLE), COMMENT)
    corrupt_replies(driver.server, marker)
    finding = await run_check(driver.tracker)
    assert (finding.status, "`$" in finding.detail, "got `int`" in finding.detail) == ("failed", True, True), finding


async def test_a_local_directory_whose_files_are_all_ignored_fails(run_check, tmp_path):
    (tmp_path / "board").mkdir()
    (tmp_path / "board/README.md").write_text("# Our board\n")
    assert (await run_check({"kind": "local"})).status == "skipped"
    (tmp_path / "board/login.md").write_text("# Fix the login\n")
    finding = await run_check({"kind": "local"})
    assert finding.status == "failed" and "'login.md' is ignored, as an item is a file named like" in finding.detail


@pytest.mark.parametrize("driver", [kind for kind in HOSTED_KINDS if kind != "forgejo"], indirect=True)  # it is no fake
async def test_refusing_any_read_route_is_a_failure_or_a_warning(driver, tmp_path):
    driver.add_comment(driver.offer_item(TITLE), COMMENT)
    server = driver.server

    async def list_complaints():
        findings = await list_findings(driver.tracker, tmp_path, with_forge=True)
        return {(each.subject, each.detail) for each in findings if each.status in ("failed", "warning")}

    baseline, unnoticed = await list_complaints(), []
    for method, name in dict.fromkeys((each.method, each.path) for each in list(server.requests) if not each.is_write):
        server.inject_fault(method, f"^{re.escape(name)}$", 403, {"message": "Forbidden"}, times=1000)
        if await list_complaints() == baseline:
            unnoticed.append(name)
        server.clear_faults()
    assert [name for name in unnoticed if not name.endswith(TOKEN_DETAILS)] == []


async def test_the_request_count_does_not_grow_with_the_board(run_check):
    request_counts = []
    for item_count in (60, 120):
        with jira.open_driver() as site:
            site.api.page_size = 5
            for _ in range(item_count):
                site.offer_item(TITLE)
            assert (await run_check(site.tracker)).status == "ok"
            request_counts.append(len(site.requests))
    assert request_counts[0] == request_counts[1]


async def test_a_local_board(run_check, tmp_path):
    assert (await run_check({"kind": "local"})).status == "skipped"
    text = "---\nlabels: [agent/ready]\n---\n# Title\n\n## Comments\n\nA comment.\n"
    (tmp_path / "board/BOARD-1.md").write_text(text)
    finding = await run_check({"kind": "local"})
    assert (finding.status, "BOARD-1 was listed" in finding.detail) == ("ok", True)
    assert {path.name: path.read_text() for path in (tmp_path / "board").iterdir()} == {"BOARD-1.md": text}

    for number in range(2, 7):
        (tmp_path / f"board/BOARD-{number}.md").write_text("---\nlabels: [unclosed\n---\n# Title\n")
    finding = await run_check({"kind": "local"})
    assert (finding.status, "BOARD-2.md" in finding.detail, "5 problems" in finding.detail) == ("failed", True, True)


async def test_a_memory_board(run_check, request):
    tracker, board = {"kind": "memory", "board": "doctor"}, BOARDS["doctor"]
    request.addfinalizer(lambda: BOARDS.pop("doctor"))
    assert (await run_check(tracker)).status == "skipped"
    board.create("Without comments")
    item = board.create(TITLE)
    board.say(item.id, COMMENT)
    assert f"Item {item.identifier} was listed and fetched by id, and its comments" in (await run_check(tracker)).detail
    board.edit(item.id, title=None)
    assert "invalid Item: Expected `str`, got `null` - at `$.title`" in (await run_check(tracker)).detail


class ListingClient:
    def __init__(self, **fields):
        self.item = Item(id="1", identifier="CARD-1", title=TITLE, state="open", state_type="unstarted", **fields)

    async def candidates(self):
        return [self.item]

    async def fetch(self, ids):
        return [self.item]


class SkippingClient(ListingClient):
    async def fetch(self, ids):
        return []


class RaisingClient(ListingClient):
    async def fetch(self, ids):
        raise KeyError("title")


class CommentClient(ListingClient):
    def __init__(self, *bodies):
        super().__init__(comment_count=1)
        self.comments = [Comment(id="1", item_id="1", author="ann", body=body, position=1) for body in bodies]

    async def missed(self, item_id, after, max_count, max_bytes):
        return bounded(self.comments, after, max_count, max_bytes)


class EndlessFeedClient(ListingClient):
    def __init__(self, is_empty):
        super().__init__()
        self.is_empty, self.page_count = is_empty, 0

    async def changes(self, cursor):
        self.page_count += 1
        return Changes(cursor=str(self.page_count), items=[] if self.is_empty else [self.item], more=True)


async def check_plugin(run_check, client):
    @asynccontextmanager
    async def connect(connection):
        yield client

    with plugins.registered("trackers", "cards", TrackerProvider(kind="cards", connect=connect)):
        return await run_check({"kind": "cards"})


@pytest.mark.parametrize(
    ("client", "status", "detail"),
    [
        (ListingClient(), "ok", "CARD-1 was listed and fetched by id. This tracker provides no comments."),
        (ListingClient(labels=(7,)), "failed", "invalid Item: Expected `str`, got `int` - at `$.labels[0]`"),
        (SkippingClient(), "failed", "lists CARD-1, but a fetch by id returns none"),
        (RaisingClient(), "failed", "KeyError('title')"),
        (CommentClient(COMMENT), "ok", "its comments were read (1)"),
        (CommentClient(), "warning", "none of its comments was returned"),
    ],
)
async def test_a_plugin_tracker(run_check, client, status, detail):
    finding = await check_plugin(run_check, client)
    assert (finding.status, detail in finding.detail) == (status, True), finding


@pytest.mark.parametrize(("is_empty", "status"), [(False, "ok"), (True, "skipped")])
async def test_only_the_first_pages_of_a_feed_are_read(run_check, is_empty, status):
    client = EndlessFeedClient(is_empty)
    assert ((await check_plugin(run_check, client)).status, client.page_count) == (status, PAGE_LIMIT)


@pytest.mark.parametrize("is_mcp", [False, True])
async def test_unlisted_accounts_are_said_to_count_only_if_the_tracker_reports_permissions(tmp_path, is_mcp):
    with jira.open_driver(mcp=is_mcp) as site:
        findings = {finding.subject: finding for finding in await list_findings(site.tracker, tmp_path)}
    assert ("list others in `trusted`" in findings["trust main"].detail) is is_mcp
