"""A bounded cache for what takes more requests to find out about a pull request or a check."""

from collections.abc import Hashable

MAX_CACHE_ENTRIES = 1000


class VersionedCache[Value]:
    """Each key has one value, which is valid for one `version`. The entry that was stored first is evicted first."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Hashable, Value]] = {}

    def get(self, key: Hashable, version: Hashable = None) -> Value | None:
        entry = self._entries.get(key)
        return entry[1] if entry and entry[0] == version else None

    def put(self, key: Hashable, value: Value, version: Hashable = None) -> Value:
        self.discard(key)
        self._entries[key] = version, value
        if len(self._entries) > MAX_CACHE_ENTRIES:
            self.discard(next(iter(self._entries)))
        return value

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)
