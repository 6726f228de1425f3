"""Issues, labels, the feed and start-up, against a real Gitea."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anyio
import msgspec
import pytest

from adapters.trackers.forgejo import provider
from runtime.domain.errors import NotFound, Rejected, SettingsError, TrackerReadOnly, Unauthorized, Unavailable
from runtime.domain.model.items import Blocker, Change, Draft
from runtime.domain.ports import tracker as port
from runtime.domain.ports.forge import Forge
from tests.support.fleets import wait_until
from tests.support.gitea import SCOPES, Repo

pytestmark = pytest.mark.anyio

READY, CLAIMED, TRACKING = "agent/ready", "agent/claimed", "Automation Tracking"


@pytest.fixture
async def client(repo, proxy):
    async with repo.connect(endpoint=proxy.url) as connected:
        yield connected


async def fetch_item(client, number):
    (item,) = await client.fetch([str(number)])
    return item


async def drain_feed(client, cursor=None, after_page=lambda: None):
    items, comments = {}, {}
    while True:
        page = await client.changes(cursor)
        items |= {int(item.id): item for item in page.items}
        comments |= {int(comment.id): comment for comment in page.comments}
        cursor = page.cursor
        if not page.more:
            return items, comments, cursor
        after_page()


async def test_an_item_lifecycle_takes_nine_requests(repo, proxy, client):
    protocols = (port.Feed, port.Writer, port.Dependencies, port.Permissions, port.Links, port.LabelSetup, port.Check)
    assert all(isinstance(client, protocol) for protocol in (*protocols, port.Webhooks, Forge))
    await client.check()
    await client.prepare_labels((), create=True)
    number = repo.create_ready_issue()
    item = (await drain_feed(client))[0][number]
    assert item.blocked_by is None
    assert msgspec.json.decode(item.raw)["number"] == number
    proxy.requests.clear()
    assert not await client.blockers(item.id)
    claim = await client.comment(item.id, "claim", "a")
    thread = await client.read(item)
    assert (thread.comments, thread.item.blocked_by) == ((claim,), ())
    item = await client.update(item, Change(add_labels=(CLAIMED,), state_type="started", remove_labels=(READY,)))
    assert item.labels == (CLAIMED,)
    await client.comment(item.id, "summary", "b")
    item = await client.update(item, Change(state_type="completed", remove_labels=provider.labels.owned))
    await client.edit_comment(item.id, claim.id, "released")
    assert (proxy.count_requests(), proxy.count_requests("PUT")) == (9, 0)
    assert (item.open, item.labels, repo.get_labels(number), repo.is_closed(number)) == (False, (), set(), True)


async def test_the_feed_goes_idle_by_the_servers_clock_and_shows_no_history(repo, proxy):
    number = repo.create_issue()
    old = repo.add_comment(number, "old")
    async with repo.connect(endpoint=proxy.url, now=lambda: 5e9) as client:
        first = await client.changes(None)
        assert first.more, "comments from just before the start must count as old"
        _, _, cursor = await drain_feed(client, first.cursor)
        with anyio.fail_after(60):
            while (page := await client.changes(cursor)).items or page.comments:
                cursor = page.cursor
                await anyio.sleep(0.3)
        proxy.requests.clear()
        page = await client.changes(page.cursor)
        assert (proxy.count_requests(), page.items, page.more) == (2, [], False)
        assert page.now < 4e9
        assert (await drain_feed(client))[1] == {}
        repo.call_api("PATCH", f"issues/comments/{old}", {"body": "edited"})
        comment = (await drain_feed(client, page.cursor))[1][old]
        assert (comment.body, comment.item_id) == ("edited", str(number))
        assert comment.updated_at > comment.created_at


async def test_pagination_skips_no_row_while_rows_are_removed(repo, proxy, client):
    cursor = (await drain_feed(client))[2]
    numbers = [repo.create_issue() for _ in range(58)]
    ids = [repo.add_comment(1, "hello") for _ in range(58)]

    def close_issues():
        while len(numbers) > 55:
            repo.close_issue(numbers.pop())

    assert set((await drain_feed(client, after_page=close_issues))[0]) >= set(range(1, 56))
    assert {int(item.id) for item in await client.candidates()} == set(numbers)

    def delete_rows():
        while len(ids) > 55:
            repo.call_api("DELETE", f"issues/comments/{ids.pop(0)}")
            repo.delete_issue(numbers.pop())

    old_cursor = msgspec.json.encode({"since": msgspec.json.decode(cursor)["since"] - 3600}).decode()
    items, comments, _ = await drain_feed(client, old_cursor, delete_rows)
    assert set(items) >= set(numbers)
    assert set(comments) >= set(ids)


@pytest.mark.parametrize("org_flags", [(), (False,), (True,), (False, False), (False, True)])
async def test_the_first_sync_has_only_closed_items_with_the_tracking_label(repo, client, org_flags):
    repo.create_issue(closed=True)
    tracking = set()
    for org in org_flags:
        repo.create_label(TRACKING.lower(), org=org)
        tracking.add(repo.create_issue(labels=[TRACKING.lower()], closed=True))
    assert set((await drain_feed(client))[0]) == tracking


@pytest.mark.parametrize(
    "action",
    [
        lambda repo: repo.add_labels(1, "needs feedback"),
        lambda repo: repo.remove_label(1, READY),
        lambda repo: repo.assign_issue(1, "teammate"),
        lambda repo: repo.close_issue(1),
        lambda repo: repo.edit_issue(1, title="Other"),
        lambda repo: repo.call_api("DELETE", f"labels/{repo.get_label_id(READY)}"),
    ],
    ids=["label", "unlabel", "assign", "close", "title", "label deleted"],
)
async def test_read_notices_a_change_within_the_same_second(repo, client, action):
    stale = await fetch_item(client, repo.create_ready_issue())
    action(repo)
    fresh = await fetch_item(client, 1)
    assert fresh != stale
    assert msgspec.structs.replace((await client.read(stale)).item, blocked_by=None) == fresh


async def test_read_returns_events_blockers_and_a_long_thread(repo, client):
    number, blocker, other_repo = repo.create_ready_issue(), repo.create_issue(), Repo(repo.gitea)
    repo.assign_issue(number, "bot", by="teammate")
    repo.add_blocker(number, blocker)
    repo.close_issue(blocker)
    foreign_blocker = {"owner": other_repo.owner, "repo": "app", "index": other_repo.create_issue()}
    repo.call_api("POST", f"issues/{number}/dependencies", foreign_blocker)
    ids = [repo.add_comment(number, "hi") for _ in range(52)]
    thread = await client.read(await fetch_item(client, number))
    assert [comment.position for comment in thread.comments] == ids
    events = [(event.kind, event.value, event.actor) for event in thread.events]
    assert events == [("labelled", READY, "reviewer"), ("assigned", "bot", "teammate")]
    assert set(thread.item.blocked_by) == {Blocker(str(blocker), True), Blocker(f"{other_repo.name}#1", False)}


async def test_read_has_the_latest_heartbeat(repo, client):
    stale = await fetch_item(client, repo.create_issue(labels=[TRACKING]))
    repo.edit_issue(1, body="beat")
    assert (await client.read(stale)).item.body == "beat"


async def test_labels_are_found_in_any_spelling_at_either_level(repo, client):
    repo.create_label("Agent/Claimed", org=True)
    duplicate_ids = [repo.create_label(READY), repo.create_label(READY, org=True)]
    missing = await client.prepare_labels(["area/ui", "AREA/UI "], create=False)
    assert set(missing) == {*provider.labels.by_key().values(), "area/ui"} - {READY, CLAIMED}
    assert await client.prepare_labels(["area/ui"], create=True) == []
    assert len(repo.call_api("GET", "labels")) == len(missing) + 1
    stale = await fetch_item(client, repo.create_issue())
    repo.call_api("POST", "issues/1/labels", {"labels": duplicate_ids})
    item = await client.update(stale, Change(add_labels=(" agent/CLAIMED",), remove_labels=(READY,)))
    assert set(item.labels) == repo.get_labels(1) == {"Agent/Claimed"}
    await client.update(item, Change(add_labels=(READY,)))
    assert len(repo.get_issue(1)["labels"]) == 2


@pytest.mark.parametrize("label_request", [("DELETE", None), ("PATCH", {"name": "retired"})])
async def test_stale_label_ids_are_refreshed(repo, client, label_request):
    await client.prepare_labels((), create=True)

    def recreate_label():
        repo.call_api(label_request[0], f"labels/{repo.get_label_id(CLAIMED)}", label_request[1])
        repo.create_label(CLAIMED)

    recreate_label()
    item = await client.create(Draft(title="New", labels=(CLAIMED,)), "k")
    assert repo.get_labels(item.id) == {CLAIMED}
    recreate_label()
    assert (
        await client.update(await fetch_item(client, repo.create_issue()), Change(add_labels=(CLAIMED,)))
    ).labels == (CLAIMED,)
    recreate_label()
    await client.update(await fetch_item(client, repo.create_issue(labels=[CLAIMED])), Change(remove_labels=(CLAIMED,)))
    assert repo.get_labels(3) == set()
    with pytest.raises(Rejected, match="no label 'unheard of'"):
        await client.update(item, Change(add_labels=("unheard of",)))


async def test_exclusive_labels(repo, client):
    for name in (*provider.labels.priorities, "area/a", "area/b", CLAIMED):
        repo.create_label(name, exclusive=True)
    assert await client.prepare_labels(["area/a", "area/b"], create=True) == []
    with pytest.raises(Rejected, match="did not stay"):
        await client.update(await fetch_item(client, repo.create_issue()), Change(add_labels=("area/a", "area/b")))
    repo.create_label("agent/review", org=True, exclusive=True)
    with pytest.raises(SettingsError, match=r"trackers\.main\.labels\.claimed"):
        await client.prepare_labels((), create=True)


async def test_a_dry_run_only_reads(repo, proxy):
    async with repo.connect("outsider", endpoint=proxy.url, read_only=True) as client:
        await client.check()
        assert READY in await client.prepare_labels((), create=True)
    assert proxy.count_requests() == proxy.count_requests("GET")


@pytest.mark.parametrize("login", ["nobody-at-all", "outsider"])
async def test_a_bad_assignee_is_rejected_and_changes_nothing(gitea, login):
    repo = Repo(gitea, private=True)
    async with repo.connect() as client:
        item = await fetch_item(client, repo.create_issue(assignees=["teammate"]))
        with pytest.raises(Rejected, match=login):
            await client.update(item, Change(title="Other", assignees=(login,)))
        assert (repo.get_assignees(1), repo.get_issue(1)["title"]) == ({"teammate"}, item.title)
        with pytest.raises(Rejected):
            await client.create(Draft(title="New", assignees=(login,)), "k")
        assert (await client.update(item, Change(assignees=("Reviewer",)))).assignees == ("reviewer",)
        assert (await client.update(item, Change(assignees=()))).assignees == ()


async def test_silently_dropped_or_truncated_fields_are_rejected(repo):
    repo.create_label(READY)
    async with repo.connect("outsider") as client:
        for draft in (Draft(title="a", labels=(READY,)), Draft(title="a", assignees=("bot",)), Draft(title="é" * 127)):
            with pytest.raises(Rejected):
                await client.create(draft, "k")
        with pytest.raises(Rejected, match="write access"):
            await client.update(await fetch_item(client, 1), Change(assignees=("bot",)))
        assert (await client.create(Draft(title="é" * 126), "k")).title == "é" * 126


async def test_link_adds_blockers_and_rejects_cycles(repo, client):
    a, b, c = (str(repo.create_issue()) for _ in range(3))
    await client.link(a, "blocks", b)
    await client.link(c, "blocked-by", b)
    assert await client.blockers(b) == [Blocker(a)]
    for arguments in ((a, "blocked-by", a), (a, "blocked-by", b), (c, "blocks", a), (a, "relates-to", b)):
        with pytest.raises(Rejected):
            await client.link(*arguments)
    with pytest.raises(Rejected, match="412"):
        await client.update(await fetch_item(client, b), Change(state_type="completed"))


async def test_a_lost_reply_never_posts_twice(repo, proxy, client):
    number = repo.create_issue()
    proxy.inject_fault("drop_reply", "POST", "/comments")
    with pytest.raises(Unavailable):
        await client.comment(str(number), "once", "k")
    assert repo.list_comments(number) == ["once"]


async def test_a_deleted_issue_is_not_found_by_any_verb(repo, client):
    item, other = await fetch_item(client, repo.create_ready_issue()), str(repo.create_issue())
    comment = await client.comment(item.id, "hello", "k")
    repo.delete_issue(item.id)
    changes = (Change(add_labels=(READY,)), Change(remove_labels=(READY,)), Change(assignees=("bot",)))
    for verb, *arguments in (
        (client.read, item),
        (client.comment, item.id, "hello", "k"),
        (client.edit_comment, item.id, comment.id, "edited"),
        (client.link, item.id, "blocks", other),
        (client.link, other, "blocks", item.id),
        *((client.update, item, change) for change in changes),
    ):
        with pytest.raises(NotFound):
            await verb(*arguments)


async def test_lost_access_is_an_outage_and_not_a_deletion(gitea):
    repo = Repo(gitea, private=True)
    repo.create_issue()
    async with repo.connect() as client:
        assert await client.fetch(["7", "comments", "../x", ""]) == []
        repo.call_api("DELETE", "collaborators/bot", by="admin")
        with pytest.raises(Unavailable, match="no longer shows"):
            await client.fetch(["1"])


async def test_an_archived_repository_is_read_only(repo, client):
    item = await fetch_item(client, repo.create_ready_issue())
    comment = await client.comment(item.id, "hello", "k")
    repo.call_api("PATCH", "", {"archived": True}, by="admin")
    for verb, *arguments in (
        (client.comment, item.id, "again", "k2"),
        (client.edit_comment, item.id, comment.id, "edited"),
        (client.create, Draft(title="New"), "k3"),
    ):
        with pytest.raises(TrackerReadOnly, match="archived"):
            await verb(*arguments)


async def test_can_write_reports_each_accounts_permission(repo, client):
    assert [await client.can_write(name) for name in ("Bot", "teammate", "outsider")] == [True, True, False]
    async with repo.connect("admin") as admin:
        assert [await admin.can_write(name) for name in ("teammate", "outsider", "Ghost", "")] == [True] + [False] * 3


async def test_a_token_that_is_no_administrators_tells_writers_from_readers(repo, gitea, client):
    def create_team(level, account):
        units = dict.fromkeys(("repo.code", "repo.issues", "repo.pulls"), level)
        team_id = gitea.call_api("POST", f"orgs/{repo.owner}/teams", {"name": level, "units_map": units})["id"]
        gitea.call_api("PUT", f"teams/{team_id}/repos/{repo.name}")
        gitea.call_api("PUT", f"teams/{team_id}/members/{account}")
        return team_id

    async def list_writers():
        return [name for name in ("admin", "reviewer", "teammate", "outsider") if await client.can_write(name)]

    assert not await client.is_member("outsider") and not await client.is_member("nobody (imported)")
    repo.call_api("PUT", "collaborators/outsider", {"permission": "read"}, by="admin")
    repo.call_api("DELETE", "collaborators/teammate", by="admin")
    create_team("write", "teammate")
    assert await list_writers() == ["admin", "reviewer", "teammate"]
    assert await client.is_member("outsider") and await client.is_member("teammate")
    readers_id = create_team("read", "outsider")
    assert await list_writers() == ["admin"], "the readers' team is hidden, so any assignee but an owner may be in it"
    gitea.call_api("PUT", f"teams/{readers_id}/members/bot")
    assert await list_writers() == ["admin", "reviewer", "teammate"]


async def test_check_names_the_invalid_key(repo, gitea):
    async def assert_check_fails(pattern, **fields):
        with pytest.raises(SettingsError, match=rf"^trackers\.main\.{pattern}") as caught:
            async with repo.connect(**fields) as client:
                await client.check()
        assert "\n" not in str(caught.value)
        assert fields.get("api_key", repo.tokens["bot"]) not in str(caught.value)

    await assert_check_fails("api_key is not accepted", api_key="0" * 40)
    await assert_check_fails("api_key .*scope read:organization", api_key=gitea.create_token("bot", SCOPES[:3]))
    # Without `read:user`, a token that may administer the repository cannot tell its account from the others.
    await assert_check_fails("api_key .*scope read:user", api_key=gitea.create_token("admin", SCOPES[:2]))
    await assert_check_fails("api_key .*must be a collaborator", api_key=gitea.create_token("outsider", SCOPES[:2]))
    await assert_check_fails(
        "api_key .*scope write:issue", api_key=gitea.create_token("bot", ["read:issue", *SCOPES[1:]])
    )
    await assert_check_fails("api_key .*no write access", by="outsider")
    await assert_check_fails("repo .*does not exist", options=provider.options("no/such"))
    await assert_check_fails("endpoint is not the address", endpoint=f"{repo.endpoint}/{repo.name}")
    await assert_check_fails("endpoint must look like", endpoint="")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match="gave no answer"):  # it is indistinguishable from an outage
            async with repo.connect(endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}") as client:
                await client.check()
    async with repo.connect(endpoint=f"{repo.endpoint}/api/v1/") as client:
        await client.check()
    repo.call_api("PATCH", "", {"archived": True}, by="admin")
    await assert_check_fails("repo .*archived")
    repo.call_api("PATCH", "", {"name": "renamed"}, by="admin")
    await assert_check_fails("repo .*moved to .*/renamed")


@pytest.mark.parametrize("scopes", [SCOPES, SCOPES[:3]])
async def test_a_users_repository_needs_no_organisation(repo, gitea, scopes):
    name = f"own{next(gitea.serial)}"
    gitea.call_api("POST", "admin/users/bot/repos", {"name": name})
    async with repo.connect(
        options=provider.options(f"bot/{name}"), api_key=gitea.create_token("bot", scopes)
    ) as client:
        await client.check()
        assert await client.prepare_labels((), create=True) == []


@pytest.mark.parametrize("is_organisation", [False, True])
async def test_a_token_with_only_the_issue_and_repository_scopes_works(repo, gitea, is_organisation):
    """Forgejo allows a token for specific repositories no other scope."""
    repo.create_label(TRACKING, org=True)
    status_issue = repo.create_issue(labels=[TRACKING], closed=True)
    options = provider.options(f"{repo.owner}/*" if is_organisation else repo.name, repo.name)
    async with repo.connect(options=options, api_key=gitea.create_token("teammate", SCOPES[:2])) as client:
        await client.check()
        await client.check_pull_access()
        assert await client.whoami() == "teammate"
        assert await client.prepare_labels((), create=True) == []
        assert status_issue in (await drain_feed(client))[0]
        assert (await client.comment(str(status_issue), "Text", "key")).author == "teammate"
        assert (await client.get_commit_identity()).email.startswith("teammate@noreply.")
        assert await client.can_write("reviewer") and not await client.can_write("outsider")


async def test_the_permission_to_open_pull_requests_is_tested_without_opening_one(repo, gitea):
    read_only_token = gitea.create_token("bot", ["write:issue", "read:repository", *SCOPES[2:]])
    async with repo.connect(api_key=read_only_token) as client:
        with pytest.raises(Unauthorized, match="scope write:repository"):
            await client.check_pull_access()
    async with repo.connect() as client:
        await client.check_pull_access()
        assert repo.list_pulls("all") == []
        repo.edit_repository(has_pull_requests=False)
        with pytest.raises(Rejected, match="Pull requests are disabled"):
            await client.check_pull_access()


async def test_a_real_webhook_signature_is_verified(repo, client):
    deliveries = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            deliveries.append((headers, self.rfile.read(int(headers["content-length"]))))
            self.wfile.write(b"HTTP/1.0 204 No Content\r\n\r\n")

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        config = {"url": f"http://127.0.0.1:{server.server_port}", "content_type": "json", "secret": "secret"}
        repo.call_api(
            "POST", "hooks", {"type": "gitea", "active": True, "events": ["issues"], "config": config}, "admin"
        )
        repo.create_issue()
        headers, body = wait_until(lambda: deliveries)[0]
    assert client.authentic(headers, body, "secret")
    assert not client.authentic(headers, body + b" ", "secret")
    assert not client.authentic({}, body, "secret")
