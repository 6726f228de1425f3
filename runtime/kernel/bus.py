"""Publish and subscribe. Publishing never waits, so a slow subscriber cannot stall anyone."""

from collections.abc import Hashable

from runtime.kernel.mailbox import Mailbox, Message

_Route = tuple[type[Message], Hashable]


class Bus:
    def __init__(self) -> None:
        self.dropped = 0
        """The number of messages that did not merge and found a subscriber's mailbox full."""
        self._routes: dict[_Route, dict[Mailbox, None]] = {}
        self._subscribed: dict[Mailbox, set[_Route]] = {}

    def subscribe(self, mailbox: Mailbox, kind: type[Message], topic: Hashable = None) -> None:
        """Deliver messages of exactly the type `kind` to `mailbox`: those with `topic`, or all if it is None."""
        self._routes.setdefault((kind, topic), {})[mailbox] = None
        self._subscribed.setdefault(mailbox, set()).add((kind, topic))

    def unsubscribe(self, mailbox: Mailbox) -> None:
        for route in self._subscribed.pop(mailbox, ()):
            del self._routes[route][mailbox]
            if not self._routes[route]:
                del self._routes[route]

    def publish(self, message: Message) -> None:
        kind, topic = type(message), message.topic()
        mailboxes = self._routes.get((kind, None), {})
        if topic is not None and (topic_mailboxes := self._routes.get((kind, topic))):
            mailboxes = mailboxes | topic_mailboxes
        for mailbox in mailboxes:
            if not mailbox.offer(message):
                self.dropped += 1
