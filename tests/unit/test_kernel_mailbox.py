import anyio
import pytest

from runtime.kernel import Bus, Mailbox
from tests.support.actors import Alarm, Changed, Note, virtual_backend  # noqa: F401

pytestmark = pytest.mark.anyio


def drain_mailbox(mailbox):
    return list(iter(mailbox.take, None))


async def test_each_queue_is_bounded_and_the_urgent_one_is_served_first():
    mailbox = Mailbox(2)
    assert [mailbox.offer(kind(n)) for kind in (Note, Alarm) for n in range(3)] == [True, True, False] * 2
    assert [await mailbox.get() for _ in range(len(mailbox))] == [Alarm(0), Alarm(1), Note(0), Note(1)]


async def test_a_merging_message_keeps_its_position_and_takes_no_slot():
    mailbox = Mailbox(1)
    assert all(mailbox.offer(message) for message in (Changed("a"), Changed("b"), Note(), Changed("a", 2)))
    assert drain_mailbox(mailbox) == [Changed("a", 2), Changed("b"), Note()]
    assert [mailbox.offer(message) for message in (Changed("a", 3), Note(1), Note(2))] == [True, True, False]
    assert drain_mailbox(mailbox) == [Changed("a", 3), Note(1)]


async def test_waiting_senders_are_served_in_order_and_a_cancelled_one_sends_nothing():
    mailbox = Mailbox(1)

    async def put_note(n):
        with anyio.move_on_after(10 if n == 2 else 100):
            assert await mailbox.put(Note(n))

    async with anyio.create_task_group() as tasks:
        for n in range(5):
            tasks.start_soon(put_note, n)
            await anyio.sleep(1)
        await anyio.sleep(20)
        assert mailbox.take() == Note(0)
        assert not mailbox.offer(Note("pushing in"))
        assert drain_mailbox(mailbox) == [Note(1), Note(3), Note(4)]


async def test_closing_rejects_waiting_senders():
    mailbox, results = Mailbox(1), []

    async def put_note():
        results.append(await mailbox.put(Note(2)))

    mailbox.offer(Note(1))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(put_note)
        await anyio.sleep(1)
        assert mailbox.close() == [Note(1)]
    await put_note()
    assert results == [False, False]


async def test_the_bus_delivers_once_by_type_and_topic():
    bus, all_topics, one_topic, overlapping = Bus(), Mailbox(), Mailbox(), Mailbox()
    for mailbox, topic in ((all_topics, None), (one_topic, "a"), (overlapping, None), (overlapping, "a")):
        bus.subscribe(mailbox, Note, topic)
    for message in (Note("a"), Note("b"), Alarm("a")):
        bus.publish(message)
    assert drain_mailbox(all_topics) == drain_mailbox(overlapping) == [Note("a"), Note("b")]
    assert drain_mailbox(one_topic) == [Note("a")]
    bus.unsubscribe(overlapping)
    bus.publish(Note("a"))
    assert (len(one_topic), len(overlapping)) == (1, 0)


async def test_a_full_subscriber_does_not_affect_the_others():
    bus, full, large = Bus(), Mailbox(1), Mailbox()
    bus.subscribe(full, Note)
    bus.subscribe(large, Note)
    for n in range(5):
        bus.publish(Note(n))
    assert (len(full), len(large), bus.dropped) == (1, 5, 4)
