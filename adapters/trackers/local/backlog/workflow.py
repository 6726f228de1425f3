"""The meaning of a project's statuses and priorities."""

import re

from adapters.trackers.local import fields
from adapters.trackers.local.backlog.project import Config
from runtime.api import Change, Rejected, StateType, normalize_name

ARCHIVED = "Archived"
"""The state of an unfinished task in the archive."""
_TYPES_BY_SPELLING: dict[str, StateType] = {
    **dict.fromkeys(("wontdo", "wontfix", "rejected", "abandoned", "dropped", "duplicate", "archived"), "canceled"),
    **dict.fromkeys(("draft", "icebox"), "backlog"),
    **dict.fromkeys(("ready", "next"), "unstarted"),
}


def _compact_name(name: str) -> str:
    return re.sub(r"[\s_'’-]", "", normalize_name(name))


def _guess_type(name: str) -> StateType | None:
    state = fields.find_state(name)
    return fields.STATES[state] if state else _TYPES_BY_SPELLING.get(_compact_name(name))


class Workflow:
    def __init__(self, config: Config) -> None:
        statuses = config.statuses
        self._names = {_compact_name(name): name for name in (ARCHIVED, *statuses)}
        self.default_status = self._names.get(_compact_name(config.default_status), statuses[0])
        # Backlog.md takes the last status for finished, but a last status such as "Won't Do" is not a success.
        self.final_status = next((name for name in statuses[::-1] if _guess_type(name) != "canceled"), statuses[-1])
        default_index = statuses.index(self.default_status) if self.default_status in statuses else 0
        self._types: dict[str, StateType] = {
            name: _guess_type(name) or ("unstarted" if index <= default_index else "started")
            for index, name in enumerate(statuses)
        } | {self.final_status: "completed"}
        self._priorities = fields.PRIORITIES
        if not fields.PRIORITIES.keys() >= set(names := list(map(normalize_name, config.priorities))):
            self._priorities = {name: rank for rank, name in enumerate(names, 1)}

    def get_status(self, text: str) -> str:
        """Return the configured spelling of the status `text`. As in Backlog.md, any other status is kept."""
        return self._names.get(_compact_name(text), text) if text else self.default_status

    def get_type(self, status: str) -> StateType:
        return self._types.get(status) or _guess_type(status) or "backlog"

    def get_priority(self, text: str) -> int | None:
        return self._priorities.get(normalize_name(text))

    def get_target_type(self, change: Change) -> StateType | None:
        return change.state_type if change.state is None else self.get_type(self.get_status(change.state))

    def select_status(self, current: str, change: Change) -> str:
        """Return the status to which `change` moves a task in the status `current`.

        It is `ARCHIVED` if the task is canceled, and no configured status means that.
        """
        if change.state is not None:
            if (status := self._names.get(_compact_name(change.state))) is None:
                raise Rejected(f"There is no state named {change.state!r}; use one of {', '.join(self._types)}.")
            return status
        if change.state_type in (None, self.get_type(current)):
            return current
        if change.state_type == "completed":
            return self.final_status
        matching = [name for name, state_type in self._types.items() if state_type == change.state_type]
        preferred = (name for name in matching if name == self.default_status or _compact_name(name) == "inprogress")
        fallback = ARCHIVED if change.state_type == "canceled" else self.default_status
        return next(preferred, matching[0] if matching else fallback)
