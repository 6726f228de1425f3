"""The client of a board that has no connection to its tracker."""

from collections.abc import Sequence

from runtime.domain.errors import Unavailable
from runtime.domain.model.items import Item
from runtime.domain.ports.tracker import Changes


class OfflineClient:
    def __init__(self, tracker: str) -> None:
        self._message = f"The fleet is not connected to the tracker {tracker}."

    async def candidates(self) -> Sequence[Item]:
        raise Unavailable(self._message)

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        raise Unavailable(self._message)

    async def changes(self, cursor: str | None) -> Changes:
        raise Unavailable(self._message)
