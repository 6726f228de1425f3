"""The Linear adapter against a fake that executes Linear's schema."""

import hmac
import json
import time

import anyio
import pytest
from msgspec.structs import replace

from adapters.trackers.linear import provider
from runtime.domain.errors import (
    NotFound,
    RateLimited,
    Rejected,
    SettingsError,
    Unauthorized,
    Unavailable,
    UnexpectedReply,
)
from runtime.domain.model.items import Blocker, Change, Draft, Project
from runtime.domain.model.labels import Labels
from runtime.domain.model.records import Record
from runtime.domain.text import signature
from runtime.testing import conformance
from tests.support.conformance import assert_conforms
from tests.support.fakes.linear import LABELS, open_driver
from tests.support.fakes.linear.clients import connect

pytestmark = pytest.mark.anyio


@pytest.fixture
def linear():
    with open_driver() as linear:
        yield linear
    assert not linear.violations


@pytest.fixture
async def client(linear):
    async with connect(linear) as client:
        await client.prepare_labels((), create=True)
        yield client


async def poll_round(client, cursor=None):
    """Return the cursor after a complete round, and the round's pages."""
    pages = [await client.changes(cursor)]
    while pages[-1].more:
        pages.append(await client.changes(pages[-1].cursor))
    return pages[-1].cursor, pages


def list_titles(pages):
    return sorted(item.title for page in pages for item in page.items)


async def fetch_item(client, issue):
    (item,) = await client.fetch([issue["id"]])
    return item


@pytest.mark.parametrize("name", conformance.CHECKS)
async def test_conforms(name, linear, client):
    linear.workspace.creation_window, traits = 0, replace(provider.traits, history_delay=0)
    result = await conformance.run(name, conformance.Subject(client, traits, provider.labels, timeout=30))
    assert_conforms("linear", result)


async def test_a_team_that_closes_parents_automatically_gets_no_sub_issues(linear, client):
    parent, first, second = (linear.create_issue(title) for title in ("Plan", "First", "Second"))
    await client.add_child(parent["id"], first["id"])
    parent["team"]["autoCloseParentIssues"] = True
    with pytest.raises(Rejected, match="closes parents automatically"):
        await client.add_child(parent["id"], second["id"])
    assert first["parent"] is parent
    assert "parent" not in second


async def test_an_idle_poll_is_one_cheap_request_whatever_the_backlog(linear, client):
    for number in range(250):
        linear.create_issue(f"Issue {number}")
    linear.clock_offset += 60
    cursor, pages = await poll_round(client)
    assert len(set(list_titles(pages))) == 250
    cursor, _ = await poll_round(client, cursor)
    before = len(linear.requests)
    _, (page,) = await poll_round(client, cursor)
    assert (len(linear.requests) - before, page.items, page.comments) == (1, [], [])
    assert linear.service.costs[-1] * 3600 / provider.traits.poll_interval < 300_000  # a tenth of an hour's points
    assert page.now == pytest.approx(linear.clock(), abs=30)


async def test_changes_during_pagination_are_not_lost(linear, client):
    cursor, _ = await poll_round(client)
    issues = [linear.create_issue(f"Issue {number}") for number in range(30)]
    comments = [linear.add_comment(issues[0]["id"], f"Comment {number}") for number in range(130)]
    first = await client.changes(cursor)
    linear.clock_offset += 60
    del linear.workspace.tables["Comment"][first.comments[-1].id]  # the page cursor refers to this comment
    linear.edit_issue(issues[-1]["id"], title="Edited meanwhile")
    linear.clock_offset += 60
    cursor, rest = await poll_round(client, first.cursor)
    _, next_pages = await poll_round(client, cursor)
    assert {comment.id for page in (first, *rest) for comment in page.comments} == {
        comment["id"] for comment in comments
    }
    assert {item.id for page in (first, *rest) for item in page.items} == {issue["id"] for issue in issues}
    assert "Edited meanwhile" in list_titles(next_pages)


async def test_a_write_that_becomes_visible_late_is_not_lost(linear, client):
    linear.clock_offset += 60
    cursor, _ = await poll_round(client)
    linear.workspace.lag = 3
    linear.create_issue("Late")
    linear.clock_offset += 1
    cursor, _ = await poll_round(client, cursor)
    linear.clock_offset += 30
    assert list_titles((await poll_round(client, cursor))[1]) == ["Late"]


@pytest.mark.parametrize("selector", ["slug", "title-slug", "address", "label"])
async def test_projects_narrow_the_board(linear, selector):
    own_project = linear.workspace.add_project("App", linear.team, lead=linear.person, labels=["Agents"])
    other = linear.workspace.add_project("Site", linear.team)
    options = {
        "slug": {"projects": own_project["slugId"]},
        "title-slug": {"projects": (f" the-app-{own_project['slugId'].upper()} ",)},
        "address": {"projects": f"https://linear.app/acme/project/app-{own_project['slugId']}/overview"},
        "label": {"project_label": "agents"},
    }[selector]
    inside, outside = (
        linear.create_issue("In", projectId=own_project["id"]),
        linear.create_issue("Out", projectId=other["id"]),
    )
    linear.create_issue("Loose")
    linear.create_issue("Status", LABELS.tracking)
    linear.add_comment(outside["id"], "Not ours")
    async with connect(linear, options) as client:
        cursor, pages = await poll_round(client)
        assert (list_titles(pages), pages[0].comments) == (["In", "Status"], [])
        assert sorted(item.title for item in await client.candidates()) == ["In", "Status"]
        item = await fetch_item(client, inside)
        assert item.project == (await client.create(Draft(title="Fix"), "k")).project == Project("App", "rita")
        assert (await client.create(Draft(title="Note", labels=(LABELS.tracking,)), "k2")).project is None
        linear.edit_issue(inside["id"], projectId=other["id"])
        assert inside["id"] in (await client.changes(cursor)).removed
        with pytest.raises(NotFound):
            await client.read(item)


async def test_deleted_archived_and_moved_issues_are_removed(linear, client):
    trashed, archived, moved, ended = issues = [linear.create_issue(title, LABELS.tracking) for title in "abcd"]
    linear.set_state(ended["id"], "Done")
    linear.clock_offset += 60
    await client.candidates()
    cursor, _ = await poll_round(client)
    linear.edit_issue(trashed["id"], trashed=True)
    archived["archivedAt"] = ended["archivedAt"] = linear.workspace.now()
    linear.edit_issue(moved["id"], teamId=linear.workspace.add_team("OPS", "Operations")["id"])
    assert set((await client.changes(cursor)).removed) == {trashed["id"], archived["id"]}
    assert [item.title for item in await client.fetch(["ENG-1", *(issue["id"] for issue in issues)])] == ["d"]
    assert list_titles((await poll_round(client))[1]) == ["d"]  # or cycle numbers would be used again


async def test_states_and_priorities(linear, client):
    issue = linear.create_issue("Work", priority=1)
    stale = await fetch_item(client, issue)
    assert (stale.priority, (await fetch_item(client, linear.create_issue("None"))).priority) == (1, None)
    assert (await client.update(stale, Change(state_type="started"))).state == "In Progress"
    linear.set_state(issue["id"], "In Review")
    assert (await client.update(stale, Change(state_type="started"))).state == "In Review"
    duplicate = await client.update(stale, Change(state=" duplicate"))
    assert (duplicate.state_type, duplicate.open) == ("canceled", False)
    with pytest.raises(Rejected, match="no state named 'Shipped'; it has Triage, Backlog"):
        await client.update(stale, Change(state="Shipped"))
    assert (await client.create(Draft(title="New"), "k")).state == "Todo"


async def test_assignees(linear, client):
    item = await fetch_item(client, linear.create_issue("Work"))
    assert (await client.update(item, Change(assignees=("Rita",)))).assignees == ("rita",)
    assert (await client.update(item, Change(assignees=()))).assignees == ()
    for names, message in ((("rita", "robot"), "one assignee"), (("nobody",), "username 'nobody'")):
        with pytest.raises(Rejected, match=message):
            await client.update(item, Change(assignees=names))


async def test_history_says_who_assigned_and_labelled(linear, client):
    issue = linear.create_issue("Work", assigneeId=linear.bot["id"])
    item = await fetch_item(client, issue)
    linear.clock_offset += 600
    claim = await client.comment(item.id, "Claimed", "k")
    await client.update(item, Change(add_labels=(LABELS.claimed,), assignees=("rita",)))
    for _ in range(30):
        linear.edit_issue(item.id, priority=2)
    linear.edit_issue(item.id, assigneeId=linear.bot["id"])
    events = (await client.read(item)).events
    assert [(event.value, event.actor) for event in events] == [
        (LABELS.claimed, "robot"),
        ("rita", "robot"),
        ("robot", "rita"),
    ]
    assert claim.position < events[0].position


async def test_only_members_count_as_able_to_write(linear, client):
    workspace, issue = linear.workspace, linear.create_issue("Work")
    for author, origin in (
        (linear.person, {}),
        (workspace.add_user("gus", guest=True), {}),
        (workspace.add_user("helpdesk", app=True), {}),
        (None, {"externalUser": {"name": "rita"}}),
        (None, {"botActor": {"type": "github", "name": "rita"}}),
    ):
        workspace.add_comment(author, issueId=issue["id"], body="Hello", **origin)
    comments = (await client.read(await fetch_item(client, issue))).comments
    assert [(comment.author, comment.author_can_write, comment.author_is_bot) for comment in comments] == [
        ("rita", True, False),
        ("gus", False, False),
        ("helpdesk", False, True),
        ("external:rita", False, False),
        ("integration:rita", False, True),
    ]
    assert [await client.can_write(comment.author) for comment in comments] == [True, False, False, False, False]


async def test_a_long_thread_and_many_blockers_are_read_completely(linear, client):
    issue, others = linear.create_issue("Work"), [linear.create_issue(f"Blocker {number}") for number in range(5)]
    for number in range(160):
        linear.add_comment(issue["id"], f"Comment {number}")
    for other in others:
        await client.link(other["id"], "blocks", issue["id"])
    linear.set_state(others[0]["id"], "Canceled")
    item = await fetch_item(client, issue)
    thread = await client.read(item)
    assert item.blocked_by is None
    assert set(thread.item.blocked_by) == {Blocker(other["id"], other is others[0]) for other in others}
    assert [comment.body for comment in thread.comments] == [f"Comment {number}" for number in range(160)]


async def test_other_relations_block_nothing_and_are_made_once(linear, client):
    a, b, comment = (linear.create_issue(title)["id"] for title in "abc")
    for link in ((a, "relates-to", b), (b, "relates-to", a), (comment, "duplicates", a), (comment, "duplicates", a)):
        await client.link(*link)
    assert [relation["type"] for relation in linear.workspace.find_rows("IssueRelation")] == ["related", "duplicate"]
    assert [item.blocked_by for item in await client.fetch([a, b, comment])] == [(), (), ()]


async def test_a_write_whose_response_is_lost_is_applied_once(linear, client):
    linear.server.inject_fault("POST", "^Create$", applied=True)
    linear.server.inject_fault("POST", "^Post$", 502, applied=True)
    with pytest.raises(Unavailable):
        await client.create(Draft(title="Once"), "key")
    item = await client.create(Draft(title="Once"), "key")
    with pytest.raises(Unavailable):
        await client.comment(item.id, "Once", "key")
    async with connect(linear) as restarted:
        assert (await restarted.comment(item.id, "Once", "key")).body == "Once"
    assert (len(linear.workspace.find_rows("Issue")), linear.list_comments(item.id)) == (1, ["Once"])


async def test_an_id_conflict_with_another_users_comment_is_rejected(linear, client):
    posted = await client.comment(linear.create_issue("Work")["id"], "Ours", "key")
    linear.workspace.get("Comment", posted.id)["user"] = linear.person
    with pytest.raises(Rejected, match="Someone else"):
        await client.comment(posted.item_id, "Ours", "key")


async def test_a_record_survives_the_rich_text_tree(linear, client):
    traits, record = provider.traits, Record(key="k")
    body = signature.sign_post("[A](https://example.org)", "imp", record, hidden=traits.hides_records, max_length=500)
    posted = await client.comment(linear.create_issue("Work")["id"], body, "k")
    assert posted.body != body
    assert signature.parse_post(posted.body).record == record


def create_label_group(linear, name, *children):
    parent = linear.workspace.add_label(name, group=True)
    return [linear.workspace.add_label(child, parent=parent)["id"] for child in children]


@pytest.mark.parametrize(
    ("name", "children", "extra", "key"),
    [
        ("Agent", ["claimed", "needs-input"], [], "claimed"),
        ("Flow", ["Needs Feedback", "agent/review"], [], "review"),
        ("Priority", ["High", "agent/ready"], [], "ready"),
        ("agent", ["claimed", "backend"], ["agent/backend"], "claimed"),
    ],
)
async def test_labels_that_must_coexist_may_not_share_a_group(linear, name, children, extra, key):
    create_label_group(linear, name, *children)
    async with connect(linear) as client:
        with pytest.raises(SettingsError, match=rf"^trackers\.main\.labels\.{key} .* group '{name}'"):
            await client.prepare_labels(extra, create=True)
    assert not any(request.is_write for request in linear.requests)


async def test_a_child_of_a_group_is_named_with_it(linear):
    high, low = create_label_group(linear, "Priority", "High", "Low")
    backend = create_label_group(linear, "Area", "Backend")
    async with connect(linear) as client:
        missing = await client.prepare_labels(["area/backend", "backend"], create=False)
        assert set(missing) == set(LABELS.by_key().values()) - {LABELS.high, LABELS.low}
        item = await fetch_item(client, linear.create_issue("Work", labelIds=backend))
        assert item.labels == ("Area/Backend", "Backend")
        assert (await client.update(item, Change(remove_labels=item.labels))).labels == ()
        item = await fetch_item(client, linear.create_issue("Work", labelIds=[high]))
        assert item.labels == (LABELS.high,)
        assert (await client.update(item, Change(remove_labels=("High",)))).labels == (LABELS.high,)
        with pytest.raises(Rejected, match="not exclusive"):
            await client.update(item, Change(add_labels=(LABELS.low,)))
        await client.update(item, Change(add_labels=(LABELS.low,), remove_labels=(LABELS.high,)))
    assert linear.get_issue(item.id)["labelIds"] == [low]


async def test_a_label_made_or_replaced_later_is_found(linear, client):
    item = await fetch_item(client, linear.create_issue("Work", "brand-new"))
    assert item.labels == ("brand-new",)
    del linear.workspace.tables["IssueLabel"][linear.ensure_label(LABELS.hold)]
    linear.ensure_label(LABELS.hold)
    assert (await client.update(item, Change(add_labels=(LABELS.hold,)))).has(LABELS.hold)
    with pytest.raises(Rejected, match="no label 'absent'"):
        await client.update(item, Change(add_labels=("absent",)))


async def test_two_fleets_can_create_the_labels_at_once(linear):
    linear.workspace.add_label("HOLD")
    async with connect(linear, labels=Labels(hold="hold")) as a, connect(linear, labels=Labels(hold="hold")) as b:  # noqa: SIM117
        async with anyio.create_task_group() as tasks:
            for client in (a, b):
                tasks.start_soon(client.prepare_labels, (), True)
    assert len(linear.workspace.find_rows("IssueLabel")) == len(LABELS.by_key())


async def test_a_dry_run_writes_nothing(linear):
    async with connect(linear, read_only=True) as client:
        await client.check()
        assert len(await client.prepare_labels((), create=True)) == len(LABELS.by_key())
        await poll_round(client)
    assert not any(request.is_write for request in linear.requests)


@pytest.mark.parametrize("budget", ["requests", "complexity"])
async def test_an_exhausted_quota_pauses_requests_for_less_than_a_lease(linear, client, budget):
    issue = linear.create_issue("Work")
    linear.service.budgets[linear.bot["id"]][budget].remaining = -1_000_000
    before = len(linear.requests)
    for _ in range(2):
        with pytest.raises(RateLimited) as raised:
            await client.comment(issue["id"], "Hello", "k")
        assert 0 < raised.value.retry_after <= 60
    assert (len(linear.requests) - before, linear.list_comments(issue["id"])) == (1, [])


@pytest.mark.parametrize(
    ("status", "data", "error"),
    [
        (200, {"errors": [{"message": "Oops", "extensions": {"type": "internal error"}}], "data": None}, Unavailable),
        (200, {"data": {"found": {"success": False}}}, Unavailable),
        (404, b"<html>A proxy</html>", UnexpectedReply),
        (429, None, RateLimited),
        (400, {"errors": [{"message": "No", "extensions": {"code": "AUTHENTICATION_ERROR"}}]}, Unauthorized),
        (200, {"errors": [{"message": "No", "extensions": {"type": "forbidden"}}]}, Rejected),
    ],
)
async def test_error_responses_map_to_exception_types(linear, client, status, data, error):
    linear.server.inject_fault("POST", "Withdraw", status, data)
    with pytest.raises(error) as raised:
        await client.delete_comment("item", "comment")
    assert raised.type is error


@pytest.mark.parametrize(
    ("options", "connection", "message"),
    [
        ({"team": "NOPE"}, {}, "team names NOPE, which does not exist"),
        ({"projects": "app-abc"}, {}, "projects names the slug abc"),
        ({"project_label": "Nope"}, {}, "project_label names 'Nope'"),
        ({}, {"api_key": "lin_api_wrong"}, "api_key must be a valid key"),
        ({}, {"trusted": ["rita@example.org"]}, "reviewer or trusted .* write 'rita'"),
        ({}, {"trusted": ["rita", "ritta"]}, "reviewer or trusted names 'ritta'"),
    ],
)
async def test_startup_names_the_wrong_key(linear, options, connection, message):
    async with connect(linear, options, **connection) as client:
        with pytest.raises(SettingsError, match=rf"^trackers\.main\.{message}"):
            await client.check()


async def test_startup_checks_the_address_the_project_and_the_permissions(linear):
    foreign = linear.workspace.add_project("Site", linear.workspace.add_team("OPS", "Operations"))
    oauth = linear.service.create_key(linear.person, "lin_oauth_")
    async with connect(linear, {"team": "engineering"}, api_key=f" {oauth}\n", trusted=["ROBOT"]) as client:
        await client.check()
        assert await client.whoami() == "rita"
    linear.service.read_only_users.add(linear.bot["id"])
    for key, context in (
        ("endpoint", connect(linear, endpoint=linear.server.url)),
        ("projects", connect(linear, {"projects": foreign["slugId"]})),
        ("api_key", connect(linear)),
    ):
        async with context as client:
            with pytest.raises(SettingsError, match=rf"^trackers\.main\.{key} "):
                await client.check()


async def test_a_webhook_must_be_signed_and_recent(linear):
    def sign_delivery(payload, secret="secret"):
        body = json.dumps(payload).encode()
        return {"linear-signature": hmac.new(secret.encode(), body, "sha256").hexdigest()}, body

    now = time.time()
    async with connect(linear, now=lambda: now) as client:
        assert client.authentic(*sign_delivery({"webhookTimestamp": (now - 59) * 1000}), "secret")
        for headers, body in (
            sign_delivery({"webhookTimestamp": (now - 61) * 1000}),
            sign_delivery({"webhookTimestamp": (now + 61) * 1000}),
            sign_delivery({"webhookTimestamp": now * 1000}, "other"),
            sign_delivery({}),
            sign_delivery([]),
            ({}, b"{}"),
        ):
            assert not client.authentic(headers, body, "secret")


async def test_the_driver_acts_as_a_person(linear, client):
    identifier, token = linear.offer_item("Work"), linear.post_blocker()
    linear.hold_item(identifier)
    linear.close_blocker(token)
    (item,) = await client.candidates()
    assert (item.identifier, item.labels) == (identifier, (LABELS.ready, LABELS.hold))
    linear.release_item(identifier)
    assert not linear.is_parked(identifier) and not linear.is_done(identifier)
    await client.update(item, Change(add_labels=(LABELS.needs_input,), state_type="completed"))
    assert linear.is_parked(identifier) and linear.is_done(identifier)
