"""An actor's one long-running task, which runs concurrently with its message handler."""

from collections.abc import Awaitable, Callable

import anyio

from runtime.agent.context import Context
from runtime.domain.model.messages import Tick


class BackgroundTask[Result]:
    """The actor is sent a `Tick` when the task ends."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._scope: anyio.CancelScope | None = None
        self._result: Result | None = None

    @property
    def is_running(self) -> bool:
        """True until the task has ended, which for a cancelled run is after its processes have exited."""
        return self._scope is not None

    def start(self, function: Callable[[], Awaitable[Result | None]]) -> None:
        scope = self._scope = anyio.CancelScope()

        async def run() -> None:
            with scope:
                result = await function()
                self._result = None if scope.cancel_called else result
            self._scope = None
            self._context.cell.ref.tell(Tick("ended"))

        self._context.background(run)

    def cancel(self) -> None:
        self._result = None
        if self._scope:
            self._scope.cancel()

    def take_result(self) -> Result | None:
        """Return the task's result and clear it."""
        result, self._result = self._result, None
        return result
