"""Matches offered items to agents, and enforces every concurrency limit."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from actors.dispatcher.held_merges import cancel_held_merge
from actors.dispatcher.ready_queue import AgentGroup, ReadyQueue
from runtime.agent.slot import get_reply_slot_name
from runtime.agent.startup import list_missing_dependencies
from runtime.api import (
    AgentSettings,
    BlockersChanged,
    ItemChanged,
    JobChanged,
    Kind,
    Message,
    SettingsChanged,
    Tick,
    TrackerReachable,
    build_item_key,
)
from runtime.domain.model.jobs import Job, JobDelivery
from runtime.domain.model.messages import (
    ExecutorChanged,
    ItemAssigned,
    PrefixChanged,
    RepositoriesChanged,
    SlotGranted,
    SlotRequested,
    SlotsReset,
    TopicNotification,
)
from runtime.domain.rules import budgets, claims, escalation, remotes
from runtime.domain.rules.lifecycle import WAITING_PHASES
from runtime.domain.rules.recovery import adopt_claim
from runtime.tracker.board import READ_ONLY, UNREACHABLE

DISPATCH, MIDNIGHT, RECOVERED = Tick("dispatch"), Tick("midnight"), Tick("recovered")


class RecheckItem(TopicNotification, frozen=True):
    pass


class ResumeFinished(TopicNotification, frozen=True):
    pass


class Dispatcher(Kind):
    subscribes = (
        ItemChanged,
        JobChanged,
        SlotRequested,
        BlockersChanged,
        PrefixChanged,
        ExecutorChanged,
        SettingsChanged,
        TrackerReachable,
        RepositoriesChanged,
    )

    async def start(self) -> None:
        self._slot_holders: dict[str, str] = {}
        """The prefix that holds each slot, by the slot's name."""
        self._slot_requests: dict[str, SlotRequested] = {}
        self._claim_history: dict[str, tuple[int, float]] = {}
        """How often each item was claimed lately, and when last."""
        self._reread_at: dict[str, float] = {}
        self._cancelled_keys: set[str] = set()
        """The held items whose merge was cancelled."""
        self._probe_urls: set[str] = set()
        """The paused repositories in which one item may be claimed now."""
        self._idle_since: float | None = None
        self._is_recovering = self.context.cell.ref.restarts > 0
        if self._is_recovering:
            self.context.publish(SlotsReset())
            self.context.after(1, RECOVERED)
        self.context.remove_orphaned_work()
        jobs = (job for job in self.context.jobs if job.phase not in WAITING_PHASES)
        self._resuming_prefixes = {job.prefix for job in jobs if not self.context.leadership.is_owner(job.prefix)}
        """These claim nothing until their restarted workers have had time to request slots."""
        await self._rebuild_queue()
        self._schedule_midnight()

    async def receive(self, message: Message) -> None:
        match message:
            case ItemChanged(key) | JobChanged(key) | RecheckItem(key):
                self._handle_item_change(key)
            case SlotRequested():
                self._handle_slot_request(message)
            case PrefixChanged(prefix) if not self.context.leadership.is_owner(prefix):
                self._slot_holders = {name: holder for name, holder in self._slot_holders.items() if holder != prefix}
            case PrefixChanged(prefix) if prefix in self._resuming_prefixes:
                self.context.after(1, ResumeFinished(prefix))
            case ResumeFinished(prefix):
                self._resuming_prefixes.discard(prefix)
            case SettingsChanged() | TrackerReachable():  # the tracker's accounts may have just become known
                await self._rebuild_queue()
            case RepositoriesChanged():  # another table may now apply to an item
                await self._rebuild_queue()
            case BlockersChanged():
                self._queue.resume_deferred(self._is_stopped)
            case Tick() if message == MIDNIGHT:
                self.context.publish(BlockersChanged())
                self._schedule_midnight()
            case Tick() if message == RECOVERED:
                self._is_recovering = False
            case Tick():
                self._dispatch_work()
                return
        # It goes to the back of the mailbox, so that all the items of one poll are ranked before any is taken.
        self.context.cell.ref.tell(DISPATCH)

    def _schedule_midnight(self) -> None:
        self.context.after(budgets.get_seconds_to_midnight(self.context.now()) + 1, MIDNIGHT)
        self._claim_history = {
            key: history
            for key, history in self._claim_history.items()
            if self.context.now() - history[1] < budgets.DAY
        }
        """By item key: the number of recent claims, and the time of the last."""

    async def _rebuild_queue(self) -> None:
        self._queue = ReadyQueue(self.context)
        for board in self.context.boards:
            entries = {
                build_item_key(board.name, entry.item.id): entry for entry in await board.mirror.list_tracked_items()
            }
            for key, entry in entries.items():
                self._queue.update_blockers(key, entry)
            for key, entry in entries.items():
                if claims.is_candidate(entry.item, board.labels):
                    self._update_queue(key)
        if self.context.boards.selected_key:
            self._update_queue(self.context.boards.selected_key)
        self.context.cell.ref.tell(DISPATCH)

    def _handle_item_change(self, key: str) -> None:
        board, item_id = self.context.boards.locate_item(key)
        for affected in (key, *sorted(self._queue.update_blockers(key, board.mirror.entry(item_id)))):
            self._update_queue(affected)
            self._wake_repliers(affected)

    def _wake_repliers(self, key: str) -> None:
        """A reply may wait for a takeover of the item `key`, which a change of its parent or a blocker can rule out."""
        job = self.context.jobs.get_job(key)
        for prefix in self.context.comments.list_pending_prefixes(key):
            if not job or job.prefix != prefix:
                self.context.publish(ItemAssigned(prefix, key, reply=True))

    def _update_queue(self, key: str) -> None:
        boards = self.context.boards
        board, item_id = boards.locate_item(key)
        if self._has_live_job(key) or not boards.is_held(key):
            self._cancelled_keys.discard(key)
        elif key not in self._cancelled_keys and cancel_held_merge(self.context, key):
            self._cancelled_keys.add(key)
        if self._has_live_job(key) or board.writes.list_writes(item_id) or boards.selected_key not in ("", key):
            self._queue.remove_item(key)
            return
        delay = self._queue.update_item(key, board.mirror.entry(item_id))
        count, last = self._claim_history.get(key, (0, 0))
        if (cooldown := claims.compute_claim_delay(count) - (self.context.now() - last)) > 0 and key in self._queue:
            self._queue.remove_item(key)
            delay = cooldown
        if delay is None:
            delay = self._schedule_recheck(key)
        if delay is not None:
            self.context.after(delay, RecheckItem(key))

    def _has_live_job(self, key: str) -> bool:
        job = self.context.jobs.get_job(key)
        return job is not None and not self.context.leadership.is_dormant(job.prefix)

    def _schedule_recheck(self, key: str) -> float | None:
        """Return the delay until the thread is read again, if another instance's claim blocks a parked item.

        No feed reports that a claim was deleted, so such a thread is read once per lease.
        """
        (board, item_id), now = self.context.boards.locate_item(key), self.context.now()
        due, entry = self._reread_at.pop(key, now), board.mirror.entry(item_id)
        if not (entry and entry.item.open and entry.item.has(board.labels.needs_input)) or key in self._queue:
            return None
        top = claims.find_conflicting_claim(
            board.get_top_claim(item_id), board.mirror.notes(item_id), self.context.settings.agents
        )
        if top is None:
            return None
        if now >= due:
            due = now + top.claim.renewal_lease
            board.mirror_writer.store_entry(replace(entry, whole=False))
        self._reread_at[key] = due
        return due - now + 0.001

    def _handle_slot_request(self, request: SlotRequested) -> None:
        holder = self._slot_holders.pop(request.name, None)
        self._slot_requests.pop(request.name, None)
        if request.is_held or (request.ticket and holder and not self.context.get_halt_reason()):
            self._grant_slot(request)
        elif request.ticket:
            self._slot_requests[request.name] = request

    def _grant_slot(self, request: SlotRequested) -> None:
        self._slot_holders[request.name] = request.prefix
        self.context.publish(SlotGranted(request.name, request.ticket))

    def _dispatch_work(self) -> None:
        """Grant slots: claimed work and replies come before new claims."""
        context = self.context
        if self._is_recovering or context.get_halt_reason():
            return
        if context.storage.get_storage_error():
            self.context.after(2, DISPATCH)
            return
        self._probe_remotes()
        if self._probe_urls:
            self._queue.resume_deferred(self._is_stopped)
        self._slot_counts = Counter(self._slot_holders.values())
        requests = [request for request in self._slot_requests.values() if request.prefix in context.settings.agents]
        deferred = {request.name: request for request in requests if self._should_yield_probe(request)}
        self._serve_requests(request for request in requests if request.name not in deferred)
        while len(self._slot_holders) < context.settings.concurrency and (
            match := self._queue.find_best_match(self._choose_agent, self._is_stopped)
        ):
            self._assign_item(*match)
        self._serve_requests(deferred.values())
        if context.mode.once and self._is_idle():
            context.stop.set()

    def _probe_remotes(self) -> None:
        """For each paused repository that needs a probe, admit a claimed item, or let `_is_stopped` pass a new one."""
        context, now = self.context, self.context.now()
        self._probe_urls = set()
        for repo, health in context.list_paused_repos():
            jobs = [job for job in context.list_repo_jobs(repo) if not context.leadership.is_standby(job.prefix)]
            if health.probe_at is None or not remotes.needs_probe(health, jobs):
                continue
            expires_at, timer = health.refused_at + remotes.PAUSE_EXPIRY, Tick(f"remote {repo.display_name}")
            if now < health.probe_at:
                self.context.after(health.probe_at - now + 0.001, timer)
            elif now >= expires_at:
                context.log_decision("repository resumed", f"{repo.display_name} has refused no push for a day")
                context.breaker.reset_remote(repo)
            elif job := next((job for job in jobs if job.phase == "suspended"), None):
                context.breaker.admit_probe(repo, job.key)
            else:
                self._probe_urls.add(repo.url)
                self.context.after(expires_at - now + 0.001, timer)

    def _serve_requests(self, requests: Iterable[SlotRequested]) -> None:
        for request in sorted(requests, key=lambda request: not request.reply):
            if self._has_capacity(self.context.settings.agents[request.prefix]):
                self._slot_counts[request.prefix] += 1
                self._grant_slot(self._slot_requests.pop(request.name))

    def _should_yield_probe(self, request: SlotRequested) -> bool:

        health = self.context.breaker.get_executor_pause(self.context.select_executor(request.prefix))
        if health is None or not escalation.is_fresh_probe_due(health):
            return False
        job = self.context.jobs.get_job(request.name)
        return job is not None and job.attempt.refunded_signature == health.signature

    def _is_stopped(self, group: AgentGroup, key: str) -> bool:
        boards, prefix = self.context.boards, group.agents[0].prefix
        board, item_id = boards.locate_item(key)
        if (item := board.mirror.item(item_id)) is None:  # `_assign_item` drops it
            return False
        if boards.get_blocker_reason(prefix, item, board) or boards.find_write_obstacle(key):
            return True
        repo = boards.get_repo(prefix, key)
        return bool(repo and self.context.breaker.get_remote_pause(repo) and repo.url not in self._probe_urls)

    def _choose_agent(self, group: AgentGroup) -> AgentSettings | None:
        free = (agent for agent in group.agents if agent.prefix not in self._resuming_prefixes)
        least_busy_first = sorted(free, key=lambda agent: self._slot_counts[agent.prefix])
        return next((agent for agent in least_busy_first if self._has_capacity(agent)), None)

    def _has_capacity(self, agent: AgentSettings) -> bool:
        context = self.context
        if (
            len(self._slot_holders) >= context.settings.concurrency
            or self._slot_counts[agent.prefix] >= agent.concurrency
        ):
            return False
        if agent.prefix in context.leadership.departures or not context.leadership.is_owner(agent.prefix):
            return False
        if (
            context.find_exhausted_daily_budget(agent.prefix, starting=True)
            or READ_ONLY in context.boards[agent.tracker].problems
        ):
            return False
        return self._is_executor_available(agent)

    def _is_executor_available(self, agent: AgentSettings) -> bool:
        """A paused executor gets one probe at a time. After the wait for a quota, it gets every run."""
        context, now = self.context, self.context.now()
        chain = context.settings.get_executor_chain(agent.executor)
        pauses = {name: pause for name in chain if (pause := context.breaker.get_executor_pause(name))}
        waits = {
            name: pause.probe_at - now for name, pause in pauses.items() if pause.probe_at and pause.probe_at > now
        }
        for name, wait in waits.items():
            self.context.after(wait, Tick(f"probe {name}"))
        if not pauses or (executor := context.select_executor(agent.prefix)) not in pauses:
            return True
        if executor in waits:
            return False
        holders = (prefix for prefix in self._slot_holders.values() if prefix in context.settings.agents)
        return pauses[executor].signature == escalation.QUOTA or executor not in map(context.select_executor, holders)

    def _assign_item(self, key: str, agent: AgentSettings) -> None:
        context, since = self.context, self._queue.get_queued_at(key)
        self._queue.remove_item(key)
        if self._has_live_job(key):  # its prefix was dormant when the item was queued
            return
        board, item_id = context.boards.locate_item(key)
        entry = board.mirror.entry(item_id)
        # The mirror may show that another instance has taken the prefix over before the status cycle acts on it.
        rival = context.boards.get_coordination_board(agent.tracker).find_rival(agent.prefix)
        if (
            (rival and not context.mode.terminal)
            or entry is None
            or not (decision := context.boards.decide_claim(entry, agent)).is_allowed
        ):
            self.context.after(1, RecheckItem(key))
            return
        if get_reply_slot_name(key, agent.prefix) in self._slot_holders:  # an agent has one run on an item at a time
            self.context.after(1, RecheckItem(key))
            return
        if context.mode.dry_run:
            context.log_decision(
                f"would {decision.action}", f"{entry.item.title} ({decision.reason})", key, agent.prefix
            )
            return
        job = Job(id=context.generate_key(), key=key, prefix=agent.prefix, reason=decision.reason, since=since)
        job = replace(job, item_identity=board.mirror.get_item_identity(item_id))
        if entry.item.is_pull:
            delivery = JobDelivery(
                pull_id=item_id, pull_url=entry.item.url, is_offered_pull=True, reviews_after=board.clock.now()
            )
            job = replace(job, delivery=delivery)
        if decision.action == "recover" and (top := board.get_top_claim(item_id)):
            job = replace(job, claim=adopt_claim(entry.item, top, board.labels))
        context.jobs.save_job(job)
        if (repo := context.boards.get_repo(agent.prefix, key)) and repo.url in self._probe_urls:
            self._probe_urls.remove(repo.url)
            context.breaker.admit_probe(repo, key)
        context.log_decision(decision.action, f"{entry.item.title} ({decision.reason})", key, agent.prefix)
        self._claim_history[key] = (self._claim_history.get(key, (0, 0))[0] + 1, context.now())
        self._slot_holders[key] = agent.prefix
        self._slot_counts[agent.prefix] += 1
        self.context.publish(ItemAssigned(agent.prefix, key))

    def _is_waiting(self, job: Job) -> bool:
        context = self.context
        if context.boards.find_write_obstacle(job.key) and job.phase != "working":
            return True
        if job.phase == "retrying" and job.attempt.retry_at > context.now():
            return bool(
                context.breaker.get_remote_pause(context.boards.get_repo(job.prefix, job.key))
            ) or not context.leadership.is_owner(job.prefix)
        is_waiting = job.phase in (*WAITING_PHASES, "suspended") and not job.attempt.is_plan_busy
        return is_waiting or not context.leadership.is_owner(job.prefix)

    def _is_idle(self) -> bool:
        """Return True if all work has waited for a person for 0.3 s, so that no message is still in flight."""
        context = self.context
        is_waiting = all(map(self._is_waiting, context.jobs))
        starting = (agent for agent in context.settings.agents.values() if agent.prefix not in context.leadership.roles)
        is_settled = all(list_missing_dependencies(context, agent) for agent in starting)
        is_settled &= all(
            not b.write_targets.has_sendable_writes() if b.is_synced else UNREACHABLE in b.problems
            for b in context.boards
        )
        idle = (
            is_waiting
            and is_settled
            and not self._slot_holders
            and not any(map(context.leadership.is_owner, self._resuming_prefixes))
        )
        previous_since, self._idle_since = self._idle_since, (self._idle_since or context.now()) if idle else None
        self.context.after(0.2, Tick("idle"))
        return idle and previous_since is not None and context.now() - previous_since > 0.3
