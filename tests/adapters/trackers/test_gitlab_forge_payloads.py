"""Every reply that the GitLab forge decodes may have each optional property present, absent or null."""

import pytest

from adapters.trackers.gitlab import accounts, check_payloads, payloads, pull_payloads, review_verdicts, reviews
from adapters.trackers.gitlab.pull_access import BranchRule
from adapters.trackers.gitlab.review_diffs import Comparison
from adapters.trackers.gitlab.review_writes import DraftNote
from runtime.domain.model.pulls import InlineComment, PullChange, PullReview
from runtime.domain.model.records import Record
from runtime.domain.text.signature import sign_post
from tests.support.fakes.decoding import record_decoding
from tests.support.fakes.gitlab import decoding
from tests.support.fakes.gitlab.forge_state import open_change
from tests.support.fakes.gitlab.harness import with_gitlab
from tests.support.fakes.gitlab.repository import Commit
from tests.support.fakes.gitlab.review_routes import create_draft

PIPELINE = check_payloads.Pipeline(id=1, project_id=1, sha="0" * 40, status="manual")


def translate_discussion(discussion):
    review_verdicts.list_change_requests(reviews.list_notes([discussion]), [], [])
    return [note.to_comment("MR1", "", False) for note in discussion.inline_notes]


def translate_pipeline(pipeline):
    check_payloads.select_latest_pipelines([pipeline, PIPELINE])
    return pipeline.is_for_merge_request("merge"), check_payloads.build_pipeline_check(pipeline, [])


TRANSLATORS = {
    pull_payloads.MergeRequestDetail: pull_payloads.MergeRequestDetail.to_pull,
    pull_payloads.ForgeSettings: lambda settings: settings.has_merge_trains,
    pull_payloads.Reviewer: lambda reviewer: reviewer.is_pending,
    BranchRule: lambda rule: [grant.may_include(1, 30) for grant in rule.merge_access_levels or ()],
    reviews.Discussion: translate_discussion,
    review_verdicts.Approvals: lambda approvals: review_verdicts.date_approvals(approvals, []),
    review_verdicts.Version: lambda version: review_verdicts.find_head_at([version], 0),
    Comparison: lambda comparison: [file.extract_hunk(None, 1) for file in comparison.diffs or ()],
    check_payloads.Pipeline: translate_pipeline,
    check_payloads.Job: lambda job: check_payloads.convert_jobs(
        PIPELINE, [job], "job", is_interrupted=True, omits_blocked=True
    ),
    **dict.fromkeys((pull_payloads.Branch, pull_payloads.Commit, check_payloads.PipelineDetail, DraftNote)),
    **dict.fromkeys((payloads.Member, payloads.Project, payloads.User, accounts.CurrentUser)),
}
# These are columns that cannot be null, and the objects that a row stands for.
REQUIRED_NAMES = {
    *("id", "iid", "project_id", "username", "name", "title", "state", "status", "created_at", "updated_at"),
    *("path_with_namespace", "source_branch", "target_branch", "sha", "commit", "user", "bot"),
}


async def call_every_verb(gitlab):
    client, fork = gitlab.client, gitlab.instance.add_project("teammate/app", visibility="public")
    offered = open_change(gitlab.project, "teammate", fork=fork)
    offered.issuable.extra["allow_collaboration"] = True
    forge, review = offered.forge, PullReview(commit=offered.head, verdict="approve", body="Summary")
    thread = offered.start_thread("reviewer", "Why?", offered.build_position("app.py", 1))
    offered.set_reviewer_state("reviewer", "requested_changes")
    await client.submit_review("MR1", review)
    await client.edit_pull("MR1", PullChange(add_reviewers=("reviewer",)))
    await client.reviews("MR1")
    await client.reply_to_thread("MR1", thread, "Because.")
    await client.resolve_thread("MR1", thread)
    for text in ("A person's draft", "Inline"):
        create_draft(offered, "agent", text)
    comments = (InlineComment("app.py", 1, "Inline"),)
    await client.submit_review(
        "MR1", PullReview(commit=offered.head, verdict="request_changes", body="No", comments=comments)
    )

    head = forge.push_files("own", {"own.py": "one\n"})
    await client.open_pull(
        "own", "main", "Title", sign_post("Body", "imp", Record(key="k"), hidden=True, max_length=99)
    )
    await client.find_pull("own")
    await client.check_merge_access("main")
    forge.push_files("main", {"other.py": "one\n"})
    await client.update_branch("MR2", head)
    head = forge.repository.get_tip("own")
    merged = forge.repository.write_commit(Commit((offered.target_tip, head), {}))
    pipeline = forge.start_pipeline(merged, "refs/merge-requests/2/merge", "merge_request_event", test="failed")
    pipeline.set_job("jenkins", "success", kind="external")
    pipeline.set_job(
        "child", "failed", kind="trigger", downstream=forge.start_pipeline(merged, source="parent_pipeline")
    )
    forge.start_pipeline(offered.target_tip).status = "failed"
    for ref in ("main", head):
        for check in (await client.checks(ref)).failed:
            await client.log_tail(check)
    forge.version = (19, 1)
    await client.checks(head)
    gitlab.project.settings |= {"merge_pipelines_enabled": True, "merge_trains_enabled": True}
    await client.merge_pull("MR2", head)
    await client.cancel_merge("MR2")
    gitlab.project.settings["merge_trains_enabled"] = False
    await client.merge_pull("MR2", head)


@with_gitlab
async def test_every_variant_of_the_fakes_replies_is_decoded(gitlab):
    with record_decoding(decoding.FakeRoutes()) as recording:
        await call_every_verb(gitlab)
    recording.assert_reached(decoding.list_route_names("pull_routes", "review_routes", "check_routes"))
    assert decoding.check_recorded_variants(recording, TRANSLATORS, REQUIRED_NAMES) > 1000


@pytest.mark.gitlab_schema
@with_gitlab
async def test_every_reply_that_the_openapi_file_allows_is_decoded(gitlab):
    with record_decoding(decoding.load_schema()) as recording:
        await call_every_verb(gitlab)
    required = dict.fromkeys(decoding.load_schema().document["definitions"], REQUIRED_NAMES)
    recording.check_generated_replies(TRANSLATORS, required, is_nullable=lambda _: True, exempt=["POST /api/graphql"])
