"""The action that the current task handles, if it has an idempotency key. `idempotency` sets it."""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count

from runtime.control.fleet import Fleet
from runtime.domain.rules.write_keys import compute_write_key
from runtime.domain.text.formatting import mask_secrets
from runtime.state.action_log import ActionRecord
from runtime.tracker.write_queue import Receipt


@dataclass(frozen=True)
class CurrentAction:
    key: str
    digest: str
    write_numbers: Iterator[int] = field(default_factory=count)


CURRENT_ACTION: ContextVar[CurrentAction | None] = ContextVar("current_action", default=None)


def derive_write_key() -> str:
    """Return the outbox key of the action's next write. Without an idempotency key it is "", which means random."""
    action = CURRENT_ACTION.get()
    return compute_write_key(action.key, action.digest, str(next(action.write_numbers))) if action else ""


def record_action(
    fleet: Fleet, receipts: list[Receipt], message: str, item_key: str = "", *, is_creation: bool = False
) -> None:
    """Record that the action took effect. No `await` may separate this from the effect, so one commit has both."""
    if (action := CURRENT_ACTION.get()) is None:
        return
    queued = ((board, write) for board in fleet.boards for write in board.writes)
    writes = [(board.name, write.key) for board, write in queued if board.writes.get_receipt(write.key) in receipts]
    record = ActionRecord(
        digest=action.digest,
        at=fleet.now(),
        message=mask_secrets(message, fleet.settings.secrets),
        item_key=item_key,
        writes=tuple(writes),
        is_creation=is_creation,
    )
    fleet.action_log.store_record(action.key, record)
