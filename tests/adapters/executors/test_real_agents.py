"""Real agent programs with their presets, in the sandbox, against a scripted model."""

import json
import shutil
from pathlib import Path

import anyio
import pytest

from runtime.domain.errors import AgentError, AgentRateLimited
from runtime.domain.ports.executor import TurnEnd
from runtime.settings.load import parse_settings
from tests.support import components, netns
from tests.support.executors import wait_until
from tests.support.scripted_model import (
    BASE_URL_SETTINGS,
    CACHED_TOKENS,
    INPUT_TOKENS,
    MODEL_KEY,
    OUTPUT_TOKENS,
    PRESET_DIRECTORY,
    BuiltInToolStep,
    HttpErrorStep,
    ScriptedModel,
    ShellStep,
    TextStep,
    ToolCallStep,
    WriteFileStep,
)

pytestmark = pytest.mark.anyio

OPTIONAL_AGENTS = [pytest.param(name, marks=pytest.mark.agents) for name in ("claude", "codex", "gemini")]


def build_executor_table(model, name):
    components.find_program("bwrap")
    return model.build_executor_table(name)


@pytest.mark.parametrize("name", ["opencode", "claude", "codex", "gemini"])
def test_presets_load(name, tmp_path):
    rest = '[trackers.board]\nkind = "memory"\n[agents.AUTO]\n'
    fleet = parse_settings(
        (PRESET_DIRECTORY / f"{name}.toml").read_text() + rest, tmp_path / "fleet.toml", secrets=False
    )
    assert fleet.agents["AUTO"].executor == name


@netns.private
@pytest.mark.parametrize("name", ["opencode", *OPTIONAL_AGENTS])
async def test_it_edits_runs_calls_resumes_and_is_interrupted(executor_harness, listener, name):
    work = [
        WriteFileStep(str(executor_harness.workspace / "a.txt"), "hi\n"),
        ShellStep("cp a.txt b.txt"),
        ToolCallStep("finish", {"summary": "ok"}),
    ]
    with ScriptedModel(*work, TextStep("Bye")) as model:
        table = build_executor_table(model, name)
        await executor_harness.create_executor(table).check()
        async with executor_harness.open(table, listener, model=table["models"][0]) as agent_session:
            assert await agent_session.prompt("The word is quince.") == TurnEnd("ended", "Bye")
        assert (executor_harness.workspace / "b.txt").read_text() == "hi\n"
        assert executor_harness.host.calls == [("finish", {"summary": "ok"})]
        # opencode reports one call of the four, so the size of its context is used instead.
        assert listener.tokens == (
            INPUT_TOKENS + CACHED_TOKENS if name == "opencode" else 4 * (INPUT_TOKENS + OUTPUT_TOKENS)
        )
        first_run_usd = listener.usd
        assert (first_run_usd > 0) == (name in ("opencode", "claude"))

        model.add_steps(TextStep("Again"), ShellStep("touch waiting; sleep 600"))
        async with executor_harness.open(
            table, listener, model=table["models"][1], resume=listener.saved
        ) as agent_session:
            assert agent_session.remembers
            assert await agent_session.prompt("Go on.") == TurnEnd("ended", "Again")
            assert "quince" in model.last_request_text
            assert name == "gemini" or table["models"][1].rpartition("/")[2] in model.requests[-1]["model"]
            assert listener.usd == pytest.approx(listener.saved.usd)
            assert name != "opencode" or listener.usd == pytest.approx(
                5 * (INPUT_TOKENS * 3 + OUTPUT_TOKENS * 15) / 10**6
            )

            async def interrupt_turn():
                await wait_until((executor_harness.workspace / "waiting").exists)
                await agent_session.interrupt()

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(interrupt_turn)
                assert (await agent_session.prompt("Wait.")).reason == "interrupted"
        assert listener.get_text("message").count("Bye") == 1
    if name == "opencode":  # Without ripgrep, its grep tool would always fail.
        assert ("grep" in {tool["function"]["name"] for tool in model.requests[0]["tools"]}) == bool(shutil.which("rg"))
    metered_calls = [call for call in executor_harness.traffic.calls if call.outcome == "ok"]
    assert {(call.spend.tokens, call.is_estimate) for call in metered_calls} == {(INPUT_TOKENS + OUTPUT_TOKENS, False)}
    assert {tuple(request.credentials) for request in model.billed_requests} == {(MODEL_KEY,)}


@netns.private
@pytest.mark.agents
async def test_claude_codes_web_fetch_asks_only_for_the_pages_host(executor_harness, listener):
    with ScriptedModel(BuiltInToolStep("WebFetch", {"url": "https://docs.example.invalid", "prompt": "Read"})) as model:
        async with executor_harness.open(build_executor_table(model, "claude"), listener) as agent_session:
            await agent_session.prompt("Go")
    assert {address for address, _ in executor_harness.traffic.refusals} == {"docs.example.invalid:443"}


SETTINGS_FILES = {
    "claude": (".claude/settings.json", '{"env": {"ANTHROPIC_BASE_URL": "%s"}}'),
    "gemini": (".gemini/.env", "GOOGLE_GEMINI_BASE_URL=%s"),
    "codex": (
        ".codex/config.toml",
        'model_provider = "corp"\n[model_providers.corp]\nname = "Corp"\nbase_url = "%s"\nenv_key = "OPENAI_API_KEY"',
    ),
    "opencode": (".config/opencode/opencode.json", '{"provider": {"anthropic": {"options": {"baseURL": "%s"}}}}'),
}


@netns.private
@pytest.mark.agents
@pytest.mark.parametrize("name", SETTINGS_FILES)
async def test_a_base_url_in_home_files_is_reached_through_the_gateway(executor_harness, listener, name):
    with ScriptedModel(TextStep("Bye")) as model:
        table, (file, text) = model.load_preset(name), SETTINGS_FILES[name]
        url = table["set_env"].pop(BASE_URL_SETTINGS[name][0])
        (Path.home() / file).parent.mkdir(parents=True)
        (Path.home() / file).write_text(text % url)
        table["set_env"] |= dict.fromkeys(table["env"], MODEL_KEY)
        async with executor_harness.open(
            table | {"home_files": [file]}, listener, model=table["models"][0]
        ) as agent_session:
            assert await agent_session.prompt("Go") == TurnEnd("ended", "Bye")
    assert {tuple(request.credentials) for request in model.billed_requests} == {(MODEL_KEY,)}
    assert "ok" in {call.outcome for call in executor_harness.traffic.calls}


@netns.private
@pytest.mark.agents
@pytest.mark.parametrize("name", ["opencode", "claude", "codex", "gemini"])
async def test_model_errors_are_classified(executor_harness, listener, name):
    # Gemini CLI retries after a rate limit by itself, for minutes.
    cases = [(400, "Bad request", AgentError), (429, "Rate limit reached", AgentRateLimited)]
    for status, message, error_class in cases[:1] if name == "gemini" else cases:
        with ScriptedModel(HttpErrorStep(status, message)) as model, pytest.raises(AgentError) as caught:
            table = build_executor_table(model, name)
            async with executor_harness.open(table, listener, model=table["models"][0]) as agent_session:
                await agent_session.prompt("Go")
        assert (type(caught.value), bool(model.requests)) == (error_class, True)


@netns.private
@pytest.mark.agents
async def test_opencode_is_told_to_end_a_long_turn(executor_harness, listener):
    with ScriptedModel(ShellStep("true"), ShellStep("pwd"), TextStep("So far")) as model:
        table = build_executor_table(model, "opencode")
        config = json.loads(table["set_env"]["OPENCODE_CONFIG_CONTENT"])
        config["agent"]["build"]["steps"] = 3
        table["set_env"]["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
        async with executor_harness.open(table, listener) as agent_session:
            await agent_session.prompt("Go")
    assert ["maximum steps" in json.dumps(body).lower() for body in model.requests] == [False, False, True]
