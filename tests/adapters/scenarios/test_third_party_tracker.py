"""A third-party tracker that uses only `runtime.api` drives a fleet."""

from contextlib import asynccontextmanager

import anyio
import msgspec
import pytest

from runtime import plugins
from runtime.api import Comment, Item, TrackerProvider, Unavailable, bounded
from runtime.testing.harness import virtual
from runtime.testing.scripted import Turn

FLEET = '[trackers.main]\nkind = "minimal"\n'


class ReadOnlyClient:
    """Implements only `Client`."""

    def __init__(self):
        self.items, self.is_down = {}, False

    def create_item(self, title, *labels):
        name = f"CARD-{len(self.items) + 1}"
        self.items[name] = Item(
            id=name, identifier=name, title=title, state="up", state_type="unstarted", labels=labels
        )
        return name

    def update_item(self, name, **fields):
        self.items[name] = msgspec.structs.replace(self.items[name], **fields)

    async def candidates(self):
        if self.is_down:
            raise Unavailable("The tracker is down.")
        return [item_id for item_id in self.items.values() if item_id.open]

    async def fetch(self, ids):
        return [self.items[name] for name in ids if name in self.items]


class ClientWithComments(ReadOnlyClient):
    """Also implements `Recovery`, so that comments reach the fleet."""

    def __init__(self):
        super().__init__()
        self.comments = []

    def add_comment(self, name, text, now, author="reviewer"):
        number = len(self.comments) + 1
        times = {"created_at": now, "updated_at": now}
        self.comments.append(Comment(id=str(number), item_id=name, author=author, body=text, position=number, **times))
        self.update_item(name, updated_at=now)

    async def missed(self, item_id, after, max_count, max_bytes):
        return bounded(
            [comment for comment in self.comments if comment.item_id == item_id], after, max_count, max_bytes
        )


@pytest.fixture(params=[ReadOnlyClient, ClientWithComments])
def client(request):
    @asynccontextmanager
    async def connect(connection):
        yield board

    board = request.param()
    with plugins.registered("trackers", "minimal", TrackerProvider(kind="minimal", connect=connect)):
        yield board


with_comments = pytest.mark.parametrize("client", [ClientWithComments], indirect=True)


async def run_long_job(turn):
    await turn.work(3000)
    await turn.finish()


def get_phase(member, item_id):
    job = member.fleet.jobs.get_job(f"main/{item_id}")
    return job and job.phase


def is_finished(member, item_id):
    item = member.fleet.boards["main"].mirror.item(item_id)
    return item and item.state_type == "completed" and not get_phase(member, item_id)


@virtual
async def test_each_item_runs_once_although_the_tracker_stores_no_claim(harness, client, capsys):
    early, ignored = client.create_item("Early", "agent/ready"), client.create_item("Not offered")
    member = await harness.start(FLEET)
    assert "main is read-only" in capsys.readouterr().out
    late = client.create_item("Late", "agent/ready")
    await harness.until(lambda: is_finished(member, early) and is_finished(member, late))

    client.update_item(early, title="Early, reworded")
    await anyio.sleep(5 * 3600)  # past sweeps and a status cycle
    await member.kill()
    await member.start()
    await anyio.sleep(3600)
    assert [turn.item for turn in harness.script.turns] == [early, late]
    assert not harness.script.prompts(ignored) and not list(member.fleet.store.failed)
    assert member.fleet.leadership.is_owner("IMP") and member.fleet.tracking.next_cycle("IMP") == 4


@virtual
async def test_long_work_outlasts_its_lease_an_outage_and_a_crash(harness, client):
    harness.script.plan("*", run_long_job)
    member = await harness.start(FLEET)
    item_id = client.create_item("Long", "agent/ready")
    await anyio.sleep(2000)
    assert len(harness.script.turns) == 1 and harness.script.turns[0].running
    client.is_down = True
    await anyio.sleep(60)
    await member.kill()
    client.is_down = False
    await member.start()
    await harness.until(lambda: is_finished(member, item_id), within=4000)
    assert len(harness.script.turns) == 2


@virtual
async def test_holds_blockers_and_closing_are_obeyed(harness, client):
    harness.script.plan("*", run_long_job)
    member = await harness.start(FLEET)
    item_id = client.create_item("Long", "agent/ready")
    await harness.until(lambda: get_phase(member, item_id) == "working")
    client.update_item(item_id, labels=("agent/ready", "needs feedback"))
    await harness.until(lambda: get_phase(member, item_id) == "held")
    client.update_item(item_id, labels=("agent/ready",))
    await harness.until(lambda: get_phase(member, item_id) == "working")
    blocker = client.create_item("[OPS] Announce: CI is down", "Automation Tracking", "Priority/CI-Blocker")
    await harness.until(lambda: get_phase(member, item_id) == "suspended")
    client.update_item(blocker, state="down", state_type="completed")
    await harness.until(lambda: get_phase(member, item_id) == "working")
    client.update_item(item_id, state="down", state_type="canceled")
    await harness.until(lambda: not get_phase(member, item_id))
    assert not any(turn.running for turn in harness.script.turns)
    assert member.fleet.boards["main"].mirror.item(item_id).state_type == "canceled"


@virtual
async def test_an_item_that_a_user_offers_again_runs_again(harness, client):
    member = await harness.start(FLEET)
    item_id = client.create_item("Again", "agent/ready")
    await harness.until(lambda: is_finished(member, item_id))
    client.update_item(item_id, labels=())
    await anyio.sleep(60)
    client.update_item(item_id, labels=("agent/ready",))
    await harness.until(lambda: len(harness.script.turns) == 2 and is_finished(member, item_id))
    await anyio.sleep(3600)
    assert len(harness.script.turns) == 2


@virtual
async def test_a_person_can_lift_a_hold_that_the_fleet_placed(harness, client):
    harness.script.plan("*", lambda turn: turn.call("request_feedback", reason="Is this the design?"), Turn.finish)
    member = await harness.start(FLEET)
    item_id = client.create_item("Doubtful", "agent/ready")
    await harness.until(lambda: get_phase(member, item_id) == "held")
    await anyio.sleep(3600)
    assert get_phase(member, item_id) == "held"
    client.update_item(item_id, labels=("agent/ready", "needs feedback"))
    await anyio.sleep(60)
    client.update_item(item_id, labels=("agent/ready",))
    await harness.until(lambda: is_finished(member, item_id))


@with_comments
@virtual
async def test_an_answer_that_came_while_the_fleet_was_down_is_recovered(harness, client):
    harness.script.plan("*", lambda turn: turn.call("ask", question="Which?", options=["Red", "Green"]), Turn.finish)
    item_id = client.create_item("Paint it", "agent/ready")
    client.add_comment(item_id, "/imp an old remark", harness.now() - 100)
    member = await harness.start(FLEET)
    await harness.until(lambda: get_phase(member, item_id) == "parked")
    await anyio.sleep(60)
    await member.stop()
    for number in range(250):  # more than one page
        client.add_comment(item_id, f"Untrusted noise {number}", harness.now(), author="stranger")
    client.add_comment(item_id, "2", harness.now())
    await member.start()
    await harness.until(lambda: is_finished(member, item_id))
    first, second = harness.script.turns
    assert "an old remark" in first.text
    assert "Green" in second.text and "noise" not in second.text


@with_comments
@virtual
async def test_a_comment_reaches_the_running_agent(harness, client):
    harness.script.plan("*", run_long_job, Turn.finish)
    member = await harness.start(FLEET)
    item_id = client.create_item("Long", "agent/ready")
    await harness.until(lambda: harness.script.turns)
    client.add_comment(item_id, "/imp use the blue one", harness.now())
    await harness.until(lambda: is_finished(member, item_id))
    assert "use the blue one" in harness.script.turns[1].text
