"""Both backends on a virtual clock, and a scriptable actor, for the kernel's tests."""

import asyncio
import selectors
from contextlib import asynccontextmanager
from typing import Any

import anyio
import pytest
from trio.testing import MockClock

from runtime.kernel import Actor, Message, Restart, Spec, Supervisor, System


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return super().select(0)


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.jumping = _JumpingSelector()
        super().__init__(self.jumping)

    def time(self):
        return self.jumping.now


@pytest.fixture(name="anyio_backend", params=["asyncio", "trio"])
def virtual_backend(request):
    if request.param == "trio":
        return "trio", {"clock": MockClock(autojump_threshold=0)}
    return "asyncio", {"loop_factory": VirtualLoop}


class Note(Message, frozen=True):
    value: Any = None

    def topic(self):
        return self.value


class Alarm(Note, frozen=True):
    urgent = True


class Changed(Note, frozen=True):
    merges = True
    version: int = 0


class Crash(Message, frozen=True):
    pass


class Sleep(Message, frozen=True):
    seconds: float


class Probe(Actor):
    def __init__(self, cell, tree, on_start=None, on_stop=None, **attributes):
        self.cell, self.tree, self.on_start, self.on_stop = cell, tree, on_start, on_stop
        vars(self).update(attributes)

    def log(self, event):
        self.tree.log.append((round(anyio.current_time() - self.tree.started_at, 3), self.cell.ref.spec.name, event))

    async def start(self):
        self.log("start")
        if self.on_start:
            await self.on_start(self.cell)

    async def receive(self, message):
        match message:
            case Crash():
                raise ValueError("crash")
            case Sleep(seconds):
                await anyio.sleep(seconds)
            case Note(value):
                self.log(value)
                return value
        return None

    async def stop(self):
        if self.on_stop:
            await self.on_stop(self.cell)
        self.log("stop")


class Tree:
    def __init__(self, tasks, strategy):
        self.log, self.crashes, self.started_at = [], [], anyio.current_time()
        self.system = System(on_crash=lambda ref, error: self.crashes.append((ref.path, type(error))))
        self.root = Supervisor(tasks, self.system, strategy)

    def build_spec(self, name, capacity=1024, restart=None, **options):
        return Spec(name, lambda cell: Probe(cell, self, **options), restart or Restart(backoff=1), capacity)

    def spawn(self, name="a", **options):
        return self.root.spawn(self.build_spec(name, **options))

    async def start(self, name="a", **options):
        ref = self.spawn(name, **options)
        await ref.wait_until_started()
        return ref

    def list_times(self, expected):
        return [(at, name) for at, name, event in self.log if event == expected]


@asynccontextmanager
async def open_tree(strategy="one-for-one"):
    """Also checks that stopping the tree ends every task at once."""
    before = {task.id for task in anyio.get_running_tasks()}
    with anyio.fail_after(10_000):
        async with anyio.create_task_group() as tasks:
            tree = Tree(tasks, strategy)
            yield tree
            await tree.root.stop_all()
            stopped = anyio.current_time()
    assert anyio.current_time() == stopped
    assert {task.id for task in anyio.get_running_tasks()} <= before


def make_delay_hook(seconds):
    return lambda cell: anyio.sleep(seconds)
