"""Stores the feed's session events until they are handled, and recognizes those that the feed repeats."""

from collections.abc import Callable, Sequence

import msgspec

from runtime.domain.model.agent_sessions import SessionEvent
from runtime.domain.model.messages import SessionEventsArrived
from runtime.tracker.dependencies import TrackerDependencies

MAX_EVENTS = 1000
RETENTION = 3600
"""Seconds for which the id of a handled event is kept."""


class SessionInbox:
    def __init__(self, tracker: str, dependencies: TrackerDependencies, now: Callable[[], float]) -> None:
        self._tracker, self._bus, self._now = tracker, dependencies.bus, now
        self._events = dependencies.store.open_values(f"session events {tracker}")
        self._handled_at = dependencies.store.open_values(f"handled session events {tracker}")

    def add_events(self, events: Sequence[SessionEvent]) -> None:
        """Store the `events` that are new. Beyond `MAX_EVENTS`, the oldest are dropped."""
        if not (new_events := [event for event in events if event.id not in self._handled_at]):
            return
        self._events.update({event.id: event for event in new_events})
        for event in self.list_events()[:-MAX_EVENTS]:
            del self._events[event.id]
        self._bus.publish(SessionEventsArrived(self._tracker))

    def list_events(self) -> list[SessionEvent]:
        """Return the unhandled events, oldest first."""
        events = msgspec.convert(list(self._events.values()), list[SessionEvent])
        return sorted(events, key=lambda event: (event.created_at, event.id))

    def mark_handled(self, event: SessionEvent) -> None:
        self._events.pop(event.id, None)
        self._handled_at[event.id] = self._now()

    def prune_handled(self) -> None:
        for event_id, handled_at in list(self._handled_at.items()):
            if handled_at < self._now() - RETENTION:
                del self._handled_at[event_id]
