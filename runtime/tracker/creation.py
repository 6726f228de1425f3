"""Lets a run count and limit the items that its tools create, whichever tool or plugin calls `Board.create`."""

from collections.abc import Callable
from contextvars import ContextVar

from runtime.domain.model.records import Origin

CREATION_COUNTER: ContextVar[Callable[[str], Origin] | None] = ContextVar("creation_counter", default=None)
"""Set during a tool call. It takes the write's key and returns the new item's origin, or raises `BoardmateError`."""
