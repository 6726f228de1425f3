"""Runs two independent steps concurrently."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio


async def run_both[A, B](first: Callable[[], Awaitable[A]], second: Callable[[], Awaitable[B]]) -> tuple[A, B]:
    """Return both results. A failure cancels neither step; it is raised afterwards, that of `first` if both fail."""
    results: dict[int, Any] = {}
    errors: dict[int, Exception] = {}

    async def run_step(index: int, step: Callable[[], Awaitable[object]]) -> None:
        try:
            results[index] = await step()
        except Exception as error:
            errors[index] = error

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_step, 1, second)
        await run_step(0, first)
    if errors:
        raise errors[min(errors)]
    return results[0], results[1]
