"""Planners and Reporters can edit an issue's text and rename a label. Neither gets a trusted account's authority."""

import pytest
import trio

from adapters.trackers.gitlab.label_events import UNPROVEN_SUFFIX
from runtime.domain.model.items import Change, Draft
from runtime.domain.rules.label_trust import find_labeller
from tests.support.fakes.gitlab.harness import with_gitlab
from tests.support.fakes.gitlab.state import DEVELOPER, PLANNER, REPORTER

READY = "agent/ready"
CHECKED = "- [x] Test"


def create_issue(gitlab, author="reviewer", **fields):
    gitlab.project.members |= {"reporter": REPORTER, "planner": PLANNER, "developer": DEVELOPER}
    for username in gitlab.project.members:
        gitlab.instance.get_user(username)
    return gitlab.project.create_issue(author, "Title", "- [ ] Test", **fields)


async def get_offerer(client, label=READY):
    thread = await client.read(await client.get_item("1"))
    return find_labeller(thread.item, thread.events, label)


@pytest.mark.parametrize(
    ("author", "edits", "expected"),
    [
        ("reviewer", [("reporter", "description", "New")], "reporter"),
        ("reviewer", [("planner", "title", "New")], "planner"),
        ("reviewer", [("reporter", "description", f"{CHECKED}\nNew")], "reporter"),
        ("reviewer", [("developer", "description", "New")], "reviewer"),
        ("reviewer", [("reporter", "description", "New"), ("reviewer", "description", "Newer")], "reviewer"),
        ("reviewer", [("reporter", "description", "New"), ("agent", "description", "Newer")], "reporter"),
        ("reviewer", [("reporter", "title", "New"), ("reviewer", "description", "Newer")], "reporter"),
        ("reviewer", [("reporter", "description", "- [ ] Test\nA"), ("reviewer", "description", CHECKED)], "reporter"),
        ("reviewer", [("reporter", "title", "New"), ("planner", "description", "New")], "planner and reporter"),
        ("stranger", [("reviewer", "description", "New")], "stranger"),
        ("stranger", [("reporter", "description", "New")], "stranger and reporter"),
    ],
)
@with_gitlab
async def test_edited_text_counts_as_its_editors(gitlab, author, edits, expected):
    issue = create_issue(gitlab, author)
    await gitlab.poll_feed()
    for actor, name, text in edits:
        issue.edit_text(actor, **{name: text})
    (item,), _ = await gitlab.poll_feed()
    assert (item.author, item.title, item.body) == (expected, issue.title, issue.description)
    assert (await gitlab.client.update(item, Change(assignees=("agent",)))).author == expected
    async with gitlab.connect() as client:
        assert [each.author for each in await client.candidates()] == [expected]
    issue.set_state("reviewer", "closed")
    async with gitlab.connect() as client:
        assert [each.author for each in await client.list_closed_items(1)] == [expected]


@with_gitlab
async def test_a_reporters_label_does_not_change_the_author(gitlab):
    create_issue(gitlab).change_labels("reporter", ["bug"])
    assert (await gitlab.client.get_item("1")).author == "reviewer"


@with_gitlab
async def test_the_accounts_own_text_needs_no_query(gitlab):
    with gitlab.record_requests() as requests:
        item = await gitlab.client.create(Draft(title="Status", assignees=("agent",)), "key")
        await gitlab.client.update(item, Change(body="Alive"))
        assert (await gitlab.client.get_item(item.id)).author == "agent"
    assert "/api/graphql" not in [request.path for request in requests]


@pytest.mark.parametrize("name", ["title", "description"])
@with_gitlab
async def test_later_system_notes_do_not_hide_an_edit(gitlab, name):
    issue = create_issue(gitlab)
    issue.edit_text("reporter", **{name: "New"})
    for _ in range(60):
        issue.add_note("reporter", "changed due date", system=True)
    assert (await gitlab.client.get_item("1")).author == "reporter"


@with_gitlab
async def test_an_edit_whose_system_note_is_delayed_is_attributed(gitlab):
    async def add_delayed_note():
        await trio.sleep(3)
        issue.add_note("reporter", "changed the description", system=True)

    issue = create_issue(gitlab)
    issue.update_fields("reporter", description="New")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(add_delayed_note)
        assert (await gitlab.client.get_item("1")).author == "reporter"


@with_gitlab
async def test_one_query_reads_the_editors_of_a_groups_page_and_is_not_repeated(gitlab):
    for index in range(5):
        issue = gitlab.instance.add_project(f"acme/site{index}").create_issue("reviewer", "Title")
        issue.edit_text("reporter", title="New")
    await trio.sleep(600)
    async with gitlab.connect(options={"repo": "acme/*", "coordination_repo": "acme/app"}) as client:
        with gitlab.record_requests() as requests:
            for _ in range(2):
                assert [item.author for item in await client.candidates()] == ["reporter"] * 5
    assert sum(request.path == "/api/graphql" for request in requests) == 1


@pytest.mark.parametrize("name", [READY, "Agent/Ready", "agent/claimed"])
@with_gitlab
async def test_a_renamed_label_is_no_offer_until_it_is_applied_again(gitlab, name):
    issue = create_issue(gitlab, labels=["bug"])
    await trio.sleep(10)
    await gitlab.poll_feed()
    gitlab.project.edit_label("bug", name)
    await trio.sleep(10)
    await gitlab.poll_feed()
    assert await get_offerer(gitlab.client, name) == "reviewer" + UNPROVEN_SUFFIX
    assert not await gitlab.client.can_write("reviewer" + UNPROVEN_SUFFIX)
    issue.change_labels("reviewer", remove=[name])
    issue.change_labels("reviewer", add=[name])
    assert await get_offerer(gitlab.client, name) == "reviewer"


@with_gitlab
async def test_an_offer_that_was_withdrawn_does_not_cover_a_renamed_label(gitlab):
    issue = create_issue(gitlab, labels=["bug"])
    issue.change_labels("reviewer", add=[READY])
    issue.change_labels("reviewer", remove=[READY])
    await trio.sleep(10)
    gitlab.project.edit_label("bug", "Agent/Ready")
    assert await get_offerer(gitlab.client) == "reviewer" + UNPROVEN_SUFFIX


@with_gitlab
async def test_a_label_that_was_applied_under_a_temporary_name_is_no_offer(gitlab):
    gitlab.project.create_label(READY)
    issue = create_issue(gitlab)
    gitlab.project.create_issue("reviewer", "Other", labels=[READY])
    await trio.sleep(10)
    await gitlab.poll_feed()
    gitlab.project.edit_label(READY, "bug")
    issue.change_labels("reviewer", add=["bug"])
    gitlab.project.edit_label("bug", READY)
    await trio.sleep(10)
    await gitlab.poll_feed()
    assert await get_offerer(gitlab.client) == "reviewer" + UNPROVEN_SUFFIX


@with_gitlab
async def test_a_polled_offer_outlasts_a_new_colour_and_a_restart(gitlab):
    create_issue(gitlab, labels=[READY])
    await trio.sleep(10)
    await gitlab.poll_feed()
    await trio.sleep(600)
    gitlab.project.edit_label(READY)
    async with gitlab.connect() as gitlab.client:
        await gitlab.poll_feed()
        assert await get_offerer(gitlab.client) == "reviewer"
