"""The migration of schema 1's flat job to a claim, an attempt and a delivery."""

import json
import sqlite3
from contextlib import closing
from operator import attrgetter

import msgspec
import pytest

from runtime.domain.model.jobs import Job
from runtime.state.store.database import InProcessDatabase, apply_migrations, list_migrations, open_read_only
from runtime.state.store.integrity import find_corruption
from runtime.state.store.store import Store

QUESTION = {"text": "Which?", "options": ["a", "b"]}
HEAD = {"id": "job", "key": "main/1", "prefix": "IMP"}
FIELDS = {
    "id": ("id", "job"),
    "key": ("key", "main/1"),
    "prefix": ("prefix", "IMP"),
    "phase": ("phase", "held"),
    "reason": ("reason", '{"looks": "like JSON"} é'),
    "since": ("since", 1799421917.1234567),
    "epoch": ("claim.epoch", 3),
    "claim_key": ("claim.comment_key", "123"),
    "won": ("claim.is_won", True),
    "active_since": ("claim.active_since", 1799421918.2345679),
    "noted": ("claim.posted_state", "On hold."),
    "noted_at": ("claim.posted_at", 1799421919.3456788),
    "question": ("claim.question_key", "question-key"),
    "asked": ("claim.question", QUESTION),
    "hold_key": ("claim.hold_key", "hold-key"),
    "inherited": ("claim.is_inherited", True),
    "brief": ("attempt.item_text", ["Title", "Body\n"]),
    "serial": ("attempt.run_serial", 5),
    "attempts": ("attempt.failed_count", 2),
    "failures": ("attempt.failures", [{"kind": "error", "message": "m", "signature": "s", "tier": 0, "model": None}]),
    "pardoned": ("attempt.refunded_signature", "signature"),
    "postponements": ("attempt.postponement_count", 4),
    "retry_at": ("attempt.retry_at", 1799421920.4567893),
    "session": ("attempt.session", {"id": "session", "usd": 0.1234567890123456, "context": 9}),
    "outcome": ("attempt.outcome", {"type": "Finished", "summary": "Done.", "answers": ["7"]}),
    "feedback": ("attempt.feedback", "A check failed."),
    "merge_base": ("attempt.needs_base_merge", True),
    "answer": ("attempt.answer", {"question": QUESTION, "text": "a", "who": "pat", "confirmed": True}),
    "decisions": ("attempt.decision_files", {"which.md": "# Which?"}),
    "assumptions": ("attempt.assumptions", ["one", "two"]),
    "verified": ("delivery.is_verified", True),
    "changed": ("delivery.has_changes", True),
    "head": ("delivery.head", "abc"),
    "pull_head": ("delivery.pull_head", "def"),
    "delivered": ("delivery.delivered", {"pull": "12", "review": True}),
    "pull": ("delivery.pull_id", "12"),
    "pull_url": ("delivery.pull_url", "https://example.org/pulls/12"),
    "pull_write": ("delivery.pull_write_key", "pull-key"),
    "reviews_after": ("delivery.reviews_after", 1799421921.5678902),
    "handled": ("delivery.handled_problems", ["0a1b"]),
}
"""The new path and a value of each field of schema 1. The one other field, `spend`, moves to the item's account."""


def write_schema_1_job(path, document):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        apply_migrations(connection, list_migrations()[:1])
        connection.execute("INSERT INTO jobs VALUES ('main/1', '', ?)", (json.dumps(document),))


def read_job(path):
    with open_read_only(path) as connection:
        return Store(InProcessDatabase(connection)).jobs.get("main/1")


def test_every_field_is_migrated_and_reading_leaves_the_file_unchanged(tmp_path):
    write_schema_1_job(path := tmp_path / "state.db", {name: value for name, (_, value) in FIELDS.items()})
    content = path.read_bytes()
    assert find_corruption(path) is None
    job = read_job(path)
    for name, (new_path, expected) in FIELDS.items():
        assert json.loads(msgspec.json.encode(attrgetter(new_path)(job))) == expected, name
    assert path.read_bytes() == content


def test_omitted_fields_keep_their_defaults(tmp_path):
    write_schema_1_job(tmp_path / "state.db", HEAD)
    assert read_job(tmp_path / "state.db") == Job(**HEAD)


@pytest.mark.parametrize("field", [{"epoch": "one"}, {"outcome": {"type": "Unknown"}}, {"won": 1}, {"noted_at": "now"}])
def test_a_field_of_the_wrong_type_is_reported_as_corruption(tmp_path, field):
    write_schema_1_job(tmp_path / "state.db", HEAD | field)
    assert find_corruption(tmp_path / "state.db")
