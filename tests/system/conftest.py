import pytest

from tests.support.scripted_agent import ScriptedAgent


def pytest_itemcollected(item):
    """Raise the default timeout: these tests wait for many processes, which run much slower under load."""
    if not item.get_closest_marker("timeout"):
        item.add_marker(pytest.mark.timeout(400))


@pytest.fixture
def agent(tmp_path):
    return ScriptedAgent(tmp_path / "agent")
