"""One tracker: its clients, its mirror and its outbox."""

from runtime.tracker.board_reads import BoardReads
from runtime.tracker.board_state import FLEET, OPERATOR, READ_ONLY, UNREACHABLE
from runtime.tracker.board_writes import BoardWrites, WriteOptions

__all__ = ["FLEET", "OPERATOR", "READ_ONLY", "UNREACHABLE", "Board", "WriteOptions"]


class Board(BoardReads, BoardWrites):
    """`BoardState` has its attributes and queries."""
