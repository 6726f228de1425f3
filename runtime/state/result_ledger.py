"""What became of each item and what it cost. Nothing here is pruned, so reports outlast `keep`."""

from msgspec.structs import astuple, replace

from runtime.domain.model.accounts import ItemAccount
from runtime.domain.model.results import Charge, Ending, FinalOutcome, ItemResult
from runtime.domain.rules.results import get_ending_id
from runtime.state.store.store import Store

CHARGE_INTERVAL = 15 * 60
"""Seconds of spend that share a row. Every time zone's hours and days begin at a multiple of it."""
_VALUES, _BACKFILL = "results", "needs_backfill"
"""Migration 002 sets this value."""
_INCOMPLETE_BEFORE = "incomplete_results"


class ResultLedger:
    """The only writer of results, charges and endings. No method awaits, so each is committed with its cause."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def get_result(self, key: str, generation: int | None = None) -> ItemResult | None:
        """Return the result of one of the items that have had `key`; by default, of the latest."""
        rows = self._store.results.get_group(key)
        return rows.get(str(len(rows) - 1 if generation is None else generation))

    def save_result(self, result: ItemResult) -> None:
        if result != self.get_result(result.key, result.generation):
            self._store.results.put(result.key, result, str(result.generation))

    def save_outcome(self, old: ItemResult, new: ItemResult) -> None:
        """Store `new`, and count its outcome if that is final. Work that is resumed withdraws its earlier ending."""
        ending_id = get_ending_id(new)
        match new.outcome:
            case "waiting" | "working":
                if old.has_ended and ending_id == get_ending_id(old):
                    self.remove_ending(old)
                self.save_result(new)
            case outcome:
                self.save_ending(new, ending_id, outcome, new.changed_at)

    def remove_ending(self, result: ItemResult) -> None:
        self._store.endings.delete(result.group, get_ending_id(result))

    def save_ending(self, result: ItemResult, ending_id: str, outcome: FinalOutcome, at: float) -> None:
        """Store `result`, and count `outcome` once for `ending_id`. It replaces any other outcome but a merge."""
        endings = self._store.endings
        if (old := endings.get(result.group, ending_id)) is None or old.outcome not in (outcome, "merged"):
            endings.put(result.group, Ending(at, result.agent, result.model, result.repository, outcome), ending_id)
        merged_count = sum(ending.outcome == "merged" for ending in endings.get_group(result.group).values())
        self.save_result(replace(result, merged_count=merged_count))

    def add_charge(self, result: ItemResult, charge: Charge, counted: ItemAccount) -> None:
        """Store `result` with `charge`, whose counts may be negative. `counted` includes `charge` already."""
        charges = self._store.charges
        row_id = f"{charge.at // CHARGE_INTERVAL:.0f} {charge.agent} {charge.repository} {charge.model}"
        old = charges.get(result.group, row_id) or Charge(*astuple(charge)[:4])
        new = replace(
            old,
            usd=round(old.usd + charge.usd, 9),
            tokens=old.tokens + charge.tokens,
            run_count=old.run_count + charge.run_count,
            unpriced_run_count=old.unpriced_run_count + charge.unpriced_run_count,
        )
        if new.usd or new.tokens or new.run_count:
            charges.put(result.group, new, row_id)
        else:
            charges.delete(result.group, row_id)
        self.save_result(
            replace(
                result,
                started_at=min(result.started_at, charge.at),
                charged_at=max(result.charged_at, charge.at),
                usd=round(result.usd + charge.usd, 9),
                tokens=result.tokens + charge.tokens,
                run_count=result.run_count + charge.run_count,
                unpriced_run_count=result.unpriced_run_count + charge.unpriced_run_count,
                counted=result.counted | {counted.period: counted},
            )
        )

    def record_first_sync(self, prefix: str, incomplete_before: float) -> None:
        """`incomplete_before` is 0 if `prefix` has never run on its board. Only the first call for a prefix counts."""
        self._store.open_values(_INCOMPLETE_BEFORE).setdefault(prefix, incomplete_before)

    def get_incomplete_before(self) -> float:
        """Return the time before which the fleet ran without this ledger, or 0 if it never did."""
        return float(max(self._store.kv.get_group(_INCOMPLETE_BEFORE).values(), default=0))

    def needs_backfill(self) -> bool:
        """Return True if the store has runs or claims from before it had this ledger."""
        return bool(self._store.kv.get(_VALUES, _BACKFILL))

    def end_backfill(self) -> None:
        self._store.kv.delete(_VALUES, _BACKFILL)
