"""The GitLab feed, for one project and for groups: it omits no change, and an idle poll is at most two requests."""

from contextlib import asynccontextmanager
from random import Random

import anyio
import pytest
from graphql import parse

from adapters.trackers.gitlab import provider
from adapters.trackers.gitlab.probe import build_query, pack_scopes
from runtime.domain.errors import RepositoryUnavailable, SettingsError
from runtime.domain.model.items import Blocker
from runtime.domain.model.labels import Labels
from runtime.testing import conformance
from tests.support.conformance import assert_conforms
from tests.support.fakes.gitlab.harness import get_time, with_gitlab
from tests.support.fakes.gitlab.state import DEVELOPER, REPORTER

LABELS = Labels()
POLL_INTERVAL = 10


@asynccontextmanager
async def connect_organisation(gitlab, repo="acme/*", **fields):
    async with gitlab.connect(options={"repo": repo, "coordination_repo": "acme/app"}, **fields) as gitlab.client:
        await gitlab.client.check()
        yield gitlab.client


async def count_poll_requests(gitlab, poll_count):
    request_counts = []
    for _ in range(poll_count):
        await anyio.sleep(POLL_INTERVAL)
        with gitlab.record_requests() as requests:
            await gitlab.poll_feed()
        request_counts.append(len(requests))
    return request_counts


async def collect_comments(gitlab, seconds):
    bodies = set()
    for _ in range(seconds // POLL_INTERVAL):
        await anyio.sleep(POLL_INTERVAL)
        bodies |= {comment.body for comment in (await gitlab.poll_feed())[1]}
    return bodies


@pytest.mark.parametrize(
    "repo",
    ["acme/app", "acme/*", ("acme/team/*", "other/*"), tuple(f"acme/team/p{index}" for index in range(105))],
    ids=["project", "group", "groups", "list"],
)
@with_gitlab
async def test_an_idle_poll_is_at_most_two_requests(gitlab, repo):
    gitlab.instance.add_group("other").members["agent"] = DEVELOPER
    projects = [gitlab.instance.add_project(f"acme/team/p{index}") for index in range(105)]
    for project in (gitlab.project, projects[0], gitlab.instance.add_project("other/site")):
        project.create_issue("reviewer", "One").add_note("reviewer", "Hello")
        project.create_issuable("merge_requests", "reviewer", "Change")
    async with connect_organisation(gitlab, repo):
        items, _ = await gitlab.poll_feed()
        assert len({item.id for item in items}) == {"acme/app": 2, ("acme/team/*", "other/*"): 6}.get(repo, 4)
        assert set(await count_poll_requests(gitlab, 20)) == {1, 2}


@with_gitlab
async def test_a_heartbeat_is_read_once(gitlab):
    status, claimed = (gitlab.project.create_issue("agent", title) for title in ("Status", "Work"))
    claim = claimed.add_note("agent", "Claimed")
    await anyio.sleep(300)
    await gitlab.client.check()
    await gitlab.poll_feed()
    status.update_fields("agent", description="Alive")
    claimed.edit_note("agent", claim, "Renewed")
    first, *rest = await count_poll_requests(gitlab, 15)
    # The probe, one listing of both issues, the editors of the status issue, and the notes of the claimed issue.
    assert first == 4 and max(rest) == 2 and sum(rest) <= len(rest) + 3


@pytest.mark.parametrize("seed", range(3))
@with_gitlab
async def test_no_change_is_omitted_although_updated_at_is_throttled(gitlab, seed):
    random, items, comments = Random(seed), {}, {}
    gitlab.service.max_page_size = 2
    issuables = {str(iid): gitlab.project.create_issue("reviewer", "Issue") for iid in (1, 2, 3)}
    issuables["MR1"] = gitlab.project.create_issuable("merge_requests", "reviewer", "Change")
    await gitlab.poll_feed()
    for step in range(25):
        await anyio.sleep(random.choice((0, 0, 0.3, 20, 59, 200)))
        item_id, issuable = random.choice(list(issuables.items()))
        match random.choice(("note", "edit", "label", "assign", "title")):
            case "edit" if issuable.comments:
                issuable.edit_note("reviewer", random.choice(issuable.comments), f"Edit {step}")
            case "label":
                issuable.change_labels("reviewer", [f"label {step}"], issuable.label_names)
            case "assign":
                issuable.set_assignees("reviewer", [] if issuable.assignees else ["agent"])
            case "title":
                issuable.update_fields("reviewer", title=f"Title {step}")
            case _:
                issuable.add_note("reviewer", f"Note {step}")
        await anyio.sleep(random.choice((0, 30, 400)))
        await gitlab.client.changes(gitlab.cursor)  # a page that the core failed to store
        new_items, new_comments = await gitlab.poll_feed()
        items |= {item.id: (item.title, list(item.labels), list(item.assignees)) for item in new_items}
        comments |= {comment.id: comment.body for comment in new_comments}
        assert items[item_id] == (issuable.title, issuable.label_names, issuable.assignees)
        assert comments == {str(note.id): note.body for each in issuables.values() for note in each.comments}


@with_gitlab
async def test_an_edit_of_an_early_note_of_a_long_thread_arrives(gitlab):
    issue = gitlab.project.create_issue("reviewer", "One")
    first, *_ = [issue.add_note("reviewer", f"Note {index}") for index in range(40)]
    await gitlab.poll_feed()
    issue.edit_note("reviewer", first, "Edited")
    assert "Edited" in await collect_comments(gitlab, 70)


@with_gitlab
async def test_a_throttled_approval_advances_the_time_of_its_merge_request(gitlab):
    merge_request = gitlab.project.create_issuable("merge_requests", "agent", "Change")
    await gitlab.poll_feed()
    await anyio.sleep(40)
    approval = merge_request.add_note("reviewer", "approved this merge request", system=True)
    (item,), comments = await gitlab.poll_feed()
    assert merge_request.updated_at < approval.created_at - 30 and not comments
    assert int(approval.created_at) <= item.updated_at <= (await gitlab.client.fetch(["MR1"]))[0].updated_at


@with_gitlab
async def test_a_reply_from_a_lagging_replica_is_read_again(gitlab):
    issue = gitlab.project.create_issue("reviewer", "One")
    await gitlab.poll_feed()
    issue.add_note("reviewer", "Hello")
    gitlab.server.inject_fault("GET", "/notes$", 200, [])
    assert not (await gitlab.poll_feed())[1]
    assert await collect_comments(gitlab, 10) == {"Hello"}


@with_gitlab
async def test_a_first_sync_skips_no_item_while_others_close(gitlab):
    gitlab.service.max_page_size = 3
    issues = [gitlab.project.create_issue("reviewer", f"Issue {index}") for index in range(14)]
    for issue in issues[6:11]:
        issue.created_at = issues[6].created_at
    await anyio.sleep(300)
    closing = iter(issues[:2])
    items, _ = await gitlab.poll_feed(lambda: next(closing, issues[0]).set_state("reviewer", "closed"))
    assert {item.id: item.open for item in items} == {str(issue.iid): issue.state == "opened" for issue in issues}


@with_gitlab
async def test_many_changes_come_in_pages_and_a_confidential_issue_is_removed(gitlab):
    await gitlab.poll_feed()
    issues = [gitlab.project.create_issue("reviewer", f"Issue {index}") for index in range(55)]
    items, _ = await gitlab.poll_feed()
    assert (len({item.id for item in items}), len(gitlab.pages)) == (55, 3)
    issues[0].update_fields("reviewer", confidential=True)
    issues[0].add_note("reviewer", "Secret")
    assert await gitlab.poll_feed() == ([], []) and gitlab.pages[0].removed == ["1"]
    assert max(await count_poll_requests(gitlab, 2)) <= 2


def compute_complexity(field):
    """Follow GitLab's `BaseField`: a resolver's connection costs 1% more for each row that it may return."""
    child_cost = sum(map(compute_complexity, field.selection_set.selections)) if field.selection_set else 0
    if field.name.value in ("labels", "assignees"):
        return child_cost + 5  # on a merge request; on an issue they cost less
    limit = sum(int(each.value.value) for each in field.arguments or () if each.name.value in ("first", "last"))
    return int((child_cost + 1) * (1 + limit / 100))


@pytest.mark.parametrize(("group_count", "project_count"), [(0, 250), (1, 131), (5, 40)])
def test_every_query_is_within_the_complexity_limit(group_count, project_count):
    groups, project_ids = [f"group-{index}" for index in range(group_count)], list(range(project_count))
    scopes = pack_scopes(groups, project_ids)
    assert [group for scope in scopes for group in scope.groups] == groups
    assert [key for scope in scopes for key in scope.project_ids] == project_ids
    for scope in scopes:
        assert sum(map(compute_complexity, parse(build_query(scope)).definitions[0].selection_set.selections)) <= 250


@with_gitlab
async def test_a_project_of_a_subgroup_conforms(gitlab):
    gitlab.instance.is_paid, project = True, gitlab.instance.add_project("acme/team/site")
    async with connect_organisation(gitlab) as client:
        subject = conformance.Subject(client.select_repository(str(project.id)), provider.traits, provider.labels)
        for name in conformance.CHECKS:
            assert_conforms("gitlab", await conformance.run(name, subject))
    assert project.issues and not gitlab.project.issues


@with_gitlab
async def test_a_subgroup_selects_its_own_projects_and_names_those_that_it_skips(gitlab):
    add_project = gitlab.instance.add_project
    site, deep, *others = [add_project(f"acme/{path}") for path in ("team/site", "team/x/site", "team2/site", "docs")]
    others.append(add_project("acme/team/old", archived=True))
    others.append(add_project("acme/team/code", issues_access_level="disabled"))
    others.append(add_project("other/theirs"))
    others[-1].members["agent"] = REPORTER
    for project in (site, deep, *others):
        project.create_issue("reviewer", "One")
    gitlab.instance.is_paid = True
    async with connect_organisation(gitlab, ("acme/team/*", "other/theirs")) as client:
        await client.link(f"1@{site.id}", "blocked-by", f"1@{deep.id}")
        assert await client.blockers(f"1@{site.id}") == (Blocker(f"1@{deep.id}"),)
        for items in ((await gitlab.poll_feed())[0], await client.candidates()):
            assert {item.identifier for item in items} == {"acme/team/site#1", "acme/team/x/site#1"}
        with pytest.raises(RepositoryUnavailable, match="does not select it"):
            await client.fetch([f"1@{others[0].id}"])
    assert gitlab.observer.problems["repositories"].endswith(
        "acme/team/code (its issues are disabled), other/theirs (the credential cannot write to it)."
    )
    with pytest.raises(SettingsError, match=r"names acme/none/\*"):
        async with connect_organisation(gitlab, "acme/none/*"):
            pass


@with_gitlab
async def test_the_projects_of_a_user_are_served(gitlab):
    project = gitlab.instance.add_project("reviewer/site")
    project.members["agent"], issue = DEVELOPER, project.create_issue("reviewer", "Old")
    await anyio.sleep(300)
    async with connect_organisation(gitlab, "reviewer/*"):
        assert [item.title for item in (await gitlab.poll_feed())[0]] == ["Old"]
        issue.add_note("reviewer", "Hello")
        assert await collect_comments(gitlab, 10) == {"Hello"}
        assert max(await count_poll_requests(gitlab, 8)) == 2


@with_gitlab
async def test_a_project_that_is_new_or_was_hidden_or_moved_loses_no_comment(gitlab):
    await gitlab.poll_feed()  # the cursor of the coordination project alone
    gitlab.project.members["agent"] = gitlab.instance.groups[0].members.pop("agent")
    site = gitlab.instance.add_project("acme/site")
    site.members["agent"], issue = DEVELOPER, site.create_issue("reviewer", "One")
    async with connect_organisation(gitlab):
        assert {item.identifier for item in (await gitlab.poll_feed())[0]} == {"site#1"}
        del site.members["agent"]
        issue.add_note("reviewer", "While hidden")
        assert not await collect_comments(gitlab, 300)
        site.members["agent"] = DEVELOPER
        assert await collect_comments(gitlab, 100) == {"While hidden"}

        new = gitlab.instance.add_project("acme/team/new")
        new.members["agent"] = DEVELOPER
        new.create_issue("reviewer", "Two").add_note("reviewer", "In a new project")
        assert await collect_comments(gitlab, 20) == {"In a new project"}

        gitlab.project.move_to("other/app")
        gitlab.project.create_issue("reviewer", "Three").add_note("reviewer", "After a transfer")
        assert await collect_comments(gitlab, 150) == {"After a transfer"}


@with_gitlab
async def test_a_named_project_that_is_hidden_is_reported_until_it_returns(gitlab):
    site = gitlab.instance.add_project("other/site")
    site.members["agent"] = DEVELOPER
    async with connect_organisation(gitlab, ("acme/app", "other/site")):
        await gitlab.poll_feed()
        site.members.clear()
        await gitlab.poll_feed()
        assert "other/site" in gitlab.observer.problems["unreadable repositories"]
        site.members["agent"] = DEVELOPER
        await collect_comments(gitlab, 120)
        assert len(gitlab.client.get_repositories()) == 2 and not gitlab.observer.problems


@with_gitlab
async def test_a_project_that_fails_does_not_stop_the_others_and_catches_up(gitlab):
    site = gitlab.instance.add_project("acme/site")
    issues = [project.create_issue("reviewer", "One") for project in (site, gitlab.project)]
    async with connect_organisation(gitlab):
        await gitlab.poll_feed()
        gitlab.server.inject_fault("GET", f"projects/{site.id}/issues", 403, times=float("inf"))
        for issue in issues:
            issue.add_note("reviewer", issue.project.path)
        failed_at = get_time()
        while get_time() < failed_at + 150:
            assert await collect_comments(gitlab, 10) <= {"acme/app"}
            assert gitlab.pages[-1].unread_repositories == [str(site.id)]
        gitlab.server.clear_faults()
        assert await collect_comments(gitlab, 100) == {"acme/site"}
    assert not gitlab.observer.problems and not gitlab.pages[-1].unread_repositories
