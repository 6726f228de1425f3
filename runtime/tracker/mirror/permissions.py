"""Decides whether an account is trusted in an item's repository, and caches the tracker's answers."""

from collections.abc import Callable
from typing import NamedTuple

from runtime.domain.errors import Rejected
from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.repositories import get_repository_id
from runtime.domain.ports.forge import select_repository
from runtime.domain.ports.tracker import Client, Permissions
from runtime.domain.rules.identity import Trust

PERMISSION_TTL = 10 * 60
"""Seconds for which an account's write permission is cached."""
MAX_CACHED_LOOKUPS = 4096


class _Lookup(NamedTuple):
    can_write: bool
    started_at: float
    is_refused: bool = False


class PermissionCache:
    def __init__(self, client: Client, trust: Trust, now: Callable[[], float]) -> None:
        self._client = client if isinstance(client, Permissions) else None
        self._trust, self._now = trust, now
        self._lookups: dict[tuple[str, str], _Lookup] = {}
        """By repository id and account."""

    async def is_trusted(
        self, account: str, can_write: bool | None = None, acted_at: float = 0, *, item_id: str
    ) -> bool:
        """Return True if `account` has authority on the item `item_id`. `can_write` is what a payload says.

        A cached answer from before `acted_at` is not used, so a change of access applies to the account's next action.
        A refused request counts as no access, and is repeated by the next call. Any other failure raises.
        """
        if self._trust.is_listed(account):
            return True
        if can_write is not None or self._client is None or not account:
            return bool(can_write)
        repository_id, now = get_repository_id(item_id), self._now()
        lookup = self._lookups.get(key := (repository_id, normalize_name(account)))
        if lookup is None or lookup.is_refused or lookup.started_at < max(acted_at, now - PERMISSION_TTL):
            try:
                lookup = _Lookup(await select_repository(self._client, repository_id).can_write(account), now)
            except Rejected:
                lookup = _Lookup(False, now, is_refused=True)
            self._lookups.pop(key, None)
            self._lookups[key] = lookup
            if len(self._lookups) > MAX_CACHED_LOOKUPS:
                del self._lookups[next(iter(self._lookups))]
        return lookup.can_write

    def is_known_trusted(self, account: str, can_write: bool | None = None, *, item_id: str) -> bool:
        """Like `is_trusted`, with no request: an account with no current answer counts as untrusted."""
        lookup = self._lookups.get((get_repository_id(item_id), normalize_name(account)))
        if can_write is None and lookup and lookup.started_at >= self._now() - PERMISSION_TTL:
            can_write = lookup.can_write
        return bool(can_write) or self._trust.is_listed(account)

    def is_lookup_refused(self, account: str, item_id: str) -> bool:
        lookup = self._lookups.get((get_repository_id(item_id), normalize_name(account)))
        return bool(lookup and lookup.is_refused)

    def is_author_known_trusted(self, item: Item) -> bool:
        return self.is_known_trusted(item.author, item.author_can_write, item_id=item.id)
