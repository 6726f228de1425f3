"""Messages, and the bounded queue that they wait in."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import ClassVar

import anyio
from anyio.lowlevel import checkpoint
from msgspec import Struct


class Message(Struct, frozen=True, tag=True):
    urgent: ClassVar[bool] = False
    """Urgent messages have a queue of their own, which is served first."""
    merges: ClassVar[bool] = False
    """A merging message replaces a queued one of its type and topic. It is never refused, as it takes no slot."""

    def topic(self) -> Hashable:
        """What the message is about. An actor can subscribe to one topic of a type."""
        return None


class _Queue:
    __slots__ = ("free_slots", "messages", "senders")

    def __init__(self, capacity: int) -> None:
        self.messages: deque[Message] = deque()
        self.free_slots = capacity
        self.senders: OrderedDict[anyio.Event, Message] = OrderedDict()


class Mailbox:
    """Many senders, one receiver. Each of the two queues holds `capacity` messages, plus those that merge."""

    def __init__(self, capacity: int = 1024) -> None:
        if capacity < 1:
            raise ValueError("A mailbox needs a capacity of at least 1")
        self._urgent, self._normal = _Queue(capacity), _Queue(capacity)
        self._latest: dict[Hashable, Message] = {}
        self._message_available: anyio.Event | None = None
        self._closed = False

    def __len__(self) -> int:
        return len(self._urgent.messages) + len(self._normal.messages)

    def offer(self, message: Message) -> bool:
        """Add `message` without waiting. Return False if its queue is full or the mailbox is closed."""
        if self._closed:
            return False
        queue = self._urgent if message.urgent else self._normal
        if message.merges:
            key = (type(message), message.topic())
            waiting = key in self._latest
            self._latest[key] = message
            if waiting:
                return True
        elif queue.free_slots:
            queue.free_slots -= 1
        else:
            return False
        queue.messages.append(message)
        if self._message_available is not None:
            self._message_available.set()
            self._message_available = None
        return True

    async def put(self, message: Message) -> bool:
        """Wait, in arrival order, for a free slot and add `message`. Return False if the mailbox is closed."""
        if self.offer(message):
            return True
        if not self._closed:
            senders, admitted = (self._urgent if message.urgent else self._normal).senders, anyio.Event()
            senders[admitted] = message
            try:
                await admitted.wait()
                return admitted not in senders
            finally:
                senders.pop(admitted, None)
        return False

    def take(self) -> Message | None:
        """Remove and return the next message, or None if there is none."""
        queue = self._urgent if self._urgent.messages else self._normal
        if not queue.messages:
            return None
        message = queue.messages.popleft()
        if message.merges:
            return self._latest.pop((type(message), message.topic()))
        if queue.senders and not self._closed:
            admitted, waiting = queue.senders.popitem(last=False)
            queue.messages.append(waiting)
            admitted.set()
        else:
            queue.free_slots += 1
        return message

    async def wait(self) -> None:
        """Wait until a message is queued. It removes none, so cancellation loses none."""
        while not (self._urgent.messages or self._normal.messages):
            self._message_available = anyio.Event()
            await self._message_available.wait()

    async def get(self) -> Message:
        await checkpoint()
        while (message := self.take()) is None:
            await self.wait()
        return message

    def close(self) -> list[Message]:
        """Refuse all further messages, and return those still queued."""
        self._closed = True
        for admitted in (*self._urgent.senders, *self._normal.senders):
            admitted.set()
        return list(iter(self.take, None))
