"""One actor sends numbers to another, which picks its handler by the message's type and adds them up."""

import statistics
import time
from importlib.metadata import version
from threading import Event

import anyio
lazy import pykka

from runtime.kernel import Actor, Message, Spec, Supervisor, System
from tests.benchmarks.report import Row

MESSAGE_COUNT = 200_000


class Add(Message, frozen=True):
    number: int


class End(Message, frozen=True):
    pass


class Adder:
    """The handler that both libraries run."""

    def __init__(self, done):
        self.total, self.done = 0, done

    def handle_message(self, message):
        match message:
            case Add(number):
                self.total += number
            case End():
                self.done.set()


async def _run_boardmate():
    adder = Adder(anyio.Event())

    class Receiver(Actor):
        async def receive(self, message):
            adder.handle_message(message)

    class Sender(Actor):
        async def start(self):
            for number in range(MESSAGE_COUNT):
                await receiver.send(Add(number))
            await receiver.send(End())

    async with anyio.create_task_group() as tasks:
        supervisor = Supervisor(tasks, System())
        receiver = supervisor.spawn(Spec("receiver", lambda cell: Receiver()))
        supervisor.spawn(Spec("sender", lambda cell: Sender()))
        await adder.done.wait()
        tasks.cancel_scope.cancel()
    return adder.total


def _run_pykka():
    adder = Adder(Event())

    class Receiver(pykka.ThreadingActor):
        def on_receive(self, message):
            adder.handle_message(message)

    class Sender(pykka.ThreadingActor):
        def on_start(self):
            for number in range(MESSAGE_COUNT):
                receiver.tell(Add(number))
            receiver.tell(End())

    receiver = Receiver.start()
    Sender.start()
    adder.done.wait()
    pykka.ActorRegistry.stop_all()
    return adder.total


def _measure_rate(run):
    start_time = time.process_time()
    assert run() == sum(range(MESSAGE_COUNT))
    return MESSAGE_COUNT / (time.process_time() - start_time)


def benchmark_messages():
    rounds = [
        (
            _measure_rate(lambda: anyio.run(_run_boardmate, backend_options={"use_uvloop": True})),
            _measure_rate(_run_pykka),
        )
        for _ in range(3)
    ]
    boardmate_rate, pykka_rate = map(statistics.median, zip(*rounds, strict=True))
    yield Row(
        "Messages between actors per CPU-second, one way, dispatch included",
        f"{boardmate_rate / pykka_rate:.1f}x Pykka ({round(boardmate_rate, -3):,.0f})",
        f"{round(pykka_rate, -3):,.0f} in Pykka {version('pykka')}",
        "",
        "2x or more",
        boardmate_rate >= 2 * pykka_rate,
    )
