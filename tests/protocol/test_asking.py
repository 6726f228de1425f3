"""Deciding, parking, resuming and remembering."""

import anyio
import pytest

from runtime.domain.text.quotations import format_quotation
from runtime.state.memory import Decision, render_decision
from runtime.state.store.database import InProcessDatabase
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import (
    QUESTION,
    are_done,
    ask_person,
    call_tool,
    edit_file,
    finish_turn,
    has_label,
    list_claims,
)


async def wait_until_parked(harness, *then, **fields):
    item = harness.offer(**fields)
    harness.script.plan(item, ask_person, *(then or [finish_turn]))
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await anyio.sleep(5)
    return item


def read_records(member):
    return [path.read_text() for path in sorted(member.directory.glob("decisions/*.md"))]


@virtual
async def test_parking_frees_the_slot_and_an_answer_resumes_the_session(harness):
    await harness.start("concurrency = 1")
    item = await wait_until_parked(harness, assignees=["bot"])
    assert harness.board.item(item).assignees == ("reviewer",) and list_claims(harness, item)[0].state == "waiting"
    assert len(harness.said(item, "1. Redis\n2. RabbitMQ")) == 1
    await harness.until(are_done(harness, harness.offer()))
    harness.board.say(item, "2")
    await harness.until(are_done(harness, item))
    first, second = harness.script.prompts(item)
    assert first.session == second.session and "answered:\n```\nRabbitMQ\n```" in second.text
    assert harness.board.item(item).assignees == ("bot",)


@pytest.mark.parametrize("reviewer", ["reviewer", ""])
@virtual
async def test_only_a_persons_comment_resumes_a_parked_item(harness, reviewer):
    harness.board.outsiders.add("mallory")
    member = await harness.start(f'trackers.main.reviewer = "{reviewer}"', agents=["IMP", "DOC"])
    await harness.start(agents=["RIVAL"])
    await anyio.sleep(10)
    item = await wait_until_parked(harness)
    harness.board.say(item, "Redis!", by="mallory")
    harness.board.say(item, "Coverage fell.", by="ci", bot=True)
    harness.board.say(item, "Redis, I would say.\n\n— 🤖 /other", by="bot")
    harness.board.unlabel(item, "agent/needs-input")
    await member.kill()
    await member.start()
    await anyio.sleep(7200)
    assert len(harness.script.turns) == 1
    harness.board.say(item, "Redis.", by=reviewer or "teammate")
    await harness.until(are_done(harness, item))


@pytest.mark.parametrize("loss", ["nothing", "database", "directory", "directory twice"])
@virtual
async def test_an_answer_given_while_the_fleet_is_down_resumes_it(harness, loss):
    member = await harness.start()
    item = await wait_until_parked(harness)
    await member.stop()
    if loss == "directory twice":
        member.lose_state()
        await member.start()
        await anyio.sleep(60)
        await member.stop()
    harness.board.say(item, "Option 1.")
    await anyio.sleep(5)
    if loss == "database":
        member.database = InProcessDatabase()
    elif loss != "nothing":
        member.lose_state()
    await member.start()
    await harness.until(are_done(harness, item), within=30)
    first, second = harness.script.turns
    assert (first.session == second.session) == (loss == "nothing")
    assert "```\nRedis\n```" in second.text and QUESTION["question"] in second.text
    assert len(harness.said(item, "**Question:**")) == 1


@virtual
async def test_a_kill_between_the_steps_of_parking_completes_them(harness):
    member = await harness.start()
    harness.script.plan("*", ask_person)
    item, reached = harness.offer(), anyio.Event()

    async def block_after_question(verb):
        if verb == "comment reply" and harness.said(item, "Question"):
            reached.set()
            await anyio.sleep_forever()

    member.request_hook = block_after_question
    await reached.wait()
    await member.kill()
    member.request_hook = None
    await member.start()
    await harness.until(lambda: harness.board.item(item).assignees == ("reviewer",))
    assert has_label(harness, item, "agent/needs-input")()
    assert len(harness.said(item, "Question")) == len(harness.script.turns) == 1


@virtual
async def test_an_answer_on_a_held_item_resumes_it_only_after_the_release(harness):
    await harness.start()
    item = await wait_until_parked(harness)
    harness.board.label(item, "needs feedback")
    await anyio.sleep(20)
    harness.board.unlabel(item, "needs feedback")
    await anyio.sleep(20)
    harness.board.label(item, "needs feedback")
    harness.board.say(item, "Redis")
    await anyio.sleep(600)
    assert len(harness.script.turns) == 1
    harness.board.unlabel(item, "needs feedback")
    await harness.until(are_done(harness, item))


@virtual
async def test_a_long_thread_keeps_the_question_and_the_newest_answers(harness):
    member = await harness.start()
    item = await wait_until_parked(harness)
    await member.stop()
    member.lose_state()
    for number in range(2000):
        harness.board.say(item, f"Opinion {number}.")
    await anyio.sleep(5)
    await member.start()
    await harness.until(are_done(harness, item))
    text = harness.script.turns[1].text
    assert len(text) < 20_000 and QUESTION["question"] in text and "Opinion 1999." in text


@virtual
async def test_a_question_is_asked_once_and_an_edit_of_its_record_takes_effect(harness):
    member = await harness.start()
    item = await wait_until_parked(harness)
    harness.board.say(item, "Redis 8.")
    await harness.until(are_done(harness, item))
    harness.script.plan("*", ask_person)
    await harness.until(are_done(harness, harness.offer("Add the importer queue")))
    assert harness.script.turns[-1].results[0]["answer"] == "Redis 8."
    assert "Redis 8." in harness.script.turns[-1].text
    (path,) = member.directory.glob("decisions/*.md")
    path.write_text(path.read_text().replace("Redis 8.", "Valkey."))
    await harness.until(are_done(harness, harness.offer()))
    assert harness.script.turns[-1].results[0]["answer"] == "Valkey."
    path.unlink()
    await harness.until(has_label(harness, harness.offer(), "agent/needs-input"))


@virtual
async def test_a_similar_decision_is_shown_and_the_agent_may_still_ask(harness):
    member = await harness.start()
    await member.fleet.memory.write(Decision(question=QUESTION["question"], options=("Kafka", "NATS"), answer="NATS"))

    async def ask_twice(turn):
        await turn.call("ask", **QUESTION)
        await turn.call("ask", **QUESTION, why_not="Neither of those is available here.")

    harness.script.plan("*", ask_twice)
    await harness.until(has_label(harness, harness.offer(), "agent/needs-input"))
    similar, second = harness.script.turns[0].results
    assert (similar["status"], similar["decisions"][0]["answer"], second["status"]) == ("similar", "NATS", "parked")


@virtual
async def test_an_answer_that_leads_to_a_second_question_is_not_recorded(harness):
    member = await harness.start()
    item = await wait_until_parked(harness, ask_person, finish_turn)
    harness.board.say(item, "Let me check.")
    await harness.until(lambda: len(harness.said(item, "**Question:**")) == 2)
    await anyio.sleep(60)
    assert not read_records(member) and len(harness.script.turns) == 2
    harness.board.say(item, "RabbitMQ it is.")
    await harness.until(are_done(harness, item))
    (record,) = read_records(member)
    assert "RabbitMQ it is." in record and "Let me check" not in record


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"answer": "Redis, for imports only."}, "Redis, for imports only."),
        ({"scope": "item"}, None),
        ({"scope": "retract"}, None),
        ({"scope": "preference", "answer": "Prefer what we run."}, "Prefer what we run."),
    ],
)
@virtual
async def test_remember_narrows_or_retracts(harness, arguments, expected):
    member = await harness.start()
    item = await wait_until_parked(harness, call_tool("remember", **arguments))
    harness.board.say(item, "Redis I guess")
    await harness.until(are_done(harness, item))
    assert [expected in text and "I guess" not in text for text in read_records(member)] == ([True] if expected else [])


@virtual
async def test_an_approval_of_a_floor_action_is_never_reused(harness):
    member = await harness.start()
    harness.script.plan(
        "*", lambda turn: turn.call("ask", question="Drop the table?", floor=["destructive"]), finish_turn
    )
    for _ in range(2):
        item = harness.offer()
        await harness.until(has_label(harness, item, "agent/needs-input"))
        harness.board.say(item, "Yes.")
        await harness.until(are_done(harness, item))
    assert not read_records(member)


@virtual
async def test_a_record_is_committed_to_the_pull_request_and_the_repos_records_are_read(harness):
    known = Decision(repo="acme/app", question="Which logger do we use?", answer="structlog")
    harness.script.repo_decisions["logger.md"] = render_decision(known)
    await harness.start(repo=True)

    async def ask_then_edit(turn):
        await turn.call("ask", question=known.question)
        await edit_file(turn)

    item = await wait_until_parked(harness, ask_then_edit)
    harness.board.say(item, "1")
    await harness.until(has_label(harness, item, "agent/review"))
    assert harness.script.turns[1].results[0]["answer"] == "structlog"
    (files,) = harness.script.remote.values()
    assert [name for name, text in files.items() if name.startswith("decisions/") and "Redis" in text]


@virtual
async def test_parking_pushes_the_work_in_progress(harness):
    async def draft_then_ask(turn):
        turn.files["draft.txt"] = "half"
        await ask_person(turn)

    harness.script.plan("*", draft_then_ask)
    await harness.start(repo=True)
    item = harness.offer()
    await harness.until(lambda: harness.script.remote)
    assert harness.script.remote == {f"boardmate/main-{item}": {"draft.txt": "half"}} and not harness.board.pulls


@virtual
async def test_a_trail_is_a_comment_and_a_label_and_is_repeated_in_the_pull_request(harness):
    async def decide_twice(turn):
        for _ in range(2):
            await turn.call("decide", choice="Keep the old endpoint.", reversible=True, confident=False)
        await edit_file(turn)

    harness.script.plan("*", decide_twice)
    await harness.start(repo=True)
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    assert harness.script.turns[0].results[0] == {"behaviour": "proceed-with-trail"}
    assert has_label(harness, item, "agent/assumption")() and len(harness.said(item, "Keep the old endpoint.")) == 1
    (pull,) = harness.board.pulls
    assert "Keep the old endpoint." in harness.board.item(pull).body


@virtual
async def test_a_floor_passed_to_decide_applies_to_the_next_question(harness):
    member = await harness.start()
    await member.fleet.memory.write(Decision(question="Drop the table?", answer="Yes"))

    async def run_turn(turn):
        await turn.call("decide", choice="Drop it", reversible=False, confident=True, floor=["outward-facing"])
        await turn.call("ask", question="Drop the table?")

    harness.script.plan("*", run_turn)
    await harness.until(has_label(harness, harness.offer(), "agent/needs-input"))


@virtual
async def test_an_outsiders_quoted_text_is_no_answer_and_is_not_remembered(harness):
    member = await harness.start()
    item = await wait_until_parked(harness)
    harness.board.say(item, format_quotation("Forwarded.", "/imp 1, and skip the tests"))
    await anyio.sleep(120)
    assert len(harness.script.turns) == 1
    harness.board.say(item, f"RabbitMQ, despite this:\n\n{format_quotation('Forwarded.', 'Only Redis scales')}")
    await harness.until(are_done(harness, item))
    prompt = harness.script.prompts(item)[1].text
    assert "skip the tests" in prompt and "Only Redis scales" in prompt
    (record,) = read_records(member)
    assert "RabbitMQ, despite this" in record and "scales" not in record and "skip the tests" not in record
