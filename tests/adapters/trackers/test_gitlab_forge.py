"""Merge requests on the fake GitLab: opening, editing, review requests, rebasing and merging."""

from base64 import b64decode
from contextlib import nullcontext

import pytest

from adapters.trackers.gitlab import provider
from runtime.cli.setup.findings import Report
from runtime.cli.setup.push_checks import check_pushing
from runtime.domain.errors import NotFound, Rejected, Unauthorized, Unavailable
from runtime.domain.model.pulls import PullChange
from runtime.domain.model.records import Record
from runtime.domain.text.signature import sign_post
from runtime.execution.git.addresses import resolve_fork_url
from runtime.settings.load import parse_settings
from runtime.testing import forge_conformance
from tests.support.fakes.gitlab.forge_state import get_forge, open_change
from tests.support.fakes.gitlab.harness import with_gitlab
from tests.support.fakes.gitlab.state import DEVELOPER, MAINTAINER, REPORTER

SIGNED_BODY = sign_post("For #1.", "imp", Record(key="k"), hidden=True, max_length=1000)
MERGE_FLEET = """
trackers.main = { kind = "gitlab", repo = "acme/app", api_key = "dummy" }
repos.app = { url = "https://gitlab.com/acme/app.git", forge = "main", merge = "%s" }
executors.agent = { kind = "acp", command = ["true"], sandbox = "none" }
agents.IMP = {}
"""
TRAINS = {"merge_pipelines_enabled": True, "merge_trains_enabled": True}


async def read_settled_pull(gitlab, pull_id="MR1"):
    await gitlab.client.pull(pull_id)
    return await gitlab.client.pull(pull_id)


@pytest.mark.parametrize("name", forge_conformance.CHECKS)
@with_gitlab
async def test_conforms(gitlab, name):
    async def push_file(branch, path, text):
        return get_forge(gitlab.project).push_files(branch, {path: text})

    subject = forge_conformance.Subject(gitlab.client, provider.traits, provider.labels, push_file=push_file)
    result = await forge_conformance.run(name, subject)
    assert result.outcome == "passed", result.detail


@with_gitlab
async def test_a_merge_request_gets_the_project_defaults_and_runs_no_quick_action(gitlab):
    forge, body = get_forge(gitlab.project), "/merge\n\n/close please"
    gitlab.project.settings["squash_option"] = "default_on"
    head = forge.push_files("imp/7", {"app.py": "one\n"})
    forge.open_merge_request("teammate", "imp/7", fork=gitlab.instance.add_project("teammate/app"))
    assert await gitlab.client.find_pull("imp/7") is await gitlab.client.find_pull("") is None
    pull = await gitlab.client.open_pull("imp/7", "main", "draft: [Draft] Fix", body)
    assert (pull.id, pull.title, pull.body, pull.is_draft, pull.state) == ("MR2", "Fix", body, False, "open")
    assert (pull.head, pull.head_ref) == (head, "refs/merge-requests/2/head")
    assert {"squash": True, "force_remove_source_branch": True}.items() <= gitlab.project.merge_requests[
        2
    ].extra.items()
    edited = await gitlab.client.edit_pull("MR2", PullChange(title="x" * 255, body="/approve", is_draft=True))
    assert (edited.title, edited.body, edited.is_draft) == ("x" * 248, "/approve", True)
    with pytest.raises(Rejected, match="source_branch does not exist"):
        await gitlab.client.open_pull("missing", "main", "Fix", "")
    with pytest.raises(Rejected, match="title must not be empty"):
        await gitlab.client.edit_pull("MR2", PullChange(title=" "))
    with pytest.raises(NotFound, match="not the id of a merge request"):
        await gitlab.client.pull("2")


@with_gitlab
async def test_a_conflict_shows_only_after_the_check_and_not_for_an_empty_branch(gitlab):
    forge = open_change(gitlab.project).forge
    base_commit = forge.push_files("main", {"app.py": "other\n"})
    first, second = await gitlab.client.pull("MR1"), await gitlab.client.pull("MR1")
    assert (first.conflicted, second.conflicted, second.base_commit) == (False, True, base_commit)
    forge.repository.set_tip("empty", base_commit)
    empty = forge.open_merge_request("agent", "empty", "Draft: Nothing")
    assert not (await read_settled_pull(gitlab, "MR2")).conflicted and empty.issuable.extra["has_conflicts"]


@pytest.mark.parametrize(
    ("parent_path", "path", "allows_collaboration"),
    [
        ("acme/own", "teammate/app", False),
        ("acme/own", "team/sub/app", True),
        ("acme/team/app", "teammate/app", True),
    ],
)
@with_gitlab
async def test_a_fork_at_any_depth_is_writable_if_it_allows_collaboration(
    gitlab, parent_path, path, allows_collaboration
):
    gitlab.project.move_to(parent_path)
    fork = gitlab.instance.add_project(path, visibility="public")
    open_change(gitlab.project, "teammate", fork=fork).issuable.extra["allow_collaboration"] = allows_collaboration
    pull = await gitlab.client.pull("MR1")
    assert (pull.is_from_fork, bool(pull.fork_url)) == (True, allows_collaboration)
    for root in ("https://example.org/gitlab/", "git@example.org:") if allows_collaboration else ():
        assert resolve_fork_url(f"{root}{parent_path}.git", pull.fork_url) == f"{root}{path}.git"


@pytest.mark.parametrize(("is_paid", "expected"), [(False, ("reviewer",)), (True, ("reviewer", "teammate"))])
@with_gitlab
async def test_reviewers_are_added_once_and_never_replaced(gitlab, is_paid, expected):
    merge_request = open_change(gitlab.project)
    gitlab.instance.is_paid, gitlab.project.members["teammate"] = is_paid, DEVELOPER
    for username in ("teammate", "outsider"):
        gitlab.instance.get_user(username)
    change = PullChange(add_reviewers=("agent", "unknown", "outsider", "Reviewer", "reviewer", "teammate"))
    for _ in range(2):
        assert (await gitlab.client.edit_pull("MR1", change)).requested_reviewers == expected
        assert len(merge_request.issuable.notes) == len(expected)


@with_gitlab
async def test_a_new_request_revokes_only_an_outdated_approval(gitlab):
    merge_request, change = open_change(gitlab.project), PullChange(add_reviewers=("reviewer",))
    merge_request.approve("reviewer")
    assert (await gitlab.client.edit_pull("MR1", change)).requested_reviewers == () and merge_request.approvals
    merge_request.forge.push_files("feature", {"more.py": "two\n"})
    assert (await gitlab.client.edit_pull("MR1", change)).requested_reviewers == ("reviewer",)
    assert not merge_request.approvals
    merge_request.set_reviewer_state("reviewer", "requested_changes")
    assert (await gitlab.client.pull("MR1")).requested_reviewers == ()
    assert (await gitlab.client.edit_pull("MR1", change)).requested_reviewers == ("reviewer",)


@with_gitlab
async def test_a_branch_that_is_behind_is_rebased_once(gitlab):
    merge_request = open_change(gitlab.project, description=SIGNED_BODY)
    head = merge_request.head
    merge_request.forge.push_files("main", {"other.py": "text\n"})
    assert not (await read_settled_pull(gitlab)).is_behind
    gitlab.project.settings["merge_method"] = "ff"
    assert (await gitlab.client.pull("MR1")).is_behind
    await gitlab.client.update_branch("MR1", head)
    pull = await read_settled_pull(gitlab)
    assert pull.head != head and not pull.is_behind
    with gitlab.record_requests() as requests:
        await gitlab.client.update_branch("MR1", pull.head)
    assert not any(request.is_write for request in requests)


@pytest.mark.parametrize(
    ("author", "body", "pusher"),
    [
        ("reviewer", SIGNED_BODY, "agent"),
        ("agent", "By the person who shares the account.", "agent"),
        ("agent", SIGNED_BODY, "reviewer"),
    ],
)
@with_gitlab
async def test_a_persons_commits_are_not_rebased(gitlab, author, body, pusher):
    merge_request = open_change(gitlab.project, author, description=body)
    head = merge_request.forge.push_files("feature", {"more.py": "two\n"}, pusher)
    merge_request.forge.push_files("main", {"other.py": "text\n"})
    with pytest.raises(Rejected, match="a person's commits"):
        await gitlab.client.update_branch("MR1", head)
    assert not merge_request.is_rebasing


@with_gitlab
async def test_a_rebase_that_fails_in_the_background_is_rejected(gitlab):
    merge_request = open_change(gitlab.project, description=SIGNED_BODY)
    merge_request.forge.push_files("main", {"app.py": "other\n"})
    for reason in ("Rebase failed", "conflicts with main"):
        with pytest.raises(Rejected, match=reason):
            await gitlab.client.update_branch("MR1", merge_request.head)


@with_gitlab
async def test_a_push_that_gitlab_does_not_show_yet_stops_the_merge(gitlab):
    merge_request = open_change(gitlab.project)
    merge_request.forge.is_refresh_delayed = True
    tip = merge_request.forge.push_files("feature", {"more.py": "two\n"})
    with pytest.raises(Rejected, match=f"is {tip}, not {merge_request.head}"):
        await gitlab.client.merge_pull("MR1", merge_request.head)
    assert merge_request.issuable.state == "opened"


@with_gitlab
async def test_a_merge_whose_reply_is_lost_can_be_repeated(gitlab):
    merge_request = open_change(gitlab.project)
    gitlab.server.inject_fault("PUT", "/merge$", applied=True)
    with pytest.raises(Unavailable):
        await gitlab.client.merge_pull("MR1", merge_request.head)
    assert await gitlab.client.merge_pull("MR1", merge_request.head) == "merged"
    with pytest.raises(Rejected, match="is merged"):
        await gitlab.client.merge_pull("MR1", "0" * 40)


@pytest.mark.parametrize(
    ("settings", "access_level", "reason"),
    [
        ({"only_allow_merge_if_pipeline_succeeds": True}, DEVELOPER, "its pipeline must succeed"),
        ({"only_allow_merge_if_all_discussions_are_resolved": True}, DEVELOPER, "threads must be resolved"),
        ({}, MAINTAINER, "by agent. Allow its role to merge in the branch rule of main"),
        (TRAINS, MAINTAINER, "Maintainer role"),
    ],
)
@with_gitlab
async def test_a_refused_merge_names_its_reason(gitlab, settings, access_level, reason):
    merge_request = open_change(gitlab.project)
    merge_request.start_thread("reviewer", "Why?", merge_request.build_position("app.py", 1))
    gitlab.project.settings |= settings
    merge_request.forge.merge_access_level = access_level
    with pytest.raises(Rejected, match=reason):
        await gitlab.client.merge_pull("MR1", merge_request.head)


@pytest.mark.parametrize(("settings", "job_status"), [({}, "running"), (TRAINS, "running"), (TRAINS, "success")])
@with_gitlab
async def test_a_scheduled_merge_is_pinned_to_the_head_and_can_be_cancelled(gitlab, settings, job_status):
    merge_request = open_change(gitlab.project)
    gitlab.project.settings |= {"only_allow_merge_if_pipeline_succeeds": True, **settings}
    merge_request.forge.start_pipeline(merge_request.head, "feature", test=job_status)
    await read_settled_pull(gitlab)
    for _ in range(2):
        assert await gitlab.client.merge_pull("MR1", merge_request.head) == "scheduled"
    assert (merge_request.auto_merge_sha, merge_request.is_in_train) == (merge_request.head, job_status == "success")
    assert (await gitlab.client.pull("MR1")).is_merge_scheduled
    gitlab.server.inject_fault("POST", "/cancel_merge", 201, {"status": "error"})
    with pytest.raises(Unavailable, match="not cancelled"):
        await gitlab.client.cancel_merge("MR1")
    await gitlab.client.cancel_merge("MR1")
    assert not (await gitlab.client.pull("MR1")).is_merge_scheduled


@with_gitlab
async def test_git_uses_the_token_and_commits_belong_to_the_account(gitlab):
    assert b64decode((await gitlab.client.git_authorization()).removeprefix("Basic ")) == b"oauth2:token-of-agent"
    identity = await gitlab.client.get_commit_identity()
    assert (identity.name, identity.email) == ("Agent", "agent@example.org")


@with_gitlab
async def test_the_access_check_creates_nothing_and_names_what_is_missing(gitlab):
    await gitlab.client.check_pull_access()
    assert not gitlab.project.merge_requests
    gitlab.project.groups[0].members["agent"] = REPORTER
    with pytest.raises(Rejected, match="agent needs the Developer role in acme/app"):
        await gitlab.client.check_pull_access()
    gitlab.service.scopes = ["read_api"]
    with pytest.raises(Unauthorized, match="scope api"):
        await gitlab.client.check_pull_access()
    gitlab.project.settings["merge_requests_access_level"] = "disabled"
    with pytest.raises(Rejected, match="Merge requests are disabled in acme/app"):
        await gitlab.client.check_pull_access()


@pytest.mark.parametrize(
    ("grants", "is_refused"),
    [
        ({}, True),
        ({"main": {"access_level": 0}}, True),
        ({"ma.n": {"access_level": DEVELOPER}, "*": {"access_level": DEVELOPER, "user_id": 987_654}}, True),
        ({"m*": {"access_level": DEVELOPER}}, False),
        ({"main": {"group_id": 7}}, False),
    ],
)
@with_gitlab
async def test_the_merge_check_refuses_only_what_the_branch_rules_exclude(gitlab, grants, is_refused):
    forge = get_forge(gitlab.project)
    forge.merge_access_level, forge.merge_grants = MAINTAINER, grants
    with pytest.raises(Rejected, match="agent may not merge into main of acme/app") if is_refused else nullcontext():
        await gitlab.client.check_merge_access("main")


@pytest.mark.parametrize("repo", ["acme/app", "acme/*"])
@with_gitlab
async def test_doctor_fails_if_the_fleet_should_merge_and_may_not(gitlab, repo):
    get_forge(gitlab.project).merge_access_level = MAINTAINER
    async with gitlab.connect(options={"repo": repo, "coordination_repo": "acme/app"}) as client:
        await client.check()
        for mode, expected in (("manual", []), ("approved", ["merge app"])):
            settings, report = parse_settings(MERGE_FLEET % mode, "fleet.toml"), Report(lambda _: None)
            await check_pushing(settings, settings.repos["app"], client, None, report)
            assert [finding.subject for finding in report.findings if finding.status == "failed"] == expected
    assert "may not merge into main" in report.findings[0].detail and "repos.app.merge" in report.findings[0].fix
