"""The actions that add an item, or edit one on a board that has no user interface of its own."""

from collections.abc import Sequence

from runtime.control import blockers, items, requests, versions
from runtime.control.actions import TargetItem
from runtime.control.fleet import Fleet
from runtime.control.operator_writes import (
    check_visible,
    confirm_creation,
    create_item,
    queue_blocker_removal,
    require_text,
)
from runtime.control.views import ActionResult
from runtime.domain.errors import BoardmateError
from runtime.domain.model.expectations import Expectation, SameText
from runtime.domain.model.items import Change, Draft, Item, normalize_name
from runtime.domain.rules.expectations import compute_replaced_revision
from runtime.domain.text import signature
from runtime.domain.text.formatting import mask_secrets, truncate_to_line
from runtime.tracker.board import Board
from runtime.tracker.expectations import read_hold


def _deduplicate_labels(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple({normalize_name(name): name.strip() for name in names if name.strip()}.values())


def _validate_title(title: str, board: Board) -> str:
    if len(require_text(title, "title").encode(errors="replace")) > (max_bytes := board.traits.max_title_bytes):
        raise BoardmateError(f"The title is longer than {max_bytes} bytes; put the rest in the description.")
    return title


async def add_item(fleet: Fleet, request: requests.Add) -> ActionResult:
    boards = [board for board in fleet.boards if board.traits.own_board] or list(fleet.boards)
    if not request.tracker and len(boards) > 1:
        raise BoardmateError(f"Name the tracker to add it to: {' or '.join(board.name for board in boards)}.")
    board = items.find_board(fleet, request.tracker) if request.tracker else boards[0]
    labels = _deduplicate_labels((*request.labels, board.labels.ready if request.offer else ""))
    draft = Draft(title=_validate_title(request.title, board), body=request.body.strip(), labels=labels)
    message = "Added {} and offered it." if request.offer else "Added {}."
    return await confirm_creation(fleet, board, create_item(board, draft), message)


def _find_editable_item(fleet: Fleet, name: str) -> TargetItem:
    target = TargetItem.find(fleet, name)
    if not target.board.traits.own_board:
        raise BoardmateError(f"{target.name} is edited on its own tracker, {target.board.name}.")
    return target


async def edit_item(fleet: Fleet, request: requests.Edit) -> ActionResult:
    target = _find_editable_item(fleet, request.item)
    board = target.board
    title = None if request.title in (request.was_title, target.item.title) else request.title
    body = None if request.body in (request.was, target.item.body) else request.body
    change = Change(
        title=None if title is None else board.format_title(_validate_title(title, board)),
        body=None if body is None else mask_secrets(check_visible(body, "description"), board.secrets),
        add_labels=_deduplicate_labels(request.add_labels),
        remove_labels=_deduplicate_labels(request.remove_labels),
    )
    expected: Expectation | None = None
    if (title, body) != (None, None):
        fetched = await board.fetch([target.item.id])
        target = _find_editable_item(fleet, target.key)
        versions.check_versions(fleet, target.entry, request)
        _check_conflicts(target, request, change, fetched)
        expected = SameText(compute_replaced_revision(target.item, change))
    if normalize_name(board.labels.hold) in map(normalize_name, change.remove_labels):
        expected = read_hold(board, target.entry)
        target.check_named_hold(request)
    target.apply_change(change, expected)
    return await target.confirm_writes(f"Edited {target.name}.")


def _check_conflicts(target: TargetItem, request: requests.Edit, change: Change, fetched: Sequence[Item]) -> None:
    """Raise `BoardmateError` if `change` would overwrite text that the person has not seen."""
    # `ItemRow.title` is a single line.
    current_titles = (target.item.title, truncate_to_line(target.item.title, 500))
    if change.title is not None and request.was_title not in (None, *current_titles):
        raise BoardmateError(f"The title of {target.name} has changed since this edit began.")
    if change.body is None:
        return
    if request.was not in (None, target.item.body):
        raise BoardmateError(f"The description of {target.name} has changed since this edit began.")
    for item in fetched:
        parsed = signature.parse_post(item.body)
        if item.body.count("<!--") - bool(parsed.record) > parsed.text.count("<!--"):
            raise BoardmateError(f"The description of {target.name} has hidden comments; edit its file instead.")


async def remove_blocker(fleet: Fleet, request: requests.Unblock) -> ActionResult:
    target = _find_editable_item(fleet, request.item)
    board, ids = target.board, [blocker.id for blocker in target.item.blocked_by or ()]
    if not blockers.can_remove_blockers(board):
        raise BoardmateError(f"The tracker {board.name} cannot remove blockers.")
    named = items.find_board_item(fleet, board, request.blocker)
    name = normalize_name(named.item.id if named else request.blocker)
    if (blocker_id := next((each for each in ids if normalize_name(each) == name), None)) is None:
        current = f"it is blocked by {', '.join(ids)}" if ids else "it has none"
        raise BoardmateError(f"{truncate_to_line(request.blocker, 80)} is no blocker of {target.name}; {current}.")
    if blockers.is_removal_queued(board, target.item.id, blocker_id):
        raise BoardmateError(f"The removal of {blocker_id} from {target.name} is waiting for the tracker already.")
    target.receipts.append(queue_blocker_removal(board, target.item.id, blocker_id))
    return await target.confirm_writes(f"{blocker_id} no longer blocks {target.name}.")


async def move_item(fleet: Fleet, request: requests.Move) -> ActionResult:
    target = _find_editable_item(fleet, request.item)
    target.apply_change(Change(state_type=request.to))
    return await target.confirm_writes(f"Moved {target.name} to {request.to}.")
