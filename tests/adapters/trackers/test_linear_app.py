"""A Linear app's credentials, start-up check, sessions and attachments."""

import hmac
import json

import anyio
import pytest

from adapters.trackers.linear import provider
from adapters.trackers.linear.credentials import AppTokens
from runtime.api import Activity, AgentSessions, Attachment, Change, Comment, Item
from runtime.domain.errors import Rejected, SettingsError, Unauthorized, Unavailable
from runtime.domain.ports.tracker import Connection
from runtime.settings.load import parse_settings
from runtime.testing.harness import virtual
from tests.adapters.trackers.test_linear_payloads import Problems
from tests.support.fakes.linear.agents import CLIENT_SECRET
from tests.support.fakes.linear.clients import connect, create_driver
from tests.support.fakes.server import Response

pytestmark = pytest.mark.anyio
DAY = 86400


@pytest.fixture
def linear(monkeypatch):
    linear = create_driver(monkeypatch)
    linear.install_app()
    yield linear
    assert not linear.violations


@pytest.fixture
def problems():
    return Problems()


@pytest.fixture
async def client(linear, problems):
    async with connect(linear, now=linear.clock, observer=problems, trusted=["rita"]) as client:
        await client.check()
        yield client


async def read_concurrently(client):
    async with anyio.create_task_group() as tasks:
        for _ in range(6):
            tasks.start_soon(client.can_write, "rita")


def count_requests(linear, name):
    return sum(request.path == name for request in linear.requests)


async def test_concurrent_requests_share_one_renewal_before_expiry_and_one_after_a_401(linear, client, problems):
    linear.clock_offset += 26 * DAY
    await read_concurrently(client)
    assert len(linear.app.tokens) == 1
    linear.clock_offset += 2 * DAY
    await read_concurrently(client)
    assert len(linear.app.tokens) == 2 and 401 not in linear.server.statuses
    linear.app.revoke_tokens()
    await read_concurrently(client)
    assert (len(linear.app.tokens), await client.whoami(), problems.messages) == (3, "mate", [])


async def test_a_write_is_repeated_once_after_a_401_and_a_lasting_one_mints_no_more_tokens(linear, client):
    issue = linear.create_issue("Work")
    linear.app.revoke_tokens()
    await client.comment(issue["id"], "Once", "key")
    assert linear.list_comments(issue["id"]) == ["Once"]
    linear.server.inject_fault("POST", "User", 401, {"errors": [{"message": f"Bad {linear.app.tokens[-1]}"}]}, times=9)
    for _ in range(3):
        with pytest.raises(Unauthorized) as raised:
            await client.can_write("rita")
        assert "lin_oauth_" not in str(raised.value)
    assert len(linear.app.tokens) == 2


@virtual
async def test_a_day_of_rejected_tokens_stays_below_the_apps_limit(harness):
    tokens, discard_count = AppTokens(Connection(name="main", endpoint="https://linear.test", options=None), None), 0
    for _ in range(DAY // 60):
        tokens.token, tokens._expires_at = "token", float("inf")
        discard_count += tokens.discard_token("token")
        await anyio.sleep(60)
    assert 24 <= discard_count < 1000 / 30


async def test_a_failed_renewal_keeps_the_token_and_never_drops_a_write(linear, client):
    issue, linear.app.is_enabled = linear.create_issue("Work"), False
    linear.clock_offset += 28 * DAY
    await read_concurrently(client)
    assert count_requests(linear, "/oauth/token") == 2
    linear.clock_offset += 3 * DAY
    with pytest.raises(Unavailable, match="enable client credentials"):
        await client.comment(issue["id"], "Kept", "key")


def test_the_client_secret_is_masked_like_a_key(tmp_path):
    text = f"""trackers.main = {{kind = "linear", team = "ENG", client_id = "id", client_secret = "{CLIENT_SECRET}"}}
    executors.echo = {{kind = "command", command = ["true"]}}\n[agents.IMP]"""
    settings = parse_settings(text, tmp_path / "fleet.toml", {"LINEAR_API_KEY": "lin_api_unrelated"})
    assert settings.trackers["main"].api_key == CLIENT_SECRET and CLIENT_SECRET in settings.secrets


async def test_a_pasted_token_is_reported_and_its_expiry_explained(linear, problems):
    token = linear.service.create_key(linear.person, "lin_oauth_", DAY)
    async with connect(linear, {"client_id": ""}, api_key=token, observer=problems) as client:
        await client.check()
        assert ["expires, usually after 24 hours" in message for message in problems.messages] == [True]
        assert await client.open_session(linear.create_issue("Work")["id"]) is None
        linear.clock_offset += DAY
        with pytest.raises(Unauthorized, match=r"expires.*set client_id"):
            await client.can_write("rita")


@pytest.mark.parametrize(
    ("scope", "options", "connection", "message"),
    [
        ("write", {}, {}, "api_key .* scope `write`"),
        ("app:assignable", {}, {}, "client_id .* `app:assignable`"),
        ("app:mentionable", {}, {}, "client_id .* `app:mentionable`"),
        ("", {"team": "OPS"}, {}, "team names OPS.* Give the app access"),
        ("", {}, {"api_key": "wrong-secret"}, "api_key must be the app's client secret.* client is invalid"),
        ("", {}, {"trusted": []}, "reviewer is missing"),
    ],
)
async def test_startup_names_what_the_app_lacks(linear, scope, options, connection, message):
    linear.app.withheld_scopes = {scope}
    async with connect(linear, options, **{"trusted": ["rita"], **connection}) as client:
        with pytest.raises(SettingsError, match=rf"^trackers\.main\.{message}"):
            await client.check()


async def test_disabled_sessions_are_reported_and_not_requested(linear, problems):
    linear.bot["supportsAgentSessions"] = False
    async with connect(linear, trusted=["rita"], observer=problems) as client:
        await client.check()
        await client.changes(None)
        assert await client.open_session("id") is None
    assert ["Agent session events" in message for message in problems.messages] == [True]
    assert count_requests(linear, "SessionEvents") == 0


async def test_a_personal_key_and_the_off_setting_have_no_sessions(linear):
    key = linear.service.create_key(linear.person)
    for context in (connect(linear, api_key=key, is_polled=False), connect(linear, {"activities": "off"})):
        async with context as client:
            await client.changes(None)
            assert not isinstance(client, AgentSessions)
    assert count_requests(linear, "SessionEvents") == 0


async def test_an_idle_poll_is_two_requests_and_a_failed_read_of_sessions_loses_nothing(linear, client, problems):
    issues = [linear.create_issue(f"Work {number}") for number in range(7)]
    cursor = (await client.changes(None)).cursor
    sessions = [linear.delegate_issue(issue["id"]) for issue in issues]
    stop = linear.send_prompt(sessions[0], "Stop", signal="stop", has_comment=False)
    linear.clock_offset += 60
    linear.server.inject_fault("POST", "SessionEvents", 200, {"errors": [{"extensions": {"type": "forbidden"}}]})
    page = await client.changes(cursor)
    assert (len(page.items), page.session_events, len(problems.messages)) == (7, (), 1)
    page = await client.changes(page.cursor)
    expected = {*(("opened", session["id"]) for session in sessions), ("stopped", stop["id"])}
    assert {(event.kind, event.id) for event in page.session_events} == expected
    linear.clock_offset += 60
    before, page = len(linear.requests), await client.changes(page.cursor)
    assert (len(linear.requests) - before, page.session_events) == (2, [])
    assert sum(linear.service.costs[-2:]) * 3600 / provider.traits.poll_interval < 400_000  # a fifth of the points


async def test_the_feed_and_the_thread_show_each_prompt_once_and_none_of_linears_own_comments(linear, client):
    issue = linear.create_issue("Work")
    cursor, session = (await client.changes(None)).cursor, linear.delegate_issue(issue["id"])
    await client.post_activity(session["id"], Activity("response", "Finished."), "key")
    linear.send_prompt(session, "With a comment")
    linear.send_prompt(session, "With none", has_comment=False)
    linear.send_prompt(session, "Stop", signal="stop")
    other = linear.sessions.open_session(linear.workspace.add_user("other", app=True), issue, linear.person)
    linear.send_prompt(other, "For another app")
    page = await client.changes(cursor)
    for comments in (page.comments, (await client.read(page.items[0])).comments):
        people = sorted((comment.body, comment.recipient) for comment in comments if not comment.author_is_bot)
        assert people == [("For another app", ""), ("With a comment", "mate"), ("With none", "mate")]
        assert [comment.body for comment in comments if comment.author_is_bot] == [other["comment"]["body"]]


async def test_the_fleets_comment_stays_in_the_thread_when_it_becomes_a_sessions_root(linear, client):
    issue = linear.create_issue("Work")
    posted = await client.comment(issue["id"], "Claimed", "key")
    linear.sessions.open_session(linear.bot, issue, linear.person, linear.workspace.get("Comment", posted.id))
    assert (await client.missed(issue["id"], None, 10, 1000)).comments == [posted]


async def test_a_stop_signal_is_no_comment_on_a_later_page_of_the_feed(linear, client):
    issue = linear.create_issue("Work")
    page, session = await client.changes(None), linear.delegate_issue(issue["id"])
    linear.send_prompt(session, "Stop", signal="stop")
    for _ in range(20):
        linear.add_comment(issue["id"], "Later")
    linear.clock_offset += 60
    await client.can_write("rita")  # its reply sets the client's clock
    first = await client.changes(page.cursor)
    second = await client.changes(first.cursor)
    assert first.more and [comment.body for comment in (*first.comments, *second.comments)] == ["Later"] * 20


async def test_a_lost_reply_repeats_no_session_and_no_activity(linear, client):
    item_id, question = linear.create_issue("Work")["id"], Activity("question", "Which?", ("Red", "x" * 300))
    linear.server.inject_fault("POST", "OpenSession", applied=True)
    linear.server.inject_fault("POST", "PostActivity", applied=True)
    with pytest.raises(Unavailable):
        await client.open_session(item_id)
    session_id = await client.open_session(item_id)
    with pytest.raises(Unavailable):
        await client.post_activity(session_id, question, "key")
    await client.post_activity(session_id, question, "key")
    (session,), (activity,) = map(linear.workspace.find_rows, ("AgentSession", "AgentActivity"))
    assert session["status"] == "awaitingInput"
    assert [option["value"] for option in activity["signalMetadata"]["options"]] == ["Red", "2"]


async def test_progress_is_omitted_by_the_setting_and_when_the_quota_is_low(linear, client):
    session, progress = (
        linear.delegate_issue(linear.create_issue("Work")["id"]),
        Activity("action", "ls", is_progress=True),
    )
    async with connect(linear, {"activities": "status"}) as quiet:
        await quiet.post_activity(session["id"], progress, "a")
    await client.post_activity(session["id"], progress, "b")
    linear.service.budgets[linear.bot["id"]]["requests"].remaining = 100
    await client.post_activity(session["id"], Activity("response", "Done"), "c")
    await client.post_activity(session["id"], progress, "d")
    assert linear.list_activities(session) == [("action", "ls"), ("response", "Done")]


async def test_an_app_is_never_assigned_and_can_be_removed_as_the_delegate(linear, client):
    linear.delegate_issue((issue := linear.create_issue("Work"))["id"])
    (item,) = await client.fetch([issue["id"]])
    assert (item.assignees, item.delegate) == (("rita",), "mate")
    with pytest.raises(Rejected, match="is an app"):
        await client.update(item, Change(assignees=("mate",)))
    item = await client.update(item, Change(remove_delegate=True))
    assert (item.assignees, item.delegate) == (("rita",), "")


async def test_an_agent_session_delivery_is_verified_like_any_other(linear, client):
    payload = {"type": "AgentSessionEvent", "action": "created", "agentSession": {"id": "s"}, "promptContext": "<a/>"}
    for age, secret, expected in ((0, "secret", True), (120, "secret", False), (0, "other", False)):
        body = json.dumps(payload | {"webhookTimestamp": int((linear.clock() - age) * 1000)}).encode()
        headers = {"linear-signature": hmac.new(secret.encode(), body, "sha256").hexdigest()}
        assert client.authentic(headers, body, "secret") is expected


async def test_only_files_in_linears_storage_are_listed_and_get_the_credential(linear, client):
    storage, hosts, serve = linear.service.storage, [], linear.server.fake
    image, log = (
        storage.upload_file(b"PNG"),
        storage.upload_file(Response(302, None, {"location": "https://cdn.invalid/f"})),
    )
    foreign = (
        "https://uploads.linear.app.example.org/a/b",
        "https://uploads.linear.app@example.org/a/b",
        f"{image}/../x",
    )
    body = f"![shot\\_1.png](<{image}?signature=abc>) {' '.join(foreign)}"
    item = Item(id="1", identifier="1", title="", body=body, state="", state_type="started")
    comment = Comment(id="c", item_id="1", author="rita", body=f"See {log}. And {image}", position=1)
    first, second = await client.list_attachments(item, [comment])
    assert (first, second.url, second.comment_id) == (Attachment(url=image, name="shot_1.png"), log, "c")

    def record_request(request):
        hosts.append((request.headers["host"], "authorization" in request.headers))
        return Response(200, b"LOG") if request.headers["host"] == "cdn.invalid" else serve(request)

    linear.server.fake = record_request
    assert [await client.download_attachment(each, 3) for each in (first, second)] == [b"PNG", b"LOG"]
    assert hosts == [("uploads.linear.app", True), ("uploads.linear.app", True), ("cdn.invalid", False)]
    for url, max_bytes in ((image, 2), (image[:-1], 9), (foreign[0], 9)):
        with pytest.raises(Rejected):
            await client.download_attachment(Attachment(url=url, name="x"), max_bytes)
    assert len(hosts) == 5
