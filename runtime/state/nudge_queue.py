"""The nudges that have not been delivered yet."""

from collections.abc import Callable, Iterator, Sequence

from runtime.domain.model.messages import NudgesQueued
from runtime.domain.model.nudges import Nudge
from runtime.domain.text.masking import mask_strings
from runtime.kernel import Bus
from runtime.state.store.store import Store


class NudgeQueue:
    """The only writer of nudges."""

    def __init__(self, store: Store, bus: Bus, get_secrets: Callable[[], Sequence[str]]) -> None:
        self._store, self._bus, self._get_secrets = store, bus, get_secrets

    def __iter__(self) -> Iterator[Nudge]:
        return iter(self._store.nudges)

    def add_nudge(self, nudge: Nudge) -> None:
        """Store `nudge` with its secrets masked. It replaces a queued nudge with the same key."""
        self._store.nudges.put(nudge.key, mask_strings(nudge, self._get_secrets()))
        self._bus.publish(NudgesQueued())

    def remove_nudge(self, key: str) -> None:
        self._store.nudges.delete(key)
