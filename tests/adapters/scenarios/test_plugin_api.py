"""What docs/extending.md promises to an actor or a tool pack, used as a plugin uses it."""

from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest
from msgspec import Struct

from runtime import plugins
from runtime.api import (
    FLEET,
    BoardmateError,
    Change,
    Condition,
    Draft,
    Duration,
    ItemChanged,
    ItemHeld,
    JobChanged,
    Kind,
    Message,
    Notice,
    Restart,
    RunEnded,
    SettingsError,
    Tick,
    tool,
)
from runtime.testing.harness import virtual
from runtime.testing.scripted import Script
from tests.adapters.scenarios.runner import start_fleet
from tests.support.fakes.server import Response, Server
from tests.system.install import typed_plugin

FLEET_FILE = '[[actors]]\nkind = "probe"\n'


@contextmanager
def register_probe(name="probe", **class_attributes):
    """Register a kind that records what it gets, and yield the list of its instances."""
    instances = []

    class Probe(Kind):
        async def start(self):
            self.messages, self.is_stopped = [], False
            instances.append(self)

        async def receive(self, message):
            if message == Tick("crash"):
                raise RuntimeError("Crash requested.")
            self.messages.append(message)
            return len(self.messages)

        async def stop(self):
            self.is_stopped = True

    with plugins.registered("actors", name, type("Probe", (Probe,), class_attributes)):
        yield instances


async def start_probe_fleet(member):
    """Plugin actors start just after the fleet is ready."""
    await member.start()
    await anyio.sleep(1)
    return member


@pytest.fixture
def probes():
    with register_probe() as instances:
        yield instances


@pytest.mark.parametrize("method", ["say", "notice"])
@pytest.mark.parametrize("interruption", ["none", "stop", "kill", "lose state"])
@virtual
async def test_a_keyed_comment_is_posted_once(harness, probes, method, interruption):
    member = await start_probe_fleet(harness.create_member(FLEET_FILE))
    item = harness.board.create("Topic").id
    await anyio.sleep(30)
    for _ in range(2):
        receipts = [getattr(probes[-1].context.board, method)(FLEET, item, "Hello.", key="k") for _ in range(2)]
        assert [(await receipt.wait()).sent for receipt in receipts] == [True, True]
        assert len(harness.said(item, "Hello.")) == 1
        await anyio.sleep(3600)
        if interruption != "none":
            await (member.kill() if interruption == "kill" else member.stop())
            if interruption == "lose state":
                member.lose_state()
            await start_probe_fleet(member)


@virtual
async def test_a_keyed_item_is_created_once(harness, probes):
    member = await start_probe_fleet(harness.create_member(FLEET_FILE))
    item_ids = set()
    for _ in range(3):
        item_ids.add((await probes[-1].context.board.create(FLEET, Draft(title="Report"), key="k").wait()).item_id)
        await member.stop()
        if len(probes) == 2:
            member.lose_state()
        await start_probe_fleet(member)
    assert [item.id for item in harness.board.find("Report")] == list(item_ids)


@virtual
async def test_without_a_key_every_call_writes(harness, probes):
    await start_probe_fleet(harness.create_member(FLEET_FILE))
    board, item = probes[0].context.board, harness.board.create("Topic").id
    for label in ("first", "second"):
        await board.create(FLEET, Draft(title="Report")).wait()
        board.say(FLEET, item, "Said.")
        board.notice(FLEET, item, "Noticed.")
        await board.update(FLEET, item, Change(add_labels=(label,))).wait()
    assert [len(harness.said(item, text)) for text in ("Said.", "Noticed.")] == [2, 2]
    assert (len(harness.board.find("Report")), harness.board.item(item).labels) == (2, ("first", "second"))
    assert [note.text for note in board.mirror.notes(item)] == ["Said.", "Noticed."] * 2


@virtual
async def test_a_keyed_update_is_queued_once_during_an_outage(harness, probes):
    await start_probe_fleet(harness.create_member(FLEET_FILE))
    board, item = probes[0].context.board, harness.board.create("Topic").id
    harness.down = True
    receipts = [board.update(FLEET, item, Change(add_labels=(label,)), key="k") for label in ("first", "second")]
    await anyio.sleep(60)
    harness.down = False
    assert (await receipts[1].wait()).sent
    assert harness.board.item(item).labels == board.mirror.item(item).labels == ("first",)


@virtual
async def test_a_comment_wakes_an_agent_and_a_notice_does_not(harness, probes):
    await start_probe_fleet(harness.create_member(FLEET_FILE))
    board, item = probes[0].context.board, harness.board.create("Topic").id
    board.notice(FLEET, item, "/imp what do you think?")
    await anyio.sleep(600)
    assert harness.script.turns == []
    board.say(FLEET, item, "/imp what do you think?", key="k")
    assert [turn.prefix for turn in await harness.until(lambda: harness.script.turns)] == ["IMP"]


@virtual
async def test_values_persist_across_a_restart(harness, probes):
    member = await start_probe_fleet(harness.create_member(FLEET_FILE))
    probes[0].context.values["state"] = {"seen": ["1"]}
    await member.stop()
    await start_probe_fleet(member)
    assert (probes[0].is_stopped, dict(probes[1].context.values)) == (True, {"state": {"seen": ["1"]}})


@virtual
async def test_metrics_and_announcements(harness, probes):
    member = await start_probe_fleet(harness.create_member(FLEET_FILE))
    context = probes[0].context
    for _ in range(2):
        context.metrics.counter("probes", "Probes that ran.").inc()
    context.metrics.gauge("depth", "Queue depth.", ["queue"]).labels("main").set(7)
    get_value = member.fleet.metrics.registry.get_sample_value
    assert (get_value("boardmate_probes_total"), get_value("boardmate_depth", {"queue": "main"})) == (2, 7)

    notice = Notice(message="The disk is full", priority="High", condition=Condition(key="disk"))
    created = await context.tracking.announce(FLEET, notice).wait()
    assert context.tracking.announce(FLEET, notice) is None
    (announcement,) = context.tracking.read_announcements()
    assert (announcement.message, announcement.item.id) == ("The disk is full", created.item_id)
    await context.tracking.close_announcement(FLEET, announcement, "Space was freed.").wait()
    assert not harness.board.item(created.item_id).open
    assert (await context.tracking.last_state("IMP")).cycle.entry.item.open


@pytest.mark.parametrize(("scope", "instance_count"), [("fleet", 1), ("tracker", 1), ("agent", 2)])
@virtual
async def test_scope_and_options(harness, scope, instance_count):
    class Options(Struct, frozen=True):
        interval: Duration
        file: Path

    with register_probe(scope=scope, Options=Options) as probes:
        member = await harness.start(FLEET_FILE + 'interval = "15m"\nfile = "a.txt"', agents=("IMP", "REV"))
        await anyio.sleep(10)
    assert [probe.context.options for probe in probes] == [Options(900, member.directory / "a.txt")] * instance_count
    assert {probe.context.board.name for probe in probes} == {"main"}
    if scope == "agent":
        assert {probe.context.agent.prefix for probe in probes} == {"IMP", "REV"}


@virtual
async def test_subscriptions_deliver_the_fleets_messages(harness):
    with register_probe(subscribes=(ItemChanged, ItemHeld, JobChanged, RunEnded)) as probes:
        await start_probe_fleet(harness.create_member(FLEET_FILE))
        item, held_item = harness.offer(), harness.board.create("Held").id
        await harness.until(lambda: not harness.board.item(item).open)
        harness.board.label(held_item, probes[0].context.board.labels.hold)
        await harness.until(lambda: ItemHeld(f"main/{held_item}") in probes[0].messages)
    assert {ItemChanged(f"main/{item}"), JobChanged(f"main/{item}")} <= set(probes[0].messages)
    assert [message.key for message in probes[0].messages if isinstance(message, RunEnded)] == [f"main/{item}"]


@virtual
async def test_timers_children_and_tasks_end_with_the_actor(harness):
    class Ping(Message, frozen=True):
        pass

    async def record_cancellation():
        try:
            await anyio.sleep_forever()
        finally:
            cancellations.append(True)

    cancellations = []
    with register_probe(restart=Restart(backoff=5)) as probes, register_probe("child") as children:
        await start_probe_fleet(harness.create_member(FLEET_FILE))
        context = probes[0].context
        context.subscribe(Ping)
        context.publish(Ping())
        context.after(10, Tick("once"))
        context.every(25, Tick("repeated"))
        context.background(record_cancellation)
        assert await context.spawn("child").ask(Ping(), timeout=5) == 1
        started_at = context.now()
        await anyio.sleep(60)
        assert context.now() - started_at == pytest.approx(60)
        assert probes[0].messages == [Ping(), Tick("once"), Tick("repeated"), Tick("repeated")]

        context.after(0, Tick("crash"))
        await anyio.sleep(4)
        assert (len(probes), children[0].is_stopped, cancellations) == (1, True, [True])
        await anyio.sleep(60)
    assert (len(probes), probes[1].messages, str(harness.crashes.pop())) == (2, [], "Crash requested.")


@virtual
async def test_a_typed_plugin_with_deferred_annotations_runs(harness):
    async def refuse(current, target: typed_plugin.Target):
        """Always fails."""
        raise BoardmateError("Not today.")

    async def run_turn(turn):
        for name in ("describe_item", "refuse"):
            await turn.call(name)
        await turn.finish()

    harness.script.plan("*", run_turn)
    with (
        plugins.registered("actors", "probe", typed_plugin.Greeter),
        plugins.registered("tools", "typed", lambda *pack: [*typed_plugin.build_tool_pack(*pack), tool(refuse)]),
    ):
        await harness.start(FLEET_FILE + '[trackers.main]\ntools = ["typed"]')
        item = harness.offer("Paint the shed")
        await harness.until(lambda: not harness.board.item(item).open)
    assert harness.script.turns[0].results[:2] == [{"title": "Paint the shed"}, {"error": "Not today."}]
    (welcome,) = harness.board.find("Welcome")
    assert (welcome.labels, len(harness.said(welcome.id, "Hello."))) == (("greeted",), 1)


@pytest.mark.anyio
async def test_a_tool_queues_a_call_to_its_own_tracker(tmp_path):
    card = {"id": "7", "identifier": "7", "title": "Card", "state": "up", "state_type": "unstarted"}
    card |= {"labels": ["agent/ready"]}
    replies = {"/main/cards": [card], "/main/cards/7": card, "/main/cards/7/pin": "pinned"}
    script = Script()
    script.plan("*", lambda turn: turn.call("pin_item"), lambda turn: turn.finish())
    with (
        Server(lambda request: Response(200, replies[request.path])) as server,
        plugins.registered("trackers", "cards", typed_plugin.provider),
        plugins.registered("tools", "cards", typed_plugin.build_tool_pack),
    ):
        async with start_fleet(tmp_path, {"kind": "cards", "endpoint": server.url}, script) as fleet:
            await fleet.wait_until(lambda: script.turns and script.turns[0].results)
    assert script.turns[0].results == [{"status": "done"}]
    assert [request.path for request in server.requests if request.is_write] == ["/main/cards/7/pin"]


@pytest.mark.anyio
async def test_a_function_that_cannot_be_a_tool_stops_start_up(tmp_path):
    async def broken(current): ...

    with (
        plugins.registered("tools", "broken", lambda name, settings: [tool(broken)]),
        pytest.raises(SettingsError, match="tool broken is invalid: it must take two positional parameters"),
    ):
        async with start_fleet(tmp_path, {"kind": "local", "tools": ["broken"]}, Script()):
            pytest.fail("The fleet started.")
