"""The protocol's pure decisions, as tables."""

import itertools
from typing import get_args

import pytest

from runtime.domain.model.items import Change, Item, Project
from runtime.domain.model.jobs import Job, JobAttempt, JobClaim, JobDelivery, Phase
from runtime.domain.model.mirror import InboxEntry, Note
from runtime.domain.model.outcomes import Asked, Failed, Failure, Finished, HoldRequested, Postponed
from runtime.domain.model.records import Delivered, Question, Spend
from runtime.domain.model.settings import LadderSettings, Limits, RepoSettings
from runtime.domain.rules import announcements, budgets, comments, escalation, ladder
from runtime.domain.rules.changes import apply_change
from runtime.domain.rules.identity import Identity, Trust, get_ownership
from runtime.domain.rules.lifecycle import FINAL_PHASES, TRANSITIONS, Facts, find_next_event

IMP = Identity(prefix="IMP", handle="imp", account="bot", reviewer="rev")
DOC = Identity(prefix="DOC", handle="doc", account="bot", reviewer="rev")
ALONE = Identity(prefix="IMP", handle="imp", account="bot", reviewer="rev", alone=True)
SHARED = Identity(prefix="IMP", handle="imp", account="rev", reviewer="Rev", alone=True)


@pytest.mark.parametrize(
    ("assignees", "identity", "expected"),
    [
        ([], IMP, "unassigned"),
        (["BOT"], IMP, "mine"),
        (["rev"], IMP, "reviewer"),
        (["rev", "bot"], IMP, "mine"),
        (["bot", "ann"], IMP, "other"),
        (["rev", "ann"], IMP, "other"),
        (["rev"], SHARED, "mine"),
    ],
)
def test_ownership(assignees, identity, expected):
    assert get_ownership(assignees, identity) == expected


@pytest.mark.parametrize(
    ("identity", "author", "facts", "expected"),
    [
        (IMP, "rev", {}, "person"),
        (IMP, "Ann", {}, "person"),
        (IMP, "stranger", {"can_write": True}, "person"),
        (IMP, "stranger", {"marked": True}, "outsider"),
        (IMP, "bot", {}, "bot"),
        (IMP, "peer", {}, "bot"),
        (IMP, "peer", {"marked": True}, "agent"),
        (IMP, "ci", {"can_write": True, "is_bot": True}, "bot"),
        (IMP, "", {}, "outsider"),
        (SHARED, "rev", {}, "person"),
        (SHARED, "rev", {"marked": True}, "agent"),
    ],
)
def test_author_classification(identity, author, facts, expected):
    facts = {"can_write": False, "marked": False, "is_bot": False} | facts
    assert Trust.from_accounts([identity], ["ann"], ["peer"]).classify_author(author, **facts) == expected


@pytest.mark.parametrize(
    ("note", "item", "identity", "flags", "expected"),
    [
        ({"handle": "IMP", "source": "agent"}, {}, IMP, "addressed parked engage", (1, False)),
        ({"author": "bot", "source": "bot"}, {}, ALONE, "addressed", (1, False)),
        ({"author": "bot", "source": "bot"}, {}, IMP, "addressed", (2, True)),
        ({"author": "rev"}, {}, SHARED, "addressed", (2, True)),
        ({"handle": "doc", "source": "agent"}, {"assignees": ("ann",)}, IMP, "addressed", (2, True)),
        ({}, {"assignees": ("ann",)}, IMP, "parked", (3, True)),
        ({"handle": "doc", "source": "agent"}, {}, IMP, "parked", (5, False)),
        ({"source": "bot"}, {}, IMP, "parked engage", (5, False)),
        ({}, {"assignees": ("ann",)}, IMP, "engage", (4, False)),
        ({}, {"project": Project("P", "ann")}, IMP, "engage", (4, False)),
        ({}, {"project": Project("P", "ann"), "assignees": ("bot",)}, IMP, "engage", (5, True)),
        ({}, {"project": Project("P", "rev")}, IMP, "engage", (5, True)),
        ({}, {}, IMP, "", (5, False)),
    ],
)
def test_comment_routing(note, item, identity, flags, expected):
    note = Note(**{"id": "1", "author": "ann", "source": "person", "position": 1} | note)
    item = Item(id="1", identifier="1", title="T", state="open", state_type="unstarted", **item)
    flags = {name: name in flags for name in ("addressed", "parked", "engage")}
    assert comments.decide_routing(note, item, identity, **flags)[:2] == expected


@pytest.mark.parametrize(
    ("state", "addressed", "unaddressed", "addressed_by_peer"),
    [
        ({"held": True, "phase": "held"}, "notice", "keep", "notice"),
        ({"held": True}, "notice", "ignore", "notice"),
        ({"phase": "parked"}, "answer", "answer", "keep"),
        ({"phase": "working"}, "interrupt", "next turn", "interrupt"),
        ({"phase": "review"}, "resume", "ignore", "resume"),
        ({"phase": "review", "on_pull": True}, "resume", "resume", "resume"),
        ({}, "reply", "ignore", "reply"),
    ],
)
def test_comment_handling(state, addressed, unaddressed, addressed_by_peer):
    state = {"held": False, "phase": None, "on_pull": False} | state
    yes, no = comments.RoutingDecision(2, True, ""), comments.RoutingDecision(5, False, "")
    assert comments.decide_handling(yes, person=True, **state) == addressed
    assert comments.decide_handling(no, person=True, **state) == unaddressed
    assert comments.decide_handling(yes, person=False, **state) == addressed_by_peer
    assert comments.decide_handling(no, person=False, **state) == "ignore"


@pytest.mark.parametrize(("owner", "expected"), [("", IMP), ("DOC", DOC)])
def test_of_agents_that_share_an_account_one_answers(owner, expected):
    assert comments.list_addressees(InboxEntry(id="1", key="k", note="1", at_mentions=("bot",)), [IMP, DOC], owner) == [
        expected
    ]


@pytest.mark.parametrize(
    ("reversible", "confident", "floor", "stage", "expected"),
    [
        (True, True, ["Secrets or spend"], "execution", (0, "stop-and-ask")),
        (True, True, ["not-on-the-list"], "intake", (1, "proceed-silently")),
        (False, False, [], "execution", (2, "stop-and-ask")),
        (True, False, [], "intake", (3, "stop-and-ask")),
        (True, False, [], "execution", (3, "proceed-with-trail")),
        (False, True, [], "intake", (4, "proceed-with-trail")),
    ],
)
def test_the_ladder(reversible, confident, floor, stage, expected):
    choice = {"reversible": reversible, "confident": confident, "floor": floor, "stage": stage}
    assert ladder.select_row(**choice, settings=LadderSettings()) == expected


def test_the_floor_and_the_stage_routing_are_settings():
    settings = LadderSettings(floor=("legal",), execution="stop-and-ask")
    choice = {"reversible": True, "confident": False, "stage": "execution", "settings": settings}
    assert ladder.select_row(**choice, floor=["legal"]) == (0, "stop-and-ask")
    assert ladder.select_row(**choice, floor=["scope-change"]) == (3, "stop-and-ask")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (" 2. ", "b"),
        ("#1", "a"),
        ("Option 2", "b"),
        ("/imp 1", "a"),
        ("0", "0"),
        ("9", "9"),
        ("3", "3"),
        ("2 or 1", "2 or 1"),
    ],
)
def test_a_bare_number_is_an_option(answer, expected):
    assert ladder.expand_option_number(answer, ["a", "b", "c", "3"]) == expected


def test_every_event_that_can_be_observed_has_a_row_and_every_phase_reaches_a_final_phase():
    outcomes = [
        None,
        Finished("s"),
        Asked(Question(text="q")),
        HoldRequested("r"),
        Failed("error", "m"),
        Postponed("r"),
    ]
    flags = (
        "release_reason",
        "is_held",
        "suspend_reason",
        "hold_reason",
        "is_running",
        "has_slot",
        "has_unread_comment",
    )
    for phase, outcome, extra in itertools.product(
        get_args(Phase),
        outcomes,
        [
            {},
            {"delivery": JobDelivery(is_verified=True)},
            {"claim": JobClaim(question_key="k")},
            {"delivery": JobDelivery(delivered=Delivered())},
        ],
    ):
        job = Job(id="1", key="main/1", prefix="IMP", phase=phase, attempt=JobAttempt(outcome=outcome), **extra)
        for *values, lease in itertools.product(*[("", "yes")] * len(flags), ("good", "lapsed")):
            event = find_next_event(
                job, Facts(now=1, lease=lease, is_answered=True, **dict(zip(flags, values, strict=True)))
            )
            assert event is None or (phase, event.kind) in TRANSITIONS
    terminating = set(FINAL_PHASES)
    for _ in get_args(Phase):
        terminating |= {phase for (phase, _), transition in TRANSITIONS.items() if transition.next_phase in terminating}
    assert terminating == set(get_args(Phase))


@pytest.mark.parametrize(
    ("failures", "models", "is_repeated"),
    [
        ("a0 a0 a0", [], True),
        ("a0 a0 b0", [], False),
        ("a0 a1 a1", ["s", "l"], False),
        ("b0 a1 a1 a1", ["s", "l"], True),
    ],
)
def test_repeated_failure_detection(failures, models, is_repeated):
    failures = [Failure(kind="error", message="", signature=word[0], tier=int(word[1])) for word in failures.split()]
    assert bool(escalation.find_repeated_failure(failures, models)) == is_repeated


def test_the_count_of_runs_stops_only_a_run_that_has_not_started():
    assert "item_runs" in budgets.find_exhausted_item_budget(Spend(runs=30), Limits(), starting=True)
    assert not budgets.find_exhausted_item_budget(Spend(runs=30, usd=24.99), Limits(), starting=False)


@pytest.mark.parametrize("url", ["https://git.example.org/acme/app.git", "git@host:acme/app.git", "/srv/acme/app/"])
def test_a_repository_has_the_same_names_for_every_url_form(url):
    repo = RepoSettings(url=url, name="product")
    assert [announcements.is_repo_affected(name, repo) for name in ("", "Acme/App", "app", "product", "acme/web")] == [
        *[True] * 4,
        False,
    ]


def test_a_change_applied_to_a_stale_item_takes_the_state_name_from_the_written_one():
    stale = Item(id="1", identifier="1", title="Title", state="Todo", state_type="unstarted")
    written = Item(id="1", identifier="1", title="Title", state="In Progress", state_type="started")
    assert apply_change(stale, Change(state_type="started"), written) == written
    assert apply_change(stale, Change(title="Title"), written) == stale
