"""The spend of one run, charged to its record, its item, the day and the results ledger."""

from msgspec.structs import replace

from runtime.agent.run_charges import RunCharges
from runtime.agent.services import Services
from runtime.domain.errors import BoardmateError
from runtime.domain.model.messages import BlockersChanged
from runtime.domain.model.records import Origin, Spend
from runtime.domain.model.runs import RunRecord
from runtime.domain.model.settings import AgentSettings
from runtime.domain.rules import budgets
from runtime.domain.rules.write_keys import compute_write_key
from runtime.domain.text.formatting import format_count


def get_schedule_key(prefix: str) -> str:
    """Return the ledger's key for the current scheduled run of `prefix`, which has an item's budget."""
    return f"schedule {prefix}"


class RunAccount:
    def __init__(self, services: Services, agent: AgentSettings, item_key: str, work_id: str) -> None:
        self._services, self._agent, self._item_key, self._work_id = services, agent, item_key, work_id
        self.key = services.budgets.get_account_key(item_key) if item_key else get_schedule_key(agent.prefix)
        """The key under which `BudgetLedger` has the run's item."""
        self.spend = Spend()
        self._record: RunRecord | None = None
        self._charges: RunCharges | None = None
        self._item_identity = self._get_item_identity()

    def get_record(self) -> RunRecord | None:
        return self._record

    def save_record(self, record: RunRecord) -> None:
        """Store `record` with the run's spend, which later charges keep current."""
        self._record = replace(record, spend=self.spend)
        self._services.history.save_run(self._record)

    def charge_spend(self, spend: Spend, metered_model: str | None = None) -> None:
        """Charge `spend` everywhere in one commit. `metered_model` is set for a call that the gateway has priced."""
        services, prefix = self._services, self._agent.prefix
        self.spend += spend
        if self._record:
            self.save_record(self._record)
        if not self._is_item_gone():
            services.budgets.charge_item(self.key, spend)
        if spend.usd or spend.tokens or spend.runs or metered_model is not None:
            self._charges = self._charges or RunCharges(services, prefix, self.key if self._item_key else "")
            self._charges.add_spend(spend, self._record, metered_model, services.now())
        reason_before = services.find_exhausted_daily_budget(prefix, starting=True)
        services.budgets.charge_day(prefix, spend)
        if services.find_exhausted_daily_budget(prefix, starting=True) != reason_before:
            services.bus.publish(BlockersChanged())
        if spend.usd or spend.tokens:
            services.metrics.usd.labels(prefix).inc(spend.usd)
            services.metrics.tokens.labels(prefix).inc(spend.tokens)

    def refund_run(self) -> None:
        """Stop counting the run against `item_runs`."""
        if not self._is_item_gone():
            self._services.budgets.refund_runs(self.key, 1)

    def find_exhausted_budget(self, *, with_reservations: bool = False) -> str | None:
        """Return the budget that stops the run. `with_reservations` counts the model calls in progress as spent."""
        services = self._services
        get_reserved = services.reservations.get_reserved if with_reservations else None
        return budgets.find_exhausted_budget(
            services.budgets, services.settings, self._agent, self.key, starting=False, get_reserved=get_reserved
        )

    def count_created_item(self, write_key: str) -> Origin:
        """Return the origin of the item that `write_key` creates. Raise `BoardmateError` at `item_created_items`."""
        limit = self._agent.limits.item_created_items
        root = self._item_identity or compute_write_key(self._item_key or self._work_id)
        if origin := self._services.budgets.count_created_item(self.key, root, write_key, limit):
            return origin
        reason = (
            f"this work and the items related to it have created {format_count(limit, 'item')} (`item_created_items`)"
        )
        self._services.log_decision("item not created", reason, self._item_key, self._agent.prefix)
        raise BoardmateError(f"No item was created: {reason}. List what is left in your summary, for a person.")

    def count_remaining_items(self) -> int:
        """Return how many more items `item_created_items` allows."""
        origin = self._services.budgets.get_origin(self.key)
        return max(self._agent.limits.item_created_items - (origin.created_count if origin else 0), 0)

    def _get_item_identity(self) -> str | None:
        mirror = self._services.boards[self._agent.tracker].mirror
        return mirror.get_item_identity(self._item_key.partition("/")[2]) if self._item_key else None

    def _is_item_gone(self) -> bool:
        """Return True if the item was deleted during the run, so that its key may name another item."""
        return bool(self._item_identity) and self._get_item_identity() != self._item_identity
