"""Reading and submitting reviews on the fake GitHub."""

import anyio
import pytest

from adapters.forge.review_text import MAX_BODY_LENGTH, prepend_comments
from runtime.domain.errors import NotFound, Rejected
from runtime.domain.model.items import Anchor, Verdict
from runtime.domain.model.pulls import InlineComment, PullReview
from runtime.domain.model.records import Record
from runtime.domain.text.signature import parse_post, sign_post
from tests.support.fakes.github.harness import get_time, with_github
from tests.support.fakes.github.repository import COPILOT_LOGIN, HUNK, compute_sha

HEAD = compute_sha("topic")


@with_github
async def test_reviews_have_their_verdicts_and_anchors(github):
    issue = github.repo.create_pull("agent", "topic")
    github.repo.add_comment(issue, "agent", "Ready")
    for review in (
        ("CHANGES_REQUESTED", "", [("app.py", 12, "Rename this")]),
        ("PENDING", "Unsent", [("app.py", 1, "Unsent")]),
        ("DISMISSED", "Withdrawn", [("app.py", 2, "Withdrawn")]),
        ("COMMENTED", "", [("notes.md", None, "Drop the file")]),
        ("APPROVED", "Good", []),
        ("APPROVED", "", []),
    ):
        await anyio.sleep(2)
        github.repo.submit_review(issue, "reviewer", *review)
    reviews, threads = await github.client.reviews("1"), [str(comment["id"]) for comment in issue.inline]
    assert [(review.body, review.verdict or review.anchor) for review in reviews] == [
        ("Changes were requested.", Verdict("changes_requested", HEAD)),
        ("Rename this", Anchor(thread=threads[0], path="app.py", line=12, hunk=HUNK)),
        ("Drop the file", Anchor(thread=threads[3], path="notes.md")),
        ("Good", Verdict("approved", HEAD)),
        ("", Verdict("approved", HEAD)),
    ]
    (comment,) = (await github.client.read(await github.fetch_item(issue))).comments
    assert all(review.position > comment.position and review.author == "reviewer" for review in reviews)
    assert len({comment.id, *(review.id for review in reviews)}) == 6


@pytest.mark.parametrize(("repo_id", "commit_age"), [(1, 0), (1, 3600), (2, 0)], ids=["new", "backdated", "fork"])
@with_github
async def test_an_approval_that_github_moved_to_a_new_head_approves_no_commit(github, repo_id, commit_age):
    issue = github.repo.create_pull("agent", "topic", repo_id=repo_id)
    github.repo.submit_review(issue, "reviewer", "APPROVED")
    assert [review.verdict.commit for review in await github.client.reviews("1")] == [HEAD]
    await anyio.sleep(5)
    github.repo.push_same_diff(issue, get_time() - commit_age)
    await anyio.sleep(5)
    github.repo.submit_review(issue, "teammate", "APPROVED")
    async with github.connect() as restarted:
        for client in (github.client, restarted):
            assert [review.verdict.commit for review in await client.reviews("1")] == ["", issue.pull.head]


@pytest.mark.parametrize("login", [COPILOT_LOGIN, "Copilot"])
@with_github
async def test_either_of_copilot_s_logins_in_trusted_covers_its_whole_review(github, login):
    issue = github.repo.create_pull("agent", "topic")
    github.repo.submit_review(issue, COPILOT_LOGIN, "COMMENTED", "Overview", [("app.py", 11, "Off by one")])
    async with github.connect(trusted=[login]) as client:
        assert [(review.author, review.author_is_bot) for review in await client.reviews("1")] == [(login, True)] * 2


@pytest.mark.parametrize(
    ("author", "verdict", "expected"),
    [
        ("teammate", "approve", "APPROVED"),
        ("teammate", "request_changes", "CHANGES_REQUESTED"),
        ("teammate", "comment", "COMMENTED"),
        ("agent", "approve", "COMMENTED"),
        ("agent", "request_changes", "COMMENTED"),
    ],
)
@with_github
async def test_a_review_is_one_write(github, author, verdict, expected):
    issue = github.repo.create_pull(author, "topic")
    comments = (InlineComment("app.py", 10, "First"), InlineComment("app.py", 12, "Last"))
    await github.client.submit_review("1", PullReview(commit=HEAD, verdict=verdict, body="", comments=comments))
    assert [(review["state"], review["commit_id"]) for review in issue.reviews] == [(expected, HEAD)]
    assert [(comment["line"], comment["body"]) for comment in issue.inline] == [(10, "First"), (12, "Last")]
    assert sum(request.is_write for request in github.server.requests) == 1


@pytest.mark.parametrize(("commit", "inline_bodies"), [(HEAD, ["Inside"]), ("a" * 40, [])])
@with_github
async def test_a_comment_outside_the_diff_moves_to_the_body(github, commit, inline_bodies):
    issue = github.repo.create_pull("teammate", "topic")
    positions = {"Inside": ("app.py", 11), "After": ("app.py", 13), "Binary": ("logo.png", 1), "Other": ("a.py", 11)}
    comments = tuple(InlineComment(*position, text) for text, position in positions.items())
    await github.client.submit_review("1", PullReview(commit=commit, verdict="approve", body="End", comments=comments))
    (review,) = issue.reviews
    assert [comment["body"] for comment in issue.inline] == inline_bodies
    assert [text for text in positions if text not in review["body"]] == inline_bodies
    assert "> `app.py:13`\n>\n> After\n" in review["body"] and review["body"].endswith("\n\nEnd")


@pytest.mark.parametrize("comment_count", [1, 50])
def test_moved_comments_neither_hide_the_review_s_record_nor_exceed_the_limit(comment_count):
    def sign_text(text, key):
        return sign_post(text, "imp", Record(key=key), hidden=True, max_length=60_000)

    comment = InlineComment("app.py", 1, sign_text("```\n" + "code\n" * 500, "inline"))
    body = prepend_comments(sign_text("Summary", "review"), [comment] * comment_count)
    assert len(body) <= MAX_BODY_LENGTH and "> code" in body and parse_post(body).record.key == "review"


@with_github
async def test_only_a_refused_verdict_is_sent_again_as_a_comment(github):
    issue, review = (
        github.repo.create_pull("teammate", "topic"),
        PullReview(commit=HEAD, verdict="approve", body="Good"),
    )
    github.server.inject_fault("POST", "reviews", 422, {"errors": ["User can only have one pending review"]})
    with pytest.raises(Rejected, match="one pending review"):
        await github.client.submit_review("1", review)
    github.server.inject_fault("POST", "reviews", 422, {"errors": ["Can not approve your own pull request"]})
    await github.client.submit_review("1", review)
    assert [(review["state"], review["body"]) for review in issue.reviews] == [("COMMENTED", "Good")]


@with_github
async def test_a_thread_is_answered_and_resolved_once(github):
    issue = github.repo.create_pull("agent", "topic")
    github.repo.submit_review(issue, "reviewer", "COMMENTED", "", [("app.py", 11, "Why?")] * 101)
    thread = str(issue.inline[-1]["id"])
    await github.client.reply_to_thread("1", thread, "Because.")
    reviews = await github.client.reviews("1")
    assert [review.body for review in reviews if review.anchor.thread == thread] == ["Why?", "Because."]
    github.service.denied_operations = ("resolveReviewThread",)
    assert not await github.client.resolve_thread("1", thread)
    github.service.denied_operations = ()
    assert [await github.client.resolve_thread("1", thread) for _ in range(2)] == [True, True]
    assert issue.pull.resolved_threads == {int(thread)}
    assert sum(request.is_write for request in github.server.requests) == 3
    for unknown in ("7", "../../merge"):
        with pytest.raises(NotFound):
            await github.client.reply_to_thread("1", unknown, "Text")
        with pytest.raises(NotFound):
            await github.client.resolve_thread("1", unknown)
