import anyio
import psutil
import pytest
from acp import schema

from adapters.executors.acp import session, transport
from runtime.domain.errors import (
    AgentError,
    AgentRateLimited,
    InterruptIgnored,
    ProviderOutage,
    QuotaExceeded,
    SettingsError,
)
from runtime.domain.model.attachments import Image
from runtime.domain.ports.executor import SavedSession, TurnEnd
from tests.support import components
from tests.support import scripted_agent as step
from tests.support.executors import wait_until
from tests.support.scripted_agent import ScriptedAgent

pytestmark = pytest.mark.anyio


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_turn_reaches_the_tools_and_ends_with_the_last_message(run_turn, executor_harness, agent, listener):
    end = await run_turn(
        step.send_text("Looking. "),
        step.run_shell("true"),
        step.call_finish("ok"),
        step.send_text("All "),
        step.send_text("done ✓"),
    )
    assert end == TurnEnd("ended", "All done ✓")
    assert executor_harness.host.calls == [("finish", {"summary": "ok"})]
    assert agent.list_events(event="session")[0]["server"]["name"] == "boardmate"
    assert (listener.get_text("message"), listener.get_text("tool")) == ("Looking. All done ✓", "true")
    assert listener.saved.id == agent.list_prompts()[0]["session"]


async def test_it_works_in_the_sandbox(executor_harness, listener, tmp_path):
    components.find_program("bwrap")
    agent = ScriptedAgent(tmp_path / "agent", log_directory=tmp_path / "state")
    agent.set_plan("7", [step.write_file("docs/{item}.txt", "hi"), step.call_finish()])
    await executor_harness.create_executor(agent.build_executor_table("bubblewrap")).check()
    async with executor_harness.open(agent.build_executor_table("bubblewrap"), listener) as agent_session:
        await agent_session.prompt("Go")
    assert (executor_harness.workspace / "docs/7.txt").read_text() == "hi"
    assert agent.list_tool_results() == [{"echo": {"summary": "Done."}}]


@pytest.mark.parametrize(
    ("resume", "method"),
    [("resume", "session/resume"), ("load", "session/load"), ("lost", "session/new"), (None, "session/new")],
)
async def test_it_resumes_with_the_preferred_supported_method(executor_harness, listener, tmp_path, resume, method):
    agent = ScriptedAgent(tmp_path / "agent", resume=resume)
    agent.set_plan("*", [step.report_usage(3)])
    resumed = method != "session/new"
    async with executor_harness.open(
        agent.build_executor_table(), listener, resume=SavedSession("old", 2)
    ) as agent_session:
        assert agent_session.remembers == resumed
        assert (await agent_session.prompt("Go")).text == ""
        assert agent_session.remembers
    assert [event["method"] for event in agent.list_events(event="session")] == [method]
    assert listener.get_text("message") == ""
    assert (listener.saved.id == "old", listener.saved.usd, listener.usd) == (resumed, 3, 1 if resumed else 3)


@pytest.mark.parametrize("config_options", [True, False])
async def test_mode_and_model_are_set_again_and_checked(executor_harness, listener, tmp_path, config_options):
    agent = ScriptedAgent(tmp_path / "agent", config_options=config_options)
    async with executor_harness.open(
        agent.build_executor_table(mode="bold"), listener, model="large", resume=SavedSession("old")
    ) as agent_session:
        await agent_session.prompt("Go")
    assert [(prompt["mode"], prompt["model"]) for prompt in agent.list_prompts()] == [("bold", "large")]
    with pytest.raises(AgentError, match="no model 'huge'; it offers small, medium, large"):
        async with executor_harness.open(agent.build_executor_table(), listener, model="huge"):
            pass
    with pytest.raises(AgentError, match="no mode 'wild'; it offers careful, bold"):
        async with executor_harness.open(agent.build_executor_table(mode="wild"), listener):
            pass


async def test_each_request_has_the_form_that_the_sdk_gives_it(executor_harness, listener, tmp_path, monkeypatch):
    async def record_message(self, message):
        sent[message["method"]] = message["params"]
        await send(self, message)

    sent, send = {}, transport.ProcessTransport.send
    monkeypatch.setattr(transport.ProcessTransport, "send", record_message)
    for config in ({}, {"effort": "high"}):
        agent = ScriptedAgent(tmp_path / f"agent{len(config)}", resume="lost", config_options=bool(config))
        table = agent.build_executor_table(mode="bold", config=config)
        async with executor_harness.open(table, listener, resume=SavedSession("old")) as agent_session:
            await agent_session.prompt_with_images("Go", [Image(media_type="image/png", content=b"image")])
    models = {
        "initialize": schema.InitializeRequest,
        "session/resume": schema.ResumeSessionRequest,
        "session/load": schema.LoadSessionRequest,
        "session/new": schema.NewSessionRequest,
        "session/set_mode": schema.SetSessionModeRequest,
        "session/set_config_option": schema.SetSessionConfigOptionSelectRequest,
        "session/prompt": schema.PromptRequest,
    }
    assert sent == {
        method: model.model_validate(sent[method], by_name=False).model_dump(by_alias=True, exclude_unset=True)
        for method, model in models.items()
    }


async def test_other_session_options_are_set(executor_harness, agent, listener):
    async with executor_harness.open(agent.build_executor_table(config={"effort": "high"}), listener) as agent_session:
        await agent_session.prompt("Go")
    assert agent.list_prompts()[0]["effort"] == "high"


async def test_permission_is_chosen_by_kind(run_turn, agent):
    option_kinds = [("reject_once", "allow_always", "allow_once"), ("reject_once", "allow_always"), ("reject_once",)]
    await run_turn(*(step.request_permission(*kinds) for kinds in option_kinds))
    chosen = [event.get("optionId") for event in agent.list_events(event="permission")]
    assert chosen == ["option-allow_once", "option-allow_always", None]


async def test_a_total_that_resets_is_counted_in_full(run_turn, listener):
    await run_turn(step.report_usage(1), step.report_usage(1), step.report_usage(2.5), resume=SavedSession("old", 10))
    assert (listener.usd, listener.saved.usd) == (2.5, 2.5)


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        ({"inputTokens": 1000, "outputTokens": 50, "cachedReadTokens": 400, "totalTokens": 1450}, 1050),
        ({"inputTokens": 1400, "outputTokens": 50, "cachedReadTokens": 400, "totalTokens": 1450}, 1050),
        ({"inputTokens": 1000, "outputTokens": 50}, 1050),
        (None, 0),
    ],
)
async def test_tokens_exclude_cache_reads(run_turn, listener, usage, tokens):
    await run_turn(step.end_turn(usage=usage))
    assert listener.tokens == tokens


@pytest.mark.parametrize(("reported", "counted"), [(9000, 9000), (100, 3500)])
async def test_a_growing_context_is_a_lower_bound_for_tokens(run_turn, listener, reported, counted):
    updates = [step.send_update("usage_update", used=used, size=10**5) for used in (6000, 8000, 1000, 1500)]
    await run_turn(*updates, step.report_usage(tokens=reported), resume=SavedSession("old", context=5000))
    assert (listener.tokens, listener.saved.context) == (counted, 1500)


async def test_open_tool_calls_are_counted_and_end_with_the_turn(run_turn, listener):
    await run_turn(
        step.send_update("tool_call", toolCallId="a", title="A"),
        step.send_update("tool_call", toolCallId="b", title="B", status="in_progress"),
        step.send_update("tool_call", toolCallId="c", title="C", status="completed"),
        step.send_update("tool_call_update", toolCallId="a", status="failed"),
        step.send_update("tool_call_update", toolCallId="a", title="A late title"),
    )
    assert listener.tool_call_counts == [0, 1, 2, 1, 0]


async def test_an_interrupt_ends_the_turn_and_keeps_the_session(executor_harness, agent, listener):
    agent.set_plan("*", [step.sleep_until_cancelled()], [step.send_text("Next")])
    async with (
        executor_harness.open(agent.build_executor_table(), listener) as agent_session,
        anyio.create_task_group() as tasks,
    ):
        await agent_session.interrupt()
        tasks.start_soon(interrupt_when, agent.list_prompts, agent_session)
        assert (await agent_session.prompt("One")).reason == "interrupted"
        assert await agent_session.prompt("Two") == TurnEnd("ended", "Next")


async def interrupt_when(condition, agent_session):
    await wait_until(condition)
    await agent_session.interrupt()


async def test_an_agent_that_ignores_an_interrupt_is_killed(executor_harness, agent, listener, monkeypatch):
    for name in ("INTERRUPT_TIMEOUT", "USAGE_TIMEOUT", "EXIT_TIMEOUT"):
        monkeypatch.setattr(session, name, 0.1)
    agent.set_plan("*", [step.ignore_cancellation()])
    async with (
        executor_harness.open(agent.build_executor_table(), listener) as agent_session,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(interrupt_when, agent.list_prompts, agent_session)
        for text in ("One", "Two"):
            with pytest.raises(InterruptIgnored):
                await agent_session.prompt(text)
    assert has_exited(agent.list_prompts()[0]["pid"])


async def test_a_cancelled_run_counts_its_tokens_and_lets_the_agent_save(
    executor_harness, listener, tmp_path, monkeypatch
):
    for name in ("USAGE_TIMEOUT", "EXIT_TIMEOUT"):
        monkeypatch.setattr(session, name, 600)  # Neither timeout is reached.
    agent = ScriptedAgent(tmp_path / "agent", exit_delay=0.2)
    agent.set_plan("*", [step.report_usage(tokens=70), step.sleep_until_cancelled()])

    async def run_prompt():
        async with executor_harness.open(agent.build_executor_table(), listener) as agent_session:
            await agent_session.prompt("Go")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_prompt)
        await wait_until(agent.list_prompts)
        tasks.cancel_scope.cancel()
    assert [event["event"] for event in agent.list_events()][-2:] == ["cancelled", "exit"]
    assert listener.tokens == 70


@pytest.mark.parametrize(
    ("steps", "error_class", "expected_message"),
    [
        ([step.return_error("API Error: 400 Bad request")], AgentError, "400 Bad request"),
        ([step.return_error("Error in line 429 of the file")], AgentError, "line 429"),
        ([step.return_error("Authentication required", -32000)], AgentError, "not logged in"),
        ([step.end_turn("refusal")], AgentError, "refused"),
        ([step.end_turn(7)], AgentError, "not valid ACP"),
        ([step.return_error("Rate limit reached")], AgentRateLimited, "Rate limit"),
        ([step.return_error("API Error: 529")], ProviderOutage, "529"),
        ([step.return_error("Later", -32003)], QuotaExceeded, "Later"),
        ([step.return_error("Later", 429)], AgentRateLimited, "Later"),
        ([step.exit_process(3, "out of cheese")], AgentError, "exited with code 3: out of cheese"),
        ([step.spawn_daemon(), step.exit_process(4, "pipes still open")], AgentError, "code 4: pipes still open"),
    ],
)
async def test_failures_name_their_cause(run_turn, steps, error_class, expected_message):
    with pytest.raises(AgentError, match=expected_message) as caught:
        await run_turn(*steps)
    assert type(caught.value) is error_class


async def test_a_failure_that_codex_ends_normally_is_an_error(run_turn):
    failed = step.send_update("session_info_update", _meta={"codex": {"threadStatus": {"type": "systemError"}}})
    with pytest.raises(AgentRateLimited):
        await run_turn(failed, step.send_text("exceeded retry limit, last status: 429 Too Many Requests"))


async def test_noise_and_unknown_updates_are_tolerated(run_turn, listener):
    unknown_updates = [step.send_update("from_the_future", content=[1]), step.send_update("tool_call", toolCallId=5)]
    end = await run_turn(
        step.write_non_json(10**6, "stderr"), step.write_non_json(5), *unknown_updates, step.send_text("y" * 300_000)
    )
    assert end.text == "y" * 300_000
    assert listener.get_text("stderr").count("x") > 800_000


async def test_an_oversized_line_is_refused(run_turn, monkeypatch):
    monkeypatch.setattr(transport, "MAX_LINE_BYTES", 2**20)
    monkeypatch.setattr(session, "EXIT_TIMEOUT", 0.1)
    monkeypatch.setattr(session, "USAGE_TIMEOUT", 0.1)
    with pytest.raises(AgentError, match="line of more than 1 MB"):
        await run_turn(step.write_non_json(2**22))


async def test_a_program_that_is_not_an_acp_agent_is_reported(executor_harness, listener, monkeypatch):
    table = {"kind": "acp", "sandbox": "none"}
    with pytest.raises(AgentError, match="code 2: usage: x"):
        async with executor_harness.open(table | {"command": ["sh", "-c", "echo usage: x >&2; exit 2"]}, listener):
            pass
    monkeypatch.setattr(session, "OPEN_TIMEOUT", 0.1)
    with pytest.raises(AgentError, match="opened no ACP session"):
        async with executor_harness.open(table | {"command": ["sh", "-c", "cat > /dev/null"]}, listener):
            pass


@pytest.mark.parametrize("sandbox", ["none", "bubblewrap"])
@pytest.mark.parametrize("kind", ["acp", "command"])
async def test_start_up_finds_the_program_as_the_agent_will(executor_harness, kind, sandbox):
    if sandbox != "none":
        components.find_program("bwrap")
    script = executor_harness.directory / "my agent"
    script.write_text("#!/bin/sh\n")
    script.chmod(0o755)
    await executor_harness.create_executor({"kind": kind, "sandbox": sandbox, "command": ["./my agent"]}).check()
    with pytest.raises(SettingsError, match=r"executors\.test\.command names no-such-agent"):
        await executor_harness.create_executor({"kind": kind, "sandbox": sandbox, "command": ["no-such-agent"]}).check()
