"""A run's gateway listener: reserves and charges its model calls, and decides on and logs its hosts."""

from typing import Protocol

import anyio

from runtime.agent.call_log import CallLog
from runtime.agent.host_access import RefusalLog
from runtime.agent.run_account import RunAccount
from runtime.agent.services import Services
from runtime.domain.model.records import Spend
from runtime.domain.model.settings import AgentSettings
from runtime.domain.ports.gateway import ModelCall
from runtime.domain.rules import budgets
from runtime.domain.rules.hosts import HostPattern, is_allowed
from runtime.state.reservations import Reservation

RECHECK_INTERVAL = 5
"""Seconds after which a waiting call checks the budgets again, as a new day or a reload may have changed them."""


class TrafficOwner(Protocol):
    """What `RunTraffic` uses of the `Run` that owns it."""

    id: str
    key: str
    services: Services
    agent: AgentSettings
    account: RunAccount

    def record_activity(self) -> None: ...

    def wake_driver(self) -> None: ...

    def refuse_for_budget(self, reason: str) -> None: ...

    def list_approved_hosts(self) -> list[HostPattern]: ...


class RunTraffic:
    """The `GatewayListener` of one run."""

    def __init__(self, run: TrafficOwner) -> None:
        self._run = run
        self.refusals = RefusalLog(run.services, run.key, run.agent.prefix)
        self._is_metered = self._has_login = False
        self._unreported_spend = Spend()
        """The metered spend that no report of the agent has been matched with yet."""
        self.calls = CallLog(run.services.now)
        self.budget_refusal: str | None = None
        """The exhausted budget for which a call was last refused."""
        self._settled_ids: set[str] = set()
        self._max_call_cost = Spend()
        self._is_closed = False

    async def reserve_call(self, call_id: str, estimate: Spend, has_login: bool = False) -> str | None:
        run, reservations = self._run, self._run.services.reservations
        self._is_metered, self._has_login = True, has_login
        while not (call_id in self._settled_ids or reservations.has_call(run.id, call_id)):
            if self._is_closed:
                return "the run has ended"
            if reason := run.account.find_exhausted_budget():
                self.budget_refusal = reason
                run.refuse_for_budget(reason)
                return reason
            if not run.account.find_exhausted_budget(with_reservations=True):
                spend = budgets.get_max_cost(estimate, self._max_call_cost)
                reservations.add_call(run.id, call_id, Reservation(run.account.key, run.agent.prefix, spend))
                self.calls.record_start(call_id, estimate)
                break
            if reservations.has_other_run(run.id):  # waiting for another run's call is no stall
                run.record_activity()
            with anyio.move_on_after(min(RECHECK_INTERVAL, run.agent.limits.stall / 4)):
                await reservations.wait_for_release()
        return None

    async def settle_call(self, call_id: str, call: ModelCall) -> None:
        if call_id in self._settled_ids:
            return
        self._settled_ids.add(call_id)
        self._unreported_spend += call.spend
        self._is_metered, self._max_call_cost = True, budgets.get_max_cost(call.spend, self._max_call_cost)
        self._run.services.reservations.release_call(self._run.id, call_id)
        self._run.account.charge_spend(call.spend, call.model)
        self.calls.record_end(call_id, call)
        if call.outcome == "ok":  # an agent may work for hours without output
            self._run.record_activity()
        elif self.calls.has_overflow_loop():
            self._run.wake_driver()
        self._run.services.metrics.model_calls.labels(self._run.agent.prefix, call.provider, call.outcome).inc()

    def take_unmetered_spend(self, reported: Spend) -> Spend:
        """Return the part of the agent's `reported` usage that the gateway has not charged already."""
        if self._is_metered and not self._has_login:
            return Spend()
        unmetered = budgets.subtract_cost(reported, self._unreported_spend)
        self._unreported_spend = budgets.subtract_cost(self._unreported_spend, reported)
        return unmetered

    def release_reservations(self) -> None:
        """Call it when the attempt ends. Later calls are refused, and one that settles late is still charged."""
        self._is_closed = True
        self._run.services.reservations.release_run(self._run.id)

    async def is_host_approved(self, host: str, port: int) -> bool:
        return is_allowed(host, port, self._run.list_approved_hosts())

    async def report_refusal(self, address: str, reason: str) -> None:
        self.refusals.add_refusal(address, reason)
