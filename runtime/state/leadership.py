"""Which prefixes this instance owns. It is kept in memory only: the status issues on the board decide it."""

from collections.abc import Mapping
from typing import Literal

from runtime.domain.model.messages import PrefixChanged
from runtime.domain.model.settings import AgentSettings
from runtime.kernel import Bus

type Role = Literal["owner", "standby"]


class Leadership:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._roles: dict[str, Role] = {}
        self._dormant_prefixes: set[str] = set()
        self._departures: dict[str, AgentSettings | None] = {}

    @property
    def roles(self) -> Mapping[str, Role]:
        """By prefix. A prefix has no role until its status issues have been read."""
        return self._roles

    @property
    def departures(self) -> Mapping[str, AgentSettings | None]:
        """The prefixes that a reload stops once their runs end, each with the settings that it restarts with."""
        return self._departures

    def is_owner(self, prefix: str) -> bool:
        return self._roles.get(prefix) == "owner"

    def is_standby(self, prefix: str) -> bool:
        return self._roles.get(prefix) == "standby"

    def is_dormant(self, prefix: str) -> bool:
        """Return True if `prefix` is on standby and its workers have stopped, so that its jobs may be replaced."""
        return prefix in self._dormant_prefixes

    def mark_dormant(self, prefix: str) -> None:
        self._dormant_prefixes.add(prefix)

    def set_role(self, prefix: str, role: Role) -> bool:
        """Return True, and publish `PrefixChanged`, if `prefix` had another role or none."""
        if is_changed := self._roles.get(prefix) != role:
            self._roles[prefix] = role
            self._dormant_prefixes.discard(prefix)
            self._bus.publish(PrefixChanged(prefix))
        return is_changed

    def set_departures(self, departures: Mapping[str, AgentSettings | None]) -> None:
        self._departures = dict(departures)

    def release_prefix(self, prefix: str) -> None:
        """Forget the role and the departure of `prefix`, whose actors have stopped."""
        self._roles.pop(prefix, None)
        self._dormant_prefixes.discard(prefix)
        self._departures.pop(prefix, None)
