"""An item's budget account, as `BudgetLedger` stores it."""

from msgspec import Struct

from runtime.domain.model.records import Counters


class ItemAccount(Struct, frozen=True, kw_only=True, omit_defaults=True):
    period: int = 0
    """See `Usage.period`."""
    total: Counters = Counters()
    """At least the sum of `shares`. It is more if some spend is known only from another instance's total."""
    shares: dict[str, Counters] = {}
    """What each instance has spent, by instance id."""
    is_renewed_early: bool = False
    """Another instance began `period` when the hold was lifted, which this instance's mirror does not show yet."""
