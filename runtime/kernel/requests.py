"""The request and the reply of `Ref.ask`."""

import anyio

from runtime.kernel.mailbox import Message


class ActorStopped(TimeoutError):
    """The actor stopped before it replied. It is raised at once, and not at the timeout."""


class Future:
    def __init__(self) -> None:
        self.completed = anyio.Event()
        self.value: object = None
        self.error: Exception | None = None

    def set_result(self, value: object = None, error: Exception | None = None) -> None:
        if not self.completed.is_set():
            self.value, self.error = value, error
            self.completed.set()


class Request(Message, frozen=True):
    message: Message
    future: Future


class UrgentRequest(Request, frozen=True):
    urgent = True
