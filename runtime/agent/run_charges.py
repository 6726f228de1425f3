"""Charges one run to the results ledger, by model."""

from msgspec.structs import replace

from runtime.agent.services import Services
from runtime.domain.model.records import Spend
from runtime.domain.model.results import Charge
from runtime.domain.model.runs import RunRecord
from runtime.domain.rules import accounts
from runtime.domain.rules.results import get_counted_account
from runtime.domain.text.formatting import mask_secrets, truncate_to_line

MAX_MODEL_BYTES = 100


class RunCharges:
    """A run counts as unpriced from its start until its first cost, so a crash never makes it look free."""

    def __init__(self, services: Services, prefix: str, item_key: str, started_at: float | None = None) -> None:
        """`item_key` is the key of a budget account's item, or empty for a scheduled run."""
        self._services, self._ledger, self._prefix = services, services.results.ledger, prefix
        self._result = services.results.open_result(item_key, prefix, started_at or services.now())
        self._repository = services.results.get_repository_name(prefix, item_key) or self._result.repository
        self._unpriced_start: tuple[Charge, int] | None = None
        """The charge that counted the run, and its budget period, while the run has no cost."""
        self._usd_by_model: dict[str, float] = {}

    def add_spend(self, spend: Spend, record: RunRecord | None, metered_model: str | None, at: float) -> None:
        """`record` is None for a hook's model call before the agent starts."""
        secrets = self._services.settings.secrets
        model = (record and record.model) or truncate_to_line(
            mask_secrets(metered_model or "", secrets), MAX_MODEL_BYTES
        )
        # A metered call without tokens was refused, which says nothing about the run's other calls.
        is_priced = spend.usd > 0 or (metered_model is not None and spend.tokens > 0)
        period = self._services.budgets.get_period(self._result.key)
        charge = Charge(at, self._prefix, model, self._repository, spend.usd, spend.tokens, spend.runs)
        if is_priced and record:
            self._usd_by_model[model] = self._usd_by_model.get(model, 0) + spend.usd
        if spend.runs and not is_priced:
            charge = replace(charge, unpriced_run_count=spend.runs)
            self._unpriced_start = charge, period
        elif is_priced and self._unpriced_start:  # the run is now counted under the model that it uses
            (start, start_period), self._unpriced_start = self._unpriced_start, None
            self._store_charge(replace(start, tokens=0, run_count=-1, unpriced_run_count=-1), start_period, record)
            self._store_charge(replace(start, model=model, tokens=0, unpriced_run_count=0), start_period, record)
        if charge.usd or charge.tokens or charge.run_count:
            self._store_charge(charge, period, record)

    def _store_charge(self, charge: Charge, period: int, record: RunRecord | None) -> None:
        result = self._ledger.get_result(self._result.key, self._result.generation) or self._result
        if record and record.kind in ("work", result.kind) and self._prefix == result.agent:
            model = max(self._usd_by_model, key=self._usd_by_model.__getitem__, default=record.model)
            result = replace(result, model=model or result.model)
        spend = Spend(usd=charge.usd, tokens=charge.tokens, runs=charge.run_count)
        counted = accounts.add_spend(get_counted_account(result, period), self._services.instance, spend)
        self._ledger.add_charge(result, charge, counted)
