"""The operator's review of a change: what the views show, accepting, and requesting changes."""

from contextlib import nullcontext

import anyio
import pytest
from msgspec.structs import replace

from runtime.control import requests
from runtime.control.handlers import handle_request
from runtime.control.offline_fleet import build_fleet
from runtime.domain.errors import BoardmateError, Rejected
from runtime.domain.model.records import Record
from runtime.domain.rules.approvals import is_review_approval
from runtime.domain.text import signature
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, call_tool, create_blocker, edit_file, has_label, work_long
from tests.protocol.pulls import is_merged, restart_without_state, set_check, start_review

NO_FORGE = 'repos.app.url = "https://git.example.org/acme/app.git"\n'


async def get_review(member, item):
    return (await handle_request(member.fleet, requests.GetItem(item))).review


async def start_checked_review(harness, state="success"):
    member, item, pull = await start_review(harness)
    set_check(harness, pull, state)
    await anyio.sleep(100)
    return member, item, pull, harness.board.pull(pull).head


async def start_branch_review(harness):
    harness.script.plan("*", edit_file)
    member, item = await harness.start(NO_FORGE), harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    await anyio.sleep(30)
    return member, item, (await get_review(member, item)).summary.head


@virtual
async def test_the_views_show_the_checks_and_the_mergeability_without_a_request(harness):
    harness.board.required_checks = ("unit-tests", "lint")
    member, item, pull = await start_review(harness)
    set_check(harness, pull, "success")
    set_check(harness, pull, "failure", "preview")
    await anyio.sleep(100)
    harness.down = True
    review = await get_review(member, item)
    checks = [(check.name, check.state, check.is_required) for check in review.checks]
    assert checks == [("lint", "missing", True), ("unit-tests", "success", True), ("preview", "failure", False)]
    assert (review.summary.ci, review.summary.mergeability, review.accept_error) == ("pending", "clean", None)
    assert f"merge commit {harness.board.pull(pull).head[:12]} into main" in review.accept_effect
    assert "waits for the result of the check lint." in review.accept_effect
    overview = await handle_request(member.fleet, requests.GetOverview())
    assert overview.needs.details[f"main/{item}"].review == review.summary
    stopped = await handle_request(build_fleet(member.fleet.settings, member.fleet.store), requests.GetItem(item))
    assert (stopped.review.summary, stopped.review.accept_error) == (review.summary, None)


@virtual
async def test_an_accepted_commit_is_merged_once_its_checks_pass_also_after_a_crash(harness):
    member, item, pull, head = await start_checked_review(harness, "pending")
    accept = requests.Accept(item, f" {head[:8].upper()} ", idempotency_key="click")
    results = [await handle_request(member.fleet, accept) for _ in range(2)]
    assert results[0] == results[1] and "waits for the result of the check unit-tests" in results[0].message
    with pytest.raises(BoardmateError, match="accepted already"):
        await handle_request(member.fleet, requests.Accept(item, head))
    await member.kill()
    await member.start()
    await anyio.sleep(130)
    assert not is_merged(harness, pull)() and (await get_review(member, item)).summary.is_accepted
    set_check(harness, pull, "success")
    await harness.until(are_done(harness, item))
    assert len(harness.said(pull, f"operator accepted commit {head}")) == 1
    assert is_merged(harness, pull)() and len(harness.script.turns) == harness.board.requests["merge_pull"] == 1


@virtual
async def test_an_accepted_commit_is_merged_in_a_repository_without_checks(harness):
    member, item, pull = await start_review(harness)
    await anyio.sleep(10)
    assert "waits two minutes" in (await get_review(member, item)).accept_effect
    await handle_request(member.fleet, requests.Accept(item, harness.board.pull(pull).head))
    await anyio.sleep(60)
    assert not is_merged(harness, pull)()
    await harness.until(are_done(harness, item))


@pytest.mark.parametrize("action", [requests.Accept, lambda item, head: requests.RequestChanges(item, head, "Rename")])
@virtual
async def test_an_action_is_refused_for_a_commit_that_was_replaced_since_the_last_poll(harness, action):
    member, item, pull, head = await start_checked_review(harness)
    new_head = harness.board.push(harness.board.pull(pull).branch)
    with pytest.raises(BoardmateError, match=f"now at commit {new_head[:12]}"):
        await handle_request(member.fleet, action(item, head))
    with pytest.raises(BoardmateError, match="at least 7 characters"):
        await handle_request(member.fleet, action(item, ""))
    await anyio.sleep(5)
    assert (await get_review(member, item)).summary.head == new_head and harness.said(pull) == []


async def push_commit(harness, member, item, pull):
    harness.board.push(harness.board.pull(pull).branch)


async def hold_and_release(harness, member, item, pull):
    harness.board.label(item, "needs feedback")
    await anyio.sleep(100)
    harness.board.unlabel(item, "needs feedback")


async def lose_state(harness, member, item, pull):
    await restart_without_state(member)


async def change_base(harness, member, item, pull):
    harness.board.pulls[pull] = replace(harness.board.pulls[pull], base="release")


@pytest.mark.parametrize("change", [push_commit, hold_and_release, lose_state, change_base])
@virtual
async def test_an_acceptance_ends_with_what_was_accepted(harness, change):
    member, item, pull, head = await start_checked_review(harness, "pending")
    await handle_request(member.fleet, requests.Accept(item, head))
    await change(harness, member, item, pull)
    set_check(harness, pull, "success")
    await anyio.sleep(330)
    assert not is_merged(harness, pull)() and not (await get_review(member, item)).summary.is_accepted


@virtual
async def test_a_blocker_delays_the_merge_and_a_hold_refuses_the_acceptance(harness):
    member, item, pull, head = await start_checked_review(harness)
    await handle_request(member.fleet, requests.Hold(item))
    with pytest.raises(BoardmateError, match="on hold"):
        await handle_request(member.fleet, requests.Accept(item, head))
    await handle_request(member.fleet, requests.Release(item))
    await anyio.sleep(100)
    blocker = await handle_request(member.fleet, requests.Announce("CI is down", "CI-Blocker", prefix="Other"))
    harness.script.plan("*", work_long)
    assert "waits while the CI-Blocker" in (await handle_request(member.fleet, requests.Accept(item, head))).message
    await anyio.sleep(200)
    assert not is_merged(harness, pull)()
    await handle_request(member.fleet, requests.CloseAnnouncement(blocker.key))
    await harness.until(is_merged(harness, pull))


@virtual
async def test_a_hold_withdraws_an_acceptance_also_with_no_worker(harness):
    member, item, _, head = await start_checked_review(harness, "pending")
    await handle_request(member.fleet, requests.Accept(item, head))
    stopped = build_fleet(member.fleet.settings, member.fleet.store)  # its bus reaches no actor
    harness.down = True
    await handle_request(stopped, requests.Hold(item))
    assert member.fleet.jobs.get_job(f"main/{item}").delivery.acceptance is None


@pytest.mark.parametrize("target", ["item", "pull", "item with no forge"])
@virtual
async def test_a_hold_that_the_fleet_has_not_read_stops_an_acceptance(harness, target):
    if target == "item with no forge":
        (member, item, head), pull = await start_branch_review(harness), None
    else:
        member, item, pull, head = await start_checked_review(harness)
    harness.board.label(pull if target == "pull" else item, "needs feedback")
    with nullcontext() if pull else pytest.raises(BoardmateError, match="on hold"):
        await handle_request(member.fleet, requests.Accept(item, head))
    await anyio.sleep(200)
    assert harness.board.item(item).open and not harness.board.requests["merge_pull"]


@virtual
async def test_a_commit_with_a_failed_required_check_is_not_accepted(harness):
    member, item, pull = await start_review(harness)
    create_blocker(harness)
    harness.board.set_check(harness.board.head("main"), "unit-tests", "failure")  # so that no run starts
    set_check(harness, pull, "failure")
    await anyio.sleep(100)
    with pytest.raises(BoardmateError, match=r"required check has failed \(unit-tests\)"):
        await handle_request(member.fleet, requests.Accept(item, harness.board.pull(pull).head))


@virtual
async def test_the_forges_refusal_is_shown_and_accepting_again_retries(harness):
    member, item, pull, head = await start_checked_review(harness)

    async def refuse_merge(verb):
        if verb == "merge_pull":
            raise Rejected("Two approvals are required.")

    member.request_hook = refuse_merge
    await handle_request(member.fleet, requests.Accept(item, head))
    await anyio.sleep(100)
    summary = (await get_review(member, item)).summary
    assert (summary.refusal, summary.is_accepted) == ("Two approvals are required.", False)
    assert len(harness.said(pull, "accept it again")) == 1
    member.request_hook = None
    await handle_request(member.fleet, requests.Accept(item, head))
    await harness.until(are_done(harness, item))
    assert not list(member.fleet.store.failed)


@virtual
async def test_an_acceptance_stands_if_its_comment_is_refused(harness):
    member, item, pull, head = await start_checked_review(harness)

    async def refuse_comment(verb):
        if verb == "comment":
            raise Rejected("The conversation is locked.")

    member.request_hook = refuse_comment
    result = await handle_request(member.fleet, requests.Accept(item, head))
    assert result.message.startswith("Accepted") and "The conversation is locked." in result.message
    await harness.until(is_merged(harness, pull))


@virtual
async def test_no_post_on_the_tracker_counts_as_an_acceptance(harness):
    _, _, pull, head = await start_checked_review(harness)
    record = Record(key="copy", operator=True, notice=True)
    text = f"**The fleet's operator accepted commit {head}.**"
    harness.board.say(pull, signature.sign_post(text, "operator", record, hidden=True, max_length=5000), by="bot")
    harness.board.approve(pull)
    await anyio.sleep(330)
    assert not is_merged(harness, pull)()


@pytest.mark.parametrize("text", ["Rename the file", "LGTM", "@teammate, could this be shorter?"])
@virtual
async def test_requesting_changes_resumes_the_agent_once_and_ends_an_acceptance(harness, text):
    member, item, pull, head = await start_checked_review(harness, "pending")
    await handle_request(member.fleet, requests.Accept(item, head))
    harness.down = True
    request = requests.RequestChanges(item, head, text, idempotency_key="click")
    assert (await handle_request(member.fleet, request)).queued
    await handle_request(member.fleet, request)
    with pytest.raises(BoardmateError, match="waiting for the tracker"):
        await handle_request(member.fleet, requests.RequestChanges(item, head, text))
    with pytest.raises(BoardmateError, match="yet to read a comment"):
        await handle_request(member.fleet, requests.Accept(item, head))
    set_check(harness, pull, "success")
    harness.down = False
    await anyio.sleep(330)
    assert len(harness.script.turns) == 2 and text in harness.script.turns[1].text
    assert len(harness.said(pull, "requests changes")) == 1 and not is_merged(harness, pull)()


@virtual
async def test_with_no_forge_accepting_completes_the_item_with_no_run(harness):
    member, item, head = await start_branch_review(harness)
    effect = (await get_review(member, item)).accept_effect
    assert f"Nothing is merged: the branch `boardmate/main-{item}` stays on the remote" in effect
    await handle_request(member.fleet, requests.Accept(item, head))
    await harness.until(are_done(harness, item))
    await anyio.sleep(130)
    assert len(harness.script.turns) == len(harness.said(item, "Nothing is merged")) == 1
    assert list(harness.script.remote) == [f"boardmate/main-{item}"]


@virtual
async def test_a_plain_approval_starts_no_run_with_or_without_a_forge(harness):
    _, item, _ = await start_branch_review(harness)
    for text in ("approved", "LGTM, thanks!", "/imp looks good 👍"):
        harness.board.say(item, text)
    await anyio.sleep(130)
    assert len(harness.script.turns) == 1
    harness.board.say(item, "LGTM, but rename the file")
    await harness.until(lambda: len(harness.script.turns) == 2)


@virtual
async def test_a_plain_approval_on_a_pull_request_starts_no_run_also_after_a_takeover(harness):
    member, item, pull = await start_review(harness)
    harness.board.say(pull, "LGTM")
    harness.board.say(item, "/imp Approved.")
    await anyio.sleep(130)
    await restart_without_state(member)
    await anyio.sleep(330)
    assert len(harness.script.turns) == 1


def test_only_a_whole_approval_is_plain():
    plain = [" Approved. ", "lgtm 👍🏽", "Looks good to me, thank you!", "+1", "**LGTM**", "@imp: ship it", ":shipit:"]
    other = ["", "not approved", "LGTM?", "approved, but add a test", "yes", "1", "+10", "/qa LGTM", "approves"]
    assert [text for text in plain + other if is_review_approval(text, ["imp"])] == plain


@virtual
async def test_the_overview_has_the_steps_of_a_plan_and_the_reason_for_a_host(harness):
    member = await harness.start("agents.IMP.concurrency = 2")
    steps = [{"id": "a", "title": "First", "body": "x"}, {"id": "b", "title": "Next", "body": "y", "blocked_by": ["a"]}]
    harness.script.plan(planned := harness.offer(), call_tool("propose_plan", summary="Two parts", steps=steps))
    reason = "It has the ``` docs"
    harness.script.plan(asking := harness.offer(), call_tool("request_host", host="docs.example.org", reason=reason))
    for item in (planned, asking):
        await harness.until(has_label(harness, item, "agent/needs-input"))
    details = (await handle_request(member.fleet, requests.GetOverview())).needs.details
    assert [step.title for step in details[f"main/{planned}"].plan.steps] == ["First", "Next"]
    assert (details[f"main/{asking}"].host.host, details[f"main/{asking}"].host.reason) == ("docs.example.org", reason)


@virtual
async def test_the_overview_lists_an_ignored_member_with_its_problem(harness):
    member = await harness.start()
    harness.board.outsiders.add("triager")
    harness.board.label(harness.board.create("Work").id, "agent/ready", by="triager")
    await anyio.sleep(120)
    needs = (await handle_request(member.fleet, requests.GetOverview())).needs
    assert [(row.account, row.subject) for row in needs.ignored] == [("triager", needs.problems[0].subject)]
