"""Actors and their supervision. Every actor is a supervisor of the children that it spawns."""

from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from runtime.kernel.bus import Bus
from runtime.kernel.mailbox import Mailbox, Message
from runtime.kernel.requests import ActorStopped, Future, Request, UrgentRequest
from runtime.kernel.restarts import Escalated, Restart, Strategy, list_restart_group

_BATCH_SIZE = 64
"""A busy actor lets other tasks run after this many messages."""


class Actor:
    """Handles one message at a time. A restart makes a new object and keeps the mailbox."""

    subscribes: ClassVar[tuple[type[Message], ...]] = ()
    strategy: ClassVar[Strategy] = "one-for-one"
    """How this actor's children are restarted."""
    stop_timeout: ClassVar[float] = 10

    async def start(self) -> None:
        """Runs before the first message."""

    async def receive(self, message: Message) -> object:
        """The result is the reply, if the sender asked for one."""
        return None

    async def stop(self) -> None:
        """Runs on a stop or a crash, once the handler, timers and tasks are cancelled and the children have stopped."""


@dataclass(frozen=True)
class Spec:
    name: str
    build: Callable[[Cell], Actor]
    restart: Restart = field(default_factory=Restart)
    capacity: int = 1024


class Ref:
    """An actor's address. It stays valid across restarts."""

    def __init__(self, spec: Spec, path: str) -> None:
        self.spec, self.path = spec, path
        self.mailbox = Mailbox(spec.capacity)
        self.restarts = 0
        self.cell: Cell | None = None
        """The current incarnation, or None between two."""
        self._started = anyio.Event()

    def tell(self, message: Message) -> bool:
        """Queue `message` without waiting. Return False if the mailbox is full or the actor has terminated."""
        return self.mailbox.offer(message)

    async def send(self, message: Message) -> None:
        """Queue `message`, waiting for a free slot unless the actor has terminated."""
        if not self.mailbox.offer(message):
            await self.mailbox.put(message)

    async def ask(self, message: Message, timeout: float) -> Any:
        """Returns what the handler returns and raises what it raises, or `TimeoutError`.

        A request that timed out in the mailbox is still handled.
        """
        future = Future()
        with anyio.move_on_after(timeout):
            if not await self.mailbox.put((UrgentRequest if message.urgent else Request)(message, future)):
                self._reject_request(future)
            await future.completed.wait()
        if not future.completed.is_set():
            raise TimeoutError(f"{self.path} did not answer {type(message).__name__} in {timeout:g} s")
        if future.error is not None:
            raise future.error
        return future.value

    async def wait_until_started(self) -> None:
        """Wait until `start` has returned once, or the actor has terminated."""
        await self._started.wait()

    def walk_tree(self) -> Iterator[Ref]:
        """Yield this actor and all its descendants."""
        yield self
        for child in list(self.cell.children.refs.values()) if self.cell else ():
            yield from child.walk_tree()

    def _reject_request(self, future: Future) -> None:
        future.set_result(error=ActorStopped(f"{self.path} stopped before it answered"))

    def _close(self) -> None:
        for message in self.mailbox.close():
            if isinstance(message, Request):
                self._reject_request(message.future)
        self._started.set()


@dataclass
class System:
    """What all the actors of one tree share."""

    bus: Bus = field(default_factory=Bus)
    on_crash: Callable[[Ref, Exception], None] = lambda ref, error: None


class _Tick(Message, frozen=True):
    """A timer that is due. It merges, so ticks neither accumulate behind a slow handler nor wait for a slot."""

    merges = True
    message: Message
    timer: anyio.CancelScope
    repeats: bool

    def topic(self) -> Hashable:
        return type(self.message), self.message.topic()


class _UrgentTick(_Tick, frozen=True):
    urgent = True


class Cell:
    """One incarnation of an actor: its timers, tasks and children, which all end with it."""

    _tasks: TaskGroup

    def __init__(self, ref: Ref, system: System, child_tasks: TaskGroup) -> None:
        self.ref, self.bus = ref, system.bus
        self.children = Supervisor(child_tasks, system, path=ref.path, escalate=self._record_failure)
        self._scope = anyio.CancelScope()
        self._timers: dict[Hashable, anyio.CancelScope] = {}
        self._failure: Exception | None = None
        self._exited = False

    def subscribe(self, kind: type[Message], topic: Hashable = None) -> None:
        """The subscription persists across restarts, so no message published between two incarnations is lost."""
        self.bus.subscribe(self.ref.mailbox, kind, topic)

    def after(self, delay: float, message: Message) -> None:
        """Send `message` to this actor after `delay` seconds, replacing a timer of the same type and topic."""
        self._set_timer(delay, message, repeats=False)

    def every(self, interval: float, message: Message) -> None:
        self._set_timer(interval, message, repeats=True)

    def cancel_timer(self, message: Message) -> None:
        """Cancel the timer with the type and topic of `message`, even if it is due and queued in the mailbox."""
        if timer := self._timers.pop((type(message), message.topic()), None):
            timer.cancel()

    def background(self, work: Callable[..., Coroutine[Any, Any, object]], *args: object) -> None:
        """Run `work` beside the handler, unless the actor is stopping. An exception in it crashes the actor."""
        if not self._scope.cancel_called:
            self._tasks.start_soon(work, *args)

    def exit(self) -> None:
        """Terminate this actor, with no restart, at its next `await`."""
        self._exited = True
        self._scope.cancel()

    def _set_timer(self, delay: float, message: Message, repeats: bool) -> None:
        self.cancel_timer(message)
        tick = (_UrgentTick if message.urgent else _Tick)(message, anyio.CancelScope(), repeats)
        self._timers[tick.topic()] = tick.timer
        self.background(self._run_timer, tick, anyio.current_time() + delay, delay)

    async def _run_timer(self, tick: _Tick, due: float, interval: float) -> None:
        with tick.timer:
            await anyio.sleep_until(due)
            while not tick.timer.cancel_called and self.ref.tell(tick) and tick.repeats:
                await anyio.sleep(interval)

    def _record_failure(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._scope.cancel()

    async def _run_actor(self, started: anyio.Event) -> None:
        """If this is cancelled from outside, the actor is killed: `Actor.stop` does not run."""
        actor: Actor | None = None
        try:
            with self._scope:
                async with anyio.create_task_group() as self._tasks:
                    actor = self.ref.spec.build(self)
                    self.children.strategy = actor.strategy
                    for kind in actor.subscribes:
                        self.subscribe(kind)
                    await actor.start()
                    started.set()
                    self.ref._started.set()
                    await self._receive_messages(actor)
        except Exception as error:
            self._record_failure(_unwrap_error(error))
        self.children._closed = True
        await self.children.stop_all()
        if actor is None:
            return
        try:
            await checkpoint()  # where a kill that came with the crash takes effect
            with anyio.move_on_after(actor.stop_timeout) as limit:
                await actor.stop()
            if limit.cancelled_caught:
                raise TimeoutError(f"{self.ref.path} did not stop in {actor.stop_timeout:g} s")
        except Exception as error:
            self._record_failure(error)

    async def _receive_messages(self, actor: Actor) -> None:
        mailbox, take, receive, scope = self.ref.mailbox, self.ref.mailbox.take, actor.receive, self._scope
        while not scope.cancel_called:
            for _ in range(_BATCH_SIZE):
                if scope.cancel_called or (message := take()) is None:
                    break
                if isinstance(message, Request):
                    await self._handle_request(actor, message)
                elif not isinstance(message, _Tick):
                    await receive(message)
                elif self._timers.get(message.topic()) is message.timer:
                    if not message.repeats:
                        del self._timers[message.topic()]
                    await receive(message.message)
            await (checkpoint() if mailbox else mailbox.wait())

    async def _handle_request(self, actor: Actor, request: Request) -> None:
        try:
            request.future.set_result(await actor.receive(request.message))
        except Exception as error:
            request.future.set_result(error=error)
            raise
        except BaseException:
            self.ref._reject_request(request.future)
            raise


def _unwrap_error(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _raise_error(error: Exception) -> None:
    raise error


@dataclass(eq=False)
class _Incarnation:
    ref: Ref
    halted: bool = False
    started: anyio.Event = field(default_factory=anyio.Event)
    """Also set when it ends without having started."""
    ended: anyio.Event = field(default_factory=anyio.Event)


@dataclass
class _Child:
    starts_after_previous: bool
    """It was spawned after the previous sibling had started, so a restart keeps that order."""
    crashes: list[float] = field(default_factory=list)
    recoveries: dict[anyio.CancelScope, set[Ref]] = field(default_factory=dict)
    """The restarts that it waits for, each with the children that it has still to start."""


class Supervisor:
    """Runs children in a task group, restarts those that crash, and stops them in reverse order."""

    def __init__(
        self,
        tasks: TaskGroup,
        system: System,
        strategy: Strategy = "one-for-one",
        path: str = "",
        escalate: Callable[[Exception], None] = _raise_error,
    ) -> None:
        self.strategy = strategy
        self.refs: dict[str, Ref] = {}
        self._tasks, self._system, self._path, self._escalate = tasks, system, path, escalate
        self._children: dict[Ref, _Child] = {}
        self._incarnations: dict[str, _Incarnation] = {}
        """By name, so that a new child waits while an old one of its name is stopping."""
        self._launched: deque[_Incarnation] = deque()
        self._stopping = 0
        self._closed = False

    def spawn(self, spec: Spec) -> Ref:
        """Start a child without waiting for its `start`. Its mailbox accepts messages at once."""
        if spec.name in self.refs:
            raise ValueError(f"{self._path}/{spec.name} is already running")
        ref = Ref(spec, f"{self._path}/{spec.name}")
        if self._closed or self._stopping:
            ref._close()
            return ref
        previous = next(reversed(self.refs.values()), None)
        self._children[ref] = _Child(starts_after_previous=previous is not None and previous._started.is_set())
        self.refs[spec.name] = ref
        self._launch_child(ref)
        return ref

    async def stop(self, name: str) -> None:
        """Stop the child `name`. It continues to stop if this call is cancelled."""
        incarnation = self._incarnations.get(name)
        if (ref := self.refs.pop(name, None)) and (incarnation is None or incarnation.ref is not ref):
            self._remove_child(ref)
        if incarnation is not None:
            await self._halt_incarnation(incarnation)

    async def stop_all(self) -> None:
        self._stopping += 1
        try:
            for name in reversed([*self.refs, *(name for name in self._incarnations if name not in self.refs)]):
                await self.stop(name)
        finally:
            self._stopping -= 1

    def _should_run(self, ref: Ref) -> bool:
        return not (self._closed or self._stopping) and self.refs.get(ref.spec.name) is ref

    def _launch_child(self, ref: Ref) -> None:
        if self._should_run(ref) and ref.spec.name not in self._incarnations:
            incarnation = self._incarnations[ref.spec.name] = _Incarnation(ref)
            self._launched.append(incarnation)
            self._tasks.start_soon(self._run_child, name=ref.path)

    async def _halt_incarnation(self, incarnation: _Incarnation) -> None:
        cell = incarnation.ref.cell
        if not (cell and cell._failure):  # a crash that came first still counts towards backoff and escalation
            incarnation.halted = True
        if cell:
            cell._scope.cancel()
        await incarnation.ended.wait()

    def _remove_child(self, ref: Ref) -> None:
        if self.refs.get(ref.spec.name) is ref:
            del self.refs[ref.spec.name]
        self._system.bus.unsubscribe(ref.mailbox)
        ref._close()
        child = self._children.pop(ref, None)
        for recovery, waiting in child.recoveries.items() if child else ():
            waiting.discard(ref)
            if not waiting:
                recovery.cancel()

    async def _run_child(self) -> None:
        incarnation = self._launched.popleft()  # tasks start in any order, so the queue keeps the children's
        ref, name, failure, is_restartable = incarnation.ref, incarnation.ref.spec.name, None, False
        try:
            if incarnation.halted:
                is_restartable = True
            else:
                async with anyio.create_task_group() as child_tasks:
                    cell = ref.cell = Cell(ref, self._system, child_tasks)
                    await cell._run_actor(incarnation.started)
                    child_tasks.cancel_scope.cancel()
                failure = cell._failure
                is_restartable = not cell._exited and (incarnation.halted or failure is not None)
        finally:
            ref.cell = None
            del self._incarnations[name]
            if not is_restartable or self.refs.get(name) is not ref:
                self._remove_child(ref)
            incarnation.started.set()
            incarnation.ended.set()
            if (successor := self.refs.get(name, ref)) is not ref and not self._children[successor].recoveries:
                self._launch_child(successor)
        if failure is not None:
            self._system.on_crash(ref, failure)
            if not incarnation.halted and self._should_run(ref):
                await self._recover_child(ref, failure)

    async def _recover_child(self, ref: Ref, failure: Exception) -> None:
        policy, child, now = ref.spec.restart, self._children[ref], anyio.current_time()
        child.crashes = [*policy.list_recent_crashes(child.crashes, now), now]
        delay = policy.compute_delay(len(child.crashes))
        if delay is None:
            escalated = Escalated(f"{ref.path} crashed {len(child.crashes)} times in {policy.window:g} s: {failure}")
            escalated.__cause__ = failure
            self._remove_child(ref)
            self._escalate(escalated)
            return
        group = list_restart_group(self.strategy, list(self.refs.values()), ref)
        waiting = set(group)
        try:
            with anyio.CancelScope() as recovery:
                for member in group:
                    self._children[member].recoveries[recovery] = waiting
                for member in reversed(group):
                    if member in waiting and (incarnation := self._incarnations.get(member.spec.name)):
                        await self._halt_incarnation(incarnation)
                await anyio.sleep(delay)
                await self._restart_group(group, waiting, recovery)
        finally:
            for member in list(waiting):
                self._remove_child(member)

    async def _restart_group(self, group: list[Ref], waiting: set[Ref], recovery: anyio.CancelScope) -> None:
        previous = None
        for ref in group:
            if previous and ref in waiting and self._children[ref].starts_after_previous:
                await previous.started.wait()
            if ref in waiting:
                waiting.remove(ref)
                del self._children[ref].recoveries[recovery]
                if not self._children[ref].recoveries:  # else the last of several crashes restarts it
                    ref.restarts += 1
                    self._launch_child(ref)
                previous = self._incarnations.get(ref.spec.name)
