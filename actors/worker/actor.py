"""The worker's loop: read the facts, apply the transition, and start the task of the new phase."""

from functools import partial

from msgspec.structs import replace

from actors.worker import attempt, claim_comment, delivery, election, facts, plan_delivery, pushing
from actors.worker.branch_review import BranchPoller
from actors.worker.delegation import record_delegation
from actors.worker.effects import EFFECTS, refund_executor_failures
from actors.worker.handle import JobHandle
from actors.worker.plan_runner import PlanRunner
from actors.worker.repo_router import AnswerReader
from actors.worker.review import ReviewPoller
from runtime.agent.background_task import BackgroundTask
from runtime.agent.slot import Slot
from runtime.agent.tools import select_tools
from runtime.api import ItemChanged, JobChanged, Kind, Message, Run, Tick, mask_secrets
from runtime.domain.model import messages
from runtime.domain.model.outcomes import Failed, Finished, Outcome, Postponed
from runtime.domain.rules import claims, lifecycle
from runtime.domain.rules.lifecycle import FINAL_PHASES, TRANSITIONS, EventKind, LifecycleEvent

TIMER = Tick("alarm")
_UNLOGGED_EVENTS = (EventKind.CLAIM_WON, EventKind.RESUME, EventKind.FINISHED)


class Worker(Kind):
    scope = "agent"
    subscribes = (messages.BlockersChanged, messages.AnnouncementsChanged, messages.ExecutorChanged)

    async def start(self) -> None:
        context, key = self.context, self.context.key
        self._slot, self._task = Slot(context, key), BackgroundTask[LifecycleEvent](context)
        self._run: Run | None = None
        self._watcher: ReviewPoller | BranchPoller | PlanRunner | None = None
        self._is_phase_started = self._has_ended = False
        self._timer_at: float | None = None
        if (job := context.jobs.get_job(key)) is None:
            self._has_ended = True
            context.cell.exit()
            return
        self._handle = handle = JobHandle(context, job)
        self._answer_reader = AnswerReader(handle)
        if (forge := context.boards.get_forge(job.prefix)) and forge is not handle.board:
            context.subscribe(messages.RepositoriesChanged, forge.name)
        if claims.is_ahead_of(handle.board.get_top_claim(job.item_id), context.instance, job):
            handle.board.stale_state.invalidate_job(job, "another copy of the state directory has worked on it since")
        for kind in (ItemChanged, messages.ItemHeld, messages.PendingChanged, messages.RetryRequested):
            context.subscribe(kind, key)
        context.subscribe(messages.PullPollRequested, key)
        handle.update_attempt(is_plan_busy=False)
        if job.phase == "working":
            self._apply_event(LifecycleEvent(EventKind.SUSPEND, "the fleet restarted"))
        self._reconcile_job()

    async def receive(self, message: Message) -> None:
        self._slot.handle_message(message)
        if message == TIMER:
            self._timer_at = None
        if self._has_ended:
            if not self._task.is_running:
                self.context.cell.exit()
            return
        if isinstance(message, messages.RetryRequested):
            self._handle.update_attempt(retry_at=0)
        if self._run and not isinstance(message, Tick):
            self._run.wake_driver()
        if self._watcher:
            self._watcher.handle_message(message)
        if self._answer_reader.is_waiting and not isinstance(message, Tick):
            self._is_phase_started = False
        self._reconcile_job()

    async def stop(self) -> None:
        self._slot.release(always=not self._has_ended)
        if not self._has_ended and self.context.stop.is_set() and self._handle.job.phase == "working":
            self._apply_event(LifecycleEvent(EventKind.SUSPEND, "the fleet is stopping"))
            claim_comment.update_comment(self._handle)

    def _reconcile_job(self) -> None:
        handle, started_at = self._handle, self.context.now()
        refund_executor_failures(handle)
        record_delegation(handle)
        if reason := handle.job.stale_reason:
            if handle.job.phase not in FINAL_PHASES:
                self._apply_event(LifecycleEvent(EventKind.STALE, reason))
        elif not handle.job.item_identity and (identity := handle.board.mirror.get_item_identity(handle.item_id)):
            handle.save_job(replace(handle.job, item_identity=identity))
        while event := self._task.take_result() or self._find_next_event():
            if (handle.job.phase, event.kind) in TRANSITIONS:
                self._apply_event(event)
        # While publishing, the guards on the writes detect a lapsed lease. A renewal would hide it from them.
        has_lapsed = handle.job.phase == "publishing" and claim_comment.get_lease_status(handle, 0) == "lapsed"
        if handle.claim.comment_key and handle.job.phase != "offered" and not has_lapsed:
            claim_comment.update_comment(handle)
        self._update_slot()
        if not self._task.is_running and not self._is_phase_started:
            self._start_phase()
        self._set_timer(started_at)

    def _find_next_event(self) -> LifecycleEvent | None:
        if (job := self._handle.job).phase in ("offered", "publishing", *FINAL_PHASES):
            return None
        current = facts.read_facts(self._handle, is_running=self._task.is_running, has_slot=self._slot.is_held)
        return lifecycle.find_next_event(job, current)

    def _apply_event(self, event: LifecycleEvent) -> None:
        handle, context, before, now = self._handle, self.context, self._handle.job, self.context.now()
        next_phase, effects = TRANSITIONS[before.phase, event.kind]
        reason = mask_secrets(event.reason, context.settings.secrets)
        if event.kind not in (EventKind.ASKED, EventKind.APPROVED):  # an agent that has asked gets time to end its turn
            self._task.cancel()
        for effect in effects:
            EFFECTS[effect](handle, reason)
        handle.save_job(replace(handle.job, phase=next_phase, reason=reason[:2000], since=now))
        context.results.observe_item(handle.key, event.kind)
        if before.phase in lifecycle.WAITING_PHASES:
            if before.phase in lifecycle.PERSON_PHASES:
                context.metrics.person_time.labels(handle.prefix, before.phase).observe(now - before.since)
            if lifecycle.get_claim_state(next_phase) == "active":
                handle.update_claim(active_since=now, posted_state="")
        if event.kind is EventKind.CLAIM_WON and not before.claim.is_won:
            context.metrics.claim_time.labels(handle.prefix).observe(now - before.since)
        self._is_phase_started, self._watcher = False, None
        handle.log_decision(next_phase, reason, quiet=event.kind in _UNLOGGED_EVENTS)
        context.publish(JobChanged(handle.key))

    def _update_slot(self) -> None:
        job = self._handle.job
        needs_run = not (job.delivery.delivered or job.has_verified_work or job.is_waiting_for_children)
        # `--once` stops when every job waits and no slot is held, which must not happen while an answer is being read.
        is_reading = self._answer_reader.is_waiting and (self._task.is_running or not self._is_phase_started)
        # A claim that cannot be written would keep its slot from the other repositories.
        is_due = (
            job.phase in ("offered", "queued") and needs_run and not self.context.boards.find_write_obstacle(job.key)
        )
        if (is_reading and self.context.mode.once) or job.phase == "working" or is_due:
            self._slot.request()
        elif not (self._run and self._task.is_running):
            self._slot.release()

    def _start_phase(self) -> None:
        handle, context, phase = self._handle, self.context, self._handle.job.phase
        if phase == "offered" and not (self._slot.is_held or handle.claim.comment_key or handle.claim.is_won):
            return
        self._is_phase_started, self._run = True, None
        if pull_key := context.boards.get_pull_key(handle.job):
            context.subscribe(ItemChanged, pull_key)
        match phase:
            case "offered":
                self._task.start(partial(election.claim_item, handle))
            case "working":
                tools = select_tools(context, handle.agent, "work", handle.key)
                self._run = Run(
                    context, handle.agent, "work", tools, self._store_outcome, key=handle.key, job_context=handle
                )
                self._task.start(partial(attempt.run_attempt, handle, self._run))
            case "publishing":
                publish = plan_delivery.publish_plan if handle.job.plan else delivery.publish_work
                self._task.start(partial(publish, handle))
            case "review" if not handle.delivery.pull_id:
                self._watcher = BranchPoller(handle)
                self._task.start(self._watcher.follow_branch)
            case "review":
                self._watcher = ReviewPoller(handle)
                self._task.start(self._watcher.wait_for_event)
            case "parked" if handle.claim.question and (plan := handle.claim.question.plan):
                self._watcher = PlanRunner(handle, partial(context.subscribe, ItemChanged))
                self._task.start(partial(self._watcher.wait_for_approval, plan))
            case "planned":
                self._watcher = PlanRunner(handle, partial(context.subscribe, ItemChanged))
                self._task.start(self._watcher.wait_for_children)
            case "parked" if self._answer_reader.is_waiting:
                self._task.start(self._answer_reader.read_answers)
            case "parked" | "held":
                self._task.start(partial(pushing.save_progress, handle))
            case "done" | "released":
                self._end_job()

    def _store_outcome(self, outcome: Outcome) -> None:
        """The run calls this before the agent's tool call returns, so that a crash does not repeat the work."""
        has_pending_edit = self._handle.attempt.has_pending_edit and isinstance(outcome, Failed | Postponed)
        self._handle.update_attempt(outcome=outcome, has_pending_edit=has_pending_edit)
        if not isinstance(outcome, Finished):  # finished work has no transition before its task ends
            self.context.cell.ref.tell(Tick("outcome"))

    def _end_job(self) -> None:
        """Pending comments pass to a replier, except those that only guided the work of a released job."""
        handle, context = self._handle, self.context
        if handle.job.phase == "released":
            pending = context.boards.list_pending_comments(handle.key, handle.prefix)
            guidance_ids = [comment.id for comment in pending if not comment.addressed]
            context.comments.remove_pending(handle.key, handle.prefix, guidance_ids)
        handle.remove_job()
        self._has_ended = True
        self._slot.release(always=True)
        context.publish(JobChanged(handle.key))
        if handle.job.stale_reason:  # its workspace is kept
            context.cell.ref.tell(Tick())
        else:
            self._task.start(partial(pushing.close_workspace, handle))

    def _set_timer(self, now: float) -> None:
        """`now` is from before the facts were read, so that a deadline which passed meanwhile still gets its timer."""
        handle = self._handle
        if handle.job.phase not in (*lifecycle.ACTIVE_PHASES, "publishing"):
            return
        lease_deadline = claim_comment.get_lease_deadline(handle)
        deadlines = (claim_comment.get_renewal_time(handle), handle.attempt.retry_at, lease_deadline)
        timer_at = min((deadline for deadline in deadlines if deadline > now), default=now + 1)
        if self._timer_at is None or timer_at < self._timer_at:
            self._timer_at = timer_at
            self.context.after(timer_at - now + 0.001, TIMER)
