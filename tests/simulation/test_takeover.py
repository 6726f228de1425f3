"""Regression tests for faults that the simulation found."""

import anyio
import pytest
from msgspec.structs import replace

from runtime.domain.errors import Unavailable
from runtime.domain.model.items import Change
from runtime.domain.model.records import Claim, Record
from runtime.domain.ports.tracker import Traits
from runtime.domain.text import signature
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    are_done,
    ask_person,
    create_blocker,
    edit_file,
    finish_turn,
    has_label,
    has_running_turns,
    list_claims,
    list_summaries,
    work_long,
)

SHORT_LEASE = 'limits.lease = "1m"\ntrackers.main.poll_interval = "10s"\n'
TAKEOVER_TIME = 200
"""Seconds after which a dead instance's prefix has another owner."""


def create_teammate_item(harness):
    return harness.board.create("A teammate's", assignees=["teammate"]).id


async def restart_without_state(member):
    await member.kill()
    member.lose_state()
    await member.start()


async def start_review(harness, settings=SHORT_LEASE):
    harness.script.plan("*", edit_file)
    member, item = await harness.start(settings, repo=True), harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    await anyio.sleep(5)
    return member, item, next(iter(harness.board.pulls))


def post_rival_claim(harness, item, prefix):
    claim = Claim(instance="other", prefix=prefix, epoch=2, state="active", lease=60, at=harness.now())
    record = Record(key="rival", claim=claim)
    body = signature.sign_post("Working on this.", prefix.lower(), record, hidden=True, max_length=2000)
    return harness.board.say(item, body, by="ops-bot")


async def fail_request(verb):
    raise Unavailable("No route.")


@virtual
async def test_a_mention_survives_losing_the_state_directory_and_an_answered_one_stays_answered(harness):
    member, item = await harness.start(SHORT_LEASE), create_teammate_item(harness)
    harness.board.say(item, "/imp first")
    await harness.until(lambda: harness.said(item, "Finished"))
    harness.board.say(item, "/imp second")
    await anyio.sleep(0.001)
    await restart_without_state(member)
    await anyio.sleep(TAKEOVER_TIME)
    assert len(harness.said(item, "Finished")) == len(harness.script.prompts(item)) == 2


@virtual
async def test_a_comment_on_a_pull_request_survives_losing_the_state_directory(harness):
    member, item, pull = await start_review(harness)
    harness.board.say(pull, "Rename it.")
    await anyio.sleep(0.001)
    await restart_without_state(member)
    await anyio.sleep(TAKEOVER_TIME)
    assert ["Rename it." in turn.text for turn in harness.script.prompts(item)] == [False, True]


@virtual
async def test_the_days_spend_survives_losing_the_state_directory(harness):
    async def spend(turn):
        turn.listener.spent(usd=7)
        await turn.finish()

    harness.script.plan("*", spend)
    member = await harness.start(SHORT_LEASE)
    await harness.until(are_done(harness, harness.offer()))
    await anyio.sleep(70)
    await restart_without_state(member)
    await anyio.sleep(TAKEOVER_TIME)
    assert member.fleet.budgets.get_daily_spend().usd == member.fleet.budgets.get_daily_spend("IMP").usd == 7


@virtual
async def test_a_former_owner_does_not_post_the_reply_that_it_had_queued(harness):
    async def disconnect_then_reply(turn):
        first.request_hook = fail_request
        await turn.finish("From the first.")

    first, item = await harness.start(SHORT_LEASE), create_teammate_item(harness)
    await anyio.sleep(5)
    await harness.start(SHORT_LEASE)
    harness.script.plan("*", disconnect_then_reply, lambda turn: turn.finish("From the standby."))
    harness.board.say(item, "/imp well?")
    await harness.until(lambda: harness.said(item, "From the standby."))
    first.request_hook = None
    await anyio.sleep(TAKEOVER_TIME)
    assert not harness.said(item, "From the first.")


@virtual
async def test_work_in_review_is_not_done_again_when_its_prefix_changes_owner_twice(harness):
    first, item, _ = await start_review(harness)
    second = await harness.start(SHORT_LEASE, repo=True)
    await first.stop()
    await harness.until(lambda: [claim.state for claim in list_claims(harness, item)] == ["waiting", "waiting"])
    await second.stop()
    await first.start()
    await anyio.sleep(TAKEOVER_TIME)
    assert [claim.epoch for claim in list_claims(harness, item)] == [1, 2, 3]
    assert len(harness.script.prompts(item)) == 1


@virtual
async def test_a_hold_on_a_merged_pull_request_does_not_keep_its_item(harness):
    _, item, pull = await start_review(harness)
    harness.board.label(pull, "needs feedback")
    await anyio.sleep(30)
    harness.board.merge(pull)
    await harness.until(are_done(harness, item))


@virtual
async def test_a_hold_on_an_earlier_claims_pull_request_holds_the_next_claim(harness):
    _, item, pull = await start_review(harness)
    harness.board.unlabel(item, "agent/claimed")
    harness.board.label(pull, "needs feedback")
    await anyio.sleep(30)
    harness.board.assign(item)
    harness.board.label(item, "agent/ready")
    await harness.until(lambda: harness.said(item, "On hold."))
    assert len(harness.script.prompts(item)) == 1


@virtual
async def test_a_pull_request_that_is_closed_while_its_reply_is_lost_is_not_opened_again(harness):
    async def drop_response(verb):
        if verb == "open_pull reply":
            harness.board.close(next(iter(harness.board.pulls)))
            raise Unavailable("Timed out.")

    harness.script.plan("*", edit_file)
    member, item = await harness.start(SHORT_LEASE, repo=True), harness.offer()
    member.request_hook = drop_response
    await harness.until(has_label(harness, item, "needs feedback"))
    assert len(harness.board.pulls) == 1


@virtual
async def test_under_a_blocker_only_people_get_replies(harness):
    await harness.start(SHORT_LEASE)
    stop, by_peer, by_person = create_blocker(harness), create_teammate_item(harness), create_teammate_item(harness)
    await anyio.sleep(30)
    harness.board.say(by_peer, "/imp well?\n\n— 🤖 /ops", by="ops-bot")
    harness.board.say(by_person, "/imp well?")
    await anyio.sleep(60)
    assert [turn.item for turn in harness.script.prompts()] == [by_person]
    harness.board.close(stop)
    await harness.until(lambda: harness.said(by_peer, "Finished"))


@virtual
async def test_an_items_spend_is_on_a_new_claim_from_its_first_post(harness):
    async def spend(turn):
        turn.listener.spent(usd=7)
        await turn.work(3000)

    harness.script.plan("*", spend)
    member, item = await harness.start(SHORT_LEASE), harness.offer()
    await anyio.sleep(40)
    await restart_without_state(member)
    posted = []
    harness.board.listeners.append(
        lambda: posted.extend(c.spend.usd for c in list_claims(harness, item) if c.epoch == 2)
    )
    await harness.until(lambda: posted)
    assert posted[0] == 7


@virtual
async def test_a_delayed_takeover_is_dropped_if_the_owner_has_recovered(harness):
    async def fail_writes(verb):
        if verb == "comment":
            first.request_hook, second.request_hook = None, fail_request
            raise Unavailable("No route.")

    first = await harness.start(SHORT_LEASE)
    await anyio.sleep(5)
    second = await harness.start(SHORT_LEASE)
    first.request_hook, second.request_hook = fail_request, fail_writes
    await harness.until(lambda: first.request_hook is None)
    await anyio.sleep(60)
    second.request_hook = None
    await anyio.sleep(TAKEOVER_TIME)
    assert [issue.open for issue in harness.board.find("Status")] == [True]
    assert (first.fleet.leadership.is_owner("IMP"), second.fleet.leadership.is_owner("IMP")) == (True, False)


@virtual
async def test_an_answer_unparks_an_item_whose_claim_never_recorded_the_question(harness):
    async def fail_edits(verb):
        if verb == "edit_comment":
            raise Unavailable("No route.")

    harness.script.plan("*", ask_person, edit_file)
    member, item = await harness.start(SHORT_LEASE, repo=True), harness.offer()
    member.request_hook = fail_edits
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await member.kill()
    harness.board.say(item, "1")
    member.request_hook = None
    member.lose_state()
    await member.start()
    await harness.until(has_label(harness, item, "agent/review"))
    assert not harness.board.item(item).has("agent/needs-input")


@virtual
async def test_a_takeover_completes_parking_if_only_the_question_was_posted(harness):
    async def fail_labels(verb):
        if verb == "update" and harness.said(item, "Question"):
            raise Unavailable("No route.")

    harness.script.plan("*", ask_person)
    member, item = await harness.start(SHORT_LEASE), harness.offer()
    member.request_hook = fail_labels
    await harness.until(lambda: harness.said(item, "Question"))
    await member.kill()
    member.request_hook = None
    member.lose_state()
    await member.start()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    assert len(harness.script.prompts(item)) == 1


@pytest.mark.parametrize("problem", ["conflict", "check"])
@virtual
async def test_a_takeover_does_not_report_a_handled_problem_again(harness, problem):
    member, item, pull = await start_review(harness)
    harness.script.plan("*", finish_turn)
    if problem == "conflict":
        harness.board.conflict(pull)
    else:
        harness.board.set_check(harness.board.pull(pull).head, "flaky", "failure")
    await harness.until(lambda: len(list_summaries(harness, item)) == 2)
    await anyio.sleep(5)
    await restart_without_state(member)
    await anyio.sleep(2 * TAKEOVER_TIME)
    assert [claim.epoch for claim in list_claims(harness, item)] == [1, 2]
    assert len(harness.script.prompts(item)) == 2
    harness.board.set_check(harness.board.pull(pull).head, "another", "failure")
    await harness.until(lambda: len(harness.script.prompts(item)) == 3)


@virtual
async def test_a_summary_that_was_stored_just_before_a_long_crash_counts_as_posted(harness):
    async def hang(verb):
        if verb == "comment reply" and harness.said(item, "Finished"):
            await anyio.sleep_forever()

    harness.script.plan("*", edit_file)
    member, item = await harness.start(f'repos.app.forge = ""\n{SHORT_LEASE}', repo=True), harness.offer()
    member.request_hook = hang
    await harness.until(lambda: harness.said(item, "Finished"))
    await member.kill()
    member.request_hook = None
    harness.board.say(item, "Nice.")
    await anyio.sleep(TAKEOVER_TIME)
    await member.start()
    await harness.until(has_label(harness, item, "agent/review"))
    assert not any("before your summary was posted" in turn.text for turn in harness.script.prompts(item))


@pytest.mark.parametrize("turns", [0, 2])
@virtual
async def test_the_loser_of_a_race_releases_its_cycle_number_although_it_is_closed(harness, turns):
    member = await harness.start(SHORT_LEASE)
    await anyio.sleep(5)
    [first] = harness.board.find("Status")
    for _ in range(turns):
        await member.stop()
        await member.start()
        await anyio.sleep(5)
    await member.kill()
    duplicate, foreign = (
        harness.board.create(first.title, body, first.labels).id for body in (first.body, "Not ours.")
    )
    harness.board.close(duplicate)
    harness.board.close(foreign)
    await member.start()
    await anyio.sleep(30)
    assert [issue.id for issue in harness.board.find("Withdrawn")] == [duplicate]
    assert sum(issue.open for issue in harness.board.find("Status")) == 1


@virtual
async def test_a_pull_request_that_is_closed_while_the_fleet_is_down_is_not_opened_again(harness):
    async def hang(verb):
        if verb == "open_pull reply":
            await anyio.sleep_forever()

    async def delay_status_issue(verb):
        if verb == "create reply":
            await anyio.sleep(20)

    harness.script.plan("*", edit_file)
    member, item = await harness.start(repo=True), harness.offer()
    await harness.until(lambda: member.fleet.leadership.is_owner("IMP"))
    member.request_hook = hang
    await harness.until(lambda: harness.board.pulls)
    await member.kill()
    harness.board.close(next(iter(harness.board.pulls)))
    member.request_hook = delay_status_issue
    await member.start()
    await anyio.sleep(TAKEOVER_TIME)
    assert len(harness.board.pulls) == 1
    assert harness.board.item(item).has("needs feedback")


@virtual
async def test_a_takeover_does_not_answer_a_comment_on_an_earlier_pull_request_again(harness):
    member, item, pull = await start_review(harness)

    async def edit_after_merge(turn):
        harness.board.merge(pull)
        await turn.work(70)  # so that a heartbeat lists the comment as waiting
        await edit_file(turn)

    harness.script.plan("*", edit_after_merge)
    harness.board.say(pull, "/imp one more thing")
    await harness.until(lambda: len(harness.board.pulls) == 2)
    await anyio.sleep(5)
    await restart_without_state(member)
    await anyio.sleep(TAKEOVER_TIME)
    assert member.fleet.leadership.is_owner("IMP")
    assert [turn.item for turn in harness.script.prompts()] == [item, item]


@virtual
async def test_the_days_spend_counts_though_it_is_posted_after_the_takeover(harness):
    async def disconnect_then_spend(turn):
        first.request_hook = fail_request
        turn.listener.spent(usd=7)
        await turn.finish()

    first = await harness.start(SHORT_LEASE)
    await anyio.sleep(5)
    second = await harness.start(SHORT_LEASE)
    harness.script.plan("*", disconnect_then_spend, finish_turn)
    harness.offer()
    await harness.until(lambda: second.fleet.leadership.is_owner("IMP"))
    assert second.fleet.budgets.get_daily_spend("IMP").usd == 0
    first.request_hook = None
    await anyio.sleep(TAKEOVER_TIME)
    assert second.fleet.budgets.get_daily_spend().usd == second.fleet.budgets.get_daily_spend("IMP").usd == 7


async def delay_feed(verb):
    if verb == "changes":
        await anyio.sleep(30)


@virtual
async def test_an_owner_that_restarts_during_a_takeover_reads_the_board_first(harness):
    waiting, go = anyio.Event(), anyio.Event()

    async def wait_to_create(verb):
        if verb == "create":
            waiting.set()
            await go.wait()

    async def create_second(verb):
        if verb == "create":
            go.set()
            first.request_hook = delay_feed
            await anyio.sleep(1)

    first = await harness.start(SHORT_LEASE)
    await anyio.sleep(5)
    second = await harness.start(SHORT_LEASE)
    second.request_hook = wait_to_create
    await first.kill()
    await waiting.wait()
    first.request_hook = create_second
    await first.start(wait=False)
    await go.wait()
    await anyio.sleep(10)
    assert (first.fleet.leadership.is_owner("IMP"), second.fleet.leadership.is_owner("IMP")) == (False, True)


@virtual
async def test_an_owner_whose_heartbeat_raced_a_takeover_does_not_reply_too(harness):
    closing = anyio.Event()

    async def delay_heartbeat(verb):
        if verb == "update":
            await closing.wait()

    async def update_after_heartbeat(verb):
        if verb == "update" and not closing.is_set():
            first.request_hook = delay_feed
            closing.set()
            await anyio.sleep(0.5)

    async def reply_after_standby(turn):
        await harness.until(lambda: harness.said(item, "From the standby."))
        await turn.finish("From the first.")

    first, item = await harness.start(SHORT_LEASE), create_teammate_item(harness)
    await anyio.sleep(5)
    second = await harness.start(SHORT_LEASE)
    first.request_hook, second.request_hook = delay_heartbeat, update_after_heartbeat
    harness.script.plan("*", reply_after_standby, lambda turn: turn.finish("From the standby."))
    harness.board.say(item, "/imp well?")
    await anyio.sleep(2 * TAKEOVER_TIME)
    assert (len(harness.said(item, "From the first.")), len(harness.said(item, "From the standby."))) == (0, 1)


@pytest.mark.parametrize(("age", "kept"), [(0, True), (20, False)])
@virtual
async def test_a_late_read_marks_deleted_only_a_comment_that_had_settled_when_it_began(harness, age, kept):
    member, item = await harness.start(SHORT_LEASE), create_teammate_item(harness)
    board, without = member.fleet.boards["main"], harness.board.thread(item)
    comment = harness.board.say(item, "Hello.")
    await board.wait_for_poll()
    await anyio.sleep(age)
    with board.mirror_writer.track_read() as reading:
        await anyio.sleep(20)
        board.mirror_writer.store_thread(without, [], reading, ())
    assert (board.mirror.get_note(item, comment.id) is not None) == kept


@virtual
async def test_a_review_counts_though_the_feed_has_yet_to_show_its_pull_request(harness):
    async def stall_feed(verb):
        if verb == "changes" and harness.board.pulls:
            await anyio.sleep(600)

    harness.script.plan("*", edit_file)
    member, item = await harness.start(repo=True), harness.offer()
    member.request_hook = stall_feed
    await harness.until(has_label(harness, item, "agent/review"))
    harness.board.review(next(iter(harness.board.pulls)), "Rename it.")
    await anyio.sleep(1500)
    assert ["Rename it." in turn.text for turn in harness.script.prompts(item)] == [False, True]


@virtual
async def test_a_comment_counts_though_the_fleet_lacks_the_response_that_opened_the_pull_request(harness):
    async def comment_first(verb):
        if verb == "open_pull reply" and len(harness.script.turns) == 1:
            harness.board.say(next(iter(harness.board.pulls)), "Rename it.")
            await anyio.sleep(15)

    harness.script.plan("*", edit_file)
    member, item = await harness.start(SHORT_LEASE, repo=True), harness.offer()
    member.request_hook = comment_first
    await anyio.sleep(TAKEOVER_TIME)
    assert ["Rename it." in turn.text for turn in harness.script.prompts(item)] == [False, True]


@virtual
async def test_a_question_is_resumed_when_a_claim_that_raced_it_is_withdrawn(harness):
    harness.script.plan("*", ask_person, finish_turn)
    _, item = await harness.start(SHORT_LEASE), harness.offer()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    rival = post_rival_claim(harness, item, "OPS")
    await anyio.sleep(TAKEOVER_TIME)
    harness.board.delete_comment(item, rival.id)
    harness.board.say(item, "1")
    await harness.until(are_done(harness, item), within=TAKEOVER_TIME)


@virtual
async def test_a_mention_is_answered_once_a_dead_instances_claim_on_an_item_taken_back_has_expired(harness):
    harness.script.plan("*", work_long, finish_turn)
    member, item = await harness.start(SHORT_LEASE.replace('"1m"', '"10m"')), harness.offer()
    await harness.until(has_running_turns(harness, item))
    await member.stop()
    harness.board.unlabel(item, "agent/claimed")
    member.lose_state()
    await member.start()
    harness.board.say(item, "/imp why?")
    await harness.until(lambda: harness.said(item, "Finished"), within=900)


@virtual
async def test_a_reply_that_waits_in_the_outbox_is_not_written_again(harness):
    member, item = await harness.start(SHORT_LEASE), create_teammate_item(harness)
    member.request_hook = lambda verb: fail_request(verb) if verb == "comment" else anyio.sleep(0)
    mention = harness.board.say(item, "/imp why?")
    board = member.fleet.boards["main"]
    await harness.until(lambda: board.writes.list_writes(item))
    board.inbox.requeue_comment(item, board.mirror.get_note(item, mention.id), "IMP")
    await anyio.sleep(30)
    member.request_hook = None
    await anyio.sleep(120)
    assert len(harness.said(item, "Finished")) == len(harness.script.prompts(item)) == 1


@virtual
async def test_no_reply_is_posted_to_a_comment_that_was_answered_during_the_run(harness):
    member = await harness.start(SHORT_LEASE)
    harness.script.plan("*", finish_slowly)
    item = create_teammate_item(harness)
    mention = harness.board.say(item, "/imp why?")
    await harness.until(has_running_turns(harness, item))
    answer = Record(key="elsewhere", answers=(mention.id,))
    harness.board.say(item, signature.sign_post("Because.", "imp", answer, hidden=True, max_length=1000), by="bot")
    await anyio.sleep(120)
    assert not harness.said(item, "Finished")
    assert "replied" not in [one.what for one in member.fleet.store.decisions.get_group(f"main/{item}").values()]


async def finish_slowly(turn):
    await turn.work(40)
    await turn.finish()


@virtual
async def test_a_renewal_that_is_delayed_past_the_lease_does_not_revive_the_claim(harness):
    async def fail_edits(verb):
        if verb in ("edit_comment", "update"):
            raise Unavailable("No route.")

    harness.script.plan("*", work_long)
    member, item = await harness.start(SHORT_LEASE), harness.offer()
    await harness.until(has_running_turns(harness))
    (first_claim,), member.request_hook = harness.said(item), fail_edits
    await harness.until(lambda: not has_running_turns(harness)())
    edit_count, member.request_hook = harness.board.requests["edit_comment"], None
    await harness.until(lambda: len(list_claims(harness, item)) == 2)
    assert (harness.said(item)[0].body, harness.board.requests["edit_comment"]) == (first_claim.body, edit_count)


@virtual
async def test_an_instance_takes_no_claim_while_the_mirror_shows_another_owner_of_its_prefix(harness):
    harness.script.plan("*", ask_person)
    owner, standby = await harness.start(), await harness.start()
    await harness.until(has_label(harness, item := harness.offer(), "agent/needs-input"))
    await anyio.sleep(30)
    standby.fleet.leadership.set_role("IMP", "owner")  # as after an outage, before its status cycle has run
    await anyio.sleep(30)
    assert [claim.instance for claim in list_claims(harness, item)] == [owner.instance]


@virtual
async def test_an_outranked_claim_leaves_its_labels_even_if_the_rival_withdraws_before_the_next_write(harness):
    async def fail_writes(verb):
        if verb in ("update", "edit_comment"):
            raise Unavailable("No route.")

    harness.script.plan("*", ask_person)
    member, item = await harness.start(SHORT_LEASE), harness.offer()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(5)
    member.request_hook = fail_writes
    member.fleet.boards["main"].update("IMP", item, Change(add_labels=("blocks-the-queue",)))
    rival = post_rival_claim(harness, item, "OPS")
    await harness.until(lambda: not member.fleet.jobs.get_job(f"main/{item}"))
    harness.board.delete_comment(item, rival.id)
    await anyio.sleep(20)
    member.request_hook = None
    await anyio.sleep(TAKEOVER_TIME)
    assert {"agent/claimed", "agent/needs-input"} <= set(harness.board.item(item).labels)


@virtual
async def test_a_waiting_claim_is_not_resumed_from_an_old_mirror_once_the_heartbeat_is_overdue(harness):
    async def stall_feed_and_heartbeats(verb):
        if verb in ("changes", "candidates", "fetch", "update"):
            await anyio.sleep_forever()

    member, item, pull = await start_review(harness)
    member.request_hook = stall_feed_and_heartbeats
    await anyio.sleep(TAKEOVER_TIME)
    post_rival_claim(harness, item, "IMP")
    harness.board.merge(pull)
    await anyio.sleep(600)
    assert list_claims(harness, item)[0].state == "waiting"


@virtual
async def test_a_comment_on_a_pull_request_that_was_answered_on_its_item_gets_no_reply_from_an_instance_with_no_job(
    harness,
):
    _, item, pull = await start_review(harness)
    harness.board.unlabel(item, "agent/claimed")
    await anyio.sleep(30)
    mention = harness.board.say(pull, "/imp why?")
    answer = Record(key="elsewhere", answers=(f"pull-{mention.id}",))
    harness.board.say(item, signature.sign_post("Because.", "imp", answer, hidden=True, max_length=1000), by="bot")
    await anyio.sleep(TAKEOVER_TIME)
    assert not harness.script.prompts(pull)


@virtual
async def test_a_job_of_a_prefix_on_standby_does_not_keep_another_agent_from_taking_its_item_over(harness):
    harness.script.plan("*", work_long, finish_turn)
    member, item = await harness.start(SHORT_LEASE, agents=("IMP", "OPS")), harness.offer()
    await harness.until(has_running_turns(harness, item))
    await member.stop()
    (claim,) = list_claims(harness, item)
    await harness.start(f'{SHORT_LEASE}agents.{claim.prefix}.labels = ["other-work"]', agents=(claim.prefix,))
    await anyio.sleep(10)
    await member.start()
    await harness.until(are_done(harness, item), within=TAKEOVER_TIME)
    assert list_claims(harness, item)[-1].prefix != claim.prefix


@virtual
async def test_an_item_whose_claim_comment_was_deleted_keeps_the_branch_of_its_pull_request(harness):
    member, item, pull = await start_review(harness)
    harness.board.say(item, "/imp please add a test.")
    await harness.until(lambda: harness.said(item, "My summary") or list_summaries(harness, item))
    await anyio.sleep(5)
    await member.kill()
    harness.board.delete_comment(item, harness.said(item)[0].id)
    harness.board.apply(item, Change(add_labels=("agent/ready",), remove_labels=("agent/claimed", "agent/review")))
    head = harness.board.pull(pull).head
    member.lose_state()
    await member.start()
    await harness.until(has_label(harness, item, "agent/review"))
    assert (list(harness.board.pulls), harness.board.pull(pull).head != head) == ([pull], True)


@virtual
async def test_a_merged_item_is_not_closed_over_a_claim_that_a_lagging_feed_has_yet_to_show(harness):
    member, item, pull = await start_review(harness)
    member.fleet.boards["main"].traits = Traits(lag=10)
    read_changes = harness.board.changes
    harness.board.changes = lambda *arguments: replace(read_changes(*arguments), comments=())
    post_rival_claim(harness, item, "OPS")
    await anyio.sleep(15)
    harness.board.merge(pull)
    await harness.until(lambda: not list(member.fleet.jobs))
    assert harness.board.item(item).open


@virtual
async def test_a_mention_posted_while_the_board_is_read_again_survives_a_failure_of_that_read(harness):
    member, item = await harness.start(SHORT_LEASE), create_teammate_item(harness)
    await anyio.sleep(30)
    verbs = []

    async def mention_between_feeds_then_fail(verb):
        verbs.append(verb)
        if verb == "changes" and verbs.count(verb) == 2:
            harness.board.say(item, "/imp are you there?")
        if verb == "fetch" and verbs.count(verb) == 1:
            raise Unavailable("No route.")

    member.request_hook = mention_between_feeds_then_fail
    member.fleet.boards["main"].metadata.request_resync()
    await harness.until(lambda: len(harness.said(item)) == 2)
    assert (verbs.count("fetch") > 1, len(harness.script.prompts())) == (True, 1)


@virtual
async def test_a_job_that_names_a_closed_pull_request_follows_the_open_one_of_its_branch(harness):
    member, item, closed = await start_review(harness)
    await member.kill()
    pull = harness.board.pull(closed)
    harness.board.close(closed)
    opened = harness.board.open_pull(pull.branch, "Second")
    await member.start()
    await anyio.sleep(60)
    assert has_label(harness, item, "agent/review")() and not has_label(harness, item, "needs feedback")()
    assert list_claims(harness, item)[-1].pull == opened.id
    harness.board.merge(opened.id)
    await harness.until(are_done(harness, item))
