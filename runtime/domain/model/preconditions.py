"""What must still be true when a queued write is sent. Each `check` returns why it is not, or None."""

from collections.abc import Callable, Collection
from typing import NamedTuple, get_args

from msgspec import Struct

from runtime.domain.model.items import Item
from runtime.domain.model.records import Claim


class GuardSnapshot(NamedTuple):
    """What the mirror shows of a guard's item, from the point of view of the guard's agent."""

    item: Item
    claimed_label: str
    now: float
    """By the local clock."""
    other_claim: Claim | None = None
    """The top claim, if another agent or instance holds it."""
    is_other_claim_live: bool = False
    is_lease_lapsed: bool = False
    heartbeat: float | None = None
    """`Status.at`, if the item is a status issue."""
    has_rival: bool = False
    """Another instance owns the agent's prefix."""
    unanswered_ids: Collection[str] = ()
    is_held: bool = False
    is_reassigned: bool = False
    is_edited_since: Callable[[str], bool] = lambda revision: False
    blocker_reason: str | None = None


class BeforeDeadline(Struct, frozen=True, tag="BeforeDeadline"):
    deadline: float

    def check(self, snapshot: GuardSnapshot) -> str | None:
        return "the tracker could not take it in time" if snapshot.now > self.deadline else None


class NotOutranked(Struct, frozen=True, tag="NotOutranked"):
    epoch: int

    def check(self, snapshot: GuardSnapshot) -> str | None:
        other = snapshot.other_claim
        return "another claim has outranked this one" if other and other.epoch >= self.epoch else None


class Claimable(Struct, frozen=True, tag="Claimable"):
    """A new claim at `epoch` would neither lose to another claim, nor outrank one whose holder is working."""

    epoch: int

    def check(self, snapshot: GuardSnapshot) -> str | None:
        other = snapshot.other_claim
        if other and (snapshot.is_other_claim_live or other.epoch >= self.epoch):
            return f"{other.prefix} has claimed it"
        return None


class SameHeartbeat(Struct, frozen=True, tag="SameHeartbeat"):
    """The owner of the status issue has not written to it since `heartbeat`."""

    heartbeat: float

    def check(self, snapshot: GuardSnapshot) -> str | None:
        return None if snapshot.heartbeat in (None, self.heartbeat) else "its owner has come back"


class Unanswered(Struct, frozen=True, tag="Unanswered"):
    """For a reply: none of `comment_ids` has been answered, and no other instance has taken over the prefix."""

    comment_ids: tuple[str, ...]

    def check(self, snapshot: GuardSnapshot) -> str | None:
        if snapshot.has_rival:
            return "another instance is on duty"
        return None if set(self.comment_ids) <= set(snapshot.unanswered_ids) else "the comment has been answered"


class ItemOpen(Struct, frozen=True, tag="ItemOpen"):
    def check(self, snapshot: GuardSnapshot) -> str | None:
        return None if snapshot.item.open else "the item is closed"


class NotHeld(Struct, frozen=True, tag="NotHeld"):
    def check(self, snapshot: GuardSnapshot) -> str | None:
        return "the item is held" if snapshot.is_held else None


class NotReassigned(Struct, frozen=True, tag="NotReassigned"):
    def check(self, snapshot: GuardSnapshot) -> str | None:
        return "the item was given to a teammate" if snapshot.is_reassigned else None


class LeaseValid(Struct, frozen=True, tag="LeaseValid"):
    def check(self, snapshot: GuardSnapshot) -> str | None:
        return "the lease has lapsed" if snapshot.is_lease_lapsed else None


class HasClaimedLabel(Struct, frozen=True, tag="HasClaimedLabel"):
    def check(self, snapshot: GuardSnapshot) -> str | None:
        return None if snapshot.item.has(snapshot.claimed_label) else f"`{snapshot.claimed_label}` was removed"


class Unedited(Struct, frozen=True, tag="Unedited"):
    revision: str

    def check(self, snapshot: GuardSnapshot) -> str | None:
        return "the title or description was edited" if snapshot.is_edited_since(self.revision) else None


class NotBlocked(Struct, frozen=True, tag="NotBlocked"):
    def check(self, snapshot: GuardSnapshot) -> str | None:
        return snapshot.blocker_reason


Exclusivity = BeforeDeadline | NotOutranked | Claimable | SameHeartbeat | Unanswered
"""The preconditions that keep a write from conflicting with another agent or instance."""
Precondition = Exclusivity | ItemOpen | NotHeld | NotReassigned | LeaseValid | HasClaimedLabel | Unedited | NotBlocked
"""They are checked in this order."""
_CHECK_ORDER = get_args(Precondition)
WORKABLE = (ItemOpen(), NotHeld(), NotReassigned(), NotBlocked())
"""The preconditions of a write that advances the work on an item."""


class Guard(Struct, frozen=True, omit_defaults=True):
    """The preconditions of a write by the agent `prefix`, on the work item `key`. That item must exist."""

    key: str
    prefix: str
    preconditions: tuple[Precondition, ...] = ()

    @property
    def replies_to(self) -> tuple[str, ...]:
        return next((each.comment_ids for each in self.preconditions if isinstance(each, Unanswered)), ())

    def check(self, snapshot: GuardSnapshot) -> str | None:
        """Return the reason of the first precondition that fails."""
        ordered = sorted(self.preconditions, key=lambda precondition: _CHECK_ORDER.index(type(precondition)))
        return next(filter(None, (precondition.check(snapshot) for precondition in ordered)), None)
