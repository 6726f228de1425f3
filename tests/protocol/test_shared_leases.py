"""One status issue's heartbeats renew all the claims of an instance."""

import anyio
import pytest

from runtime.agent.services import Mode
from runtime.domain.errors import Rejected, Unavailable
from runtime.domain.model.items import Change
from runtime.domain.rules.shared_leases import MAX_LEASE_COUNT
from runtime.testing.harness import virtual
from tests.protocol.agent_scripts import has_running_turns, list_claims, work_long

LEASE = 60
SETTINGS = 'limits.lease = "1m"\ntrackers.main.poll_interval = "20s"\n'


async def start_run(harness, settings="", agents=("IMP",), turn=work_long):
    harness.script.plan("*", turn)
    item = harness.offer()
    member = await harness.start(SETTINGS + settings, agents=agents)
    await harness.until(has_running_turns(harness))
    return member, item


def get_status_issue(harness):
    return harness.board.find("[IMP] Status", open=True)[0]


def fail_requests(*verbs):
    async def check_request(verb):
        if verb in verbs:
            raise Unavailable("No route.")

    return check_request


async def refuse_fetch(verb):
    if verb == "fetch":
        raise Rejected("Forbidden.")


async def spend_and_work(turn):
    turn.listener.spent(3, 100)
    await work_long(turn)


def list_run_prefixes(harness):
    return [turn.prefix for turn in harness.script.turns]


async def wait_for_takeover(harness, within):
    await harness.until(lambda: len(harness.script.turns) == 2, within=within)
    assert not harness.script.turns[0].running


@pytest.mark.parametrize(("agent_count", "expected_count"), [(1, 12), (4, 24)])
@virtual
async def test_the_writes_do_not_depend_on_the_number_of_items(harness, agent_count, expected_count):
    harness.script.plan("*", work_long)
    agents = [f"A{index}" for index in range(agent_count)]
    for _ in range(4):
        harness.offer()
    await harness.start(SETTINGS + "".join(f"agents.{name}.concurrency = 4\n" for name in agents), agents=agents)
    await anyio.sleep(LEASE + 10)
    before = harness.board.requests.copy()
    await anyio.sleep(4 * LEASE)
    requests = harness.board.requests - before
    assert (requests["update"], requests["edit_comment"], requests["read"]) == (expected_count, 0, 12)
    assert [turn.running for turn in harness.script.turns] == [True] * 4


@pytest.mark.parametrize(("prefix", "timeout"), [("RIVAL", LEASE + 10), ("IMP", 1.5 * LEASE + 10)])
@virtual
async def test_a_dead_instances_item_is_taken_over_with_its_spend(harness, prefix, timeout):
    member, item = await start_run(harness, turn=spend_and_work)
    await anyio.sleep(2 * LEASE)
    await member.kill()
    await harness.start(SETTINGS, agents=[prefix])
    await anyio.sleep(LEASE / 2)
    assert list_run_prefixes(harness) == ["IMP"]
    await wait_for_takeover(harness, timeout - LEASE / 2)
    assert [claim.spend.usd for claim in list_claims(harness, item)] == [0, 3]


@pytest.mark.parametrize("action", ["delete", "delete and restart", "delete before the first poll", "erase"])
@virtual
async def test_a_dead_instances_item_is_taken_over_without_its_status_record(harness, action):
    member, _ = await start_run(harness)
    rival = harness.create_member(SETTINGS, agents=["RIVAL"])
    if action != "delete before the first poll":
        await rival.start()
    await anyio.sleep(2 * LEASE)
    await member.kill()
    if action == "erase":
        harness.board.apply(get_status_issue(harness).id, Change(body="Notes"))
    else:
        harness.board.delete(get_status_issue(harness).id)
    if action == "delete and restart":
        await anyio.sleep(1.2 * LEASE)
        await rival.stop()
    if not rival.running:
        await rival.start()
    await anyio.sleep(0.9 * LEASE)
    assert list_run_prefixes(harness) == ["IMP"]
    await wait_for_takeover(harness, 1.2 * LEASE)


@virtual
async def test_a_takeover_resumes_when_the_status_issue_is_readable_again(harness):
    member, _ = await start_run(harness)
    rival = await harness.start(SETTINGS, agents=["RIVAL"])
    await anyio.sleep(LEASE)
    await member.kill()
    rival.request_hook = refuse_fetch
    await anyio.sleep(2 * LEASE)
    assert list_run_prefixes(harness) == ["IMP"]
    rival.request_hook = None
    await wait_for_takeover(harness, 6 * LEASE)


@virtual
async def test_an_untrusted_fleets_claim_lasts_while_it_is_renewed_and_its_spend_is_ignored(harness):
    harness.board.outsiders.add("stranger")
    member, item = await start_run(harness, "trackers.main.api_key = 'stranger'", turn=spend_and_work)
    rival = await harness.start(SETTINGS, agents=["RIVAL"])
    await anyio.sleep(3 * LEASE)
    assert rival.fleet.boards["main"].get_top_claim(item).note.source == "outsider"
    assert list_run_prefixes(harness) == ["IMP"]
    await member.kill()
    harness.board.apply(item, Change(add_labels=("agent/ready",), remove_labels=("agent/claimed",)))
    await anyio.sleep(LEASE / 2)
    assert list_run_prefixes(harness) == ["IMP"]
    await wait_for_takeover(harness, LEASE / 2 + 10)
    assert list_claims(harness, item)[-1].spend.usd == 0


@pytest.mark.parametrize("action", ["close", "delete", "erase", "revert", "refuse heartbeats"])
@virtual
async def test_the_run_continues_when_the_status_issue_is_unusable(harness, action):
    member, item = await start_run(harness)
    original = get_status_issue(harness)
    await harness.start(SETTINGS, agents=["RIVAL"])
    await anyio.sleep(LEASE + 5)
    if action == "refuse heartbeats":
        member.request_hook = fail_requests("update")
    elif action in ("close", "delete"):
        getattr(harness.board, action)(original.id)
    else:
        harness.board.apply(original.id, Change(body=original.body if action == "revert" else "Notes"))
    await anyio.sleep(2 * LEASE)
    assert [turn.running for turn in harness.script.turns] == [True]
    assert len(list_claims(harness, item)) == 1


@virtual
async def test_a_rival_that_cannot_see_the_renewals_does_not_take_over(harness):
    _, item = await start_run(harness)
    rival = await harness.start(SETTINGS.replace("20s", "1h"), agents=["RIVAL"])
    await anyio.sleep(2 * LEASE)
    rival.request_hook = refuse_fetch
    await anyio.sleep(2 * LEASE)
    assert list_run_prefixes(harness) == ["IMP"]
    assert harness.board.requests["delete_comment"] == 0 and len(list_claims(harness, item)) == 1


@virtual
async def test_a_claim_whose_edit_fails_lapses_despite_heartbeats(harness):
    async def work_and_fail(turn):
        await turn.work(LEASE)
        raise Unavailable("The provider is down.")

    member, item = await start_run(harness, turn=work_and_fail)
    member.request_hook = fail_requests("edit_comment")
    await harness.until(lambda: [claim.epoch for claim in list_claims(harness, item)][-1] == 2, within=3 * LEASE)


@virtual
async def test_a_forgotten_claim_expires_despite_heartbeats(harness):
    member, item = await start_run(harness, "agents.IMP.labels = ['other']\n", agents=["IMP", "ARCH"])
    await anyio.sleep(LEASE)
    assert list_claims(harness, item)[0].shared
    await harness.start(SETTINGS, agents=["RIVAL"])
    member.fleet.leadership.set_role("ARCH", "standby")
    await wait_for_takeover(harness, 2 * LEASE + 10)


@pytest.mark.parametrize("how", ["restart", "outage"])
@virtual
async def test_an_expired_claim_does_not_revive_when_its_instance_returns(harness, how):
    member, item = await start_run(harness)
    observer = await harness.start(SETTINGS + "agents.RIVAL.labels = ['other']", agents=["RIVAL"])
    await anyio.sleep(LEASE)
    member.request_hook = fail_requests("update", "comment", "edit_comment", "create")
    await anyio.sleep(1.4 * LEASE)
    assert not has_running_turns(harness)()
    board = observer.fleet.boards["main"]
    notes = board.mirror.notes(item)
    if how == "restart":
        await member.kill()
    member.request_hook = None
    if how == "restart":
        await member.start()
    await wait_for_takeover(harness, LEASE)
    await board.wait_for_poll()
    assert list_claims(harness, item)[-1].epoch == 2
    assert board.shared_lease.find_top_claim(board.mirror.entry(item), notes).expires_at < harness.now()


@virtual
async def test_a_deleted_claim_is_detected(harness):
    _, item = await start_run(harness)
    await anyio.sleep(LEASE)
    harness.board.delete_comment(item, harness.said(item)[0].id)
    await harness.until(lambda: list_claims(harness, item), within=LEASE / 2)


@virtual
async def test_a_shared_claim_is_edited_before_its_own_lease_ends(harness):
    _, item = await start_run(harness, "trackers.main.sweep_interval = '1h'")
    await anyio.sleep(MAX_LEASE_COUNT * LEASE)
    assert list_claims(harness, item)[0].lease == MAX_LEASE_COUNT * LEASE
    assert (harness.board.requests["edit_comment"], len(harness.script.turns)) == (1, 1)


@pytest.mark.parametrize("cause", ["coordination", "terminal"])
@virtual
async def test_claims_are_renewed_one_by_one_where_a_reader_may_not_use_the_status_issue(harness, cause):
    harness.script.plan("*", work_long)
    item, settings = harness.offer(), SETTINGS
    if cause == "coordination":
        settings += (
            'trackers.main.coordination = "other"\ntrackers.other.kind = "simulated"\nagents.IMP.tracker = "main"'
        )
    await harness.create_member(settings).start(Mode(terminal=True) if cause == "terminal" else None)
    await anyio.sleep(LEASE + 10)
    (claim,) = list_claims(harness, item)
    assert (claim.shared, claim.lease, harness.board.requests["edit_comment"]) == (None, LEASE, 3)
