"""Which comments a reply answers, and the reply state of each agent."""

import anyio
import pytest

from runtime.domain.model.comments import ReplyState
from runtime.domain.ports.executor import TurnEnd
from runtime.testing import scripted
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, fail_with, finish_turn, has_running_turns


def get_new_comments(turn):
    return turn.text.partition("# New comments to act on")[2]


async def finish_slowly(turn):
    await turn.work(100)
    await turn.finish()


@virtual
async def test_a_comment_that_a_reply_saw_only_as_history_gets_its_own_reply(harness):
    harness.script.plan("*", finish_slowly)
    item = harness.board.create("A question").id
    old = harness.board.say(item, "/imp the old question")
    await anyio.sleep(10)
    member = await harness.start()
    harness.board.say(item, "/imp the new question")
    (first,) = await harness.until(has_running_turns(harness))
    assert "old question" in first.text and "old question" not in get_new_comments(first)
    board = member.fleet.boards["main"]
    board.inbox.requeue_comment(item, board.mirror.get_note(item, old.id), "IMP")  # as when a response is dropped
    await harness.until(lambda: len(harness.said(item, "Finished")) == 2)
    assert "old question" in get_new_comments(harness.script.turns[1])


@pytest.mark.parametrize("is_claimed", [False, True])
@virtual
async def test_comments_beyond_one_batch_are_all_given_to_an_agent_without_a_session(harness, monkeypatch, is_claimed):
    async def prompt_as_command(session, text):
        prompts.append(text)
        return TurnEnd("finished", "Done.")

    prompts = []
    monkeypatch.setattr(scripted._Session, "prompt", prompt_as_command)
    await harness.start()
    item = harness.offer() if is_claimed else harness.board.create("Questions").id
    for index in range(25):
        harness.board.say(item, f"/imp question {index}.")
    await harness.until(are_done(harness, item) if is_claimed else lambda: len(prompts) == 2)
    await anyio.sleep(100)
    given = "".join(prompt.partition("# New comments to act on")[2] for prompt in prompts)
    assert len(prompts) == 2 and all(f"question {index}." in given for index in range(25))


@virtual
async def test_an_agent_replies_after_another_has_given_up_on_the_same_comment(harness):
    async def fail_until_imp_gives_up(turn):
        while not harness.said(item, "could not answer"):
            await turn.work(60)
        await fail_with("once")(turn)

    harness.script.plan("*", finish_turn)
    harness.script.plan("IMP", fail_with("no luck"))
    harness.script.plan(
        "REV", lambda turn: (finish_turn if get_turn_count("REV") > 1 else fail_until_imp_gives_up)(turn)
    )

    def get_turn_count(prefix):
        return sum(turn.prefix == prefix for turn in harness.script.turns)

    await harness.start(agents=["IMP", "REV"])
    item = harness.board.create("A proposal").id
    harness.board.say(item, "/imp /rev what do you think?")
    (reply,) = await harness.until(lambda: harness.said(item, "Finished"), within=20_000)
    assert "/rev" in reply.body and len(harness.said(item, "could not answer")) == 1
    assert (get_turn_count("IMP"), get_turn_count("REV")) == (8, 2)


@virtual
async def test_reply_state_stored_per_item_lasts_until_a_person_comments(harness):
    member = await harness.start()
    item = harness.board.create("A proposal").id
    member.fleet.store.reply_states.put(f"main/{item}", ReplyState(reply_failures=8, given_up=True))
    assert member.fleet.comments.get_reply_state(f"main/{item}", "IMP") == ReplyState(reply_failures=8, given_up=True)
    harness.board.say(item, "/imp try again")
    await harness.until(lambda: harness.said(item, "Finished"))
