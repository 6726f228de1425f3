"""Renews the claims of all the fleet's agents on a tracker with the heartbeats of one status issue."""

from contextlib import suppress
from math import inf
from typing import NamedTuple

from runtime.api import Board, Claim, Context, Renewal, Status, TrackerError
from runtime.domain.model.jobs import Job
from runtime.domain.rules import claims, shared_leases
from runtime.domain.rules.lifecycle import ACTIVE_PHASES
from runtime.domain.rules.shared_leases import RENEWAL_FRACTION
from runtime.tracker.renewals import find_renewable_claim


class _LiveClaim(NamedTuple):
    job: Job
    claim: Claim
    renewed_at: float


class Renewer:
    def __init__(self, context: Context, board: Board) -> None:
        self._context, self._board, self._index = context, board, board.shared_lease
        self._issue_id: str | None = None
        self._attempted_at = 0.0
        self._read_count = 0

    def offer_issue(self, issue_id: str) -> None:
        """Select the prefix's status issue `issue_id`, unless another is in use or the lease cannot be shared."""
        board, index = self._board, self._index
        if index.get_issue_id() not in (None, issue_id):
            return
        self._issue_id = issue_id
        is_possible = board.traits.shares_leases and board.name == self._context.agent.tracker
        index.selected_id = issue_id if is_possible else None

    def withdraw_issue(self) -> None:
        if self._index.selected_id == self._issue_id:
            self._index.selected_id = None
        self._issue_id = None

    def compute_due_time(self) -> float:
        """Return when a heartbeat must renew the claims, or `inf` if none needs one."""
        times = (
            max(each.renewed_at, self._attempted_at) + each.claim.renewal_lease * RENEWAL_FRACTION
            for each in self._list_live_claims()
        )
        return min(times, default=inf)

    def compute_check_time(self) -> float:
        """Return when to call `compute_due_time` again, so that a claim which is posted now is renewed in time."""
        if not self._is_selected():
            return inf
        lease = min(agent.limits.lease for agent in self._context.settings.agents.values())
        return min(self.compute_due_time(), self._context.now() + lease * RENEWAL_FRACTION)

    def build_renewals(self, issue_id: str, state: Status) -> tuple[tuple[Renewal, ...], float | None]:
        """Return the entries for the heartbeat `state`, and the time after which it must not be sent.

        That is None if it renews nothing. Sent later, it could revive a claim that another agent is taking over.
        """
        ledger, confirmed = self._context.budgets, self._index.get_confirmed_status(issue_id)
        live = self._list_live_claims() if issue_id == self._issue_id and not state.stopped else []
        previous = [each for each in confirmed.renewals if self._is_needed(each, issue_id)] if confirmed else []
        usages = {(each.job.item_id, each.claim.epoch): ledger.build_usage(each.job.key) for each in live}
        renewals = shared_leases.build_renewals(previous, state.at - confirmed.at if confirmed else 0, usages)
        if not live:
            return renewals, None
        self._attempted_at, self._read_count = state.at, self._read_count + 1
        self._context.background(self._read_item, live[self._read_count % len(live)].job.item_id)
        deadlines = [claims.get_lease_deadline(each.claim, each.renewed_at) for each in live]
        return renewals, min(*deadlines, state.at + min(each.claim.renewal_lease for each in live) * RENEWAL_FRACTION)

    def _is_selected(self) -> bool:
        return self._issue_id is not None and self._index.get_issue_id() == self._issue_id

    def _list_live_claims(self) -> list[_LiveClaim]:
        """Return the claims that have not lapsed, and that a worker of this process holds."""
        context, board, now, live = self._context, self._board, self._context.now(), []
        for job in context.jobs if self._is_selected() else ():
            is_active = job.phase in (*ACTIVE_PHASES, "publishing") and context.leadership.is_owner(job.prefix)
            if job.tracker != board.name or not is_active or job.stale_reason:
                continue
            if claim := find_renewable_claim(board, context.budgets, job):
                renewed_at = self._index.get_renewed_at(claim, job.item_id)
                has_worker = now < job.claim.last_write_at + claim.renewal_lease
                if has_worker and now < claims.get_lease_deadline(claim, renewed_at):
                    live.append(_LiveClaim(job, claim, renewed_at))
        return live

    def _is_needed(self, renewal: Renewal, issue_id: str) -> bool:
        """Return True if readers still take the expiry or the spend of a claim from `renewal`."""
        notes = self._board.mirror.get_record_index(renewal.item_id).list_notes()
        return any(
            (claim.instance, claim.epoch, claim.shared.issue_id) == (self._board.instance, renewal.epoch, issue_id)
            for claim in (posted.claim for posted in claims.list_claims(notes))
            if claim.shared and claim.state == "active" and renewal.age < claim.lease
        )

    async def _read_item(self, item_id: str) -> None:
        """Each heartbeat reads one item in turn, since no feed reports that it or its claim was deleted."""
        with suppress(TrackerError):
            await self._board.read(item_id)
