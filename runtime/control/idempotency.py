"""Runs an action at most once for each idempotency key.

A refused action leaves no record, so it may be sent again. An action that took effect is recorded in the same commit
as its writes, and a repeated request reports the state of those writes.
"""

import hashlib
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from runtime.control.current_action import CURRENT_ACTION, CurrentAction, record_action
from runtime.control.fleet import Fleet
from runtime.control.operator_writes import WriteNotSent, describe_creation, wait_for_writes
from runtime.control.requests import Action
from runtime.control.views import ActionResult
from runtime.domain.errors import BoardmateError
from runtime.domain.model.writes import WriteResult
from runtime.domain.text.formatting import mask_secrets
from runtime.state.action_log import ActionRecord


async def run_once(fleet: Fleet, action: Action, run: Callable[[], Awaitable[object]]) -> object:
    """Return the result of `run`, or that of the earlier request with the idempotency key of `action`."""
    if not (key := action.idempotency_key):
        return await run()
    log, digest = fleet.action_log, hashlib.sha256(msgspec.json.encode(action)).hexdigest()[:32]
    async with log.lock_key(key):
        if record := log.get_record(key):
            if record.digest != digest:
                raise BoardmateError(f"The idempotency key {key} was used for a different request.")
            return await _replay_action(fleet, record)
        with CURRENT_ACTION.set(CurrentAction(key, digest)):
            try:
                result = await run()
            except WriteNotSent as error:
                if record := log.get_record(key):
                    log.store_record(key, replace(record, error=mask_secrets(str(error), fleet.settings.secrets)))
                raise
            if isinstance(result, ActionResult) and not result.queued:
                record_action(fleet, [], result.message, result.key)
            return result


async def _replay_action(fleet: Fleet, record: ActionRecord) -> ActionResult:
    if record.error:
        raise BoardmateError(record.error)
    writes = [(fleet.boards[tracker], key) for tracker, key in record.writes if tracker in fleet.boards.by_name]
    for board, key in writes:
        if failed := fleet.boards.failed_writes.get_failure(board.name, key):
            raise WriteNotSent(WriteResult("failed", failed.reason, is_stale=failed.is_stale))
    receipts = [receipt for board, key in writes if (receipt := board.writes.get_receipt(key))]
    result = await wait_for_writes(fleet, receipts, record.message, record.item_key)
    if result.queued or not record.is_creation:
        return result
    for board, key in writes:
        for entry in await board.mirror.list_created_items(key):
            return describe_creation(fleet, board.mirror.key(entry.item.id), record.message)
    return ActionResult(message=record.message.replace("{}", "the item", 1))
