"""Messages that the ACP SDK's schema rejects, and the order and rate at which messages are handled."""

import asyncio

import anyio
import pytest
from anyio.lowlevel import checkpoint

from runtime.domain.errors import AgentError
from runtime.domain.ports.executor import SavedSession, TurnEnd
from tests.support import scripted_agent as step
from tests.support.executors import RecordingAgentListener
from tests.support.scripted_agent import ScriptedAgent, make_update

pytestmark = pytest.mark.anyio


def make_chunk(text):
    return make_update("agent_message_chunk", content={"type": "text", "text": text})


def make_cost(usd):
    return make_update("usage_update", used=0, size=1000, cost={"amount": usd, "currency": "USD"})


@pytest.mark.parametrize(
    "fields",
    [
        {"cost": {"amount": 2}},
        {"used": None, "size": None, "cost": {"amount": 2, "currency": "usd"}},
        {"used": 0, "size": 0.5, "cost": {"amount": 2, "currency": "USD"}, "unknown": 1},
    ],
)
async def test_cost_is_counted_without_the_other_required_fields(run_turn, listener, fields):
    await run_turn(step.send_update("usage_update", **fields))
    assert listener.usd == 2


@pytest.mark.parametrize("amount", ["NaN", "Infinity"])
async def test_a_cost_that_is_not_finite_is_ignored(run_turn, listener, amount):
    await run_turn(step.send_lines(make_cost(1), make_cost(amount), make_cost(3)))
    assert listener.usd == 3


async def test_half_of_a_surrogate_pair_does_not_lose_its_message(run_turn):
    assert (await run_turn(step.send_lines(make_chunk("\U0001f600 cut \ud83d")))).text == "\U0001f600 cut ?"
    with pytest.raises(AgentError, match=r"bad \?"):
        await run_turn(step.return_error("bad \ud83d"))


@pytest.mark.parametrize("stop_reason", ["unknown_reason", None])
async def test_an_unknown_stop_reason_ends_the_turn_and_keeps_its_usage(run_turn, listener, stop_reason):
    usage = {"inputTokens": 100, "outputTokens": 20, "cachedReadTokens": 400, "cachedWriteTokens": 3}
    assert await run_turn(step.send_text("Done"), step.end_turn(stop_reason, usage=usage)) == TurnEnd("ended", "Done")
    assert listener.tokens == 123


async def test_a_tool_call_needs_no_title_and_can_be_cancelled(run_turn, listener):
    await run_turn(
        step.send_update("tool_call", toolCallId="a", kind="read"),
        step.send_update("tool_call_update", toolCallId="a", status="cancelled"),
        step.send_update("tool_call", toolCallId="b", kind="unknown_kind"),
    )
    assert (listener.get_text("tool"), listener.tool_call_counts) == ("readtool", [0, 1, 0, 1, 0])


async def test_a_permission_option_of_an_unknown_kind_is_skipped(run_turn, agent):
    await run_turn(step.request_permission("allow_session", "allow_once"))
    assert [event["optionId"] for event in agent.list_events(event="permission")] == ["option-allow_once"]


async def test_session_options_need_no_display_fields(executor_harness, listener, tmp_path):
    model_option = {"id": "llm", "category": "model", "options": [{"value": "a"}, {"options": [{"value": "b"}]}]}
    session = {"sessionId": "1", "configOptions": [model_option], "modes": {"availableModes": [{"id": "bold"}]}}
    results = {"session/new": session, "session/set_config_option": None, "session/prompt": None}
    agent = ScriptedAgent(tmp_path / "agent", results=results)
    async with executor_harness.open(agent.build_executor_table(mode="bold"), listener, model="b") as session:
        assert await session.prompt("Go") == TurnEnd("ended")
    assert [(prompt["mode"], prompt["llm"]) for prompt in agent.list_prompts()] == [("bold", "b")]


async def test_unknown_notifications_count_as_activity_and_log_nothing(run_turn, listener, monkeypatch, caplog):
    reports = []
    monkeypatch.setattr(listener, "busy", reports.append)
    messages = [make_update("unknown_kind"), {"method": "unknown/method"}, {"method": "session/update", "params": 1}]
    assert await run_turn(step.send_lines(*messages), step.send_text("Done")) == TurnEnd("ended", "Done")
    assert (reports, caplog.messages) == ([0, 0, 0], [])


async def test_history_that_follows_the_load_response_is_ignored(executor_harness, listener, tmp_path):
    history = [make_chunk("Old")] * 15  # With the response, less than PIPE_BUF, so the write is atomic.
    agent = ScriptedAgent(tmp_path / "agent", resume="load", after_response={"session/load": history})
    agent.set_plan("*", [step.send_text("New")])
    async with executor_harness.open(agent.build_executor_table(), listener, resume=SavedSession("old")) as session:
        await session.prompt("Go")
    assert listener.get_text("message") == "New"


async def test_cost_that_follows_the_prompt_response_belongs_to_the_turn(executor_harness, listener, tmp_path):
    costs = [make_cost(usd) for usd in range(1, 16)]
    agent = ScriptedAgent(tmp_path / "agent", after_response={"session/prompt": costs})
    async with executor_harness.open(agent.build_executor_table(), listener) as session:
        await session.prompt("Go")
        assert listener.usd == 15


async def test_updates_are_handled_in_order_before_the_turn_ends(run_turn):
    texts = [f"{index}," for index in range(2000)]
    assert (await run_turn(step.send_lines(*map(make_chunk, texts)))).text == "".join(texts)


@pytest.mark.parametrize("line", [make_chunk("x"), "{not JSON"], ids=["updates", "text"])
async def test_a_flood_of_lines_neither_blocks_the_event_loop_nor_accumulates_tasks(run_turn, listener, line):
    line_counts, task_counts = set(), set()

    async def sample_progress():
        while True:
            line_counts.add(len(listener.transcript))
            task_counts.add(len(asyncio.all_tasks()))
            await checkpoint()

    initial_task_count = len(asyncio.all_tasks())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sample_progress)
        await run_turn(step.send_lines(line, repeat=3000))
        tasks.cancel_scope.cancel()
    assert line_counts == set(range(3001))
    assert max(task_counts) < initial_task_count + 20


async def test_consecutive_lines_of_text_reach_the_listener_together(run_turn, listener):
    await run_turn(step.send_lines("y", repeat=20_000), step.send_text("end"))
    assert listener.get_text("stderr") == "y\n" * 20_000
    assert len(listener.transcript) < 10_000


async def test_an_error_in_the_listener_fails_the_turn(executor_harness, agent):
    class FailingListener(RecordingAgentListener):
        def spent(self, usd=0, tokens=0):
            raise RuntimeError("cannot record usage")

    agent.set_plan("*", [step.report_usage(1)])
    with pytest.raises(RuntimeError, match="cannot record usage"):
        async with executor_harness.open(agent.build_executor_table(), FailingListener()) as session:
            await session.prompt("Go")
