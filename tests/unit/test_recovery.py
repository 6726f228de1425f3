"""`recover_job`: the state that earlier claims left on an item's thread."""

from math import inf

import pytest

from runtime.domain.model.items import Item
from runtime.domain.model.jobs import JobClaim
from runtime.domain.model.labels import Labels
from runtime.domain.model.mirror import Note
from runtime.domain.model.records import Claim, Delivered, Question, Record
from runtime.domain.rules.claims import list_claims
from runtime.domain.rules.recovery import ItemThread, RecoveredJob, adopt_claim, recover_job

LABELS = Labels()
QUESTION = Question(text="Which?")
DELIVERED = Delivered(pull="7", review=True, handled=("digest",))
ASKED = {"record": Record(key="question", question=QUESTION)}
SUMMARY = {"record": Record(key="summary", delivered=DELIVERED)}
REPLY = {"source": "person", "text": "The first."}


def build_item(*labels, state_type="started"):
    return Item(id="1", identifier="1", title="T", state="s", state_type=state_type, labels=labels, url="url")


def build_claim(epoch, state, **fields):
    claim = Claim(instance="a", prefix="IMP", epoch=epoch, state=state, lease=60, at=0, **fields)
    return {"record": Record(key=f"claim-{epoch}", claim=claim)}


def build_notes(*posts):
    """Return a comment for each of `posts`, one second apart."""
    return [
        Note(
            **{"id": str(at), "author": "bot", "source": "agent", "position": at, "created_at": at, "updated_at": at}
            | post
        )
        for at, post in enumerate(posts, 1)
    ]


def recover_from(*posts, labels=(), before_epoch=inf, pulls=None):
    return recover_job(build_item(*labels), ItemThread(build_notes(*posts), LABELS, before_epoch), (pulls or {}).get)


def test_a_thread_without_claims_implies_nothing():
    assert recover_from(REPLY) == RecoveredJob()


@pytest.mark.parametrize("source", ["outsider", "person", "bot"])
def test_only_the_fleets_records_count(source):
    posts = (build_claim(1, "waiting", attempts=3, branch="other"), ASKED, SUMMARY)
    assert recover_from(*(post | {"source": source} for post in posts)) == RecoveredJob()


def test_the_top_claim_gives_the_attempts_and_the_pull_request():
    recovered = recover_from(build_claim(1, "active", attempts=1), build_claim(2, "active", attempts=3, pull="7"))
    assert recovered == RecoveredJob(is_inherited=True, failed_count=3, pull_id="7")


def test_a_claim_that_the_job_has_just_posted_is_ignored():
    posts = (build_claim(1, "active", attempts=3), build_claim(2, "active"))
    assert recover_from(*posts, before_epoch=2).failed_count == 3
    assert not recover_from(*posts, before_epoch=1).is_inherited


@pytest.mark.parametrize(("state_type", "pull_id", "pull_url"), [("started", "7", "url"), ("completed", "", "")])
def test_a_released_claim_leaves_only_its_branch_its_review_and_an_open_pull_request(state_type, pull_id, pull_url):
    claim, pull = build_claim(1, "released", attempts=3, branch="unique"), build_item(state_type=state_type)
    assert recover_from(claim, SUMMARY, pulls={"7": pull}) == RecoveredJob(
        last_delivered=DELIVERED,
        branch="unique",
        reviews_after=2,
        handled_problems=("digest",),
        pull_id=pull_id,
        pull_url=pull_url,
    )


def test_the_later_of_a_question_and_a_summary_applies():
    recovered = recover_from(build_claim(1, "waiting"), ASKED, SUMMARY)
    assert (recovered.question_key, recovered.delivered, recovered.pull_id) == ("", DELIVERED, "7")
    recovered = recover_from(build_claim(1, "waiting"), SUMMARY, ASKED)
    assert (recovered.question_key, recovered.delivered, recovered.pull_id) == ("question", None, "7")


@pytest.mark.parametrize(
    ("recorded_key", "labels", "replies", "expected"),
    [
        ("", (), (), "question"),
        ("", (), (REPLY,), ""),
        ("question", (), (REPLY,), "question"),
        ("", (LABELS.needs_input,), (REPLY,), "question"),
    ],
)
def test_a_question_is_open_until_it_is_answered_and_the_item_is_unparked(recorded_key, labels, replies, expected):
    recovered = recover_from(build_claim(1, "active", question=recorded_key), ASKED, *replies, labels=labels)
    assert (recovered.question_key, recovered.question) == (expected, QUESTION)


def test_work_from_before_a_release_is_not_continued():
    recovered = recover_from(build_claim(1, "released") | {"updated_at": 2.5}, SUMMARY, build_claim(2, "active"))
    assert recovered.is_inherited and recovered.delivered is None


def test_work_is_continued_if_its_lapsed_claim_was_deleted():
    assert recover_from(build_claim(1, "released"), SUMMARY, build_claim(3, "active")).delivered == DELIVERED


@pytest.mark.parametrize(("labels", "is_won"), [((LABELS.claimed,), True), ((), False)])
def test_an_adopted_claim_is_won_only_if_the_item_has_the_label(labels, is_won):
    (own,) = list_claims(build_notes(build_claim(2, "active")))
    assert adopt_claim(build_item(*labels), own, LABELS) == JobClaim(epoch=2, comment_key="claim-2", is_won=is_won)
