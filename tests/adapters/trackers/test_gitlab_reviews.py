"""Threads, whole reviews and verdicts on the fake GitLab."""

import anyio
import pytest
from msgspec.structs import replace

from runtime.domain.errors import NotFound, Unavailable
from runtime.domain.model.items import Verdict
from runtime.domain.model.pulls import InlineComment, PullReview
from runtime.domain.model.records import Record
from runtime.domain.text.signature import parse_post, sign_post
from tests.support.fakes.gitlab.forge_state import open_change
from tests.support.fakes.gitlab.harness import with_gitlab
from tests.support.fakes.gitlab.review_routes import create_draft
from tests.support.fakes.gitlab.state import REPORTER

FILES = {"README.md": "one\n2\nthree\n"}


def sign_text(text, key):
    return sign_post(text, "rev", Record(key=key), hidden=True, max_length=1000)


def build_review(merge_request, verdict="comment", key="review"):
    comments = [InlineComment("README.md", line, sign_text(f"/close {line}", f"{key}-{line}")) for line in (2, 3)]
    return PullReview(
        commit=merge_request.head, verdict=verdict, body=sign_text("/merge", key), comments=tuple(comments)
    )


async def list_verdicts(gitlab):
    return [(each.author, each.verdict) for each in await gitlab.client.reviews("MR1") if each.verdict]


@with_gitlab
async def test_a_thread_has_its_hunk_and_omits_system_and_internal_notes(gitlab):
    merge_request = open_change(gitlab.project, files=FILES)
    thread = merge_request.start_thread("reviewer", "Why?", merge_request.build_position("README.md", 2))
    merge_request.add_reply(thread, "agent", "changed this line in version 2 of the diff", system=True)
    merge_request.add_reply(thread, "reviewer", "Secret", internal=True)
    merge_request.start_thread("reviewer", "Keep it", merge_request.build_position("README.md", old_line=2))
    merge_request.start_thread("reviewer", "Whole file", merge_request.build_position("README.md"))
    merge_request.issuable.add_note("reviewer", "In the conversation")
    await gitlab.client.reply_to_thread("MR1", thread, "/close")
    gitlab.service.max_page_size = 2
    comments = await gitlab.client.reviews("MR1")
    assert [(each.body, each.anchor.line, each.anchor.hunk) for each in comments] == [
        ("Why?", 2, "@@ -1,3 +1,3 @@\n one\n-two\n+2"),
        ("Keep it", None, "@@ -1,3 +1,3 @@\n one\n-two"),
        ("Whole file", None, ""),
        ("/close", 2, "@@ -1,3 +1,3 @@\n one\n-two\n+2"),
    ]
    with gitlab.record_requests() as requests:
        assert await gitlab.client.reviews("MR1") == comments
    assert {request.path.rpartition("/")[2] for request in requests} == {"discussions", "approvals"}


@with_gitlab
async def test_resolving_needs_a_known_thread_and_the_role(gitlab):
    merge_request = open_change(gitlab.project, "reviewer")
    thread = merge_request.start_thread("reviewer", "Why?", merge_request.build_position("app.py", 1))
    with pytest.raises(NotFound):
        await gitlab.client.resolve_thread("MR1", "../../2")
    gitlab.project.members["guest"] = REPORTER
    async with gitlab.connect("token-of-guest") as client:
        assert not await client.resolve_thread("MR1", thread)
    assert await gitlab.client.resolve_thread("MR1", thread) and merge_request.discussions[thread][0].extra["resolved"]


@pytest.mark.parametrize("version", [(17, 11), (19, 2)])
@with_gitlab
async def test_an_approval_stays_with_the_commit_that_was_approved(gitlab, version):
    merge_request = open_change(gitlab.project)
    merge_request.forge.version, first = version, merge_request.head
    merge_request.approve("reviewer")
    second = merge_request.forge.push_files("feature", {"more.py": "two\n"})
    (outdated,) = await gitlab.client.reviews("MR1")
    assert (outdated.author, outdated.body, outdated.verdict) == ("reviewer", "", Verdict("approved", first))
    merge_request.unapprove("reviewer")
    assert await list_verdicts(gitlab) == []
    await anyio.sleep(60)
    merge_request.approve("reviewer")
    (current,) = await gitlab.client.reviews("MR1")
    assert current.verdict == Verdict("approved", second) and current.id != outdated.id


@with_gitlab
async def test_a_late_system_note_does_not_move_an_approval_to_a_newer_commit(gitlab):
    merge_request = open_change(gitlab.project)
    merge_request.forge.version, approved = (17, 11), merge_request.head
    await anyio.sleep(600)
    merge_request.approvals["reviewer"] = gitlab.instance.get_time()
    assert await list_verdicts(gitlab) == []
    merge_request.forge.push_files("feature", {"more.py": "two\n"})
    await anyio.sleep(5)
    merge_request.add_system_note("reviewer", "approved this merge request")
    assert await list_verdicts(gitlab) == [("reviewer", Verdict("approved", approved))]


@with_gitlab
async def test_typed_text_is_no_approval(gitlab):
    merge_request = open_change(gitlab.project)
    for body in (
        "approved this merge request",
        "requested changes",
        f"<!-- boardmate-review approved {merge_request.head} -->\n\nYes",
    ):
        merge_request.issuable.add_note("reviewer", body)
    assert await list_verdicts(gitlab) == []


@pytest.mark.parametrize("ending", ["approval", "removal", "withdrawal"])
@with_gitlab
async def test_a_request_for_changes_outlasts_a_push_and_a_new_review_request(gitlab, ending):
    merge_request = open_change(gitlab.project)
    merge_request.set_reviewers("agent", ["reviewer"])
    merge_request.set_reviewer_state("reviewer", "requested_changes")
    expected = [("reviewer", Verdict("changes_requested", merge_request.head))]
    merge_request.forge.push_files("feature", {"more.py": "two\n"})
    merge_request.request_review_again("agent", "reviewer")
    assert await list_verdicts(gitlab) == expected
    merge_request.set_reviewer_state("reviewer", "requested_changes")
    if ending == "approval":
        merge_request.approve("reviewer")
        merge_request.unapprove("reviewer")
    elif ending == "removal":
        merge_request.set_reviewers("agent", ["teammate"])
    else:
        merge_request.set_reviewer_state("reviewer", "unreviewed")
    assert await list_verdicts(gitlab) == []


@pytest.mark.parametrize(("version", "state"), [((18, 5), "review_started"), ((19, 2), "requested_changes")])
@with_gitlab
async def test_an_agents_verdict_is_on_its_summary(gitlab, version, state):
    merge_request = open_change(gitlab.project, "reviewer", files=FILES)
    merge_request.forge.version = version
    merge_request.set_reviewers("reviewer", ["agent"])
    for verdict, expected in (
        ("approve", "approved"),
        ("request_changes", "changes_requested"),
        ("approve", "approved"),
    ):
        merge_request.forge.push_files("feature", {"more.py": merge_request.head})
        review = build_review(merge_request, verdict, merge_request.head)
        await gitlab.client.submit_review("MR1", review)
        verdicts = [(each.body, each.verdict) for each in await gitlab.client.reviews("MR1") if each.verdict]
        assert verdicts == [(review.body, Verdict(expected, review.commit))]
        assert merge_request.reviewers["agent"] == ("approved" if verdict == "approve" else state)
    (item,) = await gitlab.client.fetch(["MR1"])
    assert (await gitlab.client.read(item)).comments == ()


@with_gitlab
async def test_a_review_of_an_earlier_commit_keeps_its_lines_and_approves_nothing(gitlab):
    merge_request = open_change(gitlab.project, "reviewer", files=FILES)
    review = build_review(merge_request, "approve")
    outside = InlineComment("README.md", 40, sign_text("/close it", "outside"))
    merge_request.forge.push_files("feature", {"README.md": "rewritten\n"})
    await gitlab.client.submit_review("MR1", replace(review, comments=(*review.comments, outside)))
    *inline, summary = await gitlab.client.reviews("MR1")
    assert [(each.body, each.anchor.line) for each in inline] == [(each.body, each.line) for each in review.comments]
    assert "> `README.md:40`" in summary.body and parse_post(summary.body).record.key == "review"
    assert summary.verdict is None and not merge_request.approvals


@pytest.mark.parametrize(
    ("has_persons_draft", "method", "pattern"),
    [(False, "POST", "/draft_notes$"), (False, "POST", "/approve$"), (True, "PUT", "/publish$")],
)
@with_gitlab
async def test_an_interrupted_review_is_completed_once(gitlab, has_persons_draft, method, pattern):
    merge_request = open_change(gitlab.project, "reviewer", files=FILES)
    review = build_review(merge_request, "approve")
    private_drafts = [create_draft(merge_request, "agent", "Not ready")] if has_persons_draft else []
    gitlab.server.inject_fault(method, pattern, applied=True)
    with pytest.raises(Unavailable):
        await gitlab.client.submit_review("MR1", review)
    assert review.body not in [each.body for each in await gitlab.client.reviews("MR1")]
    await gitlab.client.submit_review("MR1", review)
    comments = await gitlab.client.reviews("MR1")
    assert [each.body for each in comments] == [*(each.body for each in review.comments), review.body]
    assert merge_request.draft_notes == private_drafts and comments[-1].verdict.state == "approved"
