"""The daily digest, on a virtual clock that starts at 01:00 UTC. A test skips hours by moving the fleet's clock."""

from datetime import UTC, datetime
from itertools import count

import anyio
import msgspec
import pytest

from actors import nudger
from actors.digest import MAX_TIMER_DELAY
from runtime.app.reload import apply_settings
from runtime.control.digest import build_digest
from runtime.domain.errors import SettingsError
from runtime.domain.model.accounts import ItemAccount
from runtime.domain.model.results import Charge
from runtime.domain.rules.digest import parse_schedule, select_last_time
from runtime.domain.text.chat_markup import neutralize_markup
from runtime.settings.load import parse_settings
from runtime.testing.harness import EPOCH, virtual
from tests.support.past_results import DAY, add_result

HOUR = 3600
SETTINGS = """
[trackers.main]
poll_interval = "60s"
[nudge]
urls = ["json://127.0.0.1/secret-path"]
digest = "01:10 UTC"
"""
numbers = count(1)


@pytest.fixture
def sent(monkeypatch):
    """The title and the body of each digest that reaches the targets."""
    digests = []

    async def record_nudge(urls, title, body):
        if "digest" in title:
            digests.append((title, body))

    monkeypatch.setattr(nudger, "send_nudge", record_nudge)
    return digests


def record_outcome(member, outcome="merged", title="Fix it", usd=2, **fields):
    add_result(member.fleet.results.ledger, next(numbers), title, outcome, member.now() - 1, usd=usd, **fields)


async def skip_time(harness, seconds):
    """Move the board's and the fleets' clocks forward, as when a machine sleeps, and wait for the next timer."""
    harness._started_at -= seconds
    await anyio.sleep(MAX_TIMER_DELAY + 5)


async def set_schedule(member, schedule):
    member.tables["nudge"]["digest"] = schedule
    text = msgspec.toml.encode(member.tables).decode()
    await apply_settings(member.fleet, parse_settings(text, member.directory / "fleet.toml", {}))
    await anyio.sleep(5)


@virtual
async def test_the_digest_reports_real_work_at_its_time(harness, sent):
    async def run_agent(turn):
        turn.listener.spent(usd=1.5, tokens=700)
        await turn.call("finish", summary="Done.")

    harness.script.plan("*", run_agent)
    harness.offer("Answer the audit")
    await harness.start(SETTINGS)
    await harness.until(lambda: sent, within=700)
    assert 600 <= harness.now() - EPOCH < 615
    start = datetime.fromtimestamp(EPOCH + 600 - DAY, UTC)
    assert sent == [
        (
            "Boardmate digest: 1 completed",
            f"Since {start:%Y-%m-%d %H:%M} (UTC).\nSpend: $1.50 in 1 run.\n\nCompleted:\n- #1 Answer the audit: $1.50",
        )
    ]


@virtual
async def test_there_is_no_digest_by_default_or_for_a_day_without_work(harness, sent):
    member = await harness.start(SETTINGS.replace('digest = "01:10 UTC"', ""))
    record_outcome(member, "waiting")
    await skip_time(harness, 2 * DAY)
    await set_schedule(member, "01:00 UTC")
    await skip_time(harness, DAY)
    assert sent == []
    record_outcome(member)
    await skip_time(harness, DAY)
    assert [title for title, _ in sent] == ["Boardmate digest: 1 waiting, 1 merged"]


@virtual
async def test_restarts_and_reloads_do_not_repeat_a_digest(harness, sent):
    member = await harness.start(SETTINGS)
    record_outcome(member, title="First")
    await anyio.sleep(610)
    record_outcome(member, title="Second")
    await anyio.sleep(1)
    await member.kill()
    await member.start()
    await set_schedule(member, "01:15 UTC")
    await anyio.sleep(400)
    assert len(sent) == 1
    await skip_time(harness, DAY)
    assert len(sent) == 2 and "Second" in sent[1][1] and "First" not in sent[1][1]

    await set_schedule(member, "")
    await set_schedule(member, "01:30 UTC")
    record_outcome(member)
    await anyio.sleep(400)
    assert len(sent) == 2


@virtual
async def test_downtime_gets_one_digest_that_covers_all_of_it(harness, sent):
    member = await harness.start(SETTINGS)
    record_outcome(member)
    await member.stop()
    harness._started_at -= 5 * DAY
    await member.start()
    await anyio.sleep(30)
    assert [title for title, _ in sent] == ["Boardmate digest: 1 merged"]
    record_outcome(member)
    await anyio.sleep(700)  # past that day's own time
    assert len(sent) == 1


@virtual
async def test_a_standby_sends_no_digest_until_the_day_after_its_takeover(harness, sent):
    owner = await harness.start(SETTINGS)
    standby = await harness.create_member(SETTINGS).start(wait=False)
    await harness.until(lambda: standby.fleet.leadership.is_standby("IMP"))
    for member in (owner, standby):
        record_outcome(member)
    await anyio.sleep(700)
    await owner.stop()
    await harness.until(lambda: standby.fleet.leadership.is_owner("IMP"))
    await anyio.sleep(30)
    assert len(sent) == 1
    record_outcome(standby, "abandoned")
    await skip_time(harness, DAY)
    assert [title for title, _ in sent[1:]] == ["Boardmate digest: 1 abandoned"]


@virtual
async def test_a_standby_sends_the_digest_that_the_owner_did_not_live_to_send(harness, sent):
    owner = await harness.start(SETTINGS)
    standby = await harness.create_member(SETTINGS).start(wait=False)
    await anyio.sleep(570)
    for member in (owner, standby):
        record_outcome(member)
    await anyio.sleep(1)
    await owner.kill()
    await harness.until(lambda: sent, within=3000)
    await anyio.sleep(10)
    await standby.kill()
    await owner.start(wait=False)
    await harness.until(lambda: owner.fleet.leadership.is_owner("IMP"), within=3000)
    await anyio.sleep(700)
    assert [title for title, _ in sent] == ["Boardmate digest: 1 merged"]


def test_a_time_from_a_clock_that_was_far_ahead_does_not_stop_the_digest():
    assert select_last_time([EPOCH - DAY, EPOCH + 60, EPOCH + DAY], EPOCH) == EPOCH + 60


@virtual
async def test_the_title_and_question_in_a_nudge_stay_text(harness, sent):
    harness.script.plan("*", lambda turn: turn.call("ask", question="Tell <!channel> about [it](https://example.org)?"))
    harness.offer("A digest for @everyone")
    await harness.start(SETTINGS)
    ((title, body),) = await harness.until(lambda: sent)
    assert "for \uff20everyone" in title and "Tell \u2039!channel> about [it] (https://example.org)?" in body


def test_only_markup_is_neutralized():
    plain = 'git@example.org:a/b, 2 < 3, a @ b, trusted = ["x"] in [trackers.main], http://[::1]:80/a?b=c&d#e'
    assert neutralize_markup(plain) == plain
    text = "a@everyone.com _@all_ @**all** <@U1> <users/all> <a href=x> [a]: https://example.org/@here"
    assert not set("@<") & set(result := neutralize_markup(text)) and result.endswith(
        "[a] : https://example.org/%40here"
    )


@virtual
async def test_titles_stay_text_and_the_lists_are_bounded(harness):
    member = await harness.start(SETTINGS)
    title = "@everyone <!channel> <@U1> [a](b)\njson://127.0.0.1/secret-path " + "ü" * 500
    for outcome in ("merged", "completed", "abandoned", "waiting"):
        for _ in range(5):
            record_outcome(member, outcome, title, url="https://example.org/@here/" + "a" * 170)
    record_outcome(member, title="Unpriced", usd=None)
    nudge = await build_digest(member.fleet, member.now() - HOUR, member.now(), "Europe/Berlin")
    assert nudge.title == "Boardmate digest: 5 waiting, 6 merged, 5 completed, 5 abandoned"
    assert "Spend: at least $40.00 in 21 runs, at least $6.67 per merged pull request.\nMerge rate: 55%." in nudge.body
    body = neutralize_markup(nudge.body)
    assert "\uff20everyone \u2039!channel>" in body and "https://example.org/%40here/" in body
    assert not set("@<") & set(body) and "](" not in body and "secret-path" not in body
    assert "- and 3 more" in nudge.body and len(nudge.body) < 3000


@virtual
async def test_the_digest_lists_the_costliest_work_that_ended_in_its_period(harness):
    member = await harness.start(SETTINGS)
    ledger, now = member.fleet.results.ledger, member.now()
    add_result(ledger, 1, "Earlier", "merged", now - 2 * HOUR, usd=9)
    ledger.add_charge(
        ledger.get_result("main/BOARD-1"), Charge(now - 5, "IMP", "", "", usd=1, run_count=1), ItemAccount()
    )
    add_result(ledger, 2, "Costly", "merged", now - 20, usd=5)
    add_result(ledger, 3, "Unpriced", "merged", now - 10, usd=None)
    nudge = await build_digest(member.fleet, now - HOUR, now, "UTC")
    assert nudge.body.endswith("Merged:\n- BOARD-2 Costly: $5.00\n- BOARD-3 Unpriced: cost unknown")


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("2027-03-27T02:30+01:00", ["2027-03-28T03:30+02:00", "2027-03-29T02:30+02:00"]),
        ("2027-10-30T02:30+02:00", ["2027-10-31T02:30+02:00", "2027-11-01T02:30+01:00"]),
    ],
)
def test_a_skipped_or_repeated_time_is_due_once(after, expected):
    schedule, at = parse_schedule("02:30 Europe/Berlin"), datetime.fromisoformat(after).timestamp()
    for text in expected:
        at = schedule.get_next_time(at)
        assert at == datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("text", "time_of_day", "zone"),
    [
        ("8:30", "08:30:00", "None"),
        (" 6 PM  america/new york ", "18:00:00", "America/New_York"),
        ("8:00 America/Toronto", "08:00:00", "America/Toronto"),
        ("12:15am +02:00", "00:15:00", "UTC+02:00"),
    ],
)
def test_a_schedule_is_read_as_people_write_it(text, time_of_day, zone):
    schedule = parse_schedule(text)
    assert (str(schedule.time_of_day), str(schedule.zone)) == (time_of_day, zone)


@pytest.mark.parametrize("text", ["daily", "8", "24:00", "8:60", "13pm", "08:00 Mars/Olympus"])
@virtual
async def test_the_fleet_file_rejects_a_bad_schedule(harness, text):
    member = harness.create_member(f'nudge.digest = "{text}"')
    with pytest.raises(SettingsError, match=rf"nudge\.digest.*{text.split()[-1]}"):
        parse_settings(msgspec.toml.encode(member.tables).decode(), member.directory / "fleet.toml", {})
