"""The options of an organisation, and what its feed requests over time. The server is a fake with its own clock."""

import json
from datetime import UTC, datetime
from email.utils import formatdate
from functools import partial

import httpx
import pytest

from adapters.forge.options import Selection
from adapters.trackers.forgejo import provider
from adapters.trackers.forgejo.api import classify_reply
from adapters.trackers.forgejo.organisation import ForgejoOrganisation
from runtime.domain.errors import RepositoryUnavailable, Unavailable
from runtime.domain.model.labels import Labels
from runtime.domain.ports.tracker import Connection
from runtime.tracker.http import Http
from tests.support.fakes.forgejo import complete_payload
from tests.support.feeds import FeedReader, ProblemLog

pytestmark = pytest.mark.anyio
READY, CLAIMED = Labels().ready, Labels().claimed


class FakeServer:
    """The owner `acme`, whose repository with the id N is `rN`."""

    def __init__(self, schema, repository_count):
        self.schema = schema
        self.time, self.requests, self.problems = 1_800_000_000, [], ProblemLog()
        self.repositories, self.issues, self.comments, self.labels = {}, [], [], {}
        self.failing_path = None
        for _ in range(repository_count):
            self.add_repository()

    def add_repository(self, name=None):
        key = max(self.repositories, default=0) + 1
        self.repositories[key] = {"id": key, "full_name": f"acme/{name or f'r{key}'}", "permissions": {"push": True}}
        self.repositories[key] |= {"has_issues": True, "has_pull_requests": True}
        return key

    def stamp(self, row):
        row["updated_at"] = datetime.fromtimestamp(self.time, UTC).isoformat()
        row.setdefault("created_at", row["updated_at"])
        return row

    def add_issue(self, key, *labels):
        number = 1 + sum(issue["repository"]["id"] == key for issue in self.issues)
        fields = {"title": "Task", "state": "open", "labels": [{"name": name} for name in labels]}
        issue = {"id": len(self.issues) + 1, "number": number, "repository": self.repositories[key], **fields}
        self.issues.insert(0, self.stamp(issue))
        return issue

    def add_comment(self, issue, body):
        fields = {"issue_url": f"/{issue['number']}", "repository": self.stamp(issue)["repository"]}
        self.comments.append(self.stamp({"id": len(self.comments) + 1, "body": body, **fields}))
        return self.comments[-1]

    def create_feed(self, repo="acme/*", **fields):
        options = provider.options(repo, "acme/r1")
        connection = Connection(name="main", options=options, now=lambda: self.time, observer=self.problems, **fields)
        transport = httpx.MockTransport(self.handle_request)
        http = Http(connection, "http://forge.test", {}, classify=classify_reply, transport=transport)
        return FeedReader(ForgejoOrganisation(connection, http))

    async def poll(self, feed, count=1):
        """Return the requests of `count` polls, 5 seconds apart."""
        self.requests.clear()
        for _ in range(count):
            self.time += 5
            await feed.read_round()
        return self.requests

    def handle_request(self, request):
        self.requests.append(f"{request.method} {request.url.path}")
        if self.failing_path and self.failing_path in request.url.path:
            return httpx.Response(500)
        headers, query = {"Date": formatdate(self.time, usegmt=True)}, request.url.params
        payload = self.find_payload(request, request.url.path.split("/")[1:])
        if isinstance(payload, list):
            since = datetime.fromisoformat(query.get("since", "2000-01-01T00:00:00Z")).isoformat()
            payload = [row for row in payload if row.get("updated_at", since) >= since]
            payload = [row for row in payload if query.get("state", "all") in ("all", row.get("state"))]
            start, headers["X-Total-Count"] = (int(query.get("page", 1)) - 1) * int(query["limit"]), str(len(payload))
            payload = payload[start : start + int(query["limit"])]
        payload = {"data": payload} if request.url.path == "/repos/search" else payload
        return httpx.Response(
            404 if payload is None else 200, json=complete_payload(self.schema, request, payload), headers=headers
        )

    def find_payload(self, request, parts):
        match parts:
            case ["settings", "api"]:
                return {"max_response_items": 50}
            case ["users", "acme"]:
                return {"id": 1, "login": "acme"}
            case ["repos", "search"]:
                return list(self.repositories.values())
            case ["repos", "issues", "search"]:
                return [issue for issue in self.issues if issue["repository"]["id"] in self.repositories]
            case ["repositories", key]:
                return self.repositories.get(int(key))
            case ["orgs", "acme", "labels"]:
                return []
        found = next((each for each in self.repositories.values() if each["full_name"] == "/".join(parts[1:3])), None)
        match found and parts[3:]:
            case []:
                return found
            case ["labels"] if request.method == "POST":
                self.labels.setdefault(found["id"], []).append(label := json.loads(request.read()))
                return label
            case ["labels"]:
                return self.labels.get(found["id"], [])
            case ["issues"]:
                return [issue for issue in self.issues if issue["repository"] is found]
            case ["issues", "comments"]:
                return [comment for comment in self.comments if comment["repository"] is found]
            case ["issues", number]:
                return next((i for i in self.issues if (i["repository"], str(i["number"])) == (found, number)), None)
        return None


@pytest.fixture
def create_server(gitea_schema):
    return partial(FakeServer, gitea_schema)


@pytest.mark.parametrize(
    ("repo", "coordination", "expected"),
    [
        ((" acme/app ",), "", Selection("acme/app", (), ())),
        ("acme/app", "Acme/App", Selection("Acme/App", (), ())),
        ("acme/site", "acme/app", Selection("acme/app", ("acme/site",), ())),
        (("acme/*", "ann/blog", "acme/app"), "acme/app", Selection("acme/app", ("ann/blog",), ("acme",))),
    ],
)
def test_the_coordination_repository_is_always_selected(repo, coordination, expected):
    assert provider.options(repo, coordination).parse_selection() == expected


@pytest.mark.parametrize(
    ("repo", "coordination", "message"),
    [
        ((), "", "repo is an empty list"),
        (("acme/app", "ACME/app"), "acme/app", "repo lists ACME/app twice"),
        ("acme/service-*", "acme/app", "repo must be .* 'acme/service-\\*' is neither"),
        ("*/*", "acme/app", "repo must be"),
        ([f"acme/r{index}" for index in range(1001)], "acme/app", "repo has 1,001 entries"),
        ("acme/*", "", 'coordination_repo is required .* "acme/app"'),
        (("acme/app", "acme/site"), "", "coordination_repo is required"),
        ("acme/*", "acme/*", "coordination_repo must be"),
    ],
)
def test_invalid_options_name_their_key(repo, coordination, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        provider.options(repo, coordination)


@pytest.mark.parametrize("count", [100, 1000])
async def test_requests_do_not_grow_with_the_repositories(create_server, count):
    server = create_server(count)
    for key in range(1, 101):
        server.add_issue(key)
    feed = server.create_feed()
    assert len(await server.poll(feed)) <= count / 50 + 13
    assert len(feed.items) == 100
    assert len(await server.poll(feed, 120)) <= 2.4 * 120
    server.requests.clear()
    assert len(await feed.client.candidates()) == 100
    assert server.requests.count("GET /repos/issues/search") == 3


async def test_an_edit_arrives_soon_where_there_is_a_claim_and_later_elsewhere_also_after_a_restart(create_server):
    server = create_server(20)
    claim, other = (server.add_comment(server.add_issue(*each), "Old") for each in ((19, CLAIMED), (20,)))
    server.time += 7200
    await server.poll(first := server.create_feed())
    assert not first.comments
    (feed := server.create_feed()).cursor = first.cursor
    for comment in (claim, other):
        server.stamp(comment)["body"] = "Edited"
    await server.poll(feed, 2)
    assert (feed.list_bodies("1@19"), feed.list_bodies("1@20")) == (["Edited"], [])
    await server.poll(feed, 80)
    assert feed.list_bodies("1@20") == ["Edited"]


async def test_no_comment_is_omitted_after_a_long_stop(create_server):
    server = create_server(8)
    issues = [server.add_issue(key) for key in server.repositories for _ in range(10)]
    await server.poll(feed := server.create_feed())
    for issue in [*issues, *[issues[-1]] * 60]:
        server.time += 10
        server.add_comment(issue, "New")
    server.time += 86400
    await server.poll(feed)
    assert len(feed.comments) == 140


async def test_only_a_repository_with_a_claim_reports_what_was_written_while_it_was_hidden(create_server):
    server = create_server(3)
    issues = [server.add_issue(2, CLAIMED), server.add_issue(3)]
    await server.poll(feed := server.create_feed())
    hidden = {key: server.repositories.pop(key) for key in (2, 3)}
    await server.poll(feed, 13)
    assert len(feed.client.get_repositories()) == 1
    for issue in issues:
        server.add_comment(issue, "Meanwhile")
    await server.poll(feed, 20)
    server.repositories |= hidden
    feed.items.clear()
    await server.poll(feed, 13)
    assert set(feed.items) == {"1@2", "1@3"}
    assert (feed.list_bodies("1@2"), feed.list_bodies("1@3")) == (["Meanwhile"], [])


async def test_an_item_is_not_lost_when_another_repository_takes_the_old_name(create_server):
    server = create_server(2)
    server.add_issue(2)
    await server.poll(feed := server.create_feed())
    server.repositories[2]["full_name"] = "acme/legacy"
    server.add_repository("r2")
    assert [item.identifier for item in await feed.client.fetch(["1@2"])] == ["legacy#1"]
    server.repositories[2]["full_name"] = "elsewhere/legacy"
    with pytest.raises(RepositoryUnavailable):
        await feed.client.fetch(["1@2"])


async def test_a_long_list_is_read_by_owner_and_its_problems_are_bounded(create_server):
    server = create_server(60)
    for key in range(2, 40):
        server.repositories[key]["has_issues"] = False
    for key in (2, 50, 60):
        server.add_issue(key)
    feed = server.create_feed(tuple(f"acme/r{key}" for key in range(2, 51)))
    assert len(await server.poll(feed)) < 15
    assert set(feed.items) == {"1@50"}
    assert server.problems.messages["repositories"].endswith("acme/r11 (its issues are disabled), and 28 more.")


@pytest.mark.parametrize("creatable", [[], [READY, CLAIMED]])
async def test_a_large_owner_gets_the_ready_label_in_active_and_new_repositories(create_server, creatable):
    server = create_server(60)
    server.add_issue(5)
    server.time += 60
    await server.poll(feed := server.create_feed(list_creatable_labels=lambda: creatable), 3)
    server.add_issue(2)
    server.add_issue(3)
    server.add_repository()
    await server.poll(feed, 13)
    created = {key: [label["name"] for label in labels] for key, labels in server.labels.items()}
    assert created == ({2: [READY], 3: [READY], 61: [READY]} if creatable else {})


@pytest.mark.parametrize("needs_issues", [True, False])
async def test_a_small_owner_gets_the_ready_label_before_anyone_opens_an_issue(create_server, needs_issues):
    server = create_server(3)
    await server.poll(feed := server.create_feed(list_creatable_labels=lambda: [READY], needs_issues=needs_issues))
    assert list(server.labels) == ([2, 3] if needs_issues else [])
    assert len(await server.poll(feed)) == 2


@pytest.mark.parametrize("is_synced", [False, True])
async def test_a_repository_that_keeps_failing_stops_no_other_and_is_read_later(create_server, monkeypatch, is_synced):
    monkeypatch.setattr("runtime.tracker.http.client.MAX_ATTEMPTS", 1)
    server = create_server(3)
    failing, other, feed = server.add_issue(2), server.add_issue(3), server.create_feed()
    server.time += 100
    await server.poll(feed, int(is_synced))
    server.failing_path = "/r2/issues"
    server.stamp(failing)
    for _ in range(2):
        with pytest.raises(Unavailable):
            await server.poll(feed)
    await server.poll(feed)
    server.add_comment(failing, "One")
    server.add_comment(other, "Two")
    await server.poll(feed, 3)
    assert (feed.list_bodies("1@2"), feed.list_bodies("1@3"), feed.unread_ids) == ([], ["Two"], ["2"])
    assert "unreadable repositories" in server.problems.messages
    server.failing_path = None
    await server.poll(feed, 13)
    assert (feed.list_bodies("1@2"), feed.unread_ids, server.problems.messages) == (["One"], [], {})
    assert set(feed.items) == {"1@2", "1@3"}
