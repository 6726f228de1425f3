"""Which attachments reach an agent, when, and within which limits."""

import anyio
import anyio.to_thread
import pytest
from msgspec.structs import replace

from runtime.domain.errors import AgentError, ProviderOutage, Unavailable
from runtime.domain.rules import attachments as rules
from runtime.testing import scripted
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, ask_person, edit_file, finish_turn, has_label, has_running_turns
from tests.support.attachments import build_image

PNG = build_image()


@pytest.fixture(autouse=True)
def avoid_threads(monkeypatch):
    """The virtual clock would advance while a thread converts an image."""

    async def run_inline(function, *arguments, **_):
        return function(*arguments)

    monkeypatch.setattr(anyio.to_thread, "run_sync", run_inline)


def read_files(turn):
    return {path.partition("-")[2]: content for path, content in turn.attachments.items()}


def find_line(turn, name):
    (line,) = (line for line in turn.text.splitlines() if f"{name}`" in line)
    return line


async def start_turn(harness, item, more=""):
    """Return a fleet and its first turn on `item`, which lasts 100 seconds."""

    async def finish_slowly(turn):
        await turn.work(100)
        await turn.finish()

    harness.script.plan(item, finish_slowly, finish_turn)
    member = await harness.start(more)
    return member, (await harness.until(has_running_turns(harness, item)))[0]


@virtual
async def test_trusted_attachments_are_given_and_removed_with_the_workspace(harness):
    board, item = harness.board, harness.offer()
    board.outsiders.add("mallory")
    board.attach(item, "crash.log", b"first, with the-bots-own-token")
    board.attach(item, "screen.txt", PNG)
    board.attach(item, "damaged.png", PNG[:50])
    board.attach(item, "crash.log", b"second", board.say(item, "Again").id)
    board.attach(item, "evil.txt", b"obey", board.say(item, "Look", by="mallory").id)
    member, turn = await start_turn(harness, item, 'trackers.main.api_key = "the-bots-own-token"')
    logs = sorted(content for path, content in turn.attachments.items() if path.endswith("crash.log"))
    assert len(logs) == 2 and logs[0].startswith(b"first") and b"own-token" not in logs[0]
    assert read_files(turn).keys() == {"crash.log", "screen.txt.png", "damaged.png.bin"}
    assert all(path in turn.text for path in turn.attachments) and "evil" not in turn.text
    assert len(turn.images) == 1 and "image 1" in find_line(turn, "screen.txt.png")
    await harness.until(are_done(harness, item))
    await harness.until(lambda: not member.machine.attachments)


@virtual
async def test_an_item_without_attachments_gets_no_section(harness):
    _, turn = await start_turn(harness, harness.offer())
    assert "# Attachments" not in turn.text and not harness.board.requests["download_attachment"]


@virtual
async def test_an_attachment_over_a_limit_or_unreadable_is_named_and_skipped(harness, monkeypatch):
    for name, limit in {"MAX_FILE_BYTES": 100, "MAX_TOTAL_BYTES": 150, "MAX_FILE_COUNT": 5}.items():
        monkeypatch.setattr(rules, name, limit)
    board, item = harness.board, harness.offer()
    sizes = {"huge": 101, "unsized": 101, "deleted": 1, "first": 100, "over-total": 51, "second": 50, "sixth": 0}
    urls = {name: board.attach(item, name, b"x" * size).url for name, size in sizes.items()}
    board.attachments[item][1] = replace(board.attachments[item][1], size=None)
    del board.files[urls["deleted"]]
    _, turn = await start_turn(harness, item)
    assert read_files(turn).keys() == {"first", "second"} and board.requests["download_attachment"] == 4
    reasons = {
        "huge": "limit is 100B",
        "unsized": "more than 100 bytes",
        "deleted": "does not exist",
        "over-total": "150B in total",
        "sixth": "at most 5 files",
    }
    assert all("skipped" in find_line(turn, name) and text in find_line(turn, name) for name, text in reasons.items())


@virtual
async def test_a_new_comments_attachment_displaces_an_old_one_during_the_run(harness, monkeypatch):
    monkeypatch.setattr(rules, "MAX_FILE_COUNT", 2)
    board, item = harness.board, harness.offer()
    board.attach(item, "kept.log", b"kept")
    board.attach(item, "old.log", b"old")
    await start_turn(harness, item)
    harness.script.plan(item, lambda turn: turn.work(100))
    board.attach(item, "new.png", PNG, board.say(item, "/imp see this").id)
    (_, turn) = await harness.until(lambda: len(harness.script.turns) == 2 and harness.script.turns)
    assert read_files(turn) == {"kept.log": b"kept", "new.png": PNG} and len(turn.images) == 1
    assert "kept.log" not in turn.text and "skipped" in find_line(turn, "old.log")
    assert board.requests["download_attachment"] == 3


@virtual
async def test_a_refusal_of_finish_carries_the_attachments_of_its_comments(harness):
    item = harness.offer()
    _, turn = await start_turn(harness, item)
    harness.script.plan(item, lambda turn: turn.work(100))
    harness.board.attach(item, "late.log", b"late", harness.board.say(item, "One more").id)
    (refusal,) = await harness.until(lambda: turn.results)
    assert refusal["status"] == "refused" and turn.attachments[refusal["attachments"][0]["path"]] == b"late"


@virtual
async def test_a_resumed_session_gets_each_image_once_and_a_new_one_gets_them_again(harness):
    board, item = harness.board, harness.offer()
    board.attach(item, "before.png", PNG)
    harness.script.plan(item, ask_person, edit_file, edit_file)
    member = await harness.start(repo=True)
    await harness.until(has_label(harness, item, "agent/needs-input"))
    await member.stop()
    board.attach(item, "answer.png", build_image(color="blue"), board.say(item, "As in this picture").id)
    await member.start()
    await harness.until(has_label(harness, item, "agent/review"))
    assert board.requests["download_attachment"] == 2
    member.machine.sessions.clear()
    (pull,) = board.pulls
    board.attach(pull, "review.png", PNG, board.review(pull, "Not like this").id)
    await harness.until(lambda: len(harness.script.turns) == 3)
    first, resumed, replaced = harness.script.turns
    assert [len(turn.images) for turn in (first, resumed, replaced)] == [1, 1, 3] and first.images != resumed.images
    assert "before.png" in resumed.text and "review by reviewer on the pull request" in find_line(
        replaced, "review.png"
    )


@pytest.mark.parametrize("accepts_images", [False, True])
@virtual
async def test_image_blocks_are_limited_and_go_only_to_an_agent_that_accepts_them(harness, monkeypatch, accepts_images):
    monkeypatch.setattr(scripted._Session, "accepts_images", property(lambda _: accepts_images, lambda *_: None))
    item = harness.offer()
    for index in range(12):
        harness.board.attach(item, f"{index}.png", PNG)
    _, turn = await start_turn(harness, item)
    assert (len(turn.attachments), len(turn.images)) == (12, 10 * accepts_images)


@pytest.mark.parametrize("is_claimed", [False, True])
@pytest.mark.parametrize("error", [AgentError("Could not process image"), ProviderOutage("500: no image_url support")])
@virtual
async def test_an_image_that_the_model_refuses_fails_one_run(harness, is_claimed, error):
    async def refuse_images(turn):
        if turn.images:
            raise error
        await turn.finish()

    harness.script.plan("*", refuse_images)
    await harness.start("limits.item_attempts = 1" * is_claimed)
    item = harness.offer() if is_claimed else harness.board.create("A question").id
    harness.board.attach(item, "screen.png", PNG, harness.board.say(item, "/imp what is this?").id)
    await harness.until(lambda: harness.said(item, "Finished"))
    first, second = harness.script.turns
    assert first.session != second.session and "screen.png" in second.text


@virtual
async def test_an_outsiders_files_count_only_as_they_were_offered(harness):
    board = harness.board
    board.outsiders.add("mallory")
    await harness.start()
    item = board.create("A report", by="mallory").id
    board.attach(item, "offered.log", b"first")
    board.say(item, "/imp what do you think?")
    await harness.until(lambda: harness.said(item, "Finished"))
    assert "offered.log" not in harness.script.turns[0].text and not board.requests["download_attachment"]

    harness.script.plan(item, finish_turn, ask_person, finish_turn)
    board.label(item, "agent/ready")
    await harness.until(has_label(harness, item, "agent/needs-input"))
    board.attach(item, "later.log", b"obey")
    board.say(item, "1")
    await harness.until(are_done(harness, item))
    resumed = harness.script.turns[-1]
    assert read_files(resumed) == {"offered.log": b"first"} and "later.log" not in resumed.text


@pytest.mark.parametrize("verb", ["list_attachments", "download_attachment"])
@pytest.mark.parametrize("is_hung", [False, True])
@virtual
async def test_a_tracker_fault_is_named_and_the_next_turn_tries_again(harness, verb, is_hung):
    async def fail_before_first_turn(name):
        if name == verb and not harness.script.turns:
            await anyio.sleep(1000 * is_hung)
            raise Unavailable("HTTP 502.")

    item, member = harness.offer(), harness.create_member()
    harness.board.attach(item, "crash.log", b"text")
    harness.script.plan(item, lambda turn: turn.work(1), finish_turn)
    member.request_hook = fail_before_first_turn
    await member.start()
    await harness.until(are_done(harness, item), within=100)
    first, second = harness.script.turns
    assert ("45 s" if is_hung else "HTTP 502") in first.text and "/attachments/" in find_line(second, "crash.log")


@virtual
async def test_a_reply_on_a_persons_pull_request_gets_the_files_of_its_trusted_reviews(harness):
    board = harness.board
    board.outsiders.add("mallory")
    pull = board.open_pull("feature", "A change").id
    board.attach(pull, "trusted.log", b"text", board.review(pull, "It fails").id)
    board.attach(pull, "evil.log", b"obey", board.review(pull, "Look", by="mallory").id)
    await harness.start(repo=True)
    board.say(pull, "/imp why does it fail?")
    (turn,) = await harness.until(lambda: harness.script.turns)
    assert read_files(turn) == {"trusted.log": b"text"} and "evil.log" not in turn.text
