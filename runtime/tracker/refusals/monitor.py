"""Turns a tracker's refusals into one problem for each action, with one log line and one nudge."""

from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable
from typing import NamedTuple

import anyio
import anyio.lowlevel
import structlog

from runtime.domain.errors import LabelNotFound, NotFound, RateLimited, Rejected, RepositoryUnavailable, TrackerError
from runtime.domain.model.nudges import Nudge
from runtime.tracker.dependencies import TrackerDependencies
from runtime.tracker.mirror.metadata import BoardMetadata
from runtime.tracker.refusals.history import FailureHistory
from runtime.tracker.refusals.verbs import VERBS

NUDGE_INTERVAL = 24 * 3600
"""Seconds in which one action causes one nudge, also if its problem recurs or the fleet restarts."""
log = structlog.get_logger()


class Scope(NamedTuple):
    credential: Hashable
    repository_id: str
    verb: str


class RefusalMonitor:
    """The only writer of the key-value group `refusal_nudges`."""

    def __init__(
        self,
        tracker: str,
        metadata: BoardMetadata,
        problems: dict[str, str],
        dependencies: TrackerDependencies,
        is_available: Callable[[], bool],
    ) -> None:
        self._tracker, self._metadata, self._problems, self._is_available = tracker, metadata, problems, is_available
        self._nudges, self._now = dependencies.nudges, dependencies.now
        self._credentials: Collection[Hashable] = ()
        self._histories: dict[Scope, FailureHistory] = {}

    def set_credentials(self, credentials: Iterable[Hashable]) -> None:
        """Monitor `credentials`, and allow a retry of each refused read. Start-up reports its own errors."""
        self._credentials = set(credentials)
        for history in self._histories.values():
            history.allow_retries()
        self.remove_expired()

    def is_refused(self, verb: str) -> bool:
        return _format_subject(verb) in self._problems

    def is_reported(self, message: str) -> bool:
        """Return True if the error `message` is part of one of this monitor's problems."""
        problems = (self._problems.get(_format_subject(scope.verb), "") for scope in self._histories)
        return bool(message) and any(message in problem for problem in problems)

    def remove_expired(self) -> None:
        for scope, history in list(self._histories.items()):
            history.remove_expired(anyio.current_time())
            if not history or scope.credential not in self._credentials:
                del self._histories[scope]
            self._update_problem(scope.verb)

    async def send_request[T](self, scope: Scope, target: Hashable, send: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `send`. A read of `target` that is not due for a retry raises its last refusal."""
        verb = VERBS[scope.verb]
        if scope.credential not in self._credentials or verb.report_threshold is None:
            return await send()
        history = self._histories.get(scope)
        # A write differs from the last one, and is lost if it is not sent. One with a fallback is dispensable.
        is_skippable = verb.kind == "read" or verb.fallback
        if history and is_skippable and (refusal := history.reserve_attempt(target, anyio.current_time())):
            await anyio.lowlevel.checkpoint()
            raise refusal.with_traceback(None)
        try:
            result = await send()
        except LabelNotFound:  # the label guard repairs and reports it, or else the write is listed as failed
            raise
        except TrackerError as error:
            if isinstance(error, NotFound) and verb.may_be_missing:
                self._record_success(scope, target)
            elif isinstance(error, Rejected) or (verb.kind == "read" and self._is_isolated(error)):
                history = self._histories.setdefault(scope, FailureHistory(verb.report_threshold))
                history.record_failure(target, error, anyio.current_time())
                self._update_problem(scope.verb)
            raise
        self._record_success(scope, target)
        return result

    def _is_isolated(self, error: TrackerError) -> bool:
        """Return False if the retryable `error` is part of an outage or a limit, which are reported elsewhere."""
        return self._is_available() and not isinstance(error, RateLimited | RepositoryUnavailable)

    def _record_success(self, scope: Scope, target: Hashable) -> None:
        if history := self._histories.get(scope):
            history.record_success(target, anyio.current_time())
            if not history:
                del self._histories[scope]
            self._update_problem(scope.verb)

    def _update_problem(self, verb: str) -> None:
        subject = _format_subject(verb)
        histories = (history for scope, history in self._histories.items() if _format_subject(scope.verb) == subject)
        if (error := next(filter(None, (history.get_problem() for history in histories)), None)) is None:
            if self._problems.pop(subject, None):
                log.info(f"The problem '{subject}' of the tracker {self._tracker} has ended.")
            return
        advice = f"`boardmate {'doctor' if VERBS[verb].kind == 'read' else 'status'}`"
        message = " ".join(filter(None, [str(error), VERBS[verb].fallback, f"{advice} gives details."]))
        is_new, self._problems[subject] = subject not in self._problems, message
        if is_new:
            title = f"The fleet {subject} on the tracker {self._tracker}"
            log.error(f"{title}. {message}")
            self._queue_nudge(subject, title, message)

    def _queue_nudge(self, subject: str, title: str, body: str) -> None:
        nudged_at: dict[str, float] = self._metadata.get_value("refusal_nudges") or {}
        if subject not in nudged_at or self._now() >= nudged_at[subject] + NUDGE_INTERVAL:
            self._metadata.set_value("refusal_nudges", nudged_at | {subject: self._now()})
            self._nudges.add_nudge(Nudge(key=f"{self._tracker} {subject}", title=title, body=body))


def _format_subject(verb: str) -> str:
    return f"cannot {VERBS[verb].action}"
