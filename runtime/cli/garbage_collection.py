"""The garbage collector's settings. Imports create about a million objects that live until the process exits."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 20_000
"""Python's default is 2,000 allocations, at which most objects of the runs in progress are scanned before they die."""
_START_UP_THRESHOLD = 2_000_000


@contextmanager
def tune_collection() -> Iterator[None]:
    """Wrap the whole command, after which the interpreter's final collections have nothing to traverse."""
    previous = gc.get_threshold()
    gc.set_threshold(_THRESHOLD)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*previous)


def defer_collection() -> None:
    """Postpone collections until `resume_collection`. The threshold still bounds a start-up that never ends."""
    gc.set_threshold(_START_UP_THRESHOLD)


def resume_collection() -> None:
    """Exclude the existing objects from all later collections. Reference counting still frees them."""
    gc.freeze()
    gc.set_threshold(_THRESHOLD)
