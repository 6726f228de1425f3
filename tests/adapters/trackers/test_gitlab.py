"""GitLab as a tracker of one project, against the fake."""

import hmac
from base64 import b64encode
from pathlib import Path

import anyio
import pytest

from adapters.trackers.gitlab import provider
from adapters.trackers.gitlab.options import Options
from runtime.domain.errors import (
    NotFound,
    RateLimited,
    Rejected,
    SettingsError,
    TrackerReadOnly,
    Unauthorized,
    Unavailable,
)
from runtime.domain.model.items import Blocker, Change, Draft
from runtime.domain.model.labels import Labels
from runtime.domain.rules.references import format_number
from runtime.settings.load import load_settings
from runtime.testing import conformance
from tests.support.conformance import assert_conforms
from tests.support.fakes.gitlab.harness import get_time, with_gitlab
from tests.support.fakes.gitlab.state import DEVELOPER, GUEST, PLANNER, REPORTER, SITE

LABELS = Labels()
SECRET = "0123456789abcdef" * 2


async def read_thread(gitlab, item_id="1"):
    return await gitlab.client.read(*await gitlab.client.fetch([item_id]))


@pytest.mark.parametrize("name", conformance.CHECKS)
@with_gitlab
async def test_conforms(gitlab, name):
    gitlab.instance.is_paid = True
    result = await conformance.run(name, conformance.Subject(gitlab.client, provider.traits, provider.labels))
    assert_conforms("gitlab", result)


@pytest.mark.parametrize("site", ["https://example.org/tools/gitlab"])
@with_gitlab
async def test_a_nested_project_under_a_sub_path_works(gitlab, site):
    gitlab.project.move_to("acme/team/app.js")
    async with gitlab.connect(options={"repo": "ACME/team/app.js"}, endpoint=f"{site}/api/v4/") as client:
        await client.check()
        item = await client.create(Draft(title="First"), "key")
        assert item.url == f"{site}/acme/team/app.js/-/issues/1"
        assert [each.url for each in client.get_repositories()] == [f"{site}/acme/team/app.js.git"]
    assert not gitlab.observer.problems


@with_gitlab
async def test_an_issue_and_a_merge_request_with_one_iid_are_different_items(gitlab):
    issue = gitlab.project.create_issue("reviewer", "Issue")
    merge_request = gitlab.project.create_issuable("merge_requests", "reviewer", "Change")
    items = await gitlab.client.fetch(["1", "MR1", "MR", "!1", "1/notes", "MR0"])
    assert [(item.title, item.is_pull) for item in items] == [("Issue", False), ("Change", True)]
    assert [format_number(item.id, provider.traits.pull_numbering) for item in items] == ["#1", "!1"]
    await gitlab.client.comment("MR1", "Hello", "key")
    assert (len(issue.comments), len(merge_request.comments)) == (0, 1)


@with_gitlab
async def test_no_text_that_is_sent_runs_as_a_quick_action(gitlab):
    text = "/close\n\nThen:\n/label ~urgent"
    item = await gitlab.client.create(Draft(title="One", body=text), "key")
    comment = await gitlab.client.comment("1", text, "key")
    edited = await gitlab.client.edit_comment("1", comment.id, f"/title Two\n{text}")
    updated = await gitlab.client.update(item, Change(body=f"{text}\n/close"))
    assert (item.body, comment.body, edited.body) == (text, text, f"/title Two\n{text}")
    assert (updated.body, updated.title, updated.open, updated.labels) == (f"{text}\n/close", "One", True, ())
    gitlab.project.issues[1].add_note("reviewer", text)
    assert gitlab.project.issues[1].state == "closed", "the fake does not execute quick actions"


@with_gitlab
async def test_only_public_notes_of_the_conversation_are_comments(gitlab):
    merge_request = gitlab.project.create_issuable("merge_requests", "reviewer", "Change")
    await gitlab.poll_feed()
    merge_request.add_note("reviewer", "changed the description", system=True)
    merge_request.add_note("reviewer", "The password is hunter2", internal=True)
    merge_request.add_note("reviewer", "On a line", type="DiffNote")
    merge_request.add_note("reviewer", "In a thread", type="DiscussionNote")
    merge_request.add_note("reviewer", "By a stranger elsewhere", imported=True)
    expected = [("reviewer", "In a thread", None), ("reviewer (imported)", "By a stranger elsewhere", False)]
    for comments in ((await gitlab.poll_feed())[1], (await read_thread(gitlab, "MR1")).comments):
        assert [(each.author, each.body, each.author_can_write) for each in comments] == expected


@pytest.mark.parametrize(
    ("visibility", "is_enabled", "is_visible"),
    [("private", True, True), ("private", False, False), ("internal", True, False), ("public", True, False)],
)
@with_gitlab
async def test_a_confidential_issue_is_seen_only_by_choice_in_a_private_project(
    gitlab, visibility, is_enabled, is_visible
):
    gitlab.project.settings["visibility"] = visibility
    issue = gitlab.project.create_issue("reviewer", "Exploit", labels=[LABELS.ready], confidential=True)
    issue.add_note("reviewer", "Details")
    async with gitlab.connect(options={"confidential_issues": is_enabled}) as gitlab.client:
        results = [*await gitlab.poll_feed(), await gitlab.client.fetch(["1"]), await gitlab.client.candidates()]
        assert list(map(bool, results)) == [is_visible] * 4
        assert ("confidential issues" in gitlab.observer.problems) != is_visible
        assert "Exploit" not in str(gitlab.observer.problems)
        issue.set_state("reviewer", "closed")
        assert bool(await gitlab.client.list_closed_items(1)) == is_visible
    assert not gitlab.observer.problems


@with_gitlab
async def test_the_history_names_who_labelled_assigned_and_requested_a_review(gitlab):
    gitlab.project.members["guest"] = GUEST
    issue = gitlab.project.create_issue("guest", "One", labels=[LABELS.ready, "deleted"])
    gitlab.project.labels.remove(gitlab.project.find_label("deleted"))
    issue.set_assignees("planner", ["agent"])
    issue.add_note("guest", "assigned to @reviewer")
    issue.add_note(
        "reviewer", "requested review from @a.b, @c-d, and @e and removed review request for @f", system=True
    )
    issue.set_assignees("reviewer", ["guest"])
    issue.change_labels("reporter", remove=[LABELS.ready])
    thread = await read_thread(gitlab)
    assert [(event.kind, event.value, event.actor) for event in thread.events] == [
        ("labelled", LABELS.ready, "guest"),
        ("assigned", "agent", "planner"),
        *(("review_requested", name, "reviewer") for name in ("a.b", "c-d", "e")),
        ("assigned", "guest", "reviewer"),
        ("unlabelled", LABELS.ready, "reporter"),
    ]
    assert thread.events[1].position < thread.comments[0].position < thread.events[2].position


@with_gitlab
async def test_only_an_active_developer_can_write(gitlab):
    gitlab.project.members |= {"guest": GUEST, "planner": PLANNER, "reporter": REPORTER, "blocked": DEVELOPER}
    gitlab.project.invited_members["invited"] = DEVELOPER
    names = ["guest", "planner", "reporter", "blocked", "invited", "reviewer", "stranger"]
    for name in names:
        gitlab.instance.get_user(name).state = "blocked" if name == "blocked" else "active"
    names += ["", "no one", "reviewer (imported)"]
    assert [name for name in names if await gitlab.client.can_write(name.upper())] == ["invited", "reviewer"]
    assert [name for name in names if not await gitlab.client.is_member(name)] == ["blocked", *names[-4:]]


@with_gitlab
async def test_token_accounts_and_service_accounts_are_bots(gitlab):
    issue = gitlab.project.create_issue("reviewer", "One")
    gitlab.instance.get_user("renovate").is_bot = True
    for author in ("project_7_bot_1a2b", "renovate", "reviewer"):
        issue.add_note(author, "Hello")
    for _ in range(2):
        assert [comment.author_is_bot for comment in (await read_thread(gitlab)).comments] == [True, True, False]
    assert sum(request.path.endswith("graphql") for request in gitlab.server.requests) == 1


@with_gitlab
async def test_a_note_that_is_deleted_between_two_pages_hides_no_other(gitlab):
    issue, gitlab.service.max_page_size = gitlab.project.create_issue("reviewer", "One"), 2
    first, *rest = [issue.add_note("agent", f"Note {index}") for index in range(4)]
    await gitlab.client.get_project()

    async def delete_note():
        await anyio.sleep(1.5 * gitlab.server.latency)
        issue.notes.remove(first)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(delete_note)
        assert [note.id for note in await gitlab.client.list_notes("1")] == [note.id for note in rest]


@pytest.mark.parametrize(
    ("labels", "extra", "error"),
    [
        ({"claimed": "Agent::claimed", "review": "agent::review"}, (), "same scope.*labels.claimed"),
        ({"hold": "team::hold"}, ("team::web",), "same scope.*labels.hold"),
        ({"hold": "wait, please"}, (), "labels.hold contains a comma"),
        ({"hold": "x" * 256}, (), "labels.hold is longer"),
        ({"high": "priority::high", "low": "priority::low", "hold": "priority::x::y"}, ("a::b", "a::c"), None),
    ],
)
@with_gitlab
async def test_labels_that_cannot_coexist_are_refused(gitlab, labels, extra, error):
    async with gitlab.connect(labels=Labels(**labels)) as client:
        if error is None:
            assert await client.prepare_labels(extra, create=True) == []
            return
        with pytest.raises(SettingsError, match=error):
            await client.prepare_labels(extra, create=True)
    assert not gitlab.project.labels


@with_gitlab
async def test_a_group_label_is_used_in_its_spelling_and_no_label_is_created_by_use(gitlab):
    gitlab.project.create_label("Agent/Ready", gitlab.instance.groups[0])
    await gitlab.client.prepare_labels((), create=True)
    item = await gitlab.client.create(Draft(title="One", labels=(LABELS.ready,)), "key")
    for name in ("unknown", f"{LABELS.low},{LABELS.high}"):
        with pytest.raises(Rejected, match="has no label"):
            await gitlab.client.update(item, Change(add_labels=(name,)))
    gitlab.project.issues[1].change_labels("reviewer", add=["Needs Feedback"])
    item = await gitlab.client.update(item, Change(remove_labels=(LABELS.hold, "Agent/Ready,x")))
    assert item.labels == ("Agent/Ready",) and gitlab.project.find_label(LABELS.ready) is None


@with_gitlab
async def test_dropped_assignees_and_labels_are_rejected(gitlab):
    await gitlab.client.prepare_labels((), create=True)
    item = await gitlab.client.create(Draft(title="One", assignees=("Reviewer",)), "key")
    for assignees, message in ((("agent", "reviewer"), "Free tier allows only one"), (("nobody",), "has no account")):
        with pytest.raises(Rejected, match=message):
            await gitlab.client.update(item, Change(assignees=assignees))
    assert (await gitlab.client.update(item, Change(assignees=()))).assignees == ()
    gitlab.instance.groups[0].members["agent"] = GUEST
    with pytest.raises(Rejected, match="did not add the label"):
        await gitlab.client.update(item, Change(add_labels=(LABELS.low,)))


@with_gitlab
async def test_blocking_links_need_a_paid_tier_and_name_other_projects(gitlab):
    first, _, _ = (gitlab.project.create_issue("reviewer", title) for title in "ABC")
    with pytest.raises(Rejected, match="Premium"):
        await gitlab.client.link("1", "blocked-by", "2")
    for _ in range(2):
        await gitlab.client.link("1", "relates-to", "3")
    gitlab.instance.is_paid = True
    await gitlab.client.link("2", "blocks", "1")
    other = gitlab.instance.add_project("acme/team/site").create_issue("reviewer", "D", state="closed")
    gitlab.instance.links.append((other, first, "blocks"))
    assert await gitlab.client.blockers("1") == [Blocker("2"), Blocker("acme/team/site#1", done=True)]
    assert await gitlab.client.blockers("2") == []


@with_gitlab
async def test_a_child_becomes_a_task_only_if_its_parent_can_have_it(gitlab):
    parent, child, grandchild = (gitlab.project.create_issue("reviewer", title) for title in "ABC")
    await gitlab.client.add_child("1", "2")
    with pytest.raises(Rejected, match="cannot be its child"):
        await gitlab.client.add_child("2", "3")
    assert (child.parent, child.issue_type, grandchild.issue_type) == (parent, "task", "issue")


@with_gitlab
async def test_a_moved_or_duplicate_issue_is_canceled(gitlab):
    duplicate = {"_links": {"closed_as_duplicate_of": f"{SITE}/api/v4/projects/1/issues/9"}}
    for fields in ({"moved_to_id": 9}, {"extra": duplicate}, {}):
        gitlab.project.create_issue("reviewer", "One", state="closed", **fields)
    assert [item.state_type for item in await gitlab.client.fetch("123")] == ["canceled", "canceled", "completed"]


@with_gitlab
async def test_only_the_uploads_of_the_project_are_attachments(gitlab):
    project, path = gitlab.project, f"uploads/{SECRET}"
    project.uploads[SECRET, "größe.png"] = b"image"
    own = [f"![a](/{path}/gr%C3%B6%C3%9Fe.png){{width=9}}", f"{SITE}/acme/app/{path}/b.log."]
    own.append(f'<img src="/-/project/{project.id}/{path}/c.png">')
    others = [
        f"{SITE}/acme/other/{path}/x",
        f"[x](/-/project/1/{path}/x)",
        f"https://example.com/{path}/x",
        f"/{path}/%2E%2E",
    ]
    project.create_issue("reviewer", "One", own[0]).add_note("reviewer", " ".join(own + others))
    thread = await read_thread(gitlab)
    image, log, _ = attachments = await gitlab.client.list_attachments(thread.item, thread.comments)
    assert [(each.name, bool(each.comment_id)) for each in attachments] == [
        ("größe.png", False),
        ("b.log", True),
        ("c.png", True),
    ]
    assert await gitlab.client.download_attachment(image, 5) == b"image"
    with pytest.raises(Rejected, match="more than 4 bytes"):
        await gitlab.client.download_attachment(image, 4)
    with pytest.raises(NotFound):
        await gitlab.client.download_attachment(log, 5)


@with_gitlab
async def test_a_webhook_needs_the_secret_token_or_a_recent_signature(gitlab):
    def sign_delivery(timestamp, key=b"key"):
        signature = b64encode(hmac.digest(key, f"id.{timestamp}.body".encode(), "sha256")).decode()
        return {"webhook-id": "id", "webhook-timestamp": str(timestamp), "webhook-signature": f"v1,old v1,{signature}"}

    now, signing_token = int(get_time()), f"whsec_{b64encode(b'key').decode()}"
    assert gitlab.client.authentic({"x-gitlab-token": "secret"}, b"body", "secret")
    assert gitlab.client.authentic(sign_delivery(now), b"body", signing_token)
    for headers, body, secret in (
        ({"x-gitlab-token": "sécret"}, b"body", "secret"),
        ({}, b"body", ""),
        (sign_delivery(now), b"other", signing_token),
        (sign_delivery(now - 400), b"body", signing_token),
        (sign_delivery("soon"), b"body", signing_token),
        (sign_delivery(now, b""), b"body", "whsec_"),
        (sign_delivery(now), b"body", "whsec_é"),
    ):
        assert not gitlab.client.authentic(headers, body, secret)


@pytest.mark.parametrize(
    ("break_setup", "message"),
    [
        (lambda gitlab: setattr(gitlab.service, "scopes", ["read_api"]), "api_key lacks the scope api"),
        (lambda gitlab: setattr(gitlab.service, "scopes", ["write_repository"]), "api_key .* lacks the scope api"),
        (lambda gitlab: setattr(gitlab.service, "token_expires_at", 1), "api_key .* is expired"),
        (lambda gitlab: setattr(gitlab.instance, "site", f"{SITE}/gitlab"), "endpoint does not answer as GitLab"),
        (lambda gitlab: gitlab.instance.groups[0].members.update(agent=REPORTER), "needs the Developer role"),
        (lambda gitlab: gitlab.instance.groups[0].members.clear(), "repo .* does not exist or is hidden"),
        (lambda gitlab: gitlab.project.settings.update(archived=True), "repo .* is archived"),
        (lambda gitlab: gitlab.project.settings.update(issues_access_level="disabled"), "issues are disabled"),
        (
            lambda gitlab: gitlab.server.inject_fault("POST", "graphql", 200, {"errors": [{"message": "Denied"}]}),
            "GraphQL.*Denied",
        ),
        (lambda gitlab: gitlab.server.inject_fault("POST", "graphql", 200, {"data": {"projects": None}}), "GraphQL"),
    ],
)
@with_gitlab
async def test_the_start_up_check_names_the_key(gitlab, break_setup, message):
    break_setup(gitlab)
    with pytest.raises(SettingsError, match=message):
        await gitlab.client.check()


@with_gitlab
async def test_an_oauth_token_of_an_invited_group_member_passes_the_check(gitlab):
    gitlab.project.invited_members["agent"] = gitlab.instance.groups[0].members.pop("agent")
    gitlab.service.token_kind = "oauth"
    await gitlab.client.check()
    assert not gitlab.observer.problems


@with_gitlab
async def test_a_token_is_reported_a_week_before_it_expires(gitlab):
    gitlab.service.token_expires_at = get_time() + 9 * 86400
    await gitlab.client.check()
    assert not gitlab.observer.problems
    await anyio.sleep(3 * 86400)
    await gitlab.poll_feed()
    assert "expires on 2027-01-24" in gitlab.observer.problems["token"]
    await anyio.sleep(7 * 86400)
    with pytest.raises(Unauthorized):
        await gitlab.poll_feed()


@with_gitlab
async def test_a_transfer_is_followed_and_keeps_the_board_uid(gitlab):
    gitlab.project.create_issue("reviewer", "One")
    uid = await gitlab.client.get_board_uid()
    gitlab.project.move_to("acme/team/app")
    async with gitlab.connect() as restarted:
        await restarted.comment("1", "After a restart", "key")
    gitlab.instance.add_project("acme/app").create_issue("reviewer", "Newcomer")
    await gitlab.client.comment("1", "While running", "key")
    assert len(gitlab.project.issues[1].comments) == 2 and await gitlab.client.get_board_uid() == uid
    assert "moved to acme/team/app" in gitlab.observer.problems["repository"]


@with_gitlab
async def test_an_unusable_project_does_not_look_like_a_deleted_issue(gitlab):
    gitlab.project.create_issue("reviewer", "One")
    gitlab.project.settings["archived"] = True
    with pytest.raises(TrackerReadOnly):
        await gitlab.client.comment("1", "Hello", "key")
    gitlab.project.settings["issues_access_level"] = "disabled"
    with pytest.raises(Unavailable, match="issues are disabled"):
        await gitlab.client.fetch(["1"])
    gitlab.instance.groups[0].members.clear()
    for call in (lambda: gitlab.client.fetch(["1"]), gitlab.poll_feed):
        with pytest.raises(Unavailable, match="no longer shows"):
            await call()


@with_gitlab
async def test_a_rate_limit_pauses_requests_and_a_refusal_quotes_its_reason(gitlab):
    with pytest.raises(Rejected, match="400: title is blank or too long"):
        await gitlab.client.create(Draft(title=" "), "key")
    gitlab.service.requests_per_minute = 0
    for _ in range(2):
        with pytest.raises(RateLimited) as raised:
            await gitlab.client.fetch(["1"])
    assert 55 < raised.value.retry_after <= 60 and gitlab.server.statuses.count(429) == 1


def test_the_sample_fleet_file_uses_gitlab_com():
    sample = Path(__file__).parents[3] / "config/trackers/gitlab.toml"
    tracker = load_settings(sample, {"GITLAB_TOKEN": "dummy", "ANTHROPIC_API_KEY": "dummy"}).trackers["main"]
    assert (tracker.kind, tracker.endpoint) == ("gitlab", "https://gitlab.com")


@pytest.mark.parametrize("repo", ["app", "acme//app", "acme/*/app", "acme/..", "https://gitlab.com/acme/app"])
def test_an_invalid_repo_is_refused(repo):
    with pytest.raises(ValueError, match=r"^repo must be"):
        Options(repo=repo, coordination_repo="acme/app")
