"""The stored state of each item's session, with the activities that are not posted yet."""

from collections.abc import MutableMapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from runtime.api import Activity, SessionDetails

MAX_QUEUED_ACTIVITIES = 4


class QueuedActivity(Struct, frozen=True, omit_defaults=True):
    key: str
    activity: Activity
    queued_at: float
    session_id: str = ""
    """Set if it is for an earlier session of the item."""


class SessionState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    since: float
    requested_at: float
    """See `SessionFacts` for these two."""
    session_id: str = ""
    """Empty until the session is opened."""
    status: str = ""
    """The name of the last `SessionStatus` that was queued."""
    is_prompted: bool = False
    """A person has written since, so the session is active until a status is posted again."""
    is_final: bool = False
    """The state is deleted once `queue` is empty."""
    is_refused: bool = False
    """The tracker gives the item no session, or has deleted it. Nothing is sent."""
    queue: tuple[QueuedActivity, ...] = ()
    details: SessionDetails = SessionDetails()
    sent_details: SessionDetails = SessionDetails()

    @property
    def has_unsent(self) -> bool:
        return not self.is_refused and (bool(self.queue) or self.details != self.sent_details)


class SessionStates:
    """The only writer of `values`, which has a `SessionState` by item id."""

    def __init__(self, values: MutableMapping[str, Any]) -> None:
        self._values = values
        self._states = msgspec.convert(dict(values), dict[str, SessionState])

    def list_item_ids(self) -> list[str]:
        return list(self._states)

    def get_state(self, item_id: str) -> SessionState | None:
        return self._states.get(item_id)

    def save_state(self, item_id: str, state: SessionState) -> None:
        if state.is_final and not state.has_unsent:
            self.remove_state(item_id)
        elif state != self._states.get(item_id):
            self._states[item_id] = self._values[item_id] = state

    def update_state(self, item_id: str, **changes: Any) -> None:
        if state := self._states.get(item_id):
            self.save_state(item_id, replace(state, **changes))

    def remove_state(self, item_id: str) -> None:
        if self._states.pop(item_id, None):
            del self._values[item_id]

    def queue_activity(self, item_id: str, queued: QueuedActivity) -> None:
        self.update_state(item_id, queue=(*self._states[item_id].queue, queued)[-MAX_QUEUED_ACTIVITIES:])

    def remove_activity(self, item_id: str, queued: QueuedActivity) -> None:
        if state := self._states.get(item_id):
            self.update_state(item_id, queue=tuple(each for each in state.queue if each.key != queued.key))
