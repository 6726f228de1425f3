"""The form of the fleet's own pull requests, `resolved=false`, and the base branch that an item names."""

import anyio
import pytest
from msgspec.structs import replace

from runtime.domain.errors import Rejected, Unavailable
from runtime.domain.model.items import Verdict
from runtime.domain.model.pulls import PullChange
from runtime.domain.text.signature import parse_post
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, edit_file, has_label, list_summaries

PAIR = 'agents.A = {labels = ["a"], hands_to = ["b"]}\nagents.B = {labels = ["b"], hands_to = ["a"]}'


def finish_with(summary, *, has_changes=True, **arguments):
    async def run_turn(turn):
        if has_changes:
            turn.files[f"file{len(turn.files)}.txt"] = "text"
        await turn.call("finish", summary=summary, **arguments)

    return run_turn


async def start_review(harness, *turns):
    harness.script.plan("*", *turns)
    member, item = await harness.start(repo=True), harness.offer("Checkout is broken!!")
    await harness.until(has_label(harness, item, "agent/review"))
    await anyio.sleep(30)
    (pull_id,) = harness.board.pulls
    return member, item, pull_id


async def run_round(harness, pull_id, text="Once more."):
    harness.board.say(pull_id, text)
    await anyio.sleep(120)
    return harness.board.pull(pull_id)


async def lose_state(member):
    await member.stop()
    member.lose_state()
    await member.start()
    await anyio.sleep(60)


@virtual
async def test_each_summary_is_in_one_place_and_the_description_stays_current(harness):
    member, item, pull_id = await start_review(
        harness,
        finish_with("First.", title="fix: sum\n totals"),
        finish_with("Second."),
        finish_with("Third.", has_changes=False),
        finish_with("Fourth.", title="fix: sum totals in cents", description="All in cents."),
    )
    pull = harness.board.pull(pull_id)
    assert (pull.title, parse_post(pull.body).text) == ("fix: sum totals", f"For #{item}.\n\nFirst.")
    assert not pull.is_draft and len(harness.said(item)) == len(harness.said(item, pull.url)) == 1
    await run_round(harness, pull_id)
    await lose_state(member)
    pull = await run_round(harness, pull_id, "Why?")
    (second,) = harness.said(pull_id, "Second.")
    expected = f"For #{item}. Changed since this description: [update 1](<{second.url}>).\n\nFirst."
    assert (pull.title, parse_post(pull.body).text) == ("fix: sum totals", expected)
    assert [len(list_summaries(harness, item, text)) for text in ("First.", "Second.", "Third.")] == [1, 1, 1]
    pull = await run_round(harness, pull_id)
    assert (pull.title, parse_post(pull.body).text) == ("fix: sum totals in cents", f"For #{item}.\n\nAll in cents.")
    assert len(harness.script.turns) == 4 and len(harness.said(pull_id, "Fourth.")) == 1


@pytest.mark.parametrize("field", ["title", "body"])
@pytest.mark.parametrize("is_racing", [False, True])
@virtual
async def test_what_a_person_edited_is_never_overwritten(harness, field, is_racing):
    member, _, pull_id = await start_review(harness, edit_file, finish_with("More.", title="New", description="Anew."))
    text = "Mine. " + getattr(harness.board.pull(pull_id), field)

    async def edit_after_reply(verb):
        if verb == "comment reply":
            harness.board.edit_pull(pull_id, PullChange(**{field: text}))

    if is_racing:
        member.request_hook = edit_after_reply
    else:
        await edit_after_reply("comment reply")
    await run_round(harness, pull_id)
    pull = await run_round(harness, pull_id)
    assert getattr(pull, field) == text
    assert "Anew." in pull.body if field == "title" else pull.title == "New" and harness.said(pull_id, "Anew.")


@virtual
async def test_a_review_is_requested_once_and_again_after_a_request_for_changes(harness):
    member, _, pull_id = await start_review(harness, edit_file)
    board = harness.board
    assert board.pull(pull_id).requested_reviewers == ("reviewer",)
    board.review(pull_id, "A thought.")
    await anyio.sleep(120)
    assert (len(harness.script.turns), board.pull(pull_id).requested_reviewers) == (2, ())
    board.review(pull_id, "No.", by="teammate", verdict=Verdict("changes_requested", board.pull(pull_id).head))
    await anyio.sleep(120)
    assert board.pull(pull_id).requested_reviewers == ("teammate",)
    await lose_state(member)
    board.review(pull_id, "Better.", by="teammate")
    await anyio.sleep(120)
    assert (len(harness.script.turns), board.pull(pull_id).requested_reviewers) == (4, ())


@virtual
async def test_a_pull_request_is_a_draft_until_it_is_a_persons_turn(harness):
    drafts = []

    async def review_work(turn):
        (pull,) = harness.board.pulls.values()
        drafts.append((pull.is_draft, pull.requested_reviewers))
        await turn.finish("Sound.")

    harness.script.plan("A", finish_with("Built.", hand_to="b", resolved=False))
    harness.script.plan("B", review_work)
    await harness.start(PAIR, agents=["A", "B"], repo=True)
    item = harness.offer("Pass me", "a")
    await harness.until(has_label(harness, item, "agent/review"))
    (pull,) = harness.board.pulls.values()
    assert drafts == [(True, ())] and (pull.is_draft, pull.requested_reviewers) == (False, ("reviewer",))
    assert pull.body.startswith(f"Part of #{item}")
    harness.board.edit_pull(pull.id, PullChange(is_draft=True))
    assert (await run_round(harness, pull.id)).is_draft and len(drafts) == 2


@pytest.mark.parametrize("is_persons_draft", [False, True])
@virtual
async def test_a_round_of_hand_offs_ends_only_the_fleets_own_draft(harness, is_persons_draft):
    async def review_work(turn):
        await turn.call("finish", summary="Read.", hand_to="a" if len(harness.script.turns) == 3 else "")

    async def kill_after_edit(verb):
        if verb == "edit_pull reply":
            member.request_hook = None
            harness.tasks.start_soon(restart_fleet)
            raise Unavailable("The connection was reset.")

    async def restart_fleet():
        await member.kill()
        await member.start()

    harness.script.plan("A", finish_with("Built.", hand_to="b"))
    harness.script.plan("B", review_work)
    member = await harness.start(PAIR, agents=["A", "B"], repo=True)
    await harness.until(has_label(harness, harness.offer("Pass me", "a"), "agent/review"))
    (pull_id,) = harness.board.pulls
    harness.board.edit_pull(pull_id, PullChange(is_draft=is_persons_draft))
    member.request_hook = kill_after_edit
    pull = await run_round(harness, pull_id)
    assert (pull.is_draft, len(harness.script.turns)) == (is_persons_draft, 5)


@pytest.mark.parametrize("verb", ["open_pull reply", "edit_pull", "edit_pull reply", "comment reply", "edit_comment"])
@virtual
async def test_a_kill_or_a_lost_reply_during_a_delivery_repeats_nothing(harness, verb):
    seen_turn_counts = set()

    async def fail_once_per_round(name):
        if name == verb and (count := len(harness.script.turns)) and count not in seen_turn_counts:
            seen_turn_counts.add(count)
            harness.tasks.start_soon(restart_fleet)
            raise Unavailable("The connection was reset.")

    async def restart_fleet():
        await member.kill()
        await member.start()

    harness.script.plan("*", finish_with("First."), finish_with("Second.", title="New"))
    member, item = await harness.start(repo=True), harness.offer()
    member.request_hook = fail_once_per_round
    await anyio.sleep(120)
    (pull_id,) = harness.board.pulls
    pull = await run_round(harness, pull_id)
    assert seen_turn_counts and len(harness.script.turns) == 2 and has_label(harness, item, "agent/review")()
    assert [len(list_summaries(harness, item, text)) for text in ("First.", "Second.")] == [1, 1]
    assert (pull.title, pull.requested_reviewers, pull.body.count("[update")) == ("New", ("reviewer",), 1)


@pytest.mark.parametrize("is_state_lost", [False, True])
@virtual
async def test_a_delivery_that_a_long_crash_interrupts_leaves_one_summary(harness, is_state_lost):
    async def hang(verb):
        if verb == "open_pull reply":
            await anyio.sleep_forever()

    harness.script.plan("*", finish_with("First."), finish_with("Second."))
    member, item = await harness.start('limits.lease = "60s"', repo=True), harness.offer()
    member.request_hook = hang
    await harness.until(lambda: harness.board.pulls)
    await member.kill()
    member.request_hook = None
    harness.board.say(item, "/imp one more thing")
    if is_state_lost:
        member.lose_state()
    await anyio.sleep(200)
    await member.start()
    await harness.until(has_label(harness, item, "agent/review"))
    (pull,) = harness.board.pulls.values()
    assert pull.requested_reviewers == ("reviewer",) and not list_summaries(harness, item, "First.")
    assert "Second." in pull.body and not harness.said(pull.id)


@virtual
async def test_a_summary_that_the_pull_request_refuses_is_posted_on_the_item(harness):
    member, item, pull_id = await start_review(harness, edit_file, finish_with("Second."))

    async def refuse_once(verb):
        if verb == "comment":
            member.request_hook = None
            raise Rejected("The conversation is locked.")

    member.request_hook = refuse_once
    await run_round(harness, pull_id)
    assert len(harness.said(item, "Second.")) == 1 and has_label(harness, item, "agent/review")()


@virtual
async def test_a_hand_off_with_no_pull_request_adds_no_comment_and_reaches_the_next_agent(harness):
    harness.script.plan("A", finish_with("Look at the cache.", has_changes=False, hand_to="b"))
    await harness.start(PAIR, agents=["A", "B"], repo=True)
    item = harness.offer("Pass me", "a")
    await harness.until(lambda: not harness.board.item(item).open)
    (brief,) = harness.said(item, "Look at the cache.")
    assert parse_post(brief.body).record.claim.state == "released"
    assert "Look at the cache." in harness.script.turns[1].text


@pytest.mark.parametrize("is_atomic", [False, True])
@virtual
async def test_an_unresolved_item_with_no_changes_stays_open_until_it_is_offered_again(harness, is_atomic):
    harness.atomic = is_atomic
    harness.script.plan("*", finish_with("I cannot reproduce it.", has_changes=False, resolved=False), edit_file)
    member, item = await harness.start(repo=True), harness.offer()
    await anyio.sleep(120)
    await lose_state(member)
    current = harness.board.item(item)
    assert (current.open, current.labels, current.assignees) == (True, (), ("reviewer",))
    assert len(harness.script.turns) == len(harness.said(item, "cannot reproduce")) == 1
    assert harness.said(item, "Left open for a person.")
    harness.board.label(item, "agent/ready")
    await harness.until(has_label(harness, item, "agent/review"))


@virtual
async def test_the_merge_of_unresolved_work_leaves_the_item_open_also_after_a_takeover(harness):
    partial_work = finish_with("This partly fixes #1.", title="Fix #1 in part", resolved=False)
    member, item, pull_id = await start_review(harness, partial_work, edit_file)
    await lose_state(member)
    pull = await run_round(harness, pull_id)
    assert (item, pull.title) == ("1", "Fix item #1 in part")
    assert pull.body.startswith("Part of #1, which stays open.") and "fixes item #1" in pull.body
    await lose_state(member)
    harness.board.merge(pull_id)
    await anyio.sleep(600)
    assert (harness.board.item(item).open, harness.board.item(item).labels, len(harness.script.turns)) == (True, (), 2)


@virtual
async def test_a_title_that_is_too_long_is_refused(harness):
    harness.script.plan("*", finish_with("Done.", title="x" * 201), edit_file)
    await harness.start(repo=True)
    await harness.until(has_label(harness, harness.offer(), "agent/review"))
    assert harness.script.turns[0].results == [{"error": "title has 201 characters, and the limit is 200."}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"body": "Base branch: relaese"}, "no branch of that name"),
        ({"base_branch": "refs/tags/v1"}, "no branch of that name"),
        ({"body": "Base branch: boardmate/main-9"}, "An agent's branch cannot be one"),
        ({"body": "Base branch: release", "base_branch": "main"}, "more than one base branch"),
    ],
)
@virtual
async def test_an_unusable_base_branch_holds_the_item_with_no_run(harness, fields, cause):
    harness.script.remote |= {"release": {}, "boardmate/main-9": {}}
    harness.script.plan("*", edit_file)
    await harness.start(repo=True)
    item = harness.offer(**fields)
    await harness.until(lambda: harness.said(item, cause))
    assert has_label(harness, item, "needs feedback")() and not harness.script.turns
    harness.board.edit(item, body="Base branch: release", base_branch=None)
    harness.board.unlabel(item, "needs feedback")
    await harness.until(has_label(harness, item, "agent/review"))
    assert [pull.base for pull in harness.board.pulls.values()] == ["release"]


@virtual
async def test_a_base_branch_is_fixed_for_work_in_progress_and_a_backport_gets_its_own_branch(harness):
    async def ask_after_edit(turn):
        turn.files["a.txt"] = "text"
        await turn.call("ask", question="Which way?")

    harness.script.remote |= {"release": {}, "old": {}}
    harness.script.plan("*", ask_after_edit, edit_file)
    member, item = await harness.start(repo=True), harness.offer(base_branch="refs/heads/release")
    await anyio.sleep(120)
    await lose_state(member)
    harness.board.edit(item, base_branch="old")
    harness.board.say(item, "Left.")
    await harness.until(has_label(harness, item, "agent/review"))
    harness.board.merge(*harness.board.pulls)
    await harness.until(are_done(harness, item))
    harness.board.reopen(item)
    harness.board.label(item, "agent/ready")
    await harness.until(has_label(harness, item, "agent/review"))
    first, second = harness.board.pulls.values()
    assert (first.base, second.base) == ("release", "old") and first.branch != second.branch
    assert harness.board.requests["get_commit_identity"] == 2  # once for each process


@pytest.mark.parametrize("base", ["release", "boardmate/main-9"])
@virtual
async def test_a_run_follows_the_base_that_a_person_gave_the_pull_request(harness, base):
    harness.script.remote[base] = {}
    member, item, pull_id = await start_review(harness, edit_file)
    harness.board.pulls[pull_id] = replace(harness.board.pulls[pull_id], base=base)
    await lose_state(member)
    await run_round(harness, pull_id)
    if base == "release":
        assert "The base branch, `origin/release`" in harness.script.turns[1].text
    else:
        assert len(harness.script.turns) == 1 and harness.said(item, "An agent's branch cannot be one")
