"""The rules on required checks and on verdicts."""

import pytest

from runtime.domain.model.items import Verdict
from runtime.domain.model.mirror import Note
from runtime.domain.model.pulls import CheckResult, Checks
from runtime.domain.rules.checks import add_startup_failures, evaluate_checks, is_shared_failure
from runtime.domain.rules.merging import collect_verdicts


def build_checks(states):
    results = (CheckResult(name=name, state=state, is_triggered_by_change=name != "nightly") for name, state in states)
    return Checks("head", tuple(results))


@pytest.mark.parametrize(
    ("states", "patterns", "is_passed", "failed"),
    [
        ({}, None, False, []),
        ({}, (), True, []),
        ({"nightly": "success"}, None, False, []),
        ({"test": "success", "nightly": "failure"}, None, True, []),
        ({"test": "success", "nightly": "failure"}, ["*"], False, ["nightly"]),
        ({"test": "cancelled"}, None, False, []),
        ({"test": "success"}, ["test", "lint"], False, []),
        ({"ci / a": "success", "ci / b": "failure", "docs": "failure"}, ["ci / *"], False, ["ci / b"]),
        ({"test [linux]": "success"}, ["test [linux]"], True, []),
        ({"Test": "success"}, ["test"], False, []),
    ],
)
def test_only_required_checks_count(states, patterns, is_passed, failed):
    status = evaluate_checks(build_checks(states.items()), patterns)
    assert (status.is_passed, [check.name for check in status.failed]) == (is_passed, failed)


@pytest.mark.parametrize(
    ("base", "was_shared", "expected"),
    [
        ({"test (push)": "failure"}, False, True),
        ({"lint": "failure"}, False, False),
        ({"test (push)": "pending"}, False, False),
        ({"test (push)": "pending"}, True, True),
        ({"test (push)": "cancelled"}, True, True),
        ({"test (push)": "success", "lint": "pending"}, True, False),
        ({}, True, True),
        ({"lint": "pending"}, True, True),
        ({"lint": "success"}, True, False),
    ],
)
def test_a_failure_is_shared_until_the_base_passes_the_check(base, was_shared, expected):
    check = CheckResult(name="test (pull_request)", state="failure")
    assert is_shared_failure(check, build_checks(base.items()), was_shared=was_shared) == expected


def build_review(state, commit="head", author="ada", source="person", handle=""):
    return Note(id="1", author=author, source=source, handle=handle, position=0, verdict=Verdict(state, commit))


APPROVAL = build_review("approved")
AGENT = {"source": "agent", "handle": "rev"}


@pytest.mark.parametrize(
    ("reviews", "expected_counts"),
    [
        ([APPROVAL], (1, 0, 0)),
        ([build_review("approved", "old")], (0, 1, 0)),
        ([build_review("changes_requested", "old", "Ada"), APPROVAL], (1, 0, 0)),
        ([APPROVAL, build_review("changes_requested")], (0, 0, 1)),
        ([build_review("changes_requested", "old", "bob"), APPROVAL], (1, 0, 1)),
        ([build_review("approved", source="bot")], (0, 0, 0)),
        ([build_review("changes_requested"), build_review("approved", **AGENT)], (0, 0, 1)),
        ([APPROVAL, build_review("changes_requested", **AGENT)], (1, 0, 1)),
        ([build_review("changes_requested", "old", **AGENT), APPROVAL], (1, 0, 0)),
        ([build_review("changes_requested", author="mallory", source="outsider")], (0, 0, 0)),
    ],
)
def test_the_latest_verdict_of_each_reviewer_stands_and_only_a_person_approves(reviews, expected_counts):
    assert tuple(map(len, collect_verdicts(reviews, "head")[:3])) == expected_counts


@pytest.mark.parametrize(
    ("patterns", "expected"), [(None, ["ci.yml"]), (["lint"], []), (["test"], ["ci.yml"]), (["test", "*"], ["ci.yml"])]
)
def test_a_workflow_that_cannot_start_counts_while_a_required_check_is_missing(patterns, expected):
    failure = CheckResult(name="ci.yml", state="failure", is_startup_failure=True)
    checks = Checks("commit", (CheckResult(name="lint", state="success"), failure))
    assert [check.name for check in add_startup_failures(evaluate_checks(checks, patterns), checks).failed] == expected
