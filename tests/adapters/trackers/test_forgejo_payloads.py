"""The Forgejo adapter decodes every reply that the server's own Swagger file allows. The server is a real Gitea."""

import json
from dataclasses import replace

import pytest
from msgspec import Raw, structs

from adapters import forge
from adapters.forge import access as forge_access
from adapters.forge.payloads import Issue, Label, Repository, User
from adapters.trackers import forgejo
from adapters.trackers.forgejo import (
    access,
    account,
    actions,
    api,
    attachments,
    checks,
    draft_conflicts,
    identity,
    mergeability,
    merging,
    organisation,
    payloads,
    reviews,
)
from runtime.domain.errors import Rejected, Unavailable
from runtime.domain.model.items import Change, Draft
from runtime.domain.model.pulls import InlineComment, PullChange, PullReview
from tests.support.fakes.decoding import record_decoding
from tests.support.fakes.openapi import Schema
from tests.support.gitea import SCOPES, Repo
from tests.support.gitea_runner import ScriptedRunner

pytestmark = pytest.mark.anyio

_TIMES = ["created_at", "updated_at"]
REQUIRED = {
    "ActionWorkflowJob": ["id"],
    "ActionWorkflowRun": ["id"],
    "Attachment": ["uuid", "name", "size"],
    "ChangedFile": ["filename"],
    "Comment": ["id", *_TIMES],
    "Commit": ["sha"],
    "CommitAffectedFiles": ["filename"],
    "CommitStatus": ["id", "context", "status"],
    "GeneralAPISettings": ["max_response_items"],
    "Issue": ["id", "number", "title", "state", *_TIMES],
    "Label": ["name"],
    "PRBranchInfo": ["ref", "sha"],
    "PullRequest": ["id", "number", "state", "head", "base", *_TIMES],
    "PullReview": ["id", "state"],
    "PullReviewComment": ["id", "path", *_TIMES],
    "RepoCollaboratorPermission": ["permission"],
    "Repository": ["id", "full_name", "owner"],
    "RepositoryMeta": ["full_name"],
    "Team": ["id"],
    "TimelineComment": ["id", *_TIMES],
    "User": ["login"],
}
"""The file marks no property as required. These are the ones without which a reply cannot be used."""
TRANSLATORS = {
    Issue: lambda issue: (issue.to_item(Raw(b"{}")), issue.repo_name),
    Repository: lambda repository: (repository.to_repository("", "1"), repository.has_own_issues, repository.can_push),
    payloads.ForgejoPull: payloads.ForgejoPull.to_pull,
    payloads.IssueKey: lambda key: key.rank,
    payloads.SearchKey: lambda key: key.rank,
    payloads.TimelineEntry: lambda entry: (entry.to_comment(), entry.to_event(), entry.rank),
    reviews.ForgejoReview: lambda review: reviews.build_review_comments("1", [review], [], []),
    reviews.LineComment: lambda comment: comment.to_comment("1", 1, comment.position, "1"),
    access._Team: lambda team: (team.can_write, team.is_assignable),
    checks._Status: lambda status: status.to_check("1"),
} | dict.fromkeys(
    (
        *(Label, User, forge_access._Collaborator, access._OrganisationRole, account.Account, actions._Page),
        *(api._ApiSettings, attachments._Asset, attachments._AssetOwner, checks._Branch, checks._Commit),
        *(draft_conflicts._Commit, draft_conflicts._File, identity._Comment, identity._Settings),
        *(mergeability._Branch, mergeability._Commit, mergeability._Protection, merging._MergeSettings),
        *(organisation._Owned, organisation._SearchResult),
    )
)
UNREACHED_FUNCTIONS = {
    "access.whoami",  # only GitHub's client uses it
    "actions._find_row",  # Gitea does not send Forgejo's list of jobs, which `test_forgejo_fake` decodes
    "organisation_feed.read_changes",  # it decodes a cursor
}


def load_schema(document):
    """The file gives a UUID no format, and wrongly declares a user's settings as a list."""
    document["responses"]["UserSettings"]["schema"] = {"$ref": "#/definitions/UserSettings"}
    document["definitions"]["Attachment"]["properties"]["uuid"]["enum"] = ["880fbe21-506b-458b-8be6-71ac826d92f5"]
    return Schema(document, base="/api/v1")


def check_generated_replies(recording):
    def is_nullable(node):
        """Go encodes a nil pointer, slice or map as null."""
        target = recording.schema.resolve_reference(node)
        return target.get("type") in ("object", "array") or target.get("format") == "date-time"

    recording.check_generated_replies(TRANSLATORS, REQUIRED, is_nullable=is_nullable)
    for (route, _), replies in recording.shapes.items():
        for shape, reply in replies.items():
            if reply.body.startswith(b"["):
                recording.translate_reply(route, replace(reply, body=b"null"), shape, TRANSLATORS)


async def call_issue_verbs(repo, client):
    await client.check()
    await client.prepare_labels((), create=True)
    item, other = [await client.create(Draft(title="A task"), "key") for _ in range(2)]
    await client.read(other)  # a timeline with no entry does not show that the server sends it unpaginated
    await client.update(item, Change(add_labels=("agent/ready",), assignees=("bot",), remove_labels=("agent/ready",)))
    comment = await client.comment(item.id, "Text", "key")
    await client.edit_comment(item.id, comment.id, "New")
    await client.link(item.id, "blocked-by", other.id)
    await client.list_attachments(structs.replace(item, raw=Raw(b"{}")), [comment])
    await client.changes(None)
    await client.candidates()
    await client.fetch([item.id])
    await client.default_branch()
    await client.get_commit_identity()
    await client._get_noreply_address("hidden")  # as on a server that requires signing in


async def call_pull_verbs(repo, client):
    repo.commit_file("a.txt", "ours", "topic", start="main")
    pull = await client.open_draft_pull("topic", "main", "A change", "")
    repo.commit_file("b.txt", "theirs")
    repo.call_api("POST", "branch_protections", {"rule_name": "main", "block_on_outdated_branch": True}, by="admin")
    await client.find_pull("topic")
    await client.edit_pull(pull.id, PullChange(is_draft=False, add_reviewers=("reviewer",)))
    inline = (InlineComment("a.txt", 1, "Text"),)
    await client.submit_review(pull.id, PullReview(commit=pull.head, verdict="comment", body="Text", comments=inline))
    await client.reviews(pull.id)
    await client.list_required_checks("main")
    with pytest.raises((Rejected, Unavailable)):
        await client.merge_pull(pull.id, pull.head)


async def call_check_verbs(repo, client):
    await client._resolve_ref("main")  # some versions name no commit in an empty list of statuses
    runner = ScriptedRunner(repo)
    workflow = {"on": "push", "jobs": {"unit": {"runs-on": "host", "steps": [{"run": "true"}]}}}
    repo.commit_file(".gitea/workflows/ci.yml", json.dumps(workflow))
    runner.run_next_job({"unit": ("FAILURE", ["Failed"])})
    assert await client.log_tail(*(await client.checks("main")).failed) == "Failed"


async def call_access_verbs(repo, client):
    """The team only reads, so the organisation's roles decide."""
    team = {"name": "readers", "permission": "read", "units": ["repo.pulls"], "includes_all_repositories": True}
    repo.gitea.call_api("POST", f"orgs/{repo.owner}/teams", team)
    await client.can_write("reviewer")
    repo.gitea.call_api("PATCH", f"orgs/{repo.owner}", {"visibility": "private"})
    options = forgejo.provider.options(f"{repo.owner}/*", repo.name)
    async with repo.connect(options=options, api_key=repo.gitea.create_token("bot", SCOPES[:2])) as limited:
        await limited.check()
        await limited.changes(None)
        await limited.get_commit_identity()


async def record_scenario(gitea, schema):
    repo = Repo(gitea)
    with record_decoding(schema) as recording:
        async with repo.connect() as client, repo.connect("admin") as administrator:
            await call_issue_verbs(repo, client)
            await call_check_verbs(repo, administrator)
            await call_pull_verbs(repo, administrator)
            await administrator.can_write("bot")
            async with repo.connect(options=forgejo.provider.options(f"{repo.owner}/*", repo.name)) as several:
                await several.check()
            await call_access_verbs(repo, client)
    return recording


async def test_generated_replies_are_decoded(gitea):
    recording = await record_scenario(gitea, load_schema(gitea.http.get("/swagger.v1.json").json()))
    check_generated_replies(recording)
    assert recording.list_unreached_functions(forge, forgejo) == UNREACHED_FUNCTIONS
