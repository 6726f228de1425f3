"""The latest model calls of one run, for `classify_failure`."""

from collections import deque
from collections.abc import Callable

from runtime.domain.model.records import Spend
from runtime.domain.ports.gateway import ModelCall
from runtime.domain.rules.failures import Diagnosis, ObservedCall, classify_failure, is_overflow_loop

MAX_CALLS = 64


class CallLog:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._open_calls: dict[str, tuple[int, float]] = {}
        """The size and start time of each call in progress, by call id."""
        self._calls: deque[ObservedCall] = deque(maxlen=MAX_CALLS)

    def record_start(self, call_id: str, estimate: Spend) -> None:
        self._open_calls[call_id] = estimate.tokens, self._now()

    def record_end(self, call_id: str, call: ModelCall) -> None:
        now = self._now()
        size, started_at = self._open_calls.pop(call_id, (0, now))
        observed = ObservedCall(
            outcome=call.outcome,
            description=f"{call.message or call.outcome} ({call.provider}, {call.model})",
            retry_after=call.retry_after,
            size=size,
            started_at=started_at,
            ended_at=now,
        )
        self._calls.append(observed)

    def clear(self) -> None:
        self._calls.clear()

    def has_final_failure(self) -> bool:
        """Return True if a call that is not a side call failed, and the latest call did not succeed."""
        evidence = self.diagnose_failure(None, is_stall=False).evidence
        return evidence is not None and self._calls[-1].outcome != "ok"

    def has_overflow_loop(self) -> bool:
        return is_overflow_loop(list(self._calls))

    def diagnose_failure(self, error: Exception | None, *, is_stall: bool) -> Diagnosis:
        has_open_call = bool(self._open_calls)
        return classify_failure(error, self._calls, self._now(), has_open_call=has_open_call, is_stall=is_stall)
