"""Sends the sessions' activities. They bypass the outbox, where a failing one would delay the item's other writes."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import anyio

from actors.session_reporter.states import SessionStates
from runtime.api import (
    Activity,
    AgentSessions,
    BoardmateError,
    Context,
    NotFound,
    Rejected,
    RetryPolicy,
    Run,
    mask_secrets,
)
from runtime.domain.rules.agent_sessions import HEARTBEAT

PROBLEM_SUBJECT = "agent sessions"
REQUEST_TIMEOUT = 15
MAX_ACTIVITY_AGE = 3600
"""Seconds after which an activity that could not be posted is dropped."""
PROGRESS_COST = 5
"""The minimum number of seconds for each progress activity, over all sessions of a tracker."""
FIRST_PROGRESS_INTERVAL = 10
MAX_PROGRESS_INTERVAL = 300
"""The interval between a run's updates grows by a second with each one, between these two numbers of seconds."""
HEARTBEAT_INTERVAL = 1200
"""Seconds after which a run with no progress shows that it is alive."""
_RETRY_POLICY = RetryPolicy(2, 300)


@dataclass
class _Pace:
    updated_at: float
    update_count: int = 0


class ActivitySender:
    def __init__(self, context: Context, states: SessionStates) -> None:
        self._context, self._board, self._states = context, context.board, states
        self._retries: dict[str, tuple[int, float]] = {}
        """The failure count and the time of the next attempt, by item id."""
        self._paces: dict[str, _Pace] = {}
        """By run id."""
        self._next_progress_at = 0.0
        self._lock = anyio.Lock(fast_acquire=True)
        self._has_logged_failure = False

    async def send_due(self) -> None:
        """Send what is queued, one request for each item in turn, and then one run's progress. It raises nothing."""
        client = self._board.client
        if not (isinstance(client, AgentSessions) and self._board.is_available):
            return
        async with self._lock:
            while item_ids := self._list_due_ids():
                await self._context.storage.flush()  # so that a restart repeats a request only with the same key
                for item_id in item_ids:
                    await self._attempt_request(item_id, partial(self._send_next, client, item_id))
            await self._send_progress(client)

    def _list_due_ids(self) -> list[str]:
        states = ((item_id, self._states.get_state(item_id)) for item_id in self._states.list_item_ids())
        unsent_ids = dict.fromkeys(item_id for item_id, state in states if state and state.has_unsent)
        self._retries = {item_id: retry for item_id, retry in self._retries.items() if item_id in unsent_ids}
        return [item_id for item_id in unsent_ids if self._retries.get(item_id, (0, 0))[1] <= anyio.current_time()]

    async def _send_next(self, client: AgentSessions, item_id: str) -> None:
        states = self._states
        if (state := states.get_state(item_id)) is None or not state.has_unsent:
            return
        if state.queue and self._context.now() - state.queue[0].queued_at > MAX_ACTIVITY_AGE:
            states.remove_activity(item_id, state.queue[0])
        elif not state.session_id:
            await self._open_session(client, item_id)
        elif state.details != state.sent_details and (not state.queue or item_id not in self._retries):
            try:  # first, because a tracker may ignore it after an error activity
                await client.update_session(state.session_id, state.details)
            except Rejected:
                states.update_state(item_id, sent_details=state.details)
                raise
            states.update_state(item_id, sent_details=state.details)
        else:
            queued = state.queue[0]
            try:
                await client.post_activity(queued.session_id or state.session_id, queued.activity, queued.key)
            except Rejected:
                states.remove_activity(item_id, queued)
                raise
            states.remove_activity(item_id, queued)
            self._board.problems.pop(PROBLEM_SUBJECT, None)

    async def _open_session(self, client: AgentSessions, item_id: str) -> None:
        try:
            session_id = await client.open_session(item_id)
        except Rejected:
            self._states.update_state(item_id, is_refused=True)
            raise
        if (state := self._states.get_state(item_id)) and not state.session_id:  # an event may have named one meanwhile
            self._states.update_state(item_id, session_id=session_id or "", is_refused=session_id is None)

    async def _send_progress(self, client: AgentSessions) -> None:
        now = anyio.current_time()
        runs = [run for run in self._context.runs.values() if isinstance(run, Run) and run.board is self._board]
        self._paces = {run.id: self._paces.get(run.id) or _Pace(now) for run in runs}
        if now < self._next_progress_at:
            return
        for run in sorted(runs, key=lambda run: self._paces[run.id].updated_at):
            item, pace = run.item, self._paces[run.id]
            state = self._states.get_state(item.id) if item and run.key == self._board.mirror.key(item.id) else None
            if not (item and state and state.session_id) or state.queue or state.is_refused or run.outcome:
                continue
            is_shown = state.status == "working" if run.job else state.is_prompted  # or it would reactivate the session
            interval = min(FIRST_PROGRESS_INTERVAL + pace.update_count, MAX_PROGRESS_INTERVAL)
            if not is_shown or (pace.update_count and now - pace.updated_at < interval):
                continue
            is_silent = now - pace.updated_at >= HEARTBEAT_INTERVAL
            if activities := run.progress.take_activities() or ([HEARTBEAT] if is_silent else []):
                pace.updated_at, pace.update_count = now, pace.update_count + 1
                self._next_progress_at = now + PROGRESS_COST * len(activities)
                await self._attempt_request(item.id, partial(self._post_once, client, state.session_id, activities))
                return

    async def _post_once(self, client: AgentSessions, session_id: str, activities: Sequence[Activity]) -> None:
        for activity in activities:
            await client.post_activity(session_id, activity, self._context.generate_key())

    async def _attempt_request(self, item_id: str, send: Callable[[], Awaitable[None]]) -> None:
        """Call `send`. Report a refusal, and delay the item's next request after any other error."""
        try:
            with anyio.fail_after(REQUEST_TIMEOUT):
                await send()
        except NotFound:
            self._states.update_state(item_id, is_refused=True)
        except Rejected as error:
            message = f"An agent session could not be updated; the work goes on. {self._format_error(error)}"
            if PROBLEM_SUBJECT not in self._board.problems:
                self._context.log.warning(message)
            self._board.problems[PROBLEM_SUBJECT] = message
        except Exception as error:
            count = self._retries.get(item_id, (0, 0))[0] + 1
            self._retries[item_id] = count, anyio.current_time() + _RETRY_POLICY.compute_delay(count)
            if not self._has_logged_failure:
                self._context.log.warning(f"An agent session could not be updated. {self._format_error(error)}")
            self._has_logged_failure = True
        else:
            self._retries.pop(item_id, None)
            self._has_logged_failure = False

    def _format_error(self, error: Exception) -> str:
        return mask_secrets(str(error) if isinstance(error, BoardmateError) else repr(error), self._board.secrets)
