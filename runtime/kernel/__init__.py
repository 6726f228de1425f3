"""Owns actors, mailboxes, the bus, supervision and `RetryPolicy`. Imports only anyio and msgspec."""

from runtime.kernel.actor import Actor, Cell, Ref, Spec, Supervisor, System
from runtime.kernel.bus import Bus
from runtime.kernel.mailbox import Mailbox, Message
from runtime.kernel.requests import ActorStopped
from runtime.kernel.restarts import Escalated, Restart, Strategy
from runtime.kernel.retry import RetryPolicy

__all__ = [
    "Actor",
    "ActorStopped",
    "Bus",
    "Cell",
    "Escalated",
    "Mailbox",
    "Message",
    "Ref",
    "Restart",
    "RetryPolicy",
    "Spec",
    "Strategy",
    "Supervisor",
    "System",
]
