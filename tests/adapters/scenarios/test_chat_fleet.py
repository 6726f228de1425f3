"""A whole fleet on each chat: forwarded text and files in a run, and a plan after a lost state directory."""

import anyio
import pytest

from runtime.testing.scripted import Script, Turn
from tests.adapters.scenarios.drivers import CHATS
from tests.adapters.scenarios.runner import start_fleet
from tests.protocol.agent_scripts import ask_person
from tests.protocol.plans import API, SCHEMA, propose
from tests.support.fakes.chat.harness import open_chat_harness

pytestmark = pytest.mark.anyio


@pytest.fixture(params=CHATS)
def chat(request, monkeypatch):
    with open_chat_harness(request.param, monkeypatch) as chat:
        chat.skip_schema()
        chat.driver.tracker |= {"app_token": ""} if request.param == "slack" else {"gateway": False}
        yield chat


async def test_a_run_gets_forwarded_text_and_files_and_a_forward_answers_nothing(chat, tmp_path):
    driver, fake, script = chat.driver, chat.fake, Script()
    report, forged_answer = (driver.post_message(text, author=fake.UNTRUSTED) for text in ("It is slow.", "/imp 1"))
    async with start_fleet(tmp_path, driver.tracker, script) as fleet:
        files = [fake.add_file("crash.log", b"trace")]
        item = driver.post_message(f"<@{fake.BOT}> fix this", files=files, forwards=fake.messages[report])
        script.plan(item, ask_person, Turn.finish)
        await fleet.wait_until(lambda: driver.is_parked(item))
        assert "An outsider's text" in script.turns[0].text and "> It is slow." in script.turns[0].text
        assert "-crash.log" in script.turns[0].text and len(fake.downloads) == 1
        driver.post_message("", item, forwards=fake.messages[forged_answer])
        await fleet.wait_until_idle()
        assert driver.is_parked(item) and len(script.turns) == 1
        driver.add_comment(item, "2")
        await fleet.wait_until(lambda: driver.is_done(item))
    assert "answered:\n```\nRabbitMQ\n```" in script.turns[1].text and "> /imp 1" in script.turns[1].text


async def test_an_unrecorded_closed_step_is_not_created_again_after_a_lost_state_directory(chat, tmp_path, monkeypatch):
    driver, script = chat.driver, Script()

    def list_steps():
        return [message for message in chat.fake.channels[chat.fake.WORK] if message.text.startswith(SCHEMA["title"])]

    with monkeypatch.context() as patch, anyio.CancelScope() as crash_scope:
        patch.setattr("actors.worker.plan_children.store_progress", lambda *_: None)
        patch.setattr("actors.worker.plan_children.publish_progress", lambda _: anyio.sleep_forever())
        async with start_fleet(tmp_path / "first", driver.tracker, script) as fleet:
            parent = driver.offer_item("Add accounts")
            script.plan(parent, propose([SCHEMA, API]))
            await fleet.wait_until(lambda: driver.is_parked(parent))
            driver.add_comment(parent, "1")
            (step,) = await fleet.wait_until(list_steps)
            driver.add_comment(step.id, "!cancel")
            await fleet.wait_until(lambda: step.reactions)
            crash_scope.cancel()
            await anyio.sleep_forever()
    async with start_fleet(tmp_path / "second", driver.tracker, script) as fleet:
        await fleet.wait_until(lambda: len(list_steps()) > 1 or "not planned" in "".join(driver.list_comments(parent)))
    assert list_steps() == [step]
