"""Each case breaks the code that keeps an invariant. The simulation must notice, and name that invariant."""

import re
from dataclasses import replace

import pytest

from runtime.domain.model.items import Draft
from runtime.domain.model.writes import WriteResult
from runtime.domain.rules.merging import collect_verdicts
from runtime.testing.simulation import Faults, build_random_scenario, run_scenario
from runtime.tracker.mirror.inbox import Inbox
from runtime.tracker.tracking import Tracking
from runtime.tracker.write_queue import Receipt


def is_reply_account(account):
    return any(run.account is account and run.kind == "reply" for run in account._services.runs.values())


def make_constant(value):
    return lambda *arguments, **more: value


def make_async_constant(value):
    async def return_value(*arguments, **more):
        return value

    return return_value


def skip_write(*arguments):
    receipt = Receipt()
    receipt.settle(WriteResult("sent"))
    return receipt


def list_all_later_notes(notes, question_key):
    keys = [note.record and note.record.key for note in notes]
    return notes[keys.index(question_key) + 1 :] if question_key in keys else []


def drop_alternate_comments(inbox, item_id, note, old, queue=Inbox.queue_if_new, **keywords):
    if int(note.position) % 2 or "what about" not in note.text:
        queue(inbox, item_id, note, old, **keywords)


def reuse_cycle_number(tracking, prefix, next_cycle=Tracking.next_cycle):
    return min(next_cycle(tracking, prefix), 2)


def has_rivals(scenario):
    return len({tuple(fleet.agents) for fleet in scenario.fleets}) > 1


def has_lost_replies(scenario):
    return scenario.faults.requests > 0.1


def has_lost_state(scenario):
    return scenario.faults.lost_state and scenario.faults.crash_every


def is_irregular(scenario):
    return scenario.irregularity > 0.6


def accept_outdated_approvals(reviews, head):
    verdicts = collect_verdicts(reviews, head)
    return verdicts._replace(approvals=(*verdicts.approvals, *verdicts.outdated_approvals))


async def create_first_child_twice(handle, plan):
    for _ in range(2):
        await handle.board.create(handle.prefix, Draft(title=plan.steps[0].title)).wait()


def has_complete_child(progress):
    return any(child.state == "complete" for child in progress.children)


MUTATIONS = {
    "everyone wins the election": (
        "1: .* where the claim of",
        has_rivals,
        {
            "actors.worker.election._find_election_loss": make_async_constant(None),
            "runtime.domain.rules.claims.is_outranked": make_constant(False),
            "runtime.domain.model.preconditions.NotOutranked.check": make_constant(None),
            "runtime.domain.model.preconditions.Claimable.check": make_constant(None),
        },
    ),
    "a write is resent without a lookup": (
        "1: .* twice",
        has_lost_replies,
        {"runtime.tracker.sender._find_earlier_result": make_async_constant(None)},
    ),
    "the inbox drops comments": (
        "2: .* is lost",
        is_irregular,
        {"runtime.tracker.mirror.inbox.Inbox.queue_if_new": drop_alternate_comments},
    ),
    "answers are forgotten": (
        "2: .* twice",
        is_irregular,
        {
            "runtime.state.comment_ledger.CommentLedger.remove_pending": make_constant(None),
            "runtime.domain.rules.comments.list_unanswered_comments": lambda thread, agent: list(thread.comment_ids),
        },
    ),
    "holds are ignored": ("3: ", is_irregular, {"runtime.tracker.boards.Boards.is_held": make_constant(False)}),
    "blockers are ignored": (
        "3: ",
        is_irregular,
        {"runtime.tracker.boards.Boards.get_blocker_reason": make_constant("")},
    ),
    "anyone's comment is an answer": (
        "4: ",
        is_irregular,
        {"runtime.domain.rules.comments.list_question_answers": list_all_later_notes},
    ),
    "old status issues stay open": (
        "5: .* is open",
        bool,
        {"runtime.tracker.tracking.Tracking.close_status": skip_write},
    ),
    "cycle numbers are reused": (
        "5: .* is closed",
        bool,
        {
            "runtime.tracker.tracking.Tracking.next_cycle": reuse_cycle_number,
            "runtime.tracker.sender.check_write": make_constant(""),
        },
    ),
    "a run's spend is not checked": (
        "6: ",
        is_irregular,
        {"runtime.agent.run.Run.enforce_budgets": make_constant(None)},
    ),
    "replies are not charged to their item": (
        r"6: \d+ has spent",
        is_irregular,
        {"runtime.agent.run_account.RunAccount._is_item_gone": is_reply_account},
    ),
    "the day's budget is not checked": (
        "6: .* on 20",
        is_irregular,
        {"runtime.domain.rules.budgets.find_exhausted_daily_budget": make_constant("")},
    ),
    "leases never end": ("7: ", has_lost_state, {"runtime.domain.rules.claims.PostedClaim.expires_at": 4e9}),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_simulation_detects_the_mutation(name, monkeypatch):
    expected, is_suitable, patches = MUTATIONS[name]
    for target, broken in patches.items():
        monkeypatch.setattr(target, broken)
    violations = (
        line
        for scenario in filter(is_suitable, map(build_random_scenario, range(200)))
        for line in run_scenario(scenario).violations
    )
    assert any(re.match(f"Invariant {expected}", line) for line in violations)


def test_the_simulation_detects_readers_that_ignore_the_shared_lease(monkeypatch):
    """Every run may last for several leases."""
    monkeypatch.setattr("runtime.domain.rules.shared_leases.compute_lease_start", make_constant(0))
    scenarios = (
        replace(scenario, faults=Faults(outage_every=200), long_run_share=1, irregularity=0, plan_share=0, items=2)
        for scenario in filter(has_rivals, map(build_random_scenario, range(200)))
        if scenario.traits["main"].shares_leases
    )
    violations = (line for scenario in scenarios for line in run_scenario(scenario).violations)
    assert any(re.match("Invariant 1: .* while .* was working", line) for line in violations)


@pytest.mark.parametrize(
    ("target", "broken"),
    [
        ("runtime.tracker.forge.merge_conditions.collect_verdicts", accept_outdated_approvals),
        ("runtime.domain.rules.merging.is_by_person", make_constant(True)),
    ],
    ids=["an approval of any commit counts", "an agent's approval counts"],
)
def test_the_simulation_detects_a_merge_without_approval(target, broken, monkeypatch):
    """Agents that only finish, on one fleet without faults, reach the review soonest."""
    monkeypatch.setattr(target, broken)
    monkeypatch.setattr("runtime.testing.simulation.agents._ON_AN_ITEM", ("finish",))
    scenarios = (
        replace(scenario, fleets=scenario.fleets[:1], faults=Faults(), items=8, irregularity=0.5, run_time=3)
        for scenario in map(build_random_scenario, range(200))
        if any(repo.merge == "approved" for repo in scenario.fleets[0].repos.values())
    )
    violations = (line for scenario in scenarios for line in run_scenario(scenario).violations)
    assert any(re.match("Invariant 8: .* no person's approval", line) for line in violations)


@pytest.mark.parametrize(
    ("expected", "patches"),
    [
        ("created .* twice", {"actors.worker.plan_children.create_children": create_first_child_twice}),
        (
            "started .* before",
            {
                "runtime.domain.rules.plans.list_unsettled_blockers": make_constant([]),
                "runtime.domain.rules.plans.find_wait_reason": make_constant(None),
                "runtime.testing.memory_board.MemoryBoard.link": make_constant(None),
            },
        ),
        ("completed .* before", {"runtime.domain.rules.plans.is_complete": has_complete_child}),
    ],
    ids=["a child is created again", "blockers do not order the children", "one child completes the parent"],
)
def test_the_simulation_detects_a_faulty_plan(expected, patches, monkeypatch):
    for target, broken in patches.items():
        monkeypatch.setattr(target, broken)
    scenarios = (
        replace(scenario, fleets=scenario.fleets[:1], faults=Faults(), plan_share=1, irregularity=0, run_time=3)
        for scenario in map(build_random_scenario, range(20))
    )
    violations = (line for scenario in scenarios for line in run_scenario(scenario).violations)
    assert any(re.match(f"Invariant 9: .*{expected}", line) for line in violations)
