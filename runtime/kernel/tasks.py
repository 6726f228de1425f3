"""A task group for helper tasks that end with their block."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def open_background_tasks() -> AsyncIterator[TaskGroup]:
    """Cancel the group's tasks when the block ends. The block's own exception is raised without an exception group."""
    body_error = None
    async with anyio.create_task_group() as tasks:
        try:
            yield tasks
        except Exception as error:
            body_error = error
        tasks.cancel_scope.cancel()
    if body_error is not None:
        raise body_error
