"""An actor's side of the protocol by which the dispatcher grants slots for runs."""

from runtime.agent.context import Context
from runtime.domain.model.messages import SlotGranted, SlotRequested, SlotsReset


class Slot:
    def __init__(self, context: Context, name: str, *, is_reply: bool = False) -> None:
        self.is_held = False
        self._context, self._name, self._is_reply = context, name, is_reply
        self._ticket = 0
        context.subscribe(SlotGranted, name)
        context.subscribe(SlotsReset)

    def request(self) -> None:
        if not self._ticket:
            # Random, so that a grant sent before this actor restarted is ignored.
            self._ticket = self._context.random.getrandbits(48) + 1
            self._publish_request()

    def release(self, *, always: bool = False) -> None:
        if self._ticket or always:
            self._ticket, self.is_held = 0, False
            self._publish_request()

    def handle_message(self, message: object) -> None:
        if isinstance(message, SlotGranted) and message.ticket == self._ticket:
            self.is_held = True
        elif isinstance(message, SlotsReset) and self._ticket:
            self._publish_request()

    def _publish_request(self) -> None:
        context = self._context
        context.publish(
            SlotRequested(self._name, context.prefix, self._ticket, context.key, self._is_reply, self.is_held)
        )


def get_reply_slot_name(key: str, prefix: str) -> str:
    return f"{key} {prefix}"
