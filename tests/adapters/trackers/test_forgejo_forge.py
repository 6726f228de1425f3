"""Pull requests, reviews and checks, against a real Gitea."""

import itertools
import json
import os
import subprocess
from contextlib import suppress
from unittest.mock import Mock

import anyio
import pytest
from msgspec.structs import replace

from runtime.domain.errors import NotFound, Rejected, Unavailable
from runtime.domain.model.items import Change, Verdict
from runtime.domain.model.pulls import CommitIdentity, InlineComment, PullChange, PullReview
from tests.support.gitea import Repo
from tests.support.gitea_runner import ScriptedRunner

pytestmark = pytest.mark.anyio

BRANCH = "agent/1-fix"


async def merge_when_checked(client, number, head):
    with anyio.fail_after(60):
        while True:
            with suppress(Unavailable):
                return await client.merge_pull(number, head)
            await anyio.sleep(0.1)


async def test_one_pull_request_from_opening_to_merge(repo):
    head = repo.commit_file("a.txt", "a", BRANCH, start="main")
    repo.close_issue(repo.open_pull(BRANCH))
    repo.call_api("POST", "forks", {"name": f"fork-{repo.owner}"}, by="outsider")
    repo.open_pull(f"outsider:{BRANCH}", by="outsider")
    async with repo.connect() as client:
        assert await client.find_pull(BRANCH) is None
        repo.call_api("PATCH", "pulls/2", {"allow_maintainer_edit": True}, by="outsider")
        fork = await client.pull("2")
        assert (fork.is_from_fork, fork.author, fork.head_ref) == (True, "outsider", "refs/pull/2/head")
        assert fork.fork_url == f"{repo.endpoint}/outsider/fork-{repo.owner}.git"
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(client.open_pull, BRANCH, await client.default_branch(), "Fix", "Text")
        assert len(repo.list_pulls()) == 2
        pull = await client.find_pull(BRANCH)
        assert (pull.id, pull.branch, pull.head, pull.state, pull.conflicted) == ("3", BRANCH, head, "open", False)

        cursor = (page := await client.changes(None)).cursor
        item = next(item for item in page.items if item.id == pull.id)
        repo.create_label("needs feedback")
        item = await client.update(item, Change(add_labels=("needs feedback",), assignees=("reviewer",)))
        assert (item.is_pull, item.assignees, item.labels) == (True, ("reviewer",), ("needs feedback",))
        repo.add_comment(pull.id, "Nice")
        page = await client.changes((await client.changes(cursor)).cursor)
        assert [(comment.item_id, comment.body) for comment in page.comments] == [(pull.id, "Nice")]
        assert (await client.read(item)).comments == tuple(page.comments)

        repo.merge_pull(pull.id, delete_branch=True)
        merged = await client.pull(pull.id)
        assert (merged.state, merged.branch, (await client.pull("1")).state) == ("merged", BRANCH, "closed")


async def test_a_conflict_is_reported_only_after_the_delay_also_for_a_draft(repo):
    path, lines = "a #1?.txt", "".join(f"{number}\n" for number in range(9))
    repo.commit_file(path, lines)
    repo.commit_file(path, f"ours\n{lines}", BRANCH, start="main")
    repo.commit_file(path, f"{lines}ours\n", "draft", start="main")
    repo.commit_file(path, f"theirs\n{lines}")
    conflicted, draft = str(repo.open_pull(BRANCH)), str(repo.open_pull("draft", "WIP: not yet"))
    clock = [0]
    async with repo.connect(now=lambda: clock[0]) as client:
        for clock[0], expected in ((0, False), (5, False), (10, True)):
            assert (await client.pull(conflicted)).conflicted is expected
            assert not (await client.pull(draft)).conflicted
        for verb in (client.merge_pull, client.update_branch):
            with pytest.raises(Rejected, match="conflict"):
                await verb(conflicted, repo.get_head(BRANCH))
        pull = await client.edit_pull(conflicted, PullChange(is_draft=True))
        assert (pull.is_draft, pull.conflicted) == (True, True)


async def test_checks_come_from_every_page(repo, proxy):
    head = repo.commit_file("a.txt", "a", BRANCH, start="main")
    async with repo.connect(endpoint=proxy.url) as client:
        empty_checks = await client.checks(BRANCH)
        assert (empty_checks.commit, empty_checks.checks, empty_checks.passed) == (head, (), False)
        repo.set_status(head, "error", "first", "It broke", "https://ci.example.invalid/1")
        for index, state in zip(range(52), itertools.cycle(["success", "warning", "skipped"])):
            repo.set_status(head, state, f"check {index}")
        checks = await client.checks(BRANCH)
        (failed,) = checks.failed
        assert (checks.commit, len(checks.checks), failed.name, failed.summary) == (head, 53, "first", "It broke")

        reruns = [lambda: repo.set_status(head, "failure", "first")]
        proxy.rule = lambda request: reruns.pop()() if reruns and "page=2" in request.path else None
        (rerun,) = (await client.checks(head)).failed
        assert (rerun.id != failed.id, reruns) == (True, [])
        repo.set_status(head, "success", "first")
        assert (await client.checks(head)).passed
        with pytest.raises(NotFound):
            await client.checks("no-such-branch")


async def test_actions_jobs_have_logs_and_cancellations(repo):
    noise = [f"line {number} {'x' * 200}" for number in range(2000)]
    outcomes = {
        "unit": ("FAILURE", [*noise, "\x1b[31mAssertionError\x1b[0m", "  ❌  Failure - Main test", "Cleaning up"]),
        "superseded": ("CANCELLED", ["context deadline exceeded", "Cancelled"]),
        "slow": ("CANCELLED", ["The runner cancelled the job because it exceeds the maximum run time"]),
    }
    runner = ScriptedRunner(repo)
    jobs = {name: {"runs-on": "host", "steps": [{"run": "true"}]} for name in outcomes}
    head = repo.commit_file(".gitea/workflows/ci.yml", json.dumps({"name": "ci", "on": "push", "jobs": jobs}))
    for _ in outcomes:
        runner.run_next_job(outcomes)
    repo.set_status(head, "failure", "ci / deploy (release)", url=f"/{repo.name}/actions/runs/9/jobs/0")
    async with repo.connect() as client:
        checks = {check.name: check for check in (await client.checks("main")).checks}
        assert {name: (check.state, check.is_triggered_by_change) for name, check in checks.items()} == {
            "ci / unit (push)": ("failure", True),
            "ci / superseded (push)": ("cancelled", True),
            "ci / slow (push)": ("failure", True),
            "ci / deploy (release)": ("failure", False),
        }
        assert checks["ci / unit (push)"].url.startswith(f"{repo.endpoint}/{repo.name}/actions/runs/")
        log = await client.log_tail(checks["ci / unit (push)"])
        assert log.endswith(f"{noise[-1]}\nAssertionError\n  ❌  Failure - Main test")
        assert await client.log_tail(checks["ci / deploy (release)"]) == ""

    repo.call_api("PATCH", "", {"private": True}, by="admin")
    observer = Mock()
    async with repo.connect("admin") as owner, repo.connect(observer=observer) as writer:
        assert [await each.log_tail(checks["ci / unit (push)"]) for each in (owner, writer)] == [log, ""]
    assert "must be an owner" in observer.problem.call_args.args[1]


async def test_reviews_have_verdicts_and_threads(repo, proxy):
    first_head = repo.commit_file("a.txt", "one\ntwo\n", BRANCH, start="main")
    number = str(repo.open_pull(BRANCH, by="bot"))
    repo.submit_review(number, text="Rename it")
    comment_id = repo.add_comment(number, "Meanwhile")
    repo.submit_review(number, "COMMENT", "", inline=[("a.txt", 2, "Typo")])
    repo.submit_review(number, "APPROVED", "Lovely", [("a.txt", 1, "One nit")])
    repo.submit_review(number, "APPROVED", "Superseded", by="teammate")
    withdrawn = repo.submit_review(number, text="Withdrawn", by="teammate")
    repo.call_api("POST", f"pulls/{number}/reviews/{withdrawn}/dismissals", {"message": "No"}, by="admin")
    repo.submit_review(number, "PENDING", "Unsent", [("a.txt", 1, "Unsent")], by="teammate")
    head = repo.commit_file("a.txt", "one\nthree\n", BRANCH)
    async with repo.connect(endpoint=proxy.url) as client:
        comments = await client.reviews(number)
        assert [(comment.body, comment.verdict) for comment in comments] == [
            ("Rename it", Verdict("changes_requested", first_head)),
            ("Typo", None),
            ("Lovely", Verdict("approved", first_head)),
            ("One nit", None),
            ("Superseded", None),
        ]
        assert comments[0].position < comment_id < comments[1].position
        assert {(c.author, c.item_id, c.id.isdigit()) for c in comments[:4]} == {("reviewer", number, False)}
        anchor = comments[1].anchor
        assert (anchor.path, anchor.line, anchor.hunk.splitlines()[-1]) == ("a.txt", 2, "+two")

        await client.reply_to_thread(number, anchor.thread, "Fixed")
        inline = [{"path": "a.txt", "new_position": 2, "body": "Other text, same line"}]
        repo.call_api("POST", f"pulls/{number}/reviews", {"event": "COMMENT", "commit_id": head, "comments": inline})
        *_, reply, other = await client.reviews(number)
        assert (reply.body, reply.anchor.thread == anchor.thread != other.anchor.thread) == ("Fixed", True)
        with pytest.raises(NotFound, match="has no thread"):
            await client.reply_to_thread(number, "../1", "Text")
        proxy.requests.clear()
        assert await client.resolve_thread(number, anchor.thread) is False
        assert proxy.count_requests("GET") == 1
        proxy.inject_fault(503, "GET", "/comments", times=100)
        with pytest.raises(Unavailable):
            await client.reviews(number)


async def test_a_requested_review_is_submitted_whole_and_can_be_requested_again(repo):
    head = repo.commit_file("a.txt", "one\ntwo\n", BRANCH, start="main")
    number = str(repo.open_pull(BRANCH))
    request = PullChange(add_reviewers=("teammate", "nobody", "bot"))
    review = PullReview(commit=head, verdict="comment", body="Done", comments=(InlineComment("a.txt", 2, "Typo"),))
    async with repo.connect() as client, repo.connect("teammate") as author:
        assert (await author.edit_pull(number, request)).requested_reviewers == ("bot",)
        pending_id = repo.submit_review(number, "PENDING", "Unsent", [("a.txt", 1, "A person's draft")], by="bot")
        with pytest.raises(Rejected, match="bot has a pending review"):
            await client.submit_review(number, review)
        repo.call_api("DELETE", f"pulls/{number}/reviews/{pending_id}", by="bot")
        repo.submit_review(number, "PENDING", "Old\n\n— 🤖 /imp", [("a.txt", 2, "Typo")], by="bot")
        for invalid in ({"commit": "1" * 40}, {"comments": (InlineComment("../a.txt", 1, "Text"),)}):
            with pytest.raises(Rejected):
                await client.submit_review(number, replace(review, **invalid))
        await client.submit_review(number, review)
        assert [comment.body for comment in await client.reviews(number)] == ["Done", "Typo"]
        assert (await client.pull(number)).requested_reviewers == ()

        repo.call_api("POST", f"pulls/{number}/requested_reviewers", {"reviewers": ["bot"]}, by="teammate")
        assert (await client.pull(number)).requested_reviewers == ("bot",)
        repo.submit_review(number, "COMMENT", "", [("a.txt", 1, "Inline only")], by="bot")
        assert (await author.edit_pull(number, request)).requested_reviewers == ("bot",)
        await client.submit_review(number, PullReview(commit=head, verdict="request_changes", body=""))
        assert (await client.reviews(number))[-1].verdict == Verdict("changes_requested", head)
        repo.submit_review(number, "APPROVED", "Sound", by="bot")  # a new request would invalidate this approval
        assert (await author.edit_pull(number, request)).requested_reviewers == ()


async def test_a_protected_branch_is_updated_and_merged_in_the_default_style(repo, proxy):
    head = repo.commit_file("a.txt", "a", BRANCH, start="main")
    repo.commit_file("b.txt", "b")
    number = str(repo.open_pull(BRANCH, by="bot"))
    settings = {"has_pull_requests": True, "default_merge_style": "squash", "default_delete_branch_after_merge": True}
    repo.call_api("PATCH", "", settings, by="admin")
    async with repo.connect(endpoint=proxy.url) as client, repo.connect("admin") as admin:
        assert await client.list_required_checks("main") is None
        rule = {"enable_status_check": True, "status_check_contexts": ["ci / {lint,test}"]}
        rule |= {"rule_name": "ma*", "block_on_outdated_branch": True}
        repo.call_api("POST", "branch_protections", rule, by="admin")
        assert await client.list_required_checks("main") == ["ci / [lt][ei][ns]t"]
        repo.set_status(head, "success", "ci / test")
        assert [(await each.pull(number)).is_behind for each in (admin, client)] == [True, False]
        with pytest.raises(Rejected, match="behind the base"):
            await merge_when_checked(client, number, head)
        assert (await client.pull(number)).is_behind

        await client.update_branch(number, head)
        pull = await client.pull(number)
        assert (pull.head != head, pull.is_behind, pull.base_commit) == (True, False, repo.get_head())
        await client.update_branch(number, pull.head)
        repo.set_status(pull.head, "success", "ci / test")
        proxy.inject_fault("drop_reply", "POST", "/merge")
        assert await merge_when_checked(client, number, pull.head) == "merged"
    assert [parent["sha"] for parent in repo.call_api("GET", "git/commits/main")["parents"]] == [pull.base_commit]
    assert repo.list_branches() == {"main"}


async def test_a_private_email_address_stays_private_and_maps_to_the_account(gitea, repo):
    gitea.add_user(name := f"Private{next(gitea.serial)}")
    async with repo.connect(name) as client:
        assert await client.get_commit_identity() == CommitIdentity(name, f"{name}@example.invalid")
        token = gitea.create_token(name, ["write:user"])
        gitea.http.patch("/api/v1/user/settings", json={"hide_email": True}, auth=(name, token)).raise_for_status()
        identity = await client.get_commit_identity()
    author = {"name": identity.name, "email": identity.email}
    commit = repo.call_api("POST", "contents/a.txt", {"content": "", "author": author})["commit"]["sha"]
    assert "noreply" in identity.email
    assert repo.call_api("GET", f"git/commits/{commit}")["author"]["login"] == name


async def test_git_accepts_the_authorization(gitea, tmp_path):
    repo = Repo(gitea, private=True)
    async with repo.connect() as client:
        header = f"http.extraHeader=Authorization: {await client.git_authorization()}"
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GIT_TERMINAL_PROMPT": "0"}
    listed = subprocess.check_output(["git", "-c", header, "ls-remote", repo.clone_url], env=env, text=True)
    assert repo.get_head() in listed
