"""The items that block an item."""

from runtime.control import item_status, items
from runtime.control.fleet import Fleet
from runtime.control.views import MAX_ROWS, BlockerRow
from runtime.domain.model.items import Blocker
from runtime.domain.model.mirror import Entry
from runtime.domain.model.writes import RemoveBlocker
from runtime.domain.ports.tracker import BlockerRemoval
from runtime.tracker.board import Board


def can_remove_blockers(board: Board) -> bool:
    return board.traits.own_board and isinstance(board.client, BlockerRemoval)


def is_removal_queued(board: Board, item_id: str, blocker_id: str) -> bool:
    return any(write.operation == RemoveBlocker(blocker_id) for write in board.writes.list_writes(item_id))


def list_blocker_rows(fleet: Fleet, entry: Entry) -> list[BlockerRow]:
    """Return up to `MAX_ROWS`, first those that still block."""
    rows = [_build_row(fleet, entry, blocker) for blocker in (entry.item.blocked_by or ())[:MAX_ROWS]]
    return sorted(rows, key=lambda row: row.status == "closed")


def _build_row(fleet: Fleet, entry: Entry, blocker: Blocker) -> BlockerRow:
    board = fleet.boards[entry.tracker]
    other, error = board.mirror.entry(blocker.id), item_status.get_read_error(board, blocker.id)
    is_closed = not other.item.open if other else blocker.done
    # The mirror has every open item of the fleet's own board. Another tracker's may be in a project that is not read.
    is_missing = other is None and board.traits.own_board
    return BlockerRow(
        id=blocker.id,
        name=board.format_reference(other.item) if other else blocker.id,
        status="closed" if is_closed else "unreadable" if error else "missing" if is_missing else "open",
        item=items.build_item_row(fleet, other) if other else None,
        read_error=error,
        is_removable=can_remove_blockers(board) and not is_removal_queued(board, entry.item.id, blocker.id),
    )


def describe_stuck_blockers(rows: list[BlockerRow]) -> str:
    """Return a sentence to append for each blocker that no agent or person can close as it is."""
    missing = [row.name for row in rows if row.status == "missing"]
    sentences = [f" {row.read_error}" for row in rows if row.status == "unreadable"][:3]
    if missing:
        remedy = "create it, or remove the blocker" if len(missing) == 1 else "create them, or remove the blockers"
        sentences.append(f" The board has no item {' or '.join(missing)}; {remedy}.")
    return "".join(sentences)
