"""Runs a coroutine on a virtual clock, with a task order that a seed decides."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from random import Random

import anyio
from hypothesis import given, settings, strategies
from trio.testing import MockClock

_example_body: ContextVar[Callable[[], None]] = ContextVar("example_body")


@settings(database=None)
@given(strategies.random_module())
def _run_example(_: object) -> None:
    """Defined at import, since Hypothesis refuses a test that is defined while another one runs."""
    _example_body.get()()


def run_on_virtual_clock[T](work: Callable[[], Awaitable[T]], seed: int = 0) -> T:
    """Return the result of `work`. The same `seed` gives the same order of tasks.

    Trio shuffles the tasks that are ready, and lets only Hypothesis seed that shuffle. So `work` runs as one example
    of a Hypothesis test, which `fuzz_one_input` draws from the given bytes and neither repeats nor shrinks.
    """
    results: list[T] = []
    options = {"clock": MockClock(autojump_threshold=0)}
    with _example_body.set(lambda: results.append(anyio.run(work, backend="trio", backend_options=options))):
        _run_example.hypothesis.fuzz_one_input(Random(seed).randbytes(64))  # type: ignore[attr-defined]
    return results[0]
