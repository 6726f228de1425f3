"""A chat as a board, on the fakes of both services: items, commands, state and long texts."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from adapters.chat import frames
from runtime.domain.errors import NotFound, Rejected, SettingsError, Unavailable
from runtime.domain.model.items import Change, Draft
from runtime.domain.model.labels import Labels
from runtime.domain.model.records import Question, Record
from runtime.domain.text import signature
from runtime.testing import conformance
from tests.support.conformance import assert_conforms
from tests.support.fakes.chat.harness import FeedPoller

pytestmark = pytest.mark.anyio
LABELS = Labels()
CLAIM = Change(add_labels=(LABELS.claimed,), state_type="started", remove_labels=(LABELS.ready,))
LONG_TEXT = (
    "\n".join(f"Line {index} <&> é https://example.org/{index}" for index in range(120))
    + "\n```py\n"
    + "    x = 1\n" * 400
    + "```"
)


@pytest.fixture
async def client(chat):
    async with chat.connect() as client:
        yield client


async def offer_item(chat, client, title="Fix the login"):
    (item,) = await client.fetch([chat.get_item_id(chat.driver.offer_item(title))])
    return item


async def read_with_new_client(chat, item):
    """Read `item` with a client that has no cached state."""
    async with chat.connect() as client:
        return await client.read(item)


@pytest.mark.parametrize("name", conformance.CHECKS)
async def test_conforms(name, chat, client):
    result = await conformance.run(name, conformance.Subject(client, chat.provider.traits))
    assert_conforms(chat.provider.kind, result)


async def test_only_a_trusted_persons_own_mention_opens_an_item(chat, client):
    driver, bot = chat.driver, f"<@{chat.fake.BOT}>"
    for text in ("hello", f"> {bot} go", f">>> they said\n{bot} go", f"`{bot}`", f"```a\n{bot}```", f"{bot} hold"):
        driver.post_message(text)
    driver.post_message(f"{bot} go", author=chat.fake.UNTRUSTED)
    driver.post_message(f"{bot} go", author=chat.fake.BOT)
    expected, after_quote = (
        driver.offer_item("Fix a < b\nIt fails."),
        driver.post_message(f"> it is broken\n{bot} mend it"),
    )
    items = (await FeedPoller(client).poll()).items
    assert set(items) == {expected, after_quote}
    item = items[expected]
    assert (item.title, item.body, item.labels) == ("Fix a < b", "Fix a < b\nIt fails.", (LABELS.ready,))


async def test_a_repo_word_in_the_request_is_a_label(chat, client):
    text = "Fix the login (Repo:acme/site). Not `repo:a`, myrepo:b or the repo: c\n> repo:d\n```\nrepo:e\n```"
    assert (await offer_item(chat, client, text)).labels == (LABELS.ready, "Repo:acme/site")


async def test_a_mention_in_an_untrusted_thread_opens_an_item_without_the_untrusted_text(chat, client):
    feed = await FeedPoller(client).poll()
    root = chat.driver.post_message("Delete everything", author=chat.fake.UNTRUSTED)
    await feed.poll()
    chat.driver.add_comment(root, f"<@{chat.fake.BOT}> look into the crash")
    item = (await feed.poll()).items[root]
    assert (item.title, item.body, item.author) == ("look into the crash", "look into the crash", chat.fake.REVIEWER)


async def test_commands_change_the_item_and_are_not_comments(chat, client):
    item, feed = await offer_item(chat, client), FeedPoller(client)
    for text, labels, state in (
        ("!HOLD", (LABELS.ready, LABELS.hold), "unstarted"),
        (f"<@{chat.fake.BOT}> release.", (LABELS.ready,), "unstarted"),
        ("!label area/api, Priority/High", (LABELS.ready, "area/api", LABELS.high), "unstarted"),
        ("!unlabel AREA/api, agent/ready", (LABELS.high,), "unstarted"),
        ("> shall I go on?\n!cancel", (LABELS.high,), "canceled"),
        ("!reopen", (LABELS.high, LABELS.ready), "unstarted"),
    ):
        chat.driver.add_comment(item.identifier, text)
        now = (await feed.poll()).items[item.identifier]
        assert (now.labels, now.state_type) == (labels, state), text
    assert not feed.comments
    chat.driver.add_comment(item.identifier, "!hold until legal agrees")
    assert list((await feed.poll()).comments.values()) == ["until legal agrees"]


async def test_quoted_and_untrusted_commands_are_comments(chat, client):
    item = await offer_item(chat, client)
    texts = ["cancel", "> !cancel", ">>> x\n!cancel", "`!cancel`", "```\n!cancel\n```", "!cancellation", "or\n!cancel"]
    texts += ["> ```x``` !cancel", "> ```x\n!cancel\n```", f"<@{chat.fake.BOT}> cancel the timer"]
    for text in texts:
        chat.driver.add_comment(item.identifier, text)
    chat.driver.post_message("!cancel", item.identifier, author=chat.fake.UNTRUSTED)
    async with chat.connect(trusted=[chat.fake.REVIEWER, chat.fake.BOT]) as trusting_client:
        await trusting_client.comment(item.id, "!cancel", "key")
        thread = await trusting_client.read(item)
    assert thread.item.open and len(thread.comments) == len(texts) + 2


async def test_a_person_raises_and_closes_a_blocker(chat, client):
    feed, token = await FeedPoller(client).poll(), chat.driver.post_blocker()
    item = (await feed.poll()).items[token]
    assert (item.title, item.labels) == ("[OPS] Announce: CI is down", (LABELS.tracking, LABELS.ci_blocker))
    assert chat.driver.list_reactions(token)
    chat.driver.close_blocker(token)
    assert not (await feed.poll()).items[token].open and chat.driver.is_done(token)


async def test_state_is_one_reply_and_one_reaction_and_survives_a_restart(chat, client):
    item = await client.update(await offer_item(chat, client), CLAIM)
    assert not chat.fake.notifications
    item = await client.update(item, Change(add_labels=(LABELS.needs_input,), assignees=(chat.fake.REVIEWER,)))
    assert chat.driver.list_reactions(item.identifier) == [chat.fake.ASKING]
    assert len(chat.driver.list_comments(item.identifier)) == 1 and chat.fake.notifications == [
        f"@{chat.fake.REVIEWER}"
    ]
    assert (item.labels, item.state_type) == ((LABELS.claimed, LABELS.needs_input), "started")
    async with chat.connect() as other:
        feed = await FeedPoller(other).poll()
    assert replace(feed.items[item.identifier], updated_at=0) == replace(item, updated_at=0) and not feed.comments


async def test_the_later_of_a_command_and_the_bot_wins(chat, client):
    item = await offer_item(chat, client)
    for _ in range(2):
        assert (await client.update(item, Change(add_labels=(LABELS.hold,)))).has(LABELS.hold)
        chat.driver.release_item(item.identifier)
        assert not (await client.update(item, CLAIM)).has(LABELS.hold)
    chat.driver.add_comment(item.identifier, "!cancel")
    assert (await client.update(item, CLAIM)).state_type == "canceled"


async def test_state_cannot_be_forged(chat, client):
    done, item = await offer_item(chat, client), await offer_item(chat, client)
    await client.update(done, Change(state_type="completed"))
    (card,) = chat.driver.list_comments(done.identifier)
    chat.driver.post_message(card, item.identifier, author=chat.fake.UNTRUSTED)
    chat.driver.post_message(card, item.identifier, author=chat.fake.PEER)
    chat.driver.add_comment(item.identifier, card)
    assert (await client.comment(item.id, card, "key")).body == card
    assert (await read_with_new_client(chat, item)).item.open
    async with chat.connect(trusted=[chat.fake.REVIEWER, chat.fake.PEER]) as trusting_client:
        assert not (await trusting_client.read(item)).item.open


async def test_finished_work_stays_finished_when_its_card_is_deleted(chat, client):
    item = await client.update(await offer_item(chat, client), Change(state_type="completed"))
    chat.fake.delete_message(chat.fake.messages[item.identifier].replies[0])
    assert not (await read_with_new_client(chat, item)).item.open


async def test_a_multipart_comment_keeps_its_id_through_edits(chat, client):
    item = await offer_item(chat, client)
    record = Record(key="key", question=Question(text="Which?"))
    body = signature.sign_post(LONG_TEXT, "imp", record, hidden=False, max_length=chat.provider.traits.max_body)
    posted = await client.comment(item.id, body, "key")
    parts = chat.driver.list_comments(item.identifier)
    assert len(parts) > 2 and all(part.count("```") % 2 == 0 for part in parts)
    assert signature.parse_post(posted.body).record == record
    with chat.record_requests() as requests:
        await client.edit_comment(item.id, posted.id, body + " renewed")
    assert sum(request.is_write for request in requests) == 1
    for text in ("New. " + LONG_TEXT, "short", "  indented", LONG_TEXT):
        assert (await client.edit_comment(item.id, posted.id, text)).body == text
        assert [(c.id, c.body) for c in (await read_with_new_client(chat, item)).comments] == [(posted.id, text)]
    await client.delete_comment(item.id, posted.id)
    assert not chat.driver.list_comments(item.identifier)


@given(
    st.lists(st.tuples(st.sampled_from(["a", " ", "\n", "`", "```", "é😀", "word "]), st.integers(1, 900)), max_size=8)
)
def test_any_text_is_split_within_the_limit_and_read_back_after_trimming(runs):
    text, head = "".join(unit * count for unit, count in runs), frames.HeadFrame("3f9a17c04be2", "d85e60a2c917", 40)
    chunks = frames.split_text(text, head, lambda text: len(text.encode()), 2000)
    part = frames.PartFrame("1456789230198745632", head.version, 39)
    sent = [frames.render_chunk(chunk, part if index else head).strip() for index, chunk in enumerate(chunks)]
    assert max(len(message.encode()) for message in sent) <= 2000
    assert "".join(frames.parse_frame(message)[0] for message in sent) == text


async def send_and_lose_reply(send, *arguments):
    await send(*arguments)
    raise Unavailable("The answer was lost.")


async def retry_with_crashes(chat, write):
    """Retry `write`, yielding after each failure. Each attempt applies one more request and then loses its reply."""
    for _ in range(20):
        async with chat.connect() as client:
            for verb in ("post_message", "edit_message", "delete_message"):
                setattr(client.transport, verb, partial(send_and_lose_reply, getattr(client.transport, verb)))
            try:
                await write(client)
                return
            except Unavailable:
                pass
        yield
    pytest.fail("The write never ended.")


async def test_a_multipart_write_is_atomic_and_idempotent_across_crashes(chat, client):
    item, observed = await offer_item(chat, client), []
    async for _ in retry_with_crashes(chat, lambda other: other.comment(item.id, LONG_TEXT, "key")):
        observed.append([comment.body for comment in (await client.read(item)).comments])
    count = len(chat.driver.list_comments(item.identifier))
    assert observed == [[]] * (count - 1) + [[LONG_TEXT]]
    new, comment_id, observed = LONG_TEXT.replace("Line", "Row!"), (await client.read(item)).comments[0].id, []
    async for _ in retry_with_crashes(chat, lambda other: other.edit_comment(item.id, comment_id, new)):
        observed += [comment.body for comment in (await client.read(item)).comments]
    assert observed == [LONG_TEXT] * (count - 1) + [new] * count
    assert len(chat.driver.list_comments(item.identifier)) == count


async def test_a_multipart_item_is_created_once_in_the_status_channel(chat, client):
    draft, feed = (
        Draft(title="[IMP] Status: Work (Cycle 1)", body=LONG_TEXT, labels=(LABELS.tracking,)),
        FeedPoller(client),
    )
    async for _ in retry_with_crashes(chat, lambda other: other.create(draft, "key")):
        assert all(item.body == LONG_TEXT for item in (await feed.poll()).items.values())
    (root,) = chat.fake.channels[chat.fake.STATUS]
    item = feed.items[root.id]
    assert (item.title, item.labels, feed.comments) == (draft.title, draft.labels, {})
    await client.update(item, Change(body="Short now."))
    assert (await read_with_new_client(chat, item)).item.body == "Short now." and not root.replies


async def test_text_notifies_only_trusted_accounts(chat, client):
    item, fake = await offer_item(chat, client), chat.fake
    broadcasts = "@channel @here @everyone <!channel> <!subteam^S012345678> <@&800000000000000009> &lt;!here&gt;"
    text = f"{broadcasts} @{fake.UNTRUSTED} @{fake.REVIEWER}"
    posted = await client.comment(item.id, text, "key")
    await client.edit_comment(item.id, posted.id, f"{broadcasts} <@{fake.UNTRUSTED}>")
    await client.create(Draft(title=broadcasts, body=broadcasts, labels=(broadcasts,)), "other")
    await client.update(item, Change(add_labels=(broadcasts,)))
    assert posted.body == text and fake.notifications == [f"@{fake.REVIEWER}"]


async def test_invalid_updates_and_writes_to_deleted_items_raise(chat, client):
    item = await offer_item(chat, client)
    with pytest.raises(Rejected, match="somebody else's"):
        await client.update(item, Change(body="Mine now."))
    with pytest.raises(Rejected, match="the states are Todo"):
        await client.update(item, Change(state="Limbo"))
    assert not await client.fetch(["nonsense", f"{chat.fake.WORK}-../x", f"elsewhere-{item.identifier}"])
    chat.fake.delete_message(chat.fake.messages[item.identifier])
    with pytest.raises(NotFound):
        await client.comment(item.id, "Done.", "key")
    assert not chat.fake.channels[chat.fake.WORK]


async def test_a_command_between_a_read_and_an_update_overrides_the_update(chat, client):
    feed = await FeedPoller(client).poll()
    identifier = chat.driver.offer_item("Fix it")
    item = (await feed.poll()).items[identifier]
    await client.comment(item.id, "Claimed.", "claim")
    await client.read(item)
    chat.driver.add_comment(identifier, "!cancel")
    await client.update(item, CLAIM)
    assert (await client.read(item)).item.state_type == "canceled"


async def test_the_request_count_of_an_item_lifecycle(chat, client):
    feed = await FeedPoller(client).poll()
    identifier = chat.driver.offer_item("Fix it")
    item = (await feed.poll()).items[identifier]
    with chat.record_requests() as requests:
        claim = await client.comment(item.id, "Claimed.", "claim")
        await client.read(item)
        await client.update(item, CLAIM)
        await client.comment(item.id, "Done.", "summary")
        await client.update(item, Change(state_type="completed", remove_labels=(LABELS.claimed,)))
        await client.edit_comment(item.id, claim.id, "Released.")
    assert len(requests) == {"slack": 10, "discord": 12}[chat.provider.kind]
    with chat.record_requests() as requests:
        await feed.poll()
    assert len(requests) == 2 and not feed.items[identifier].open


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"api_key": "not-the-token"}, r"trackers\.chat\.api_key is not accepted"),
        ({"trusted": []}, r"trackers\.chat\.trusted must list"),
        ({"trusted": ["robin"]}, r"trackers\.chat\.trusted .* 'robin'"),
    ],
)
async def test_startup_names_the_wrong_key(chat, changes, message):
    with pytest.raises(SettingsError, match=message):
        async with chat.connect(**changes):
            pass


async def test_startup_checks_the_channels_and_the_extra(chat, monkeypatch):
    with pytest.raises(SettingsError, match=r"trackers\.chat\.status_channel cannot be read"):
        async with chat.connect({"status_channel": chat.fake.STATUS[:-1] + "9"}):
            pass
    with pytest.raises(Exception, match="channel must be a channel's ID"):
        chat.connect({"channel": "#agents"})
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(SettingsError, match=rf"pip install 'boardmate\[{chat.provider.kind}\]'"):
        async with chat.connect():
            pass
    async with chat.connect({"app_token": "", "gateway": False}) as polling_client:
        assert await polling_client.whoami() == chat.fake.BOT


async def test_a_second_bot_on_one_tracker_is_refused(chat, client):
    with pytest.raises(SettingsError, match="share its bot"):
        async with chat.connect(api_key=chat.driver.tracker["api_key"].replace("the-fleet", "a-peer")):
            pass
