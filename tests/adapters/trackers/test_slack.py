"""Slack-specific behaviour, against the fake."""

import pytest

from adapters.trackers.slack import access, markup, payloads
from runtime.domain.errors import RateLimited, Rejected, SettingsError, Unauthorized, Unavailable
from runtime.kernel import RetryPolicy
from tests.support.fakes.chat.harness import FeedPoller, open_chat_harness, wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def chat(monkeypatch):
    with open_chat_harness("slack", monkeypatch) as chat:
        yield chat


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("<@U012AB3CD|robin> in <#C012AB3CD|dev>", "@U012AB3CD in #dev"),
        ("<https://a.example/?x=1&amp;y=2>", "https://a.example/?x=1&y=2"),
        ("<http://setup.py|setup.py> <mailto:a@b.example|a@b.example>", "setup.py a@b.example"),
        ("<https://a.example|the log>", "[the log](https://a.example)"),
        ("<!here> <!subteam^S012|@oncall>", "@here @oncall"),
        ("&gt; &amp;lt; &lt;@U012AB3CD&gt;", "> &lt; <@U012AB3CD>"),
    ],
)
def test_markup_is_read_as_plain_text(sent, read):
    assert markup.decode_text(sent) == read


@pytest.mark.parametrize(
    ("code", "kind"),
    [("ratelimited", RateLimited), ("fatal_error", Unavailable), ("token_revoked", Unauthorized), ("odd", Rejected)],
)
async def test_a_failure_inside_a_200_is_an_error(chat, code, kind):
    async with chat.connect() as client:
        item_id = chat.get_item_id(chat.driver.offer_item("Fix it"))
        chat.server.inject_fault("POST", "postMessage", 200, {"ok": False, "error": code})
        with pytest.raises(kind, match=code) as raised:
            await client.comment(item_id, "Done.", "key")
    assert raised.type is kind


async def test_short_pages_are_followed(chat):
    chat.fake.max_page_size = 2
    offers = [chat.driver.offer_item(f"Task {index}") for index in range(5)]
    reply_id = [chat.driver.add_comment(offers[0], f"Note {index}") for index in range(5)]
    async with chat.connect() as client:
        feed = await FeedPoller(client).poll()
    assert (sorted(feed.items), list(feed.comments)) == (offers, reply_id)


async def test_the_bot_must_be_in_the_channel(chat):
    chat.fake.is_member = False
    with pytest.raises(SettingsError, match="invited"):
        async with chat.connect():
            pass


async def test_every_envelope_is_acknowledged_and_a_lost_connection_is_reopened(chat, monkeypatch):
    monkeypatch.setattr("adapters.chat.client.RECONNECT_POLICY", RetryPolicy(0.01, 900))
    async with chat.watch_feed() as feed:
        await wait_until(lambda: chat.fake.session_count)
        chat.driver.post_message("Chatter.")
        await wait_until(lambda: not chat.fake.unacknowledged)
        chat.fake.sockets.close_all(1011)
        missed = chat.driver.offer_item("In the gap")
        await wait_until(lambda: missed in feed.items and chat.fake.session_count > 1)
        assert chat.fake.session_count == 2


async def test_a_wrong_app_token_is_reported_and_polling_continues(chat):
    async with chat.watch_feed(options={"app_token": "xapp-of-nobody"}) as feed:
        await wait_until(lambda: chat.problems)
        assert "trackers.chat.app_token is not accepted" in chat.problems["push"]
        assert chat.driver.offer_item("Fix it") in (await feed.poll()).items


@pytest.mark.parametrize("scope", ["channels:history", "channels:read", "chat:write", "reactions:write"])
async def test_start_up_names_a_missing_scope(chat, scope):
    chat.fake.scopes.remove(scope)
    with pytest.raises(SettingsError, match=f"(lacks|needs) {scope}[,.]"):
        async with chat.connect():
            pass


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("is_private", "lacks groups:history"),
        ("is_archived", "is archived"),
        ("is_read_only", "is read-only"),
        ("is_thread_only", "only in threads"),
        ("is_non_threadable", "allows no threads"),
    ],
)
async def test_start_up_names_what_a_channel_forbids(chat, field, message):
    chat.fake.scopes.add("groups:read")
    chat.fake.channel_fields[field] = True
    with pytest.raises(SettingsError, match=message):
        async with chat.connect():
            pass


@pytest.mark.parametrize("scope", ["files:read", "users:read"])
async def test_an_optional_scope_is_reported_to_the_doctor_and_does_not_stop_a_fleet(chat, scope):
    chat.fake.scopes.remove(scope)
    async with chat.connect():
        assert not chat.problems
    async with chat.connect(read_only=True):
        assert list(chat.problems) == [scope] and f"lacks {scope}" in chat.problems[scope]


async def test_without_the_scope_for_files_a_download_is_refused_and_reported(chat):
    file = chat.fake.add_file("crash.log", b"trace")
    item_id = chat.get_item_id(chat.driver.post_message(f"<@{chat.fake.BOT}> fix it", files=[file]))
    async with chat.connect() as client:
        (attachment,) = await client.list_attachments((await client.fetch([item_id]))[0], [])
        chat.fake.scopes.remove("files:read")
        with pytest.raises(Rejected, match="sign-in page"):
            await client.download_attachment(attachment, 99)
    async with chat.connect() as client:
        with pytest.raises(Rejected, match="lacks files:read"):
            await client.download_attachment(attachment, 99)
        assert "lacks files:read" in chat.problems["files:read"]
        chat.fake.scopes.add("files:read")
        assert await client.download_attachment(attachment, 99) == b"trace" and not chat.problems


@pytest.mark.parametrize(
    ("endpoint", "origin"),
    [
        ("https://slack.com/api", "https://files.slack.com"),
        ("https://acme.Slack.com/api/", "https://files.slack.com"),
        ("https://slack-gov.com/api", "https://files.slack-gov.com"),
        ("https://notslack.com:8443/api", "https://notslack.com:8443"),
    ],
)
def test_the_token_goes_to_slacks_storage_only_if_the_endpoint_is_slacks(endpoint, origin):
    assert access.build_storage_url(endpoint) == f"{origin}/files-pri"


def test_a_link_preview_or_a_malformed_attachment_is_not_a_shared_message():
    attachments = [{"text": "A web page", "ts": 1.5}, {"is_share": True, "text": 7}, 7, {"is_share": True, "text": "A"}]
    raw = payloads.RawMessage("1700000000.000001", attachments=attachments)
    assert [shared.text for shared in raw.list_shared_messages()] == ["A"]
