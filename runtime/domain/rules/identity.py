"""An agent's identity on a tracker, the ownership of items, and which accounts are trusted."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from runtime.domain.model.items import Item, normalize_name
from runtime.domain.model.mirror import Source

Ownership = Literal["mine", "reviewer", "other", "unassigned"]


class Identity(Struct, frozen=True, kw_only=True):
    prefix: str
    handle: str
    account: str
    reviewer: str = ""
    alone: bool = False
    """No other agent of the fleet uses the account."""
    fleet_account: str = ""
    """The account of the tracker's own credential, if it is not `account`."""

    @property
    def two_account(self) -> bool:
        return bool(self.reviewer) and normalize_name(self.reviewer) != normalize_name(self.account)


def get_ownership(assignees: Iterable[str], identity: Identity) -> Ownership:
    names = {normalize_name(name) for name in assignees if name}
    if not names:
        return "unassigned"
    if names - {normalize_name(identity.account), normalize_name(identity.reviewer)}:
        return "other"
    return "mine" if normalize_name(identity.account) in names else "reviewer"


def is_delegated(item: Item, identity: Identity) -> bool:
    """Return True if the delegate of `item` is the account of the agent or of its fleet."""
    accounts = (identity.account, identity.fleet_account)
    return bool(item.delegate) and normalize_name(item.delegate) in map(normalize_name, accounts)


def get_item_ownership(item: Item, identity: Identity) -> Ownership:
    """Like `get_ownership`, except that the assignees of an item that is delegated to the fleet do not count."""
    if not is_delegated(item, identity):
        return get_ownership(item.assignees, identity)
    return "mine" if normalize_name(item.delegate) == normalize_name(identity.account) else "unassigned"


def get_claim_ownership(item: Item, identity: Identity) -> Ownership:
    """Like `get_item_ownership`, except that a pull request's author does not count: many assign themselves to it."""
    if not item.is_pull:
        return get_item_ownership(item, identity)
    author = normalize_name(item.author)
    return get_ownership((name for name in item.assignees if normalize_name(name) != author), identity)


def get_project_ownership(item: Item, identity: Identity) -> Ownership:
    return get_ownership([item.project.lead] if item.project else [], identity)


class Trust(Struct, frozen=True):
    """The trusted account names, normalized."""

    people: frozenset[str]
    machines: frozenset[str]
    """Accounts that only agents use."""
    handles: frozenset[str] = frozenset()
    """The handles of the fleet's agents."""

    @classmethod
    def from_accounts(cls, identities: Iterable[Identity], trusted: Iterable[str], peers: Iterable[str]) -> Trust:
        people, machines = set(map(normalize_name, trusted)), set(map(normalize_name, peers))
        handles = set()
        for identity in identities:
            handles.add(normalize_name(identity.handle))
            people.add(normalize_name(identity.reviewer))
            (machines if identity.two_account else people).add(normalize_name(identity.account))
        return cls(frozenset(people - {""}), frozenset(machines - people - {""}), frozenset(handles))

    def is_listed(self, account: str) -> bool:
        return normalize_name(account) in self.people or normalize_name(account) in self.machines

    def classify_author(self, author: str, *, can_write: bool, marked: bool, is_bot: bool) -> Source:
        if not (can_write or self.is_listed(author)):
            return "outsider"
        if marked:
            return "agent"
        return "bot" if is_bot or normalize_name(author) in self.machines else "person"
