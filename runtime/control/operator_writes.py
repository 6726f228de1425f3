"""Tracker writes on the operator's behalf. Only this module marks a write as the operator's; no tool can import it."""

import anyio

from runtime.control.current_action import derive_write_key, record_action
from runtime.control.fleet import Fleet
from runtime.control.views import ActionResult
from runtime.domain.errors import BoardmateError
from runtime.domain.model.expectations import Expectation
from runtime.domain.model.items import Change, Draft
from runtime.domain.model.records import Record
from runtime.domain.model.writes import RemoveBlocker, WriteResult
from runtime.domain.text.formatting import clean_text, find_hidden_markup, mask_secrets, truncate_to_line
from runtime.tracker.board import OPERATOR, UNREACHABLE, Board
from runtime.tracker.write_queue import Receipt

CONFIRM_TIMEOUT = 10
"""Seconds for which an action waits for the store, and then for the tracker."""


class WriteNotSent(BoardmateError):
    def __init__(self, outcome: WriteResult) -> None:
        summary = "It was not sent" if outcome.is_stale else "The tracker did not take it"
        super().__init__(f"{summary}: {outcome.reason.rstrip('.')}.")


def check_visible(text: str, field_name: str = "text") -> str:
    """Return `text`. Raise if it has markup that the fleet would remove, as it does from all that an agent reads."""
    if hidden := find_hidden_markup(text):
        raise BoardmateError(
            f"The {field_name} has a part that Markdown hides and no agent would read, from "
            f"“{truncate_to_line(hidden, 60)}”; put it between backticks, or remove it."
        )
    return text


def require_text(text: str, field_name: str) -> str:
    if not clean_text(check_visible(text, field_name)).strip():
        raise BoardmateError(f"The {field_name} is empty.")
    return text.strip()


def check_text(board: Board, text: str) -> str:
    """Return `text`. Raise if `board` would lose a part of it: unlike an agent's, a person's is never truncated."""
    if len(text) > (max_length := board.traits.max_body - 200):
        raise BoardmateError(f"The text has {len(text):,} characters, and {board.name} takes at most {max_length:,}.")
    return check_visible(text)


def post_comment(
    board: Board, item_id: str, text: str, *, notice: bool = False, expected: Expectation | None = None, batch: str = ""
) -> Receipt:
    """Queue a comment. With `notice`, it wakes no agent and answers no question."""
    record, text = Record(key="", operator=True, notice=notice), check_text(board, text)
    key = derive_write_key()
    return board.say(OPERATOR, item_id, text, record, key=key, operator=True, expected=expected, batch=batch)


def update_item(
    board: Board, item_id: str, change: Change, *, expected: Expectation | None = None, batch: str = ""
) -> Receipt:
    return board.update(OPERATOR, item_id, change, derive_write_key(), operator=True, expected=expected, batch=batch)


def queue_blocker_removal(board: Board, item_id: str, blocker_id: str) -> Receipt:
    return board.queue(OPERATOR, item_id, RemoveBlocker(blocker_id), derive_write_key(), operator=True)


def create_item(board: Board, draft: Draft) -> Receipt:
    check_text(board, draft.body)
    return board.create(OPERATOR, draft, Record(key=derive_write_key(), operator=True), operator=True)


async def confirm_writes(fleet: Fleet, receipts: list[Receipt], message: str, key: str = "") -> ActionResult:
    """Record the action under its idempotency key, then do as `wait_for_writes`. It is an action's last step."""
    record_action(fleet, receipts, message, key)
    return await wait_for_writes(fleet, receipts, message, key)


async def wait_for_writes(fleet: Fleet, receipts: list[Receipt], message: str = "", key: str = "") -> ActionResult:
    """Wait for `receipts`, and return `message` as the result. Raise `WriteNotSent` if a write was rejected."""
    with anyio.move_on_after(CONFIRM_TIMEOUT) as flush_scope:
        await fleet.store.flush()
    if flush_scope.cancelled_caught:
        raise BoardmateError(
            "The state directory cannot be written; this takes effect once it can, if the fleet runs on."
        )
    with anyio.move_on_after(0 if all(UNREACHABLE in board.problems for board in fleet.boards) else CONFIRM_TIMEOUT):
        for receipt in receipts:
            await receipt.wait()
        await fleet.store.flush()  # so that the next read shows it
    for receipt in receipts:
        if receipt.outcome and not receipt.outcome.sent:
            raise WriteNotSent(receipt.outcome)
    if queued := any(receipt.outcome is None for receipt in receipts):
        message = "The tracker has not answered yet; the write is kept, and the fleet sends it when it can."
    return ActionResult(message=mask_secrets(message, fleet.settings.secrets), queued=queued, key=key)


async def confirm_creation(fleet: Fleet, board: Board, receipt: Receipt, message: str) -> ActionResult:
    """As `confirm_writes`, for a new item, whose display name replaces `{}` in `message`."""
    record_action(fleet, [receipt], message, is_creation=True)
    result = await wait_for_writes(fleet, [receipt], message)
    return describe_creation(fleet, board.mirror.key(receipt.outcome.item_id), message) if receipt.outcome else result


def describe_creation(fleet: Fleet, key: str, message: str) -> ActionResult:
    return ActionResult(message=message.replace("{}", fleet.boards.get_reference(key), 1), key=key)
