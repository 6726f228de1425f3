"""The operator's writes count as a person's through every adapter."""

import anyio
import pytest

from runtime.control import requests
from runtime.control.handlers import handle_request
from runtime.domain.errors import BoardmateError
from runtime.testing.scripted import Script, Turn
from tests.adapters.scenarios.drivers import open_tracker_driver
from tests.adapters.scenarios.runner import start_fleet
from tests.protocol.agent_scripts import ask_person

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("kind", ["forgejo", "github", "gitlab", "linear", "jira", "local", "slack", "discord"])
async def test_add_answer_hold_and_release(kind, request, tmp_path):
    script = Script()
    script.plan("*", ask_person, lambda turn: anyio.sleep_forever(), Turn.finish)
    with open_tracker_driver(kind, request) as driver:
        async with start_fleet(tmp_path, driver.tracker, script) as instance:
            fleet = instance.fleet
            key = (await handle_request(fleet, requests.Add("Pick a queue"))).key
            name = instance.board.mirror.item(key.partition("/")[2]).identifier
            await instance.wait_until(lambda: driver.is_parked(name))
            await handle_request(fleet, requests.Answer(name, "2"))
            await instance.wait_until(lambda: len(script.turns) == 2)
            assert "RabbitMQ" in script.turns[1].text
            await handle_request(fleet, requests.Hold(name))
            await instance.wait_until(lambda: not script.turns[1].running)
            await handle_request(fleet, requests.Release(name))
            await instance.wait_until(lambda: driver.is_done(name))
            await instance.board.read(key.partition("/")[2])
            person_comments = [
                comment
                for comment in (await handle_request(fleet, requests.GetItem(key))).comments
                if comment.source == "person"
            ]
            assert [(comment.author, comment.text) for comment in person_comments] == [("operator", "2")]


async def test_local_item_is_edited_and_moved_without_an_agent_signature(tmp_path):
    file = tmp_path / "board" / "BOARD-2.md"
    async with start_fleet(tmp_path, {"kind": "local"}, Script()) as instance:
        fleet = instance.fleet
        await instance.wait_until(lambda: fleet.leadership.is_owner("IMP"))
        await handle_request(fleet, requests.Add("First", "Old text", ("a",), offer=False))
        await handle_request(fleet, requests.Comment("board-2", "A remark"))
        assert "### operator, " in file.read_text() and "🤖" not in file.read_text()
        await handle_request(fleet, requests.Edit("BOARD-2", "Second", "New text", "Old text", ("b",), ("a",)))
        await handle_request(fleet, requests.Move("BOARD-2", "started"))
        view = await handle_request(fleet, requests.GetItem("BOARD-2"))
        assert (view.item.title, view.body, view.item.labels) == ("Second", "New text", ("b",))
        assert (view.item.tracker_state, [comment.text for comment in view.comments]) == ("In Progress", ["A remark"])
        with pytest.raises(BoardmateError, match="has changed since"):
            await handle_request(fleet, requests.Edit("BOARD-2", body="Stale", was="Old text"))
        file.write_text(file.read_text().replace("New text", "New text <!-- keep me -->"))
        with pytest.raises(BoardmateError, match="hidden comments"):
            await handle_request(fleet, requests.Edit("BOARD-2", body="Lossy"))
        assert "keep me" in file.read_text()
