"""Polls one tracker's feed into the mirror. Agents read only the mirror, so more agents need no more requests."""

from itertools import count

import anyio

from runtime.api import (
    Kind,
    Message,
    RateLimited,
    Rejected,
    RetryPolicy,
    SettingsChanged,
    SettingsError,
    Tick,
    TrackerError,
    TrackerReachable,
    Watch,
)
from runtime.domain.model.messages import PollRequested
from runtime.tracker.board import UNREACHABLE
from runtime.tracker.connect import connect_board, record_outage
from runtime.tracker.refusals.history import RETRY_INTERVAL
from runtime.tracker.repo_resolver import report_table_problems
from runtime.tracker.sync import poller

MAX_RETRY_DELAY = 30
WATCH_SUBJECT = "watch"
POLL, SWEEP = Tick("poll"), Tick("sweep")


class InboxPoller(Kind):
    scope = "tracker"
    subscribes = (SettingsChanged,)

    async def start(self) -> None:
        context, board = self.context, self.context.board
        context.subscribe(PollRequested, board.name)
        self._watched_client: Watch | None = None
        self._watch_scope = anyio.CancelScope()
        if UNREACHABLE not in board.problems:
            await self._try_poll(1)
        if UNREACHABLE in board.problems:  # `receive` retries, so that the other trackers' agents can start
            context.cell.ref.tell(PollRequested(board.name))
        self._set_timers()

    def _set_timers(self) -> None:
        settings = self.context.board.settings
        self.context.after(settings.poll_interval, POLL)
        self.context.every(settings.sweep_interval, SWEEP)

    def _start_watch(self) -> None:
        """Start watching the board's client, which a reload may have replaced."""
        if isinstance(client := self.context.board.client, Watch) and client is not self._watched_client:
            self._watch_scope.cancel()
            self._watched_client, self._watch_scope = client, anyio.CancelScope()
            self.context.background(self._watch_client, client, self._watch_scope)

    async def receive(self, message: Message) -> None:
        if isinstance(message, SettingsChanged):
            self._set_timers()
        if message == SWEEP:
            await self._sweep_board()
        await self._poll_until_success()
        if message == POLL:
            self.context.after(self.context.board.settings.poll_interval, POLL)

    async def _sweep_board(self) -> None:
        """A failed sweep is not retried. The poll that follows it reports the outage."""
        try:
            await poller.sweep_board(self.context.board)
        except TrackerError as error:
            self._set_retry_delay(error, 1)

    async def _poll_until_success(self) -> None:
        """Retry through an outage. A failed poll does not advance the cursor, so nothing is lost."""
        board = self.context.board
        for attempt in count(1):
            if delay := board.retry_delay:
                board.retry_delay = 0
                await anyio.sleep(delay)
            if await self._try_poll(attempt):
                return

    async def _try_poll(self, attempt: int) -> bool:
        """Poll, after connecting if the tracker was down at start-up. Return False on failure."""
        board = self.context.board
        is_first_poll = not board.is_synced
        try:
            if not board.is_connected:
                await connect_board(board, self.context.boards.get_dependencies)
            self._start_watch()
            await poller.poll_board(board, self._report_progress)
        except (TrackerError, SettingsError) as error:
            if not (isinstance(error, RateLimited) and board.is_synced):
                record_outage(board, error)
            self._set_retry_delay(error, attempt)
            board.set_poll_limit(error if isinstance(error, RateLimited) and error.route else None)
            return False
        board.set_poll_limit(None)
        board.credential_errors.pop("", None)
        report_table_problems(self.context.settings, board)
        if was_unreachable := board.problems.pop(UNREACHABLE, None) is not None:
            self.context.log.info(f"The tracker {board.name} answers again.")
        if was_unreachable or is_first_poll:
            self.context.publish(TrackerReachable(board.name))
        return True

    def _set_retry_delay(self, error: Exception, attempt: int) -> None:
        board, interval = self.context.board, self.context.board.settings.poll_interval
        if isinstance(error, RateLimited) and error.route:  # each poll still reads the feed's other routes
            board.retry_delay = min(interval, max(error.retry_after, 1))
            return
        backoff = RetryPolicy(min(interval, 1), MAX_RETRY_DELAY).compute_delay(attempt)
        board.retry_delay = max(backoff, error.retry_after if isinstance(error, RateLimited) else 0)

    def _report_progress(self, item_count: int) -> None:
        self.context.log.info(f"First sync of {self.context.tracker}: {item_count:,} items so far.", synced=item_count)

    async def _watch_client(self, client: Watch, scope: anyio.CancelScope) -> None:
        """Request a poll whenever `client` reports a change. Without that, changes arrive at the next poll."""
        context, problems = self.context, self.context.board.problems
        with scope:
            while True:
                delay = MAX_RETRY_DELAY
                try:
                    async for _ in client.watch():
                        problems.pop(WATCH_SUBJECT, None)
                        context.cell.ref.tell(PollRequested(context.tracker))
                except (TrackerError, OSError) as error:
                    message = f"The live watch of {context.tracker} failed; polling continues. {error}"
                    if WATCH_SUBJECT not in problems:
                        context.log.warning(message)
                    problems[WATCH_SUBJECT] = message
                    delay = RETRY_INTERVAL if isinstance(error, Rejected) else delay
                await anyio.sleep(delay)
        problems.pop(WATCH_SUBJECT, None)
