"""Maintains one prefix's status issue: its heartbeat, each new cycle, and thereby the ownership of the prefix."""

import anyio
from msgspec.structs import replace

from actors.status_cycle import body, handover
from actors.status_cycle.renewer import Renewer
from runtime.api import (
    Change,
    Cycle,
    Guard,
    Kind,
    Message,
    Receipt,
    Record,
    Rejected,
    RetryPolicy,
    SettingsChanged,
    Status,
    Tick,
    Urgency,
    normalize_name,
    retry_while_unavailable,
)
from runtime.domain.model.messages import RepositoriesChanged, StatusChanged
from runtime.domain.model.preconditions import BeforeDeadline
from runtime.domain.model.runs import RunKind
from runtime.domain.rules import status
from runtime.domain.text import wording
from runtime.domain.text.titles import compute_next_estimate, format_status_title, read_estimate
from runtime.state.leadership import Role
from runtime.tracker.tracking import get_status_ordering_key

CYCLE_ENDING_KINDS: tuple[RunKind, ...] = ("work", "reply")
"""An agent that has only scheduled runs is idle."""
REJECTED_RETRY_POLICY = RetryPolicy(60, 300)
IS_CATCHING_UP = "behind"
"""The key that is stored from a takeover until the previous instance's unprocessed comments are queued."""


class StatusCycle(Kind):
    scope = "agent"
    subscribes = (SettingsChanged,)

    async def start(self) -> None:
        self._rejection_count = 0
        self._prefix, self._tracking = self.context.prefix, self.context.tracking
        self._board = self._tracking.get_board(self._prefix)
        self._heartbeat_at = self._written_digest_at = 0.0
        self._heartbeat_deadline: float | None = None
        """The last heartbeat is dropped if it is not sent by this time."""
        self._renewer = Renewer(self.context, self._board)
        self._not_before = self._first_run_at = 0.0
        self._reviewed_number = 0
        """The cycle number, plus its extensions, up to which the reviews are done."""
        self._withdrawn_ids: set[str] = set()
        """Each issue is withdrawn only once, since a tracker may accept the write and keep the title."""
        self.context.subscribe(StatusChanged, normalize_name(self._prefix))
        self.context.subscribe(RepositoriesChanged, self.context.agent.tracker)
        self.context.cell.ref.tell(Tick())

    async def receive(self, message: Message) -> None:
        board, context, agent = self._board, self.context, self.context.agent
        await board.writes.wait_until_empty(get_status_ordering_key(self._prefix))
        last = self._tracking.get_last_cycle(self._prefix)
        context.results.ledger.record_first_sync(self._prefix, context.now() if last and last.status else 0)
        if rival := board.find_rival(self._prefix):
            is_copy = context.boards.has_live_copy(self._prefix)
            owner = "a process with a copy of this state directory" if is_copy else "another instance"
            self._set_role("standby", f"{owner} keeps {board.format_reference(rival.entry.item)}")
            self._close_other_cycles(rival, only_own=True)
            self.context.after(rival.expires_at - board.clock.now() + 0.01, Tick())
            return
        if context.mode.dry_run:
            title = format_status_title(self._prefix, agent.role, self._tracking.next_cycle(self._prefix))
            return self._set_role("owner", f"it would open “{title}”")
        if context.stop.is_set():
            return
        if (delay := self._not_before - context.now()) > 0:  # a timer may end a little early by this clock
            return self.context.after(delay + 0.001, Tick())
        own = last.status if last and board.is_own_status(last.status) else None
        if last is None or own is None or not context.leadership.is_owner(self._prefix):
            return await self._start_cycle(last)
        handover.inherit_spend(context)
        cycle_end = self._compute_cycle_end(own)
        if last.entry.item.open:
            self._renewer.offer_issue(last.entry.item.id)
        heartbeat_due = self._compute_heartbeat_time(own)
        if context.now() >= cycle_end or (context.now() >= heartbeat_due and not last.entry.item.open):
            return await self._start_cycle(last)
        is_outdated = isinstance(message, RepositoriesChanged) and self._is_outdated(own)
        has_new_digest = handover.get_digest_time(context, own.handover) != self._written_digest_at
        if context.now() >= min(heartbeat_due, self._renewer.compute_due_time()) or is_outdated or has_new_digest:
            self._write_heartbeat(last, own)
        number = last.number + int(max(context.now() - own.started, 0) // self._get_interval())
        if status.is_review_due(max(self._reviewed_number, last.number), number):
            self._tracking.review(self._prefix)
        self._reviewed_number = number
        self._close_other_cycles(last, only_own=False)
        next_at = min(cycle_end, self._compute_heartbeat_time(own), self._renewer.compute_check_time())
        context.after(next_at - context.now() + 0.001, Tick())

    async def stop(self) -> None:
        self._renewer.withdraw_issue()
        last = self._tracking.get_last_cycle(self._prefix)
        is_final = self.context.stop.is_set() or self._prefix in self.context.leadership.departures
        if is_final and last and last.status and self._board.is_own_status(last.status):
            self._write_heartbeat(last, replace(last.status, stopped=True))

    def _get_interval(self) -> float:
        return self.context.agent.cycle_interval or status.DEFAULT_CYCLE_INTERVAL

    def _compute_heartbeat_time(self, own: Status) -> float:
        if self._heartbeat_deadline and own.at < self._heartbeat_at:
            return self._heartbeat_deadline
        return max(own.at, self._heartbeat_at) + self.context.agent.limits.lease

    def _compute_cycle_end(self, own: Status) -> float:
        """Only this process's runs matter, because every start of the fleet begins a cycle."""
        context, agent = self.context, self.context.agent
        if agent.cycle_interval:
            return own.started + agent.cycle_interval
        if self._first_run_at < own.started:
            self._first_run_at = max(context.history.get_last_start(self._prefix, kind) for kind in CYCLE_ENDING_KINDS)
        first_run_at = self._first_run_at if self._first_run_at >= own.started else None
        return status.compute_cycle_end(own, self._get_interval(), context.now(), first_run_at)

    def _is_outdated(self, own: Status) -> bool:
        """Return True if the issue lists an item that it no longer would, as when its repository has turned private."""
        names = {self.context.boards.get_reference(job.key) for job in body.list_named_jobs(self.context)}
        return not names.issuperset(own.items)

    async def _start_cycle(self, last: Cycle | None) -> None:
        """Read the state of `last`, then create the next status issue. The reverse order would lose that state."""
        board, context, agent, prefix = self._board, self.context, self.context.agent, self._prefix
        own = last.status if last and board.is_own_status(last.status) else None
        # Not `last.expires_at`: an instance that is taking over extends that when it closes the issue.
        safe_until = own.at + own.lease * status.TIMEOUT_LEASE_COUNT if own and not own.stopped else 0
        if last and context.now() >= safe_until and last.entry.item.open:
            # Its owner may be alive, and the mirror out of date.
            try:
                await retry_while_unavailable(lambda: board.fetch([last.entry.item.id]))
            except Rejected:
                return self.context.after(self._count_rejection(), Tick())
            if self._tracking.get_last_cycle(prefix) != last:
                return self.context.after(0, Tick())
        number = self._tracking.next_cycle(prefix)
        if not context.leadership.is_owner(prefix) and last and status.has_crashed(last):
            context.log_decision("recovering", f"cycle {last.number} ended without a clean stop", prefix=prefix)
        for cycle in board.cycles.list_cycles(prefix):
            if cycle.entry.item.open and (await self._close_cycle(cycle).wait()).status == "dropped":
                return self.context.after(1, Tick())
        if self._tracking.next_cycle(prefix) != number:  # another instance was quicker
            return self.context.after(0, Tick())
        previous = last.status.handover if last and last.status else None
        handover.inherit_spend(context)
        if previous and not own:
            self.context.values[IS_CATCHING_UP] = True
        lease, now = float(agent.limits.lease), context.now()
        process = board.process_ids[-1] if board.process_ids else ""
        state = Status(instance=context.instance, process=process, lease=lease, at=now, started=now, handover=previous)
        if last and last.status and not board.is_own_status(last.status):
            body.inherit_summary(context, last.entry.item.body)
        text, state = self._build_body(state, self._compute_estimate(last))
        result = await self._tracking.create_status(prefix, agent.role, text, state).wait()
        inherited = previous if result.sent and IS_CATCHING_UP in self.context.values else None
        if context.now() >= safe_until:  # another instance may have started at the same moment; the older issue wins
            await anyio.sleep(board.traits.settle)
            await board.wait_for_poll()
        item_ids = await handover.read_threads(context, inherited) if inherited else []
        current = self._tracking.get_last_cycle(prefix)
        if result.sent and current and current.entry.item.id == result.item_id:
            self._rejection_count = 0
            context.metrics.cycles.labels(prefix).inc()
            if inherited:
                handover.requeue_comments(context, inherited, item_ids)
                del self.context.values[IS_CATCHING_UP]
            handover.inherit_spend(context)
            self._renewer.offer_issue(current.entry.item.id)
            self._set_role("owner", f"cycle {current.number} is open as {board.format_reference(current.entry.item)}")
            self._reviewed_number = current.number
            if status.is_review_due(current.number - 1, current.number):
                self._tracking.review(prefix)
        elif result.status == "failed" or (result.sent and current == last):
            self._not_before = context.now() + (self._get_interval() if result.sent else self._count_rejection())
            if not board.refusals.is_reported(result.reason):
                self.context.log.error(f"The status issue could not be opened, so this agent waits. {result.reason}")
        self.context.after(max(self._not_before - context.now(), 0) + 0.001, Tick())

    def _count_rejection(self) -> float:
        """Return the delay before the next attempt to start a cycle."""
        self._rejection_count += 1
        return REJECTED_RETRY_POLICY.compute_delay(self._rejection_count)

    def _compute_estimate(self, last: Cycle | None) -> float:
        previous = last and read_estimate(last.entry.item.body)
        if not last or not previous:
            return self._get_interval()
        if (state := last.status) and state.stopped:
            return compute_next_estimate(previous, state.at - state.started)
        own = state if self._board.is_own_status(state) else None
        actual = self.context.now() - own.started if own else self._board.clock.now() - last.entry.item.created_at
        return compute_next_estimate(previous, actual)

    def _build_body(self, state: Status, estimate: float) -> tuple[str, Status]:
        context = self.context
        text, names = body.build_body(context, estimate, is_stopped=state.stopped)
        next_handover = handover.build_handover(context, state.handover)
        self._written_digest_at = next_handover.digest_at
        offset = round(self._board.clock.offset, 3)
        return text, replace(state, at=context.now(), items=names, handover=next_handover, clock_offset=offset)

    def _write_heartbeat(self, cycle: Cycle, state: Status) -> None:
        """Queue a heartbeat, which closes the issue if `state.stopped`."""
        board, entry = self._board, cycle.entry
        assert entry.record is not None
        text, state = self._build_body(state, read_estimate(entry.item.body) or self._get_interval())
        renewals, deadline = self._renewer.build_renewals(entry.item.id, state)
        record = Record(key=entry.record.key, status=replace(state, renewals=renewals))
        signed = board.sign_text(self._prefix, text, record)
        change = Change(body=signed, state_type="completed" if state.stopped else None)
        guard = Guard(board.mirror.key(entry.item.id), self._prefix, (BeforeDeadline(deadline),)) if deadline else None
        board.update(self._prefix, entry.item.id, change, urgency=Urgency.LEASE, guard=guard, merge="status")
        self._heartbeat_at, self._heartbeat_deadline = state.at, deadline

    def _close_other_cycles(self, kept: Cycle, *, only_own: bool) -> None:
        # A stop or a new cycle may have closed a duplicate before it was detected.
        for duplicate in self._board.cycles.list_duplicates(self._prefix):
            if not (item := duplicate.entry.item).open and item.id not in self._withdrawn_ids:
                self._withdrawn_ids.add(item.id)
                self._withdraw_duplicate(duplicate)
        for cycle in self._board.cycles.list_cycles(self._prefix):
            item, own = cycle.entry.item, self._board.is_own_status(cycle.status)
            if item.id == kept.entry.item.id or not item.open or (only_own and not own):
                continue
            if not self._board.writes.get_failure(f"close-{item.id}"):
                self._close_cycle(cycle)

    def _close_cycle(self, cycle: Cycle) -> Receipt:
        duplicates = self._board.cycles.list_duplicates(self._prefix)
        if any(duplicate.entry.item.id == cycle.entry.item.id for duplicate in duplicates):
            return self._withdraw_duplicate(cycle)
        return self._tracking.close_status(self._prefix, cycle, wording.SUPERSEDED)

    def _withdraw_duplicate(self, duplicate: Cycle) -> Receipt:
        """Close the issue that lost a race, and remove the cycle number from its title."""
        item = duplicate.entry.item
        change = Change(title=f"[{self._prefix}] Withdrawn: a second status issue", state_type="canceled")
        return self._board.update(self._prefix, item.id, change, f"{'close' if item.open else 'withdraw'}-{item.id}")

    def _set_role(self, role: Role, reason: str) -> None:
        if self.context.leadership.set_role(self._prefix, role):
            if role == "standby":
                self._renewer.withdraw_issue()
                handover.remove_pending_replies(self.context)
            self.context.log_decision("on duty" if role == "owner" else "on standby", reason, prefix=self._prefix)
