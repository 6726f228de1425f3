"""Which comments, reviews, edits and descriptions start a run, and for which agent."""

import anyio
from msgspec.structs import replace

from runtime.domain.errors import Unavailable
from runtime.domain.model.items import Anchor, Verdict
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import are_done, ask_person, edit_file, finish_turn, has_label

TEAM = """
agents.IMP = { labels = ["step/implement"], hands_to = ["step/review"] }
agents.REV = { labels = ["step/review"], hands_to = ["step/implement"], concurrency = 1 }
"""


async def start_review(harness, settings=""):
    """Return the member, IMP's item, and the id of its pull request, which is in review."""
    harness.script.plan("IMP", edit_file)
    member = await harness.start(f'agents.REV.labels = ["other"]\n{settings}', agents=["IMP", "REV"], repo=True)
    item = harness.offer()
    await harness.until(has_label(harness, item, "agent/review"))
    await anyio.sleep(10)
    return member, item, next(iter(harness.board.pulls))


async def list_woken(harness, action):
    """Return the prefixes of the turns that follow `action`."""
    turn_count = len(harness.script.turns)
    action()
    await anyio.sleep(40)
    return sorted(turn.prefix for turn in harness.script.turns[turn_count:])


@virtual
async def test_each_comment_on_a_pull_request_wakes_only_whom_it_is_for(harness):
    board = harness.board
    _, _, pull = await start_review(harness)
    approved, rejected = Verdict("approved", "head"), Verdict("changes_requested", "head")
    for action, expected_prefixes in [
        (lambda: board.say(pull, "/rev what do you think?"), ["REV"]),
        (lambda: board.say(pull, "/imp /rev what do you think?"), ["IMP", "REV"]),
        (lambda: board.say(pull, "@alice can you look at this?"), []),
        (lambda: board.say(pull, "Rename it, as @alice suggested."), ["IMP"]),
        (lambda: board.say(pull, "@bot hello"), ["IMP"]),
        (lambda: board.review(pull, "Nice work.", verdict=approved), []),
        (lambda: board.review(pull, "", verdict=approved), []),
        (lambda: board.review(pull, "Good. @bot rename the flag.", verdict=approved), ["IMP"]),
        (lambda: board.review(pull, "", verdict=rejected), ["IMP"]),
    ]:
        assert await list_woken(harness, action) == expected_prefixes
    assert "Changes were requested." in harness.script.turns[-1].text


@virtual
async def test_a_comment_for_someone_else_does_not_answer_a_question(harness):
    harness.script.plan("IMP", ask_person, finish_turn)
    await harness.start('agents.REV.labels = ["other"]\ntrackers.main.trusted = ["lint"]', agents=["IMP", "REV"])
    board, item = harness.board, harness.offer()
    await harness.until(has_label(harness, item, "agent/needs-input"))
    assert await list_woken(harness, lambda: board.say(item, "@alice which one do we run?")) == []
    assert await list_woken(harness, lambda: board.say(item, "/rev which is better?")) == ["REV"]
    assert await list_woken(harness, lambda: board.say(item, "/imp Redis", by="lint", bot=True)) == []
    assert await list_woken(harness, lambda: board.say(item, "@alice says Redis.")) == ["IMP"]


@virtual
async def test_a_review_bots_findings_resume_the_agent_a_bounded_number_of_times(harness):
    board = harness.board
    _, _, pull = await start_review(harness, 'trackers.main.trusted = ["lint"]\nlimits.agent_exchanges = 2')
    assert await list_woken(harness, lambda: board.say(pull, "Preview is ready.", by="unlisted", bot=True)) == []
    findings = [board.say(pull, f"Unused import in {name}.py, at 1a2b3c4d.", by="lint", bot=True) for name in "abc"]
    await anyio.sleep(40)
    _, turn = harness.script.turns
    assert all(finding.body in turn.text for finding in findings)
    for text, expected_prefixes in [
        ("Unused import in a.py, at 9f8e7d6c.", []),
        ("A race in a.py.", ["IMP"]),
        ("A leak in a.py.", []),
    ]:
        assert await list_woken(harness, lambda text=text: board.edit_comment(pull, findings[0].id, text)) == (
            expected_prefixes
        )
    assert len(harness.said(pull, "until a person comments")) == 1


@virtual
async def test_a_replaced_inline_comment_reaches_the_agent_and_a_corrected_one_does_not(harness):
    def edit_inline_comment(text):
        board._reviews[pull][0] = replace(inline, body=text, updated_at=harness.now())
        board.edit(pull)

    board = harness.board
    _, _, pull = await start_review(harness)
    inline = board.review(pull, "Use tabs in this fucntion", anchor=Anchor(thread="1", path="file0.txt", line=1))
    await anyio.sleep(40)
    assert await list_woken(harness, lambda: edit_inline_comment("Use tabs in this function.")) == []
    assert await list_woken(harness, lambda: edit_inline_comment("Use spaces in this function.")) == ["IMP"]
    assert "Use spaces" in harness.script.turns[-1].text


@virtual
async def test_a_mention_in_a_review_of_anyones_pull_request_is_answered_once(harness):
    async def fail_reviews(verb):
        if verb == "reviews":
            raise Unavailable("HTTP 502")

    board = harness.board
    pull, *_ = (board.open_pull(f"branch{index}", "A change", by="alice").id for index in range(5))
    board.review(pull, "/imp an old question")
    await anyio.sleep(10)
    member = await harness.start(repo=True)
    await anyio.sleep(30)
    assert board.requests["reviews"] == 0
    assert await list_woken(harness, lambda: board.review(pull, "For the author.")) == []
    assert board.requests["reviews"] == 1
    member.request_hook = fail_reviews
    anchor = Anchor(thread="1", path="a.py", line=1)
    assert await list_woken(harness, lambda: board.review(pull, "/imp is this safe?", anchor=anchor)) == []
    await member.kill()
    member.request_hook = None
    await member.start()
    await anyio.sleep(40)
    (turn,) = harness.script.turns
    assert "is this safe?" in turn.text.partition("New comments")[2]
    await member.stop()
    member.lose_state()
    board.review(pull, "/imp asked during the outage")
    await anyio.sleep(10)
    await member.start()
    await anyio.sleep(60)
    _, turn = harness.script.turns
    assert "during the outage" in turn.text.partition("New comments")[2]


@virtual
async def test_a_mention_between_two_owners_waits_for_the_next_and_a_hand_offs_review_starts_no_run(harness):
    async def implement(turn):
        turn.files[f"file{len(turn.files)}.txt"] = "text"
        await turn.call(
            "finish", summary="Done.", hand_to="step/review" if len(harness.script.prompts(item)) == 1 else ""
        )

    async def review(turn):
        if turn.item != item:
            await turn.work(100)
            return await turn.finish()
        result = await turn.call("submit_review", verdict="request_changes", body="/imp handle the empty list.")
        assert result["status"] != "error", result
        await turn.work(30)
        await turn.call("finish", summary="Done.", hand_to="step/implement")

    harness.script.plan("IMP", implement)
    harness.script.plan("REV", review)
    await harness.start(TEAM, agents=["IMP", "REV"], repo=True)
    other = harness.offer("Keeps REV busy", "step/review")
    item = harness.offer("Do it", "step/implement")
    await harness.until(has_label(harness, item, "step/review"))
    await anyio.sleep(10)
    (pull,) = harness.board.pulls
    harness.board.say(pull, "@bot check the locking")
    await harness.until(has_label(harness, item, "agent/review"))
    await anyio.sleep(60)
    turns = [turn for turn in harness.script.turns if turn.item != other]
    assert [(turn.prefix, turn.item) for turn in turns] == [("IMP", item), ("REV", item), ("IMP", item)]
    assert "check the locking" in turns[1].text.partition("New comments")[2]
    assert "handle the empty list" in turns[2].text


@virtual
async def test_a_mention_in_a_new_description_gets_one_reply(harness):
    board = harness.board
    board.outsiders.add("mallory")
    board.create("Old", "/imp an old question")
    await anyio.sleep(10)
    member = await harness.start()
    await anyio.sleep(10)
    board.create("An outsider's", "/imp POISON", by="mallory")
    board.create("A quote", "> /imp hello")
    offered, asked = harness.offer(body="@bot please fix this"), board.create("New", "@bot is this a bug?").id
    await harness.until(are_done(harness, offered))
    await anyio.sleep(30)
    assert sorted(turn.item for turn in harness.script.turns) == [offered, asked]
    assert len(harness.said(asked, "Finished")) == 1
    await member.kill()
    member.lose_state()
    missed = board.create("During the outage", "/imp and this?").id
    await anyio.sleep(10)
    await member.start()
    await harness.until(lambda: harness.said(missed, "Finished"), within=3000)
    await anyio.sleep(60)
    assert sorted(turn.item for turn in harness.script.turns) == [offered, asked, missed]


@virtual
async def test_a_description_gets_no_reply_from_another_agent_on_the_account_that_did_the_work(harness):
    await harness.start(
        'agents.REV.labels = ["step/review"]\ntrackers.main.poll_interval = "10s"', agents=["IMP", "REV"]
    )
    await anyio.sleep(8)
    item = harness.offer("Check it", "step/review", body="@bot please check this")
    await harness.until(lambda: not harness.board.item(item).open)
    await anyio.sleep(60)
    assert [turn.prefix for turn in harness.script.turns] == ["REV"]


@virtual
async def test_a_comment_that_is_replaced_while_it_is_pending_is_shown_once(harness):
    await harness.start()
    item = harness.board.create("A question", labels=["needs feedback"]).id
    comment = harness.board.say(item, "/imp use tabs")
    await anyio.sleep(10)
    harness.board.edit_comment(item, comment.id, "/imp use spaces")
    await anyio.sleep(10)
    harness.board.unlabel(item, "needs feedback")
    await anyio.sleep(60)
    (turn,) = harness.script.turns
    assert turn.text.count("use spaces") == 1 and "use tabs" not in turn.text


@virtual
async def test_a_mention_that_an_edit_adds_is_not_answered_again_after_a_lost_state_directory(harness):
    member, item = await harness.start(), harness.board.create("A question").id
    await anyio.sleep(60)
    comment = harness.board.say(item, "Why?")
    await anyio.sleep(20)
    harness.board.edit_comment(item, comment.id, "@bot why?")
    await harness.until(lambda: harness.said(item, "Finished"))
    await member.kill()
    member.lose_state()
    await member.start()
    await anyio.sleep(900)
    assert len(harness.script.turns) == len(harness.said(item, "Finished")) == 1
