"""Handles one tracker's session events, and queues an activity when the status of an item with a session changes."""

from contextlib import suppress

import anyio
from msgspec.structs import replace

from actors.session_reporter.sender import ActivitySender
from actors.session_reporter.states import QueuedActivity, SessionState, SessionStates
from runtime.api import (
    FLEET,
    Activity,
    AgentSessions,
    BlockersChanged,
    Change,
    Entry,
    Guard,
    ItemChanged,
    JobChanged,
    Kind,
    Message,
    SessionDetails,
    SessionEvent,
    Tick,
    TrackerError,
    compute_write_key,
    split_key,
)
from runtime.domain.model.jobs import Job
from runtime.domain.model.messages import SessionEventsArrived
from runtime.domain.model.preconditions import ItemOpen
from runtime.domain.model.writes import EditComment, Post
from runtime.domain.rules import agent_sessions
from runtime.domain.rules.agent_sessions import SessionFacts, SessionStatus
from runtime.domain.rules.claims import ClaimDecision
from runtime.domain.rules.lifecycle import FINAL_PHASES, WAITING_PHASES
from runtime.domain.text.masking import mask_strings

TICK_INTERVAL = 2
MAX_FOREIGN_STOP_AGE = 300
"""Seconds for which a stop signal also holds an item that another instance has claimed."""
FLUSH_TIMEOUT = 4
"""Seconds that a stop waits for the last activities. What is left is sent at the next start."""


class SessionReporter(Kind):
    scope = "tracker"
    subscribes = (JobChanged, ItemChanged)
    stop_timeout = FLUSH_TIMEOUT + 2

    async def start(self) -> None:
        context = self.context
        self._board, self._states = context.board, SessionStates(context.values)
        self._sender, self._is_sending = ActivitySender(context, self._states), False
        self._started_at = context.now()
        job_ids = (job.item_id for job in context.jobs if job.tracker == self._board.name)
        self._unsettled_ids = {*self._states.list_item_ids(), *job_ids}
        """The items whose status may change with no message."""
        context.subscribe(SessionEventsArrived, self._board.name)
        context.every(TICK_INTERVAL, Tick())
        context.cell.ref.tell(Tick())

    async def receive(self, message: Message) -> None:
        if isinstance(message, JobChanged | ItemChanged):
            tracker, item_id = split_key(message.name)
            if tracker != self._board.name or not self._reconcile_item(item_id):
                return
        else:
            await self._handle_events()
            for item_id in sorted(self._unsettled_ids):
                self._reconcile_item(item_id)
        if not self._is_sending:
            self._is_sending = True
            self.context.background(self._send_due)

    async def stop(self) -> None:
        if not self.context.stop.is_set():
            return
        with anyio.move_on_after(FLUSH_TIMEOUT):
            for item_id in self._states.list_item_ids():
                self._reconcile_item(item_id)
            await self._sender.send_due()
            for item_id in self._states.list_item_ids():
                await self._board.writes.wait_until_empty(item_id)
                self._reconcile_item(item_id)
            await self._sender.send_due()

    async def _send_due(self) -> None:
        try:
            await self._sender.send_due()
        finally:
            self._is_sending = False

    def _list_prefixes(self) -> list[str]:
        """Return the agents of this tracker that are not on standby."""
        agents, leadership = self.context.settings.agents.values(), self.context.leadership
        prefixes = (agent.prefix for agent in agents if agent.tracker == self._board.name)
        return [prefix for prefix in prefixes if not leadership.is_standby(prefix)]

    def _has_sessions(self, prefix: str) -> bool:
        """Only the tracker's own credential is polled for events. A reload may have replaced it."""
        return self._board.get_client(prefix) is self._board.client and isinstance(self._board.client, AgentSessions)

    def _get_job(self, item_id: str) -> Job | None:
        job = self.context.jobs.get_job(self._board.mirror.key(item_id))
        is_live = job and job.phase not in FINAL_PHASES and not self.context.leadership.is_standby(job.prefix)
        return job if is_live else None

    async def _handle_events(self) -> None:
        board = self._board
        if not (events := board.session_inbox.list_events()):
            return
        board.session_inbox.prune_handled()
        for event in events:
            with suppress(TrackerError):  # from the lookup of the author, which the next tick repeats
                is_trusted = await board.trusts_account(event.author, event.author_can_write, item_id=event.item_id)
                board.session_inbox.mark_handled(event)
                if (entry := board.mirror.entry(event.item_id)) is None:
                    continue
                if event.kind == "stopped":  # as with a hold, it needs no trust
                    self._stop_work(event, entry)
                elif not self._list_prefixes():
                    continue
                elif is_trusted:
                    self._accept_request(event)
                    self._queue_activity(event.item_id, agent_sessions.ACKNOWLEDGEMENT, compute_write_key(event.id))
                if event.kind == "opened" and not self._get_job(event.item_id):
                    # A delegate that is removed and set again between two polls shows only in the history.
                    board.mirror_writer.store_entry(replace(entry, is_history_stale=True))

    def _accept_request(self, event: SessionEvent) -> None:
        """Make the session of `event` the one that shows the item's work."""
        now, old = self.context.now(), self._states.get_state(event.item_id)
        state = replace(
            old or SessionState(since=0, requested_at=0),
            since=event.created_at,
            requested_at=now,
            session_id=event.session_id,
            is_prompted=True,
            is_final=False,
            is_refused=False,
        )
        is_moved = old is not None and old.session_id not in ("", event.session_id)
        if old and is_moved:
            queue = tuple(replace(each, session_id=each.session_id or old.session_id) for each in old.queue)
            state = replace(state, queue=queue, sent_details=SessionDetails())
        self._states.save_state(event.item_id, state)
        self._unsettled_ids.add(event.item_id)
        is_old_complete = old and not old.is_prompted and (old.is_final or old.status in agent_sessions.COMPLETE_NAMES)
        if old and is_moved and not (is_old_complete or old.is_refused):
            key = compute_write_key("superseded", event.id)
            self._states.queue_activity(
                event.item_id, QueuedActivity(key, agent_sessions.SUPERSEDED, now, old.session_id)
            )

    def _stop_work(self, event: SessionEvent, entry: Entry) -> None:
        """Hold an item that is claimed or offered, and cancel the replies on any other."""
        context, board, key = self.context, self._board, self._board.mirror.key(event.item_id)
        job = self._get_job(event.item_id)
        context.log_decision("stop requested", f"{event.author} stopped the agent session", key)
        is_foreign = job is None and entry.item.has(board.labels.claimed)
        # Another instance's claim may be about to pass to this one. After a longer time, its work may have resumed.
        is_recent = board.clock.now() - event.created_at < MAX_FOREIGN_STOP_AGE
        if needs_hold := is_recent if is_foreign else bool(job) or self._decide_claim(entry).is_allowed:
            change, guard = Change(add_labels=(board.labels.hold,)), Guard(key, FLEET, (ItemOpen(),))
            board.update(FLEET, event.item_id, change, compute_write_key("stop", event.id), guard=guard)
        for prefix in context.comments.list_pending_prefixes(key):
            if not (job and job.prefix == prefix):
                context.comments.remove_pending(
                    key, prefix, [each.id for each in context.comments.list_pending(key, prefix)]
                )
                context.comments.give_up_replies(key, prefix)
        context.publish(BlockersChanged())  # workers and repliers then stop, before the label is on the tracker
        if is_foreign or not self._list_prefixes():
            return
        self._accept_request(event)
        if job is None:
            self._apply_status(event.item_id, agent_sessions.describe_stop(board.labels.hold if needs_hold else None))

    def _decide_claim(self, entry: Entry) -> ClaimDecision:
        agents = (self.context.settings.agents[prefix] for prefix in self._list_prefixes())
        decisions = [self.context.boards.decide_claim(entry, agent) for agent in agents if not agent.schedule]
        default = ClaimDecision("leave", "no agent takes items here")
        return max(decisions, key=lambda decision: decision.is_allowed, default=default)

    def _reconcile_item(self, item_id: str) -> bool:
        """Queue the item's status if it has changed. Return False if the item has no session."""
        board, states, job = self._board, self._states, self._get_job(item_id)
        state, entry = states.get_state(item_id), board.mirror.entry(item_id)
        self._unsettled_ids.discard(item_id)
        # A job that is already waiting gets no session, so a takeover repeats no question or response.
        is_working = job and job.phase in ("working", "publishing") and self._has_sessions(job.prefix)
        if job and is_working and (state is None or state.is_final):
            start = SessionState(since=job.since + board.clock.offset, requested_at=job.since)
            state = replace(start, session_id=state.session_id, queue=state.queue) if state else start
            states.save_state(item_id, state)
        if state is None or state.is_final:
            return state is not None
        if entry is None or not self._list_prefixes():
            states.remove_state(item_id)
            return False
        facts = self._read_facts(item_id, job, state)
        if job:
            details = agent_sessions.build_details(job, state.details)
            states.update_state(item_id, details=mask_strings(details, board.secrets))
            status = agent_sessions.decide_job_status(job, facts)
        elif state.status in agent_sessions.COMPLETE_NAMES and not state.is_prompted:
            details = (
                agent_sessions.close_steps(state.details) if entry.item.state_type == "completed" else state.details
            )
            states.update_state(item_id, details=details)
            status = agent_sessions.ENDED
        else:
            status = agent_sessions.decide_idle_status(facts, self._decide_claim(entry))
        if status:
            self._apply_status(item_id, status)
        if not (status and job and job.phase in WAITING_PHASES):
            self._unsettled_ids.add(item_id)
        return True

    def _read_facts(self, item_id: str, job: Job | None, state: SessionState) -> SessionFacts:
        context, board, key = self.context, self._board, self._board.mirror.key(item_id)
        changed_at = max(job.since if job else 0, state.requested_at, self._started_at)
        prefixes, writes = context.comments.list_pending_prefixes(key), board.writes.list_writes(item_id)
        return SessionFacts(
            notes=board.mirror.get_record_index(item_id).list_notes(),
            top_claim=board.get_top_claim(item_id),
            since=state.since,
            requested_at=state.requested_at,
            is_stable=context.now() - changed_at >= agent_sessions.STABLE_DELAY,
            is_held=context.boards.is_held(key),
            hold_label=board.labels.hold,
            has_queued_posts=any(isinstance(write.operation, Post | EditComment) for write in writes),
            has_pending_comments=bool(prefixes) or any(entry.key == key for entry in board.inbox),
            has_given_up=any(context.comments.get_reply_state(key, prefix).given_up for prefix in prefixes),
        )

    def _apply_status(self, item_id: str, status: SessionStatus) -> None:
        state, activity = self._states.get_state(item_id), status.activity
        assert state is not None
        ends_prompt = state.is_prompted and (activity is None or activity.kind != "thought")
        if status.name == state.status and not ends_prompt:
            return
        if activity:
            self._queue_activity(item_id, activity, self.context.generate_key())
        is_prompted = state.is_prompted and not ends_prompt
        self._states.update_state(item_id, status=status.name, is_prompted=is_prompted, is_final=status.is_final)

    def _queue_activity(self, item_id: str, activity: Activity, key: str) -> None:
        masked = mask_strings(activity, self._board.secrets)
        self._states.queue_activity(item_id, QueuedActivity(key, masked, self.context.now()))
