"""Backs up a memory board and restores it, counters included, as a server's database would be."""

import copy
import itertools

_COUNTERS = ("_numbers", "_sequence")
_DATA = ("items", "pulls", "links", "known_labels", "_comments", "_events", "_reviews", "_log")


def create_backup(board):
    """Return a function that restores `board` to its present state."""
    data = {name: _copy(getattr(board, name)) for name in _DATA}
    counters = {name: next(getattr(board, name)) for name in _COUNTERS}

    def restore():
        vars(board).update({name: _copy(value) for name, value in data.items()})
        vars(board).update({name: itertools.count(value) for name, value in counters.items()})

    restore()
    return restore


def _copy(collection):
    copied = copy.copy(collection)
    if isinstance(copied, dict):
        copied.update({key: value.copy() for key, value in copied.items() if isinstance(value, dict | list)})
    return copied
