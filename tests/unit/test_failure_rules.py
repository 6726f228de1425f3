"""The cause of a failed run, and the waits that follow a spent quota."""

import pytest

from runtime.domain.errors import (
    AgentError,
    AgentRateLimited,
    ProviderOutage,
    QuotaExceeded,
    SessionOverflow,
    TemporaryFailure,
)
from runtime.domain.model.executors import ExecutorHealth
from runtime.domain.model.outcomes import Failed, Postponed
from runtime.domain.rules import escalation
from runtime.domain.rules.escalation import RetryState
from runtime.domain.rules.failures import MAX_RESET_DELAY, ObservedCall, classify_failure

NOW = 1_800_000_000
MAIN, SIDE = 20_000, 500
ERROR = AgentError("It failed")


def build_call(outcome, start, size=MAIN, duration=1, retry_after=None):
    started_at = NOW - 100 + start
    return ObservedCall(
        outcome=outcome,
        description="HTTP 5xx",
        retry_after=retry_after,
        size=size,
        started_at=started_at,
        ended_at=started_at + duration,
    )


CASES = {
    "no evidence": (ERROR, [], None),
    "only the agent's report": (ProviderOutage("503"), [], "outage"),
    "the last call failed": (ERROR, [build_call("ok", 0), build_call("outage", 5)], "outage"),
    "a stall after a failed call": (None, [build_call("rate-limit", 0)], "rate-limit"),
    "the gateway overrules the agent": (AgentRateLimited("429"), [build_call("quota", 0)], "quota"),
    "the latest retry counts": (ERROR, [build_call("outage", 0), build_call("quota", 5, MAIN - 1)], "quota"),
    "a retry succeeded": (None, [build_call("outage", 0), build_call("ok", 5)], None),
    "an aborted retry": (None, [build_call("outage", 0), build_call("aborted", 5)], "outage"),
    "a title arrived later": (ERROR, [build_call("outage", 0), build_call("ok", 5, SIDE)], "outage"),
    "a parallel call ended later": (ERROR, [build_call("outage", 1), build_call("ok", 0, duration=9)], "outage"),
    "only the title failed": (None, [build_call("ok", 0), build_call("rate-limit", 5, SIDE)], None),
    "a title was rejected too": (ERROR, [build_call("outage", 0), build_call("rejected", 5, SIDE)], "outage"),
    "a failure after compaction": (
        ProviderOutage("503"),
        [build_call("ok", 0), build_call("outage", 5, SIDE)],
        "outage",
    ),
    "the agent went on without a subagent": (
        None,
        [build_call("outage", 0), build_call("ok", 5, SIDE), build_call("ok", 9, SIDE)],
        None,
    ),
    "a log that says 503": (ProviderOutage("test_retry: HTTP 503"), [build_call("ok", 0)], None),
    "an invalid key": (ProviderOutage("500"), [build_call("unauthorized", 0)], None),
    "exit code 75": (TemporaryFailure("75"), [build_call("ok", 0)], "outage"),
}


@pytest.mark.parametrize(("error", "calls", "fault"), CASES.values(), ids=CASES)
def test_fault_of_a_failed_run(error, calls, fault):
    diagnosis = classify_failure(error, calls, NOW)
    assert (diagnosis.fault, diagnosis.is_session_unusable) == (fault, False)


def test_agents_error_is_used_while_a_call_is_open():
    assert classify_failure(ProviderOutage("503"), [build_call("ok", 0)], NOW, has_open_call=True).fault == "outage"


@pytest.mark.parametrize(
    ("error", "calls", "expected"),
    [
        (SessionOverflow("max_tokens"), [build_call("ok", 0)], True),
        (ERROR, [build_call("overflow", 0)], True),
        (ERROR, [build_call("rejected", 0)], True),
        (ERROR, [build_call("overflow", 0), build_call("ok", 5, SIDE), build_call("ok", 9, SIDE)], False),
    ],
)
def test_session_is_unusable_unless_the_agent_compacted_it(error, calls, expected):
    diagnosis = classify_failure(error, calls, NOW)
    assert (diagnosis.fault, diagnosis.is_session_unusable) == (None, expected)


@pytest.mark.parametrize(
    ("error", "calls", "fault", "reset_at"),
    [
        (QuotaExceeded("spent", NOW + 30), [], "rate-limit", NOW + 30),
        (AgentRateLimited("spent", NOW + 7200), [], "quota", NOW + 7200),
        (QuotaExceeded("spent", 1e300), [], "quota", None),
        (QuotaExceeded("spent", NOW + 7200), [build_call("rate-limit", 0)], "quota", NOW + 7200),
        (ERROR, [build_call("rate-limit", 0, retry_after=159)], "rate-limit", NOW + 60),
        (ERROR, [build_call("quota", 0, retry_after=float("inf"))], "quota", NOW + MAX_RESET_DELAY),
        (ERROR, [build_call("outage", 0, retry_after=10**6)], "outage", NOW + escalation.MAX_DELAY),
    ],
)
def test_reset_time_separates_a_rate_limit_from_a_quota(error, calls, fault, reset_at):
    diagnosis = classify_failure(error, calls, NOW)
    assert (diagnosis.fault, diagnosis.reset_at) == (fault, reset_at)


def test_quota_without_a_reset_time_is_tried_at_growing_intervals():
    health, now, delays = ExecutorHealth(), NOW, []
    for _ in range(6):
        health = escalation.apply_spent_quota(health, "No credit", None, now)
        assert escalation.apply_spent_quota(health, "No credit", None, now + 1) == health
        delays.append(health.probe_at - now)
        now = health.probe_at
    assert delays == [900, 1800, 2700, 3600, 3600, 3600]


def test_distant_reset_time_is_tested_early():
    health = escalation.apply_spent_quota(ExecutorHealth(), "Weekly limit", NOW + 7 * 86400, NOW)
    assert (health.probe_at, health.reset_at) == (NOW + 6 * 3600, NOW + 7 * 86400)


def test_first_executor_with_quota_is_selected_or_else_the_first_to_reset():
    late, early = (escalation.apply_spent_quota(ExecutorHealth(), "", NOW + delay, NOW) for delay in (9000, 2000))
    assert escalation.select_executor({"a": late, "b": None, "c": None}, NOW) == "b"
    assert escalation.select_executor({"a": late, "b": early}, NOW) == "b"
    assert escalation.select_executor({"a": early, "b": None}, NOW + 2000) == "a"


@pytest.mark.parametrize(
    ("state", "outcome", "exhausted_budget", "expected"),
    [
        (RetryState(2, 2), Failed("error", "It failed"), None, ("retry", None, 20)),
        (RetryState(0, 50), Postponed("No remote"), None, ("retry", None, escalation.MAX_DELAY)),
        (RetryState(0, 1, 1), Postponed("429", "rate-limit", NOW + 300), None, ("retry", None, 300)),
        (RetryState(0, 5, 5), Postponed("402", "quota", NOW + 7200), None, ("retry", None, 10)),
        (RetryState(2, 2), Failed("error", "It failed"), "item_usd", ("wait for budget", "item_usd", 0)),
        (RetryState(3, 3), Failed("error", "It failed"), "item_usd", ("give up", "3 attempts failed", 0)),
    ],
)
def test_retry_decision(state, outcome, exhausted_budget, expected):
    policy = escalation.build_retry_policy(10)
    options = {"max_attempts": 3, "exhausted_budget": exhausted_budget, "now": NOW}
    assert escalation.decide_retry(policy, state, outcome, **options) == expected
