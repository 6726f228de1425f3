"""A write's preconditions, and the migration of the guards that release 0.1.0 stored."""

import json
import sqlite3
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from runtime.domain.model.items import Item
from runtime.domain.model.preconditions import (
    WORKABLE,
    BeforeDeadline,
    Claimable,
    Guard,
    GuardSnapshot,
    HasClaimedLabel,
    ItemOpen,
    LeaseValid,
    NotBlocked,
    NotHeld,
    NotOutranked,
    NotReassigned,
    SameHeartbeat,
    Unanswered,
    Unedited,
)
from runtime.domain.model.records import Claim
from runtime.domain.model.writes import FailedWrite, Post, Write
from runtime.state.store import database
from runtime.state.store.integrity import find_corruption

ITEM = Item(id="1", identifier="1", title="Title", state="open", state_type="started", labels=("claimed",))
OTHER_CLAIM = Claim(instance="other", prefix="REV", epoch=2, state="active", lease=60, at=0)
PASSING = GuardSnapshot(ITEM, "claimed", now=10, heartbeat=5, unanswered_ids=["a", "b"])
CASES = [
    (BeforeDeadline(10), {"now": 11}, "the tracker could not take it in time"),
    (NotOutranked(2), {"other_claim": OTHER_CLAIM}, "another claim has outranked this one"),
    (Claimable(2), {"other_claim": OTHER_CLAIM}, "REV has claimed it"),
    (SameHeartbeat(5), {"heartbeat": 6}, "its owner has come back"),
    (Unanswered(("a", "b")), {"unanswered_ids": ["a"]}, "the comment has been answered"),
    (ItemOpen(), {"item": replace(ITEM, state_type="completed")}, "the item is closed"),
    (NotHeld(), {"is_held": True}, "the item is held"),
    (NotReassigned(), {"is_reassigned": True}, "the item was given to a teammate"),
    (LeaseValid(), {"is_lease_lapsed": True}, "the lease has lapsed"),
    (HasClaimedLabel(), {"claimed_label": "taken"}, "`taken` was removed"),
    (Unedited("r1"), {"is_edited_since": "r1".__eq__}, "the title or description was edited"),
    (NotBlocked(), {"blocker_reason": "a blocker is open"}, "a blocker is open"),
]


@pytest.mark.parametrize(("precondition", "fields", "reason"), CASES)
def test_precondition_fails_only_for_its_own_cause(precondition, fields, reason):
    assert precondition.check(PASSING._replace(**fields)) == reason
    for _, other_fields, _ in CASES:
        assert other_fields == fields or precondition.check(PASSING._replace(**other_fields)) is None


@pytest.mark.parametrize("index", range(len(CASES)))
def test_reasons_are_reported_in_a_fixed_order(index):
    failing = PASSING._replace(**{name: value for _, fields, _ in CASES for name, value in fields.items()})
    guard = Guard("main/1", "IMP", tuple(precondition for precondition, _, _ in reversed(CASES[index:])))
    assert guard.check(PASSING) is None
    assert guard.check(failing) == CASES[index][2]


def test_claim_with_a_lower_epoch_prevents_only_a_new_claim_and_only_while_it_is_live():
    expired = PASSING._replace(other_claim=OTHER_CLAIM)
    live = expired._replace(is_other_claim_live=True)
    assert (Claimable(3).check(expired), NotOutranked(3).check(live)) == (None, None)
    assert Claimable(3).check(live) == "REV has claimed it"


def test_rival_instance_is_reported_before_an_answer():
    assert Unanswered(("c",)).check(PASSING._replace(has_rival=True)) == "another instance is on duty"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (None, None),
        ({}, []),
        ({"epoch": 3}, [NotOutranked(3)]),
        ({"open": True}, [ItemOpen()]),
        ({"progress": True}, WORKABLE),
        ({"labelled": True}, []),
        ({"claiming": 4}, [Claimable(4)]),
        ({"heartbeat": 1799421968.1234567}, [SameHeartbeat(1799421968.1234567)]),
        ({"until": 1799421968.7654321}, [BeforeDeadline(1799421968.7654321)]),
        ({"replies_to": ["7", 'é".1']}, [Unanswered(("7", 'é".1'))]),
        ({"epoch": 3, "open": True, "progress": True}, [NotOutranked(3), LeaseValid(), *WORKABLE]),
        (
            {"epoch": 3, "progress": True, "labelled": True},
            [NotOutranked(3), LeaseValid(), HasClaimedLabel(), *WORKABLE],
        ),
        ({"open": True, "progress": True, "claiming": 1, "until": 90.0}, [BeforeDeadline(90), Claimable(1), *WORKABLE]),
    ],
)
def test_migration_keeps_the_meaning_of_a_released_guard(tmp_path, fields, expected):
    unguarded = Write(
        key="k", tracker="main", ordering_key="1", operation=Post("Grüße\n"), queued_at=1799421968.1234567
    )
    stored = msgspec.to_builtins(unguarded)
    if fields is not None:
        stored["guard"] = {"key": "main/1", "prefix": "IMP", **fields}
    rows = {"outbox": stored, "failed": {"write": stored, "reason": "refused", "at": 5.5}}
    with closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)) as connection:
        database.apply_migrations(connection, database.list_migrations()[:1])
        for table, row in rows.items():
            connection.execute(f"INSERT INTO {table} (grp, id, doc) VALUES ('main', 'k', ?)", (json.dumps(row),))
        assert find_corruption(tmp_path / "state.db") is None
        database.apply_migrations(connection, database.list_migrations())
        queued, failed = (connection.execute(f"SELECT doc FROM {table}").fetchone()[0] for table in rows)
    write = msgspec.json.decode(queued, type=Write)
    assert msgspec.json.decode(failed, type=FailedWrite) == FailedWrite(write, "refused", 5.5)
    assert replace(write, guard=None) == unguarded
    if expected is None:
        assert write.guard is None
    else:
        assert (write.guard.key, write.guard.prefix) == ("main/1", "IMP")
        assert sorted(write.guard.preconditions, key=repr) == sorted(expected, key=repr)
