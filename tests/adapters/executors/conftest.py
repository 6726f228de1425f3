import pytest

from tests.support.executors import RecordingAgentListener, open_executor_harness
from tests.support.scripted_agent import ScriptedAgent


@pytest.fixture
async def executor_harness(tmp_path):
    async with open_executor_harness(tmp_path) as executor_harness:
        yield executor_harness


@pytest.fixture
def listener():
    return RecordingAgentListener()


@pytest.fixture
def agent(tmp_path):
    return ScriptedAgent(tmp_path / "agent")


@pytest.fixture
def run_turn(executor_harness, agent, listener):
    async def run_turn(*steps, **run):
        agent.set_plan("*", steps)
        async with executor_harness.open(agent.build_executor_table(), listener, **run) as agent_session:
            return await agent_session.prompt("Go")

    return run_turn
