"""Fills the results ledger, once, from what a store of schema 1 still has: its run records, jobs and mirror."""

from runtime.agent.run_charges import RunCharges
from runtime.control.fleet import Fleet
from runtime.domain.model.mirror import split_key


def backfill_results(fleet: Fleet) -> None:
    """Call it before any actor starts. It never awaits, so all of it is one commit."""
    store, results = fleet.store, fleet.results
    if not results.ledger.needs_backfill():
        return
    for record in list(store.scan_rows(store.runs, "runs_in_order")):
        if not record.key or split_key(record.key)[0] in fleet.boards.by_name:
            item_key = record.key and fleet.budgets.get_account_key(record.key)
            RunCharges(fleet, record.prefix, item_key, record.at).add_spend(record.spend, record, None, record.at)
    for (key,) in store.iterate_tuples("claimed_keys"):
        results.observe_item(key)
    for prefix in fleet.settings.agents:
        results.ledger.record_first_sync(prefix, fleet.now() - fleet.settings.keep)
    results.ledger.end_backfill()
