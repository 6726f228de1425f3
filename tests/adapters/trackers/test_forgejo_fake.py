"""Where Forgejo, or a server with other settings, differs from the Gitea that the tests run. The server is a fake."""

import hashlib
import hmac
from fnmatch import fnmatchcase
from functools import partial

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.trackers.forgejo import ForgejoClient, provider
from adapters.trackers.forgejo.api import classify_reply
from adapters.trackers.forgejo.drafts import format_title, strip_draft_prefix
from adapters.trackers.forgejo.globs import translate_glob
from adapters.trackers.forgejo.paging import ListPosition, advance_position, select_page
from runtime.domain.errors import Rejected, Unavailable
from runtime.domain.model.items import Change, Item, Verdict
from runtime.domain.model.pulls import CheckResult, CommitIdentity, PullChange
from runtime.domain.ports.tracker import Connection
from runtime.tracker.http import Http
from tests.support.fakes.forgejo import complete_payload

pytestmark = pytest.mark.anyio
TIME = "2027-01-02T13:00:00+01:00"
ITEM = Item(id="1", identifier="1", title="A task", state="open", state_type="unstarted")
MAX_PAGE_SIZE = 7


def build_comment(id, **fields):
    times = {"created_at": TIME, "updated_at": TIME}
    return {"id": id, "user": {"id": 1, "login": "ann"}, "issue_url": "http://forge.test/a/b/issues/1"} | times | fields


def build_issue(number, **fields):
    return build_comment(number, number=number, title="A task", state="open", **fields)


@pytest.fixture
def create_client(gitea_schema):
    return partial(create_fake_client, gitea_schema)


def create_fake_client(schema, routes):
    """Return a client and its request log. The fake paginates every list, except one issue's comments."""
    requests = []

    def handle_request(request):
        route = request.url.raw_path.decode().partition("?")[0].removeprefix("/").removeprefix("repos/a/b/")
        requests.append((request.method, route))
        payload = {"settings/api": {"max_response_items": MAX_PAGE_SIZE}, **routes}.get(route, [])
        if isinstance(payload, httpx.Response):
            return payload
        payload = complete_payload(schema, request, payload)
        if not isinstance(payload, list) or route == "issues/1/comments":
            return httpx.Response(200, json=payload)
        limit = min(MAX_PAGE_SIZE, int(request.url.params.get("limit", MAX_PAGE_SIZE)))
        start = (int(request.url.params.get("page", 1)) - 1) * limit
        return httpx.Response(200, json=payload[start : start + limit], headers={"X-Total-Count": str(len(payload))})

    connection = Connection(name="main", options=provider.options("a/b"))
    http = Http(
        connection, "http://forge.test", {}, classify=classify_reply, transport=httpx.MockTransport(handle_request)
    )
    return ForgejoClient(connection, http), requests


async def test_a_feed_with_a_small_page_limit_is_read_completely(create_client):
    client, _ = create_client(
        {
            "issues": [build_issue(n) for n in range(40, 0, -1)],
            "issues/comments": [build_comment(n) for n in range(1, 31)],
        }
    )
    pages = [await client.changes(None)]
    while pages[-1].more:
        pages.append(await client.changes(pages[-1].cursor))
    assert {int(item.id) for page in pages for item in page.items} == set(range(1, 41))
    assert {int(comment.id) for page in pages for comment in page.comments} == set(range(1, 31))
    assert pages[0].items[0].created_at == 1798891200


async def test_a_paginated_unordered_timeline_is_read_completely(create_client):
    comments = [build_comment(n) for n in range(20, 0, -1)]
    label = {"id": 5, "name": "bug"}
    timeline = [*comments, build_comment(21, type="label", body="1", label=label)]
    client, _ = create_client(
        {"issues/1/timeline": timeline, "issues/1/comments": comments, "issues/1": build_issue(1, labels=[label])}
    )
    thread = await client.read(ITEM)
    assert [comment.position for comment in thread.comments] == list(range(1, 21))
    assert (thread.item.labels, thread.events[0].position) == (("bug",), 21)


async def test_a_label_named_like_another_labels_id_is_not_removed(create_client):
    client, requests = create_client(
        {"issues/1": build_issue(1, labels=[{"id": 12, "name": "agent/ready"}, {"id": 3, "name": "12"}])}
    )
    assert (await client.update(ITEM, Change(remove_labels=("agent/ready",)))).labels == ("12",)
    assert [route for method, route in requests if method == "DELETE"] == ["issues/1/labels/agent%2Fready"]


async def test_imported_and_actions_comments_are_not_attributed_to_local_users(create_client):
    comments = [
        build_comment(1, original_author="reviewer"),
        build_comment(2, user={"id": -2, "login": "forgejo-actions"}),
    ]
    client, _ = create_client({"issues/1/comments": comments})
    authors = [(comment.author, comment.author_is_bot) for comment in (await client.read(ITEM)).comments]
    assert authors == [("reviewer (imported)", False), ("forgejo-actions", True)]


async def test_a_request_for_changes_without_text_gets_a_default_body(create_client):
    client, _ = create_client({"pulls/1/reviews": [build_comment(1, state="REQUEST_CHANGES", submitted_at=TIME)]})
    assert [comment.body for comment in await client.reviews("1")] == ["Changes were requested."]


async def test_a_concurrent_edit_is_retryable(create_client):
    client, _ = create_client({"issues/1": httpx.Response(400, json={"message": "the issue is already changed"})})
    with pytest.raises(Unavailable):
        await client.update(ITEM, Change(body="new"))


def test_forgejos_own_signature_header(create_client):
    signature = hmac.new(b"secret", b"{}", hashlib.sha256).hexdigest()
    assert create_client({})[0].authentic({"x-forgejo-signature": signature}, b"{}", "secret")


@pytest.mark.parametrize("name", ["app", "a/b/c", "a/..", "../b", "https://forge.test/a/b", "a/b?x", "a/b\n"])
def test_a_repo_is_an_owner_and_a_name(name):
    with pytest.raises(ValueError, match=r"^repo must be"):
        provider.options(name)


@given(st.integers(0, 400), st.integers(8, 50), st.lists(st.tuples(st.integers(0, 400), st.integers(-70, 70))))
def test_pagination_reads_every_row_that_is_never_removed(count, size, mutations):
    present = set(range(count))
    never_removed, read_rows, position = set(present), set(), ListPosition()
    while position:
        page = select_page(position, size)
        page_rows = sorted(present)[page.start : page.start + page.limit]
        read_rows.update(page_rows)
        position = advance_position(
            position, page, [(0, row) for row in page_rows], page.start + len(page_rows) < len(present)
        )
        start, length = mutations.pop() if mutations else (0, 0)
        present = (present | set(range(start, start + length))) - set(range(start + length, start))
        never_removed &= present
    assert never_removed <= read_rows


def build_pull(**fields):
    branches = {"head": {"ref": "topic", "sha": "h"}, "base": {"ref": "main", "sha": "b"}, "merge_base": "b"}
    return build_issue(1) | {"mergeable": True} | branches | fields


def build_review(id, state, **fields):
    return build_comment(id, state=state, commit_id="h", submitted_at=TIME, **fields)


@pytest.mark.parametrize(
    ("glob", "matches", "others"),
    [
        ("ci / * (push)", ["ci / a/b (push)"], ["ci / a"]),
        ("ci ({push,pull_request})", ["ci (push)", "ci (pull_request)"], ["ci (release)"]),
        ("{a,{b,c}d}!", ["a!", "bd!", "cd!"], ["d!"]),
        ("{*lint,*test}", ["go lint", "test"], ["docs"]),
        (r"test \[linux\] \*, x", ["test [linux] *, x"], ["test l a, x"]),
        ("job-[!0-4]", ["job-5"], ["job-3"]),
    ],
)
def test_a_glob_becomes_one_pattern(glob, matches, others):
    assert [name for name in matches + others if fnmatchcase(name, translate_glob(glob))] == matches


@given(st.lists(st.text("ab]![-^", max_size=4), min_size=1, max_size=4))
def test_a_pattern_matches_every_alternative(names):
    alternatives = ",".join("".join(f"\\{character}" for character in name) for name in names)
    assert all(fnmatchcase(f"x{name}y", translate_glob(f"x{{{alternatives}}}y")) for name in names)
    assert translate_glob(f"{{{alternatives}") is None


def test_a_title_has_one_draft_prefix_and_fits():
    assert format_title("[wip] WIP: fix: totals", "WIP: ") == "WIP: fix: totals"
    assert format_title("é" * 126, "WIP: ") == "WIP: " + "é" * 123
    assert [strip_draft_prefix("Draft: fix", is_draft) for is_draft in (True, False)] == ["fix", "Draft: fix"]
    with pytest.raises(Rejected, match="1 to 252 bytes"):
        format_title(" ", "WIP: ")


async def test_an_unchanged_pull_request_costs_one_request_and_is_not_edited(create_client):
    timeline = [
        build_comment(1, type="review_request", assignee={"login": "bob"}),
        build_comment(2, type="pull_scheduled_merge"),
    ]
    pull = build_pull(title="Draft: Fix", draft=True, updated_at="2020-01-01T00:00:00Z")
    client, requests = create_client({"pulls/1": pull, "issues/1/timeline": timeline})
    first = await client.pull("1")
    assert (first.title, first.requested_reviewers, first.is_merge_scheduled) == ("Fix", ("bob",), True)
    requests.clear()
    assert await client.edit_pull("1", PullChange(title="Fix", body="", is_draft=True)) == first
    assert requests == [("GET", "pulls/1")]


async def test_a_review_has_its_edited_text_and_loses_its_approval_with_a_new_base(create_client):
    later = "2027-01-03T00:00:00Z"
    reviews = [build_review(1, "APPROVED", body="Old"), build_review(2, "APPROVED", user={"login": "bob"})]
    timeline = [
        build_comment(5, type="review", review_id=1, body="Edited", updated_at=later),
        build_comment(6, type="change_target_branch"),
        build_comment(7, type="review", review_id=2, created_at=later, updated_at=later),
    ]
    client, _ = create_client({"pulls/1/reviews": reviews, "issues/1/timeline": timeline})
    first, second = await client.reviews("1")
    assert (first.body, first.verdict, second.body, second.verdict) == ("Edited", None, "", Verdict("approved", "h"))
    assert first.created_at < first.updated_at == second.created_at


@pytest.mark.parametrize(
    ("reply_route", "missing_route", "can_resolve"),
    [("pulls/1/comments/9/replies", None, True), ("pulls/1/reviews/2/comments", "pulls/1/comments/9/replies", False)],
    ids=["Gitea 1.27", "Forgejo"],
)
async def test_a_reply_uses_the_servers_own_route(create_client, reply_route, missing_route, can_resolve):
    client, requests = create_client(
        {
            "pulls/1/reviews": [build_review(2, "COMMENT", comments_count=1)],
            "pulls/1/reviews/2/comments": [build_comment(9, path="a.txt", original_position=3)],
            "pulls/comments/9/resolve": httpx.Response(204 if can_resolve else 404),
            missing_route: httpx.Response(405),
        }
    )
    await client.reply_to_thread("1", "9", "Done")
    assert requests[-1] == ("POST", reply_route)
    assert await client.resolve_thread("1", "9") is can_resolve


async def test_forgejo_lists_a_runs_jobs_without_urls(create_client):
    client, _ = create_client(
        {
            "actions/runs": {"workflow_runs": [{"id": 70, "html_url": "http://forge.test/a/b/actions/runs/3"}]},
            "actions/runs/70/jobs": [{"id": 80}, {"id": 81}],
            "actions/jobs/81/logs": httpx.Response(200, text="2027-01-02T13:00:00.0Z It broke\n"),
        }
    )
    check = CheckResult(name="ci", state="failure", id="h:1", url="http://forge.test/a/b/actions/runs/3/jobs/1")
    assert await client.log_tail(check) == "It broke"


@pytest.mark.parametrize(
    ("status", "message", "error_type"),
    [
        (405, "Please try again later", Unavailable),
        (409, "merge push out of date", Unavailable),
        (409, "head out of date", Rejected),
        (405, "Does not have enough approvals", Rejected),
        (500, "", Rejected),
    ],
)
async def test_a_refused_merge_is_retried_only_if_that_can_help(create_client, status, message, error_type):
    client, _ = create_client(
        {
            "repos/a/b": {"full_name": "a/b", "default_merge_style": "manually-merged", "allow_rebase": True},
            "pulls/1": build_pull(),
            "pulls/1/merge": httpx.Response(status, json={"message": message}),
            "issues/1/dependencies": [build_issue(2, repository={"full_name": "a/b"})],
        }
    )
    with pytest.raises(error_type, match=message or "depends on 2"):
        await client.merge_pull("1", "h")


async def test_a_server_that_requires_a_login_shows_its_noreply_domain_in_comments(create_client):
    client, _ = create_client(
        {
            "user": {"login": "Imp", "email": "secret@example.invalid"},
            "user/settings": {"hide_email": True},
            "users/Imp": httpx.Response(403),
            "issues/comments": [build_comment(1, user={"login": "ann", "email": "ann@hidden.invalid"})],
        }
    )
    assert await client.get_commit_identity() == CommitIdentity("Imp", "imp@hidden.invalid")


@pytest.mark.parametrize("readable_unit", ["repo.issues", "repo.pulls", "repo.wiki"])
async def test_an_assignee_who_may_be_in_a_team_that_only_reads_issues_or_pulls_is_no_writer(
    create_client, readable_unit
):
    """Gitea 1.27 also lists as assignees the members of a team that only reads issues."""
    client, _ = create_client(
        {
            "user": {"id": 2, "login": "bot"},
            "collaborators/ann/permission": httpx.Response(403, json={"message": "Only admins can query."}),
            "assignees": [{"id": 1, "login": "ann"}],
            "teams": [{"id": 5, "permission": "read", "units_map": {readable_unit: "read", "repo.code": "none"}}],
            "users/ann/orgs/a/permissions": {"is_owner": False},
            "orgs/a/members/bot": httpx.Response(404),
        }
    )
    assert await client.can_write("ann") == (readable_unit == "repo.wiki")


async def test_a_site_administrators_token_for_specific_repositories_finds_its_account(create_client):
    """Forgejo shows an administrator every account's details, but lets such a token read only its own permission."""
    accounts = [
        {"login": login, "active": True, "is_admin": login != "ann"} for login in ("ann", "other-admin", "root")
    ]
    client, requests = create_client(
        {
            "user": httpx.Response(403, json={"message": "token does not have required scope(s): [read:user]"}),
            "branch_protections": httpx.Response(403),
            "assignees": accounts,
            "collaborators/other-admin/permission": httpx.Response(403),
            "collaborators/root/permission": {"permission": "owner"},
        }
    )
    assert [await client.whoami() for _ in range(2)] == ["root", "root"]
    assert len(requests) == 5
