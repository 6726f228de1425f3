"""The errors that executors raise. The payloads follow the source of claude-agent-acp, codex-acp and Gemini CLI."""

import pytest
from acp import RequestError

from adapters.executors.acp.failures import translate_error
from runtime.domain.errors import (
    AgentError,
    AgentRateLimited,
    ProviderOutage,
    QuotaExceeded,
    SessionOverflow,
    SessionUnusable,
    TemporaryFailure,
)
from runtime.domain.ports.executor import SavedSession
from tests.support import scripted_agent as step
from tests.support.scripted_agent import ScriptedAgent

pytestmark = pytest.mark.anyio


def build_codex_data(info):
    return {"message": "Codex turn failed.", "codexErrorInfo": info}


@pytest.mark.parametrize(
    ("code", "message", "data", "expected"),
    [
        (-32003, "You've hit your limit", {"errorKind": "rate_limit"}, QuotaExceeded),
        (-32603, "Internal error", {"errorKind": "rate_limit"}, AgentRateLimited),
        (-32603, "Internal error", {"errorKind": "billing_error"}, QuotaExceeded),
        (-32603, "Internal error", {"errorKind": "server_error"}, ProviderOutage),
        (-32603, "Internal error: Prompt is too long", {"errorKind": "invalid_request"}, SessionOverflow),
        (-32603, "Internal error", {"errorKind": ["unknown"]}, AgentError),
        (-32603, "Internal error", build_codex_data("internalServerError"), ProviderOutage),
        (-32603, "Internal error", build_codex_data("contextWindowExceeded"), SessionOverflow),
        (-32603, "Internal error", build_codex_data("badRequest"), AgentError),
        (
            -32603,
            "Internal error",
            build_codex_data({"httpConnectionFailed": {"httpStatusCode": None}}),
            ProviderOutage,
        ),
        (-32603, "Internal error", build_codex_data({"httpConnectionFailed": {"httpStatusCode": 404}}), AgentError),
        (-32603, "", build_codex_data({"responseTooManyFailedAttempts": {"httpStatusCode": 429}}), AgentRateLimited),
        (503, "Try again later.", None, ProviderOutage),
        (500, "Internal error encountered.", None, ProviderOutage),
        (500, "Cannot read properties of undefined", None, AgentError),
        (400, "The input token count (1200000) exceeds the maximum number of tokens allowed", None, SessionOverflow),
        (-32603, "API Error: 503 Service Unavailable", None, ProviderOutage),
        (-32603, "Credit balance is too low", None, QuotaExceeded),
        (-32603, "No such file: line 503 of notes.txt", None, AgentError),
    ],
)
def test_error_response_is_translated(code, message, data, expected):
    assert type(translate_error("session/prompt", RequestError(code, message, data))) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("2027-01-15T09:00:00.000+01:00", 1_800_000_000), ("2027-01-15T08:00:00", None), ("soon", None), (7, None)],
)
def test_reset_time_is_read(text, expected):
    assert translate_error("session/prompt", RequestError(-32003, "Spent", {"resetsAt": text})).reset_at == expected


async def test_failed_codex_turn_gives_its_last_message(run_turn):
    failure = step.return_error("Internal error", data={"message": "Codex turn failed."})
    with pytest.raises(AgentError, match=r"session/prompt: The model `gpt-x` does not exist\.$"):
        await run_turn(
            step.send_text("Looking."),
            step.run_shell("true"),
            step.send_text("The model `gpt-x` does not exist.\n\n"),
            failure,
        )


async def test_stop_reason_max_tokens_is_an_overflow(run_turn):
    with pytest.raises(SessionOverflow, match="max_tokens"):
        await run_turn(step.end_turn("max_tokens"))


async def test_session_whose_restore_kills_the_agent_is_unusable(executor_harness, listener, tmp_path):
    agent = ScriptedAgent(tmp_path / "broken", resume="crash")
    with pytest.raises(SessionUnusable, match=r"session/load.*corrupt history"):
        async with executor_harness.open(agent.build_executor_table(), listener, resume=SavedSession("old")):
            pass


@pytest.mark.parametrize(("code", "expected"), [(75, TemporaryFailure), (1, AgentError)])
async def test_only_exit_code_75_is_temporary(executor_harness, listener, code, expected):
    table = {"kind": "command", "sandbox": "none", "command": ["sh", "-c", f"echo API Error: 503; exit {code}"]}
    with pytest.raises(AgentError, match=f"code {code}: API Error") as caught:
        async with executor_harness.open(table, listener) as session:
            await session.prompt("Go")
    assert type(caught.value) is expected


async def test_cut_in_stderr_leaves_no_part_of_a_key(executor_harness, listener):
    script = "printf 'key=sk-0123456789abcdef %0990d' 7 >&2; exit 1"
    with pytest.raises(AgentError, match=r"code 1: 0+7$"):
        async with executor_harness.open(
            {"kind": "command", "sandbox": "none", "command": ["sh", "-c", script]}, listener
        ) as session:
            await session.prompt("Go")
