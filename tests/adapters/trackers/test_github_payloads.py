"""The GitHub adapter decodes every reply that GitHub's OpenAPI file and GraphQL schema allow."""

import json
import re
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from msgspec import Raw

from adapters.forge import access, pulls
from adapters.forge.payloads import Label, Repository, User
from adapters.trackers import github as adapter
from adapters.trackers.github import (
    app,
    approvals,
    attachments,
    check_sources,
    checks,
    listing,
    review_writes,
    rules,
    threads,
    workflows,
)
from adapters.trackers.github import pulls as github_pulls
from adapters.trackers.github.activity import ActivityReader
from adapters.trackers.github.payloads import GitHubComment, GitHubIssue, GitHubPull
from runtime.domain.errors import NotFound
from runtime.domain.model.items import Change, Draft
from runtime.domain.model.pulls import InlineComment, PullChange, PullReview
from runtime.tracker.http.reply import Reply
from tests.adapters.trackers.test_github_app import connect_as_app
from tests.support.fakes.decoding import list_profiles, record_decoding
from tests.support.fakes.generator import PayloadGenerator
from tests.support.fakes.github import create_server, graphql
from tests.support.fakes.github.graphql_generator import generate_data
from tests.support.fakes.github.harness import with_github
from tests.support.fakes.github.owner_routes import OwnerRoutes
from tests.support.fakes.github.service import is_graphql
from tests.support.fakes.server import Response

TRANSLATORS = {
    GitHubIssue: lambda issue: (issue.to_item(Raw(b"{}")), issue.repo_name),
    GitHubComment: GitHubComment.to_comment,
    GitHubPull: GitHubPull.to_pull,
    Repository: lambda repository: (repository.to_repository("", "1"), repository.has_own_issues),
    pulls.Review: lambda review: review.to_comments("1", 1),
    pulls.CommitStatus: lambda status: status.to_check("status"),
    github_pulls._InlineComment: lambda comment: comment.to_comment("1", 1, comment.line, "1"),
    review_writes._ChangedFile: lambda file: file.has_line(1),
    workflows.Annotation: lambda annotation: annotation.reports_timeout,
    workflows.CheckRun: lambda run: (run.to_check(), run.suite_id, run.has_reached_timeout([1])),
    workflows.Job: lambda job: (job.to_check(), job.has_reached_timeout([1])),
    workflows.WorkflowRun: workflows.WorkflowRun.to_check,
    "GET /repos/{owner}/{repo}/issues/{issue_number}/timeline": threads.decode_timeline,
} | dict.fromkeys(
    (
        *(Label, User, access._Collaborator, app._Installation, app.Grant, approvals._Commit, approvals._Push),
        *(attachments._RenderedText, check_sources._Commit, check_sources._Page, checks._File),
        *(listing._InstallationPage, rules.Branch, rules._Rule, threads._EntryType),
    )
)


async def call_issue_verbs(github):
    client, repo = github.client, github.repo
    await client.check()
    await client.prepare_labels((), create=True)
    item, other = [await client.create(Draft(title="A task"), "key") for _ in range(2)]
    item = await client.update(item, Change(add_labels=("agent/ready",), title="New", remove_labels=("agent/ready",)))
    github.service.lag = 60  # so that `read` also lists the comments
    comment = await client.comment(item.id, repo.add_upload(b"image"), "key")
    await client.edit_comment(item.id, comment.id, comment.body)
    await client.link(item.id, "blocked-by", other.id)
    for _ in range(2):
        await client.add_child(item.id, other.id)
    thread = await client.read(item)
    await client.download_attachment(*await client.list_attachments(item, thread.comments), 100)
    await client.delete_comment(item.id, comment.id)
    await github.poll_feed()
    assert await client.can_write("reviewer") and await client.is_member("reviewer")
    await client.get_commit_identity()


async def call_pull_verbs(github):
    client, repo = github.client, github.repo
    pull = await client.open_pull("topic", "main", "A change", repo.add_upload(b"image"))
    issue = repo.issues[int(pull.id)]
    await client.find_pull("topic")
    await client.edit_pull(pull.id, PullChange(title="New", add_reviewers=("reviewer",)))
    repo.pushes.clear()  # so that an approval is compared with its commit's time
    repo.submit_review(issue, "reviewer", "APPROVED", repo.add_upload(b"a"), [("app.py", 11, repo.add_upload(b"b"))])
    reviews = await client.reviews(pull.id)
    for attachment in await client.list_attachments(await github.fetch_item(issue), reviews):
        await client.download_attachment(attachment, 100)
    await client.reply_to_thread(pull.id, str(issue.inline[0]["id"]), "Text")
    inline = (InlineComment("app.py", 11, "Text"),)
    await client.submit_review(pull.id, PullReview(commit=pull.head, verdict="comment", body="Text", comments=inline))
    await client.update_branch(pull.id, pull.head)
    await client.merge_pull(pull.id, pull.head)


async def call_check_verbs(github):
    repo = github.repo
    repo.files[".github/workflows/1.yml"] = b"jobs: {}"
    repo.add_workflow_run("main", 1, 1)
    repo.add_check_run("main", "slow", "cancelled", annotations=["Cancelled"])
    await github.client.log_tail(*(await github.client.checks("main")).checks)
    github.service.denied_operations = ("checks/", "repos/get-combined-status")
    await github.client.checks("main")
    github.service.denied_operations = ()


async def list_repositories(github):
    github.service.owner_types |= {"reviewer": "User", "empty": "Organization"}
    options = {"repo": ("acme/*", "reviewer/*", "empty/*"), "coordination_repo": "acme/app"}
    async with github.connect(options=options) as client:
        await client.check()
        await client.coordination.get_repository()
    key = rsa.generate_private_key(65537, 2048)
    async with connect_as_app(github, key, options=options | {"repo": "acme/*"}) as client:
        await client.check()
        await client.get_commit_identity()


@with_github
async def test_generated_rest_replies_are_decoded(github):
    schema, github.server.schema = github.server.schema, None  # other tests validate the fake, which is slow
    with record_decoding(schema) as recording:
        for call_verbs in (call_issue_verbs, call_pull_verbs, call_check_verbs, list_repositories):
            await call_verbs(github)
    operations = (operation for path in schema.document["paths"].values() for operation in path.values())
    operation_ids = [operation["operationId"] for operation in operations if "operationId" in operation]
    recording.assert_reached(name for name in operation_ids if hasattr(OwnerRoutes, re.sub("[/-]", "_", name)))
    recording.check_generated_replies(TRANSLATORS, exempt={"POST /api/graphql"}, seed_count=2)


@pytest.mark.parametrize(
    ("component", "event"),
    [
        ("timeline-comment-event", "commented"),
        ("labeled-issue-event", "labeled"),
        ("unlabeled-issue-event", "unlabeled"),
        ("timeline-assigned-issue-event", "assigned"),
        ("review-requested-issue-event", "review_requested"),
    ],
)
def test_generated_timeline_entries_are_decoded(component, event):
    """The schema does not relate `event` to the other properties, so no generated timeline has these entries."""
    schema, results = create_server().schema, []
    for _, seed, options in list_profiles(seed_count=5, max_depth=1):
        entry = PayloadGenerator(schema, seed, **options).generate_value({"$ref": f"#/components/schemas/{component}"})
        body = json.dumps([entry | {"event": event, "created_at": "2027-01-02T13:00:00Z"}]).encode()
        results += threads.decode_timeline(Reply(subject="", status=200, headers={}, body=body, date=0))
    assert all(results) or (event == "review_requested" and any(results))  # a request to a team names no account


@with_github
async def test_each_nullable_graphql_value_may_be_null(github):
    client, documents = github.client, set()
    pull = github.repo.create_pull("agent", "topic")
    pull, repository = await client.get_pull_request(str(pull.number)), await client.get_repository()
    required = ("repository", "repository.pullRequest")  # GitHub reports an error with a null for either

    async def read_activity():
        (activity,) = await ActivityReader(client).read_activity([repository], only_open=False)
        assert activity is None or activity.updated_at > 0

    async def resolve_thread():
        with suppress(NotFound):
            assert await client.resolve_thread("1", "1")

    calls = [read_activity, resolve_thread, lambda: client.get_queue_state(pull)]
    calls += [lambda: client._list_merge_methods("main")]
    calls += [lambda name=name: client.mutate(name) for name in graphql.SCHEMA.mutation_type.fields]

    def serve_request(request):
        if not is_graphql(request):
            return github.service(request)
        documents.add(request.data["query"])
        data, paths = generate_data(request.data["query"], null_index, required)
        path_counts.append(len(paths))
        return Response(200, {"data": data})

    github.server.fake = serve_request
    for call in calls:
        for null_index in count():
            path_counts = []
            await call()
            if null_index >= max(path_counts):
                break
    sources = "".join(path.read_text() for path in Path(adapter.__file__).parent.glob("*.py"))
    assert sources.count('"""query(') == sum(document.startswith("query(") for document in documents)
