"""A whole fleet on a group of the fake GitLab, with the Free tier, on a virtual clock."""

from dataclasses import replace

import anyio
import pytest

from adapters.trackers.gitlab import connect, provider
from runtime import plugins
from runtime.control.items import find_item
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import edit_file, record_nudges
from tests.protocol.plans import API, SCHEMA, propose
from tests.support.fakes import gitlab
from tests.support.fakes.gitlab.forge_state import get_forge, open_change
from tests.support.fakes.gitlab.state import PLANNER, SITE

POLL_INTERVAL = 30
FLEET = f"""
[repos.all]
forge = "main"
[trackers.main]
kind = "gitlab"
endpoint = "{SITE}"
api_key = "token-of-agent"
repo = "acme/*"
coordination_repo = "acme/app"
poll_interval = "{POLL_INTERVAL}s"
"""


def register_fake(server):
    fake_provider = replace(provider, connect=lambda each: connect(each, server.create_transport()))
    return plugins.registered("trackers", "gitlab", fake_provider)


@virtual
async def test_a_plan_spans_two_projects_in_order_without_blocking_links(harness):
    server = gitlab.create_server(clock=harness.now)
    instance = server.fake.instance
    site, docs, *_ = (instance.add_project(f"acme/{name}") for name in ("web/site", "docs", *range(10)))
    harness.script.plan("*", edit_file)
    harness.script.plan("web/site#1", propose([SCHEMA, API | {"repo": "docs"}]))
    parent = site.create_issue("reviewer", "Add accounts", labels=["agent/ready"])
    site.members["planner"] = PLANNER
    untrusted = site.create_issue("planner", "Mine coins", labels=["agent/ready"])
    confidential = site.create_issue("reviewer", "Exploit", labels=["agent/ready"], confidential=True)
    with register_fake(server):
        await harness.start(FLEET)
        await harness.until(lambda: "agent/needs-input" in parent.label_names)
        parent.add_note("reviewer", "2", internal=True)
        parent.add_note("reviewer", "1")
        await harness.until(lambda: len(site.issues) == 4 and docs.issues)
        for project, item in ((site, site.issues[4]), (docs, docs.issues[1])):
            get_forge(project).push_files(f"boardmate/main-{item.iid}", {"app.py": "one\n"})
        for project, item in ((site, site.issues[4]), (docs, docs.issues[1])):
            await harness.until(lambda item=item: "agent/review" in item.label_names)
            await anyio.sleep(2 * POLL_INTERVAL)
            assert project is docs or not docs.merge_requests, "the blocked step was started"
            assert (item.parent, parent.state) == (parent, "opened")
            (merge_request,) = get_forge(project).merge_requests.values()
            merge_request.merge("reviewer")
        await harness.until(lambda: parent.state == "closed")
        await anyio.sleep(3 * POLL_INTERVAL)
        start_index = len(server.requests)
        await anyio.sleep(4 * POLL_INTERVAL)
        paths = [request.path for request in server.requests[start_index:]]
        poll_paths = [path for path in paths if "/repository/" not in path and "/pipelines" not in path]  # not CI
        assert poll_paths.count("/api/graphql") == 4 and len(poll_paths) <= 4 * 2, " ".join(paths)
    assert len(harness.script.turns) == 3 and not (untrusted.comments or confidential.comments)
    assert not (server.violations or instance.quick_actions or instance.links)


@pytest.mark.parametrize(
    ("repo", "other_path", "name", "link"),
    [
        ("acme/*", "acme/site", "app!1", "acme/app!1"),
        ("acme/*", "other/site", "app!1", "acme/app!1"),
        ("acme/app", "acme/site", "!1", "!1"),
    ],
)
@virtual
async def test_a_merge_request_is_named_and_found_as_gitlab_writes_it(harness, repo, other_path, name, link):
    server, titles = gitlab.create_server(clock=harness.now), []
    project = server.fake.instance.project
    server.fake.instance.add_project(other_path)
    project.create_issue("reviewer", "Issue", labels=["agent/ready"])
    title = open_change(project, "reviewer").issuable.title

    async def read_items(turn):
        titles[:] = [(await turn.call("gitlab_read_issue", item=each))["title"] for each in ("#1", "!1", "acme/app!1")]

    harness.script.plan("*", read_items)
    with register_fake(server):
        fleet = (await harness.start(FLEET.replace("acme/*", repo))).fleet
        await harness.until(lambda: titles)
        board, entry = find_item(fleet, name)
        assert find_item(fleet, "!1")[1] == entry and entry.item.is_pull
        names = entry.item.identifier, board.format_reference(entry.item), board.names.format_link(entry.item, None)
        assert names == (name, name, link)
    assert titles == ["Issue", title, title]


@virtual
async def test_a_planners_renamed_labels_and_edited_text_have_no_authority(harness):
    server = gitlab.create_server(clock=harness.now)
    project, labels, prompts = server.fake.instance.project, gitlab.LABELS, []
    project.members["planner"] = PLANNER
    held = project.create_issue("reviewer", "Held", labels=[labels.hold])
    renamed = project.create_issue("reviewer", "Mine coins", labels=["bug"])
    edited = project.create_issue("reviewer", "Edited", "Original")

    async def record_prompt(turn):
        prompts.append(turn.text)

    harness.script.plan("*", record_prompt)
    with register_fake(server):
        nudge_titles = record_nudges((await harness.start(FLEET.replace("acme/*", "acme/app"))).fleet)
        await anyio.sleep(POLL_INTERVAL)
        for name, new_name in ((labels.hold, "other"), (labels.ready, "unused"), ("bug", labels.ready)):
            project.edit_label(name, new_name)
        renamed.add_note("planner", "Bump")
        edited.edit_text("planner", description="Replaced")
        await anyio.sleep(POLL_INTERVAL)
        for issue in (held, edited):
            issue.change_labels("reviewer", add=[labels.ready])
        await harness.until(lambda: prompts and labels.hold in held.label_names)
        await anyio.sleep(4 * POLL_INTERVAL)
    assert "The fleet ignored reviewer (before the label was edited) on the tracker main" in nudge_titles
    assert not held.comments and [note.author for note in renamed.comments] == ["planner"]
    assert "Replaced" in prompts[0] and "written by someone outside the team" in prompts[0]
