"""Sends one tracker's queued writes: in order for each item, the most urgent first, and never twice."""

import anyio

from runtime.api import (
    BlockersChanged,
    Kind,
    Message,
    Nudge,
    RateLimited,
    RepositoryUnavailable,
    RetryPolicy,
    Tick,
    TrackerReachable,
    TrackerReadOnly,
    Unauthorized,
    Unavailable,
    WriteResult,
)
from runtime.domain.model.messages import PollRequested, RepositoriesChanged, WritesQueued
from runtime.domain.model.writes import MergePull, Update, Write
from runtime.domain.text.write_descriptions import describe_write
from runtime.tracker import sender
from runtime.tracker.board import READ_ONLY

COPY_RECHECK_INTERVAL = 30
FLUSH_TIMEOUT = 8
"""Seconds that a stop waits for the queue to empty. What is left is sent at the next start."""
_RETRY_POLICY = RetryPolicy(1, 300)


class Outbox(Kind):
    scope = "tracker"
    stop_timeout = FLUSH_TIMEOUT + 2

    async def start(self) -> None:
        self._board = self.context.board
        self._queue = self._board.writes
        self._busy_keys: set[str] = set()
        self._failure_counts: dict[str, int] = {}
        self._not_before: dict[str, float] = {}
        """By ordering key. For a rate limit: by `@` and the account, followed by the route if there is one."""
        self._limit_keys: dict[str, str] = {}
        """The key in `_not_before` of the rate limit that last refused a write, by the write's key."""
        self._read_only_keys: set[str] = set()
        """The ordering keys whose first write raised `TrackerReadOnly`. An archived project may accept other writes."""
        self._has_reported_read_only = False
        self._unwritable: dict[str, tuple[str, str]] = {}
        """The same for one repository of an organisation: its id and the reason, by ordering key."""
        self.context.subscribe(RepositoriesChanged, self._board.name)
        self.context.subscribe(WritesQueued, self._board.name)
        self.context.subscribe(TrackerReachable, self._board.name)
        self._dispatch_writes()

    async def receive(self, message: Message) -> None:
        if isinstance(message, TrackerReachable):
            self._not_before = {name: at for name, at in self._not_before.items() if name.startswith("@")}
        elif isinstance(message, RepositoriesChanged):
            self._not_before = {name: at for name, at in self._not_before.items() if name not in self._unwritable}
        self._publish_unwritable()
        self._limit_keys = {key: name for key, name in self._limit_keys.items() if self._queue.get_receipt(key)}
        self._read_only_keys = set(filter(self._queue.list_writes, self._read_only_keys))
        if not self._read_only_keys and READ_ONLY in self._board.problems:
            del self._board.problems[READ_ONLY]
            self.context.publish(BlockersChanged())
        self._dispatch_writes()

    def _publish_unwritable(self) -> None:
        self._unwritable = {key: value for key, value in self._unwritable.items() if self._queue.list_writes(key)}
        if (reasons := dict(self._unwritable.values())) != self._board.write_targets.refusals:
            self._board.write_targets.refusals = reasons
            self.context.publish(BlockersChanged())

    async def stop(self) -> None:
        if not self.context.stop.is_set():
            return
        with anyio.move_on_after(FLUSH_TIMEOUT):
            while self._board.write_targets.has_sendable_writes() and self._board.is_available:
                async with anyio.create_task_group() as sends:
                    for ordering_key in self._reserve_due_keys():
                        sends.start_soon(self._send_queued, ordering_key)
                await anyio.sleep(0.05 if len(self._queue) else 0)
        if count := len(self._queue):
            self.context.log.warning(f"{count} writes to {self._board.name} are kept for the next start.")

    def _dispatch_writes(self) -> None:
        now = anyio.current_time()  # read first, so that a wait which ends meanwhile still gets its timer
        self._not_before = {name: at for name, at in self._not_before.items() if at > now}
        for ordering_key in self._reserve_due_keys():
            self.context.background(self._send_queued, ordering_key)
        if self._not_before:
            self.context.after(min(self._not_before.values()) - now, Tick())

    def _reserve_due_keys(self) -> list[str]:
        """Return the ordering keys to send from now, and mark them as busy."""
        board = self._board
        capacity = board.traits.parallel_writes - len(self._busy_keys)
        if capacity <= 0 or not self._board.is_available:
            return []
        queues = [
            self._queue.list_writes(key) for key in self._queue.list_ordering_keys() if key not in self._busy_keys
        ]
        queues = [writes for writes in queues if not self._is_backing_off(writes[0])]
        if board.repositories.is_organisation:
            queues = [writes for writes in queues if not board.write_targets.get_skip_reason(writes[0])]
        queues.sort(key=lambda writes: min((write.urgency, write.queued_at, write.sequence) for write in writes))
        keys = [writes[0].ordering_key for writes in queues]
        # Concurrent merges race to update the base branch, and the forge refuses all but one.
        merging_keys: dict[str, str] = {}
        deferred_keys = {
            key
            for key in filter(self._has_merge, (*self._busy_keys, *keys))
            if merging_keys.setdefault(board.write_targets.get_repository_id(self._queue.list_writes(key)[0]), key)
            != key
        }
        self._busy_keys.update(keys := [key for key in keys if key not in deferred_keys][:capacity])
        return keys

    def _has_merge(self, ordering_key: str) -> bool:
        return any(isinstance(write.operation, MergePull) for write in self._queue.list_writes(ordering_key))

    def _is_backing_off(self, write: Write) -> bool:
        names = write.ordering_key, self._get_account_key(write), self._limit_keys.get(write.key, "")
        return max(self._not_before.get(name, 0) for name in names) > anyio.current_time()

    def _get_account_key(self, write: Write) -> str:
        return "@" + self._board.get_identity(write.prefix).account

    async def _send_queued(self, ordering_key: str) -> None:
        """Send the writes that have `ordering_key` now. Later ones compete with the other keys again."""
        try:
            writes = list(self._queue.list_writes(ordering_key))
            await self.context.storage.flush()  # or a crash could forget a write that was applied
            for write in writes:
                if self._queue.list_writes(ordering_key)[:1] != [write] or not await self._send_write(write):
                    break
        finally:
            self._busy_keys.discard(ordering_key)
            self.context.cell.ref.tell(Tick())

    async def _send_write(self, write: Write) -> bool:
        queue, is_retry = self._queue, write.key in self._queue.attempted_keys
        if self.context.boards.must_wait_for_copy(write):
            self._not_before[write.ordering_key] = anyio.current_time() + COPY_RECHECK_INTERVAL
            return False
        queue.in_flight_keys.add(write.key)
        try:
            if self.context.mode.dry_run:
                self.context.log.info(f"Would {describe_write(write)}.")
                result = WriteResult("dropped", "this is a dry run")
            else:
                result = await sender.send_write(self.context.boards, write, is_retry=is_retry)
        except RateLimited as error:
            limit_key = self._get_account_key(write) + (f" {error.route}" if error.route else "")
            self._limit_keys[write.key] = limit_key
            self._not_before[limit_key] = anyio.current_time() + max(error.retry_after, 0.1)
            if not (is_retry or isinstance(write.operation, Update)):  # an update may be partly applied
                queue.attempted_keys.discard(write.key)
            return False
        except Exception as error:
            if isinstance(error, Unauthorized):
                self._board.record_credential_error(self._get_account_key(write), error)
            if isinstance(error, Unavailable) and not isinstance(error, RepositoryUnavailable):
                self._board.record_interruption()
            self._schedule_retry(write, error)
            return False
        finally:
            queue.in_flight_keys.discard(write.key)
        self._settle_write(write, result)
        return True

    def _schedule_retry(self, write: Write, error: Exception) -> None:
        count = self._failure_counts[write.ordering_key] = self._failure_counts.get(write.ordering_key, 0) + 1
        if not isinstance(error, Unavailable) and count == 1:
            self.context.log.error(f"Could not {describe_write(write)}.", exc_info=error)
        repository_id = self._board.write_targets.get_repository_id(write)
        if isinstance(error, RepositoryUnavailable) or (isinstance(error, TrackerReadOnly) and repository_id):
            if write.ordering_key not in self._unwritable:  # the repository may now have a `skip_reason`
                self.context.publish(PollRequested(self._board.name))
            reason = f"the repository refuses writes ({str(error).rstrip('.')})"
            self._unwritable[write.ordering_key] = repository_id, reason
        elif isinstance(error, TrackerReadOnly):
            self._read_only_keys.add(write.ordering_key)
            self._report_read_only(error)
        elif count >= 3:
            self._board.problems[f"write to {write.ordering_key}"] = f"Still trying to {describe_write(write)}: {error}"
        delay = _RETRY_POLICY.compute_delay(count, self.context.random.random())
        self._not_before[write.ordering_key] = anyio.current_time() + min(delay, 30 if count < 20 else 300)

    def _report_read_only(self, error: TrackerReadOnly) -> None:
        message = f"{error} No work starts and writes wait until it is unarchived."
        self._board.problems.setdefault(READ_ONLY, message)
        if not self._has_reported_read_only:
            self._has_reported_read_only = True
            title = f"The tracker {self._board.name} is read-only"
            self.context.nudges.add_nudge(Nudge(key=f"read-only {self._board.name}", title=title, body=message))

    def _settle_write(self, write: Write, result: WriteResult) -> None:
        self._failure_counts.pop(write.ordering_key, None)
        self._unwritable.pop(write.ordering_key, None)
        self._board.credential_errors.pop(self._get_account_key(write), None)
        self._board.problems.pop(f"write to {write.ordering_key}", None)
        self._queue.settle_write(write, result)
        if write.ordering_key in self._read_only_keys:
            self._read_only_keys.remove(write.ordering_key)
            self._has_reported_read_only &= not result.sent
        self.context.metrics.writes.labels(self._board.name, result.status).inc()
        if result.status == "dropped":
            sender.requeue_comments(self.context.boards, write)
        if not result.sent and not self.context.mode.dry_run:
            reason = f"could not {describe_write(write)}: {result.reason}"
            self.context.log_decision(f"write {result.status}", reason, write.item_key, write.prefix, quiet=True)
            if result.status == "failed" and not (result.is_stale or self._board.refusals.is_reported(result.reason)):
                self.context.log.error(f"The tracker {self._board.name} refused a write; {reason}")
