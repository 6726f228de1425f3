"""Every reply that the GitLab tracker decodes may have each optional property present, absent or null."""

import pytest
from msgspec import Raw

from adapters.forge.payloads import Label
from adapters.trackers.gitlab import accounts, editors, label_events, links, payloads, probe, startup, threads
from runtime.domain.model.items import Change, Draft
from tests.support.fakes.decoding import record_decoding
from tests.support.fakes.gitlab import decoding
from tests.support.fakes.gitlab.harness import with_gitlab
from tests.support.fakes.gitlab.state import DEVELOPER

SECRET = "0" * 32
TRANSLATORS = {
    payloads.Issue: lambda issue: issue.to_item(Raw(b"{}")),
    payloads.MergeRequest: lambda merge_request: merge_request.to_item(Raw(b"{}")),
    payloads.Note: lambda note: (note.to_comment("1", "", False), threads.parse_account_events(note)),
    payloads.Project: lambda project: project.to_repository(project.access_level >= DEVELOPER),
    payloads.Member: lambda member: member.active_access_level,
    label_events.LabelEvent: label_events.LabelEvent.to_event,
    editors.IssueNode: editors.IssueNode.list_activities,
    probe._ItemNode: lambda node: node.to_sighting(1, False, 0),
    **dict.fromkeys((payloads.User, accounts.CurrentUser, Label, links._LinkedIssue, startup._Token)),
}
# These are columns that cannot be null, or GraphQL fields that are declared non-null.
REQUIRED_NAMES = {
    *("id", "iid", "username", "name", "title", "state", "created_at", "updated_at", "path_with_namespace", "full"),
    *("updatedAt", "notes", "body", "bot", "errors", "pageInfo", "hasNextPage", "hasPreviousPage"),
}


async def call_every_verb(gitlab):
    gitlab.instance.is_paid, project = True, gitlab.project
    project.uploads[SECRET, "log.txt"] = b"text"
    gitlab.instance.add_project("reviewer/site").members["agent"] = DEVELOPER
    issue = project.create_issue(
        "reviewer", "One", f"/uploads/{SECRET}/log.txt", labels=["agent/ready"], assignees=["agent"]
    )
    project.create_issuable("merge_requests", "reviewer", "Change", labels=["a"], assignees=["agent"])
    await gitlab.client.check()
    await gitlab.client.prepare_labels((), create=True)
    await gitlab.client.create(Draft(title="Two", assignees=("reviewer",)), "key")
    await gitlab.client.can_write("reviewer")
    await gitlab.client.link("1", "blocked-by", "2")
    await gitlab.client.add_child("1", "2")
    for item in await gitlab.client.fetch(["1", "MR1"]):
        await gitlab.client.update(item, Change(title="Edited"))
        comment = await gitlab.client.comment(item.id, "Hello", "key")
        await gitlab.client.edit_comment(item.id, comment.id, "Edited")
        await gitlab.client.read(item)
        await gitlab.client.delete_comment(item.id, comment.id)
        for attachment in await gitlab.client.list_attachments(item, ()):
            await gitlab.client.download_attachment(attachment, 10)
    issue.add_note("reviewer", "Hello")
    await gitlab.client.candidates()
    async with gitlab.connect(
        options={"repo": ("acme/*", "reviewer/*"), "coordination_repo": "acme/app"}
    ) as gitlab.client:
        await gitlab.poll_feed()
        await gitlab.client.candidates()
        issue.set_state("reviewer", "closed")
        await gitlab.client.list_closed_items(1)


@with_gitlab
async def test_every_variant_of_the_fakes_replies_is_decoded(gitlab):
    with record_decoding(decoding.FakeRoutes()) as recording:
        await call_every_verb(gitlab)
    recording.assert_reached(decoding.list_route_names("account_routes", "issue_routes", "project_routes"))
    assert decoding.check_recorded_variants(recording, TRANSLATORS, REQUIRED_NAMES) > 2000


@pytest.mark.gitlab_schema
@with_gitlab
async def test_every_reply_that_the_openapi_file_allows_is_decoded(gitlab):
    with record_decoding(decoding.load_schema()) as recording:
        await call_every_verb(gitlab)
    required = dict.fromkeys(decoding.load_schema().document["definitions"], REQUIRED_NAMES)
    recording.check_generated_replies(TRANSLATORS, required, is_nullable=lambda _: True, exempt=["POST /api/graphql"])
