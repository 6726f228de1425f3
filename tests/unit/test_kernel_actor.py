import anyio
import pytest

from runtime.kernel import ActorStopped
from tests.support.actors import Alarm, Crash, Note, Sleep, make_delay_hook, open_tree, virtual_backend  # noqa: F401

pytestmark = pytest.mark.anyio


async def test_messages_are_handled_in_order_one_at_a_time_and_urgent_ones_first():
    async with open_tree() as tree:
        ref = await tree.start()
        ref.tell(Sleep(5))
        await anyio.sleep(1)
        ref.tell(Note(1))
        ref.tell(Note(2))
        assert await ref.ask(Alarm(3), 10) == 3
    assert tree.log[1:4] == [(5, "a", 3), (5, "a", 1), (5, "a", 2)]


async def test_send_waits_for_a_free_slot_and_loses_nothing():
    async with open_tree() as tree:
        ref = tree.spawn(capacity=2)
        for n in range(300):
            await ref.send(Note(n))
            assert len(ref.mailbox) <= 2
        await ref.ask(Note(300), 1)
    assert [event for *_, event in tree.log[1:-1]] == list(range(301))


async def test_a_busy_actor_does_not_starve_others():
    async with open_tree() as tree:
        busy, other = await tree.start(), await tree.start("b")
        for n in range(1000):
            busy.tell(Note(n))
        await other.ask(Note("served"), 1)
        assert len(busy.mailbox) > 0


@pytest.mark.parametrize("queued", [0, 1])
async def test_ask_times_out_while_waiting_for_the_reply_or_for_a_slot(queued):
    async with open_tree() as tree:
        ref = tree.spawn(capacity=1, on_start=make_delay_hook(5))
        for _ in range(queued):
            ref.tell(Note())
        with pytest.raises(TimeoutError, match="/a did not answer Note in 2 s"):
            await ref.ask(Note("start_late_task"), 2)
        assert await ref.ask(Note("next"), 10) == "next"


async def test_ask_raises_the_handlers_error_and_the_restarted_actor_replies_again():
    async with open_tree() as tree:
        ref = tree.spawn()
        with pytest.raises(ValueError, match="crash"):
            await ref.ask(Crash(), 1)
        assert await ref.ask(Note(1), 5) == 1
    assert tree.crashes == [("/a", ValueError)]


async def test_senders_do_not_block_on_a_terminated_actor():
    async def assert_ask_fails():
        with pytest.raises(ActorStopped):
            await ref.ask(Sleep(50), 100)

    async with open_tree() as tree:
        ref = tree.spawn(capacity=1)
        async with anyio.create_task_group() as tasks:
            for _ in range(3):  # being handled, in the mailbox, waiting for a slot
                tasks.start_soon(assert_ask_fails)
            await anyio.sleep(1)
            await tree.root.stop("a")
        await assert_ask_fails()
        await ref.send(Note())
        assert not ref.tell(Note())
        assert anyio.current_time() - tree.started_at == pytest.approx(1)


async def test_timers_fire_repeat_and_are_replaced_or_cancelled():
    async with open_tree() as tree:
        cell = (await tree.start()).cell
        cell.after(1, Note("once"))
        cell.after(3, Note("once"))
        cell.every(2, Note("often"))
        cell.after(1, Note("never"))
        cell.cancel_timer(Note("never"))
        await anyio.sleep(5)
        cell.cancel_timer(Note("often"))
        await anyio.sleep(10)
    assert tree.log[1:-1] == [(2, "a", "often"), (3, "a", "once"), (4, "a", "often")]


async def test_ticks_during_a_slow_handler_are_coalesced_and_can_still_be_cancelled():
    async with open_tree() as tree:
        ref = await tree.start(capacity=1)
        ref.tell(Sleep(21))
        ref.cell.every(2, Note("often"))
        ref.cell.after(1, Note("never"))
        ref.cell.after(3, Alarm("urgent"))
        await anyio.sleep(5)
        ref.cell.cancel_timer(Note("never"))
        await anyio.sleep(16.5)
    assert tree.log[1:-1] == [(21, "a", "urgent"), (21, "a", "often")]


async def test_timers_and_tasks_end_at_a_restart_and_subscriptions_persist():
    async def start_late_task(cell):
        cell.after(0, Note("start_late_task"))
        cell.background(anyio.sleep_forever)

    async with open_tree() as tree:
        ref = await tree.start(subscribes=(Note,), on_stop=start_late_task)
        ref.cell.every(1, Note("tick"))
        ref.cell.background(anyio.sleep_forever)
        ref.tell(Sleep(1.5))
        ref.tell(Crash())
        await anyio.sleep(2)
        tree.system.bus.publish(Note("between"))
        await anyio.sleep(10)
    tree.system.bus.publish(Note("after"))
    assert [event for *_, event in tree.log] == ["start", "stop", "start", "between", "stop"]
    assert (tree.crashes, tree.system.bus.dropped) == ([("/a", ValueError)], 0)


async def raise_error(cell=None):
    raise KeyError


async def test_an_error_in_a_background_task_is_a_crash():
    async with open_tree() as tree:
        ref = await tree.start()
        ref.cell.background(raise_error)
        await anyio.sleep(2)
    assert (tree.crashes, ref.restarts) == ([("/a", KeyError)], 1)


@pytest.mark.parametrize(("on_stop", "error"), [(raise_error, KeyError), (make_delay_hook(99), TimeoutError)])
async def test_exit_is_final_even_if_the_stop_hook_fails_or_hangs(on_stop, error):
    async with open_tree() as tree:
        ref = await tree.start(on_stop=on_stop)
        ref.tell(Note("unread"))
        ref.cell.exit()
        await anyio.sleep(50)
        assert not tree.root.refs
    assert (tree.log, tree.crashes) == ([(0, "a", "start")], [("/a", error)])
