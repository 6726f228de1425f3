import json

import anyio
import pytest

from adapters.executors.command import MAX_SUMMARY_LENGTH
from runtime.domain.errors import AgentError
from runtime.domain.ports.executor import TurnEnd
from tests.support import components
from tests.support.executors import wait_until

pytestmark = pytest.mark.anyio


def build_script_table(text, *arguments, sandbox="none"):
    return {"kind": "command", "sandbox": sandbox, "command": ["sh", "-c", text, *arguments]}


async def test_each_turn_is_a_process_that_reads_the_prompt(executor_harness, listener):
    async with executor_harness.open(
        build_script_table('cat; echo " $0 $BOARDMATE_MODEL"', "-m={model}"), listener, model="big"
    ) as agent_session:
        assert await agent_session.prompt("Grüße $HOME") == TurnEnd("finished", "Grüße $HOME -m=big big")
        assert await agent_session.prompt("Again") == TurnEnd("finished", "Again -m=big big")
        assert not agent_session.remembers


async def test_a_model_placeholder_needs_models(executor_harness, listener):
    with pytest.raises(AgentError, match="`models` is empty"):
        async with executor_harness.open(build_script_table("true", "{model}"), listener):
            pass


async def test_a_failure_gives_the_code_and_stderr(executor_harness, listener):
    with pytest.raises(AgentError, match="exited with code 5: broken"):
        async with executor_harness.open(
            build_script_table("echo fine; echo broken >&2; exit 5"), listener
        ) as agent_session:
            await agent_session.prompt("Go")


async def test_an_unread_prompt_and_a_flood_of_output_are_bounded(executor_harness, listener):
    async with executor_harness.open(
        build_script_table("yes | head -c 3000000; printf end"), listener
    ) as agent_session:
        end = await agent_session.prompt("x" * 10**6)
    assert (end.text[0], end.text[-3:], len(end.text) <= MAX_SUMMARY_LENGTH + 1) == ("…", "end", True)


async def test_a_background_child_does_not_block_the_turn(executor_harness, listener):
    async with executor_harness.open(build_script_table("sleep 600 & echo done"), listener) as agent_session:
        assert await agent_session.prompt("Go") == TurnEnd("finished", "done")


async def test_an_interrupt_kills_it(executor_harness, listener):
    async def interrupt_turn():
        await wait_until(lambda: listener.get_text("message"))
        await agent_session.interrupt()

    async with (
        executor_harness.open(build_script_table("echo working; sleep 600"), listener) as agent_session,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(interrupt_turn)
        assert await agent_session.prompt("Go") == TurnEnd("interrupted")
    assert listener.tool_call_counts == [0, 1, 0]


@pytest.mark.parametrize("sandbox", ["none", "bubblewrap"])
async def test_it_has_boardmate_on_its_path_whatever_else_is_there(executor_harness, listener, sandbox):
    if sandbox != "none":
        components.find_program("bwrap")
    table = build_script_table("boardmate tool finish --summary 'Grüße 42'", sandbox=sandbox) | {
        "set_env": {"PATH": "/usr/bin:/bin"}
    }
    async with executor_harness.open(table, listener) as agent_session:
        assert json.loads((await agent_session.prompt("Go")).text) == {"echo": {"summary": "Grüße 42"}}


async def test_a_program_is_found_even_if_the_shell_has_its_own_of_that_name(executor_harness, listener):
    table = {"kind": "command", "sandbox": "none", "command": ["echo", "Hello"]}
    await executor_harness.create_executor(table).check()
    async with executor_harness.open(table, listener) as agent_session:
        assert await agent_session.prompt("Hi") == TurnEnd("finished", "Hello")
