"""The recent failures of one verb, for one credential in one repository. Times are in seconds, on any one clock."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import inf

from runtime.domain.errors import Rejected, TrackerError
from runtime.kernel import RetryPolicy

RETRY_INTERVAL = 5 * 60
"""The longest delay before a refused read is sent again."""
VERB_REFUSAL_COUNT = 5
"""After this many consecutive refusals the verb itself counts as refused, so that requests do not grow with targets."""
NEW_TARGET_INTERVAL = 30
"""While the verb is refused, one target that has not failed yet is tried in each such interval."""
PERSISTENCE_TIMEOUT = 5 * 60
MIN_PERSISTENT_COUNT = 3
"""A retryable error is a problem once it has lasted `PERSISTENCE_TIMEOUT` and occurred this often."""
SUPERSEDED_TIMEOUT = 3 * RETRY_INTERVAL
"""A failure that nothing repeats ends after this time, if the verb has succeeded on another target."""
EXPIRY_TIMEOUT = 24 * 3600
MAX_TARGETS = 1000
_RETRY_POLICY = RetryPolicy(5, RETRY_INTERVAL, multiplier=4)


@dataclass
class _Failure:
    error: TrackerError
    first_at: float
    last_at: float
    count: int = 0
    retry_at: float = -inf
    is_problem: bool = False


class FailureHistory:
    """A target is what a request is about, such as an item. One that is refused does not delay the others."""

    def __init__(self, report_threshold: int) -> None:
        self._report_threshold = report_threshold
        self._failures: dict[Hashable, _Failure] = {}
        self._last_refusal: TrackerError | None = None
        self._refusal_count = 0
        self._succeeded_at = self._next_retry_at = self._next_new_target_at = -inf

    def __bool__(self) -> bool:
        return bool(self._failures)

    def get_problem(self) -> TrackerError | None:
        """Return the latest error that the operator should know of."""
        return next((failure.error for failure in reversed(self._failures.values()) if failure.is_problem), None)

    def reserve_attempt(self, target: Hashable, now: float) -> TrackerError | None:
        """Return the refusal that still stands for `target`, or None if a request may be sent now."""
        failure = self._failures.get(target)
        if failure:
            failure.last_at = now  # something still needs it, so it must not expire
            if now < failure.retry_at:
                return failure.error
        if self._refusal_count < VERB_REFUSAL_COUNT:
            return None
        if now < (self._next_retry_at if failure else self._next_new_target_at):
            return self._last_refusal
        if failure:
            self._next_retry_at = now + RETRY_INTERVAL
        else:
            self._next_new_target_at = now + NEW_TARGET_INTERVAL
        return None

    def record_failure(self, target: Hashable, error: TrackerError, now: float) -> None:
        previous = self._failures.pop(target, None)
        failure = self._failures[target] = previous or _Failure(error, now, now)
        failure.error, failure.last_at, failure.count = error, now, failure.count + 1
        if isinstance(error, Rejected):
            self._last_refusal, self._refusal_count = error, self._refusal_count + 1
            failure.is_problem |= self._refusal_count >= self._report_threshold
            if failure.count > 1:  # a proxy or firewall may refuse a single request
                failure.retry_at = now + _RETRY_POLICY.compute_delay(failure.count - 1)
        else:
            failure.is_problem |= (
                failure.count >= MIN_PERSISTENT_COUNT and now >= failure.first_at + PERSISTENCE_TIMEOUT
            )
        if len(self._failures) > MAX_TARGETS:
            del self._failures[next(iter(self._failures))]

    def record_success(self, target: Hashable, now: float) -> None:
        self._succeeded_at, self._refusal_count = now, 0
        if self._failures.pop(target, None):  # its cause may have been that of the others too
            self.allow_retries()

    def allow_retries(self) -> None:
        self._next_retry_at = self._next_new_target_at = -inf
        for failure in self._failures.values():
            failure.retry_at = -inf

    def remove_expired(self, now: float) -> None:
        def is_current(failure: _Failure) -> bool:
            is_superseded = self._succeeded_at > failure.first_at or not failure.is_problem
            return now < failure.last_at + (SUPERSEDED_TIMEOUT if is_superseded else EXPIRY_TIMEOUT)

        self._failures = {target: failure for target, failure in self._failures.items() if is_current(failure)}
