import pytest

from tests.support.fakes.chat.harness import open_chat_harness


@pytest.fixture(params=["slack", "discord"])
def chat(request, monkeypatch):
    with open_chat_harness(request.param, monkeypatch) as chat:
        yield chat
